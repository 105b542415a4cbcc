"""From a per-example loss function to the value and gradient of an objective."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.objectives.transforms import LossTransform, keywords_for

LossFn = Callable[[Any, Any], Any]


def transformed_loss(
    loss_fn: LossFn, transform: LossTransform, *, has_aux: bool = False
) -> Callable[..., tuple[Array, tuple[Any, ...]]]:
    """Turn a per-example loss function into one for `jax.value_and_grad(..., has_aux=True)`.

    Args:
        loss_fn: `loss_fn(params, batch)` gives per-example losses; or a dict with them as "losses",
            and with other keywords of `transform.update`, such as "logits".
        transform: A `LossTransform`.
        has_aux: Whether `loss_fn` gives `(losses, aux)`.

    Returns:
        A function of `(params, batch, state)`, and of the keywords of `transform.update`. It gives
        `(objective, (state, diagnostics))`, or `(objective, (state, diagnostics, aux))`.

    Examples:
        >>> transform = rj.inverse_rate_transform(lam=0.5)
        >>> loss = rj.transformed_loss(lambda w, x: (w - x) ** 2, transform)
        >>> value_and_grad = jax.value_and_grad(loss, has_aux=True)
        >>> (value, (state, info)), grad = value_and_grad(0.0, jnp.arange(4.0), transform.init())
        >>> print(f"{value:.2f} {grad:.2f}")
        5.35 -4.96
    """

    def loss(params: Any, batch: Any, state: Any, **options: Any) -> tuple[Array, tuple[Any, ...]]:
        losses, *aux = _outputs(loss_fn(params, batch), has_aux)
        losses, keywords = _with_keywords(losses)
        keywords = keywords_for(transform, **keywords, **options)
        objective, state, diagnostics = transform.update(losses, state, **keywords)
        return objective, (state, diagnostics, *aux)

    return loss


def _with_keywords(losses: Any) -> tuple[Any, dict[str, Any]]:
    keywords = dict(losses) if isinstance(losses, dict) else {"losses": losses}
    if "losses" not in keywords:
        raise TypeError(f'A dict from `loss_fn` needs the key "losses", got {list(keywords)}.')
    return keywords.pop("losses"), keywords


def _outputs(result: Any, has_aux: bool) -> tuple[Any, ...]:
    if isinstance(result, tuple) != has_aux or (has_aux and len(result) != 2):
        raise TypeError("`loss_fn` must give losses, or `(losses, aux)` with has_aux=True.")
    return result if has_aux else (result,)


def _batch_size(batch: Any) -> int:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
    sizes = {shape[0] for shape in shapes if shape}
    lone_key = any(
        isinstance(leaf, Array)
        and not leaf.shape
        and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        for leaf in jax.tree.leaves(batch)
    )
    if len(sizes) != 1 or lone_key:
        raise ValueError(
            f"Each array in the batch needs the examples as its first axis, got shapes {shapes}. "
            "Give each example its own key, with jax.random.split(key, batch_size)."
        )
    return sizes.pop()


def _on_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to each array of examples, and leave scalars as they are."""
    return jax.tree.map(lambda x: function(x) if jnp.ndim(x) else x, batch)


def _map_microbatches(function: Callable[[Any], Any], batch: Any, count: int) -> Any:
    """Apply a function to `count` equal parts of a batch, and stack what it gives.

    Part i holds every `count`-th example from the i-th, so it spans all devices of a sharded batch.
    """
    parts = _on_arrays(lambda x: x.reshape(-1, count, *x.shape[1:]), batch)

    def one(index: Array) -> Any:
        return function(_on_arrays(lambda x: lax.dynamic_index_in_dim(x, index, 1, False), parts))

    # The backward pass recomputes each part's activations, so only one part's are ever held.
    return lax.map(jax.checkpoint(one, prevent_cse=False), jnp.arange(count))


