"""Check a classifier's logits and labels, and bring the forms that people pass to one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ratejax.core.inputs import (
    aligned,
    both,
    check_indices,
    check_range,
    checked_mask,
    unmasked,
)
from ratejax.core.narrowing import will_be_narrowed

SUM_TOLERANCE = 0.02  # probabilities in bfloat16, or rounded to two places, sum to 1 this nearly
CONVINCING = 32  # examples: fewer may look like hard or binary probabilities by chance
_SMALL = 2**16  # logits: more are not copied from a device unless their first row is suspect


class Predictions(NamedTuple):
    """Ready to pass into jit.

    Attributes:
        logits: Shape (..., classes), with two classes or more.
        labels: Class indices that broadcast to (...); or, with one axis more, probabilities.
        where: None, or a mask that broadcasts to (...).
    """

    logits: Any
    labels: Any
    where: Any

    @property
    def soft(self) -> bool:
        """Whether the labels are probabilities."""
        return np.ndim(self.labels) == np.ndim(self.logits)


def checked_predictions(logits: Any, labels: Any, where: Any = None) -> Predictions:
    """The entry of every public function that takes logits and labels."""
    (logits, given), (labels, labelled) = unmasked(logits), unmasked(labels, keep_integers=True)
    shape = np.shape(logits)
    labels = _arranged(labels, shape)
    soft = np.ndim(labels) == len(shape)
    if where is not None:
        where = checked_mask(where)
        column = np.shape(where) == (*shape[:-1], 1)
        where = aligned(where[..., 0] if column else where, "where", shape[:-1], -1)
    if labelled is not None:
        labelled = labelled.reshape(labels.shape)
        where = both(where, labelled.all(-1) if soft else labelled)
    if given is not None:
        if (given.any(-1) != given.all(-1)).any():
            raise ValueError("Mask whole examples. To rule a class out, set its logit to -np.inf.")
        where = both(where, given.all(-1))

    _check_logits(logits, where)
    if not soft:
        remedy = (
            "Count the classes from 0. Mask padding, such as PyTorch's ignore_index, with "
            "`where=labels != -100`. Soft labels have the shape of `logits`."
        )
        check_indices(labels, where, "labels", max(shape[-1], 2), remedy)
    elif not isinstance(labels, Tracer) and not isinstance(where, Tracer):
        _check_probabilities(_kept_rows(labels, where))

    if shape[-1] == 1:
        logits = _joined(np.zeros(shape, logits.dtype), logits)
        labels = _joined(1 - 1.0 * labels, 1.0 * labels) if soft else labels
    if will_be_narrowed(logits):  # an offset that all classes share would take their digits
        top = logits.max(-1, keepdims=True)
        logits = logits - np.where(np.isfinite(top), top, 0)
    return Predictions(logits, labels, where)


def _joined(first: Any, second: Any) -> Any:
    return (np if isinstance(second, np.ndarray) else jnp).concatenate([first, second], axis=-1)


def _arranged(labels: Any, shape: tuple[int, ...]) -> Any:
    """Indices with an axis for each of the examples' axes, or probabilities of the given shape."""
    own, examples, classes = np.shape(labels), shape[:-1], shape[-1] if shape else 0
    floats = jnp.issubdtype(jnp.result_type(labels), jnp.floating)

    def fits(own: tuple[int, ...]) -> bool:
        return own == examples[len(examples) - len(own) :] and len(own) <= len(examples)

    if classes:
        if own == shape and (floats or (len(shape) > 1 and classes > 1)):
            return labels
        if floats and classes == 1 and own == examples:
            return np.reshape(labels, shape)
        for indices in (own, own[:-1] if own[-1:] == (1,) and len(own) == len(shape) else own):
            if fits(indices):
                full = (1,) * (len(examples) - len(indices)) + indices
                return labels if full == own else np.reshape(labels, full)

    remedy = "Pass logits (..., classes) first, then one class index per example or soft labels."
    if len(shape) == 1 and np.prod(own) == shape[0]:
        remedy = (
            "For one binary logit per example, pass logits[:, None]. "
            "For one example's one-hot label, pass it as floats."
        )
    elif len(shape) > 2 and own in (shape[:1] + shape[2:], (shape[0], 1, *shape[2:])):
        remedy = "The classes must be the last axis: pass np.moveaxis(logits, 1, -1)."
    raise ValueError(f"`logits` of shape {shape} do not fit `labels` of shape {own}. {remedy}")


def _kept_rows(values: Any, where: Any) -> np.ndarray:
    values = np.asarray(values)
    if where is not None and not isinstance(where, Tracer):
        values = values[np.broadcast_to(where, values.shape[:-1])]
    return values.reshape(-1, values.shape[-1])


def _check_probabilities(rows: np.ndarray) -> None:
    remedy = (
        "Labels of the shape of `logits` are each example's probabilities of the classes. For "
        "binary or multi-label targets, pass logits[..., None]. Mask padding with `where=`."
    )
    check_range(rows, "labels", 0, 1 + SUM_TOLERANCE if rows.shape[1] > 1 else 1, remedy)
    sums = rows.sum(1, dtype=np.float64)
    if rows.shape[1] > 1 and (off := np.abs(sums - 1) > SUM_TOLERANCE).any():
        raise ValueError(f"Soft `labels` must sum to 1, got a sum of {sums[off][0]:.4g}. {remedy}")


def _check_logits(logits: Any, where: Any) -> None:
    """Refuse concrete probabilities, which would give a plausible loss."""
    if isinstance(logits, Tracer) or not logits.size:
        return
    with jax.ensure_compile_time_eval():
        first = (np.asarray(logits) if logits.size <= _SMALL else logits)[(0,) * (logits.ndim - 1)]
    first = np.asarray(first)
    if not (first.min() >= 0 and first.max() <= 1):
        return
    rows = _kept_rows(logits, where).astype(np.float32)
    if not rows.size or not 0 <= rows.min() < rows.max() <= 1:
        return
    if rows.shape[1] == 1:
        if len(rows) >= CONVINCING and rows.max() - rows.min() > 0.5:
            raise ValueError(
                "`logits` all lie between 0 and 1, as a sigmoid's probabilities do. Pass logits, "
                "or np.log(p / (1 - p)). If they are logits z, pass the two logits (0, z)."
            )
    elif np.abs(rows.sum(1) - 1).max() <= SUM_TOLERANCE and (
        len(rows) >= CONVINCING or (rows % 1).any()
    ):
        raise ValueError(
            "`logits` are probabilities: each row is non-negative and sums to 1. Pass logits, or "
            "the logarithm of the probabilities, and the labels second. If they are logits after "
            "all, subtract 1, which changes no prediction."
        )
