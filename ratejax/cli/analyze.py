"""`ratejax analyze`."""

import sys
from json import dumps
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from matplotlib.figure import Figure

from ratejax import plots
from ratejax.cli.output import print_table
from ratejax.cli.verdict import Findings, verdict
from ratejax.evaluation.candidates import Candidate, read_candidates
from ratejax.evaluation.findings import BoundSettings, findings
from ratejax.plots.curves import draw_inverse_rate
from ratejax.plots.style import FigureFormat
from ratejax.runs import make_folder

_FIGURES = "cgf", "rate", "inverse_rate"
_HEADS = (
    "",
    "size",
    "mean",
    "variance",
    "train loss",
    "I⁻¹(0.1) [95% band]",
    "largest s",
    "largest a",
)


def _row(name: str, found: dict[str, Any]) -> list[str]:
    curve = found["inverse_rate"]
    at = int(np.abs(np.subtract(curve["s"], 0.1)).argmin())
    band = "" if curve["low"][at] is None else f" [{curve['low'][at]:.4g}, {curve['high'][at]:.4g}]"
    numbers = found["mean"], found["variance"], found["train_loss"], *found["resolution"].values()
    cells = ["" if x is None else f"{x:.4g}" for x in numbers]
    return [
        name,
        f"{found['size']:,}",
        *cells[:3],
        f"{curve['estimate'][at]:.4g}{band}",
        *cells[3:],
    ]


def _write_figures(models: dict[str, Candidate], found: Findings, out: Path, format: str) -> None:
    figures = {x: Figure((5, 3.8), dpi=200, layout="constrained") for x in _FIGURES}
    cgf_axes, rate_axes, inverse_axes = (figure.subplots() for figure in figures.values())
    for name, model in models.items():
        losses, curve = model.held_out.losses, found[name]["inverse_rate"]
        plots.cgf(losses, ax=cgf_axes, label=name)
        band = curve["estimate"], curve["low"], curve["high"]
        for ax in rate_axes, inverse_axes:
            draw_inverse_rate(ax, losses, band, ax is rate_axes, name)
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.{format}")


def main(
    paths: tyro.conf.Positional[list[Path]],
    parameters: int | None = None,
    levels: float = 2.0**32,
    n: int | None = None,
    delta: float = 0.05,
    epsilon: float = 0.01,
    train: tuple[str, ...] = (),
    paired: bool = False,
    arrays: tuple[str, ...] = (),
    split: Literal["test", "validation"] = "test",
    json: bool = False,
    out: Path | None = None,
    format: FigureFormat = "png",
) -> None:
    """Compare models by the rate functions of their held-out losses.

    Args:
        paths: Run folders, and .npy or .npz files of per-example losses.
        parameters: P, the number of parameters. A run's folder knows it.
        levels: k, the values that a parameter can take; by default those of float32.
        n: The number of training examples; by default that of the training losses.
        delta: δ, the probability that the bound fails.
        epsilon: A model interpolates if its training loss is at most this.
        train: Which samples hold training losses, as SAMPLE or MODEL=SAMPLE. Those with the word
            "train" in their name are known without it.
        paired: The files hold the same examples in the same order. Run folders know this.
        arrays: Read only these arrays of the .npz files.
        split: Which held-out losses to take, where a model has both.
        json: Print JSON in place of the table. Figures are then written only with --out.
        out: The folder for the figures; by default ratejax-analysis.
        format: The figures' file type.
    """
    if not paths:
        raise ValueError("Pass at least one run folder, .npy file or .npz file.")
    models, owners = read_candidates(paths, arrays, train, split, paired)
    for name, whose in owners.items():
        note = f"{name} is read as training losses of {', '.join(whose) or 'no known model'}."
        remedy = f" Say whose with --train MODEL={name}, or rename it if it is held out."
        print(note + remedy * (not whose), file=sys.stderr)
    if out := out or (None if json else Path("ratejax-analysis")):
        make_folder(out)
    found = findings(models, BoundSettings(parameters, levels, n, delta, epsilon))
    if json:
        print(dumps(found, indent=2, allow_nan=False))
    else:
        print_table(_HEADS, (_row(name, entry) for name, entry in found.items()))
        print(verdict(found, epsilon), flush=True)
    if out:
        _write_figures(models, found, out, format)
        print(f"\nThe figures are in {out}", file=sys.stderr if json else sys.stdout)
