"""Reports on run folders that are written here, so that the right answers are known."""

import csv
import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import ratejax as rj
from ratejax.runs.plan import Plan, extend_plan
from ratejax.studies import Sweep, read_sweep, tables, write_report
from ratejax.studies.ablation import ablation_figures
from ratejax.studies.selection import methods

LABELS = np.arange(200, dtype=np.int32) % 8
SPLITS = "train", "validation", "test"
SWEEP = Sweep(
    data="cats.npz",
    model=("mlp", "lenet"),
    objective=("mean", "focal"),
    gamma=(1, 2),
    seed=(0, 1, 2),
    validation=0.1,
)


def write_run(folder, config, skills, sha256="a"):
    """A finished run whose labels' logits stand out by each split's skill."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(config.seed)
    logits = {
        split: np.float32(3 * (random.normal(size=(200, 8)) + skill * np.eye(8)[LABELS]))
        for split, skill in skills.items()
    }
    found = {
        k: {m: float(x) for m, x in rj.metrics(v, LABELS)._asdict().items()}
        for k, v in logits.items()
    }
    np.savez(folder / "logits.npz", **logits)
    np.savez(folder / "labels.npz", **dict.fromkeys(logits, LABELS))
    np.savez(folder / "losses.npz", **{k: rj.log_loss(v, LABELS) for k, v in logits.items()})
    described = {"config": asdict(config), "data": {"sha256": sha256}, "architecture": "b"}
    (folder / "config.json").write_text(json.dumps({"format": 1, "parameters": 1} | described))
    (folder / "metrics.jsonl").write_text(
        json.dumps({"epoch": 1, "test_nll": found["test"]["nll"]})
    )
    (folder / "summary.json").write_text(json.dumps({"epochs": 1, "metrics": found}))


def write_sweep(out, sweep=SWEEP, splits=SPLITS):
    """γ = 1 is best on validation data. On test data γ = 2 is, and γ = 1 wins only for the MLP."""
    planned = {path: config.resolved("cpu", "crop-flip") for path, config in sweep.runs().items()}
    extend_plan(out, Plan({path: asdict(config) for path, config in planned.items()}, {}), {})
    for path, config in planned.items():
        validation = {None: 1.5, 1: 2, 2: 1}[config.gamma]
        test = {None: 1.5, 1: 2 if config.model == "mlp" else 1, 2: 3}[config.gamma]
        skills = {"train": 9, "validation": validation, "test": test}
        write_run(out / path, config, {split: skills[split] for split in splits})


def diverge(folder):
    (folder / "summary.json").unlink()
    (folder / "diverged.txt").write_text("Training diverged.")


def report(folder, **options):
    shown = write_report(folder, **options).tables
    return {x.title: [dict(zip(x.heads, row, strict=True)) for row in x.rows] for x in shown}


def records(folder, name):
    return list(csv.DictReader((folder / f"report/{name}.csv").read_text("utf-8").splitlines()))


WINS = "Wins against the mean loss"


def test_settings_are_chosen_on_validation_data_and_judged_on_test_data(tmp_path):
    write_sweep(tmp_path)
    for select in "nll", "top1", "scaled_nll":
        shown = report(tmp_path, select=select)
        assert [shown[WINS][0][x] for x in ("top-1 %", "NLL", "NLL at T")] == ["1/2"] * 3
        assert [row["setting"] for row in shown["lenet on cats"]] == ["", "gamma 1"]


def test_the_last_pull_is_shown_for_the_runs_that_log_one(tmp_path):
    write_sweep(tmp_path, Sweep(model="mlp", objective=("mean", "gap"), seed=(0, 1)))
    assert report(tmp_path)["mlp on digits"][1]["pull"] == "(2 of 2 logs unreadable)"
    for seed, pull in enumerate([0.78, 0.0]):
        folder = tmp_path / f"digits/mlp/gap/seed{seed}"
        (folder / "metrics.jsonl").write_text(f'{{"pull": 0.1}}\n{{"pull": {pull}}}')
        summary = json.loads((folder / "summary.json").read_text())
        (folder / "summary.json").write_text(json.dumps(summary | {"epochs": 2}))
    assert [row["pull"] for row in report(tmp_path)["mlp on digits"]] == ["", "0.00 to 0.78"]
    assert [x["train_pull"] for x in records(tmp_path, "runs")] == ["", "", "0.78", "0.0"]
    (folder / "metrics.jsonl").unlink()
    row = report(tmp_path)["mlp on digits"][1]
    assert (row["runs"], row["pull"]) == ("2 finished", "0.78 (1 of 2 logs unreadable)")
    assert "The pull is" in (tmp_path / "report/report.md").read_text()
    assert "pull" not in write_report(tmp_path / "digits/mlp/mean").tables[0].heads


def test_intervals_and_temperatures_match_scipy(tmp_path):
    write_sweep(tmp_path)
    row, record = report(tmp_path)["mlp on cats"][0], records(tmp_path, "settings")[0]

    def loss(temperature, logits):
        return -special.log_softmax(np.float64(logits) / temperature, 1)[range(200), LABELS].mean()

    scaled = []
    for seed in range(3):
        logits = rj.read_run(tmp_path / f"cats/mlp/mean/seed{seed}").logits
        best = optimize.minimize_scalar(loss, (1, 3), args=(logits["validation"],)).x
        scaled.append(loss(best, logits["test"]))
    low, high = stats.ttest_1samp(scaled, 0).confidence_interval()
    expected = np.mean(scaled), (high - low) / 2
    assert_allclose([float(record[f"test_scaled_nll{x}"]) for x in ("", "_ci95")], expected, 1e-4)
    assert row["NLL at T"] == "{:.4f} ± {:.4f}".format(*expected)
    assert_allclose(
        [float(x["test_scaled_nll"]) for x in records(tmp_path, "runs")[:3]], scaled, 1e-5
    )


def test_runs_without_results_are_shown_as_such(tmp_path):
    write_sweep(tmp_path)
    mlp = tmp_path / "cats/mlp"
    shutil.rmtree(mlp / "mean/seed0")
    (mlp / "mean/seed1/summary.json").unlink()
    diverge(mlp / "focal-gamma1.0/seed0")
    (mlp / "focal-gamma2.0/seed1/config.json").unlink()
    for folder in tmp_path.glob("cats/lenet/focal*/*"):
        diverge(folder)
    shown = report(tmp_path)
    mean, focal = shown["mlp on cats"]
    assert (mean["runs"], "±" in mean["NLL"]) == ("1 finished, 1 busy, 1 missing", False)
    assert focal["setting"] == "gamma 2"
    assert focal["choice"] == "provisional best of 2 (1 diverged, 1 damaged)"
    assert [shown["lenet on cats"][1][x] for x in ("runs", "NLL")] == ["6 diverged", ""]
    assert [shown[WINS][0][x] for x in ("remark", "NLL")] == ["1 provisional", "1/2"]
    assert len(records(tmp_path, "runs")) == 18
    assert [x.status for x in read_sweep(mlp / "mean")] == ["missing", "busy", "finished"]

    shutil.rmtree(tmp_path / "cats")
    assert report(tmp_path)[WINS][0]["remark"] == "2 not compared"


def test_a_diverged_seed_is_no_win(tmp_path):
    write_sweep(tmp_path, replace(SWEEP, model="mlp", gamma=1))
    assert report(tmp_path)[WINS][0]["NLL"] == "1/1"
    diverge(tmp_path / "cats/mlp/focal-gamma1.0/seed2")
    assert report(tmp_path)[WINS][0]["NLL"] == "0/1"


def test_more_seeds_for_the_chosen_setting_leave_it_chosen(tmp_path):
    write_sweep(tmp_path, replace(SWEEP, model="mlp", seed=0))
    for path, config in replace(SWEEP, model="mlp", gamma=1, seed=(1, 2)).runs().items():
        write_run(tmp_path / path, config.resolved("cpu", "crop-flip"), dict.fromkeys(SPLITS, 0))
    shown = report(tmp_path)
    assert shown[WINS][0]["NLL"] == "1/1"  # on the seed that the mean loss has too
    focal = shown["mlp on cats"][1]
    assert (focal["setting"], focal["runs"]) == ("gamma 1", "3 finished")


def test_rounding_makes_no_win(tmp_path):
    write_sweep(tmp_path, replace(SWEEP, model="mlp", gamma=1))
    for name, counts in ("mean", (704, 714, 724)), ("focal-gamma1.0", (705, 714, 723)):
        for seed, count in enumerate(counts):
            path = tmp_path / f"cats/mlp/{name}/seed{seed}/summary.json"
            summary = json.loads(path.read_text())
            summary["metrics"]["test"]["top1"] = float(np.float32(count / 797))
            path.write_text(json.dumps(summary))
    assert report(tmp_path)[WINS][0]["top-1 %"] == "0/1"


def test_renamed_folders_and_lost_arrays_cost_only_what_needs_them(tmp_path):
    write_sweep(tmp_path, replace(SWEEP, model="mlp", gamma=1, without="weight-decay"))
    before = report(tmp_path, format="svg")["mlp on cats"]
    (mlp := tmp_path / "cats/mlp").joinpath("mean").rename(mlp / "baseline")
    (mlp / "baseline/seed0/logits.npz").write_bytes(b"PK\x03\x04")
    (mlp / "baseline/seed1/losses.npz").unlink()
    (mlp / "baseline/seed2/metrics.jsonl").unlink()
    before[0] |= {"T": "logits unreadable", "NLL at T": "", "ECE at T": ""}
    assert report(tmp_path)["mlp on cats"] == before
    assert [x.suffix for x in tmp_path.glob("report/ablation*")] == [".png"] * 2


def test_without_validation_data_nothing_is_chosen_or_scaled(tmp_path):
    write_sweep(tmp_path, replace(SWEEP, validation=None), ("train", "test"))
    shown = report(tmp_path)
    assert [x["choice"] for x in shown["mlp on cats"]] == ["", *["none of 2 chosen"] * 2]
    assert "NLL at T" not in shown["mlp on cats"][0]
    assert shown[WINS] == [{"data": "cats", "objective": "focal", "remark": "2 not compared"}]


def test_unlike_runs_are_never_pooled(tmp_path):
    one = replace(SWEEP, model="mlp", objective="mean", gamma=(), seed=0)
    write_sweep(tmp_path / "a", one)
    write_sweep(tmp_path / "b", replace(one, epochs=3))
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [x["recipe"] for x in report(tmp_path)["mlp on cats"]] == ["epochs 200", "epochs 3"]
    write_sweep(tmp_path / "c", one)
    with pytest.raises(ValueError, match="are the same run"):
        report(tmp_path)
    shutil.rmtree(tmp_path / "c")
    (config,) = replace(one, seed=1).runs().values()
    write_run(
        tmp_path / "d", config.resolved("cpu", "crop-flip"), dict.fromkeys(SPLITS, 1), "other"
    )
    with pytest.raises(ValueError, match="other data"):
        report(tmp_path)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ('{"format": 3}', "Upgrade"),
        ("[]", "not a sweep"),
        ("{", "damaged"),
        (None, "holds no runs"),
    ],
)
def test_folders_that_cannot_be_read_say_why(plan, message, tmp_path):
    if plan:
        (tmp_path / "sweep.json").write_text(plan)
    with pytest.raises(ValueError, match=message):
        read_sweep(tmp_path)


def test_a_plan_of_format_1_opens(tmp_path):
    plan = (
        '{"format": 1, "runs": {"x/mlp/focal-gamma2.0/seed3": {"objective": "focal", "seed": 3}}}'
    )
    (tmp_path / "sweep.json").write_text(plan)
    assert [(x.config.seed, x.status) for x in read_sweep(tmp_path)] == [(3, "missing")]


def test_the_ablation_has_a_curve_for_each_variant_and_names_stay_text(tmp_path):
    name = r"=$\x_{|<b>"
    without = "weight-decay", "augmentation"
    write_sweep(tmp_path, replace(SWEEP, data=f"{name}.npz", model="mlp", gamma=1, without=without))
    shutil.rmtree(tmp_path / name / "mlp-no-augmentation/mean")
    assert len(report(tmp_path)[f"mlp on {name}"]) == 8
    assert len(list(tmp_path.glob("report/ablation*.png"))) == 2
    assert records(tmp_path, "runs")[0]["data"] == f"'{name}"
    assert r"=\$\\x\_{\|\<b\>" in (tmp_path / "report/report.md").read_text("utf-8")
    tex = (tmp_path / "report/report.tex").read_text("utf-8")
    assert r"=\$\textbackslash{}x\_\{\textbar{}\textless{}b\textgreater{}" in tex

    figures = ablation_figures(methods(read_sweep(tmp_path), "nll"))
    lines = figures["inverse_rate"].axes[0].lines
    assert [x.get_label().endswith("no result") for x in lines].count(True) == 1
    s, drawn = lines[0].get_data()
    runs = map(rj.read_run, (tmp_path / name).glob("mlp/mean/*"))
    assert_allclose(drawn, np.mean([rj.inverse_rate(x.losses["test"], s) for x in runs], 0), 1e-5)


def test_latex_rows_survive_their_first_character():
    table = tables.Table("t", "c", ["a"], [["[x]--y"], ["*\nz"]], 1)
    assert "{[}x]-{}-y \\\\\n{*} z \\\\" in tables.latex([table], [])


def test_a_report_leaves_the_user_s_files(tmp_path):
    write_sweep(tmp_path, replace(SWEEP, model="mlp", gamma=1, seed=0))
    (out := tmp_path / "paper").mkdir()
    (figure := out / "ablation1-mine-nll.pdf").write_text("mine")
    for _ in range(2):
        write_report(tmp_path, out)
    (out / "report.tex").write_text("edited")
    with pytest.raises(FileExistsError, match=r"replace report\.tex in"):
        write_report(tmp_path, out)
    assert (figure.read_text(), (out / "report.tex").read_text()) == ("mine", "edited")


def test_a_metric_that_a_run_lacks_is_absent_and_no_damage(tmp_path):
    write_sweep(tmp_path, replace(SWEEP, model="mlp", gamma=1, seed=0))
    path = tmp_path / "cats/mlp/focal-gamma1.0/seed0/summary.json"
    summary = json.loads(path.read_text())
    summary["metrics"]["test"] |= {"worst_group_top1": 0.25, "of_a_later_release": 1.0}
    del summary["metrics"]["test"]["top5"]
    path.write_text(json.dumps(summary))
    mean, focal = report(tmp_path)["mlp on cats"]
    assert [mean["runs"], focal["runs"]] == ["1 finished"] * 2
    assert (mean["worst group %"], focal["worst group %"], focal["top-5 %"]) == ("", "25.00", "")
