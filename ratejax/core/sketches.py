"""A summary of any number of losses in a fixed size: a short weighted sample."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ratejax.core.compression import compress, layout_for
from ratejax.core.devices import gather, replicated
from ratejax.core.inputs import Values, as_array, as_rows, checked_weights, nan_unless, over_rows
from ratejax.core.sample import summarise

_LAYOUT = layout_for(None, jnp.float32, both_tails=True)


class Sketch(NamedTuple):
    """Weighted points that stand in for losses, in every estimate but `implicit_weights`.

    It is a pytree of under 14 KB in float32, whatever it summarises, so it can be a `scan` carry.

    Attributes:
        points: Loss values, of shape (..., size). The extremes are exact.
        residuals: What rounding left out of `points`, which keeps a narrow stream's shape.
        weights: Their weights. These sum to the number of losses seen, or to their total weight.
    """

    points: Array
    residuals: Array
    weights: Array

    @staticmethod
    def empty(dtype: DTypeLike = jnp.float32) -> "Sketch":
        """The sketch of no losses, from which to start merging."""
        return Sketch(*(jnp.zeros(_LAYOUT.size, dtype) for _ in range(3)))


def centred(sketch: Sketch) -> tuple[Array, Array]:
    """An origin near each row's mean, and the points' distances from it."""
    points, residuals, weights = jax.tree.map(replicated, sketch)
    total = jnp.sum(weights, axis=-1, keepdims=True)
    shares = weights / jnp.where(total > 0, total, 1)
    origin = lax.stop_gradient(jnp.sum(shares * points, axis=-1, keepdims=True))
    return origin[..., 0], (points - origin) + residuals


def _shorten(points: Array, weights: Array | None, origin: Array, distances: Array) -> Sketch:
    """The sketch of one row, given both as `points` and as distances from `origin`."""
    sample = summarise(distances, weights)
    short = compress(sample, _LAYOUT)
    assert short.probs is not None
    total = len(points) if weights is None else jnp.sum(weights)
    kept = None if weights is None else weights != 0
    low = jnp.min(points, where=kept, initial=jnp.inf)
    high = jnp.max(points, where=kept, initial=-jnp.inf)

    anchor = origin + sample.anchor * sample.scale
    offsets = (origin - anchor) + sample.anchor * sample.scale
    offsets += (sample.residual + short.values) * sample.scale
    # Exact extremes cannot drift, and their ties meet again in the next merge.
    at_low, at_high = short.values == short.low, short.values == short.high
    points = jnp.where(at_low, low, jnp.where(at_high, high, jnp.clip(anchor + offsets, low, high)))
    residuals = jnp.where(at_low | at_high, 0, (anchor - points) + offsets)
    validity = nan_unless(jnp.isfinite(sample.residual), points.dtype)
    result = Sketch(points * validity, residuals, short.probs * total * validity)
    return jax.tree.map(lambda x: jnp.where(total == 0, 0, x), result)


@partial(jax.jit, static_argnums=3)
def _sketch(losses: Array, weights: Array | None, where: Array | None, axis: int | None) -> Sketch:
    def one_row(row: Array, weights: Array | None) -> Sketch:
        if len(row) > _LAYOUT.size:
            return _shorten(row, weights, jnp.zeros((), row.dtype), row)
        weights = jnp.ones_like(row) if weights is None else weights
        points = jnp.where(weights != 0, row, 0) * nan_unless(weights >= 0, row.dtype)
        fields = points, jnp.zeros_like(row), jnp.abs(weights)
        return Sketch(*(jnp.pad(x, (0, _LAYOUT.size - len(row))) for x in fields))

    return over_rows(one_row, *lax.stop_gradient(as_rows(losses, weights, where, axis)))


def sketch(
    losses: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
) -> Sketch:
    """Summarise losses in a fixed size, for both tails. No gradient flows through a sketch.

    Args:
        losses: Per-example losses, of shape (..., n).
        weights: As in `cgf`, but their scale counts: a weight of 2 is two examples in a `merge`.
        where: As in `cgf`.
        axis: As in `cgf`.

    Returns:
        A `Sketch` for each row. A loss that is not finite makes its estimates NaN.

    Examples:
        >>> both = rj.merge(rj.sketch(jnp.array([0, 1])), rj.sketch(jnp.array([2, 7])))
        >>> print(f"{rj.inverse_rate(both, 0.1):.4f}")
        1.1001
    """
    return _sketch(as_array(losses), *checked_weights(weights, where), axis)


@partial(jax.jit, static_argnums=(1, 2))
def _merge(sketches: tuple[Sketch, ...], axis: int | None, axis_name: Hashable | None) -> Sketch:
    def join(*fields: Array) -> Array:
        dtype = max((x.dtype for x in fields), key=lambda dtype: dtype.itemsize)
        field = jnp.concatenate([replicated(x).astype(dtype) for x in fields], axis=-1)
        if axis is not None:
            field = jnp.moveaxis(field, axis % (field.ndim - 1), -2)
            field = field.reshape(*field.shape[:-2], -1)
        return field if axis_name is None else gather(field, axis_name)

    joined = lax.stop_gradient(jax.tree.map(join, *sketches))
    return over_rows(_shorten, joined.points, joined.weights, *centred(joined))


def merge(*sketches: Sketch, axis: int | None = None, axis_name: Hashable | None = None) -> Sketch:
    """The sketch of all the losses behind some sketches. Their order matters only to rounding.

    Args:
        *sketches: One or more sketches of the same batch shape.
        axis: A batch axis to merge along as well, for sketches stacked by `vmap` or `pmap`.
        axis_name: A mapped axis to merge across as well. Every device gets the result.

    Returns:
        A `Sketch`.

    Examples:
        >>> def add(total, losses):
        ...     return rj.merge(total, rj.sketch(losses)), None
        >>> total, _ = jax.lax.scan(add, rj.Sketch.empty(), jnp.array([[0.0, 1], [2, 7]]))
        >>> print(f"{rj.kl_dro(total, 0.1):.3f}")
        3.768
    """
    if not sketches or not all(isinstance(x, Sketch) for x in sketches):
        raise TypeError("`merge` takes sketches: rj.merge(rj.sketch(a), rj.sketch(b), *more).")
    shapes = sorted({x.points.shape[:-1] for x in sketches})
    if len(shapes) > 1:
        raise ValueError(
            f"The sketches have batch shapes {shapes}. Use rj.sketch(losses, axis=None) for one "
            "sketch of all the losses in an array."
        )
    if axis is not None and not -len(shapes[0]) <= axis < len(shapes[0]):
        raise ValueError(f"`axis` is {axis}, but the sketches' batch shape is {shapes[0]}.")
    return _merge(sketches, axis, axis_name)
