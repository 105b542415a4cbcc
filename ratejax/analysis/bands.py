"""Confidence bands around any curve of the losses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import Tracer

from ratejax.analysis import influence, resampling
from ratejax.analysis.bounds import Losses
from ratejax.analysis.held_out import HeldOut, held_out, held_out_pair, pooled
from ratejax.analysis.intervals import REASONS, Doubt
from ratejax.analysis.resampling import Curve
from ratejax.core import estimates
from ratejax.core.inputs import Values, as_array
from ratejax.core.narrowing import will_be_narrowed
from ratejax.core.solver import Given


class _Ends(NamedTuple):
    estimate: Array
    low: Array
    high: Array


@jax.tree_util.register_pytree_node_class
class Band(_Ends):
    """A curve with a confidence interval at each of its points: `(estimate, low, high)`.

    Attributes:
        estimate: The curve of the sample itself.
        low: The lower ends, or NaN where no interval can be trusted.
        high: The upper ends, or NaN.
        reason: Why the ends are NaN, in words; "" where they are not.
    """

    _doubt: Any = Doubt.NONE

    @property
    def reason(self) -> np.ndarray:
        return np.array(list(REASONS.values()))[np.asarray(self._doubt)]

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (*self, self._doubt), None

    @classmethod
    def tree_unflatten(cls, _: None, fields: tuple[Any, ...]) -> Self:
        band = cls(*fields[:3])
        band._doubt = fields[3]
        return band


class _Reading(NamedTuple):
    """How a built-in curve reads the tilt."""

    given: Given
    upper: bool
    factor: Callable[[np.ndarray], np.ndarray] = np.ones_like  # of λ, on a risk or a deviation


_BUILT_IN: dict[Any, _Reading] = {
    estimates.cgf: _Reading("lam", False, np.positive),
    estimates.rate: _Reading("a", False, np.negative),
    estimates.inverse_rate: _Reading("s", False),
    estimates.kl_dro: _Reading("s", True),
    estimates.tilted_risk: _Reading("lam", True),
}


def check_level(level: float) -> None:
    """Refuse a confidence level that is none."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95; got {level}.")


def _traced(*trees: Any) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(trees))


