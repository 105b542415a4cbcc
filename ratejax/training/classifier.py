"""A trained model that takes examples as they are stored."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from ratejax import models, runs
from ratejax.data.augment import normalise
from ratejax.models.precision import forward, in_precision
from ratejax.models.variables import architecture, split
from ratejax.runs.files import local_path
from ratejax.runs.formats import Arrays
from ratejax.training import checkpoints


class Classifier(nnx.Module):
    """A trained network in evaluation mode, with the normalisation and precision of its training.

    Call it on a batch of images or rows, in the data set's own units, for their logits.

    Attributes:
        network: The NNX module itself, which takes normalised examples.
        precision: "float32" or "bfloat16". It may be changed.
    """

    def __init__(self, network: nnx.Module, description: dict[str, Any], arrays: Arrays) -> None:
        (graph, variables), data = split(network), description["data"]
        variables = jax.tree.map(jnp.asarray, checkpoints.from_arrays(variables, arrays))
        self.network: Any = nnx.merge(graph, *variables.values(), copy=True)
        self.network.eval()
        self.mean, self.deviation = tuple(data["mean"]), tuple(data["deviation"])
        self.precision, self._num_classes = description["config"]["precision"], data["num_classes"]
        self._axes = ("n", "height", "width") if len(data["image_shape"]) == 3 else ("n",)

    def __call__(self, images: ArrayLike) -> Array:
        images, channels = jnp.asarray(images), len(self.mean)
        if images.ndim == len(self._axes) == 3 and channels == 1 and images.shape[-1] > 1:
            images = images[..., None]
        if images.shape[len(self._axes) :] != (channels,):
            raise ValueError(
                f"Pass a batch ({', '.join(self._axes)}, {channels}), got {images.shape}."
            )
        statistics = (jnp.array(x, jnp.float32) for x in (self.mean, self.deviation))
        network = in_precision(self.network, self.precision, self._num_classes)
        return forward(network, self.precision, normalise(images, *statistics))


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
        model: If the run trained a model of your own, one of the same structure, or a `Classifier`
            of one. It is not changed. A run stores no code, so only the names and shapes of its
            parameters are checked: other activations would give other logits.

    Returns:
        A `Classifier`.
    """
    description = runs.read_description(folder := local_path(folder))
    name, model = (
        description["config"]["model"],
        model.network if isinstance(model, Classifier) else model,
    )
    if model is None and name not in models.NAMES:
        raise ValueError(f"{folder} holds a {name} of your own. Pass a new one as `model`.")
    network = named_network(description["config"], description["data"]) if model is None else model
    if architecture(network) != description["architecture"]:
        raise ValueError(
            f"`model` has other parameters than the {name} in {folder}, which has "
            f"{description['data']['num_classes']} classes. Give the same model."
        )
    if (arrays := checkpoints.restore(folder)[1]) is None:
        raise FileNotFoundError(
            f"{folder} has no checkpoint: its run has not ended a finite epoch."
        )
    return Classifier(network, description, arrays)
