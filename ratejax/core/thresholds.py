"""Risks whose worst case gives no weight to the losses under a threshold: CVaR and χ²-DRO.

A search finds which examples lie above it. The risk is then a closed form in those examples, which
JAX differentiates to any order.
"""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core.inputs import nan_unless
from ratejax.core.quantiles import quantile
from ratejax.core.readings import over_points
from ratejax.core.sample import FARTHEST, Sample, power_of_two, steepest, summarise

Size = Literal["share", "radius"]  # of CVaR's tail, or of the χ² ball


def _cvar_from(sample: Sample, share: Array, threshold: Array) -> Array:
    """threshold + E(x - threshold)₊/share, which is least at the quantile."""
    assert sample.actual is not None
    # Any base gives the same. Near a share of 1 the threshold may lie far under the result.
    far_under = (share > 0.5) & (threshold < sample.anchor)
    base = jnp.where(far_under, sample.anchor, threshold)
    under = jnp.where(far_under, threshold - sample.anchor, 0)
    excess = sample.expect(jnp.where(sample.actual <= threshold, under, sample.actual - base))
    excess -= under * (1 - share)
    least = 1 / steepest(share.dtype)
    return base + excess / jnp.where(share < least, least, share)


@jax.custom_jvp
def _cvar(sample: Sample, share: Array) -> tuple[Array, Array]:
    return _cvar_from(sample, share, quantile(sample, share, rough=True)), quantile(sample, share)


@_cvar.defjvp
def _cvar_tangent(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    def exact(sample: Sample, share: Array) -> tuple[Array, Array]:
        threshold = quantile(*lax.stop_gradient((sample, share)))
        # The threshold moves with the losses that lie on it, which split the rest of the share.
        tied = (sample.values == threshold).astype(threshold.dtype)
        shift = sample.expect(tied * (sample.values - threshold)) / sample.expect(tied)
        return _cvar_from(sample, share, threshold + shift), threshold

    return jax.jvp(exact, primals, tangents)


def _root(square: Array, slope_at_zero: float) -> Array:
    positive = square > 0
    at_zero = slope_at_zero * (square - lax.stop_gradient(square))
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), at_zero)


def _chi2_from(sample: Sample, x: Array, radius: Array, threshold: Array) -> tuple[Array, Array]:
    """The worst mean if only values from `threshold` up have weight, be it negative for some; and
    the value at which that weight is 0."""
    floor, active = jnp.maximum(threshold, sample.low), x >= threshold
    mass, rest = (sample.expect(side.astype(x.dtype)) for side in (active, ~active))
    near_mean = sample.expect(jnp.where(active, x, 0)) / mass
    base = lax.stop_gradient(jnp.clip(near_mean, floor, sample.high))
    unit = power_of_two(sample.high - floor)
    heights = jnp.where(active, jnp.minimum((x - base) * (1 / unit), FARTHEST), 0)
    mean = sample.expect(heights) / mass
    deviation = _root(sample.expect(heights**2) / mass - mean**2, 0)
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
    solve = partial(_chi2 if given == "radius" else _cvar, sample)
    risk, threshold = over_points(solve, len(losses), points)
    valid = jnp.isfinite(sample.anchor) & (points >= 0)
    valid &= points <= (1 if given == "share" else jnp.inf)
    factor = nan_unless(valid, losses.dtype) * sample.scale
    return risk * factor, threshold * factor


def risks(losses: Array, weights: Array | None, given: Size, points: Array) -> Array:
    """The risks of `worst_cases`."""
    return worst_cases(losses, weights, given, points)[0]
