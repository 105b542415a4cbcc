"""One model's cumulant, rate or inverse rate. Call again on the same axes to add a model."""

from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from ratejax.analysis import bands
from ratejax.analysis.bounds import Losses
from ratejax.analysis.smoothness import DIVERGENCES, checked_resolution, trusted
from ratejax.core import estimates
from ratejax.plots.style import GREY, as_text, axes_or_new, finish

_SATURATED = "saturated"
_S_RANGE = 1e-3, 50


def _band(
    curve: bands.Curve, losses: Losses, points: np.ndarray, resamples: int, key: Array | None
) -> np.ndarray:
    """The estimate and the ends of its 95% band, which without resamples has no width."""
    if not resamples:
        return np.stack([curve(bands.pooled(losses), points)] * 3)
    key = jax.random.key(0) if key is None else key
    return np.stack(bands.bootstrap(curve, losses, points, key=key, resamples=resamples))


def draw_inverse_rate(
    ax: Axes, losses: Losses, band: Any, mirrored: bool, label: str | None, **style: Any
) -> Axes:
    """Draw a band at `DIVERGENCES`. The rate is the inverse rate mirrored, and so is its band."""

    def plot(s: Any, a: Any, *format: str, **style: Any) -> Any:
        return ax.plot(*((a, s) if mirrored else (s, a)), *format, **style)[0]

    s_max, a_max = map(float, checked_resolution(losses))
    estimate, low, high = np.array(band, float)
    within = s_max > DIVERGENCES
    points = [*DIVERGENCES[within], s_max], [*estimate[within], a_max]
    line = plot(*points, label=as_text(label), **style)
    colour = {"color": line.get_color()}
    if (high > low).any():
        fill = ax.fill_betweenx if mirrored else ax.fill_between
        shown = within & trusted(losses, DIVERGENCES)
        fill(DIVERGENCES, low, high, where=shown, alpha=0.25, linewidth=0, **colour)
    end = [max(s_max, _S_RANGE[0]), _S_RANGE[1]]
    plot(end, [a_max] * 2, ":o", markevery=[0], markersize=3.5, lw=line.get_linewidth(), **colour)
    plot([], [], ":o", color=GREY, markersize=3.5, label=_SATURATED)
    if mirrored:
        ax.set(yscale="log", ylim=_S_RANGE)
        return finish(ax, "deviation $a$", r"rate $\mathcal{I}(a)$", _SATURATED)
    ax.set(xscale="log", xlim=_S_RANGE)
    return finish(ax, "divergence $s$", r"inverse rate $\mathcal{I}^{-1}(s)$", _SATURATED)


def inverse_rate(
    losses: Losses,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    resamples: int = 1000,
    key: Array | None = None,
    **style: Any,
) -> Axes:
    """Draw I⁻¹(s), dotted where it is saturated. A lower curve is a smoother model.

    Args:
        losses: One model's held-out losses, as in `bootstrap`.
        ax: The axes to draw on; by default those of a new figure.
        label: The legend's text, shown as it is.
        resamples: For the pointwise 95% band, or 0 for none. The band ends where the
            `effective_size` falls under 50.
        key: The bootstrap's PRNG key; by default a fixed one.
        **style: Passed to `ax.plot`.

    Returns:
        The axes.
    """
    band = _band(estimates.inverse_rate, losses, DIVERGENCES, resamples, key)
    return draw_inverse_rate(axes_or_new(ax), losses, band, False, label, **style)


def rate(
    losses: Losses,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    resamples: int = 1000,
    key: Array | None = None,
    **style: Any,
) -> Axes:
    """Draw I(a), dotted where it jumps to ∞. A higher curve is a smoother model.

    It takes what `inverse_rate` takes, and returns the axes.
    """
    band = _band(estimates.inverse_rate, losses, DIVERGENCES, resamples, key)
    return draw_inverse_rate(axes_or_new(ax), losses, band, True, label, **style)


def cgf(
    losses: Losses,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    resamples: int = 1000,
    key: Array | None = None,
    largest_lam: float = 2.0,
    **style: Any,
) -> Axes:
    """Draw J(λ) up to `largest_lam`, dotted where the tilt has nearly saturated.

    It takes what `inverse_rate` takes, and returns the axes. A lower curve is a smoother model.
    """
    ax, lams = axes_or_new(ax), np.linspace(0, largest_lam, len(DIVERGENCES), dtype=np.float32)
    s_max = float(checked_resolution(losses).s)
    estimate, low, high = _band(estimates.cgf, losses, lams, resamples, key)
    s = np.asarray(estimates.tilt(bands.pooled(losses), lam=lams).s)
    last = max(np.count_nonzero(s <= 0.99 * s_max), 1)
    (line,) = ax.plot(lams[:last], estimate[:last], label=as_text(label), **style)
    if resamples:
        ax.fill_between(
            lams, low, high, where=trusted(losses, s), color=line.get_color(), alpha=0.25, lw=0
        )
    if last < len(lams):
        ax.plot(lams[last - 1 :], estimate[last - 1 :], ":", color=line.get_color())
        ax.plot([], [], ":", color=GREY, label=_SATURATED)
    return finish(ax, r"$\lambda$", r"cumulant $J(\lambda)$", _SATURATED)
