"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the official binary archives."""

import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ratejax.data.checks import checked_dataset
from ratejax.data.dataset import Dataset, Split
from ratejax.data.memory import require_memory


class _Version(NamedTuple):
    url: str
    sha256: str
    train_files: tuple[str, ...]
    test_file: str
    label_bytes: int  # the last one is the class
    num_classes: int


VERSIONS = {
    "cifar10": _Version(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        tuple(f"data_batch_{i}.bin" for i in range(1, 6)),
        "test_batch.bin",
        1,
        10,
    ),
    "cifar100": _Version(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ("train.bin",),
        "test.bin",
        2,
        100,
    ),
}
_FILES = {name for x in VERSIONS.values() for name in (*x.train_files, x.test_file)}
_TRAIN_SIZE, _TEST_SIZE, _SHAPE = 50_000, 10_000, (32, 32, 3)


def download(name: str) -> Path:
    """The archive in the user's cache folder, fetched and checked if it is not there."""
    import pooch  # in a notebook its progress bar warns on import, which other data need not see

    url, sha256, *_ = VERSIONS[name]
    try:
        path = pooch.retrieve(
            url, sha256, Path(url).name, pooch.os_cache("ratejax"), progressbar=True
        )
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not download {name} ({error}). Try again, or fetch {url} on a machine with a "
            "network and pass the file's path as the data."
        ) from error
    return Path(str(path))


def blank(name: str) -> Dataset:
    """Black images in the data set's number and size, for timing without a download."""
    classes, sizes = VERSIONS[name].num_classes, {"train": _TRAIN_SIZE, "test": _TEST_SIZE}
    splits = {
        split: Split(np.zeros((n, *_SHAPE), np.uint8), np.arange(n, dtype=np.int32) % classes)
        for split, n in sizes.items()
    }
    return Dataset(splits, classes, augmentation="crop-flip")


def files_in(folder: Path) -> list[Path]:
    """CIFAR's files in a folder, or else just under it."""
    paths = [path for path in folder.glob("*.bin") if path.name in _FILES]
    return paths or [path for path in folder.glob("*/*.bin") if path.name in _FILES]


def _from_folder(folder: Path) -> dict[str, bytes]:
    paths = files_in(folder)
    if len({path.parent for path in paths}) > 1:
        raise ValueError(f"{folder} holds several data sets. Pass one, such as {paths[0].parent}.")
    require_memory(sum(path.stat().st_size for path in paths), folder)
    return {path.name: path.read_bytes() for path in paths}


def _from_archive(path: Path) -> dict[str, bytes]:
    files = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if name in _FILES and (file := archive.extractfile(member)):
                    require_memory(member.size, path)
                    files[name] = file.read()
            # A compressed stream's checksum is at its end, which tarfile does not reach.
            while archive.fileobj.read(2**20):
                pass
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise ValueError(
            f"{path} is truncated, or is not a CIFAR archive. Fetch it again; or, for your own "
            "arrays, use np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        ) from error
    return files


def read(path: Path) -> Dataset:
    """The data set in an official binary archive, or in the folder that it unpacks to."""
    files = _from_folder(path) if path.is_dir() else _from_archive(path)
    version = next(
        (x for x in VERSIONS.values() if {*x.train_files, x.test_file} & set(files)), None
    )
    if version is None:
        raise ValueError(
            f"{path} holds no subfolders of images, no prepared TFDS data set and none of CIFAR's "
            ".bin files. CIFAR's Python version is pickled, and is never loaded."
        )

    def records(name: str) -> np.ndarray:
        content, size = files.get(name, b""), version.label_bytes + 3 * 32 * 32
        if not content or len(content) % size:
            raise ValueError(f"{path}: {name} is missing or truncated. Fetch the data again.")
        return np.frombuffer(content, np.uint8).reshape(-1, size)

    def split(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        planes = rows[:, version.label_bytes :].reshape(-1, 3, 32, 32)
        return planes.transpose(0, 2, 3, 1), rows[:, version.label_bytes - 1]

    parts, test = [records(name) for name in version.train_files], records(version.test_file)
    train = np.concatenate(parts)
    if len({len(part) for part in parts}) > 1 or (len(train) == _TRAIN_SIZE) != (
        len(test) == _TEST_SIZE
    ):
        sizes = [len(x) for x in (*parts, test)]
        raise ValueError(f"{path}: a file is truncated; they hold {sizes} images. Fetch it again.")
    return checked_dataset({"train": split(train), "test": split(test)}, version.num_classes, path)
