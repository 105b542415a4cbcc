"""Image files, and a folder with a subfolder of them for each class."""

import math
import os
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ratejax.data.checks import checked_dataset
from ratejax.data.dataset import SPLIT_NAMES, Dataset
from ratejax.data.memory import require_memory

_SUFFIXES = ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
Files = dict[str, dict[str, list[Path]]]  # by split and class


def decoded(file: Path | IO[bytes], channels: int, *, upright: bool = False) -> np.ndarray:
    """An image's pixels as uint8 (height, width, channels), whatever mode it was saved in."""
    with Image.open(file) as stored:
        image = ImageOps.exif_transpose(stored) if upright else stored
        if image.mode.startswith("I;16"):  # which `convert` would clip at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise OSError("its pixels have 32 bits, whose range is unknown")
        elif image.mode == "P":
            image = image.convert("RGBA")
        return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))


def resized(image: np.ndarray, size: int) -> np.ndarray:
    """The image's central square, at size × size."""
    height, width, _ = image.shape
    side = min(height, width)
    box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image, -1, 0))
    scaled = (x.resize((size, size), Image.Resampling.BILINEAR, box) for x in planes)
    return np.stack([np.asarray(x) for x in scaled], -1)


def _shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if x.is_dir() and _shown(x.name))


def _images_under(folder: Path) -> list[Path]:
    found = []
    for parent, below, names in os.walk(folder):
        below[:] = filter(_shown, below)
        found += [Path(parent, x) for x in names if _shown(x) and x.lower().endswith(_SUFFIXES)]
    return sorted(found)


def files_in(folder: Path) -> Files:
    """The images in `folder/CLASS` or in `folder/SPLIT/CLASS`; nothing if there are none."""
    inside = _subfolders(folder)
    named = [x for x in inside if x.name.lower() in SPLIT_NAMES]
    if 2 * len(named) < len(inside) and not any(map(_subfolders, named)):
        named = []  # classes that happen to have such names, as CIFAR-100's train
    splits = {SPLIT_NAMES[x.name.lower()]: x for x in named}
    if splits and ("train" not in splits or len(splits) < len(named)):
        raise ValueError(
            f"{folder} has the splits {[x.name for x in named]}. Keep one of each, with a train."
        )
    files = {
        split: {x.name: found for x in _subfolders(root) if (found := _images_under(x))}
        for split, root in (splits or {"train": folder}).items()
    }
    if bare := [str(root) for split, root in splits.items() if not files[split]]:
        raise ValueError(f"{bare[0]} has no subfolders of images. Sort them by class, or move it.")
    # A split under another name would be taken for a class, or be replaced by a share of train.
    below = {x: {y.name for y in _subfolders(x)} for x in inside}
    classes = below.get(splits.get("train"), next(iter(below.values()), set()))  # pyright: ignore
    alike = [
        x.name
        for x, names in below.items()
        if len(names) > 1 and names == classes and x not in named
    ]
    if alike and ("test" not in splits if splits else len(alike) == len(below) < 4):
        raise ValueError(
            f"In {folder}, {alike} seem to be splits, as they hold the classes' folders. Call the "
            "splits train, test and validation; or, if these are classes, put them in a train."
        )
    return files if files["train"] else {}


def _shape(path: Path) -> tuple[int, int, int]:
    """An image's upright height and width, and 1 channel if it is grey, from its header."""
    with Image.open(path) as image:
        # A PNG's `getexif` decodes the whole image, so only what its header holds is asked.
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        height, width = image.size if turned else image.size[::-1]
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def read(files: Files, image_size: int | None, source: Path) -> Dataset:
    """The data set of some files. The classes are numbered in the order of their names."""
    classes = {name: label for label, name in enumerate(files["train"])}
    for split, found in files.items():
        if unknown := [name for name in found if name not in classes]:
            raise ValueError(
                f"{source}: the {split} class {unknown[0]} has no training images. Give the "
                "classes the same names in every split."
            )
    path, shapes, splits = source, {}, {}
    try:
        for path in (x for found in files.values() for paths in found.values() for x in paths):
            shapes[_shape(path)] = path
        sizes = {shape[:2]: example for shape, example in shapes.items()}
        if len(sizes) > 1 and not image_size:
            raise ValueError(
                "The images vary in size, as {} and {} do. ".format(*sizes.values())
                + "Set `image_size`, such as 32."
            )
        size = (image_size, image_size) if image_size else next(iter(sizes))
        shape = *size, max(channels for *_, channels in shapes)
        count = sum(len(paths) for found in files.values() for paths in found.values())
        require_memory(count * math.prod(shape), source)
        for split, found in files.items():
            listed = [(x, classes[name]) for name, paths in found.items() for x in paths]
            pixels = np.empty((len(listed), *shape), np.uint8)
            for i, (path, _) in enumerate(listed):
                image = decoded(path, shape[2], upright=True)
                pixels[i] = resized(image, image_size) if image_size else image
            splits[split] = pixels, np.array([label for _, label in listed])
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read the image {path} ({error}). Replace or remove it, or pass arrays."
        ) from error
    return checked_dataset(splits, len(classes), source, channel_axis=-1)
