import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import X

import ratejax as rj

GROUP_DRO = rj.group_dro_transform(num_groups=3, step_size=0.2)


@jax.jit
def step(losses, state, groups, where):
    def objective(losses):
        value, *rest = GROUP_DRO.update(losses, state, groups=groups, where=where)
        return value, rest

    return jax.value_and_grad(objective, has_aux=True)(losses)


def test_group_dro_follows_its_recursion_and_an_absent_group_keeps_its_weight():
    rng = np.random.default_rng(0)
    state, q, absences = GROUP_DRO.init(), np.full(3, 1 / 3), 0
    for _ in range(30):
        groups, kept = rng.choice(3, 8, p=[0.6, 0.3, 0.1]), rng.random(8) < 0.9
        losses = np.float32(rng.exponential(size=8) + groups / 2)
        (value, (state, info)), gradient = step(losses, state, groups, kept)

        sizes = np.bincount(groups, kept, 3)
        here, means = sizes > 0, np.bincount(groups, kept * losses, 3) / np.maximum(sizes, 1)
        raised = q * np.exp(0.2 * means)
        q = np.where(here, raised * q[here].sum() / raised[here].sum(), q)
        absences += not here.all()
        assert_allclose(info.weights, q, rtol=1e-5)
        assert_allclose(info.means, np.where(here, means, np.nan), rtol=1e-6)
        assert_allclose(value, q @ means, rtol=1e-5)
        assert_allclose(gradient, kept * (q / np.maximum(sizes, 1))[groups], rtol=1e-5)
    assert absences > 5


def test_a_vanished_weight_returns_and_bad_batches_change_nothing():
    groups, kept = np.arange(8) % 3, np.ones(8, bool)
    state = step(np.float32(1e4 * (groups == 0)), GROUP_DRO.init(), groups, kept)[0][1][0]
    (_, (state, info)), _ = step(np.float32(1e4 * (groups != 0)), state, groups, kept)
    assert_allclose(info.weights, 1 / 3, rtol=1e-3)

    ones = np.ones(8, np.float32)
    for losses, ids in (np.where(groups, ones, np.nan), groups), (ones, groups + 1):
        (value, (after, info)), _ = step(losses, state, ids, kept)
        assert np.isnan(value)
        assert not info.converged
        jax.tree.map(assert_array_equal, after, state)
    (value, (after, _)), gradient = step(ones * np.nan, state, groups - 5, ~kept)
    assert_array_equal([value, *gradient], 0)
    assert_array_equal(after.log_weights, state.log_weights)


def test_groups_pass_through_a_shuffle_combine_and_microbatches():
    both = rj.combine(rj.group_dro_transform(2, 0.0), rj.cvar_transform(share=0.5, strength=2.0))
    run = jax.jit(rj.microbatched_value_and_grad(lambda w, x: w * x, both, 2))
    groups = np.array([0, 0, 0, 1])
    (value, _), gradient = run(1.0, X, both.init(), groups=groups, key=jax.random.key(1))
    assert_allclose([value, gradient], (1 + 7) / 2 + 2 * (4.5 - 2.5), rtol=1e-6)


def test_tail_diagnostics_under_a_schedule():
    transform = rj.cvar_transform(share=optax.linear_schedule(0.6, 0.1, 1))
    _, state, first = transform.update(X, transform.init())
    assert_allclose(first, [(7 + 2 + 0.4) / 2.4 - 2.5, 1, 0.75, False, True], rtol=1e-6)
    assert_allclose(transform.update(X, state)[2], [4.5, 7, 0.25, True, True], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GROUP_DRO.update(X, GROUP_DRO.init()), "pass `groups=`"),
        (lambda: GROUP_DRO.update(X, GROUP_DRO.init(), groups=[1, 2, 3, 3]), "between 0 and 2"),
        (lambda: GROUP_DRO.update(X, rj.group_dro_transform(2).init(), groups=0), "2 groups"),
        (lambda: rj.group_dro_transform(0), "positive Python int"),
        (lambda: rj.group_dro_transform(2, -0.1), "`step_size` must be"),
        (lambda: rj.cvar_transform(share=95), "pass 0.05"),
        (lambda: rj.chi2_dro_transform(radius=1.0, strength=-1), "`strength` must be"),
    ],
)
def test_misuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
