"""The published experiments, and a small version of them."""

import dataclasses
from typing import Any, Literal

from ratejax import models
from ratejax.studies.sweep import Sweep
from ratejax.training.objectives import SETTINGS

Preset = Literal["talk", "ablation", "cpu"]

_FAMILIES = "resnet", "vgg", "mobilenet", "shufflenet", "repvgg"
_PRESETS: dict[Preset, Sweep] = {
    "talk": Sweep(
        data=("cifar10", "cifar100"),
        model=tuple(name for name in models.NAMES if name.startswith(_FAMILIES)),
        objective=("mean", "inverse-rate"),
        overlap=(0.0, 0.5, 1.0),
        lam=(0.001, 0.01, 0.1, 0.5, 1.0, 2.0),
        validation=5000.0,
    ),
    "ablation": Sweep(
        data=("cifar10",),
        objective=("mean", "inverse-rate"),
        overlap=(0.5,),
        without=("weight-decay", "augmentation"),
        seed=(0, 1, 2),
        validation=5000.0,
    ),
    "cpu": Sweep(
        data=("cifar10",),
        model=("small_cnn",),
        objective=("mean", "inverse-rate", "kl-dro", "label-smoothing", "focal"),
        overlap=(0.0, 0.5, 1.0),
        lam=(0.1, 1.0),
        s=(0.01, 0.03, 0.1, 0.3, 0.6, 1.0),
        fixed_lam=True,
        smoothing=(0.02, 0.05, 0.1, 0.2, 0.3, 0.4),
        gamma=(1.0, 2.0, 3.0, 5.0, 8.0, 12.0),
        subset=2000,
        validation=5000.0,
        epochs=80,
        evaluate_every=80,
        batch_size=64,
    ),
}


def preset(name: Preset, **changes: Any) -> Sweep:
    """A ready-made sweep. Each holds out 5,000 training images for validation.

    Args:
        name: "talk" is the published experiment: 19 models on CIFAR-10 and CIFAR-100, with the mean
            loss and 18 settings of the regularizer. "ablation" is ResNet-20 with and without each
            of weight decay, augmentation and the regularizer. "cpu" is the small CNN on 2,000
            images, with the mean loss and six settings each of four other objectives.
        **changes: Fields of `Sweep` to replace. An objective that is left out takes the preset's
            values of its settings with it.

    Examples:
        >>> len(preset("talk").runs()), len(preset("cpu", objective="focal").runs())
        (722, 6)
    """
    if name not in _PRESETS:
        raise ValueError(f"There is no preset {name!r}. Choose from: {', '.join(_PRESETS)}.")
    sweep = dataclasses.replace(_PRESETS[name], **changes)
    used = {x for objective in sweep.values("objective") for x in sweep.axes(objective)}
    unused: dict[str, Any] = dict.fromkeys(set(SETTINGS) - used, ())
    if "kl-dro" not in sweep.values("objective"):
        unused |= {"fixed_lam": False}
    return dataclasses.replace(sweep, **unused | changes)
