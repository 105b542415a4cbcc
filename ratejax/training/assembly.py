"""From settings, once, to a model, data, an optimizer and an objective; and `train`."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import optax
from flax import nnx
from jax.tree_util import Partial

from ratejax import data as datasets
from ratejax import runs
from ratejax.data.checks import SCALE_GAP
from ratejax.models.precision import in_precision
from ratejax.models.variables import architecture, count_parameters
from ratejax.objectives.regularizer import split
from ratejax.objectives.transforms import FORGOTTEN, LossTransform
from ratejax.runs.files import local_path
from ratejax.runs.folder import RunFolder
from ratejax.runs.formats import described
from ratejax.training import classifier, own
from ratejax.training.config import RunConfig
from ratejax.training.devices import DeviceData, end_on_sigterm, on_first_host, replicate
from ratejax.training.loop import train_together
from ratejax.training.objectives import Objective, Sizes
from ratejax.training.optimizers import OPTIMIZERS, Cosine
from ratejax.training.progress import Progress
from ratejax.training.step import Program
from ratejax.training.trainer import Course, Trainer


def _require_unsaturated(settings: dict[str, float], batch_size: int) -> None:
    """Refuse an s at which every batch would count only its extreme loss."""
    if decay := settings.get("decay"):
        size = batch_size / (1 - decay) / FORGOTTEN if decay < 1 else math.inf
    else:
        overlap = settings.get("overlap", 1.0) if decay is None else 1.0
        size = np.count_nonzero(split(np.ones(batch_size), overlap)[0])  # pyright: ignore
    if settings["s"] >= math.log(size):
        raise ValueError(
            f"s = {settings['s']:g} saturates every batch of {batch_size}, so only its extreme "
            f"loss would count. Keep `s` under {math.log(size):.2f}, or set a `decay` near 1 to "
            "solve λ on recent batches."
        )


def settled(config: RunConfig, data: DeviceData, folder: RunFolder | None = None) -> RunConfig:
    """The settings with their defaults spelled out, which for a begun run are those that it had."""
    if stored := on_first_host(lambda: folder and folder.description()):
        return config.resolved(data.platform, data.augmentation, stored["defaults"])
    config = config.resolved(data.platform, data.augmentation)
    settings = config.settings()
    if "s" in settings:
        _require_unsaturated(settings, min(config.batch_size, len(data.labels["train"])))
    if config.record.views > 1 and config.augmentation == "none" and not settings.get("blend"):
        raise ValueError("Without augmentation the views would be equal. Set a `blend` over 0.")
    if "num_groups" in config.record.needs and not data.num_groups:
        raise ValueError(f"{config.objective} needs groups. Add groups_train to the data's arrays.")
    if config.augmentation != "none" and len(data.image_shape) == 1:
        raise ValueError("The rows of a table cannot be cropped. Leave `augmentation` out.")
    if config.warmup_epochs >= config.epochs and config.warmup_epochs:
        raise ValueError(f"`warmup_epochs` must be under `epochs`, got {config.warmup_epochs:g}.")
    return config


def first_network(config: RunConfig, data: DeviceData, model: Any = None) -> Any:
    """A run's network before its first step, in training mode."""
    if model is None:
        model = classifier.named_network(dataclasses.asdict(config), data.description)
    else:
        model = own.checked_network(model, data)
    if config.init_from:
        model = classifier.load_model(config.init_from, model).network
        runs.read_summary(local_path(config.init_from))  # it must have finished
    model.train()
    return model


def _in_first_units(
    data: DeviceData, config: RunConfig, model: Any, folder: RunFolder | None
) -> DeviceData:
    """The data, normalised as a trained model expects it, and not by its own statistics."""
    if config.init_from:
        known = runs.read_description(local_path(config.init_from))["data"]
    elif isinstance(model, classifier.Classifier):
        known = {"mean": list(model.mean), "deviation": list(model.deviation)}
    else:
        return data
    begun = on_first_host(lambda: folder and folder.description())
    units = {name: (begun["data"] if begun else known)[name] for name in ("mean", "deviation")}
    sizes = [np.linalg.norm([x[name] for name in units]) for x in (data.description, units)]
    if max(sizes) > SCALE_GAP * min(sizes):
        raise ValueError(
            f"The data's values are {sizes[0] / sizes[1]:.3g} times those that the model was "
            "trained on. Scale them alike."
        )
    data = copy.copy(data)
    data.description = data.description | units
    statistics = {name: np.array(x, np.float32) for name, x in units.items()}
    data.examples = data.examples._replace(**replicate(data.mesh, statistics))
    return data


