"""Classification data, held in memory: images, or the rows of a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ratejax.data import cifar, images, npz, tfds, variants
from ratejax.data.augment import augment
from ratejax.data.checks import checked_dataset
from ratejax.data.dataset import Dataset, Split
from ratejax.runs.files import local_path

__all__ = ["Dataset", "Split", "augment", "from_arrays", "load"]


def from_arrays(
    train: Sequence[Any],
    test: Sequence[Any] | None = None,
    validation: Sequence[Any] | None = None,
    *,
    num_classes: int | None = None,
    channel_axis: int | None = None,
    test_share: float | None = None,
    seed: int = 0,
) -> Dataset:
    """Check your own arrays, and make a data set of them. It is not augmented unless a run asks.

    Args:
        train: Examples and labels, and perhaps a group id for each. The examples are a table's
            rows (n, features), or images (n, height, width) or (n, height, width, channels). The
            labels number the classes from 0.
        test: The same for the test split. Without it, a share of `train` is held out.
        validation: The same for a validation split.
        num_classes: By default, what the training labels show. Give it if they lack a class.
        channel_axis: 1 for images with their channels first, or -1 for last. It is needed only
            where the shape suggests that they come first.
        test_share: Without `test`: the share or number of examples to hold out, by default 0.2.
        seed: Decides which examples those are.

    Examples:
        >>> rows, labels = jnp.arange(200.0).reshape(50, 4), jnp.arange(50) % 2
        >>> from_arrays(train=(rows, labels)).splits["test"].images.shape
        (10, 4)
    """
    given = {"train": train, "test": test, "validation": validation}
    arrays = {name: x for name, x in given.items() if x is not None}
    dataset = checked_dataset(arrays, num_classes, "from_arrays", channel_axis)
    return variants.with_test(dataset._replace(augmentation="none"), test_share, seed)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits  # a second of start-up that other data need not pay

    pixels, labels = (np.asarray(x) for x in load_digits(return_X_y=True))
    pixels = pixels.reshape(-1, 8, 8).astype(np.uint8)
    # The rows come writer by writer, so the test set is mostly other people's writing.
    return from_arrays((pixels[:1000], labels[:1000]), (pixels[1000:], labels[1000:]))


def _read(source: str | Path | Dataset, image_size: int | None) -> Dataset:
    if not isinstance(source, (str, Path, Dataset)):
        raise TypeError("Data is a name, a path, or rj.data.from_arrays(train=(x, y), ...).")
    if isinstance(source, Dataset) or str(source) in ("digits", *cifar.VERSIONS):
        path = None
    elif not (path := local_path(source)).exists():
        if path.suffix in (".npz", ".gz", ".tgz", ".tar") or str(source).startswith(
            ("/", ".", "~")
        ):
            raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
        return tfds.read(str(source), image_size)
    elif path.is_dir() and (folder := tfds.prepared_folder(path)):
        return tfds.read(folder, image_size)
    elif path.is_dir() and not cifar.files_in(path) and (files := images.files_in(path)):
        return images.read(files, image_size, path)
    if image_size is not None:
        raise ValueError("`image_size` resizes only TFDS data and folders of images; leave it out.")
    if isinstance(source, Dataset):
        return source
    if path is None:
        return _digits() if str(source) == "digits" else cifar.read(cifar.download(str(source)))
    return npz.read(path) if path.suffix.lower() == ".npz" else cifar.read(path)


def load(
    source: str | Path | Dataset,
    *,
    test_share: float | None = None,
    validation: float | None = None,
    subset: int | None = None,
    random_labels: bool = False,
    permute_pixels: bool = False,
    image_size: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Read and check a data set.

    Args:
        source: "digits", "cifar10" or "cifar100"; the path of CIFAR's binary archive or folder, of
            an .npz file, of a folder with a subfolder of images for each class, or of a prepared
            TFDS set; else a TFDS name; or a `Dataset` to change.
        test_share: For data without a test split: the share or number of examples to hold out,
            class by class; by default 0.2.
        validation: Hold out this share of the training examples, or this many, class by class.
        subset: Then keep this many training examples, class by class.
        random_labels: Draw the training labels uniformly.
        permute_pixels: Move the pixels of all images by one permutation.
        image_size: Crop the images of a folder or a TFDS set to a square of this side.
        seed: Decides all of these.

    Examples:
        >>> dataset = load("digits", validation=0.1)
        >>> {name: len(split.labels) for name, split in dataset.splits.items()}
        {'train': 900, 'test': 797, 'validation': 100}
    """
    dataset = variants.with_test(_read(source, image_size), test_share, seed)
    dataset = variants.sized(dataset, validation, subset, seed)
    if random_labels:
        dataset = variants.with_random_labels(dataset, seed)
    return variants.with_permuted_pixels(dataset, seed) if permute_pixels else dataset
