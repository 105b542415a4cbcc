"""Readings of one sample's tilts at many points, by the cheapest route that is exact."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratejax.core.compression import Layout, compress, layout_for
from ratejax.core.derivatives import differentiable
from ratejax.core.sample import Sample
from ratejax.core.solver import Given, Solution, solve

# What the caller will read: only the dual of what was given (J, a or s), only the risk, or all.
Need = Literal["dual", "risk", "all"]

_MOST_TERMS = 2**18  # points × losses held at a time


def over_points(function: Callable[..., Any], n: int, *points: Any) -> Any:
    """vmap over points, in chunks once points × n would fill memory."""
    count = jax.tree.leaves(points)[0].shape[0]
    if count == 1:
        result = function(*jax.tree.map(lambda x: x[0], points))
        return jax.tree.map(lambda x: x[None], result)
    if count * n <= _MOST_TERMS:
        return jax.vmap(function)(*points)
    chunks = -(-count // max(1, _MOST_TERMS // n))
    size = -(-count // chunks)
    padded = jax.tree.map(
        lambda x: jnp.pad(x, (0, chunks * size - count), "edge").reshape(chunks, size), points
    )
    chunk = jax.checkpoint(lambda part: over_points(function, 1, *part), prevent_cse=False)
    return jax.tree.map(lambda x: x.ravel()[:count], lax.map(chunk, padded))


def _from_compressed(sample: Sample, layout: Layout, given: Given, targets: Array) -> Solution:
    """Rough solutions, in O(n + points)."""
    short = compress(sample, layout)
    tilts = over_points(lambda x: solve(short, given, x, rough=True), len(short.values), targets)
    pivot = sample.anchor + (sample.residual + tilts.pivot)
    return tilts._replace(
        pivot=pivot,
        offset=tilts.offset + (sample.mean_above(pivot) + tilts.pivot),
        risk=sample.anchor + (sample.residual + tilts.risk),
    )


def _answers(sample: Sample, given: Given, targets: Array, need: Need, tilts: Solution) -> Solution:
    """Solve again on the whole sample wherever cancellation magnifies the compression's error."""
    if need == "risk":
        cancelled = jnp.abs(sample.mean_above(tilts.risk)) > 2 * jnp.abs(tilts.risk)
    elif given == "a" and targets.dtype != jnp.float32:
        cancelled = tilts.cgf > 4 * tilts.s  # in float32, rounding a already costs as much
    else:
        return tilts

    def again(state: tuple[Array, Solution]) -> tuple[Array, Solution]:
        exact = over_points(
            lambda x, hint: solve(sample, given, x, hint=hint),
            len(sample.values),
            targets,
            state[1],
        )
        return jnp.zeros_like(state[0]), exact

    # Unlike lax.cond, a loop that runs at most once still skips its work under vmap.
    state = jnp.any(cancelled), tilts._replace(converged=~cancelled)
    return lax.while_loop(lambda state: state[0], again, state)[1]


def read(
    sample: Sample, given: Given, targets: Array, need: Need, direct: bool = False
) -> Solution:
    """Solve at each of the 1-D `targets`. Fields that are not needed may be approximate.

    A `direct` reading bins nothing at one or two targets, which takes less time to compile.
    """
    fixed, points = jax.tree.map(lax.stop_gradient, (sample, targets))
    n, hints, answers = len(sample.values), None, None
    layout = layout_for(n if sample.probs is None else None, targets.dtype, given == "lam")
    # For a point or two, binning spares too few passes if λ is given or is to be exact.
    direct = direct or given == "lam" or need == "all"
    if n > 3 * layout.size and (len(targets) > 2 or not direct):
        tilts = _from_compressed(fixed, layout, given, points)
        hints = tilts._replace(converged=jnp.zeros_like(tilts.converged))
        if need != "all":
            answers = _answers(fixed, given, points, need, tilts)
    elif need == "dual":
        answers = over_points(lambda x: solve(fixed, given, x, rough=True), n, points)
    return over_points(partial(differentiable, given, sample), n, targets, hints, answers)
