import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import X
from scipy.special import rel_entr
from scipy.stats import binom

import ratejax as rj

RNG = np.random.default_rng(0)


def test_chernoff_bound_of_a_coin_is_its_kl_and_lies_above_the_binomial_tail():
    heads = np.arange(1, 10)
    bound = rj.chernoff_bound([0, 0, 0, 1], 0.25 - heads / 40, 40)
    kl = rel_entr(heads / 40, 0.25) + rel_entr(1 - heads / 40, 0.75)
    assert_allclose(bound, np.exp(-40 * kl), 1e-4)
    assert (binom.cdf(heads, 40, 0.25) < bound).all()


def test_resolution_counts_ties():
    assert_allclose(rj.resolution([1, 1, 1, 5]), [np.log(4 / 3), 1], 1e-6)


@pytest.mark.parametrize("tail", ["lower", "upper"])
def test_effective_size_is_that_of_the_tilt(tail):
    losses, s = np.float32(2 + RNG.lognormal(size=300)), np.float32([0, 0.1, 3, 9])
    q = (1 - np.float64(rj.implicit_weights(losses, s=s, tail=tail))) / 300
    assert_allclose(rj.effective_size(losses, s, tail=tail), 1 / np.sum(q**2, axis=1), 1e-3)


MASKED = np.ma.masked_array(1e8 + np.array([0, 1, 2, 7, -100.0]), [0, 0, 0, 0, 1])


def test_effective_size_and_selection_gap_read_masks_and_wide_floats():
    assert_allclose(rj.effective_size(MASKED, 0.1), rj.effective_size(X, 0.1), 1e-5)
    assert_allclose(rj.selection_gap(MASKED, 2, delta=0.5), rj.inverse_rate(X, np.log(4) / 4), 1e-3)


def test_selection_gap():
    assert_allclose(rj.selection_gap(X, candidates=20, n=100), 0.872800751, 1e-5)
    with pytest.raises(ValueError, match="`candidates` must be at least 1"):
        rj.selection_gap(X, candidates=0)


def test_the_best_of_equal_coins_owes_less_than_the_gap_to_luck():
    gap = rj.selection_gap(np.float32([0, 0, 0, 1]), candidates=20, n=100)
    chance = 1 - binom.sf(np.ceil(100 * (0.25 - gap)) - 1, 100, 0.25) ** 20
    assert 0.002 < chance < 0.05


def test_examples_needed():
    gaps, zeros = np.array([-1.0, 0, 1, 2]), np.zeros(4)
    assert rj.examples_needed(gaps, zeros) == rj.examples_needed(1e9 + zeros, 1e9 + gaps) == 30
    assert rj.examples_needed(gaps + 2, zeros) == 1
    assert rj.examples_needed(gaps - 0.5, zeros) == rj.examples_needed(zeros, zeros) == np.inf
    # The exact chance that so many tosses of ±1 rank wrongly.
    n = int(rj.examples_needed(np.array([-1.0, 1, 1, 1]), zeros))
    assert 0.002 < binom.cdf(n // 2, n, 0.75) < 0.05
    with pytest.raises(ValueError, match="same examples"):
        rj.examples_needed(gaps, zeros[1:])


def test_pac_chernoff_below_and_past_saturation():
    # (3·log 2 + log(1/δ))/50 = 0.1
    found = rj.pac_chernoff(X, 0.25, parameters=3, n=50, levels=2, delta=8 * np.exp(-5))
    assert_allclose(found[:5], [1.350083879, 0.25, 1.100083879, 0.1, 1.399916121], 1e-5)
    assert not found.saturated
    huge = rj.pac_chernoff(X + 1, 0.25, parameters=7 * 10**10, n=10**13 // 100, levels=2**64)
    assert_allclose(huge[:5], [2.75, 0.25, 2.5, 0.7 * 64 * np.log(2), 1], 1e-5)
    assert huge.saturated


@pytest.mark.parametrize(
    "bad", [{"delta": 0}, {"delta": 2}, {"n": 0}, {"levels": 0.5}, {"parameters": -1}]
)
def test_bad_settings_are_errors_or_nan_when_traced(bad):
    def bound(settings):
        return rj.pac_chernoff(X, 0.0, **settings).bound

    settings = {"parameters": 1, "n": 1, "levels": 2, "delta": 0.5} | bad
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        bound(settings)
    assert np.isnan(JITTED({k: float(x) for k, x in settings.items()}))


JITTED = jax.jit(lambda settings: rj.pac_chernoff(X, 0.0, **settings).bound)


def test_dro_gap():
    assert_allclose(rj.dro_gap(X, 0.1), 3.767850871154 - 2.5 - 1.100083879039, 1e-4)
    assert_allclose(rj.dro_gap(np.float32([0, 1, 6, 7]), 0.1), 0, atol=1e-5)


def test_collecting_from_numpy_batches_of_any_size():
    inputs, targets = RNG.normal(size=(2, 50))
    batches = [
        (inputs[at], targets[at]) for at in (slice(20), slice(0), slice(20, 40), slice(40, 50))
    ]

    def squared(outputs, targets):
        return (outputs - targets) ** 2

    losses = rj.collect_losses(np.tanh, iter(batches), squared)
    assert_allclose(losses, (np.tanh(inputs) - targets) ** 2, 1e-6)
    sketch = rj.collect_sketch(np.tanh, batches, squared)
    assert_allclose(rj.inverse_rate(sketch, 0.5), rj.inverse_rate(losses, 0.5), 1e-4)
    with pytest.raises(ValueError, match="one loss for each"):
        rj.collect_losses(np.tanh, batches, lambda *x: squared(*x).mean())
    with pytest.raises(ValueError, match="used up"):
        rj.collect_losses(np.tanh, [])


def test_probabilities_are_refused_in_small_batches_and_when_rounded():
    sigmoids = np.linspace(0, 1, 48).reshape(6, 8, 1)
    with pytest.raises(ValueError, match="sigmoid"):
        rj.collect_losses(np.asarray, [(x, np.zeros(8, int)) for x in sigmoids])
    with pytest.raises(ValueError, match="are probabilities"):
        rj.log_loss(np.array([[0.33, 0.33, 0.33], [0.67, 0.17, 0.17]]), np.zeros(2, int))


def test_averaging_views_divides_the_noise():
    def view(key):
        return jax.random.normal(key, (20_000,))

    assert rj.augmented_losses(view, jax.random.key(0), 4).var() == pytest.approx(0.25, rel=0.03)
