"""What any file of losses is read as: named columns, whose rows come a block at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

MOST_IN_MEMORY = 20_000_000  # values of a file that cannot be streamed
BLOCK = 2**20  # values read at a time


class Column(NamedTuple):
    """An array, or a table's column. In a `ragged` one each row is an array of its own length."""

    path: Path
    name: str | None  # None for a file's only array
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Callable[[int], Iterator[np.ndarray]]  # of this many rows each
    ragged: bool = False
    fault: str = ""  # why its values, though meant as numbers, cannot be read as such
    converted: bool = False  # whether it is known to hold losses, whatever the file held

    def __str__(self) -> str:
        return str(self.path) if self.name is None else f"{self.path}: {self.name!r}"

    @property
    def label(self) -> str:
        """What flags call it."""
        return self.path.stem if self.name is None else self.name

    @property
    def numeric(self) -> bool:
        """Whether it holds real numbers."""
        return self.dtype.kind in "buif"

    @property
    def block_rows(self) -> int:
        """How many rows make a block."""
        return max(1, BLOCK // (1024 if self.ragged else max(1, int(np.prod(self.shape[1:])))))

    def head(self) -> np.ndarray:
        """The values of its first block."""
        return flattened(next(self.blocks(self.block_rows)), self.ragged)[0]

    def whole(self) -> np.ndarray:
        """All its rows."""
        require_fit(int(np.prod(self.shape)), self)
        return next(self.blocks(self.shape[0]))

    def taken(self, rows: np.ndarray) -> Column:
        """Only these rows, in this order."""
        array = self.whole()[rows]
        return self._replace(shape=array.shape, blocks=slices(array))

    def at(self, rows: list[int]) -> list:
        """The entries of a few rows, as Python's values."""
        found, size = {}, self.block_rows
        for number, block in enumerate(self.blocks(size)):
            found |= {x: block[[x % size]].tolist()[0] for x in rows if x // size == number}
        return [found[row] for row in rows]


class Sheet(NamedTuple):
    """Columns that were stored together: a file, or one model's rows of a long table."""

    path: Path
    columns: list[Column]
    part: tuple[str, ...] = ()
    table: bool = False
    log: bool = False  # of an evaluation harness: its first column holds the ids


def require_fit(count: int, what: object) -> None:
    """Refuse more values than are held in memory."""
    if count > MOST_IN_MEMORY:
        raise ValueError(
            f"{what} holds {count:,} values, and at most {MOST_IN_MEMORY:,} are read at once. Save "
            "the losses with np.savez, flat and in one order for all models: that is streamed."
        )


def slices(array: np.ndarray) -> Callable[[int], Iterator[np.ndarray]]:
    """The blocks of an array in memory."""
    return lambda rows: (array[start : start + rows] for start in range(0, len(array), rows))


def in_memory(path: Path, name: str | None, array: np.ndarray) -> Column:
    """An array as a column."""
    return Column(path, name, array.shape, array.dtype, slices(array))


def flattened(block: np.ndarray, ragged: bool) -> tuple[np.ndarray, np.ndarray | int]:
    """A block's values in order, and how many each row has."""
    if ragged:
        return np.concatenate(list(block)), np.array([len(row) for row in block])
    return block.ravel(), block.size // len(block)
