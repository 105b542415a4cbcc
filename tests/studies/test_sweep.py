from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import filelock
import jax
import pytest
from numpy.testing import assert_allclose
from tiny import quiet

import ratejax as rj
from ratejax.studies import Sweep, preset, read_sweep, run_sweep, timing
from ratejax.studies.runner import estimate_time
from ratejax.training import devices, step

# A γ of 1e39 is infinite in float32, so those runs diverge.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in cast")
SWEEP = Sweep(
    model="mlp",
    epochs=2,
    subset=128,
    batch_size=64,
    objective="focal",
    gamma=(1, 1e39),
    seed=(0, 1),
)


def test_each_objective_is_crossed_with_its_own_settings():
    objectives = "mean", "inverse-rate", "kl-dro"
    sweep = Sweep(data="x/cats.npz", objective=objectives, lam=(1,), s=(0.1,), overlap=(0, 1))
    assert [path.removeprefix("cats/resnet20/") for path in sweep.runs()] == [
        "mean/seed0",
        "inverse-rate-lam1.0-overlap0.0/seed0",
        "inverse-rate-lam1.0-overlap1.0/seed0",
        "inverse-rate-overlap0.0-s0.1/seed0",
        "inverse-rate-overlap1.0-s0.1/seed0",
        "kl-dro-s0.1/seed0",
    ]
    assert len(Sweep(model=("lenet", "mlp"), width=(1, 2)).runs()) == 3


def test_the_presets_are_the_published_experiments():
    talk = list(preset("talk").runs().values())
    assert (len({x.model for x in talk}), {x.epochs for x in talk}) == (19, {200})
    grid = {(rho, lam) for rho in (0, 0.5, 1) for lam in (0.001, 0.01, 0.1, 0.5, 1, 2)}
    assert {(x.overlap, x.lam) for x in talk} == {*grid, (None, None)}

    ablation = preset("ablation", seed=0).runs()
    assert {x.overlap for x in ablation.values()} == {None, 0.5}
    assert len({(x.weight_decay, x.augmentation, x.objective) for x in ablation.values()}) == 8
    assert preset("ablation", seed=0, without=()).runs().items() < ablation.items()

    tuning = Counter(x.objective for x in preset("cpu").runs().values())
    assert sorted(tuning.values()) == [1, 6, 6, 6, 6]
    assert len(preset("cpu", objective="inverse-rate", s=0.2).runs()) == 6 + 3
    with pytest.raises(ValueError, match="uses `gamma`"):
        preset("cpu", objective="mean", gamma=2).runs()


