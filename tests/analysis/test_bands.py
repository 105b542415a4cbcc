import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import ratejax as rj
from ratejax.analysis import influence, intervals
from ratejax.analysis.held_out import held_out

pytestmark = pytest.mark.optimized
N = 400
ROWS, DOCUMENTS = np.arange(N), np.arange(N) // 10
LOSSES, FRESH = np.float32(np.random.default_rng(0).exponential(size=(2, N)))


def mean(losses, _):
    """No curve of the library, so it is resampled."""
    return losses.mean()


def width(curve, losses, point=0.0, **options):
    band = rj.bootstrap(curve, losses, point, **options)
    return float(band.high - band.low)


def exact(losses, weights, s, upper):
    """`kl_dro` or the inverse rate in float64, by SciPy."""
    p, x = weights / weights.sum(), losses if upper else -losses

    def dual(log_lam):
        return (special.logsumexp(np.exp(log_lam) * x, b=p) + s) / np.exp(log_lam)

    worst = optimize.minimize_scalar(dual, (-3, 1), tol=1e-12).fun
    return worst if upper else worst + p @ losses


def test_the_influence_of_each_example():
    pool = held_out(np.array([0.0, 1, 2, 7]), np.arange(4)).pool()
    effects = influence.curve(pool, np.array([0.1]), False).influence.effects[0]
    assert_allclose(effects * 3 / 0.75**0.5, [-0.1956944, -0.5278469, -0.6124155, 1.3359568], 1e-3)


@pytest.mark.parametrize("upper", [False, True])
def test_effects_are_the_jackknife_s_for_unequal_groups(upper):
    losses, groups = np.sqrt(np.float64(LOSSES)), (40 * (ROWS / N) ** 1.3).astype(int)
    curve = influence.curve(held_out(losses, groups).pool(), np.array([0.1]), upper)
    whole = exact(losses, np.ones(N), 0.1, upper)
    without = np.array([exact(losses, 1.0 * (groups != g), 0.1, upper) for g in range(40)])
    assert_allclose(curve.estimate, whole, 1e-7)
    effects = (whole - without) * (39 / 40) ** 0.5
    assert_allclose(curve.influence.effects[0], effects, atol=0.1 * np.abs(effects).max())


def test_the_band_of_a_mean_is_student_s_on_the_groups():
    losses = np.float32(stats.norm.ppf((np.arange(40) + 0.5) / 40))[DOCUMENTS] + ROWS % 10 / 100
    expected = np.diff(stats.ttest_1samp(losses.reshape(40, 10).mean(1), 0).confidence_interval())
    expected *= 1 + intervals.unseen_groups(1, 40)
    assert_allclose(width(rj.kl_dro, losses, groups=DOCUMENTS), expected, 0.02)
    assert_allclose(width(mean, losses, groups=DOCUMENTS), expected, 0.08)
    assert width(rj.kl_dro, losses, groups=ROWS) < 0.35 * expected
    assert width(rj.kl_dro, losses) > expected  # they are sorted, too


@pytest.mark.parametrize("curve", [mean, rj.kl_dro])
def test_band_widths_match_the_standard_error_of_a_mean(curve):
    def half_width(losses, **options):
        return width(curve, losses, groups=ROWS, **options) / 2 / 1.96 * np.sqrt(N)

    other = LOSSES + FRESH / 3
    assert_allclose(half_width(LOSSES), LOSSES.std(), 0.1)
    assert_allclose(half_width(other, minus=LOSSES, paired=True), FRESH.std() / 3, 0.1)
    unpaired = half_width(other, minus=LOSSES, paired=False)
    assert_allclose(unpaired, np.hypot(other.std(), LOSSES.std()), 0.1)


@pytest.mark.parametrize("groups", [ROWS, None])
def test_bands_cover_the_exponential_distribution_s_inverse_rate(groups):
    a, samples = np.float32([0.3, 0.5]), np.random.default_rng(1).exponential(size=(150, N))
    bands = [rj.bootstrap(rj.inverse_rate, x, -a - np.log1p(-a), groups=groups) for x in samples]
    covered = np.mean([(x.low <= a) & (a <= x.high) for x in bands], axis=0)
    assert_allclose(covered, 0.95, atol=3 * np.sqrt(0.95 * 0.05 / len(samples)))


def test_the_cumulant_and_the_rate_have_the_inverse_rate_s_band():
    """At one tilt, dJ = λ·da and dI = -λ·da."""
    found = rj.tilt(LOSSES, s=0.3)
    inverse, cgf, rate = (
        rj.bootstrap(curve, LOSSES, point, groups=ROWS)
        for curve, point in ((rj.inverse_rate, 0.3), (rj.cgf, found.lam), (rj.rate, found.a))
    )
    reach = found.lam * (np.array(inverse[1:]) - inverse.estimate)
    assert_allclose(np.array(cgf[1:]) - cgf.estimate, reach, 1e-3)
    assert_allclose(np.array(rate[1:]) - rate.estimate, -reach[::-1], 1e-3)


