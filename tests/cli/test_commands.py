import re
import subprocess
import sys

import numpy as np
import pytest
import tiny
from PIL import Image

import ratejax as rj
from ratejax.cli import main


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
    written = sorted(x.name for x in tmp_path.glob("runs/report/[!.]*"))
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
        ("sweep --preset talk --data digits --subset 5000 --validation 9 --out x", r"5000\.$"),
        ("train --out gs://bucket/run", "is an address"),
        ("sweep --out gs://bucket/run", "is an address"),
        ("demo --out gs://bucket/run", "is an address"),
    ],
)
def test_mistakes_end_in_a_message(run, command, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(command)
    assert not list(tmp_path.iterdir())


def test_the_demo_leaves_a_user_s_figure(run, tmp_path):
    (tmp_path / "rates.png").write_text("mine")
    with pytest.raises(SystemExit, match=r"would replace rates\.png"):
        run("demo --out .")


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("--version", None, r"^\d+\.\d+"),
        ("--help", 0, r"sweep +train or resume a grid"),
        ("", 2, "analyze"),
        ("trian", 2, "train"),
        ("train --help", 0, r"--step-size.*For group-dro: the step"),
        ("sweep --preset cpu --help", 0, r"--gamma.*default: 1\.0 2\.0 3\.0"),
    ],
)
def test_help(command, status, words, capsys):
    with pytest.raises(SystemExit) as ended:
        main(command.split())
    assert ended.value.code == status
    assert re.search(words, " ".join("".join(capsys.readouterr()).replace("│", " ").split()))


def test_a_table_with_groups_from_flags_to_worst_group(run):
    x, y = tiny.examples(8)
    np.savez("table.npz", x_train=x, y_train=y, groups_train=np.arange(48) % 2)
    train = "train --data table.npz --model mlp --objective group-dro --optimizer adamw --epochs 2"
    assert "worst group %" in run(f"{train} --warmup-epochs 1 --test-share 0.25 --out first")
    first = rj.read_run("first")
    assert (first.config["learning_rate"], len(first.groups["test"])) == (1e-3, 12)
    assert len(first.history[0]["weights"]) == 2
    run(f"{train} --epochs 0 --test-share 0.25 --init-from first --seed 1 --out second")
    np.testing.assert_array_equal(rj.read_run("second").logits["test"], first.logits["test"])


@pytest.mark.parametrize(("tasks", "ids"), [("2", []), ("8", None)])
def test_under_slurm_a_node_s_only_task_takes_all_its_gpus(run, tasks, ids, monkeypatch):
    asked = []

    def initialize(local_device_ids):
        asked.append(local_device_ids)
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr("jax.distributed.initialize", initialize)
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    monkeypatch.setenv("SLURM_NTASKS", tasks)
    with pytest.raises(SystemExit, match="with srun or mpirun"):
        run("train --coordinator auto --out x")
    assert asked == [ids]


def test_the_light_layers_import_nothing_heavy_and_change_no_setting():
    program = """
import sys, jax
before = dict(jax.config.values)
import ratejax
assert not {"flax", "orbax", "matplotlib", "rich", "sklearn"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
sys.modules["flax"] = sys.modules["orbax"] = sys.modules["pooch"] = None
import ratejax.cli.analyze
assert not {"ratejax.cli.train", "ratejax.cli.sweep", "ratejax.cli.report"} & set(sys.modules)
sys.argv[1:] = ["demo"]
__import__("runpy").run_module("ratejax", run_name="__main__")
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "with Python 3.14: pip install '.[train]'" in ended.stderr
