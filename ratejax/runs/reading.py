"""Read the plain files of a run's folder."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ratejax.runs.files import local_path, read_json
from ratejax.runs.formats import (
    CONFIG,
    DIVERGED,
    FORMAT,
    HISTORY,
    SUMMARY,
    Arrays,
    upgrade_description,
)

# What zipfile raises depends on which byte of an archive is wrong.
_DAMAGE = ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True, repr=False)
class Run:
    """The results of a finished run. Its splits are `train`, `test` and perhaps `validation`.

    Attributes:
        config: Its settings, as the keywords of `RunConfig`.
        parameters: The number of trainable parameters.
        history: The lines of `metrics.jsonl`, one for each epoch.
        metrics: The final metrics of each split, by name, without augmentation.
        losses: The final per-example log losses of each split.
        logits: The final logits of each split.
        labels: The labels of each split.
        groups: The examples' group ids, for each split that has them.
    """

    config: dict[str, Any]
    parameters: int
    history: list[dict[str, Any]]
    metrics: dict[str, dict[str, float]]
    losses: dict[str, np.ndarray]
    logits: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]
    groups: dict[str, np.ndarray] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Run({self.config['model']}, {len(self.history)} epochs, {self.metrics['test']})"


def read_description(folder: Path) -> dict[str, Any]:
    """The content of `config.json`, in today's format."""
    if not (path := folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}. Pass the folder of one training run.")
    try:
        stored = read_json(path)
    except ValueError:
        # Only a file that begins as ours do can be a damaged one of ours.
        if b'{"format":'.startswith(b"".join(path.read_bytes().split())[:10]):
            raise
        stored = None
    match stored:
        case {"format": int(found)} if found > FORMAT or {"config", "data"} <= set(stored):
            return upgrade_description(stored, folder)
    raise ValueError(f"{folder} has a {CONFIG} that is not ratejax's. Choose another folder.")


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
    match summary := read_json(folder / SUMMARY):
        case {"epochs": int(), "metrics": {"train": {"nll": float()}, "test": {"nll": float()}}}:
            return summary
    raise ValueError(f"{folder / SUMMARY} is damaged. Restore it from a copy.")


def read_arrays(folder: Path, name: str, splits: Iterable[str] = ()) -> Arrays:
    """One of `ARRAYS`, for some splits or else for all, checked against its CRC-32."""
    path, splits = folder / f"{name}.npz", splits or read_summary(folder)["metrics"]
    try:
        with zipfile.ZipFile(path) as archive:
            # np.load would stop where an array's header says, short of the checksum.
            return {x: np.load(io.BytesIO(archive.read(f"{x}.npy"))) for x in splits}
    except FileNotFoundError:
        raise
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged. Restore it from a copy.") from error


def read_run(folder: str | Path) -> Run:
    """The results in the folder of a finished run. A damaged array is an error.

    Args:
        folder: What `ratejax train` was given as `--out`.

    Returns:
        A `Run`.
    """
    folder = local_path(folder)
    description, summary = read_description(folder), read_summary(folder)
    grouped = description["data"].get("grouped")
    return Run(
        description["config"],
        description["parameters"],
        read_history(folder, summary["epochs"]),
        summary["metrics"],
        *(read_arrays(folder, name) for name in ("losses", "logits", "labels")),
        groups=read_arrays(folder, "groups", grouped) if grouped else {},
    )
