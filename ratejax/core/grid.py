"""The infimum over λ, taken on a grid."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.core.inputs import Values, as_array, check_range, nan_unless
from ratejax.core.solver import Given
from ratejax.core.tilts import duals


class Grid(NamedTuple):
    """Search only the given λ, with a hard or a soft infimum.

    A grid never gives less than the exact inverse rate, nor more than the exact rate. Its memory
    does not grow as losses × grid. It is a pytree, so both fields may be traced.

    Attributes:
        lams: Positive values of λ, of shape (G,).
        temperature: τ in the soft infimum -τ·log mean exp(-f/τ), which is smooth and lies at most
            τ·log G above the grid's minimum. 0 gives the minimum.

    Examples:
        >>> grid = rj.Grid(jnp.geomspace(0.01, 10, 512), temperature=0.0)
        >>> print(f"{rj.inverse_rate(jnp.array([0, 1, 2, 7]), 0.1, method=grid):.3f}")
        1.100
    """

    lams: Values
    temperature: Values = 0.0


def checked_grid(method: Grid | None) -> Grid | None:
    """A `method` argument, ready to pass into jit."""
    if method is None:
        return None
    if not isinstance(method, Grid):
        raise TypeError(f"`method` must be rj.Grid(lams), or None for exact; got {method!r:.60}.")
    lams, temperature = as_array(method.lams), as_array(method.temperature)
    if np.ndim(lams) != 1 or np.size(lams) == 0 or np.ndim(temperature) != 0:
        raise ValueError(
            "A Grid takes a non-empty 1-D `lams` and a scalar `temperature`, got shapes "
            f"{np.shape(lams)} and {np.shape(temperature)}. Use vmap for several grids."
        )
    check_range(lams, "lams", 1e-30, 1e30, "Use positive λ, such as jnp.geomspace(0.01, 10, 64).")
    check_range(temperature, "temperature", 0, remedy="Use 0 for the hard infimum.")
    return Grid(lams, temperature)


def soft_minimum(values: Array, temperature: Array) -> Array:
    """-τ·log mean exp(-values/τ) over the last axis; the minimum at τ = 0."""
    least = jnp.min(values, axis=-1)
    soft = (temperature > 0) & jnp.isfinite(least)
    tau = jnp.where(temperature > 0, temperature, 1)
    base = lax.stop_gradient(least)
    exponents = jnp.where(soft[..., None], base[..., None] - values, 0) / tau
    excess = jnp.mean(jnp.expm1(exponents), axis=-1)
    # Near 1, the mean of the exponentials has lost the digits that a large τ would magnify.
    log_mean = jnp.where(
        excess > -0.5,
        jnp.log1p(jnp.maximum(excess, -0.5)),
        jnp.log(jnp.mean(jnp.exp(exponents), axis=-1)),
    )
    return jnp.where(soft, base - tau * log_mean, least)


def grid_duals(
    losses: Array, weights: Array | None, given: Given, points: Array, grid: Grid
) -> Array:
    """The inverse rate at each s, or the rate at each a, from the grid's λ alone."""
    lams, temperature = (jnp.asarray(x, losses.dtype) for x in grid)
    cgf, column = duals(losses, weights, "lam", lams)[None], points[:, None]
    valid = jnp.all(lams > 0) & (temperature >= 0)
    if given == "s":
        valid &= points >= 0
        result = soft_minimum((cgf + column) / lams[None], temperature)
    else:
        result = jnp.maximum(-soft_minimum(cgf - lams[None] * column, temperature), 0)
    return result * nan_unless(valid, losses.dtype)


def best_lam(losses: Array, weights: Array | None, s: Array, grid: Grid) -> Array:
    """The grid's λ with the least (J + s)/λ."""
    lams = jnp.asarray(grid.lams, losses.dtype)
    return lams[jnp.argmin((duals(losses, weights, "lam", lams) + s) / lams)]
