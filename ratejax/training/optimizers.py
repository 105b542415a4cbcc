"""The trainer's optimizers. Their numbers may be traced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax


@jax.tree_util.register_static
@dataclass(frozen=True)
class Cosine:
    """A learning rate that rises in a line over the first steps, and then falls to 0."""

    warmup: int
    steps: int

    def peaking_at(self, rate: Any) -> optax.Schedule:
        """The schedule."""
        shape = optax.warmup_cosine_decay_schedule(0, 1, self.warmup, max(self.steps, 1))
        return lambda step: rate * jax.numpy.asarray(shape(step))


def _sgd(cosine: Cosine, rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    sgd = optax.sgd(cosine.peaking_at(rate), momentum, nesterov=True)
    return optax.chain(optax.add_decayed_weights(decay), sgd)


def _adamw(cosine: Cosine, rate: Any, momentum: Any, decay: Any) -> optax.GradientTransformation:
    return optax.adamw(cosine.peaking_at(rate), momentum, weight_decay=decay)


class Optimizer(NamedTuple):
    """How to build an optimizer, and its default learning rate."""

    build: Callable[[Cosine, Any, Any, Any], optax.GradientTransformation]
    learning_rate: float


OPTIMIZERS = {"sgd": Optimizer(_sgd, 0.1), "adamw": Optimizer(_adamw, 1e-3)}
