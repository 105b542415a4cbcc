"""`ratejax train`."""

from pathlib import Path

import jax

from ratejax.cli.output import print_table
from ratejax.studies.tables import METRIC_HEADS, metric_cells
from ratejax.training import RunConfig, keep_freed_memory, train


def _join_hosts(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    if (coordinator, hosts, host) == (None, None, None):
        return
    if coordinator == "auto":
        return jax.distributed.initialize()
    if coordinator is None or hosts is None or host is None or not 0 <= host < hosts:
        raise ValueError(
            "For several hosts give --coordinator ADDRESS:PORT, --hosts N and --host from 0 to "
            "N - 1; or, under Slurm, MPI or on a TPU pod, --coordinator auto."
        )
    jax.distributed.initialize(
        coordinator,
        hosts,
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def main(
    config: RunConfig,
    out: Path,
    coordinator: str | None = None,
    hosts: int | None = None,
    host: int | None = None,
) -> None:
    """Train one run. The same command resumes it after any interruption.

    Args:
        out: The run's folder.
        coordinator: For several hosts: the first one's ADDRESS:PORT, or auto on a cluster.
        hosts: How many hosts there are.
        host: Which of them this is, from 0.
    """
    keep_freed_memory()
    _join_hosts(coordinator, hosts, host)
    _, run = train(config, out)
    if jax.process_index() == 0:
        rows = ([split, *metric_cells(found)] for split, found in run.metrics.items())
        print_table(["", *METRIC_HEADS], rows)
        print(f"The run is in {out}")
