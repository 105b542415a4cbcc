import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import rel_entr

import ratejax as rj

pytestmark = pytest.mark.optimized
KEY, RNG = jax.random.key(0), np.random.default_rng(0)
N, RESAMPLES = 400, 200
LOSSES, FRESH = np.float32(RNG.exponential(size=(2, N)))


def two_point(high, share):
    return np.float32(high * (np.arange(100) < 100 * share))


def two_point_rate(a, high, share):
    return rel_entr(share - a / high, share) + rel_entr(1 - share + a / high, 1 - share)


def test_beta_is_where_closed_form_rates_cross():
    coin, close = two_point(1, 0.5), two_point(1.8, 0.1)
    crossing = brentq(lambda a: two_point_rate(a, 1, 0.5) - two_point_rate(a, 1.8, 0.1), 0.01, 0.17)
    found = rj.smoothness(coin, close)
    assert_allclose(found[:2], [crossing, two_point_rate(crossing, 1, 0.5)], 1e-3)
    assert not found.throughout
    assert rj.smoothness(close, coin).beta == 0
    assert_allclose(rj.smoothness(coin, 2 * coin), [0.5, np.log(2), True], 1e-6)
    assert rj.smoothness(coin, coin[::-1] + 3).throughout
    assert_allclose(rj.smoothness(0 * coin, coin), [0, 0, True])
    assert np.isnan(rj.smoothness(coin, np.nan * coin).beta)


def test_theorem_4_needs_a_large_enough_beta_and_no_negative_loss():
    """The coin is 0.1-smoother than the rare loss, yet its mean is five times larger."""
    coin, rare = two_point(1, 0.5), two_point(10, 0.01)
    assert_allclose(rj.smoothness(coin, rare).beta, 0.1, 1e-3)
    pac = rj.pac_chernoff(coin, 0.001, parameters=1000, n=1000)
    assert tuple(rj.smoothness_bound(coin, rare, pac)) == (False, np.inf, True)
    assert_allclose(rj.smoothness_bound(coin, 2 * coin, pac), [True, 1.001, True], 1e-6)
    assert not rj.smoothness_bound(coin, 2 * coin - 1, pac).applies


def test_theorem_5_chooses_only_among_interpolators():
    def pac(scale, train_loss):
        return rj.pac_chernoff(two_point(scale, 0.5), train_loss, parameters=1000, n=1000)

    bounds = {"rough": pac(3, 0.001), "smooth": pac(2, 0.009), "untrained": pac(0.1, 0.02)}
    assert rj.smoothest(bounds, 0.01) == "smooth"
    with pytest.raises(ValueError, match="Raise `epsilon`"):
        rj.smoothest(bounds, 1e-4)


@pytest.mark.parametrize("shift", [3, -3])
def test_a_bound_that_the_sample_contradicts_supports_no_theorem(shift):
    losses = two_point(1, 0.5) + shift
    pac = rj.pac_chernoff(losses, 0.001, parameters=1000, n=1000)
    assert not pac.consistent
    assert not rj.smoothness_bound(losses, two_point(2, 0.5), pac).applies
    with pytest.raises(ValueError, match="not `consistent`"):
        rj.smoothest({"shifted": pac}, 0.01)


def compare(first, second, paired, key=KEY):
    return rj.compare(first, second, key=key, paired=paired, resamples=RESAMPLES)


def test_pairing_finds_a_difference_that_chance_hides_without_it():
    assert compare(LOSSES, 1.02 * LOSSES, False) == ("cannot tell", 0, 0)
    smoother, rougher = compare(LOSSES, 1.02 * LOSSES, True), compare(1.02 * LOSSES, LOSSES, True)
    assert (smoother.verdict, rougher.verdict) == ("smoother", "rougher")
    assert smoother[1:] == rougher[1:]
    assert smoother.beta == pytest.approx(float(rj.inverse_rate(LOSSES, smoother.s)), 1e-5)
    assert rj.effective_size(LOSSES, smoother.s) >= 50


def test_a_shift_is_not_a_difference():
    assert compare(LOSSES, LOSSES + 1, True).verdict == "cannot tell"


def test_bands_cover_the_exponential_distribution_s_inverse_rate():
    a, keys = np.float32([0.1, 0.5]), jax.random.split(KEY, 150)
    bands = [
        rj.bootstrap(
            rj.inverse_rate,
            np.float32(RNG.exponential(size=N)),
            -a - np.log1p(-a),
            key=key,
            resamples=RESAMPLES,
        )
        for key in keys
    ]
    covered = np.mean([(x.low <= a) & (a <= x.high) for x in bands], axis=0)
    assert_allclose(covered, 0.95, atol=3 * np.sqrt(0.95 * 0.05 / len(keys)))


def mean(losses, points):
    return rj.tilted_risk(losses, points)


def test_band_widths_match_the_standard_error_of_a_mean():
    def half_width(losses, **options):
        band = rj.bootstrap(mean, losses, 0.0, key=KEY, resamples=2000, **options)
        return (band.high - band.low) / 2 / 1.96 * np.sqrt(N)

    other = LOSSES + FRESH / 3
    assert_allclose(half_width(LOSSES), LOSSES.std(), 0.1)
    assert_allclose(half_width(other, minus=LOSSES, paired=True), FRESH.std() / 3, 0.1)
    assert_allclose(
        half_width(other, minus=LOSSES, paired=False), np.hypot(other.std(), LOSSES.std()), 0.1
    )


def test_an_infinite_rate_gives_an_infinite_band_not_nan():
    band = rj.bootstrap(rj.rate, LOSSES, [0.1, LOSSES.mean(), 9], key=KEY, resamples=RESAMPLES)
    assert np.isinf(band.high).tolist() == [False, True, True]
    assert np.isinf(band.low).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"minus": FRESH}, TypeError, "pass paired=True"),
        ({"minus": FRESH[1:], "paired": True}, ValueError, "one size"),
        ({"resamples": 10}, ValueError, "40 or more resamples"),
        ({"level": 95}, ValueError, "between 0 and 1"),
        ({"points": -1.0}, ValueError, "`s` must be at least 0"),
        ({"losses": np.ones((3, 4))}, ValueError, "one model's losses"),
        ({"losses": rj.Sketch.empty()}, ValueError, "random groups"),
    ],
)
def test_bad_bootstraps(options, error, message):
    with pytest.raises(error, match=message):
        rj.bootstrap(rj.inverse_rate, **({"losses": LOSSES, "points": 0.1, "key": KEY} | options))
