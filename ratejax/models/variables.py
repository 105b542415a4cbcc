"""The variables of any network."""

import hashlib
from typing import Any

import jax
from flax import nnx


def leaf_name(path: tuple) -> str:
    """The name of a leaf, which depends on no Python class."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: Any) -> dict[str, Any]:
    """Each leaf under its name."""
    return {leaf_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def split(network: nnx.Module) -> tuple[nnx.GraphDef, dict[str, dict]]:
    """A network's structure, and its parameters and other variables as plain dictionaries."""
    graph, params, buffers = nnx.split(network, nnx.Param, ...)
    return graph, {"params": nnx.to_pure_dict(params), "buffers": nnx.to_pure_dict(buffers)}


def architecture(network: nnx.Module) -> str:
    """A hash of the names and shapes of a network's parameters."""
    params = named_leaves(split(network)[1]["params"])
    shapes = sorted((name, x.shape) for name, x in params.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def count_parameters(*modules: object) -> int:
    """The number of trainable parameters."""
    return sum(x.size for x in jax.tree.leaves(nnx.state(modules, nnx.Param)))
