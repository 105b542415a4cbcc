"""How often verdicts are false or found, and how often bands cover, by simulation."""

import itertools
from pathlib import Path

import measure
import numpy as np
import tyro
from scipy import signal, stats
from scipy.optimize import brentq
from scipy.special import ndtr, rel_entr, softmax

import ratejax as rj
from ratejax.evaluation.candidates import Candidate
from ratejax.evaluation.columns import in_memory
from ratejax.evaluation.findings import Settings, findings, gather
from ratejax.evaluation.samples import summarise
from ratejax.evaluation.sources import Source

INDEPENDENT = "independent"


def verdicts(models, groups, paired):
    """What `ratejax analyze` says of the first model against the second, and of any pair."""
    ids = in_memory(Path(), "groups", groups) if isinstance(groups, np.ndarray) else None
    sources = (
        Source(in_memory(Path(), "x", x), "losses", None, ids, None, groups is INDEPENDENT)
        for x in models
    )
    examples = "the same" if paired else None
    named = {str(i): Candidate(x, summarise(x), examples=examples) for i, x in enumerate(sources)}
    found = findings(named, gather(named, 0.1), Settings())
    pairs = [pair for entry in found.values() for pair in entry["versus"].values()]
    told = [[x["verdict"] != "cannot tell" for x in (p["mean"], p["tail"], p)] for p in pairs]
    return np.array(told[0]), np.any(told, axis=0)


def cases(rng, tokens):
    """Each case draws (models, groups, paired): equal models, or with `differ` unequal ones."""

    def swapped(documents, ids):
        first, second, doc = (tokens[x] for x in ("gpt2", "distilgpt2", "doc"))

        def draw(differ):
            kept = np.isin(doc, rng.choice(doc.max() + 1, documents, replace=False))
            swap = (rng.random(doc.max() + 1) < (0.25 if differ else 0.5))[doc]
            models = np.where(swap, [first, second], [second, first])[:, kept]
            return models, doc[kept] if ids is True else ids, True

        return draw

    def scaled(sample, factor, groups=None, paired=False):
        def draw(differ):
            models = sample()
            models[0] *= factor if differ else 1
            return models, groups, paired

        return draw

    def shared_outliers():
        return rng.lognormal(0, 1.5, 200) * rng.lognormal(0, 0.3, (2, 200))

    def autoregressive():
        noise = rng.normal(0, np.sqrt(1 - 0.9**2), (2, 5100))
        return -np.log(ndtr(signal.lfilter([1], [1, -0.9], noise)[:, 100:]))

    def ten():
        return rng.exponential(size=(10, 1000))

    def heavy():
        return rng.lognormal(0, 1.5, (2, 200))

    if tokens:
        yield "tokens, 54 documents, ids", "a quarter swapped", swapped(54, True)
        yield "tokens, 54 documents, no ids", "a quarter swapped", swapped(54, None)
        yield "tokens, 10 documents, ids", "a quarter swapped", swapped(10, True)
        yield "tokens, 10 documents, no ids", "a quarter swapped", swapped(10, None)
    yield "ten models of 1,000, independent", "one × 1.3", scaled(ten, 1.3, INDEPENDENT)
    yield "ten models of 1,000, no ids", "one × 1.3", scaled(ten, 1.3)
    yield "lognormal σ = 1.5, 200, independent", "× 3", scaled(heavy, 3, INDEPENDENT)
    yield "the same, no ids", "× 3", scaled(heavy, 3)
    yield "the same, paired, outliers shared", "× 1.5", scaled(shared_outliers, 1.5, None, True)
    yield "Pareto of index 2.5, 200, no ids", "× 3", scaled(lambda: rng.pareto(2.5, (2, 200)), 3)
    yield "5,000 with AR(1) of 0.9, no ids", "× 1.4", scaled(autoregressive, 1.4)
    if tokens:
        yield "tokens, wrongly called independent", "a quarter swapped", swapped(54, INDEPENDENT)


