"""The settings of a run."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from ratejax.core.inputs import check_range
from ratejax.data.augment import Augmentation
from ratejax.objectives.regularizer import split
from ratejax.objectives.transforms import FORGOTTEN

Objective = Literal[
    "mean", "inverse-rate", "kl-dro", "tilted-risk", "label-smoothing", "focal", "cross-view"
]
Precision = Literal["float32", "bfloat16"]

# The settings that each objective reads, with their defaults.
OBJECTIVE_SETTINGS: dict[Objective, dict[str, float | None]] = {
    "mean": {},
    "inverse-rate": {"lam": 0.5, "s": None, "overlap": 0.5, "decay": None},
    "kl-dro": {"s": 0.1, "decay": None},
    "tilted-risk": {"lam": 0.5},
    "label-smoothing": {"smoothing": 0.1},
    "focal": {"gamma": 3.0},
    "cross-view": {"lam": 1.0, "strength": 2.0, "blend": 0.3},
}
SETTINGS = tuple({name: None for used in OBJECTIVE_SETTINGS.values() for name in used})

_RANGES = {
    "epochs": (0, math.inf),
    "batch_size": (1, math.inf),
    "learning_rate": (0, math.inf),
    "momentum": (0, 1),
    "weight_decay": (0, math.inf),
    "target_loss": (0, math.inf),
    "evaluate_every": (1, math.inf),
    "subset": (1, math.inf),
    "width": (0, math.inf),
    "image_size": (1, math.inf),
    "validation": (0, math.inf),
    "data_seed": (0, 2**31 - 1),
    "seed": (0, 2**31 - 1),
    "lam": (-math.inf, math.inf),
    "s": (0, math.inf),
    "overlap": (0, 1),
    "decay": (0, 1),
    "smoothing": (0, 1),
    "gamma": (0, math.inf),
    "strength": (0, math.inf),
    "blend": (0, 0.5),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that all runs of a sweep share. The defaults are the published recipe."""

    epochs: int = 200
    """Passes over the training set. The learning rate falls to 0 over them, on a cosine."""
    batch_size: int = 256
    """Examples a step, over all devices; at most the whole training set."""
    learning_rate: float = 0.1
    """The first learning rate of SGD."""
    momentum: float = 0.9
    """Nesterov momentum."""
    weight_decay: float = 5e-4
    """Times each parameter, added to its gradient."""
    augmentation: Augmentation | None = None
    """By default crop-flip; none for digits and for permuted pixels."""
    precision: Precision | None = None
    """What convolutions compute in. By default bfloat16 on accelerators and float32 on CPU."""
    target_loss: float | None = None
    """Stop after the first epoch whose mean training log loss is under this."""
    evaluate_every: int = 1
    """Log held-out metrics every this many epochs, and after the last."""
    validation: float | None = None
    """Hold out this share of the training examples, or this many, class by class."""
    subset: int | None = None
    """Train on this many examples."""
    random_labels: bool = False
    """Draw the training labels uniformly."""
    permute_pixels: bool = False
    """Move the pixels of all images by one permutation."""
    image_size: int | None = None
    """Crop TFDS images to a square and resize them to this side."""
    data_seed: int = 0
    """Decides the validation split, the subset, random labels and permuted pixels."""

    def data_options(self) -> dict[str, Any]:
        """The keywords of `ratejax.data.load`."""
        names = "validation", "subset", "random_labels", "permute_pixels", "image_size"
        return {name: getattr(self, name) for name in names} | {"seed": self.data_seed}


