"""One model's losses and their groups, as bands, comparisons and figures take them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ratejax.analysis.bounds import Losses
from ratejax.analysis.grouping import numbered, require_ids
from ratejax.analysis.influence import Pool
from ratejax.analysis.units import Units, units_of
from ratejax.core.inputs import as_array
from ratejax.core.sketches import Sketch

_FEWEST_SKETCHES = 20


def pooled(losses: Losses) -> Any:
    """One model's losses as one sample: sketches side by side, or what no mask hides."""
    if isinstance(losses, Sketch):
        return Sketch(*(field.ravel() for field in losses))
    array = as_array(losses.compressed() if isinstance(losses, np.ma.MaskedArray) else losses)
    if jnp.ndim(array) != 1 or not len(array):
        raise ValueError(
            f"Pass one model's losses, of shape (n,); got shape {jnp.shape(array)}. Flatten a "
            "column. For token losses (sequence, token), pass np.ma.masked_array(losses, padding)."
        )
    return array


class HeldOut(NamedTuple):
    """Losses (n,) or sketches (n,), and the group of each, or None if that is unknown."""

    losses: Any
    groups: Any

    @property
    def size(self) -> int:
        """The number of losses, or of sketches."""
        return len(self.losses.points if isinstance(self.losses, Sketch) else self.losses)

    def pool(self, origin: float = 0) -> Pool:
        """The losses, plus `origin`, in their units. They must be concrete and finite."""
        units = units_of(self.groups, self.size)
        if not isinstance(self.losses, Sketch):
            return Pool(self.losses, units, None, origin)
        points, residuals, weights = (np.asarray(x, np.float64)[units.order] for x in self.losses)
        kept = weights > 0
        sizes = np.add.reduceat(kept.sum(1), units.starts)
        units = Units(np.arange(kept.sum()), sizes[sizes > 0], units.ordered)
        return Pool((points + residuals)[kept], units, weights[kept], origin)

    def is_finite(self) -> bool:
        """Whether every loss is."""
        losses = self.losses.points if isinstance(self.losses, Sketch) else self.losses
        return bool(np.isfinite(np.asarray(losses, np.float64)).all())

    def finite_pool(self) -> Pool:
        """The `pool`, or an error if there can be none."""
        if not self.is_finite():
            raise ValueError(
                "The losses hold NaN or infinite values. Remove or mask those examples."
            )
        return self.pool()


def held_out(losses: Losses, groups: Any) -> HeldOut:
    """Checked losses and groups. Sketches, and the rows of a masked array, are their own groups."""
    if groups is not None and not isinstance(groups, Tracer):
        groups = numbered(groups)[0]
    if isinstance(losses, Sketch):
        shape = losses.points.shape[:-1]
        if len(shape) != 1 or shape[0] < _FEWEST_SKETCHES:
            raise ValueError(
                f"One sketch shows nothing of chance. Sketch {_FEWEST_SKETCHES} or more random "
                "groups, as in rj.sketch(shuffled.reshape(100, -1)), and keep each document whole."
            )
        sample, groups = losses, np.arange(shape[0]) if groups is None else groups
    elif isinstance(losses, np.ma.MaskedArray):
        sample, shape = pooled(losses), losses.shape
        if groups is None and np.squeeze(losses).ndim > 1:
            groups = np.arange(len(losses))
        if groups is not None and groups.shape in (shape, shape[:1]):
            by_row = groups.reshape(groups.shape + (1,) * (len(shape) - groups.ndim))
            groups = np.broadcast_to(by_row, shape)[~np.ma.getmaskarray(losses)]
            shape = sample.shape
    else:
        sample = pooled(losses)
        shape = sample.shape
    if groups is not None and groups.shape != shape:
        raise ValueError(
            f"`groups` has shape {groups.shape}, but the losses {shape}. Give each loss the id of "
            "its group, or pass np.arange(n) if they are independent. Two samples of other sizes "
            "take groups=(ids, other_ids)."
        )
    if isinstance(groups, np.ndarray):
        require_ids(groups)
    return HeldOut(sample, groups)


def held_out_pair(
    losses: Losses, other: Losses, groups: Any, paired: bool | None
) -> tuple[HeldOut, HeldOut, bool]:
    """Two checked samples, and `paired`, which has no safe default for samples of one size."""
    each = groups if isinstance(groups, tuple) and len(groups) == 2 else (groups, groups)
    first, second = map(held_out, (losses, other), each, strict=True)
    sizes = first.size, second.size
    if paired is None and sizes[0] == sizes[1]:
        raise TypeError(
            "Say whether both samples hold the same examples in the same order: pass paired=True "
            "or paired=False."
        )
    if paired and sizes[0] != sizes[1]:
        raise ValueError(f"Paired samples must have one size, got {sizes}. Pass paired=False.")
    own, theirs = (
        np.flatnonzero(isinstance(x, np.ma.MaskedArray) and x.mask) for x in (losses, other)
    )
    same = isinstance(first.groups, Tracer) or np.array_equal(first.groups, second.groups)
    if paired and not (same and np.array_equal(own, theirs)):
        raise ValueError("Paired samples must have the same mask and the same groups.")
    return first, second, bool(paired)
