"""Train the runs of a sweep that are not yet done, or estimate their time."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from flax import nnx

from ratejax import data as datasets
from ratejax.data import Dataset, cifar, variants
from ratejax.studies.outcomes import Outcome, outcome
from ratejax.studies.plan import extend_plan
from ratejax.studies.selection import grouped
from ratejax.studies.sweep import Sweep
from ratejax.studies.timing import Timer
from ratejax.training.classifier import named_network
from ratejax.training.config import RunConfig
from ratejax.training.devices import DeviceData
from ratejax.training.folder import FolderInUseError, require_same_run
from ratejax.training.loop import faster_together, train_together
from ratejax.training.progress import Progress
from ratejax.training.trainer import Trainer

_REPLICAS_TRIED = 8
_Runs = list[tuple[Path, RunConfig]]


def _part(sweep: Sweep, out: Path, job: int, jobs: int) -> dict[str, _Runs]:
    """A job's runs on each data set."""
    if not 0 <= job < jobs:
        raise ValueError(f"`job` counts from 0 to `jobs` - 1, got {job} of {jobs}.")
    planned = [(out / path, config) for path, config in sweep.runs().items()]
    # Neighbours share compiled code, so a job takes a stretch of them.
    planned = planned[len(planned) * job // jobs : len(planned) * (job + 1) // jobs]
    return grouped(planned, lambda run: run[1].data)


def _unfinished(planned: _Runs, dataset: Dataset, sha256: str | None) -> _Runs:
    """The runs that are left. Whatever would stop one of them later stops the sweep now."""
    data = {
        "sha256": sha256,
        "image_shape": dataset.image_shape,
        "num_classes": dataset.num_classes,
    }
    for folder, config in planned:
        settings = dataclasses.asdict(config.resolved(jax.default_backend()))
        require_same_run(folder, {"config": settings, "data": data})
        config.require_unsaturated(min(config.batch_size, len(dataset.splits["train"].labels)))
    left = [run for run in planned if outcome(*run).status in ("missing", "busy")]
    for config in {(config.model, config.width): config for _, config in left}.values():
        nnx.eval_shape(lambda c=config: named_network(dataclasses.asdict(c), data))
    return left


def _groups(left: _Runs, data: DeviceData, replicas: int | None) -> Iterator[_Runs]:
    """The runs that train together."""

    def program(run: tuple[Path, RunConfig]) -> tuple:
        config = run[1]
        return config.model, config.width, config.augmentation, config.objective, *config.settings()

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
    if replicas is not None and replicas < 1:
        raise ValueError(f"`replicas` must be at least 1, got {replicas}.")
    out = Path(out).expanduser()
    load = lru_cache(1)(lambda source: datasets.load(source, **sweep.data_options()))
    part = _part(sweep, out, job, jobs)
    left = {x: _unfinished(runs, load(x), load(x).fingerprint()) for x, runs in part.items()}
    extend_plan(out, {k: x.resolved(jax.default_backend()) for k, x in sweep.runs().items()})
    with Progress(sum(map(len, left.values())), shown=progress, epoch_lines=False) as shown:
        for source in filter(left.get, left):
            data = DeviceData(load(source))
            load.cache_clear()
            for together in _groups(left[source], data, replicas):
                _train_group(together, data, shown)
    outcomes = (outcome(*run) for runs in part.values() for run in runs)
    # This process has trained all that it could lock, so another has just begun on the rest.
    return [x._replace(status="busy") if x.status == "missing" else x for x in outcomes]


def estimate_time(sweep: Sweep, out: Path | None, job: int, jobs: int) -> tuple[int, float]:
    """How many runs a job has left, and about how many seconds they take. It writes nothing."""
    timer, count, seconds = Timer(), 0, 0.0
    with TemporaryDirectory() as empty:
        for source, runs in _part(sweep, Path(out or empty).expanduser(), job, jobs).items():
            if source in cifar.VERSIONS:
                dataset = variants.sized(cifar.blank(source), sweep.validation, sweep.subset, 0)
                left = _unfinished(runs, dataset, None)
            else:
                dataset = datasets.load(source, **sweep.data_options())
                left = _unfinished(runs, dataset, dataset.fingerprint())
            count += len(left)
            seconds += timer.seconds([config for _, config in left], dataset)
    return count, seconds
