"""Which of two models is smoother, and what follows from it.

I(a) ≥ I'(a) up to a = β exactly when I⁻¹(s) ≤ I'⁻¹(s) up to s = I(β), so the inverse rates are
compared: they are finite, and s has no units.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.analysis.bounds import (
    TIE,
    Losses,
    PacChernoff,
    resolution,
)
from ratejax.analysis.held_out import pooled
from ratejax.core.estimates import inverse_rate, mean_loss, tilted_risk
from ratejax.core.inputs import checked_losses, nan_unless
from ratejax.core.sketches import Sketch

DIVERGENCES = np.logspace(-4, 1.5, 67, dtype=np.float32)  # 12 to a decade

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
    return _smoothness(_centred(losses), _centred(other))


def _centred(losses: Losses) -> Losses:
    """A shift changes no rate, and may save digits."""
    sample = pooled(losses)
    return sample if isinstance(sample, Sketch) else checked_losses(sample).losses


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
    losses, other = pooled(losses), pooled(other)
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
