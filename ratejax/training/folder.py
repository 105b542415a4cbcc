"""A run's folder, written so that an interruption at any moment loses nothing."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from ratejax import runs
from ratejax.training import checkpoints
from ratejax.training.checkpoints import Arrays

CHECKPOINTS = "checkpoints"
_WRITTEN = (
    CHECKPOINTS,
    runs.DIVERGED,
    runs.HISTORY,
    runs.SUMMARY,
    *(f"{x}.npz" for x in runs.ARRAYS),
)


class FolderInUseError(OSError):
    """Another live process is training in the folder."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes its name only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _identity(description: dict[str, Any]) -> dict[str, Any]:
    """What makes two runs the same. Data is known by its content, as files move."""
    hashes = {
        "data": description["data"]["sha256"],
        "architecture": description.get("architecture"),
    }
    return description["config"] | {f"the hash of the {k}": v[:12] for k, v in hashes.items() if v}


def require_same_run(path: Path, description: dict[str, Any]) -> None:
    """Refuse a folder that holds anything of another run."""
    if not (path / runs.CONFIG).exists():
        if foreign := [name for name in _WRITTEN if (path / name).exists()]:
            raise ValueError(f"{path} holds a {foreign[0]} of no known run. Choose another folder.")
        return
    there, here = _identity(runs.read_description(path)), _identity(description)
    changes = [
        f"{name} is {there.get(name)} there and {value} here"
        for name, value in here.items()
        if name != "data" and there.get(name) != value
    ]
    if changes:
        raise ValueError(
            f"{path} holds another run: {'; '.join(changes)}. Choose another folder, or repeat "
            f"the settings in its {runs.CONFIG} to resume it."
        )


class RunFolder:
    """The one writer of a folder, until it is closed."""

    def __init__(self, path: Path, description: dict[str, Any]) -> None:
        self.path = path
        require_same_run(path, description)
        runs.make_folder(path)
        # The system frees this lock however its process ends.
        self._lock = filelock.FileLock(path / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FolderInUseError(
                f"Another process is training in {path}. Wait for it, or choose another folder."
            ) from None
        try:
            require_same_run(path, description)  # another run may have come and gone meanwhile
            if not (path / runs.CONFIG).exists():
                self._write_json(runs.CONFIG, description)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Let other processes in."""
        self._lock.release()

    @property
    def finished(self) -> bool:
        """Whether the results are written."""
        return (self.path / runs.SUMMARY).exists()

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        try:
            yield
        # TensorStore reports a full disk as a ValueError.
        except (OSError, ValueError) as error:
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else error
            raise OSError(
                f"Could not write {self.path / what} ({cause}). If the disk is full, free some "
                "space and repeat the command: the last checkpoint is kept."
            ) from error

    @contextmanager
    def _replacing(self, name: str) -> Iterator[IO[bytes]]:
        with self._writing(name), replacing(self.path / name) as file:
            yield file

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        with self._replacing(name) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")

    def resume(self) -> tuple[list[dict[str, Any]], Arrays | None]:
        """The history and state at the last checkpoint. Later lines of the log are dropped."""
        epoch, arrays = checkpoints.restore(self.path / CHECKPOINTS) or (0, None)
        if self.finished:
            if arrays is None:
                raise ValueError(
                    f"The run in {self.path} has finished, but its checkpoint is gone. Read its "
                    "results with rj.read_run, or train in another folder."
                )
            return runs.read_history(self.path, epoch), arrays
        history = runs.read_history(self.path, epoch)
        with self._replacing(runs.HISTORY) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in history)
        (self.path / runs.DIVERGED).unlink(missing_ok=True)
        return history, arrays

    def log(self, line: dict[str, Any]) -> None:
        """Add an epoch's line. It is on disk before any checkpoint that counts on it."""
        with self._writing(runs.HISTORY), (self.path / runs.HISTORY).open("a") as file:
            print(json.dumps(line), file=file, flush=True)
            os.fsync(file.fileno())

    def save(self, epoch: int, arrays: Arrays) -> None:
        """Replace the checkpoint, unless it is this epoch's already."""
        if not self.finished:
            with self._writing(CHECKPOINTS):
                checkpoints.save(self.path / CHECKPOINTS, epoch, arrays)

    def mark_diverged(self, message: str) -> None:
        """Leave word that the run cannot finish."""
        with self._replacing(runs.DIVERGED) as file:
            file.write(message.encode() + b"\n")

    def finish(self, run: runs.Run) -> None:
        """Write the results, unless they are there. The summary comes last: it marks them whole."""
        if self.finished:
            return
        for name in runs.ARRAYS:
            with self._replacing(f"{name}.npz") as file:
                np.savez(file, **getattr(run, name))
        self._write_json(runs.SUMMARY, {"epochs": len(run.history), "metrics": run.metrics})
