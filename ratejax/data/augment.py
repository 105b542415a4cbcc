"""What happens to a batch on the device: random crops and flips, and normalisation."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

Augmentation = Literal["crop-flip", "crop", "none"]


def augment(key: Array, images: Array, kind: Augmentation) -> Array:
    """Shift each image by up to an eighth of its size, filling with zeros, and perhaps mirror it.

    At 32×32 this is the usual padding by 4 and random crop. `images` has the shape (n, height,
    width, channels), and `kind` is "crop-flip", "crop" or "none".
    """
    if kind == "none":
        return images
    n, height, width, _ = images.shape
    row_key, column_key, flip_key = jax.random.split(key, 3)

    def sources(key: Array, size: int) -> Array:
        shifts = jax.random.randint(key, (n, 1), -(size // 8), size // 8 + 1)
        return jnp.arange(size)[None] + shifts

    rows, columns = sources(row_key, height), sources(column_key, width)
    if kind == "crop-flip":
        columns = jnp.where(jax.random.bernoulli(flip_key, shape=(n, 1)), columns[:, ::-1], columns)

    # Whole rows, then whole columns: a TPU pays for each slice that it gathers, however small.
    def read(image: Array, rows: Array, columns: Array) -> Array:
        outside: Any = {"mode": "fill", "fill_value": 0, "wrap_negative_indices": False}
        return image.at[rows].get(**outside).at[:, columns].get(**outside)

    return jax.vmap(read)(images, rows, columns)


def normalise(images: Array, mean: Array, deviation: Array) -> Array:
    """Examples as they are stored, in the units that a model is trained on."""
    return (images.astype(jnp.float32) - mean) / deviation
