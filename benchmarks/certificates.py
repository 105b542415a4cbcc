"""How often certificates fail, how tight they are beside other bounds, and their speed."""

from functools import partial
from pathlib import Path

import jax
import measure
import numpy as np
import tyro
from mapie.risk_control.methods import get_r_hat_plus
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from scipy.stats import binom

import ratejax as rj

UPPER, DELTA, S, SHARE = 10.0, 0.05, 0.1, 0.1
KEY = jax.random.key(0)


def worst_shift(values, probs=None):
    """KL-DRO at S by its dual, in SciPy."""
    probs = np.full(len(values), 1 / len(values)) if probs is None else probs

    def dual(log_lam):
        return (S + logsumexp(np.exp(log_lam) * np.float64(values), b=probs)) / np.exp(log_lam)

    return minimize_scalar(dual, bounds=(-8, 6), method="bounded").fun


def worst_share(population):
    return np.sort(population)[-round(SHARE * len(population)) :].mean(dtype=float)


def populations(real):
    """Each is drawn from with replacement, so its risks are known exactly."""
    place = (np.arange(10_000) + 0.5) / 10_000
    known = {
        "rare large": np.where(place < 0.99, place / 10, UPPER),
        "two-point": UPPER * (place < 0.08),
        "uniform": UPPER * place,
    }
    return {name: np.float32(x) for name, x in (known | {"real": real}).items()}


def bounds(samples, **settings):
    pairs = zip(samples, jax.random.split(KEY, len(samples)), strict=True)
    return np.array([rj.certify(x, key=key, **settings).bound for x, key in pairs], float)


def violations(real, trials):
    most = binom.isf(0.001, trials, DELTA) / trials
    title = f"% of {trials:,} certificates that are false; δ is 5, and chance allows {100 * most:g}"
    columns = "mean", f"s = {S}", f"share = {SHARE}", "groups", "errors", f"errors, s = {S}"
    row, rng = measure.table(title, "losses", "n", *columns), np.random.default_rng(0)
    for name, population in populations(real).items():
        mean, wrong = population.mean(dtype=float), population > 1
        for n in 10, 100, 1000:
            samples, others = rng.choice(population, (2, trials, n))
            # Three of a group's four losses are one draw.
            grouped, ids = np.hstack([samples] * 3 + [others]), np.arange(4 * n) % n
            false = (
                bounds(samples, upper=UPPER) < mean,
                bounds(samples, upper=UPPER, s=S) < worst_shift(population),
                bounds(samples, upper=UPPER, share=SHARE) < worst_share(population),
                bounds(grouped, upper=UPPER, groups=ids) < mean,
                bounds(samples > 1) < wrong.mean(),
                bounds(samples > 1, s=S) < min(worst_shift(wrong), 1),
            )
            row(name, f"{n:,}", *(f"{100 * x.mean():.1f}" for x in false))


def by_mapie(samples, size=200):
    """MAPIE's betting bound. It is a point of a grid, so each block gets a close one."""
    found = []
    for start in range(0, len(samples), size):  # it takes as many samples as the grid has points
        risks = np.float64(samples.take(range(start, start + size), 0, mode="wrap").T) / UPPER
        grid = np.linspace(risks.mean(0).min(), risks.mean(0).max() + len(risks) ** -0.5, size)
        found.append(get_r_hat_plus(risks, grid, "rcps", "wsr", DELTA, 0.25)[1])
        assert found[-1].max() <= grid[-1], "the grid is too short"
    return UPPER * np.concatenate(found)[: len(samples)]


def by_betting(samples):
    """The same bets, on one running capital. MAPIE adds the peaks of two halves, which is more."""
    risks, n = np.float64(samples) / UPPER, samples.shape[1]
    seen = np.arange(2, n + 2)
    variances = (0.25 + np.cumsum((risks - (0.5 + risks.cumsum(1)) / seen) ** 2, 1)) / seen
    variances = np.insert(variances[:, :-1], 0, 0.25, axis=1)
    bets = np.minimum(1, np.sqrt(-2 * np.log(DELTA) / (n * variances)))
    bound = np.ones(len(risks))
    for step in 0.5 ** np.arange(1, 20):
        capital = np.log1p(bets * ((bound - step)[:, None] - risks)).cumsum(1).max(1)
        bound -= step * (capital > -np.log(DELTA))
    return UPPER * bound


