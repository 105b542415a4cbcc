import jax
import numpy as np
import pytest
from scipy.stats import binom

import ratejax as rj
from ratejax.analysis import comparisons, influence
from ratejax.analysis.held_out import held_out

pytestmark = pytest.mark.optimized
N, TRIALS = 400, 120
ROWS, DOCUMENTS = np.arange(N), np.arange(N) // 8
LOSSES = np.float32(np.random.default_rng(0).exponential(size=N))


def test_pairing_finds_a_difference_that_chance_hides_without_it():
    undecided = rj.compare(
        LOSSES, 1.02 * LOSSES, paired=False, key=jax.random.key(0), resamples=200
    )
    assert undecided == ("cannot tell", 0, 0)
    assert "within chance" in undecided.reason
    smoother = rj.compare(LOSSES, 1.02 * LOSSES, paired=True)
    rougher = rj.compare(1.02 * LOSSES, LOSSES, paired=True)
    assert (smoother.verdict, rougher.verdict) == ("smoother", "rougher")
    assert smoother[1:] == rougher[1:]
    assert smoother.beta == pytest.approx(float(rj.inverse_rate(LOSSES, smoother.s)), 1e-5)
    assert rj.effective_size(LOSSES, smoother.s) >= 50


def test_a_shift_is_not_a_difference():
    assert rj.compare(LOSSES, LOSSES + 1, paired=True).verdict == "cannot tell"


def test_a_constant_is_smoother_and_few_groups_decide_nothing():
    assert rj.compare(0 * LOSSES, LOSSES, paired=True).verdict == "smoother"
    assert "groups" in rj.compare(LOSSES, 9 * LOSSES, paired=True, groups=ROWS // 99).reason


def differences(first, second, groups, paired=True):
    """Of the mean, and of the bad tail."""
    pools = (held_out(x, groups).pool() for x in (first, second))
    curves = (influence.curve(x, np.array([0, 0.1]), True) for x in pools)
    return list(comparisons.differences(*curves, [0, 1], paired, 0.95))


def in_documents(rng):
    return rng.uniform(0, 1, N) * rng.uniform(0.2, 2, N // 8)[DOCUMENTS]


def verdicts(draw, groups, factor=1, paired=True):
    rng, found = np.random.default_rng(1), []
    for _ in range(TRIALS):
        first, second = draw(rng) * [[1], [factor]]
        smoother = rj.compare(first, second, paired=paired, groups=groups)
        found.append([x.verdict for x in (smoother, *differences(first, second, groups, paired))])
    return np.sum(np.array(found) != "cannot tell", axis=0)


CASES = {
    "documents": lambda rng: np.stack([in_documents(rng), in_documents(rng)]),
    "heavy": lambda rng: rng.lognormal(0, 1.5, (2, N)),
    "heavy, shared": lambda rng: rng.lognormal(0, 1.5, N) * rng.lognormal(0, 0.3, (2, N)),
}


@pytest.mark.parametrize(
    ("case", "groups"),
    [("documents", DOCUMENTS), ("documents", None), ("heavy", ROWS), ("heavy, shared", ROWS)],
)
def test_false_verdicts_are_as_rare_as_the_level_says(case, groups):
    assert verdicts(CASES[case], groups).max() <= binom.ppf(0.999, TRIALS, 0.05)


def test_the_documents_fool_a_test_that_ignores_them_and_hide_no_large_difference():
    assert verdicts(CASES["documents"], ROWS).min() > 0.15 * TRIALS
    assert verdicts(CASES["documents"], None, factor=1.7).min() > 0.9 * TRIALS


def test_past_a_heavy_tail_only_the_end_toward_zero_is_given():
    heavy = np.random.default_rng(0).lognormal(0, 2, N) ** 1.2
    mean, tail = differences(heavy, heavy + 1 + LOSSES, ROWS)
    assert (mean.verdict, mean.low) == ("lower", None)
    assert mean.difference < mean.high < 0
    assert (tail.verdict, tail.low, tail.high) == ("cannot tell", None, None)


def test_rare_large_losses_do_not_hide_a_tenfold_difference():
    rng = np.random.default_rng(0)
    for _ in range(10):
        accurate = np.logaddexp(0, 4 * rng.normal(size=N) - 8)
        lost = 15 * accurate.std() * rng.exponential(size=N)
        assert rj.compare(accurate, lost, paired=True, groups=ROWS).verdict == "smoother"


def test_models_that_never_disagree_get_no_interval():
    mean, _ = differences(LOSSES > 2, LOSSES > 2, ROWS)
    assert mean[:4] == (0, None, None, "cannot tell")
