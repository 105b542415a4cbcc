import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratejax as rj

RNG = np.random.default_rng(0)
PARAMS = {"hidden": np.float32(RNG.normal(size=(5, 8))), "out": np.float32(RNG.normal(size=(8, 3)))}


def make_batch(n):
    return {
        "x": np.float32(RNG.normal(size=(n, 5))),
        "y": RNG.integers(3, size=n),
        "kept": RNG.random(n) < 0.8,
        "key": jax.random.split(jax.random.key(0), n),
        "keep_rate": 0.7,
    }


def loss_fn(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["hidden"])
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, batch["keep_rate"], hidden.shape[1:]))(
        batch["key"]
    )
    logits = (hidden * kept) @ params["out"]
    return rj.log_loss(logits, batch["y"]), {"logits": logits}


def objective(losses, batch):
    return rj.regularized_loss(losses, lam=0.5, overlap=0.5, where=batch["kept"])


def assert_same(got, expected):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=2e-5, atol=2e-6), got, expected)


@pytest.mark.parametrize(("n", "microbatches"), [(24, 4), (23, 4), (24, 1), (3, 8)])
def test_equals_the_whole_batch(n, microbatches):
    def whole(params, batch):
        losses, aux = loss_fn(params, batch)
        return objective(losses, batch), aux

    batch = make_batch(n)
    parts = rj.microbatched_value_and_grad(loss_fn, objective, microbatches, has_aux=True)
    expected = jax.jit(jax.value_and_grad(whole, has_aux=True))(PARAMS, batch)
    assert_same(jax.jit(parts)(PARAMS, batch), expected)


def test_a_transform_steps_once():
    transform, batch = rj.inverse_rate_transform(s=lambda count: 0.3 + count), make_batch(24)
    whole = jax.value_and_grad(rj.transformed_loss(loss_fn, transform, has_aux=True), has_aux=True)
    parts = rj.microbatched_value_and_grad(loss_fn, transform, 3, has_aux=True)
    got, expected = (
        jax.jit(f)(PARAMS, batch, transform.init(), where=batch["kept"]) for f in (parts, whole)
    )
    assert_same(got, expected)
    assert got[0][1][0].step == 1


def test_a_hand_written_transform_is_spared_the_keywords_that_it_may_ignore_but_not_a_mask():
    def with_logits(w, x):
        return {"losses": w * x, "logits": jnp.stack([x, -x], 1)}

    total, x = rj.LossTransform(tuple, lambda losses, state: (losses.sum(), state, {})), np.ones(4)
    whole = jax.value_and_grad(rj.transformed_loss(with_logits, total), has_aux=True)
    for run in whole, rj.microbatched_value_and_grad(with_logits, total, 2):
        (value, _), gradient = run(2.0, x, (), ids=np.arange(4), groups=np.zeros(4, int))
        assert (value, gradient) == (8, 4)
        with pytest.raises(TypeError, match="where"):
            run(2.0, x, (), where=x > 0)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_statistics_come_back_stacked_even_if_they_look_per_example(microbatches):
    x = np.float32(RNG.normal(size=(8, 8 // microbatches)))
    run = rj.microbatched_value_and_grad(
        lambda w, x: (w * x[:, 0], x.mean(0)),
        lambda losses, _: losses.mean(),
        microbatches,
        has_aux=True,
    )
    (_, means), _ = run(1.0, x)
    assert means.shape == (microbatches, 8 // microbatches)
    assert_allclose(means.mean(0), x.mean(0), atol=1e-6)


def test_half_precision_gradients_add_in_float32():
    run = rj.microbatched_value_and_grad(lambda w, x: w * x, lambda losses, _: losses.sum(), 512)
    _, gradient = run(jnp.ones((), jnp.bfloat16), jnp.ones(512, jnp.bfloat16))
    assert gradient.dtype == jnp.bfloat16
    assert gradient == 512


def test_memory_is_one_microbatch():
    def deep(w, x):
        for _ in range(8):
            x = jnp.tanh(x @ w)
        return (x**2).mean(1)

    def memory(function):
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((64, 64), (8192, 64)))
        return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    parts = rj.microbatched_value_and_grad(deep, lambda x, _: rj.regularized_loss(x, lam=1.0), 16)
    whole = jax.value_and_grad(lambda w, x: rj.regularized_loss(deep(w, x), lam=1.0))
    assert memory(parts) < memory(whole) / 8


def test_misuse():
    run = rj.microbatched_value_and_grad(loss_fn, objective, 2, has_aux=True)
    with pytest.raises(ValueError, match="its own key"):
        run(PARAMS, make_batch(4) | {"key": jax.random.key(0)})
    with pytest.raises(TypeError, match="has_aux=True"):
        rj.microbatched_value_and_grad(loss_fn, objective, 2)(PARAMS, make_batch(4))
    with pytest.raises(ValueError, match="not a mean"):
        rj.microbatched_value_and_grad(lambda w, x: w * x.mean(), objective, 2)(1.0, jnp.ones(4))
