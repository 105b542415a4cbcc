"""The log loss with the cumulant across an example's views."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.core.inputs import (
    Values,
    as_array,
    as_floats,
    checked_mask,
    checked_scalar,
    nan_unless,
)
from ratejax.objectives.cross_entropy import losses_of
from ratejax.objectives.predictions import Predictions, checked_predictions
from ratejax.objectives.transforms import checked_strength

_LARGEST_LAM = 1e15  # as good as ∞, whose products would not be finite
_SHORT_ROW = 32  # a CPU vectorises the last axis, so fewer classes than this go before the examples


def cross_view_loss(
    logits: Values,
    labels: Values,
    *,
    lam: Values = 1.0,
    strength: Values = 2.0,
    where: Values | None = None,
) -> Array:
    """Each example's mean log loss over its augmented views, plus their cumulant.

        mean over views of ℓ(label)  +  strength · Σ over classes y of p(y)·J_y(λ)/λ

    J_y is the `cgf` of the views' losses for the label y, and p is the views' mean prediction, a
    constant in the gradient. At λ = 1 the sum is the mean over views of KL(p‖the view's
    prediction), a consistency penalty. It is a loss for each example, so take the mean as usual.

    Args:
        logits: Shape (views, ..., classes), with two or more views of each example. If only
            some of them rule a class out by a logit of -∞, the loss is infinite.
        labels: Class indices, of shape (...); or soft labels, of shape (..., classes).
        lam: λ, toward the lower tail: a scalar of at least 0.
        strength: The factor on what the objective adds to the mean loss, at least 0.
        where: A mask of shape (...), as in `log_loss`.

    Returns:
        Losses of shape (...), in float32 or wider.

    Examples:
        >>> agreeing = jnp.log(jnp.array([[0.6, 0.4], [0.6, 0.4]]))
        >>> differing = jnp.log(jnp.array([[0.9, 0.1], [0.4, 0.6]]))
        >>> print(f"{rj.cross_view_loss(agreeing, 0):.3f} {rj.cross_view_loss(differing, 0):.3f}")
        0.511 0.865
    """
    logits, labels = as_array(logits), as_array(labels, keep_integers=True)
    shape, own = np.shape(logits), np.shape(labels)
    examples = shape[1:-1]
    if len(shape) < 2 or shape[0] < 2 or own not in (examples, (*examples, 1), shape[1:]):
        raise ValueError(
            f"`logits` of shape {shape} do not fit `labels` of shape {own}. Stack the logits of "
            "two or more views on a first axis, with the classes last, and label each example once."
        )
    lam, strength = checked_scalar(lam, "lam", 0), checked_strength(strength)
    where = checked_mask(where)
    if where is not None and np.shape(where) != examples:
        raise ValueError(
            f"`where` has shape {np.shape(where)}, but it masks whole examples, not single views. "
            f"Give it the shape {examples}."
        )
    predictions = checked_predictions(
        logits, _for_each_view(labels, shape[0]), _for_each_view(where, 1)
    )
    return _with_cumulant(predictions, lam, strength)


def _for_each_view(array: Any, views: int) -> Any:
    library = np if isinstance(array, np.ndarray) else jnp
    return None if array is None else library.broadcast_to(array, (views, *np.shape(array)))


def _over_views(operation: Callable[[Array, Array], Array], views: Array) -> Array:
    # Slices fuse with their neighbours, where a reduction over a short axis would not.
    return reduce(operation, list(views))[None]


def _mean(views: Array) -> Array:
    return _over_views(jnp.add, views) * (1 / len(views))


def _cumulants(logs: Array, lam: Array) -> tuple[Array, Array, Array]:
    """For each class: J/λ over the views, its slope in each view's log-probability, and in λ."""
    above = jnp.where(logs > -jnp.inf, _over_views(jnp.maximum, logs) - logs, 0)
    near = lam * _over_views(jnp.maximum, above) < jnp.finfo(lam.dtype).eps ** (1 / 3)
    changes = jnp.expm1(-lam * above)
    mean, excess = _mean(above), _mean(changes)
    slopes = (changes - excess) / (len(logs) * (1 + excess))
    over_lam = 1 / jnp.where(near, 1, lam)
    far = mean + jnp.log1p(excess) * over_lam
    far_slope = -(_over_views(jnp.add, slopes * above) + far) * over_lam
    # Near λ = 0 the series keeps the digits that those differences lose.
    centred = jnp.where(near, above - mean, 0)
    second, third = _mean(centred**2), _mean(centred**3)
    return (
        jnp.where(near, lam * (second / 2 - lam * third / 6), far),
        slopes,
        jnp.where(near, second / 2 - lam * third / 3, far_slope),
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _penalty(classes: int, logs: Array, predicted: Array, lam: Array) -> Array:
    endless = (_over_views(jnp.minimum, logs) == -jnp.inf) & (predicted > 0) & (lam > 0)
    return jnp.sum(
        jnp.where(endless, jnp.inf, predicted * _cumulants(logs, lam)[0]), axis=(0, classes)
    )


@_penalty.defjvp
def _tangent(classes: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (logs, predicted, lam), (d_logs, _, d_lam) = primals, tangents
    _, slopes, by_lam = _cumulants(logs, lam)
    by_views = jnp.sum(predicted * slopes * d_logs, axis=(0, classes))
    return _penalty(classes, *primals), by_views + jnp.sum(predicted * by_lam, (0, classes)) * d_lam


@jax.jit
def _with_cumulant(predictions: Predictions, lam: Array, strength: Array) -> Array:
    logits, where = as_floats(predictions.logits, "logits"), predictions.where
    lam, strength = (jnp.asarray(x).astype(logits.dtype) for x in (lam, strength))
    if where is not None:
        logits = jnp.where(where.astype(bool)[..., None], logits, 0)
    classes = 1 if logits.shape[-1] < _SHORT_ROW else -1
    logits = jnp.moveaxis(logits, -1, classes)
    logs = jax.nn.log_softmax(logits, classes)
    predicted = lax.stop_gradient(_mean(jax.nn.softmax(logits, classes)))
    penalty = _penalty(classes, logs, predicted, jnp.minimum(lam, _LARGEST_LAM))
    penalty = jnp.where((strength == 0) & (penalty == jnp.inf), 0, penalty)
    total = losses_of(predictions).mean(0) + strength * penalty
    return total * nan_unless((lam >= 0) & (strength >= 0), total.dtype)
