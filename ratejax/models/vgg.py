"""The VGG networks of Simonyan and Zisserman (2015), with batch norm and a small head."""

import jax
from flax import nnx

from ratejax.models.layers import (
    ConvNorm,
    Dense,
    Shape,
    flatten,
    he_fan_out,
    max_pool,
    require_size,
    small_normal,
)


def vgg(depths: tuple[int, ...], shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """Five stages with these numbers of convolutions."""
    require_size(shape, 32, "VGG")
    layers, inputs = [], shape[-1]
    for depth, outputs in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            layers.append(ConvNorm(inputs, outputs, 3, rngs, bias=True, init=he_fan_out))
            inputs = outputs
        layers.append(max_pool)
    layers.append(flatten)
    for inputs in (512 * (shape[0] // 32) * (shape[1] // 32), 512):
        layers += [Dense(inputs, 512, rngs, small_normal), jax.nn.relu, nnx.Dropout(0.5, rngs=rngs)]
    return nnx.Sequential(*layers, Dense(512, num_classes, rngs, small_normal))
