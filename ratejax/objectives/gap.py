"""A regularizer whose strength follows the over-confidence on examples that it withholds."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.scipy.special import entr

from ratejax.core.devices import replicated
from ratejax.core.inputs import (
    Examples,
    Per,
    Values,
    as_array,
    as_floats,
    as_indices,
    check_indices,
    checked_count,
    checked_losses,
    nan_unless,
)
from ratejax.objectives.batch import as_batch, of_all_devices
from ratejax.objectives.predictions import CONVINCING, checked_predictions
from ratejax.objectives.transforms import LossTransform, check_state

# docs/results.md says how these were chosen.
_SOFTENING = 3.0  # the temperature at which two views are compared
_RENEWAL = 0.5  # a visit's share of an example's memory
_MOST_PULL = 0.8
_CAUTION = 0.5  # standard errors that the gap must exceed

_LEAST_LOG = -30.0  # a class that a visit rules out must not make the divergence infinite
_ROUNDING = 1 / 16  # far over that of a log loss in bfloat16, relative to the numbers in it
_GOLDEN = 2654435769  # 2³²/φ, whose multiples spread evenly over any stretch or stride of ids
_MOST_REMEMBERED = 2**31  # examples × classes: 8 GB


class _Moments(NamedTuple):
    """Means over about the last epoch. A surprise is a loss less the model's entropy."""

    withheld_loss: Array
    surprise: Array
    squared_surprise: Array
    training_loss: Array
    training_entropy: Array

    @property
    def gap(self) -> Array:
        """A model that is as wrong on its training examples needs more training, not restraint."""
        return jnp.minimum(self.surprise, self.withheld_loss - self.training_loss)


class GapState(NamedTuple):
    """The state of `gap_transform`. A batch that is not finite leaves it as it was.

    Attributes:
        pull: The memory's share of the objective, from 0 to 0.8.
        moments: Recent means of the loss and the entropy, for withheld examples and for the others.
        visits: How many examples have been visited.
        phase: Decides which examples are withheld.
        memory: Each example's softened past predictions; zeros before its first visit.
    """

    pull: Array
    moments: _Moments
    visits: Array
    phase: Array
    memory: Array


class GapDiagnostics(NamedTuple):
    """What `gap_transform` did on one step. No gradient flows through it.

    Attributes:
        gap: The withheld examples' recent log loss, less the model's entropy on them or less the
            training loss, whichever is larger.
        pull: The memory's share of the objective. At 0 the objective is the mean loss.
        visited: The share of the examples that it has met. If this is not near 1 after an epoch,
            `ids` or `num_examples` is wrong.
        regularizer: The objective less the mean loss of the examples that it trains on. It may be
            negative.
        converged: Whether the batch was finite, its ids were in range, and its losses fitted its
            logits. If not, the objective is NaN.
    """

    gap: Array
    pull: Array
    visited: Array
    regularizer: Array
    converged: Array


def _withheld_count(num_examples: int) -> float:
    """Their noise falls as the root of their number, and their cost grows as their share."""
    return min(1.5 * math.sqrt(num_examples), num_examples / 20)


def _is_withheld(ids: Array, state: GapState) -> Array:
    share = _withheld_count(len(state.memory)) / len(state.memory)
    return ids.astype(jnp.uint32) * np.uint32(_GOLDEN) + state.phase < np.uint32(share * 2**32)


def _steered(
    state: GapState, losses: Array, logits: Array, weights: Array, withheld: Array
) -> GapState:
    """The moments and the pull after a batch, whose weights have a mean of 1."""
    n = len(state.memory)
    count = max(_withheld_count(n), 1)
    entropies = entr(jax.nn.softmax(logits)).sum(-1)
    surprises = losses - entropies
    news = jnp.stack([losses, surprises, surprises**2, losses, entropies]).astype(jnp.float32)
    weights = weights.astype(jnp.float32)
    apart, trained = (jnp.where(x, weights, 0) for x in (withheld, ~withheld))
    shares = jnp.stack([apart / count] * 3 + [trained / max(n - count, 1)] * 2)
    before = jnp.stack(state.moments)
    changes = jnp.sum((news - before[:, None]) * shares, axis=1)
    moments = _Moments(*(before + changes / jnp.maximum(shares.sum(1), 1)))
    error = jnp.sqrt(jnp.maximum(moments.squared_surprise - moments.surprise**2, 0) / count)
    epochs = jnp.sum(weights != 0, dtype=jnp.float32) / n
    rise = epochs * (moments.gap - _CAUTION * error) / jnp.maximum(moments.withheld_loss, 1e-9)
    # A model that is sure of its mistakes on training examples must not be held to them.
    trust = jnp.clip(
        2 * moments.training_entropy / jnp.maximum(moments.training_loss, 1e-9) - 1, 0, 1
    )
    return state._replace(moments=moments, pull=jnp.clip(state.pull + rise, 0, _MOST_PULL * trust))