def assemble(
    config: RunConfig,
    data: DeviceData,
    folder: RunFolder | None = None,
    model: nnx.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    objective: LossTransform | None = None,
) -> Trainer:
    """The trainer of a run, at its folder's last checkpoint. Close it to give the folder up."""
    network = first_network(config, data, model)
    data = _in_first_units(data, config, model, folder)
    changes = own.settings(config, optimizer, objective, network, data)
    name = config.model if model is None else type(network).__name__
    said = dataclasses.replace(config, **changes, model=name)
    config = settled(said, data, folder)
    precision = str(config.precision)

    size = min(config.batch_size, len(data.labels["train"]))
    steps = len(data.labels["train"]) // size
    build = Partial(lambda: optimizer)
    if optimizer is None:
        numbers = np.array([config.learning_rate, config.momentum, config.weight_decay], np.float32)
        cosine = Cosine(int(config.warmup_epochs * steps), config.epochs * steps)
        build = Partial(OPTIMIZERS[config.optimizer].build, cosine, *numbers)
    program = Program(
        np.int32(config.seed),
        build,
        {name: np.float32(x) for name, x in config.settings().items()},
        config.record if objective is None else Objective(transform=lambda: objective),
        Sizes(len(data.labels["train"]), data.num_classes, data.num_groups),
        nnx.graphdef(in_precision(network, precision, data.num_classes)),
        config.augmentation or "none",
        precision,
        data.mesh,
    )
    unnamed = folder and (model is not None or config.init_from)
    description = described(
        *map(dataclasses.asdict, (said, config)),
        parameters=count_parameters(network),
        architecture=architecture(network),
        start=own.network_hash(network, data) if unnamed else None,
        data=data.description,
        devices=[device.device_kind for device in data.mesh.devices],
    )
    course = Course(config.epochs, size, config.evaluate_every, config.target_loss or 0)
    return Trainer(network, data, program, course, description, folder)


def train(
    config: RunConfig,
    out: str | Path | None = None,
    *,
    model: nnx.Module | None = None,
    data: datasets.Dataset | None = None,
    optimizer: optax.GradientTransformation | None = None,
    objective: LossTransform | None = None,
    on_epoch: Callable[[dict[str, Any]], Any] | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
) -> tuple[classifier.Classifier, runs.Run]:
    """Train a model, or resume the same run in `out`.

    Args:
        config: The data, model, objective and recipe.
        out: The run's folder. With None, nothing is written.
        model: An NNX module that maps examples to logits, in place of `config.model`. A copy of it
            is trained.
        data: What `rj.data.from_arrays` or `load` gave, in place of `config.data`. The settings
            that change data, such as `validation`, apply to it.
        optimizer: An Optax optimizer, in place of `config.optimizer` with its learning rate,
            schedule, momentum and weight decay.
        objective: A loss transform, in place of `config.objective` and its settings. It gets the
            log losses, and whichever it takes of `logits`, `ids` and the data's `groups`.
        on_epoch: Called with each epoch's line of the log, once that is written.
        devices: The devices to split each batch over; by default all, of all hosts.
        progress: Whether to show the progress and the time left, on standard error.

    Returns:
        The trained `Classifier` and the `Run`'s results.

    Raises:
        DivergedError: If the loss or the weights stop being finite, or the loss explodes for good.

    Examples:
        >>> model, run = train(RunConfig(data="digits", model="mlp", epochs=2), progress=False)
        >>> run.losses["test"].shape
        (797,)
    """
    if not (on_epoch is None or callable(on_epoch)):
        raise TypeError(f"`on_epoch` must be a function of an epoch's line, got {on_epoch!r:.60}.")
    end_on_sigterm()
    folder = None if out is None else RunFolder(local_path(out))
    if data is not None:
        config = dataclasses.replace(
            config, data=data if isinstance(data, (str, Path)) else "arrays"
        )
    dataset = datasets.load(config.data if data is None else data, **config.data_options())
    trainer = assemble(config, DeviceData(dataset, devices), folder, model, optimizer, objective)
    with closing(trainer), Progress(1, shown=progress) as shown:
        if trainer.history:
            shown.say(f"{out} holds {len(trainer.history)} of {config.epochs} epochs.")
        train_together([trainer], shown, on_epoch)
        return trainer.finish()
