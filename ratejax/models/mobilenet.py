"""MobileNetV2 of Sandler et al. (2018), with two strides removed for small images."""

from functools import partial

import jax
from flax import nnx
from jax import Array

from ratejax.models.layers import ConvNorm, Dense, Shape, global_average, he_fan_out, small_normal

# Expansion, channels, blocks and first stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
_layer = partial(ConvNorm, activation=jax.nn.relu6, init=he_fan_out)


class InvertedResidual(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, expansion: int, stride: int, rngs: nnx.Rngs
    ) -> None:
        hidden = inputs * expansion
        self.body = nnx.Sequential(
            *([_layer(inputs, hidden, 1, rngs)] if expansion > 1 else []),
            _layer(hidden, hidden, 3, rngs, stride=stride, depthwise=True),
            _layer(hidden, outputs, 1, rngs, activation=None),
        )
        self.residual = stride == 1 and inputs == outputs

    def __call__(self, x: Array) -> Array:
        return x + self.body(x) if self.residual else self.body(x)


def _rounded(channels: float) -> int:
    """The nearest multiple of 8 that is at least 90% of `channels`."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)


def mobilenet(multiplier: float, shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """The network with its channels scaled by `multiplier`."""
    inputs, last = _rounded(32 * multiplier), _rounded(1280 * max(1, multiplier))
    layers: list = [_layer(shape[-1], inputs, 3, rngs)]
    for expansion, channels, blocks, first_stride in _STAGES:
        outputs = _rounded(channels * multiplier)
        for stride in [first_stride] + [1] * (blocks - 1):
            layers.append(InvertedResidual(inputs, outputs, expansion, stride, rngs))
            inputs = outputs
    return nnx.Sequential(
        *layers,
        _layer(inputs, last, 1, rngs),
        global_average,
        nnx.Dropout(0.2, rngs=rngs),
        Dense(last, num_classes, rngs, small_normal),
    )
