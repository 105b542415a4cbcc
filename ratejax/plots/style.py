"""What all figures share."""

import io
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure

FigureFormat = Literal["png", "pdf", "svg"]
GREY = "0.35"


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure that fits a column."""
    from matplotlib import pyplot  # the commands draw without it, and start sooner

    return pyplot.subplots(figsize=(4.5, 3.4), layout="constrained")[1] if ax is None else ax


def printable(text: object) -> str:
    """Text from a file, without the characters that would steer a terminal or break an SVG."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in str(text))


def as_text(label: object) -> str | None:
    """A label that is shown as it is: not as mathematics, and not hidden for a leading _."""
    if label is None:
        return None
    text = "\n".join(map(printable, str(label).split("\n"))).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def as_bytes(figure: Figure, format: str) -> bytes:
    """The content of a figure's file."""
    figure.savefig(file := io.BytesIO(), format=format)
    return file.getvalue()


def legend_entries(ax: Axes, last: str | None = None) -> tuple[list[Any], list[str]]:
    """The handles and labels of a legend that lists each label once, with `last` at the end."""
    entries = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    labels = sorted(entries, key=lambda label: label == last)
    return [entries[x] for x in labels], labels


def label_axes(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    """Name the axes, and leave them open at the top and the right."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(parent: Any, entries: tuple[list[Any], list[str]], **place: Any) -> Any:
    """A legend on axes or on a figure, whose labels LaTeX never reads."""
    legend = parent.legend(*entries, frameon=False, fontsize="small", **place)
    for text in legend.get_texts():
        text.set_usetex(False)
    return legend


def finish(ax: Axes, xlabel: str, ylabel: str, last: str | None = None, **place: Any) -> Axes:
    """Label the axes, and add their legend."""
    if (entries := legend_entries(ax, last))[1]:
        add_legend(ax, entries, **place)
    return label_axes(ax, xlabel, ylabel)
