"""The log loss with the cumulant across an example's views."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.core.grid import soft_minimum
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
    labels = (np if isinstance(labels, np.ndarray) else jnp).broadcast_to(labels, (shape[0], *own))
    predictions = checked_predictions(logits, labels, None if where is None else where[None])
    return _with_cumulant(predictions, lam, strength)


def _over_views(losses: Array, lam: Array) -> Array:
    """J/λ along the first axis. For a few views this is far cheaper than the solver."""
    above = losses - lax.stop_gradient(losses.min(0, keepdims=True))
    near = lam * above.max(0) < jnp.finfo(losses.dtype).eps ** (1 / 3)
    # Near λ = 0 the series keeps the slope in λ, which the difference below would lose.
    centred = jnp.where(near[None], above - above.mean(0, keepdims=True), 0)
    series = lam * jnp.mean(centred * centred * (1 / 2 - lam * centred / 6), axis=0)
    far = jnp.where(near, 1, lam)
    soft = soft_minimum(jnp.moveaxis(far[None] * above, 0, -1), jnp.ones_like(lam))
    return jnp.where(near, series, above.mean(0) - soft / far)


@jax.jit
def _with_cumulant(predictions: Predictions, lam: Array, strength: Array) -> Array:
    logits, losses, where = (
        as_floats(predictions.logits, "logits"),
        losses_of(predictions),
        predictions.where,
    )
    lam, strength = (jnp.asarray(x).astype(logits.dtype) for x in (lam, strength))
    if where is not None:
        logits = jnp.where(where.astype(bool)[..., None], logits, 0)
    by_label = -jax.nn.log_softmax(logits)
    predicted = lax.stop_gradient(jnp.exp(-by_label).mean(0))
    ruled_out = jnp.isinf(by_label).any(0)
    by_label = jnp.where(ruled_out[None] | (predicted[None] == 0), 0, by_label)
    penalty = jnp.sum(predicted * _over_views(by_label, jnp.minimum(lam, _LARGEST_LAM)), axis=-1)
    endless = jnp.any(ruled_out & (predicted > 0), axis=-1) & (lam > 0) & (strength > 0)
    total = jnp.where(endless, jnp.inf, losses.mean(0) + strength * penalty)
    return total * nan_unless((lam >= 0) & (strength >= 0), total.dtype)