def _on_host(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    """Call a function of NumPy arrays, also under jit and vmap."""

    def typed(*arguments: Any) -> Any:
        results = function(*jax.tree.map(np.asarray, arguments))
        return jax.tree.map(lambda x, like: x.astype(like.dtype), results, shapes)

    if not _traced(arguments):
        with jax.ensure_compile_time_eval():  # constants of a jitted function stay concrete
            return typed(*arguments)
    return jax.pure_callback(typed, shapes, *lax.stop_gradient(arguments), vmap_method="sequential")


def _by_influence(
    reading: _Reading, samples: list[HeldOut], points: Any, paired: bool, level: float, shapes: Any
) -> Any:
    given, upper, factor = reading
    sign, lams = -1 if upper else 1, [None] * len(samples)
    if given == "lam":
        lams = [sign * points] * len(samples)
    elif _traced(samples, points):  # a callback must not call JAX
        options = {given: points, "tail": "upper" if upper else "lower"}
        lams = [sign * estimates.tilt(pooled(x.losses), **options).lam for x in samples]

    def of_sample(sample: HeldOut, lam: np.ndarray | None, points: np.ndarray) -> Any:
        pool = sample.pool()
        lam = pool.lams(given, points, upper) if lam is None else lam.astype(np.float64)
        found = influence.tilted(pool, np.nan_to_num(lam, False, 0, np.inf, -np.inf), not upper)
        factors = factor(lam)
        found = found.influence.times(np.where(np.isfinite(factors), factors, 0))
        return found._replace(doubt=np.maximum(found.doubt, np.isinf(factors) * Doubt.SATURATION))

    def margins(samples: list[HeldOut], lams: list[Any], points: np.ndarray) -> Any:
        if not all(x.is_finite() for x in samples):
            return np.full((2, len(points)), np.nan), np.full(len(points), Doubt.NOT_FINITE)
        first, *other = (of_sample(*x, points) for x in zip(samples, lams, strict=True))
        found = first.minus(other[0], paired) if other else first
        return influence.margins(found, level, bool(other))

    return _on_host(margins, shapes, samples, lams, points)


def _layout(sample: HeldOut) -> resampling.Layout:
    n, room = sample.size, resampling.room_for_units(sample.groups, sample.size)
    shapes = resampling.Layout(*(ShapeDtypeStruct((x,), np.int32) for x in (n, room)))
    return _on_host(partial(resampling.layout, n=n, room=room), shapes, sample.groups)


def bootstrap(
    curve: Curve,
    losses: Losses,
    points: Values,
    *,
    key: Array | None = None,
    groups: Any = None,
    minus: Losses | None = None,
    paired: bool | None = None,
    resamples: int = 1000,
    level: float = 0.95,
) -> Band:
    """A pointwise confidence band for a curve, or for the difference of two models' curves.

    The library's curves need one pass over the losses; any other function is resampled. Where a
    band would cover less than `level`, its ends are NaN and its `reason` says why: a heavy tail,
    few groups, or a tilt near saturation.

    Args:
        curve: `cgf`, `rate`, `inverse_rate`, `kl_dro`, `tilted_risk`, or any JAX function of
            `(losses, points)`. `kl_dro` at s = 0 is the mean.
        losses: Held-out losses, of shape (n,). Or a NumPy masked array (sequence, token), whose
            rows are groups; or, for more than fit in memory, a `Sketch` of shape (groups,).
        points: Where to evaluate the curve, of any shape P.
        key: A PRNG key for the resamples; by default a fixed one.
        groups: An id for each loss, such as its document or patient. Groups are independent of
            each other. None means that neighbouring losses may depend on each other, and
            `np.arange(n)` that they do not. Unpaired samples may take a pair `(ids, other_ids)`.
        minus: Another model's losses, whose curve is subtracted.
        paired: With `minus`: whether both hold the same examples in the same order, which narrows
            the band.
        resamples: How many resamples to draw, for a function of your own.
        level: The confidence level.

    Returns:
        A `Band` whose fields have shape P.

    Examples:
        >>> losses, documents = jnp.arange(1000) * 0.618 % 1, jnp.arange(1000) // 20
        >>> band = rj.bootstrap(rj.kl_dro, losses, jnp.array([0.1, 6.0]), groups=documents)
        >>> print(band.low < band.estimate, band.reason[1])
        [ True False] near saturation the result rests on too few extreme losses
    """
    check_level(level)
    if resamples < (least := round(2 / (1 - level))) and curve not in _BUILT_IN:
        raise ValueError(
            f"A band at level {level} needs {least} or more resamples, got {resamples}."
        )
    points = as_array(points)
    if minus is None:
        samples, paired = [held_out(losses, groups)], False
    else:
        *samples, paired = held_out_pair(losses, minus, groups, paired)
        if curve in _BUILT_IN and all(will_be_narrowed(x.losses) for x in samples):
            origin = samples[0].losses.min()  # it cancels, and would take the difference's digits
            samples = [x._replace(losses=x.losses - origin) for x in samples]
    first, *other = (jnp.asarray(curve(pooled(x.losses), points)) for x in samples)
    # Two infinite rates are equal.
    estimate = jnp.where(first == other[0], 0, first - other[0]) if other else first
    dtype = jnp.result_type(estimate, jnp.float32)
    shapes = ShapeDtypeStruct((2, first.size), dtype), ShapeDtypeStruct((first.size,), np.int32)

    if curve in _BUILT_IN:
        flat = np.reshape(points, -1)
        reach, doubt = _by_influence(_BUILT_IN[curve], samples, flat, paired, level, shapes)
    else:
        key = jax.random.key(0) if key is None else key
        for sample in samples:
            resampling.require_digits(sample.losses)
        grouped = samples[0].groups is not None
        layouts = [_layout(x) for x in samples]
        drawn = [
            (resampling.draws(curve, x.losses, units, points, key, resamples), units)
            for x, units in zip(samples, layouts, strict=True)
        ]
        reach, doubt = _on_host(
            lambda x: influence.margins(
                resampling.influence(x, paired, grouped), level, bool(other)
            ),
            shapes,
            drawn,
        )
    below, above = reach.reshape(2, *first.shape)
    low = estimate - below
    if curve in _BUILT_IN and not (other or _BUILT_IN[curve].upper):
        low = jnp.maximum(low, 0)
    return Band.tree_unflatten(None, (estimate, low, estimate + above, doubt.reshape(first.shape)))
