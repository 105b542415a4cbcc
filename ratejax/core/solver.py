"""The one solver: tilt a sample by q ∝ p·exp(-λx) until λ, a or s has a given value.

Every sum is taken about the tilt's own centre, where log(q/p) = λ·(pivot - x + offset). Its terms
then share one sign, so nothing cancels at any λ. Nothing here is differentiated: see `derivatives`.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ratejax.core.exponentials import LOWEST_EXPONENT, remainders
from ratejax.core.sample import Sample

Given = Literal["lam", "a", "s"]

_MOST_STEPS = 100
_HINT_ERROR = 64  # how far a hint's centre may be off, in roundings of its a


class Solution(NamedTuple):
    """A tilt in the sample's units. A saturated one has an infinite λ and its edge as pivot."""

    lam: Array
    cgf: Array
    a: Array
    s: Array
    pivot: Array
    offset: Array
    risk: Array  # L - J/λ if λ was given, else the tilted mean L - a; formed without L
    converged: Array


class _Search(NamedTuple):
    guess: Solution
    room_down: Array  # the root's bracket, as distances from the guess in log λ
    room_up: Array
    steps: Array


def _edge(sample: Sample, given: Given, lam: Array) -> tuple[Array, Array, Array | int]:
    """The extreme that a tilt moves toward, the divergence there, and the sign of λ."""
    if given != "lam":
        return sample.low, sample.low_limit, 1
    down = lam >= 0
    return (
        jnp.where(down, sample.low, sample.high),
        jnp.where(down, sample.low_limit, sample.high_limit),
        jnp.where(down, 1, -1).astype(lam.dtype),
    )


def _centre(
    sample: Sample,
    given: Given,
    lam: Array,
    pivot: Array | None = None,
    offset: Array | None = None,
) -> tuple[Array, Array]:
    """A pivot and offset from which no ratio q/p overflows, and not all of them vanish.

    The true centre L - J/λ has two bounds that need no pass. An estimate of it is used instead
    where it is tighter; it must err toward the mean, as they do.
    """
    edge, limit, sign = _edge(sample, given, lam)
    if pivot is None:
        pivot = jnp.where(lam * sample.mean_above(edge) > limit, edge, sample.anchor)
    bound = jnp.minimum(sign * sample.mean_above(pivot), sign * (edge - pivot + limit / lam))
    return pivot, sign * (bound if offset is None else jnp.minimum(bound, sign * offset))


class _Pass(NamedTuple):
    """What one pass over the sample tells about the tilt at one λ."""

    lam: Array
    pivot: Array
    offset: Array
    cgf: Array
    s: Array
    slope: Array  # ds/d(log λ), which is the tilt's variance of log(q/p)
    skew: Array  # the third central moment over that variance, to a digit or two
    centred: Array  # whether the pass was made near enough to the centre for `s` to be exact
    noise: Array  # what being off centre may have added to `s`

    @property
    def a(self) -> Array:
        return (self.cgf + self.s) / self.lam


def _evaluate(sample: Sample, given: Given, guess: Solution, rough: bool) -> _Pass:
    lam = guess.lam
    # A dual is exact from any safe centre. Only λ's last digits need a close one.
    pivot, offset = _centre(sample, given, lam) if rough else (guess.pivot, guess.offset)
    z = lam * ((pivot - sample.values) + offset)
    floored = jnp.maximum(z, LOWEST_EXPONENT)
    expm1, convex, entropy = remainders(z)
    entropy = sample.measure(entropy)
    squares = jnp.exp(floored) * floored**2
    square, cube = sample.measure(squares), sample.measure(squares * floored)

    # The mean of z is known. While it is small, leaving it out of the sum keeps J's digits.
    deficit = lam * (sample.mean_above(pivot) - offset)
    gentle = deficit < 0.5
    excess = sample.measure(jnp.where(gentle, convex, expm1)) - jnp.where(gentle, deficit, 0)
    cgf = deficit + jnp.log1p(excess)
    if not rough:  # an outlier can make J dwarf s, and J's rounding would then shift the centre
        excess = jnp.where(deficit <= 4 * entropy, excess, sample.measure(expm1))

    error = jnp.log1p(excess)
    tilted_z = (entropy + excess) / (1 + excess)
    s = tilted_z - error
    slope = square / (1 + excess) - tilted_z**2
    skew = (cube / (1 + excess) - tilted_z**3) / slope - 3 * tilted_z
    skew = jnp.where(jnp.abs(skew) < 100, skew, 0)  # near saturation it is all rounding
    noise = 8 * jnp.finfo(lam.dtype).eps * (jnp.abs(tilted_z) + jnp.abs(error))
    centred = jnp.asarray(rough or jnp.abs(error) <= jnp.minimum(4 * s, 1))
    return _Pass(lam, pivot, offset - error / lam, cgf, s, slope, skew, centred, noise)


