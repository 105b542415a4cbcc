"""A weighted sample in the form that the solver reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# On CPU a dot product is the fastest weighted sum, but it adds in sequence: long rows drift.
_LONGEST_DOT = 1200
FARTHEST = 2.0**30  # in ranges of the sample: a loss of no weight is drawn in to here


class Sample(NamedTuple):
    """Losses in units of `scale`, with their summary, which carries no gradient."""

    values: Array  # (n,); an ignored example holds `low`
    probs: Array | None  # (n,), summing to 1; None if all are equal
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
        return _expect(terms, self.probs)

    def mean_above(self, value: Array) -> Array:
        """The mean minus `value`."""
        return (self.anchor - value) + self.residual


def _expect(terms: Array, probs: Array | None) -> Array:
    n = terms.shape[0]
    if n > _LONGEST_DOT:
        return jnp.sum(terms) / n if probs is None else jnp.sum(terms * probs)
    return _short_sum(terms, jnp.full(n, 1 / n, terms.dtype) if probs is None else probs)


@jax.jit
def _short_sum(terms: Array, probs: Array) -> Array:
    # Accelerators would round a product's inputs to TF32 or bfloat16.
    return lax.platform_dependent(terms, probs, cpu=jnp.dot, default=lambda t, p: jnp.sum(t * p))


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


def _probabilities(weights: Array, finite: Array) -> Array:
    kept = weights != 0
    weights = jnp.where(kept | finite, jnp.where(weights < 0, jnp.nan, weights), 0)
    weights = weights / power_of_two(lax.stop_gradient(jnp.max(weights)))
    probs = weights / jnp.sum(weights)
    # The floor keeps the largest ratio q/p, times its logarithm, inside the dtype's range.
    floor = jnp.finfo(weights.dtype).tiny * 2**20
    return jnp.where(kept & (probs < floor), probs + floor, probs)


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
    probs, actual = None, values
    if weights is not None:
        finite = jnp.isfinite(fixed)
        probs = _probabilities(weights, finite)
        near = jnp.where(finite, jnp.clip(fixed * shrink, low - FARTHEST, high + FARTHEST), low)
        actual = jnp.where(weights != 0, values, near)

    x, p = lax.stop_gradient((values, probs))
    anchor = low + _expect(x - low, p)
    residual = _expect(x - anchor, p)
    low_limit, high_limit = (
        divergence_limit(*(_expect(side.astype(x.dtype), p) for side in (x == edge, x != edge)))
        for edge in (low, high)
    )
    return Sample(values, probs, scale, low, high, anchor, residual, low_limit, high_limit, actual)
