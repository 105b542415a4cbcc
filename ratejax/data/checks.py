"""The checks that the arrays of any source must pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ratejax.data.dataset import Dataset, Split

SCALE_GAP = 10  # splits this far apart were scaled differently, as by a forgotten 1/255
_MOST_CHANNELS = 4  # of an ordinary image
_LEAST_SIDE = 4  # of a picture
_MANY_CLASSES = 20


def _channels_last(images: np.ndarray, channel_axis: int | None, what: str) -> np.ndarray:
    if channel_axis not in (None, 1, -1, 3):
        raise ValueError(f"`channel_axis` is 1 for first or -1 for last, got {channel_axis}.")
    if images.ndim < 4:
        return images[..., None] if images.ndim == 3 else images
    _, first, middle, last = images.shape
    narrow, square = first <= _MOST_CHANNELS < last, middle == last >= _MOST_CHANNELS
    if channel_axis is None and first != middle and (narrow or square):
        raise ValueError(
            f"{what} images of shape {images.shape} seem to have their channels first. Give "
            "`channel_axis`, to from_arrays or as an array of the file: 1 if they do, -1 if not."
        )
    return images.transpose(0, 2, 3, 1) if channel_axis == 1 else images


def _require_digits(wide: np.ndarray, narrow: np.ndarray, what: str) -> None:
    """Refuse a column, such as one of timestamps, whose differences float32 has lost."""
    spread = wide.std(0)
    varies = spread > 1e-12 * np.abs(narrow).max(0)
    if (lost := varies & (np.abs(wide - narrow).max(0) > 0.1 * spread)).any():
        raise ValueError(
            f"{what} examples vary too little in column {lost.argmax()} for float32. Subtract a "
            "constant from it, the same in every split."
        )


def _checked_examples(examples: np.ndarray, channel_axis: int | None, what: str) -> np.ndarray:
    if examples.ndim not in (2, 3, 4) or examples.dtype.kind not in "buif" or not examples.size:
        raise ValueError(
            f"{what} examples must be numbers of shape (n, features), (n, height, width) or (n, "
            f"height, width, channels), and not empty; got {examples.dtype} of shape "
            f"{examples.shape}. Reshape them, and turn any text into numbers."
        )
    examples = _channels_last(examples, channel_axis, what)
    if examples.dtype != np.uint8:
        wide = examples
        with np.errstate(over="ignore"):
            examples = examples.astype(np.float32, copy=False)
        if not np.isfinite(examples).all():
            raise ValueError(f"{what} examples hold NaN or infinite values. Fill or remove them.")
        if examples.ndim == 2 and wide.itemsize > 4:
            _require_digits(wide, examples, what)
    return np.ascontiguousarray(examples)


def _checked_labels(labels: np.ndarray, count: int, what: str) -> np.ndarray:
    if labels.dtype.kind not in "buif":
        raise ValueError(
            f"{what} labels are {labels.dtype}, not numbers. Number the classes, as "
            "np.unique(all_labels, return_inverse=True)[1] does."
        )
    if labels.shape not in ((count,), (count, 1)):
        remedy = "Give each example one"
        if labels.ndim == 2 and len(labels) == count:
            remedy = "They are multi-label or soft, and the trainer takes one class for each"
            if np.all(np.count_nonzero(labels, axis=1) == 1):
                remedy = "They are one-hot: give labels.argmax(1)"
        raise ValueError(
            f"{what} labels have shape {labels.shape}, for {count} examples. {remedy}."
        )
    labels = labels.ravel().astype(np.float64)
    bad = ~((labels >= 0) & (labels < 2**31) & (labels == np.floor(labels)))
    if bad.any():
        raise ValueError(
            f"{what} label {labels[bad][0]:g}, of example {bad.argmax()}, is not a class. Number "
            "the classes 0, 1, 2 and so on, and remove unlabelled examples. The trainer does no "
            "regression."
        )
    return labels.astype(np.int32)


def _checked_groups(groups: np.ndarray, count: int, what: str) -> np.ndarray:
    whole = groups.dtype.kind != "f" or np.all(np.isfinite(groups) & (groups == np.floor(groups)))
    if groups.shape not in ((count,), (count, 1)) or not whole:
        raise ValueError(
            f"{what} groups are {groups.dtype} of shape {groups.shape}. Give each of the {count} "
            "examples one id: a whole number or a name."
        )
    return groups.ravel().astype(np.int64 if groups.dtype.kind in "buif" else str)


def _num_classes(splits: dict[str, Split], source: object) -> int:
    """The number of classes, if the labels are evidently classes and numbered alike."""
    declare = "give `num_classes`, to from_arrays or as an array of the file"
    used, counts = np.unique(splits["train"].labels, return_counts=True)
    first, number = used[0], int(used[-1]) + 1
    if len(used) == 1:
        raise ValueError(f"{source}: the train labels are all {first}. Check them.")
    scattered = number > _MANY_CLASSES and np.sum(counts > 1) < 0.8 * number
    if first > 1 or 2 * len(used) < number or scattered:
        raise ValueError(
            f"{source}: the train labels take {len(used)} values, from {first} to label "
            f"{number - 1}, like the targets of a regression, which the trainer does not do. If "
            f"they are classes, number them from 0 without gaps, or {declare}."
        )
    for name, (_, labels) in splits.items():
        if (unseen := ~np.isin(labels, used)).any():
            raise ValueError(
                f"{source}: the {name} label {labels[unseen][0]}, of example {unseen.argmax()}, is "
                f"absent from the train split. The {name} labels run from {labels.min()} to "
                f"{labels.max()}, and the train labels from {first} to {number - 1}. Number the "
                f"splits alike; or, if a class has no training example, {declare}."
            )
    return number


def _magnitude(examples: np.ndarray) -> float:
    """The largest value of a typical example that is not blank."""
    largest = np.abs(examples[:: 1 + len(examples) // 1024]).max(tuple(range(1, examples.ndim)))
    return float(np.median(largest[largest > 0])) if largest.any() else 0.0


def _require_alike(held_out: np.ndarray, train: np.ndarray, what: str) -> None:
    if held_out.shape[1:] != train.shape[1:]:
        raise ValueError(
            f"{what} examples have shape {held_out.shape[1:]}, the train examples "
            f"{train.shape[1:]}. Save them alike."
        )
    low, high = sorted(sizes := (_magnitude(held_out), _magnitude(train)))
    if SCALE_GAP * low < high:
        raise ValueError(
            f"{what} values reach {sizes[0]:.3g}, the train values {sizes[1]:.3g}. "
            "Scale them alike."
        )
    if held_out.dtype != train.dtype:
        raise ValueError(
            f"{what} examples are {held_out.dtype}, the train examples {train.dtype}. "
            "Save them alike."
        )


def checked_dataset(
    arrays: Mapping[str, Sequence[Any]],
    num_classes: int | None,
    source: object,
    channel_axis: int | None = None,
) -> Dataset:
    """A data set from each split's examples, labels and perhaps groups, as they were stored."""
    splits, groups = {}, {}
    for name, given in sorted(arrays.items(), key=lambda item: item[0] != "train"):
        what = f"{source}: the {name}"
        if not isinstance(given, (tuple, list)) or len(given) not in (2, 3):
            raise ValueError(f"{what} split must be (x, y) or (x, y, groups).")
        if any(map(np.ma.is_masked, given)):
            raise ValueError(f"{what} arrays have masked values. Fill or remove them.")
        examples, labels, *ids = map(np.asarray, given)
        examples = _checked_examples(examples, channel_axis, what)
        splits[name] = Split(examples, _checked_labels(labels, len(examples), what))
        if ids:
            groups[name] = _checked_groups(ids[0], len(examples), what)
        if name != "train":
            _require_alike(examples, splits["train"].images, what)

    if num_classes is None:
        num_classes = _num_classes(splits, source)
    if num_classes < 2:
        raise ValueError(f"{source} has only one class. Check its labels.")
    for name, (_, labels) in splits.items():
        if labels.max() >= num_classes:
            raise ValueError(
                f"{source}: the {name} label {labels.max()}, of example {labels.argmax()}, is out "
                f"of range for {num_classes} classes. Correct it, or remove the example."
            )
    if splits["train"].images.min() == splits["train"].images.max():
        raise ValueError(
            f"{source}: every value of the train examples is {splits['train'].images.flat[0]}. If "
            "images differ only in transparency or in their low 8 bits, convert them first."
        )
    # Rows and signals are often saved as images a pixel or a few high. A mirror would ruin them.
    shape = splits["train"].images.shape
    pictures = len(shape) == 4 and min(shape[1:3]) >= _LEAST_SIDE
    return Dataset(splits, int(num_classes), groups, "crop-flip" if pictures else "none")