def _halley_step(value: Array, target: Array, limit: Array, slope: Array, growth: Array) -> Array:
    """The size of a step in log λ on log(-log(1 - value/limit)), nearly linear at both ends.

    `slope` is the value's derivative in log λ, and `growth` that of the slope's logarithm.
    """
    here, there = jnp.log1p(-value / limit), jnp.log1p(-target / limit)
    miss, reach = jnp.log(there / here), -here * (limit - value) / slope
    bend = miss * (growth * reach - here - 1) / 2
    step = jnp.abs(miss) * reach / jnp.clip(1 + bend, 0.5, 2)
    return jnp.where(step >= 0, step, jnp.inf)  # rounding can put value or slope out of range


def _choose_step(
    sample: Sample, given: Given, target: Array, rough: bool, seen: _Pass, search: _Search
) -> tuple[Array, Array]:
    """The next step in log λ, and whether it is the last."""
    info = jnp.finfo(target.dtype)
    # Work in divergences: a change in a is worth λ times as much in s.
    value, worth = (seen.s, 1) if given == "s" else (seen.a, seen.lam)
    dual = seen.cgf + seen.s if given == "s" else seen.s
    miss = (target - value) * worth
    growth = seen.skew + (2 if given == "s" else 1)
    step = _halley_step(value, target, _limit(sample, given), seen.slope / worth, growth)
    room = jnp.where(miss > 0, search.room_up, search.room_down)

    # The last step is integrated, not evaluated: the dual's error is its fourth power.
    tolerance = 2 * info.eps**0.25 if rough else info.eps**0.5
    done = (step <= tolerance) & (jnp.abs(miss) <= 4 * tolerance * dual)
    # Near saturation rounding may hide the root, or leave none.
    done |= (jnp.abs(miss) <= 4 * info.eps * target * worth) | (room <= max(tolerance**3, info.eps))
    done |= (miss > 0) & (seen.lam > info.max / 1e6)
    if rough and given == "s":
        done |= (miss > 0) & (miss <= info.eps * dual)
    done &= seen.centred

    slow = (search.steps > 8) & (search.steps % 2 == 1)
    step = jnp.where((step >= room) | (slow & ~done), room / 2, step)
    reach = jnp.where(done, tolerance, jnp.minimum(3 + search.steps, 8).astype(step.dtype))
    trusted = seen.centred | (jnp.abs(miss) > seen.noise)
    return jnp.where(trusted, jnp.copysign(jnp.minimum(step, reach), miss), 0), done


def _extrapolate(
    sample: Sample, given: Given, target: Array, seen: _Pass, step: Array, done: Array
) -> Solution:
    """The tilt one step on, taking the step to have reached the target."""
    lam = seen.lam * jnp.exp(step)
    middle = seen.lam * (1 + step / 2 + step**2 * (3 + seen.skew) / 12)  # Δs/Δa over the step
    to_mean = seen.offset - seen.s / seen.lam  # from the pivot to the tilted mean
    target += jnp.zeros_like(lam)  # under shard_map, it now varies over devices as the rest do
    if given == "lam":
        a, s, risk = seen.a, seen.s, seen.offset
    elif given == "s":
        gain = (target - seen.s) / middle
        a, s, risk = seen.a + gain, target, to_mean - gain
    else:
        gain = target - seen.a
        a, s, risk = target, seen.s + gain * middle, to_mean - gain
    cgf = seen.cgf + (lam - seen.lam) * (seen.a + a) / 2
    # The centre is concave in 1/λ, so its tangent errs toward the mean.
    pivot = jnp.clip(seen.pivot + to_mean, sample.low, sample.high)
    centre = _centre(sample, given, lam, pivot, (seen.pivot - pivot) + to_mean + seen.s / lam)
    return Solution(lam, cgf, a, s, *centre, seen.pivot + risk, done)


def _limit(sample: Sample, given: Given) -> Array:
    """The value of a or s at saturation."""
    return sample.low_limit if given == "s" else sample.mean_above(sample.low)


def _select(condition: Array, chosen: Solution, other: Solution) -> Solution:
    return Solution(*(jnp.where(condition, x, y) for x, y in zip(chosen, other, strict=True)))


