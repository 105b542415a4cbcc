"""Accuracy, likelihood and calibration of a classifier."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratejax.core.inputs import (
    Values,
    as_floats,
    both,
    check_range,
    checked_mask,
    nan_unless,
    unmasked,
)
from ratejax.objectives.cross_entropy import losses_of
from ratejax.objectives.predictions import Predictions, checked_predictions


class Metrics(NamedTuple):
    """A classifier's metrics on a set of examples. All are NaN if a loss is.

    Attributes:
        top1: The share whose label has the largest logit. A tie goes to the lower class.
        top5: The share whose label is among the five largest.
        nll: The mean log loss.
        variance: The variance of the log loss.
        ece: The `calibration_error` of the top class, in 10 bins.
    """

    top1: Array
    top5: Array
    nll: Array
    variance: Array
    ece: Array


def calibration_error(confidences: Values, correct: Values, bins: int = 10) -> Array:
    """The expected calibration error: the mean gap between confidence and accuracy over bins.

    Args:
        confidences: The predicted classes' probabilities, of shape (n,) or (n, 1).
        correct: Whether each prediction is right, as booleans or as 1 and 0; not its label.
        bins: The number of equal bins. Each holds its upper edge.

    Examples:
        >>> print(f"{rj.calibration_error([0.95, 1.0], [True, False]):.3f}")
        0.475
    """
    (sure, given), (right, known) = unmasked(confidences), unmasked(correct)
    shapes, n = (np.shape(sure), np.shape(right)), np.size(sure)
    if not n or any(shape not in ((n,), (n, 1)) for shape in shapes) or bins < 1:
        raise ValueError(
            "Pass one confidence and one outcome per example, and at least one bin; got shapes "
            f"{shapes[0]} and {shapes[1]}, and {bins} bins. From probabilities p of all the "
            "classes, pass p.max(1) and p.argmax(1) == labels."
        )
    kept = both(*jax.tree.map(np.ravel, (given, known)))
    sure, right = (x.ravel() if kept is None else x.ravel()[kept] for x in (sure, right))
    remedy = "Pass probabilities, not logits or percentages."
    check_range(sure, "confidences", 0, 1, remedy)
    remedy = "Pass the confidences first, then `predictions == labels`."
    return _calibration_error(sure, checked_mask(right, "correct", remedy), bins)


def calibration_bins(confidences: Array, correct: Array, bins: int) -> Array:
    """Each bin's number of predictions, their summed confidence, and how many are right."""
    edges = (np.arange(1, bins) / bins).astype(confidences.dtype)
    index = jnp.searchsorted(edges, confidences, method="compare_all")
    terms = jnp.stack([jnp.ones_like(confidences), confidences, correct.astype(confidences.dtype)])
    return jnp.sum(jax.nn.one_hot(index, bins, dtype=terms.dtype)[None] * terms[..., None], axis=1)


@partial(jax.jit, static_argnums=2)
def _calibration_error(confidences: Array, correct: Array, bins: int) -> Array:
    confidences = as_floats(confidences, "confidences")
    _, expected, right = calibration_bins(confidences, correct, bins)
    valid = jnp.all(
        (confidences >= 0)
        & (confidences <= 1)
        & (correct.astype(bool).astype(correct.dtype) == correct)
    )
    return jnp.sum(jnp.abs(expected - right)) / len(correct) * nan_unless(valid, right.dtype)


def metrics(logits: Values, labels: Values) -> Metrics:
    """Top-1, top-5, NLL, loss variance and calibration error.

    Args:
        logits: Shape (n, classes), or (n, 1) for one binary logit.
        labels: As in `log_loss`. The class of a soft label is its likeliest.

    Examples:
        >>> print(rj.metrics(jnp.array([[2.0, 0.0], [1.0, 0.0]]), jnp.array([0, 1])).top1)
        0.5
    """
    return _metrics(one_model(logits, labels))


def one_model(logits: Values, labels: Values) -> Predictions:
    """One model's checked predictions, less those that a NumPy masked array hides."""
    predictions = checked_predictions(logits, labels)
    logits, labels, kept = predictions
    shapes = np.shape(logits), np.shape(labels)
    if len(shapes[0]) != 2 or not np.size(logits) or shapes[0][0] != shapes[1][0]:
        raise ValueError(
            f"Pass logits (n, classes) and a label for each, not empty; got {shapes[0]} and "
            f"{shapes[1]}. Use vmap for several models, and logits[mask] for padded tokens."
        )
    return (
        predictions
        if kept is None
        else Predictions(predictions.logits[kept], predictions.labels[kept], None)
    )


@jax.jit
def _metrics(predictions: Predictions) -> Metrics:
    logits, losses = as_floats(predictions.logits, "logits"), losses_of(predictions)
    labels = predictions.labels.argmax(-1) if predictions.soft else predictions.labels
    labels = labels.astype(int)[:, None]
    own = jnp.take_along_axis(logits, labels, axis=1)
    earlier = jnp.arange(logits.shape[1])[None] < labels
    rank = jnp.sum((logits > own) | ((logits == own) & earlier), axis=1)
    validity = nan_unless(~jnp.isnan(losses).any(), losses.dtype)
    top1, top5 = (jnp.mean(rank < k, dtype=losses.dtype) * validity for k in (1, 5))
    ece = calibration_error(jnp.max(jax.nn.softmax(logits), axis=1), rank == 0) * validity
    return Metrics(top1, top5, jnp.mean(losses), jnp.var(losses), ece)
