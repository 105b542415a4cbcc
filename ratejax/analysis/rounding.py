"""Arithmetic that errs in a known direction, so that rounding cannot lower a certificate."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def raised(value: Array, size: Array, roundings: float) -> Array:
    """`value`, and as much as so many roundings of a number of that `size` may have taken."""
    info = jnp.finfo(value.dtype)
    return value + (roundings * info.eps * jnp.abs(size) + info.tiny)


def first_true(holds: Callable[[Array], Array], low: Array) -> Array:
    """The least float in (low, 1] from which `holds` is true, or 1 if there is none.

    Floats of one sign are ordered as their bits are, so halving those is exact at any size.
    """
    width = jnp.finfo(low.dtype).bits

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        under, over = ends
        middle = over - ((over - under) >> 1)
        found = holds(lax.bitcast_convert_type(middle, low.dtype))
        return jnp.where(found, under, middle), jnp.where(found, middle, over)

    ends = (lax.bitcast_convert_type(x, f"int{width}") for x in (jnp.abs(low), jnp.ones_like(low)))
    return lax.bitcast_convert_type(lax.fori_loop(0, width - 2, halve, tuple(ends))[1], low.dtype)
