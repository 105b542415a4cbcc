"""`ratejax sweep`."""

from pathlib import Path

from ratejax.cli.output import METRIC_HEADS, metric_cells, print_table
from ratejax.studies import Sweep, run_sweep
from ratejax.training import keep_freed_memory


def main(sweep: Sweep, out: Path, job: int = 0, jobs: int = 1, replicas: int | None = None) -> None:
    """Train a grid of runs. The same command resumes it, and skips the runs that are done.

    Only the flags shown with [...] take several values, after one flag: --lam 0.1 0.5.

    Args:
        out: The folder that holds the runs' folders.
        job: Which part of the grid to train, from 0.
        jobs: Into how many parts the grid is split, for the jobs of a cluster's array.
        replicas: Runs to train together under vmap. By default 1 on a CPU, and measured elsewhere.
    """
    keep_freed_memory()
    outcomes = run_sweep(sweep, out, job=job, jobs=jobs, replicas=replicas)
    split = "validation" if sweep.validation else "test"
    rows = (
        [
            str(x.folder.relative_to(out.expanduser())),
            *(metric_cells(x.metrics[split]) if x.metrics else [x.status]),
        ]
        for x in outcomes
    )
    print_table([f"run, on the {split} set", *METRIC_HEADS], rows)
    print(f"{sum(x.status == 'finished' for x in outcomes)} of {len(outcomes)} finished, in {out}")
