"""Many runs at once: plan them, train them, and report on them."""

from ratejax.studies.outcomes import Outcome, read_sweep
from ratejax.studies.presets import preset
from ratejax.studies.report import Report, write_report
from ratejax.studies.runner import run_sweep
from ratejax.studies.sweep import Sweep

__all__ = ["Outcome", "Report", "Sweep", "preset", "read_sweep", "run_sweep", "write_report"]