def _microbatched(loss_fn: LossFn, microbatches: int, has_aux: bool) -> LossFn:
    """`loss_fn` on a whole batch, run a microbatch at a time."""

    def on_doubled(params: Any, batch: Any) -> Any:
        return loss_fn(params, _on_arrays(lambda x: jnp.concatenate([x, x]), batch))

    def whole(params: Any, batch: Any) -> Any:
        n = _batch_size(batch)
        # An output has a row for each example if it grows with the batch.
        doubled = jax.eval_shape(on_doubled, params, batch)
        if _with_keywords(_outputs(doubled, has_aux)[0])[0].shape[:1] != (2 * n,):
            raise ValueError("`loss_fn` must give a loss for each example, not a mean.")

        # Gradients add up in the dtype of what the loop reads, and half precision would lose them.
        wide = jax.tree.map(_widened, params)

        def on_part(part: Any) -> Any:
            narrow = jax.tree.map(lambda x, p: x if x is p else x.astype(p.dtype), wide, params)
            return loss_fn(narrow, part)

        def group(examples: slice, parts: int) -> Any:
            return _map_microbatches(on_part, _on_arrays(lambda x: x[examples], batch), parts)

        def join(probe: jax.ShapeDtypeStruct, *stacks: Array) -> Array:
            if stacks[-1].shape[1:] != probe.shape:
                stacks = tuple(jnp.swapaxes(x, 0, 1).reshape(-1, *x.shape[2:]) for x in stacks)
            return jnp.concatenate(stacks)

        count = min(microbatches, n)
        size, larger = divmod(n, count)  # `larger` of the parts hold one more example
        cut = larger * (size + 1)
        first = [group(slice(cut), larger)] if larger else []
        return jax.tree.map(join, doubled, *first, group(slice(cut, n), count - larger))

    return whole


def _widened(x: Any) -> Any:
    half = getattr(x, "dtype", None) in (jnp.float16, jnp.bfloat16)
    return x.astype(jnp.float32) if half else x


def microbatched_value_and_grad(
    loss_fn: LossFn,
    objective: Callable[[Array, Any], Array] | LossTransform,
    microbatches: int,
    *,
    has_aux: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """The whole batch's value and gradient, in the activation memory of one microbatch.

    Averaging the gradients of microbatches optimises another objective, as the regularizer is not
    a sum over examples. This finds all the losses first, then runs each microbatch again to pull
    back its share of the gradient, at the cost of one more forward pass. It is exact where an
    example's loss does not depend on the others, which batch norm in training mode breaks.

    Args:
        loss_fn: `loss_fn(params, microbatch)` gives per-example losses. Each array of the batch has
            the examples as its first axis, masks and PRNG keys too; scalars are passed whole.
        objective: `objective(losses, batch)`, which gives a scalar; or a `LossTransform`.
        microbatches: How many parts to run. It need not divide the batch size.
        has_aux: Whether `loss_fn` gives `(losses, aux)`. Per-example arrays in `aux` come back for
            the whole batch, in order. Any other comes back stacked, with a row per microbatch.

    Returns:
        A function of `(params, batch)` that gives `(value, grads)`, or `((value, aux), grads)`.
        For a transform it is `jax.value_and_grad(transformed_loss(...), has_aux=True)`.

    Examples:
        >>> value_and_grad = rj.microbatched_value_and_grad(
        ...     lambda w, x: (w - x) ** 2,
        ...     lambda losses, batch: rj.regularized_loss(losses, lam=0.5),
        ...     microbatches=2,
        ... )
        >>> print("{:.2f} {:.2f}".format(*value_and_grad(0.0, jnp.arange(4.0))))
        5.35 -4.96
    """
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ValueError(f"`microbatches` must be a positive Python int, got {microbatches!r}.")
    losses_fn = _microbatched(loss_fn, microbatches, has_aux)
    if isinstance(objective, LossTransform):
        loss = transformed_loss(losses_fn, objective, has_aux=has_aux)
        return jax.value_and_grad(loss, has_aux=True)

    def value(params: Any, batch: Any) -> Any:
        losses, *aux = _outputs(losses_fn(params, batch), has_aux)
        return (objective(losses, batch), *aux) if has_aux else objective(losses, batch)

    return jax.value_and_grad(value, has_aux=has_aux)
