"""The small Inception of Zhang et al. (2017), as Masegosa and Ortega (2025) use it."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from ratejax.models.layers import ConvNorm, Dense, Shape, flatten, require_size

# A pair is a module's 1×1 and 3×3 channels; one number is a downsampling's.
_MODULES = (
    (32, 32),
    (32, 48),
    80,
    (112, 48),
    (96, 64),
    (80, 80),
    (48, 96),
    96,
    (176, 160),
    (176, 160),
)
_POOLED = 7


class Branches(nnx.Module):
    def __init__(self, inputs: int, narrow: int, wide: int, rngs: nnx.Rngs) -> None:
        self.narrow = ConvNorm(inputs, narrow, 1, rngs, bias=True)
        self.wide = ConvNorm(inputs, wide, 3, rngs, bias=True)

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([self.narrow(x), self.wide(x)], axis=-1)


class Downsample(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.conv = ConvNorm(inputs, outputs, 3, rngs, stride=2, padded=False, bias=True)

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([self.conv(x), nnx.max_pool(x, (3, 3), (2, 2))], axis=-1)


def adaptive_average(x: Array) -> Array:
    """Resize to 7×7: each output averages the pixels that its seventh of the image touches."""

    def shares(size: int) -> Array:
        cell, pixel = np.ogrid[:_POOLED, :size]
        touches = (pixel >= cell * size // _POOLED) & (pixel * _POOLED < (cell + 1) * size)
        return jnp.asarray(touches / touches.sum(1, keepdims=True), x.dtype)

    return jnp.einsum("nhwc,ih,jw->nijc", x, shares(x.shape[1]), shares(x.shape[2]))


def inception(shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """Eight two-branch modules and two downsamplings."""
    require_size(shape, 9, "Inception")
    layers: list = [ConvNorm(shape[-1], 96, 3, rngs, padded=False, bias=True)]
    channels = 96
    for module in _MODULES:
        if isinstance(module, int):
            layers.append(Downsample(channels, module, rngs))
            channels += module
        else:
            layers.append(Branches(channels, *module, rngs))
            channels = sum(module)
    head = Dense(channels * _POOLED**2, num_classes, rngs)
    return nnx.Sequential(*layers, adaptive_average, flatten, head)
