"""The gap regularizer, against a plain account of it, and on models that are known to overfit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import entropy

import ratejax as rj

N, CLASSES = 400, 3
TRANSFORM = rj.gap_transform(N, CLASSES)
RNG = np.random.default_rng(0)
LOGITS, LABELS = np.float32(3 * RNG.normal(size=(N, CLASSES))), RNG.integers(CLASSES, size=N)
IDS = np.arange(N)


def assert_close(found, expected, rtol=0.0, atol=0.0):
    jax.tree.map(partial(assert_allclose, rtol=rtol, atol=atol), found, expected)


def withheld(transform, n, classes=CLASSES):
    """The examples whose losses have no gradient."""
    options = {"logits": np.zeros((n, classes)), "ids": np.arange(n)}
    return jax.grad(lambda x: transform.update(x, transform.init(), **options)[0])(jnp.ones(n)) == 0


def pulling(state):
    """As if training had lately gone well, so that one batch of random logits leaves some pull."""
    return state._replace(
        pull=jnp.float32(0.5), moments=state.moments._replace(training_entropy=jnp.float32(1e4))
    )


def objective(logits, state, ids=IDS, labels=LABELS, **options):
    losses = rj.log_loss(logits, labels, where=options.get("where"))
    value, *rest = TRANSFORM.update(losses, state, logits=logits, ids=ids, **options)
    return value, rest


step = jax.jit(jax.value_and_grad(objective, has_aux=True))
update = jax.jit(TRANSFORM.update)


@pytest.fixture(scope="module")
def state():
    """After one epoch, and with the pull on."""
    return pulling(step(LOGITS, TRANSFORM.init())[0][1][0])


def test_steps_against_a_plain_account():
    apart, memory, moments, pull = np.asarray(withheld(TRANSFORM, N)), {}, np.zeros(3), 0.0
    fit = np.zeros(2)
    state, rng, pulls = TRANSFORM.init(), np.random.default_rng(1), []
    for overfits in [True] * 12 + [False] * 12:
        ids = rng.permutation(N)[:100]
        labels, noise = LABELS[ids], rng.normal(size=(100, CLASSES))
        right = np.eye(CLASSES)[labels]
        logits = (
            np.where(apart[ids, None], 3 * noise, noise + 3 * right)
            if overfits
            else right + noise / 10
        )
        (value, (state, info)), slopes = step(np.float32(logits), state, ids, labels)

        p, soft, out = softmax(logits, 1), softmax(logits / 3, 1), apart[ids]
        losses = -np.log(p[np.arange(100), labels])
        gaps = losses - entropy(p, axis=1)
        moments += (np.stack([gaps, gaps**2, losses], 1)[out] - moments).sum(0) / 20
        error = np.sqrt((moments[1] - moments[0] ** 2) / 20)
        fit += (np.c_[losses, losses - gaps][~out] - fit).sum(0) / 380
        gap = min(moments[0], moments[2] - fit[0])
        most = 0.8 * np.clip(2 * fit[1] / fit[0] - 1, 0, 1)
        pull = np.clip(pull + (gap - error / 2) / moments[2] / 4, 0, most)
        shares = pull * np.array([i in memory for i in ids])
        past = np.stack([memory.get(i, x) for i, x in zip(ids, soft, strict=True)])
        terms = (1 - shares) * losses + shares * 9 * entropy(past, soft, axis=1)
        expected = (1 - shares[:, None]) * (p - np.eye(CLASSES)[labels])
        expected += shares[:, None] * 3 * (soft - past)
        memory |= dict(zip(ids, (past + soft) / 2, strict=True))

        assert_allclose([value, info.pull, info.gap], [terms[~out].mean(), pull, gap], 2e-4, 1e-5)
        assert_allclose(info.visited, len(memory) / N)
        assert_allclose(info.regularizer, (terms - losses)[~out].mean(), atol=1e-4)
        assert_allclose(slopes, expected * ~out[:, None] / (~out).sum(), atol=1e-5)
        pulls.append(pull)
    assert max(pulls) == 0.8 > pulls[-1]


@pytest.mark.parametrize(("n", "count"), [(1000, 47), (50_000, 335)])
def test_the_withheld_are_few_and_spread_over_sorted_or_interleaved_classes(n, count):
    first, second = (
        np.flatnonzero(withheld(rj.gap_transform(n, CLASSES, key=jax.random.key(x)), n))
        for x in (1, 2)
    )
    assert abs(len(first) - count) <= 3
    assert not np.array_equal(first, second)
    for classes in first % 10, first * 10 // n:
        assert np.abs(np.bincount(classes, minlength=10) - count / 10).max() <= 4


def test_masked_examples_count_as_absent(state):
    kept = IDS % 3 > 0
    dirty = np.where(kept[:, None], LOGITS[::-1], np.nan)
    masked, slopes = step(dirty, state, np.where(kept, IDS, -1), where=kept)
    alone, expected = step(dirty[kept], state, IDS[kept], LABELS[kept])
    assert_close((masked, slopes[kept]), (alone, expected), rtol=1e-5, atol=1e-6)
    assert not slopes[~kept].any()
    assert masked[1][1].pull > 0.1

    (value, (after, _)), slopes = step(dirty, state, where=np.zeros(N, bool))
    assert value == 0 == np.abs(slopes).max()
    assert_close(after, state)


def test_the_scale_of_weights_and_the_shape_of_tokens_do_not_matter(state):
    weights, logits = 1.0 + IDS % 4, LOGITS[::-1]
    flat = objective(logits, state, weights=weights)
    rows = (x.reshape(20, 20, *x.shape[1:]) for x in (logits, IDS, LABELS, 1e6 * weights))
    tokens = objective(next(rows), state, next(rows), next(rows), weights=next(rows), per="token")
    assert_close(flat, tokens, rtol=1e-5)
    assert abs(flat[0] - objective(logits, state)[0]) > 1e-3


@pytest.mark.parametrize("fault", ["trained", "withheld", "id"])
def test_a_bad_batch_gives_nan_and_leaves_the_state(fault, state):
    logits, ids = LOGITS[::-1].copy(), IDS.copy()
    row = np.argmax(withheld(TRANSFORM, N) == (fault == "withheld"))
    if fault == "id":
        ids[row] = N
    else:
        logits[row, 0] = np.nan
    (value, (after, info)), slopes = step(logits, state, ids)
    assert np.isnan(value) and np.isnan(slopes).any() and not info.converged  # noqa: PT018
    assert_close(after, state)


def test_binary_logits_and_classes_that_are_ruled_out():
    one, two = LOGITS[:, :1], np.c_[np.zeros(N, np.float32), LOGITS[:, 0]]
    found = []
    for logits in one, two, np.c_[two, np.full(N, -np.inf, np.float32)]:
        transform = rj.gap_transform(N, logits.shape[1])

        def value(z, state, transform=transform):
            return transform.update(rj.log_loss(z, LABELS % 2), state, logits=z, ids=IDS)[:2]

        state = pulling(value(logits[::-1], transform.init())[1])
        (result, _), slopes = jax.value_and_grad(value, has_aux=True)(logits, state)
        assert np.isfinite(slopes).all()
        found.append(result)
    assert_allclose(found, found[0], 1e-5)


def test_a_class_that_only_a_later_visit_rules_out(state):
    logits = np.where([True, True, False], LOGITS, -np.inf)
    (value, _), slopes = step(logits, state, IDS, LABELS % 2)
    assert np.isfinite([value, *slopes.ravel()]).all()


def test_no_pull_while_the_model_is_sure_of_its_mistakes_in_training():
    """As at a start with large logits, to which the memory would else hold it."""
    state, apart = TRANSFORM.init(), withheld(TRANSFORM, N)
    for scale in range(30, 20, -1):
        logits = np.float32(scale * np.eye(CLASSES)[(LABELS + (apart | (IDS % 4 == 0))) % CLASSES])
        state, info = step(logits, state)[0][1]
        assert info.pull == 0


def test_microbatches_combinations_and_strict_types(state):
    def loss_fn(scale, batch):
        logits = scale * batch["x"]
        return {"losses": rj.log_loss(logits, batch["y"]), "logits": logits}

    batch = {"x": LOGITS[::-1], "y": LABELS}
    value, rest = objective(2 * batch["x"], state)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        parts = rj.microbatched_value_and_grad(loss_fn, TRANSFORM, 3)
        found = jax.jit(partial(parts, ids=IDS))(2.0, batch, state)
    slope = np.sum(step(2 * batch["x"], state)[1] * batch["x"])
    assert_close(found, ((value, tuple(rest)), slope), rtol=1e-4)

    both = rj.combine(TRANSFORM, rj.tilted_risk_transform(lam=0.0))
    combined = rj.transformed_loss(loss_fn, both)(2.0, batch, (state, both.init()[1]), ids=IDS)
    assert_allclose(combined[0], value, 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ids": None}, TypeError, "row in the training set"),
        ({"ids": IDS + 1}, ValueError, "between 0 and 399"),
        ({"ids": IDS[:5]}, ValueError, "one of `ids`"),
        ({"ids": LABELS}, ValueError, "may hold labels"),
        ({"logits": LOGITS[:, :2]}, ValueError, "`num_classes` is 3"),
        ({"logits": softmax(LOGITS, 1)}, ValueError, "are probabilities"),
        ({"per": "sequence"}, ValueError, "each token"),
        ({"state": rj.gap_transform(9, CLASSES).init()}, ValueError, "memory of shape"),
    ],
)
def test_mistakes_are_named(options, error, message):
    usual = {"state": TRANSFORM.init(), "logits": LOGITS, "ids": IDS}
    with pytest.raises(error, match=message):
        TRANSFORM.update(np.ones(N), **usual | options)


@pytest.mark.parametrize("factor", [3, 0.01, 1 + 4 * (LABELS == 2), IDS % 2])
def test_scaled_losses_do_not_switch_it_off_unseen(factor, state):
    logits = LOGITS / 10  # as at the start of a training
    losses = np.float32(factor * rj.log_loss(logits, LABELS))
    with pytest.raises(ValueError, match="not the log losses"):
        TRANSFORM.update(losses, state, logits=logits, ids=IDS)
    value, after, info = update(losses, state, logits=logits, ids=IDS)
    assert np.isnan(value) and not info.converged  # noqa: PT018
    assert_close(after, state)


def test_traced_probabilities_are_not_taken_for_logits(state):
    losses, probabilities = rj.log_loss(LOGITS, LABELS), softmax(LOGITS, 1)
    assert np.isnan(update(losses, state, logits=probabilities, ids=IDS)[0])


@pytest.mark.parametrize("classes", [2, 1000])
def test_log_losses_in_bfloat16_are_accepted(classes):
    transform, rng = rj.gap_transform(N, classes), np.random.default_rng(2)
    offsets = rng.choice([-1, 0, 1], (N, 1)) * 10 ** rng.uniform(0, 3, (N, 1))
    logits = np.float32(10 ** rng.uniform(-3, 3, (N, 1)) * rng.normal(size=(N, classes)) + offsets)
    for labels in logits.argmax(1), logits.argmin(1):  # the two ends of the range
        for smoothing in 0.0, 0.1:
            soft = optax.smooth_labels(np.eye(classes)[labels], smoothing)
            losses = optax.softmax_cross_entropy(jnp.bfloat16(logits), jnp.bfloat16(soft))
            assert transform.update(losses, transform.init(), logits=logits, ids=IDS)[2].converged


def test_a_memory_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="201 GB"):
        rj.gap_transform(10**6, 50_257)


@pytest.mark.optimized
@pytest.mark.parametrize(("n", "features", "most"), [(1000, 300, 0.75), (20_000, 5, 1.01)])
def test_it_restrains_a_model_that_overfits_and_spares_one_that_does_not(n, features, most):
    """Logistic regression on labels that the first five features explain in part."""
    transform, optimizer = rj.gap_transform(n, 4), optax.sgd(optax.cosine_decay_schedule(0.3, 2000))

    def test_loss(regularized, key):
        keys = jax.random.split(key, 4)
        x = jax.random.normal(keys[0], (n + 5000, features))
        y = jax.random.categorical(keys[1], x[:, :5] @ jax.random.normal(keys[2], (5, 4)))

        def loss(weights, state, ids):
            losses = rj.log_loss(logits := x[ids] @ weights, y[ids])
            value, state, _ = transform.update(losses, state, logits=logits, ids=ids)
            return jnp.where(regularized, value, losses.mean()), state

        def advance(carry, ids):
            weights, moments, state = carry
            slopes, state = jax.grad(loss, has_aux=True)(weights, state, ids)
            updates, moments = optimizer.update(slopes, moments)
            return (weights + updates, moments, state), None

        weights, batches = jnp.zeros((features, 4)), jax.random.randint(keys[3], (2000, 50), 0, n)
        start = weights, optimizer.init(weights), transform.init()
        return rj.log_loss(x[n:] @ jax.lax.scan(advance, start, batches)[0][0], y[n:]).mean()

    run = jax.jit(test_loss)
    for key in jax.random.split(jax.random.key(0), 4):
        assert run(True, key) < most * run(False, key)


def test_a_prediction_that_equals_its_memory_feels_only_its_share_of_the_label(state):
    batch = IDS[:100], LABELS[:100]
    plain = step(LOGITS[:100], TRANSFORM.init(), *batch)[1]
    (_, (_, info)), slopes = step(LOGITS[:100], state, *batch)
    assert info.pull > 0.1
    assert_allclose(slopes, (1 - info.pull) * plain, atol=1e-8)
