"""The settings of a run. Each is one field, with its range, its default and its help."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

from ratejax.core.inputs import check_range
from ratejax.data.augment import Augmentation
from ratejax.runs.formats import OWN
from ratejax.training.objectives import OBJECTIVES, SETTINGS, Objective, describe
from ratejax.training.optimizers import OPTIMIZERS

Precision = Literal["float32", "bfloat16"]
if TYPE_CHECKING:
    ObjectiveName = str
    OptimizerName = str
else:
    ObjectiveName, OptimizerName = Literal[*OBJECTIVES], Literal[*OPTIMIZERS]


class Within(NamedTuple):
    """The range of a number."""

    low: float
    high: float = math.inf


def _checked(name: str, value: Any, kind: Any) -> Any:
    """A field's value in the plain type that JSON takes, if it suits the annotation."""
    kind, limits = get_args(kind) if get_origin(kind) is Annotated else (kind, Within(-math.inf))
    if NoneType in get_args(kind):
        if value is None:
            return None
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal and isinstance(value, str):
        if value not in get_args(kind) and not value.startswith(OWN):
            raise ValueError(f"`{name}` must be one of {get_args(kind)}, got {value!r}.")
        return value
    if kind not in (int, float, bool):
        if not isinstance(value, (str, os.PathLike)):
            own = f" Pass your own as train(config, {name}=...)."
            can_be_own = name in ("model", "data", "optimizer", "objective")
            raise TypeError(f"`{name}` is a name or a path, got {value!r:.40}.{own * can_be_own}")
        return os.fspath(value)
    if np.ndim(value) or isinstance(value, (str, NoneType)) or callable(value):
        raise TypeError(f"`{name}` must be one number, got {value!r}.")
    if not math.isfinite(value) or (kind is int and value != int(value)):
        wanted = "a whole number" if kind is int else "finite"
        raise ValueError(f"`{name}` must be {wanted}, got {value}.")
    check_range(value, name, limits.low, limits.high)
    return kind(value)


