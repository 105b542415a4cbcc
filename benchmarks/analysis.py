"""The coverage and speed of bootstrap bands, and `ratejax analyze` on a very long file."""

import contextlib
import io
import tempfile
from pathlib import Path

import jax
import measure
import numpy as np
import tyro
from scipy.optimize import brentq
from scipy.special import rel_entr, softmax

import ratejax as rj
from ratejax import cli

S = np.float32([0.001, 0.1, 1, 2, 4])


def inverted(rate, largest):
    return [
        brentq(lambda a, s=s: rate(a) - s, 0, largest) if rate(largest) > s else largest for s in S
    ]


def by_quadrature(loss):
    """The inverse rate of a function of a standard normal."""
    z = np.linspace(-12, 12, 20_001)
    p, losses = softmax(-(z**2) / 2), loss(z)

    def tilt(lam):
        return softmax(-(z**2) / 2 - lam * losses)

    lams = (brentq(lambda lam, s=s: rel_entr(tilt(lam), p).sum() - s, 0, 1e9) for s in S)
    return [(p - tilt(lam)) @ losses for lam in lams]


def log_loss(z):
    return np.logaddexp(0, 5 * z - 4)


# Each distribution's sampler, and its true inverse rate at S.
KNOWN = {
    "exponential": (
        lambda rng, n: rng.exponential(size=n),
        inverted(lambda a: -a - np.log1p(-a), 1 - 1e-12),
    ),
    "Bernoulli(0.2)": (
        lambda rng, n: rng.random(n) < 0.2,
        inverted(lambda a: rel_entr(0.2 - a, 0.2) + rel_entr(0.8 + a, 0.8), 0.2),
    ),
    "normal": (lambda rng, n: rng.normal(size=n), np.sqrt(2 * S)),
    "like log losses": (lambda rng, n: log_loss(rng.normal(size=n)), by_quadrature(log_loss)),
    "lognormal, σ = 1.5": (
        lambda rng, n: rng.lognormal(0, 1.5, n),
        by_quadrature(lambda z: np.exp(1.5 * z)),
    ),
}


def coverage(trials, n=1000, resamples=200):
    title = (
        f"% of {trials} samples of {n:,} whose 95% band covers the truth (median effective size)"
    )
    row, rng = measure.table(title, "losses", *(f"s = {s:g}" for s in S)), np.random.default_rng(0)
    for name, (draw, truth) in KNOWN.items():
        covered, sizes = [], []
        for key in jax.random.split(jax.random.key(0), trials):
            losses = np.float32(draw(rng, n))
            band = rj.bootstrap(rj.inverse_rate, losses, S, key=key, resamples=resamples)
            covered.append((np.asarray(band.low) <= truth) & (truth <= np.asarray(band.high)))
            sizes.append(rj.effective_size(losses, S))
        cells = zip(np.mean(covered, axis=0), np.median(sizes, axis=0), strict=True)
        row(name, *(f"{100 * share:.0f} ({size:.0f})" for share, size in cells))


def band_seconds():
    losses, s = (
        np.float32(np.random.default_rng(0).exponential(size=10**4)),
        np.geomspace(1e-3, 9, 100),
    )

    def band():
        return rj.bootstrap(rj.inverse_rate, losses, s, key=jax.random.key(0))

    return measure.seconds(band), measure.side_by_side({"band": band})["band"]


def analyze(path):
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = measure.seconds(cli.main, ["analyze", str(path), "--out", str(path.parent)])
    return seconds, measure.peak_gigabytes()


def save(path, count):
    np.save(path, np.random.default_rng(0).standard_exponential(count, np.float32))


def main(trials: int = 400):
    """Print the tables."""
    measure.print_machine()
    row = measure.table(
        "1,000 resamples of 10,000 losses at 100 points", "first call, s", "later, s"
    )
    row(*measure.in_new_process(band_seconds))
    row = measure.table("ratejax analyze, with figures", "losses", "seconds", "peak GB")
    with tempfile.TemporaryDirectory() as folder:
        for count in 10**4, 10**7, 10**8:
            measure.in_new_process(save, path := Path(folder, "losses.npy"), count)
            row(f"{count:,}", *measure.in_new_process(analyze, path))
    coverage(trials)


if __name__ == "__main__":
    tyro.cli(main)
