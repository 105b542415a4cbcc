"""`ratejax demo`."""

from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from ratejax import data as datasets
from ratejax import plots
from ratejax.cli.output import print_metrics
from ratejax.plots.style import FigureFormat, as_bytes
from ratejax.runs import Run
from ratejax.runs.outputs import Outputs
from ratejax.training import RunConfig, keep_freed_memory
from ratejax.training.assembly import assemble
from ratejax.training.devices import DeviceData
from ratejax.training.loop import train_together
from ratejax.training.progress import Progress

_OBJECTIVES = {
    "mean loss": {},
    "regularized": {"objective": "inverse-rate", "lam": 0.5, "overlap": 0.5},
}


def _figure(results: dict[str, list[Run]]) -> Figure:
    figure = Figure((9, 3.6), dpi=200, layout="constrained")
    for plot, ax in zip((plots.rate, plots.inverse_rate), figure.subplots(1, 2), strict=True):
        for i, (name, runs) in enumerate(results.items()):
            for run in runs:
                label = name if run is runs[0] else None
                plot(run.losses["test"], ax=ax, label=label, resamples=0, color=f"C{i}", lw=1)
    figure.suptitle("Held-out losses, one line for each seed", size="medium")
    return figure


def main(
    out: Path = Path("ratejax-demo"),
    data: str = "digits",
    subset: int | None = None,
    epochs: int = 20,
    batch_size: int = 128,
    seeds: int = 5,
    format: FigureFormat = "png",
) -> None:
    """Train a small CNN on the mean loss, and with the regularizer at λ = 0.5 and ρ = 0.5.

    Args:
        out: The folder for the figure.
        data: A data set, as `ratejax train` takes it. The default needs no download.
        subset: Train on this many examples.
        epochs: Passes over the training set.
        batch_size: Examples a step.
        seeds: Runs of each objective.
        format: The figure's file type.
    """
    if seeds < 1:
        raise ValueError(f"--seeds must be at least 1, got {seeds}.")
    keep_freed_memory()
    base = RunConfig(data=data, model="small_cnn", subset=subset, epochs=epochs)
    base = replace(base, batch_size=batch_size, evaluate_every=max(epochs, 1))
    on_devices = DeviceData(datasets.load(data, **base.data_options()))
    outputs = Outputs(out, "demo", [file := f"rates.{format}"])
    results: dict[str, list[Run]] = {name: [] for name in _OBJECTIVES}
    with Progress(len(_OBJECTIVES) * seeds, epoch_lines=False) as progress:
        for seed in range(seeds):
            for name, settings in _OBJECTIVES.items():
                trainer = assemble(replace(base, seed=seed, **settings), on_devices)
                train_together([trainer], progress)
                results[name].append(trainer.finish()[1])
                progress.say(f"{name}, seed {seed}: done")

    sizes = (len(on_devices.labels[split]) for split in ("train", "test"))
    print("Trained on {:,} images and tested on {:,}.".format(*sizes), end=" ")
    print(f"Mean ± standard deviation of {seeds} seeds." if seeds > 1 else "One seed.")
    print_metrics("", {name: [x.metrics["test"] for x in runs] for name, runs in results.items()})
    outputs.write({file: as_bytes(_figure(results), format)})
    print(f"The held-out rate and inverse-rate curves are in {out / file}")
