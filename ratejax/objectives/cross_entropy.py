"""The per-example log loss."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from ratejax.core.inputs import Values, as_array, as_floats, broadcast_to_losses, check_range


def log_loss(logits: Values, labels: Values, *, where: Values | None = None) -> Array:
    """The loss -log softmax(logits)[label] of each example, exact also far below 1e-7.

    The usual log-softmax rounds the losses of confident examples to 0, and the ties that result
    make the inverse rate saturate early.

    Args:
        logits: Shape (..., classes). A logit of -∞ rules its class out. For one binary logit z,
            pass the two logits (0, z).
        labels: Integers in [0, classes), of shape (...) or of its last axes. A label out of range
            is an error if it is concrete, and gives NaN if it is traced.
        where: A mask of shape (...), for padding. A masked example has loss 0 and gradient 0,
            whatever its label and logits.

    Returns:
        Losses of shape (...), in float32 or wider.

    Examples:
        >>> print(f"{rj.log_loss(jnp.array([40.0, 0.0]), 0):.3e}")
        4.248e-18
    """
    logits, labels = as_array(logits), as_array(labels, keep_integers=True)
    where = None if where is None else as_array(where)
    shape, label_shape = np.shape(logits), np.shape(labels)
    if (
        not shape
        or shape[-1] == 0
        or (label_shape and shape[:-1][-len(label_shape) :] != label_shape)
    ):
        raise ValueError(
            f"`logits` of shape {shape} do not fit `labels` of shape {label_shape}. Pass logits "
            "(..., classes) and one class index per example, without a trailing axis."
        )
    if not jnp.issubdtype(jnp.result_type(labels), jnp.integer):
        raise TypeError(
            f"`labels` must be class indices, got {jnp.result_type(labels)}. "
            "Use labels.astype(int), or argmax for one-hot labels."
        )
    if not isinstance(labels, Tracer) and not isinstance(where, Tracer):
        used = labels
        if where is not None:
            with jax.ensure_compile_time_eval():
                used = np.where(broadcast_to_losses(where, "where", shape[:-1], -1), labels, 0)
        check_range(used, "labels", 0, shape[-1] - 1, "Mask padding with `where=`.")
    return _log_loss(logits, labels, where)


@jax.jit
def _log_loss(logits: Array, labels: Array, where: Array | None) -> Array:
    logits = as_floats(logits, "logits")
    shape, count = logits.shape[:-1], logits.shape[-1]
    labels = jnp.broadcast_to(labels, shape).astype(jnp.int32)
    kept = jnp.asarray(True)
    if where is not None:
        kept = broadcast_to_losses(where, "where", shape, -1).astype(bool)
        logits = jnp.where(kept[..., None], logits, 0)

    def logit_of(index: Array) -> tuple[Array, Array]:
        chosen = jax.nn.one_hot(index, count, dtype=bool)
        return chosen, jnp.sum(jnp.where(chosen, logits, 0), axis=-1)

    # The largest logit's term is exactly 1, so log1p of the others loses nothing.
    best = jnp.argmax(logits, axis=-1).astype(jnp.int32)
    is_best, top = logit_of(best)
    others = jnp.sum(jnp.exp(jnp.where(is_best, -jnp.inf, logits - top[..., None])), axis=-1)
    losses = jnp.where(labels == best, 0, top - logit_of(labels)[1]) + jnp.log1p(others)
    valid = (labels >= 0) & (labels < count) & (top > -jnp.inf)
    return jnp.where(kept, jnp.where(valid, losses, jnp.nan), 0)
