"""Tilts of one row of losses, in the losses' own units, with every edge case settled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core.derivatives import log_ratios
from ratejax.core.exponentials import remainders
from ratejax.core.inputs import nan_unless
from ratejax.core.readings import Need, over_points, read
from ratejax.core.sample import Sample, summarise
from ratejax.core.solver import Given, Solution


class Tilt(NamedTuple):
    """The tilt q ∝ p·exp(-λℓ) of a sample with mean L, or q ∝ p·exp(λℓ) for the upper tail.

    Attributes:
        lam: λ. It is infinite when the tilt is saturated.
        cgf: The cumulant J(λ).
        a: How far the tilt moves the mean, J'(λ).
        s: The divergence KL(q‖p). When saturated, `a` and `s` are the most that the sample allows,
            which may be less than what was asked for.
        saturated: Whether q lies wholly on the extreme loss.
        converged: Whether the solver met its tolerance. False for invalid input.
    """

    lam: Array
    cgf: Array
    a: Array
    s: Array
    saturated: Array
    converged: Array


def _solve(
    losses: Array,
    weights: Array | None,
    given: Given,
    points: Array,
    need: Need,
    direct: bool = False,
) -> tuple[Sample, Solution, Array]:
    """The sample, its solutions, and a factor that is NaN for invalid input and else 1."""
    sample = summarise(losses, weights)
    unit = {"lam": sample.scale, "a": 1 / sample.scale, "s": 1}[given]
    solution = read(sample, given, points * unit, need, direct)
    valid = jnp.isfinite(sample.residual) & (points >= (0 if given == "s" else -jnp.inf))
    return sample, solution, nan_unless(valid, losses.dtype)


def tilts_and_risks(
    losses: Array, weights: Array | None, given: Given, points: Array
) -> tuple[Tilt, Array]:
    """Both `tilts` and `risks` from one search, the exact one that a gradient needs anyway."""
    sample, tilt, validity = _solve(losses, weights, given, points, "all")
    valid = validity == 1
    whole = Tilt(
        tilt.lam * (validity / sample.scale),
        tilt.cgf * validity,
        tilt.a * (validity * sample.scale),
        tilt.s * validity,
        jnp.isinf(tilt.lam) & valid,
        tilt.converged & valid,
    )
    return whole, tilt.risk * (validity * sample.scale)


def tilts(losses: Array, weights: Array | None, given: Given, points: Array) -> Tilt:
    """The whole tilt at each of the 1-D points."""
    return tilts_and_risks(losses, weights, given, points)[0]


def duals(
    losses: Array, weights: Array | None, given: Given, points: Array, direct: bool = False
) -> Array:
    """J at each λ, the rate at each a, or the inverse rate at each s."""
    sample, tilt, validity = _solve(losses, weights, given, points, "dual", direct)
    if given == "lam":
        return tilt.cgf * validity
    if given == "s":
        return tilt.a * (validity * sample.scale)
    # The mean is known only to rounding, and so is the largest deviation.
    largest = sample.mean_above(sample.low) * (1 + 16 * jnp.finfo(losses.dtype).eps)
    return jnp.where(points > largest * sample.scale, jnp.inf, tilt.s) * validity


def risks(
    losses: Array, weights: Array | None, given: Given, points: Array, direct: bool = False
) -> Array:
    """L - J/λ at each λ, or the tilted mean L - a at each s, with no cancellation against L."""
    sample, tilt, validity = _solve(losses, weights, given, points, "risk", direct)
    return tilt.risk * (validity * sample.scale)


def mean(losses: Array, weights: Array | None) -> Array:
    """The weighted mean, which ignores whatever has no weight."""
    sample = summarise(losses, weights)
    assert sample.actual is not None
    return sample.expect(sample.actual) * sample.scale


def effective_shares(losses: Array, weights: Array | None, given: Given, points: Array) -> Array:
    """The share of the weight that each tilt rests on: 1/E(q/p)²."""
    sample, tilts, validity = _solve(losses, weights, given, points, "all")

    def share(tilt: Solution) -> Array:
        logs = log_ratios(sample, tilt)
        logs = logs if weights is None else jnp.where(weights != 0, logs, 0)
        top = lax.stop_gradient(jnp.max(logs))  # its square could overflow
        return jnp.exp(-top) / (jnp.exp(top) * sample.expect(jnp.exp(2 * (logs - top))))

    return over_points(share, len(losses), tilts) * validity


def weight_changes(losses: Array, weights: Array | None, given: Given, points: Array) -> Array:
    """1 - q/p, of shape (points, n); 0 for an ignored example."""
    sample, tilt, validity = _solve(losses, weights, given, points, "all")
    changes = -remainders(jax.vmap(log_ratios, (None, 0))(sample, tilt))[0] * validity[:, None]
    return changes if weights is None else jnp.where(weights[None] != 0, changes, 0)
