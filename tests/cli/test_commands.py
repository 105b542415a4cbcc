import re
import subprocess
import sys

import pytest
from PIL import Image

from ratejax.cli import main

pytestmark = pytest.mark.optimized


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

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
