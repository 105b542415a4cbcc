"""Upper bounds that hold at every sample size, for every distribution of bounded losses."""

from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from ratejax.analysis.bernoulli import largest_shift
from ratejax.analysis.gaffke import mean_bound
from ratejax.analysis.grouping import numbered, upward_means
from ratejax.analysis.rounding import raised
from ratejax.analysis.shifts import CVAR, KL_DRO, PILOT_SHARE, pilot_of, shifted_bound
from ratejax.analysis.tallies import Tally
from ratejax.core.inputs import (
    Values,
    as_array,
    as_rows,
    broadcast_to_losses,
    checked_scalar,
    checked_weights,
    nan_unless,
    over_rows,
)
from ratejax.core.sketches import Sketch

Risk = Literal["mean", "kl_dro", "cvar"]

_CLAIMS = {
    "mean": "the mean {}",
    "kl_dro": "the mean {} of every population within KL s",
    "cvar": "the mean {} of the population's worst share",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Certificate:
    """A bound on a population's risk, which is false with probability at most `delta`.

    It is a pytree. Its `claim` and `assumptions` say in words what was certified, and so does
    printing it.

    Attributes:
        bound: The bound, rounded upward. It is at most `upper`, which it is if nothing is known.
        mean: The mean of the sample's units, for comparison.
        n: The number of units.
        upper: The upper end of the losses.
        delta: δ.
        s: The KL radius, if one was given.
        share: The worst share, if one was given.
        risk: What is bounded: "mean", "kl_dro" at `s`, or "cvar" at `share`.
        unit: "example", or "group". A group's loss is the mean of its members', and each group
            counts once, whatever its size.
        errors: Whether the losses were booleans, so that their mean is an error rate.
    """

    bound: Array
    mean: Array
    n: Array
    upper: Array
    delta: Array
    s: Array | None
    share: Array | None
    risk: Risk = field(metadata={"static": True})
    unit: Literal["example", "group"] = field(metadata={"static": True})
    errors: bool = field(metadata={"static": True})

    @property
    def claim(self) -> str:
        """What `bound` bounds."""
        loss = "error" if self.errors else "loss"
        claim = _CLAIMS[self.risk].format(loss)
        if self.unit == "group":
            return f"{claim}, where a member is a group and its {loss} is the group's mean"
        return claim

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the bound rests on, and no sample can show."""
        return (
            f"The {self.unit}s are independent draws from the population.",
            "They had no part in training or choosing the model, nor in choosing the settings.",
            *(() if self.errors else ("No loss in the population is above `upper`.",)),
        )

    def __str__(self) -> str:
        if isinstance(self.bound, Tracer) or np.ndim(self.bound):
            return repr(self)
        bound = Context(4, ROUND_CEILING).create_decimal(Decimal(float(self.bound)))
        given = {"s": self.s, "share": self.share, "upper": None if self.errors else self.upper}
        settings = "".join(f", {name} = {x:g}" for name, x in given.items() if x is not None)
        return (
            f"At most {float(bound):g}: {self.claim} "
            f"(δ = {self.delta:g}{settings}, n = {self.n:,.0f} independent {self.unit}s)"
        )


def _of_units(
    risk: Risk,
    coins: bool,
    losses: Array,
    counts: Array,
    pilot_counts: Array | None,
    upper: Array,
    log_delta: Array,
    level: Array,
) -> tuple[Array, Array, Array]:
    """The bound, mean and number of 1-D units. Those that are `coins` can only be 0 or 1."""
    losses, n = jnp.where(counts > 0, losses, upper), jnp.sum(counts)
    mean = jnp.sum(losses * (counts / n))
    if coins:
        sides = jnp.stack([jnp.sum(counts * (losses == side)) for side in (0, 1)])
        bound = mean_bound(jnp.arange(2, dtype=losses.dtype), sides, upper, log_delta)
        if risk == "kl_dro":
            bound = largest_shift(jnp.minimum(bound, 1), level)
        elif risk == "cvar":
            bound = raised(bound / level, bound / level, 2)
    elif pilot_counts is None:
        bound = mean_bound(losses, counts, upper, log_delta)
    else:
        dual = KL_DRO if risk == "kl_dro" else CVAR
        bound = shifted_bound(dual, losses, counts, pilot_counts, upper, level, log_delta)
    # Where the arithmetic overflowed, the upper end is all that is known.
    return jnp.fmin(bound, upper), mean, n


@partial(jax.jit, static_argnums=(0, 1, 2))
def _certify(
    risk: Risk,
    axis: int | None,
    size: int | None,
    losses: Array,
    where: Array | None,
    ranks: Array | None,
    tallied: tuple[Array, Array | None] | None,
    key: Array | None,
    settings: tuple[Array, Array, Array],
) -> tuple[Array, ...]:
    coins = losses.dtype == bool and ranks is None
    if ranks is not None:
        ranks = broadcast_to_losses(ranks, "groups", losses.shape, axis)
        ranks = ranks.ravel() if axis is None else jnp.moveaxis(ranks, axis, -1)
    losses, weights = as_rows(lax.stop_gradient(losses), None, where, axis)
    upper, log_delta, level = (jnp.asarray(x, losses.dtype) for x in lax.stop_gradient(settings))
    valid = jnp.isfinite(upper) & jnp.isfinite(log_delta) & (log_delta < 0)
    valid &= (level > 0) & (level <= 1) if risk == "cvar" else level >= 0

    def one_row(row: Array, weights: Array | None, ranks: Array | None) -> tuple[Array, ...]:
        kept = jnp.ones_like(row, bool) if weights is None else weights != 0
        sound = valid & jnp.all((row <= upper) & jnp.isfinite(row), where=kept)
        if ranks is not None and size is not None:
            sound &= jnp.all(ranks >= 0, where=kept)
            row, kept = upward_means(row, kept, ranks, size)
        counts = tallied or (kept, None if key is None else pilot_of(key, kept))
        counts = jax.tree.map(lambda x: x.astype(row.dtype), counts)
        bound, mean, n = _of_units(risk, coins, row, *counts, upper, log_delta, level)
        return bound * nan_unless(sound, row.dtype), mean, n, upper

    return over_rows(one_row, losses, weights, ranks)


def _checked_upper(upper: Values | None, losses: Any) -> Any:
    """The upper end, as the losses' dtype and then JAX's hold it."""
    if losses.dtype == bool:
        if upper is not None:
            checked_scalar(upper, "upper", 1, remedy="Booleans are errors, of 0 or 1: omit it.")
        return 1.0
    if upper is None:
        raise TypeError(
            "No bound holds without an upper end to the losses. Fix one before you see them, as in "
            "certify(jnp.minimum(losses, 10), upper=10). For an error rate, pass booleans."
        )
    floats = jnp.issubdtype(losses.dtype, jnp.floating)
    wide = losses.dtype.itemsize > 4 or not floats
    dtype = jnp.result_type(float) if wide else np.dtype(np.float32)
    most = float(jnp.finfo(dtype).max)
    upper = checked_scalar(upper, "upper", -most, most, "Clip the losses at a finite end.")
    xp = jnp if isinstance(upper, Tracer) else np
    upper = xp.asarray(upper, float)
    end = upper.astype(dtype)
    if wide:  # such losses can lie between `end` and `upper`
        return xp.where(end < upper, xp.nextafter(end, dtype.type(most)), end).astype(dtype)
    if losses.dtype.itemsize < 4:
        clipped = xp.minimum(end, float(jnp.finfo(losses.dtype).max)).astype(losses.dtype)
        return xp.maximum(end, clipped.astype(dtype))  # clipping may have rounded up
    return end


def _counted(flags: np.ndarray, where: Any, axis: int | None, shape: tuple[int, ...]) -> np.ndarray:
    """The concrete `flags`, less those that a mask hides. A traced mask may hide them all."""
    if not flags.any() or where is None:
        return flags
    if isinstance(where, Tracer):
        return np.zeros_like(flags)
    with jax.ensure_compile_time_eval():
        flags, kept = (broadcast_to_losses(x, "where", shape, axis) for x in (flags, where))
        return np.logical_and(flags, kept)


def _check_under(losses: Any, where: Any, axis: int | None, end: Any) -> None:
    """Refuse concrete losses above the upper end. Wide ones are compared before they narrow."""
    if isinstance(losses, Tracer) or isinstance(end, Tracer):
        return
    losses = np.asarray(losses)
    if (above := _counted(losses > end, where, axis, losses.shape)).any():
        raise ValueError(
            f"A loss of {losses[above].max()} is above upper={end:g}. Certify "
            f"jnp.minimum(losses, {end:g}) and say so, or state an end that no loss can pass."
        )


def _open_share(value: Values, name: str, whole: bool, remedy: str) -> Any:
    """A scalar above 0, and under 1 unless it may be `whole`."""
    value = checked_scalar(value, name, 0, 1, remedy)
    if not isinstance(value, Tracer) and (value == 0 or (value == 1 and not whole)):
        raise ValueError(f"`{name}` cannot be {value}. {remedy}")
    return value


def _risk_and_level(s: Values | None, share: Values | None) -> tuple[Risk, Any]:
    if s is not None and share is not None:
        raise TypeError("Pass `s=` or `share=`, not both: each has a certificate of its own.")
    if s is not None:
        return "kl_dro", checked_scalar(s, "s", 0, remedy="It is a KL divergence.")
    if share is not None:
        return "cvar", _open_share(share, "share", True, "For the worst tenth, pass 0.1.")
    return "mean", 0.0


def _untallied(tally: Tally, key: Array | None) -> tuple[Any, Any, tuple[Any, Any]]:
    """A tally's values, their mask, and their counts in all and in the pilot, at a round length."""
    padding = 0, max(1 << len(tally.values).bit_length(), 2**14) - len(tally.values)
    values, counts = (np.pad(x, padding) for x in tally)
    if key is None:
        return values, counts > 0, (counts.astype(float), None)
    pilot = np.random.default_rng(np.asarray(jax.random.key_data(key))).binomial(
        counts, PILOT_SHARE
    )
    return values, counts > 0, (counts.astype(float), pilot.astype(float))


def certify(
    losses: Values | Tally,
    *,
    upper: Values | None = None,
    delta: Values = 0.05,
    s: Values | None = None,
    share: Values | None = None,
    key: Array | None = None,
    groups: Any = None,
    where: Values | None = None,
    axis: int | None = -1,
) -> Certificate:
    """Bound the population's mean loss, or a robust risk, with probability 1 - δ at every n.

    It holds for every distribution of losses up to `upper`, if they are independent and held out.
    The bound on the mean is Gaffke's, which for booleans is Clopper and Pearson's. For K bounds to
    hold together, so that the best may be picked, give each δ/K. No gradient flows through it.

    Args:
        losses: Held-out losses, of shape (..., n). Booleans are errors: True is a mistake.
        upper: A value that no loss can pass, fixed before the losses were seen; never the sample's
            maximum. A loss above it is an error, or gives NaN if traced. Booleans need none.
        delta: δ, the probability that the bound is false.
        s: Bound the worst mean within this KL divergence of the population, its `kl_dro`.
        share: Bound the mean of this worst share of the population, its `cvar`.
        key: With `s` or `share`: a PRNG key, which sets a random tenth aside to tune the bound.
            Use one key: the best of several is no certificate. Ungrouped booleans need none.
        groups: An id for each loss, if the losses of a group may depend on each other. The group is
            then the unit: the bound is on the groups' mean losses, each group counting once. Ids
            are numbers or text, and integers if traced.
        where: A mask of the losses to count. It must not be chosen by their values.
        axis: The axis of examples, or None for all. Each row has a bound of its own.

    Returns:
        A `Certificate`, whose `bound` has shape (...).

    Examples:
        >>> print(rj.certify(jnp.array([0, 1, 2, 7]), upper=10))
        At most 6.777: the mean loss (δ = 0.05, upper = 10, n = 4 independent examples)
        >>> print(f"{rj.certify(jnp.arange(100) < 7, s=0.1).bound:.4f}")
        0.2976
    """
    if isinstance(losses, Sketch):
        raise TypeError(
            "A sketch may err downward, so it cannot be certified. Pass the losses themselves; "
            "for more than fit in memory, pass a random subset or use `ratejax analyze --upper`."
        )
    risk, level = _risk_and_level(s, share)
    delta = _open_share(delta, "delta", False, "It is the chance of failure, such as 0.05.")
    tallied = None
    if isinstance(losses, Tally):
        if groups is not None or where is not None:
            raise TypeError("A tally takes no `groups` or `where`: tally only the units to count.")
        losses, where, tallied = _untallied(losses, None if risk == "mean" else key)
    losses, where = as_array(losses), checked_weights(None, where)[1]
    losses = losses if isinstance(losses, Array) else np.asarray(losses)
    errors = losses.dtype == bool
    if risk == "mean" or (errors and groups is None):
        key = None
    elif key is None:
        raise TypeError(
            "This bound is tuned on a random tenth of the sample, so pass key=jax.random.key(0). "
            "Only booleans without groups need none."
        )
    end = _checked_upper(upper, losses)
    _check_under(losses, where, axis, end)
    ranks, size = (None, None) if groups is None else numbered(groups)
    if isinstance(ranks, np.ndarray) and _counted(ranks < 0, where, axis, losses.shape).any():
        raise ValueError("A loss has no id in `groups`. Give it one of its own, or mask it.")
    # On the host, a δ too small for float32 still has a logarithm.
    log_delta = jnp.log(delta) if isinstance(delta, Tracer) else np.log(float(delta))
    settings = end, log_delta, level
    bound, mean, n, end = _certify(risk, axis, size, losses, where, ranks, tallied, key, settings)
    s, share = (level if risk == name else None for name in ("kl_dro", "cvar"))
    unit = "example" if groups is None else "group"
    return Certificate(bound, mean, n, end, delta, s, share, risk, unit, bool(errors))
