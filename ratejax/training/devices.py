"""Data and decisions that all devices and hosts share."""

import json
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ratejax.data import Dataset
from ratejax.training.step import Examples, predict, train_steps

_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def replicate(mesh: Mesh, tree: Any) -> Any:
    """NumPy arrays that every host has, as arrays on every device."""
    sharding = NamedSharding(mesh, PartitionSpec())
    place = partial(jax.make_array_from_process_local_data, sharding)
    return jax.tree.map(lambda x: place(np.asarray(x), np.shape(x)), tree)


def from_first_host(arrays: Any) -> Any:
    """The first host's version of some arrays."""
    return arrays if jax.process_count() == 1 else broadcast_one_to_all(arrays)


def on_first_host(function: Callable[[], Any]) -> Any:
    """Call a function on the first host. Every host gets its JSON result, or else an error."""
    if jax.process_count() == 1:
        return function()
    result, failure = None, None
    if jax.process_index() == 0:
        try:
            result = function()
        except Exception as error:
            failure = error
    message = np.frombuffer(json.dumps([result, failure and str(failure)]).encode(), np.uint8)
    size = int(from_first_host(np.int32(len(message))))
    result, reason = json.loads(np.uint8(from_first_host(np.resize(message, size))).tobytes())
    if reason is not None:
        raise failure or OSError(reason)
    return result


def end_on_sigterm() -> None:
    """Take SIGTERM back from `jax.distributed`, which only notes it and keeps running."""
    if jax.distributed.is_initialized() and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


@contextmanager
def enough_memory() -> Iterator[None]:
    """Turn a device's failure to allocate into a MemoryError."""
    try:
        yield
    # XLA names the cause only in its text, and jaxlib's fast path for calls raises a ValueError.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError("A device is out of memory. Lower `batch_size` or `replicas`.") from error


class DeviceData:
    """A data set on some devices, and the steps compiled for them. Its splits share one array."""

    def __init__(self, dataset: Dataset, devices: Sequence[Any] | None = None) -> None:
        self.mesh = Mesh(np.array(devices or jax.devices()), ("batch",))
        whole = NamedSharding(self.mesh, PartitionSpec())
        self.platform: str = self.mesh.devices[0].platform
        options = _CPU_OPTIONS if self.platform == "cpu" else None
        jit = partial(jax.jit, in_shardings=whole, out_shardings=whole, compiler_options=options)
        self.train_steps = jit(train_steps, donate_argnums=2)
        self.predict = jit(predict, static_argnums=0)
        self.image_shape, self.num_classes = dataset.image_shape, dataset.num_classes
        self.augmentation, self.groups = dataset.augmentation, dict(dataset.groups)
        self.description = dataset.description()
        if on_first_host(lambda: self.description["sha256"]) != self.description["sha256"]:
            raise ValueError("This host's data differs from the first host's. Copy the same files.")

        splits = {"train": dataset.splits["train"]} | dataset.splits
        self.labels = {name: split.labels for name, split in splits.items()}
        ends = np.cumsum([len(labels) for labels in self.labels.values()])
        parts = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
        self.indices = dict(zip(splits, parts, strict=True))
        images, labels = (np.concatenate(x) for x in zip(*splits.values(), strict=True))
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", np.inf)
        if images.nbytes > limit / 2:
            raise ValueError(
                f"The data holds {images.nbytes / 1e9:.1f} GB, over half of a device's "
                f"{limit / 1e9:.1f} GB. Set `subset`, or save smaller images."
            )
        mean, deviation = (np.float32(self.description[x]) for x in ("mean", "deviation"))
        ids, numbered = np.unique(self.groups.get("train", []), return_inverse=True)
        self.num_groups, groups = len(ids), np.int32(numbered) if len(ids) else None
        self.examples = replicate(self.mesh, Examples(images, labels, groups, mean, deviation))
