"""How the runs of a sweep stand, as their folders tell it."""

from pathlib import Path
from typing import Any, NamedTuple

from ratejax.runs import read_description
from ratejax.runs.metrics import read_metrics
from ratejax.runs.search import Status, runs_under, status
from ratejax.training.config import RunConfig


class Outcome(NamedTuple):
    """How one run of a sweep stands.

    Attributes:
        folder: Its folder.
        config: Its settings.
        status: "finished" or "diverged"; "busy" if it has started and not ended; "missing" if it
            is only planned; "damaged" if its files cannot be read.
        metrics: If it has finished, the final metrics of each split.
    """

    folder: Path
    config: RunConfig
    status: Status
    metrics: dict[str, dict[str, float]] | None


def _read(folder: Path, planned: dict[str, Any] | None) -> Outcome:
    config, found = None, status(folder)
    try:
        config = RunConfig(**planned) if planned else None
        if config is None or found != "missing":
            config = RunConfig(**read_description(folder)["config"])
        return Outcome(folder, config, found, read_metrics(folder) if found == "finished" else None)
    except (ValueError, OSError, TypeError, AttributeError) as error:
        if config is None:
            raise ValueError(
                f"Cannot read the run in {folder}. Move it out of the sweep's folder. ({error})"
            ) from error
        return Outcome(folder, config, "damaged", None)


def read_sweep(folder: str | Path) -> list[Outcome]:
    """Every run in a folder, at any depth, whether it has finished or is only planned.

    If a run has a validation split, its held-out metrics also hold the `temperature` fitted there,
    and the `scaled_nll` and `scaled_ece` that it gives. A run of the gap regularizer has its last
    epoch's `pull` among the metrics of `train`.

    Args:
        folder: What `ratejax sweep` was given as `--out`, a part of it, or a folder of sweeps.

    Returns:
        An `Outcome` for each run.
    """
    outcomes = [_read(path, planned) for path, planned in runs_under(folder).items()]
    # A run whose folder was renamed is not missing.
    present = {x.config for x in outcomes if x.status != "missing"}
    return [x for x in outcomes if x.status != "missing" or x.config not in present]
