import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from ratejax.models import cpu_convolution, layers

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("images", "kernel", "stride", "padding"),
    [
        ((3, 7, 6, 2), (3, 3, 2, 4), 1, 1),
        ((2, 7, 6, 2), (3, 3, 2, 4), 2, 1),
        ((2, 7, 8, 2), (3, 3, 2, 4), 2, 0),
        ((2, 9, 7, 1), (5, 5, 1, 3), 1, 0),
        ((2, 5, 4, 2), (1, 1, 2, 4), 2, 0),
        ((4, 2, 1, 2), (3, 3, 2, 4), 1, 1),
        ((2, 5, 4, 3), (3, 3, 1, 3), 1, 1),
        ((2, 5, 4, 3), (3, 3, 1, 3), 2, 1),
        ((10, 32, 32, 2), (3, 3, 2, 2), 1, 1),
        ((11, 32, 32, 2), (3, 3, 2, 2), 1, 1),
    ],
)
def test_values_and_gradients_match_the_stock_convolution(images, kernel, stride, padding):
    def results(convolve, x, w):
        y, pull_back = jax.vjp(lambda x, w: convolve(x, w, stride, padding), x, w)
        return y, *pull_back(np.float32(np.random.default_rng(1).normal(size=y.shape)))

    x, w = (np.float32(RNG.normal(size=shape)) for shape in (images, kernel))
    ours, stock = (
        jax.jit(results, static_argnums=0)(f, x, w)
        for f in (cpu_convolution.convolve, cpu_convolution.stock)
    )
    for got, expected in zip(ours, stock, strict=True):
        assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


def test_gradient_of_a_gradient_penalty_matches():
    def penalty(w, convolve):
        return (jax.grad(lambda x: jax.numpy.sin(convolve(x, w, 1, 1)).sum())(x) ** 2).sum()

    x, w = np.float32(RNG.normal(size=(2, 4, 4, 2))), np.float32(RNG.normal(size=(3, 3, 2, 2)))
    gradient = jax.jit(jax.grad(penalty), static_argnums=1)
    assert_allclose(gradient(w, cpu_convolution.convolve), gradient(w, cpu_convolution.stock), 1e-3)


def test_pools_match_flax():
    x = np.float32(RNG.normal(size=(2, 5, 4, 3)))
    assert_allclose(layers.max_pool(x), nnx.max_pool(x, (2, 2), (2, 2)))
    assert_allclose(layers.average_pool(x), nnx.avg_pool(x, (2, 2), (2, 2)), atol=1e-6)
