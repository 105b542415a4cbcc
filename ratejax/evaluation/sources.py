"""One model's losses as a stream: checked, without padding, and each with its group."""

from collections.abc import Iterator
from itertools import repeat
from typing import Literal, NamedTuple

import numpy as np

from ratejax.evaluation.columns import Column, flattened

Meaning = Literal["losses", "log-likelihoods", "scores"]


class Chunk(NamedTuple):
    """Some losses in float64, each with its row in the file and its place in that row."""

    losses: np.ndarray
    rows: np.ndarray
    tokens: np.ndarray | None
    groups: np.ndarray | None


class Source(NamedTuple):
    """A column of losses, and those that go with it. By default a row of tokens is a group.

    Attributes:
        independent: Whether the losses are, so that their groups serve only to be listed.
    """

    losses: Column
    meaning: Meaning | None = None
    mask: Column | None = None
    groups: Column | None = None
    ids: Column | None = None
    independent: bool = False

    @property
    def has_tokens(self) -> bool:
        """Whether a row holds several losses."""
        return self.losses.ragged or len(self.losses.shape) > 1

    @property
    def grouped(self) -> bool:
        """Whether its groups are the units that are independent."""
        return (self.has_tokens or self.groups is not None) and not self.independent

    def chunks(self) -> Iterator[Chunk]:
        """Read it from the start."""
        step, groups = self.losses.block_rows, self.groups
        others = (x.blocks(step) if x else repeat(None) for x in (self.mask, groups))
        for number, (block, mask, ids) in enumerate(
            zip(self.losses.blocks(step), *others, strict=False)
        ):
            losses, lengths = flattened(block, self.losses.ragged)
            lengths = np.broadcast_to(lengths, len(block))
            rows, tokens = np.arange(len(block)) + number * step, None
            if self.has_tokens:
                tokens = np.arange(len(losses)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
                rows = np.repeat(rows, lengths)
            ids = _beside(groups, ids, lengths) if groups else rows if self.has_tokens else None
            chunk = Chunk(losses.astype(np.float64), rows, tokens, ids)
            if self.mask:
                chunk = _only(chunk, _kept(self.mask, _beside(self.mask, mask, lengths)))
            elif self.has_tokens:
                chunk = _without_padding(chunk)
            if len(chunk.losses):
                yield self._checked(chunk)

    def _checked(self, chunk: Chunk) -> Chunk:
        losses, scores = chunk.losses, self.meaning == "scores"
        if not (fits := (losses >= 0) & (losses <= 1) if scores else np.abs(losses) < 1e37).all():
            at = fits.argmin()
            place = f"{chunk.rows[at]}" + ("" if chunk.tokens is None else f", {chunk.tokens[at]}")
            rule = (
                "Scores lie between 0 and 1" if scores else "Losses must be finite and under 1e37"
            )
            raise ValueError(
                f"{self.losses} holds {str(losses[at]).replace('nan', 'NaN')} at index {place}. "
                f"{rule}: find the cause, or leave those examples out with --mask."
            )
        if (ids := chunk.groups) is not None and ids.dtype.kind in "fOU":
            if (missing := np.isnan(ids) if ids.dtype.kind == "f" else ids == "").any():
                raise ValueError(
                    f"{self.groups} is empty at index {chunk.rows[missing.argmax()]}. Give every "
                    "example the id of its group."
                )
            chunk = chunk._replace(groups=ids.astype(str) if ids.dtype == object else ids)
        if self.meaning in ("log-likelihoods", "scores"):
            return chunk._replace(losses=scores - losses)
        return chunk


def _beside(column: Column, block: np.ndarray | None, lengths: np.ndarray) -> np.ndarray:
    """A value for each loss, from one for each loss or one for each row."""
    assert block is not None
    values, own = flattened(block, column.ragged)
    if not column.ragged and own == 1:
        return values if lengths.max() == 1 == lengths.min() else np.repeat(values, lengths)
    if np.any(own != lengths):
        raise ValueError(f"{column} has rows of other lengths than the losses. Save them alike.")
    return values


def _kept(mask: Column, values: np.ndarray) -> np.ndarray:
    if not mask.numeric or not np.all((values == 0) | (values == 1)):
        raise ValueError(f"{mask} is no mask. Save 1 or True to keep a loss, and 0 to ignore it.")
    return values != 0


def _only(chunk: Chunk, kept: np.ndarray) -> Chunk:
    return chunk if kept.all() else Chunk(*(None if x is None else x[kept] for x in chunk))  # pyright: ignore


def _without_padding(chunk: Chunk) -> Chunk:
    """Drop the NaN at either end of each row. One between losses is a failure, and stays."""
    real = _only(chunk, ~np.isnan(chunk.losses))
    assert real.tokens is not None
    gaps = np.flatnonzero((np.diff(real.rows) == 0) & (np.diff(real.tokens) > 1))
    if not len(gaps):
        return real
    return _only(chunk, (chunk.rows == real.rows[gaps[0]]) & (chunk.tokens > real.tokens[gaps[0]]))


def require_clear_shape(source: Source, sequences: bool) -> None:
    """Refuse an array that may be something other than a loss for each example or token."""
    column, shape = source.losses, source.losses.shape
    if 0 in shape:
        raise ValueError(f"{column} is empty. Save one loss for each example.")
    if shape == (1,) and not column.ragged:
        raise ValueError(f"{column} is a single number. Save a loss for each example.")
    if len(shape) == 1:
        return
    advice = "For logits, save rj.log_loss(logits, labels); for several models, an array each."
    if len(shape) > 2:
        raise ValueError(f"{column} has shape {shape}, but losses have one or two axes. {advice}")
    if source.mask or any(np.isnan(x).any() for x in column.blocks(column.block_rows)):
        return
    first = next(column.blocks(column.block_rows))
    last = first[:, -1]
    if np.isin(last, (0, -1, -100)).mean() >= 0.25 and np.mean(first[:, 0] == 0) < 0.25:
        raise ValueError(
            f"{column} seems to be padded, as many rows end in {np.median(last[last <= 0]):g}. "
            "Save a `mask` of the real tokens beside it, or pad with NaN."
        )
    if not sequences:
        raise ValueError(
            f"{column} has shape {shape} and no padding, so it may be token losses or logits. If "
            f"each row holds one sequence's losses, pass --group rows. {advice}"
        )
