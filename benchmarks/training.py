"""Training speed, compile time and peak memory, against plain Flax and PyTorch."""

import importlib
import statistics

import jax
import measure
import numpy as np
import tyro
from flax import nnx

from ratejax.data import Dataset, Split
from ratejax.models import create
from ratejax.training import RunConfig, keep_freed_memory, loop
from ratejax.training.assembly import assemble
from ratejax.training.devices import DeviceData

FAMILIES = "resnet20", "vgg11_bn", "mobilenetv2_x0_5", "shufflenetv2_x0_5", "repvgg_a0"


def ratejax_trainer(name, images, labels, batch_size, replicas=1, **settings):
    """A function that trains an epoch, as `ratejax train` does, with crops and flips."""
    data = DeviceData(Dataset({"train": Split(images, labels)}, 10), jax.devices()[:1])
    options = {"augmentation": "crop-flip", "model": name, "batch_size": batch_size, **settings}
    trainers = [assemble(RunConfig(seed=seed, **options), data) for seed in range(replicas)]
    return lambda: loop.run_epoch(trainers)


def random_examples(count):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return images, rng.integers(10, size=count, dtype=np.int32)


def contender(who, name, batch_size, steps, accelerated):
    """Images a second, seconds of compiling, and peak gigabytes."""
    if who.startswith("PyTorch"):
        jax.config.update("jax_platforms", "cpu")
    if who in ("ratejax", "ratejax, 8 under vmap") or who.endswith("our allocator"):
        keep_freed_memory()
    images, labels = random_examples(steps * batch_size)
    replicas = 8 if who.endswith("vmap") else 1
    if who.startswith("ratejax"):
        epoch = ratejax_trainer(name, images, labels, batch_size, replicas)
    else:
        peer = importlib.import_module("plain_torch" if "PyTorch" in who else "plain_flax")
        model = create(name, num_classes=10, rngs=nnx.Rngs(0))
        batches = np.arange(len(labels), dtype=np.int32).reshape(steps, -1)
        mode = {"compile_mode": "reduce-overhead"} if who.endswith("compiled") else {}
        epoch = peer.trainer(model, images, labels, batches, accelerated, **mode)
    first, later = measure.seconds(epoch), []
    while len(later) < 5 and sum(later) < 8:
        later.append(measure.seconds(epoch))
    if who.startswith("PyTorch") and accelerated:
        peak = importlib.import_module("torch").cuda.max_memory_allocated() / 1e9
    else:
        peak = measure.peak_gigabytes()
    usual = statistics.median(later)
    return replicas * len(labels) / usual, max(first - usual, 0.0), peak


def on_accelerator():
    return jax.default_backend() != "cpu"


def main(
    models: tuple[str, ...] = FAMILIES,
    contenders: tuple[str, ...] = ("ratejax", "plain Flax", "PyTorch"),
    batch_size: int = 256,
    steps: int | None = None,
):
    """Time each contender in a process of its own, on random images of CIFAR's shape.

    Args:
        models: The models to time.
        contenders: Besides the defaults: "ratejax, default allocator", "ratejax, 8 under vmap",
            "plain Flax, our allocator", "PyTorch, our allocator" and "PyTorch, compiled".
        batch_size: Images a step.
        steps: Steps in each timing; by default 1 on a CPU and 195, an epoch of CIFAR, elsewhere.
    """
    measure.print_machine("flax", "torch")
    accelerated = measure.in_new_process(on_accelerator)
    sizes = batch_size, steps or (195 if accelerated else 1)
    row = measure.table("Training", "model", "trainer", "images/s", "compile, s", "peak GB")
    for name in models:
        for who in contenders:
            row(name, who, *measure.in_new_process(contender, who, name, *sizes, accelerated))


if __name__ == "__main__":
    tyro.cli(main)
