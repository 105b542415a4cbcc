"""Find the runs under a folder, and how each stands."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ratejax.runs.files import local_path
from ratejax.runs.formats import CONFIG, DIVERGED, HISTORY, SUMMARY
from ratejax.runs.plan import read_plan

Status = Literal["finished", "diverged", "busy", "missing", "damaged"]


def status(folder: Path) -> Status:
    """How a run stands, by which files it has. Only reading them can show it to be damaged."""
    marks: dict[str, Status] = {SUMMARY: "finished", DIVERGED: "diverged", CONFIG: "busy"}
    found = [name for name in marks if (folder / name).exists()]
    return marks[found[0]] if found else "missing"


def _walk(root: Path) -> Iterator[tuple[Path, bool]]:
    """Each folder once, however it is linked, and whether it is a run's."""
    seen = set()
    for path, below, files in os.walk(root, followlinks=True):
        is_run = CONFIG in files and (HISTORY in files or "losses.npz" in files)
        if is_new := (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            yield Path(path), is_run
        below[:] = sorted(below) if is_new and not is_run else []


def runs_under(folder: str | Path) -> dict[Path, dict[str, Any] | None]:
    """The folder of each run that is planned or present, with its settings if it is planned."""
    root = local_path(folder).resolve()
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Pass a sweep's `--out`.")
    folders = dict(_walk(root))
    # A run lies four folders under its plan.
    plans = [*reversed(root.parents[:4]), *(path for path, run in folders.items() if not run)]
    found: dict[Path, dict[str, Any] | None] = {
        out / path: config
        for out in plans
        for path, config in read_plan(out).runs.items()
        if (out / path).is_relative_to(root)
    }
    found |= {path: None for path, run in folders.items() if run and path not in found}
    if not found:
        raise ValueError(f"{folder} holds no runs. Pass what `ratejax sweep` was given as `--out`.")
    return found
