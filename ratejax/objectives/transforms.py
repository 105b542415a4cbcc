"""Objectives with schedules, state and diagnostics, in the manner of Optax's transformations."""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core import tilts
from ratejax.core.estimates import Tail, tail_sign, tilt
from ratejax.core.grid import Grid, best_lam
from ratejax.core.groups import checked_groups
from ratejax.core.inputs import (
    Examples,
    Per,
    Values,
    as_array,
    check_range,
    checked_losses,
    checked_points,
    checked_scalar,
    nan_unless,
    only_one,
)
from ratejax.core.sketches import TIER, Sketch, as_points, one_tier
from ratejax.core.solver import Given
from ratejax.core.tilts import Tilt
from ratejax.objectives.batch import Batch, as_batch
from ratejax.objectives.regularizer import checked_method, checked_overlap, regularized, split

ScalarOrSchedule = Values | Callable[[Any], Any]

# A tilt finds an extreme however small its weight, so old losses must be dropped, not just faded.
FORGOTTEN = 0.01  # of a new example's weight


class Diagnostics(NamedTuple):
    """What a loss transform did on one step. No gradient flows through it.

    Attributes:
        lam: The λ in use: fixed, solved, or the grid's best. NaN if it was not found.
        s: The divergence that was asked for, or else the one that the fixed λ reached.
        regularizer: The objective at strength 1, less the mean loss.
        negative_share: The share of the tilted examples whose implicit weight is negative.
        saturated: Whether s is more than the losses allow, so that only their extreme counts.
        converged: Whether λ was found: false if the solver gave up or the batch is not finite.
    """

    lam: Array
    s: Array
    regularizer: Array
    negative_share: Array
    saturated: Array

    @property
    def converged(self) -> Array:
        return ~jnp.isnan(self.lam)


class TransformState(NamedTuple):
    """The state of a loss transform. A batch that is not finite leaves it as it was.

    Attributes:
        step: The number of steps taken, which schedules read.
        recent: A sketch of recent losses if the transform has a `decay`, else None.
    """

    step: Array
    recent: Sketch | None


class Update(Protocol):
    """The step of a loss transform. `LossTransform` explains its keywords."""

    def __call__(
        self,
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
    ) -> tuple[Array, Any, Any]: ...


class LossTransform(NamedTuple):
    """A pair of pure functions that turn per-example losses into a scalar objective.

    Attributes:
        init: `init()` gives the first state.
        update: `update(losses, state)` gives the objective, the new state and the diagnostics. It
            takes `weights`, `where`, `per`, `key` and `axis_name` as `regularized_loss` does,
            `groups` as `group_means` does, and `logits` and `ids` as `gap_transform` says. A
            transform ignores any of the last three that it does not need.

    Examples:
        >>> transform = rj.inverse_rate_transform(lam=0.5, overlap=0.5)
        >>> objective, state, info = transform.update(jnp.array([0, 1, 2, 7]), transform.init())
        >>> print(f"{objective:.2f} = 2.5 + {info.regularizer:.2f}")
        5.83 = 2.5 + 3.33
    """

    init: Callable[[], Any]
    update: Update


def checked_strength(strength: Values) -> Values:
    """A `strength` argument, ready to pass into jit."""
    remedy = "It is the factor on what the objective adds to the mean loss."
    return checked_scalar(strength, "strength", 0, remedy=remedy)


def check_state(state: Any, expected: Any) -> None:
    """Refuse the state of another transform."""
    if jax.tree.structure(state) != jax.tree.structure(expected):
        raise TypeError(
            f"`state` is not this transform's: got {type(state).__name__}. Call "
            "update(losses, state) with the state from `init()` or from the last update."
        )


def keywords_for(transform: LossTransform, **keywords: Any) -> dict[str, Any]:
    """The keywords for its `update`. A user's own need not take those that it would ignore."""
    taken = inspect.signature(transform.update).parameters
    takes_all = any(x.kind is x.VAR_KEYWORD for x in taken.values())
    unwanted = {
        name
        for name in ("groups", "logits", "ids")
        if keywords.get(name) is None or not (takes_all or name in taken)
    }
    return {name: x for name, x in keywords.items() if name not in unwanted}