def _start_at(
    sample: Sample, given: Given, guess: Solution, lam: Array, *centre: Array
) -> Solution:
    """Point an unconverged guess at `lam`, from a pivot and an offset if they are known."""
    pivot, offset = _centre(sample, given, lam, *centre)
    return _select(guess.converged, guess, guess._replace(lam=lam, pivot=pivot, offset=offset))


def _first_guess(sample: Sample, given: Given, target: Array) -> Solution:
    """The Gaussian tilt, or the saturated one. Either is marked converged where it is exact."""
    eps = jnp.finfo(target.dtype).eps
    depths = sample.mean_above(sample.values)
    variance = sample.measure(depths**2)
    if given == "lam":
        lam, saturated = target, jnp.isinf(target)
    elif given == "s":
        lam, saturated = jnp.sqrt(2 * target / variance), target >= sample.low_limit
    else:
        lam = jnp.maximum(target, 0) / variance
        saturated = jnp.maximum(target, 0) >= _limit(sample, given) * (1 - 4 * eps)

    a = lam * variance
    offset = sample.residual - a / 2
    risk = sample.anchor + (offset if given == "lam" else sample.residual - a)
    # Invalid input counts as settled, so that it is never searched.
    settled = ~(jnp.abs(lam) > eps) | ~(variance > 0)
    guess = Solution(lam, lam * a / 2, a, lam * a / 2, sample.anchor, offset, risk, settled)
    if given == "s":
        # Toward a long tail the extreme alone reaches s sooner, at about this λ.
        odds = target * jnp.exp(sample.low_limit)
        reach = jnp.log(1 + 2 * jnp.sqrt(odds) + odds / 8)
        sooner = jnp.maximum(reach, 1) / sample.mean_above(sample.low)
        # Away from one it takes longer, about as for a gamma distribution of the same skew.
        lean = jnp.maximum(-lam * sample.measure(depths**3) / (3 * variance), 0)
        lam = jnp.where(sooner < lam, sooner, lam * jnp.exp(jnp.minimum(lean + lean**2 / 4, 4)))
    guess = _start_at(sample, given, guess, lam)

    lam = target if given == "lam" else jnp.full_like(target, jnp.inf)
    edge, limit, _ = _edge(sample, given, lam)
    a = sample.mean_above(edge)
    cgf = jnp.where(a == 0, a, jnp.inf)
    end = Solution(lam, cgf, a, limit, edge, jnp.zeros_like(a), edge, saturated)
    return _select(saturated, end, guess)


def solve(
    sample: Sample, given: Given, target: Array, rough: bool = False, hint: Solution | None = None
) -> Solution:
    """The tilt at which the `given` quantity equals `target`.

    A `rough` solution has an exact dual (J for a given λ, a for s, s for a) and an approximate λ.
    The search starts at a `hint`, if there is one; a hint marked converged is returned as it is.
    """
    guess = _first_guess(sample, given, target)
    if hint is not None:
        margin = _HINT_ERROR * jnp.finfo(target.dtype).eps * hint.a
        # A hint's pivot is only as exact as the mean. Far from the centre, it would cost digits.
        edge, limit, sign = _edge(sample, given, hint.lam)
        pivot = sign * jnp.clip(sign * hint.pivot, sign * edge, sign * (edge + limit / hint.lam))
        offset = hint.offset + margin + (hint.pivot - pivot)
        warm = _start_at(sample, given, guess, hint.lam, pivot, offset)
        guess = _select(hint.converged, hint, _select(jnp.isfinite(hint.lam), warm, guess))

    if given == "lam":
        # A closed form: one pass finds the centre, and one from there the last digits.
        for _ in range(1 if rough else 2):
            seen = _evaluate(sample, given, guess, rough)
            tilt = _extrapolate(sample, given, target, seen, jnp.zeros_like(target), seen.centred)
            guess = _select(guess.converged, guess, tilt)
        return guess._replace(converged=jnp.ones_like(guess.converged))

    def advance(search: _Search) -> _Search:
        seen = _evaluate(sample, given, search.guess, rough)
        step, done = _choose_step(sample, given, target, rough, seen, search)
        return _Search(
            _extrapolate(sample, given, target, seen, step, done),
            jnp.where(step > 0, 0, search.room_down) + step,
            jnp.where(step < 0, 0, search.room_up) - step,
            search.steps + 1,
        )

    def unfinished(search: _Search) -> Array:
        return ~search.guess.converged & (search.steps < _MOST_STEPS)

    # Under shard_map a loop's carry must vary over devices from the start, as the guess does.
    room = jnp.full_like(guess.lam, jnp.inf)
    search = _Search(guess, room, room, jnp.zeros_like(guess.lam, jnp.int32))
    return lax.while_loop(unfinished, advance, search).guess
