"""Logits and labels as PyTorch, Keras and scikit-learn give them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax

import ratejax as rj

RNG = np.random.default_rng(0)
LOGITS = np.float32(2 * RNG.normal(size=(40, 3)))
LABELS = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(1)
BINARY = np.float32(LOGITS[:, :1] - LOGITS[:, 1:2])


def cross_view(logits, labels):
    return rj.cross_view_loss(np.stack([logits, logits]), labels)


FUNCTIONS = rj.log_loss, rj.metrics, rj.fit_temperature, cross_view
every_function = pytest.mark.parametrize("function", FUNCTIONS)


@every_function
def test_forms_of_labels_and_logits(function):
    expected = function(LOGITS, LABELS)
    for labels in LABELS[:, None], np.float32(LABELS), np.eye(3)[LABELS]:
        assert_allclose(function(LOGITS, labels), expected, rtol=1e-5)
    for logits in 1e8 + np.float64(LOGITS), log_softmax(LOGITS, 1):
        assert_allclose(function(logits, LABELS), expected, rtol=1e-5, atol=1e-6)


@every_function
def test_one_binary_logit(function):
    labels = LABELS == 0
    expected = function(np.c_[0 * BINARY, BINARY], np.int32(labels))
    for form in labels, np.float32(labels), np.int64(labels)[:, None]:
        assert_allclose(function(BINARY, form), expected, rtol=1e-5)


@every_function
@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (softmax(LOGITS, 1), LABELS, "logarithm of the probabilities"),
        (np.eye(3)[LABELS], softmax(LOGITS, 1), "the labels second"),
        (expit(BINARY), LABELS == 0, "sigmoid"),
        (LOGITS, np.where(LABELS, LABELS, -100), "ignore_index"),
        (LOGITS, LABELS + 1, "from 0"),
        (BINARY, 2.0 * (LABELS == 0) - 1, "between 0 and 1"),
        (LOGITS, LOGITS > 0, "multi-label"),
        (LOGITS, LOGITS, "probabilities of the classes"),
        (LOGITS, LABELS / 2, "whole numbers"),
        (LOGITS, np.array(list("abc"))[LABELS], "return_inverse"),
    ],
)
def test_what_cannot_be_what_the_name_says(function, logits, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(logits, labels)


def test_shapes_that_do_not_fit_are_told_how():
    with pytest.raises(ValueError, match=r"logits\[:, None\]"):
        rj.log_loss(BINARY[:, 0], LABELS == 0)
    with pytest.raises(ValueError, match=r"logits\[..., None\]"):
        rj.log_loss(BINARY[:, 0], np.float32(LABELS == 0))
    with pytest.raises(ValueError, match="moveaxis"):
        rj.log_loss(np.zeros((2, 3, 8, 8)), np.zeros((2, 8, 8), int))


def test_logits_that_only_resemble_probabilities_are_taken():
    for logits in np.zeros((40, 3)), np.full((40, 3), 1 / 3), expit(LOGITS):
        assert_allclose(
            rj.log_loss(logits, LABELS), -log_softmax(logits, 1)[range(40), LABELS], 1e-6
        )
    assert_allclose(rj.log_loss([[1.0, 0], [0, 1]], [0, 1]), np.log1p(np.exp(-1)), rtol=1e-6)


def test_masked_arrays_hide_examples():
    labels = np.ma.masked_equal(np.where(LABELS, LABELS, -100), -100)
    kept, losses = ~labels.mask, rj.log_loss(LOGITS, labels)
    assert_array_equal(losses.mask, labels.mask)
    assert_allclose(losses.compressed(), rj.log_loss(LOGITS, LABELS)[kept], rtol=1e-6)
    assert_array_equal(rj.metrics(LOGITS, labels), rj.metrics(LOGITS[kept], LABELS[kept]))
    confidences = np.ma.array([[0.95], [1.0], [5.0]], mask=[0, 0, 1])
    assert_allclose(rj.calibration_error(confidences, [1, 0, 7]), 0.475, rtol=1e-6)


def test_calibration_refuses_labels_and_logits():
    confidences = softmax(LOGITS, 1).max(1)
    for arguments in (confidences, LABELS), (LABELS == 0, confidences):
        with pytest.raises(ValueError, match="predictions == labels"):
            rj.calibration_error(*arguments)
    assert np.isnan(jax.jit(rj.calibration_error)(confidences, LABELS))
    with pytest.raises(ValueError, match="not logits or percentages"):
        rj.calibration_error(100 * confidences, LABELS == 0)
    with pytest.raises(ValueError, match="argmax"):
        rj.calibration_error(softmax(LOGITS, 1), LABELS)


def test_collecting_padded_tokens():
    logits, labels = LOGITS.reshape(8, 5, 3), LABELS.reshape(8, 5)
    mask = np.arange(5) < np.array([5, 2, 0, 4, 3, 1, 3, 2])[:, None]
    padded = np.where(mask, labels, -100)
    batches = [
        (logits[at], padded[at], np.int64(mask[at])) for at in np.s_[np.s_[:4], np.s_[4:, :3]]
    ]
    losses, expected = rj.collect_losses(np.asarray, batches), rj.log_loss(LOGITS, LABELS)
    assert_array_equal(losses.mask, ~mask)
    assert np.isnan(losses.data[~mask]).all()
    assert_allclose(losses.compressed(), expected[mask.ravel()], rtol=1e-6)
    sketch = rj.collect_sketch(np.asarray, batches)
    assert sketch.weights.sum() == pytest.approx(mask.sum())
    assert_allclose(rj.kl_dro(sketch, 0.1), rj.kl_dro(losses, 0.1, per="token"), rtol=1e-5)

    squares = rj.collect_losses(lambda x: x[..., 0], batches, lambda x, y: (x - y) ** 2)
    assert_allclose(squares.compressed(), ((logits[..., 0] - labels) ** 2)[mask], rtol=1e-6)
    with pytest.raises(ValueError, match=r"\(inputs, targets, mask\)"):
        rj.collect_losses(np.asarray, [(logits, labels)])
    with pytest.raises(ValueError, match="shift it"):
        rj.collect_losses(lambda x: x[:, 1:, 0], [(logits, labels[:, 1:], mask)], np.subtract)
