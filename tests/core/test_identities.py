"""The theory's identities, as properties of random samples."""

import jax
import numpy as np
import scipy.optimize
import scipy.special
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import ratejax as rj

samples = arrays(
    np.float64, 12, elements=st.integers(0, 2000).map(lambda k: k / 100), fill=st.nothing()
)
weightings = arrays(np.float64, 12, elements=st.floats(0.1, 10), fill=st.nothing())
shares = st.floats(1e-4, 0.95)


def saturation(losses, weights):
    return -np.log(weights[losses == losses.min()].sum() / weights.sum())


@given(samples, weightings, shares)
@jax.enable_x64(True)
def test_rate_and_inverse_rate_invert_each_other(losses, weights, share):
    assume(np.ptp(losses) > 0)
    s = share * saturation(losses, weights)
    a = rj.inverse_rate(losses, s, weights=weights)
    assert_allclose(rj.rate(losses, a, weights=weights), s, rtol=1e-9)


@given(samples, weightings, st.floats(1e-4, 5))
@jax.enable_x64(True)
def test_the_inverse_rate_is_a_reweighted_mean(losses, weights, s):
    p = weights / weights.sum()
    lower = rj.implicit_weights(losses, s=s, weights=weights)
    upper = rj.implicit_weights(losses, s=s, weights=weights, tail="upper")
    assert_allclose(p * lower @ losses, rj.inverse_rate(losses, s, weights=weights), atol=1e-11)
    assert_allclose(p * (1 - upper) @ losses, rj.kl_dro(losses, s, weights=weights), atol=1e-11)
    assert_allclose(p @ lower, 0, atol=1e-12)


@given(samples, st.floats(0.01, 3))
@jax.enable_x64(True)
def test_log_loss_weights_are_powers_of_the_confidence(losses, lam):
    powers = np.exp(-losses) ** lam
    assert_allclose(rj.implicit_weights(losses, lam=lam), 1 - powers / powers.mean(), atol=1e-12)


@given(samples, weightings, st.floats(0.01, 0.6))
@jax.enable_x64(True)
def test_dro_dual_meets_a_primal_solver(losses, weights, share):
    assume(np.ptp(losses) > 0)
    p, s = weights / weights.sum(), share * saturation(-losses, weights)
    primal = scipy.optimize.minimize(
        lambda q: -q @ losses / np.ptp(losses),
        p,
        bounds=[(1e-12, 1)] * len(p),
        constraints=[
            {"type": "eq", "fun": lambda q: q.sum() - 1},
            {"type": "ineq", "fun": lambda q: s - scipy.special.rel_entr(q, p).sum()},
        ],
        options={"ftol": 1e-12, "maxiter": 500},
    )
    assert_allclose(rj.kl_dro(losses, s, weights=weights), primal.x @ losses, rtol=1e-5)


@given(samples, st.floats(1e-4, 3))
@jax.enable_x64(True)
def test_dro_is_mean_plus_inverse_rate_for_symmetric_losses(half, s):
    losses = np.r_[30 + half, 30 - half]
    assert_allclose(rj.kl_dro(losses, s), 30 + rj.inverse_rate(losses, s), rtol=1e-12)


@given(st.integers(0, 1000), st.floats(0.05, 2))
def test_dro_exceeds_it_for_skewed_losses(seed, s):
    losses = np.random.default_rng(seed).lognormal(size=500)
    assert rj.kl_dro(losses, s) - losses.mean() > 1.1 * rj.inverse_rate(losses, s)


@given(samples, arrays(int, 12, elements=st.integers(1, 4)), st.floats(1e-4, 3))
@jax.enable_x64(True)
def test_a_weight_is_a_repeat(losses, counts, s):
    repeated = np.resize(np.repeat(losses, counts), 48)
    got = rj.inverse_rate(repeated, s, where=np.arange(48) < counts.sum())
    assert_allclose(got, rj.inverse_rate(losses, s, weights=counts), rtol=1e-10, atol=1e-14)
