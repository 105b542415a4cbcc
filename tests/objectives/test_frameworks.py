"""Real training steps, with Optax's optimizers and each way to write a model."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from reference import plain_objective

import ratejax as rj

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(64, 3)).astype(np.float32)
LABELS = (INPUTS @ [1, -1, 0.5] + RNG.normal(size=64) > 0).astype(np.int32)
BATCH = INPUTS, LABELS
TRANSFORM = rj.inverse_rate_transform(lam=0.5, overlap=0.5)


def plain_jax():
    return jnp.zeros((3, 2)), lambda w, x: x @ w


def linen():
    model = nn.Dense(2, use_bias=False)
    return model.init(jax.random.key(0), INPUTS), model.apply


def flax_nnx():
    return nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0)), lambda model, x: model(x)


def equinox():
    model = eqx.nn.Linear(3, 2, use_bias=False, key=jax.random.key(0))
    return model, lambda model, x: jax.vmap(model)(x)


def optimum():
    def objective(w):
        return plain_objective(np.logaddexp(0, (1 - 2 * LABELS) * (INPUTS @ w)), 0.5, 0.5)

    return scipy.optimize.minimize(objective, np.zeros(3)).fun


def make_step(apply, optimizer):
    loss = rj.transformed_loss(
        lambda p, batch: rj.log_loss(apply(p, batch[0]), batch[1]), TRANSFORM
    )

    @jax.jit
    def step(params, opt_state, state, batch):
        (value, (new_state, _)), grads = jax.value_and_grad(loss, has_aux=True)(
            params, batch, state
        )
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grads,
            opt_state,
            params,
            value=value,
            grad=grads,
            value_fn=lambda p: loss(p, batch, state)[0],
        )
        return optax.apply_updates(params, updates), opt_state, new_state, value

    return step


@pytest.mark.parametrize(
    ("framework", "optimizer"),
    [
        (plain_jax, optax.lbfgs()),
        (plain_jax, optax.sgd(0.3)),
        (linen, optax.adamw(0.05, weight_decay=1e-6)),
        (flax_nnx, optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))),
        (equinox, optax.apply_if_finite(optax.sgd(0.3), 3)),
    ],
    ids=["lbfgs", "sgd", "linen-adamw", "nnx-chain", "equinox-if-finite"],
)
def test_training_reaches_the_optimum(framework, optimizer):
    params, apply = framework()
    step, carry = make_step(apply, optimizer), (params, optimizer.init(params), TRANSFORM.init())
    for _ in range(300):
        *carry, value = step(*carry, BATCH)
    assert carry[2].step == 300
    assert_allclose(value, optimum(), rtol=1e-4)


def test_apply_if_finite_skips_a_bad_batch():
    params, apply = plain_jax()
    optimizer = optax.apply_if_finite(optax.sgd(0.3), 3)
    spoiled = np.where(np.arange(64)[:, None] == 5, np.inf, INPUTS).astype(np.float32), LABELS
    after, _, state, _ = make_step(apply, optimizer)(
        params, optimizer.init(params), TRANSFORM.init(), spoiled
    )
    assert_array_equal(after, params)
    assert state.step == 0
