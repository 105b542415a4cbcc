"""The pure parts of training: steps and predictions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ratejax.data.augment import Augmentation, augment, normalise
from ratejax.models.precision import forward
from ratejax.models.variables import named_leaves
from ratejax.objectives.cross_entropy import log_loss
from ratejax.objectives.transforms import Diagnostics, LossTransform, keywords_for
from ratejax.training.objectives import Objective, Sizes

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A run's constants. Its numbers are traced, so runs that differ only in them compile once."""

    seed: Any
    optimizer: Callable[[], optax.GradientTransformation]  # a pytree of its numbers
    settings: dict[str, Any]  # the objective's
    objective: Objective = field(metadata=_STATIC)
    sizes: Sizes = field(metadata=_STATIC)
    graph: nnx.GraphDef = field(metadata=_STATIC)
    augmentation: Augmentation = field(metadata=_STATIC)
    precision: str = field(metadata=_STATIC)
    mesh: Mesh = field(metadata=_STATIC)

    def transform(self) -> LossTransform | None:
        """The objective's transform, unless it is a plain mean over examples."""
        build, known = self.objective.transform, self.sizes._asdict()
        known["key"] = jax.random.key(self.seed)
        return build and build(**self.settings, **{x: known[x] for x in self.objective.needs})


class TrainState(NamedTuple):
    """All that changes in a step."""

    step: Array
    params: dict
    buffers: dict  # batch statistics and dropout's keys
    optimizer: Any
    transform: Any


class Examples(NamedTuple):
    """All of a data set's examples, training examples first, with the latter's statistics."""

    images: Any
    labels: Any
    groups: Any  # of the training examples, numbered from 0; or None
    mean: Any
    deviation: Any


@jax.jit
def first_state(program: Program, params: dict, buffers: dict) -> TrainState:
    """The state before the first step."""
    optimizer, transform = program.optimizer().init(params), program.transform()
    return TrainState(jnp.int32(0), params, buffers, optimizer, transform and transform.init())


def _spread(mesh: Mesh, x: Array) -> Array:
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec("batch")))


def objective_value(
    program: Program, views: Array, labels: Array, ids: Array, groups: Array | None, state: Any
) -> tuple[Array, Any, dict[str, Array]]:
    """The objective of each view's logits, its new state, and what to log."""
    losses = log_loss(views[0], labels)
    log = {"train_nll": losses.mean(), "train_top1": jnp.mean(views[0].argmax(-1) == labels)}
    if (transform := program.transform()) is None:
        assert program.objective.losses
        return program.objective.losses(views, labels, **program.settings).mean(), state, log
    keywords = keywords_for(transform, logits=views[0], ids=ids, groups=groups)
    value, state, info = transform.update(losses, state, **keywords)
    info = jax.tree.map(
        lambda x: x._asdict() | {"converged": x.converged} if isinstance(x, Diagnostics) else x,
        info,
        is_leaf=lambda x: isinstance(x, Diagnostics),
    )
    return value, state, named_leaves(info) | log


def _views(program: Program, examples: Examples, step: Array, indices: Array) -> list[Array]:
    """The batch's augmented images, and any further, harder versions of them."""

    def view(key: Array) -> Array:
        images = augment(key, examples.images[indices], program.augmentation)
        return normalise(images, examples.mean, examples.deviation)

    # Counting down keeps these keys apart from those of the initial weights, which count up.
    key = jax.random.fold_in(jax.random.key(program.seed), ~step)
    views, blend = [view(key)], program.settings.get("blend", 0)
    for i in range(1, program.objective.views):
        images = view(jax.random.fold_in(key, 100 + i))  # the first view's split takes low numbers
        views.append((1 - blend) * images + blend * jnp.roll(images, i, axis=0))
    return [_spread(program.mesh, images) for images in views]


def _step(
    program: Program, examples: Examples, state: TrainState, indices: Array
) -> tuple[TrainState, dict[str, Array]]:
    indices = _spread(program.mesh, indices)
    first, *others = _views(program, examples, state.step, indices)
    labels, groups = jax.tree.map(lambda x: x[indices], (examples.labels, examples.groups))

    def loss(params: dict) -> tuple[Array, Any]:
        model = nnx.merge(program.graph, params, state.buffers, copy=True)
        logits = forward(model, program.precision, first)
        # Batch norm keeps the statistics of the first view alone, which test images resemble.
        statistics = nnx.clone(nnx.state(model, nnx.Not(nnx.Any(nnx.Param, nnx.RngState))))
        views = jnp.stack([logits, *(forward(model, program.precision, x) for x in others)])
        nnx.update(model, statistics)
        buffers = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))
        value, transform, log = objective_value(
            program, views, labels, indices, groups, state.transform
        )
        return value, (buffers, transform, log | {"objective": value})

    with jax.default_matmul_precision("highest"):  # a custom gradient is traced outside `forward`
        (value, (buffers, transform, log)), grads = jax.value_and_grad(loss, has_aux=True)(
            state.params
        )
    # Line searches and plateau schedules read the objective; other optimizers ignore it.
    updates, optimizer = optax.with_extra_args_support(program.optimizer()).update(
        grads, state.optimizer, state.params, value=value, grad=grads, value_fn=lambda x: loss(x)[0]
    )
    params: Any = optax.apply_updates(state.params, updates)
    state = TrainState(state.step + 1, params, buffers, optimizer, transform)
    return state, {name: jnp.asarray(x, jnp.float32) for name, x in log.items()}


def train_steps(
    program: Program, examples: Examples, state: TrainState, indices: Array
) -> tuple[TrainState, dict[str, Array]]:
    """A step for each row of `indices`, and a log with a value for each.

    If `indices` has a leading axis of replicas, so do `program`, `state` and the results.
    """

    def steps(program: Program, state: TrainState, indices: Array) -> Any:
        step = partial(_step, program, examples)
        if len(indices) > 1:
            return lax.scan(step, state, indices)
        state, log = step(state, indices[0])
        return state, jax.tree.map(lambda x: x[None], log)

    return (jax.vmap(steps) if indices.ndim == 3 else steps)(program, state, indices)


def predict(
    static: tuple[nnx.GraphDef, str, Mesh], variables: tuple, examples: Examples, indices: Array
) -> Array:
    """The logits of some examples, by a graph in some precision on some devices."""
    graph, precision, mesh = static
    model = nnx.merge(graph, *variables, copy=True)
    model.eval()
    images = normalise(examples.images[_spread(mesh, indices)], examples.mean, examples.deviation)
    return forward(model, precision, _spread(mesh, images))
