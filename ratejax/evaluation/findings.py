"""All that can be said of some models from their losses, as plain data."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ratejax.analysis import comparisons, influence
from ratejax.analysis.bounds import PacChernoff, complexity, pac_record
from ratejax.analysis.influence import LEVEL, Curve, Pool
from ratejax.analysis.intervals import REASONS
from ratejax.analysis.smoothness import DIVERGENCES, smoothest, smoothness_bound
from ratejax.core.inputs import check_range
from ratejax.core.padding import lengthened, round_length
from ratejax.core.sketches import Sketch
from ratejax.evaluation import carriers, guarantees, samples
from ratejax.evaluation.candidates import Candidate

Findings = dict[str, dict[str, Any]]

_MANY_LOSSES = 100_000
_MEAN, _TAIL = len(DIVERGENCES), len(DIVERGENCES) + 1  # points that follow the upper curve's own
_OPPOSITE = {"smoother": "rougher", "rougher": "smoother", "cannot tell": "cannot tell"}


class Settings(NamedTuple):
    """What to ask. The fields are the flags of `ratejax analyze`."""

    s: float = 0.1
    upper: float | None = None
    candidates: int | None = None
    parameters: int | None = None
    levels: float = 2.0**32
    n: int | None = None
    delta: float = 0.05
    epsilon: float = 0.01

    def check(self) -> None:
        """Refuse a setting that is out of range, before any file is read."""
        lows = {"s": 0, "candidates": 1, "parameters": 0, "levels": 1, "n": 1, "epsilon": 0}
        for name, value in self._asdict().items():
            if value is not None and not math.isfinite(value):
                raise ValueError(f"--{name} must be finite, got {value}.")
            check_range(None if value is None else float(value), name, lows.get(name, -np.inf))
        if not 0 < self.delta < 1:
            raise ValueError(f"`delta` must lie between 0 and 1, such as 0.05; got {self.delta}.")


class Evidence(NamedTuple):
    """A model's two curves, and what they were made from."""

    pool: Pool
    length: int  # to which pools are padded
    lower: Curve
    upper: Curve

    def inverse_rate(self, s: float) -> Curve:
        """The inverse rate at one more s."""
        return influence.curve(self.pool, np.array([s]), False, self.length)

    @property
    def tilt(self) -> carriers.UpperTilt:
        """The upper tilt at the s that was asked for."""
        below = self.pool.values - self.pool.extremes[1, -1]
        lam = min(-self.upper.lams[_TAIL], 1e12 / (np.ptp(self.pool.extremes) or 1))
        return carriers.UpperTilt(lam, np.log(self.pool.sums(np.exp(lam * below)).sum()))

    def as_sketch(self, least: float) -> Sketch:
        """The pool, in a shape that all models of about its size share."""
        values = np.maximum(self.pool.values + self.pool.mean, least)  # 0 must not round to less
        weights = np.ones_like(values) if self.pool.weights is None else self.pool.weights
        length = round_length(len(values))
        return Sketch(*(lengthened(np.float32(x), length) for x in (values, 0 * values, weights)))  # pyright: ignore


def gather(models: dict[str, Candidate], s: float) -> dict[str, Evidence]:
    """Each model's curves. Samples are padded to one length, and so compile once."""
    sizes = [x.summary.size for x in models.values() if x.summary.size <= samples.MOST_HELD]
    # Many samples repay the compiling of a long one's compression.
    length = max(*sizes, 0, (influence.LONGEST_SHORT + 1) * (sum(sizes) > _MANY_LOSSES))
    length += -length % 1024
    found = {}
    for name, model in models.items():
        pool = samples.pool(model.source, model.summary)
        lower = influence.curve(pool, DIVERGENCES.astype(float), False, length)
        upper = influence.curve(pool, np.r_[DIVERGENCES, 0, s], True, length)
        found[name] = Evidence(pool, length, lower, upper)
    return found


def _plain(record: Any) -> dict[str, Any]:
    return {name: np.asarray(value).item() for name, value in record._asdict().items()}


def _bands(curve: Curve, least: float) -> dict[str, list]:
    low, high, doubt = curve.band(LEVEL, least)
    ends = {"low": low, "high": high}
    return {"s": curve.s.tolist(), "estimate": curve.estimate.tolist()} | {
        **{
            name: [None if math.isnan(x) else x for x in end.tolist()] for name, end in ends.items()
        },
        "reason": [REASONS[x] for x in doubt],
    }


def _description(model: Candidate, evidence: Evidence) -> dict[str, Any]:
    summary, source = model.summary, model.source
    upper = _bands(evidence.upper, summary.least)
    mean, tail = ({key: x[point] for key, x in upper.items()} for point in (_MEAN, _TAIL))
    return {
        "size": summary.size,
        "mean": summary.mean,
        "variance": summary.variance,
        "least": summary.least,
        "train_loss": model.training and model.training.mean,
        "units": "groups" if source.grouped else "examples" if source.independent else "blocks",
        "groups": None if summary.groups is None else len(summary.groups),
        "dependent": bool(influence.dependent(evidence.pool)),
        "mean_band": {key: mean[key] for key in ("low", "high", "reason")},
        "tail": tail | {"effective_size": float(evidence.upper.effective_size[_TAIL])},
        "worst": carriers.worst(model, evidence.tilt),
        "resolution": {"s": evidence.lower.limit, "a": max(summary.mean - summary.least, 0.0)},
        "inverse_rate": _bands(evidence.lower, 0),
        "kl_dro": {key: x[:_MEAN] for key, x in upper.items()},
    }