def loss_transform(
    init: Callable[[], Any],
    objective: Callable[[Batch, Any], tuple[Array, Any, Callable[..., Any]]],
    strength: ScalarOrSchedule,
    num_groups: int | None = None,
    sketched: bool = False,
) -> LossTransform:
    """A transform from its objective at strength 1.

    `objective(batch, state)` gives its value less the batch's origin, the next state, and its
    diagnostics as a function of `regularizer`. This counts the steps, in the state's `step`.
    """
    strength_at = schedule(strength, "strength", checked_strength)
    first_state = jax.eval_shape(init)

    @partial(jax.jit, static_argnums=(0, 1))
    def compiled(
        per: Per | None, axis_name: Hashable | None, state: Any, examples: Examples, *arrays: Any
    ) -> tuple[Array, Any, Any]:
        key, groups = arrays
        batch = as_batch(examples, key, ..., per, axis_name, groups)
        full, advanced, diagnostics = objective(batch, state)
        full, mean = jnp.where(batch.empty, 0, full), tilts.mean(batch.losses, batch.weights)
        factor = strength_at(state.step).astype(mean.dtype)
        value = (factor * full + (1 - factor) * mean) * nan_unless(factor >= 0, mean.dtype)

        advanced = jax.tree.map(partial(jnp.where, batch.empty), state, advanced)
        advanced = advanced._replace(step=state.step + 1)
        state = jax.tree.map(partial(jnp.where, jnp.isfinite(mean + full)), advanced, state)
        return value + batch.origin, state, lax.stop_gradient(diagnostics(regularizer=full - mean))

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
        examples = checked_losses(losses, weights, where, per=per, sketched=sketched)
        if num_groups is None:
            return compiled(per, axis_name, state, examples, key, None)
        if groups is None:
            raise TypeError("This transform needs each example's group: pass `groups=` to update.")
        groups = checked_groups(groups, num_groups, examples, ..., per)
        return compiled(per, axis_name, state, examples, key, groups)

    return LossTransform(init, update)


def step_count() -> TransformState:
    """The first state of a transform that remembers nothing."""
    return TransformState(jnp.zeros((), jnp.int32), None)


def schedule(
    setting: ScalarOrSchedule, name: str, check: Callable[[Any], Any] = as_array
) -> Callable[[Array], Array]:
    """The setting as a function of the step count. A constant is checked at once."""
    constant = None if callable(setting) else check(setting)

    def value(count: Array) -> Array:
        result = jnp.asarray(setting(count) if callable(setting) else constant)
        if result.ndim:
            raise ValueError(f"`{name}` must be a scalar, got shape {result.shape}. Use vmap.")
        return result

    return value


def _remember(recent: Sketch, batch: Batch, decay: Values) -> Sketch:
    """Fade the sketch by one step, and add the batch."""
    dtype = recent.points.dtype
    losses, weights = lax.stop_gradient((batch.losses.astype(dtype), batch.weights.astype(dtype)))
    typical = jnp.sum(weights) / jnp.sum(weights != 0).astype(dtype)
    decay = jnp.asarray(decay, dtype)
    faded = recent.weights * decay
    faded = jnp.where(faded < FORGOTTEN * typical, 0, faded)
    faded *= nan_unless((decay >= 0) & (decay <= 1), dtype)
    points = as_points(jnp.where(weights != 0, losses, 0), batch.origin.astype(dtype))
    both = recent._replace(weights=faded), Sketch(*points, weights)
    return one_tier(jax.tree.map(lambda *fields: jnp.concatenate(fields), *both))


def _tilting_transform(
    tail: Tail,
    given: Given,
    point: ScalarOrSchedule,
    strength: ScalarOrSchedule,
    decay: Values | None = None,
    overlap: ScalarOrSchedule | None = None,
    grid: Grid | None = None,
) -> LossTransform:
    """With an `overlap`, the regularized loss; else the risk of a tilt toward `tail`."""
    point_at = schedule(point, given, partial(checked_points, given=given))
    overlap_at = schedule(1.0 if overlap is None else overlap, "overlap", checked_overlap)
    if decay is not None:
        if given == "lam" or grid is not None:
            raise TypeError("`decay` solves for λ on recent batches: pass `s=`, and no `method`.")
        check_range(as_array(decay), "decay", 0, 1, "It is the weight kept each step, as 0.99.")
    sign = tail_sign(tail)

    def init() -> TransformState:
        recent = jax.tree.map(lambda x: x[:TIER], Sketch.empty())
        return step_count()._replace(recent=None if decay is None else recent)

    def solved(batch: Batch, fixed: Given, point: Array, shared: Array) -> tuple[Tilt, Array]:
        losses, points = sign * batch.losses, point[None]
        if overlap is None:
            found, value = tilts.tilts_and_risks(losses, batch.weights, fixed, points)
        else:
            found, value = regularized(losses, batch.weights, fixed, points, shared, grid)
        return lax.stop_gradient(found), sign * value[0]

    def objective(batch: Batch, state: TransformState) -> tuple[Array, TransformState, Any]:
        dtype = batch.losses.dtype
        point, shared = point_at(state.step).astype(dtype), overlap_at(state.step)
        tilted = lax.stop_gradient((sign * batch.losses, split(batch.weights, shared)[0]))

        if state.recent is None or decay is None:
            found, full = solved(batch, given, point, shared)
            lam = point if given == "lam" else found.lam[0]
            lam = lam if grid is None else best_lam(*tilted, point, grid)
        else:
            recent = _remember(state.recent, batch, decay)
            state, found = state._replace(recent=recent), tilt(recent, s=point[None], tail=tail)
            lam = lax.stop_gradient(found.lam[0]).astype(dtype)
            full = solved(batch, "lam", lam, shared)[1] + point / jnp.where(lam > 0, lam, jnp.inf)

        negative = tilts.weight_changes(*tilted, "lam", lam[None])[0] < 0
        diagnostics = partial(
            Diagnostics,
            lam=lam * nan_unless(found.converged[0] & jnp.isfinite(full), dtype),
            s=point if given == "s" else found.s[0],
            negative_share=tilts.mean(negative.astype(dtype), tilted[1]),
            saturated=found.saturated[0] & ~batch.empty,
        )
        return full, state, diagnostics

    return loss_transform(init, objective, strength, sketched=decay is not None)


