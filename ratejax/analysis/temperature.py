"""Temperature scaling."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.analysis.metrics import one_model
from ratejax.core.inputs import Values, as_floats, nan_unless
from ratejax.objectives.cross_entropy import losses_of
from ratejax.objectives.predictions import Predictions

LIMIT = 100.0  # on the temperature and on its inverse


def fit_temperature(logits: Values, labels: Values) -> Array:
    """The T from 0.01 to 100 at which `logits / T` have the least mean log loss.

    Fit it on validation data, and divide other logits by it. If every prediction is right, the loss
    falls without end as T does, and the result is 0.01: take more examples.

    Args:
        logits: Shape (n, classes), or (n, 1) for one binary logit. From probabilities, pass their
            logarithm.
        labels: As in `log_loss`.

    Returns:
        A scalar, which is NaN if a loss is not finite.

    Examples:
        >>> logits, labels = jnp.array([[4.0, 0.0]] * 4), jnp.array([0, 0, 0, 1])
        >>> print(f"{rj.fit_temperature(logits, labels):.3f} = 4 / log 3")
        3.641 = 4 / log 3

    References:
        Guo, Pleiss, Sun and Weinberger, "On Calibration of Modern Neural Networks", ICML, 2017.
    """
    return _fit(one_model(logits, labels))


@jax.jit
def _fit(predictions: Predictions) -> Array:
    logits, losses = as_floats(predictions.logits, "logits"), losses_of(predictions)
    possible, labels = logits > -jnp.inf, predictions.labels
    if not predictions.soft:
        labels = jax.nn.one_hot(labels.astype(int), logits.shape[1])
    labels = labels.astype(logits.dtype)
    own = jnp.sum(labels * jnp.where(possible, logits, 0), 1) / jnp.sum(labels, 1)
    gaps = jnp.where(possible, logits - own[:, None], 0)

    def slope(temperature: Array) -> Array:
        """The loss's derivative in 1/T. The loss is convex in 1/T, so this falls as T rises."""
        return jnp.sum(jax.nn.softmax(gaps / temperature, where=possible) * gaps)

    def bisect(slope: Callable[[Array], Array], middle: Array) -> Array:
        def halve(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            middle, reach = pair
            return (middle * jnp.exp(jnp.where(slope(middle) > 0, reach, -reach)), reach / 2), None

        # The bracket is wider than the limits, so that a result at a limit is a constant.
        start = middle, jnp.asarray(np.log(2 * LIMIT) / 2, gaps.dtype)
        return lax.scan(halve, start, length=jnp.finfo(gaps.dtype).nmant + 3)[0][0]

    def divide(linear: Callable[[Array], Array], change: Array) -> Array:
        factor = linear(jnp.ones_like(change))
        return change / jnp.where(factor == 0, 1, factor)

    root = lax.custom_root(slope, jnp.ones((), gaps.dtype), bisect, divide)
    return jnp.clip(root, 1 / LIMIT, LIMIT) * nan_unless(jnp.isfinite(losses).all(), gaps.dtype)
