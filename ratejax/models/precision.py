"""Any network, in float32 or bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

_PRODUCTS = nnx.Conv, nnx.ConvTranspose, nnx.Linear, nnx.LinearGeneral, nnx.Einsum


def forward(network: Any, precision: str, inputs: Array) -> Array:
    """A network's float32 logits. Accelerators would by default round float32 in its products."""
    with jax.default_matmul_precision("highest"):
        return network(inputs.astype(precision)).astype(jnp.float32)


def in_precision(network: nnx.Module, precision: str, num_classes: int) -> nnx.Module:
    """The same variables, in Flax layers that no longer promote their input to float32.

    Layers with a dtype of their own keep it, and so does one that may give the logits.
    """
    network = nnx.merge(*nnx.split(network))
    for _, layer in nnx.iter_modules(network) if precision != "float32" else ():
        head = getattr(layer, "out_features", None) == num_classes
        if isinstance(layer, _PRODUCTS) and layer.dtype is None and not head:
            layer.dtype = precision
    return network
