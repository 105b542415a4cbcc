"""The upper end that a certificate assumes, and the check that no loss is above it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ratejax.core.inputs import Values, checked_scalar


def checked_upper(upper: Values | None, losses: Any) -> Any:
    """The upper end, as the losses' dtype and then JAX's hold it."""
    if losses.dtype == bool:
        if upper is not None:
            checked_scalar(upper, "upper", 1, remedy="Booleans are errors, of 0 or 1: omit it.")
        return 1.0
    if upper is None:
        raise TypeError(
            "No bound holds without an upper end to the losses. Fix one before you see them, as in "
            "certify(jnp.minimum(losses, 10), upper=10). For an error rate, pass booleans."
        )
    floats = jnp.issubdtype(losses.dtype, jnp.floating)
    wide = losses.dtype.itemsize > 4 or not floats
    dtype = jnp.result_type(float) if wide else np.dtype(np.float32)
    most = float(jnp.finfo(dtype).max)
    given = checked_scalar(upper, "upper", -most, most, "Clip the losses at a finite end.")
    xp: Any = jnp if isinstance(given, Tracer) else np
    given = xp.asarray(given, float)
    end = given.astype(dtype)
    if wide:  # such losses can lie between `end` and `upper`
        return xp.where(end < given, xp.nextafter(end, dtype.type(most)), end).astype(dtype)
    if losses.dtype.itemsize < 4:
        clipped = xp.minimum(end, float(jnp.finfo(losses.dtype).max)).astype(losses.dtype)
        return xp.maximum(end, clipped.astype(dtype))  # clipping may have rounded up
    return end


def check_under(losses: Any, where: Any, end: Any) -> None:
    """Refuse concrete losses above the upper end. Wide ones are compared before they narrow."""
    if any(isinstance(x, Tracer) for x in (losses, where, end)):
        return
    losses = np.asarray(losses)
    above = losses > end if where is None else (losses > end) & np.asarray(where, bool)
    if above.any():
        raise ValueError(
            f"A loss of {losses[above].max()!s} is above upper={end:g}. Certify "
            f"jnp.minimum(losses, {end:g}) and say so, or state an end that no loss can pass."
        )
