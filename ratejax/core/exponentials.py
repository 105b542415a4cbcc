"""Remainders of the exponential series, free of cancellation near zero."""

import math

import jax.numpy as jnp
from jax import Array

# Under this, exp is zero beside any weight that a sample can hold.
LOWEST_EXPONENT = -800.0


def _series(z: Array) -> Array:
    """(exp(z) - 1 - z) / z² to rounding, for |z| ≤ 1."""
    last = 10 if z.dtype == jnp.float32 else 18
    value = jnp.full_like(z, 1 / math.factorial(last))
    for k in range(last - 1, 1, -1):
        value = value * z + 1 / math.factorial(k)
    return value


def remainders(z: Array) -> tuple[Array, Array, Array]:
    """exp(z) - 1, exp(z) - 1 - z and z·exp(z) - exp(z) + 1. The last two are never negative."""
    near = jnp.abs(z) < 1
    small = jnp.where(near, z, 0)
    square = small * small * _series(small)
    floored = jnp.maximum(z, LOWEST_EXPONENT)
    exp = jnp.exp(floored)
    return (
        jnp.where(near, square + small, exp - 1),
        jnp.where(near, square, exp - 1 - z),
        jnp.where(near, small * (square + small) - square, exp * (floored - 1) + 1),
    )


def scaled_remainders(lam: Array, x: Array) -> tuple[Array, Array, Array]:
    """The `remainders` of λ·x over λ, λ and λ², smooth through λ = 0."""
    near = jnp.abs(lam * x) < 1
    small = jnp.where(near, lam * x, 0)
    series = _series(small)
    far_lam = jnp.where(near, 1, lam)
    first, _, entropy = remainders(jnp.where(near, 1, lam * x))
    return (
        jnp.where(near, x * (1 + small * series), first / far_lam),
        jnp.where(near, x * small * series, first / far_lam - x),
        jnp.where(near, x * x * (1 + (small - 1) * series), entropy / far_lam / far_lam),
    )