def by_hoeffding(samples):
    return samples.mean(1, float) + UPPER * np.sqrt(-np.log(DELTA) / (2 * samples.shape[1]))


def mean_excess(real, trials):
    methods = {
        "ratejax": partial(bounds, upper=UPPER),
        "Hoeffding": by_hoeffding,
        "betting": by_betting,
        "betting in MAPIE": by_mapie,
    }
    title = "Mean excess over the true mean of the real losses (% of bounds that are false)"
    row, rng = measure.table(title, "n", *methods, "ratio to Hoeffding"), np.random.default_rng(1)
    for n in 100, 1000:
        samples = rng.choice(real, (trials, n))
        excess = [method(samples) - real.mean(dtype=float) for method in methods.values()]
        cells = (f"{x.mean():.3f} ({100 * np.mean(x < 0):.1f})" for x in excess)
        row(f"{n:,}", *cells, excess[0].mean() / excess[1].mean())


def by_dkw(sample):
    """The worst shift of the highest distribution in a one-sided DKW band."""
    n = len(sample)
    cdf = np.maximum(np.arange(n + 1) / n - np.sqrt(-np.log(DELTA) / (2 * n)), 0)
    return worst_shift(np.append(np.sort(sample), UPPER), np.diff(cdf, append=1))


def shift_excess(real, trials, n=2000):
    title = f"Mean excess over the real losses' true worst mean at s = {S}"
    row = measure.table(title, "n", "ratejax", "DKW band", "ratio")
    samples, truth = np.random.default_rng(2).choice(real, (trials, n)), worst_shift(real)
    ours = bounds(samples, upper=UPPER, s=S).mean() - truth
    band = np.mean([by_dkw(x) for x in samples]) - truth
    row(f"{n:,}", ours, band, ours / band)


def by_sampling(losses, draws=1000):
    """Gaffke's bound by Monte Carlo, in float32 and in blocks that stay in the cache."""
    rng, z = np.random.default_rng(0), np.append(losses, np.float32(UPPER))
    rows = min(max(2**18 // len(z), 1), draws)
    blocks = (rng.standard_exponential((rows, len(z)), np.float32) for _ in range(draws // rows))
    return np.quantile(np.concatenate([x @ z / x.sum(1) for x in blocks]), 1 - DELTA)


def first_call(losses):
    return measure.seconds(partial(rj.certify, losses, upper=UPPER)), measure.peak_gigabytes()


def speed(real):
    columns = "mean", "under jit", f"s = {S}", "groups of 10", "1,000 draws in NumPy", "speed-up"
    row = measure.table("Milliseconds", "losses", *columns, "first call", "peak GB")
    certify = partial(rj.certify, upper=UPPER)
    for n in 100, 10**4, 10**6:
        losses = np.random.default_rng(3).choice(real, n)
        calls = {
            "mean": partial(certify, losses),
            "jit": partial(jax.jit(certify), losses),
            "shift": partial(certify, losses, s=S, key=KEY),
            "groups": partial(certify, losses, groups=np.arange(n) // 10),
            "sampling": partial(by_sampling, losses),
        }
        times = measure.side_by_side(calls)
        first, peak = measure.in_new_process(first_call, losses)
        speed_up = times["sampling"] / times["mean"]
        row(f"{n:,}", *(1e3 * x for x in times.values()), speed_up, 1e3 * first, peak)


def main(losses: Path, /, array: str = "l2_crop", trials: int = 2000):
    """Print the tables.

    Args:
        losses: An .npz file of a real model's held-out losses, which are clipped at 10.
        array: Its array to use.
        trials: Samples for each row. With 0, only the speed is measured.
    """
    real = np.float32(np.minimum(np.load(losses)[array], UPPER))
    measure.print_machine("mapie")
    speed(real)
    if trials:
        mean_excess(real, trials)
        shift_excess(real, trials)
        violations(real, trials)


if __name__ == "__main__":
    tyro.cli(main)
