"""The mean loss with the inverse-rate regularizer."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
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
    checked_scalar,
    nan_unless,
    only_one,
    over_rows,
)
from ratejax.core.solver import Given
from ratejax.core.tilts import Tilt
from ratejax.objectives.batch import as_batch


def split(weights: Array, overlap: Array) -> tuple[Array, Array]:
    """The weights of S₁ and S₂: the first and last max(1, ⌊n(1 + ρ)/2⌋) of n valid examples."""
    overlap = as_floats(overlap, "overlap")
    valid = jnp.asarray(weights != 0, jnp.int32)
    rank = jnp.cumsum(valid, dtype=jnp.int32)
    n = rank[-1]
    # 0.7 is stored as a little less, yet 0.7 of 10 examples is meant to be 7.
    shared = n.astype(overlap.dtype) * overlap
    slack = jnp.minimum(2 * jnp.finfo(overlap.dtype).eps * shared, 0.25)
    whole = jnp.where(jnp.ceil(shared) - shared <= slack, jnp.ceil(shared), jnp.floor(shared))
    size = jnp.maximum((n + whole.astype(jnp.int32)) // 2, 1)
    # The sets are cut at two positions, since XLA would redo the ranks for each sum that uses them.
    # S₂ goes by the count before an example, so that a weight of 0 has a place too.
    end, start = (jnp.sum(x, dtype=jnp.int32) for x in (rank <= size, rank - valid < n - size))
    position = jnp.arange(len(valid), dtype=jnp.int32)
    return jnp.where(position < end, weights, 0), jnp.where(position >= start, weights, 0)


def regularized(
    losses: Array, weights: Array, given: Given, points: Array, overlap: Array, grid: Grid | None
) -> tuple[Tilt, Array]:
    """The exact tilt of S₁ and the objective, for one row of losses, at each of the 1-D points."""
    first, second = split(weights, overlap)
    found, risk = tilts.tilts_and_risks(losses, first, given, points)
    if grid is not None:
        risk = tilts.mean(losses, first) - grid_duals(losses, first, given, points, grid)
    # With an odd count and no overlap one example is in neither set, but its NaN must show.
    valid = jnp.isfinite(tilts.mean(losses, weights)) & (overlap >= 0) & (overlap <= 1)
    return found, (2 * tilts.mean(losses, second) - risk) * nan_unless(valid, losses.dtype)


def checked_overlap(overlap: Values) -> Values:
    """An `overlap` argument, ready to pass into jit."""
    remedy = "0 splits the batch in halves; 1 does not split it."
    return checked_scalar(overlap, "overlap", 0, 1, remedy)


def checked_method(method: Grid | None, given: Given) -> Grid | None:
    """A `method` argument, ready to pass into jit."""
    if method is not None and given == "lam":
        raise TypeError("`method` searches for λ, so it needs `s=` in place of `lam=`.")
    return checked_grid(method)


def regularized_loss(
    losses: Values,
    *,
    lam: Values | None = None,
    s: Values | None = None,
    overlap: Values = 1.0,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
    key: Array | None = None,
    axis_name: Hashable | None = None,
    method: Grid | None = None,
) -> Array:
    """The mean loss plus the inverse-rate regularizer. It replaces `losses.mean()`.

    Of the n valid examples, S₁ is the first and S₂ the last max(1, ⌊n(1 + overlap)/2⌋). Then

        with `lam`:  2·mean(S₂) + (1/λ)·log mean over S₁ of exp(-λℓ)
        with `s`:    2·mean(S₂) - mean(S₁) + I⁻¹(s) of S₁

    This is not a sum over examples. To accumulate gradients use `microbatched_value_and_grad`,
    and under `shard_map` or `pmap` pass `axis_name`.

    Args:
        losses: Per-example losses, of shape (n,).
        lam: A fixed λ, toward the lower tail, of any shape P. Give exactly one of `lam` and `s`.
        s: The divergence to solve λ for. It saturates at the logarithm of the size of S₁.
        overlap: A scalar from 0, for disjoint halves, to 1, for no split.
        weights: As in `cgf`. Each mean is weighted within its set.
        where: As in `cgf`.
        axis: For losses of more dimensions, the axis of the examples, which gives one objective
            for each row; or None, which flattens them.
        per: As in `kl_dro`.
        key: A PRNG key that shuffles the batch before the split. An ordered batch needs one.
        axis_name: The mapped axis that the batch is spread over.
        method: With `s`: None for the exact infimum, or a `Grid`.

    Returns:
        The objective, of shape (..., *P). It is 0, with no gradient, if no example is valid.

    Examples:
        >>> print(f"{rj.regularized_loss(jnp.array([0, 1, 2, 7]), lam=0.5, overlap=0.5):.4f}")
        5.8300

    References:
        Masegosa, "From PAC-Chernoff Bounds to Practice", RSME, 2026.
    """
    given, points = only_one(lam=lam, s=s)
    return _compiled(
        given,
        axis,
        per,
        axis_name,
        checked_losses(losses, weights, where, axis, per),
        checked_points(points, given),
        checked_overlap(overlap),
        key,
        checked_method(method, given),
    )


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(
    given: Given,
    axis: Axis,
    per: Per | None,
    axis_name: Hashable | None,
    examples: Examples,
    points: Array,
    overlap: Array,
    key: Array | None,
    grid: Grid | None,
) -> Array:
    batch = as_batch(examples, key, axis, per, axis_name)
    points = as_floats(points, given).astype(batch.losses.dtype)
    one_row = partial(regularized, given=given, points=points.ravel(), overlap=overlap, grid=grid)
    values = over_rows(one_row, batch.losses, batch.weights)[1] + batch.origin[..., None]
    return jnp.where(batch.empty[..., None], 0, values).reshape(batch.empty.shape + points.shape)
