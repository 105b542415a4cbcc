"""Eager calls are padded: they share compilations, and give what a jitted call gives."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratejax as rj

RNG = np.random.default_rng(0)
LOSSES = RNG.lognormal(size=2000).astype(np.float32)
CALLS = {
    "inverse_rate": lambda x, **kw: rj.inverse_rate(x, 0.1, **kw),
    "cvar": lambda x, **kw: rj.cvar(x, 0.1, **kw),
    "implicit_weights": lambda x, **kw: rj.implicit_weights(x, lam=0.5, **kw),
    "group_means": lambda x, **kw: rj.group_means(x, np.arange(len(x)) % 2, 2, **kw),
    "sketch": rj.sketch,
    "certify": lambda x, **kw: rj.certify(x, upper=1000, **kw),
}


@pytest.mark.parametrize("name", CALLS)
def test_fifty_lengths_compile_three_times(name, caplog):
    with jax.log_compiles():
        for n in np.linspace(1000, 2000, 50, dtype=int):
            CALLS[name](LOSSES[:n])
            CALLS[name](jax.device_put(LOSSES[:n]))
            CALLS[name](jax.device_put(LOSSES[:n]), where=jax.device_put(LOSSES[:n] < 9))
    assert 1 <= caplog.text.count("Compiling") <= 3


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (partial(rj.implicit_weights, lam=0.5), {"axis": 0}),
        (partial(rj.implicit_weights, lam=0.5), {"axis": None}),
        (partial(rj.tilted_risk, lam=0.5), {"per": "token"}),
        (partial(rj.group_means, groups=[0, 1, 1, 0, 1], num_groups=2), {"per": "sequence"}),
    ],
)
def test_padding_changes_no_result(call, options):
    losses = LOSSES[:15].reshape(5, 3)
    arrays = {"weights": LOSSES[20:25, None], "where": losses < 2}
    call = partial(call, **options)
    eager, jitted = call(losses, **arrays), jax.jit(call)(losses, **arrays)
    assert_allclose(eager, jitted, rtol=1e-5, atol=1e-6, strict=True)


def test_traced_and_placed_arrays_are_left_alone():
    losses, device = LOSSES[:5], jax.devices()[-1]
    assert "64]" not in str(jax.make_jaxpr(partial(rj.cgf, losses))(0.5))
    assert rj.cgf(jax.device_put(losses, device), 0.5).devices() == {device}
    assert jax.eval_shape(lambda: rj.implicit_weights(losses, lam=0.5)).shape == (5,)


def test_one_point_of_a_long_sample_agrees_with_the_binned_curve():
    losses, s = RNG.lognormal(size=3000).astype(np.float32), np.float32([0.01, 0.5, 3])
    for estimate in rj.inverse_rate, rj.kl_dro:
        assert_allclose([estimate(losses, x) for x in s], estimate(losses, s), rtol=1e-5)
