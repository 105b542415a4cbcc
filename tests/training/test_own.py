"""A user's own model, data, optimizer, objective and callback."""

import json
import re
from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from tiny import Tiny, examples, quiet

import ratejax as rj
from ratejax.runs.folder import RunFolder
from ratejax.runs.metrics import explosion
from ratejax.studies import write_report
from ratejax.training import DivergedError, RunConfig, load_model, train
from ratejax.training.assembly import assemble
from ratejax.training.devices import DeviceData
from ratejax.training.loop import run_epoch

X, Y = examples(8)
GROUPS = np.array(["a", "b", "b", "c"] * 12)
DATA = rj.data.from_arrays((X[:36], Y[:36], GROUPS[:36]), (X[36:], Y[36:], GROUPS[36:]))
CONFIG = RunConfig(epochs=3, batch_size=12)
ON_ONE = DeviceData(DATA, jax.devices()[:1])


def parts(rate=0.05, step_size=0.1, **changes):
    optimizer = optax.adamw(optax.linear_schedule(rate, 0, 9))
    objective = rj.group_dro_transform(num_groups=3, step_size=step_size)
    return {"model": Tiny(), "data": DATA, "optimizer": optimizer, "objective": objective} | changes


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    jax.config.update("jax_disable_most_optimizations", True)  # as in the tests that use it
    folder, lines = tmp_path_factory.mktemp("own"), []
    return folder, quiet(CONFIG, folder, **parts(), on_epoch=lines.append)[1], lines


def test_everything_of_one_s_own_resumes_bit_for_bit(finished, tmp_path):
    _, unbroken, lines = finished
    with pytest.raises(ZeroDivisionError):
        quiet(CONFIG, tmp_path, **parts(), on_epoch=lambda line: 1 / (line["epoch"] - 2))
    resumed = quiet(CONFIG, tmp_path, **parts())[1]
    assert resumed.history == unbroken.history == lines
    assert_array_equal(resumed.logits["test"], unbroken.logits["test"])


def test_groups_reach_the_objective_the_metrics_and_the_folder(finished):
    run = rj.read_run(finished[0])
    assert_array_equal(run.groups["test"], GROUPS[36:])
    right, losses = run.logits["test"].argmax(1) == Y[36:], run.losses["test"]
    masks = [GROUPS[36:] == name for name in "abc"]
    assert run.metrics["test"]["worst_group_top1"] == min(right[x].mean() for x in masks)
    assert_allclose(
        run.metrics["test"]["worst_group_nll"], max(losses[x].mean() for x in masks), 1e-6
    )
    assert np.ptp(run.history[-1]["weights"]) > 0
    (table,) = write_report(finished[0]).tables[1:]
    assert {"worst group %", run.config["objective"]} <= {*table.heads, *table.rows[0]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate": 0.0500001}, "optimizer is own-"),
        ({"optimizer": None}, "and sgd here"),
        ({"step_size": 0.2}, "objective is own-"),
        ({"objective": None}, "and mean here"),
        ({"model": Tiny(dropout=0.5)}, "initial model"),
        ({"model": Tiny(seed=1)}, "initial model"),
        ({"data": DATA._replace(groups={"train": GROUPS[1:37]})}, "hash of the groups"),
    ],
)
def test_a_folder_refuses_another_part(finished, changes, message):
    with pytest.raises(ValueError, match=f"another run.*{message}"):
        quiet(CONFIG, finished[0], **parts(**changes))


def test_after_an_upgrade_only_the_state_tells_parts_apart(finished, monkeypatch):
    monkeypatch.setattr("ratejax.runs.formats.version", lambda _: "later")
    assert quiet(CONFIG, finished[0], **parts(rate=1))[1].metrics == finished[1].metrics
    with pytest.raises(ValueError, match="of another model, optimizer or objective"):
        quiet(CONFIG, finished[0], **parts(optimizer=optax.sgd(0.1)))


