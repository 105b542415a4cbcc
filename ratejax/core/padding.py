"""Pad a concrete sample to one of a few lengths, so that eager calls share their compilations.

It is done in NumPy, since padding or slicing a JAX array compiles for each length too.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from ratejax.core.inputs import Axis, Examples, Per, examples_axis, movable

_SHORTEST = 64
_MOST_PADDED = 2**15  # beyond this, repeated calls would pay too much for the copy and the mask


def round_length(n: int, least: int = 1) -> int:
    """The first power of two that holds n, and `least`."""
    return 1 << (max(n, least) - 1).bit_length()


def lengthened(values: np.ndarray, length: int) -> np.ndarray:
    """1-D values, with zeros after them up to `length`."""
    return np.pad(values, (0, length - len(values)))


def _rounded_up(n: int) -> int:
    """The `round_length`, or three quarters of it."""
    power = round_length(n, _SHORTEST)
    return power if 4 * n > 3 * power or power == _SHORTEST else 3 * power // 4


def padded(
    examples: Examples, axis: Axis, per: Per | None, groups: Any = None, *, others: Any = None
) -> tuple[Examples, Any]:
    """The examples with masked ones after them, and their groups to match.

    They stay as they are if their number is a power of two, as a batch's often is, or if they or
    the call's `others` are traced or belong to a device.
    """
    along, shape = examples_axis(axis, per), np.shape(examples.losses)
    own = (math.prod(shape),) if along is None else shape
    axes = range(len(own)) if per else [(along or 0) % len(own)]
    target = [_rounded_up(n) if i in axes else n for i, n in enumerate(own)]
    if (
        math.prod(target) > _MOST_PADDED
        or all(own[i].bit_count() <= 1 for i in axes)
        or not all(map(movable, jax.tree.leaves((examples, groups, others))))
    ):
        return examples, groups

    def pad(values: Any) -> np.ndarray | None:
        if values is None:
            return None
        values = np.asarray(values)
        result = np.zeros(target, values.dtype)
        result[tuple(map(slice, own))].reshape(shape)[...] = values
        return result

    where = True if examples.where is None else examples.where
    arrays = pad(examples.losses), pad(examples.weights), pad(where)
    return Examples(*arrays, examples.origin), pad(groups)


def unpadded(result: Array, n: int) -> Array:
    """The first n along the last axis of a result that has an entry for each example."""
    if result.shape[-1] == n:
        return result
    return jax.device_put(np.asarray(result)[..., :n]) if movable(result) else result[..., :n]