@dataclass(frozen=True, kw_only=True)
class RunConfig(Recipe):
    """Everything that decides a training run."""

    data: str = "digits"
    """digits, cifar10, cifar100, a TFDS name, or the path of an archive, folder or .npz file."""
    model: str = "resnet20"
    """Such as resnet20, vgg16_bn or small_cnn; a wrong name lists them all."""
    width: float | None = None
    """For lenet: the factor on its channels."""
    objective: Objective = "mean"
    """What to minimise."""
    lam: float | None = None
    """λ: for inverse-rate and tilted-risk, 0.5 by default; for cross-view, 1."""
    s: float | None = None
    """The divergence: for kl-dro, 0.1 by default; for inverse-rate, in place of a fixed λ."""
    overlap: float | None = None
    """ρ, for inverse-rate; 0.5 by default."""
    decay: float | None = None
    """With s: solve λ on recent batches, whose weight falls by this factor each step."""
    smoothing: float | None = None
    """For label-smoothing; 0.1 by default."""
    gamma: float | None = None
    """For focal; 3 by default."""
    strength: float | None = None
    """For cross-view: the factor on the cumulant, 2 by default. 0 is the mean over both views."""
    blend: float | None = None
    """For cross-view: the second view's share of another image, up to 0.5; 0.3 by default."""
    seed: int = 0
    """Decides the order of examples, augmentation, and a named model's weights and dropout."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, (str, os.PathLike)):
            raise TypeError("`data` is a name or a path. Save your own arrays as an .npz file.")
        if not isinstance(self.model, str):
            raise TypeError("`model` is a name. Pass your own module as train(config, model=...).")
        object.__setattr__(self, "data", os.fspath(self.data))
        choices = {"objective": Objective, "augmentation": Augmentation, "precision": Precision}
        for name, kind in choices.items():
            if (value := getattr(self, name)) not in (None, *get_args(kind)):
                raise ValueError(f"`{name}` must be one of {get_args(kind)}, got {value!r}.")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (np.ndim(value) or isinstance(value, str)):
                raise TypeError(f"`{name}` must be one number, got {value!r}.")
            if value is not None and not math.isfinite(value):
                raise ValueError(f"`{name}` must be finite, got {value}.")
            check_range(value, name, low, high)
        for field in dataclasses.fields(self):
            kind, value = (*get_args(field.type), field.type)[0], getattr(self, field.name)
            if kind in (int, float, bool) and value is not None:
                if kind is int and value != int(value):
                    raise ValueError(f"`{field.name}` must be a whole number, got {value}.")
                object.__setattr__(self, field.name, kind(value))  # JSON takes no NumPy scalars
        for name in SETTINGS:
            if getattr(self, name) is not None and name not in OBJECTIVE_SETTINGS[self.objective]:
                users = " or ".join(k for k, v in OBJECTIVE_SETTINGS.items() if name in v)
                raise ValueError(
                    f"The objective {self.objective} does not use `{name}`. "
                    f"Leave it out, or set `objective` to {users}."
                )
        if self.objective == "cross-view":
            check_range(self.lam, "lam", 0, remedy="Train cross-view apart from negative values.")
        if self.lam is not None and self.s is not None:
            raise ValueError("Set `lam` for a fixed λ or `s` to solve for it, not both.")
        if self.decay is not None and self.objective == "inverse-rate" and self.s is None:
            raise ValueError("`decay` solves for λ on recent batches, so it needs `s`.")

    def settings(self) -> dict[str, float]:
        """The objective's settings, with defaults for those not given."""
        given = {name: getattr(self, name) for name in SETTINGS if getattr(self, name) is not None}
        settings = OBJECTIVE_SETTINGS[self.objective] | given
        if settings.get("s") is not None:
            settings.pop("lam", None)
        return {name: float(value) for name, value in settings.items() if value is not None}

    def require_unsaturated(self, batch_size: int) -> None:
        """Refuse an s at which every batch would count only its extreme loss."""
        settings = self.settings()
        if "s" not in settings:
            return
        if decay := settings.get("decay"):
            size = batch_size / (1 - decay) / FORGOTTEN if decay < 1 else math.inf
        elif "overlap" in settings and decay is None:
            size = np.count_nonzero(split(np.ones(batch_size), settings["overlap"])[0])  # pyright: ignore
        else:
            size = batch_size
        if settings["s"] >= math.log(size):
            raise ValueError(
                f"s = {settings['s']:g} saturates every batch of {batch_size}, so only its extreme "
                f"loss would count. Keep `s` under {math.log(size):.2f}, or "
                "set a `decay` near 1 to solve λ on recent batches."
            )

    def resolved(self, platform: str) -> "RunConfig":
        """The same run on this platform, with every default spelled out."""
        plain = self.data == "digits" or self.permute_pixels
        return dataclasses.replace(
            self,
            augmentation=self.augmentation or ("none" if plain else "crop-flip"),
            precision=self.precision or ("float32" if platform == "cpu" else "bfloat16"),
            **self.settings(),
        )
