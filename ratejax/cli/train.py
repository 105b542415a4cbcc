"""`ratejax train`."""

import os
from pathlib import Path

import jax

from ratejax.cli.output import print_metrics
from ratejax.training import RunConfig, keep_freed_memory, train


def _join_cluster() -> None:
    # JAX gives each of Slurm's tasks one GPU. No ids leave a node's only task all of them.
    alone = os.environ.get("SLURM_NTASKS") == os.environ.get("SLURM_STEP_NUM_NODES", "")
    try:
        jax.distributed.initialize(local_device_ids=[] if alone else None)
    except ValueError as error:
        raise ValueError(
            f"--coordinator auto found no cluster ({error}) Start the command with srun or mpirun, "
            "or give --coordinator ADDRESS:PORT, --hosts and --host."
        ) from error


def _join_hosts(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    if (coordinator, hosts, host) == (None, None, None):
        return
    if coordinator == "auto":
        return _join_cluster()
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
        print_metrics("", {split: [found] for split, found in run.metrics.items()})
        print(f"The run is in {out}")
