"""The effect of each unit on a reading of the tilt, from its influence function, in one pass.

With r = q/p, an example's influence is (1 - r)/λ on the risk L - a or L - J/λ, and ℓ - L less that
on the deviation a or J/λ. Here a positive λ tilts to the lower tail, and a negative to the upper.
"""

from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from ratejax.analysis import intervals
from ratejax.analysis.intervals import Doubt, Spread, dot, ratio
from ratejax.analysis.units import Units
from ratejax.core.padding import lengthened, round_length
from ratejax.core.readings import read
from ratejax.core.sample import summarise
from ratejax.core.solver import Given, solve

LEVEL = 0.95  # of the bands in figures and reports
LEAST_EFFECTIVE_SIZE = 50
_PER_DIVERGENCE = 80.0  # a tilt that rests on few losses falls short, by about s over their number
LONGEST_SHORT = 2**15
_POINTS = 72  # points are padded to a multiple, with zeros, which need no search
_TERMS_AT_A_TIME = 2**17  # they stay in the cache


@partial(jax.jit, static_argnums=0)
def _solved(given: Given, losses: Array, weights: Array, points: Array) -> Array:
    """The λ of the lower tilt at each of the 1-D points, to about four digits."""
    sample = summarise(losses, weights)
    targets = points if given == "s" else points / sample.scale
    if len(losses) > LONGEST_SHORT:
        return read(sample, given, targets, "dual").lam / sample.scale
    # Compression would take longer to compile than it saves here.
    return lax.map(lambda x: solve(sample, given, x, rough=True).lam, targets) / sample.scale


def tail_length(n: float) -> int:
    """How many losses at each end show the shape of a tail, as in Pareto-smoothed sampling."""
    return int(min(n / 5, 3 * n**0.5, 1000)) + 1


def _ends(values: np.ndarray, length: int) -> np.ndarray:
    """The least and the largest values, each from the inmost out; of shape (..., 2, length)."""
    ranks = np.arange(length)[::-1]
    return np.sort(values)[..., np.stack([ranks, -1 - ranks])]


class Pool:
    """Losses, or weighted points that stand in for them, unit after unit.

    Attributes:
        values: Their distances from `mean`, in float64.
        sizes: The number of examples in each unit.
    """

    def __init__(
        self, losses: np.ndarray, units: Units, weights: np.ndarray | None = None, origin: float = 0
    ) -> None:
        values = np.asarray(losses, np.float64)[units.order]
        self.weights = None if weights is None else np.asarray(weights, np.float64)[units.order]
        self.starts, self.ordered = units.starts, units.ordered
        self.sizes = self.sums(np.ones_like(values))
        self.n = self.sizes.sum()
        mean = self.sums(values).sum() / self.n
        self.mean, self.values = origin + mean, values - mean

    def sums(self, terms: np.ndarray) -> np.ndarray:
        """Each unit's sum of one term per example."""
        terms = terms if self.weights is None else terms * self.weights
        return np.add.reduceat(terms, self.starts, axis=-1)

    @cached_property
    def extremes(self) -> np.ndarray:
        """The least and the largest values, each from the inmost out."""
        if self.weights is None:
            return _ends(self.values, tail_length(self.n))
        order, ranks = np.argsort(self.values), np.arange(tail_length(self.n))[::-1]
        ends = [
            x[np.searchsorted(np.cumsum(self.weights[x]), ranks + 1e-3)]
            for x in (order, order[::-1])
        ]
        return self.values[np.stack(ends)]

    @cached_property
    def ties(self) -> np.ndarray:
        """How many examples share the least loss, and the largest."""
        return self.sums(1.0 * (self.values == self.extremes[:, -1:])).sum(-1)

    def lams(self, given: Given, points: np.ndarray, upper: bool, length: int = 0) -> np.ndarray:
        """λ at each s or a. Pools that are padded to one `length` share a compilation."""
        count, sign = len(self.values), -1 if upper else 1
        length = length if length >= count else round_length(count, 256)
        scale = np.ptp(self.extremes) or 1.0
        # Measured from the end that the tilt moves to, the losses near it keep their digits.
        values = sign * (self.values - self.extremes[int(upper), -1]) / scale
        weights = np.ones(count) if self.weights is None else self.weights
        arrays = (lengthened(x.astype(np.float32), length) for x in (values, weights))
        targets = np.asarray(points if given == "s" else points / scale, np.float32)
        lams = _solved(given, *arrays, np.pad(targets, (0, -len(points) % _POINTS)))
        return sign * np.asarray(lams, np.float64)[: len(points)] / scale


