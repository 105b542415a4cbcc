"""Which of two models is smoother, and what follows from it.

I(a) ≥ I'(a) up to a = β exactly when I⁻¹(s) ≤ I'⁻¹(s) up to s = I(β), so the inverse rates are
compared: they are finite, and s has no units.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.analysis import bands
from ratejax.analysis.bounds import (
    TIE,
    Losses,
    PacChernoff,
    Resolution,
    effective_size,
    mean_loss,
    resolution,
)
from ratejax.core.estimates import inverse_rate, tilted_risk
from ratejax.core.inputs import nan_unless

DIVERGENCES = np.logspace(-4, 1.5, 67, dtype=np.float32)  # 12 to a decade

_LEAST_EFFECTIVE_SIZE = 50  # under this, bands cover too little to decide anything
_POINTS, _LEAST_S = 256, 1e-6


class Smoothness(NamedTuple):
    """How far one sample's rate function stays at or above another's.

    Attributes:
        beta: The largest β for which it is β-smoother; 0 if it is not smoother at all.
        s: Its rate at β.
        throughout: Whether it stays so up to its `resolution`, where `beta` then stops. For
            constant losses that is at 0, though they are smoother than any others.
    """

    beta: Array
    s: Array
    throughout: Array


def smoothness(losses: Losses, other: Losses) -> Smoothness:
    """Up to which β a model is smoother than another: I(a) ≥ I_other(a) for all a in (0, β].

    This describes the two samples. `compare` also asks whether chance could explain it.

    Args:
        losses: The model's held-out losses, of shape (n,), or a `Sketch`.
        other: The other model's.

    Returns:
        A `Smoothness`. The first crossing is sought among 256 values of s, and then refined.

    Examples:
        >>> coin, rare = jnp.array([0, 1]), jnp.array([0] * 99 + [10])
        >>> print(f"{rj.smoothness(coin, rare).beta:.2f}", rj.smoothness(rare, coin).beta)
        0.10 0.0
    """
    return _smoothness(bands.pooled(losses), bands.pooled(other))


@jax.jit
def _smoothness(losses: Losses, other: Losses) -> Smoothness:
    end = resolution(losses)

    def narrow(bracket: tuple[Array, Array, Array], _: None) -> tuple[tuple, Array]:
        s = jnp.geomspace(bracket[0], bracket[1], _POINTS, dtype=end.s.dtype)
        own, theirs = inverse_rate(losses, s), inverse_rate(other, s)
        holds = own <= theirs.astype(own.dtype) * (1 + TIE)
        first = jnp.where(holds.all(), _POINTS - 1, jnp.argmin(holds))
        last = jnp.maximum(first - 1, 0)
        return (s[last], s[first], own[last]), jnp.stack([holds[0], holds.all()])

    least = jnp.asarray(_LEAST_S, end.s.dtype)
    start = least, jnp.maximum(1.01 * end.s, least), end.a
    (s, _, beta), found = lax.scan(narrow, start, length=3)
    smoother, throughout = found[0]
    validity = nan_unless(jnp.isfinite(end.a + resolution(other).a), s.dtype)
    beta = jnp.where(throughout, end.a, jnp.where(smoother, beta, 0))
    s = jnp.where(throughout, end.s, jnp.where(smoother, s, 0))
    return Smoothness(beta * validity, s * validity, throughout)


class Comparison(NamedTuple):
    """What two samples show of their models' smoothness, beyond chance.

    Attributes:
        verdict: Whether the first model is "smoother" or "rougher", or "cannot tell".
        beta: Up to which deviation the verdict is supported; 0 for "cannot tell".
        s: The smoother model's rate there.
    """

    verdict: Literal["smoother", "rougher", "cannot tell"]
    beta: float
    s: float


def checked_resolution(losses: Losses) -> Resolution:
    """The `resolution` of one model's losses, which must be finite."""
    end = resolution(bands.pooled(losses))
    if not np.isfinite(float(end.a)):
        raise ValueError("The losses hold NaN or infinite values. Remove those examples.")
    return end


def trusted(losses: Losses, s: np.ndarray) -> np.ndarray:
    """At which s the tilt rests on enough examples for a band to be trusted."""
    return np.asarray(effective_size(bands.pooled(losses), s)) >= _LEAST_EFFECTIVE_SIZE


class Evidence(NamedTuple):
    """A sample's resampled inverse rates at `DIVERGENCES`, and where they can be trusted."""

    curves: Array
    trusted: np.ndarray
    resolution: Resolution


def evidence(losses: Losses, key: Array, resamples: int) -> Evidence:
    """All that a comparison needs of one sample."""
    curves = bands.resampled(
        inverse_rate, bands.as_resamplable(losses), DIVERGENCES, key, resamples
    )
    return Evidence(curves, trusted(losses, DIVERGENCES), checked_resolution(losses))


