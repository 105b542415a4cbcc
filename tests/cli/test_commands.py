import json
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ratejax.cli import main
from ratejax.cli.verdict import verdict

pytestmark = pytest.mark.optimized
LOSSES = np.round(64 * np.random.default_rng(0).exponential(size=(2, 797))) / 64


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ratejax.evaluation.findings.RESAMPLES", 100)

    def run(command):
        main(command.split())
        return capsys.readouterr().out

    return run


def test_demo(run):
    output = run("demo --epochs 1 --seeds 2 --subset 64 --out here")
    assert [
        line.count("±")
        for line in output.splitlines()
        if "mean loss" in line or "regularized" in line
    ] == [5, 5]
    with Image.open("here/rates.png") as figure:
        assert figure.format == "PNG"


def test_analyze_in_words_and_as_json(run, tmp_path):
    arrays = {"[red]$a$": LOSSES[0], "wide": 2 * LOSSES[0], "like_wide": 2.001 * LOSSES[0][::-1]}
    np.savez("losses.npz", **arrays, fit=LOSSES[1] / 1000, wide_train=LOSSES[1] / 500)
    command = "analyze losses.npz --train [red]$a$=fit --parameters 10000"
    words = run(command)
    for sentence in (
        "[red]$a$ is the smoothest",
        "wide against like_wide: cannot tell (unpaired)",
        "not certificates",
        "by construction",
        "Theorem 4's condition holds",
        "Theorem 5 picks [red]$a$.",
    ):
        assert sentence in words
    assert sorted(x.name for x in tmp_path.glob("ratejax-analysis/*")) == [
        "cgf.png",
        "inverse_rate.png",
        "rate.png",
    ]

    found = json.loads(run(f"{command} --json"))
    assert list(found) == list(arrays)
    bound = found["wide"]["pac_chernoff"]
    assert bound["s"] == pytest.approx((10_000 * 32 * np.log(2) + np.log(20)) / 797)
    assert bound["bound"] == pytest.approx(2 * LOSSES[0].mean() + LOSSES[1].mean() / 500, 1e-5)
    assert found["wide"]["versus"]["[red]$a$"]["verdict"] == "rougher"


def test_the_verdict_claims_no_more_than_the_samples_show(run):
    rare = np.float32(np.arange(797) < 8)
    arrays = {"shifted": LOSSES[0] + 3, "wide": 2 * LOSSES[0], "awful": 1 - rare, "good": 2 * rare}
    np.savez("losses.npz", **arrays, shifted_train=LOSSES[1] / 1000, wide_train=LOSSES[1] / 1000)
    words = verdict(json.loads(run("analyze losses.npz --paired --parameters 10000 --json")), 0.01)
    assert re.search(r"awful is smoother than good.*order reverses", words)
    assert re.search(r"A few losses make up the variance of awful, good", words)
    assert "contradicts that" in words
    assert "Theorem 5 picks" not in words
    assert "condition holds" not in words


def test_json_depends_on_the_losses_alone(run):
    np.save("a.npy", LOSSES[0].astype(">f8"))
    np.savez("b.npz", other=LOSSES[0].astype("f2")[:, None])
    assert (
        json.loads(run("analyze a.npy --json"))["a"]
        == json.loads(run("analyze b.npz --json"))["other"]
    )


def test_run_folders_supply_their_own_sizes_and_pairing(run):
    table = run("sweep --model mlp --epochs 1 --subset 64 --seed 0 1 --out runs")
    assert "2 of 2 finished" in table
    found = json.loads(run("analyze runs/digits/mlp/mean/seed0 runs/digits/mlp/mean/seed1 --json"))
    parameters = 65 * 512 + 2 * 513 * 512 + 5130
    assert found["seed0"]["pac_chernoff"]["s"] == pytest.approx(
        (parameters * 32 * np.log(2) + np.log(20)) / 64
    )
    assert found["seed0"]["versus"]["seed1"]["paired"]
    assert found["seed0"]["interpolates"] is False


def test_a_preset_from_dry_run_to_report(run, tmp_path):
    sweep = "sweep --preset cpu --data digits --model mlp --epochs 1 --subset 64 --validation 64"
    sweep += " --objective mean focal --gamma 1 2 --out runs"
    assert re.search(r"3 runs.*\n3 left to train: about [\d.]+ seconds", run(f"{sweep} --dry-run"))
    assert not list(tmp_path.iterdir())
    assert "on the validation set" in run(sweep)
    assert "0 left to train." in run(f"{sweep} --dry-run")
    assert re.search(r"focal +gamma [12] +best of 2 +1 finished", run("report runs"))
    written = sorted(x.name for x in tmp_path.glob("runs/report/*"))
    assert written == ["report.md", "report.tex", "runs.csv", "settings.csv", "wins.csv"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("analyze missing.npy", "no file or folder missing.npy"),
        ("analyze .", "has no config.json"),
        ("train --out x --model vgg11_bn", "VGG needs images"),
        ("train --out x --hosts 2", "give --coordinator"),
        ("sweep --out x --job 2 --jobs 2", "counts from 0"),
        ("sweep", "--out DIR"),
        ("sweep --preset cpu --data digits --out x", "The preset may have set it"),
        ("report missing", "no folder missing"),
        ("demo --seeds 0", "at least 1"),
    ],
)
def test_mistakes_end_in_a_message(run, command, message):
    with pytest.raises(SystemExit, match=message):
        run(command)


def test_the_light_layers_import_nothing_heavy_and_change_no_setting():
    program = """
import sys, jax
before = dict(jax.config.values)
import ratejax
assert not {"flax", "orbax", "matplotlib", "rich", "sklearn"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
sys.modules["flax"] = sys.modules["orbax"] = sys.modules["pooch"] = None
import ratejax.cli.analyze
ratejax.cli.main(["demo"])
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install '.[train]'" in ended.stderr
