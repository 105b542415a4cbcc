import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import ratejax as rj

pytestmark = pytest.mark.optimized

MERGES, CHUNK = 10_000, 16
TIME = np.linspace(0, 1, MERGES * CHUNK)
STREAMS = {
    "heavy": lambda rng: rng.pareto(1.2, TIME.size),
    "falling": lambda rng: np.exp(-8 * TIME) * rng.lognormal(size=TIME.size),
    "rising": lambda rng: 100 * TIME + rng.gamma(2, size=TIME.size),
    "narrow": lambda rng: 1000 + 1e-3 * rng.gamma(2, size=TIME.size),
    "narrow-drifting": lambda rng: 2.3 + 1e-4 * (TIME + 0.01 * rng.normal(size=TIME.size)),
    "bulk-and-zero": lambda rng: np.r_[0, rng.normal(2.3, 1e-3, TIME.size - 1)],
}


@jax.jit
def in_sequence(chunks, start=None):
    def add(total, chunk):
        return rj.merge(total, rj.sketch(chunk)), None

    return jax.lax.scan(add, start or rj.Sketch.empty(), chunks)[0]


def assert_stands_in(sketch, losses, rtol, weights=None):
    s = np.geomspace(1e-4, 15, 24)
    with jax.enable_x64(True):
        wide = np.float64(losses)
        lower, upper = (np.asarray(rj.inverse_rate(x, s, weights=weights)) for x in (wide, -wide))
        a = lower[[0, 12]] / 2
        rates = np.asarray(rj.rate(wide, a, weights=weights))
    assert_allclose(rj.inverse_rate(sketch, s), lower, rtol=rtol)
    assert_allclose(rj.tilt(sketch, s=s, tail="upper").a, upper, rtol=rtol)
    assert_allclose(rj.kl_dro(sketch, s), np.average(wide, weights=weights) + upper, rtol=rtol)
    assert_allclose(rj.rate(sketch, a), rates, rtol=rtol)


@pytest.mark.parametrize("name", STREAMS)
def test_ten_thousand_merges(name):
    rng = np.random.default_rng(0)
    chunks = STREAMS[name](rng).astype(np.float32).reshape(MERGES, CHUNK)
    for order in chunks, chunks[::-1], rng.permutation(chunks):
        sketch = in_sequence(order)
        assert_stands_in(sketch, chunks.ravel(), 1e-3)
        assert_allclose(sketch.weights.sum(), chunks.size, rtol=1e-3)


@pytest.mark.parametrize("name", reference.SAMPLES)
def test_a_tree_of_long_weighted_sketches(name):
    losses = reference.sample(name, 8 * 2000)
    weights = np.random.default_rng(1).uniform(size=losses.size).astype(np.float32)
    parts = rj.sketch(losses.reshape(2, 4, -1), weights=weights.reshape(2, 4, -1))
    assert_stands_in(rj.merge(rj.merge(parts, axis=0), axis=-1), losses, 1e-4, weights)


def test_ties_with_an_extreme_survive_merging():
    chunks = np.random.default_rng(0).choice(np.float32([0.1, 0.7, 2.9]), (MERGES, CHUNK))
    limit = rj.tilt(in_sequence(chunks), s=np.inf).s
    assert_allclose(limit, -np.log(np.mean(chunks == chunks.min())), rtol=1e-3)


@pytest.mark.parametrize("n", [4, 2000])
def test_empty_constant_and_spoiled_sketches(n):
    nothing = rj.sketch(jnp.full(n, jnp.nan), where=jnp.zeros(n, bool))
    assert np.isnan(rj.inverse_rate(rj.merge(nothing, nothing), 0.1))
    assert_allclose(
        rj.kl_dro(rj.merge(nothing, rj.sketch(reference.X)), 0.1), 3.76785087, rtol=1e-6
    )
    constant = rj.merge(nothing, rj.sketch(jnp.full(n, 0.3)))
    assert rj.inverse_rate(constant, 0.1) == 0
    assert_allclose(rj.kl_dro(constant, 0.1), 0.3, rtol=1e-6)
    for bad in (np.nan, np.inf):
        assert np.isnan(
            rj.inverse_rate(rj.merge(constant, rj.sketch(jnp.ones(n).at[1].set(bad))), 0.1)
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_size_is_fixed(dtype):
    with jax.enable_x64(True):
        shapes = [jax.eval_shape(rj.sketch, jax.ShapeDtypeStruct((n,), dtype)) for n in (1, 10**8)]
    assert shapes[0] == shapes[1]
    assert sum(x.size * x.dtype.itemsize for x in shapes[0]) <= 64_000


def test_misuse():
    sketch = rj.sketch(reference.X)
    with pytest.raises(TypeError, match="no examples to weight"):
        rj.implicit_weights(sketch, s=0.1)
    with pytest.raises(TypeError, match="pass them to"):
        rj.cgf(sketch, 0.1, weights=reference.X)
    with pytest.raises(TypeError, match="takes sketches"):
        rj.merge(sketch, reference.X)
    with pytest.raises(TypeError, match="Sketch"):
        rj.regularized_loss(sketch, lam=0.5)


@pytest.mark.parametrize("weight", [1e9, 1e11])
def test_small_batches_do_not_drift_a_heavy_sketch(weight):
    rng = np.random.default_rng(0)
    old, new = np.float32(rng.exponential(size=4000)), np.float32(rng.gamma(9, size=(3000, 100)))
    heavy = rj.sketch(old, weights=np.full(4000, weight / 4000))
    merged = in_sequence(new, heavy)
    added = np.float64(merged.weights).sum() - np.float64(heavy.weights).sum()
    assert_allclose(added, new.size, atol=1e-3 * new.size + 3e-7 * weight)
    weights = np.r_[np.full(4000, weight / 4000), np.ones(new.size)]
    assert_stands_in(merged, np.r_[old, new.ravel()], 1e-4, weights)
