"""Accuracy, likelihood and calibration of a classifier."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratejax.core.inputs import Values, as_array, as_floats, nan_unless
from ratejax.objectives.cross_entropy import log_loss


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
        confidences: The predicted classes' probabilities, of shape (n,).
        correct: Whether each prediction is right, of shape (n,).
        bins: The number of equal bins. Each holds its upper edge.

    Examples:
        >>> print(f"{rj.calibration_error([0.95, 1.0], [True, False]):.3f}")
        0.475
    """
    confidences, correct = as_array(confidences), as_array(correct)
    if np.ndim(confidences) != 1 or np.shape(confidences) != np.shape(correct) or bins < 1:
        raise ValueError(
            "Pass one confidence and one outcome per example, and at least one bin; got shapes "
            f"{np.shape(confidences)} and {np.shape(correct)}, and {bins} bins."
        )
    return _calibration_error(confidences, correct, bins)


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
    valid = jnp.all((confidences >= 0) & (confidences <= 1))
    return jnp.sum(jnp.abs(expected - right)) / len(correct) * nan_unless(valid, right.dtype)


def metrics(logits: Values, labels: Values) -> Metrics:
    """Top-1, top-5, NLL, loss variance and calibration error.

    Args:
        logits: Shape (n, classes).
        labels: Class indices, of shape (n,).

    Examples:
        >>> print(rj.metrics(jnp.array([[2.0, 0.0], [1.0, 0.0]]), jnp.array([0, 1])).top1)
        0.5
    """
    return _metrics(*checked_predictions(logits, labels))


def checked_predictions(logits: Values, labels: Values) -> tuple[Any, Any, Array]:
    """One model's logits and labels, ready to pass into jit, and their losses."""
    logits, labels = as_array(logits), as_array(labels, keep_integers=True)
    if np.ndim(logits) != 2 or np.ndim(labels) != 1 or not np.size(logits):
        raise ValueError(
            f"Pass logits (n, classes) and labels (n,), not empty; got {np.shape(logits)} and "
            f"{np.shape(labels)}. Use vmap for several models."
        )
    return logits, labels, log_loss(logits, labels)


@jax.jit
def _metrics(logits: Array, labels: Array, losses: Array) -> Metrics:
    logits, labels = as_floats(logits, "logits"), labels[:, None]
    own = jnp.take_along_axis(logits, labels, axis=1)
    earlier = jnp.arange(logits.shape[1])[None] < labels
    rank = jnp.sum((logits > own) | ((logits == own) & earlier), axis=1)
    validity = nan_unless(~jnp.isnan(losses).any(), losses.dtype)
    top1, top5 = (jnp.mean(rank < k, dtype=losses.dtype) * validity for k in (1, 5))
    ece = calibration_error(jnp.max(jax.nn.softmax(logits), axis=1), rank == 0) * validity
    return Metrics(top1, top5, jnp.mean(losses), jnp.var(losses), ece)
