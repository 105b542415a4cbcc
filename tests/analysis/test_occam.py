import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import ratejax as rj

X = np.float32([0, 1, 2, 7])


def exact_bound(train_loss, parameters, n, levels=16, delta=0.05):
    with mp.workdps(40):
        q, s = mp.mpf(train_loss), (parameters * mp.log(levels) - mp.log(delta)) / n
        low, high = q, mp.mpf(1)
        for _ in range(100):
            p = (low + high) / 2
            kl = sum(a * mp.log(a / b) for a, b in ((q, p), (1 - q, 1 - p)) if a)
            low, high = (low, p) if kl > s else (p, high)
        return low


def test_the_right_value():
    found = float(rj.occam_bound(0.02, parameters=1000, levels=16, n=50_000))
    assert 0.104736725 <= found < 0.104737


@pytest.mark.parametrize("train_loss", [0, 1e-9, 0.02, 0.5, 0.7, 0.999999, 1])
def test_rounding_only_raises_it(train_loss):
    for parameters, n in (0, 1), (0, 1e12), (10, 1e7), (100, 1000), (1e4, 1000):
        found = float(rj.occam_bound(train_loss, parameters=parameters, n=n, levels=16))
        right = float(exact_bound(train_loss, parameters, n))
        assert right <= found <= min(right * (1 + 5e-6), 1)


def test_it_covers_the_best_of_a_class():
    # The worst case: 256 models that only guess, of which the luckiest is kept.
    wrong = np.arange(51)
    bounds = jax.vmap(lambda x: rj.occam_bound(x, parameters=2, levels=16, n=50))(wrong / 50)
    chance = stats.binom.pmf(wrong, 50, 0.5) @ (np.asarray(bounds) < 0.5)
    assert 0.001 < 1 - (1 - chance) ** 256 <= 0.05


def test_its_gradient_is_that_of_the_root():
    gradient = jax.grad(lambda x, p: rj.occam_bound(x, parameters=p, levels=16, n=1000), (0, 1))
    h = 1e-7
    right = [
        (exact_bound(0.1 + a, 50 + b, 1000) - exact_bound(0.1, 50, 1000)) / h
        for a, b in np.eye(2) * h
    ]
    np.testing.assert_allclose(gradient(0.1, 50.0), np.float64(right), rtol=1e-4)
    assert gradient(0.1, 1e6) == gradient(1.0, 50.0) == (0, 0)
    assert np.isfinite(gradient(0.0, 50.0)).all()


def test_a_loss_outside_the_unit_interval_is_refused():
    with pytest.raises(ValueError, match="as a share"):
        rj.occam_bound(2.3, parameters=1, n=10)
    with pytest.raises(ValueError, match="its mean"):
        rj.occam_bound(X > 1, parameters=1, n=10)
    assert np.isnan(jax.jit(lambda x: rj.occam_bound(x, parameters=1, n=10))(2.3))


def test_least_parameters_reads_the_bound_backwards():
    found = rj.least_parameters(X, 1.5, n=50_000, levels=16)
    assert found == pytest.approx((50_000 * 0.080764874045 + np.log(0.05)) / np.log(16), rel=1e-5)
    bound = rj.pac_chernoff(X, 1.5, parameters=found, n=50_000, levels=16).bound
    assert bound == pytest.approx(X.mean(), rel=1e-5)


def test_least_parameters_saturates_at_the_samples_resolution():
    most = (1000 * np.log(4) + np.log(0.05)) / np.log(2**32)
    for train_loss in 0.0, 0.5, 1.0:
        assert rj.least_parameters(X + 1, train_loss, n=1000) == pytest.approx(most, rel=1e-5)
    assert rj.least_parameters(X, 2.49, n=1000) == rj.least_parameters(X, 3.0, n=1000) == 0
    assert np.isnan(rj.least_parameters(X * np.nan, 1.0, n=1000))
