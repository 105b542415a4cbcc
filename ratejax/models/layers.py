"""Layers with PyTorch's padding, momentum and initial weights, as the published models have.

They compute in the dtype of their input and keep their parameters in float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ratejax.models.cpu_convolution import convolve

Shape = tuple[int, ...]  # height, width, channels
Initializer = Callable[[Array, Sequence[int]], Array]


def _draw(sampler: Callable[..., Array], key: Array, shape: Sequence[int]) -> Array:
    # Each size that is sampled costs a slow compilation, so only a few sizes are.
    size = math.prod(shape)
    return sampler(key, (next(8**k for k in count(5) if 8**k >= size),))[:size].reshape(shape)


def he_fan_out(key: Array, shape: Sequence[int]) -> Array:
    """Normal weights of variance 2 / fan-out."""
    return _draw(jax.random.normal, key, shape) * math.sqrt(2 * shape[-2] / math.prod(shape))


def small_normal(key: Array, shape: Sequence[int]) -> Array:
    """Normal weights of deviation 0.01."""
    return _draw(jax.random.normal, key, shape) * 0.01


class Affine(nnx.Module):
    """A kernel and perhaps a bias. Without `init`, both are uniform within ±1/√fan-in."""

    def __init__(
        self, shape: Sequence[int], bias: bool, init: Initializer | None, rngs: nnx.Rngs
    ) -> None:
        bound = 1 / math.sqrt(math.prod(shape[:-1]))

        def uniform(key: Array, shape: Sequence[int]) -> Array:
            return _draw(partial(jax.random.uniform, minval=-bound, maxval=bound), key, shape)

        def param(init: Initializer, shape: Sequence[int]) -> nnx.Param:
            return nnx.Param(init(rngs.params(), shape).astype(jnp.float32))

        self.kernel = param(init or uniform, shape)
        self.bias = (
            param(jax.nn.initializers.zeros if init else uniform, shape[-1:]) if bias else None
        )

    def _add_bias(self, x: Array) -> Array:
        return x if self.bias is None else x + self.bias[...].astype(x.dtype)


class Dense(Affine):
    """A dense layer. It computes in full float32, which logits need, also on accelerators."""

    def __init__(
        self, inputs: int, outputs: int, rngs: nnx.Rngs, init: Initializer | None = None
    ) -> None:
        super().__init__((inputs, outputs), True, init, rngs)

    def __call__(self, x: Array) -> Array:
        return self._add_bias(jnp.matmul(x, self.kernel[...], precision="highest"))


class Conv(Affine):
    """A square convolution, padded on both sides to keep the size at stride 1."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        rngs: nnx.Rngs,
        *,
        stride: int = 1,
        padded: bool = True,
        depthwise: bool = False,
        bias: bool = False,
        init: Initializer | None = None,
    ) -> None:
        super().__init__((size, size, 1 if depthwise else inputs, outputs), bias, init, rngs)
        self.stride, self.padding = stride, size // 2 * padded

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel[...].astype(x.dtype)
        return self._add_bias(convolve(x, kernel, self.stride, self.padding))


class Norm(nnx.BatchNorm):
    """Batch norm. In training it is one multiply-add, so its gradient keeps no centred copy."""

    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        super().__init__(channels, momentum=0.9, rngs=rngs)

    def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        if self.use_running_average or args or kwargs or self.scale is None or self.bias is None:
            return super().__call__(x, *args, **kwargs).astype(x.dtype)
        wide, axes = x.astype(jnp.promote_types(x.dtype, jnp.float32)), tuple(range(x.ndim - 1))
        mean = wide.mean(axes)
        variance = jnp.maximum(0, jnp.square(wide).mean(axes) - jnp.square(mean))
        for running, new in (self.mean, mean), (self.var, variance):
            new = jax.lax.stop_gradient(new)
            running[...] = self.momentum * running[...] + (1 - self.momentum) * new
        factor = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        return (wide * factor + (self.bias[...] - mean * factor)).astype(x.dtype)


class ConvNorm(nnx.Module):
    """A `Conv`, batch norm, and an activation unless it is None."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        rngs: nnx.Rngs,
        activation: Callable[[Array], Array] | None = jax.nn.relu,
        **options: Any,
    ) -> None:
        self.conv = Conv(inputs, outputs, size, rngs, **options)
        self.norm = Norm(outputs, rngs)
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        x = self.norm(self.conv(x))
        return self.activation(x) if self.activation else x


def _windows(x: Array) -> Array:
    n, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    # Under an explicit sharding, a reshape may split only one axis.
    x = x.reshape(n, height // 2, 2, *x.shape[2:])
    return x.reshape(n, height // 2, 2, width // 2, 2, channels)


def max_pool(x: Array) -> Array:
    """The maximum of each 2×2 window. An odd last row or column is dropped."""
    windows = _windows(x)
    # Selecting, unlike a maximum, sends a tie's gradient to one pixel and needs no second pass.
    rows = jnp.where(windows[:, :, 0] < windows[:, :, 1], windows[:, :, 1], windows[:, :, 0])
    return jnp.where(rows[..., 0, :] < rows[..., 1, :], rows[..., 1, :], rows[..., 0, :])


def average_pool(x: Array) -> Array:
    """The mean of each 2×2 window."""
    return _windows(x).mean((2, 4))


def global_average(x: Array) -> Array:
    """The mean of each channel, in float32 or wider."""
    return x.mean((1, 2), dtype=jnp.promote_types(x.dtype, jnp.float32))


def flatten(x: Array) -> Array:
    """One vector per example."""
    return x.reshape(len(x), -1)


def require_size(shape: Shape, least: int, family: str) -> None:
    """Refuse images that the family's pooling would reduce to nothing."""
    if min(shape[:2]) < least:
        raise ValueError(
            f"{family} needs images of at least {least}×{least} pixels, got {shape[0]}×{shape[1]}. "
            "Use a ResNet or small_cnn, which take any size."
        )
