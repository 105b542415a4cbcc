"""A loop over a few images at a time, whose intermediate arrays stay in a CPU's cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_PIXELS_AT_A_TIME = 8192


def over_chunks(function: Callable[..., tuple[Any, Any]], *batches: Array) -> Any:
    """The same as `function(*batches)`, computed for a few NHWC images at a time.

    The function gives two pytrees: sums over its images, and arrays with a row for each.
    """
    n, height, width, _ = batches[0].shape
    size = max(1, _PIXELS_AT_A_TIME / (height * width))
    # Over several devices the loop would hold collectives, which deadlock with those outside.
    if n <= size or jax.device_count() > 1:
        return function(*batches)

    def step(total: Any, chunks: list[Array]) -> tuple[Any, Any]:
        sums, rows = function(*chunks)
        return jax.tree.map(jnp.add, total, sums), rows

    chunk = min((k for k in range(1, n + 1) if n % k == 0), key=lambda k: k / size + size / k)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *batches)[0])
    total, rows = lax.scan(step, zeros, [x.reshape(-1, chunk, *x.shape[1:]) for x in batches])
    return total, jax.tree.map(lambda x: x.reshape(n, *x.shape[2:]), rows)