class Influence(NamedTuple):
    """What the units of a sample do to a curve, at each of its points."""

    effects: np.ndarray  # (points, units), scaled as the jackknife's
    ordered: bool
    spread: Spread
    unseen: np.ndarray  # (2, points)
    doubt: np.ndarray

    def times(self, factors: np.ndarray) -> Influence:
        """The influence on the curve multiplied by a factor at each point."""
        spread = Spread(*(x * factors**power for power, x in enumerate(self.spread, 2)))
        unseen = np.where(factors < 0, self.unseen[::-1], self.unseen) * np.abs(factors)
        return self._replace(effects=self.effects * factors[:, None], spread=spread, unseen=unseen)

    def at(self, points: slice | list[int]) -> Influence:
        """The influence at some of the points."""
        spread = Spread(*(x[points] for x in self.spread))
        fields = self.effects[points], self.ordered, spread, self.unseen[:, points]
        return Influence(*fields, self.doubt[points])

    def minus(self, other: Influence, paired: bool) -> Influence:
        """The influence on the difference of two curves. It keeps no effects."""
        unseen = intervals.net_unseen((self.unseen, self.spread), (other.unseen, other.spread))
        if paired:
            effects = self.effects - other.effects
            spread = intervals.spread(effects, self.ordered)
            # Huge losses that both models share cancel, and the difference's own tail shows it.
            if (large := unseen.max(0) ** 2 > 0.01 * spread.variance).any():
                ends = _ends(effects[large], tail_length(effects.shape[1]))
                own = intervals.unseen(ends, dot(effects[large], effects[large]))
                unseen[:, large] = np.minimum(unseen[:, large], own)
        else:
            spread = self.spread.minus(other.spread)
        # A constant can still be told from something that varies.
        both = (self.doubt == Doubt.CONSTANT) & (other.doubt == Doubt.CONSTANT)
        own, theirs = (np.where(x.doubt == Doubt.CONSTANT, 0, x.doubt) for x in (self, other))
        doubt = np.maximum(np.maximum(own, theirs), both * Doubt.CONSTANT)
        return Influence(self.effects[:, :0], self.ordered, spread, unseen, doubt)


class Tilted(NamedTuple):
    """A pool's tilts at some λ, and their influence on the risk or on the deviation."""

    lams: np.ndarray
    cgf: np.ndarray
    effective_size: np.ndarray
    influence: Influence


