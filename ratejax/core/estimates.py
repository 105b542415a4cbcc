"""The public estimates. Each takes losses (..., n) and points of a shape P, and gives (..., *P)."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from ratejax.core import tilts
from ratejax.core.grid import Grid, checked_grid, grid_duals
from ratejax.core.inputs import (
    Axis,
    Examples,
    Per,
    Values,
    as_floats,
    checked_losses,
    checked_points,
    examples_axis,
    only_one,
    over_rows,
)
from ratejax.core.padding import padded, unpadded
from ratejax.core.sketches import Sketch, centred
from ratejax.core.solver import Given
from ratejax.core.tilts import Tilt
from ratejax.core.tokens import example_rows

Tail = Literal["lower", "upper"]


class Reading(NamedTuple):
    """A function of one row of losses, its weights, what is given, and 1-D points."""

    of_row: Callable[..., Any]
    moves: bool = False  # whether it moves with the losses, as a mean does
    binned: bool = False  # whether it may bin the losses, and so takes `direct`
    per_example: bool = False  # whether its last axis is the examples'


def tail_sign(tail: Tail) -> int:
    """The factor on the losses that turns `tail` into the lower one."""
    if tail not in ("lower", "upper"):
        raise ValueError(f'`tail` must be "lower" or "upper", got {tail!r}.')
    return 1 if tail == "lower" else -1


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4, 5))
def _compiled(
    reading: Reading,
    given: str,
    sign: int,
    axis: Axis,
    per: Per | None,
    eager: bool,
    examples: Examples | Sketch,
    points: Array,
    grid: Grid | None,
) -> Any:
    if isinstance(examples, Sketch):
        origin, distances = centred(examples)
        examples = Examples(distances, examples.weights, None, origin)
    losses, weights, origin = example_rows(examples, axis, per)
    points = as_floats(points, given).astype(losses.dtype)
    options: dict[str, Any] = {} if grid is None else {"grid": grid}
    if eager and reading.binned:  # no vmap will add points that share the bins
        options["direct"] = True

    def one_row(row: Array, row_weights: Array | None, row_origin: Array) -> Any:
        result = reading.of_row(sign * row, row_weights, given, points.ravel(), **options)
        if reading.moves:
            result = sign * result + row_origin
        return jax.tree.map(lambda x: x.reshape(points.shape + x.shape[1:]), result)

    return over_rows(one_row, losses, weights, origin)


def estimate(
    reading: Reading,
    given: str,
    tail: Tail,
    axis: Axis,
    losses: Values | Sketch,
    points: Values,
    weights: Values | None,
    where: Values | None,
    method: Grid | None = None,
    per: Per | None = None,
) -> Any:
    """Check the arguments of an estimate, and take its reading of every row."""
    points, grid = checked_points(points, given), checked_grid(method)
    compiled = partial(_compiled, reading, given, tail_sign(tail), axis, per)
    if isinstance(losses, Sketch):
        if weights is not None or where is not None or axis not in (..., -1) or per is not None:
            raise TypeError(
                "A sketch takes no `weights`, `where`, `axis` or `per`: pass them to rj.sketch."
            )
        return compiled(False, losses, points, grid)
    examples = checked_losses(losses, weights, where, axis, per)
    longer = padded(examples, axis, per, others=(points, grid))[0]
    result = compiled(longer is not examples, longer, points, grid)
    if reading.per_example:
        return unpadded(result, np.size(examples.losses, examples_axis(axis)))
    return result


def _risks(
    losses: Array,
    weights: Array | None,
    given: Given,
    points: Array,
    grid: Grid | None = None,
    direct: bool = False,
) -> Array:
    if grid is None:
        return tilts.risks(losses, weights, given, points, direct)
    return tilts.mean(losses, weights) - grid_duals(losses, weights, given, points, grid)


_RISKS = Reading(_risks, moves=True, binned=True)
_DUALS = Reading(tilts.duals, binned=True)
_MEAN = Reading(lambda losses, weights, *_: tilts.mean(losses, weights)[None], moves=True)


def mean_loss(losses: Values | Sketch, where: Values | None = None) -> Array:
    """The mean of each row of losses, or of a sketch."""
    return estimate(_MEAN, "lam", "lower", ..., losses, 0.0, None, where)


def cgf(
    losses: Values | Sketch,
    lam: Values,
    *,
    tail: Tail = "lower",
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
) -> Array:
    """The cumulant-generating function J(λ) = log Σ p·exp(λ(L - ℓ)), where L is the mean loss.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        lam: λ, how hard the tilt leans toward `tail`, of any shape P. A negative λ leans away.
        tail: "lower", or "upper" for log Σ p·exp(λ(ℓ - L)).
        weights: Non-negative weights, which need not sum to 1. They broadcast to `losses`; 1-D
            weights lie along `axis`.
        where: A mask, shaped as `weights` are. A loss that is masked or has no weight is ignored,
            even if it is NaN. The mask of a NumPy masked array counts too.
        axis: The axis of the examples, by default the last. None takes all of `losses` as one
            sample. A column (n, 1) or a data frame is an error unless it is given.

    Returns:
        J(λ), of shape (..., *P), in float32 or wider.

    Examples:
        >>> print(f"{rj.cgf(jnp.array([0, 1, 2, 7]), 0.5):.5f}")
        0.55915
    """
    return estimate(_DUALS, "lam", tail, axis, losses, lam, weights, where)


def rate(
    losses: Values | Sketch,
    a: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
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
    reading = _DUALS if method is None else Reading(grid_duals)
    return estimate(reading, "a", "lower", axis, losses, a, weights, where, method)


def inverse_rate(
    losses: Values | Sketch,
    s: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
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
    reading = _DUALS if method is None else Reading(grid_duals)
    return estimate(reading, "s", "lower", axis, losses, s, weights, where, method)


def kl_dro(
    losses: Values | Sketch,
    s: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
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
        per: For losses of shape (batch, time), in place of `axis`: "token" or "sequence". A
            sequence's loss is the mean over its valid tokens. 1-D weights lie along the batch.
        method: None for the exact dual, or a `Grid`.

    Returns:
        Values between L and max ℓ, of shape (..., *P).

    Examples:
        >>> print(f"{rj.kl_dro(jnp.array([0, 1, 2, 7]), 0.1):.4f}")
        3.7679
    """
    return estimate(_RISKS, "s", "upper", axis, losses, s, weights, where, method, per)


