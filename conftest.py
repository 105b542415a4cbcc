"""Settings for the tests and the doctests."""

import os

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import settings
from jax._src import compiler

import ratejax as rj

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")
_compile_options = compiler.get_compile_options


def _with_old_emitters(*args, env_options_overrides=None, **options):
    """These compile in half the time. JAX has no public way to set that for some programs only."""
    overrides = dict(env_options_overrides or {})
    if jax.config.read("jax_disable_most_optimizations"):
        overrides["xla_cpu_use_fusion_emitters"] = False
    return _compile_options(*args, env_options_overrides=overrides, **options)


if jax.__version_info__ < (0, 11):  # 0.12 lacks the option, and needs it less
    compiler.get_compile_options = _with_old_emitters


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """Most tests spend their time compiling, so only those marked `optimized` get tuned code."""
    marked = request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", not marked)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, rj=rj)
