from dataclasses import replace

import filelock
import pytest
from numpy.testing import assert_allclose

import ratejax as rj
from ratejax.studies import Sweep, run_sweep
from ratejax.training import loop, step
from ratejax.training.trainer import Trainer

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


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (Sweep(lam=(1,)), "No run of this sweep uses `lam`"),
        (Sweep(data=("a/x.npz", "b/x.npz")), "share a name"),
        (Sweep(model=("mlp", "vgg11_bn")), "VGG needs images"),
        (Sweep(model="mlp", objective="kl-dro", s=(0.1, 9)), "saturates"),
        (Sweep(seed=()), "no runs"),
    ],
)
def test_mistakes_stop_a_sweep_before_it_starts(sweep, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_sweep(sweep, tmp_path, progress=False)
    assert not list(tmp_path.iterdir())


def test_jobs_compile_once_go_past_divergence_and_skip_what_is_done(tmp_path, monkeypatch):
    traced, objective = [], step._objective
    monkeypatch.setattr(step, "_objective", lambda *x: traced.append(1) or objective(*x))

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
    single = run_sweep(SWEEP, tmp_path / "single", progress=False)
    assert [x.status for x in single] == ["finished"] * 2 + ["diverged"] * 2
    assert len(traced) == 1

    together = run_sweep(SWEEP, tmp_path / "together", replicas=4, progress=False)
    assert [x.status for x in together] == [x.status for x in single]
    for one, other in zip(single[:2], together[:2], strict=True):
        logits = (rj.read_run(x.folder).logits["test"] for x in (one, other))
        assert_allclose(*logits, atol=1e-5)

    monkeypatch.delattr(Trainer, "open")
    assert run_sweep(SWEEP, tmp_path / "single", progress=False) == single
    with pytest.raises(ValueError, match="epochs is 2 there and 3 here"):
        run_sweep(replace(SWEEP, epochs=3), tmp_path / "single", progress=False)


@pytest.mark.parametrize(("seconds_together", "faster"), [(1.5, True), (2.5, False)])
def test_vmap_is_chosen_by_measurement(seconds_together, faster, monkeypatch):
    clock = [0.0]

    def epoch(trainers, _):
        clock[0] += seconds_together if len(trainers) > 1 else 1

    monkeypatch.setattr(loop, "run_epoch", epoch)
    monkeypatch.setattr(loop.time, "perf_counter", lambda: clock[0])
    assert loop.faster_together(["one", "other"]) is faster
