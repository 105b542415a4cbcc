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
from ratejax.core.inputs import (
    Axis,
    Examples,
    Per,
    Values,
    checked_losses,
    nan_unless,
    over_rows,
)
from ratejax.core.padding import padded
from ratejax.core.sample import summarise
from ratejax.core.tokens import example_rows

_LAYOUT = layout_for(None, jnp.float32, both_tails=True)
# A sketch has two tiers of this many points. Each stands in for a part of the losses.
TIER = _LAYOUT.size


class Sketch(NamedTuple):
    """Weighted points that stand in for losses, in every estimate but `implicit_weights`.

    It is a pytree of under 28 KB in float32, whatever it summarises, so it can be a `scan` carry.

    Attributes:
        points: Loss values, of shape (..., size). The extremes are exact.
        residuals: What rounding left out of `points`, which keeps a narrow stream's shape.
        weights: Their weights. These sum to the number of losses seen, or to their total weight.
    """

    points: Array
    residuals: Array
    weights: Array

    @staticmethod
    def empty(dtype: DTypeLike = jnp.float32) -> Sketch:
        """The sketch of no losses, from which to start merging."""
        return Sketch(*(jnp.zeros(2 * TIER, dtype) for _ in range(3)))


def centred(sketch: Sketch) -> tuple[Array, Array]:
    """An origin near each row's mean, and the points' distances from it."""
    points, residuals, weights = jax.tree.map(replicated, sketch)
    total = jnp.sum(weights, axis=-1, keepdims=True)
    shares = weights / jnp.where(total > 0, total, 1)
    origin = lax.stop_gradient(jnp.sum(shares * points, axis=-1, keepdims=True))
    return origin[..., 0], (points - origin) + residuals


def _extreme(points: Array, residuals: Array, kept: Array | None) -> tuple[Array, Array]:
    """The least point, and its residual."""
    least = jnp.min(points, where=kept, initial=jnp.inf)
    tied = points == least
    return least, jnp.min(residuals, where=tied if kept is None else tied & kept, initial=jnp.inf)


def _shorten(
    points: Array, residuals: Array, weights: Array | None, origin: Array, distances: Array
) -> Sketch:
    """One tier for one row, given both as points with residuals and as distances from `origin`."""
    sample = summarise(distances, weights)
    short = compress(sample, _LAYOUT)
    assert short.probs is not None
    total = len(points) if weights is None else jnp.sum(weights)
    kept = None if weights is None else weights != 0
    low, under = _extreme(points, residuals, kept)
    high, over = (-x for x in _extreme(-points, -residuals, kept))

    anchor = origin + sample.anchor * sample.scale
    offsets = (origin - anchor) + sample.anchor * sample.scale
    offsets += (sample.residual + short.values) * sample.scale
    # Exact extremes cannot drift, and their ties meet again in the next merge.
    at_low, at_high = short.values == short.low, short.values == short.high
    points = jnp.where(at_low, low, jnp.where(at_high, high, jnp.clip(anchor + offsets, low, high)))
    floor, ceiling = (
        jnp.where(points == low, under, -jnp.inf),
        jnp.where(points == high, over, jnp.inf),
    )
    residuals = jnp.clip((anchor - points) + offsets, floor, ceiling)
    residuals = jnp.where(at_low, under, jnp.where(at_high, over, residuals))
    validity = nan_unless(jnp.isfinite(sample.residual), points.dtype)
    result = Sketch(points * validity, residuals, short.probs * (total / short.total * validity))
    return jax.tree.map(lambda x: jnp.where(total == 0, 0, x), result)


def as_points(losses: Array, origin: Array) -> tuple[Array, Array]:
    """`origin + losses`, as rounded points and their residuals."""
    points = origin + losses
    return points, (origin - points) + losses


def one_tier(sketch: Sketch) -> Sketch:
    """A row of any number of points, shortened to `TIER` of them."""
    return _shorten(*sketch, *centred(sketch))


def _padded(sketch: Sketch, size: int) -> Sketch:
    return jax.tree.map(lambda x: jnp.pad(x, (0, size - len(x))), sketch)


@partial(jax.jit, static_argnums=(1, 2))
def _sketch(examples: Examples, axis: Axis, per: Per | None) -> Sketch:
    def one_row(row: Array, weights: Array | None, origin: Array) -> Sketch:
        if len(row) > TIER:
            return _padded(_shorten(*as_points(row, origin), weights, origin, row), 2 * TIER)
        weights = jnp.ones_like(row) if weights is None else weights
        row = jnp.where(weights != 0, row, 0) * nan_unless(weights >= 0, row.dtype)
        return _padded(Sketch(*as_points(row, origin), jnp.abs(weights)), 2 * TIER)

    return over_rows(one_row, *lax.stop_gradient(example_rows(examples, axis, per)))


def sketch(
    losses: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
) -> Sketch:
    """Summarise losses in a fixed size, for both tails. No gradient flows through a sketch.

    Args:
        losses: Per-example losses, of shape (..., n).
        weights: As in `cgf`, but their scale counts: a weight of 2 is two examples in a `merge`.
        where: As in `cgf`.
        axis: As in `cgf`.
        per: As in `kl_dro`.

    Returns:
        A `Sketch` for each row. A loss that is not finite makes its estimates NaN.

    Examples:
        >>> both = rj.merge(rj.sketch(jnp.array([0, 1])), rj.sketch(jnp.array([2, 7])))
        >>> print(f"{rj.inverse_rate(both, 0.1):.4f}")
        1.1001
    """
    examples = checked_losses(losses, weights, where, axis, per, sketched=True)
    return _sketch(padded(examples, axis, per)[0], axis, per)


def _merged(joined: Sketch) -> Sketch:
    """Two tiers for one row of any number of them.

    Added to a far heavier tier, a batch would be lost in its rounding. So the heaviest stays as
    it is until the others, merged, outweigh a batch by as many times as it outweighs them.
    """
    count = -(-len(joined.points) // TIER)
    tiers = jax.tree.map(lambda x: x.reshape(count, TIER), _padded(joined, count * TIER))
    totals = tiers.weights.sum(-1)
    heaviest = jnp.argmax(totals)
    is_heaviest = jnp.arange(count, dtype=heaviest.dtype) == heaviest
    rest, least = totals.sum(where=~is_heaviest), totals.min(where=totals > 0, initial=jnp.inf)
    apart = rest / least < totals[heaviest] / rest
    weights = jnp.where(apart & is_heaviest[:, None], 0, tiers.weights)
    short = one_tier(jax.tree.map(jnp.ravel, tiers._replace(weights=weights)))
    return jax.tree.map(
        lambda new, old: jnp.concatenate([new, jnp.where(apart, old[heaviest], 0)]), short, tiers
    )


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
    return over_rows(lambda *fields: _merged(Sketch(*fields)), *joined)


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
