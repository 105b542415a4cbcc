"""Number groups, and turn their losses into one for each group, never under its true mean."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from ratejax.analysis.rounding import raised
from ratejax.core.devices import replicated
from ratejax.core.padding import round_length
from ratejax.core.sample import power_of_two

_DIGIT_BITS, _DIGITS = 29, 3


def numbered(groups: Any) -> tuple[Any, int]:
    """Each id's rank among the distinct ids, or -1 if it is missing; and a number above all."""
    if isinstance(groups, Tracer):
        if not jnp.issubdtype(groups.dtype, jnp.integer):
            raise TypeError(f"Traced `groups` must be integers, got {groups.dtype}. Number them.")
        ranks = jnp.unique(replicated(groups), return_inverse=True, size=groups.size)[1]
        return ranks.reshape(groups.shape), groups.size
    ids = np.asarray(groups)
    missing = np.ma.getmask(groups) | (ids != ids)
    if ids.dtype == object:  # such ids may not be comparable, but their text is
        ids, missing = ids.astype(str), missing | np.equal(ids, np.array(None))
    distinct, ranks = np.unique(ids, return_inverse=True)
    ranks = np.where(missing, -1, ranks.reshape(ids.shape)).astype(np.int32)
    # A power of two lets samples with about as many groups share a compilation.
    return ranks, round_length(len(distinct))


def require_ids(ranks: Any, kept: Any = None) -> None:
    """Refuse a loss that counts, but that `numbered` left without a group."""
    missing = ranks < 0 if kept is None else (ranks < 0) & np.asarray(kept)
    if missing.any():
        raise ValueError("A loss has no id in `groups`. Give it one of its own, or mask it.")


def upward_means(losses: Array, kept: Array, ranks: Array, size: int) -> tuple[Array, Array]:
    """The mean of each group's kept losses, and whether it has any.

    A long sum of floats drifts either way. So the losses are added as whole digits, which is exact,
    and the last digit is rounded up.
    """

    def total(terms: Array) -> Array:
        return jax.ops.segment_sum(terms, ranks, size).astype(losses.dtype)

    members = total(kept.astype(jnp.int32))
    share, rest = 1 / jnp.maximum(members, 1), jnp.where(kept, losses, 0)
    means = magnitudes = jnp.zeros_like(share)
    for _ in range(_DIGITS):
        magnitude = total(jnp.abs(rest))
        unit = jnp.maximum(power_of_two(magnitude) * 2.0**-_DIGIT_BITS, jnp.finfo(rest.dtype).tiny)
        digits = jnp.ceil(rest / unit[ranks])
        rest -= digits * unit[ranks]
        means += total(digits.astype(jnp.int32)) * share * unit
        magnitudes += magnitude * share
    return raised(means, magnitudes, 3), members > 0