def inverse_rate_transform(
    *,
    lam: ScalarOrSchedule | None = None,
    s: ScalarOrSchedule | None = None,
    overlap: ScalarOrSchedule = 1.0,
    strength: ScalarOrSchedule = 1.0,
    decay: Values | None = None,
    method: Grid | None = None,
) -> LossTransform:
    """`regularized_loss` as a transform. Its first four settings take Optax schedules.

    Args:
        lam: A fixed λ, toward the lower tail. Give exactly one of `lam` and `s`.
        s: The divergence to solve λ for, at each step.
        overlap: As in `regularized_loss`.
        strength: The factor on what the objective adds to the mean loss, at least 0.
        decay: With `s`: solve λ on this and recent batches, each step multiplying the weight of
            the past by `decay`. Then s can exceed log(batch size). λ is a constant in the gradient.
        method: With `s`: None for the exact infimum, or a `Grid`.

    Returns:
        A `LossTransform`.

    Examples:
        >>> transform = rj.inverse_rate_transform(lam=1.0, overlap=optax.linear_schedule(1, 0, 100))
        >>> _, state, _ = transform.update(jnp.array([0, 1, 2, 7]), transform.init())
        >>> print(state.step)
        1
    """
    given, point = only_one(lam=lam, s=s)
    grid = checked_method(method, given)
    return _tilting_transform("lower", given, point, strength, decay, overlap, grid)


def kl_dro_transform(
    *, s: ScalarOrSchedule, strength: ScalarOrSchedule = 1.0, decay: Values | None = None
) -> LossTransform:
    """`kl_dro` as a transform.

    Args:
        s: The radius of the KL ball, or a schedule.
        strength: As in `inverse_rate_transform`.
        decay: As in `inverse_rate_transform`.

    Returns:
        A `LossTransform`.

    Examples:
        >>> transform = rj.kl_dro_transform(s=0.1)
        >>> print(f"{transform.update(jnp.array([0, 1, 2, 7]), transform.init())[0]:.4f}")
        3.7679
    """
    return _tilting_transform("upper", "s", s, strength, decay)


def tilted_risk_transform(
    *, lam: ScalarOrSchedule, strength: ScalarOrSchedule = 1.0, tail: Tail = "upper"
) -> LossTransform:
    """`tilted_risk` as a transform.

    Args:
        lam: λ, how hard the tilt leans toward `tail`; or a schedule.
        strength: As in `inverse_rate_transform`.
        tail: As in `tilted_risk`.

    Returns:
        A `LossTransform`.

    Examples:
        >>> transform = rj.tilted_risk_transform(lam=1.0)
        >>> print(f"{transform.update(jnp.array([0, 1, 2, 7]), transform.init())[0]:.2f}")
        5.62
    """
    return _tilting_transform(tail, "lam", lam, strength)


def combine(*transforms: LossTransform) -> LossTransform:
    """The mean loss, counted once, plus what each transform adds to it.

    Args:
        *transforms: One or more loss transforms.

    Returns:
        A `LossTransform` whose state and diagnostics are tuples, in the same order.

    Examples:
        >>> both = rj.combine(rj.inverse_rate_transform(s=0.1), rj.kl_dro_transform(s=0.1))
        >>> objective, _, (first, second) = both.update(jnp.array([0, 1, 2, 7]), both.init())
        >>> print(f"{objective:.2f} = 2.5 + {first.regularizer:.2f} + {second.regularizer:.2f}")
        4.87 = 2.5 + 1.10 + 1.27
    """
    if not transforms or not all(isinstance(x, LossTransform) for x in transforms):
        raise TypeError("`combine` takes loss transforms, such as rj.kl_dro_transform(s=0.1).")

    def init() -> tuple[Any, ...]:
        return tuple(part.init() for part in transforms)

    def update(losses: Values, state: Any, **options: Any) -> tuple[Array, Any, Any]:
        check_state(state, first_state)
        pairs = zip(transforms, state, strict=True)
        results = [part.update(losses, own, **keywords_for(part, **options)) for part, own in pairs]
        values, states, diagnostics = zip(*results, strict=True)
        mean = plain.update(losses, step_count(), **options)[0]
        return sum(values) - (len(transforms) - 1) * mean, states, diagnostics

    def mean_loss(batch: Batch, state: TransformState) -> tuple[Array, TransformState, Any]:
        return tilts.mean(batch.losses, batch.weights), state, dict

    first_state, plain = jax.eval_shape(init), loss_transform(step_count, mean_loss, 1.0)
    return LossTransform(init, update)
