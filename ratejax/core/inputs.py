"""Check what users pass, and bring it to one form: rows of losses with their weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from ratejax.core.devices import replicated

Values = ArrayLike | list[Any] | tuple[Any, ...]


def as_array(values: Values, keep_integers: bool = False) -> Any:
    """Something that jit takes as one array, at no cost where it is one already."""
    if isinstance(values, (Array, float)):
        return values
    if hasattr(values, "_fields"):  # NumPy would stack a record's fields
        raise TypeError(f"Expected an array, got a {type(values).__name__}. Pass the losses.")
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values)):
        return jnp.asarray(values)
    array = np.asarray(values)
    if array.dtype.kind in "OSU":
        remedy = "Only loss transforms take schedules" if callable(values) else "Pass a real array"
        raise TypeError(f"Expected numbers, got {values!r:.60}. {remedy}.")
    # JAX takes only the native byte order, and would wrap integers beyond 32 bits.
    wide = array.dtype.kind in "iu" and array.itemsize > 4 and not keep_integers
    return array.astype(float if wide else array.dtype.newbyteorder("="), copy=False)


def as_floats(values: ArrayLike, name: str) -> Array:
    """The values in at least float32."""
    array = jnp.asarray(values)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` must be real, got {array.dtype}. Pass the real part or modulus.")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return array.astype(array.dtype if array.dtype.itemsize > 4 else jnp.float32)


def check_range(
    values: Values | None, name: str, low: float, high: float = np.inf, remedy: str = ""
) -> None:
    """Refuse concrete values outside [low, high]. Traced ones must become NaN downstream."""
    if values is None or isinstance(values, Tracer):
        return
    if isinstance(values, float) and low <= values <= high:
        return
    array = np.asarray(values)
    outside = (array < low) | (array > high)
    if outside.any():
        allowed = f"at least {low}" if high == np.inf else f"between {low} and {high}"
        raise ValueError(f"`{name}` must be {allowed}, got {array[outside][0]}. {remedy}".strip())


def nan_unless(valid: Array, dtype: DTypeLike) -> Array:
    """A factor of 1 or NaN. Multiplying by it, unlike selecting, makes the gradient NaN too."""
    return jnp.where(valid, 1, jnp.nan).astype(dtype)


def checked_points(points: Values, given: str) -> Any:
    """Values of λ, a or s, ready to pass into jit."""
    points = as_array(points)
    if given == "s":
        check_range(points, "s", 0, remedy="It is a KL divergence; for the upper tail see kl_dro.")
    return points


def checked_scalar(
    value: Values, name: str, low: float, high: float = np.inf, remedy: str = ""
) -> Any:
    """A setting that is one number in [low, high], ready to pass into jit."""
    value = as_array(value)
    if np.ndim(value):
        raise ValueError(f"`{name}` must be a scalar, got shape {np.shape(value)}. Use vmap.")
    check_range(value, name, low, high, remedy)
    return value


def only_one(**choices: Any) -> tuple[Any, Any]:
    """The name and value of the one choice that is not None."""
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        names = ", ".join(f"`{name}=`" for name in choices)
        found = " and ".join(f"`{name}`" for name, _ in given) or "none"
        raise TypeError(f"Pass exactly one of {names}; got {found}.")
    return given[0]


def checked_weights(weights: Values | None, where: Values | None) -> tuple[Any, Any]:
    """`weights` and `where`, ready to pass into jit."""
    weights, where = (None if x is None else as_array(x) for x in (weights, where))
    check_range(weights, "weights", 0, remedy="Give an example weight 0 to ignore it.")
    if getattr(where, "dtype", bool) != np.bool_:
        check_range(where, "where", 0, 1, "It is a mask, not a list of indices.")
    return weights, where


def broadcast_to_losses(
    values: Values, name: str, shape: tuple[int, ...], axis: int | None
) -> Array:
    """Weights or a mask in the shape of the losses. 1-D ones lie along `axis`."""
    array = replicated(jnp.asarray(values))
    if array.ndim == 1 and axis is not None and shape:
        array = array.reshape([-1 if i == axis % len(shape) else 1 for i in range(len(shape))])
    fits = array.ndim <= len(shape) and all(
        mine in (1, theirs) for mine, theirs in zip(array.shape[::-1], shape[::-1], strict=False)
    )
    if not fits:
        raise ValueError(
            f"`{name}` has shape {np.shape(values)} but `losses` has shape {shape}. "
            f"Give `{name}` the shape of `losses`, or one entry per example along `axis`."
        )
    return jnp.broadcast_to(array, shape)


def as_rows(
    losses: ArrayLike, weights: ArrayLike | None, where: ArrayLike | None, axis: int | None
) -> tuple[Array, Array | None]:
    """Losses of shape (..., n), and weights of that shape with the mask folded in."""
    losses = replicated(as_floats(losses, "losses"))
    if losses.ndim == 0:
        raise ValueError(
            "`losses` is a scalar. Pass one loss per example, before any mean or sum is taken."
        )
    if axis is not None and not -losses.ndim <= axis < losses.ndim:
        raise ValueError(f"`axis` is {axis}, but `losses` has only the shape {losses.shape}.")
    if (losses.size if axis is None else losses.shape[axis]) == 0:
        raise ValueError(f"`losses` of shape {losses.shape} has no examples. Pass at least one.")
    if weights is not None:
        weights = broadcast_to_losses(as_floats(weights, "weights"), "weights", losses.shape, axis)
        weights = weights.astype(losses.dtype)
    if where is not None:
        kept = broadcast_to_losses(where, "where", losses.shape, axis).astype(bool)
        weights = kept.astype(losses.dtype) if weights is None else jnp.where(kept, weights, 0)
    return jax.tree.map(
        lambda x: x.ravel() if axis is None else jnp.moveaxis(x, axis, -1), (losses, weights)
    )


def over_rows(function: Callable[..., Any], losses: Array, *others: Array | None) -> Any:
    """Apply a function of one row of losses, and of what goes with it, to every row."""
    for _ in losses.shape[:-1]:
        function = jax.vmap(function)
    return function(losses, *others)
