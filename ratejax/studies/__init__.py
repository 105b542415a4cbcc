"""Many runs at once."""

from ratejax.studies.grid import Sweep
from ratejax.studies.sweep import Outcome, run_sweep

__all__ = ["Outcome", "Sweep", "run_sweep"]
