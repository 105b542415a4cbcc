"""First and second derivatives, against differences taken in 80 digits."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import X, mp_solve, mp_tilt

import ratejax as rj


def solved(field, read):
    def exact(x, w, point):
        lam = mp_solve(x, w, field, point)
        return read(mp_tilt(x, w, lam), lam)

    return exact


def exact_risk(x, w, lam):
    return mp.log(mp.fdot(w, [mp.exp(lam * value) for value in x]) / mp.fsum(w)) / lam


def exact_weight(x, w, s):
    lam = mp_solve(x, w, "s", s)
    return 1 - mp.exp(-lam * (x[1] - exact_risk(x, w, -lam)))


def field(name, given):
    return lambda x, point, weights: getattr(rj.tilt(x, weights=weights, **{given: point}), name)


CASES = {
    "cgf": (rj.cgf, lambda x, w, lam: mp_tilt(x, w, lam).cgf, [-0.7, 1e-3, 3.0]),
    "rate": (rj.rate, solved("a", lambda t, lam: t.s), [1e-2, 1.2]),
    "inverse_rate": (rj.inverse_rate, solved("s", lambda t, lam: t.a), [1e-5, 0.8]),
    "kl_dro": (
        rj.kl_dro,
        lambda x, w, s: -solved("s", lambda t, lam: t.tilted_mean)([-v for v in x], w, s),
        [0.3],
    ),
    "tilted_risk": (rj.tilted_risk, exact_risk, [-2.0, 1e-12, 1e-3, 0.4]),
    "lam of s": (field("lam", "s"), solved("s", lambda t, lam: lam), [0.3]),
    "cgf of a": (field("cgf", "a"), solved("a", lambda t, lam: t.cgf), [0.9]),
    "s of lam": (field("s", "lam"), lambda x, w, lam: mp_tilt(x, w, lam).s, [0.6]),
    "a of lam": (field("a", "lam"), lambda x, w, lam: mp_tilt(x, w, lam).a, [0.6]),
    "implicit_weights": (
        lambda x, s, weights: rj.implicit_weights(x, s=s, weights=weights)[1],
        exact_weight,
        [0.3],
    ),
}


def along(function, start, direction):
    """The first and second derivative along a direction."""
    step = mp.mpf(10) ** -20
    at = [
        [mp.mpf(x) + k * step * d for x, d in zip(start, direction, strict=True)]
        for k in (-1, 0, 1)
    ]
    low, middle, high = (function(v[:4], v[4:8], v[8]) for v in at)
    return float((high - low) / (2 * step)), float((high - 2 * middle + low) / step**2)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, np.float64) for name in CASES]
    + [("inverse_rate", np.float32), ("tilted_risk", np.float32)],
)
def test_derivatives_in_losses_weights_and_point(name, dtype):
    function, exact, points = CASES[name]
    tolerance = 1e-9 if dtype is np.float64 else 2e-5

    @jax.jit
    def gradient_and_curvature(v, direction):
        gradient = jax.grad(lambda v: function(v[:4], v[8], weights=v[4:8]))
        return jax.jvp(gradient, (v,), (direction,))

    rng = np.random.default_rng(0)
    for point in points:
        start = np.r_[X + 3, 1, 2, 0.5, 1.5, point].astype(dtype)
        for part in slice(0, 4), slice(4, 8), slice(8, 9), slice(0, 9):
            direction = np.zeros(9, dtype)
            direction[part] = rng.normal(size=9)[part]
            with jax.enable_x64(dtype is np.float64):
                results = jax.device_get(gradient_and_curvature(start, direction))
            expected = along(exact, start.tolist(), direction.tolist())
            for got, value in zip(results, expected, strict=True):
                # A derivative along a direction is a sum, whose terms set its rounding.
                terms = got * direction
                assert abs(terms.sum() - value) <= tolerance * abs(terms).sum(), (point, part)


def test_curvature_at_zero_lam_is_a_cumulant():
    centred = X - X.mean()
    assert_allclose(jax.hessian(rj.cgf, 1)(X, 0.0), np.mean(centred**2), rtol=1e-6)
    assert_allclose(jax.hessian(rj.tilted_risk, 1)(X, 0.0), np.mean(centred**3) / 3, rtol=1e-6)


def test_saturated_derivatives_are_those_of_the_limit():
    losses, weights = np.float32([1, 1, 2, 7]), np.float32([1, 3, 2, 2])
    gradient = jax.grad(lambda x, w, s: rj.inverse_rate(x, s, weights=w), (0, 1, 2))
    by_loss, by_weight, by_s = gradient(losses, weights, 5.0)
    assert_allclose(by_loss, weights / 8 - [0.25, 0.75, 0, 0], rtol=1e-6)
    assert_allclose(by_weight, (losses - 2.75) / 8, rtol=1e-6)
    assert by_s == 0


@pytest.mark.parametrize("name", ["lognormal", "outlier", "confident", "offset"])
def test_gradient_of_a_long_curve(name):
    """Values come from the compressed sample, in chunks of points; gradients must not."""
    losses = reference.sample(name, 100_000)
    lams = np.float32([0.05, 0.3, 1.0, 3.0, 10.0])
    s = np.float32(reference.curve(losses, lams).s)
    q = np.exp(-np.float64(lams)[:, None] * (np.float64(losses) - losses.min()))
    expected = (1 / len(losses) - q / q.sum(1, keepdims=True)).sum(0)
    by_loss, by_s = curve_gradient(losses, s)
    assert_allclose(by_loss, expected, rtol=1e-5, atol=1e-6 * abs(expected).max())
    assert_allclose(by_s, 1 / lams, rtol=1e-5)


curve_gradient = jax.jit(jax.grad(lambda x, s: rj.inverse_rate(x, s).sum(), (0, 1)))


@pytest.mark.parametrize(
    "function", [rj.cgf, rj.rate, rj.inverse_rate, rj.kl_dro, rj.tilted_risk, rj.chi2_dro]
)
def test_no_finite_input_gives_a_nan_derivative(function):
    rows = [sign * reference.sample(name, 8) for name in reference.SAMPLES for sign in (1, -1)]
    rows += [np.zeros(8), np.full(8, 1e12), np.r_[0, 1e-30, 1e-20, 1:6]]
    points = np.float32([0, 1e-30, 1e-8, 0.1, np.log(8) - 1e-6, np.log(8), 2.5, 1e4, 1e12])

    def derivatives(x, point):
        gradient = jax.grad(lambda x, w, point: function(x, point, weights=w), (0, 1, 2))
        return gradient(x, jnp.ones(8), point), jax.hessian(function)(x, point)

    everywhere = jax.jit(jax.vmap(jax.vmap(derivatives, (None, 0)), (0, None)))
    gradients, hessians = everywhere(np.float32(rows), points)
    # In the last row dλ/dℓ can reach 1e60, so only its first derivatives fit in float32.
    for leaf in (*gradients, hessians[:-1]):
        assert not np.isnan(leaf).any(), np.argwhere(np.isnan(leaf))[:, :2]
