"""Check what users pass, and bring it to one form: rows of losses with their weights."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from ratejax.core.devices import replicated
from ratejax.core.narrowing import moved_to_zero, representable, will_be_narrowed

Values = ArrayLike | list[Any] | tuple[Any, ...]
Axis = int | EllipsisType | None  # `...` if the caller gave none
Per = Literal["token", "sequence"]


def as_array(values: Values, keep_integers: bool = False) -> Any:
    """Something that jit takes as one array, at no cost where it is one already."""
    if isinstance(values, (Array, float)):
        return values
    if hasattr(values, "_fields"):  # NumPy would stack a record's fields
        raise TypeError(f"Expected an array, got a {type(values).__name__}. Pass the losses.")
    leaves = jax.tree.leaves(values)
    kinds = set(map(type, leaves))
    if any(isinstance(leaf, Tracer) for leaf in leaves):
        return jnp.asarray(values)
    if any(issubclass(x, np.ma.MaskedArray) for x in kinds) and any(map(np.ma.is_masked, leaves)):
        raise TypeError(
            "A masked array would lose its mask here. Pass its `.compressed()` or `.filled(value)`."
            " To join several masked arrays of losses, use np.ma.concatenate or np.ma.stack."
        )
    from_torch = kinds and all(hasattr(kind, "detach") for kind in kinds)
    array = np.asarray(jax.tree.map(_off_torch, values) if from_torch else values)
    if array.dtype.kind in "OSUMm":
        remedy = "Only loss transforms take schedules" if callable(values) else "Pass a real array"
        if keep_integers:
            remedy = "Number names from 0, with np.unique(names, return_inverse=True)[1]"
        raise TypeError(f"Expected numbers, got {values!r:.60}. {remedy}.")
    # JAX takes only the native byte order, and would wrap integers beyond 32 bits.
    wide = array.dtype.kind in "iu" and array.itemsize > 4 and not keep_integers
    wide |= array.dtype == np.longdouble
    return array.astype(float if wide else array.dtype.newbyteorder("="), copy=False)


def movable(values: Any) -> bool:
    """Whether NumPy may work on these in JAX's place: they are concrete, and tied to no device."""
    return not isinstance(values, Tracer) and not getattr(values, "committed", False)


