"""Data and decisions that all devices and hosts share."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ratejax.data import Dataset
from ratejax.training.step import Examples, predict, train_steps


def replicate(mesh: Mesh, tree: Any) -> Any:
    """NumPy arrays that every host has, as arrays on every device."""
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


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


class DeviceData:
    """A data set on some devices, and the steps compiled for them. Its splits share one array."""

    def __init__(self, dataset: Dataset, devices: Sequence[Any] | None = None) -> None:
        self.mesh = Mesh(np.array(devices or jax.devices()), ("batch",))
        whole = NamedSharding(self.mesh, PartitionSpec())
        jit = partial(jax.jit, in_shardings=whole, out_shardings=whole)
        self.train_steps = jit(train_steps, static_argnums=0, donate_argnums=3)
        self.predict = jit(predict, static_argnums=(0, 1, 2))
        self.platform: str = self.mesh.devices[0].platform
        self.image_shape, self.num_classes = dataset.image_shape, dataset.num_classes
        mean, deviation = dataset.channel_statistics()
        self.description = {
            "sha256": dataset.fingerprint(),
            "image_shape": list(self.image_shape),
            "num_classes": self.num_classes,
            "mean": mean.tolist(),
            "deviation": deviation.tolist(),
        }
        if on_first_host(lambda: self.description["sha256"]) != self.description["sha256"]:
            raise ValueError("This host's data differs from the first host's. Copy the same files.")

        self.labels = {name: split.labels for name, split in dataset.splits.items()}
        ends = np.cumsum([len(labels) for labels in self.labels.values()])
        self.indices = {
            name: np.arange(end - len(labels), end, dtype=np.int32)
            for (name, labels), end in zip(self.labels.items(), ends, strict=True)
        }
        images, labels = (np.concatenate(x) for x in zip(*dataset.splits.values(), strict=True))
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", np.inf)
        if images.nbytes > limit / 2:
            raise ValueError(
                f"The data holds {images.nbytes / 1e9:.1f} GB, over half of a device's "
                f"{limit / 1e9:.1f} GB. Set `subset`, or save smaller images."
            )
        self.examples: Examples = replicate(self.mesh, Examples(images, labels, mean, deviation))
