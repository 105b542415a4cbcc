"""Convolutions in the forms that XLA runs fastest on a CPU. Accelerators use the stock one.

XLA's CPU kernel is fast for dense convolutions of many channels. It is several times slower for few
channels, for the kernel's gradient and for depthwise convolutions, and a hundred times slower where
the image is smaller than the kernel.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.models.chunks import over_chunks
from ratejax.models.winograd import saves_time, winograd

_LAYOUT = "NHWC", "HWIO", "NHWC"


def stock(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """The library's convolution of NHWC images with an HWIO kernel, dense or depthwise."""
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=_LAYOUT,
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """The same as `stock`, to rounding."""
    # JAX cannot carry an explicit sharding through the reshapes below.
    if jax.default_backend() != "cpu" or any(jax.typeof(x).sharding.spec):
        return stock(x, kernel, stride, padding)
    if kernel.shape[2] != x.shape[-1]:
        return _depthwise(x, kernel, stride, padding)
    dtype, wide = x.dtype, jnp.promote_types(x.dtype, jnp.float32)  # bfloat16 is slower here
    # Without barriers, XLA fuses the layers on either side into the copies below, which then
    # compute them several times over.
    x, kernel = lax.optimization_barrier(x.astype(wide)), kernel.astype(wide)
    if (len(kernel), stride, padding) == (3, 1, 1) and saves_time(x.shape, kernel.shape[-1]):
        y = winograd(x, kernel)
    else:
        y = _dense(x, kernel, stride, padding)
    return lax.optimization_barrier(y).astype(dtype)


def _shifts(x: Array, size: int, stride: int, padding: int, axis: int) -> list[Array]:
    """What each of a kernel's `size` taps along one axis reads."""
    x = jnp.pad(x, [(padding, padding) if i == axis else (0, 0) for i in range(x.ndim)])
    reach = x.shape[axis] - size + 1
    return [lax.slice_in_dim(x, tap, tap + reach, stride, axis) for tap in range(size)]


def _taps(x: Array, size: int, stride: int, padding: int) -> list[Array]:
    rows = _shifts(x, size, stride, padding, axis=1)
    return [tap for row in rows for tap in _shifts(row, size, stride, padding, axis=2)]


def _depthwise(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    taps = _taps(x, len(kernel), stride, padding)
    factors = kernel.reshape(len(taps), 1, 1, 1, -1)
    return sum(
        (tap * w for tap, w in zip(taps[1:], factors[1:], strict=True)), taps[0] * factors[0]
    )


def _side_by_side(x: Array, kernel: Array, padding: int, pixels: int) -> Array:
    """A convolution at stride 1 that gives some neighbouring pixels as the channels of one."""
    places = ([(0, 0), (i, pixels - 1 - i), (0, 0), (0, 0)] for i in range(pixels))
    wide = jnp.concatenate([jnp.pad(kernel, place) for place in places], axis=-1)
    y = lax.conv_general_dilated(
        x, wide, (1, pixels), [(padding, padding)] * 2, dimension_numbers=_LAYOUT
    )
    return y.reshape(*y.shape[:2], pixels * y.shape[2], kernel.shape[-1])


def _pixels_at_once(width: int, kernel: Array, padding: int) -> int:
    """How many output pixels fill XLA's fast kernel, which more than 16 channels do alone."""
    size, _, inputs, outputs = kernel.shape
    pixels = 4 if inputs <= 4 and outputs == 16 else 2
    narrow = inputs <= 16 and outputs <= (32 if inputs <= 4 else 16)
    fits = width >= size + pixels and (width + 2 * padding - size + 1) % pixels == 0
    return pixels if narrow and fits else 1


def _forward(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    if len(kernel) > 1 and min(x.shape[1:3]) >= len(kernel):
        if stride == 1 and (pixels := _pixels_at_once(x.shape[2], kernel, padding)) > 1:
            return _side_by_side(x, kernel, padding, pixels)
        return stock(x, kernel, stride, padding)
    patches = jnp.concatenate(_taps(x, len(kernel), stride, padding), axis=-1)
    return patches @ kernel.reshape(-1, kernel.shape[-1])


def _outer_sum(left: Array, right: Array) -> Array:
    """Σ over pixels of left ⊗ right. As two products, it runs on XLA's fast batched path."""
    parts = 2 - len(left) % 2
    left, right = (x.reshape(parts, -1, x.shape[-1]) for x in (left, right))
    return jnp.einsum("bpi,bpo->bio", left, right).sum(0)


@jax.jit(static_argnums=(2, 3, 4))  # so that eager calls do not compile the loop anew
def _kernel_gradient(x: Array, g: Array, size: int, stride: int, padding: int) -> Array:
    def of_images(g: Array, x: Array) -> Array:
        if stride > 1:
            patches = jnp.concatenate(_taps(x, size, stride, padding), axis=-1)
            return _outer_sum(patches, g).reshape(size, size, x.shape[-1], -1)
        # Shifting x across and g down copies 2k images in place of k².
        across = jnp.concatenate(_shifts(x, size, 1, padding, axis=2), axis=-1)
        down = jnp.concatenate(_shifts(g, size, 1, size - 1 - padding, axis=1)[::-1], axis=-1)
        return _outer_sum(across, down).reshape(size, x.shape[-1], size, -1).transpose(2, 0, 1, 3)

    if size == 1:  # which has no patches to keep in the cache
        return of_images(g, x)
    return over_chunks(lambda g, x: (of_images(g, x), None), g, x)[0]


_dense = jax.custom_vjp(_forward, nondiff_argnums=(2, 3))


def _dense_backward(stride: int, padding: int, saved: tuple, g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    if stride == 1 and len(kernel) == 2 * padding + 1:
        x_gradient = _forward(g, kernel[::-1, ::-1].mT, stride, padding)
    else:
        forward = partial(_forward, kernel=kernel, stride=stride, padding=padding)
        (x_gradient,) = jax.linear_transpose(forward, x)(g)
    return x_gradient, _kernel_gradient(x, g, len(kernel), stride, padding)


_dense.defvjp(lambda x, kernel, *rest: (_forward(x, kernel, *rest), (x, kernel)), _dense_backward)
