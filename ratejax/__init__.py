"""Large-deviation analysis of a model's losses, and the inverse-rate regularizer, in JAX."""

from importlib import import_module
from types import ModuleType

from ratejax.analysis.metrics import Metrics, calibration_error, metrics
from ratejax.analysis.runs import Run, read_run
from ratejax.core.estimates import (
    cgf,
    implicit_weights,
    inverse_rate,
    kl_dro,
    rate,
    tilt,
    tilted_risk,
)
from ratejax.core.grid import Grid
from ratejax.core.sketches import Sketch, merge, sketch
from ratejax.core.tilts import Tilt
from ratejax.objectives.cross_entropy import log_loss
from ratejax.objectives.gradients import microbatched_value_and_grad, transformed_loss
from ratejax.objectives.regularizer import regularized_loss
from ratejax.objectives.transforms import (
    Diagnostics,
    LossTransform,
    TransformState,
    combine,
    inverse_rate_transform,
    kl_dro_transform,
    tilted_risk_transform,
)

__all__ = [
    "Diagnostics",
    "Grid",
    "LossTransform",
    "Metrics",
    "Run",
    "Sketch",
    "Tilt",
    "TransformState",
    "calibration_error",
    "cgf",
    "combine",
    "implicit_weights",
    "inverse_rate",
    "inverse_rate_transform",
    "kl_dro",
    "kl_dro_transform",
    "log_loss",
    "merge",
    "metrics",
    "microbatched_value_and_grad",
    "rate",
    "read_run",
    "regularized_loss",
    "sketch",
    "tilt",
    "tilted_risk",
    "tilted_risk_transform",
    "transformed_loss",
]


def __getattr__(name: str) -> ModuleType:
    # These layers need the extras, so they load on first use.
    if name in ("data", "models", "plots", "studies", "training"):
        return import_module(f"ratejax.{name}")
    raise AttributeError(f"module 'ratejax' has no attribute {name!r}")
