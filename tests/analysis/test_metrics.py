import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, top_k_accuracy_score

import ratejax as rj


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    logits = np.float32(3 * rng.normal(size=(2000, 8)))
    labels, p = (
        (logits + 2 * rng.gumbel(size=logits.shape)).argmax(1),
        softmax(np.float64(logits), 1),
    )
    accuracy, confidence = calibration_curve(
        p.argmax(1) == labels, p.max(1), n_bins=10, strategy="uniform"
    )
    counts = np.histogram(p.max(1), 10, (0, 1))[0]
    expected = (
        *(top_k_accuracy_score(labels, p, k=k) for k in (1, 5)),
        log_loss(labels, p),
        np.log(p[np.arange(2000), labels]).var(),
        np.average(np.abs(accuracy - confidence), weights=counts[counts > 0]),
    )
    assert_allclose(rj.metrics(logits, labels), expected, 1e-5)


def test_full_confidence_lies_in_the_last_bin():
    assert rj.calibration_error([0.95, 1], [True, False]) == pytest.approx(0.475)


def test_tied_logits_score_chance_and_a_nan_shows():
    logits, labels = np.zeros((10, 10), np.float32), np.arange(10)
    assert_allclose(rj.metrics(logits, labels)[:2], [0.1, 0.5], 1e-6)
    logits[3, 3] = np.nan
    assert np.isnan(rj.metrics(logits, labels)).all()
