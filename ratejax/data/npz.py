"""A user's own arrays."""

import itertools
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ratejax.data.dataset import Dataset, checked_dataset, require_memory

_SPLITS = {"train": "train", "test": "test", "val": "validation"}
_SPLITS |= dict.fromkeys(["valid", "validation"], "validation")
_NAMINGS = ("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y")


def read(path: Path) -> Dataset:
    """The data set in an .npz file, with arrays named as Keras or MedMNIST name them."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is truncated or not an .npz file. Save it again.") from error
    require_memory(size, path)
    try:
        with np.load(path, allow_pickle=False) as stored:
            arrays = {name.lower(): np.asarray(stored[name]) for name in stored}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is damaged or holds pickled objects ({error}). Save plain arrays."
        ) from error

    splits = {}
    for naming, (key, split) in itertools.product(_NAMINGS, _SPLITS.items()):
        names = [pattern.format(key) for pattern in naming]
        if found := [arrays[name] for name in names if name in arrays]:
            if len(found) < 2 or split in splits:
                raise ValueError(f"{path} holds {list(arrays)}. Save one {split} pair: {names}.")
            splits[split] = tuple(found)
    if not {"train", "test"} <= set(splits):
        raise ValueError(
            f"{path} holds the arrays {list(arrays)}. Save it with "
            "np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    num_classes = int(arrays["num_classes"].item()) if "num_classes" in arrays else None
    return checked_dataset(splits, num_classes, path)
