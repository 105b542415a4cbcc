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
    broadcast_to_losses,
    check_range,
    nan_unless,
)
from ratejax.objectives.cross_entropy import log_loss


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
    constant in the gradient. Training fits only the true label's losses, so the others still show
    how much the loss varies. At λ = 1 the sum is the mean over views of KL(p‖the view's
    prediction), a consistency penalty. It is a loss for each example, so take the mean as usual.

    Args:
        logits: Shape (views, ..., classes), with two or more views of each example.
        labels: Class indices, of shape (...).
        lam: λ, a scalar of at least 0.
        strength: A scalar of at least 0. At 0 the result is the mean loss over the views.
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
    shape = np.shape(logits)
    if len(shape) < 2 or shape[0] < 2 or shape[1:-1] != np.shape(labels):
        raise ValueError(
            f"`logits` of shape {shape} do not fit `labels` of shape {np.shape(labels)}. Stack the "
            "logits of two or more views on a first axis, and give each example's label once."
        )
    lam, strength = as_array(lam), as_array(strength)
    for name, value in ("lam", lam), ("strength", strength):
        if np.ndim(value):
            raise ValueError(f"`{name}` must be a scalar, got shape {np.shape(value)}. Use vmap.")
        check_range(value, name, 0)
    where = None if where is None else as_array(where)
    return _with_cumulant(log_loss(logits, labels, where=where), logits, lam, strength, where)


@jax.jit
def _with_cumulant(
    losses: Array, logits: Array, lam: Array, strength: Array, where: Array | None
) -> Array:
    logits = as_floats(logits, "logits")
    lam, strength = (jnp.asarray(x).astype(logits.dtype) for x in (lam, strength))
    if where is not None:
        kept = broadcast_to_losses(where, "where", losses.shape, -1).astype(bool)
        logits = jnp.where(kept[..., None], logits, 0)
    by_label = -jax.nn.log_softmax(logits)
    predicted = lax.stop_gradient(jnp.exp(-by_label).mean(0))
    by_label = jnp.where(predicted[None] > 0, by_label, 0)  # a class that every view rules out
    # J/λ is the mean less the soft minimum, which for a few views is far cheaper than the solver.
    soft = soft_minimum(jnp.moveaxis(by_label, 0, -1), 1 / jnp.where(lam == 0, 1, lam))
    # The penalty vanishes at λ = 0, but its slope does not.
    penalties = jnp.where(lam == 0, lam * by_label.var(0) / 2, by_label.mean(0) - soft)
    total = losses.mean(0) + strength * jnp.sum(predicted * penalties, axis=-1)
    return total * nan_unless((lam >= 0) & (strength >= 0), total.dtype)
