"""Image classification sets from TensorFlow Datasets, read without TensorFlow."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ratejax.data.dataset import Dataset, checked_dataset, require_memory


def prepared_folder(path: Path) -> Path | None:
    """The folder of the one prepared data set at or just under `path`, if there is any."""
    patterns = (f"{'*/' * depth}dataset_info.json" for depth in range(3))
    found = next((found for pattern in patterns if (found := sorted(path.glob(pattern)))), [])
    if len(found) > 1:
        raise ValueError(f"{path} holds several data sets. Pass one, such as {found[-1].parent}.")
    return found[0].parent if found else None


def _builder(source: str | Path) -> Any:
    import tensorflow_datasets as tfds  # seconds of start-up that other data need not pay

    if isinstance(source, Path):
        return tfds.builder_from_directory(source)
    builder = tfds.builder(source, file_format="array_record")
    builder.download_and_prepare()
    return builder


def _resized(image: np.ndarray, size: int) -> np.ndarray:
    """The image's central square, at size × size."""
    height, width, _ = image.shape
    side = min(height, width)
    box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image, -1, 0))
    resized = (x.resize((size, size), Image.Resampling.BILINEAR, box) for x in planes)
    return np.stack([np.asarray(x) for x in resized], -1)


def read(source: str | Path, image_size: int | None) -> Dataset:
    """The data set of a TFDS name, which is prepared on first use, or in a prepared folder."""
    try:
        builder = _builder(source)
        records = {
            name: builder.as_data_source(name)
            for name in ("train", "validation", "test")
            if name in builder.info.splits
        }
    # TFDS reports a wrong name, a failed download and a missing package with unrelated types.
    except Exception as error:
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise ValueError(
            f"{source} is not a file, a folder or a TFDS data set that can be prepared here "
            f"({reason}). Check the name and the network, or prepare it elsewhere with "
            "`tfds build NAME --file_format=array_record` and pass its folder."
        ) from error

    features = dict(builder.info.features.items())
    image_key, label_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    shape = getattr(features.get(image_key), "shape", ())
    num_classes = getattr(features.get(label_key), "num_classes", None)
    if len(shape) != 3 or not num_classes:
        raise ValueError(f"{source} is not an image classification set: it has {list(features)}.")
    if image_size:
        shape = image_size, image_size, shape[2] or 3
    if None in shape:
        raise ValueError(f"The images of {source} vary in size. Set `image_size`, such as 32.")
    # Some sets publish no test split, or none with labels.
    if "validation" in records and ("test" not in records or records["test"][0][label_key] < 0):
        records["test"] = records.pop("validation")
    if not {"train", "test"} <= set(records):
        raise ValueError(
            f"{source} has only the splits {list(records)}. Split it into an .npz file."
        )
    dtype = np.dtype(features[image_key].np_dtype)
    require_memory(sum(map(len, records.values())) * math.prod(shape) * dtype.itemsize, source)

    def arrays(examples: Any) -> tuple[np.ndarray, np.ndarray]:
        images, labels = np.empty((len(examples), *shape), dtype), np.empty(len(examples), int)
        for i in range(len(examples)):
            example = examples[i]
            image, labels[i] = example[image_key], example[label_key]
            images[i] = _resized(image, image_size) if image_size else image
        return images, labels

    try:
        splits = {name: arrays(examples) for name, examples in records.items()}
    except (RuntimeError, OSError, IndexError) as error:
        raise ValueError(
            f"{source} is truncated or damaged ({error}). Prepare it again."
        ) from error
    return checked_dataset(splits, num_classes, source)
