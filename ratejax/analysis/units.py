"""The units of a sample: the sets of examples that are taken to be independent of each other."""

from typing import NamedTuple

import numpy as np

from ratejax.analysis.grouping import numbered

MOST_UNITS = 4096  # more would sharpen a standard error by under 1%


class Units(NamedTuple):
    """A sample's examples, sorted into units. No unit is empty."""

    order: np.ndarray  # (n,): the examples, unit after unit
    sizes: np.ndarray
    ordered: bool  # whether they are stretches of rows, whose neighbours may depend on them

    @property
    def starts(self) -> np.ndarray:
        """Where each unit begins in `order`."""
        return np.cumsum(self.sizes) - self.sizes


def unit_of_group(numbers: np.ndarray, count: int, most: int) -> np.ndarray:
    """The units of groups numbered below `count`. If they are too many, they share units.

    Dealing them out in turn would make the units of a sorted file all alike, so they are hashed.
    """
    if count <= most:
        return numbers
    mixed = numbers.astype(np.uint64)
    for factor in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9:
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(29)
    return (mixed >> np.uint64(32)).astype(np.int64) % most


def unit_of_row(rows: np.ndarray, n: int, most: int) -> np.ndarray:
    """The units of rows without groups: stretches of equal length."""
    return rows * min(n, most) // n


def units_of(groups: np.ndarray | None, n: int) -> Units:
    """The units of n examples, from each one's group, or from None if that is unknown."""
    if groups is None:
        index = unit_of_row(np.arange(n), n, MOST_UNITS)
    else:
        numbers = numbered(groups)[0]
        index = unit_of_group(numbers, numbers.max() + 1, MOST_UNITS)
    sizes = np.bincount(index)
    return Units(np.argsort(index.astype(np.int16), stable=True), sizes[sizes > 0], groups is None)