def _off_torch(tensor: Any) -> Any:
    """NumPy reads no PyTorch tensor that has a gradient, is on a GPU, or is in bfloat16."""
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def unmasked(values: Values, keep_integers: bool = False) -> tuple[Any, np.ndarray | None]:
    """The same as `as_array`, and where a NumPy masked array is valid, if it is not everywhere."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return as_array(values.filled(0), keep_integers), ~np.ma.getmaskarray(values)
    return as_array(values, keep_integers), None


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
    """Values of λ, a, s, a share or a radius, ready to pass into jit."""
    points = as_array(points)
    if given == "s":
        check_range(points, "s", 0, remedy="It is a KL divergence; for the upper tail see kl_dro.")
    elif given == "share":
        check_range(points, "share", 0, 1, "For the worst 5% of the examples, pass 0.05.")
    elif given == "radius":
        check_range(points, "radius", 0, remedy="It is a χ² divergence.")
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


def checked_count(count: int, name: str) -> int:
    """A size that shapes depend on."""
    if not isinstance(count, (int, np.integer)) or count < 1:
        raise ValueError(f"`{name}` must be a positive Python int, got {count!r}.")
    return int(count)


def only_one(**choices: Any) -> tuple[Any, Any]:
    """The name and value of the one choice that is not None."""
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        names = ", ".join(f"`{name}=`" for name in choices)
        found = " and ".join(f"`{name}`" for name, _ in given) or "none"
        raise TypeError(f"Pass exactly one of {names}; got {found}.")
    return given[0]


def checked_mask(mask: Values | None, name: str = "where", remedy: str = "") -> Any:
    """Booleans, or numbers that are 0 or 1, ready to pass into jit."""
    if mask is None:
        return None
    mask = unmasked(mask)[0]
    if isinstance(mask, Tracer) or jnp.result_type(mask) == np.bool_:
        return mask
    array = np.asarray(mask)
    other = (array != 0) & (array != 1)
    if other.any():
        remedy = remedy or (
            "It is a mask of what counts, not a list of indices, nor weights. "
            "For an additive attention mask, pass `mask == 0`."
        )
        raise ValueError(f"`{name}` must be true or false, 1 or 0; got {array[other][0]}. {remedy}")
    return array != 0


def check_indices(indices: Any, kept: Any, name: str, count: int, remedy: str) -> None:
    """Refuse concrete indices that are not whole numbers under `count`, unless they are masked."""
    if isinstance(indices, Tracer) or isinstance(kept, Tracer):
        return
    used = np.asarray(indices) if kept is None else np.where(kept, indices, 0)
    check_range(used, name, 0, count - 1, remedy)
    if used.dtype.kind not in "biu" and (broken := used != np.floor(used)).any():
        raise ValueError(f"`{name}` must be whole numbers, got {used[broken][0]}. {remedy}")


def as_indices(indices: ArrayLike, count: int) -> tuple[Array, Array]:
    """Indices as int32, and which of them are whole numbers under `count`."""
    indices = jnp.asarray(indices)
    whole = indices.astype(jnp.int32)
    return whole, (whole >= 0) & (whole < count) & (whole.astype(indices.dtype) == indices)


def aligned(values: Any, name: str, shape: tuple[int, ...], axis: int | None) -> Any:
    """Weights or a mask, reshaped to broadcast to the losses. 1-D ones lie along `axis`."""
    own = np.shape(values)
    if len(own) == 1 and axis is not None and shape:
        own = tuple(own[0] if i == axis % len(shape) else 1 for i in range(len(shape)))
    own = (1,) * (len(shape) - len(own)) + own
    if len(own) > len(shape) or any(x not in (1, y) for x, y in zip(own, shape, strict=True)):
        raise ValueError(
            f"`{name}` has shape {np.shape(values)} but `losses` has shape {shape}. "
            f"Give `{name}` the shape of `losses`, or one entry per example along `axis`."
        )
    if own == np.shape(values):
        return values
    return np.reshape(np.asarray(values) if movable(values) else values, own)


def broadcast_to_losses(
    values: Values, name: str, shape: tuple[int, ...], axis: int | None
) -> Array:
    """Weights or a mask in the shape of the losses. 1-D ones lie along `axis`."""
    return jnp.broadcast_to(aligned(replicated(jnp.asarray(values)), name, shape, axis), shape)


def both(mask: Any, other: Any) -> Any:
    """Where two aligned masks agree to keep an example. Either may be None."""
    if mask is None or other is None:
        return other if mask is None else mask
    return mask.astype(bool) & other.astype(bool)


def examples_axis(axis: Axis, per: Per | None = None) -> int | None:
    """The axis that 1-D weights lie along."""
    if per not in (None, "token", "sequence"):
        raise ValueError(f'`per` must be "token" or "sequence", got {per!r}.')
    if per is not None and axis is not ...:
        raise TypeError("Pass `per` or `axis`, not both: each says what one example is.")
    return 0 if per else -1 if axis is ... else axis


class Examples(NamedTuple):
    """Losses and what goes with them, ready to pass into jit.

    Attributes:
        losses: The losses less `origin`, in the shape that they were given.
        weights: None, or weights that broadcast to them.
        where: None, or a mask that broadcasts to them.
        origin: What to add back to a result that moves with the losses, such as a mean. It is
            0.0, or a NumPy float64 for each row.
    """

    losses: Any
    weights: Any
    where: Any
    origin: Any

    @property
    def counted(self) -> Any:
        """Which losses are neither masked nor of weight 0, for checks; None if all."""
        kept = self.where, self.weights
        return both(*kept if any(isinstance(x, Tracer) for x in kept) else jax.device_get(kept))


def checked_losses(
    losses: Any,
    weights: Any = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
    *,
    sketched: bool = False,
) -> Examples:
    """The entry of every public function that takes losses.

    It refuses a column or a table unless `axis` or `per` is given, joins the masks of NumPy's
    masked arrays to `where`, and brings NumPy's losses and weights into what float32 can hold.
    Losses to be `sketched` will meet others, so their weights keep their scale, and their origin
    is one that float32 holds exactly.
    """
    table, along = hasattr(losses, "columns"), examples_axis(axis, per)
    losses, valid = unmasked(losses)
    shape = np.shape(losses)
    _check_shape(shape, along)
    if axis is ... and per is None and (table or (shape[-1] == 1 and np.prod(shape) > 1)):
        raise ValueError(
            f"`losses` is a {'table' if table else 'column'} of shape {shape}, so what one example "
            "is must be said. Pass one model's losses, of shape (n,), or give the `axis` of the "
            "examples."
        )
    if where is not None:
        valid = both(valid, aligned(checked_mask(where), "where", shape, along))
    if weights is not None:
        weights, weighed = unmasked(weights)
        check_range(weights, "weights", 0, remedy="Give an example weight 0 to ignore it.")
        weights = aligned(weights, "weights", shape, along)
        valid = both(valid, None if weighed is None else weighed.reshape(weights.shape))

    within = None if per else along
    known = True if valid is None or isinstance(valid, Tracer) else valid
    if isinstance(weights, np.ndarray) and weights.dtype.kind == "f":
        weights = representable(weights, np.asarray(known), within, sketched)
    if not will_be_narrowed(losses):
        return Examples(losses, weights, valid, 0.0)
    if weights is not None and not isinstance(weights, Tracer):
        known = np.asarray(known) & (np.asarray(weights) != 0)
    losses, origin = moved_to_zero(losses, np.asarray(known), within, sketched)
    return Examples(losses, weights, valid, origin)


def _check_shape(shape: tuple[int, ...], axis: int | None) -> None:
    if not shape:
        raise ValueError(
            "`losses` is a scalar. Pass one loss per example, before any mean or sum is taken: "
            'in PyTorch and Keras, set reduction="none".'
        )
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise ValueError(f"`axis` is {axis}, but `losses` has only the shape {shape}.")
    if 0 in (shape if axis is None else [shape[axis]]):
        raise ValueError(f"`losses` of shape {shape} has no examples. Pass at least one.")


def as_rows(
    losses: ArrayLike, weights: ArrayLike | None, where: ArrayLike | None, axis: int | None
) -> tuple[Array, Array | None]:
    """Losses of shape (..., n), and weights of that shape with the mask folded in."""
    losses = replicated(as_floats(losses, "losses"))
    _check_shape(losses.shape, axis)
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
