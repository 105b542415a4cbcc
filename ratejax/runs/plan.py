"""A sweep's plan: the runs that were asked for, by which a report knows those not yet started."""

from pathlib import Path
from typing import Any, NamedTuple

from ratejax.runs.files import make_folder, read_json, write_json
from ratejax.runs.formats import FORMAT, PLAN, NewerFormatError, upgrade_plan
from ratejax.runs.locks import locked


class Plan(NamedTuple):
    """The content of `sweep.json`.

    Attributes:
        runs: Each run's settings, under its folder's relative path.
        defaults: Each objective's settings and their defaults when the sweep began. They stay, so
            that its command means the same runs in a later release.
    """

    runs: dict[str, dict[str, Any]]
    defaults: dict[str, dict[str, float | None]]


def read_plan(out: Path) -> Plan:
    """The plan in a folder, which is empty if there is none."""
    if not (path := out / PLAN).exists():
        return Plan({}, {})
    try:
        stored = upgrade_plan(read_json(path), path)
        return Plan(*({k: dict(x) for k, x in stored[name].items()} for name in Plan._fields))
    except NewerFormatError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a sweep's plan. Move it away: the runs stay whole."
        ) from error


def extend_plan(out: Path, plan: Plan, settled: dict[str, dict[str, Any]]) -> None:
    """Add what the stored plan lacks, and replace the runs in `settled`. Jobs take turns."""
    make_folder(out)
    with locked(out / f".{PLAN}.lock", wait=True):
        stored = read_plan(out)
        runs = stored.runs | {k: x for k, x in plan.runs.items() if k not in stored.runs} | settled
        defaults = plan.defaults | stored.defaults
        write_json(out / PLAN, {"format": FORMAT, "defaults": defaults, "runs": runs})
