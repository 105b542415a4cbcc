"""Seeded changes to a data set: held-out examples, subsets, and destroyed structure."""

import numpy as np

from ratejax.data.dataset import Dataset, SettingError, Split

_TEST_SHARE = 0.2


def _random(seed: int, purpose: int) -> np.random.RandomState:
    # RandomState's streams never change between NumPy versions, so a stored run keeps its data.
    return np.random.RandomState([seed, purpose])


def _stratified(labels: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """A mask of `count` examples, in which each class has its share to within one."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    mask = np.zeros(len(labels), bool)
    mask[order[((np.arange(count) + 0.5) * len(labels) / count).astype(int)]] = True
    return mask


def _from_train(dataset: Dataset, **masks: np.ndarray) -> Dataset:
    """The data set with these splits made of training examples."""
    splits = {name: dataset.splits["train"].take(mask) for name, mask in masks.items()}
    ids = dataset.groups.get("train")
    groups = {} if ids is None else {name: ids[mask] for name, mask in masks.items()}
    return dataset._replace(splits=dataset.splits | splits, groups={**dataset.groups, **groups})


def _held_out(
    dataset: Dataset, split: str, setting: str, size: float, random: np.random.RandomState
) -> Dataset:
    """Hold out a share of the training examples, or a number of them if `size` is over 1."""
    labels = dataset.splits["train"].labels
    count = round(size if size >= 1 else size * len(labels))
    if split in dataset.splits:
        remedy = f"leave `{setting}` out" + ", or give it to from_arrays" * (split == "test")
        raise SettingError(f"The data has its own {split} split; {remedy}.", setting)
    if not 0 < count < len(labels) or size == 1 or (size > 1 and size != count):
        raise SettingError(
            f"`{setting}` is {size:g}, of {len(labels)} training examples. "
            "Give a share such as 0.1, or a count over 1 that leaves some on each side.",
            setting,
        )
    held = _stratified(labels, count, random)
    return _from_train(dataset, train=~held, **{split: held})


def with_test(dataset: Dataset, share: float | None, seed: int) -> Dataset:
    """Hold out a test split, unless there is one."""
    if share is None and "test" in dataset.splits:
        return dataset
    share = _TEST_SHARE if share is None else share
    return _held_out(dataset, "test", "test_share", share, _random(seed, 4))


def sized(dataset: Dataset, validation: float | None, subset: int | None, seed: int) -> Dataset:
    """Hold out any validation split, and then keep any subset of the training examples."""
    if validation:
        dataset = _held_out(dataset, "validation", "validation", validation, _random(seed, 0))
    if subset is None:
        return dataset
    labels = dataset.splits["train"].labels
    if not 0 < subset <= len(labels):
        raise SettingError(f"`subset` must be from 1 to {len(labels)}, got {subset}.", "subset")
    return _from_train(dataset, train=_stratified(labels, subset, _random(seed, 1)))


def with_random_labels(dataset: Dataset, seed: int) -> Dataset:
    """Draw the training labels uniformly. Held-out labels stay true."""
    images, labels = dataset.splits["train"]
    labels = _random(seed, 2).randint(dataset.num_classes, size=len(labels), dtype=np.int32)
    return dataset._replace(splits=dataset.splits | {"train": Split(images, labels)})


def with_permuted_pixels(dataset: Dataset, seed: int) -> Dataset:
    """Move the pixels of every image, in every split, by one permutation."""
    if len(dataset.image_shape) == 1:
        raise ValueError("A table has no pixels to permute; leave `permute_pixels` out.")
    height, width, channels = dataset.image_shape
    order = _random(seed, 3).permutation(height * width)
    splits = {
        name: Split(
            images.reshape(len(images), -1, channels).take(order, 1).reshape(images.shape), labels
        )
        for name, (images, labels) in dataset.splits.items()
    }
    return dataset._replace(splits=splits, augmentation="none")