def test_a_dry_run_times_each_family_once_and_downloads_nothing(monkeypatch):
    timed = []

    def measure(config, _):
        timed.append(config.model)
        return timing._Speed(compiling=7, training=1, evaluating=0.25)

    monkeypatch.setattr(timing, "_measure", measure)
    monkeypatch.delattr("ratejax.data.cifar.download")
    monkeypatch.setattr("ratejax.data.cifar._SHAPE", (4, 4, 3))  # as many, and quicker to hash
    sweep = preset("talk", model="small_cnn", epochs=3, evaluate_every=2)
    one_run = 3 * 45_000 + 0.25 * (2 * 15_000 + 45_000)
    assert estimate_time(sweep, None, 0, 1) == (38, 38 * one_run + 4 * 7)
    assert estimate_time(sweep, None, 1, 2) == (19, 19 * one_run + 2 * 7)
    timed.clear()
    _, both = estimate_time(replace(sweep, model=("resnet32", "resnet20")), None, 0, 1)
    assert timed == ["resnet20"]
    assert 2 < both / (38 * one_run) < 3


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (Sweep(lam=(1,)), "No run of this sweep uses `lam`"),
        (Sweep(data=("a/x.npz", "b/x.npz")), "share a name"),
        (Sweep(model=("mlp", "vgg11_bn")), "VGG needs images"),
        (Sweep(model="mlp", objective="kl-dro", s=(0.1, 9)), "saturates"),
        (Sweep(seed=()), "no runs"),
        (Sweep(without="augmentation"), "no augmentation or no weight decay to go without"),
        (Sweep(model="mlp", objective="cross-view", blend=(0, 0.3)), "views would be equal"),
        (Sweep(without="l2"), "takes weight-decay and augmentation"),
        (Sweep(model="mlp", data=("digits", "nowhere.npz")), "no file or folder"),
    ],
)
def test_mistakes_stop_a_sweep_before_it_starts(sweep, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        run_sweep(sweep, tmp_path, progress=False)
    assert not list(tmp_path.iterdir())


def test_jobs_compile_once_go_past_divergence_and_skip_what_is_done(tmp_path, monkeypatch):
    traced, objective = [], step.objective_value
    monkeypatch.setattr(step, "objective_value", lambda *x: traced.append(1) or objective(*x))

    paths = [tmp_path / "single" / path for path in SWEEP.runs()]
    paths[0].mkdir(parents=True)
    with filelock.FileLock(paths[0] / ".lock"):
        parts = [
            run_sweep(SWEEP, tmp_path / "single", job=i, jobs=3, progress=False) for i in (2, 1, 0)
        ]
    assert [[x.status for x in part] for part in parts] == [
        ["diverged"] * 2,
        ["finished"],
        ["busy"],
    ]
    assert [x.status for x in read_sweep(tmp_path)] == ["missing", "finished", *["diverged"] * 2]
    single = run_sweep(SWEEP, tmp_path / "single", progress=False)
    assert [x.status for x in single] == ["finished"] * 2 + ["diverged"] * 2
    assert len(traced) == 1

    together = run_sweep(SWEEP, tmp_path / "together", replicas=4, progress=False)
    assert [x.status for x in together] == [x.status for x in single]
    for one, other in zip(single[:2], together[:2], strict=True):
        logits = (rj.read_run(x.folder).logits["test"] for x in (one, other))
        assert_allclose(*logits, atol=1e-5)

    monkeypatch.delattr("ratejax.studies.runner.assemble")
    assert run_sweep(SWEEP, tmp_path / "single", progress=False) == single
    with pytest.raises(ValueError, match=r"epochs is 2 there and 3 here.*--init-from"):
        run_sweep(replace(SWEEP, epochs=3), tmp_path / "single", progress=False)


@pytest.mark.parametrize(
    ("cost_together", "error", "replicas"),
    [(1.5, None, 2), (2.5, None, 1), (0, ValueError, 1), (0, jax.errors.JaxRuntimeError, 1)],
)
def test_an_accelerator_s_trial_decides_how_runs_train(
    cost_together, error, replicas, tmp_path, monkeypatch
):
    """The real steps run, as on an accelerator. Only their cost and a full memory are made up."""
    clock, widths, set_up = [0.0], [], devices.DeviceData.__init__

    def as_accelerator(data, dataset, _=None):
        set_up(data, dataset, jax.devices()[:1])
        steps = data.train_steps

        def charged(*inputs):
            widths.append(width := len(inputs[-1]) if inputs[-1].ndim == 3 else 1)
            if error and width > 1:
                raise error("RESOURCE_EXHAUSTED: Out of memory allocating 1 byte.")
            first_call = widths.count(width) == 1  # compiling must not count
            clock[0] += (cost_together if width > 1 else 1) + 100 * first_call * width**2
            return steps(*inputs)

        data.platform, data.train_steps = "gpu", charged

    monkeypatch.setattr(devices.DeviceData, "__init__", as_accelerator)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    sweep = replace(SWEEP, gamma=1, precision="float32")
    outcomes = run_sweep(sweep, tmp_path, progress=False)
    assert widths[-4 // replicas :] == [replicas] * (4 // replicas)
    # The trial's epochs are thrown away.
    alone = quiet(outcomes[1].config)[1]
    assert_allclose(rj.read_run(outcomes[1].folder).logits["test"], alone.logits["test"], atol=1e-5)
