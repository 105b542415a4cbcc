"""Bootstrap bands around any curve of the losses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from ratejax.analysis.bounds import Losses
from ratejax.core.inputs import Values, as_array, nan_unless
from ratejax.core.sketches import Sketch

Curve = Callable[[Any, Any], Array]

_FEWEST_GROUPS = 20


class Band(NamedTuple):
    """A curve with a confidence interval at each of its points.

    Attributes:
        estimate: The curve of the sample itself.
        low: The lower ends.
        high: The upper ends.
    """

    estimate: Array
    low: Array
    high: Array


def pooled(losses: Losses) -> Any:
    """One model's losses as one sample: sketches of groups side by side, or the array itself."""
    if isinstance(losses, Sketch):
        return Sketch(*(field.ravel() for field in losses))
    array = as_array(losses)
    if jnp.ndim(array) != 1:
        raise ValueError(f"Pass one model's losses, of shape (n,); got shape {jnp.shape(array)}.")
    return array


def units(losses: Losses) -> int:
    """How many things a resample draws: examples, or sketches of groups of them."""
    if not isinstance(losses, Sketch):
        return len(pooled(losses))
    if losses.points.ndim != 2 or len(losses.points) < _FEWEST_GROUPS:
        raise ValueError(
            f"One sketch cannot be resampled. Sketch {_FEWEST_GROUPS} or more random groups of "
            "equal size, as in rj.sketch(shuffled.reshape(100, -1))."
        )
    return len(losses.points)


@partial(jax.jit, static_argnums=(0, 4))
def resampled(curve: Curve, losses: Any, points: Array, key: Array, resamples: int) -> Array:
    """The curve of the sample, then of each resample. One key and size draw the same examples."""
    count = units(losses)

    def of_resample(number: Array) -> Array:
        drawn = jax.random.randint(jax.random.fold_in(key, number), (count,), 0, count)
        drawn = jnp.where(number == 0, jnp.arange(count), drawn)
        return curve(pooled(jax.tree.map(lambda x: x[drawn], losses)), points)

    return lax.map(of_resample, jnp.arange(resamples + 1))


def difference(first: Array, second: Array, paired: bool) -> Array:
    """The difference of two `resampled` curves of one key. Shifted by one, they are unpaired."""
    if not paired:
        second = jnp.concatenate([second[:1], jnp.roll(second[1:], 1, axis=0)])
    return jnp.where(first == second, 0, first - second)  # two infinite rates are equal


def check_level(level: float, resamples: int) -> None:
    """Refuse a confidence level that so few resamples cannot show."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95; got {level}.")
    if resamples < (least := round(2 / (1 - level))):
        raise ValueError(
            f"A band at level {level} needs {least} or more resamples, got {resamples}."
        )


@jax.jit
def band(curves: Array, level: float) -> Band:
    """The bias-corrected percentile interval (Efron, 1987) of `resampled` curves."""
    estimate, draws, count = curves[:1], curves[1:], len(curves) - 1
    below = jnp.sum(draws < estimate, axis=0) + jnp.sum(draws <= estimate, axis=0)
    bias = ndtri((below.astype(jnp.float32) / 2 + 0.5) / (count + 1))
    reach = ndtri(jnp.float32((1 + level) / 2))
    # The correction only ever widens the interval: near saturation it rests on too few losses.
    shares = ndtr(jnp.minimum(2 * bias, 0) - reach), ndtr(jnp.maximum(2 * bias, 0) + reach)
    # On average the k-th of n sorted draws has a share k/(n + 1) of the distribution under it.
    ranks = jnp.clip(jnp.round(jnp.stack(shares) * (count + 1)) - 1, 0, count - 1).astype(jnp.int32)
    low, high = jnp.take_along_axis(jnp.sort(draws, axis=0), ranks, axis=0)
    validity = nan_unless(~jnp.isnan(curves).any(axis=0), curves.dtype)
    return Band(estimate[0], low * validity, high * validity)


def require_pairing(losses: Losses, other: Losses, paired: bool | None) -> bool:
    """The `paired` argument, which has no safe default for samples of one size."""
    sizes = units(losses), units(other)
    if paired is None and sizes[0] == sizes[1]:
        raise TypeError(
            "Say whether both samples hold the same examples in the same order: pass paired=True "
            "or paired=False."
        )
    if paired and sizes[0] != sizes[1]:
        raise ValueError(f"Paired samples must have one size, got {sizes}. Pass paired=False.")
    return bool(paired)


def as_resamplable(losses: Losses) -> Any:
    """Losses or sketches of groups, ready to pass into jit."""
    return losses if isinstance(losses, Sketch) else pooled(losses)


def bootstrap(
    curve: Curve,
    losses: Losses,
    points: Values,
    *,
    key: Array,
    minus: Losses | None = None,
    paired: bool | None = None,
    resamples: int = 1000,
    level: float = 0.95,
) -> Band:
    """A pointwise confidence band for a curve, or for the difference of two models' curves.

    A resample holds nothing under the sample's least loss, so near saturation a band covers less
    than `level`. Trust it where the `effective_size` is 50 or more. It also covers less if a
    few huge losses make up the variance, as with the squared errors of heavy-tailed data.

    Args:
        curve: `cgf`, `rate`, `inverse_rate`, `kl_dro`, or any JAX function of `(losses, points)`.
        losses: Held-out losses, of shape (n,). For more than fit in memory, a `Sketch` of shape
            (groups,), of random groups of equal size; the groups are then resampled.
        points: Where to evaluate the curve, of any shape P.
        key: A PRNG key.
        minus: Another model's losses, whose curve is subtracted.
        paired: With `minus`: whether both hold the same examples in the same order. The same
            examples are then drawn for both, which narrows the band.
        resamples: How many resamples to draw.
        level: The confidence level.

    Returns:
        A `Band` whose fields have shape P.

    Examples:
        >>> losses = jax.random.exponential(jax.random.key(0), (1000,))
        >>> band = rj.bootstrap(rj.inverse_rate, losses, 0.1, key=jax.random.key(1))
        >>> print(band.low < band.estimate < band.high)
        True
    """
    check_level(level, resamples)
    points = as_array(points)
    jax.eval_shape(lambda: curve(pooled(losses), points))  # lets its checks see concrete points
    curves = resampled(curve, as_resamplable(losses), points, key, resamples)
    if minus is not None:
        paired = require_pairing(losses, minus, paired)
        others = resampled(curve, as_resamplable(minus), points, key, resamples)
        curves = difference(curves, others, paired)
    return band(curves, level)
