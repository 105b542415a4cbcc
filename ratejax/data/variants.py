"""Seeded changes to a data set: held-out examples, subsets, and destroyed structure."""

import numpy as np

from ratejax.data.dataset import Dataset, Split


def _random(seed: int, purpose: int) -> np.random.RandomState:
    # RandomState's streams never change between NumPy versions, so a stored run keeps its data.
    return np.random.RandomState([seed, purpose])


def _stratified(labels: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """A mask of `count` examples, in which each class has its share to within one."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    mask = np.zeros(len(labels), bool)
    mask[order[((np.arange(count) + 0.5) * len(labels) / count).astype(int)]] = True
    return mask


def _with_validation(dataset: Dataset, size: float, seed: int) -> Dataset:
    """Hold out a share of the training examples, or a number of them if `size` is over 1."""
    train = dataset.splits["train"]
    count = round(size if size >= 1 else size * len(train.labels))
    if "validation" in dataset.splits:
        raise ValueError("The data has a validation split of its own; leave `validation` out.")
    if not 0 < count < len(train.labels) or size == 1 or (size > 1 and size != count):
        raise ValueError(
            f"`validation` is {size:g}, of {len(train.labels)} training examples. "
            "Give a share such as 0.1, or a count over 1 that leaves some on each side."
        )
    held = _stratified(train.labels, count, _random(seed, 0))
    splits = {"train": train.take(~held), "validation": train.take(held)}
    return dataset._replace(splits=dataset.splits | splits)


def _with_subset(dataset: Dataset, count: int, seed: int) -> Dataset:
    """Keep `count` training examples."""
    train = dataset.splits["train"]
    if not 0 < count <= len(train.labels):
        raise ValueError(f"`subset` must be from 1 to {len(train.labels)}, got {count}.")
    kept = train.take(_stratified(train.labels, count, _random(seed, 1)))
    return dataset._replace(splits=dataset.splits | {"train": kept})


def sized(dataset: Dataset, validation: float | None, subset: int | None, seed: int) -> Dataset:
    """Hold out any validation split, and then keep any subset."""
    dataset = _with_validation(dataset, validation, seed) if validation else dataset
    return dataset if subset is None else _with_subset(dataset, subset, seed)


def with_random_labels(dataset: Dataset, seed: int) -> Dataset:
    """Draw the training labels uniformly. Held-out labels stay true."""
    images, labels = dataset.splits["train"]
    labels = _random(seed, 2).randint(dataset.num_classes, size=len(labels), dtype=np.int32)
    return dataset._replace(splits=dataset.splits | {"train": Split(images, labels)})


def with_permuted_pixels(dataset: Dataset, seed: int) -> Dataset:
    """Move the pixels of every image, in every split, by one permutation."""
    height, width, channels = dataset.image_shape
    order = _random(seed, 3).permutation(height * width)
    splits = {
        name: Split(
            images.reshape(len(images), -1, channels).take(order, 1).reshape(images.shape), labels
        )
        for name, (images, labels) in dataset.splits.items()
    }
    return dataset._replace(splits=splits)
