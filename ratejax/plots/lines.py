"""A model's curves and bands as lines on axes, dotted where the sample has saturated."""

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from ratejax.analysis import influence
from ratejax.analysis.influence import LEVEL, Curve, Pool
from ratejax.plots.style import GREY, as_text

Kind = Literal["cgf", "rate", "inverse_rate", "kl_dro"]

SATURATED = "saturated"
LABELS: dict[Kind, tuple[str, str]] = {
    "cgf": ("λ", "cumulant J(λ)"),
    "rate": ("deviation a", "rate I(a)"),
    "inverse_rate": ("divergence s", "inverse rate I⁻¹(s)"),
    "kl_dro": ("divergence s", "worst mean loss within KL s"),
}
_S_RANGE = 1e-3, 50


def _in_s(ax: Axes, mirrored: bool) -> None:
    if (ax.get_yscale() if mirrored else ax.get_xscale()) != "log":
        ax.set(
            **{"yscale": "log", "ylim": _S_RANGE}
            if mirrored
            else {"xscale": "log", "xlim": _S_RANGE}
        )
        axis = ax.yaxis if mirrored else ax.xaxis
        axis.set_major_formatter("{x:g}")
        axis.set_ticks([], minor=True)
        ax.plot([], [], ":o", color=GREY, markersize=3.5, label=SATURATED)


def draw_over_s(
    ax: Axes, kind: Kind, pool: Pool, curve: Curve, banded: bool, label: str | None, **style: Any
) -> None:
    """Draw an inverse rate or `kl_dro`. The rate is the inverse rate mirrored, as is its band."""

    def plot(s: Any, value: Any, *format: str, **style: Any) -> Any:
        return ax.plot(*((value, s) if kind == "rate" else (s, value)), *format, **style)[0]

    least, largest = pool.extremes[:, -1]
    floor, end = (pool.mean + least, pool.mean + largest) if kind == "kl_dro" else (0, -least)
    shown = np.unique(curve.s, return_index=True)[1]
    shown = shown[(curve.s[shown] > 0) & (curve.s[shown] < curve.limit)]
    s = curve.s[shown]
    line = plot([*s, curve.limit], [*curve.estimate[shown], end], label=as_text(label), **style)
    colour = {"color": line.get_color()}
    if banded:
        low, high, _ = (x[shown] for x in curve.band(LEVEL, floor))
        fill = ax.fill_betweenx if kind == "rate" else ax.fill_between
        fill(s, low, high, alpha=0.25, linewidth=0, **colour)
    beyond = [max(curve.limit, _S_RANGE[0]), _S_RANGE[1]]
    plot(beyond, [end] * 2, ":o", markevery=[0], markersize=3.5, lw=line.get_linewidth(), **colour)
    _in_s(ax, kind == "rate")


def draw_cgf(
    ax: Axes, pool: Pool, largest_lam: float, banded: bool, label: str | None, **style: Any
) -> None:
    """Draw J(λ) from 0."""
    lams = np.linspace(0, largest_lam, 41)
    found = influence.tilted(pool, lams, deviation=True)
    last = max(np.count_nonzero(found.effective_size >= 1.05 * pool.ties[0]), 1)
    (line,) = ax.plot(lams[:last], found.cgf[:last], label=as_text(label), **style)
    if banded:
        below, above = influence.margins(found.influence.times(lams), LEVEL)[0]
        ends = np.maximum(found.cgf - below, 0), found.cgf + above
        ax.fill_between(lams, *ends, color=line.get_color(), alpha=0.25, lw=0)
    if last < len(lams):
        ax.plot(lams[last - 1 :], found.cgf[last - 1 :], ":", color=line.get_color())
        ax.plot([], [], ":", color=GREY, label=SATURATED)
