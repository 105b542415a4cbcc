"""A weighted quantile by counting, with no sort: secant steps inside a bracket."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ratejax.core.sample import Sample


class _Search(NamedTuple):
    low: Array  # the quantile lies from `low` to `high`
    high: Array
    guess: Array
    last: Array  # the guess before
    last_miss: Array  # how far its weight above was from the share, in log odds
    stalls: Array


def _halfway(low: Array, high: Array) -> Array:
    """The middle of the floats from `low` to `high`, so that halving ends whatever their scale."""
    integer = jnp.dtype(f"int{jnp.finfo(low.dtype).bits}")

    def mirrored(bits: Array) -> Array:
        return jnp.where(bits < 0, jnp.iinfo(integer).min - bits, bits)

    low_rank, high_rank = (mirrored(lax.bitcast_convert_type(x, integer)) for x in (low, high))
    return lax.bitcast_convert_type(mirrored((low_rank >> 1) + (high_rank >> 1)), low.dtype)


def quantile(sample: Sample, share: Array, rough: bool = False) -> Array:
    """The least value that at most `share` of the weight exceeds.

    A `rough` one is only so near that CVaR, which is stationary there, is exact to rounding.
    """
    x, eps = sample.values, jnp.finfo(share.dtype).eps
    step = 1 / len(x)

    def miss_of(above: Array) -> Array:
        odds = [(mass + step) / (1 + step - mass) for mass in (above, share)]
        return jnp.log(odds[0] / odds[1])

    def narrow(search: _Search) -> _Search:
        guess = search.guess
        above = sample.expect((x > guess).astype(x.dtype))
        rises, miss = above > share, miss_of(above)
        stalled = ~(jnp.abs(miss) < 0.7 * jnp.abs(search.last_miss))

        def next_value() -> Array:
            """This second pass crosses gaps, and ends the search on a value of the sample."""
            sign = jnp.where(rises, 1, -1).astype(x.dtype)
            return sign * jnp.min(jnp.where((x > guess) == rises, sign * x, jnp.inf))

        near = jnp.abs(above - share) <= 1.5 * step
        edge = lax.cond(stalled | near | (guess == search.low), next_value, lambda: guess)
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
