"""A stream of losses as a pool of units, in bounded memory."""

import hashlib
from typing import NamedTuple

import jax
import numpy as np

from ratejax.analysis.held_out import HeldOut
from ratejax.analysis.influence import Pool
from ratejax.analysis.units import unit_of_group, unit_of_row
from ratejax.core.sketches import Sketch, merge, sketch
from ratejax.evaluation.sources import Source

MOST_HELD = 200_000  # more losses than this are sketched
MOST_GROUPS = 10_000_000
_SKETCHES = 256
_BUFFER = 2**15  # losses that wait for each sketch


class Summary(NamedTuple):
    """What one pass tells of some losses.

    Attributes:
        groups: Their groups' ids, sorted; or None.
        pattern: A hash of where one group ends and the next begins.
    """

    size: int
    mean: float
    variance: float
    least: float
    largest: float
    groups: np.ndarray | None
    pattern: str


def _run_starts(ids: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])


def group_numbers(known: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The places of ids among the sorted `known` ones. Neighbours mostly share theirs."""
    starts = _run_starts(ids)
    return np.repeat(np.searchsorted(known, ids[starts]), np.diff(starts, append=len(ids)))


def summarise(source: Source) -> Summary:
    """Read and check all of a source's losses."""
    statistics, known, pattern, seen, last = [], None, hashlib.sha256(), 0, None
    for losses, _, _, ids in source.chunks():
        statistics.append((len(losses), losses.mean(), losses.var(), losses.min(), losses.max()))
        if ids is not None:
            starts = _run_starts(ids)
            pattern.update((seen + starts[int(ids[0] == last) :]).tobytes())
            seen, last = seen + len(ids), ids[-1]
            both = np.sort(ids[starts] if known is None else np.r_[known, ids[starts]], stable=True)
            if len(known := both[_run_starts(both)]) > MOST_GROUPS:
                raise ValueError(
                    f"{source.losses} has over {MOST_GROUPS:,} groups. Join some; or, if each "
                    "loss is a group of its own, pass --independent."
                )
    if not statistics:
        raise ValueError(f"{source.losses} holds only padding. Its mask must be 1 on real tokens.")
    counts, means, variances, lows, highs = np.transpose(statistics)
    mean = np.average(means, weights=counts)
    variance = np.average(variances + (means - mean) ** 2, weights=counts)
    numbers = map(float, (mean, variance, lows.min(), highs.max()))
    return Summary(int(counts.sum()), *numbers, known, pattern.hexdigest())  # pyright: ignore


@jax.jit
def _with_buffer(total: Sketch, buffer: np.ndarray, count: int) -> Sketch:
    return merge(total, sketch(buffer, where=jax.numpy.arange(len(buffer)) < count))


def _sketched(source: Source, summary: Summary) -> Pool:
    """A sketch of each unit. They hold distances from the least loss, which float32 resolves."""
    totals, counts = [Sketch.empty()] * _SKETCHES, [0] * _SKETCHES
    buffers, seen = np.zeros((_SKETCHES, _BUFFER), np.float32), 0

    def flush(unit: int) -> None:
        totals[unit] = jax.block_until_ready(
            _with_buffer(totals[unit], buffers[unit], counts[unit])
        )
        counts[unit] = 0

    for losses, _, _, ids in source.chunks():
        places, seen = np.arange(seen, seen + len(losses)), seen + len(losses)
        if source.grouped and ids is not None and summary.groups is not None:
            numbers = group_numbers(summary.groups, ids)
            units = unit_of_group(numbers, len(summary.groups), _SKETCHES)
        elif source.independent:
            units = unit_of_group(places, summary.size, _SKETCHES)
        else:
            units = unit_of_row(places, summary.size, _SKETCHES)
        by_unit = (losses - summary.least)[np.argsort(units.astype(np.int16), stable=True)]
        for unit, part in enumerate(np.split(by_unit, np.cumsum(np.bincount(units))[:-1])):
            while len(part):
                count = min(len(part), _BUFFER - counts[unit])
                buffers[unit, counts[unit] :][:count], part = part[:count], part[count:]
                counts[unit] += count
                if counts[unit] == _BUFFER:
                    flush(unit)
    for unit in np.flatnonzero(counts):
        flush(int(unit))
    stacked = Sketch(*(np.stack(field) for field in zip(*totals, strict=True)))  # pyright: ignore
    known = source.grouped or source.independent
    return HeldOut(stacked, np.arange(_SKETCHES) if known else None).pool(summary.least)


def pool(source: Source, summary: Summary) -> Pool:
    """The losses in their units. Samples of the same examples get the same units."""
    if summary.size > MOST_HELD:
        return _sketched(source, summary)
    chunks = list(source.chunks())
    groups = np.arange(summary.size) if source.independent else None
    if source.grouped:
        groups = np.concatenate([x.groups for x in chunks])  # pyright: ignore
    return HeldOut(np.concatenate([x.losses for x in chunks]), groups).pool()
