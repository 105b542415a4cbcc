"""Image classification data, held in memory."""

from pathlib import Path

import numpy as np

from ratejax.data import cifar, npz, tfds, variants
from ratejax.data.augment import augment
from ratejax.data.dataset import Dataset, Split, checked_dataset

__all__ = ["Dataset", "Split", "augment", "load"]


def _digits() -> Dataset:
    from sklearn.datasets import load_digits  # a second of start-up that other data need not pay

    pixels, labels = (np.asarray(x) for x in load_digits(return_X_y=True))
    images = pixels.reshape(-1, 8, 8).astype(np.uint8)
    # The rows come writer by writer, so the test set is mostly other people's writing.
    splits = {"train": slice(1000), "test": slice(1000, None)}
    return checked_dataset({k: (images[at], labels[at]) for k, at in splits.items()}, 10, "digits")


def _read(source: str, image_size: int | None) -> Dataset:
    path, built_in = Path(source).expanduser(), source in ("digits", *cifar.VERSIONS)
    if not built_in and not path.exists():
        if path.suffix in (".npz", ".gz", ".tgz", ".tar") or source.startswith(("/", ".", "~")):
            raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
        return tfds.read(source, image_size)
    if not built_in and path.is_dir() and (folder := tfds.prepared_folder(path)):
        return tfds.read(folder, image_size)
    if image_size is not None:
        raise ValueError(f"`image_size` resizes only TFDS data; leave it out for {source}.")
    if built_in:
        return _digits() if source == "digits" else cifar.read(cifar.download(source))
    return npz.read(path) if path.suffix.lower() == ".npz" else cifar.read(path)


def load(
    source: str | Path,
    *,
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
            an .npz file or of a prepared TFDS set; or else a TFDS name.
        validation: Hold out this share of the training examples, or this many, class by class.
        subset: Then keep this many training examples, class by class.
        random_labels: Draw the training labels uniformly.
        permute_pixels: Move the pixels of all images by one permutation.
        image_size: Crop TFDS images to a square and resize them to this side.
        seed: Decides all of these.

    Examples:
        >>> dataset = load("digits", validation=0.1)
        >>> {name: len(split.labels) for name, split in dataset.splits.items()}
        {'train': 900, 'test': 797, 'validation': 100}
    """
    dataset = variants.sized(_read(str(source), image_size), validation, subset, seed)
    if random_labels:
        dataset = variants.with_random_labels(dataset, seed)
    return variants.with_permuted_pixels(dataset, seed) if permute_pixels else dataset
