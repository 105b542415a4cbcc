"""Settings for the tests and the doctests."""

import os

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings

import ratejax as rj

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """Most tests spend their time compiling, so only those marked `optimized` get tuned code."""
    marked = request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", not marked)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, rj=rj)
