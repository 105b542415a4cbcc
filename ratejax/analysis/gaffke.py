"""Gaffke's upper bound on a mean, computed without sampling.

The bound is the t at which P(t) = P(Σ Dz > t) falls to δ, where z is the losses with their upper
end appended and D is uniform on the simplex. P(t) is also the chance that Σ E·(z - t) > 0 for
independent exponentials E. That sum has the cumulant function K(u) = -Σ log(1 - u·(z - t)), so P(t)
is the integral of exp(K(u))/(2πi·u) along a path that crosses the real axis between the poles.

The path taken is that of steepest descent from the saddle. On it the integrand is real and falls as
exp(-τ²/2) for every sample, so a few terms of one sign give P(t) to rounding, however small it is.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.analysis.rounding import first_true, raised
from ratejax.core.compression import compress, layout_for
from ratejax.core.sample import power_of_two, summarise

_MOST_STEPS = 50
_LARGEST_DELTA = 0.999  # nearer to 1, rounding hides the slope of P


class _Rule(NamedTuple):
    """The trapezoid rule along the path."""

    spacing: float
    nodes: int
    newton_steps: int  # that find each node from the one before
    error: float  # more than the rule, compression and rounding together take from log P


_RULES = {32: _Rule(0.4, 21, 3, 8e-6), 64: _Rule(0.2, 60, 4, 1e-10)}


class Points(NamedTuple):
    """A short sample: the losses are `origin` + `offsets`, and their mean is near `origin`."""

    origin: Array
    offsets: Array
    counts: Array


def as_points(losses: Array, counts: Array) -> Points:
    """1-D losses with their counts. Many are compressed, which moves no bound beyond rounding."""
    sample, n = summarise(losses, counts), jnp.sum(counts)
    layout = layout_for(None, losses.dtype, both_tails=True)
    offsets = sample.values - sample.anchor
    if len(losses) > layout.size:
        unit = power_of_two(n)  # in this unit, unlike as probabilities, counts add exactly
        short = compress(sample._replace(probs=counts / unit), layout)
        assert short.probs is not None
        offsets, counts = short.values + sample.residual, short.probs * unit
    points = sample.anchor * sample.scale, offsets * sample.scale, counts
    return Points(*(jnp.where(n > 0, field, 0) for field in points))


def _path(x: Array, counts: Array, rule: _Rule) -> tuple[Array, Array]:
    """At each node, the v above the real axis where ψ(v) = -Σ log(1 - v·x) is -τ²/2, and its miss.

    There is only one. Newton's method finds it on log ψ against log v, which is nearly a line.
    """
    steps = rule.newton_steps
    depths = np.repeat((rule.spacing * np.arange(1, rule.nodes + 1)) ** 2 / 2, steps)

    def advance(state: tuple[Array, ...], depth: Array) -> tuple[tuple[Array, ...], Array]:
        v, psi, slope = state
        v *= jnp.exp(jnp.log(-depth.astype(psi.dtype) / psi) * psi / slope)
        real, imaginary = v.real * x, v.imag * x
        square = real**2 + imaginary**2
        weights = counts / ((1 - real) ** 2 + imaginary**2)
        psi = lax.complex(
            -jnp.sum(counts * jnp.log1p(square - 2 * real)) / 2,
            jnp.sum(counts * jnp.arctan2(imaginary, 1 - real)),
        )
        slope = lax.complex(jnp.sum(weights * (real - square)), jnp.sum(weights * imaginary))
        miss = psi + depth.astype(psi.dtype)
        return (v, psi, slope), jnp.stack([v * (1 - miss / slope), miss])

    v = lax.complex(jnp.zeros((), x.dtype), lax.rsqrt(jnp.sum(counts * x**2)))
    start = v, jnp.full_like(v, -0.5), jnp.full_like(v, -1)  # as if ψ were its parabola
    found = lax.scan(advance, start, jnp.asarray(depths, x.dtype))[1][steps - 1 :: steps]
    return found[:, 0], jnp.abs(found[:, 1])


def _tail(y: Array, counts: Array, rule: _Rule) -> tuple[Array, Array, Array]:
    """log P, P over its density, and the size that sets its rounding, for y = (z - t)/(top - t)."""

    def past_saddle(u: Array) -> Array:
        return jnp.sum(counts * (u * y) / (1 - u * y)) >= 1

    u = first_true(past_saddle, jnp.zeros_like(y[0]))
    x, n = u * y / (1 - u * y), jnp.sum(counts)
    # The path is u·(1 + v), on which the pole 1/u is one more factor, with x = -1.
    v, miss = _path(jnp.append(x, -jnp.ones_like(u)), jnp.append(counts, jnp.ones_like(u)), rule)
    tau = rule.spacing * np.arange(1, rule.nodes + 1)
    weights = (tau * np.exp(-(tau**2) / 2) * rule.spacing / math.pi).astype(y.dtype)
    mass, density = jnp.sum(weights * v.imag), jnp.sum(weights * v.imag * (1 + v.real))
    spread = jnp.sum(counts * jnp.abs(x))
    noise = 8 * jnp.finfo(y.dtype).eps * spread
    on_path = jnp.sum(weights * v.imag * miss) <= (math.sqrt(rule.error) + noise) * mass
    log_tail = jnp.log(mass) - jnp.sum(counts * jnp.log1p(-u * y))
    reach = mass / (density * (n - 1) * u)
    return jnp.where(on_path, log_tail, jnp.nan), reach, spread * jnp.maximum(reach, 1 / (u * n))


def _quantile(offsets: Array, counts: Array, top: Array, log_delta: Array) -> Array:
    """The bound of losses that are at most `top`, measured from somewhere near their mean.

    The nth root of P is concave, by the Brunn–Minkowski inequality. So Newton's method on it always
    lands above the bound, from either side. A search that fails returns `top`.
    """
    info = jnp.finfo(offsets.dtype)
    rule, n = _RULES[info.bits], jnp.sum(counts)
    target = jnp.minimum(log_delta, math.log(_LARGEST_DELTA)) - rule.error
    z = jnp.append(jnp.where(counts > 0, jnp.minimum(offsets, top), top), top)
    counts = jnp.append(counts, jnp.ones_like(top))
    mean = jnp.sum(z * (counts / (n + 1)))
    room = top - mean
    deviation = room * jnp.sqrt(jnp.sum(counts * ((z - mean) / room) ** 2)) / (n + 1.5)
    start = mean + jnp.minimum(deviation * jnp.sqrt(-1.3 * target), room * 0.9)

    def advance(search: tuple[Array, ...]) -> tuple[Array, ...]:
        t, best, _, steps = search
        gap = top - t
        log_tail, reach, size = _tail((z - t) / gap, counts, rule)
        miss = log_tail - target
        step = -n * jnp.expm1(-miss / n) * reach * gap
        allowance = raised(jnp.zeros_like(t), size * gap + jnp.abs(t), 8)
        close = (jnp.abs(miss) <= math.sqrt(info.eps)) | (jnp.abs(step) <= allowance)
        best = jnp.where(close, jnp.minimum(t + step + allowance, top), best)
        lost = jnp.isnan(step) | (gap <= allowance)
        return jnp.minimum(t + step, top - gap / 8), best, close | lost, steps + 1

    def unfinished(search: tuple[Array, ...]) -> Array:
        return ~search[2] & (search[3] < _MOST_STEPS)

    search = start, jnp.full_like(start, top), ~(start < top), jnp.zeros_like(start, jnp.int32)
    return lax.while_loop(unfinished, advance, search)[1]


def mean_bound(losses: Array, counts: Array, upper: Array, log_delta: Array) -> Array:
    """Gaffke's bound of 1-D losses with their counts. Rounding may carry it past `upper`."""
    origin, offsets, counts = as_points(losses, counts)
    offset = _quantile(offsets, counts, upper - origin, log_delta)
    return raised(origin + offset, jnp.abs(origin) + jnp.abs(offset), 2)
