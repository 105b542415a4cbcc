"""Per-example losses from .npy and .npz files of any size, in bounded memory."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ratejax.core.sketches import Sketch, merge, sketch

_MOST_HELD = 200_000  # more losses than this are sketched
_GROUPS = 128
_CHUNK = _GROUPS * 2**14


class Loaded(NamedTuple):
    """An array of losses, and its statistics.

    Attributes:
        losses: The losses in float32; or, if they are many, sketches of random groups of them.
            Arrays of one length fall in the same groups, so they can still be paired.
    """

    losses: np.ndarray | Sketch
    size: int
    mean: float
    variance: float
    least: float


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{what} is truncated or damaged ({error}). Save it again.") from error


def array_names(path: Path) -> list[str | None]:
    """The arrays in an .npz file, or None for the one in an .npy file."""
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if start == npy.MAGIC_PREFIX:
        return [None]
    if start.startswith(b"PK"):
        with _reading(path), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if members and all(name.endswith(".npy") for name in members):
            return [name.removesuffix(".npy") for name in members]
        cause = "holds something other than NumPy arrays" if members else "is empty"
        cause = "is pickled" if any(name.endswith(".pkl") for name in members) else cause
    elif not start:
        cause = "is empty"
    else:
        cause = "is pickled" if start.startswith(b"\x80") else "is not an .npy or .npz file"
    raise ValueError(f"{path} {cause}. Save the losses with np.save or np.savez.")


def _header(file: IO[bytes], what: str) -> tuple[int, np.dtype]:
    """The number and type of the losses that follow."""
    try:
        version = npy.read_magic(file)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except ValueError as error:
        raise ValueError(f"{what} is truncated or damaged ({error}). Save it again.") from error
    if dtype.hasobject:
        raise ValueError(f"{what} holds pickled objects. Save a plain array of numbers.")
    if dtype.kind not in "buif":
        raise ValueError(
            f"{what} holds {dtype}, not real numbers. Convert it with astype(np.float32) before "
            "saving; NumPy cannot save bfloat16."
        )
    if 0 in shape:
        raise ValueError(f"{what} is empty. Save one loss for each example.")
    if sum(length > 1 for length in shape) > 1:
        raise ValueError(
            f"{what} has shape {shape}, which looks like logits. Save rj.log_loss(logits, labels), "
            "or one array for each model, or flatten token losses."
        )
    if math.prod(shape) == 1:
        raise ValueError(
            f"{what} is a single number. Save a loss for each example, or use --arrays."
        )
    return math.prod(shape), dtype


def _chunks(file: IO[bytes], size: int, dtype: np.dtype, what: str) -> Iterator[np.ndarray]:
    for start in range(0, size, _CHUNK):
        length = min(_CHUNK, size - start) * dtype.itemsize
        if len(content := file.read(length)) < length:
            raise ValueError(f"{what} is truncated: it should hold {size:,} losses. Save it again.")
        chunk = np.frombuffer(content, dtype).astype(np.float64)
        if not (fits := np.abs(chunk) < 1e37).all():
            value = str(chunk[fits.argmin()]).replace("nan", "NaN")
            raise ValueError(
                f"{what} holds {value} at index {start + fits.argmin()}. Losses must be finite and "
                "under 1e37: find the cause, or remove those examples."
            )
        yield chunk
    if file.read(1):  # it also makes a zip file verify its checksum
        raise ValueError(f"{what} goes on after its array. Save one array in each .npy file.")


def _grouped(chunk: np.ndarray, order: np.ndarray) -> Sketch:
    """A sketch of each group. A short chunk fills the groups evenly."""
    if len(chunk) == _CHUNK:
        return sketch(chunk[order].reshape(_GROUPS, -1))
    shuffled = chunk[order[order < len(chunk)]]
    padded = np.resize(shuffled, (-(-len(chunk) // _GROUPS), _GROUPS))
    real = np.arange(padded.size).reshape(padded.shape) < len(chunk)
    return sketch(padded, where=real, axis=0)


def _load(file: IO[bytes], what: str) -> Loaded:
    size, dtype = _header(file, what)
    order = np.random.RandomState(0).permutation(_CHUNK) if size > _MOST_HELD else None
    losses, statistics = None, []
    for chunk in _chunks(file, size, dtype, what):
        rounded = chunk.astype(np.float32)
        error = np.abs(chunk - rounded).max()
        statistics.append((len(chunk), chunk.mean(), chunk.var(), chunk.min(), error))
        if order is None:
            losses = rounded
        else:
            groups = _grouped(rounded, order)
            losses = merge(losses, groups) if isinstance(losses, Sketch) else groups
    assert losses is not None
    counts, means, variances, lows, errors = np.transpose(statistics)
    mean = np.average(means, weights=counts)
    variance = np.average(variances + (means - mean) ** 2, weights=counts)
    if np.sqrt(variance) > 1e-14 * abs(mean) and errors.max() > 0.01 * np.sqrt(variance):
        raise ValueError(
            f"{what} varies by {np.sqrt(variance):.1e} around {mean:.6g}, which float32 cannot "
            "resolve. Subtract a constant or rescale it; a shift changes no rate function."
        )
    return Loaded(losses, size, float(mean), float(variance), float(lows.min()))


def load(path: Path, array: str | None) -> Loaded:
    """One of the `array_names` of a file. It is read as a stream, and never unpickled."""
    what = str(path) if array is None else f"{path}: the array {array!r}"
    with _reading(what):
        if array is None:
            with path.open("rb") as file:
                return _load(file, what)
        with zipfile.ZipFile(path) as archive, archive.open(f"{array}.npy") as file:
            return _load(file, what)
