import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import X, plain_objective

import ratejax as rj
from ratejax.core import solver

LOSSES = reference.sample("lognormal", 32)
GRID = rj.Grid(np.geomspace(0.01, 10, 16), 0.01)
MODES = {
    "fixed": (
        rj.inverse_rate_transform(lam=0.5, overlap=0.5),
        lambda x: rj.regularized_loss(x, lam=0.5, overlap=0.5),
    ),
    "solved": (rj.inverse_rate_transform(s=0.2), lambda x: x.mean() + rj.inverse_rate(x, 0.2)),
    "grid": (
        rj.inverse_rate_transform(s=0.2, method=GRID),
        lambda x: x.mean() + rj.inverse_rate(x, 0.2, method=GRID),
    ),
    "running": (
        rj.inverse_rate_transform(s=0.2, decay=0.9),
        lambda x: x.mean() + rj.inverse_rate(x, 0.2),
    ),
    "dro": (rj.kl_dro_transform(s=0.2, strength=0.5), lambda x: (x.mean() + rj.kl_dro(x, 0.2)) / 2),
    "running dro": (rj.kl_dro_transform(s=0.2, decay=0.9), lambda x: rj.kl_dro(x, 0.2)),
    "cvar": (rj.cvar_transform(share=0.2), lambda x: rj.cvar(x, 0.2)),
    "chi2": (
        rj.chi2_dro_transform(radius=2.0, strength=3.0),
        lambda x: 3 * rj.chi2_dro(x, 2.0) - 2 * x.mean(),
    ),
    "combined": (
        rj.combine(rj.inverse_rate_transform(s=0.2), rj.tilted_risk_transform(lam=0.3)),
        lambda x: rj.inverse_rate(x, 0.2) + rj.tilted_risk(x, 0.3),
    ),
}


@pytest.mark.parametrize("mode", MODES)
def test_first_step_and_bad_batches(mode):
    transform, expected = MODES[mode]

    def loss(losses, state, where):
        value, *rest = transform.update(losses, state, where=where)
        return value, rest

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    everyone = np.ones(32, bool)
    (value, (state, _)), gradient = step(LOSSES, transform.init(), everyone)
    expected_value, expected_gradient = jax.value_and_grad(expected)(jnp.asarray(LOSSES))
    assert_allclose(value, expected_value, rtol=1e-5)
    assert_allclose(gradient, expected_gradient, rtol=1e-4, atol=1e-6)

    for bad in (np.nan, np.inf):
        spoiled = np.r_[np.float32(bad), LOSSES[1:]]
        (value, (after, info)), gradient = step(spoiled, state, everyone)
        assert not (info[0] if mode == "combined" else info).converged
        assert not np.isfinite(value)
        assert not np.isfinite(gradient).all()
        jax.tree.map(assert_array_equal, after, state)

        (value, (after, info)), gradient = step(spoiled, state, ~everyone)
        assert value == 0
        assert_array_equal(gradient, 0)
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves((after, info)))
    with pytest.raises(ValueError, match="what one example is"):
        transform.update(LOSSES.reshape(4, 8), state)


def run(transform, batches):
    def step(state, losses):
        value, state, info = transform.update(losses, state)
        return state, (value, info)

    return jax.lax.scan(step, transform.init(), batches)[1]


def test_schedules():
    transform = rj.inverse_rate_transform(
        lam=optax.linear_schedule(2.0, 1.0, 4),
        overlap=optax.linear_schedule(1.0, 0.0, 4),
        strength=optax.linear_schedule(0.0, 1.0, 2),
    )
    values, info = run(transform, np.tile(LOSSES, (5, 1)))
    for k in range(5):
        added = plain_objective(LOSSES, 2 - k / 4, 1 - k / 4) - LOSSES.mean()
        assert_allclose(values[k], LOSSES.mean() + min(k / 2, 1) * added, rtol=2e-6)
        assert_allclose(info.regularizer[k], added, rtol=1e-5)
        assert_allclose(info.lam[k], 2 - k / 4)


