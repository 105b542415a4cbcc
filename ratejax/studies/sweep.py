"""Train every run of a grid that is not yet done."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal, NamedTuple

from flax import nnx

from ratejax import data as datasets
from ratejax.analysis import runs
from ratejax.studies.grid import Sweep
from ratejax.training.classifier import named_network
from ratejax.training.config import RunConfig
from ratejax.training.devices import DeviceData
from ratejax.training.folder import FolderInUseError, require_same_run
from ratejax.training.loop import faster_together, train_together
from ratejax.training.progress import Progress
from ratejax.training.trainer import Trainer

_REPLICAS_TRIED = 8
_Runs = list[tuple[Path, RunConfig]]


class Outcome(NamedTuple):
    """How one run of a sweep stands.

    Attributes:
        folder: Its folder.
        config: Its settings.
        status: "finished", "diverged", or "busy" if another process is training it.
        metrics: If it has finished, the final metrics of each split.
    """

    folder: Path
    config: RunConfig
    status: Literal["finished", "diverged", "busy"]
    metrics: dict[str, dict[str, float]] | None


def _outcome(folder: Path, config: RunConfig) -> Outcome:
    if (folder / runs.SUMMARY).exists():
        return Outcome(folder, config, "finished", runs.read_summary(folder)["metrics"])
    return Outcome(
        folder, config, "diverged" if (folder / runs.DIVERGED).exists() else "busy", None
    )


def _unfinished(planned: _Runs, data: DeviceData) -> _Runs:
    """The runs that are left. Whatever would stop one of them later stops the sweep now."""
    for folder, config in planned:
        settings = dataclasses.asdict(config.resolved(data.platform))
        require_same_run(folder, {"config": settings, "data": data.description})
        config.require_unsaturated(min(config.batch_size, len(data.labels["train"])))
    left = [run for run in planned if _outcome(*run).status == "busy"]
    for config in {(config.model, config.width): config for _, config in left}.values():
        nnx.eval_shape(lambda c=config: named_network(dataclasses.asdict(c), data.description))
    return left


def _groups(left: _Runs, data: DeviceData, replicas: int | None) -> Iterator[_Runs]:
    """The runs that train together."""

    def program(run: tuple[Path, RunConfig]) -> tuple:
        return run[1].model, run[1].width, run[1].objective, sorted(run[1].settings())

    for _, group in itertools.groupby(left, program):
        alike, size = list(group), replicas or 1
        if replicas is None and data.platform != "cpu" and len(alike) > 1:
            tried = [Trainer(config, data) for _, config in alike[:_REPLICAS_TRIED]]
            size = len(tried) if faster_together(tried) else 1
            del tried
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _train_group(group: _Runs, data: DeviceData, progress: Progress) -> None:
    with ExitStack() as stack:
        trainers = []
        for folder, config in group:
            trainer = stack.enter_context(closing(Trainer(config, data)))
            try:
                trainer.open(folder)
            except FolderInUseError:
                progress.skip(1)
            else:
                progress.say(str(folder))
                trainers.append(trainer)
        if trainers:
            train_together(trainers, progress)
        for trainer in trainers:
            if trainer.failure:
                progress.say(str(trainer.failure))
            else:
                trainer.finish()


def run_sweep(
    sweep: Sweep,
    out: str | Path,
    *,
    job: int = 0,
    jobs: int = 1,
    replicas: int | None = None,
    progress: bool = True,
) -> list[Outcome]:
    """Train a grid of runs. It resumes unfinished ones, and skips finished and diverged ones.

    Args:
        sweep: The grid.
        out: The folder that holds the runs' folders.
        job: Which part of the grid to train, from 0 to `jobs` - 1.
        jobs: Into how many parts the grid is split, for the jobs of a cluster's array.
        replicas: How many runs to train together under vmap. By default 1 on a CPU; on an
            accelerator up to 8, if a trial epoch shows that to be faster.
        progress: Whether to show the progress and the time left, on standard error.

    Returns:
        An `Outcome` for each run of this part.
    """
    if not 0 <= job < jobs:
        raise ValueError(f"`job` counts from 0 to `jobs` - 1, got {job} of {jobs}.")
    if replicas is not None and replicas < 1:
        raise ValueError(f"`replicas` must be at least 1, got {replicas}.")
    planned = [(Path(out).expanduser() / path, config) for path, config in sweep.runs().items()]
    # Neighbours share compiled code, so a job takes a stretch of them.
    planned = planned[len(planned) * job // jobs : len(planned) * (job + 1) // jobs]
    with Progress(len(planned), shown=progress, epoch_lines=False) as shown:
        for source, group in itertools.groupby(planned, lambda run: run[1].data):
            data, on_data = DeviceData(datasets.load(source, **sweep.data_options())), list(group)
            left = _unfinished(on_data, data)
            shown.skip(len(on_data) - len(left))
            for together in _groups(left, data, replicas):
                _train_group(together, data, shown)
    return [_outcome(*run) for run in planned]