def _exponents(lams: np.ndarray, edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """-λ(value - edge), for finite λ; of shape (points, values)."""
    exponents = np.subtract.outer(edges, values)
    exponents *= lams[:, None]
    return np.maximum(exponents, -200, out=exponents)  # subnormal results would be slow


def tilted(pool: Pool, lams: np.ndarray, deviation: bool) -> Tilted:
    """The tilts of a pool, at λ of either sign and of any size."""
    side, width = (lams < 0).astype(int), np.ptp(pool.extremes)
    edges, saturated = pool.extremes[side, -1], np.isinf(lams)
    flat = np.abs(np.where(saturated, 1, lams)) * width < 1e-7
    finite = np.where(flat, 1, np.clip(lams, -1e30 / (width or 1), 1e30 / (width or 1)))

    sums, squares, depths = np.empty((len(lams), len(pool.sizes))), *np.empty((2, len(lams)))
    step = max(1, _TERMS_AT_A_TIME // len(pool.values))
    for start in range(0, len(lams), step):
        part = slice(start, start + step)
        terms = np.exp(exponents := _exponents(finite[part], edges[part], pool.values))
        weighted = terms if pool.weights is None else terms * pool.weights
        sums[part] = np.add.reduceat(weighted, pool.starts, axis=-1)
        squares[part], depths[part] = dot(weighted, terms), dot(weighted, exponents)
    total = sums.sum(-1)
    size = np.where(flat, pool.n, total**2 / squares)
    cgf = np.where(flat, 0, np.log(total / pool.n) - finite * edges)
    s = np.where(flat, 0, depths / total - np.log(total / pool.n))

    def influence(values: np.ndarray, counts: np.ndarray | int, terms: np.ndarray) -> np.ndarray:
        """In place of the terms, as fresh memory would cost more than the arithmetic."""
        terms *= -(pool.n / total)[:, None]
        terms += counts
        terms /= finite[:, None]
        terms[flat] = values
        return np.subtract(values, terms, out=terms) if deviation else terms

    count, outer = len(pool.sizes), pool.extremes.ravel()
    jackknife = np.sqrt((count - 1) / count) / np.maximum(pool.n - pool.sizes, 1)
    effects = influence(pool.sums(pool.values), pool.sizes, sums)
    effects *= jackknife
    extremes = influence(outer, 1, np.exp(_exponents(finite, edges, outer))) / pool.n
    spread = intervals.spread(effects, pool.ordered)
    variance = np.maximum(spread.variance, dot(effects, effects))
    unseen = intervals.unseen(extremes.reshape(len(lams), 2, -1), variance)
    # More extreme losses would raise a lower deviation or an upper risk, and lower the others.
    short = (side == 0) == deviation
    unseen += np.stack([~short, short]) * _PER_DIVERGENCE * s / size * np.sqrt(variance)

    if not pool.ordered:
        unseen += intervals.unseen_groups(variance, count)

    doubtful = ~flat & (size < LEAST_EFFECTIVE_SIZE)
    if not deviation:  # beyond the limit a risk is the extreme loss, which seems not to vary
        ties = pool.ties[side]
        error = np.sqrt(ratio(1 - ties / pool.n, ties))
        doubtful |= ~flat & (ties >= 20) & (s > np.log(pool.n / ties) - 3 * error)
    few = Doubt.FEW_EXAMPLES if pool.n < LEAST_EFFECTIVE_SIZE else Doubt.SATURATION
    overall = max(intervals.doubt_of_units(pool.sizes), Doubt.CONSTANT * (width == 0))
    doubt = np.maximum(doubtful * few, overall)
    return Tilted(lams, cgf, size, Influence(effects, pool.ordered, spread, unseen, doubt))


class Curve(NamedTuple):
    """`inverse_rate` or `kl_dro` at some s, with what a band or a verdict needs."""

    s: np.ndarray
    estimate: np.ndarray
    limit: float  # the s at which it saturates
    lams: np.ndarray
    cgf: np.ndarray
    effective_size: np.ndarray
    influence: Influence
    heavy: np.ndarray  # whether the tail is too heavy for a band

    def band(self, level: float, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lower ends, which stop at `least`; the upper ends; and the doubts."""
        (below, above), doubt = margins(self.influence, level)
        return np.maximum(self.estimate - below, least), self.estimate + above, doubt


def curve(pool: Pool, s: np.ndarray, upper: bool, length: int = 0) -> Curve:
    """`kl_dro` if `upper`, or else `inverse_rate`. Both are stationary in λ, so exact here."""
    found = tilted(pool, pool.lams("s", s, upper, length), deviation=not upper)
    limit, edge = float(np.log(pool.n / pool.ties[int(upper)])), pool.extremes[int(upper), -1]
    saturated = np.isinf(found.lams) | (s >= limit)
    moved = np.where(saturated, -edge, ratio(found.cgf + s, np.where(saturated, 1, found.lams)))
    heavy = margins(found.influence, LEVEL)[1] == Doubt.HEAVY_TAIL
    return Curve(s, pool.mean - moved if upper else moved, limit, *found, heavy)


def dependent(pool: Pool) -> bool:
    """Whether stretches of rows vary more than independent rows would, but for a chance of 1e-4."""
    from scipy.special import chdtri

    if not pool.ordered:
        return False
    sums, total = pool.sums(pool.values), pool.sums(pool.values**2).sum()
    counts = (len(sums) // 4**power for power in range(5))
    return any(
        intervals.block_variance(sums, x) * (x - 1) > total * chdtri(x - 1, 2e-5)
        for x in counts
        if x >= intervals.LEAST_GROUPS
    )


def margins(
    influence: Influence, level: float, difference: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """How far a band reaches below and above its estimate, or NaN; and the doubt at each point."""
    reach = intervals.reaches(influence.spread, influence.unseen, level, difference)
    doubt = np.maximum(influence.doubt, Doubt.HEAVY_TAIL * np.isinf(reach).any(0))
    return np.where(doubt == Doubt.NONE, reach, np.nan), doubt
