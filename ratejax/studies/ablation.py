"""Figures of what weight decay, augmentation and the objective each contribute."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ratejax.analysis import runs
from ratejax.analysis.smoothness import DIVERGENCES
from ratejax.core.estimates import inverse_rate
from ratejax.plots.style import as_text, finish
from ratejax.studies.outcomes import Outcome
from ratejax.studies.selection import Method, grouped, interval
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


def _figure(
    methods: list[Method], curve: _Curve, xlabel: str, ylabel: str, **scales: str
) -> Figure:
    figure = Figure((9, 4), dpi=200, layout="constrained")
    ax = figure.subplots()
    objectives = list(grouped(methods, lambda x: x.objective))
    for colour, (recipe, group) in enumerate(grouped(methods, lambda x: x.recipe).items()):
        for method in group:
            label = f"{method.objective}, {named(recipe)}"
            style = {"color": f"C{colour}", "linestyle": _LINES[objectives.index(method.objective)]}
            curves = [curve(run) for run in method.chosen.finished] if method.chosen else []
            if not curves:
                ax.plot([], [], " ", label=as_text(f"{label}: no result"))
                continue
            # Runs that stop at a target loss share only their first epochs.
            points = [x for x in curves[0] if all(x in other for other in curves)]
            mean, spread = interval([[values[x] for x in points] for values in curves])
            ax.plot(
                points,
                mean,
                marker="o",
                ms=4,
                markevery=[-1] if points else [],
                label=as_text(label),
                **style,
            )
            ax.fill_between(
                points, mean - spread, mean + spread, color=style["color"], alpha=0.15, lw=0
            )
    ax.set(**scales)
    title = f"{methods[0].model} on {methods[0].data}: mean and 95% interval over seeds"
    ax.set_title(as_text(title) or "", size="medium", usetex=False)
    finish(ax, xlabel, ylabel, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def ablation_figures(methods: list[Method]) -> dict[str, Figure]:
    """The figures of one data set and model, if weight decay or augmentation varies there."""
    if not _ABLATED & set(dict(methods[0].recipe)):
        return {}
    labels = "divergence $s$", r"inverse rate $\mathcal{I}^{-1}(s)$ of the test losses"
    return {
        "inverse_rate": _figure(methods, _inverse_rates, *labels, xscale="log"),
        "nll": _figure(methods, _test_losses, "epoch", "test NLL"),
    }