def _could_be_log_losses(losses: Array, logits: Array) -> Array:
    """Whatever its label, a log loss lies between those of the best class and of the worst."""
    top, normaliser = logits.max(-1), jax.nn.logsumexp(logits, axis=-1)
    least, most = normaliser - top, normaliser - logits.min(-1)
    return jnp.abs(losses - jnp.clip(losses, least, most)) <= _ROUNDING * (1 + losses + abs(top))


def _mean(terms: Array, weights: Array) -> Array:
    total = jnp.sum(weights)
    return jnp.sum(terms * weights) / jnp.where(total > 0, total, 1)


@partial(jax.jit, static_argnums=(0, 1))
def _update(
    per: Per | None,
    axis_name: Hashable | None,
    state: GapState,
    examples: Examples,
    logits: Array,
    ids: Array,
) -> tuple[tuple[Array, GapState, GapDiagnostics], Array]:
    """What `update` returns, and whether some finite loss cannot be that of its logits."""
    batch = as_batch(examples, None, ..., per, axis_name, ids)
    assert batch.groups is not None
    dtype, (n, classes) = batch.losses.dtype, state.memory.shape
    kept = (batch.weights != 0) & ~batch.empty
    ids, known = as_indices(batch.groups, n)
    logits = replicated(as_floats(logits, "logits")).reshape(-1, classes)
    logits = of_all_devices(logits.T, axis_name).T
    logits = jnp.where(kept[:, None], logits.astype(dtype), 0)
    losses = jnp.where(kept, batch.losses + batch.origin, 0)
    withheld = _is_withheld(ids, state)
    weights = jnp.where(kept, batch.weights / _mean(batch.weights, kept.astype(dtype)), 0)

    steered = _steered(state, *lax.stop_gradient((losses, logits, weights)), withheld)

    recalled = state.memory.at[ids].get(mode="clip")
    seen, logs = recalled.any(-1), jax.nn.log_softmax(logits / _SOFTENING)
    past = recalled.astype(dtype)
    divergences = -jnp.sum(entr(past) + past * jnp.maximum(logs, _LEAST_LOG), axis=-1)
    # Softening shrinks the gradient by the square of the temperature.
    changes = jnp.where(seen, _SOFTENING**2 * divergences - losses, 0)
    trained = jnp.where(withheld, 0, weights)
    regularizer = steered.pull.astype(dtype) * _mean(changes, trained)
    value = _mean(losses, trained) + regularizer

    valid = jnp.all((known & (weights > 0) & ~jnp.isnan(logs).any(-1)) | ~kept)
    valid &= jnp.isfinite(value)
    # Scaled losses would hide the gap, and so switch the regularizer off unseen.
    foreign = valid & jnp.any(kept & ~_could_be_log_losses(*lax.stop_gradient((losses, logits))))
    valid &= ~foreign
    present = lax.stop_gradient(jnp.exp(logs)).astype(jnp.float32)
    rows = jnp.where(seen[:, None], recalled + _RENEWAL * (present - recalled), present)
    # Only the batch's rows are touched, as a step must not cost a pass over the memory.
    memory = state.memory.at[jnp.where(kept & valid, ids, n)].set(rows, mode="drop")
    state = state._replace(
        pull=jnp.where(valid, steered.pull, state.pull),
        moments=jax.tree.map(partial(jnp.where, valid), steered.moments, state.moments),
        visits=state.visits + jnp.sum(kept & valid & ~seen, dtype=jnp.int32),
        memory=memory,
    )
    visited = jnp.minimum(state.visits.astype(jnp.float32) / n, 1)
    added = lax.stop_gradient(regularizer)
    info = GapDiagnostics(state.moments.gap, state.pull, visited, added, valid)
    return (value * nan_unless(valid, dtype), state, info), foreign


def _mostly_repeated(ids: Any, kept: Any, num_examples: int) -> bool:
    if isinstance(ids, Tracer) or isinstance(kept, Tracer):
        return False
    used = np.asarray(ids)[np.broadcast_to(kept is None or kept, np.shape(ids)).astype(bool)]
    return 4 * len(np.unique(used)) < min(len(used), num_examples) and len(used) >= CONVINCING


