"""What the trainer's objectives and options cost, on a model so small that it hides nothing."""

import tempfile
import time

import jax
import measure
import numpy as np
import optax
import tyro
from flax import nnx

import ratejax as rj
from ratejax.training import RunConfig, keep_freed_memory, train
from ratejax.training.objectives import OBJECTIVES

FEATURES, CLASSES, EPOCHS, ROUNDS = 64, 100, 4, 3


def times(data, settings, parts):
    """Seconds until the first epoch ends, and of a later one."""
    rngs, ends = nnx.Rngs(0), [time.perf_counter()]
    layers = nnx.Linear(FEATURES, 256, rngs=rngs), nnx.relu, nnx.Linear(256, CLASSES, rngs=rngs)
    train(
        RunConfig(epochs=EPOCHS, learning_rate=0.01, **settings),
        model=nnx.Sequential(*layers),
        data=data,
        on_epoch=lambda line: ends.append(time.perf_counter()),
        progress=False,
        **parts,
    )
    first, *later = np.diff(ends)
    return float(first), float(np.median(later))


def each_option(data):
    with tempfile.TemporaryDirectory() as folder:
        options = {name: ({"objective": name}, {}) for name in OBJECTIVES} | {
            "adamw": ({"optimizer": "adamw"}, {}),
            "own optimizer": ({}, {"optimizer": optax.lion(1e-4)}),
            "a folder": ({}, {"out": folder}),
        }
        return {name: times(data, *option) for name, option in options.items()}


def main(sizes: tuple[int, ...] = (5000, 100_000)):
    """Print a table for each number of training rows."""
    keep_freed_memory()
    measure.print_machine("flax")
    measure.seconds(jax.jit(jax.numpy.sin), 1.0)  # starts the compiler
    for n in sizes:
        rng = np.random.default_rng(0)
        x = rng.standard_normal((n + 1000, FEATURES), np.float32)
        arrays = x, (x @ rng.normal(size=(FEATURES, CLASSES))).argmax(1), np.arange(len(x)) % 8
        data = rj.data.from_arrays([x[:n] for x in arrays], test=[x[n:] for x in arrays])
        row = measure.table(f"{n:,} rows", "option", "first epoch, s", "later, s", "over mean's")
        # The options take turns, so that a slow spell does not pass for one's cost.
        rounds = [each_option(data) for _ in range(ROUNDS)]
        later = {name: min(found[name][1] for found in rounds) for name in rounds[0]}
        for name, (first, _) in rounds[0].items():
            row(name, first, later[name], later[name] / later["mean"])


if __name__ == "__main__":
    tyro.cli(main)