def verdict_table(trials, tokens):
    title = f"% of {trials} trials with a verdict on the mean / the bad tail / smoothness"
    row = measure.table(title, "losses", "false", "any of the three", "difference", "found")
    for name, difference, draw in cases(np.random.default_rng(0), tokens):
        false = np.array([verdicts(*draw(False))[1] for _ in range(trials)])
        found = np.array([verdicts(*draw(True))[0] for _ in range(trials)])
        cells = (" / ".join(f"{100 * x:.1f}" for x in told.mean(0)) for told in (false, found))
        row(name, next(cells), f"{100 * false.any(1).mean():.1f}", difference, next(cells))


Z = np.linspace(-8, 8, 16_001)
POINTS = {rj.inverse_rate: [0.001, 0.1, 1, 2, 4], rj.kl_dro: [0, 0.1, 0.5]}


def population(distribution):
    """Its values at the quantiles of `Z`, and their probabilities."""
    values = np.where(Z < 0, distribution.ppf(ndtr(Z)), distribution.isf(ndtr(-Z)))
    return values, softmax(-(Z**2) / 2)


def truth(values, p, s, upper):
    def tilt(lam):
        return softmax(
            np.log(p) + lam * (values - values.max() if upper else values.min() - values)
        )

    def excess(log_lam):
        return rel_entr(tilt(np.exp(log_lam)), p).sum() - s

    q = p if s == 0 else tilt(np.exp(30 if excess(30) < 0 else brentq(excess, -30, 30)))
    return q @ values if upper else (p - q) @ values


def populations(tokens):
    """Each with whether it has a finite `kl_dro`."""
    yield "exponential", population(stats.expon()), True
    yield "normal", population(stats.norm()), True
    yield "Bernoulli(0.2)", (np.array([0.0, 1]), np.array([0.8, 0.2])), True
    yield "like log losses", (np.logaddexp(0, 5 * Z - 4), softmax(-(Z**2) / 2)), True
    yield "lognormal, σ = 1.5", population(stats.lognorm(1.5)), False
    # The allowance for unseen losses was not tuned on these.
    yield "Weibull, shape 0.7", population(stats.weibull_min(0.7)), False
    yield "squared t, 8 degrees", population(stats.f(1, 8)), False
    yield "Poisson(0.5)", population(stats.poisson(0.5)), True
    if tokens:
        values = np.float64(tokens["distilgpt2"])
        yield "distilgpt2's tokens", (values, np.full(len(values), 1 / len(values))), True


def resampled(losses, s):
    return rj.inverse_rate(losses, s)


def coverage_table(trials, tokens, n, mode):
    points = {resampled: POINTS[rj.inverse_rate]} if mode == "resampled" else POINTS
    heads = [f"{'kl_dro' if f is rj.kl_dro else 'I⁻¹'}({s:g})" for f in points for s in points[f]]
    title = f"{n:,} losses, {mode}: % of the shown bands that cover (% of {trials} shown)"
    row, rng = measure.table(title, "losses", *heads), np.random.default_rng(1)
    groups = None if mode == "no ids" else np.arange(n)
    for name, (values, p), light in populations(tokens):
        samples, cells = np.float32(rng.choice(values, (trials, n), p=p)), []
        for curve, s in points.items():
            true = np.array([truth(values, p, x, curve is rj.kl_dro) for x in s])
            bands = (rj.bootstrap(curve, x, s, groups=groups, resamples=200) for x in samples)
            _, low, high = np.moveaxis([np.array(x) for x in bands], 1, 0)
            shown, covered = np.isfinite(low).sum(0), ((low <= true) & (true <= high)).sum(0)
            for x, count, hits in zip(s, shown, covered, strict=True):
                share = f"{100 * hits / count:.0f}" if count else "-"
                infinite = curve is rj.kl_dro and x and not light
                cells.append(f"{'∞' if infinite else share} ({100 * count / trials:.0f})")
        row(name, *cells)


