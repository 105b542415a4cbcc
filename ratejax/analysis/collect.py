"""Per-example losses of any model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from ratejax.core.inputs import as_array, as_floats, both, checked_mask, unmasked
from ratejax.core.narrowing import will_be_narrowed
from ratejax.core.padding import round_length
from ratejax.core.sketches import Sketch, merge, sketch
from ratejax.objectives.cross_entropy import log_loss
from ratejax.objectives.predictions import CONVINCING, checked_predictions

Apply = Callable[[Any], Any]
Loss = Callable[[Any, Any], Any]


def _scored(apply: Apply, loss: Loss, inputs: Any, targets: Any, mask: Any = None) -> np.ndarray:
    """One batch's losses: flat, or masked and of shape (sequences, tokens)."""
    mask, outputs, count = checked_mask(mask, "mask"), apply(inputs), len(targets)
    # Padding's labels may be out of range.
    options: Any = {"where": mask} if loss is log_loss and mask is not None else {}
    losses, valid = unmasked(loss(outputs, targets, **options))
    losses = np.asarray(losses, np.promote_types(np.asarray(losses).dtype, np.float32))
    if losses.shape[:1] != (count,) or (mask is None and losses.size != count):
        raise ValueError(
            f"`loss` gave shape {losses.shape} for {count} examples. It must give one loss for "
            'each, with no mean over the batch: in PyTorch and Keras, set reduction="none". '
            "For tokens or pixels, let each batch be (inputs, targets, mask)."
        )
    if not count:
        return np.ravel(losses)
    if mask is not None:
        if np.squeeze(mask).shape != np.squeeze(losses).shape:
            raise ValueError(
                f"`mask` has shape {np.shape(mask)}, but `loss` gave shape {np.shape(losses)}. "
                "Give it one entry for each loss; where targets are shifted, shift it with them."
            )
        valid = both(valid, np.reshape(np.asarray(mask), np.shape(losses)))
    shape = (count, -1) if mask is not None and np.ndim(mask) > 1 else (count,)
    losses = np.reshape(losses, shape)
    return losses if valid is None else np.ma.array(losses, mask=~valid.reshape(shape))


def _watched(apply: Apply) -> Apply:
    """Check the first binary logits together: a small batch may hide a sigmoid."""
    first: list[np.ndarray] = []

    def watched(inputs: Any) -> Any:
        outputs = apply(inputs)
        if len(first) < CONVINCING and np.shape(outputs)[1:] == (1,):
            first.extend(np.asarray(unmasked(outputs)[0])[:CONVINCING])
            checked_predictions(np.reshape(first, (-1, 1)), 0)
        return outputs

    return watched


def _batch_losses(apply: Apply, batches: Iterable[Any], loss: Loss) -> Iterator[np.ndarray]:
    form, seen, apply = None, False, _watched(apply) if loss is log_loss else apply
    for batch in batches:
        if not isinstance(batch, (tuple, list)) or len(batch) not in ((form,) if form else (2, 3)):
            raise TypeError(
                "Each batch must be a pair (inputs, targets), or each a triple (inputs, targets, "
                f"mask); got {type(batch).__name__}. For one batch pass [(inputs, targets)]."
            )
        form = len(batch)
        if (losses := _scored(apply, loss, *batch)).size:
            seen = True
            yield losses
    if not seen:
        raise ValueError("`batches` has no examples. A generator may have been used up.")


def collect_losses(apply: Apply, batches: Iterable[Any], loss: Loss = log_loss) -> np.ndarray:
    """A model's loss on every example or token, in order.

    Args:
        apply: Maps a batch of inputs to outputs, in JAX, PyTorch, or any framework whose arrays
            NumPy can read. Put the model in evaluation mode.
        batches: Pairs `(inputs, targets)`, of any sizes. For padded tokens, triples
            `(inputs, targets, mask)`, with a mask of shape (sequences, tokens) that is true where
            a target counts. Each batch may be padded to its own length.
        loss: Maps outputs and targets to one loss for each example, or for each entry of the mask.

    Returns:
        The losses, of shape (n,). From tokens, a NumPy masked array of shape (sequences, tokens),
        whose rows `compare` takes as groups. Estimates take it with `axis=None` or `per=`.

    Examples:
        >>> batches = [(jnp.ones((4, 3)), jnp.zeros(4, int)), (jnp.ones((1, 3)), jnp.ones(1, int))]
        >>> rj.collect_losses(lambda x: 2 * x, batches).shape
        (5,)
        >>> targets = jnp.array([[0, 1, 2], [1, -100, -100]])
        >>> losses = rj.collect_losses(jnp.sin, [(jnp.ones((2, 3, 4)), targets, targets != -100)])
        >>> print(losses.shape, losses.count(axis=1))
        (2, 3) [3 1]
    """
    parts = list(_batch_losses(apply, batches, loss))
    if not any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return np.concatenate(parts)
    shape = sum(map(len, parts)), *max(part.shape[1:] for part in parts)
    joined, start = np.ma.array(np.full(shape, np.nan, parts[0].dtype), mask=True), 0
    for part in parts:
        joined[start : start + len(part)][tuple(map(slice, part.shape))] = part
        start += len(part)
    # Whatever drops the mask, as np.asarray does, must not find losses under it.
    return np.ma.array(joined.filled(np.nan), mask=joined.mask, fill_value=np.nan)


def collect_sketch(apply: Apply, batches: Iterable[Any], loss: Loss = log_loss) -> Sketch:
    """The same as `collect_losses`, into one `Sketch` of all the losses, in fixed memory."""
    total = Sketch.empty()
    for losses in _batch_losses(apply, batches, loss):
        # A few lengths serve all batches, as each length is compiled for.
        padded = np.ma.array(np.zeros(round_length(losses.size), losses.dtype), mask=True)
        padded[: losses.size] = losses.ravel()
        total = merge(total, sketch(padded))
    return total


def augmented_losses(loss_fn: Callable[[Array], Any], key: Array, views: int) -> Array:
    """Each example's loss, averaged over random augmentations.

    Its rate function is that of training on augmented data. Averaging never raises the inverse
    rate above that of one random view, as the cumulant is convex in the losses.

    Args:
        loss_fn: Maps a PRNG key to the per-example losses of one augmented view.
        key: A PRNG key.
        views: How many views to average.

    Returns:
        Losses shaped as `loss_fn` gives them, to pass to `rate` or any other estimate.

    Examples:
        >>> def noisy(key):
        ...     return (1 + jax.random.normal(key, (1000,))) ** 2
        >>> one, many = (rj.augmented_losses(noisy, jax.random.key(0), views) for views in (1, 8))
        >>> print(rj.rate(many, 0.5) > rj.rate(one, 0.5))
        True
    """
    if views < 1:
        raise ValueError(f"`views` must be at least 1, got {views}.")
    first, *others = jax.random.split(key, views)

    def view(key: Array) -> Array:
        losses = as_array(loss_fn(key))
        return losses if will_be_narrowed(losses) else as_floats(losses, "losses")

    return sum(map(view, others), view(first)) / views