def _checked_views(
    examples: Examples, logits: Any, ids: Any, shape: tuple[int, int]
) -> tuple[Any, Any]:
    """The logits and ids of the examples, for a memory of this shape, ready to pass into jit."""
    if logits is None or ids is None:
        raise TypeError(
            "This transform remembers each example's predictions. Pass update the `logits=` behind "
            "the losses, and `ids=`, each example's row in the training set."
        )
    own, ids = np.shape(examples.losses), as_array(ids, keep_integers=True)
    logits = checked_predictions(logits, 0).logits
    if np.shape(logits)[:-1] != own or np.shape(ids) != own:
        raise ValueError(
            f"Each loss needs a row of `logits` and one of `ids`, but the shapes are {own}, "
            f"{np.shape(logits)} and {np.shape(ids)}. For a binary logit, pass logits[..., None]."
        )
    if (classes := np.shape(logits)[-1]) != shape[1]:
        raise ValueError(
            f"`num_classes` is {shape[1]}, but `logits` has {classes}. Set them alike."
        )
    remedy = "An id is the example's row in the training set, the same in every epoch."
    check_indices(ids, kept := examples.counted, "ids", shape[0], remedy)
    if jnp.result_type(ids) == np.bool_ or _mostly_repeated(ids, kept, shape[0]):
        raise ValueError(f"`ids` takes too few values: it may hold labels or a mask. {remedy}")
    return logits, ids


def gap_transform(
    num_examples: int, num_classes: int, *, key: Array | None = None
) -> LossTransform:
    """The mean loss until a classifier grows over-confident, and then the restraint it needs.

    It withholds about 1.5·√n of the n examples, or 5% if that is fewer: they pass through the
    model, but their labels are never trained on. While their log loss exceeds both the training
    loss and the model's entropy on them, `pull` rises, and otherwise it falls to 0. Each other
    example's loss becomes

        (1 - pull)·ℓ  +  pull · 9·KL(its remembered prediction ‖ its present one)

    with both predictions softened to softmax(logits/3). Remembering them costs no pass, only
    4·n·classes bytes. Donate the state to your jitted step, or each step will copy it. It is a
    brake: a model trained to convergence without weight decay or augmentation gains nothing.

    Beside the log losses, `update` takes their `logits=`, of shape (..., classes), and `ids=`: each
    example's row in the training set, the same in every epoch. For tokens, pass per="token".

    Args:
        num_examples: n, the number of training examples or tokens.
        num_classes: The number of classes; 2 for one binary logit.
        key: A PRNG key that decides which examples are withheld; by default a fixed choice.

    Returns:
        A `LossTransform` with a `GapState`, which reports `GapDiagnostics`.

    Examples:
        >>> transform = rj.gap_transform(num_examples=50_000, num_classes=3)
        >>> logits, labels, ids = jnp.zeros((2, 3)), jnp.array([0, 2]), jnp.array([17, 4021])
        >>> losses = rj.log_loss(logits, labels)
        >>> value, state, info = transform.update(losses, transform.init(), logits=logits, ids=ids)
        >>> print(f"{value:.3f}", info.pull)
        1.099 0.0

    References:
        The memory is that of temporal ensembling (Laine and Aila, 2017) and of progressive
        self-distillation (Kim et al., 2021). AdaFocal (Ghosh et al., 2022) steers a loss by
        held-out data.
    """
    shape = checked_count(num_examples, "num_examples"), checked_count(num_classes, "num_classes")
    shape = shape[0], max(shape[1], 2)  # one binary logit stands for two classes
    if isinstance(key, int):
        raise TypeError(f"`key` is a PRNG key: pass jax.random.key({key}).")
    if math.prod(shape) > _MOST_REMEMBERED:
        raise ValueError(
            f"Remembering {shape[0]:,} examples of {shape[1]:,} classes would take "
            f"{4e-9 * math.prod(shape):,.0f} GB, and the limit is 8.6. Train on the mean loss, and "
            "then use rj.fit_temperature."
        )

    def init() -> GapState:
        phase = jax.random.bits(jax.random.key(0) if key is None else key, (), jnp.uint32)
        pull, *moments = jnp.zeros(1 + len(_Moments._fields), jnp.float32)
        visits, memory = jnp.zeros((), jnp.int32), jnp.zeros(shape, jnp.float32)
        return GapState(pull, _Moments(*moments), visits, phase, memory)

    def update(
        losses: Values,
        state: Any,
        *,
        weights: Values | None = None,
        where: Values | None = None,
        groups: Values | None = None,
        logits: Values | None = None,
        ids: Values | None = None,
        per: Per | None = None,
        key: Array | None = None,
        axis_name: Hashable | None = None,
    ) -> tuple[Array, Any, Any]:
        check_state(state, first_state)
        if state.memory.shape != shape:
            raise ValueError(f"`state` has a memory of shape {state.memory.shape}, not {shape}.")
        if per == "sequence":
            raise ValueError('This transform remembers each token. Pass per="token".')
        examples = checked_losses(losses, weights, where, per=per)
        views = _checked_views(examples, logits, ids, shape)
        result, foreign = _update(per, axis_name, state, examples, *views)
        if not isinstance(foreign, Tracer) and foreign:
            raise ValueError(
                "`losses` are not the log losses of `logits`. Pass rj.log_loss(logits, labels) as "
                "it is, any class weights as `weights=` and any mask as `where=`. Scale or add to "
                "the objective after `update`."
            )
        return result

    first_state = jax.eval_shape(init)
    return LossTransform(init, update)
