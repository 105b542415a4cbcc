"""Turn the losses that a training step holds into the examples that an objective sees."""

from collections.abc import Hashable
from types import EllipsisType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core import tilts
from ratejax.core.devices import gather
from ratejax.core.inputs import as_rows, over_rows

Per = Literal["token", "sequence"]


class Batch(NamedTuple):
    """Losses of shape (..., n), with weights. A row with no valid example is all zeros."""

    losses: Array
    weights: Array
    empty: Array  # (...)


def _filled(losses: Array, weights: Array) -> Batch:
    empty = jnp.all(weights == 0, axis=-1, keepdims=True)
    return Batch(jnp.where(empty, 0, losses), jnp.where(empty, 1, weights), empty[..., 0])


def _token_rows(
    losses: Array, weights: Array | None, where: Array | None, per: Per
) -> tuple[Array, Array]:
    """One loss for each token or each sequence, in the order of the sequences."""
    losses, weights = as_rows(losses, weights, where, axis=0)
    weights = jnp.ones_like(losses) if weights is None else weights
    losses, weights = (jnp.moveaxis(x, -1, 0).reshape(x.shape[-1], -1) for x in (losses, weights))
    if per == "token":
        return losses.ravel(), weights.ravel()
    tokens = _filled(losses, weights)
    counts = jnp.sum(weights != 0, axis=-1).astype(losses.dtype)
    means = over_rows(tilts.mean, tokens.losses, tokens.weights)
    return means, jnp.sum(weights, axis=-1) / jnp.maximum(counts, 1)


def as_batch(
    losses: Array,
    weights: Array | None,
    where: Array | None,
    key: Array | None,
    axis: int | EllipsisType | None,
    per: Per | None,
    axis_name: Hashable | None,
) -> Batch:
    """The global batch, in the order in which it is to be split."""
    if per not in (None, "token", "sequence"):
        raise ValueError(f'`per` must be "token" or "sequence", got {per!r}.')
    if per is not None and axis is not ...:
        raise TypeError("Pass `per` or `axis`, not both: each says what one example is.")
    if per is None and axis is ... and jnp.ndim(losses) > 1:
        raise ValueError(
            f"`losses` has shape {jnp.shape(losses)}, so what one example is must be said. Pass "
            'per="token" for every entry or per="sequence" for each row\'s mean. For one '
            "objective per row, give `regularized_loss` the `axis` of the examples."
        )
    if per is None:
        losses, weights = as_rows(losses, weights, where, -1 if axis is ... else axis)
        weights = jnp.ones_like(losses) if weights is None else weights
    else:
        losses, weights = _token_rows(losses, weights, where, per)

    if axis_name is not None:
        losses, weights = gather(losses, axis_name), gather(weights, axis_name)
    if key is not None:
        order = jax.random.permutation(key, losses.shape[-1])
        if axis_name is not None:  # devices may hold different keys, but must agree on the split
            order = lax.psum(jnp.where(lax.axis_index(axis_name) == 0, order, 0), axis_name)
        losses, weights = losses[..., order], weights[..., order]
    return _filled(losses, weights)
