"""Relative error against mpmath and long doubles, on the direct and the compressed route."""

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import ratejax as rj

pytestmark = pytest.mark.optimized

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-10}


def assert_close(got, expected, dtype, what, sensitivity=0.0, where=True):
    """`sensitivity` is the result's change per relative change of the input, which is rounded."""
    allowed = TOLERANCE[dtype] * abs(expected) + 8 * np.finfo(dtype).eps * sensitivity
    ratio = np.where(where, abs(np.float64(got) - expected) / allowed, 0)
    assert (ratio <= 1).all(), f"{what}: error over its allowance is {ratio.round(2)}"


def check_curves(losses, weights=None, whole_tilt=True):
    dtype, eps = losses.dtype.type, np.finfo(losses.dtype).eps
    lams = reference.lams_to_saturation(losses, weights)
    exact = reference.curve(losses, lams, weights)
    s, a, options = dtype(exact.s), dtype(exact.a), {"weights": weights}
    assert_close(rj.inverse_rate(losses, s, **options), exact.a, dtype, "inverse_rate")
    assert_close(rj.cgf(losses, lams, **options), exact.cgf, dtype, "cgf")
    assert_close(rj.cgf(-losses, -lams, **options), exact.cgf, dtype, "cgf at -λ")

    # Where a or s has stalled as λ grows, its last digit decides λ, and no method can find it.
    a_moves, s_moves = exact.slope > 200 * eps * lams * exact.a, exact.slope > 200 * eps * exact.s
    rate = rj.rate(losses, a, **options)
    assert_close(rate, exact.s, dtype, "rate", lams * exact.a, a_moves)
    worst = -rj.kl_dro(-losses, s, **options)
    assert_close(worst, exact.tilted_mean, dtype, "kl_dro", exact.s / lams, s_moves)
    if whole_tilt:
        risk = -rj.tilted_risk(-losses, lams, **options)
        assert_close(risk, exact.tilted_mean + exact.s / lams, dtype, "tilted_risk")
        by_s, by_lam = rj.tilt(losses, s=s, **options), rj.tilt(losses, lam=lams, **options)
        assert by_s.converged.all()
        assert by_lam.converged.all()
        sensitivity = 2 * lams * exact.s / np.maximum(exact.slope, 1e-100)
        assert_close(by_s.lam, np.float64(lams), dtype, "λ", sensitivity, s_moves)
        assert_close(by_lam.s, exact.s, dtype, "s")
        assert_close(by_lam.a, exact.a, dtype, "a")


@pytest.mark.parametrize(
    ("dtype", "n", "form"),
    [
        (np.float32, 100, "plain"),
        (np.float32, 10_000, "plain"),
        (np.float32, 10_000, "masked"),
        (np.float32, 10_000, "weighted"),
        (np.float64, 100, "weighted"),
        (np.float64, 30_000, "plain"),
    ],
)
def test_hard_samples(dtype, n, form, monkeypatch):
    if form == "plain":  # as under jit; an eager call is padded, with a mask
        monkeypatch.setattr("ratejax.core.padding._MOST_PADDED", 0)
    uneven = np.random.default_rng(1).lognormal(0, 2, n).astype(dtype)
    weights = {"plain": None, "masked": np.ones(n, dtype), "weighted": uneven}[form]
    with jax.enable_x64(dtype is np.float64):
        for name in reference.SAMPLES:
            for sign in (1, -1):
                print(name, sign)
                check_curves(sign * reference.sample(name, n, dtype), weights)


def test_a_risk_far_under_the_mean_keeps_its_digits():
    lams = np.geomspace(1e4, 1e7, 16, dtype=np.float32)
    losses, weights = reference.sample("outlier", 10_000), np.ones(10_000, np.float32)
    for outlier in np.geomspace(1e7, 1e12, 12):
        losses[0] = outlier
        exact = reference.curve(losses, lams)
        risk = -rj.tilted_risk(-losses, lams, weights=weights)
        assert_close(risk, exact.tilted_mean + exact.s / lams, np.float32, "tilted_risk")


def test_two_examples():
    check_curves(np.float32([0.3, 1.1]), whole_tilt=False)


def test_ten_million_losses():
    n = 10**7
    rng = np.random.default_rng(0)
    heavy = rng.choice(rng.pareto(1.0, 100), n).astype(np.float32)
    for losses in heavy, -reference.sample("tied-and-outlier", n), reference.sample("zero-one", n):
        check_curves(losses, whole_tilt=False)


def test_tied_weights_do_not_drift():
    n = 300_001  # an odd length, so the last block of the histogram overlaps
    weights = np.random.default_rng(2).choice(np.float32([0.1, 0.37]), n)
    check_curves(reference.sample("tied", n), weights, whole_tilt=False)


def test_the_two_references_agree():
    for name in reference.SAMPLES:
        losses = reference.sample(name, 30)
        values, mass = reference.distinct(losses)
        for lam in reference.lams_to_saturation(losses, count=6):
            slow = np.float64(reference.mp_tilt(values, mass, float(lam)))
            fast = np.float64(reference.long_tilt(values, mass, lam))
            assert_allclose(fast[:3], slow[:3], rtol=1e-12)


def test_vanishing_points_follow_the_gaussian_limit():
    points = np.float32([1e-36, 1e-30, 1e-20, 1e-14])
    variance = np.var(reference.X, dtype=np.float64)
    assert_allclose(rj.inverse_rate(reference.X, points), np.sqrt(2 * variance * points), rtol=1e-6)
