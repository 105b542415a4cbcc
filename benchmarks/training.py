"""Training speed, compile time and peak memory, against plain Flax, PyTorch and another checkout.

ratejax is imported inside the functions, so that a contender's process can load another one.
"""

import importlib
import os
import runpy
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import measure
import numpy as np
import tyro

CONTENDERS = (
    "ratejax",
    "PyTorch",
    "PyTorch, our allocator",
    "ratejax, bfloat16",
    "PyTorch, bfloat16",
)
ROUNDS = 9
_in_this_process = {}  # a contender's epoch, between its turns


def ratejax_trainer(name, images, labels, batch_size, replicas=1, **settings):
    """A function that trains an epoch, as `ratejax train` does, with crops and flips."""
    from ratejax.data import Dataset, Split
    from ratejax.training import RunConfig, loop
    from ratejax.training.assembly import assemble
    from ratejax.training.devices import DeviceData

    data = DeviceData(Dataset({"train": Split(images, labels)}, 10), jax.devices()[:1])
    options = {"augmentation": "crop-flip", "model": name, "batch_size": batch_size, **settings}
    trainers = [assemble(RunConfig(seed=seed, **options), data) for seed in range(replicas)]
    return lambda: loop.run_epoch(trainers)


def random_examples(count):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return images, rng.integers(10, size=count, dtype=np.int32)


def peer_trainer(who, name, images, labels, batch_size, accelerated):
    from flax import nnx

    from ratejax.models import create

    peer = importlib.import_module("plain_torch" if "PyTorch" in who else "plain_flax")
    model = create(name, num_classes=10, rngs=nnx.Rngs(0))
    batches = np.arange(len(labels), dtype=np.int32).reshape(-1, batch_size)
    mode = {"compile_mode": "reduce-overhead"} if "compiled" in who else {}
    bfloat16 = accelerated or "bfloat16" in who
    return peer.trainer(model, images, labels, batches, accelerated, bfloat16, **mode)


def prepare(who, checkout, name, batch_size, steps, accelerated):
    """Make this process the contender's, and give the images in its epoch."""
    sys.path.insert(0, str(checkout))
    from ratejax.training import keep_freed_memory

    ours = who.startswith("ratejax")
    if who.startswith("PyTorch"):
        jax.config.update("jax_platforms", "cpu")
    if (ours and "default allocator" not in who) or "our allocator" in who:
        keep_freed_memory()
    images, labels = random_examples(steps * batch_size)
    replicas = 8 if "vmap" in who else 1
    if ours:
        build = runpy.run_path(str(checkout / "benchmarks/training.py"))["ratejax_trainer"]
        settings = {"precision": "bfloat16"} if "bfloat16" in who else {}
        epoch = build(name, images, labels, batch_size, replicas, **settings)
    else:
        epoch = peer_trainer(who, name, images, labels, batch_size, accelerated)
    _in_this_process["epoch"] = epoch
    return replicas * len(labels)


def time_epoch():
    return measure.seconds(_in_this_process["epoch"])


def peak(who, accelerated):
    if who.startswith("PyTorch") and accelerated:
        return importlib.import_module("torch").cuda.max_memory_allocated() / 1e9
    return measure.peak_gigabytes()


def contest(entries, name, sizes, accelerated):
    """Each contender's images a second, seconds of compiling, and peak gigabytes."""
    with ExitStack() as stack:
        calls = [stack.enter_context(measure.new_process()) for _ in entries]
        images = [
            call(prepare, *entry, name, *sizes, accelerated)
            for call, entry in zip(calls, entries, strict=True)
        ]
        # They take turns, so that a slow spell hits all alike.
        times = np.transpose([[call(time_epoch) for call in calls] for _ in range(1 + ROUNDS)])
        for call, (who, _), count, (first, *later) in zip(
            calls, entries, images, times, strict=True
        ):
            usual = statistics.median(later)
            yield count / usual, max(first - usual, 0.0), call(peak, who, accelerated)


def on_accelerator():
    return jax.default_backend() != "cpu"


def main(
    models: tuple[str, ...] = ("resnet20", "small_cnn"),
    contenders: tuple[str, ...] = CONTENDERS,
    against: Path | None = None,
    batch_size: int = 256,
    steps: int | None = None,
):
    """Time each contender in a process of its own, on random images of CIFAR's shape.

    Args:
        models: The models to time.
        contenders: "ratejax", "plain Flax" or "PyTorch", each perhaps with ", bfloat16", which
            accelerators always use. ratejax also takes ", default allocator" and ", 8 under vmap",
            the others ", our allocator", and PyTorch ", compiled".
        against: The folder of another checkout of ratejax, to time beside this one.
        batch_size: Images a step.
        steps: Steps in each timing; by default 1 on a CPU and 195, an epoch of CIFAR, elsewhere.
    """
    entries = [(who, Path(__file__).parent.parent) for who in contenders]
    if against:
        if not (against / "benchmarks/training.py").is_file():
            sys.exit(f"{against} is no checkout of ratejax: it lacks benchmarks/training.py.")
        entries.insert(1, ("ratejax, other checkout", against.resolve()))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share any GPU
    measure.print_machine("flax", "torch")
    accelerated = measure.in_new_process(on_accelerator)
    sizes = batch_size, steps or (195 if accelerated else 1)
    columns = "images/s", "first row ÷ this", "compile, s", "peak GB"
    row = measure.table("Training", "model", "trainer", *columns)
    for name in models:
        found = list(contest(entries, name, sizes, accelerated))
        for (who, _), (speed, *rest) in zip(entries, found, strict=True):
            row(name, who, speed, found[0][0] / speed, *rest)


if __name__ == "__main__":
    tyro.cli(main)
