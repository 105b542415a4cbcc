"""Image classification sets from TensorFlow Datasets, read without TensorFlow."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from ratejax.data import images as pictures
from ratejax.data.checks import checked_dataset
from ratejax.data.dataset import Dataset
from ratejax.data.memory import require_memory

_REMEDY = "Prepare it with `tfds build NAME --file_format=array_record`, and pass its folder."


def prepared_folder(path: Path) -> Path | None:
    """The folder of the one prepared data set at or just under `path`, if there is any."""
    patterns = (f"{'*/' * depth}dataset_info.json" for depth in range(3))
    found = next((found for pattern in patterns if (found := sorted(path.glob(pattern)))), [])
    if len(found) > 1:
        raise ValueError(f"{path} holds several data sets. Pass one, such as {found[-1].parent}.")
    return found[0].parent if found else None


def _builder(tfds: Any, source: str | Path) -> Any:
    try:
        if isinstance(source, Path):
            builder = tfds.builder_from_directory(source)
        else:
            builder = tfds.builder(source)
            # A set that is prepared already keeps its format, which is checked below.
            if not builder.is_prepared():
                builder.download_and_prepare(file_format="array_record")
    # TFDS reports a wrong name, a failed download and a missing package with unrelated types.
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        if isinstance(error, ImportError):
            raise ValueError(
                f"TFDS needs TensorFlow or another package to prepare {source}, though not to read "
                f"it ({lines[-1]}). Install that, or use a machine that has it. {_REMEDY}"
            ) from error
        raise ValueError(
            f"{source} is not a file, a folder or a TFDS data set that can be prepared here "
            f"({lines[0]}). Check the name and the network."
        ) from error
    if not builder.info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise ValueError(
            f"{source} is stored as TFRecord, which only TensorFlow reads. Give TFDS another "
            f"--data_dir. {_REMEDY}"
        )
    return builder


def read(source: str | Path, image_size: int | None) -> Dataset:
    """The data set of a TFDS name, which is prepared on first use, or in a prepared folder."""
    import tensorflow_datasets  # seconds of start-up that other data need not pay

    tfds: Any = tensorflow_datasets
    builder = _builder(tfds, source)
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
    dtype = np.dtype(features[image_key].np_dtype)
    # Without TensorFlow, TFDS takes a palette's indices for grey, and keeps an alpha channel.
    encoded = isinstance(features[image_key], tfds.features.Image) and dtype == np.uint8
    decoders = {image_key: tfds.decode.SkipDecoding()} if encoded else None
    records = {
        name: builder.as_data_source(name, decoders=decoders)
        for name in ("train", "validation", "test")
        if name in builder.info.splits
    }
    if "train" not in records:
        raise ValueError(f"{source} has no train split, only {list(builder.info.splits)}.")
    require_memory(sum(map(len, records.values())) * math.prod(shape) * dtype.itemsize, source)

    def arrays(examples: Any) -> tuple[np.ndarray, np.ndarray]:
        images, labels = np.empty((len(examples), *shape), dtype), np.empty(len(examples), int)
        for i in range(len(examples)):
            example = examples[i]
            image, labels[i] = example[image_key], example[label_key]
            image = pictures.decoded(io.BytesIO(image), shape[2]) if encoded else image
            images[i] = pictures.resized(image, image_size) if image_size else image
        return images, labels

    try:
        # Some sets publish no test split, or none with labels.
        if "test" in records and records["test"][0][label_key] < 0:
            del records["test"]
        if "validation" in records and "test" not in records:
            records["test"] = records.pop("validation")
        splits = {name: arrays(examples) for name, examples in records.items()}
    except (RuntimeError, OSError, IndexError) as error:
        raise ValueError(
            f"{source} is truncated or damaged ({error}). Prepare it again."
        ) from error
    return checked_dataset(splits, num_classes, source, channel_axis=-1)
