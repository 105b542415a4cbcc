"""Write a run's folder, so that an interruption at any moment loses nothing."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ratejax.runs.files import make_folder, replacing, write_json
from ratejax.runs.formats import ARRAYS, CHECKPOINTS, CONFIG, DIVERGED, HISTORY, SUMMARY, Arrays
from ratejax.runs.identity import Completion, difference
from ratejax.runs.locks import locked
from ratejax.runs.reading import Run, read_description, read_history

_WRITTEN = CHECKPOINTS, DIVERGED, HISTORY, SUMMARY, *(f"{x}.npz" for x in ARRAYS)


def log_line(epoch: int, steps: Arrays) -> dict[str, Any]:
    """An epoch's line of the log: the means over its steps, with None where one is not finite."""
    # In a vector, NaN stands for a group that the batch lacked.
    means = {k: np.ma.array(x, mask=np.isnan(x) & (x.ndim > 1)).mean(0) for k, x in steps.items()}
    return {"epoch": epoch} | {name: np.ma.masked_invalid(x).tolist() for name, x in means.items()}


class RunFolder(NamedTuple):
    """The folder of one run. Only the process that holds it may write."""

    path: Path

    def description(self) -> dict[str, Any] | None:
        """That of the run begun here, if any. Files of no run are refused, as they are not ours."""
        # In this order, a run that begins meanwhile is not taken for foreign files.
        foreign = [name for name in _WRITTEN if os.path.lexists(self.path / name)]
        if os.path.lexists(self.path / CONFIG):
            return read_description(self.path)
        if foreign:
            raise ValueError(
                f"{self.path} holds a {foreign[0]} of no known run. Choose another folder."
            )
        return None

    def same_run(self, asked: dict[str, Any], complete: Completion) -> dict[str, Any] | None:
        """The description of the run begun here, if any. Another run than `asked` is refused."""
        if (stored := self.description()) and (how := difference(stored, asked, complete)):
            raise ValueError(f"{self.path} holds another run: {how}")
        return stored

    @property
    def finished(self) -> bool:
        """Whether the results are written."""
        return (self.path / SUMMARY).exists()

    def require_resumable(self, checkpoint: Arrays | None, like: Arrays) -> None:
        """Refuse a checkpoint of other arrays than these, and a finished run without one."""
        if checkpoint is None and self.finished:
            raise ValueError(
                f"The run in {self.path} has finished, but its checkpoint is gone. Read its "
                "results with rj.read_run, or train in another folder."
            )
        stored, needed = ({k: x.shape for k, x in y.items()} for y in (checkpoint or like, like))
        if stored != needed:
            raise ValueError(
                f"The checkpoint in {self.path} is of another model, optimizer or objective. Pass "
                "the same, or choose another folder."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder, and keep other processes out of it."""
        make_folder(self.path)
        with locked(self.path / ".lock", wait=False):
            yield

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """The path of a file, and a message with the cause if writing it fails."""
        try:
            yield self.path / name
        # TensorStore reports a full disk as a ValueError.
        except (OSError, ValueError) as error:
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else error
            raise OSError(
                f"Could not write {self.path / name} ({cause}). If the disk is full, free some "
                "space and repeat the command: the last checkpoint is kept."
            ) from error

    def begin(self, description: dict[str, Any], epochs: int) -> list[dict[str, Any]]:
        """Go on after some epochs, and give their history. Later lines of the log are dropped."""
        history = read_history(self.path, epochs)
        if not self.finished:
            # This also upgrades the format, so that an earlier release keeps away from now on.
            with self.writing(CONFIG) as path:
                write_json(path, description)
            with self.writing(HISTORY) as path, replacing(path) as file:
                file.writelines(json.dumps(line).encode() + b"\n" for line in history)
            (self.path / DIVERGED).unlink(missing_ok=True)
            for name in CONFIG, *_WRITTEN:
                for left_by_a_kill in self.path.glob(f".{name}*.partial"):
                    left_by_a_kill.unlink()
        return history

    def log(self, line: dict[str, Any]) -> None:
        """Add an epoch's line. It is on disk before any checkpoint that counts on it."""
        with self.writing(HISTORY) as path, path.open("a") as file:
            print(json.dumps(line), file=file, flush=True)
            os.fsync(file.fileno())

    def mark_diverged(self, message: str) -> None:
        """Leave word that the run cannot finish."""
        with self.writing(DIVERGED) as path, replacing(path) as file:
            file.write(message.encode() + b"\n")

    def finish(self, run: Run) -> None:
        """Write the results. The summary comes last: it marks them whole."""
        for name in ARRAYS:
            if arrays := getattr(run, name):
                with self.writing(f"{name}.npz") as path, replacing(path) as file:
                    np.savez(file, **arrays)
        with self.writing(SUMMARY) as path:
            write_json(path, {"epochs": len(run.history), "metrics": run.metrics})
