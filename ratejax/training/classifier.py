"""A trained model that takes images as they are stored."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from ratejax import models, runs
from ratejax.training import checkpoints
from ratejax.training.checkpoints import Arrays
from ratejax.training.folder import CHECKPOINTS
from ratejax.training.step import normalise


class Classifier(nnx.Module):
    """A trained network in evaluation mode, behind the normalisation that it was trained with.

    Call it on images (n, height, width, channels), in the data set's own units, for their logits.

    Attributes:
        network: The NNX module itself, which takes normalised images.
    """

    def __init__(self, network: nnx.Module, data: dict[str, Any], arrays: Arrays) -> None:
        graph, variables = split(network)
        variables = jax.tree.map(jnp.asarray, checkpoints.from_arrays(variables, arrays))
        self.network: Any = nnx.merge(graph, *variables.values(), copy=True)
        self.network.eval()
        self.mean, self.deviation = tuple(data["mean"]), tuple(data["deviation"])

    def __call__(self, images: ArrayLike) -> Array:
        images = jnp.asarray(images)
        if images.ndim == 3 and len(self.mean) == 1 and images.shape[-1] > 1:
            images = images[..., None]
        if images.ndim != 4 or images.shape[-1] != len(self.mean):
            raise ValueError(
                f"Pass a batch of images (n, height, width, {len(self.mean)}), got {images.shape}."
            )
        statistics = (jnp.array(x, jnp.float32) for x in (self.mean, self.deviation))
        return self.network(normalise(images, *statistics))


def split(network: nnx.Module) -> tuple[nnx.GraphDef, dict[str, dict]]:
    """A network's structure, and its parameters and other variables as plain dictionaries."""
    graph, params, buffers = nnx.split(network, nnx.Param, ...)
    return graph, {"params": nnx.to_pure_dict(params), "buffers": nnx.to_pure_dict(buffers)}


def architecture(network: nnx.Module) -> str:
    """A hash of the names and shapes under which a checkpoint holds a network's parameters."""
    shapes = sorted(checkpoints.shapes(split(network)[1]["params"]).items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def named_network(config: dict[str, Any], data: dict[str, Any]) -> nnx.Module:
    """The untrained network that a run's settings name."""
    return models.create(
        config["model"],
        num_classes=data["num_classes"],
        rngs=nnx.Rngs(config["seed"]),
        input_shape=tuple(data["image_shape"]),
        width=config["width"],
    )


def load_model(folder: str | Path, model: nnx.Module | None = None) -> Classifier:
    """The model at a run's last checkpoint.

    Args:
        folder: The run's folder.
        model: If the run trained a model of your own, one of the same structure. It is not changed.

    Returns:
        A `Classifier`.
    """
    folder = Path(folder).expanduser()
    description = runs.read_description(folder)
    name = description["config"]["model"]
    if model is None and name not in models.NAMES:
        raise ValueError(f"{folder} holds a {name} of your own. Pass a new one as `model`.")
    network = named_network(description["config"], description["data"]) if model is None else model
    if architecture(network) != description["architecture"]:
        raise ValueError(
            f"`model` has other parameters than the {name} in {folder}. Pass the same."
        )
    if (checkpoint := checkpoints.restore(folder / CHECKPOINTS)) is None:
        raise FileNotFoundError(
            f"{folder} has no checkpoint: its run has not ended a finite epoch."
        )
    return Classifier(network, description["data"], checkpoint[1])