def _bound(model: Candidate, evidence: Evidence, settings: Settings) -> PacChernoff | None:
    """The bound, if its s is known. Without training losses it lacks their term."""
    parameters = model.parameters if settings.parameters is None else settings.parameters
    n = (model.training and model.training.size) if settings.n is None else settings.n
    if parameters is None or n is None:
        return None
    s = float(complexity(parameters, n, settings.levels, settings.delta))
    curve, train_loss = evidence.inverse_rate(s), model.training.mean if model.training else np.nan
    return pac_record(train_loss, model.summary.mean, curve.estimate[0], s, s >= curve.limit)


def _selection_gap(
    model: Candidate, evidence: Evidence, count: int, delta: float
) -> dict[str, Any]:
    """`selection_gap`, for as many independent examples as would give the mean's variance."""
    variance, size = evidence.upper.influence.spread.variance[_MEAN], model.summary.size
    n = (
        size
        if model.source.independent or not variance
        else min(size, model.summary.variance / variance)
    )
    gap = evidence.inverse_rate(math.log(count / delta) / n).estimate[0]
    # With rare losses the gap saturates, and the mean's own interval reaches further.
    above = influence.margins(
        evidence.upper.influence.at([_MEAN]), 1 - 2 * min(delta / count, 0.25)
    )[0][1, 0]
    high = None if np.isnan(above) else model.summary.mean + float(max(gap, above))
    return {"gap": abs(float(gap)), "high": high, "candidates": count, "n": float(n)}


def _examples_needed(mean: comparisons.Difference, size: int, delta: float) -> int | None:
    """`examples_needed` of an open comparison, where I(d) is d² over twice the variance."""
    if mean.reason != comparisons.WITHIN_CHANCE or abs(mean.difference) <= 1e-6 * mean.error:
        return None
    return math.ceil(size * 2 * math.log(1 / delta) * (mean.error / mean.difference) ** 2)


def _add_pairs(
    found: Findings,
    models: dict[str, Candidate],
    evidence: dict[str, Evidence],
    fitted: dict[str, PacChernoff],
) -> None:
    """Compare all pairs. They share the chance of a false verdict, as Bonferroni has it."""
    chance = (1 - LEVEL) / max(math.comb(len(models), 2), 1)
    for first, second in itertools.combinations(models, 2):
        one, two, examples = evidence[first], evidence[second], models[first].examples
        paired = examples is not None and examples == models[second].examples
        smoother = comparisons.smoother(one.lower, two.lower, paired, 1 - chance)
        mean, tail = comparisons.differences(
            one.upper, two.upper, [_MEAN, _TAIL], paired, 1 - chance
        )
        size = max(models[x].summary.size for x in (first, second))
        shared = smoother._asdict() | {"reason": smoother.reason, "paired": paired}
        shared |= {"examples_needed": _examples_needed(mean, size, chance)}
        for name, other, verdict, gaps in (
            (first, second, smoother.verdict, (mean, tail)),
            (second, first, _OPPOSITE[smoother.verdict], (mean.reversed(), tail.reversed())),
        ):
            theorem = None
            if name in fitted and verdict == "smoother":
                both = (evidence[x].as_sketch(models[x].summary.least) for x in (name, other))
                applied = smoothness_bound(*both, fitted[name])  # pyright: ignore
                theorem = float(applied.bound) if applied.applies else None
            own = {"verdict": verdict, "mean": gaps[0]._asdict(), "tail": gaps[1]._asdict()}
            found[name]["versus"][other] = shared | own | {"smoothness_bound": theorem}


def findings(
    models: dict[str, Candidate], evidence: dict[str, Evidence], settings: Settings
) -> Findings:
    """An entry for each model. Nothing in it is drawn anew, so it depends on the losses alone."""
    bounds = {name: _bound(model, evidence[name], settings) for name, model in models.items()}
    fitted = {k: pac for k, pac in bounds.items() if pac and pac.train_loss <= settings.epsilon}
    least = None
    if fitted and all(pac.consistent for pac in fitted.values()):
        least = fitted[smoothest(fitted, settings.epsilon)].bound
    best = min(x.summary.mean for x in models.values())
    count = max(settings.candidates or 1, len(models))

    found = {}
    for name, model in models.items():
        pac = _plain(bounds[name]) if bounds[name] else None
        if pac and not model.training:
            pac |= dict.fromkeys(["bound", "train_loss", "consistent"])
        found[name] = entry = _description(model, evidence[name])
        options = settings.s, settings.delta / count, entry["dependent"]
        chosen = count > 1 and model.summary.mean == best
        entry |= {
            "selection_gap": _selection_gap(model, evidence[name], count, settings.delta)
            if chosen
            else None,
            "error_rate": model.errors
            and guarantees.certificate(model.errors, model.summary, None, *options),
            "pac_chernoff": pac,
            "interpolates": model.training and model.training.mean <= settings.epsilon,
            "smoothest_interpolator": bool(fitted[name].bound == least)
            if name in fitted and least is not None
            else None,
            "versus": {},
        }
        if settings.upper is not None:
            entry["certificate"] = guarantees.certificate(
                model.source, model.summary, settings.upper, *options
            )
    _add_pairs(found, models, evidence, fitted)
    return found
