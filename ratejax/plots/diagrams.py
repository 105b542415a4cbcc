"""Implicit weights, calibration, and the Chernoff bound against simulation."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from ratejax.analysis.bounds import chernoff_bound
from ratejax.analysis.held_out import pooled
from ratejax.analysis.metrics import calibration_bins, metrics, one_model
from ratejax.core.estimates import tilted_risk
from ratejax.core.inputs import Values
from ratejax.plots.style import GREY, as_text, axes_or_new, finish

_DRAWS_AT_A_TIME = 2**22


def implicit_weights(
    losses: Values,
    *,
    ax: Axes | None = None,
    lams: Sequence[float] = (0.1, 0.5, 2.0),
    gamma: float = 3.0,
) -> Axes:
    """Draw the weight 1 - p^λ / mean(p^λ) on an example whose label has probability p.

    Args:
        losses: Log losses, of shape (n,), over which the mean is taken.
        ax: The axes to draw on; by default those of a new figure.
        lams: A curve is drawn for each λ.
        gamma: The exponent of focal loss, whose weight (1 - p)^γ is drawn beside them.

    Returns:
        The axes.
    """
    ax, confidence = axes_or_new(ax), np.linspace(0, 1, 400) ** 4
    for lam in lams:
        mean = np.exp(-lam * float(tilted_risk(pooled(losses), -lam)))
        ax.plot(confidence, 1 - confidence**lam / mean, label=f"λ = {lam:g}")
    ax.plot(confidence, (1 - confidence) ** gamma, "--", color=GREY, label=f"focal, γ = {gamma:g}")
    ax.axhline(0, color="0.8", lw=0.8, zorder=0)
    return finish(ax, "probability of the label", "weight on the loss")


def reliability(
    logits: Values,
    labels: Values,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    **style: Any,
) -> Axes:
    """Draw accuracy against confidence in the 10 bins of the ECE, with 95% Wilson intervals.

    Args:
        logits: As in `metrics`.
        labels: As in `metrics`.
        ax: The axes to draw on; by default those of a new figure.
        label: The legend's text, shown as it is, before the ECE.
        **style: Passed to `ax.errorbar`.

    Returns:
        The axes.
    """
    ax, ece = axes_or_new(ax), metrics(logits, labels).ece
    found = one_model(logits, labels)
    logits, classes = np.asarray(found.logits, np.float32), np.asarray(found.labels)
    correct = logits.argmax(1) == (classes.argmax(1) if found.soft else classes)
    confidences = jax.nn.softmax(logits).max(1)
    sums = np.asarray(calibration_bins(confidences, correct, 10))  # pyright: ignore
    count, confidence, accuracy = sums[:, sums[0] > 0]
    confidence, accuracy, prior = confidence / count, accuracy / count, 1.96**2 / count
    centre = (accuracy + prior / 2) / (1 + prior)
    reach = np.sqrt(prior * (accuracy * (1 - accuracy) + prior / 4)) / (1 + prior)
    errors = np.abs([accuracy - (centre - reach), centre + reach - accuracy])
    text = f"ECE {ece:.3f}" if label is None else as_text(f"{label}, ECE {ece:.3f}")
    style = {"marker": "o", "markersize": 3.5, "elinewidth": 0.8} | style
    ax.errorbar(confidence, accuracy, errors, label=text, **style)
    ax.plot([0, 1], [0, 1], "--", color=GREY, lw=0.8, zorder=0, label="calibrated")
    return finish(ax, "confidence", "accuracy", "calibrated")


def chernoff(
    losses: Values,
    *,
    ax: Axes | None = None,
    sizes: Sequence[int] = (10, 40, 160),
    draws: int = 100_000,
    key: Array | None = None,
) -> Axes:
    """Draw how often the mean of n draws from the losses falls `a` short, under its Chernoff bound.

    Args:
        losses: Per-example losses, of shape (m,).
        ax: The axes to draw on; by default those of a new figure.
        sizes: The values of n.
        draws: How many means to simulate for each n.
        key: A PRNG key; by default a fixed one.

    Returns:
        The axes.
    """
    ax, values = axes_or_new(ax), np.asarray(pooled(losses), np.float64)
    key = jax.random.key(0) if key is None else key
    random = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))
    for n in sizes:
        parts = np.array_split(np.arange(draws), -(-draws * n // _DRAWS_AT_A_TIME))
        means = [random.choice(values, (len(part), n)).mean(1) for part in parts]
        deviations = values.mean() - np.concatenate(means)
        a = np.linspace(0, 1.25 * max(deviations.max(), 0), 126)
        (line,) = ax.plot(a, chernoff_bound(values, a, n), label=f"n = {n}")
        counts = np.sum(deviations[:, None] >= a[None, ::7], axis=0)
        seen = counts >= 5  # rarer events are mostly noise
        ax.plot(a[::7][seen], counts[seen] / draws, "o", color=line.get_color(), markersize=3)
    ax.plot([], [], color=GREY, label="Chernoff bound")
    ax.plot([], [], "o", color=GREY, markersize=3, label="simulated")
    ax.set(yscale="log", ylim=(1 / draws, 1.5))
    return finish(ax, "deviation $a$", r"$P(L - \hat{L}_n \geq a)$")
