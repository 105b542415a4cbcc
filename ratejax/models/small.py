"""Models that train in minutes on a CPU."""

import math
from itertools import pairwise

import jax
from flax import nnx

from ratejax.models.layers import (
    Conv,
    ConvNorm,
    Dense,
    Shape,
    average_pool,
    flatten,
    global_average,
    he_fan_out,
    max_pool,
    require_size,
)


def small_cnn(shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """Four convolutions with batch norm. The first three are pooled, down to 2×2 pixels."""
    layers, size = [], min(shape[:2])
    for i, (inputs, outputs) in enumerate(pairwise([shape[-1], 32, 64, 128, 128])):
        layers.append(ConvNorm(inputs, outputs, 3, rngs, None, init=he_fan_out))
        layers += [max_pool, jax.nn.relu] if i < 3 and size >> i >= 4 else [jax.nn.relu]
    return nnx.Sequential(*layers, global_average, Dense(128, num_classes, rngs))


def lenet(width: float, shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """LeNet-5 with its channels scaled by `width`."""
    require_size(shape, 32, "LeNet")
    if not 1 / 6 <= width < math.inf:
        raise ValueError(f"LeNet's `width` must be at least 1/6, to leave a channel; got {width}.")
    # The nudge keeps 120 × 4.1 at 492, which floats would round down.
    channels = [shape[-1], *(int(base * width + 1e-9) for base in (6, 16, 120))]
    layers = []
    for (inputs, outputs), after in zip(
        pairwise(channels), (average_pool, average_pool, flatten), strict=True
    ):
        layers += [Conv(inputs, outputs, 5, rngs, padded=False, bias=True), jax.nn.relu, after]
    pixels = math.prod(((size - 4) // 2 - 4) // 2 - 4 for size in shape[:2])
    head = Dense(channels[-1] * pixels, 84, rngs), jax.nn.relu, Dense(84, num_classes, rngs)
    return nnx.Sequential(*layers, *head)


def mlp(shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """Three hidden layers of 512: the model without invariances."""
    layers: list = [flatten]
    for inputs in math.prod(shape), 512, 512:
        layers += [Dense(inputs, 512, rngs), jax.nn.relu]
    return nnx.Sequential(*layers, Dense(512, num_classes, rngs))
