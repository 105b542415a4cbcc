"""`ratejax sweep`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import jax
import tyro

from ratejax.cli.output import print_metrics
from ratejax.data.dataset import SettingError
from ratejax.studies import Sweep, presets, run_sweep
from ratejax.studies.runner import estimate_time
from ratejax.training import keep_freed_memory

_UNITS = {"years": 365 * 86400, "days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def with_defaults(arguments: list[str]) -> Callable[..., None]:
    """The command, whose flags start from the values of the preset that the arguments name."""

    def chosen(preset: presets.Preset | None = None) -> presets.Preset | None:
        return preset

    name, _ = tyro.cli(chosen, args=arguments, return_unknown_args=True, add_help=False)
    return partial(main, sweep=presets.preset(name)) if name else main


def _duration(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if seconds >= 2 * size), "seconds")
    return f"{float(f'{seconds / _UNITS[unit]:.2g}'):g} {unit}"


def _print_estimate(sweep: Sweep, out: Path | None, job: int, jobs: int) -> None:
    count = len(sweep.runs())
    print(f"{count} run{'s' * (count > 1)}. Timing a few steps of each model family...", flush=True)
    left, seconds = estimate_time(sweep, out, job, jobs)
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    cost = f": about {_duration(seconds)} on {devices}" * (left > 0)
    print(f"{left} left to train{f' in job {job} of {jobs}' * (jobs > 1)}{cost}.")


def _train(sweep: Sweep, out: Path | None, job: int, jobs: int, replicas: int | None) -> None:
    if out is None:
        raise ValueError("Give the folder for the runs with --out DIR, or add --dry-run.")
    outcomes = run_sweep(sweep, out, job=job, jobs=jobs, replicas=replicas)
    results = [x.metrics for x in outcomes if x.metrics]
    split = "validation" if sweep.validation or all("validation" in x for x in results) else "test"
    rows = {
        str(x.folder.relative_to(out.expanduser())): [x.metrics[split]] if x.metrics else x.status
        for x in outcomes
    }
    print_metrics(f"run, on the {split} set", rows)
    print(f"{len(results)} of {len(outcomes)} finished. To compare them: ratejax report {out}")


def main(
    *,
    sweep: Sweep,
    preset: presets.Preset | None = None,
    out: Path | None = None,
    dry_run: bool = False,
    job: int = 0,
    jobs: int = 1,
    replicas: int | None = None,
) -> None:
    """Train a grid of runs. The same command resumes it, and skips the runs that are done.

    Only the flags shown with [...] take several values, after one flag: --lam 0.1 0.5.

    Args:
        preset: Start from the published experiment, its ablation, or a small study for a CPU.
            Other flags replace its values.
        out: The folder that holds the runs' folders. Only a dry run can do without.
        dry_run: Print the number of runs and an estimate of their time, and write nothing.
        job: Which part of the grid to train, from 0.
        jobs: Into how many parts the grid is split, for the jobs of a cluster's array.
        replicas: Runs to train together under vmap. By default 1 on a CPU, and measured elsewhere.
    """
    keep_freed_memory()
    if preset:
        usual = asdict(presets.preset(preset))
        sweep = presets.preset(preset, **{k: v for k, v in asdict(sweep).items() if v != usual[k]})
    try:
        if dry_run:
            _print_estimate(sweep, out, job, jobs)
        else:
            _train(sweep, out, job, jobs, replicas)
    except SettingError as error:
        if preset and getattr(presets.preset(preset), error.setting):
            raise ValueError(
                f"{error} The preset may have set it: give your own value, or unset it with "
                "--validation None, --subset None or a bare --without."
            ) from error
        raise
