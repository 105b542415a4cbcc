"""A user's own arrays, in a file."""

import itertools
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ratejax.data.checks import checked_dataset
from ratejax.data.dataset import SPLIT_NAMES, Dataset
from ratejax.data.memory import require_memory

_NAMINGS = ("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y")
_GROUPS = "groups_{}", "group_{}", "{}_groups", "{}_group"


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
    for naming, (key, split) in itertools.product(_NAMINGS, SPLIT_NAMES.items()):
        names = [pattern.format(key) for pattern in naming]
        if found := [arrays[name] for name in names if name in arrays]:
            if len(found) < 2 or split in splits:
                raise ValueError(f"{path} holds {list(arrays)}. Save one {split} pair: {names}.")
            groups = [arrays[x.format(key)] for x in _GROUPS if x.format(key) in arrays]
            splits[split] = (*found, *groups)
    # A test set under other names must not be replaced, in silence, by a share of the training set.
    held_out = any(word in name for name in arrays for word in ("test", "eval", "dev", "holdout"))
    if "train" not in splits or ("test" not in splits and held_out):
        raise ValueError(
            f"{path} holds the arrays {list(arrays)}. Save it with "
            "np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    num_classes, channel_axis = (
        int(arrays[x].item()) if x in arrays else None for x in ("num_classes", "channel_axis")
    )
    return checked_dataset(splits, num_classes, path, channel_axis)