def test_a_run_records_the_versions_that_had_a_part_in_it(tmp_path, monkeypatch):
    def stop_after(epoch, version):
        monkeypatch.setattr("ratejax.runs.formats.version", lambda _: version)
        with suppress(ZeroDivisionError):
            quiet(CONFIG, tmp_path, **parts(), on_epoch=lambda x: 1 / (x["epoch"] - epoch))
        stored = rj.runs.read_description(tmp_path)
        later = [(x["after_epoch"], x["versions"]["jax"]) for x in stored["resumed"]]
        return [stored["versions"]["jax"], *later]

    assert stop_after(1, "first") == ["first"]
    monkeypatch.setattr("ratejax.runs.formats.version", lambda _: "killed before a checkpoint")
    own = {name: x for name, x in parts().items() if name != "data"}
    assemble(CONFIG, ON_ONE, RunFolder(tmp_path), **own).close()
    assert stop_after(2, "second") == ["first", (1, "second")]
    assert stop_after(0, "second") == ["first", (1, "second")]
    assert stop_after(0, "after the end") == ["first", (1, "second")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": optax.adam}, "`init` and `update`"),
        ({"objective": "cvar"}, "Names go in `config`"),
        ({"objective": rj.group_dro_transform(num_groups=2)}, "`groups`"),
        ({"data": (X, Y)}, "from_arrays"),
        ({"model": None}, "set `model` to mlp"),
        ({"on_epoch": []}, "`on_epoch`"),
    ],
)
def test_a_part_that_cannot_serve_says_why(changes, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        quiet(CONFIG, tmp_path / "run", **parts(**changes))
    assert not list(tmp_path.iterdir())


def test_adamw_with_a_warm_up_is_optax_s():
    config = replace(
        CONFIG, optimizer="adamw", warmup_epochs=1, learning_rate=0.1, weight_decay=0.2
    )
    own = optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 3, 9), weight_decay=0.2)
    runs = (quiet(config, model=Tiny(), data=DATA, optimizer=x)[1] for x in (None, own))
    assert_allclose(*(run.logits["test"] for run in runs), atol=1e-5)


def test_an_optimizer_that_reads_the_loss_and_a_combined_objective():
    both = rj.combine(rj.tilted_risk_transform(lam=0.1), rj.cvar_transform(share=0.5))
    options = parts(optimizer=optax.polyak_sgd(), objective=both)
    first, _, last = quiet(CONFIG, **options)[1].history
    assert last["objective"] < first["objective"]
    assert (last["0.converged"], last["1.converged"], last["0.lam"]) == (1, 1, pytest.approx(0.1))


def test_a_run_starts_from_a_finished_one(finished, tmp_path):
    config = replace(CONFIG, epochs=0, init_from=finished[0])
    run = quiet(config, tmp_path / "next", model=Tiny(seed=5), data=DATA)[1]
    assert_array_equal(run.logits["test"], finished[1].logits["test"])
    with pytest.raises(ValueError, match="init_from is given there and None here"):
        quiet(replace(config, init_from=None), tmp_path / "next", model=Tiny(seed=5), data=DATA)
    with pytest.raises(ValueError, match=r"epochs is 3 there and 4 here.*--init-from"):
        quiet(replace(CONFIG, epochs=4), finished[0], **parts())
    (tmp_path / "next/summary.json").unlink()
    with pytest.raises(ValueError, match="has not finished"):
        quiet(RunConfig(init_from=tmp_path / "next"), model=Tiny(), data=DATA)


def test_a_trained_model_keeps_its_normalisation_on_other_data(finished):
    config, trained = replace(CONFIG, epochs=0), load_model(finished[0], Tiny())
    shifted = rj.data.from_arrays((X[:36] + 2, Y[:36]), (X[36:], Y[36:]))
    for start, model in (finished[0], Tiny()), (None, trained):
        further, run = quiet(replace(config, init_from=start), model=model, data=shifted)
        assert_allclose(run.logits["test"], finished[1].logits["test"], atol=1e-6)
        assert further.mean == trained.mean
    with pytest.raises(ValueError, match="Scale them alike"):
        quiet(config, model=trained, data=rj.data.from_arrays((255 * X, Y)))


