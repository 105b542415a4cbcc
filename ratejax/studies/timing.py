"""How long runs will take here, from a few timed steps."""

import dataclasses
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ratejax.data import Dataset
from ratejax.training.classifier import named_network
from ratejax.training.config import RunConfig
from ratejax.training.devices import DeviceData
from ratejax.training.loop import run_epoch
from ratejax.training.trainer import Trainer

# Time grows as the parameters in a deeper model, and as little as their root in a wider one.
_GROWTH = 0.75


class _Speed(NamedTuple):
    """A model's seconds."""

    compiling: float
    training: float  # for each image
    evaluating: float  # for each image


def _first_and_second(work: Callable[[], Any]) -> np.ndarray:
    times = [time.perf_counter()]
    for _ in range(2):
        work()
        times.append(time.perf_counter())
    return np.diff(times)


def _measure(config: RunConfig, dataset: Dataset) -> _Speed:
    # A CPU gains little from a larger batch, and can take a minute over one.
    batch, steps = (64, 2) if jax.default_backend() == "cpu" else (config.batch_size, 32)
    batch = min(batch, config.batch_size, len(dataset.splits["train"].labels))
    few = dataset.splits["train"].take(np.arange(batch * steps) % batch)
    data = DeviceData(dataset._replace(splits={"train": few}))
    recipe = {"model": config.model, "width": config.width, "precision": config.precision}
    trainer = Trainer(RunConfig(**recipe, batch_size=batch, augmentation="crop-flip"), data)
    training = _first_and_second(lambda: run_epoch([trainer], lambda _: None))
    evaluating = _first_and_second(lambda: trainer.logits("train"))
    first, second = training + evaluating
    return _Speed(first - second, training[1] / len(few.labels), evaluating[1] / len(few.labels))


def _parameters(config: RunConfig, dataset: Dataset) -> int:
    # The head is left small, as its size says little of the time.
    shape = {"image_shape": dataset.image_shape, "num_classes": 2}
    network = nnx.eval_shape(lambda: named_network(dataclasses.asdict(config), shape))
    return sum(x.size for x in jax.tree.leaves(nnx.state(network, nnx.Param)))


class Timer:
    """Estimates for runs. It times the first model that it meets of each family."""

    def __init__(self) -> None:
        self._timed: dict[tuple, tuple[_Speed, int]] = {}

    def seconds(self, configs: list[RunConfig], dataset: Dataset) -> float:
        """The time of these runs, one after another."""
        models = {(x.model, x.width): x for x in configs}
        sizes = {key: _parameters(config, dataset) for key, config in models.items()}
        speeds = {}
        for key in sorted(sizes, key=sizes.__getitem__):
            family = re.split(r"\d|_a", key[0])[0], dataset.image_shape
            if family not in self._timed:
                self._timed[family] = _measure(models[key], dataset), sizes[key]
            speed, size = self._timed[family]
            factor = (sizes[key] / size) ** _GROWTH
            speeds[key] = _Speed(speed.compiling, *(factor * x for x in speed[1:]))

        train = len(dataset.splits["train"].labels)
        held_out = sum(len(split.labels) for split in dataset.splits.values()) - train
        programs = {(x.model, x.width, x.objective, x.augmentation) for x in configs}
        total = sum(speeds[model, width].compiling for model, width, *_ in programs)
        for config in configs:
            speed, evaluations = (
                speeds[config.model, config.width],
                -(-config.epochs // config.evaluate_every),
            )
            views = 2 if config.objective == "cross-view" else 1
            total += config.epochs * train * views * speed.training
            total += (evaluations * held_out + train) * speed.evaluating
        return total
