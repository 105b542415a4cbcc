import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from ratejax.models import cpu_convolution, layers, winograd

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
        ((2, 5, 8, 3), (3, 3, 3, 16), 1, 1),
        ((2, 9, 10, 6), (5, 5, 6, 16), 1, 0),
        ((32, 7, 8, 40), (3, 3, 40, 56), 1, 1),
        ((24, 4, 11, 64), (3, 3, 64, 48), 1, 1),
        ((18, 30, 29, 16), (3, 3, 16, 17), 1, 1),
        ((3, 90, 101, 17), (3, 3, 17, 18), 1, 1),
    ],
)
def test_values_and_gradients_match_the_stock_convolution(
    images, kernel, stride, padding, monkeypatch
):
    def results(convolve, x, w):
        y, pull_back = jax.vjp(lambda x, w: convolve(x, w, stride, padding), x, w)
        return y, *pull_back(np.float32(np.random.default_rng(1).normal(size=y.shape)))

    x, w = (np.float32(RNG.normal(size=shape)) for shape in (images, kernel))
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert winograd.saves_time(images, kernel[-1]) == (kernel[-1] > 16)
    ours, stock = (
        jax.jit(results, static_argnums=0)(f, x, w)
        for f in (cpu_convolution.convolve, cpu_convolution.stock)
    )
    for got, expected in zip(ours, stock, strict=True):
        assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("tiled", [False, True])
def test_gradient_of_a_gradient_penalty_matches(tiled, monkeypatch):
    def penalty(w, convolve):
        return (jax.grad(lambda x: jnp.sin(convolve(x, w, 1, 1)).sum())(x) ** 2).sum()

    monkeypatch.setattr(cpu_convolution, "saves_time", lambda *_: tiled)
    x, w = np.float32(RNG.normal(size=(2, 4, 6, 2))), np.float32(RNG.normal(size=(3, 3, 2, 2)))
    gradient = jax.jit(jax.grad(penalty), static_argnums=1)
    assert_allclose(gradient(w, cpu_convolution.convolve), gradient(w, cpu_convolution.stock), 1e-3)


@pytest.mark.parametrize(("devices", "loops"), [(1, True), (4, False)])
def test_only_one_device_loops_over_the_batch(devices, loops, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    # Each count has its own shape, as JAX keeps what it has traced.
    x, w = np.ones((16 * devices, 32, 32, 2), np.float32), np.ones((3, 3, 2, 2), np.float32)
    gradient = jax.jit(jax.grad(lambda w: cpu_convolution.convolve(x, w, 1, 1).sum()))
    assert ("stablehlo.while" in gradient.lower(w).as_text()) == loops


@pytest.mark.parametrize(("channels", "stride"), [(16, 1), (3, 1), (3, 2)])
def test_an_eager_convolution_compiles_once(channels, stride, monkeypatch, caplog):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    x, w = jnp.ones((4, 128, 128, channels)), jnp.ones((3, 3, channels, 16))
    with jax.log_compiles():
        for compiles in True, False:
            caplog.clear()
            y, pull_back = jax.vjp(lambda x, w: cpu_convolution.convolve(x, w, stride, 1), x, w)
            pull_back(y)
            assert ("Compiling" in caplog.text) == compiles


def test_winograd_rounds_bfloat16_once_and_maps_over_kernels(monkeypatch):
    monkeypatch.setattr(cpu_convolution, "saves_time", lambda *_: True)
    x, w = (jnp.bfloat16(RNG.normal(1, size=s)) for s in ((2, 5, 6, 8), (2, 3, 3, 8, 4)))
    got = jax.jit(jax.vmap(lambda w: cpu_convolution.convolve(x, w, 1, 1)))(w)
    exact = cpu_convolution.stock(np.float32(x), np.float32(w)[1], 1, 1)
    assert got.dtype == jnp.bfloat16
    assert_allclose(np.float32(got)[1], exact, rtol=2**-8)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_layers_take_a_batch_that_is_split_over_devices(kind):
    def gradient(convolve, w, x):
        return jax.jit(jax.grad(lambda w, x: layers.max_pool(convolve(x, w, 1, 1)).sum()))(w, x)

    x, w = (np.float32(RNG.normal(size=s)) for s in ((8, 8, 8, 16), (3, 3, 16, 16)))
    expected = gradient(cpu_convolution.stock, w, x)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (kind,))):
        placed = jax.device_put((w, x), (jax.P(), jax.P("batch")))
        got = gradient(cpu_convolution.convolve, *placed)
    assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


def test_a_batch_may_be_empty_or_of_unknown_size():
    def convolve(x):
        return cpu_convolution.convolve(x, np.ones((3, 3, 16, 16), np.float32), 1, 1)

    for n in 0, *jax.export.symbolic_shape("n"):
        x = jax.ShapeDtypeStruct((n, 8, 8, 16), np.float32)
        assert jax.eval_shape(convolve, x).shape == x.shape


def test_batch_norm_matches_flax():
    @jax.jit
    def results(graph, params, rest):
        def loss(params, x):
            norm = nnx.merge(graph, params, rest, copy=True)
            y = norm(x)
            return jnp.sin(y).sum(), (y, norm.mean[...], norm.var[...])

        params = jax.tree.map(lambda p: p + np.float32([0.5, -2, 0.1]), params)
        return jax.tree.leaves(jax.grad(loss, (0, 1), has_aux=True)(params, x))

    x, rngs = np.float32(RNG.exponential([1, 30, 0.1], size=(4, 5, 6, 3))), nnx.Rngs(0)
    norms = layers.Norm(3, rngs), nnx.BatchNorm(3, momentum=0.9, rngs=rngs)
    ours, stock = (results(*nnx.split(norm, nnx.Param, ...)) for norm in norms)
    for got, expected in zip(ours, stock, strict=True):
        assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


def test_pools_match_flax():
    x = np.float32(RNG.normal(size=(2, 5, 4, 3)))
    assert_allclose(layers.max_pool(x), nnx.max_pool(x, (2, 2), (2, 2)))
    assert_allclose(layers.average_pool(x), nnx.avg_pool(x, (2, 2), (2, 2)), atol=1e-6)
