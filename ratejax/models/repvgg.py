"""RepVGG-A of Ding et al. (2021), in its training form."""

import jax
from flax import nnx
from jax import Array

from ratejax.models.layers import ConvNorm, Dense, Norm, Shape, global_average


class RepBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.wide = ConvNorm(inputs, outputs, 3, rngs, None, stride=stride)
        self.narrow = ConvNorm(inputs, outputs, 1, rngs, None, stride=stride)
        self.identity = Norm(inputs, rngs) if stride == 1 and inputs == outputs else None

    def __call__(self, x: Array) -> Array:
        total = self.wide(x) + self.narrow(x)
        return jax.nn.relu(total + self.identity(x) if self.identity else total)


def repvgg(a: float, b: float, shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """The network whose first three stages are scaled by `a`, and its last by `b`."""
    inputs = min(64, int(64 * a))
    layers = [RepBlock(shape[-1], inputs, 1, rngs)]
    for width, blocks, first_stride in (
        (64 * a, 2, 1),
        (128 * a, 4, 2),
        (256 * a, 14, 2),
        (512 * b, 1, 2),
    ):
        for stride in [first_stride] + [1] * (blocks - 1):
            layers.append(RepBlock(inputs, int(width), stride, rngs))
            inputs = int(width)
    return nnx.Sequential(*layers, global_average, Dense(inputs, num_classes, rngs))
