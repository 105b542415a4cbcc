"""ShuffleNetV2 of Ma et al. (2018), with no downsampling in its stem."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from ratejax.models.layers import ConvNorm, Dense, Shape, global_average


class ShuffleBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        half = outputs // 2

        def separable(channels: int) -> list[ConvNorm]:
            depthwise = ConvNorm(channels, channels, 3, rngs, None, stride=stride, depthwise=True)
            return [depthwise, ConvNorm(channels, half, 1, rngs)]

        self.side = nnx.Sequential(*separable(inputs)) if stride > 1 else None
        first = ConvNorm(inputs if stride > 1 else half, half, 1, rngs)
        self.main = nnx.Sequential(first, *separable(half))

    def __call__(self, x: Array) -> Array:
        side, main = (self.side(x), x) if self.side else jnp.split(x, 2, axis=-1)
        return jnp.stack([side, self.main(main)], axis=-1).reshape(*side.shape[:-1], -1)


def shufflenet(
    widths: tuple[int, ...], shape: Shape, num_classes: int, rngs: nnx.Rngs
) -> nnx.Sequential:
    """Three stages and a last 1×1 convolution, of these widths."""
    *stages, last = widths
    layers: list = [ConvNorm(shape[-1], 24, 3, rngs)]
    for inputs, outputs, blocks in zip([24, *stages], stages, (4, 8, 4), strict=False):
        layers.append(ShuffleBlock(inputs, outputs, 2, rngs))
        layers += [ShuffleBlock(outputs, outputs, 1, rngs) for _ in range(blocks - 1)]
    return nnx.Sequential(
        *layers, ConvNorm(stages[-1], last, 1, rngs), global_average, Dense(last, num_classes, rngs)
    )
