"""The training loop, for one run or for several in lockstep."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ratejax.runs.formats import Arrays
from ratejax.training.devices import enough_memory
from ratejax.training.progress import Progress
from ratejax.training.trainer import Trainer


@jax.jit
def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _unstack(states: Any) -> list[Any]:
    return [jax.tree.map(lambda x, i=i: x[i], states) for i in range(len(states.step))]


@enough_memory()
def run_epoch(
    trainers: list[Trainer], on_steps: Callable[[int], Any] = id, steps: int | None = None
) -> list[Arrays]:
    """Take each run's state through one more epoch, or its first steps, and give their log."""
    data, alone = trainers[0].data, len(trainers) == 1
    inputs = [(x.program, x.state) for x in trainers]
    program, state = inputs[0] if alone else _stack(inputs)
    batches = np.stack([x.batches()[:steps] for x in trainers])
    # A scan saves an accelerator its launches, but on a CPU it slows convolutions down.
    logs, calls = [], batches.shape[1] if data.platform == "cpu" else 1
    for indices in np.split(batches, calls, axis=1):
        state, log = data.train_steps(
            program, data.examples, state, indices[0] if alone else indices
        )
        logs.append(jax.device_get(log))
        on_steps(indices.shape[1])
        if not np.isfinite(logs[-1]["objective"]).any():
            break
    log = {name: np.concatenate([x[name] for x in logs], 0 if alone else 1) for name in logs[0]}
    for trainer, own in zip(trainers, [state] if alone else _unstack(state), strict=True):
        trainer.state = own
    return [log] if alone else [{k: v[i] for k, v in log.items()} for i in range(len(trainers))]


@enough_memory()
def train_together(
    trainers: list[Trainer], progress: Progress, on_epoch: Callable[[dict], Any] | None = None
) -> None:
    """Train runs that differ only in numbers until each is done, under vmap if several."""
    epochs, steps = max(trainers[0].course.epochs, 1), trainers[0].steps_per_epoch
    progress.skip(sum(len(x.history) for x in trainers) / epochs)
    while active := [x for x in trainers if not x.done]:
        logs = run_epoch(active, lambda n: progress.advance(n * len(active) / (epochs * steps)))
        for trainer, log in zip(active, logs, strict=True):
            trainer.end_epoch(log)
            if not trainer.failure:
                progress.epoch(trainer.history[-1], epochs)
                if on_epoch:
                    on_epoch(copy.deepcopy(trainer.history[-1]))
    progress.skip(sum(epochs - len(x.history) for x in trainers) / epochs)
