"""The trainer's objectives. Flags, sweep axes and labels derive from their table."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ratejax.objectives import robust, transforms
from ratejax.objectives.cross_entropy import log_loss
from ratejax.objectives.cross_view import cross_view_loss
from ratejax.objectives.gap import gap_transform


class Setting(NamedTuple):
    """One of an objective's numbers. Without a default it is passed on only if it is given."""

    meaning: str
    default: float | None = None
    low: float = 0
    high: float = math.inf
    replaces: str | None = None  # another setting, of which this is the alternative
    needs: str | None = None  # another setting, without which this means nothing


class Sizes(NamedTuple):
    """What an objective may need to know of the training data."""

    num_examples: int
    num_classes: int
    num_groups: int


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss transform of the log losses, or else the mean of some per-example losses."""

    settings: dict[str, Setting] = field(default_factory=dict)
    transform: Callable[..., transforms.LossTransform] | None = None  # of the settings
    losses: Callable[..., Array] | None = None  # of each view's logits, the labels and the settings
    views: int = 1  # passes over each batch
    needs: tuple[str, ...] = ()  # what else `transform` takes: `key`, or fields of `Sizes`


def _smoothed(views: Array, labels: Array, smoothing: Any) -> Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, views.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(views[0], targets)


def _focal(views: Array, labels: Array, gamma: Any) -> Array:
    # Optax has only the binary form. On the label's log-odds it is -(1 - p)^γ log p.
    logits, own = views[0], jax.nn.one_hot(labels, views.shape[-1], dtype=bool)
    odds = jnp.sum(logits, axis=-1, where=own) - jax.nn.logsumexp(logits, -1, where=~own)
    return optax.sigmoid_focal_loss(odds, jnp.ones_like(odds), gamma=gamma)


_STRENGTH = Setting("the factor on what it adds to the mean loss, 1 unless given")
_DECAY = Setting("solve λ on recent batches, which fade by this factor a step", high=1, needs="s")

OBJECTIVES = {
    "mean": Objective(losses=lambda views, labels: log_loss(views[0], labels)),
    "gap": Objective(transform=gap_transform, needs=("num_examples", "num_classes", "key")),
    "inverse-rate": Objective(
        {
            "lam": Setting("a fixed λ", 0.5, -math.inf),
            "s": Setting("the divergence to solve λ for", replaces="lam"),
            "overlap": Setting("ρ, the overlap of the batch's two parts", 1.0, high=1),
            "decay": _DECAY,
            "strength": _STRENGTH,
        },
        transforms.inverse_rate_transform,
    ),
    "kl-dro": Objective(
        {"s": Setting("the radius of the KL ball", 0.1), "decay": _DECAY, "strength": _STRENGTH},
        transforms.kl_dro_transform,
    ),
    "tilted-risk": Objective(
        {"lam": Setting("λ, towards large losses", 0.5, -math.inf), "strength": _STRENGTH},
        transforms.tilted_risk_transform,
    ),
    "cvar": Objective(
        {"share": Setting("the worst share of a batch", 0.5, high=1), "strength": _STRENGTH},
        robust.cvar_transform,
    ),
    "chi2-dro": Objective(
        {"radius": Setting("the radius of the χ² ball", 0.1), "strength": _STRENGTH},
        robust.chi2_dro_transform,
    ),
    "group-dro": Objective(
        {"step_size": Setting("the step of the groups' weights", 0.01), "strength": _STRENGTH},
        robust.group_dro_transform,
        needs=("num_groups",),
    ),
    "label-smoothing": Objective(
        {"smoothing": Setting("the share spread over all classes", 0.1, high=1)}, losses=_smoothed
    ),
    "focal": Objective({"gamma": Setting("the exponent", 3.0)}, losses=_focal),
    "cross-view": Objective(
        {
            "lam": Setting("λ of the views' cumulant", 1.0),
            "strength": Setting("the factor on what it adds to the mean loss", 2.0),
            "blend": Setting("the second view's share of another image", 0.3, high=0.5),
        },
        losses=lambda views, labels, blend, **rest: cross_view_loss(views, labels, **rest),
        views=2,
    ),
}
SETTINGS = tuple({name: None for x in OBJECTIVES.values() for name in x.settings})


def describe(name: str) -> str:
    """What a setting means to each objective that has it."""
    users: dict[str, list[str]] = {}
    for user, objective in OBJECTIVES.items():
        if x := objective.settings.get(name):
            default = "" if x.default is None else f", by default {x.default:g}"
            users.setdefault(x.meaning + default, []).append(user)
    return " ".join(f"For {', '.join(names)}: {text}." for text, names in users.items())
