"""Arrays as people have them are read rightly, or refused with the remedy."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import X

import ratejax as rj

GROUPS = np.array([0, 0, 1, 1])


def stepped(transform):
    return lambda x, **kw: transform.update(x, transform.init(), groups=GROUPS, **kw)[0]


# Those that ignore a shift of the losses, and those that move with it.
SPREADS = {
    "cgf": lambda x, **kw: rj.cgf(x, 0.5, **kw),
    "rate": lambda x, **kw: rj.rate(x, 0.5, **kw),
    "inverse_rate": lambda x, **kw: rj.inverse_rate(x, 0.1, **kw),
    "implicit_weights": lambda x, **kw: rj.implicit_weights(x, s=0.1, **kw)[..., 0],
}
LEVELS = {
    "kl_dro": lambda x, **kw: rj.kl_dro(x, 0.1, **kw),
    "tilted_risk": lambda x, **kw: rj.tilted_risk(x, 0.5, **kw),
    "cvar": lambda x, **kw: rj.cvar(x, 0.6, **kw),
    "chi2_dro": lambda x, **kw: rj.chi2_dro(x, 0.1, **kw),
    "group_means": lambda x, **kw: rj.group_means(x, GROUPS, 2, **kw)[0][1],
    "regularized_loss": lambda x, **kw: rj.regularized_loss(x, lam=0.5, **kw),
    "transform": stepped(rj.combine(rj.cvar_transform(share=0.6), rj.group_dro_transform(2))),
}
FUNCTIONS = SPREADS | LEVELS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_reads_numpy_rightly(name):
    function, ones = FUNCTIONS[name], np.ones(4)
    with pytest.raises(ValueError, match=r"column of shape \(4, 1\)"):
        function(X[:, None])

    def read(x, weights=ones, where=ones):  # one form of call, so one compilation
        return function(x, weights=weights, where=where)

    last = np.array([False, False, False, True])
    expected = read(X, where=~last)
    assert expected != read(X)
    assert read(np.ma.array([0, 1, 2, -100], mask=last)) == expected
    assert read(X, np.ma.array(ones, mask=last)) == expected
    for weights in 1e-50 * ones, 1e50 * ones, np.float32(1e-40 * ones):
        assert_allclose(read(X, weights), read(X), rtol=1e-6)
    assert_allclose(read(X, np.where(last, 1, 1e-50), ~last), expected, rtol=1e-6)
    offset = 1e8 if name in SPREADS else 1e3
    assert_allclose(read(offset + np.float64(X)), read(X) + offset * (name in LEVELS), rtol=1e-6)


def test_known_values():
    assert_allclose(
        rj.inverse_rate(np.ma.masked_equal([1, 2, 3, -100], -100), 0.1), 0.3605, atol=5e-5
    )
    assert_allclose(rj.inverse_rate(X[:, None], 0.1, axis=0), [1.100083879], rtol=1e-6)
    assert_array_equal(rj.inverse_rate(X[:, None], 0.1, axis=-1), 0)
    # Each row has its own origin, which a masked loss does not move.
    rows = np.c_[np.array([[1e12], [-1e8], [0]]) + X, [0, 1e300, np.nan]]
    assert_allclose(rj.inverse_rate(rows, 0.1, where=np.arange(5) < 4), 1.100083879, rtol=1e-6)
    assert_allclose(rj.inverse_rate(10**10 + np.int64(X), 0.1), 1.100083879, rtol=1e-6)
    # A weight that float32 cannot hold still counts as the extreme.
    assert rj.kl_dro(X, np.inf, weights=[1, 1, 1, 1e-50]) == 7


def test_other_functions_keep_the_digits_of_an_offset():
    losses = 1e8 + np.float64(X)
    averaged = rj.augmented_losses(lambda key: losses, jax.random.key(0), 2)
    assert_allclose(rj.inverse_rate(averaged, 0.1), 1.100083879, rtol=1e-6)
    assert_allclose(rj.distance_from_init([losses], [np.full(4, 1e8)]), 54**0.5, rtol=1e-6)


def test_centring_keeps_tiny_losses_apart():
    assert_allclose(rj.tilt(np.array([1e-20, 2e-20, 1, 5]), s=np.inf).s, np.log(4), rtol=1e-6)


@pytest.mark.parametrize("copies", [1, 500])
def test_sketches_keep_offsets_and_masks(copies):
    losses = np.ma.masked_equal(np.tile(np.r_[1e8 + 3 + np.float64(X), -100], copies), -100)
    whole = rj.merge(rj.sketch(losses), rj.sketch(losses))
    assert_allclose(rj.inverse_rate(whole, [0.1, 5]), [1.100083879, 2.5], rtol=1e-5)
    assert_allclose(rj.kl_dro(whole, 0.1), 1e8 + 6.77, rtol=1e-7)
    with pytest.raises(ValueError, match="one constant"):
        rj.sketch(losses, weights=np.full(len(losses), 1e-50))


def test_a_running_transform_remembers_each_batch_at_its_own_origin():
    transform, batches = rj.kl_dro_transform(s=0.1, decay=1.0), np.array([[0.0, 1], [2, 7]])
    state = transform.init()
    for losses in 1e8 + batches:
        _, state, info = transform.update(losses, state)
    assert_allclose(info.lam, float(reference.mp_solve((-X).tolist(), [1] * 4, "s", 0.1)), 1e-5)


class Frame:
    columns = ("first", "second")

    def __array__(self, dtype=None, copy=None):
        return np.stack([X, 2 * X], axis=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rj.kl_dro(Frame(), 0.1), "table of shape"),
        (lambda: rj.kl_dro(1e50 * np.float64(X), 0.1), "beyond float32"),
        (lambda: rj.sketch(X[:, None]), "column"),
        (lambda: jax.eval_shape(rj.kl_dro, np.zeros((2, 4, 1)), 0.1), "column"),
        (lambda: rj.kl_dro(X, 0.1, where=[0, 0, -1e9, -np.inf]), "additive attention mask"),
        (lambda: rj.kl_dro(X, 0.1, where=[1, 0.5, 1, 1]), "nor weights"),
        (lambda: rj.kl_dro([np.ma.masked_equal(X, 7)] * 2, 0.1), "np.ma.stack"),
        (lambda: rj.kl_dro(X, np.ma.masked_equal(X, 7)), "lose its mask"),
        (lambda: rj.kl_dro(X, 0.1, per="token", axis=0), "not both"),
        (lambda: rj.kl_dro(rj.Sketch.empty(), 0.1, per="token"), "pass them to"),
    ],
)
def test_what_is_ambiguous_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_slope_in_a_weight_of_zero_is_that_from_above(name):
    if name == "transform":  # its groups' weights are constants in the gradient
        function = stepped(rj.chi2_dro_transform(radius=0.1))
    else:
        function = FUNCTIONS[name]
    run = jax.jit(jax.value_and_grad(lambda w, x, kept: function(x, weights=w, where=kept)))
    weights, everyone = np.array([2.0, 5, 0, 1]), np.ones(4, bool)
    with jax.enable_x64():
        for loss in -1.0, 2.0, 9.0:
            losses = np.array([0, 1, loss, 7])
            value, slopes = run(weights, losses, everyone)
            near, far = (
                run(weights + h * (weights == 0), losses, everyone)[0] for h in (1e-5, 2e-5)
            )
            assert_allclose(slopes[2], (4 * near - far - 3 * value) / 2e-5, rtol=1e-6)
        assert run(weights, losses, weights > 0)[1][2] == 0
        for loss in np.nan, np.inf, -np.inf, 1e300, -1e300:
            slopes = run(weights, np.array([0, 1, loss, 7]), everyone)[1]
            assert np.isfinite(slopes).all()
            assert np.isfinite(loss) or slopes[2] == 0


def test_slopes_at_zero_weights_in_float32():
    slopes = jax.grad(lambda w: rj.tilted_risk([0, 1, 2], 1, weights=w))(jnp.array([2.0, 0, 5]))
    assert_allclose(slopes[1], float(mp.e / (2 + 5 * mp.e**2) - mp.mpf(1) / 7), rtol=1e-5)
    for risk in rj.kl_dro, rj.chi2_dro:  # saturated, so any weight on a larger loss moves it
        slopes = jax.grad(lambda w, risk=risk: risk(X, 50.0, weights=w))(jnp.array([0.0, 1, 1, 0]))
        assert slopes[0] == 0
        assert 1e18 < slopes[3] < np.inf


def test_a_far_loss_of_no_weight_spoils_no_slope():
    losses, weights = np.float32([0, 1e-30, -1, 1e30]), np.float32([1, 1, 0.01, 0])
    assert np.isfinite(jax.grad(lambda w: rj.chi2_dro(losses, 0.4, weights=w))(weights)).all()


def test_the_slope_in_the_weight_of_a_sequence():
    tokens, weights = np.float32([[0, 0, 9], [0, 2, 9], [1, 3, 9]]), jnp.array([2.0, 0, 5])
    slopes = jax.grad(
        lambda w: rj.tilted_risk(tokens, 1, weights=w, where=tokens < 9, per="sequence")
    )(weights)
    assert_allclose(slopes[1], -0.07306, atol=1e-5)


def test_lam_leans_toward_the_tail():
    plain = np.log(np.mean(np.exp(np.outer([0.5, -0.5], X)), axis=1))
    assert_allclose(rj.cgf(X, 0.5, tail="upper"), plain[0] - 1.25, rtol=1e-6)
    assert_allclose(rj.tilted_risk(X, 0.5, tail="lower"), -2 * plain[1], rtol=1e-6)
    assert_allclose(
        stepped(rj.tilted_risk_transform(lam=0.5, tail="lower"))(X), -2 * plain[1], 1e-6
    )
