import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratejax as rj


def test_known_values():
    narrow = rj.log_loss(jnp.array([8, 0, 0], jnp.bfloat16), 0)
    assert narrow.dtype == np.float32
    assert_allclose(narrow, 6.707e-4, rtol=1e-4)
    assert_allclose(rj.log_loss([40, 0], 0), 4.248e-18, rtol=1e-4)
    assert rj.log_loss([-np.inf, 0], 1) == 0
    assert rj.log_loss([-np.inf, 0], 0) == np.inf
    assert np.isnan(rj.log_loss([np.nan, 0], 0))
    assert np.isnan(rj.log_loss([np.nan, 0], 1))


def test_values_and_gradients_against_mpmath():
    rng = np.random.default_rng(0)
    logits, labels = np.float32(15 * rng.normal(size=(60, 3))), rng.integers(3, size=60)
    gradients = jax.grad(lambda z: rj.log_loss(z, labels).sum())(logits)
    with mp.workdps(80):
        for z, label, loss, gradient in zip(
            logits, labels, rj.log_loss(logits, labels), gradients, strict=True
        ):
            exps = [mp.exp(float(x)) for x in z]
            probs = [x / mp.fsum(exps) for x in exps]
            assert_allclose(loss, float(-mp.log(probs[label])), rtol=1e-5)
            expected = [float(p - int(k == label)) for k, p in enumerate(probs)]
            assert_allclose(gradient, expected, rtol=1e-5, atol=1e-37)


def test_derivatives_at_ties_and_excluded_classes():
    logits, p = jnp.array([1.0, 1.0, -jnp.inf]), np.array([0.5, 0.5, 0])
    assert_allclose(jax.grad(rj.log_loss)(logits, 1), p - [0, 1, 0])
    assert_allclose(jax.hessian(rj.log_loss)(logits, 1), np.diag(p) - np.outer(p, p))


def test_padding_is_ignored():
    logits, labels = jnp.array([[0.0, 0.0], [jnp.nan, 1.0]]), np.array([1, -100])
    value, gradient = jax.value_and_grad(lambda z: rj.log_loss(z, labels, where=labels >= 0).sum())(
        logits
    )
    assert_allclose(value, np.log(2), rtol=1e-6)
    assert_array_equal(gradient[1], 0)


@pytest.mark.parametrize("labels", [np.zeros((4, 2), int), np.zeros(3, int), np.full(4, 0.5)])
def test_labels_that_do_not_fit(labels):
    with pytest.raises((TypeError, ValueError), match="labels"):
        rj.log_loss(np.zeros((4, 3)), labels)
