"""The public estimates. Each takes losses (..., n) and points of a shape P, and gives (..., *P)."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
from jax import Array

from ratejax.core import tilts
from ratejax.core.grid import Grid, checked_grid, grid_duals
from ratejax.core.inputs import (
    Values,
    as_array,
    as_floats,
    as_rows,
    checked_points,
    checked_weights,
    only_one,
    over_rows,
)
from ratejax.core.sketches import Sketch, centred
from ratejax.core.solver import Given
from ratejax.core.tilts import Tilt

Tail = Literal["lower", "upper"]
_Reading = Callable[..., Any]  # of one row of losses, its weights, what is given, and 1-D points


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(
    reading: _Reading,
    given: Given,
    tail: Tail,
    axis: int | None,
    losses: Array | Sketch,
    points: Array,
    weights: Array | None,
    where: Array | None,
    grid: Grid | None,
) -> Any:
    origin = None
    if isinstance(losses, Sketch):
        (origin, losses), weights = centred(losses), losses.weights
    losses, weights = as_rows(losses, weights, where, axis)
    points = as_floats(points, given).astype(losses.dtype)

    def one_row(row: Array, row_weights: Array | None, row_origin: Array | None) -> Any:
        row = row if tail == "lower" else -row
        result = reading(row, row_weights, given, points.ravel(), *([] if grid is None else [grid]))
        if row_origin is not None and reading is _upper_risks:  # the rest ignore a shift
            result += row_origin
        return jax.tree.map(lambda x: x.reshape(points.shape + x.shape[1:]), result)

    return over_rows(one_row, losses, weights, origin)


def _estimate(
    reading: _Reading,
    given: Given,
    tail: Tail,
    axis: int | None,
    losses: Values | Sketch,
    points: Values,
    weights: Values | None,
    where: Values | None,
    method: Grid | None = None,
) -> Any:
    if tail not in ("lower", "upper"):
        raise ValueError(f'`tail` must be "lower" or "upper", got {tail!r}.')
    if not isinstance(losses, Sketch):
        losses = as_array(losses)
    elif weights is not None or where is not None or axis != -1:
        raise TypeError("A sketch takes no `weights`, `where` or `axis`: pass them to rj.sketch.")
    arrays = losses, checked_points(points, given), *checked_weights(weights, where)
    return _compiled(reading, given, tail, axis, *arrays, checked_grid(method))


def _upper_risks(
    negated: Array, weights: Array | None, given: Given, points: Array, grid: Grid | None = None
) -> Array:
    if grid is None:
        return -tilts.risks(negated, weights, given, points)
    return grid_duals(negated, weights, given, points, grid) - tilts.mean(negated, weights)


def cgf(
    losses: Values | Sketch,
    lam: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
) -> Array:
    """The cumulant-generating function J(λ) = log Σ p·exp(λ(L - ℓ)), where L is the mean loss.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        lam: λ of either sign, of any shape P.
        weights: Non-negative weights, which need not sum to 1. They broadcast to `losses`; 1-D
            weights lie along `axis`.
        where: A mask, shaped as `weights` are. A loss that is masked or has no weight is ignored,
            even if it is NaN.
        axis: The axis of the examples. None takes all of `losses` as one sample.

    Returns:
        J(λ), of shape (..., *P), in float32 or wider.

    Examples:
        >>> print(f"{rj.cgf(jnp.array([0, 1, 2, 7]), 0.5):.5f}")
        0.55915
    """
    return _estimate(tilts.duals, "lam", "lower", axis, losses, lam, weights, where)


def rate(
    losses: Values | Sketch,
    a: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
    method: Grid | None = None,
) -> Array:
    """The rate function I(a) = sup over λ > 0 of λa - J(λ).

    The mean of n draws falls `a` or more below L with probability at most exp(-n·I(a)).

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        a: Deviations below the mean, of any shape P.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.
        method: None for the exact supremum, or a `Grid`.

    Returns:
        I(a), of shape (..., *P): 0 for a ≤ 0, and ∞ beyond L - min ℓ.

    Examples:
        >>> rates = rj.rate(jnp.array([0, 1, 2, 7]), jnp.array([-1, 1, 2.5, 2.6]))
        >>> print(*(f"{rate:.3f}" for rate in rates))
        0.000 0.081 1.386 inf

    References:
        Masegosa and Ortega, "PAC-Chernoff Bounds: Understanding Generalization in the
        Interpolation Regime", JAIR, 2025.
    """
    reading = tilts.duals if method is None else grid_duals
    return _estimate(reading, "a", "lower", axis, losses, a, weights, where, method)


def inverse_rate(
    losses: Values | Sketch,
    s: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
    method: Grid | None = None,
) -> Array:
    """The inverse rate function I⁻¹(s) = inf over λ > 0 of (J(λ) + s)/λ.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        s: Non-negative divergences, of any shape P.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.
        method: None for the exact infimum, or a `Grid`.

    Returns:
        I⁻¹(s), of shape (..., *P). It saturates at L - min ℓ once s reaches -log P(ℓ = min ℓ),
        which is log n without ties; `tilt` reports whether it has.

    Examples:
        >>> print(f"{rj.inverse_rate(jnp.array([0, 1, 2, 7]), 0.1):.5f}")
        1.10008
    """
    reading = tilts.duals if method is None else grid_duals
    return _estimate(reading, "s", "lower", axis, losses, s, weights, where, method)


def kl_dro(
    losses: Values | Sketch,
    s: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
    method: Grid | None = None,
) -> Array:
    """The worst mean loss in a KL ball: the supremum of Σ qℓ over KL(q‖p) ≤ s.

    This is the upper tail: L plus the inverse rate of -ℓ. It equals L + I⁻¹(s) only if the losses
    are symmetric.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        s: Non-negative radii, of any shape P.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.
        method: None for the exact dual, or a `Grid`.

    Returns:
        Values between L and max ℓ, of shape (..., *P).

    Examples:
        >>> print(f"{rj.kl_dro(jnp.array([0, 1, 2, 7]), 0.1):.4f}")
        3.7679
    """
    return _estimate(_upper_risks, "s", "upper", axis, losses, s, weights, where, method)


def tilted_risk(
    losses: Values | Sketch,
    lam: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
) -> Array:
    """The tilted risk (1/λ)·log Σ p·exp(λℓ), the penalised form of `kl_dro`.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        lam: λ, of any shape P. A positive λ stresses large losses, a negative one discounts them,
            and 0 gives the mean.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.

    Returns:
        Values between min ℓ and max ℓ, of shape (..., *P).

    Examples:
        >>> risks = rj.tilted_risk(jnp.array([0, 1, 2, 7]), jnp.array([-1, 0, 1]))
        >>> print(*(f"{risk:.2f}" for risk in risks))
        0.98 2.50 5.62
    """
    return _estimate(_upper_risks, "lam", "upper", axis, losses, lam, weights, where)


def tilt(
    losses: Values | Sketch,
    *,
    lam: Values | None = None,
    a: Values | None = None,
    s: Values | None = None,
    tail: Tail = "lower",
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
) -> Tilt:
    """The tilt q ∝ p·exp(-λℓ) that has the given λ, deviation `a` or divergence `s`.

    It finds λ to full precision, at the cost of a pass or two over the losses for each point.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        lam: λ, of any shape P. Give exactly one of `lam`, `a` and `s`.
        a: How far the tilt moves the mean.
        s: KL(q‖p).
        tail: "lower" as in `inverse_rate`, or "upper" as in `kl_dro`, with q ∝ p·exp(λℓ).
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.

    Returns:
        A `Tilt` whose fields have shape (..., *P).

    Examples:
        >>> tilt = rj.tilt(jnp.array([0, 1, 2, 7]), s=jnp.array([0.1, 2]))
        >>> print(*(f"{lam:.2f}" for lam in tilt.lam), tilt.saturated)
        0.21 inf [False  True]
    """
    given, points = only_one(lam=lam, a=a, s=s)
    return _estimate(tilts.tilts, given, tail, axis, losses, points, weights, where)


def implicit_weights(
    losses: Values,
    *,
    lam: Values | None = None,
    s: Values | None = None,
    tail: Tail = "lower",
    weights: Values | None = None,
    where: Values | None = None,
    axis: int | None = -1,
) -> Array:
    """The weights w = 1 - q/p that the regularizer puts on each example.

    With them I⁻¹(s) = Σ p·w·ℓ, and p·w is its gradient. For the upper tail, `kl_dro` is
    Σ p·(1 - w)·ℓ. To train on such a sum, stop the gradient at w.

    Args:
        losses: Per-example losses, of shape (..., n).
        lam: λ, of any shape P. Give exactly one of `lam` and `s`.
        s: KL(q‖p).
        tail: As in `tilt`.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.

    Returns:
        w, of shape (..., *P, n): at most 1, with mean 0, and 0 for an ignored example.

    Examples:
        >>> print(*(f"{w:.2f}" for w in rj.implicit_weights(jnp.array([0, 1, 2, 7]), s=0.1)))
        -0.47 -0.20 0.02 0.65
    """
    if isinstance(losses, Sketch):
        raise TypeError(
            "A sketch has no examples to weight. Pass losses, with lam=rj.tilt(sketch, s=s).lam."
        )
    given, points = only_one(lam=lam, s=s)
    return _estimate(tilts.weight_changes, given, tail, axis, losses, points, weights, where)
