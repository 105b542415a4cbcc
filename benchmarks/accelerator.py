"""The checks and benchmarks for a GPU, in one command. What does not fit the time is named."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

ROOT = Path(__file__).parent.parent
CHECKS = "tests/core/test_accuracy.py", "tests/core/test_right_values.py"
PEERS = "ratejax", "plain Flax", "PyTorch"


def stages(data, out, quick):
    """Each stage's name and arguments to Python, the most telling first."""
    small = ["--batch-size", "8", "--steps", "2"] if quick else []
    recipe = ["--epochs", "1", "--subset", "64", "--batch-size", "32"] if quick else []
    recipe += ["--data", data, "--evaluate-every", "200", "--out", out]
    training = ["benchmarks/training.py", *small, "--models"]
    chosen = ["-k", "right_values and not float64", "--maxfail", "3"] if quick else []
    yield (
        "accuracy against mpmath",
        ["-m", "pytest", "-q", "-n", "2" if quick else "auto", *CHECKS, *chosen],
    )
    yield "ResNet-20, the whole recipe", ["-m", "ratejax", "train", *recipe]
    others = "ratejax, 8 under vmap", "PyTorch, compiled"
    yield "resnet20", [*training, "resnet20", "--contenders", *PEERS, *others]
    yield "estimates", ["benchmarks/estimates.py", "--quick"]
    for model in (
        [] if quick else ["vgg11_bn", "mobilenetv2_x0_5", "shufflenetv2_x0_5", "repvgg_a0"]
    ):
        yield model, [*training, model, "--contenders", "ratejax", "PyTorch"]


def main(data: str = "cifar10", minutes: float = 9.5, quick: bool = False):
    """Run the stages in turn.

    Args:
        data: CIFAR-10, as `ratejax train` takes it.
        minutes: Stop after this long.
        quick: Small sizes, to try this script on a CPU.
    """
    deadline, unfinished = time.monotonic() + 60 * minutes, []
    # An empty JAX_PLATFORMS lets the tests take the accelerator, and several processes share it.
    environment = os.environ | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    data = str(Path(data).resolve()) if Path(data).exists() else data
    with tempfile.TemporaryDirectory() as out:
        for name, arguments in stages(data, out, quick):
            start, status = time.monotonic(), "out of time"
            print(f"\n## {name}", flush=True)
            if start < deadline:
                command = [sys.executable, *arguments]
                stage = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0)
                try:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        status = "failed" if stage.wait(deadline - start) else "done"
                finally:
                    if stage.poll() is None:
                        os.killpg(stage.pid, signal.SIGKILL)
            print(f"{name}: {status}, after {time.monotonic() - start:.0f} s", flush=True)
            unfinished += [f"{name} ({status})"] * (status != "done")
    if unfinished:
        sys.exit(f"Not done: {', '.join(unfinished)}.")


if __name__ == "__main__":
    tyro.cli(main)
