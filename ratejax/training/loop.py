"""The training loop, for one run or for several in lockstep."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ratejax import data as datasets
from ratejax.runs import Run
from ratejax.training.checkpoints import Arrays
from ratejax.training.classifier import Classifier
from ratejax.training.config import RunConfig
from ratejax.training.devices import DeviceData
from ratejax.training.progress import Progress
from ratejax.training.trainer import Trainer


@jax.jit
def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _unstack(tree: Any) -> list[Any]:
    count = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(count)]


def run_epoch(trainers: list[Trainer], on_steps: Callable[[int], None]) -> list[Arrays]:
    """Take each run's state through one more epoch, and give the log of its steps."""
    first, alone = trainers[0], len(trainers) == 1
    inputs = [(x.numbers, x.state) for x in trainers]
    numbers, state = inputs[0] if alone else _stack(inputs)
    batches = first.batches() if alone else np.stack([x.batches() for x in trainers])
    # A scan saves an accelerator its launches, but on a CPU it slows convolutions down.
    calls = first.steps_per_epoch if first.data.platform == "cpu" else 1
    logs = []
    for indices in np.split(batches, calls, axis=-2):
        state, log = first.data.train_steps(
            first.program, numbers, first.data.examples, state, indices
        )
        logs.append(jax.device_get(log))
        on_steps(indices.shape[-2])
        if not np.isfinite(logs[-1]["objective"]).any():
            break
    log = {name: np.concatenate([x[name] for x in logs], axis=-1) for name in logs[0]}
    for trainer, own in zip(trainers, [state] if alone else _unstack(state), strict=True):
        trainer.state = own
    return [log] if alone else [{k: v[i] for k, v in log.items()} for i in range(len(trainers))]


def train_together(trainers: list[Trainer], progress: Progress) -> None:
    """Train runs that differ only in numbers until each is done, under vmap if several."""
    epochs, steps = max(trainers[0].config.epochs, 1), trainers[0].steps_per_epoch
    progress.skip(sum(len(x.history) for x in trainers) / epochs)
    while active := [x for x in trainers if not x.done]:
        logs = run_epoch(active, lambda n: progress.advance(n * len(active) / (epochs * steps)))
        for trainer, log in zip(active, logs, strict=True):
            trainer.end_epoch(log)
            if not trainer.failure:
                progress.epoch(trainer.history[-1], epochs)
    progress.skip(sum(epochs - len(x.history) for x in trainers) / epochs)


def faster_together(trainers: list[Trainer]) -> bool:
    """Whether these runs train faster under vmap than one by one. It spends their states."""

    def seconds(group: list[Trainer]) -> float:
        run_epoch(group, lambda _: None)  # compiles
        start = time.perf_counter()
        run_epoch(group, lambda _: None)
        return time.perf_counter() - start

    try:
        together = seconds(trainers)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return False
    return together < len(trainers) * seconds(trainers[:1])


def train(
    config: RunConfig,
    out: str | Path | None = None,
    *,
    model: nnx.Module | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
) -> tuple[Classifier, Run]:
    """Train a model, or resume the same run in `out`.

    Args:
        config: The data, model, objective and recipe.
        out: The run's folder. With None, nothing is written.
        model: A module of your own that maps images to logits, in place of `config.model`. A copy
            of it is trained.
        devices: The devices to split each batch over; by default all, of all hosts.
        progress: Whether to show the progress and the time left, on standard error.

    Returns:
        The trained `Classifier` and the `Run`'s results.

    Raises:
        DivergedError: If the loss or the weights stop being finite.

    Examples:
        >>> model, run = train(RunConfig(data="digits", model="mlp", epochs=2), progress=False)
        >>> run.losses["test"].shape
        (797,)
    """
    data = DeviceData(datasets.load(config.data, **config.data_options()), devices)
    with closing(Trainer(config, data, model)) as trainer, Progress(1, shown=progress) as shown:
        if out is not None:
            trainer.open(Path(out).expanduser())
        if trainer.history:
            shown.say(f"{out} holds {len(trainer.history)} of {config.epochs} epochs.")
        train_together([trainer], shown)
        return trainer.finish()
