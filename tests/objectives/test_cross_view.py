import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp, rel_entr, softmax

import ratejax as rj

RANDOM = np.random.default_rng(0)
LOGITS = np.float32(3 * RANDOM.normal(size=(3, 5, 4)) + 20)
LABELS = RANDOM.integers(4, size=5)


def plain(logits, lam, strength, predicted=None):
    logs = log_softmax(np.float64(logits), -1)
    predicted = np.exp(logs).mean(0) if predicted is None else predicted
    cumulants = logsumexp(lam * (logs - logs.mean(0)), 0, b=1 / len(logs))
    return -logs.mean(0)[range(5), LABELS] + strength * np.sum(predicted * cumulants, -1) / lam


def test_it_matches_its_formula_under_vmap():
    lams = np.float32([1e-3, 0.5, 1, 30])
    found = jax.vmap(lambda lam: rj.cross_view_loss(LOGITS, LABELS, lam=lam, strength=3))(lams)
    assert_allclose(found, [plain(LOGITS, lam, 3) for lam in np.float64(lams)], 1e-5)


def test_at_lambda_1_the_penalty_is_the_divergence_from_the_mean_prediction():
    p = softmax(np.float64(LOGITS), -1)
    expected = -np.log(p[:, range(5), LABELS]) + 2 * rel_entr(p.mean(0), p).sum(-1)
    assert_allclose(rj.cross_view_loss(LOGITS, LABELS), expected.mean(0), 1e-5)


def test_a_confident_example_keeps_its_digits():
    with mpmath.workdps(60):
        p = mpmath.matrix([[1 / (1 + mpmath.exp(x * z)) for x in (-1, 1)] for z in (30, 36)])
        middle = [(p[0, y] + p[1, y]) / 2 for y in (0, 1)]
        terms = (middle[y] * mpmath.log(middle[y] / p[v, y]) for y in (0, 1) for v in (0, 1))
        expected = float(sum(terms) - mpmath.log(p[0, 0] * p[1, 0]) / 2)
    assert_allclose(rj.cross_view_loss([[30.0, 0], [36, 0]], 0), expected, 1e-5)


def test_the_gradient_holds_the_prediction_fixed():
    gradient = jax.grad(lambda x: rj.cross_view_loss(x, LABELS, lam=0.5).sum())(LOGITS)
    change = 1e-6 * np.random.default_rng(1).normal(size=LOGITS.shape)
    fixed = softmax(np.float64(LOGITS), -1).mean(0)
    up, down = (plain(LOGITS + x, 0.5, 2, fixed).sum() for x in (change, -change))
    assert_allclose(np.sum(np.asarray(gradient) * change), (up - down) / 2, 1e-4)


def test_the_slope_in_lambda_is_right_down_to_0_and_the_gradient_finite_up_to_infinity():
    def total(logits, lam):
        return rj.cross_view_loss(logits, LABELS, lam=lam).sum()

    lams = np.float32([0, 1e-30, 1e-8, 1e-5, 1e-3, 0.1, np.inf])
    values, (gradients, slopes) = jax.vmap(jax.value_and_grad(total, (0, 1)), (None, 0))(
        LOGITS, lams
    )
    assert_allclose(values[::6], [plain(LOGITS, 1, 0).sum(), plain(LOGITS, 1e9, 2).sum()], 1e-5)
    assert np.isfinite(gradients).all()
    for lam, slope in zip(np.float64(lams[:-1]), slopes, strict=False):
        up, down = (plain(LOGITS, lam + x, 2).sum() for x in (2e-4, -2e-4))
        assert_allclose(slope, (up - down) / 4e-4, 1e-4)


def test_a_class_that_one_view_rules_out_costs_all_or_nothing():
    logits = [[0, 0], [0, -np.inf]]
    assert rj.cross_view_loss(logits, 0) == np.inf
    assert_allclose(
        [rj.cross_view_loss(logits, 0, **{x: 0}) for x in ("lam", "strength")], np.log(2) / 2
    )


def test_masks_and_ruled_out_classes_are_ignored_and_a_nan_shows():
    logits = np.pad(LOGITS, ((0, 0), (0, 0), (0, 1)), constant_values=-np.inf)
    logits[1, 2, 0], kept = np.nan, np.arange(5) != 2
    assert list(np.isnan(rj.cross_view_loss(logits, LABELS))) == list(~kept)
    losses, pull = jax.vjp(lambda x: rj.cross_view_loss(x, LABELS, where=kept), logits)
    assert_allclose(losses, plain(LOGITS, 1, 2) * kept, 1e-5)
    gradient = np.asarray(pull(np.ones(5, np.float32))[0])
    assert losses[2] == 0
    assert np.isfinite(gradient).all()
    assert not gradient[:, 2].any()


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (LOGITS[0], {}, "Stack the logits"),
        (LOGITS[:1], {}, "two or more views"),
        (LOGITS, {"where": np.ones((3, 5), bool)}, "whole examples"),
        (LOGITS, {"lam": -1}, "at least 0"),
        (LOGITS, {"strength": [1, 2]}, "Use vmap"),
    ],
)
def test_mistakes_are_named(logits, options, message):
    with pytest.raises(ValueError, match=message):
        rj.cross_view_loss(logits, LABELS, **options)


def test_many_classes_give_the_same():
    def total(logits):
        return rj.cross_view_loss(logits, LABELS, lam=0.5).sum()

    wide = np.pad(LOGITS, ((0, 0), (0, 0), (0, 60)), constant_values=-np.inf)
    few, many = (jax.jit(jax.value_and_grad(total))(x) for x in (LOGITS, wide))
    assert_allclose(many[0], few[0], 1e-6)
    assert_allclose(many[1][..., :4], few[1], atol=1e-6)