def group_table(trials, tokens):
    title = f"Whole groups drawn anew: % of the shown bands that cover (% of {trials} shown)"
    row = measure.table(title, "losses", "groups", "mean", "kl_dro(0.1)", "I⁻¹(0.1)")
    rng = np.random.default_rng(2)
    made = rng.exponential(size=(4000, 50)) * rng.lognormal(0, 0.5, (4000, 1))
    sets = {"exponential, lognormal scales": list(made)}
    if tokens:
        sets["gpt2's documents"] = np.split(
            tokens["gpt2"], np.flatnonzero(np.diff(tokens["doc"])) + 1
        )
    curves = (rj.kl_dro, 0.0), (rj.kl_dro, 0.1), (rj.inverse_rate, 0.1)
    for (name, groups), count in itertools.product(sets.items(), (10, 50)):
        true, found = [float(f(np.concatenate(groups), s)) for f, s in curves], []
        for _ in range(trials):
            drawn = [groups[i] for i in rng.integers(len(groups), size=count)]
            ids = np.repeat(np.arange(count), [len(x) for x in drawn])
            column = in_memory(Path(), "x", np.concatenate(drawn))
            source = Source(column, groups=in_memory(Path(), "groups", ids))
            _, _, lower, upper = gather({"": Candidate(source, summarise(source))}, 0.1)[""]
            at = np.abs(lower.s - 0.1).argmin()
            ends = (np.array(x.band(0.95, 0)[:2]) for x in (upper, lower))
            found.append(np.c_[next(ends)[:, -2:], next(ends)[:, at]])
        low, high = np.moveaxis(found, 1, 0)
        shown, covered = np.isfinite(low).sum(0), ((low <= true) & (true <= high)).sum(0)
        row(
            name,
            count,
            *(
                f"{100 * x / y:.0f} ({100 * y / trials:.0f})"
                for x, y in zip(covered, shown, strict=True)
            ),
        )


def width_table(trials):
    title = (
        "Mean width of the band of I⁻¹(0.1) on independent losses, over a percentile bootstrap's"
    )
    row, rng = (
        measure.table(title, "losses", "n", "no ids", "independent"),
        np.random.default_rng(3),
    )
    draws = {"exponential": rng.exponential, "normal": rng.normal}
    for (name, draw), n in itertools.product(draws.items(), (1000, 10_000)):
        widths = []
        for _ in range(trials):
            losses = np.float32(draw(size=n))
            bands = (
                rj.bootstrap(rj.inverse_rate, losses, 0.1, groups=x) for x in (None, np.arange(n))
            )
            curves = rj.inverse_rate(rng.choice(losses, (199, n)), 0.1)
            # Of 199 sorted draws, the 5th and the 195th cut off 2.5% each on average.
            widths.append([*(x.high - x.low for x in bands), np.ptp(np.sort(curves)[4:-4])])
        *ours, theirs = np.mean(widths, axis=0)
        row(name, f"{n:,}", *(f"{x / theirs:.2f}" for x in ours))


def main(
    tokens: Path | None = None,
    trials: int = 400,
    tables: tuple[str, ...] = ("verdicts", "coverage", "resampled", "groups", "width"),
):
    """Print the tables.

    Args:
        tokens: An .npz file with the token losses `gpt2` and `distilgpt2`, and their `doc`.
        trials: For each cell.
        tables: Which to print.
    """
    loaded = tokens and dict(np.load(tokens))
    if "verdicts" in tables:
        verdict_table(trials, loaded)
    if "coverage" in tables:
        for n, mode in (1000, INDEPENDENT), (1000, "no ids"), (200, INDEPENDENT):
            coverage_table(trials, loaded, n, mode)
    if "resampled" in tables:
        coverage_table(trials, loaded, 1000, "resampled")
    if "groups" in tables:
        group_table(trials, loaded)
    if "width" in tables:
        width_table(trials)


if __name__ == "__main__":
    tyro.cli(main)
