"""How the runs of a sweep stand, as their folders tell it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ratejax import runs
from ratejax.analysis.metrics import metrics
from ratejax.analysis.temperature import fit_temperature
from ratejax.runs.files import local_path
from ratejax.runs.formats import CONFIG, DIVERGED, HISTORY, PLAN, SUMMARY
from ratejax.runs.plan import read_plan
from ratejax.training.config import RunConfig

Status = Literal["finished", "diverged", "busy", "missing", "damaged"]
_HELD_OUT = "validation", "test"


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


def outcome(folder: Path, config: RunConfig) -> Outcome:
    """One run's outcome, from its small files."""
    if (folder / SUMMARY).exists():
        return Outcome(folder, config, "finished", runs.read_summary(folder)["metrics"])
    if (folder / DIVERGED).exists():
        return Outcome(folder, config, "diverged", None)
    return Outcome(folder, config, "busy" if (folder / CONFIG).exists() else "missing", None)


def _with_scaling(folder: Path, found: dict[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    found = {split: {name: float(x) for name, x in own.items()} for split, own in found.items()}
    # Without a validation split or its logits, the other metrics still stand.
    with suppress(ValueError, FileNotFoundError):
        logits, labels = (runs.read_arrays(folder, x, _HELD_OUT) for x in ("logits", "labels"))
        temperature = float(fit_temperature(logits["validation"], labels["validation"]))
        for split in _HELD_OUT:
            scaled = metrics(logits[split] / np.float32(temperature), labels[split])
            found[split] |= {
                "temperature": temperature,
                "scaled_nll": float(scaled.nll),
                "scaled_ece": float(scaled.ece),
            }
    return found


def _read(folder: Path, planned: RunConfig | None) -> Outcome:
    config = planned
    try:
        if config is None or (folder / CONFIG).exists() or (folder / SUMMARY).exists():
            config = RunConfig(**runs.read_description(folder)["config"])
        found = outcome(folder, config)
        return found._replace(metrics=found.metrics and _with_scaling(folder, found.metrics))
    except (ValueError, OSError, KeyError, TypeError) as error:
        if config is None:
            raise ValueError(
                f"Cannot read the run in {folder}. Move it out of the sweep's folder. ({error})"
            ) from error
        return Outcome(folder, config, "damaged", None)


def _planned(out: Path) -> dict[Path, RunConfig]:
    stored = read_plan(out).runs
    try:
        return {out / path: RunConfig(**config) for path, config in stored.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{out / PLAN} has unknown settings. Upgrade ratejax. ({error})"
        ) from error


def _walk(root: Path) -> Iterator[tuple[Path, bool]]:
    """Each folder once, however it is linked, and whether it is a run's."""
    seen = set()
    for path, below, files in os.walk(root, followlinks=True):
        is_run = CONFIG in files and (HISTORY in files or "losses.npz" in files)
        if is_new := (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            yield Path(path), is_run
        below[:] = sorted(below) if is_new and not is_run else []


def read_sweep(folder: str | Path) -> list[Outcome]:
    """Every run in a folder, at any depth, whether it has finished or is only planned.

    If a run has a validation split, its held-out metrics also hold the `temperature` fitted there,
    and the `scaled_nll` and `scaled_ece` that it gives.

    Args:
        folder: What `ratejax sweep` was given as `--out`, a part of it, or a folder of sweeps.

    Returns:
        An `Outcome` for each run.
    """
    root = local_path(folder).resolve()
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Pass a sweep's `--out`.")
    folders = dict(_walk(root))
    # A run lies four folders under its plan.
    plans = [*reversed(root.parents[:4]), *(path for path, run in folders.items() if not run)]
    planned: dict[Path, RunConfig | None] = {
        path: x for out in plans for path, x in _planned(out).items() if path.is_relative_to(root)
    }
    planned |= {path: None for path, run in folders.items() if run and path not in planned}
    if not planned:
        raise ValueError(f"{folder} holds no runs. Pass what `ratejax sweep` was given as `--out`.")
    outcomes = [_read(path, config) for path, config in planned.items()]
    # A run whose folder was renamed is not missing.
    present = {x.config for x in outcomes if x.status != "missing"}
    return [x for x in outcomes if x.status != "missing" or x.config not in present]
