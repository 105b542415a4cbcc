"""The per-example log loss."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from ratejax.core.inputs import Values, as_floats, as_indices, nan_unless
from ratejax.objectives.predictions import SUM_TOLERANCE, Predictions, checked_predictions


def log_loss(logits: Values, labels: Values, *, where: Values | None = None) -> Array:
    """The loss -log softmax(logits)[label] of each example, exact also far below 1e-7.

    The usual log-softmax rounds the losses of confident examples to 0, and the ties that result
    make the inverse rate saturate early.

    Args:
        logits: Shape (..., classes); or (..., 1) for binary classification, the logit of class 1.
            A logit of -∞ rules its class out. Concrete probabilities are an error.
        labels: Class indices, of shape (...), of its last axes, or (..., 1). Or soft labels, for
            mixup and distillation: probabilities of the shape of `logits`, which give the mean of
            the classes' losses. An index out of range, or probabilities that do not sum to 1, are
            an error if concrete, and give NaN if traced.
        where: A mask of shape (...), for padding. A masked example has loss 0 and gradient 0,
            whatever its label and logits.

    Returns:
        Losses of shape (...), in float32 or wider. NumPy masked arrays give a masked array.

    Examples:
        >>> print(f"{rj.log_loss(jnp.array([40.0, 0.0]), 0):.3e}")
        4.248e-18
        >>> print(f"{rj.log_loss(jnp.array([2.0, 0.0, -1.0]), jnp.array([0.7, 0.3, 0.0])):.5f}")
        0.76985
    """
    predictions = checked_predictions(logits, labels, where)
    losses = losses_of(predictions)
    masked = any(isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x) for x in (logits, labels))
    if masked and not isinstance(losses, Tracer):  # else their zeros would count as losses
        return np.ma.array(losses, mask=~np.broadcast_to(predictions.where, losses.shape))  # pyright: ignore
    return losses


@jax.jit
def losses_of(predictions: Predictions) -> Array:
    """`log_loss` of checked predictions."""
    logits, labels, where = predictions
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        logits = as_floats(logits, "logits")
    kept = None if where is None else jnp.broadcast_to(where.astype(bool), logits.shape[:-1])
    if kept is not None:
        logits = jnp.where(kept[..., None], logits, 0)
    if predictions.soft:
        labels = (
            labels if kept is None else jnp.where(kept[..., None], labels, jnp.zeros_like(labels))
        )
        losses, valid = _soft(as_floats(logits, "logits"), as_floats(labels, "labels"))
    else:
        labels, valid = as_indices(jnp.broadcast_to(labels, logits.shape[:-1]), logits.shape[-1])
        losses = _hard(logits, jnp.where(valid, labels, 0))
    losses *= nan_unless(valid if kept is None else valid | ~kept, losses.dtype)
    return losses if kept is None else jnp.where(kept, losses, 0)


def _soft(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The likeliest class's loss, plus how far the labels' classes lie under it."""
    labels = labels.astype(logits.dtype)
    best = jnp.argmax(logits, axis=-1).astype(jnp.int32)
    gaps = jnp.where(_is_label(logits, best), 0, _own(logits, best)[..., None] - logits)
    gaps = jnp.where((labels == 0) & (gaps == jnp.inf), 0, gaps)
    total = jnp.sum(labels, axis=-1)
    valid = (jnp.abs(total - 1) <= SUM_TOLERANCE) & jnp.all(labels >= 0, axis=-1)
    return total * _hard(logits, best) + jnp.sum(labels * gaps, axis=-1), valid


def _is_label(logits: Array, labels: Array) -> Array:
    return labels[..., None] == lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


def _own(logits: Array, labels: Array) -> Array:
    return jnp.take_along_axis(logits, labels[..., None], -1, mode="promise_in_bounds")[..., 0]


def _terms(logits: Array, labels: Array) -> tuple[Array, Array, Array, Array]:
    """The loss; the other classes' exponentials and their sum; and the sum of all."""
    wide = as_floats(logits, "logits")
    top, own = (
        jnp.minimum(x.astype(wide.dtype), jnp.finfo(wide.dtype).max)  # so that ∞ - ∞ is 0
        for x in (lax.stop_gradient(jnp.max(logits, axis=-1)), _own(logits, labels))
    )
    gap = top - own
    terms = jnp.where(_is_label(logits, labels), 0, jnp.exp(wide - top[..., None]))
    others = jnp.sum(terms, axis=-1)
    # A small loss has a gap of 0, and then log1p of the others loses nothing.
    return gap + jnp.log1p(others + jnp.expm1(-gap)), terms, others, others + jnp.exp(-gap)


@jax.custom_jvp
def _hard(logits: Array, labels: Array) -> Array:
    return _terms(logits, labels)[0]


@_hard.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The label's slope is minus the sum of the others', where p - 1 would round to 0."""
    loss, terms, others, total = _terms(*primals)
    slopes = jnp.where(_is_label(*primals), -others[..., None], terms)
    return loss, jnp.sum(slopes * tangents[0].astype(loss.dtype), axis=-1) / total
