"""Loss transforms for the robust risks that are not tilts: CVaR, χ²-DRO and group DRO."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core import tilts
from ratejax.core.groups import means_by_group
from ratejax.core.inputs import checked_count, checked_points, checked_scalar, nan_unless
from ratejax.core.thresholds import Size, worst_cases
from ratejax.objectives.batch import Batch
from ratejax.objectives.transforms import (
    LossTransform,
    ScalarOrSchedule,
    TransformState,
    loss_transform,
    schedule,
    step_count,
)


class TailDiagnostics(NamedTuple):
    """What `cvar_transform` or `chi2_dro_transform` did on one step. It has no gradient.

    Attributes:
        regularizer: The objective at strength 1, less the mean loss.
        threshold: The least loss that the worst case can give weight to.
        active_share: The share of the examples from the threshold up.
        saturated: Whether only the largest loss counts.
        converged: Whether the threshold was found, as it is for every finite batch.
    """

    regularizer: Array
    threshold: Array
    active_share: Array
    saturated: Array
    converged: Array


class GroupDiagnostics(NamedTuple):
    """What `group_dro_transform` did on one step. It has no gradient.

    Attributes:
        regularizer: The objective at strength 1, less the mean loss.
        means: Each group's mean loss, or NaN if the batch has none of it.
        weights: Each group's weight in this step. They sum to 1.
        converged: Whether the weights took their step, as they do for every finite batch.
    """

    regularizer: Array
    means: Array
    weights: Array
    converged: Array


class GroupState(NamedTuple):
    """The state of `group_dro_transform`. A batch that is not finite leaves it as it was.

    Attributes:
        step: The number of steps taken, which schedules read.
        log_weights: The logarithms of the groups' weights, so that a tiny one can grow again.
    """

    step: Array
    log_weights: Array


def _tail_transform(
    given: Size, size: ScalarOrSchedule, strength: ScalarOrSchedule
) -> LossTransform:
    size_at = schedule(size, given, partial(checked_points, given=given))

    def objective(batch: Batch, state: TransformState) -> tuple[Array, TransformState, Any]:
        losses, kept = batch.losses, batch.weights != 0
        point = size_at(state.step).astype(losses.dtype)
        risk, threshold = (x[0] for x in worst_cases(losses, batch.weights, given, point[None]))
        threshold = jnp.maximum(threshold, jnp.min(losses, where=kept, initial=jnp.inf))
        diagnostics = partial(
            TailDiagnostics,
            threshold=threshold + batch.origin,
            active_share=tilts.mean((losses >= threshold).astype(losses.dtype), batch.weights),
            saturated=jnp.all(losses <= threshold, where=kept) & ~batch.empty,
            converged=jnp.isfinite(risk),
        )
        return risk, state, diagnostics

    return loss_transform(step_count, objective, strength)


def cvar_transform(*, share: ScalarOrSchedule, strength: ScalarOrSchedule = 1.0) -> LossTransform:
    """`cvar` as a transform.

    Args:
        share: The share of the batch, from its largest loss down, that counts; or a schedule.
        strength: As in `inverse_rate_transform`.

    Returns:
        A `LossTransform` that reports `TailDiagnostics`.

    Examples:
        >>> transform = rj.cvar_transform(share=0.5)
        >>> print(transform.update(jnp.array([0, 1, 2, 7]), transform.init())[0])
        4.5
    """
    return _tail_transform("share", share, strength)


def chi2_dro_transform(
    *, radius: ScalarOrSchedule, strength: ScalarOrSchedule = 1.0
) -> LossTransform:
    """`chi2_dro` as a transform.

    Args:
        radius: The radius of the χ² ball, or a schedule.
        strength: As in `inverse_rate_transform`.

    Returns:
        A `LossTransform` that reports `TailDiagnostics`.

    Examples:
        >>> transform = rj.chi2_dro_transform(radius=2.0)
        >>> print(f"{transform.update(jnp.array([0, 1, 2, 7]), transform.init())[0]:.4f}")
        6.2678
    """
    return _tail_transform("radius", radius, strength)


def group_dro_transform(
    num_groups: int, step_size: ScalarOrSchedule = 0.01, *, strength: ScalarOrSchedule = 1.0
) -> LossTransform:
    """Group DRO: Σ q·(a group's mean loss), with weights q that move toward the worst group.

    q starts equal. Each step first multiplies it by exp(step_size × the group's mean) and
    normalises it; it is a constant in the gradient. A group that is absent from a batch keeps its
    weight, and adds nothing to that step's objective. Pass `groups=` to `update`.

    Args:
        num_groups: How many groups there are.
        step_size: How fast q moves, in units of 1/loss; or a schedule. At 0, groups count equally.
        strength: As in `inverse_rate_transform`.

    Returns:
        A `LossTransform` with a `GroupState`, which reports `GroupDiagnostics`.

    Examples:
        >>> transform = rj.group_dro_transform(num_groups=2, step_size=0.1)
        >>> value, _, info = transform.update([0, 1, 2, 7], transform.init(), groups=[0, 0, 0, 1])
        >>> print(f"{value:.3f}", *(f"{q:.3f}" for q in info.weights))
        4.874 0.354 0.646

    References:
        Sagawa, Koh, Hashimoto and Liang, "Distributionally Robust Neural Networks for Group
        Shifts", ICLR, 2020.
    """
    count = checked_count(num_groups, "num_groups")
    step_at = schedule(step_size, "step_size", partial(checked_scalar, name="step_size", low=0))

    def init() -> GroupState:
        return GroupState(step_count().step, jax.nn.log_softmax(jnp.zeros(count, jnp.float32)))

    def objective(batch: Batch, state: GroupState) -> tuple[Array, GroupState, Any]:
        if state.log_weights.shape != (count,):
            raise ValueError(f"`state` has {state.log_weights.size} groups, not {count}.")
        assert batch.groups is not None
        means, sizes = means_by_group(batch.losses, batch.weights, batch.groups, count)
        present, dtype = (sizes != 0) & ~batch.empty, means.dtype
        seen, step = jnp.where(present, means, 0), step_at(state.step).astype(dtype)

        # The groups that are present share out the weight that they held.
        before = state.log_weights.astype(dtype)
        gains = seen - jnp.max(seen, where=present, initial=-jnp.inf)
        moved = jax.nn.log_softmax(before + step * gains, where=present)
        moved += jax.nn.logsumexp(jax.nn.log_softmax(before), where=present)
        after = lax.stop_gradient(jnp.where(present, moved, before))

        weights = jnp.exp(after)
        value = jnp.sum(weights * seen) - batch.origin * jnp.sum(weights, where=~present)
        value *= nan_unless(step >= 0, dtype)
        diagnostics = partial(
            GroupDiagnostics,
            means=jnp.where(present, means + batch.origin, jnp.nan),
            weights=weights,
            converged=jnp.isfinite(value),
        )
        return value, state._replace(log_weights=after.astype(jnp.float32)), diagnostics

    return loss_transform(init, objective, strength, count)
