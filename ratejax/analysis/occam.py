"""What a model's size says of its loss, from training data alone, and the reverse."""

import jax
import jax.numpy as jnp
from jax import Array

from ratejax.analysis.bernoulli import largest_mean
from ratejax.analysis.bounds import (
    Losses,
    checked_number,
    complexity,
    require_one_train_loss,
)
from ratejax.core.estimates import mean_loss, tilt
from ratejax.core.inputs import Values, as_array, check_range


def _checked_train_loss(train_loss: Values, low: float, high: float, remedy: str = "") -> Array:
    require_one_train_loss(train_loss)
    check_range(as_array(train_loss), "train_loss", low, high, remedy)
    return checked_number(train_loss, "train_loss", low, high)


def occam_bound(
    train_loss: Values,
    *,
    parameters: Values,
    n: Values,
    levels: Values = 2.0**32,
    delta: Values = 0.05,
) -> Array:
    """Certify a loss in [0, 1] from training data: the largest L with kl(`train_loss` ‖ L) ≤ s.

    Here s = (P·log k + log(1/δ))/n, and kl is the divergence of two coins. No loss in [0, 1] has a
    smaller rate function than a coin of its mean, so this is `pac_chernoff` with nothing estimated.
    With probability 1 - δ it holds for all k^P models at once, and so for the one that was trained.

    The n examples must be independent, and the k^P models fixed before they were seen. Count among
    the parameters whatever else the data decided: one choice out of c is log c / log k parameters.

    Args:
        train_loss: The mean training loss, such as the error rate, after rounding to the k levels.
        parameters: P, the number of parameters.
        n: The number of training examples.
        levels: k, the values that a parameter can take; by default those of float32.
        delta: δ, the probability that the bound fails.

    Returns:
        A bound on the expected loss, rounded upward. It is differentiable.

    Examples:
        >>> print(f"{rj.occam_bound(0.02, parameters=1000, levels=16, n=50_000):.4f}")
        0.1047
    """
    remedy = "Pass the error rate as a share, or a loss that is clipped and scaled to [0, 1]."
    train_loss = _checked_train_loss(train_loss, 0, 1, remedy)
    return largest_mean(train_loss, complexity(parameters, n, levels, delta))


def least_parameters(
    losses: Losses,
    train_loss: Values,
    *,
    n: Values,
    levels: Values = 2.0**32,
    delta: Values = 0.05,
) -> Array:
    """Estimate how many parameters a fit to `train_loss` needs: (n·I(L - ε) + log δ)/log k.

    This is `pac_chernoff` read backwards. In a smaller class, a model with these losses would have
    a training loss as low as ε with a chance under δ. A smoother model has a larger rate I, so it
    needs more parameters to interpolate.

    It is an estimate, as I comes from a sample. It saturates where `train_loss` is at or under the
    least held-out loss, as an interpolator's can be. I is then taken as `resolution(losses).s`, so
    the result tells the size of the sample, and the true need may be far greater.

    Args:
        losses: Held-out losses, of shape (m,), or a `Sketch`. Never the training losses.
        train_loss: ε, the mean training loss, a scalar.
        n: The number of training examples.
        levels: k, the values that a parameter can take; by default those of float32.
        delta: δ, the chance that is ruled out.

    Returns:
        A number of parameters, not rounded. It is 0 if chance alone explains the training loss.

    Examples:
        >>> print(f"{rj.least_parameters(jnp.array([0, 1, 2, 7]), 1.5, n=50_000):.0f}")
        182
    """
    train_loss = _checked_train_loss(train_loss, -jnp.inf, jnp.inf)
    mean = mean_loss(losses)
    if mean.ndim:
        raise ValueError("Pass one model's losses, of shape (m,). Use vmap for several models.")
    rate = tilt(losses, a=mean - train_loss.astype(mean.dtype)).s
    # The complexity is linear in the number of parameters.
    spare = rate - complexity(0, n, levels, delta)
    each = complexity(1, n, checked_number(levels, "levels", 2), 1)
    return jax.nn.relu(spare) / each
