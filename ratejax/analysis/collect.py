"""Per-example losses of any model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from ratejax.core.inputs import as_array, as_floats
from ratejax.core.sketches import Sketch, merge, sketch
from ratejax.objectives.cross_entropy import log_loss

Apply = Callable[[Any], Any]
Loss = Callable[[Any, Any], Any]


def _batch_losses(apply: Apply, batches: Iterable[Any], loss: Loss) -> Iterator[Array]:
    losses = None
    for batch in batches:
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            raise TypeError(
                f"Each batch must be a pair (inputs, targets), got {type(batch).__name__}. "
                "For one batch pass [(inputs, targets)]."
            )
        inputs, targets = batch
        losses = as_floats(as_array(loss(apply(inputs), targets)), "losses")
        if losses.shape not in ((len(targets),), (len(targets), 1)):
            raise ValueError(
                f"`loss` gave shape {losses.shape} for {len(targets)} examples. It must give one "
                "loss for each, with no mean over the batch."
            )
        if len(losses):
            yield losses.ravel()
    if losses is None:
        raise ValueError("`batches` is empty. If it is a generator, it may have been used up.")


def collect_losses(apply: Apply, batches: Iterable[Any], loss: Loss = log_loss) -> np.ndarray:
    """A model's loss on every example, in order.

    Args:
        apply: Maps a batch of inputs to outputs, in any framework whose arrays NumPy can read.
            Put the model in evaluation mode; in PyTorch, return `logits.detach().float().cpu()`.
        batches: Pairs `(inputs, targets)`, of any sizes.
        loss: Maps outputs and targets to one loss for each example.

    Returns:
        The losses, of shape (n,).

    Examples:
        >>> batches = [(jnp.ones((4, 3)), jnp.zeros(4, int)), (jnp.ones((1, 3)), jnp.ones(1, int))]
        >>> rj.collect_losses(lambda x: 2 * x, batches).shape
        (5,)
    """
    return np.concatenate([np.asarray(x) for x in _batch_losses(apply, batches, loss)])


def collect_sketch(apply: Apply, batches: Iterable[Any], loss: Loss = log_loss) -> Sketch:
    """The same as `collect_losses`, into a `Sketch`, in constant memory."""
    total = Sketch.empty()
    for losses in _batch_losses(apply, batches, loss):
        total = merge(total, sketch(losses))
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
        return as_floats(as_array(loss_fn(key)), "losses")

    return sum(map(view, others), view(first)) / views
