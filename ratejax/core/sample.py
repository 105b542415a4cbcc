"""A weighted sample in the form that the solver reads."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# On CPU the fastest weighted sums add in sequence, so long rows would drift.
_LONGEST_DOT = 1200
_LONGEST_FUSED = 700
FARTHEST = 2.0**30  # in ranges of the sample: a loss of no weight is drawn in to here


class Sample(NamedTuple):
    """Losses in units of `scale`, with their summary, which carries no gradient."""

    values: Array  # (n,); an ignored example holds `low`
    probs: Array | None  # (n,), times `total`, so that a mask's add exactly; None if all are 1
    total: Array
    scale: Array  # a power of two near the range, so dividing by it is exact
    low: Array
    high: Array
    anchor: Array  # the mean is anchor + residual, which keeps the digits of offset data
    residual: Array
    low_limit: Array  # -log P(low): the largest divergence that a positive λ reaches
    high_limit: Array  # -log P(high): the same for a negative λ
    # The values, but an ignored example keeps its own: the slope in a weight of 0 depends on it.
    actual: Array | None = None

    def expect(self, terms: Array) -> Array:
        """The weighted mean of one term per example."""
        return _sum(terms, self.probs, fixed=False) / self.total

    def measure(self, terms: Array) -> Array:
        """The same as `expect`, and faster, for terms and weights that carry no gradient."""
        return _sum(terms, self.probs, fixed=True) / self.total

    def mean_above(self, value: Array) -> Array:
        """The mean minus `value`."""
        return (self.anchor - value) + self.residual


def _sum(terms: Array, weights: Array | None, fixed: bool) -> Array:
    """Σ terms·weights over one row, for weights that are not negative."""
    if len(terms) <= _LONGEST_DOT:
        return _short_sum(terms, weights, fixed)
    if weights is None:
        return jnp.sum(terms)
    # Under vmap XLA would make a dot product of a bare product, but not of one behind a select.
    return jnp.sum(jnp.where(weights < 0, jnp.nan, terms * weights))


@partial(jax.jit, static_argnums=2)
def _short_sum(terms: Array, weights: Array | None, fixed: bool) -> Array:
    weights = jnp.ones(len(terms), terms.dtype) if weights is None else weights
    # Accelerators would round a dot product's inputs to TF32 or bfloat16.
    cpu = _fused_dot if fixed and len(terms) <= _LONGEST_FUSED else jnp.dot
    return lax.platform_dependent(terms, weights, cpu=cpu, default=lambda t, w: jnp.sum(t * w))


def _fused_dot(terms: Array, weights: Array) -> Array:
    """XLA stores the terms of a plain sum, but adds them as it makes them if it reduces a pair."""
    terms *= weights
    bits = lax.bitcast_convert_type(terms, jnp.dtype(f"int{jnp.finfo(terms.dtype).bits}"))
    zeros = terms.dtype.type(0), bits.dtype.type(0)
    total, some = lax.reduce((terms, bits), zeros, lambda x, y: (x[0] + y[0], x[1] | y[1]), (0,))
    return jnp.where(some == 0, 0, total)


def divergence_limit(mass: Array, rest: Array) -> Array:
    """-log(mass / (mass + rest)), accurate also when `rest` is tiny."""
    return jnp.log1p(rest / mass)


def power_of_two(size: Array) -> Array:
    """The largest power of two up to `size`, or 1 for a size of zero."""
    info = jnp.finfo(size.dtype)
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"int{info.bits}"))
    power = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)
    return jnp.where(size > 0, jnp.clip(power, info.tiny, 1 / info.tiny), 1)


def steepest(dtype: DTypeLike) -> float:
    """What stands for an infinite slope. Being finite, it keeps 0·∞ out of other derivatives."""
    return float(jnp.finfo(dtype).tiny) ** -0.5


def _probabilities(weights: Array, finite: Array) -> tuple[Array, Array]:
    kept = weights != 0
    weights = jnp.where(kept | finite, jnp.where(weights < 0, jnp.nan, weights), 0)
    weights = weights / power_of_two(lax.stop_gradient(jnp.max(weights)))
    total = lax.stop_gradient(jnp.sum(weights))
    probs = weights * (total / jnp.sum(weights))  # the factor is 1, and keeps their sum constant
    # The floor keeps the largest ratio q/p, times its logarithm, inside the dtype's range.
    floor = jnp.finfo(weights.dtype).tiny * 2**20 * total
    return jnp.where(kept & (probs < floor), probs + floor, probs), total


def summarise(losses: Array, weights: Array | None) -> Sample:
    """The sample of 1-D losses. Its summary is NaN if they have no finite mean."""
    kept = None if weights is None else weights != 0
    fixed = lax.stop_gradient(losses)
    low = jnp.min(fixed, where=kept, initial=jnp.inf)
    high = jnp.max(fixed, where=kept, initial=-jnp.inf)
    scale = power_of_two(high - low)
    shrink = 1 / scale
    values = (losses if kept is None else jnp.where(kept, losses, low)) * shrink
    low, high = low * shrink, high * shrink
    probs, total, actual = None, jnp.asarray(len(losses), losses.dtype), values
    if weights is not None:
        finite = jnp.isfinite(fixed)
        probs, total = _probabilities(weights, finite)
        near = jnp.where(finite, jnp.clip(fixed * shrink, low - FARTHEST, high + FARTHEST), low)
        actual = jnp.where(weights != 0, values, near)

    x, p = lax.stop_gradient((values, probs))
    weighted = partial(_sum, weights=p, fixed=True)
    anchor = low + weighted(x - low) / total
    residual = weighted(x - anchor) / total

    def limit(edge: Array) -> Array:
        mass = weighted((x == edge).astype(x.dtype))
        if p is None and len(x) <= 2**24:  # counts are exact
            return divergence_limit(mass, total - mass)
        return divergence_limit(mass, weighted((x != edge).astype(x.dtype)))

    limits = limit(low), limit(high)
    return Sample(values, probs, total, scale, low, high, anchor, residual, *limits, actual)
