"""NumPy and safetensors files of any size, in bounded memory. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from ratejax.evaluation.columns import Column, require_fit, slices


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, SafetensorError) as error:
        raise ValueError(f"{what} is truncated or damaged ({error}). Save it again.") from error


def _names(path: Path) -> list[str | None]:
    """The arrays in an .npz file, or None for the one in an .npy file."""
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if start == npy.MAGIC_PREFIX:
        return [None]
    cause = "is not an .npy, .npz, .safetensors, .csv, .tsv, .jsonl or .parquet file"
    if start.startswith(b"PK"):
        with _reading(path), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if members and all(name.endswith(".npy") for name in members):
            return [name.removesuffix(".npy") for name in members]
        cause = cause if members else "is empty"
        cause = "is pickled" if any(name.endswith(".pkl") for name in members) else cause
    elif not start or start.startswith(b"\x80"):
        cause = "is pickled" if start else "is empty"
    raise ValueError(f"{path} {cause}. Save the losses with np.savez, or export them as CSV.")


@contextmanager
def _opened(path: Path, name: str | None) -> Iterator[tuple[IO[bytes], Any]]:
    """An array's file, just after its header; and the header."""

    def with_header(file: IO[bytes]) -> tuple[IO[bytes], Any]:
        try:
            first = npy.read_magic(file) == (1, 0)
            return file, (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
        except ValueError as error:
            raise EOFError(error) from error

    with _reading(path):
        if name is None:
            with path.open("rb") as file:
                yield with_header(file)
        else:
            with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
                yield with_header(file)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Rows and columns are flat arrays."""
    return tuple(length for length in shape if length != 1) or (1,)


def _numpy_column(path: Path, name: str | None) -> Column:
    with _opened(path, name) as (_, (stored, by_column, dtype)):
        shape: Any = _squeezed(stored)

    def read(file: IO[bytes], count: int) -> np.ndarray:
        if len(content := file.read(count * dtype.itemsize)) < count * dtype.itemsize:
            raise EOFError(f"it should hold {math.prod(shape):,} values")
        return np.frombuffer(content, dtype)

    def blocks(rows: int) -> Iterator[np.ndarray]:
        if dtype.hasobject:
            raise ValueError(f"{column} holds pickled objects. Save a plain array.")
        with _opened(path, name) as (file, _):
            if by_column and len(shape) > 1:
                require_fit(math.prod(shape), f"{column}, stored column by column,")
                yield from slices(read(file, math.prod(shape)).reshape(shape, order="F"))(rows)
            else:
                length, *row = shape
                for start in range(0, length, rows):
                    size = min(rows, length - start), *row
                    yield read(file, math.prod(size)).reshape(size)
            if file.read(1):  # it also makes a zip file verify its checksum
                raise ValueError(f"{column} goes on after its array. Save one in each .npy file.")

    fault = ""
    if dtype.hasobject:
        fault = "holds pickled objects. Save a plain array of numbers"
    elif dtype.kind in "cV":
        fault = f"holds {dtype}, not real numbers. Save astype(np.float32); NumPy has no bfloat16"
    column = Column(path, name, shape, dtype, blocks, fault=fault)
    return column


def numpy_columns(path: Path) -> list[Column]:
    """The arrays of an .npy or .npz file, whatever its name."""
    return [_numpy_column(path, name) for name in _names(path)]


def _tensor_column(path: Path, name: str, stored: tuple[int, ...], kind: str) -> Column:
    shape = _squeezed(stored)
    axis = next((i for i, length in enumerate(stored) if length != 1), None)
    # Importing JAX has taught NumPy bfloat16, which it does not count among its floats.
    dtype = np.dtype(np.int64 if kind[0] in "IU" else bool if kind == "BOOL" else np.float64)

    def blocks(rows: int) -> Iterator[np.ndarray]:
        for start in range(0, shape[0], rows):
            # A file that stays mapped would count as memory in use.
            with _reading(path), safe_open(path, "numpy") as file:
                at = (*[slice(None)] * (axis or 0), slice(start, min(start + rows, shape[0])))
                block = file.get_tensor(name) if axis is None else file.get_slice(name)[at]
            yield block.astype(dtype).reshape(-1, *shape[1:])

    readable = kind[0] in "IUB" or kind in ("F16", "F32", "F64")
    fault = "" if readable else f"holds {kind}. Save it as float32"
    return Column(path, name, shape, dtype if readable else np.dtype("V"), blocks, fault=fault)


def tensor_columns(path: Path) -> list[Column]:
    """The tensors of a safetensors file."""
    with _reading(path), safe_open(path, "numpy") as file:
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        kinds = {name: (tuple(x.get_shape()), x.get_dtype()) for name, x in parts.items()}
    if not kinds:
        raise ValueError(f"{path} is empty. Save a tensor of losses in it.")
    return [_tensor_column(path, name, *kind) for name, kind in kinds.items()]
