import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import X, plain_objective

import ratejax as rj

LOSSES = reference.sample("lognormal", 40)


def test_the_split_counts_valid_examples_for_every_overlap():
    overlaps = np.arange(21) / 20
    run = jax.jit(
        jax.vmap(
            lambda x, m, o: rj.regularized_loss(x, lam=0.7, overlap=o, where=m), (None, None, 0)
        )
    )
    for n in range(1, 41):
        kept = np.random.default_rng(n).permutation(40) < n
        expected = [plain_objective(LOSSES[kept], 0.7, overlap) for overlap in overlaps]
        got = run(np.where(kept, LOSSES, np.nan), kept, overlaps)
        assert_allclose(got, expected, rtol=2e-6, atol=1e-6)


def test_given_s_with_weights():
    weights = np.linspace(0.5, 2, 40)
    lam = reference.mp_solve(LOSSES[:30].tolist(), weights[:30], "s", 0.4)
    tilted = reference.mp_tilt(LOSSES[:30].tolist(), weights[:30], lam).tilted_mean
    expected = 2 * np.average(LOSSES[10:], weights=weights[10:]) - float(tilted)
    assert_allclose(
        rj.regularized_loss(LOSSES, s=0.4, overlap=0.5, weights=weights), expected, rtol=2e-6
    )


def test_gradient_has_constant_implicit_weights():
    gradient = jax.grad(lambda x: rj.regularized_loss(x, lam=0.5, overlap=0.5))(X)
    q = np.exp(-0.5 * X[:3])
    assert_allclose(gradient, np.r_[0, 2 / 3, 2 / 3, 2 / 3] - np.r_[q / q.sum(), 0], rtol=2e-6)


@pytest.mark.parametrize("lam", [1e-3, 1.0])
@pytest.mark.parametrize("n", [40, 6000])
def test_an_outlier_in_the_first_set_does_not_cancel(n, lam):
    losses = reference.sample("outlier", n)
    got = rj.regularized_loss(losses, lam=lam, overlap=0.0)
    assert_allclose(got, plain_objective(losses, lam, 0), rtol=1e-5)


def test_saturated_objective():
    assert_allclose(
        rj.regularized_loss(X + 1, s=np.log(3) + 1e-3, overlap=0.5), 26 / 3 - 1, rtol=1e-6
    )


def test_a_nan_in_neither_set_still_shows():
    assert np.isnan(rj.regularized_loss([1, np.nan, 2], lam=0.5, overlap=0.0))


def test_a_key_shuffles_the_split():
    keys, ordered = jax.random.split(jax.random.key(0), 3), np.sort(LOSSES)
    got = jax.vmap(lambda key: rj.regularized_loss(ordered, lam=0.5, overlap=0.0, key=key))(keys)
    for key, value in zip(keys, got, strict=True):
        shuffled = ordered[jax.random.permutation(key, 40)]
        assert_allclose(value, plain_objective(shuffled, 0.5, 0), rtol=2e-6)


def test_tokens_and_sequences():
    kept = np.arange(8) < np.array([8, 3, 0, 5, 1])[:, None]
    tokens = np.where(kept, LOSSES.reshape(5, 8), np.nan)
    means = np.array(
        [row[mask].mean() for row, mask in zip(tokens, kept, strict=True) if mask.any()]
    )
    for options, examples in [
        ({"per": "token"}, tokens[kept]),
        ({"axis": None}, tokens[kept]),
        ({"per": "sequence"}, means),
    ]:
        value, gradient = jax.value_and_grad(rj.regularized_loss)(
            jnp.asarray(tokens), lam=0.5, overlap=0.5, where=kept, **options
        )
        assert_allclose(value, plain_objective(examples, 0.5, 0.5), rtol=2e-6)
        assert (gradient[~kept] == 0).all()
        assert_allclose(gradient.sum(), 1, rtol=1e-5)

    weights = np.float32([1, 2, 3, 4, 5])
    got = rj.regularized_loss(tokens, lam=0.5, where=kept, weights=weights, per="sequence")
    assert_allclose(got, rj.regularized_loss(means, lam=0.5, weights=[1, 2, 4, 5]), rtol=2e-6)
