"""Shapes, JAX's transformations, and what gets compiled."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratejax as rj

RNG = np.random.default_rng(0)
LOSSES = RNG.lognormal(size=(2, 9, 3)).astype(np.float32)
POINTS = np.float32([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]])


def everything(losses, point, weights=None):
    options = {"weights": weights}
    return (
        *(f(losses, point, **options) for f in (rj.cgf, rj.rate, rj.inverse_rate, rj.kl_dro)),
        *(f(losses, point, **options) for f in (rj.tilted_risk, rj.cvar, rj.chi2_dro)),
        *rj.group_means(losses, jnp.zeros(len(losses), jnp.int32), 2, **options),
        rj.tilt(losses, a=point, **options).lam,
        rj.implicit_weights(losses, s=point, **options),
        rj.inverse_rate(losses, point, method=rj.Grid(jnp.array([0.1, 1.0]), 0.1), **options),
        rj.regularized_loss(losses, s=point, overlap=0.5, **options),
    )


def test_points_form_an_outer_product_with_the_batch():
    weights = RNG.uniform(size=9).astype(np.float32)
    got = rj.inverse_rate(LOSSES, POINTS, weights=weights, axis=1)
    assert got.shape == (2, 3, 3, 2)
    for i, j, *point in np.ndindex(got.shape):
        alone = rj.inverse_rate(LOSSES[i, :, j], POINTS[*point], weights=weights)
        assert_allclose(got[i, j, *point], alone, rtol=3e-6)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda: rj.cgf(LOSSES, POINTS, axis=None), (3, 2)),
        (lambda: rj.kl_dro(LOSSES, jnp.zeros(0)), (2, 9, 0)),
        (lambda: rj.rate(LOSSES[:0], 0.1), (0, 9)),
        (lambda: rj.tilt(LOSSES, s=POINTS, axis=0).saturated, (9, 3, 3, 2)),
        (lambda: rj.implicit_weights(LOSSES, lam=POINTS, axis=1), (2, 3, 3, 2, 9)),
        (lambda: rj.regularized_loss(LOSSES, lam=POINTS, axis=1), (2, 3, 3, 2)),
    ],
)
def test_shapes(call, shape):
    assert jax.eval_shape(call).shape == shape


@pytest.mark.parametrize("n", [50, 3000])
def test_vmap_pairs_losses_and_points(n):
    losses, s = RNG.normal(size=(3, n)).astype(np.float32) - 0.5, POINTS[:, 0]
    assert_allclose(jax.vmap(rj.kl_dro)(losses, s), np.diag(rj.kl_dro(losses, s)), rtol=1e-5)


def test_a_repeated_eager_call_does_not_compile(caplog):
    transform = rj.inverse_rate_transform(lam=0.5)

    def call(value):
        losses = jnp.asarray(LOSSES[0, :, 0] * value)
        rj.inverse_rate(losses, value, method=rj.Grid([value, 1.0], value))
        rj.regularized_loss(losses, lam=value, overlap=value)
        transform.update(losses, transform.init())

    with jax.log_compiles():
        call(0.1)
        assert "Compiling" in caplog.text
        caplog.clear()
        call(0.2)
        assert "Compiling" not in caplog.text


@pytest.mark.parametrize(("platform", "n"), [("cuda", 100), ("tpu", 300_000)])
def test_lowers_for_accelerators_with_no_rounded_product(platform, n):
    def total(losses, weights):
        return sum(x.sum() for x in everything(losses, POINTS[:, 0], weights))

    shape = jax.ShapeDtypeStruct((n,), np.float32)
    exported = jax.export.export(jax.jit(jax.value_and_grad(total)), platforms=[platform])
    module = exported(shape, shape).mlir_module()
    assert "dot_general" not in module
    assert "f64" not in module


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("n", [10, 5000])
def test_strict_promotion_keeps_float32(n, x64):
    def total(losses):
        sketch = rj.merge(rj.sketch(losses), rj.Sketch.empty())
        transform = rj.inverse_rate_transform(s=1.0, decay=0.9)
        extras = rj.kl_dro(sketch, 0.1), transform.update(losses, transform.init())[0]
        logits, labels = losses.reshape(-1, 2), jnp.zeros(n // 2, int)
        robust = rj.combine(rj.cvar_transform(share=0.1), rj.group_dro_transform(2))
        extras += (
            rj.log_loss(logits, labels),
            rj.log_loss(logits, logits, where=labels),
            rj.cross_view_loss(jnp.stack([logits, logits]), labels),
            robust.update(logits[:, 0], robust.init(), groups=labels)[0],
        )
        return sum(x.sum() for x in everything(losses, POINTS[:, 0], losses) + extras)

    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        value, _ = jax.eval_shape(jax.value_and_grad(total), jax.ShapeDtypeStruct((n,), np.float32))
    assert value.dtype == np.float32


@pytest.mark.parametrize(
    "function",
    [
        rj.inverse_rate,
        jax.grad(lambda x, s: rj.kl_dro(x, s).sum()),
        lambda x, s: jax.vmap(rj.inverse_rate, (None, 0))(x, s),
        jax.grad(lambda x, s: rj.inverse_rate(x, 0.1, method=rj.Grid(s, 0.01))),
    ],
    ids=["curve", "gradient", "vmap", "grid"],
)
def test_memory_does_not_grow_as_losses_times_points(function):
    shapes = (jax.ShapeDtypeStruct((size,), np.float32) for size in (10**7, 1000))
    memory = jax.jit(function).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.6e9


def test_import_is_light_and_changes_no_setting():
    program = """
import sys, jax, optax
before = dict(jax.config.values)
import ratejax
assert dict(jax.config.values) == before
assert not {"flax", "matplotlib", "orbax", "rich", "sklearn", "tyro"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # fails once a backend has started
"""
    subprocess.run([sys.executable, "-c", program], check=True)
