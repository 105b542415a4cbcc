"""The mean loss of each group of examples."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratejax.core.inputs import (
    Axis,
    Examples,
    Per,
    Values,
    aligned,
    as_array,
    as_indices,
    broadcast_to_losses,
    check_indices,
    checked_count,
    checked_losses,
    examples_axis,
    nan_unless,
    over_rows,
)
from ratejax.core.padding import padded
from ratejax.core.sample import power_of_two
from ratejax.core.tokens import example_rows

_MOST_COMPARISONS = 2**18  # of examples with groups; beyond that, a scatter is cheaper
_FEW_GROUPS = 64  # on an accelerator, whose scatter adds in no fixed order, these avoid one
_RUN = 256  # a scatter adds in sequence, so long runs would drift


def checked_groups(
    groups: Values, num_groups: int, examples: Examples, axis: Axis, per: Per | None
) -> Any:
    """A group's number for each example, ready to pass into jit."""
    groups, shape = as_array(groups, keep_integers=True), np.shape(examples.losses)
    groups = aligned(groups, "groups", shape, examples_axis(axis, per))
    if per == "sequence" and np.size(groups) != np.shape(groups)[0]:
        raise ValueError(
            f'With per="sequence", give each sequence one group; got shape {np.shape(groups)}.'
        )
    remedy = "Number the groups from 0, with np.unique(ids, return_inverse=True)[1]."
    check_indices(groups, examples.counted, "groups", num_groups, remedy)
    return groups


def group_rows(groups: Array, shape: tuple[int, ...], axis: Axis, per: Per | None) -> Array:
    """Groups in the order and shape of `example_rows`, for losses of this shape."""
    along = examples_axis(axis, per)
    groups = broadcast_to_losses(groups, "groups", shape, along)
    if per == "sequence":
        return groups.reshape(len(groups), -1)[:, 0]
    return groups.ravel() if per or along is None else jnp.moveaxis(groups, along, -1)


def _sums(terms: Array, groups: Array, count: int) -> Array:
    def compared(terms: Array, groups: Array) -> Array:
        members = groups[None] == jnp.arange(count, dtype=groups.dtype)[:, None]
        return jnp.sum(jnp.where(members, terms[None], 0), axis=-1)

    def scattered(terms: Array, groups: Array) -> Array:
        n, run = len(terms), max(_RUN, count)
        runs = jnp.arange(n, dtype=groups.dtype) // run
        return jnp.zeros((-(-n // run), count), terms.dtype).at[runs, groups].add(terms).sum(0)

    if len(terms) * count <= _MOST_COMPARISONS:
        return compared(terms, groups)
    on_accelerator = compared if count <= _FEW_GROUPS else scattered
    return lax.platform_dependent(terms, groups, cpu=scattered, default=on_accelerator)


def means_by_group(
    losses: Array, weights: Array | None, groups: Array, count: int
) -> tuple[Array, Array]:
    """The means and sizes of one row. An absent group's mean is NaN, with no gradient."""
    weights = jnp.ones_like(losses) if weights is None else weights
    groups, known = as_indices(groups, count)
    validity = nan_unless(jnp.all((weights == 0) | (known & (weights > 0))), losses.dtype)
    counts = known & ((weights != 0) | jnp.isfinite(losses))
    losses, weights, groups = (jnp.where(counts, x, 0) for x in (losses, weights, groups))
    unit = power_of_two(lax.stop_gradient(jnp.max(weights)))
    weights /= unit
    sizes = _sums(weights, groups, count)
    means = _sums(weights * losses, groups, count) / jnp.where(sizes == 0, 1, sizes)
    return jnp.where(sizes == 0, jnp.nan, means) * validity, sizes * unit * validity


@partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(
    count: int, axis: Axis, per: Per | None, examples: Examples, groups: Array
) -> tuple[Array, Array]:
    losses, weights, origin = example_rows(examples, axis, per)
    groups = group_rows(groups, examples.losses.shape, axis, per)
    means, sizes = over_rows(partial(means_by_group, count=count), losses, weights, groups)
    return means + origin[..., None], sizes


def group_means(
    losses: Values,
    groups: Values,
    num_groups: int,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    axis: Axis = ...,
    per: Per | None = None,
) -> tuple[Array, Array]:
    """Each group's mean loss and size. Any risk of the means, with `weights=sizes`, is over groups.

    Args:
        losses: Per-example losses, of shape (..., n).
        groups: Each example's group, from 0 to `num_groups` - 1, shaped as `weights` are. One out
            of range is an error if it is concrete, and gives NaN if it is traced.
        num_groups: How many groups there are.
        weights: As in `cgf`.
        where: As in `cgf`.
        axis: As in `cgf`.
        per: As in `kl_dro`.

    Returns:
        The means and the sizes, each of shape (..., num_groups). A size is a number of examples,
        or their total weight. A group with no example has size 0 and mean NaN, which a weight of
        0 or `where=sizes > 0` ignores.

    Examples:
        >>> means, sizes = rj.group_means([0, 1, 2, 7, 3, 3], [0, 0, 0, 1, 2, 2], num_groups=3)
        >>> print(means, sizes, f"{rj.kl_dro(means, 0.1, weights=sizes):.4f}")
        [1. 7. 3.] [3. 1. 2.] 3.6899
    """
    count, examples = (
        checked_count(num_groups, "num_groups"),
        checked_losses(losses, weights, where, axis, per),
    )
    groups = checked_groups(groups, count, examples, axis, per)
    return _compiled(count, axis, per, *padded(examples, axis, per, groups))
