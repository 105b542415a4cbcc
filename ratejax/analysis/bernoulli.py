"""The divergence of two coins, inverted in either argument and rounded upward."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.analysis.rounding import first_true, raised
from ratejax.core.exponentials import remainders
from ratejax.core.inputs import nan_unless


def _side(q: Array, p: Array, difference: Array) -> Array:
    """q·log(q/p) - q + p, which is never negative, given q - p."""
    near, empty = jnp.abs(difference) < p / 2, q == 0
    close = p * remainders(jnp.log1p(jnp.where(near, difference, 0) / p))[2]
    return jnp.where(near, close, q * jnp.log(jnp.where(empty, p, q) / p) - difference)


def _kl(q: Array, p: Array) -> Array:
    return _side(q, p, q - p) + _side(1 - q, 1 - p, p - q)


def _inverted(kl: Callable[[Array, Array], Array], start: Array, s: Array) -> Array:
    """The largest x up to 1 with kl(start, x) ≤ s."""
    start, s = jnp.broadcast_arrays(start.astype(dtype := jnp.result_type(start, s)), s)
    fixed, most = lax.stop_gradient((start, raised(s.astype(dtype), s, 16)))
    root = first_true(lambda x: kl(fixed, x) > most, fixed)
    root = jnp.minimum(raised(root, root, 2), 1)

    # This term is 0, and has the root's implicit gradient. At 1 the root is constant.
    inside = (root < 1) & (fixed < 1)
    start, x = jnp.where(inside, start, 0.25), jnp.where(inside, root, 0.5)
    slope = jax.jvp(lambda x: kl(lax.stop_gradient(start), x), (x,), (jnp.ones_like(x),))[1]
    excess = jnp.where(inside & (slope > 0), kl(start, x) - s, 0) / jnp.where(slope > 0, slope, 1)
    validity = nan_unless((fixed >= 0) & (most >= 0), dtype)
    return (root - (excess - lax.stop_gradient(excess))) * validity


@jax.jit
def largest_mean(observed: Array, s: Array) -> Array:
    """The largest p with kl(observed ‖ p) ≤ s."""
    return _inverted(_kl, observed, s)


def largest_shift(mean: Array, s: Array) -> Array:
    """The largest q with kl(q ‖ mean) ≤ s: the `kl_dro` of a coin."""
    return _inverted(lambda p, q: _kl(q, p), mean, s)
