"""One model's curve with its band. Call again on the same axes to add a model."""

from typing import Any

from jax import Array
from matplotlib.axes import Axes

from ratejax.analysis import influence
from ratejax.analysis.bounds import Losses
from ratejax.analysis.held_out import HeldOut, held_out, pooled
from ratejax.analysis.influence import Pool
from ratejax.analysis.smoothness import DIVERGENCES
from ratejax.core.sketches import Sketch
from ratejax.plots.lines import LABELS, SATURATED, Kind, draw_cgf, draw_over_s
from ratejax.plots.style import axes_or_new, finish


def _pool(losses: Losses, groups: Any, banded: bool) -> Pool:
    if isinstance(losses, Sketch) and not banded:  # then one sketch is enough
        return HeldOut(Sketch(*(x[None] for x in pooled(losses))), None).finite_pool()
    return held_out(losses, groups).finite_pool()


def _over_s(
    kind: Kind,
    losses: Losses,
    groups: Any,
    ax: Axes | None,
    banded: bool,
    *label: Any,
    **style: Any,
) -> Axes:
    pool = _pool(losses, groups, banded)
    curve = influence.curve(pool, DIVERGENCES.astype(float), upper=kind == "kl_dro")
    draw_over_s(ax := axes_or_new(ax), kind, pool, curve, banded, *label, **style)
    return finish(ax, *LABELS[kind], SATURATED)


def inverse_rate(
    losses: Losses,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    groups: Any = None,
    resamples: int = 1000,
    key: Array | None = None,
    **style: Any,
) -> Axes:
    """Draw I⁻¹(s), dotted where it is saturated. A lower curve is a smoother model.

    Args:
        losses: One model's held-out losses, as in `bootstrap`.
        ax: The axes to draw on; by default those of a new figure.
        label: The legend's text, shown as it is.
        groups: As in `bootstrap`.
        resamples: 0 leaves out the pointwise 95% band. It is drawn only where it can be trusted.
        key: As in `bootstrap`. Nothing is drawn at random, so the figure does not depend on it.
        **style: Passed to `ax.plot`.

    Returns:
        The axes.
    """
    return _over_s("inverse_rate", losses, groups, ax, resamples > 0, label, **style)


def kl_dro(
    losses: Losses,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    groups: Any = None,
    resamples: int = 1000,
    key: Array | None = None,
    **style: Any,
) -> Axes:
    """Draw the worst mean loss within KL s, which rises from the mean to the largest loss.

    It takes what `inverse_rate` takes, and returns the axes.
    """
    return _over_s("kl_dro", losses, groups, ax, resamples > 0, label, **style)


def rate(
    losses: Losses,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    groups: Any = None,
    resamples: int = 1000,
    key: Array | None = None,
    **style: Any,
) -> Axes:
    """Draw I(a), dotted where it jumps to ∞. A higher curve is a smoother model.

    It takes what `inverse_rate` takes, and returns the axes.
    """
    return _over_s("rate", losses, groups, ax, resamples > 0, label, **style)


def cgf(
    losses: Losses,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    groups: Any = None,
    resamples: int = 1000,
    key: Array | None = None,
    largest_lam: float = 2.0,
    **style: Any,
) -> Axes:
    """Draw J(λ) up to `largest_lam`, dotted where the tilt has nearly saturated.

    It takes what `inverse_rate` takes, and returns the axes. A lower curve is a smoother model.
    """
    pool = _pool(losses, groups, resamples > 0)
    draw_cgf(ax := axes_or_new(ax), pool, largest_lam, resamples > 0, label, **style)
    return finish(ax, *LABELS["cgf"], SATURATED)
