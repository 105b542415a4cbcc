"""Count any number of losses in bounded memory, in a form that can still be certified."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_BITS = 14  # of each loss are kept: 8,192 values between one power of two and the next
_SMALLEST = 2.0**-126  # float32's, which bounds how many values there can be


class Tally(NamedTuple):
    """Distinct values, with how many losses lie at or just under each.

    Unlike a `Sketch`, it errs only upward: by at most 1.3e-4 of a loss.

    Attributes:
        values: In rising order. The last is the largest loss itself, and NaN if any loss was.
        counts: Whole numbers.
    """

    values: np.ndarray
    counts: np.ndarray


def tally(losses: ArrayLike, earlier: Tally | None = None) -> Tally:
    """The tally of some losses, and of all that came before them. Their order does not matter."""
    exact = np.ma.compressed(np.ma.asarray(losses))
    exact = exact.astype(np.promote_types(exact.dtype, np.float32))
    values, counts = np.unique(_rounded_up(exact), return_counts=True)
    largest = exact.max(initial=-np.inf)
    if earlier is not None:
        largest = np.maximum(largest, earlier.values.max(initial=-np.inf))
        both = np.append(values, _rounded_up(earlier.values))
        values, places = np.unique(both, return_inverse=True)
        counts = np.bincount(places, np.append(counts, earlier.counts)).astype(np.int64)
    values[-1:] = largest  # so that rounding never carries a loss past its upper end
    return Tally(values, counts)


def _rounded_up(values: np.ndarray) -> np.ndarray:
    values = np.where((values != 0) & (abs(values) < _SMALLEST), _SMALLEST, values)
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.ceil(fraction * 2**_BITS), exponent - _BITS)
