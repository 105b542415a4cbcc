"""Derivatives of a solved tilt, of any order, by the implicit function theorem.

The rule is written in terms of the solution itself, so differentiating it again moves λ too.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratejax.core.exponentials import LOWEST_EXPONENT, remainders, scaled_remainders
from ratejax.core.sample import Sample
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


@differentiable.defjvp
def _tangents(given: Given, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    sample, target, hint, _ = primals
    d_values, d_probs, d_target = tangents[0].values, tangents[0].probs, tangents[1]
    tilt = differentiable(given, sample, target, hint, None)

    saturated = jnp.isinf(tilt.lam)
    lam = jnp.where(saturated, 1, tilt.lam)
    free = (~saturated).astype(lam.dtype)  # a saturated tilt does not move
    depths, logs = _depths(sample, tilt), log_ratios(sample, tilt)
    ratios = jnp.exp(logs)
    excess, _, entropy = remainders(logs)
    excess_over_lam, convex_over_lam, entropy_over_lam2 = scaled_remainders(lam, depths)
    s_over_lam = sample.expect(ratios * depths)
    spread = depths - s_over_lam  # the tilted mean minus each value
    pull = ratios * (logs - tilt.s) * free  # λ·spread·q/p

    def change(by_value: Array, by_prob: Array) -> Array:
        moved = sample.expect(by_value * d_values)
        return moved if d_probs is None else moved + jnp.sum(by_prob * d_probs)

    # At a fixed λ: the changes of J/λ, of L - J/λ, and of s over λ.
    d_gap = change(-excess, jnp.where(saturated, -depths, convex_over_lam))
    d_level = change(ratios, -excess_over_lam * free)
    d_s_over_lam = change(-pull, (lam * entropy_over_lam2 - s_over_lam * excess) * free)
    d_s = change(-lam * pull, entropy - tilt.s * excess)

    if given == "lam":
        d_lam = d_target * free
        variance = sample.expect(ratios * spread * spread)
        drift = sample.expect(entropy_over_lam2) * d_lam
        d_a = d_gap + d_s_over_lam + variance * d_lam
        d_s += lam * variance * d_lam
        d_risk = d_level - drift
    else:
        # At λ = 0 the true slopes are infinite. Huge ones keep 0·∞ out of other derivatives.
        least = jnp.finfo(lam.dtype).tiny ** 0.5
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
