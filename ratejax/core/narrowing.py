"""Prepare NumPy's losses and weights for float32, which would round them to nonsense."""

from typing import Any

import jax
import numpy as np

_WEIGHT_RANGE = 2.0**100  # float32 holds weights within this factor of 1, and their sums


def will_be_narrowed(values: Any) -> bool:
    """Whether these are NumPy floats of more digits than JAX will keep."""
    return (
        isinstance(values, np.ndarray)
        and values.dtype.kind == "f"
        and jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype
    )


def representable(weights: np.ndarray, kept: np.ndarray, axis: int | None, sketched: bool) -> Any:
    """Weights in the same proportions, of which none is 0 or ∞ in float32 unless it was."""
    if not will_be_narrowed(weights) and weights.itemsize != 4:
        return weights
    positive = weights > 0
    least, most = weights.min(where=positive, initial=1), weights.max(where=positive, initial=1)
    if least >= 1 / _WEIGHT_RANGE and most <= _WEIGHT_RANGE:
        return weights
    weights = np.where(kept, weights, 0)
    largest = weights.max(axis, keepdims=True)
    extreme = (largest > 0) & ((largest < 1 / _WEIGHT_RANGE) | (largest > _WEIGHT_RANGE))
    extreme &= np.isfinite(largest)
    if sketched and extreme.any():
        raise ValueError(
            f"A sketch keeps the scale of `weights`, and float32 cannot: the largest is "
            f"{largest[extreme][0]:.3g}. Divide the weights of every batch by one constant."
        )
    floor = np.finfo(np.float32).tiny
    return np.where(
        weights > 0, np.maximum(weights / np.where(extreme, largest, 1), floor), weights
    )


def moved_to_zero(
    losses: np.ndarray, kept: np.ndarray, axis: int | None, sketched: bool
) -> tuple[np.ndarray, Any]:
    """Rows that lie far from 0, moved to start there, so that no loss has fewer digits."""
    if not kept.all():
        losses = np.where(kept | (np.abs(losses) <= np.finfo(np.float32).max), losses, np.nan)
    options: Any = {"axis": axis, "keepdims": True} | ({} if kept.all() else {"where": kept})
    low, high = losses.min(initial=np.inf, **options), losses.max(initial=-np.inf, **options)
    size = np.maximum(-low, high)
    if (huge := np.isfinite(size) & (size > np.finfo(np.float32).max)).any():
        raise ValueError(
            f"A loss of size {size[huge][0]:.3g} is beyond float32. Divide the losses by a "
            "constant, or call under `with jax.enable_x64():`."
        )
    far = np.isfinite(size) & ((low > high / 2) | (high < low / 2))
    if not far.any():
        return losses, 0.0
    origin = np.where(far, np.clip(0, low, high), 0)
    origin = origin.astype(np.float32).astype(origin.dtype) if sketched else origin
    return losses - origin, origin.squeeze(axis)
