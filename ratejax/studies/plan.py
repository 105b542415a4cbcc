"""The list of a sweep's runs, by which a report knows those that have not started."""

import dataclasses
import json
from pathlib import Path

import filelock

from ratejax.runs import make_folder, read_json
from ratejax.training.config import RunConfig
from ratejax.training.folder import replacing

PLAN, FORMAT = "sweep.json", 1


def read_plan(out: Path) -> dict[str, RunConfig]:
    """Each planned run under its folder's relative path. A folder without a plan has none."""
    if not (path := out / PLAN).exists():
        return {}
    try:
        plan = read_json(path)
        if plan["format"] == FORMAT:
            return {folder: RunConfig(**config) for folder, config in plan["runs"].items()}
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a sweep's plan. Move it away: the runs stay whole."
        ) from error
    raise ValueError(f"{path} has format {plan['format']}, not {FORMAT}. Upgrade ratejax.")


def extend_plan(out: Path, runs: dict[str, RunConfig]) -> None:
    """Add runs to the plan. The jobs of an array take turns."""
    make_folder(out)
    with filelock.FileLock(out / f".{PLAN}.lock"):
        planned = {folder: dataclasses.asdict(x) for folder, x in (read_plan(out) | runs).items()}
        with replacing(out / PLAN) as file:
            file.write(json.dumps({"format": FORMAT, "runs": planned}, indent=2).encode() + b"\n")
