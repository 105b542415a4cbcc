"""A labelled image data set in memory, and the checks that any source must pass."""

import hashlib
from typing import NamedTuple

import numpy as np
import psutil

_SCALE_GAP = 30  # splits this far apart were scaled differently, as by a forgotten 1/255


class Split(NamedTuple):
    """Images (n, height, width, channels) as uint8 or float32, and int32 labels (n,)."""

    images: np.ndarray
    labels: np.ndarray

    def take(self, indices: np.ndarray) -> "Split":
        """The examples at these positions."""
        return Split(self.images[indices], self.labels[indices])


class Dataset(NamedTuple):
    """The splits `train`, `test` and perhaps `validation`, and the number of classes."""

    splits: dict[str, Split]
    num_classes: int

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        height, width, channels = self.splits["train"].images.shape[1:]
        return height, width, channels

    def channel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation over the training images."""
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
        """A hash of the content, by which a run knows its data wherever the files lie."""
        digest = hashlib.sha256(str(self.num_classes).encode())
        for name, split in sorted(self.splits.items()):
            digest.update(f"{name}{split.images.shape}".encode())
            for array in split:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def require_memory(size: int, source: object) -> None:
    """Refuse, before reading it, data that would not fit beside the copies that training makes."""
    available = psutil.virtual_memory().available
    if 3 * size > available:
        raise ValueError(
            f"{source} holds {size / 1e9:.1f} GB, and training keeps up to three copies in memory, "
            f"but {available / 1e9:.1f} GB is free. Save fewer or smaller images."
        )


def _checked_images(images: np.ndarray, what: str) -> np.ndarray:
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or not images.size:
        raise ValueError(
            f"{what} images must be numbers of shape (n, height, width) or (n, height, width, "
            f"channels), and not empty; got {images.dtype} of shape {images.shape}. Reshape them."
        )
    if images.ndim == 4 and images.shape[1] in (1, 3) and 4 < images.shape[3] == images.shape[2]:
        raise ValueError(
            f"{what} images of shape {images.shape} seem to have their channels first. "
            "Save images.transpose(0, 2, 3, 1)."
        )
    if images.dtype != np.uint8:
        with np.errstate(over="ignore"):
            images = images.astype(np.float32, copy=False)
        if not np.isfinite(images).all():
            raise ValueError(f"{what} images hold NaN or infinite values. Remove those images.")
    return np.ascontiguousarray(images if images.ndim == 4 else images[..., None])


def _checked_labels(labels: np.ndarray, count: int, what: str) -> np.ndarray:
    if labels.dtype.kind not in "buif":
        raise ValueError(
            f"{what} labels are {labels.dtype}, not numbers. Number the classes, as "
            "np.unique(all_labels, return_inverse=True)[1] does."
        )
    if labels.shape not in ((count,), (count, 1)):
        remedy = "For one-hot labels save labels.argmax(1)" if labels.ndim == 2 else "Save one each"
        raise ValueError(f"{what} labels have shape {labels.shape}, for {count} images. {remedy}.")
    labels = labels.ravel().astype(np.float64)
    bad = ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))
    if bad.any():
        raise ValueError(
            f"{what} label {labels[bad][0]:g}, of example {bad.argmax()}, is out of range. "
            "Number the classes 0, 1, 2 and so on, and remove unlabelled images."
        )
    return labels.astype(np.int32)


def _magnitude(images: np.ndarray) -> float:
    """The largest pixel of a typical image."""
    return float(np.median(np.abs(images[:: 1 + len(images) // 256]).max((1, 2, 3))))


def checked_dataset(
    arrays: dict[str, tuple[np.ndarray, np.ndarray]], num_classes: int | None, source: object
) -> Dataset:
    """A data set from each split's images and labels, as they were stored."""
    splits = {}
    for name, (images, labels) in arrays.items():
        images = _checked_images(images, f"{source}: the {name}")
        splits[name] = Split(images, _checked_labels(labels, len(images), f"{source}: the {name}"))

    train = splits["train"]
    if num_classes is None:
        num_classes, used = int(train.labels.max()) + 1, len(np.unique(train.labels))
        if 2 * used < num_classes:
            raise ValueError(
                f"{source}: the train label {num_classes - 1} seems out of range, as only {used} "
                "classes occur. Number them from 0, or add an array `num_classes` to the file."
            )
    if num_classes < 2:
        raise ValueError(f"{source} has only one class. Check its labels.")
    for name, (images, labels) in splits.items():
        if labels.max() >= num_classes:
            raise ValueError(
                f"{source}: the {name} label {labels.max()}, of example {labels.argmax()}, is out "
                f"of range for {num_classes} classes. Correct it, or remove the example."
            )
        if (images.shape[1:], images.dtype) != (train.images.shape[1:], train.images.dtype):
            raise ValueError(
                f"{source}: the {name} images are {images.dtype} of shape {images.shape[1:]}, the "
                f"train images {train.images.dtype} of {train.images.shape[1:]}. Save them alike."
            )
        low, high = sorted(sizes := (_magnitude(images), _magnitude(train.images)))
        if 0 < _SCALE_GAP * low < high:
            raise ValueError(
                f"{source}: the {name} pixels reach {sizes[0]:.3g}, the train pixels "
                f"{sizes[1]:.3g}. Scale them alike."
            )
    return Dataset(splits, num_classes)