def two_layers():
    rngs = nnx.Rngs(0)
    hidden = (
        nnx.Linear(8, 16, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Linear(16, 5, rngs=rngs),
    )
    return nnx.Sequential(*hidden, nnx.Linear(5, 3, rngs=rngs))


def products(lowered):
    """The operands' type and the precision of each product in a program."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
    return [(re.search(r": \(tensor<[\dx]*(\w+)>", x)[1], "HIGHEST" in x) for x in lines]


def test_a_model_of_one_s_own_gets_the_precision_and_keeps_it(tmp_path):
    config = replace(CONFIG, precision="bfloat16")
    run = quiet(config, tmp_path, model=two_layers(), data=DATA)[1]
    loaded = load_model(tmp_path, load_model(tmp_path, two_layers()))
    predict = jax.jit(lambda x: loaded(x))
    assert products(predict.lower(X[36:])) == [("bf16", True), ("bf16", True), ("f32", True)]
    assert_allclose(predict(X[36:]), run.logits["test"], atol=1e-6)
    loaded.precision = "float32"
    assert products(jax.jit(lambda x: loaded(x)).lower(X)) == [("f32", True)] * 3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_accelerator_rounds_no_float32_product(precision, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    data = DeviceData(rj.data.from_arrays(examples(4, 4)), jax.devices()[:1])
    rngs, layers = nnx.Rngs(0), rj.models.layers
    model = nnx.Sequential(layers.Conv(1, 2, 3, rngs), layers.flatten, layers.Dense(32, 3, rngs))
    run = assemble(replace(CONFIG, precision=precision), data, model=model)
    step = data.train_steps.trace(run.program, data.examples, run.state, run.batches())
    found = set(products(step.lower(lowering_platforms=("cuda",))))
    assert found == {("f32", True), ("f32" if precision == "float32" else "bf16", True)}
    alone = jax.jit(lambda x: model.layers[-1](x)).lower(np.ones((2, 32), jnp.bfloat16))
    assert [highest for _, highest in products(alone)] == [True]


def test_no_two_passes_share_a_dropout_mask():
    masks = []

    class Watched(Tiny):
        def __call__(self, x):
            jax.debug.callback(lambda mask: masks.append(bytes(mask)), self.dropout(jnp.ones(64)))
            return self.dense(x)

    run_epoch([assemble(replace(CONFIG, objective="cross-view"), ON_ONE, model=Watched())])
    jax.effects_barrier()
    assert len(masks) == len(set(masks)) == 6


def test_a_loss_that_explodes_and_stays_finite_is_no_result(tmp_path):
    config = replace(CONFIG, learning_rate=30, weight_decay=0.5)
    with pytest.raises(DivergedError, match="exploded"):
        quiet(config, tmp_path, model=Tiny(), data=DATA)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["train_nll"] > 100
    assert rj.studies.read_sweep(tmp_path)[0].status == "diverged"


@pytest.mark.parametrize(
    ("losses", "test", "peak"),
    [
        ([1e9, 1.1], 1.1, 1e9),
        ([1e9, 0.5], 0.6, None),
        ([3, 1.2], 30, None),
        ([1.1], 1e7, 1e7),
        ([1, 4, 1.2], 1.2, 4),
    ],
    ids=["dead", "recovered", "slow", "last step", "relapsed"],
)
def test_what_counts_as_an_explosion(losses, test, peak):
    history = [{"objective": x, "train_nll": x, "test_nll": test} for x in losses]
    assert explosion(history, Y) == peak


def test_the_gap_regularizer_by_name_resumes_and_equals_one_s_own(tmp_path, capsys):
    named, given = replace(CONFIG, objective="gap", seed=4), {"model": Tiny(), "data": DATA}
    with pytest.raises(ZeroDivisionError):
        quiet(named, tmp_path, **given, on_epoch=lambda line: 1 / (line["epoch"] - 2))
    resumed = train(named, tmp_path, **given)[1]
    assert f"pull {resumed.history[-1]['pull']:.4f}" in capsys.readouterr().err
    own = rj.gap_transform(36, 3, key=jax.random.key(4))
    unbroken = quiet(replace(CONFIG, seed=4), **given, objective=own)[1]
    assert_allclose(resumed.logits["test"], unbroken.logits["test"], 1e-5)
    assert resumed.history[-1]["visited"] == 1
    with pytest.raises(ValueError, match="between 0 and 9"):
        quiet(CONFIG, **given, objective=rj.gap_transform(10, 3))


def test_an_objective_gets_only_the_keywords_that_it_takes():
    plain = rj.LossTransform(tuple, lambda losses, state: (losses.mean(), state, {}))
    runs = (quiet(CONFIG, model=Tiny(), data=DATA, objective=x)[1] for x in (plain, None))
    assert_allclose(*(run.logits["test"] for run in runs), 1e-5)
