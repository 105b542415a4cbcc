import io

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import ratejax as rj

RNG = np.random.default_rng(0)
LOSSES = np.float32(RNG.exponential(size=400))


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.optimized
def test_rate_mirrors_the_inverse_rate_and_marks_saturation(ax):
    assert rj.plots.inverse_rate(LOSSES, ax=ax, resamples=200) is ax
    (s, a), (saturated_s, saturated_a) = (line.get_data() for line in ax.lines[:2])
    assert_allclose(a, rj.inverse_rate(LOSSES, s), 1e-5)
    assert_allclose([saturated_s[0], *saturated_a], [np.log(400), a[-1], a[-1]], 1e-6)
    assert len(ax.collections) == 1
    mirrored = rj.plots.rate(LOSSES, ax=Figure().subplots(), resamples=0)
    assert_allclose(mirrored.lines[0].get_data(), (a, s), 1e-5)
    assert not mirrored.collections


def test_the_upper_tail_and_its_band_follow_the_groups(ax):
    documents = np.arange(400) // 10
    losses = LOSSES + 3 * RNG.random(40, np.float32)[documents]
    s, worst = rj.plots.kl_dro(losses, ax=ax, groups=documents).lines[0].get_data()
    band = rj.bootstrap(rj.kl_dro, losses, s[:-1], groups=documents)
    assert_allclose(worst, [*band.estimate, losses.max()], 1e-5)
    drawn = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([drawn.min(), drawn.max()], [np.nanmin(band.low), np.nanmax(band.high)], 1e-4)


def test_one_sketch_gives_a_curve_without_a_band(ax):
    s, a = rj.plots.inverse_rate(rj.sketch(LOSSES), ax=ax, resamples=0).lines[0].get_data()
    assert_allclose(
        a, rj.plots.inverse_rate(LOSSES, ax=Figure().subplots()).lines[0].get_ydata(), 1e-5
    )
    assert s[-1] == pytest.approx(np.log(400))


def test_cgf(ax):
    lam, cgf = rj.plots.cgf(LOSSES, ax=ax, resamples=0).lines[0].get_data()
    assert_allclose(cgf, np.log(np.exp(np.outer(lam, LOSSES.mean() - LOSSES)).mean(1)), atol=1e-6)


def test_labels_stay_text(ax):
    labels = r"$\bad{ cost$", "_hidden", "<b>&"
    for label in labels:
        rj.plots.rate(LOSSES, ax=ax, label=label, resamples=0)
    with mpl.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file := io.StringIO(), format="svg")
    for shown in *labels[:2], "&lt;b&gt;&amp;":
        assert f"{shown}</text>" in file.getvalue()


def test_implicit_weights_are_the_library_s(ax):
    curve = rj.plots.implicit_weights(LOSSES, ax=ax, lams=[0.5]).lines[0].get_data()
    assert_allclose(
        np.interp(np.exp(-LOSSES), *curve), rj.implicit_weights(LOSSES, lam=0.5), atol=1e-4
    )


def test_reliability(ax):
    logits = np.log([[0.75, 0.25]] * 4 + [[0.05, 0.95]] * 2)
    rj.plots.reliability(logits, np.array([0, 0, 1, 1, 1, 1]), ax=ax)
    assert_allclose(np.float64(ax.lines[0].get_data()), [[0.75, 0.95], [0.5, 1]], 1e-6)
    # Wilson's interval for 2 of 4.
    assert_allclose(ax.collections[0].get_segments()[0][:, 1], [0.15, 0.85], atol=1e-3)


def test_simulated_deviations_lie_under_the_chernoff_bound(ax):
    bound, simulated = (
        x.get_data() for x in rj.plots.chernoff(LOSSES, ax=ax, sizes=[20]).lines[:2]
    )
    assert simulated[1][0] == pytest.approx(0.53, abs=0.02)
    assert (simulated[1] < np.interp(simulated[0], *bound)).all()