def setting_fields(kind: Any, default: Any) -> Any:
    """A base class with a field for each of the objectives' settings."""
    fields = [
        (name, kind, dataclasses.field(default=default, doc=describe(name))) for name in SETTINGS
    ]
    return dataclasses.make_dataclass("ObjectiveSettings", fields, frozen=True, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that all runs of a sweep share. The defaults are the published recipe."""

    epochs: Annotated[int, Within(0)] = 200
    """Passes over the training set. The learning rate falls to 0 over them, on a cosine."""
    batch_size: Annotated[int, Within(1)] = 256
    """Examples a step, over all devices; at most the whole training set."""
    learning_rate: Annotated[float | None, Within(0)] = None
    """Its peak: by default 0.1 for sgd and 0.001 for adamw."""
    momentum: Annotated[float, Within(0, 1)] = 0.9
    """Nesterov momentum for sgd, and β₁ for adamw."""
    weight_decay: Annotated[float, Within(0)] = 5e-4
    """Times each parameter: sgd adds it to the gradient, and adamw to the step."""
    augmentation: Augmentation | None = None
    """By default crop-flip; none for digits, tables, arrays in memory and permuted pixels."""
    precision: Precision | None = None
    """What convolutions compute in. By default bfloat16 on accelerators and float32 on CPU."""
    target_loss: Annotated[float | None, Within(0)] = None
    """Stop after the first epoch whose mean training log loss is under this."""
    evaluate_every: Annotated[int, Within(1)] = 1
    """Log held-out metrics every this many epochs, and after the last."""
    validation: Annotated[float | None, Within(0)] = None
    """Hold out this share of the training examples, or this many, class by class."""
    subset: Annotated[int | None, Within(1)] = None
    """Train on this many examples."""
    random_labels: bool = False
    """Draw the training labels uniformly."""
    permute_pixels: bool = False
    """Move the pixels of all images by one permutation."""
    image_size: Annotated[int | None, Within(1)] = None
    """Crop the images of a folder or a TFDS set to a square, and resize them to this side."""
    data_seed: Annotated[int, Within(0, 2**31 - 1)] = 0
    """Decides the held-out splits, the subset, random labels and permuted pixels."""
    test_share: Annotated[float | None, Within(0)] = None
    """For data without a test split: the share or number to hold out, by default 0.2."""
    optimizer: OptimizerName = "sgd"
    """What takes the steps."""
    warmup_epochs: Annotated[float, Within(0)] = 0.0
    """The learning rate first rises from 0 in a line, over this many of the epochs."""
    init_from: str | None = None
    """The folder of a finished run of the same model, whose weights to start from."""

    def data_options(self) -> dict[str, Any]:
        """The keywords of `ratejax.data.load`."""
        names = (
            "test_share",
            "validation",
            "subset",
            "random_labels",
            "permute_pixels",
            "image_size",
        )
        return {name: getattr(self, name) for name in names} | {"seed": self.data_seed}


@dataclass(frozen=True, kw_only=True)
class RunConfig(setting_fields(float | None, None), Recipe):
    """Everything that decides a training run."""

    data: str = "digits"
    """digits, cifar10, cifar100, a TFDS name, or the path of an archive, folder or .npz file."""
    model: str = "resnet20"
    """Such as resnet20, vgg16_bn or small_cnn; a wrong name lists them all."""
    width: Annotated[float | None, Within(0)] = None
    """For lenet: the factor on its channels."""
    objective: ObjectiveName = "mean"
    """What to minimise. gap restrains a model that grows over-confident, and has no settings."""
    seed: Annotated[int, Within(0, 2**31 - 1)] = 0
    """Decides the order of examples, augmentation, and a named model's weights and dropout."""

    def __post_init__(self) -> None:
        for x in dataclasses.fields(self):
            object.__setattr__(self, x.name, _checked(x.name, getattr(self, x.name), x.type))
        for name, value in self._given().items():
            if (setting := self.record.settings.get(name)) is None:
                users = " or ".join(k for k, x in OBJECTIVES.items() if name in x.settings)
                raise ValueError(
                    f"The objective {self.objective} does not use `{name}`. "
                    f"Leave it out, or set `objective` to {users}."
                )
            check_range(value, name, setting.low, setting.high, f"That is for {self.objective}.")
            if setting.replaces in self._given():
                raise ValueError(f"Set `{setting.replaces}` or `{name}`, not both.")
            if setting.needs and setting.needs not in self.settings():
                raise ValueError(f"`{name}` needs `{setting.needs}`. Give both, or neither.")

    @property
    def record(self) -> Objective:
        """The objective's entry. That of a user's own is empty."""
        return OBJECTIVES.get(self.objective) or Objective()

    def _given(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in SETTINGS if getattr(self, name) is not None}

    def settings(self) -> dict[str, float]:
        """The objective's settings, with defaults for those not given."""
        known, given = self.record.settings, self._given()
        replaced = {x.replaces for name, x in known.items() if name in given}
        values = {name: given.get(name, x.default) for name, x in known.items()}
        return {name: x for name, x in values.items() if x is not None and name not in replaced}

    def resolved(
        self, platform: str, augmentation: str | None, kept: Mapping[str, Any] | None = None
    ) -> RunConfig:
        """The same run with every default spelled out. Those in `kept` go before today's."""
        optimizer = OPTIMIZERS.get(self.optimizer)
        defaults = self.settings() | {
            "learning_rate": optimizer and optimizer.learning_rate,
            "augmentation": augmentation,
            "precision": "float32" if platform == "cpu" else "bfloat16",
        }
        unsaid = [name for name in defaults if getattr(self, name) is None]
        return dataclasses.replace(self, **{x: (kept or {}).get(x, defaults[x]) for x in unsaid})


def completed(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored run's settings, with the default of each that is newer than the run."""
    try:
        return dataclasses.asdict(RunConfig(**stored).resolved("cpu", None))
    except TypeError as error:
        raise ValueError(f"The run has unknown settings ({error}). Upgrade ratejax.") from error
