"""A weighted quantile by counting, with no sort: secant steps inside a bracket."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.core.sample import Sample


class _Search(NamedTuple):
    low: Array  # the quantile lies from `low` to `high`
    high: Array
    guess: Array
    last: Array  # the guess before
    last_miss: Array  # how far its weight above was from the share, in log odds
    stalls: Array


def _mirrored(bits: Array) -> Array:
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)


def _rank(x: Array) -> Array:
    """A float's place among all floats."""
    return _mirrored(lax.bitcast_convert_type(x, jnp.dtype(f"int{jnp.finfo(x.dtype).bits}")))


def _halfway(low: Array, high: Array) -> Array:
    """The middle of the floats from `low` to `high`, so that halving ends whatever their scale."""
    return lax.bitcast_convert_type(_mirrored((_rank(low) >> 1) + (_rank(high) >> 1)), low.dtype)


def _split(sample: Sample, guess: Array) -> tuple[Array, Array, Array]:
    """The weight above a guess, the last value up to it, and the first one after it."""
    over, ranks = sample.values > guess, _rank(sample.values)
    most = ranks.dtype.type(jnp.iinfo(ranks.dtype).max)
    # In integers, unlike in floats, XLA takes all three in one vectorized pass.
    count, *nearest = lax.reduce(
        (over.astype(jnp.int32), jnp.where(over, -most, ranks), jnp.where(over, ranks, most)),
        (np.int32(0), -most, most),
        lambda x, y: (x[0] + y[0], lax.max(x[1], y[1]), lax.min(x[2], y[2])),
        (0,),
    )
    before, after = (lax.bitcast_convert_type(_mirrored(x), guess.dtype) for x in nearest)
    if sample.probs is None:
        return count.astype(guess.dtype) / sample.total, before, after
    return sample.measure(over.astype(guess.dtype)), before, after


def quantile(sample: Sample, share: Array, rough: bool = False) -> Array:
    """The least value that at most `share` of the weight exceeds.

    A `rough` one is only so near that CVaR, which is stationary there, is exact to rounding.
    """
    eps, step = jnp.finfo(share.dtype).eps, 1 / len(sample.values)

    def miss_of(above: Array) -> Array:
        odds = [(mass + step) / (1 + step - mass) for mass in (above, share)]
        return jnp.log(odds[0] / odds[1])

    def narrow(search: _Search) -> _Search:
        guess = search.guess
        above, before, after = _split(sample, guess)
        rises, miss = above > share, miss_of(above)
        stalled = ~(jnp.abs(miss) < 0.7 * jnp.abs(search.last_miss))
        near = jnp.abs(above - share) <= 1.5 * step
        edge = jnp.where(rises, after, before)  # crosses gaps, and ends on a value of the sample
        low, high = jnp.where(rises, edge, search.low), jnp.where(rises, search.high, edge)
        if rough:
            size = jnp.abs(jnp.clip(0, low, high))
            done = jnp.abs(above - share) * (high - low) <= 4 * eps * share * size
            low, high = jnp.where(done, edge, low), jnp.where(done, edge, high)

        stalls = search.stalls + stalled.astype(jnp.int32)
        ahead = guess - miss * (guess - search.last) / (miss - search.last_miss)
        # Near the end, try whether the value just found is the quantile.
        ahead = jnp.where(near, jnp.where(rises, low, jnp.nextafter(high, low)), ahead)
        trusted = (ahead >= low) & (ahead < high) & ~(stalled & (stalls % 2 == 0))
        ahead = jnp.where(trusted, ahead, _halfway(low, high))
        ahead = jnp.where((ahead > low) & (ahead < high), ahead, low)
        return _Search(low, high, ahead, guess, miss, stalls)

    # Under shard_map a loop's carry must vary over devices from the start. NaN ends it at once.
    zero = sample.anchor * share * 0
    low, high = sample.low + zero, sample.high + zero
    first = jnp.where(sample.anchor < high, sample.anchor, low)
    start = _Search(low, high, first, high, miss_of(zero), zero.astype(jnp.int32))
    return lax.while_loop(lambda search: search.low < search.high, narrow, start).high
