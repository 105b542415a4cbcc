import json
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from reference import plain_objective
from scipy.special import log_softmax, logsumexp, softmax
from tiny import quiet

import ratejax as rj
from ratejax.models.variables import architecture
from ratejax.training import DivergedError, RunConfig, checkpoints, load_model, step
from ratejax.training.assembly import assemble
from ratejax.training.devices import DeviceData
from ratejax.training.loop import run_epoch
from ratejax.training.objectives import Sizes

DIGITS = rj.data.load("digits")
ONE = jax.devices()[:1]
CNN = RunConfig(
    model="small_cnn",
    epochs=2,
    batch_size=32,
    subset=200,
    validation=50,
    objective="inverse-rate",
    overlap=0.5,
    augmentation="crop",
    learning_rate=0.02,
)


class Linear(nnx.Module):
    def __init__(self, classes=10, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.dense, self.dropout = (
            nnx.Linear(64, classes, rngs=rngs),
            nnx.Dropout(dropout, rngs=rngs),
        )

    def __call__(self, x):
        return self.dense(self.dropout(x.reshape(len(x), -1)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    jax.config.update("jax_disable_most_optimizations", True)  # as in the tests that use it
    folder = tmp_path_factory.mktemp("trained")
    return folder, quiet(CNN, folder)[1]


def test_the_folder_holds_the_run_and_the_model(trained):
    folder, run = trained
    stored, description = rj.read_run(folder), json.loads((folder / "config.json").read_text())
    assert (stored.history, stored.metrics, stored.config) == (run.history, run.metrics, run.config)
    assert (description["format"], description["versions"]["jax"]) == (2, jax.__version__)
    assert RunConfig(**stored.config) == CNN.resolved("cpu", None)
    assert [x["epoch"] for x in run.history] == [1, 2]
    assert run.history[1]["train_nll"] < run.history[0]["train_nll"]
    assert run.history[1]["test_nll"] == run.metrics["test"]["nll"]

    # 797 is no multiple of the batch, so this shows that each example counts once.
    images, labels = DIGITS.splits["test"]
    logits = np.asarray(nnx.jit(lambda model: model(images[..., 0]))(load_model(folder)))
    assert_allclose(stored.logits["test"], logits, atol=1e-5)
    assert_allclose(stored.losses["test"], -log_softmax(logits, 1)[np.arange(797), labels], 1e-4)
    assert {k: len(x) for k, x in stored.losses.items()} == {
        "train": 200,
        "test": 797,
        "validation": 50,
    }


def test_a_finished_run_is_left_as_it_is(trained):
    def contents():
        return {x: x.stat().st_mtime_ns for x in folder.rglob("[!.]*") if x.is_file()}

    folder, run = trained
    before = contents()
    assert quiet(CNN, folder)[1].metrics == run.metrics
    with pytest.raises(ValueError, match=r"another run: lam is 0\.5 there and 2\.0 here"):
        quiet(replace(CNN, lam=2), folder)
    assert contents() == before


def test_four_devices_give_the_result_of_one(trained):
    _, run = quiet(CNN, devices=jax.devices())
    assert_allclose(run.logits["test"], trained[1].logits["test"], atol=2e-3)


@pytest.mark.parametrize("batch_size", [3, 250])
def test_a_batch_need_not_divide_among_the_devices(batch_size):
    config = RunConfig(epochs=1, batch_size=batch_size, learning_rate=0.01)
    runs = (quiet(config, devices=x, model=Linear())[1] for x in (ONE, jax.devices()))
    assert_allclose(*(run.logits["test"] for run in runs), atol=1e-4)


def test_checkpoint_names_of_format_2(trained):
    """Stored runs hold their arrays under these names. Changing one needs a migration."""
    epoch, arrays = checkpoints.restore(trained[0])
    params = {
        f"layers.{i}.{x}" for i in (0, 3, 6, 8) for x in ("conv.kernel", "norm.bias", "norm.scale")
    }
    params |= {"layers.11.bias", "layers.11.kernel"}
    expected = {f"{part}.{x}" for part in ("params", "optimizer.1.0.trace") for x in params}
    expected |= {f"buffers.layers.{i}.norm.{x}" for i in (0, 3, 6, 8) for x in ("mean", "var")}
    assert (epoch, set(arrays)) == (2, expected | {"step", "transform.step", "optimizer.1.1.count"})


def test_foreign_newer_and_damaged_folders_are_refused(trained, tmp_path):
    (tmp_path / "losses.npz").write_text("mine")
    with pytest.raises(ValueError, match="of no known run"):
        quiet(CNN, tmp_path)
    assert [x.name for x in tmp_path.iterdir()] == ["losses.npz"]
    copy = shutil.copytree(trained[0], tmp_path / "copy")
    for path in (copy / "checkpoints").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(ValueError, match="is damaged"):
        load_model(copy)
    (copy / "config.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match="Upgrade ratejax"):
        rj.read_run(copy)


def test_the_recipe_matches_optax():
    config = RunConfig(epochs=3, batch_size=300, weight_decay=0.05)
    trainer = assemble(config, DeviceData(DIGITS, ONE), model=(model := Linear()))
    images, labels = DIGITS.splits["train"]
    images = np.float32((images - images.mean()) / images.std()).reshape(-1, 64)
    sgd = optax.sgd(optax.cosine_decay_schedule(0.1, 9), 0.9, nesterov=True)
    optimizer = optax.chain(optax.add_decayed_weights(0.05), sgd)

    @jax.jit
    def update(params, state, x, y):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(
                x @ params[0] + params[1], y
            ).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params = model.dense.kernel[...], model.dense.bias[...]
    state = optimizer.init(params)
    for _ in range(3):
        batches = trainer.batches()
        assert len(np.unique(batches)) == 900
        for rows in batches:
            params, state = update(params, state, images[rows], labels[rows])
        trainer.history.append({})
    assert_allclose(quiet(config, model=model)[0].network.dense.kernel[...], params[0], atol=1e-5)


def test_a_scan_over_the_epoch_matches_single_steps():
    """Accelerators take the scan, and bfloat16."""

    def after(platform):
        data = DeviceData(DIGITS, ONE)
        data.platform = platform
        config = RunConfig(objective="kl-dro", decay=0.9, augmentation="crop", precision="bfloat16")
        trainer = assemble(config, data, model=Linear(dropout=0.2))
        return run_epoch([trainer]), trainer.state.params

    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-4), after("gpu"), after("cpu"))


def objective_of(logits, labels, groups=None, **settings):
    config = RunConfig(**settings)
    program = step.Program(0, None, config.settings(), config.record, Sizes(12, 4, 2), *[None] * 4)
    transform = program.transform()
    state = transform and transform.init()
    return jax.jit(step.objective_value)(program, logits[None], labels, None, groups, state)[0]


def test_objectives_against_their_formulas():
    rng = np.random.default_rng(0)
    logits, labels = np.float32(3 * rng.normal(size=(12, 4))), rng.integers(4, size=12)
    logs, groups = log_softmax(np.float64(logits), 1), np.arange(12) // 8
    losses = -logs[np.arange(12), labels]
    means = np.array([losses[:8].mean(), losses[8:].mean()])
    expected = [
        ({"objective": "mean"}, losses.mean()),
        ({"objective": "inverse-rate"}, plain_objective(losses, 0.5, 1)),
        ({"objective": "inverse-rate", "overlap": 0.5}, plain_objective(losses, 0.5, 0.5)),
        ({"objective": "tilted-risk"}, 2 * logsumexp(0.5 * losses, b=1 / 12)),
        ({"objective": "label-smoothing"}, 0.9 * losses.mean() - 0.1 * logs.mean()),
        ({"objective": "focal"}, np.mean((1 - np.exp(-losses)) ** 3 * losses)),
        ({"objective": "cvar", "strength": 2}, 2 * np.sort(losses)[6:].mean() - losses.mean()),
        ({"objective": "chi2-dro"}, losses.mean() + np.sqrt(0.1 * losses.var())),
        ({"objective": "group-dro", "step_size": 1}, softmax(means) @ means),
    ]
    for settings, value in expected:
        assert_allclose(objective_of(logits, labels, groups, **settings), value, 1e-5)


def test_cross_view_trains_on_a_blended_second_view_and_keeps_the_first_s_statistics():
    class Normed(Linear):
        def __init__(self):
            super().__init__()
            self.norm = nnx.BatchNorm(10, momentum=0.0, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.norm(super().__call__(x))

    config = RunConfig(objective="cross-view", batch_size=1000, blend=0.4, strength=3)
    trainer = assemble(config, DeviceData(DIGITS), model=(model := Normed()))
    images, labels = DIGITS.splits["train"].take(trainer.batches()[0])
    first = (images - images.mean()) / images.std()
    views = [nnx.clone(model)(x) for x in (first, 0.6 * first + 0.4 * np.roll(first, 1, 0))]
    (log,) = run_epoch([trainer])
    assert_allclose(log["objective"], rj.cross_view_loss(views, labels, strength=3).mean(), 1e-5)
    variance = model.dense(first.reshape(-1, 64)).var(0)
    assert_allclose(trainer.state.buffers["norm"]["var"], variance, 1e-4)


def test_a_folder_without_the_newest_settings_is_the_same_run(trained, tmp_path):
    copy = shutil.copytree(trained[0], tmp_path / "older")
    description = json.loads((copy / "config.json").read_text())
    for name in "blend", "optimizer", "warmup_epochs", "momentum":
        del description["config"][name]
    (copy / "config.json").write_text(json.dumps(description))
    assert quiet(CNN, copy)[1].metrics == rj.read_run(trained[0]).metrics
    assert rj.studies.read_sweep(copy)[0].status == "finished"


@pytest.mark.parametrize("gamma", [0.0, 0.5, 3.0])
def test_focal_gradient_is_finite_for_confident_examples(gamma):
    def focal(logits):
        return objective_of(logits, jnp.zeros(2, int), objective="focal", gamma=gamma)

    assert np.isfinite(jax.grad(focal)(jnp.array([[200.0, 0, 0], [-200, 0, 0]]))).all()


def test_own_model_with_dropout_and_running_lambda_resumes_exactly(tmp_path):
    config, model = (
        RunConfig(epochs=3, objective="inverse-rate", s=6, overlap=0.5, decay=0.9),
        Linear(dropout=0.3),
    )
    before = np.array(model.dense.kernel[...])
    _, unbroken = quiet(config, model=model)
    with pytest.raises(ZeroDivisionError):
        quiet(config, tmp_path, model=model, on_epoch=lambda line: 1 / (line["epoch"] - 2))
    with pytest.raises(ValueError, match="has not finished"):
        rj.read_run(tmp_path)
    _, resumed = quiet(config, tmp_path, model=model)
    assert rj.read_run(tmp_path).history == unbroken.history
    assert_array_equal(resumed.logits["test"], unbroken.logits["test"])
    assert_array_equal(model.dense.kernel[...], before)

    loaded = load_model(tmp_path, Linear(dropout=0.3))
    assert_allclose(loaded(DIGITS.splits["test"].images), resumed.logits["test"], atol=1e-5)
    with pytest.raises(ValueError, match="Linear of your own"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match="other parameters"):
        load_model(tmp_path, Linear(3))
    with pytest.raises(ValueError, match=r"to logits \(2, 10\); it gave \(2, 3\)"):
        quiet(config, model=Linear(3))


def test_a_trained_classifier_can_be_trained_further():
    model, first = quiet(RunConfig(epochs=1), model=Linear())
    _, second = quiet(RunConfig(epochs=0), model=model)
    assert_array_equal(second.logits["test"], first.logits["test"])


def test_target_loss_stops_training_and_is_evaluated():
    _, run = quiet(RunConfig(target_loss=0.3, evaluate_every=100), model=Linear())
    assert [x["train_nll"] < 0.3 for x in run.history] == [False] * (len(run.history) - 1) + [True]
    assert ["test_nll" in x for x in run.history[-2:]] == [False, True]


def test_no_epochs_give_the_initial_model(tmp_path):
    quiet(RunConfig(epochs=0), tmp_path, model=Linear())
    assert rj.read_run(tmp_path).history == []
    assert_array_equal(
        load_model(tmp_path, Linear()).network.dense.kernel[...], Linear().dense.kernel[...]
    )


def test_divergence_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(DivergedError, match=r"diverged in epoch [2-9]"):
        quiet(RunConfig(learning_rate=100, weight_decay=10), tmp_path, model=Linear())
    with pytest.raises(ValueError, match=r"no results.*lower learning rate"):
        rj.read_run(tmp_path)
    assert np.isfinite(load_model(tmp_path, Linear()).network.dense.kernel[...]).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lam": 1}, "does not use `lam`"),
        ({"objective": "inverse-rate", "lam": 1, "s": 1}, "not both"),
        ({"objective": "inverse-rate", "overlap": 2}, "`overlap` must be"),
        ({"objective": "inverse-rate", "s": 4.9, "overlap": 0}, r"saturates.*under 4\.85"),
        ({"objective": "kl-dro", "s": 5.6}, r"saturates.*under 5\.55"),
        ({"objective": "kl-dro", "s": 121, "decay": 0.99}, "saturates"),
        ({"objective": "dro"}, "must be one of"),
        ({"objective": "inverse-rate", "decay": 0.9}, "`decay` needs `s`"),
        ({"objective": "cross-view", "lam": -1}, "`lam` must be at least 0"),
        ({"objective": "cross-view", "blend": 0}, "views would be equal"),
        ({"objective": "group-dro"}, "needs groups"),
        ({"objective": "cvar", "share": 2}, "`share`"),
        ({"warmup_epochs": 200}, "under `epochs`"),
        ({"init_from": "nowhere"}, "nowhere"),
        ({"epochs": 1.5}, "whole number"),
        ({"learning_rate": float("nan")}, "finite"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        quiet(RunConfig(**settings), tmp_path / "run", model=Linear())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("resnet20", "b6254d36"),
        ("vgg11_bn", "b2a0dd47"),
        ("mobilenetv2_x0_5", "5de1f308"),
        ("shufflenetv2_x0_5", "94f851a1"),
        ("repvgg_a0", "2e7b9e56"),
        ("inception", "a0cf0456"),
        ("lenet", "d9fb70fa"),
        ("mlp", "8d58352e"),
    ],
)
def test_architectures_of_format_1(name, start, monkeypatch):
    """A stored run opens only if its model's parameters keep their names and shapes."""
    monkeypatch.setattr(
        rj.models.layers, "_draw", lambda _, key, shape: np.zeros(shape, np.float32)
    )
    network = rj.models.create(name, num_classes=10, rngs=nnx.Rngs(0))
    assert architecture(network)[:8] == start
