"""Bounds that follow from a rate function. From a sample they are estimates, not certificates."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ratejax.core.estimates import Reading, Tail, estimate, inverse_rate, mean_loss, rate, tilt
from ratejax.core.inputs import (
    Values,
    as_array,
    as_floats,
    both,
    check_range,
    checked_losses,
    nan_unless,
    unmasked,
)
from ratejax.core.sketches import Sketch
from ratejax.core.tilts import effective_shares

Losses = Values | Sketch

TIE = 1e-5  # inverse rates this close are equal, as the solver promises no more


def checked_number(value: Values, name: str, low: float, high: float = jnp.inf) -> Array:
    """A setting as floats. Out of range it is an error if concrete, and NaN if traced."""
    given = as_array(float(value) if isinstance(value, int) else value)
    check_range(given, name, low, high)
    array = as_floats(given, name)
    return array * nan_unless((array >= low) & (array <= high), array.dtype)


class Resolution(NamedTuple):
    """Where a sample saturates. It says nothing of the true curves beyond.

    Attributes:
        s: The largest divergence, -log P(ℓ = min ℓ): log n if there are no ties.
        a: The largest deviation, L - min ℓ.
    """

    s: Array
    a: Array


def resolution(losses: Losses) -> Resolution:
    """The largest s and a that a sample can resolve.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.

    Returns:
        A `Resolution` whose fields have shape (...).

    Examples:
        >>> print("{:.3f} {:.1f}".format(*rj.resolution(jnp.array([0, 1, 2, 7]))))
        1.386 2.5
    """
    end = tilt(losses, s=jnp.float32(jnp.inf))
    return Resolution(end.s, end.a)


def _one_model(losses: Losses) -> tuple[Losses, Any, Any]:
    """A sample that may have been shifted, its mask, and its size."""
    if isinstance(losses, Sketch):
        shape, found = losses.points.shape, (losses, None, losses.weights.sum())
    else:
        values, _, where, _ = checked_losses(losses)
        shape, found = values.shape, (values, where, len(values) if where is None else where.sum())
    if len(shape) != 1:
        raise ValueError("Pass one model's losses, of shape (n,). Use vmap for several models.")
    return found


def effective_size(losses: Losses, s: Values, *, tail: Tail = "lower") -> Array:
    """How many examples the tilt at s rests on: 1/Σq², which is n at s = 0.

    Args:
        losses: One model's losses, of shape (n,), or a `Sketch` of unweighted losses.
        s: Non-negative divergences, of any shape P.
        tail: "lower" as in `inverse_rate`, or "upper" as in `kl_dro`, where it is often far less.

    Returns:
        Sizes of shape P. At saturation it is the number of ties for the extreme loss.

    Examples:
        >>> print(*(f"{n:.1f}" for n in rj.effective_size(jnp.array([0, 1, 2, 7]), [0, 0.1, 2])))
        4.0 3.4 1.0
    """
    losses, where, n = _one_model(losses)
    return n * estimate(Reading(effective_shares), "s", tail, ..., losses, s, None, where)


def selection_gap(
    losses: Losses, candidates: Values, *, n: Values | None = None, delta: Values = 0.05
) -> Array:
    """How much of a score can be luck, if it was the best of several: I⁻¹(log(K/δ)/n).

    With probability 1 - δ, none of K models has a mean loss on n independent examples that lies
    further than its own gap under its expected loss. From a sample the gap is an estimate, and
    too small if a handful of losses make up the mean; `certify` with δ/K holds there too.

    Args:
        losses: The chosen model's held-out losses, of shape (m,), or a `Sketch`.
        candidates: K, the number of models, settings or checkpoints that were tried.
        n: The number of examples on which they were compared; by default m.
        delta: δ.

    Returns:
        What to add to its mean loss.

    Examples:
        >>> print(f"{rj.selection_gap(jnp.array([0, 1, 2, 7]), candidates=20, n=100):.4f}")
        0.8728
    """
    losses, where, size = _one_model(losses)
    checked_number(candidates, "candidates", 1)
    s = complexity(1, size if n is None else n, candidates, delta)
    return inverse_rate(losses, s, where=where)


def examples_needed(losses: Values, other: Values, *, delta: Values = 0.05) -> Array:
    """How many independent examples rank two models rightly, but for a chance δ.

    It is log(1/δ)/I(d̄), rounded up, for the paired differences d, turned so that their mean d̄ is
    positive. It takes the sample's difference for the true one, so it is rough where that is within
    chance. For examples in groups, pass each group's summed losses, and read it as groups.

    Args:
        losses: One model's losses, of shape (n,).
        other: The other model's, on the same examples in the same order.
        delta: δ.

    Returns:
        A whole number of at least 1, as a float; ∞ if the means are equal.

    Examples:
        >>> print(rj.examples_needed(jnp.array([0, 1, 2, 3]), jnp.array([1, 1, 1, 1])))
        30.0
    """
    (first, kept), (second, also_kept) = unmasked(losses), unmasked(other)
    if np.ndim(first) != 1 or np.shape(first) != np.shape(second):
        raise ValueError(
            f"Pass two models' losses on the same examples, each of shape (n,); got shapes "
            f"{np.shape(first)} and {np.shape(second)}."
        )
    # Subtracting before anything is narrowed keeps a small difference's digits.
    first, second = (
        as_floats(x, "losses") if isinstance(x, Array) else x.astype(float) for x in (first, second)
    )
    gaps, where = first - second, both(kept, also_kept)
    mean = mean_loss(gaps, where)
    rates = rate(jnp.where(mean < 0, -gaps, gaps), jnp.abs(mean), where=where)
    surprise = -jnp.log(checked_number(delta, "delta", 1e-37, 1))
    return jnp.maximum(jnp.ceil(surprise / rates), 1)


def chernoff_bound(losses: Losses, a: Values, n: Values) -> Array:
    """exp(-n·I(a)): at most how often the mean of n draws falls `a` or more below L.

    It is exact as a bound for draws from the sample itself. Beyond the sample's `resolution` it is
    0, which the true distribution's bound need not be.

    Args:
        losses: Held-out losses, of shape (..., m), or a `Sketch`.
        a: Deviations below the mean, of any shape P.
        n: The number of draws. It broadcasts against the result.

    Returns:
        Probabilities, of shape (..., *P).

    Examples:
        >>> print(f"{rj.chernoff_bound(jnp.array([0, 1, 2, 7]), 1.0, n=50):.4f}")
        0.0176
    """
    rates, n = rate(losses, a), checked_number(n, "n", 1)
    return jnp.exp(-jnp.multiply(*jnp.broadcast_arrays(n.astype(rates.dtype), rates)))


class PacChernoff(NamedTuple):
    """An estimate of the PAC-Chernoff bound.

    Attributes:
        bound: `train_loss` + `inverse_rate`, which bounds the expected loss.
        train_loss: The mean training loss.
        inverse_rate: I⁻¹(s) of the held-out losses.
        s: (P·log k + log(1/δ))/n.
        gap: The held-out mean loss less `inverse_rate`.
        saturated: Whether s is beyond the sample's `resolution`. Then `inverse_rate` is the
            held-out mean less the least loss, whatever s is, and `gap` is that least loss. The
            bound then tells nothing new, and if it looks tight, that is by construction.
        consistent: Whether `gap` lies between 0 and `train_loss`, as Proposition 2 says. Above, the
            held-out mean exceeds the bound: P or n is wrong, or the two sets are not from one
            distribution. Below, some losses are negative. Theorems 4 and 5 need it to hold.
    """

    bound: Array
    train_loss: Array
    inverse_rate: Array
    s: Array
    gap: Array
    saturated: Array
    consistent: Array


def complexity(parameters: Values, n: Values, levels: Values, delta: Values) -> Array:
    """The s of the PAC-Chernoff bound."""
    size = checked_number(parameters, "parameters", 0) * jnp.log(
        checked_number(levels, "levels", 1)
    )
    return (size - jnp.log(checked_number(delta, "delta", 1e-37, 1))) / checked_number(n, "n", 1)


def require_one_train_loss(train_loss: Values) -> None:
    """Refuse the training losses where their mean is due."""
    if shape := jnp.shape(as_array(train_loss)):
        raise ValueError(f"`train_loss` has shape {shape}. Pass its mean, or use vmap.")


def pac_chernoff(
    losses: Losses,
    train_loss: Values,
    *,
    parameters: Values,
    n: Values,
    levels: Values = 2.0**32,
    delta: Values = 0.05,
) -> PacChernoff:
    """Estimate the bound L ≤ training loss + I⁻¹((P·log k + log(1/δ))/n).

    With the true rate function it holds for all k^P models at once, with probability 1 - δ.

    Args:
        losses: Held-out losses, of shape (m,), or a `Sketch`. Never the training losses.
        train_loss: The mean training loss, a scalar.
        parameters: P, the number of parameters.
        n: The number of training examples.
        levels: k, the values that a parameter can take; by default those of float32.
        delta: δ, the probability that the bound fails.

    Returns:
        A `PacChernoff`.

    Examples:
        >>> found = rj.pac_chernoff(jnp.array([0, 1, 2, 7]), 0.01, parameters=272_474, n=50_000)
        >>> print(f"{found.bound:.2f} at s = {found.s:.0f}", found.saturated)
        2.51 at s = 121 True

    References:
        Masegosa and Ortega (2025), Theorem 1 and Proposition 2.
    """
    train_loss = as_floats(as_array(train_loss), "train_loss")
    require_one_train_loss(train_loss)
    s = complexity(parameters, n, levels, delta)
    found = tilt(losses, s=s)
    if found.a.shape != s.shape:
        raise ValueError("Pass one model's losses, of shape (m,). Use vmap for several models.")
    train_loss = train_loss.astype(found.a.dtype)
    return pac_record(train_loss, mean_loss(losses), found.a, s, found.saturated)


def pac_record(train_loss: Any, mean: Any, a: Any, s: Any, saturated: Any) -> PacChernoff:
    """The bound, from the held-out mean and the inverse rate `a` at its s."""
    gap = mean - a
    consistent = (gap >= -TIE * a) & (gap <= train_loss + TIE * a)
    return PacChernoff(train_loss + a, train_loss, a, s, gap, saturated, consistent)


def dro_gap(losses: Losses, s: Values) -> Array:
    """`kl_dro` less L + I⁻¹(s): 0 for symmetric losses, and positive for a long upper tail.

    Args:
        losses: Per-example losses, of shape (..., n), or a `Sketch`.
        s: Non-negative divergences, of any shape P.

    Returns:
        The gap, of shape (..., *P).

    Examples:
        >>> print(f"{rj.dro_gap(jnp.array([0, 1, 2, 7]), 0.1):.3f}")
        0.168
    """
    return tilt(losses, s=s, tail="upper").a - inverse_rate(losses, s)