def tilted_risk(
    losses: Values | Sketch,
    lam: Values,
    *,
    tail: Tail = "upper",
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
) -> Array:
    """The tilted risk (1/λ)·log Σ p·exp(λℓ), the penalised form of `kl_dro`.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        lam: λ, how hard the tilt leans toward `tail`, of any shape P. 0 gives the mean, and a
            negative λ leans away.
        tail: "upper" stresses large losses. "lower" discounts them: -(1/λ)·log Σ p·exp(-λℓ).
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.
        per: As in `kl_dro`.

    Returns:
        Values between min ℓ and max ℓ, of shape (..., *P).

    Examples:
        >>> risks = rj.tilted_risk(jnp.array([0, 1, 2, 7]), jnp.array([-1, 0, 1]))
        >>> print(*(f"{risk:.2f}" for risk in risks))
        0.98 2.50 5.62
    """
    return estimate(_RISKS, "lam", tail, axis, losses, lam, weights, where, per=per)


def tilt(
    losses: Values | Sketch,
    *,
    lam: Values | None = None,
    a: Values | None = None,
    s: Values | None = None,
    tail: Tail = "lower",
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
) -> Tilt:
    """The tilt q ∝ p·exp(-λℓ) that has the given λ, deviation `a` or divergence `s`.

    It finds λ to full precision, at the cost of a pass or two over the losses for each point.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        lam: λ, as in `cgf`, of any shape P. Give exactly one of `lam`, `a` and `s`.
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
    return estimate(Reading(tilts.tilts), given, tail, axis, losses, points, weights, where)


def implicit_weights(
    losses: Values,
    *,
    lam: Values | None = None,
    s: Values | None = None,
    tail: Tail = "lower",
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
) -> Array:
    """The weights w = 1 - q/p that the regularizer puts on each example.

    With them I⁻¹(s) = Σ p·w·ℓ, and p·w is its gradient. For the upper tail, `kl_dro` is
    Σ p·(1 - w)·ℓ. To train on such a sum, stop the gradient at w.

    Args:
        losses: Per-example losses, of shape (..., n).
        lam: λ, as in `cgf`, of any shape P. Give exactly one of `lam` and `s`.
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
    reading = Reading(tilts.weight_changes, per_example=True)
    return estimate(reading, given, tail, axis, losses, points, weights, where)
