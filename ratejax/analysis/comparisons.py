"""Whether two models differ beyond chance: on average, in the upper tail, or in smoothness."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from ratejax.analysis import influence, intervals
from ratejax.analysis.bands import check_level
from ratejax.analysis.bounds import TIE, Losses
from ratejax.analysis.held_out import held_out_pair
from ratejax.analysis.influence import Curve, Influence
from ratejax.analysis.intervals import REASONS, Doubt
from ratejax.analysis.smoothness import DIVERGENCES

WITHIN_CHANCE = "the difference is within chance"


class Difference(NamedTuple):
    """One model's value less another's. Past a heavy tail, the end away from 0 is None."""

    difference: float
    low: float | None
    high: float | None
    verdict: Literal["lower", "higher", "cannot tell"]
    reason: str
    error: float

    def reversed(self) -> Difference:
        """The other model's value less this one's."""
        low, high = (None if x is None else 0 - x for x in (self.high, self.low))
        verdict: Any = {"lower": "higher", "higher": "lower"}.get(self.verdict, self.verdict)
        return self._replace(difference=0 - self.difference, low=low, high=high, verdict=verdict)


def _reaches(gaps: np.ndarray, found: Influence, level: float) -> tuple[np.ndarray, ...]:
    """The reach toward 0, which decides a verdict; the reach away from it; the former's doubt."""
    reaches = intervals.reaches(found.spread, found.unseen, level, difference=True)
    near, far = np.where(gaps > 0, reaches, reaches[::-1])
    return near, far, np.maximum(found.doubt, Doubt.HEAVY_TAIL * np.isinf(near))


def differences(
    first: Curve, second: Curve, points: list[int], paired: bool, level: float
) -> Iterator[Difference]:
    """The differences of two `kl_dro` curves at some of their points."""
    found = first.influence.at(points).minus(second.influence.at(points), paired)
    gaps, errors = (first.estimate - second.estimate)[points], np.sqrt(found.spread.variance)
    reaches = _reaches(gaps, found, level)
    for point, *numbers in zip(points, gaps, errors, *reaches, strict=True):
        gap, error, near, far, doubt = (x.item() for x in numbers)
        # A heavy tail has no worst mean, however much heavier the other's is.
        if first.s[point] and (second if gap > 0 else first).heavy[point]:
            doubt = doubt or Doubt.HEAVY_TAIL
        # Rounding is no difference, and an example on which two models differ may yet come.
        if max(abs(gap), error) <= (tie := 1e-12 * abs(first.estimate[point])):
            doubt = doubt or Doubt.CONSTANT
        if doubt:
            yield Difference(gap, None, None, "cannot tell", REASONS[doubt], error)
            continue
        is_open = first.heavy[point] or second.heavy[point] or np.isinf(far)
        high = None if is_open else abs(gap) + far
        verdict, reason = (
            ("higher", "") if abs(gap) > near + tie else ("cannot tell", WITHIN_CHANCE)
        )
        rising = Difference(abs(gap), abs(gap) - near, high, verdict, reason, error)
        yield rising if gap > 0 else rising.reversed()


class _Verdict(NamedTuple):
    verdict: Literal["smoother", "rougher", "cannot tell"]
    beta: float
    s: float


class Comparison(_Verdict):
    """What two samples show of their models' smoothness, beyond chance: `(verdict, beta, s)`.

    Attributes:
        verdict: Whether the first model is "smoother" or "rougher", or "cannot tell".
        beta: Up to which deviation the verdict is supported; 0 for "cannot tell".
        s: The smoother model's rate there.
        reason: Why it cannot tell, in words; or "".
    """

    reason: str = ""


def smoother(first: Curve, second: Curve, paired: bool, level: float) -> Comparison:
    """Test inverse rates at each s in turn, up to the first doubt. That needs no correction."""
    gaps, ties = first.estimate - second.estimate, TIE * np.maximum(first.estimate, second.estimate)
    count, sign, reason = 0, np.sign(gaps[0]), ""
    for points in slice(1), slice(1, None):  # most pairs of a table stop at the first
        found = first.influence.at(points).minus(second.influence.at(points), paired)
        reach, _, doubt = _reaches(gaps[points], found, level)
        count += int(np.cumprod((sign * gaps[points] > reach + ties[points]) & (doubt == 0)).sum())
        if not count:
            reason = REASONS[doubt[0]] or WITHIN_CHANCE
            break
    if count:
        verdict, winner = ("smoother", first) if sign < 0 else ("rougher", second)
        s = min(float(winner.s[count - 1]), winner.limit)
        return Comparison(verdict, float(winner.estimate[count - 1]), s)
    undecided = Comparison("cannot tell", 0.0, 0.0)
    undecided.reason = reason
    return undecided


def compare(
    losses: Losses,
    other: Losses,
    *,
    key: Array | None = None,
    paired: bool | None = None,
    groups: Any = None,
    resamples: int = 1000,
    level: float = 0.95,
) -> Comparison:
    """Whether a model is smoother than another, beyond chance. It runs outside jit.

    A smoother model has a lower inverse rate: its losses reach less far *below* their mean. For
    the mean or the upper tail, see `bootstrap` with `kl_dro` and `minus`. The verdict reaches as
    far as the inverse rates differ beyond chance, and both samples keep an `effective_size` of 50.
    It is about two models, not their training methods.

    Args:
        losses: The model's held-out losses, as in `bootstrap`.
        other: The other model's.
        key: As in `bootstrap`. Nothing is drawn, so the result does not depend on it.
        paired: As in `bootstrap`.
        groups: As in `bootstrap`.
        resamples: Like `key`, it has no effect.
        level: The confidence level. To test m pairs together, pass 1 - 0.05/m.

    Returns:
        A `Comparison`.

    Examples:
        >>> losses = jax.random.exponential(jax.random.key(0), (400,))
        >>> rj.compare(losses, 1.1 * losses, paired=True, groups=jnp.arange(400) // 8).verdict
        'smoother'
    """
    check_level(level)
    *samples, paired = held_out_pair(losses, other, groups, paired)
    first, second = (influence.curve(x.finite_pool(), DIVERGENCES, False) for x in samples)
    return smoother(first, second, paired, level)
