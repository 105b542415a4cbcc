"""Runs' metrics, as the commands that train print them."""

from collections.abc import Mapping

import numpy as np

from ratejax.cli.output import print_table
from ratejax.studies.tables import METRICS, number


def print_metrics(corner: str, rows: Mapping[str, list[dict[str, float]] | str]) -> None:
    """Print each row's runs by their mean and any standard deviation, or else the row's word."""
    known = [runs[0] for runs in rows.values() if not isinstance(runs, str)]
    names = [name for name in METRICS if any(name in run for run in known)]

    def cell(name: str, runs: list[dict[str, float]]) -> str:
        values = np.array([run[name] for run in runs if name in run])
        spread = values.std(ddof=1) if len(values) > 1 else np.nan
        return number(name, values.mean(), spread) if len(values) else ""

    cells = (
        [label, *([runs] if isinstance(runs, str) else (cell(x, runs) for x in names))]
        for label, runs in rows.items()
    )
    print_table([corner, *(METRICS[name].head for name in names)], cells)
