"""A 3×3 convolution with a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016).

Each 4×4 tile of the output needs 6×6 pixels. In another basis of 36 numbers, the convolution of
those is one product of channels for each number.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.models.chunks import over_chunks

# With infinity, where polynomials are evaluated. These round less than the usual 0, ±1 and ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
_LEAST_CHANNELS = 16  # with fewer, the changes of basis can cost more than they save

_product = partial(jnp.einsum, precision="highest")


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT, _OUTPUT = np.linalg.inv(_evaluation(6)).T, _evaluation(4)
# Of a tile's own pixels among the 6×6. At 16 channels, XLA sums four terms slower than six.
_INTERIOR = np.pad(_OUTPUT, [(0, 0), (1, 1)])
_KERNEL = np.kron(_evaluation(3), _evaluation(3)).reshape(36, 3, 3)


def _combinations(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """Each row's weighted sum of the parts, along a new axis. XLA makes it one loop."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    first, *others = (
        column.astype(part.dtype).reshape(shape) * jnp.expand_dims(part, axis)
        for column, part in zip(matrix.T, parts, strict=True)
    )
    return lax.optimization_barrier(sum(others, first))


def _to_tiles(basis: np.ndarray, x: Array) -> Array:
    """Images as (6 across × 6 down, tiles, channels)."""
    margins = [(1, 1 + -size % 4) for size in x.shape[1:3]]
    x = lax.optimization_barrier(jnp.pad(x, [(0, 0), *margins, (0, 0)]))
    for axis in 1, 3:  # rows, and then columns, which the new axis has moved
        reach = x.shape[axis] - 5
        x = _combinations(basis, [lax.slice_in_dim(x, i, i + reach, 4, axis) for i in range(6)], 0)
    return x.reshape(36, -1, x.shape[-1])


def _in_basis(kernel: Array) -> Array:
    return _product("bxy,yxio->bio", _KERNEL.astype(kernel.dtype), kernel)


def _convolved(tiles: Array, factors: Array, shape: tuple[int, ...]) -> Array:
    """The convolution of images of this shape, from them and the kernel in their bases."""
    n, height, width, _ = shape
    down, across = -(-height // 4), -(-width // 4)
    y = _product("bti,bio->bto", tiles, factors).reshape(6, 6, n, down, across, -1)
    for axis in 4, 2:
        y = _combinations(_OUTPUT.T, list(y), axis)
    return y.reshape(n, 4 * down, 4 * across, -1)[:, :height, :width]


@jax.jit  # so that eager calls do not compile the loop anew
def _forward(x: Array, kernel: Array) -> Array:
    factors = _in_basis(kernel)

    def of_images(x: Array) -> tuple[None, Array]:
        return None, _convolved(_to_tiles(_INPUT, x), factors, x.shape)

    return over_chunks(of_images, x)[1]


@jax.jit
def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    """x's gradient is g convolved with the mirrored kernel, so both gradients share g's tiles."""
    x, kernel = saved
    factors = _in_basis(kernel[::-1, ::-1].mT)

    def of_images(x: Array, g: Array) -> tuple[Array, Array]:
        tiles = _to_tiles(_INPUT, g)
        outer = _product("bti,bto->bio", _to_tiles(_INTERIOR, x), tiles)
        return outer, _convolved(tiles, factors, x.shape)

    outer, x_gradient = over_chunks(of_images, x, g)
    return x_gradient, _product("bxy,bio->yxio", _KERNEL[:, ::-1, ::-1].astype(g.dtype), outer)


@jax.custom_vjp
def winograd(x: Array, kernel: Array) -> Array:
    """NHWC images convolved with a 3×3 HWIO kernel, at stride 1 and padded by 1.

    It needs float32 or wider, as its bases magnify rounding.
    """
    return _forward(x, kernel)


winograd.defvjp(lambda x, kernel: (winograd(x, kernel), (x, kernel)), _backward)


def saves_time(shape: tuple[int, ...], outputs: int) -> bool:
    """Whether `winograd` beats the direct convolution, as measured on x86.

    The kernel's change of basis needs many pixels to pay off, and tiles must be half full.
    """
    n, height, width, inputs = shape
    if jax.export.is_symbolic_dim(pixels := n * height * width) or pixels < 512:
        return False
    filled = height / (height + -height % 4) * width / (width + -width % 4)
    return filled >= 0.5 and min(inputs, outputs) >= _LEAST_CHANNELS
