"""A 3×3 convolution with a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016).

Each 4×4 tile of the output needs 6×6 pixels. In another basis of 36 numbers, the convolution of
those is one product of channels for each number. The changes of basis are matrix products too, over
whole rows and columns, since XLA runs those much faster on a CPU than it gathers tiles.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# With infinity, where polynomials are evaluated. These round less than the usual 0, ±1 and ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT, _OUTPUT = np.linalg.inv(_evaluation(6)).T, _evaluation(4)
_KERNEL = np.kron(_evaluation(3), _evaluation(3))


def _bands(basis: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> list[np.ndarray]:
    """For rows and for columns, a tile's basis at each tile's place: (6, tiles, pixels)."""
    margin = (basis.shape[1] - 4) // 2
    return [
        np.stack(
            [basis @ np.eye(basis.shape[1], size, start - margin) for start in range(0, size, 4)], 1
        ).astype(dtype)
        for size in shape[1:3]
    ]


def _left(matrix: np.ndarray, x: Array, batched: int = 0) -> Array:
    """A matrix times the axis after the batched ones, in the order that XLA has a fast path for."""
    matrix_for_each = jnp.broadcast_to(matrix, (*x.shape[:batched], *matrix.shape))
    batch = tuple(range(batched))
    axes = ((batched + 1,), (batched,)), (batch, batch)
    return jax.lax.dot_general(matrix_for_each, x, axes, "highest")


def _to_tiles(basis: np.ndarray, x: Array) -> Array:
    """Images as (6, tiles down, 6, tiles across, n, channels)."""
    rows, columns = _bands(basis, x.shape, x.dtype)
    x = _left(rows.reshape(-1, x.shape[1]), x.transpose(1, 2, 0, 3))
    x = _left(columns.reshape(-1, x.shape[1]), x, batched=1)
    return x.reshape(*rows.shape[:2], *columns.shape[:2], *x.shape[2:])


def _from_tiles(basis: np.ndarray, tiles: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of `_to_tiles`, for images of this shape."""
    rows, columns = (x.reshape(-1, x.shape[2]).T for x in _bands(basis, shape, tiles.dtype))
    x = tiles.reshape(rows.shape[1], columns.shape[1], *tiles.shape[4:])
    return _left(rows, _left(columns, x, batched=1)).transpose(2, 0, 1, 3)


def _mix(pattern: str, tiles: Array, kernel: Array) -> Array:
    kernel = jnp.broadcast_to(kernel[:, None], (*tiles.shape[:3], *kernel.shape[2:]))
    return jnp.einsum(pattern, tiles, kernel, precision="highest")


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    channels = kernel.shape[2:]
    kernel = _left(_KERNEL.astype(x.dtype), kernel.reshape(9, -1)).reshape(6, 6, *channels)
    tiles = _to_tiles(_INPUT, x)
    y = _from_tiles(_OUTPUT, _mix("aybxni,aybio->aybxno", tiles, kernel), x.shape)
    return y, (tiles, kernel)


def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (tiles, kernel), g_tiles = saved, _to_tiles(_OUTPUT, g)
    x_gradient = _from_tiles(_INPUT, _mix("aybxno,aybio->aybxni", g_tiles, kernel), g.shape)
    flat = (x.reshape(*x.shape[:3], -1, x.shape[-1]) for x in (tiles, g_tiles))
    outer = jnp.einsum("aybpi,aybpo->aybio", *flat, precision="highest").sum(1)
    gradient = _left(_KERNEL.T.astype(g.dtype), outer.reshape(36, -1))
    return x_gradient, gradient.reshape(3, 3, *kernel.shape[2:])


@jax.custom_vjp
def winograd(x: Array, kernel: Array) -> Array:
    """NHWC images convolved with a 3×3 HWIO kernel, at stride 1 and padded by 1.

    It needs float32 or wider, as its bases magnify rounding.
    """
    return _forward(x, kernel)[0]


winograd.defvjp(_forward, _backward)


def saves_time(shape: tuple[int, ...], outputs: int) -> bool:
    """Whether `winograd` beats the direct convolution, as measured on x86.

    The images' change of basis costs more the wider they are, and the kernel's needs a batch.
    """
    n, height, width, inputs = shape
    if jax.export.is_symbolic_dim(n * height * width) or n * width < 256 or min(height, width) < 4:
        return False
    filled = height / (height + -height % 4) * width / (width + -width % 4)
    return filled**2 * 2 / (1 / inputs + 1 / outputs) >= 16 + 1.5 * max(height, width)
