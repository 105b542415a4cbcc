"""The definitions, written independently of the library, and hard samples to try them on."""

from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 80

X = np.array([0.0, 1.0, 2.0, 7.0], np.float32)


class Exact(NamedTuple):
    cgf: float
    a: float
    s: float
    slope: float  # ds/d(log λ)
    tilted_mean: float


def distinct(losses, weights=None):
    """The distinct losses in order, and their unnormalised weights."""
    values, index = np.unique(np.asarray(losses, np.float64), return_inverse=True)
    mass = np.bincount(index, None if weights is None else np.asarray(weights, np.float64))
    return values[mass > 0], mass[mass > 0].astype(np.float64)


def mp_tilt(values, mass, lam):
    """The tilt from its definition, in 80 digits."""
    values, mass, lam = [mp.mpf(x) for x in values], [mp.mpf(p) for p in mass], mp.mpf(lam)
    total = mp.fsum(mass)
    mean = mp.fdot(mass, values) / total
    tilted = [p * mp.exp(lam * (mean - x)) for p, x in zip(mass, values, strict=True)]
    norm = mp.fsum(tilted)
    cgf, centre = mp.log(norm / total), mp.fdot(tilted, values) / norm
    variance = mp.fdot(tilted, [(x - centre) ** 2 for x in values]) / norm
    return Exact(cgf, mean - centre, lam * (mean - centre) - cgf, lam**2 * variance, centre)


def mp_solve(values, mass, field, target):
    """The λ at which `field` ("a" or "s") meets the target, for moderate data."""

    def miss(log_lam):
        return mp.log(getattr(mp_tilt(values, mass, mp.exp(log_lam)), field) / target)

    low, high = mp.mpf(-20), mp.mpf(8)
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if miss(middle) < 0 else (low, middle)
    return mp.exp(mp.findroot(miss, (low, high)))


def long_tilt(values, mass, lam):
    """The same as `mp_tilt` in long doubles, for samples too long for mpmath."""
    x, p, lam = values.astype(np.longdouble), mass.astype(np.longdouble), np.longdouble(lam)
    p = p / p.sum()
    gaps = x - (x[0] if lam > 0 else x[-1])
    log_norm = np.log((p * np.exp(-lam * gaps)).sum())
    logs, z = -lam * gaps - log_norm, lam * ((p * gaps).sum() - gaps)
    cgf = lam * (p * gaps).sum() + log_norm
    if cgf < 0.5:
        series = z * z * np.polyval([1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2], z)
        cgf = np.log1p((p * np.where(abs(z) < 1e-3, series, np.expm1(z) - z)).sum())
        logs = z - cgf
    q = p * np.exp(logs)
    series = logs**2 * np.polyval([1 / 144, 1 / 30, 1 / 8, 1 / 3, 1 / 2], logs)
    s = np.where(abs(logs) < 1e-3, p * series, q * (logs - 1) + p).sum()
    return Exact(cgf, (cgf + s) / lam, s, (q * (logs - s) ** 2).sum(), (q * x).sum())


def curve(losses, lams, weights=None):
    """The exact tilts at each λ, as float64 arrays."""
    values, mass = distinct(losses, weights)
    tilt = mp_tilt if len(values) <= 100 else long_tilt
    return Exact(*np.array([tilt(values, mass, float(lam)) for lam in lams], np.float64).T)


def lams_to_saturation(losses, weights=None, count=16):
    """Values of λ from s = 1e-8 until only the least loss is left."""
    values, mass = distinct(losses, weights)
    deviation = np.sqrt(np.cov(values - values[0], aweights=mass, ddof=0))
    lams = np.geomspace(np.sqrt(2e-8) / deviation, 30 / (values[1] - values[0]), count)
    return lams.astype(losses.dtype)


def plain_objective(losses, lam, overlap):
    """The fixed-λ regularized loss, in NumPy."""
    size = max(1, int(len(losses) * (1 + overlap) / 2 + 1e-9))
    first, second = np.float64(losses[:size]), np.float64(losses[-size:])
    return 2 * np.mean(second) + np.log(np.mean(np.exp(-lam * first))) / lam


SAMPLES = {
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "pareto": lambda rng, n: rng.pareto(0.7, n),
    "tiny": lambda rng, n: 1e-12 * rng.exponential(size=n),
    "huge": lambda rng, n: 1e12 * rng.exponential(size=n),
    "offset": lambda rng, n: 1e6 + rng.gamma(2, size=n),
    "zero-one": lambda rng, n: np.r_[0, 1, rng.random(n - 2) < 0.1],
    "tied": lambda rng, n: np.r_[0.1, 0.7, rng.choice([0.1, 0.7, 0.73, 2.9], n - 2)],
    "tied-and-zero": lambda rng, n: np.r_[0, np.full(n - 1, 0.7)],
    "tied-and-outlier": lambda rng, n: np.r_[3000.3, rng.choice([0.1, 0.7], n - 1)],
    "bulk-and-zero": lambda rng, n: np.r_[0, rng.normal(2.3, 0.1, n - 1)],
    "narrow-and-zero": lambda rng, n: np.r_[0, rng.normal(2.3, 1e-3, n - 1)],
    "outlier": lambda rng, n: np.r_[1e12, rng.exponential(size=n - 1)],
    "confident": lambda rng, n: np.logaddexp(0, rng.normal(-8, 7, n)),
}


def sample(name, n, dtype=np.float32):
    return SAMPLES[name](np.random.default_rng(n), n).astype(dtype)


def sorted_cvar(losses, share, weights=None):
    """CVaR by filling the share from the largest loss down, in long doubles."""
    values, mass = (np.longdouble(x[::-1]) for x in distinct(losses, weights))
    filled = np.diff(np.minimum(np.cumsum(mass) / mass.sum(), share), prepend=0)
    return float(filled @ values / share if share else values[0])


def dual_chi2(losses, radius, weights=None):
    """χ²-DRO as the least η + √((1 + r)·E(ℓ - η)₊²), by bisecting its slope in long doubles."""
    values, mass = (np.longdouble(x) for x in distinct(losses, weights))
    depths, p, factor = values[-1] - values, mass / mass.sum(), 1 + np.longdouble(radius)
    low, high = np.longdouble(1e-40), depths[0] * (1 + 1 / np.sqrt(radius))  # of max ℓ - η
    for _ in range(50):
        middle = np.sqrt(low * high)
        excess = np.maximum(middle - depths, 0)
        falls = factor * (p @ excess) ** 2 < p @ excess**2
        low, high = (middle, high) if falls else (low, middle)
    return float(values[-1] - middle + np.sqrt(factor * (p @ excess**2)))
