"""Derivatives of a solved tilt, of any order, by the implicit function theorem.

The rule is written in terms of the solution itself, so differentiating it again moves λ too.
"""

from functools import partial
from math import log
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ratejax.core.exponentials import LOWEST_EXPONENT, remainders, scaled_remainders
from ratejax.core.sample import Sample, steepest
from ratejax.core.solver import Given, Solution, solve


def log_ratios(sample: Sample, tilt: Solution) -> Array:
    """log(q/p) of each example."""
    saturated = jnp.isinf(tilt.lam)
    exponent = jnp.where(saturated, 1, tilt.lam) * _depths(sample, tilt)
    at_edge = jnp.where(sample.values == tilt.pivot, tilt.s, LOWEST_EXPONENT)
    return jnp.where(saturated, at_edge, jnp.maximum(exponent, LOWEST_EXPONENT))


def _depths(sample: Sample, tilt: Solution) -> Array:
    """log(q/p) / λ: how far each value lies under the tilt's centre."""
    return (tilt.pivot - sample.values) + tilt.offset


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(
    given: Given, sample: Sample, target: Array, hint: Solution | None, answer: Solution | None
) -> Solution:
    """`solve`, with derivatives. A known `answer` spares the search, unless derivatives are taken:
    they need λ to full precision."""
    return solve(sample, given, target, hint=hint) if answer is None else answer


def _by_weights(sample: Sample, tilt: Solution, s_over_lam: Array, d_probs: Array) -> list[Array]:
    """What the weights add to the four changes at a fixed λ. At a weight of 0 it is from above."""
    saturated = jnp.isinf(tilt.lam)
    lam, free = jnp.where(saturated, 1, tilt.lam), (~saturated).astype(tilt.lam.dtype)
    steep, ignored = steepest(lam.dtype), sample.probs == 0
    if sample.actual is not None:
        sample = sample._replace(values=sample.actual)
    depths, logs = _depths(sample, tilt), log_ratios(sample, tilt)
    # Unlike the others, an ignored example can have a ratio q/p that overflows.
    overflows = ignored & (lam * depths > log(steep))
    depths = jnp.where(overflows, log(steep) / jnp.where(overflows, lam, 1), depths)
    excess, _, entropy = remainders(jnp.where(overflows, log(steep), logs))
    excess_over_lam, convex_over_lam, entropy_over_lam2 = scaled_remainders(lam, depths)
    # Any weight on a loss beyond its edge would move a saturated tilt.
    leap = jnp.where(saturated & ignored & (depths > 0), steep, 0).astype(lam.dtype)
    slopes = (
        jnp.where(saturated, leap - depths, convex_over_lam),
        jnp.where(saturated, -leap, -excess_over_lam),
        (lam * entropy_over_lam2 - s_over_lam * excess) * free,
        entropy - tilt.s * excess,
    )
    return [jnp.sum(slope * d_probs) / sample.total for slope in slopes]


@partial(differentiable.defjvp, symbolic_zeros=True)
def _tangents(given: Given, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    sample, target, hint, _ = primals
    d_values, d_target = (
        jnp.zeros_like(x) if isinstance(d, SymbolicZero) else d
        for x, d in ((sample.values, tangents[0].values), (target, tangents[1]))
    )
    d_probs = tangents[0].probs
    tilt = differentiable(given, sample, target, hint, None)

    saturated = jnp.isinf(tilt.lam)
    lam = jnp.where(saturated, 1, tilt.lam)
    free = (~saturated).astype(lam.dtype)  # a saturated tilt does not move
    depths, logs = _depths(sample, tilt), log_ratios(sample, tilt)
    ratios = jnp.exp(logs)
    s_over_lam = sample.expect(ratios * depths)
    spread = depths - s_over_lam  # the tilted mean minus each value
    pull = ratios * (logs - tilt.s) * free  # λ·spread·q/p

    # At a fixed λ: the changes of J/λ, of L - J/λ, of s over λ, and of s.
    slopes = -remainders(logs)[0], ratios, -pull, -lam * pull
    changes = [sample.expect(slope * d_values) for slope in slopes]
    if d_probs is not None and not isinstance(d_probs, SymbolicZero):
        changes = map(jnp.add, changes, _by_weights(sample, tilt, s_over_lam, d_probs), strict=True)
    d_gap, d_level, d_s_over_lam, d_s = changes

    if given == "lam":
        d_lam = d_target * free
        variance = sample.expect(ratios * spread * spread)
        drift = sample.expect(scaled_remainders(lam, depths)[2]) * d_lam
        d_a = d_gap + d_s_over_lam + variance * d_lam
        d_s += lam * variance * d_lam
        d_risk = d_level - drift
    else:
        least = 1 / steepest(lam.dtype)  # at λ = 0 the true slopes are infinite
        over_lam = free / jnp.maximum(lam, least)
        if given == "s":
            push = (d_target - d_s) * free
            d_a = d_gap + d_target * over_lam
            d_risk = d_level - d_target * over_lam
        else:
            d_target *= (target >= 0).astype(lam.dtype)
            push = lam * (d_target - d_gap - d_s_over_lam) * free
            d_a = jnp.where(saturated, d_gap, d_target)
            d_risk = d_level + d_gap - d_a
        d_s = jnp.where(saturated, d_s, d_target if given == "s" else lam * (d_target - d_gap))
        d_log_lam = push / jnp.maximum(sample.expect(pull * (logs - tilt.s)), least)
        d_lam, drift = lam * d_log_lam, s_over_lam * d_log_lam

    d_cgf = (lam * d_gap + tilt.a * d_lam) * free
    no_change: Any = np.zeros((), jax.dtypes.float0)
    return tilt, Solution(
        d_lam, d_cgf, d_a, d_s, jnp.zeros_like(lam), d_level - drift, d_risk, no_change
    )
