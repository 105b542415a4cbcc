import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

import ratejax as rj


def test_known_values():
    narrow = rj.log_loss(jnp.array([8, 0, 0], jnp.bfloat16), 0)
    assert narrow.dtype == np.float32
    assert_allclose(narrow, 6.707e-4, rtol=1e-4)
    assert_allclose(rj.log_loss([40, 0], 0), 4.248e-18, rtol=1e-4)
    assert rj.log_loss([-np.inf, 0], 1) == 0
    assert rj.log_loss([-np.inf, 0], 0) == np.inf
    assert_array_equal(rj.log_loss([[np.inf], [np.inf]], [1, 0]), [0, np.inf])
    assert np.isnan(rj.log_loss([-np.inf, -np.inf], 0))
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


def test_soft_labels():
    assert_allclose(rj.log_loss([2, 0, -1], [0.7, 0.3, 0]), 0.769846020, rtol=1e-6)
    assert_allclose(rj.log_loss([40, 0], [1.0, 0.0]), 4.248e-18, rtol=1e-4)
    assert rj.log_loss([0, -np.inf], [0.5, 0.5]) == np.inf
    logits, labels = np.float32([2, 0, -1, -np.inf]), np.float32([0.3, 0.7, 0, 0])
    run = jax.jit(jax.value_and_grad(rj.log_loss, (0, 1)))
    value, (by_logits, by_labels) = run(logits, labels)
    assert_allclose(value, -labels[:3] @ log_softmax(logits[:3]), rtol=1e-6)
    assert_allclose(by_logits, softmax(logits) - labels, rtol=1e-6)
    assert_allclose(by_labels[:3], -log_softmax(logits[:3]), rtol=1e-6)
    p = softmax(logits)
    assert_allclose(jax.hessian(rj.log_loss)(logits, labels), np.diag(p) - np.outer(p, p), 1e-5)
    for bad in 2 * labels, np.float32([1.5, -0.5, 0, 0]):
        assert np.isnan(run(logits, bad)[0])


def test_masked_soft_labels_are_ignored():
    logits, labels = np.float32([[0, 0], [np.nan, 1]]), np.float32([[0.5, 0.5], [np.nan, 0]])
    value, gradient = jax.value_and_grad(lambda z: rj.log_loss(z, labels, where=[1, 0]).sum())(
        logits
    )
    assert_allclose([value, *gradient.ravel()], [np.log(2), 0, 0, 0, 0], rtol=1e-6)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_gradient_takes_no_more_memory_than_optax(dtype):
    def memory(loss):
        shapes = jax.ShapeDtypeStruct((1024, 50_257), dtype), jax.ShapeDtypeStruct((1024,), "int32")
        step = jax.jit(jax.value_and_grad(lambda *x: loss(*x).mean())).lower(*shapes)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert memory(rj.log_loss) <= memory(optax.softmax_cross_entropy_with_integer_labels)