@pytest.mark.parametrize(
    ("curve", "losses", "point", "groups", "reason"),
    [
        (rj.inverse_rate, np.exp(2 * LOSSES), 0.001, ROWS, "tail is heavy"),
        (mean, np.exp(3 * LOSSES), 0.0, ROWS, "tail is heavy"),
        (rj.inverse_rate, LOSSES, 4.0, ROWS, "near saturation"),
        (rj.rate, LOSSES, 9.0, ROWS, "near saturation"),
        (rj.kl_dro, np.float32(ROWS % 2), 0.68, ROWS, "near saturation"),
        (rj.kl_dro, 0 * LOSSES, 0.0, ROWS, "nothing varies"),
        (mean, 0 * LOSSES, 0.0, ROWS, "nothing varies"),
        (rj.kl_dro, LOSSES, 0.0, ROWS // 100, "8 or more groups"),
        (mean, LOSSES, 0.0, np.minimum(ROWS, 20), "8 or more groups"),
        (rj.kl_dro, np.where(ROWS == 3, np.nan, LOSSES), 0.0, None, "not finite"),
    ],
)
def test_no_band_where_none_can_be_trusted(curve, losses, point, groups, reason):
    _, low, high = band = rj.bootstrap(curve, losses, point, groups=groups)
    assert np.isnan([low, high]).all()
    assert reason in band.reason


@pytest.mark.parametrize("curve", [mean, rj.kl_dro])
def test_jit_and_vmap_give_the_eager_band(curve):
    def band(losses, groups):
        return rj.bootstrap(curve, losses, 0.05, groups=groups, resamples=100)

    both = jax.jit(jax.vmap(band, (0, None)))(jnp.stack([LOSSES, 0 * FRESH]), DOCUMENTS)
    assert_allclose(np.array(both)[:, 0], band(LOSSES, DOCUMENTS), 1e-3)
    assert [bool(x) for x in both.reason] == [False, True]


def test_losses_may_be_constants_of_a_jitted_function():
    def band(key):
        return rj.bootstrap(rj.inverse_rate, LOSSES, 0.3, key=key, groups=DOCUMENTS)

    assert_allclose(jax.jit(band)(jax.random.key(0)), band(None), 1e-5)


def test_every_form_of_the_same_groups_gives_one_band():
    def band(losses, **options):
        return np.array(rj.bootstrap(rj.inverse_rate, losses, 0.3, **options))

    expected, rows = band(LOSSES, groups=DOCUMENTS), LOSSES.reshape(40, 10)
    padded = np.ma.masked_invalid(np.pad(rows, ((0, 0), (0, 3)), constant_values=np.nan))
    order = np.random.default_rng(0).permutation(N)
    assert_allclose(band(padded), expected, 1e-5)
    assert_allclose(
        band(LOSSES[order], groups=[f"doc {x}" for x in DOCUMENTS[order]]), expected, 1e-4
    )
    assert_allclose(band(1e8 + np.float64(LOSSES), groups=DOCUMENTS), expected, 1e-5)
    assert_allclose(band(rj.sketch(rows)), expected, 1e-3)


def test_a_common_offset_takes_no_digits_from_a_difference():
    first, second = 1e8 + np.float64([LOSSES, FRESH])
    band = rj.bootstrap(rj.kl_dro, first, 0.0, minus=second, paired=True)
    assert_allclose(band.estimate, np.mean(first - second), 1e-4)


def test_many_sorted_groups_share_units_and_keep_their_variance():
    losses = np.sort(np.random.default_rng(0).random(30_000))
    found = influence.tilted(held_out(losses, np.arange(30_000)).pool(), np.zeros(1), False)
    assert_allclose(found.influence.spread.variance, 1 / 12 / 30_000, 0.08)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"minus": FRESH}, TypeError, "pass paired=True"),
        ({"minus": FRESH[1:], "paired": True}, ValueError, "one size"),
        ({"minus": FRESH[1:], "groups": ROWS}, ValueError, r"groups=\(ids, other_ids\)"),
        ({"minus": FRESH, "paired": True, "groups": (ROWS, DOCUMENTS)}, ValueError, "same groups"),
        ({"groups": np.where(ROWS == 1, np.nan, ROWS)}, ValueError, "no id"),
        ({"curve": mean, "resamples": 10}, ValueError, "40 or more resamples"),
        ({"curve": mean, "losses": 1e9 + np.float64(LOSSES)}, ValueError, "Subtract a constant"),
        ({"level": 95}, ValueError, "between 0 and 1"),
        ({"points": -1.0}, ValueError, "`s` must be at least 0"),
        ({"losses": np.ones((3, 4))}, ValueError, "one model's losses"),
        ({"losses": rj.Sketch.empty()}, ValueError, "random groups"),
    ],
)
def test_bad_bootstraps(options, error, message):
    with pytest.raises(error, match=message):
        rj.bootstrap(**({"curve": rj.inverse_rate, "losses": LOSSES, "points": 0.1} | options))
