"""All that can be said of some models from their losses, as plain data."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from ratejax.analysis import bands, smoothness
from ratejax.analysis.bounds import PacChernoff, complexity, pac_chernoff
from ratejax.evaluation.candidates import Candidate

LEVEL, RESAMPLES = 0.95, 1000
_OPPOSITE = {"smoother": "rougher", "rougher": "smoother", "cannot tell": "cannot tell"}


class BoundSettings(NamedTuple):
    """P, k, n and δ of the PAC-Chernoff bound, and the ε under which a model interpolates."""

    parameters: int | None
    levels: float
    n: int | None
    delta: float
    epsilon: float


def _plain(record: Any) -> dict[str, Any]:
    return {name: np.asarray(value).item() for name, value in record._asdict().items()}


def _bound(model: Candidate, settings: BoundSettings) -> PacChernoff | None:
    """The bound, if its s is known. Without training losses it lacks their term."""
    parameters = model.parameters if settings.parameters is None else settings.parameters
    n = (model.training and model.training.size) if settings.n is None else settings.n
    if parameters is None or n is None:
        return None
    sizes = {"parameters": parameters, "n": n, "levels": settings.levels, "delta": settings.delta}
    train_loss = model.training.mean if model.training else np.nan
    return pac_chernoff(bands.pooled(model.held_out.losses), train_loss, **sizes)


def _description(model: Candidate, evidence: smoothness.Evidence) -> dict[str, Any]:
    held_out, s = model.held_out, smoothness.DIVERGENCES
    curve = jax.device_get(bands.band(evidence.curves, LEVEL))
    trusted = np.cumprod(evidence.trusted).astype(bool)
    return {
        "size": held_out.size,
        "mean": held_out.mean,
        "variance": held_out.variance,
        "least": held_out.least,
        "train_loss": model.training and model.training.mean,
        "resolution": _plain(evidence.resolution),
        "inverse_rate": {
            "s": s.tolist(),
            "estimate": curve.estimate.tolist(),
            "low": [float(x) if ok else None for x, ok in zip(curve.low, trusted, strict=True)],
            "high": [float(x) if ok else None for x, ok in zip(curve.high, trusted, strict=True)],
        },
    }


def findings(models: dict[str, Candidate], settings: BoundSettings) -> dict[str, dict[str, Any]]:
    """An entry for each model. One fixed key draws all resamples, so it depends on losses alone."""
    n, parameters = (1 if x is None else x for x in (settings.n, settings.parameters))
    complexity(parameters, n, settings.levels, settings.delta)  # refuses bad settings early
    losses = {name: model.held_out.losses for name, model in models.items()}
    evidence = {k: smoothness.evidence(x, jax.random.key(0), RESAMPLES) for k, x in losses.items()}
    bounds = {name: _bound(model, settings) for name, model in models.items()}
    fitted = {
        name: pac for name, pac in bounds.items() if pac and pac.train_loss <= settings.epsilon
    }
    least = None
    if fitted and all(pac.consistent for pac in fitted.values()):
        least = fitted[smoothness.smoothest(fitted, settings.epsilon)].bound

    found = {}
    for name, model in models.items():
        pac = _plain(bounds[name]) if bounds[name] else None
        if pac and not model.training:
            pac |= dict.fromkeys(["bound", "train_loss", "consistent"])
        judged = name in fitted and least is not None
        found[name] = _description(model, evidence[name]) | {
            "pac_chernoff": pac,
            "interpolates": model.training and model.training.mean <= settings.epsilon,
            "smoothest_interpolator": bool(fitted[name].bound == least) if judged else None,
            "versus": {},
        }

    # An order that the losses decide keeps unpaired bands the same however the files are listed.
    ranked = sorted(models, key=lambda name: models[name].held_out[1:])
    for first, second in itertools.combinations(ranked, 2):
        examples = models[first].examples
        paired = examples is not None and examples == models[second].examples
        result = smoothness.decide(evidence[first], evidence[second], paired, LEVEL)._asdict()
        for name, other, verdict in (
            (first, second, result["verdict"]),
            (second, first, _OPPOSITE[result["verdict"]]),
        ):
            theorem = None
            if name in fitted and verdict == "smoother":
                applied = smoothness.smoothness_bound(losses[name], losses[other], fitted[name])
                theorem = float(applied.bound) if applied.applies else None
            entry = {"verdict": verdict, "paired": paired, "smoothness_bound": theorem}
            found[name]["versus"][other] = result | entry
    return found
