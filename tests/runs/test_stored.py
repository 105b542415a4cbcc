"""Folders that release 0.2.0 really wrote, and folders that are damaged or not ours."""

import errno
import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose, assert_array_equal
from tiny import Tiny, quiet

import ratejax as rj
from ratejax import runs
from ratejax.runs import locks
from ratejax.studies import Sweep, read_sweep, run_sweep, write_report
from ratejax.training import RunConfig, checkpoints, load_model


@pytest.fixture
def unbroken(tmp_path, monkeypatch):
    """Unpack the folders, and give the test logits that 0.2.0 reaches for each run."""
    with tarfile.open(Path(__file__).parent.parent / "stored/0.2.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    tiny.save_data()
    with np.load("unbroken.npz") as logits:
        return dict(logits)


def test_a_finished_run_opens_whole_and_is_left_as_it_is(unbroken):
    before = {x: x.read_bytes() for x in Path("finished").rglob("*") if x.is_file()}
    run = rj.read_run("finished")
    assert (len(run.history), run.parameters, run.groups) == (3, 27, {})
    assert list(run.losses) == ["train", "test", "validation"]
    model = load_model("finished", Tiny())
    assert_allclose(model(tiny.examples(1, 8)[0][36:]), unbroken["finished"], atol=1e-6)
    again = quiet(RunConfig(**tiny.RUNS["finished"]), "finished", model=Tiny())[1]
    assert_array_equal(again.logits["test"], unbroken["finished"])
    assert write_report("finished", "report").outcomes[0].status == "finished"
    assert {x: x.read_bytes() for x in before} == before


@pytest.mark.parametrize("name", ["killed", "killed-sketch"])
def test_a_killed_run_resumes_by_its_old_command(name, unbroken):
    config, lines = RunConfig(**tiny.RUNS[name]), []
    with pytest.raises(ZeroDivisionError):
        quiet(config, name, model=Tiny(), on_epoch=lambda line: lines.append(line) or 1 / 0)
    assert lines[0]["epoch"] == 2
    assert json.loads(Path(name, "config.json").read_text())["format"] == 2
    assert_allclose(quiet(config, name, model=Tiny())[1].logits["test"], unbroken[name], atol=1e-5)


def test_a_default_that_the_old_command_overrode_is_not_taken(unbroken):
    with pytest.raises(ValueError, match=r"overlap is 0\.5 there and 1\.0 here"):
        quiet(RunConfig(**tiny.RUNS["killed"], overlap=1), "killed", model=Tiny())


def test_a_killed_sweep_resumes_by_its_old_command(unbroken):
    assert [x.status for x in read_sweep("sweep")] == ["busy", "missing"]
    for _ in range(2):  # the second time, from the upgraded plan
        outcomes = run_sweep(Sweep(**tiny.SWEEP), "sweep", progress=False)
        assert [x.status for x in read_sweep("sweep")] == ["finished"] * 2
    for x in outcomes:
        assert_allclose(
            rj.read_run(x.folder).logits["test"], unbroken[x.folder.as_posix()], atol=1e-5
        )


def test_any_flipped_bit_in_the_final_arrays_is_found_or_harmless(unbroken):
    whole, path = runs.read_arrays(Path("finished"), "losses"), Path("finished/losses.npz")
    content, found = path.read_bytes(), 0
    for i, byte in enumerate(content):
        path.write_bytes(content[:i] + bytes([byte ^ 1 << i % 8]) + content[i + 1 :])
        try:
            np.testing.assert_equal(runs.read_arrays(path.parent, "losses"), whole)
        except ValueError as error:
            found += "losses.npz is damaged" in str(error)
    assert found >= sum(128 + x.nbytes for x in whole.values())


def test_a_flipped_bit_in_a_checkpoint_is_found(tmp_path):
    # Random bits do not compress, so a flipped one is just another weight to Orbax.
    checkpoints.save(tmp_path, 1, {"params.w": np.random.default_rng(0).integers(2**62, size=2000)})
    path = max(tmp_path.rglob("d/*"), key=lambda x: x.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="is damaged") as refusal:
        checkpoints.restore(tmp_path)
    assert "hash" in str(refusal.value.__cause__)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"hidden_size": 768}', "not ratejax's"),
        ('{"format": 1, "theme": "dark"}', "not ratejax's"),
        ('// settings\n{"a": 1}', "not ratejax's"),
        ('{\n  "format": 2,\n  "con', "damaged"),
    ],
)
def test_another_program_s_config_is_not_a_damaged_run(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    for use in rj.read_run, lambda x: quiet(RunConfig(), x, model=Tiny(64, 10)):
        with pytest.raises(ValueError, match=message):
            use(tmp_path)
    assert [x.name for x in tmp_path.iterdir()] == ["config.json"]


def test_without_flock_a_live_holder_keeps_the_lock_and_a_dead_one_does_not(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)
    path, lease = tmp_path / ".lock", tmp_path / ".lock.lease"
    with locks.locked(path, wait=False):
        claim = lease.read_text()
        with pytest.raises(locks.InUseError), locks.locked(path, wait=False):
            pass
    # A kill leaves the claim. From another host, nobody can ask whether its process lives.
    lease.write_text(claim.replace(os.uname().nodename, "another-host"))
    assert "another-host" in lease.read_text()
    with locks.locked(path, wait=False):
        assert "another-host" not in lease.read_text()
