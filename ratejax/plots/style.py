"""What all figures share."""

from typing import Any, Literal

from matplotlib import pyplot
from matplotlib.axes import Axes

FigureFormat = Literal["png", "pdf", "svg"]
GREY = "0.35"


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure that fits a column."""
    return pyplot.subplots(figsize=(4.5, 3.4), layout="constrained")[1] if ax is None else ax


def as_text(label: object) -> str | None:
    """A label that is shown as it is: not as mathematics, and not hidden for a leading _."""
    if label is None:
        return None
    text = str(label).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def finish(ax: Axes, xlabel: str, ylabel: str, last: str | None = None, **place: Any) -> Axes:
    """Label the axes, and list each label once, with `last` at the end."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    entries = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    if labels := sorted(entries, key=lambda label: label == last):
        handles = [entries[x] for x in labels]
        legend = ax.legend(handles, labels, frameon=False, fontsize="small", **place)
        pyplot.setp(legend.get_texts(), usetex=False)
    return ax
