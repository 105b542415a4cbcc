"""Data and a model so small that a run's folder takes a few kilobytes."""

import jax
import numpy as np
from flax import nnx

from ratejax.training import train


class Tiny(nnx.Module):
    def __init__(self, inputs=8, classes=3, dropout=0.25, seed=0):
        rngs = nnx.Rngs(seed)
        self.dense = nnx.Linear(inputs, classes, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.dense(self.dropout(x.reshape(len(x), -1)))


def quiet(config, out=None, devices=None, **options):
    return train(config, out, devices=devices or jax.devices()[:1], progress=False, **options)


def examples(*shape, count=48):
    """Three classes, whose means differ."""
    random, labels = np.random.RandomState(0), np.arange(count) % 3
    return np.float32(random.randn(3, *shape)[labels] + random.randn(count, *shape)), labels


def save_data():
    """Write rows.npz and images.npz in the working folder."""
    for name, (x, y) in {"rows": examples(1, 8), "images": examples(32, 32)}.items():
        np.savez(name, x_train=x[:36], y_train=y[:36], x_test=x[36:], y_test=y[36:])


# The commands by which release 0.2.0 began the folders in stored/0.2.0.tar.gz.
RECIPE = {"epochs": 3, "batch_size": 12, "learning_rate": 0.05}
RUNS = {
    "finished": RECIPE | {"data": "rows.npz", "validation": 12},
    "killed": RECIPE | {"data": "rows.npz", "objective": "inverse-rate"},
    "killed-sketch": RECIPE | {"data": "rows.npz", "objective": "kl-dro", "decay": 0.9},
}
SWEEP = RECIPE | {"data": "images.npz", "model": "lenet", "width": 0.17, "strength": 3}
SWEEP |= {"objective": ("inverse-rate", "cross-view")}
