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
from jax.typing import ArrayLike

from ratejax.analysis.bernoulli import largest_shift
from ratejax.analysis.gaffke import mean_bound
from ratejax.analysis.grouping import numbered, require_ids, upward_means
from ratejax.analysis.rounding import raised
from ratejax.analysis.shifts import CVAR, KL_DRO, pilot_of, shifted_bound, thinned
from ratejax.analysis.tallies import Tally
from ratejax.analysis.upper_end import check_under, checked_upper
from ratejax.core.inputs import (
    Axis,
    Examples,
    Values,
    aligned,
    as_rows,
    broadcast_to_losses,
    checked_losses,
    checked_scalar,
    examples_axis,
    nan_unless,
    over_rows,
    unmasked,
)
from ratejax.core.narrowing import will_be_narrowed
from ratejax.core.padding import lengthened, padded, round_length
from ratejax.core.sketches import Sketch

Risk = Literal["mean", "kl_dro", "cvar"]

_CLAIMS = {
    "mean": "the mean {}",
    "kl_dro": "the mean {} of every population within KL s",
    "cvar": "the mean {} of the population's worst share",
}


def rounded_up(bound: float) -> float:
    """A bound in four digits, which is still a bound."""
    return float(Context(4, ROUND_CEILING).create_decimal(Decimal(bound)))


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
    delta: ArrayLike
    s: ArrayLike | None
    share: ArrayLike | None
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
        given = {"s": self.s, "share": self.share, "upper": None if self.errors else self.upper}
        settings = "".join(f", {name} = {x:g}" for name, x in given.items() if x is not None)
        return (
            f"At most {rounded_up(float(self.bound)):g}: {self.claim} "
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
        sides = jnp.stack([jnp.sum(counts, where=losses == side) for side in (0, 1)])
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
        split = tallied or (kept, None if key is None else pilot_of(key, kept))
        counts, pilot = jax.tree.map(lambda x: x.astype(row.dtype), split)
        bound, mean, n = _of_units(risk, coins, row, counts, pilot, upper, log_delta, level)
        return bound * nan_unless(sound, row.dtype), mean, n, upper

    return over_rows(one_row, losses, weights, ranks)


def _open_share(value: Values, name: str, whole: bool, remedy: str) -> Any:
    """A scalar above 0, and under 1 unless it may be `whole`."""
    share = checked_scalar(value, name, 0, 1, remedy)
    if not isinstance(share, Tracer) and float(share) in ((0,) if whole else (0, 1)):
        raise ValueError(f"`{name}` cannot be {share}. {remedy}")
    return share


def _risk_and_level(s: Values | None, share: Values | None) -> tuple[Risk, Any]:
    if s is not None and share is not None:
        raise TypeError("Pass `s=` or `share=`, not both: each has a certificate of its own.")
    if s is not None:
        return "kl_dro", checked_scalar(s, "s", 0, remedy="It is a KL divergence.")
    if share is not None:
        return "cvar", _open_share(share, "share", True, "For the worst tenth, pass 0.1.")
    return "mean", 0.0


def _checked_groups(groups: Any, kept: Any, shape: tuple[int, ...], axis: int | None) -> Any:
    """The groups as `numbered` gives them. A loss that counts must have an id."""
    ranks, size = numbered(groups)
    ranks = aligned(ranks, "groups", shape, axis)
    if not isinstance(ranks, Tracer) and not isinstance(kept, Tracer):
        require_ids(ranks, kept)
    return ranks, size


def _untallied(tally: Tally, key: Array | None) -> tuple[Any, Any, tuple[Any, Any]]:
    """A tally's values, their mask, and their counts in all and in the pilot, at a round length."""
    values, counts = (lengthened(x, round_length(len(x), 2**14)) for x in tally)
    return values, counts > 0, (counts.astype(float), None if key is None else thinned(key, counts))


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
    axis: Axis = ...,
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
        where: A mask of the losses to count, as a NumPy masked array has. The population is then
            the examples that it would keep.
        axis: The axis of examples, by default the last; None for all. Each row has its own bound.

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
    chance = _open_share(delta, "delta", False, "It is the chance of failure, such as 0.05.")
    tallied = None
    if isinstance(losses, Tally):
        if groups is not None or where is not None:
            raise TypeError("A tally takes no `groups` or `where`: tally only the units to count.")
        losses, where, tallied = _untallied(losses, None if risk == "mean" else key)
    kept, along = checked_losses(losses, where=where, axis=axis).where, examples_axis(axis)
    values = unmasked(losses)[0]  # not centred: the bound's own rounding would undo the gain
    errors = values.dtype == bool
    if risk == "mean" or (errors and groups is None):
        key = None
    elif key is None:
        raise TypeError(
            "This bound is tuned on a random tenth of the sample, so pass key=jax.random.key(0). "
            "Only booleans without groups need none."
        )
    end = checked_upper(upper, values)
    check_under(values, kept, end)
    if will_be_narrowed(values):
        with np.errstate(over="ignore"):  # what is masked may be of any size
            values = values.astype(np.float32)
    ranks, size = (
        (None, None) if groups is None else _checked_groups(groups, kept, values.shape, along)
    )
    # On the host, a δ too small for float32 still has a logarithm.
    log_delta = jnp.log(chance) if isinstance(chance, Tracer) else np.log(float(chance))
    others = tallied, key, (end, log_delta, level)
    sample, ranks = padded(Examples(values, None, kept, 0.0), axis, None, ranks, others=others)
    bound, mean, n, end = _certify(risk, along, size, sample.losses, sample.where, ranks, *others)
    radius, worst = (level if risk == name else None for name in ("kl_dro", "cvar"))
    unit = "example" if groups is None else "group"
    return Certificate(bound, mean, n, end, chance, radius, worst, risk, unit, errors)
