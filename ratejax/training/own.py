"""A user's own model, optimizer and objective: their checks, and how a folder knows them."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ratejax.models.variables import split
from ratejax.objectives.transforms import keywords_for
from ratejax.runs.formats import OWN
from ratejax.training.checkpoints import to_arrays
from ratejax.training.classifier import Classifier
from ratejax.training.devices import DeviceData
from ratejax.training.objectives import SETTINGS


def _fingerprint(function: Callable[..., Any], *arguments: Any, salt: bytes = b"") -> str:
    """A hash of what a function computes, with its constants."""
    text = jax.jit(function).trace(*arguments).lower().as_text()
    return OWN + hashlib.sha256(text.encode() + salt).hexdigest()[:8]


def checked_network(model: Any, data: DeviceData) -> nnx.Module:
    """A copy of a user's model, if it fits the data."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"`model` must be an nnx.Module, got {model!r:.60}. Names go in `config`.")
    # The trainer normalises examples, and a Classifier would do so again.
    network: Any = nnx.clone(model.network if isinstance(model, Classifier) else model)
    network.train()
    shape, expected = (2, *data.image_shape), (2, data.num_classes)
    try:
        found = jax.eval_shape(lambda: nnx.clone(network)(jnp.zeros(shape))).shape
    except (TypeError, ValueError, AttributeError) as error:
        found = f"an error ({error})"
    if found != expected:
        raise ValueError(f"`model` must map inputs {shape} to logits {expected}; it gave {found}.")
    return network


def network_hash(network: nnx.Module, data: DeviceData) -> str:
    """A hash of what a network computes, and of a few of each layer's weights."""
    (graph, variables), inputs = split(network), np.zeros((2, *data.image_shape), np.float32)
    # They are coarse, as other processors may round the same initial weights differently.
    few = (x.ravel()[:4].astype(jnp.bfloat16).tobytes() for x in to_arrays(variables).values())
    return _fingerprint(
        lambda x: nnx.merge(graph, *x.values(), copy=True)(inputs), variables, salt=b"".join(few)
    )


def settings(
    config: Any, optimizer: Any, objective: Any, network: nnx.Module, data: DeviceData
) -> dict[str, Any]:
    """The settings that stand for any optimizer and objective of the user's."""
    for name, part in ("optimizer", optimizer), ("objective", objective):
        wanted = part is not None or getattr(config, name).startswith(OWN)
        if wanted and not (hasattr(part, "init") and hasattr(part, "update")):
            raise TypeError(
                f"Pass `{name}` to train with `init` and `update`, as optax.adam(1e-3) and "
                f"rj.kl_dro_transform(s=0.1) have; got {part!r:.60}. Names go in `config`."
            )

    def step(x: Any, value: Any) -> Any:
        update = optax.with_extra_args_support(optimizer).update
        return update(x, optimizer.init(x), x, value=value, grad=x, value_fn=optax.tree.norm)

    found = {}
    if optimizer is not None:
        found |= {"learning_rate": None, "momentum": 0, "weight_decay": 0, "warmup_epochs": 0}
        found["optimizer"] = _fingerprint(step, split(network)[1]["params"], 0.0)
    if objective is not None:
        # Concrete ids let the transform refuse examples and groups that it has no place for.
        groups = np.arange(data.num_groups).repeat(2) if data.num_groups else None
        losses = np.ones(n := 2 * data.num_groups or 2, np.float32)
        logits, last = np.zeros((n, data.num_classes), np.float32), len(data.labels["train"]) - 1
        given = keywords_for(objective, logits=logits, ids=np.full(n, last), groups=groups)
        name = _fingerprint(lambda x: objective.update(x, objective.init(), **given), losses)
        found |= dict.fromkeys(SETTINGS) | {"objective": name}
    return found