def decide(first: Evidence, second: Evidence, paired: bool, level: float) -> Comparison:
    """Test each s in turn, and stop at the first doubt. That order needs no correction."""
    _, low, high = jax.device_get(
        bands.band(bands.difference(first.curves, second.curves, paired), level)
    )
    margin = TIE * np.asarray(first.curves[0])
    for verdict, clear, winner in (
        ("smoother", high < -margin, first),
        ("rougher", low > margin, second),
    ):
        if count := int(np.cumprod(clear & first.trusted & second.trusted).sum()):
            beta = float(np.asarray(winner.curves)[0, count - 1])
            s = min(float(DIVERGENCES[count - 1]), float(winner.resolution.s))
            return Comparison(verdict, beta, s)  # pyright: ignore
    return Comparison("cannot tell", 0.0, 0.0)


def compare(
    losses: Losses,
    other: Losses,
    *,
    key: Array,
    paired: bool | None = None,
    resamples: int = 1000,
    level: float = 0.95,
) -> Comparison:
    """Whether a model is smoother than another, by a bootstrap. It runs outside jit.

    The verdict reaches as far as the band of the inverse rates' difference excludes 0, and both
    samples keep an `effective_size` of 50. It is about two models, not their training methods.

    Args:
        losses: The model's held-out losses, as in `bootstrap`.
        other: The other model's.
        key: A PRNG key.
        paired: As in `bootstrap`.
        resamples: As in `bootstrap`.
        level: As in `bootstrap`.

    Returns:
        A `Comparison`.

    Examples:
        >>> losses, key = jax.random.exponential(jax.random.key(0), (400,)), jax.random.key(1)
        >>> rj.compare(losses, 1.1 * losses, key=key, paired=True, resamples=200).verdict
        'smoother'
    """
    bands.check_level(level, resamples)
    paired = bands.require_pairing(losses, other, paired)
    return decide(evidence(losses, key, resamples), evidence(other, key, resamples), paired, level)


class SmoothnessBound(NamedTuple):
    """Theorem 4 for two samples.

    Attributes:
        applies: Whether the model's bound is `consistent`, the other's losses are non-negative, and
            the model is β-smoother for a β at least its inverse rate at the bound's s.
        bound: Then the other model's mean loss plus this one's training loss; else ∞.
        saturated: Whether s is beyond the model's sample. The theorem then says little more than
            that its held-out mean, less its least loss, is the smaller.
    """

    applies: Array
    bound: Array
    saturated: Array


def smoothness_bound(losses: Losses, other: Losses, pac: PacChernoff) -> SmoothnessBound:
    """Estimate Theorem 4: a smoother model's expected loss is at most the other's, plus its ε.

    Args:
        losses: The model's held-out losses, of shape (n,), or a `Sketch`.
        other: The other model's.
        pac: The model's `pac_chernoff` bound, whose training loss is the ε.

    Returns:
        A `SmoothnessBound`.

    Examples:
        >>> losses = jnp.array([0, 1, 2, 7])
        >>> pac = rj.pac_chernoff(losses, 0.01, parameters=10_000, n=1000)
        >>> print(f"{rj.smoothness_bound(losses, 2 * losses, pac).bound:.2f}")
        5.01
    """
    losses, other = bands.pooled(losses), bands.pooled(other)
    found = smoothness(losses, other)
    applies = found.throughout | ((found.beta >= pac.inverse_rate) & (found.s >= pac.s))
    applies &= pac.consistent & (tilted_risk(other, -jnp.inf) >= 0)
    bound = jnp.where(applies, mean_loss(other) + pac.train_loss, jnp.inf)
    return SmoothnessBound(applies, bound, pac.saturated)


def smoothest(bounds: Mapping[str, PacChernoff], epsilon: float) -> str:
    """Theorem 5's choice: the interpolator with the least training loss plus inverse rate.

    With true rate functions its expected loss is within ε of the best interpolator's. If the bounds
    are saturated, the choice is little more than the least held-out loss.

    Args:
        bounds: Each model's `pac_chernoff` bound, by name.
        epsilon: A model interpolates if its training loss is at most this.

    Returns:
        The chosen model's name.

    Examples:
        >>> losses, sizes = jnp.array([0, 1, 2, 7]), {"parameters": 10_000, "n": 1000}
        >>> fitted = rj.pac_chernoff(losses, 0.001, **sizes)
        >>> unfitted = rj.pac_chernoff(losses / 9, 0.5, **sizes)
        >>> rj.smoothest({"fitted": fitted, "unfitted": unfitted}, epsilon=0.01)
        'fitted'
    """
    if invalid := [name for name, pac in bounds.items() if jnp.isnan(pac.bound)]:
        raise ValueError(f"The bound of {invalid[0]} is NaN. Check its losses, or leave it out.")
    fitted = {name: float(pac.bound) for name, pac in bounds.items() if pac.train_loss <= epsilon}
    if not fitted:
        raise ValueError(f"No model has a training loss of at most {epsilon}. Raise `epsilon`.")
    if doubtful := [name for name in fitted if not bounds[name].consistent]:
        raise ValueError(
            f"The bound of {doubtful[0]} is not `consistent` with its held-out losses, so Theorem "
            "5 does not apply. Check `parameters` and `n`, and that no loss is negative."
        )
    return min(fitted, key=fitted.__getitem__)
