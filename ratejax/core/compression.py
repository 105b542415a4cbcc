"""Replace many losses by a few hundred weighted points that have the same tilts.

Losses are binned, and each bin becomes the two points that match its first four moments (Gauss
quadrature), so exp(-λx) is off by about (λ·width)⁴/1500 there. Two kinds of bin keep that error
under rounding for every λ:

- Around the mean, the width grows with the distance from it. This bounds the error relative to
  the variance, however narrow the bulk and however far an outlier.
- Toward an extreme that a tilt moves to, bins are even in the fourth root of the distance from it.
  Only a large λ sees them, and its error in the tilted mean falls as 1/λ. Ties with the extreme
  have a bin of their own, so saturation is exact.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ratejax.core.sample import Sample, divergence_limit

_SPACING = 0.16  # of the middle bins, in log distance from the mean
_END_BINS = 112
_END_SHARE = 0.8  # of the way from an extreme to the mean
_FINEST = 2.0**-10  # of that way: nearer to the mean than this, bins stop shrinking
_WEIGHTED_SKEW = 2**30  # beyond this ratio of the two ways, the middle bins stretch
_UNIT = 2.0**-30  # of the range: in this unit, cubes neither overflow nor vanish
_BLOCK = 2**16  # losses binned at a time, which stay in the cache


class Layout(NamedTuple):
    """How many bins lie in each stretch, from the minimum up. One more holds the mean."""

    low_end: int
    below: int
    above: int
    high_end: int
    spacing: float

    @property
    def bins(self) -> int:
        """The number of bins."""
        return self.low_end + self.below + 1 + self.above + self.high_end

    @property
    def size(self) -> int:
        """The number of points that they become."""
        return 2 * self.bins


def layout_for(n: int | None, dtype: DTypeLike, both_tails: bool) -> Layout:
    """The bins for n losses of equal weight, or for any sample if n is None."""
    # The error falls as the fourth power of the width.
    fineness = 1 if dtype == jnp.float32 else 16
    spacing, end = _SPACING / fineness, _END_BINS * fineness
    # With equal weights, one extreme is at most n times as far from the mean as the other.
    skew = n or _WEIGHTED_SKEW
    long, short = (math.ceil(math.log1p(x / _FINEST) / spacing) for x in (skew, 1 - _END_SHARE))
    return Layout(end, long if both_tails else short, long, end * both_tails, spacing)


def _rough_log(x: Array) -> Array:
    """log x within 0.006, read from the bits of x: enough to pick a bin, and far cheaper."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    log2 = (bits - (127 << 23)).astype(x.dtype) * 2.0**-23
    fraction = log2 - jnp.floor(log2)
    return (log2 + 0.346 * fraction * (1 - fraction)) * math.log(2)


class _Bins(NamedTuple):
    """A layout, stretched over one sample. Lengths are in units of its finest one."""

    layout: Layout
    depth: Array | float  # from the mean down to the minimum
    height: Array | float  # from the mean up to the maximum, if that end has bins
    spacing: Array | float

    def locate(self, distance: Array, from_low: Array, from_high: Array) -> Array:
        low_end, below, above, high_end, _ = self.layout

        def end(share: Array) -> Array:
            return jnp.ceil((low_end - 1) * jnp.sqrt(jnp.sqrt(share)))

        steps = jnp.copysign(_rough_log(1 + jnp.abs(distance)) * (1 / self.spacing), distance)
        index = jnp.clip(jnp.round(steps), -below, above) + (low_end + below)
        share = from_low * (1 / _END_SHARE / self.depth)
        index = jnp.where(share < 1, end(share), index)
        if high_end:
            share = from_high * (1 / _END_SHARE / self.height)
            index = jnp.where(share < 1, self.layout.bins - 1 - end(share), index)
        # XLA repeats cheap work for each use of its result, but stores what a square root returns.
        return (jnp.sqrt(jnp.where(index > 0, index * index, 0)) + 0.5).astype(jnp.int32)

    def centres_and_widths(self, dtype: jnp.dtype) -> tuple[Array, Array]:
        low_end, below, above, high_end, _ = self.layout
        root = np.maximum(np.arange(low_end) - 0.5, 0) / (low_end - 1)
        # Rows of distances and widths for the low end, padded to all bins.
        end = np.stack([1 - _END_SHARE * root**4, _END_SHARE * 4 * root**3 / (low_end - 1)])
        low = np.pad(end, ((0, 0), (0, self.layout.bins - low_end))).astype(dtype)
        high = low[:, ::-1] * bool(high_end)
        steps = np.pad(np.arange(-below, above + 1), (low_end, high_end)).astype(dtype)
        middle = np.pad(np.ones(below + 1 + above, dtype), (low_end, high_end))
        size = jnp.exp(np.abs(steps) * self.spacing)
        return (
            (size - 1) * np.sign(steps) - self.depth * low[0] + self.height * high[0],
            size * middle * self.spacing + self.depth * low[1] + self.height * high[1],
        )


