import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import softmax

import ratejax as rj

RANDOM = np.random.default_rng(0)
LOGITS = 2 * RANDOM.normal(size=(400, 6)) + 30
LABELS = (LOGITS + RANDOM.gumbel(size=LOGITS.shape)).argmax(1)


def reference(logits):
    def slope(t):
        return np.mean(np.sum(softmax(logits / t, 1) * logits, 1) - logits[np.arange(400), LABELS])

    return brentq(slope, 0.01, 100, xtol=1e-15, rtol=1e-15)


def test_it_matches_scipy_at_any_scale():
    scaled = np.float32([scale * LOGITS for scale in (0.02, 1, 3, 70)])
    found = jax.vmap(rj.fit_temperature, (0, None))(scaled, LABELS)
    assert_allclose(found, [reference(np.float64(x)) for x in scaled], 1e-5)


def test_float64_and_its_gradient():
    direction = np.random.default_rng(1).normal(size=LOGITS.shape)
    with jax.enable_x64():
        value, gradient = jax.value_and_grad(rj.fit_temperature)(LOGITS, LABELS)
    assert_allclose(value, reference(LOGITS), 1e-12)
    change = reference(LOGITS + 1e-5 * direction) - reference(LOGITS - 1e-5 * direction)
    assert_allclose(np.sum(np.asarray(gradient) * direction), change / 2e-5, 1e-6)


@pytest.mark.parametrize(("labels", "limit"), [(LOGITS.argmax(1), 0.01), (LOGITS.argmin(1), 100)])
def test_without_a_minimum_it_stops_at_its_limit(labels, limit):
    value, gradient = jax.value_and_grad(rj.fit_temperature)(np.float32(LOGITS), labels)
    assert value == pytest.approx(limit)
    assert not np.asarray(gradient).any()


def test_a_ruled_out_class_is_ignored_and_a_bad_loss_shows():
    logits = np.float32(np.c_[LOGITS, np.full(400, -np.inf)])
    assert_allclose(rj.fit_temperature(logits, LABELS), reference(LOGITS), 1e-5)
    assert np.isnan(rj.fit_temperature(logits, np.r_[6, LABELS[1:]]))
    with pytest.raises(ValueError, match="not empty"):
        rj.fit_temperature(logits[:0], LABELS[:0])
    logits[3, 2] = np.nan
    assert np.isnan(rj.fit_temperature(logits, LABELS))
