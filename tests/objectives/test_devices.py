"""Four devices must give what one does."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import ratejax as rj

RNG = np.random.default_rng(0)
WEIGHTS = np.float32(RNG.normal(size=(5, 3)))
# The second device's shard is all padding.
BATCH = np.float32(RNG.normal(size=(32, 5))), RNG.integers(3, size=32), np.arange(32) // 8 != 1
BATCH += (3 * np.arange(32),)
TRANSFORM = rj.inverse_rate_transform(s=0.4, overlap=0.3, decay=0.9)
ROBUST = rj.combine(
    rj.cvar_transform(share=0.3), rj.chi2_dro_transform(radius=2.0), rj.group_dro_transform(3, 0.5)
)


def mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4,), ("data",), axis_types=(axis_type,))


def losses_of(weights, batch):
    return rj.log_loss(batch[0] @ weights, batch[1])


def plain(weights, batch, axis_name=None):
    losses, key = losses_of(weights, batch), jax.random.key(0)
    return rj.regularized_loss(
        losses, s=0.4, overlap=0.3, where=batch[2], key=key, axis_name=axis_name
    )


def transformed(weights, batch, axis_name=None):
    loss = rj.transformed_loss(losses_of, TRANSFORM)
    return loss(weights, batch, TRANSFORM.init(), where=batch[2], axis_name=axis_name)[0]


def robust(weights, batch, axis_name=None):
    loss = rj.transformed_loss(losses_of, ROBUST)
    options = {"where": batch[2], "groups": batch[1], "axis_name": axis_name}
    return loss(weights, batch, ROBUST.init(), **options)[0]


def remembered(weights, batch, axis_name=None):
    gap, ids = rj.gap_transform(100, 3), batch[3]
    state = gap.init()._replace(memory=jnp.full((100, 3), 1 / 3))
    moments = state.moments._make(jnp.full(5, 2.0))
    state = state._replace(pull=jnp.float32(0.5), moments=moments)
    options = {"logits": batch[0] @ weights, "ids": ids, "where": batch[2], "axis_name": axis_name}
    value, state, _ = gap.update(losses_of(weights, batch), state, **options)
    return value + state.memory[:, 0].sum() + sum(state.moments)


def per_device(loss, weights, batch):
    value, gradient = jax.value_and_grad(loss)(weights, batch, "data")
    return value, jax.lax.pmean(gradient, "data")


def sharded_jit(axis_type, loss):
    with jax.set_mesh(mesh(axis_type)):
        return jax.jit(jax.value_and_grad(loss))(WEIGHTS, jax.device_put(BATCH, P("data")))


def shard_map(check_vma, loss):
    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    return jax.jit(jax.shard_map(partial(per_device, loss), mesh=mesh(), **specs))(WEIGHTS, BATCH)


def pmap(loss):
    shards = jax.tree.map(lambda x: x.reshape(4, 8, *x.shape[1:]), BATCH)
    results = jax.pmap(partial(per_device, loss), "data", in_axes=(None, 0))(WEIGHTS, shards)
    return jax.tree.map(lambda x: np.asarray(x)[3], results)


WAYS = {
    "auto": partial(sharded_jit, AxisType.Auto),
    "explicit": partial(sharded_jit, AxisType.Explicit),
    "shard_map": partial(shard_map, True),
    "shard_map unchecked": partial(shard_map, False),
    "pmap": pmap,
}


def assert_same(got, expected):
    jax.tree.map(partial(assert_allclose, rtol=1e-5, atol=1e-6), got, expected)


@pytest.mark.parametrize("loss", [plain, transformed, robust, remembered])
def test_value_and_gradient(loss):
    expected = jax.jit(jax.value_and_grad(loss))(WEIGHTS, BATCH)
    for name, way in WAYS.items():
        print(name)
        assert_same(way(loss), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_microbatches_of_a_sharded_batch(axis_type):
    def objective(losses, batch):
        return rj.regularized_loss(losses, lam=0.5, overlap=0.3, where=batch[2])

    run = jax.jit(rj.microbatched_value_and_grad(losses_of, objective, 2))
    expected = run(WEIGHTS, BATCH)
    with jax.set_mesh(mesh(axis_type)):
        assert_same(run(WEIGHTS, jax.device_put(BATCH, P("data"))), expected)


def test_estimates_and_sketches_across_devices():
    losses = np.float32(RNG.lognormal(size=(4, 3000)))

    def local(shard):
        whole = rj.merge(rj.sketch(shard[0]), axis_name="data")
        return rj.inverse_rate(whole, 0.3), rj.kl_dro(shard, 0.3)

    run = jax.shard_map(local, mesh=mesh(), in_specs=P("data"), out_specs=(P(), P("data")))
    expected = rj.inverse_rate(losses, 0.3, axis=None)
    assert_same(jax.jit(run)(losses), (expected, rj.kl_dro(losses, 0.3)))
    spread = jax.device_put(jnp.ravel(losses), NamedSharding(mesh(AxisType.Explicit), P("data")))
    assert_same(rj.inverse_rate(spread, 0.3), expected)


@pytest.mark.optimized
@pytest.mark.parametrize(("way", "given"), [("auto", "lam"), ("shard_map", "lam"), ("auto", "s")])
def test_a_step_has_at_most_three_collectives(way, given):
    transform = rj.inverse_rate_transform(**{given: 0.5}, overlap=0.5)

    def step(weights, batch, axis_name=None):
        loss = jax.value_and_grad(rj.transformed_loss(losses_of, transform), has_aux=True)
        return loss(weights, batch, transform.init(), where=batch[2], axis_name=axis_name)

    if way == "shard_map":
        specs = {"in_specs": (P(), P("data")), "out_specs": P()}
        step = jax.shard_map(partial(step, axis_name="data"), mesh=mesh(), **specs)
    batch = jax.device_put(BATCH, NamedSharding(mesh(), P("data")))
    program = jax.jit(step).lower(WEIGHTS, batch).compile().as_text()
    assert program.count(" while(") == (given == "s")
    assert 1 <= len(re.findall(r" (all-[\w-]+|collective-[\w-]+|reduce-scatter)\(", program)) <= 3
