"""Objectives with schedules, state and diagnostics, in the manner of Optax's transformations."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core import tilts
from ratejax.core.estimates import Tail, tilt
from ratejax.core.grid import Grid, best_lam
from ratejax.core.inputs import (
    Values,
    as_array,
    check_range,
    checked_points,
    checked_weights,
    nan_unless,
    only_one,
)
from ratejax.core.sketches import Sketch, merge, sketch
from ratejax.core.solver import Given
from ratejax.objectives.batch import Batch, Per, as_batch
from ratejax.objectives.regularizer import checked_method, checked_overlap, regularized, split

ScalarOrSchedule = Values | Callable[[Any], Any]

# A tilt finds an extreme however small its weight, so old losses must be dropped, not just faded.
FORGOTTEN = 0.01  # of a new example's weight


class Diagnostics(NamedTuple):
    """What a loss transform did on one step. No gradient flows through it.

    Attributes:
        lam: The λ in use: fixed, solved, or the grid's best.
        s: The divergence that was asked for, or else the one that the fixed λ reached.
        regularizer: The objective at strength 1, less the mean loss.
        negative_share: The share of the tilted examples whose implicit weight is negative.
        saturated: Whether s is more than the losses allow, so that only their extreme counts.
    """

    lam: Array
    s: Array
    regularizer: Array
    negative_share: Array
    saturated: Array


class TransformState(NamedTuple):
    """The state of a loss transform. A batch that is not finite leaves it as it was.

    Attributes:
        step: The number of steps taken, which schedules read.
        recent: A sketch of recent losses if the transform has a `decay`, else None.
    """

    step: Array
    recent: Sketch | None


class Update(Protocol):
    """The step of a loss transform. Its keywords are those of `regularized_loss`."""

    def __call__(
        self,
        losses: Values,
        state: Any,
        *,
        weights: Values | None = None,
        where: Values | None = None,
        per: Per | None = None,
        key: Array | None = None,
        axis_name: Hashable | None = None,
    ) -> tuple[Array, Any, Any]: ...


class LossTransform(NamedTuple):
    """A pair of pure functions that turn per-example losses into a scalar objective.

    Attributes:
        init: `init()` gives the first state.
        update: `update(losses, state)` gives the objective, the new state and the diagnostics. It
            takes `weights`, `where`, `per`, `key` and `axis_name` as `regularized_loss` does.

    Examples:
        >>> transform = rj.inverse_rate_transform(lam=0.5, overlap=0.5)
        >>> objective, state, info = transform.update(jnp.array([0, 1, 2, 7]), transform.init())
        >>> print(f"{objective:.2f} = 2.5 + {info.regularizer:.2f}")
        5.83 = 2.5 + 3.33
    """

    init: Callable[[], Any]
    update: Update


def _transform(init: Callable[[], Any], step: Callable[[Batch, Any], Any]) -> LossTransform:
    """A transform from its step on the prepared batch."""

    @partial(jax.jit, static_argnums=(0, 1))
    def compiled(per: Per | None, axis_name: Hashable | None, state: Any, *arrays: Any) -> Any:
        losses, weights, where, key = arrays
        return step(as_batch(losses, weights, where, key, ..., per, axis_name), state)

    def update(
        losses: Values,
        state: Any,
        *,
        weights: Values | None = None,
        where: Values | None = None,
        per: Per | None = None,
        key: Array | None = None,
        axis_name: Hashable | None = None,
    ) -> tuple[Array, Any, Any]:
        if jax.tree.structure(state) != structure:
            raise TypeError(
                f"`state` is not this transform's: got {type(state).__name__}. Call "
                "update(losses, state) with the state from `init()` or from the last update."
            )
        arrays = as_array(losses), *checked_weights(weights, where), key
        return compiled(per, axis_name, state, *arrays)

    structure = jax.tree.structure(jax.eval_shape(init))
    return LossTransform(init, update)


def _schedule(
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
    return merge(recent._replace(weights=faded), sketch(losses, weights=weights))


def _tilting_transform(
    tail: Tail,
    given: Given,
    point: ScalarOrSchedule,
    strength: ScalarOrSchedule,
    decay: Values | None = None,
    overlap: ScalarOrSchedule = 1.0,
    grid: Grid | None = None,
) -> LossTransform:
    """The regularizer is a tilt to the lower tail; KL-DRO and the tilted risk go to the upper."""
    point_at = _schedule(point, given, partial(checked_points, given=given))
    strength_at = _schedule(strength, "strength")
    overlap_at = _schedule(overlap, "overlap", checked_overlap)
    if decay is not None:
        if given == "lam" or grid is not None:
            raise TypeError("`decay` solves for λ on recent batches: pass `s=`, and no `method`.")
        check_range(as_array(decay), "decay", 0, 1, "It is the weight kept each step, as 0.99.")
    sign = 1 if tail == "lower" else -1

    def init() -> TransformState:
        return TransformState(jnp.zeros((), jnp.int32), None if decay is None else Sketch.empty())

    def objective(batch: Batch, fixed: Given, point: Array, overlap: Array) -> Array:
        if tail == "lower":
            return regularized(batch.losses, batch.weights, fixed, point[None], overlap, grid)[0]
        return -tilts.risks(-batch.losses, batch.weights, fixed, point[None])[0]

    def step(batch: Batch, state: TransformState) -> tuple[Array, TransformState, Diagnostics]:
        dtype = batch.losses.dtype
        point, overlap = point_at(state.step).astype(dtype), overlap_at(state.step)
        tilted = lax.stop_gradient((sign * batch.losses, split(batch.weights, overlap)[0]))

        recent = state.recent
        if recent is None or decay is None:
            found = tilts.tilts(*tilted, given, point[None])
            lam = found.lam[0] if grid is None else best_lam(*tilted, point, grid)
            full = objective(batch, given, point, overlap)
        else:
            recent = _remember(recent, batch, decay)
            found = tilt(recent, s=point[None], tail=tail)
            lam = lax.stop_gradient(found.lam[0]).astype(dtype)
            full = objective(batch, "lam", lam, overlap) + point / jnp.where(lam > 0, lam, jnp.inf)
            recent = jax.tree.map(partial(jnp.where, batch.empty), state.recent, recent)

        mean = tilts.mean(batch.losses, batch.weights)
        full = jnp.where(batch.empty, 0, full)
        strength = strength_at(state.step).astype(dtype)
        value = strength * full + (1 - strength) * mean

        negative = tilts.weight_changes(*tilted, "lam", lam[None])[0] < 0
        diagnostics = Diagnostics(
            lam,
            point if given == "s" else found.s[0],
            full - mean,
            tilts.mean(negative.astype(dtype), tilted[1]),
            found.saturated[0] & ~batch.empty,
        )
        advanced = TransformState(state.step + 1, recent)
        state = jax.tree.map(partial(jnp.where, jnp.isfinite(mean)), advanced, state)
        return value, state, lax.stop_gradient(diagnostics)

    return _transform(init, step)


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
        lam: A fixed λ. Give exactly one of `lam` and `s`.
        s: The divergence to solve λ for, at each step.
        overlap: As in `regularized_loss`.
        strength: Blends the mean loss, at 0, with the regularized loss, at 1.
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
        strength: Blends the mean loss, at 0, with the worst mean, at 1; or a schedule.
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
    *, lam: ScalarOrSchedule, strength: ScalarOrSchedule = 1.0
) -> LossTransform:
    """`tilted_risk` as a transform.

    Args:
        lam: λ of either sign, or a schedule.
        strength: Blends the mean loss, at 0, with the tilted risk, at 1; or a schedule.

    Returns:
        A `LossTransform`.

    Examples:
        >>> transform = rj.tilted_risk_transform(lam=1.0)
        >>> print(f"{transform.update(jnp.array([0, 1, 2, 7]), transform.init())[0]:.2f}")
        5.62
    """
    return _tilting_transform("upper", "lam", lam, strength)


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

    def step(batch: Batch, states: tuple[Any, ...]) -> tuple[Array, Any, Any]:
        weights = jnp.where(batch.empty, 0, batch.weights)
        pairs = zip(transforms, states, strict=True)
        results = [part.update(batch.losses, state, weights=weights) for part, state in pairs]
        values, states, diagnostics = zip(*results, strict=True)
        repeats = (len(transforms) - 1) * tilts.mean(batch.losses, batch.weights)
        return sum(values) - repeats, states, diagnostics

    return _transform(lambda: tuple(part.init() for part in transforms), step)
