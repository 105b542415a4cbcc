"""Values and edge cases that are known in advance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import X

import ratejax as rj

pytestmark = pytest.mark.optimized

ESTIMATES = {
    "cgf": rj.cgf,
    "rate": rj.rate,
    "inverse_rate": rj.inverse_rate,
    "kl_dro": rj.kl_dro,
    "tilted_risk": rj.tilted_risk,
    "cvar": rj.cvar,
    "chi2_dro": rj.chi2_dro,
    "tilt": lambda x, s, **kw: rj.tilt(x, s=s, **kw).lam,
    "grid": lambda x, s, **kw: rj.inverse_rate(x, s, method=rj.Grid([0.1, 1.0], 0.1), **kw),
}
FUNCTIONS = ESTIMATES | {"objective": lambda x, s, **kw: rj.regularized_loss(x, s=s, **kw)}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.mark.parametrize(("x64", "rtol"), [(False, 2e-6), (True, 2e-10)])
def test_known_values(x64, rtol):
    x = [0, 1, 2, 7]
    with jax.enable_x64(x64):
        rows = [
            (rj.cgf(x, [0.5, 1e-6]), [0.559153912048, 3.624997000e-12]),
            (rj.inverse_rate(x, 0.1), 1.100083879039),
            (rj.inverse_rate(x, [0, 1e-8, 2, np.inf]), [0, 3.807803788e-4, 2.5, 2.5]),
            (rj.rate(x, [-1, 1, 2.5, 2.6]), [0, 0.080764874045, np.log(4), np.inf]),
            (rj.rate([0, 0, 0, 1], 0.15), 0.072460327927),
            (rj.inverse_rate([0, 0, 0, 4], 0.3), 1),
            (rj.inverse_rate([2, 5, 9], 0.1, weights=[2, 0, 5]), 1.488727090836),
            (rj.kl_dro(x, 0.1), 3.767850871154),
            (rj.kl_dro(x, 2.0), 7),
            (rj.kl_dro([0, 1000], 0.1), 719.794626161),
            (rj.tilted_risk(x, 0.0), 2.5),
            (rj.regularized_loss(x, lam=0.5, overlap=0.0), 8.561859607240),
            (rj.regularized_loss(x, lam=0.5, overlap=0.5), 5.829981430614),
            (rj.regularized_loss(x, lam=0.5), 3.618307824096),
        ]
    for got, expected in rows:
        assert_allclose(got, expected, rtol=rtol)


def test_known_gradient():
    expected = [-0.11844922, -0.04997201, 0.00577854, 0.16264269]
    assert_allclose(jax.grad(rj.inverse_rate)(X, 0.1), expected, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 7.0, 1e12])
def test_scale_and_shift(scale):
    got = rj.inverse_rate(np.float32(scale * (X + 3)), 0.1)
    assert_allclose(got, scale * 1.100083879039, rtol=2e-6)


def test_saturation_is_reported():
    tilt = rj.tilt([0, 0, 0, 4], s=[0.0, 0.28, 0.3, np.inf])
    assert_array_equal(tilt.saturated, [False, False, True, True])
    assert tilt.converged.all()
    assert_allclose(tilt.s, [0, 0.28, np.log(4 / 3), np.log(4 / 3)], rtol=1e-6)
    assert_array_equal(tilt.lam[2:], np.inf)


def test_infinite_lam_gives_the_extremes():
    risks = rj.tilted_risk(X, [-np.inf, -1e30, 1e30, np.inf])
    assert_allclose(risks, [0, np.log(4) / 1e30, 7, 7], rtol=1e-6)
    assert_array_equal(rj.cgf(X, [-np.inf, np.inf]), np.inf)


@pytest.mark.parametrize("n", [1, 3, 4096])  # one is padded, and one binned
def test_constant_losses(n):
    losses = jnp.full(n, 0.3)
    value, gradient = jax.value_and_grad(rj.inverse_rate)(losses, 0.1)
    assert value == 0
    assert np.isfinite(gradient).all()
    assert_array_equal(rj.cgf(losses, [-1.0, 0.0, 1.0, np.inf]), 0)
    assert_array_equal(rj.rate(losses, [-1.0, 0.0, 1e-6, 1.0]), [0, 0, np.inf, np.inf])


@every_function
def test_masks_and_bad_losses(function):
    run = jax.jit(jax.value_and_grad(lambda x, w: function(x, 0.1, weights=w)))
    weights = np.float32([1, 1, 0, 1, 1])
    clean = run(np.insert(X, 2, 1), weights)
    assert_allclose(clean[0], function(X, 0.1), rtol=2e-6)
    for bad in (np.nan, np.inf, -np.inf):
        value, gradient = run(np.insert(X, 2, bad), weights)
        assert value == clean[0]
        assert_array_equal(gradient, clean[1])
        assert gradient[2] == 0

        value, gradient = run(np.insert(X, 2, bad), np.ones(5, np.float32))
        assert np.isnan(value)
        assert not np.isfinite(gradient).all()

    value, gradient = run(np.insert(X, 2, np.nan), 0 * weights)
    assert value == 0 if function is FUNCTIONS["objective"] else np.isnan(value)
    assert_array_equal(gradient, 0)
    assert np.isnan(run(np.insert(X, 2, 1), weights - np.float32([2, 0, 0, 0, 0]))[0])


@pytest.mark.parametrize("function", [rj.cgf, rj.rate, rj.inverse_rate, rj.kl_dro])
def test_masks_and_bad_losses_in_a_long_sample(function):
    losses = np.random.default_rng(0).exponential(size=6000).astype(np.float32)
    points, kept = np.float32([0.01, 0.1, 0.5]), np.arange(6000) % 7 > 0
    for bad in (np.nan, np.inf, -np.inf):
        spoiled = np.where(kept, losses, np.float32(bad))
        assert_array_equal(
            function(spoiled, points, where=kept), function(losses, points, where=kept)
        )
        assert np.isnan(function(spoiled, points, where=kept | (np.arange(6000) == 7))).all()
    assert np.isnan(function(losses, points, where=kept & False)).all()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, jnp.bfloat16, ">f4"])
def test_narrow_types_are_widened(dtype):
    got = rj.rate(np.array([0, 0, 0, 1]).astype(dtype), 0.15)
    assert got.dtype == np.float32
    assert_allclose(got, 0.072460327927, rtol=2e-6)


def test_wide_integers_do_not_wrap():
    assert_allclose(rj.kl_dro(np.array([0, 1000]) * 2**40, 0.1), 719.794626161 * 2**40, rtol=2e-6)


@pytest.mark.parametrize(
    ("call", "bad"),
    [
        (lambda v: rj.inverse_rate(X, v), -0.1),
        (lambda v: rj.kl_dro(X, v), -0.1),
        (lambda v: rj.cvar(X, v), -0.1),
        (lambda v: rj.cvar(X, v), 1.1),
        (lambda v: rj.chi2_dro(X, v), -0.1),
        (lambda v: rj.inverse_rate(X, 0.1, weights=v), np.float32([1, -1, 1, 1])),
        (lambda v: rj.inverse_rate(X, 0.1, method=rj.Grid(v)), np.float32([0, 1])),
        (lambda v: rj.inverse_rate(X, 0.1, method=rj.Grid([1.0], v)), -1.0),
        (lambda v: rj.regularized_loss(X, s=v), -0.1),
        (lambda v: rj.regularized_loss(X, lam=0.5, overlap=v), 1.1),
        (lambda v: rj.regularized_loss(X, lam=0.5, overlap=v), -0.1),
        (lambda v: rj.log_loss(X, v), 4),
        (lambda v: rj.log_loss(X, v), -1),
    ],
)
def test_out_of_range_is_an_error_or_nan(call, bad):
    with pytest.raises(ValueError, match="must be"):
        call(bad)
    assert np.isnan(jax.jit(call)(bad))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rj.cgf(jnp.zeros(0), 1.0), "no examples"),
        (lambda: rj.cgf(1.0, 1.0), "before any mean"),
        (lambda: rj.cgf(X, 1.0, weights=jnp.ones(3)), "`weights` has shape"),
        (lambda: rj.cgf(X, 1.0, where=jnp.ones((4, 1), bool)), "`where` has shape"),
        (lambda: rj.cgf(X, 1.0, axis=1), "`axis` is 1"),
        (lambda: rj.cgf(X + 1j, 1.0), "must be real"),
        (lambda: rj.cgf(X, None), "Expected numbers"),
        (lambda: rj.tilt(X), "exactly one"),
        (lambda: rj.tilt(X, s=0.1, tail="top"), "`tail` must be"),
        (lambda: rj.rate(X, 1.0, method="grid"), "rj.Grid"),
        (lambda: rj.regularized_loss(X), "exactly one"),
        (lambda: rj.regularized_loss(X, lam=1.0, s=1.0), "exactly one"),
        (lambda: rj.regularized_loss(X, lam=1.0, method=rj.Grid([1.0])), "needs `s=`"),
        (lambda: rj.regularized_loss(X[:, None], lam=1.0), "what one example is"),
    ],
)
def test_misuse_is_refused_at_trace_time(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call)


def test_indices_are_not_taken_for_a_mask():
    with pytest.raises(ValueError, match="not a list of indices"):
        rj.cgf(X, 0.5, where=np.arange(4))