def test_diagnostics():
    _, info = run(rj.inverse_rate_transform(s=lambda k: 0.1 + 2 * k), np.tile(X, (2, 1)))
    lam = float(reference.mp_solve(X.tolist(), [1] * 4, "s", 0.1))
    assert_allclose(info.lam, [lam, np.inf], rtol=2e-6)
    assert_allclose(info.s, [0.1, 2.1], rtol=1e-6)
    assert_allclose(info.regularizer, [1.100083879, 2.5], rtol=2e-6)
    assert_array_equal(info.negative_share, [0.5, 0.25])
    assert_array_equal(info.saturated, [False, True])
    assert_array_equal(info.converged, [True, True])
    assert len(info) == 5  # programs unpack it


def test_a_solver_that_gives_up_shows(monkeypatch):
    monkeypatch.setattr(solver, "_MOST_STEPS", 1)
    transform = rj.kl_dro_transform(s=1.0)
    assert not transform.update(LOSSES, transform.init())[2].converged


def test_running_lam_is_that_of_the_faded_past_and_passes_log_batch_size():
    batches = np.random.default_rng(0).gamma(3, size=(200, 32)).astype(np.float32)
    _, info = run(rj.inverse_rate_transform(s=4.5, decay=0.98), batches)
    weights = np.repeat(0.98 ** np.arange(200)[::-1], 32)
    assert info.saturated[0]
    assert not info.saturated[-1]
    assert_allclose(info.lam[-1], rj.tilt(batches.ravel(), s=4.5, weights=weights).lam, rtol=1e-3)


def test_running_lam_forgets_an_outlier():
    batches = np.random.default_rng(0).exponential(size=(150, 32)).astype(np.float32)
    transform = rj.kl_dro_transform(s=0.2, decay=0.9)
    clean = run(transform, batches)[1].lam
    batches[3, 0] = 1e6
    spiked = run(transform, batches)[1].lam
    assert spiked[4] < 1e-4
    assert_allclose(spiked[-1], clean[-1], rtol=1e-2)


def test_settings_can_be_vmapped():
    def value(lam, overlap):
        transform = rj.inverse_rate_transform(lam=lam, overlap=overlap)
        return transform.update(LOSSES, transform.init())[0]

    got = jax.vmap(value)(jnp.array([0.1, 2.0]), jnp.array([0.0, 0.5]))
    assert_allclose(
        got, [plain_objective(LOSSES, 0.1, 0), plain_objective(LOSSES, 2, 0.5)], rtol=2e-6
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rj.inverse_rate_transform(), "exactly one"),
        (lambda: rj.inverse_rate_transform(lam=1.0, decay=0.9), "pass `s=`"),
        (lambda: rj.inverse_rate_transform(s=1.0, decay=1.5), "`decay` must be"),
        (lambda: rj.inverse_rate_transform(s=1.0, overlap=2), "`overlap` must be"),
        (lambda: rj.kl_dro_transform(s=-1.0), "`s` must be"),
        (lambda: rj.kl_dro_transform(s=1.0).update(X, None), "`state` is not"),
        (lambda: rj.combine(optax.sgd(0.1)), "takes loss transforms"),
    ],
)
def test_misuse(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_combine_spares_a_hand_written_part_the_keywords_that_it_may_ignore_but_not_a_mask():
    doubled = rj.LossTransform(tuple, lambda losses, state: (2 * losses.mean(), state, {}))
    both, losses = rj.combine(doubled, rj.kl_dro_transform(s=0.1)), jnp.array([0.0, 1, 2, 7])
    extras = {"logits": jnp.zeros((4, 3)), "ids": jnp.arange(4), "groups": jnp.zeros(4, int)}
    assert_allclose(both.update(losses, both.init(), **extras)[0], 2.5 + 3.767850871154, 1e-5)
    with pytest.raises(TypeError, match="where"):
        both.update(losses, both.init(), where=losses < 7)
