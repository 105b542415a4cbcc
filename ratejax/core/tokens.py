"""What one example is: an entry along an axis, a token, or a sequence of tokens."""

import jax.numpy as jnp
from jax import Array

from ratejax.core import tilts
from ratejax.core.inputs import Axis, Examples, Per, as_rows, examples_axis, over_rows


def _by_sequence(examples: Examples) -> tuple[Array, Array | None]:
    """The losses and their weights, of shape (sequences, tokens)."""
    losses, weights = as_rows(*examples[:3], axis=0)

    def arranged(x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0).reshape(x.shape[-1], -1)

    return arranged(losses), None if weights is None else arranged(weights)


def _sequence_means(examples: Examples) -> tuple[Array, Array | None]:
    losses, weights = _by_sequence(examples)
    if weights is None:
        return over_rows(tilts.mean, losses, None), None
    # A sequence of no weight keeps its mean, which the slope in that weight needs.
    unweighted = _by_sequence(examples._replace(weights=None))[1]
    shares = jnp.where(
        jnp.any(weights != 0, -1, keepdims=True), weights, 1 if unweighted is None else unweighted
    )
    counts = jnp.sum(shares != 0, axis=-1).astype(losses.dtype)
    empty = counts[:, None] == 0
    means = over_rows(tilts.mean, jnp.where(empty, 0, losses), jnp.where(empty, 1, shares))
    return means, jnp.sum(weights, axis=-1) / jnp.maximum(counts, 1)


def example_rows(
    examples: Examples, axis: Axis, per: Per | None
) -> tuple[Array, Array | None, Array]:
    """Losses of shape (..., n), their weights with the mask folded in, and each row's origin."""
    if per is None:
        losses, weights = as_rows(*examples[:3], examples_axis(axis))
    elif per == "sequence":
        losses, weights = _sequence_means(examples)
    else:
        losses, weights = _by_sequence(examples)
        losses, weights = losses.ravel(), None if weights is None else weights.ravel()
    origin = jnp.asarray(examples.origin).astype(losses.dtype)
    return losses, weights, jnp.broadcast_to(origin, losses.shape[:-1])
