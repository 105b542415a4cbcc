"""How long runs will take here, from a few timed steps."""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from ratejax.models.variables import count_parameters
from ratejax.training.assembly import assemble, first_network
from ratejax.training.config import RunConfig
from ratejax.training.devices import DeviceData
from ratejax.training.loop import run_epoch
from ratejax.training.trainer import Trainer

# Time grows as the parameters in a deeper model, and as little as their root in a wider one.
_GROWTH = 0.75


class _Speed(NamedTuple):
    """A model's seconds."""

    compiling: float
    training: float  # for each example
    evaluating: float  # for each example


def _first_and_second(work: Callable[[], Any]) -> np.ndarray:
    """The seconds of two calls, of which the first compiles."""
    times = [time.perf_counter()]
    for _ in range(2):
        work()
        times.append(time.perf_counter())
    return np.diff(times)


def faster_together(trainers: list[Trainer]) -> bool:
    """Whether these runs train faster under vmap than one by one. It spends their states."""
    try:
        together = _first_and_second(lambda: run_epoch(trainers))[1]
    except MemoryError:
        return False
    return bool(together < len(trainers) * _first_and_second(lambda: run_epoch(trainers[:1]))[1])


def _measure(config: RunConfig, data: DeviceData) -> _Speed:
    # A CPU gains little from a larger batch, and can take a minute over one.
    batch, steps = (64, 2) if data.platform == "cpu" else (config.batch_size, 32)
    kept = {x: getattr(config, x) for x in ("model", "width", "precision", "optimizer")}
    trainer = assemble(RunConfig(**kept, batch_size=min(batch, config.batch_size)), data)
    few = trainer.batches()[:steps].ravel()
    training = _first_and_second(lambda: run_epoch([trainer], steps=steps))
    evaluating = _first_and_second(lambda: trainer.logits(few))
    first, second = training + evaluating
    return _Speed(first - second, training[1] / len(few), evaluating[1] / len(few))


def _parameters(config: RunConfig, data: DeviceData) -> int:
    """All but the head's, whose size says little of the time."""
    network = nnx.eval_shape(lambda: first_network(config, data))
    return count_parameters(*network.layers[:-1])


class Timer:
    """Estimates for runs. It times the first model that it meets of each family."""

    def __init__(self) -> None:
        self._timed: dict[tuple, tuple[_Speed, int]] = {}

    def seconds(self, configs: list[RunConfig], data: DeviceData) -> float:
        """The time of these runs, one after another."""
        models = {(x.model, x.width): x for x in configs}
        sizes = {key: _parameters(config, data) for key, config in models.items()}
        speeds = {}
        for key in sorted(sizes, key=sizes.__getitem__):
            family = re.split(r"\d|_a", key[0])[0], data.image_shape
            if family not in self._timed:
                self._timed[family] = _measure(models[key], data), sizes[key]
            speed, size = self._timed[family]
            factor = (sizes[key] / size) ** _GROWTH
            speeds[key] = _Speed(speed.compiling, *(factor * x for x in speed[1:]))

        train = len(data.labels["train"])
        held_out = sum(map(len, data.labels.values())) - train
        programs = {(x.model, x.width, x.objective, x.augmentation) for x in configs}
        total = sum(speeds[model, width].compiling for model, width, *_ in programs)
        for x in configs:
            speed, evaluations = speeds[x.model, x.width], -(-x.epochs // x.evaluate_every)
            total += x.epochs * train * x.record.views * speed.training
            total += (evaluations * held_out + train) * speed.evaluating
        return total
