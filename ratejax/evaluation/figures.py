"""The figures of a comparison. They grow with their legend, so that no model is cut off."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ratejax.evaluation.findings import Evidence
from ratejax.plots.lines import LABELS, SATURATED, Kind, draw_cgf, draw_over_s
from ratejax.plots.style import GREY, add_legend, label_axes, legend_entries

NAMES = "tails", "cgf", "rate", "inverse_rate"
_MOST_BANDED = 10  # models; more would hide each other
_LEGEND_ROWS = 18
_PANEL, _HEIGHT = 4.4, 3.6  # inches


def _styles(evidence: dict[str, Evidence]) -> dict[str, dict[str, Any]]:
    """A colour for each model. Many are listed, and coloured, from the least mean loss up."""
    if len(evidence) <= _MOST_BANDED:
        return {name: {"color": f"C{i}"} for i, name in enumerate(evidence)}
    ranked = sorted(evidence, key=lambda name: evidence[name].pool.mean)
    colours = colormaps["turbo"](np.linspace(0.03, 0.97, len(ranked)))
    return {name: {"color": x, "lw": 0.9} for name, x in zip(ranked, colours, strict=True)}


def _draw(ax: Axes, kind: Kind, evidence: dict[str, Evidence]) -> None:
    banded = len(evidence) <= _MOST_BANDED
    for name, style in _styles(evidence).items():
        pool, _, lower, upper = evidence[name]
        if kind == "cgf":
            draw_cgf(ax, pool, 2.0, banded, name, **style)
        else:
            draw_over_s(ax, kind, pool, upper if kind == "kl_dro" else lower, banded, name, **style)
    label_axes(ax, *LABELS[kind])


def _figure(evidence: dict[str, Evidence], *kinds: Kind) -> Figure:
    """Panels side by side, and to their right a legend for which the figure is widened."""
    figure = Figure((_PANEL * len(kinds), _HEIGHT), dpi=200)
    axes = figure.subplots(1, len(kinds), squeeze=False)[0]
    for ax, kind in zip(axes, kinds, strict=True):
        _draw(ax, kind, evidence)
    entries = legend_entries(axes[0], SATURATED)
    columns = -(-len(entries[1]) // _LEGEND_ROWS)
    legend = add_legend(figure, entries, loc="center right", ncols=columns, labelspacing=0.35)
    beside = legend.get_window_extent().width / figure.dpi + 0.15
    figure.set_figwidth(width := _PANEL * len(kinds) + beside)
    figure.subplots_adjust(0.75 / width, 0.15, 1 - (beside + 0.1) / width, 0.91, wspace=0.25)
    return figure


def _tails(evidence: dict[str, Evidence], s: float) -> Figure:
    """Both tails, as far as any model's band reaches, and past the s that was asked for."""
    figure = _figure(evidence, "kl_dro", "inverse_rate")
    titles = "Bad tail: the mean loss after a shift", "Low tail: how far the mean can fall"
    curves = [x.upper for x in evidence.values()], [x.lower for x in evidence.values()]
    saturates = False
    for ax, title, own in zip(figure.axes, titles, curves, strict=True):
        banded = (x.s[(x.influence.doubt == 0) & ~x.heavy].max(initial=0) for x in own)
        end = min(max(1.0, 3 * s, *banded), 10)
        values = np.concatenate([x.estimate[x.s <= 1.1 * end] for x in own])
        saturates |= any(x.limit < end for x in own)
        margin = 0.12 * np.ptp(values) or 1
        ax.set(xlim=(1e-3, end), ylim=(values.min() - margin, values.max() + margin))
        ax.set_title(title, size="medium")
    figure.axes[1].set_ylim(bottom=0)
    for entry in figure.legends[0].get_lines()[-1], figure.legends[0].get_texts()[-1]:
        entry.set_visible(saturates)
    if s >= 1e-3:
        figure.axes[0].axvline(s, color=GREY, lw=0.6, ls="--")
        where = {"xycoords": ("data", "axes fraction"), "ha": "right", "va": "top"}
        note = f"any subpopulation \nof {100 * np.exp(-s):.3g}% or more "
        figure.axes[0].annotate(note, (s, 0.98), size="small", color=GREY, usetex=False, **where)
    return figure


def figures(evidence: dict[str, Evidence], s: float) -> Iterator[Figure]:
    """The figures, in the order of `NAMES`."""
    yield _tails(evidence, s)
    yield from (_figure(evidence, kind) for kind in NAMES[1:])
