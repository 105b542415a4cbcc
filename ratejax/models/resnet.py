"""The CIFAR ResNets of He et al. (2016), with projection shortcuts."""

from itertools import pairwise

import jax
from flax import nnx
from jax import Array

from ratejax.models.layers import ConvNorm, Dense, Shape, global_average, he_fan_out


class BasicBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.first = ConvNorm(inputs, outputs, 3, rngs, stride=stride, init=he_fan_out)
        self.second = ConvNorm(outputs, outputs, 3, rngs, None, init=he_fan_out)
        self.shortcut = (
            ConvNorm(inputs, outputs, 1, rngs, None, stride=2, init=he_fan_out)
            if stride > 1
            else None
        )

    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(self.second(self.first(x)) + (self.shortcut(x) if self.shortcut else x))


def resnet(blocks: int, shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """Three stages of `blocks` basic blocks."""
    widths = [16] * (blocks + 1) + [32] * blocks + [64] * blocks
    return nnx.Sequential(
        ConvNorm(shape[-1], 16, 3, rngs, init=he_fan_out),
        *(BasicBlock(inputs, outputs, rngs) for inputs, outputs in pairwise(widths)),
        global_average,
        Dense(64, num_classes, rngs),
    )
