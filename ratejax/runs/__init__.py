"""What ratejax stores: runs' folders, sweeps' plans and commands' outputs. It needs no Flax."""

from ratejax.runs.reading import (
    Run,
    read_arrays,
    read_description,
    read_history,
    read_run,
    read_summary,
)

__all__ = ["Run", "read_arrays", "read_description", "read_history", "read_run", "read_summary"]
