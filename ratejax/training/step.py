"""The pure parts of training: steps and predictions.

Every number of a run is traced, so runs that differ only in numbers share one compilation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ratejax.data.augment import Augmentation, augment
from ratejax.objectives.cross_entropy import log_loss
from ratejax.objectives.cross_view import cross_view_loss
from ratejax.objectives.transforms import (
    LossTransform,
    inverse_rate_transform,
    kl_dro_transform,
    tilted_risk_transform,
)
from ratejax.training.config import Objective, Precision

_TRANSFORMS: dict[Objective, Callable[..., LossTransform]] = {
    "inverse-rate": inverse_rate_transform,
    "kl-dro": kl_dro_transform,
    "tilted-risk": tilted_risk_transform,
}


class Program(NamedTuple):
    """What a compiled step depends on, besides shapes."""

    graph: nnx.GraphDef
    objective: Objective
    augmentation: Augmentation
    precision: Precision
    mesh: Mesh


class Numbers(NamedTuple):
    """A run's constants."""

    seed: Any
    learning_rate: Any
    momentum: Any
    weight_decay: Any
    total_steps: Any
    settings: dict[str, Any]  # the objective's


class TrainState(NamedTuple):
    """All that changes in a step."""

    step: Array
    params: dict
    buffers: dict  # batch statistics and dropout's keys
    velocity: dict
    transform: Any


class Examples(NamedTuple):
    """All of a data set's examples, with the training set's channel statistics."""

    images: Any
    labels: Any
    mean: Any
    deviation: Any


def loss_transform(objective: Objective, settings: dict[str, Any]) -> LossTransform | None:
    """The objective's transform, or None if it is a plain mean over examples."""
    return _TRANSFORMS[objective](**settings) if objective in _TRANSFORMS else None


def normalise(images: Array, mean: Array, deviation: Array) -> Array:
    """Images as they are stored, in the units that the model is trained on."""
    return (images.astype(jnp.float32) - mean) / deviation


def _spread(mesh: Mesh, x: Array) -> Array:
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec("batch")))


def _objective(
    name: Objective, settings: dict[str, Array], views: Array, labels: Array, state: Any
) -> tuple[Array, Any, dict[str, Array]]:
    """The objective of each view's logits, its new state, and what to log."""
    logits = views[0]
    losses = log_loss(logits, labels)
    log = {"train_nll": losses.mean(), "train_top1": jnp.mean(logits.argmax(-1) == labels)}
    if transform := loss_transform(name, settings):
        value, state, diagnostics = transform.update(losses, state)
        return value, state, log | diagnostics._asdict()
    if name == "label-smoothing":
        targets = jax.nn.one_hot(labels, logits.shape[-1])
        targets = optax.smooth_labels(targets, settings["smoothing"])  # pyright: ignore
        losses = optax.softmax_cross_entropy(logits, targets)
    elif name == "cross-view":
        losses = cross_view_loss(views, labels, lam=settings["lam"], strength=settings["strength"])
    elif name == "focal":
        # Optax has only the binary form. On the label's log-odds it is -(1 - p)^γ log p.
        own = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
        odds = jnp.sum(logits, axis=-1, where=own) - jax.nn.logsumexp(logits, -1, where=~own)
        losses = optax.sigmoid_focal_loss(odds, jnp.ones_like(odds), gamma=settings["gamma"])  # pyright: ignore
    return jnp.mean(losses), state, log


def _views(
    program: Program, numbers: Numbers, examples: Examples, step: Array, indices: Array
) -> list[Array]:
    """The batch's augmented images, and for cross-view a second, harder version of them."""

    def view(key: Array) -> Array:
        images = augment(key, examples.images[indices], program.augmentation)
        return normalise(images, examples.mean, examples.deviation)

    # Counting down keeps these keys apart from those of the initial weights, which count up.
    key = jax.random.fold_in(jax.random.key(numbers.seed), ~step)
    views = [view(key)]
    if program.objective == "cross-view":
        # The first view splits its key, which uses the lowest numbers.
        images, blend = view(jax.random.fold_in(key, 101)), numbers.settings["blend"]
        views.append((1 - blend) * images + blend * jnp.roll(images, 1, axis=0))
    return [_spread(program.mesh, images.astype(program.precision)) for images in views]


def _step(
    program: Program, numbers: Numbers, examples: Examples, state: TrainState, indices: Array
) -> tuple[TrainState, dict[str, Array]]:
    indices = _spread(program.mesh, indices)
    first, *others = _views(program, numbers, examples, state.step, indices)
    labels = examples.labels[indices]

    def loss(params: dict) -> tuple[Array, Any]:
        model = nnx.merge(program.graph, params, state.buffers, copy=True)
        logits = model(first)
        # Batch norm keeps the statistics of the first view alone, which test images resemble.
        buffers = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))
        views = jnp.stack([logits, *map(model, others)]).astype(jnp.float32)
        value, transform, log = _objective(
            program.objective, numbers.settings, views, labels, state.transform
        )
        return value, (buffers, transform, {"objective": value} | log)

    grads, (buffers, transform, log) = jax.grad(loss, has_aux=True)(state.params)
    grads = optax.tree.add_scale(grads, numbers.weight_decay, state.params)
    direction, momentum = optax.trace(numbers.momentum, nesterov=True).update(
        grads, optax.TraceState(state.velocity)
    )
    rate = numbers.learning_rate * (1 + jnp.cos(jnp.pi * state.step / numbers.total_steps)) / 2
    params = optax.tree.add_scale(state.params, -rate, direction)
    state = TrainState(state.step + 1, params, buffers, momentum.trace, transform)  # pyright: ignore
    return state, {name: value.astype(jnp.float32) for name, value in log.items()}


def train_steps(
    program: Program, numbers: Numbers, examples: Examples, state: TrainState, indices: Array
) -> tuple[TrainState, dict[str, Array]]:
    """A step for each row of `indices`, and a log with a value for each.

    If `indices` has a leading axis of replicas, so do `numbers`, `state` and the results.
    """

    def steps(numbers: Numbers, state: TrainState, indices: Array) -> Any:
        step = partial(_step, program, numbers, examples)
        if len(indices) > 1:
            return lax.scan(step, state, indices)
        state, log = step(state, indices[0])
        return state, jax.tree.map(lambda x: x[None], log)

    return (jax.vmap(steps) if indices.ndim == 3 else steps)(numbers, state, indices)


def predict(
    graph: nnx.GraphDef,
    precision: Precision,
    mesh: Mesh,
    variables: tuple[dict, dict],
    examples: Examples,
    indices: Array,
) -> Array:
    """The logits of some examples."""
    images = examples.images[_spread(mesh, indices)]
    images = normalise(images, examples.mean, examples.deviation).astype(precision)
    logits = nnx.merge(graph, *variables, copy=True)(_spread(mesh, images))
    return logits.astype(jnp.float32)
