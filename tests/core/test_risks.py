"""CVaR, χ²-DRO and the groups' means, against SciPy's solvers, sorting and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import X
from scipy.optimize import linprog, minimize

import ratejax as rj

pytestmark = pytest.mark.optimized

SHARES = np.float32([0, 1e-3, 0.05, 0.3, 0.9, 1])
RADII = np.float32([1e-6, 0.1, 2, 30, 900, 1e9])
RISKS = {rj.cvar: (SHARES, reference.sorted_cvar), rj.chi2_dro: (RADII, reference.dual_chi2)}
both_risks = pytest.mark.parametrize("risk", RISKS)


def test_known_values():
    with jax.enable_x64():
        assert_allclose(rj.cvar([0, 1, 2, 7], [0.5, 0.3, 0.1]), [4.5, 37 / 6, 7], rtol=1e-14)
        expected = [2.5, 3.351469318, 6.267802810, 7, 7]
        assert_allclose(rj.chi2_dro([0, 1, 2, 7], [0, 0.1, 2, 3, np.inf]), expected, rtol=2e-10)


def worst_by_scipy(risk, losses, p, size):
    """The worst distribution q, from the definition as a convex program."""
    if risk is rj.cvar:
        return linprog(-losses, A_eq=[p * 0 + 1], b_eq=[1], bounds=np.c_[0 * p, p / size]).x
    constraints = [
        {"type": "eq", "fun": lambda q: q.sum() - 1, "jac": np.ones_like},
        {"type": "ineq", "fun": lambda q: size + 1 - q**2 @ (1 / p), "jac": lambda q: -2 * q / p},
    ]
    options = {"bounds": [(0, 1)] * len(p), "constraints": constraints, "tol": 1e-13}
    return minimize(lambda q: -q @ losses, p, jac=lambda q: -losses, **options).x


@both_risks
def test_value_and_gradient_against_a_convex_solver(risk):
    rng = np.random.default_rng(0)
    run = jax.jit(jax.value_and_grad(lambda x, w, size: risk(x, size, weights=w)))
    for size in [0.02, 0.3, 0.8] if risk is rj.cvar else [0.05, 1.0, 6.0]:
        losses, weights = rng.lognormal(size=12) - 2, rng.uniform(0.2, 1, 12)
        q = worst_by_scipy(risk, losses, weights / weights.sum(), size)
        value, gradient = run(losses, weights, size)
        assert abs(value - q @ losses) <= 2e-6 * q @ np.abs(losses)  # terms of both signs cancel
        assert_allclose(gradient, q, atol=2e-6)


@pytest.mark.parametrize(
    ("risk", "n", "form"),
    [(risk, *case) for risk in RISKS for case in [(100, "weighted"), (20_000, "jit")]]
    + [(rj.cvar, 20_000, "padded")],
)
def test_hard_samples(risk, n, form):
    points, exact = RISKS[risk]
    weights = np.float32(np.random.default_rng(1).lognormal(0, 2, n))
    weights = weights if form == "weighted" else None
    risk = jax.jit(risk) if form == "jit" else risk
    for name in reference.SAMPLES:
        for losses in reference.sample(name, n), -reference.sample(name, n):
            # Rounding the point, as rounding the weights does, may cross a gap between losses.
            low, middle, high = (
                np.array([exact(losses, min(x * k, points[-1]), weights) for x in points])
                for k in np.float64([1 - 5e-7, 1, 1 + 5e-7])
            )
            error = np.abs(risk(losses, points, weights=weights) - middle)
            assert (error <= 1e-5 * np.abs(middle) + np.abs(high - low) + 1e-30).all(), name


@given(
    st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 3)), min_size=6, max_size=6),
    st.integers(1, 12),
)
def test_ties_zero_weights_and_shares_on_a_boundary(pairs, twelfths):
    losses, weights = np.float32([*pairs, (0, 1)]).T
    for risk, size in (rj.cvar, twelfths / 12), (rj.chi2_dro, twelfths / 3):
        value, q = weighted_gradient(risk, losses, weights, size)
        assert_allclose(value, RISKS[risk][1](losses, size, weights), atol=3e-6)
        assert_allclose([q.sum(), q @ losses], [1, value], atol=3e-6)
        assert (q >= -1e-6).all()
        assert not q[weights == 0].any()


weighted_gradient = jax.jit(
    jax.value_and_grad(lambda risk, x, w, size: risk(x, size, weights=w), 1), static_argnums=0
)


@pytest.mark.parametrize(("risk", "size"), [(rj.cvar, 0.45), (rj.chi2_dro, 1.2)])
def test_two_derivatives_in_losses_weights_and_size(risk, size):
    start, exact = np.r_[np.float64(X) + 3, 1, 2, 0.5, 1.5, size], RISKS[risk][1]
    direction = np.random.default_rng(0).normal(size=9)
    with jax.enable_x64():
        gradient = jax.grad(lambda v: risk(v[:4], v[8], weights=v[4:8]))
        results = jax.device_get(jax.jit(lambda v: jax.jvp(gradient, (v,), (direction,)))(start))
    points = (start + step * direction for step in (-1e-4, 0, 1e-4))
    low, middle, high = (exact(v[:4], v[8], v[4:8]) for v in points)
    expected = (high - low) / 2e-4, (high - 2 * middle + low) / 1e-8
    assert_allclose([x @ direction for x in results], expected, rtol=1e-6)


def test_ties_share_the_gradient():
    losses, weights = np.float32([0, 2, 2, 7, 7, 0, 0]), np.float32([2, 1, 3, 1, 1, 0, 0])
    gradient = weighted_gradient(rj.cvar, losses, weights, 0.5)[1]
    assert_allclose(gradient, [0, 1 / 8, 3 / 8, 1 / 4, 1 / 4, 0, 0], rtol=1e-6)
    for risk, size in (rj.cvar, 0.0), (rj.chi2_dro, np.inf):
        assert_allclose(weighted_gradient(risk, losses, weights, size)[1], (losses == 7) / 2)
        value, gradient = weighted_gradient(risk, 0 * losses + 0.3, weights, 0.5)
        assert_allclose([value, *gradient], [0.3, *weights / 8], rtol=1e-6)


@both_risks
def test_a_sketch_stands_in(risk):
    points, exact = np.float32([0.01, 0.1, 0.5]), RISKS[risk][1]
    for name in "lognormal", "confident", "tied", "offset", "pareto":
        losses = reference.sample(name, 20_000)
        expected = [exact(losses, float(x)) for x in points]
        assert_allclose(risk(rj.sketch(losses), points), expected, rtol=2e-3)


@pytest.mark.parametrize("risk", [rj.cvar, rj.chi2_dro, rj.kl_dro, rj.tilted_risk])
def test_tokens_and_sequences(risk):
    tokens = np.ma.masked_invalid(np.float32([[0, 2, 1], [np.nan] * 3, [7, np.nan, np.nan]]))
    for per, examples in ("token", [0, 2, 1, 7]), ("sequence", [1, 7, 1, 7]):
        assert_allclose(risk(tokens, 0.6, per=per), risk(np.float32(examples), 0.6), rtol=1e-6)


@pytest.mark.parametrize(("n", "count"), [(50, 4), (1_000_000, 4), (30_000, 3000)])
def test_group_means_against_bincount(n, count):
    rng = np.random.default_rng(0)
    losses, groups = np.float32(5 + rng.lognormal(size=n)), rng.integers(count - 1, size=n)
    weights = rng.choice(np.float32([0, 0.1, 0.37]), n)
    means, sizes = rj.group_means(np.where(weights, losses, np.nan), groups, count, weights=weights)
    expected = np.bincount(groups, weights, count)
    assert_allclose(sizes, expected, rtol=1e-5)
    with np.errstate(invalid="ignore"):
        assert_allclose(means, np.bincount(groups, weights * losses, count) / expected, rtol=1e-5)


def test_dro_over_groups_ignores_an_absent_one():
    def risk(losses):
        means, sizes = rj.group_means(losses, [0, 0, 0, 1, 3, 3], num_groups=4)
        return rj.kl_dro(means, 0.1, weights=sizes)

    value, gradient = jax.value_and_grad(risk)(jnp.array([0.0, 1, 2, 7, 3, 3]))
    assert_allclose([value, gradient.sum()], [3.689930121, 1], rtol=2e-6)


def test_groups_of_tokens_sequences_and_rows():
    tokens, groups = np.float32([[0, 2], [4, 9], [6, 6]]), [1, 1, 0]
    by = {"where": tokens < 9, "num_groups": 2}
    assert_array_equal(rj.group_means(tokens, groups, per="token", **by), [[6, 2], [2, 3]])
    assert_array_equal(rj.group_means(tokens, groups, per="sequence", **by), [[6, 2.5], [1, 2]])
    assert_array_equal(rj.group_means(tokens, groups, axis=0, **by)[0], [[6, 2], [6, 2]])
    with pytest.raises(ValueError, match="each sequence one group"):
        rj.group_means(tokens, np.zeros((3, 2), int), per="sequence", **by)


@pytest.mark.parametrize("bad", [-1, 2, 0.5])
def test_a_group_out_of_range_is_an_error_or_nan_unless_masked(bad):
    groups = np.array([0, 1, 1, bad])
    with pytest.raises(ValueError, match="Number the groups from 0"):
        rj.group_means(X, groups, 2)
    assert np.isnan(jax.jit(rj.group_means, static_argnums=2)(X, groups, 2)).all()
    assert_array_equal(rj.group_means(X, groups, 2, where=X < 7)[0], [0, 1.5])


def test_names_of_groups_are_told_how():
    with pytest.raises(TypeError, match="return_inverse"):
        rj.group_means(X, ["a", "b", "a", "b"], 2)
