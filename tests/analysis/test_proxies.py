"""Each bound, on a model that meets its assumptions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import ratejax as rj

RNG = np.random.default_rng(0)
S = np.float32([1e-4, 0.01, 0.3, 3])
N = 20_000
GAUSSIAN = np.float32(norm.ppf((np.arange(N) + 0.5) / N))[:, None]


def test_norm_bound_for_logistic_regression():
    inputs = np.float32(RNG.normal(size=(N, 3)))
    inputs *= 2 / np.linalg.norm(inputs, axis=1, keepdims=True)  # so ‖∇θℓ‖ ≤ 2

    def losses(weights):
        return np.logaddexp(0, inputs @ weights)

    for origin, weights in np.float32(RNG.normal(size=(10, 2, 3))):
        bound = rj.norm_bound(rj.parameter_norm(weights), S, lipschitz=2, origin_losses=None)
        assert (rj.inverse_rate(losses(weights), S) <= bound).all()
        near = origin + weights / 100
        distance, found = rj.distance_from_init(near, origin), rj.inverse_rate(losses(near), S)
        assert (
            found <= rj.norm_bound(distance, S, lipschitz=2, origin_losses=losses(origin))
        ).all()
        # Without the initial model's own term, the bound is false.
        assert (found > rj.norm_bound(distance, S, lipschitz=2, origin_losses=None)).all()


def test_the_constants_cannot_be_improved():
    signs = np.sign(GAUSSIAN[:, 0])
    assert_allclose(
        rj.inverse_rate(3 * signs, S)[0],
        rj.norm_bound(3, S, lipschitz=1, origin_losses=None)[0],
        1e-4,
    )
    assert_allclose(
        rj.inverse_rate(3 * 2 * GAUSSIAN[:, 0], S), rj.input_bound(3, S, variance=4), 0.01
    )


def test_input_bound_holds_with_the_supremum_and_fails_with_the_mean():
    def loss(x):
        return 5 - jax.nn.relu(x[:, 0] - 2)

    lipschitz, typical = (
        rj.lipschitz_estimate(loss, GAUSSIAN),
        rj.input_gradient_norm(loss, GAUSSIAN),
    )
    assert_allclose([lipschitz, typical], [1, np.sqrt(norm.sf(2))], 1e-3)
    found = rj.inverse_rate(loss(GAUSSIAN), S)
    assert (found <= rj.input_bound(lipschitz, S, variance=1)).all()
    assert (found <= rj.input_bound(typical, S, variance=1))[np.array([0, -1])].tolist() == [
        True,
        False,
    ]


INPUTS = np.float32(RNG.normal(size=(64, 3)))


def logistic(weights):
    return lambda x: jnp.logaddexp(0, -np.sign(INPUTS[:, 0] + INPUTS[:, 1] / 4) * (x @ weights))


@pytest.mark.parametrize(
    "proxy",
    [
        rj.parameter_norm,
        lambda weights: rj.distance_from_init(weights, jnp.zeros(3)),
        lambda weights: rj.input_gradient_norm(logistic(weights), INPUTS),
        lambda weights: rj.lipschitz_estimate(logistic(weights), INPUTS),
    ],
)
def test_each_proxy_works_as_a_penalty_from_zero(proxy):
    sgd = optax.sgd(0.5)

    @jax.jit
    def trained(strength):
        def step(_, weights):
            grads = jax.grad(lambda w: logistic(w)(INPUTS).mean() + strength * proxy(w))(weights)
            return optax.apply_updates(weights, sgd.update(grads, sgd.init(weights))[0])

        return proxy(jax.lax.fori_loop(0, 200, step, jnp.zeros(3)))

    assert 0 < trained(0.5) < 0.8 * trained(0.0)
