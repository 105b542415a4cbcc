"""The public robust risks that are not tilts. Shapes and keywords are those of `kl_dro`."""

from jax import Array

from ratejax.core import thresholds
from ratejax.core.estimates import Reading, estimate
from ratejax.core.inputs import Axis, Per, Values
from ratejax.core.sketches import Sketch

_RISKS = Reading(thresholds.risks, moves=True)


def cvar(
    losses: Values | Sketch,
    share: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
) -> Array:
    """The conditional value at risk: the mean loss of the worst `share` of the weight.

    It is the worst mean of any subpopulation of that share. Losses that tie at the boundary split
    what is left of the share, and its gradient, in proportion to their weights.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        share: From 0, for the largest loss, to 1, for the mean; of any shape P. It is one minus
            the confidence level that finance quotes.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.
        per: As in `kl_dro`.

    Returns:
        Values between L and max ℓ, of shape (..., *P).

    Examples:
        >>> print(*(f"{x:.3f}" for x in rj.cvar(jnp.array([0, 1, 2, 7]), [0.5, 0.3, 0.1])))
        4.500 6.167 7.000
    """
    return estimate(_RISKS, "share", "lower", axis, losses, share, weights, where, per=per)


def chi2_dro(
    losses: Values | Sketch,
    radius: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
) -> Array:
    """The worst mean loss in a χ² ball: the supremum of Σ qℓ over Σ p·(q/p - 1)² ≤ `radius`.

    While the worst q is positive everywhere, this is L + √(radius × variance).

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        radius: Non-negative radii, of any shape P. From n - 1 on, the result is max ℓ.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.
        per: As in `kl_dro`.

    Returns:
        Values between L and max ℓ, of shape (..., *P).

    Examples:
        >>> print(*(f"{x:.3f}" for x in rj.chi2_dro(jnp.array([0, 1, 2, 7]), [0.1, 2, 3])))
        3.351 6.268 7.000
    """
    return estimate(_RISKS, "radius", "lower", axis, losses, radius, weights, where, per=per)
