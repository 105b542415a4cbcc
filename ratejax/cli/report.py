"""`ratejax report`."""

from pathlib import Path

import tyro

from ratejax.cli.output import print_table
from ratejax.plots.style import FigureFormat
from ratejax.studies import read_sweep, write_report
from ratejax.studies.selection import Criterion
from ratejax.studies.summaries import tally


def main(
    folder: tyro.conf.Positional[Path],
    out: Path | None = None,
    select: Criterion = "nll",
    format: FigureFormat = "png",
) -> None:
    """Turn a sweep, finished or not, into tables and figures.

    Args:
        folder: The sweep's folder.
        out: The folder for the report; by default report, inside the sweep's.
        select: The validation metric that chooses each objective's setting.
        format: The figures' file type.
    """
    outcomes, out = read_sweep(folder), out or folder / "report"
    for table in write_report(outcomes, out, select=select, format=format):
        print(table.title, table.caption, sep="\n")
        print_table(table.heads, table.rows, table.labels)
    for run in outcomes:
        if run.status == "damaged":
            print(f"{run.folder} is damaged. Restore it, or delete it and repeat the sweep.")
    print(f"Runs: {tally(outcomes)}. The report is in {out}")
