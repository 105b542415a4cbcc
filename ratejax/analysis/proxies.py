"""Familiar regularizers, and the bounds that they put on the inverse rate.

Each proxy is differentiable, also at 0, so it can be added to a training loss.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ratejax.analysis.bounds import Losses, checked_number
from ratejax.core.estimates import inverse_rate
from ratejax.core.inputs import Values, as_array, as_floats
from ratejax.core.narrowing import will_be_narrowed


def _root(square: Array) -> Array:
    """The square root, with a slope of 0 at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def parameter_norm(params: Any) -> Array:
    """The Euclidean norm ‖θ‖ of all arrays in a pytree.

    Examples:
        >>> print(rj.parameter_norm({"w": jnp.array([3.0]), "b": jnp.array([4.0])}))
        5.0
    """
    squares = (
        jnp.sum(jnp.square(as_floats(as_array(x), "params"))) for x in jax.tree.leaves(params)
    )
    return _root(jnp.asarray(sum(squares)))


def distance_from_init(params: Any, initial: Any) -> Array:
    """The Euclidean distance ‖θ - θ₀‖ between two pytrees of one structure.

    Examples:
        >>> print(rj.distance_from_init({"w": jnp.array([4.0, 5.0])}, {"w": jnp.ones(2)}))
        5.0
    """

    def change(now: Any, then: Any) -> Array:
        now, then = as_array(now), as_array(then)
        if jnp.shape(now) != jnp.shape(then):
            shapes = f"{jnp.shape(now)} and {jnp.shape(then)}"
            raise ValueError(f"`params` and `initial` must be of one model; got shapes {shapes}.")
        if will_be_narrowed(now) and will_be_narrowed(then):
            return now - then
        return as_floats(now, "params") - as_floats(then, "initial")

    return parameter_norm(jax.tree.map(change, params, initial))


def _squared_gradients(loss_fn: Callable[[Array], Array], inputs: Values) -> Array:
    inputs = as_floats(as_array(inputs), "inputs")
    losses, pull_back = jax.vjp(loss_fn, inputs)
    if losses.shape not in (inputs.shape[:1], (len(inputs), 1)):
        raise ValueError(f"`loss_fn` must give a loss for each of the inputs, got {losses.shape}.")
    return jnp.square(pull_back(jnp.ones_like(losses))[0]).reshape(len(losses), -1).sum(1)


def input_gradient_norm(loss_fn: Callable[[Array], Array], inputs: Values) -> Array:
    """The root mean square over examples of ‖∇ₓℓ‖.

    Args:
        loss_fn: Maps inputs (n, ...) to losses (n,). Each loss must depend on its own input alone,
            so put batch norm in evaluation mode.
        inputs: The examples.

    Returns:
        A scalar. In `input_bound` it gives a heuristic, not a bound.

    Examples:
        >>> print(f"{rj.input_gradient_norm(lambda x: x**2, jnp.array([0.5, 3.5])):.1f}")
        5.0
    """
    return _root(jnp.mean(_squared_gradients(loss_fn, inputs)))


def lipschitz_estimate(loss_fn: Callable[[Array], Array], inputs: Values) -> Array:
    """The largest ‖∇ₓℓ‖ among the examples. The true Lipschitz constant is at least this.

    Args:
        loss_fn: As in `input_gradient_norm`.
        inputs: The examples.

    Returns:
        A scalar.

    Examples:
        >>> print(rj.lipschitz_estimate(lambda x: x**2, jnp.array([0.5, 3.5])))
        7.0
    """
    return _root(jnp.max(_squared_gradients(loss_fn, inputs)))


def norm_bound(
    distance: Values, s: Values, *, lipschitz: Values, origin_losses: Losses | None
) -> Array:
    """The bound I⁻¹(s) ≤ √(2s)·G·‖θ - θ₀‖ + I₀⁻¹(s), where I₀ is the rate function at θ₀.

    Each loss lies within G·‖θ - θ₀‖ of its value at θ₀, so Hoeffding's lemma bounds the change's
    inverse rate; and the inverse rate of a sum is at most the sum of the inverse rates.

    Args:
        distance: `distance_from_init`, or `parameter_norm` for θ₀ = 0.
        s: Non-negative divergences, of any shape P.
        lipschitz: G, a bound on ‖∇θℓ‖ for every example and every θ between the two. With a
            measured gradient norm in its place, the result is a heuristic.
        origin_losses: The losses at θ₀; or None if they are all equal, as they are at θ₀ = 0.

    Returns:
        The bound, of shape P.

    Examples:
        >>> print(rj.norm_bound(3.0, 0.5, lipschitz=2.0, origin_losses=None))
        6.0
    """
    reach = checked_number(distance, "distance", 0) * checked_number(lipschitz, "lipschitz", 0)
    change = reach * jnp.sqrt(2 * checked_number(s, "s", 0))
    return change if origin_losses is None else change + inverse_rate(origin_losses, s)


def input_bound(lipschitz: Values, s: Values, *, variance: Values) -> Array:
    """The bound I⁻¹(s) ≤ √(2cs)·K, for a loss that is K-Lipschitz in a concentrated input.

    It is Herbst's argument. The input must satisfy a log-Sobolev inequality with constant c, as a
    Gaussian does whose variance is at most c in every direction. The loss must be a function of the
    input alone; with labels, the bound holds within each class. Images are not known to qualify.

    Args:
        lipschitz: K, the supremum of ‖∇ₓℓ‖. With `lipschitz_estimate` in its place the result is an
            estimate from below. With `input_gradient_norm` it is a heuristic, true only as s → 0.
        s: Non-negative divergences, of any shape P.
        variance: c.

    Returns:
        The bound, of shape P.

    Examples:
        >>> print(rj.input_bound(3.0, 0.5, variance=4.0))
        6.0
    """
    spread = 2 * checked_number(variance, "variance", 0) * checked_number(s, "s", 0)
    return checked_number(lipschitz, "lipschitz", 0) * jnp.sqrt(spread)
