"""A progress bar and a line for each epoch, on standard error."""

import time
from datetime import timedelta
from typing import Any, Self

import jax
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bar

_SHOWN = "train_nll", "pull", "validation_nll", "validation_top1", "test_nll", "test_top1"


class Progress:
    """How far some runs have come. Without a terminal there are lines but no bar."""

    def __init__(self, runs: int, *, shown: bool = True, epoch_lines: bool = True) -> None:
        quiet = not shown or jax.process_index() > 0
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Bar(*columns, console=self._console, transient=True, disable=quiet)
        self._task = self._bar.add_task("compiling", total=runs)
        self._epoch_lines, self._left = epoch_lines, float(runs)
        self._start: float | None = None
        self._timed = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def skip(self, runs: float) -> None:
        """Count work that takes no time now."""
        self._left -= runs
        self._bar.advance(self._task, runs)

    def advance(self, runs: float) -> None:
        """Count work just done. The first is not timed, as it includes compiling."""
        if self._start is None:
            self._start = time.monotonic()
        else:
            self._timed += runs
        self.skip(runs)
        self._bar.update(self._task, description=self._time_left())

    def _time_left(self) -> str:
        if self._start is None or not self._timed:
            return ""
        seconds = (time.monotonic() - self._start) / self._timed * max(self._left, 0)
        return f"{timedelta(seconds=round(seconds))} left"

    def say(self, *parts: str) -> None:
        """Print a line, with the time left."""
        self._console.print(*parts, self._time_left(), sep="  ", soft_wrap=True)

    def epoch(self, line: dict[str, Any], epochs: int) -> None:
        """Print an epoch's main metrics."""
        if self._epoch_lines:
            shown = (f"{name} {line[name]:.4f}" for name in _SHOWN if name in line)
            self.say(f"epoch {line['epoch']}/{epochs}", *shown)
