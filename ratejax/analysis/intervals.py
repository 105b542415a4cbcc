"""From the effects of independent units on an estimate, to an interval or a reason for none.

The arrays here are small and need float64, so they are NumPy's. The last axis of `effects` runs
over units, and any others over the points of a curve.
"""

import enum
from typing import NamedTuple

import numpy as np

BLOCKS = 16  # of rows without groups: more would miss dependence, and fewer would cost power
LEAST_GROUPS = 8
_MOST_WIDENING, _MOST_IN_A_PAIR = 8, 6

# The allowance for losses beyond the sample's extremes. benchmarks/verdicts.py measures its effect.
_LIGHT_SHAPE, _PER_SHAPE, _FOR_GROUPS = 0.15, 150.0, 12.0


class Doubt(enum.IntEnum):
    """Why there is no interval. Where several reasons hold, the last is given."""

    NONE = 0
    HEAVY_TAIL = 1
    SATURATION = 2
    CONSTANT = 3
    FEW_GROUPS = 4
    FEW_EXAMPLES = 5
    NOT_FINITE = 6


REASONS = {
    Doubt.NONE: "",
    Doubt.HEAVY_TAIL: "the tail is heavy, so losses that the sample lacks could change the result",
    Doubt.SATURATION: "near saturation the result rests on too few extreme losses",
    Doubt.CONSTANT: "nothing varies in the sample, which tells nothing of rare cases",
    Doubt.FEW_GROUPS: f"it needs {LEAST_GROUPS} or more groups, none of which holds most examples",
    Doubt.FEW_EXAMPLES: "there are too few examples",
    Doubt.NOT_FINITE: "the result is not finite",
}


class Spread(NamedTuple):
    """How an estimate varies. The fields of two independent ones add."""

    variance: np.ndarray
    third: np.ndarray  # its third cumulant
    noise: np.ndarray  # the variance squared, over its degrees of freedom

    def minus(self, other: Spread) -> Spread:
        """The spread of the difference from an independent estimate."""
        return Spread(
            self.variance + other.variance, self.third - other.third, self.noise + other.noise
        )


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, or 0 where the bottom is."""
    return top / np.where(bottom == 0, np.inf, bottom)


def dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Along the last axis. BLAS would wake its threads for each row, which is far slower."""
    return np.einsum("...i,...i", left, right)


def block_variance(effects: np.ndarray, blocks: int) -> np.ndarray:
    """The variance if only long stretches of the units are independent."""
    count = effects.shape[-1]
    blocks = min(blocks, count)
    sums = np.add.reduceat(effects, np.arange(blocks) * count // blocks, axis=-1)
    return np.sum(sums**2, axis=-1) * blocks / max(blocks - 1, 1) * (count - 1) / count


def spread(effects: np.ndarray, ordered: bool) -> Spread:
    """The spread that the jackknife's effects show."""
    count, squares = effects.shape[-1], effects**2
    variance = np.sum(squares, axis=-1)
    skew = ratio(dot(squares, effects), variance**1.5)
    # Satterthwaite: a variance that few units make up is itself uncertain.
    unevenness = np.maximum(ratio(dot(squares, squares), variance**2) - 3 / count, 0) / 2
    if ordered and count > BLOCKS:
        short, middle, long = (block_variance(effects, int(x * BLOCKS)) for x in (4, 1, 0.5))
        # If the variance still grows with the blocks, dependence reaches across them.
        growing = middle > 1.5 * short
        variance = np.where(growing, np.maximum(middle, long), middle)
        count = np.where(growing, BLOCKS // 2, BLOCKS)
    noise = variance**2 * (1 / np.maximum(count - 1, 1) + unevenness)
    return Spread(variance, skew * variance**1.5, noise)


def _tail_shape(excesses: np.ndarray) -> np.ndarray:
    """The generalized Pareto shape of the positive excesses, by L-moments (Hosking, 1990)."""
    excesses, length = np.sort(excesses, axis=-1), excesses.shape[-1]
    count = np.sum(excesses > 0, axis=-1)
    centred_rank = 2 * np.arange(length) + 1 - 2 * length + count[..., None]
    variation = ratio(dot(excesses, centred_rank), (count - 1) * excesses.sum(-1))
    return 2 - 1 / np.maximum(variation, 0.1)


def unseen(extremes: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """What losses beyond the sample's may add to the standard error, below and above.

    A sample that lacks its rare losses gives too small a variance, and looks safe. The shape of
    its tail still betrays it.

    Args:
        extremes: The effects of the least and of the largest losses, each from the inmost out; of
            shape (..., 2, m).
        variance: The estimate's.
    """
    excesses = extremes[..., 1:] - extremes[..., :1]
    excesses = np.maximum(np.stack([-excesses, excesses]), 0)
    weight = np.sum((excesses > 0) * (extremes[..., 1:] ** 2) ** 2, axis=-1)
    heaviness = np.maximum(_tail_shape(excesses) - _LIGHT_SHAPE, 0) ** 2
    return _PER_SHAPE * ratio(np.sum(heaviness * weight, axis=-1), variance**1.5)


def unseen_groups(variance: np.ndarray, count: int) -> np.ndarray:
    """The same for whole groups, on either side. Few groups cannot show the shape of their tail."""
    return _FOR_GROUPS / count**1.5 * np.sqrt(variance)


def net_unseen(*estimates: tuple[np.ndarray, Spread]) -> np.ndarray:
    """The allowance of a difference, from those of two estimates. Tails that are alike cancel.

    Each is capped, or a heavy tail would hide a difference of any size.
    """
    first, second = (np.minimum(x, _MOST_IN_A_PAIR * np.sqrt(y.variance)) for x, y in estimates)
    return np.maximum(first - second, 0) + np.maximum(second - first, 0)[::-1]


def reaches(found: Spread, unseen: np.ndarray, level: float, difference: bool) -> np.ndarray:
    """How far the interval reaches below and above the estimate; ∞ where a tail is too heavy.

    Student's t quantile is bent by the skew, to second order as in Hall (1992). A difference is
    only ever widened by it: under equality its skew is luck, and goes with its sign.
    """
    from scipy.special import stdtrit  # a fifth of a second that `import ratejax` need not pay

    error = np.sqrt(found.variance)
    quantile = stdtrit(np.maximum(ratio(found.variance**2, found.noise), 1), (1 + level) / 2)
    skew = np.clip(ratio(found.third, error**3), -1, 1)
    skew = np.stack([-skew, skew])
    skew = np.maximum(skew, 0) if difference else skew
    bend = np.clip(2 / 3 * skew * quantile, -3, 3)
    bent = quantile * np.where(bend == 0, 1, ratio(np.expm1(bend), bend)) + skew / 6
    return np.where(unseen > (_MOST_WIDENING - 1) * error, np.inf, bent * (error + unseen))


def doubt_of_units(sizes: np.ndarray) -> Doubt:
    """Whether units of these sizes are too few, or too unequal, for any interval."""
    if sizes.sum() < 20:
        return Doubt.FEW_EXAMPLES
    enough = len(sizes) >= LEAST_GROUPS and sizes.sum() ** 2 >= 5 * np.sum(sizes**2.0)
    return Doubt.NONE if enough else Doubt.FEW_GROUPS
