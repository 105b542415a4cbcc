"""What happens to real processes: kills, a full disk, a rival, a second host."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading

import pytest
from numpy.testing import assert_allclose

import ratejax as rj
from ratejax.training import checkpoints

NEVER = " 0"  # as the number of the call to halt at
PATIENCE = 120  # seconds, after which a process counts as hung
FLAGS = "--model mlp --epochs 3 --subset 256 --batch-size 64 --augmentation crop"
FLAGS += " --objective inverse-rate"

# Saves after every epoch, and halts just before the given call so that the test can strike there.
HALTING = """
import os, pkgutil, signal, sys
from ratejax.cli import main
from ratejax.training import trainer

trainer._WORK_PER_SAVE = -1
owner, name, count = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], [int(sys.argv[3])]
original = getattr(owner, name)

def halting(*args, **kwargs):
    count[0] -= 1
    if count[0] == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    return original(*args, **kwargs)

setattr(owner, name, halting)
main(sys.argv[4:])
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("compiled")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    processes = []

    def start(out, *more, halt=None):
        program = ["-c", HALTING, *halt.split()] if halt else ["-m", "ratejax"]
        command = [sys.executable, *program, "train", *FLAGS.split(), "--out", out, *more]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A cache would give one host the code of another program, as `both` explains.
        cache = {"JAX_ENABLE_COMPILATION_CACHE": str("--hosts" not in more)}
        processes.append(process := subprocess.Popen(command, env=environment | cache, **pipes))
        if halt and not halt.endswith(NEVER):
            (patience := threading.Timer(PATIENCE, process.kill)).start()
            status = os.waitpid(process.pid, os.WUNTRACED)[1]
            patience.cancel()
            assert os.WIFSTOPPED(status), process.communicate()
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def ended(process, status=0):
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return output, errors


def kill(process):
    process.kill()
    ended(process, -signal.SIGKILL)


def last_saved(out):
    return checkpoints.restore(out / "checkpoints")[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it limits a live process's file size")
def test_a_run_survives_everything_bit_for_bit(start, tmp_path):
    unbroken, out = tmp_path / "unbroken", tmp_path / "broken"
    output, errors = ended(start(unbroken))
    assert "top-1" in output
    assert "epoch 2/3" in errors
    assert " left" in errors

    # The second checkpoint is written, but has not taken its name.
    first = start(out, halt="orbax.checkpoint:Checkpointer _save_step_metadata 2")
    assert "Another process is training" in ended(start(out), 1)[1]
    kill(first)
    assert len((out / "metrics.jsonl").read_text().splitlines()) == 2
    assert (last_saved(out), len(list((out / "checkpoints").iterdir()))) == (1, 2)
    with (out / "metrics.jsonl").open("a") as log:
        log.write('{"epoch": 3, "obj')

    full = start(out, halt="ratejax.training.checkpoints save 1")
    resource.prlimit(full.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    full.send_signal(signal.SIGCONT)
    assert "(File too large). If the disk is full" in ended(full, 1)[1]
    assert last_saved(out) == 1

    # As if killed while deleting the checkpoint before the new one.
    kill(start(out, halt="orbax.checkpoint._src.path.deleter:StandardCheckpointDeleter delete 1"))
    (out / "checkpoints/1/_CHECKPOINT_METADATA").unlink()
    interrupted = start(out, halt="numpy savez 2")
    for sent in signal.SIGINT, signal.SIGCONT:
        interrupted.send_signal(sent)
    assert "Interrupted" in ended(interrupted, 130)[1]
    ended(start(out))
    for name in "metrics.jsonl", "losses.npz", "logits.npz", "summary.json":
        assert (out / name).read_bytes() == (unbroken / name).read_bytes()
    assert [x.name for x in (out / "checkpoints").iterdir()] == ["3"]


def test_two_hosts_resume_and_match_one(start, tmp_path):
    def both(*more, halt=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            flags = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", "2", *more
        # The second host has no folder: only the first needs one.
        # It runs the same program, or JAX 0.12's CPU collectives would not meet.
        never = halt and f"numpy savez{NEVER}"
        second = start(tmp_path / "unused", *flags, "--host", "1", halt=never)
        return start(tmp_path / "two", *flags, "--host", "0", halt=halt), second

    for process in both(halt="ratejax.training.checkpoints save 2"):
        process.kill()
    outputs = [ended(process) for process in both()]
    assert ["holds 1 of 3" in errors for _, errors in outputs] == [True, False]
    ended(start(tmp_path / "one"))
    one, two = rj.read_run(tmp_path / "one"), rj.read_run(tmp_path / "two")
    assert_allclose(two.logits["test"], one.logits["test"], atol=1e-5)
    assert not (tmp_path / "unused").exists()
    for process in both("--seed", "1"):
        assert "holds another run" in ended(process, 1)[1]
