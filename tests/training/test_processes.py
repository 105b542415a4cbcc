"""What happens to real processes: kills, a full disk, a rival, a second host."""

import multiprocessing
import os
import resource
import signal
import socket
import sys
import time

import halting
import psutil
import pytest
from numpy.testing import assert_allclose

import ratejax as rj
from ratejax.training import checkpoints

PATIENCE = 120  # seconds, after which a process counts as hung
FLAGS = "--model mlp --epochs 3 --subset 256 --batch-size 64 --augmentation crop"
FLAGS += " --objective inverse-rate --overlap 0.5"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and limits file sizes")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    # Imports are most of a short run, so each process is forked from one that has done them.
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["ratejax.cli.train", "sklearn.datasets", "tyro"])
    shared = tmp_path_factory.mktemp("processes")

    def start(out, *more, halt=None, environment=None):
        arguments = ["train", *FLAGS.split(), "--out", str(out), *more]
        # A cached program could come from another number of hosts.
        cache = None if "--coordinator" in more else str(shared / "compiled")
        log = shared / str(len(processes))
        process = context.Process(
            target=halting.run, args=(arguments, halt, environment, cache, log)
        )
        process.start()
        process.log, deadline = log, time.monotonic() + PATIENCE
        processes.append(process)
        while halt and psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
            assert process.is_alive() and time.monotonic() < deadline, printed(process)  # noqa: PT018
            time.sleep(0.02)
        return process

    yield start
    for process in processes:
        process.kill()
        process.join()


def printed(process):
    return [process.log.with_suffix(x).read_text("utf-8") for x in (".out", ".err")]


def ended(process, status=0):
    process.join(PATIENCE)
    output, errors = printed(process)
    assert process.exitcode == status, errors
    assert "Traceback" not in errors
    return output, errors


def kill(process):
    process.kill()
    ended(process, -signal.SIGKILL)


def last_saved(out):
    return checkpoints.restore(out)[0]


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
    os.kill(full.pid, signal.SIGCONT)
    assert "(File too large). If the disk is full" in ended(full, 1)[1]
    assert last_saved(out) == 1

    # As if killed while deleting the checkpoint before the new one.
    kill(start(out, halt="orbax.checkpoint._src.path.deleter:StandardCheckpointDeleter delete 1"))
    (out / "checkpoints/1/_CHECKPOINT_METADATA").unlink()
    interrupted = start(out, halt="numpy savez 2")
    for sent in signal.SIGINT, signal.SIGCONT:
        os.kill(interrupted.pid, sent)
    assert "Interrupted" in ended(interrupted, 130)[1]
    ended(start(out))
    for name in "metrics.jsonl", "losses.npz", "logits.npz", "summary.json":
        assert (out / name).read_bytes() == (unbroken / name).read_bytes()
    assert [x.name for x in (out / "checkpoints").iterdir()] == ["3"]
    assert not list(out.glob("*.partial"))


def test_two_hosts_resume_and_match_one(start, tmp_path):
    def both(*more, halt=None, slurm=False):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]

        def host(i, out, halt):
            if not slurm:
                flags = "--coordinator", f"127.0.0.1:{port}", "--hosts", "2", "--host", str(i)
                return start(out, *flags, *more, halt=halt)
            srun = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "PROCID": i, "LOCALID": 0}
            srun |= {"NTASKS": 2, "STEP_NUM_NODES": 2}
            environment = {f"SLURM_{name}": str(x) for name, x in srun.items()}
            environment["JAX_COORDINATOR_PORT"] = str(port)
            environment["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{port}"
            return start(out, "--coordinator", "auto", environment=environment)

        # The second host has no folder: only the first needs one.
        second = host(1, tmp_path / "unused", None)
        return host(0, tmp_path / "two", halt), second

    # A scheduler pre-empts the job.
    first, second = both(halt="ratejax.training.checkpoints save 2")
    for process, sent in (second, signal.SIGTERM), (first, signal.SIGTERM), (first, signal.SIGCONT):
        os.kill(process.pid, sent)
    for process in first, second:
        ended(process, -signal.SIGTERM)
    outputs = [ended(process) for process in both(slurm=True)]
    assert ["holds 1 of 3" in errors for _, errors in outputs] == [True, False]
    ended(start(tmp_path / "one"))
    one, two = rj.read_run(tmp_path / "one"), rj.read_run(tmp_path / "two")
    assert_allclose(two.logits["test"], one.logits["test"], atol=1e-5)
    assert not (tmp_path / "unused").exists()
    for process in both("--seed", "1"):
        assert "holds another run" in ended(process, 1)[1]
