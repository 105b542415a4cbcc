"""Certify a robust risk through its dual, which bounds it by a mean for any one parameter.

A pilot sample picks the parameter, and the other losses certify the mean. A poor pick loosens the
bound, but cannot make it false.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.analysis.gaffke import Points, as_points, mean_bound
from ratejax.analysis.rounding import raised

_PILOT_SHARE = 0.1
_GRID, _ZOOMS = 17, 6


class Dual(NamedTuple):
    """risk ≤ outer(E inner(x, θ), θ, level) for every θ, where x is a loss less any origin.

    Both functions rise with their first argument.
    """

    inner: Callable[[Array, Array], Array]
    outer: Callable[[Array, Array, Array], Array]
    parameter: Callable[[Array, Array, Array], Array]  # θ, from a place in [0, 1] and x's two ends


KL_DRO = Dual(
    lambda x, lam: jnp.expm1(lam * x),
    lambda mean, lam, s: (s + jnp.log1p(mean)) / lam,
    lambda place, _, top: jnp.exp(18 * place - 14) / top,  # λ·top from 1e-6 to 55
)
CVAR = Dual(
    lambda x, eta: jnp.maximum(x - eta, 0),
    lambda mean, eta, share: eta + mean / share,
    lambda place, low, top: low + place * (top - low),
)


def pilot_of(key: Array, kept: Array) -> Array:
    """A random tenth of the kept units, and at least one. Padding does not change it."""
    draws = jnp.where(kept, jax.random.uniform(key, kept.shape, jnp.float32), 1)
    return kept & ((draws < _PILOT_SHARE) | (draws == jnp.min(draws)))


def thinned(key: Array, counts: np.ndarray) -> np.ndarray:
    """The same as `pilot_of`, of losses that were only counted: how many of each count it takes."""
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return generator.binomial(counts, _PILOT_SHARE).astype(float)


def _pick(dual: Dual, pilot: Points, top: Array, n: Array, level: Array, log_delta: Array) -> Array:
    """The parameter with the least bound, as the pilot foresees that of n other losses."""
    top = jnp.where(top > 0, top, jnp.maximum(jnp.abs(pilot.origin), 1))
    x = jnp.append(jnp.where(pilot.counts > 0, pilot.offsets, 0), top)
    # Half a loss at the upper end stands in for the tail that so few losses miss.
    probs = jnp.append(pilot.counts, jnp.full_like(top, 0.5)) / (jnp.sum(pilot.counts) + 0.5)
    cost = -log_delta / jnp.maximum(n, -log_delta)

    def foreseen(place: Array) -> Array:
        parameter = dual.parameter(place, jnp.min(x), top)
        terms = dual.inner(x, parameter)
        mean = jnp.sum(probs * terms)
        room = jnp.maximum(terms[-1] - mean, jnp.finfo(x.dtype).tiny)
        variance = jnp.sum(probs * ((terms - mean) / room) ** 2)
        return dual.outer(mean + room * jnp.sqrt(cost * (variance + cost)), parameter, level)

    def zoom(_: Array, search: tuple[Array, Array]) -> tuple[Array, Array]:
        centre, reach = search
        places = jnp.clip(centre + reach * np.linspace(-1, 1, _GRID, dtype=x.dtype), 0, 1)
        return places[jnp.argmin(jax.vmap(foreseen)(places))], reach * (2 / (_GRID - 1))

    half = jnp.full_like(top, 0.5)
    return dual.parameter(lax.fori_loop(0, _ZOOMS, zoom, (half, half))[0], jnp.min(x), top)


def shifted_bound(
    dual: Dual,
    losses: Array,
    counts: Array,
    pilot_counts: Array,
    upper: Array,
    level: Array,
    log_delta: Array,
) -> Array:
    """The bound on a risk of 1-D losses. `pilot_counts` is the part of `counts` that picks."""
    pilot, rest = as_points(losses, pilot_counts), counts - pilot_counts
    top = upper - pilot.origin
    parameter = _pick(dual, pilot, top, jnp.sum(rest), level, log_delta)
    terms, most = (dual.inner(x, parameter) for x in (losses - pilot.origin, top))
    bound = dual.outer(mean_bound(terms, rest, most, log_delta), parameter, level)
    # A sum may cancel, so the allowance is that of its parts.
    size = jnp.abs(bound) + jnp.abs(dual.outer(jnp.zeros_like(top), parameter, level))
    return raised(pilot.origin + bound, jnp.abs(pilot.origin) + 2 * size, 2)
