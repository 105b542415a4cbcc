"""Bring values that are spread over devices to every one of them."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec


def gather(shard: Array, axis_name: Hashable) -> Array:
    """Every device's shard, joined along the last axis in the devices' order.

    A sum, unlike `all_gather`, tells shard_map that all devices now hold the same value.
    """
    size = shard.shape[-1]
    whole = jnp.zeros((*shard.shape[:-1], size * lax.axis_size(axis_name)), shard.dtype)
    placed = lax.dynamic_update_slice_in_dim(whole, shard, size * lax.axis_index(axis_name), -1)
    return lax.psum(placed, axis_name)


def replicated(array: Array) -> Array:
    """The array, whole on each device of a mesh with explicit axes."""
    sharding = jax.typeof(array).sharding
    if all(axis is None for axis in sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def on_every_device(array: Array) -> Array:
    """Ask the compiler to gather an array once, where it would else communicate for every sum."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.auto_axes:
        return array
    return lax.with_sharding_constraint(array, sharding.update(spec=PartitionSpec()))
