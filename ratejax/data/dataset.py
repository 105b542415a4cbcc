"""A labelled data set in memory."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ratejax.data.augment import Augmentation

# What files and folders call the splits.
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation"], "validation")


class SettingError(ValueError):
    """A setting, which it names as `setting`, does not suit the data."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


class Split(NamedTuple):
    """Images (n, height, width, channels) or a table's rows (n, features), and labels (n,).

    Images and rows are uint8 or float32, and labels int32.
    """

    images: np.ndarray
    labels: np.ndarray

    def take(self, indices: np.ndarray) -> Split:
        """The examples at these positions."""
        return Split(self.images[indices], self.labels[indices])


class Dataset(NamedTuple):
    """A data set, as `load` and `from_arrays` give it.

    Attributes:
        splits: A `Split` each for `train`, `test` and perhaps `validation`.
        num_classes: The number of classes.
        groups: The examples' group ids, for each split that has them.
        augmentation: What a run on it uses unless told otherwise.
    """

    splits: dict[str, Split]
    num_classes: int
    groups: Mapping[str, np.ndarray] = {}
    augmentation: Augmentation = "none"

    @property
    def image_shape(self) -> tuple[int, ...]:
        """Height, width and channels; for a table, only the number of features."""
        return self.splits["train"].images.shape[1:]

    def channel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's or feature's mean and standard deviation over the training set."""
        images = self.splits["train"].images
        parts = np.array_split(images.reshape(len(images), -1), -(-images.size // 2**22))

        def channel_mean(sums: np.ndarray) -> np.ndarray:
            return sums.reshape(-1, images.shape[-1]).mean(0) / len(images)

        mean = channel_mean(np.sum([x.sum(0, np.float64) for x in parts], axis=0))
        centre = np.resize(mean, images[0].size)
        variance = channel_mean(np.sum([np.square(x - centre).sum(0) for x in parts], axis=0))
        deviation = np.where(variance > 0, np.sqrt(variance), 1)
        return mean.astype(np.float32), deviation.astype(np.float32)

    def fingerprint(self) -> str:
        """A hash of the examples and labels, by which a run knows them wherever the files lie."""
        digest = hashlib.sha256(str(self.num_classes).encode())
        for name, split in sorted(self.splits.items()):
            digest.update(f"{name}{split.images.shape}".encode())
            for array in split:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def description(self) -> dict[str, Any]:
        """What a run stores about its data."""
        mean, deviation = self.channel_statistics()
        groups = b"".join(name.encode() + x.tobytes() for name, x in sorted(self.groups.items()))
        return {
            "sha256": self.fingerprint(),
            "image_shape": list(self.image_shape),
            "num_classes": self.num_classes,
            "mean": mean.tolist(),
            "deviation": deviation.tolist(),
            "grouped": list(self.groups),
            "groups_sha256": hashlib.sha256(groups).hexdigest(),
        }
