import jax
import numpy as np
import pytest
import reference
import scipy.special
from numpy.testing import assert_allclose

import ratejax as rj

LAMS = np.geomspace(1e-3, 30, 64).astype(np.float32)
POINTS = np.float32([1e-3, 0.1, 0.9])


@pytest.mark.parametrize("n", [50, 20_000])
def test_hard_and_soft_infimum_match_their_definitions(n):
    losses = reference.sample("lognormal", n)
    cgf = reference.curve(losses, LAMS).cgf
    bounds = (cgf + POINTS[:, None]) / LAMS
    hard = rj.inverse_rate(losses, POINTS, method=rj.Grid(LAMS))
    assert_allclose(hard, bounds.min(1), rtol=1e-5)
    assert (hard >= rj.inverse_rate(losses, POINTS) * (1 - 1e-6)).all()
    for tau in (1e-6, 0.05, 1e6):
        soft = rj.inverse_rate(losses, POINTS, method=rj.Grid(LAMS, tau))
        expected = -tau * scipy.special.logsumexp(-bounds / tau, axis=1, b=1 / len(LAMS))
        assert_allclose(soft, expected, rtol=1e-5)


def test_rate_and_dro_on_a_grid():
    losses = reference.sample("lognormal", 50)
    lower, upper = (reference.curve(losses, sign * LAMS).cgf for sign in (1, -1))
    rates = np.maximum((LAMS * POINTS[:, None] - lower).max(1), 0)
    assert_allclose(rj.rate(losses, POINTS, method=rj.Grid(LAMS)), rates, rtol=1e-5)
    worst = losses.mean() + ((upper + POINTS[:, None]) / LAMS).min(1)
    assert_allclose(rj.kl_dro(losses, POINTS, method=rj.Grid(LAMS)), worst, rtol=1e-5)


@pytest.mark.parametrize("tau", [0.0, 0.05])
def test_gradients_match_differences(tau):
    def value(v):
        return rj.inverse_rate(v[:4], v[4], method=rj.Grid(np.float64(LAMS), tau * v[5]))

    start = np.r_[reference.X, 0.1, 1.0]
    with jax.enable_x64(True):
        differences = [(value(start + h) - value(start - h)) / 2e-6 for h in 1e-6 * np.eye(6)]
        assert_allclose(jax.grad(value)(start), differences, atol=1e-8)
