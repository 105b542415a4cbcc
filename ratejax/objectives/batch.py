"""Turn the losses that a training step holds into the examples that an objective sees."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core.devices import gather, on_every_device
from ratejax.core.groups import group_rows
from ratejax.core.inputs import Axis, Examples, Per
from ratejax.core.tokens import example_rows


class Batch(NamedTuple):
    """Losses of shape (..., n), with weights. A row with no valid example is all zeros."""

    losses: Array  # less `origin`
    weights: Array
    groups: Array | None
    origin: Array  # (...)
    empty: Array  # (...)


def of_all_devices(array: Array, axis_name: Hashable | None) -> Array:
    """An array with the examples last, for the global batch."""
    return on_every_device(array) if axis_name is None else gather(array, axis_name)


def as_batch(
    examples: Examples,
    key: Array | None,
    axis: Axis,
    per: Per | None,
    axis_name: Hashable | None,
    groups: Array | None = None,
) -> Batch:
    """The global batch, in the order in which it is to be split."""
    shape = examples.losses.shape
    if per is None and axis is ... and len(shape) > 1:
        raise ValueError(
            f"`losses` has shape {shape}, so what one example is must be said. Pass "
            'per="token" for every entry or per="sequence" for each row\'s mean. For one '
            "objective per row, give `regularized_loss` the `axis` of the examples."
        )
    losses, weights, origin = example_rows(examples, axis, per)
    if groups is not None:
        groups = group_rows(groups, shape, axis, per)
    whole = partial(of_all_devices, axis_name=axis_name)
    losses, weights, groups = jax.tree.map(whole, (losses, weights, groups))
    if key is not None:
        order = jax.random.permutation(key, losses.shape[-1])
        if axis_name is not None:  # devices may hold different keys, but must agree on the split
            order = lax.psum(jnp.where(lax.axis_index(axis_name) == 0, order, 0), axis_name)
        losses, weights, groups = jax.tree.map(
            lambda x: x.at[..., order].get(unique_indices=True), (losses, weights, groups)
        )

    unweighted, weights = weights is None, jnp.ones_like(losses) if weights is None else weights
    if weights.size > 2**14:  # if they are constant, XLA would sum them for seconds as it compiles
        weights = lax.optimization_barrier(weights)
    # A constant False lets XLA drop the selects below, which slow group DRO 4× under vmap.
    empty = jnp.all(weights == 0, axis=-1, keepdims=True) & (not unweighted)
    losses, weights = jnp.where(empty, 0, losses), jnp.where(empty, 1, weights)
    groups = None if groups is None else jnp.where(empty, jnp.zeros_like(groups), groups)
    return Batch(losses, weights, groups, jnp.where(empty[..., 0], 0, origin), empty[..., 0])
