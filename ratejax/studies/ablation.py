"""Figures of what weight decay, augmentation and the objective each contribute."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ratejax import runs
from ratejax.analysis.smoothness import DIVERGENCES
from ratejax.core.estimates import inverse_rate
from ratejax.plots.style import as_text, finish
from ratejax.studies.outcomes import Outcome
from ratejax.studies.selection import Method, Setting, grouped
from ratejax.studies.summaries import named

_ABLATED = {"weight_decay", "augmentation"}
_LINES = "-", "--", ":", "-.", (0, (6, 1)), (0, (3, 1, 1, 1, 1, 1))
_Curve = Callable[[Outcome], dict[Any, float]]


def _inverse_rates(run: Outcome) -> dict[Any, float]:
    losses = runs.read_arrays(run.folder, "losses", ["test"])["test"]
    points = DIVERGENCES[math.log(len(losses)) > DIVERGENCES]  # beyond that, any sample saturates
    return dict(zip(points, np.asarray(inverse_rate(losses, points)), strict=True))


def _test_losses(run: Outcome) -> dict[Any, float]:
    history = runs.read_history(run.folder, runs.read_summary(run.folder)["epochs"])
    return {line["epoch"]: line["test_nll"] for line in history if "test_nll" in line}


def _draw(ax: Axes, setting: Setting, curve: _Curve, label: str, **style: Any) -> None:
    try:
        curves = [curve(run) for run in setting.finished]
    except ValueError, OSError:
        curves, label = [], f"{label}: files unreadable"
    # Runs that stop at a target loss share only their first epochs.
    points = sorted(set.intersection(*map(set, curves))) if curves else []
    if not points:
        ax.plot([], [], " ", label=as_text(label if setting.finished else f"{label}: no result"))
        return
    values = np.array([[found[x] for x in points] for found in curves])
    ax.plot(points, values.mean(0), marker="o", ms=4, markevery=[-1], label=as_text(label), **style)
    ax.fill_between(points, values.min(0), values.max(0), color=style["color"], alpha=0.15, lw=0)


def _figure(methods: list[Method], curve: _Curve, xlabel: str, ylabel: str, xscale: str) -> Figure:
    figure = Figure((10, 4), dpi=200, layout="constrained")
    ax = figure.subplots()
    for colour, (recipe, group) in enumerate(grouped(methods, lambda x: x.recipe).items()):
        settings = (x for method in group for x in method.shown or [Setting(method.runs)])
        for setting, line in zip(settings, cycle(_LINES)):
            config = setting.config
            values = [*config.settings().items()] * bool(setting.finished)
            label = f"{config.objective}, {named([*values, *recipe])}"
            _draw(ax, setting, curve, label, color=f"C{colour}", linestyle=line)
    ax.set(xscale=xscale)
    title = f"{methods[0].model} on {methods[0].data}: mean and range of the seeds"
    ax.set_title(as_text(title) or "", size="medium", usetex=False)
    finish(ax, xlabel, ylabel, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def ablation_figures(methods: list[Method]) -> dict[str, Figure]:
    """The figures of one data set and model, if weight decay or augmentation varies there."""
    if not _ABLATED & set(dict(methods[0].recipe)):
        return {}
    labels = "divergence $s$", r"inverse rate $\mathcal{I}^{-1}(s)$ of the test losses"
    return {
        "inverse_rate": _figure(methods, _inverse_rates, *labels, "log"),
        "nll": _figure(methods, _test_losses, "epoch", "test NLL", "linear"),
    }
