"""Risks whose worst case gives no weight to the losses under a threshold: CVaR and χ²-DRO.

A search finds which examples lie above it. The risk is then a closed form in those examples, so
its derivatives of any order need no rule of their own.
"""

from functools import partial
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ratejax.core.inputs import nan_unless
from ratejax.core.readings import over_points
from ratejax.core.sample import Sample, power_of_two, steepest, summarise

Size = Literal["share", "radius"]  # of CVaR's tail, or of the χ² ball


class _Bracket(NamedTuple):
    """Two values of the sample that enclose a quantile."""

    low: Array
    high: Array
    from_low: Array  # P(x ≥ low)
    past_high: Array  # P(x > high)
    steps: Array


def _halfway(low: Array, high: Array) -> Array:
    """The middle of the floats from `low` to `high`, so that halving ends whatever their scale."""
    integer = jnp.dtype(f"int{jnp.finfo(low.dtype).bits}")

    def mirrored(bits: Array) -> Array:
        return jnp.where(bits < 0, jnp.iinfo(integer).min - bits, bits)

    low_rank, high_rank = (mirrored(lax.bitcast_convert_type(x, integer)) for x in (low, high))
    return lax.bitcast_convert_type(mirrored((low_rank >> 1) + (high_rank >> 1)), low.dtype)


def _quantile(sample: Sample, share: Array) -> Array:
    """The least value that at most `share` of the weight exceeds."""
    x = sample.values

    def narrow(bracket: _Bracket) -> _Bracket:
        low, high, from_low, past_high, steps = bracket
        guess = low + (high - low) * (from_low - share) / (from_low - past_high)
        guess = jnp.where(steps % 2 == 1, _halfway(low, high), guess)
        guess = jnp.where((guess > low) & (guess < high), guess, low)
        above = sample.expect((x > guess).astype(x.dtype))
        rises = above > share
        # Moving to the next value of the sample passes gaps, and ends the search on ties.
        nearest = jnp.min(jnp.where((x > guess) == rises, jnp.where(rises, x, -x), jnp.inf))
        return _Bracket(
            jnp.where(rises, nearest, low),
            jnp.where(rises, high, -nearest),
            jnp.where(rises, above, from_low),
            jnp.where(rises, past_high, above),
            steps + 1,
        )

    zero = (sample.high - sample.low) * share * 0  # under shard_map, it varies as the rest will
    start = _Bracket(sample.low + zero, sample.high + zero, zero + 1, zero, zero.astype(jnp.int32))
    return lax.while_loop(lambda bracket: bracket.low < bracket.high, narrow, start).high


def _cvar(sample: Sample, share: Array) -> tuple[Array, Array]:
    assert sample.actual is not None
    threshold = _quantile(*lax.stop_gradient((sample, share)))
    # The threshold moves with the losses that lie on it, which split what is left of the share.
    distances = sample.actual - threshold
    tied = (distances == 0).astype(distances.dtype)
    shift = sample.expect(tied * distances) / sample.expect(tied)
    excess = sample.expect(jnp.where(distances > 0, distances - shift, 0))
    least = 1 / steepest(share.dtype)
    return threshold + shift + excess / jnp.where(share < least, least, share), threshold


def _root(square: Array, slope_at_zero: float) -> Array:
    positive = square > 0
    at_zero = slope_at_zero * (square - lax.stop_gradient(square))
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), at_zero)


def _chi2_from(sample: Sample, x: Array, radius: Array, threshold: Array) -> tuple[Array, Array]:
    """The worst mean if only values from `threshold` up have weight, be it negative for some; and
    the value at which that weight is 0."""
    base = jnp.maximum(threshold, sample.low)
    unit = power_of_two(sample.high - base)
    active = x >= threshold
    heights = jnp.where(active, (x - base) * (1 / unit), 0)
    mass, rest = (sample.expect(side.astype(x.dtype)) for side in (active, ~active))
    mean = sample.expect(heights) / mass
    deviation = _root(sample.expect(jnp.where(active, heights - mean, 0) ** 2) / mass, 0)
    reach = _root(radius * mass - rest, steepest(x.dtype))
    rise = lax.stop_gradient(unit * (mean - deviation / reach))
    zero = base + rise
    zero = jnp.where(zero - base < rise, jnp.nextafter(zero, jnp.full_like(zero, jnp.inf)), zero)
    return base + unit * (mean + deviation * reach), jnp.minimum(zero, sample.high)


def _chi2(sample: Sample, radius: Array) -> tuple[Array, Array]:
    assert sample.actual is not None
    fixed, size = lax.stop_gradient((sample, radius))
    saturated = jnp.log1p(size) >= fixed.high_limit

    # Examples of negative weight have none at the optimum, so the threshold only rises.
    def drop_negative(state: tuple[Array, Array]) -> tuple[Array, Array]:
        threshold = state[0]
        zero = _chi2_from(fixed, fixed.values, size, threshold)[1]
        return jnp.fmax(zero, threshold), zero > jnp.maximum(threshold, fixed.low)

    start = jnp.where(saturated, fixed.high, -jnp.inf), ~saturated
    threshold = lax.while_loop(lambda state: state[1], drop_negative, start)[0]
    risk = _chi2_from(sample, sample.actual, jnp.where(saturated, 0, radius), threshold)[0]
    if sample.probs is not None:  # any weight on a larger loss would move a saturated risk
        beyond = saturated & (sample.actual > sample.high)
        risk += sample.expect(beyond.astype(risk.dtype) * steepest(risk.dtype))
    return risk, threshold


def worst_cases(
    losses: Array, weights: Array | None, given: Size, points: Array
) -> tuple[Array, Array]:
    """CVaR at each share or χ²-DRO at each radius, and the loss under which no example counts."""
    sample = summarise(losses, weights)
    solve = partial(_cvar if given == "share" else _chi2, sample)
    risk, threshold = over_points(solve, len(losses), points)
    valid = jnp.isfinite(sample.anchor) & (points >= 0)
    valid &= points <= (1 if given == "share" else jnp.inf)
    factor = nan_unless(valid, losses.dtype) * sample.scale
    return risk * factor, threshold * factor


def risks(losses: Array, weights: Array | None, given: Size, points: Array) -> Array:
    """The risks of `worst_cases`."""
    return worst_cases(losses, weights, given, points)[0]
