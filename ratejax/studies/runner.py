"""Train the runs of a sweep that are not yet done, or estimate their time."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from flax import nnx

from ratejax import data as datasets
from ratejax.data import cifar
from ratejax.data.dataset import SettingError
from ratejax.runs import read_summary
from ratejax.runs.files import local_path
from ratejax.runs.folder import RunFolder
from ratejax.runs.locks import InUseError
from ratejax.runs.plan import Plan, extend_plan, read_plan
from ratejax.runs.search import status
from ratejax.studies.outcomes import Outcome
from ratejax.studies.selection import grouped
from ratejax.studies.sweep import DEFAULTS, Sweep
from ratejax.studies.timing import Timer, faster_together
from ratejax.training.assembly import assemble, first_network, settled
from ratejax.training.config import RunConfig, completed
from ratejax.training.devices import DeviceData
from ratejax.training.loop import train_together
from ratejax.training.progress import Progress

_REPLICAS_TRIED = 8
_Runs = dict[str, RunConfig]  # under their folders' relative paths


def _part(planned: _Runs, job: int, jobs: int) -> dict[str, list[str]]:
    """A job's runs on each data set. Neighbours share compiled code, so it takes a stretch."""
    if not 0 <= job < jobs:
        raise ValueError(f"`job` counts from 0 to `jobs` - 1, got {job} of {jobs}.")
    paths = list(planned)[len(planned) * job // jobs : len(planned) * (job + 1) // jobs]
    return grouped(paths, lambda path: planned[path].data)


def _checked(planned: _Runs, source: str, data: DeviceData, out: Path) -> _Runs:
    """The settled runs on a data set. Whatever would stop one later stops the sweep now."""
    runs = {k: settled(x, data, RunFolder(out / k)) for k, x in planned.items() if x.data == source}
    if len(set(runs.values())) < len(runs):
        raise SettingError(
            f"The runs on {source} have no augmentation or no weight decay to go without. Set it, "
            "or take it out of `without`.",
            "without",
        )
    for path, config in runs.items():
        asked = {"config": asdict(config), "data": data.description}
        RunFolder(out / path).same_run(asked, completed)
    for config in {(x.model, x.width): x for x in _left(runs, list(runs), out).values()}.values():
        nnx.eval_shape(lambda config=config: first_network(config, data))
    return runs


def _left(runs: _Runs, paths: list[str], out: Path) -> _Runs:
    return {x: runs[x] for x in paths if status(out / x) in ("missing", "busy")}


def _groups(left: _Runs, data: DeviceData, replicas: int | None) -> Iterator[tuple[str, ...]]:
    """The runs that train together."""

    def program(path: str) -> tuple:
        x = left[path]
        return x.model, x.width, x.augmentation, x.precision, x.objective, *x.settings()

    for _, group in itertools.groupby(left, program):
        alike, size = list(group), replicas or 1
        if replicas is None and data.platform != "cpu" and len(alike) > 1:
            tried = alike[:_REPLICAS_TRIED]
            size = len(tried) if faster_together([assemble(left[x], data) for x in tried]) else 1
        yield from itertools.batched(alike, size, strict=False)


def _train_group(group: dict[Path, RunConfig], data: DeviceData, progress: Progress) -> None:
    with ExitStack() as stack:
        trainers = []
        for folder, config in group.items():
            try:
                trainers.append(assemble(config, data, RunFolder(folder)))
                stack.callback(trainers[-1].close)
                progress.say(str(folder))
            except InUseError:
                progress.skip(1)
        if trainers:
            train_together(trainers, progress)
        for trainer in trainers:
            if trainer.failure:
                progress.say(str(trainer.failure))
            else:
                trainer.finish()


def _outcome(folder: Path, config: RunConfig) -> Outcome:
    if (found := status(folder)) == "finished":
        return Outcome(folder, config, found, read_summary(folder)["metrics"])
    # This process has trained all that it could lock, so another has just begun on the rest.
    return Outcome(folder, config, "busy" if found == "missing" else found, None)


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
    out = local_path(out)
    load = lru_cache(1)(lambda source: DeviceData(datasets.load(source, **sweep.data_options())))
    planned = sweep.runs(read_plan(out).defaults)
    part, runs = _part(planned, job, jobs), {}
    for source in part:
        runs |= _checked(planned, source, load(source), out)
    # The default augmentation of other jobs' data is known only to a job that has read it.
    everyone_s = {k: asdict(x.resolved(jax.default_backend(), None)) for k, x in planned.items()}
    extend_plan(out, Plan(everyone_s, DEFAULTS), {k: asdict(x) for k, x in runs.items()})
    left = {source: _left(runs, paths, out) for source, paths in part.items()}
    with Progress(sum(map(len, left.values())), shown=progress, epoch_lines=False) as shown:
        for source in filter(left.get, left):
            for together in _groups(left[source], load(source), replicas):
                _train_group({out / x: planned[x] for x in together}, load(source), shown)
    return [_outcome(out / x, runs[x]) for paths in part.values() for x in paths]


def estimate_time(sweep: Sweep, out: Path | None, job: int, jobs: int) -> tuple[int, float]:
    """How many runs a job has left, and about how many seconds they take. It writes nothing."""
    timer, count, seconds = Timer(), 0, 0.0
    with TemporaryDirectory() as empty:
        out = local_path(out or empty)
        planned = sweep.runs(read_plan(out).defaults)
        for source, paths in _part(planned, job, jobs).items():
            blank = source in cifar.VERSIONS and cifar.blank(source)
            data = DeviceData(datasets.load(blank or source, **sweep.data_options()))
            data.description |= {"sha256": None} if blank else {}
            left = _left(_checked(planned, source, data, out), paths, out)
            count, seconds = count + len(left), seconds + timer.seconds(list(left.values()), data)
    return count, seconds
