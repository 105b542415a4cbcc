"""The spread of any function of the losses, by drawing whole units again."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from ratejax.analysis import intervals
from ratejax.analysis.held_out import pooled
from ratejax.analysis.influence import Influence, tail_length
from ratejax.analysis.intervals import Doubt, Spread, ratio
from ratejax.analysis.units import MOST_UNITS, unit_of_row, units_of
from ratejax.core.narrowing import will_be_narrowed
from ratejax.core.padding import lengthened, round_length
from ratejax.core.sketches import Sketch

Curve = Callable[[Any, Any], Array]

_MOST_PROBES = 100  # at each end


class Layout(NamedTuple):
    """The fields of `Units`, in few shapes."""

    order: Any
    sizes: Any  # padded with zeros


def room_for_units(groups: Any, n: int) -> int:
    """The length of a layout's `sizes`, for groups that are None, traced, or `numbered`."""
    if groups is None:
        most = intervals.BLOCKS
    else:
        most = n if isinstance(groups, Tracer) else groups.max() + 1
    return min(round_length(int(most), 64), n, MOST_UNITS)


def layout(groups: Any, n: int, room: int) -> Layout:
    """The units to draw. Rows without groups are drawn in long blocks."""
    if groups is None:
        groups = unit_of_row(np.arange(n), n, intervals.BLOCKS)
    order, sizes, _ = units_of(groups, n)
    return Layout(order.astype(np.int32), lengthened(sizes, room).astype(np.int32))


def require_digits(losses: Any) -> None:
    """Refuse NumPy losses whose differences float32 would lose: no unknown curve can be shifted."""
    if will_be_narrowed(losses) and 0 < np.ptp(losses) < 1e-4 * np.abs(losses).max():
        raise ValueError(
            f"The losses vary by {np.ptp(losses):.1e} around {losses[0]:.6g}, which float32 cannot "
            "resolve. Subtract a constant from them, or pass one of the library's curves."
        )


class Draws(NamedTuple):
    """A curve, with its points on the last axis."""

    estimate: Any
    resampled: Any  # (resamples, points)
    probed: Any  # (2, m, points): with one extreme loss, from the inmost out, set to the median


@partial(jax.jit, static_argnums=(0, 5))
def draws(curve: Curve, losses: Any, units: Layout, points: Array, key: Array, count: int) -> Draws:
    """The curve of `count` resamples. One key and layout draw the same examples."""
    n, sizes = len(units.order), units.sizes
    starts, rows = jnp.cumsum(sizes) - sizes, jnp.arange(n, dtype=sizes.dtype)
    by_unit = jax.tree.map(lambda x: x[units.order], losses)

    def resample(number: Array) -> Any:
        # Units are drawn until they hold n examples, as shapes cannot vary.
        shape, present = (2 * len(sizes) + 32,), jnp.count_nonzero(sizes)
        drawn = jax.random.randint(jax.random.fold_in(key, number), shape, 0, present)
        shifts = starts[drawn] - (jnp.cumsum(sizes[drawn]) - sizes[drawn])
        places = rows + jnp.repeat(shifts, sizes[drawn], total_repeat_length=n)
        return jax.tree.map(lambda x: x[jnp.where(places < n, places, places - n)], by_unit)

    def evaluate(sample: Any) -> Array:
        return jnp.ravel(curve(pooled(sample), points))

    if isinstance(losses, Sketch):
        found = lax.map(
            lambda i: evaluate(lax.cond(i < 0, lambda _: losses, resample, i)),
            jnp.arange(-1, count),
        )
        return Draws(found[0], found[1:], jnp.broadcast_to(found[0], (2, 1, found.shape[1])))

    order, inward = jnp.argsort(losses), np.arange(min(tail_length(n), _MOST_PROBES))[::-1]
    targets = order[np.array([n // 2, *inward, *(n - 1 - inward)])]

    def probe(number: Array) -> Array:
        return losses.at[targets[number]].set(losses[targets[0]])

    # One loop, so that the curve is compiled once.
    found = lax.map(
        lambda i: evaluate(lax.cond(i < len(targets), probe, resample, i)),
        jnp.arange(len(targets) + count),
    )
    probed = found[1 : len(targets)].reshape(2, len(inward), -1)
    return Draws(found[0], found[len(targets) :], probed)


def _spread(resampled: np.ndarray, extremes: np.ndarray, units: int) -> Spread:
    centred = resampled - resampled.mean(0)
    variance = np.mean(centred**2, axis=0) * units / max(units - 1, 1)
    # A concave function hides from the resamples the skew that its extremes show.
    thirds = np.stack([np.mean(centred**3, axis=0), np.sum(extremes**3, axis=(1, 2))])
    third = np.take_along_axis(thirds, np.abs(thirds).argmax(0)[None], 0)[0]
    unevenness = np.minimum(ratio(np.sum(extremes**4, axis=(1, 2)), variance**2), 1) / 2
    return Spread(variance, third, variance**2 * (1 / max(units - 1, 1) + unevenness))


def influence(samples: list[tuple[Draws, Layout]], paired: bool, grouped: bool) -> Influence:
    """What the draws of one sample show of its curve, or those of two of their difference."""
    parts, raw = [], []
    for found, units in samples:
        finite = np.isfinite(np.concatenate([found.resampled, *found.probed])).all(0)
        # As `Draws` they are untyped, which spares pyright two minutes among NumPy's overloads.
        wide = Draws(*(np.where(finite, x, 0).astype(np.float64) for x in found))
        estimate, resampled, probed = wide
        extremes, sizes = np.moveaxis(estimate - probed, -1, 0), units.sizes[units.sizes > 0]
        spread = _spread(resampled, extremes, len(sizes))
        # The resamples lie as far off the estimate as that does off the truth.
        bias = np.maximum(np.multiply.outer([1, -1], resampled.mean(0) - estimate), 0)
        unseen = intervals.unseen(extremes, spread.variance) + bias
        unseen += grouped * intervals.unseen_groups(spread.variance, len(sizes))
        doubt = np.where(finite, Doubt.CONSTANT * (spread.variance == 0), Doubt.NOT_FINITE)
        doubt = np.maximum(doubt, intervals.doubt_of_units(sizes))
        parts.append(Influence(np.empty((len(estimate), 0)), False, spread, unseen, doubt))
        raw.append((resampled, extremes, len(sizes)))
    if len(parts) == 1:
        return parts[0]
    difference = parts[0].minus(parts[1], paired=False)
    if not paired:
        return difference
    (first, own, units), (second, theirs, _) = raw
    return difference._replace(spread=_spread(first - second, own - theirs, units))