def _moments(sample: Sample, bins: _Bins, centres: Array, finest: Array) -> Array:
    """Each bin's weight and first three moments about its centre, in units of `_UNIT`."""
    n, count = sample.values.shape[0], bins.layout.bins
    blocks = -(-n // _BLOCK)
    block = -(-n // blocks)
    # Adding one number many times drifts, so each run of losses fills a histogram of its own.
    # Counts add exactly, which allows longer runs than weights do.
    run = (2048 if sample.probs is None else 256) if centres.dtype == jnp.float32 else 2**15
    runs = -(-block // run)
    rows = count * runs
    position = jnp.arange(block, dtype=jnp.int32)
    power = jnp.arange(4)[None]

    def histogram(number: Array | int) -> Array:
        start = jnp.minimum(number * block, n - block)
        values = lax.dynamic_slice_in_dim(sample.values, start, block)
        lengths = -sample.mean_above(values), values - sample.low, sample.high - values
        distance, from_low, from_high = (length * (1 / finest) for length in lengths)
        row = bins.locate(distance, from_low, from_high) + count * lax.div(position, jnp.int32(run))
        centre = (
            jnp.tile(centres * (1 / _UNIT), runs)
            .at[row]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
        )
        shift = (lengths[0] * (1 / _UNIT) - centre)[:, None]
        terms = jnp.where(power % 2 == 1, shift, 1) * jnp.where(power > 1, shift * shift, 1)
        if sample.probs is not None:
            terms *= lax.dynamic_slice_in_dim(sample.probs, start, block)[:, None]
        if blocks * block > n:  # the last block overlaps the one before it
            row = jnp.where(start + position < number * block, rows, row)
        sums = jnp.zeros((rows, 4), terms.dtype).at[row].add(terms, wrap_negative_indices=False)
        return sums.reshape(-1, count * 4).sum(0)

    sums = histogram(0) if blocks == 1 else lax.map(histogram, jnp.arange(blocks)).sum(0)
    return sums.reshape(count, 4).T


def compress(sample: Sample, layout: Layout) -> Sample:
    """A short sample of distances from the mean, for positive λ or for both signs."""
    both_tails = layout.high_end > 0
    depth, height = sample.mean_above(sample.low), -sample.mean_above(sample.high)
    way = jnp.minimum(depth, height) if both_tails else depth
    finest = jnp.maximum(_FINEST * way, jnp.finfo(way.dtype).tiny)
    spacing = layout.spacing
    if sample.probs is not None:
        spacing = jnp.maximum(
            spacing, jnp.log(1 + jnp.maximum(depth, height) / finest) / layout.above
        )
    ways = (depth / finest, height / finest) if both_tails else (1 / _FINEST, 0.0)
    bins = _Bins(layout, *ways, spacing)
    centres, widths = (finest * lengths for lengths in bins.centres_and_widths(way.dtype))
    mass, *moments = _moments(sample, bins, centres, finest)
    per_mass = 1 / jnp.where(mass > 0, mass, 1)
    first, second, third = (moment * per_mass for moment in moments)

    variance = jnp.maximum(second - first**2, 0)
    lean = (third - first * (3 * variance + first**2)) / (2 * jnp.where(variance > 0, variance, 1))
    lean = jnp.clip(lean, -widths / _UNIT, widths / _UNIT)  # for ties it is all rounding
    reach = jnp.sqrt(variance + lean**2)
    side = np.array([[-1], [1]], mass.dtype)
    values = centres[None] + _UNIT * ((first + lean)[None] + side * reach[None])
    balance = jnp.clip(lean / jnp.where(reach > 0, reach, 1), -1, 1)
    probs = (1 - balance[None] * side) * mass[None] / 2

    def limit(edge: int) -> Array:
        others = (np.arange(layout.bins) != edge).astype(mass.dtype)
        return divergence_limit(mass[edge], jnp.sum(mass * others))

    zero = sample.residual * 0  # keeps a NaN
    return Sample(
        jnp.clip(values, -depth, height if both_tails else None).ravel(),
        probs.ravel(),
        sample.total,
        sample.scale,
        -depth,
        height,
        zero,
        zero,
        limit(0),
        limit(layout.bins - 1) if both_tails else sample.high_limit,
    )
