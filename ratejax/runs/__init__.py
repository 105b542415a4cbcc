"""The plain files of a run's folder. Reading them needs neither Flax nor Orbax."""

import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ratejax.runs.files import make_folder as make_folder
from ratejax.runs.files import read_json as read_json

FORMAT = 1
CONFIG, HISTORY, SUMMARY = "config.json", "metrics.jsonl", "summary.json"
DIVERGED = "diverged.txt"
ARRAYS = "losses", "logits", "labels"  # each is an .npz file with an array for each split


@dataclass(frozen=True, repr=False)
class Run:
    """The results of a finished run. Its splits are `train`, `test` and perhaps `validation`.

    Attributes:
        config: Its settings, as the keywords of `RunConfig`.
        parameters: The number of trainable parameters.
        history: The lines of `metrics.jsonl`, one for each epoch.
        metrics: The final `Metrics` of each split, by name, without augmentation.
        losses: The final per-example log losses of each split.
        logits: The final logits of each split.
        labels: The labels of each split.
    """

    config: dict[str, Any]
    parameters: int
    history: list[dict[str, Any]]
    metrics: dict[str, dict[str, float]]
    losses: dict[str, np.ndarray]
    logits: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]

    def __repr__(self) -> str:
        return f"Run({self.config['model']}, {len(self.history)} epochs, {self.metrics['test']})"


def read_description(folder: Path) -> dict[str, Any]:
    """The content of `config.json`, if this release can read the folder."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}. Pass the folder of one training run.")
    description = read_json(folder / CONFIG)
    found = description.get("format") if isinstance(description, dict) else None
    if not isinstance(found, int):
        raise ValueError(f"{folder} has a {CONFIG} that is not ratejax's. Choose another folder.")
    if found != FORMAT:
        raise ValueError(f"{folder} has format {found}, not {FORMAT}. Upgrade ratejax to read it.")
    return description


def read_history(folder: Path, epochs: int) -> list[dict[str, Any]]:
    """The lines of the first epochs. An interrupted run may have written more."""
    path = folder / HISTORY
    try:
        lines = path.read_bytes().splitlines() if epochs else []
        return [json.loads(lines[epoch]) for epoch in range(epochs)]
    except (ValueError, IndexError, FileNotFoundError) as error:
        raise ValueError(
            f"{path} lacks some of {epochs} epochs. Restore it from a copy."
        ) from error


def read_summary(folder: Path) -> dict[str, Any]:
    """The content of `summary.json`, which only a finished run has."""
    if (folder / DIVERGED).exists():
        raise ValueError(f"{folder} has no results. {(folder / DIVERGED).read_text().strip()}")
    if not (folder / SUMMARY).exists():
        raise ValueError(f"The run in {folder} has not finished. Repeat its command to resume it.")
    return read_json(folder / SUMMARY)


def read_arrays(folder: Path, name: str, splits: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """One of `ARRAYS`, for some splits or else for all."""
    path = folder / f"{name}.npz"
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return {split: stored[split] for split in splits or stored}
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged. Restore it from a copy.") from error


def read_run(folder: str | Path) -> Run:
    """The results in the folder of a finished run.

    Args:
        folder: What `ratejax train` was given as `--out`.

    Returns:
        A `Run`.
    """
    folder = Path(folder).expanduser()
    description, summary = read_description(folder), read_summary(folder)
    return Run(
        description["config"],
        description["parameters"],
        read_history(folder, summary["epochs"]),
        summary["metrics"],
        *(read_arrays(folder, name) for name in ARRAYS),
    )
