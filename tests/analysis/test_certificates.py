"""Certificates against closed forms, exact arithmetic and simulation. None may err downward."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import ratejax as rj
from ratejax.analysis.gaffke import as_points
from ratejax.analysis.grouping import upward_means
from ratejax.analysis.shifts import pilot_of
from ratejax.analysis.tallies import tally

X = np.float32([0, 1, 2, 7])
KEY = jax.random.key(0)
SHORT, LONG = 100, 2**14  # every sample is padded to one of these, to share compilations


def certify(losses, **settings):
    losses = np.asarray(losses)
    size = SHORT if len(losses) <= SHORT else LONG
    where = np.arange(size) < len(losses)
    losses = np.pad(losses, (0, size - len(losses)))
    return rj.certify(losses, where=where, **settings)


def assert_just_above(found, right, slack=1e-5, size=None):
    excess = float(found) - float(right)
    assert 0 <= excess <= slack * (size or abs(right)), (float(found), right)


def exact_bound(losses, upper, delta):
    """Gaffke's bound from the B-spline's closed form, with ties parted by 1e-30."""
    with mp.workdps(40 * len(losses) + 60):
        z = [mp.mpf(float(x)) + i * mp.mpf(10) ** -30 for i, x in enumerate([*losses, upper])]
        gaps = [mp.fprod(x - y for y in z if y != x) for x in z]
        low, high = min(z), max(z)
        for _ in range(60):
            t = (low + high) / 2
            terms = ((x - t) ** len(losses) / gap for x, gap in zip(z, gaps, strict=True) if x > t)
            low, high = (t, high) if mp.fsum(terms) > delta else (low, t)
        return min(float(low), upper)


def inverted_bound(losses, upper, delta):
    """Gaffke's bound of many losses, by Imhof's integral along the imaginary axis."""
    z, counts = np.unique(np.append(np.float64(losses), upper), return_counts=True)

    def tail(t):
        y = (z - t) / np.sqrt(counts @ (z - t) ** 2)

        def integrand(u):
            return (
                np.sin(counts @ np.arctan(u * y)) * np.exp(-counts @ np.log1p((u * y) ** 2) / 2) / u
            )

        return 0.5 + integrate.quad(integrand, 0, 200, epsabs=1e-12, limit=500)[0] / np.pi

    mean = np.average(z, weights=counts)
    error = np.sqrt(counts @ (z - mean) ** 2) / len(losses)
    return optimize.brentq(lambda t: tail(t) - delta, mean, mean + 12 * error, xtol=1e-11)


def coin_shift(p, s):
    def excess(q):
        return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - s

    return 1 if excess(1) <= 0 else optimize.brentq(excess, p, 1, xtol=1e-15)


@pytest.mark.parametrize(
    ("losses", "settings", "right"),
    [
        (np.arange(100) < 7, {}, 0.127458015583),
        (np.zeros(100, bool), {}, 0.029513049607),
        (X, {"upper": 10}, 6.776226052),
        (X, {"upper": 10, "delta": 0.2}, 5.379908403),
        (np.arange(100) < 7, {"s": 0.1}, 0.297601988),
        (np.zeros(500, bool), {"s": 0.05}, 0.043718736),
        (np.arange(100) < 7, {"share": 0.5}, 2 * 0.127458015583),
        (np.arange(100) < 7, {"share": 0.1}, 1),
    ],
)
@pytest.mark.optimized
def test_right_values(losses, settings, right):
    assert_just_above(certify(losses, **settings).bound, right)


@pytest.mark.optimized
def test_negated_losses_give_a_lower_bound():
    assert_just_above(certify(-X, upper=0).bound, -0.616520065)


@pytest.mark.parametrize("delta", [0.5, 0.05, 1e-6, 1e-60])
@pytest.mark.optimized
def test_errors_give_clopper_and_pearsons_bound(delta):
    for n, wrong in (1, 0), (2, 1), (10, 0), (10, 9), (100, 1), (100, 50), (100, 99):
        errors, right = np.arange(n) < wrong, stats.beta.isf(delta, wrong + 1, n - wrong)
        assert_just_above(certify(errors, delta=delta).bound, right, 2e-5)
        assert_just_above(certify(np.float32(errors), upper=1, delta=delta).bound, right, 2e-5)
        for s in 0, 1e-9, 0.3, np.inf:
            shifted = certify(errors, delta=delta, s=s).bound
            assert_just_above(shifted, coin_shift(right, s) if right < 1 else 1, 2e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.optimized
def test_it_is_just_above_the_exact_bound(seed):
    rng = np.random.default_rng(seed)
    scale, offset = 10.0 ** rng.integers(-12, 12), rng.choice([0, -3, 1000])
    shares = rng.random(rng.integers(1, 12)) ** rng.choice([0.02, 1, 30])
    losses, upper = scale * (offset + np.round(shares, rng.choice([1, 12]))), scale * (offset + 1)
    for delta in 0.99, 0.3, 0.01, 1e-12:
        found = certify(losses, upper=upper, delta=delta).bound
        right = scale * exact_bound(losses / scale, upper / scale, delta)
        assert_just_above(found, right, 1e-3 if delta > 0.5 else 1e-5, scale * (1 + abs(offset)))


def test_it_is_the_quantile_of_a_random_mean():
    rng = np.random.default_rng(0)
    losses = np.minimum(rng.lognormal(size=100), 10)
    means = rng.dirichlet(np.ones(101), 40_000) @ np.append(losses, 10)
    assert np.mean(means > certify(losses, upper=10).bound) == pytest.approx(0.05, abs=0.004)


LONG_SAMPLES = {
    "skewed": lambda rng: np.minimum(rng.lognormal(-1, 1.5, 3000), 10),
    "near the end": lambda rng: 10 - rng.lognormal(-1, 1, 3000),
    "narrow, with outliers": lambda rng: np.append(rng.normal(1, 0.3, 3000), [9.99, 9.9, -20]),
    "ties": lambda rng: rng.integers(0, 11, LONG),
}


@pytest.mark.optimized
def test_equal_counts_do_not_drift_as_they_are_compressed():
    losses = np.float32(np.repeat([-0.9, 0.1], [300, 2700]))
    _, offsets, counts = map(np.float64, jax.jit(as_points)(losses, np.ones_like(losses)))
    np.testing.assert_allclose([counts @ (offsets < 0), counts.sum()], [300, 3000], rtol=1.2e-7)


@pytest.mark.parametrize("name", LONG_SAMPLES)
@pytest.mark.optimized
def test_compression_does_not_lower_it(name):
    losses = np.float32(LONG_SAMPLES[name](np.random.default_rng(0)))
    for delta in 0.05, 1e-4:
        right = inverted_bound(losses, 10, delta)
        assert_just_above(certify(losses, upper=10, delta=delta).bound, right)


def test_float64_is_exact_to_its_own_rounding():
    with jax.enable_x64():
        found = rj.certify(np.float64(X), upper=10).bound
        assert_just_above(found, exact_bound(X, 10, 0.05), 1e-10)


@pytest.mark.parametrize("n", [1, 100, 5000])
def test_losses_at_an_end(n):
    assert certify(np.full(n, 10.0), upper=10).bound == 10
    right = -2 + 12 * (1 - 0.05 ** (1 / n))
    assert_just_above(certify(np.full(n, -2.0), upper=10).bound, right)


@pytest.mark.parametrize("risk", [{}, {"s": 0.1}, {"share": 0.5}])
def test_edges(risk):
    def bound(losses, **settings):
        return certify(np.float32(losses), upper=10, key=KEY, **risk, **settings).bound

    assert bound([]) == bound([10] * 50) == bound(X, delta=1e-300) == 10
    assert 9.5 <= bound([0]) <= 10
    assert bound([0] * 100) < 2
    assert np.isnan([bound([*X, np.nan]), bound([*X, -np.inf])]).all()


def test_narrowing_cannot_lower_the_upper_end():
    assert 0.7 <= float(certify(np.full(3, 0.7), upper=0.7).bound) < 0.7 + 1e-7
    for dtype in np.float32, jnp.bfloat16:
        clipped = jnp.minimum(jnp.ones(SHORT, dtype), 0.1)
        assert rj.certify(clipped, upper=0.1).bound == np.float32(clipped[0])


def test_masked_losses_are_ignored():
    losses, where = np.resize(np.float32([*X, np.nan, np.inf, 99]), SHORT), np.arange(SHORT) < 4
    found = rj.certify(losses, upper=10, where=where)
    assert (found.bound, found.mean, found.n) == (certify(X, upper=10).bound, 2.5, 4)
    assert rj.certify(np.ma.masked_array(losses, ~where), upper=10).bound == found.bound
    assert (
        rj.certify(np.where(where, np.float64(losses), 1e300), upper=10, where=where).bound
        == found.bound
    )
    errors = np.ma.masked_array(np.arange(SHORT) >= 10, np.arange(SHORT) >= 10)
    assert_just_above(rj.certify(errors).bound, 1 - 0.05**0.1)


def test_traced_mistakes_are_nan():
    @jax.jit
    def bound(losses, upper, delta, share):
        return rj.certify(losses, upper=upper, delta=delta, share=share, key=KEY).bound

    assert bound(X, 10.0, 0.05, 0.5) <= 10
    for settings in (6, 0.05, 0.5), (np.inf, 0.05, 0.5), (10, 0, 0.5), (10, 1, 0.5), (10, 0.05, 0):
        assert np.isnan(bound(X, *map(float, settings)))


@pytest.mark.parametrize(
    ("losses", "settings", "error", "message"),
    [
        (X, {}, TypeError, "upper end"),
        (np.int32([0, 1]), {}, TypeError, "pass booleans"),
        (X, {"upper": 5}, ValueError, "7.0 is above upper=5"),
        ([10 + 1e-12], {"upper": 10}, ValueError, "above upper"),
        ([1, np.inf], {"upper": 10}, ValueError, "above upper"),
        (X, {"upper": 5, "where": X > 0}, ValueError, "above upper"),
        (X, {"upper": np.inf}, ValueError, "finite end"),
        (X > 1, {"upper": 0.5}, ValueError, "Booleans"),
        (X, {"upper": 10, "delta": 0}, ValueError, "chance of failure"),
        (X, {"upper": 10, "delta": 95}, ValueError, "chance of failure"),
        (X, {"upper": 10, "s": 0.1}, TypeError, "key="),
        (X > 1, {"s": 0.1, "groups": X}, TypeError, "key="),
        (X > 1, {"s": -1}, ValueError, "KL"),
        (X > 1, {"s": [0.1, 0.2]}, ValueError, "vmap"),
        (X > 1, {"share": 10}, ValueError, "0.1"),
        (X > 1, {"s": 0.1, "share": 0.1}, TypeError, "not both"),
        (X > 1, {"groups": [0, 1]}, ValueError, "`groups` has shape"),
        (X > 1, {"groups": ["a", "b", None, "a"]}, ValueError, "no id"),
        (X > 1, {"groups": [0, 1, np.nan, 1]}, ValueError, "no id"),
        (X[:, None], {"upper": 10}, ValueError, "column"),
        (2.5, {"upper": 10}, ValueError, "scalar"),
        ([], {"upper": 10}, ValueError, "no examples"),
        (rj.Sketch.empty(), {"upper": 10}, TypeError, "downward"),
    ],
)
def test_mistakes_are_refused(losses, settings, error, message):
    with pytest.raises(error, match=message):
        rj.certify(losses, **settings)


def true_risk(values, probs, s=None, share=None):
    if share:
        return min(eta + probs @ np.maximum(values - eta, 0) / share for eta in values)
    if s:
        lam = np.geomspace(1e-3, 30, 4000)
        return np.min((s + special.logsumexp(lam[:, None] * values, 1, probs)) / lam)
    return probs @ values


@pytest.mark.parametrize(("risk", "excess"), [({}, 0.6), ({"s": 0.1}, 1.1), ({"share": 0.5}, 1.2)])
def test_coverage_and_power(risk, excess):
    rng, trials = np.random.default_rng(0), 300
    for values, probs in ([0, 0.1, 10], [0.5, 0.47, 0.03]), ([1, 2, 4, 9], [0.4, 0.3, 0.2, 0.1]):
        truth = true_risk(np.array(values), np.array(probs), **risk)
        samples = np.float32(rng.choice(values, (trials, SHORT), p=probs))
        pairs = zip(samples, jax.random.split(KEY, trials), strict=True)
        bounds = np.array([certify(x, upper=10, key=key, **risk).bound for x, key in pairs])
        assert np.sum(bounds < truth) <= stats.binom.isf(0.001, trials, 0.05)
        assert bounds.mean() - truth < excess


def test_the_tenth_that_tunes_a_bound_does_not_certify_it():
    # Of losses that are all 0, the best bound is a coin's.
    zeros, rest = np.zeros(SHORT, np.float32), SHORT - pilot_of(KEY, np.ones(SHORT, bool)).sum()
    rate = 1 - 0.05 ** (1 / int(rest))
    assert 80 <= rest < 97
    assert_just_above(certify(zeros, upper=1, share=0.5, key=KEY).bound, rate / 0.5)
    assert_just_above(certify(zeros, upper=1, s=0.1, key=KEY).bound, coin_shift(rate, 0.1), 0.1)


def test_the_key_alone_decides_the_split():
    losses = np.float32(np.random.default_rng(0).beta(1, 5, SHORT))
    first, again, other = (
        certify(losses, upper=1, s=0.1, key=key).bound for key in (KEY, KEY, jax.random.key(1))
    )
    assert first == again != other
    padded = rj.certify(
        np.resize(losses, LONG), where=np.arange(LONG) < SHORT, upper=1, s=0.1, key=KEY
    )
    assert float(padded.bound) == pytest.approx(float(first), rel=1e-4)


def test_the_group_is_the_unit():
    losses, members = np.float32([0, 0, 0, 0.5, 1.5, 2, 7, 99]), np.array([0, 0, 0, 1, 1, 2, 3, 4])
    names = np.array(["b", "a", "d", "c", None], object)
    for groups in members, 2**60 + members, members / 7, names[members], list("aaabbcde"):
        found = rj.certify(losses, upper=10, groups=groups, where=losses < 99)
        assert_just_above(found.bound, 6.776226052)
    assert (found.n, found.unit) == (4, "group")
    assert "group's mean" in str(found)
    assert "groups are independent" in found.assumptions[0]


def test_groups_restore_the_coverage_of_dependent_errors():
    groups = np.arange(SHORT) // 10
    errors = (np.random.default_rng(0).random((200, 10)) < 0.3)[:, groups]
    assert np.mean([certify(x).bound < 0.3 for x in errors]) > 0.2
    found = jax.jit(jax.vmap(lambda x, ids: rj.certify(x, groups=ids), (0, None)))(
        errors, -7 * groups
    )
    wrong = errors.sum(1) // 10
    np.testing.assert_allclose(found.bound, stats.beta.isf(0.05, wrong + 1, 10 - wrong), rtol=2e-5)
    assert np.mean(found.bound < 0.3) <= 0.05
    assert (found.risk, found.unit, found.errors) == ("mean", "group", True)


@pytest.mark.optimized
def test_the_mean_of_a_long_group_does_not_drift():
    losses = np.float32(np.repeat([0.1, -0.7, 0.3, 1e-9], 2**16))
    ranks = np.repeat(np.int32([0, 1, 1, 2]), 2**16)
    means, _ = jax.jit(upward_means, static_argnums=3)(losses, losses < 1, ranks, 3)
    a, b, c, d = (Fraction(float(x)) for x in losses[:: 2**16])
    for found, right in zip(means, (a, (b + c) / 2, d), strict=True):
        assert_just_above(found, right, 2e-6)


def test_each_row_has_its_bound():
    found = rj.certify(np.stack([X, X / 2], axis=1), upper=10, axis=0)
    for bound, losses in zip(found.bound, (X, X / 2), strict=True):
        assert_just_above(bound, exact_bound(losses, 10, 0.05))


def test_a_tally_errs_upward_in_any_order():
    losses = np.float32(np.minimum(np.random.default_rng(0).lognormal(size=3000) - 1, 9.9))
    total = None
    for chunk in [losses[:0], *np.split(losses, 3)]:
        total = tally(chunk, total)
    np.testing.assert_equal(tuple(total), tuple(tally(losses[::-1])))
    moved = np.repeat(*total) - np.sort(losses)
    assert np.all((moved >= 0) & (moved <= 1.3e-4 * abs(np.sort(losses))))
    assert_just_above(rj.certify(total, upper=9.9).bound, inverted_bound(losses, 9.9, 0.05), 2e-4)
    with pytest.raises(ValueError, match="above upper"):
        rj.certify(total, upper=9.8)
    assert np.isnan(rj.certify(tally([1.0], tally([np.nan])), upper=10).bound)


def test_a_tally_counts_billions():
    total = tally(np.float32([0, 1]))._replace(counts=np.array([93, 7]) * 10**8)
    assert_just_above(rj.certify(total, upper=1).bound, stats.beta.isf(0.05, 7e8 + 1, 93e8))
    assert_just_above(rj.certify(total, upper=1, s=0.1, key=KEY).bound, coin_shift(0.07, 0.1), 1e-4)
