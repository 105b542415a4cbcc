import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import rel_entr

import ratejax as rj

pytestmark = pytest.mark.optimized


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


def test_a_large_offset_in_float64_changes_no_smoothness():
    coin, rare = np.float64(two_point(1, 0.5)), np.float64(two_point(10, 0.01))
    assert_allclose(rj.smoothness(1e9 + coin, 1e9 + rare).beta, 0.1, 1e-3)
