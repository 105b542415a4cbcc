"""Large-deviation analysis of a model's losses, and the inverse-rate regularizer, in JAX."""

from importlib import import_module
from types import ModuleType

from ratejax.analysis.bands import Band, bootstrap
from ratejax.analysis.bounds import (
    PacChernoff,
    Resolution,
    chernoff_bound,
    dro_gap,
    effective_size,
    examples_needed,
    pac_chernoff,
    resolution,
    selection_gap,
)
from ratejax.analysis.certificates import Certificate, certify
from ratejax.analysis.collect import augmented_losses, collect_losses, collect_sketch
from ratejax.analysis.comparisons import Comparison, compare
from ratejax.analysis.metrics import Metrics, calibration_error, metrics
from ratejax.analysis.occam import least_parameters, occam_bound
from ratejax.analysis.proxies import (
    distance_from_init,
    input_bound,
    input_gradient_norm,
    lipschitz_estimate,
    norm_bound,
    parameter_norm,
)
from ratejax.analysis.smoothness import (
    Smoothness,
    SmoothnessBound,
    smoothest,
    smoothness,
    smoothness_bound,
)
from ratejax.analysis.temperature import fit_temperature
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
from ratejax.core.groups import group_means
from ratejax.core.risks import chi2_dro, cvar
from ratejax.core.sketches import Sketch, merge, sketch
from ratejax.core.tilts import Tilt
from ratejax.objectives.cross_entropy import log_loss
from ratejax.objectives.cross_view import cross_view_loss
from ratejax.objectives.gap import GapDiagnostics, GapState, gap_transform
from ratejax.objectives.gradients import microbatched_value_and_grad, transformed_loss
from ratejax.objectives.regularizer import regularized_loss
from ratejax.objectives.robust import (
    GroupDiagnostics,
    GroupState,
    TailDiagnostics,
    chi2_dro_transform,
    cvar_transform,
    group_dro_transform,
)
from ratejax.objectives.transforms import (
    Diagnostics,
    LossTransform,
    TransformState,
    combine,
    inverse_rate_transform,
    kl_dro_transform,
    tilted_risk_transform,
)
from ratejax.runs import Run, read_run

__all__ = [
    "Band",
    "Certificate",
    "Comparison",
    "Diagnostics",
    "GapDiagnostics",
    "GapState",
    "Grid",
    "GroupDiagnostics",
    "GroupState",
    "LossTransform",
    "Metrics",
    "PacChernoff",
    "Resolution",
    "Run",
    "Sketch",
    "Smoothness",
    "SmoothnessBound",
    "TailDiagnostics",
    "Tilt",
    "TransformState",
    "augmented_losses",
    "bootstrap",
    "calibration_error",
    "certify",
    "cgf",
    "chernoff_bound",
    "chi2_dro",
    "chi2_dro_transform",
    "collect_losses",
    "collect_sketch",
    "combine",
    "compare",
    "cross_view_loss",
    "cvar",
    "cvar_transform",
    "distance_from_init",
    "dro_gap",
    "effective_size",
    "examples_needed",
    "fit_temperature",
    "gap_transform",
    "group_dro_transform",
    "group_means",
    "implicit_weights",
    "input_bound",
    "input_gradient_norm",
    "inverse_rate",
    "inverse_rate_transform",
    "kl_dro",
    "kl_dro_transform",
    "least_parameters",
    "lipschitz_estimate",
    "log_loss",
    "merge",
    "metrics",
    "microbatched_value_and_grad",
    "norm_bound",
    "occam_bound",
    "pac_chernoff",
    "parameter_norm",
    "rate",
    "read_run",
    "regularized_loss",
    "resolution",
    "selection_gap",
    "sketch",
    "smoothest",
    "smoothness",
    "smoothness_bound",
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
