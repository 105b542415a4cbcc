"""One run between its epochs: its state, its log, its checkpoints and its results."""

import dataclasses
import math
import platform
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ratejax import runs
from ratejax.analysis.metrics import metrics
from ratejax.objectives.cross_entropy import log_loss
from ratejax.training import classifier
from ratejax.training.checkpoints import Arrays, from_arrays, to_arrays
from ratejax.training.config import RunConfig
from ratejax.training.devices import DeviceData, from_first_host, on_first_host, replicate
from ratejax.training.folder import RunFolder
from ratejax.training.step import Numbers, Program, TrainState, loss_transform

_PACKAGES = "ratejax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"
_WORK_PER_SAVE = 20  # short epochs skip checkpoints, which keeps saving under 5% of the time


class DivergedError(FloatingPointError):
    """A run's loss or parameters are no longer finite."""


def _own_network(model: nnx.Module, data: DeviceData) -> nnx.Module:
    """A copy of a user's model in training mode, if it fits the data."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be an instance of nnx.Module, got {model!r:.60}. To choose a model by "
            "name, set it in the RunConfig."
        )
    # The trainer normalises images, and a Classifier would do so again.
    network: Any = nnx.clone(model.network if isinstance(model, classifier.Classifier) else model)
    network.train()
    shape, expected = (2, *data.image_shape), (2, data.num_classes)
    try:
        found = jax.eval_shape(lambda: nnx.clone(network)(jnp.zeros(shape))).shape
    except (TypeError, ValueError, AttributeError) as error:
        found = f"an error ({error})"
    if found != expected:
        raise ValueError(f"`model` must map images {shape} to logits {expected}; it gave {found}.")
    return network


class Trainer:
    """A run at the end of some epoch. With a folder, it starts from the last checkpoint there."""

    def __init__(
        self, config: RunConfig, data: DeviceData, model: nnx.Module | None = None
    ) -> None:
        config = config.resolved(data.platform)
        size = len(data.labels["train"])
        self.batch_size = min(config.batch_size, size)
        self.steps_per_epoch = size // self.batch_size
        config.require_unsaturated(self.batch_size)
        if model is None:
            self._network = classifier.named_network(dataclasses.asdict(config), data.description)
        else:
            self._network = _own_network(model, data)
            config = dataclasses.replace(config, model=type(self._network).__name__)
        self.config, self.data = config, data

        graph, variables = classifier.split(self._network)
        self._network.eval()
        self._evaluation_graph = nnx.graphdef(self._network)
        assert config.augmentation
        assert config.precision
        self.program = Program(
            graph, config.objective, config.augmentation, config.precision, data.mesh
        )
        numbers = Numbers(
            seed=np.int32(config.seed),
            learning_rate=np.float32(config.learning_rate),
            momentum=np.float32(config.momentum),
            weight_decay=np.float32(config.weight_decay),
            total_steps=np.float32(config.epochs * self.steps_per_epoch),
            settings={name: np.float32(value) for name, value in config.settings().items()},
        )
        self.numbers: Numbers = replicate(data.mesh, jax.tree.map(np.asarray, numbers))

        transform = loss_transform(config.objective, config.settings())
        self.state = TrainState(
            step=jnp.zeros((), jnp.int32),
            velocity=jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), variables["params"]),
            transform=transform and transform.init(),
            **variables,
        )
        self._set_state(to_arrays(self.state))
        self.parameters = sum(x.size for x in jax.tree.leaves(variables["params"]))
        self.history: list[dict[str, Any]] = []
        self.failure: DivergedError | None = None
        self._folder: RunFolder | None = None
        self._next_save = 0.0
        self._last_logits: dict[str, np.ndarray] = {}  # of the last epoch's evaluation

    def _set_state(self, arrays: Arrays) -> None:
        self.state: TrainState = from_arrays(self.state, replicate(self.data.mesh, arrays))

    def description(self) -> dict[str, Any]:
        """The content of `config.json`."""
        versions = {"python": platform.python_version()} | {x: version(x) for x in _PACKAGES}
        return {
            "format": runs.FORMAT,
            "config": dataclasses.asdict(self.config),
            "parameters": self.parameters,
            "architecture": classifier.architecture(self._network),
            "data": self.data.description,
            "versions": versions,
            "devices": [device.device_kind for device in self.data.mesh.devices],
        }

    def open(self, path: Path) -> None:
        """Take a folder, and go on from its last checkpoint."""
        arrays = to_arrays(self.state)

        def resume() -> list[dict[str, Any]]:
            self._folder = RunFolder(path, self.description())
            history, stored = self._folder.resume()
            arrays.update(stored or {})
            return history

        self.history = on_first_host(resume)
        self._set_state(from_first_host(arrays))

    def close(self) -> None:
        """Give the folder up."""
        if self._folder:
            self._folder.close()

    @property
    def done(self) -> bool:
        """Whether the run has diverged, reached its target loss or had all its epochs."""
        if self.failure or len(self.history) >= self.config.epochs:
            return True
        return bool(self.history) and self.history[-1]["train_nll"] < (self.config.target_loss or 0)

    def batches(self) -> np.ndarray:
        """The next epoch's examples, a row for each step. The few left over sit this epoch out."""
        random = np.random.RandomState([self.config.seed, len(self.history)])
        order = random.permutation(self.data.indices["train"])
        return order[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)

    def logits(self, split: str) -> np.ndarray:
        """The model's logits on a split, without augmentation."""
        indices, mesh = self.data.indices[split], self.data.mesh
        size = self.batch_size if self.data.platform == "cpu" else 8 * self.batch_size
        variables, precision = (self.state.params, self.state.buffers), self.program.precision
        predict = partial(self.data.predict, self._evaluation_graph, precision, mesh, variables)
        rows = np.resize(indices, (-(-len(indices) // size), size))
        # Each part is awaited: CPU devices can deadlock with many collectives under way.
        parts = [np.asarray(predict(self.data.examples, row)) for row in rows]
        return np.concatenate(parts)[: len(indices)]

    def _metrics(self, split: str, logits: np.ndarray) -> dict[str, float]:
        found = metrics(logits, self.data.labels[split])
        return {name: float(value) for name, value in found._asdict().items()}

    def end_epoch(self, log: dict[str, np.ndarray]) -> None:
        """Evaluate, log and perhaps save, after the steps that gave `log`."""
        epoch, means = len(self.history) + 1, {k: float(np.mean(v)) for k, v in log.items()}
        line = {"epoch": epoch} | {k: v if math.isfinite(v) else None for k, v in means.items()}
        if line["objective"] is None or line["train_nll"] is None or not _finite(self.state):
            return self._diverge(epoch)
        self.history.append(line)
        if self.done or epoch % self.config.evaluate_every == 0:
            for split in sorted(set(self.data.labels) - {"train"}):
                logits = self.logits(split)
                if self.done:
                    self._last_logits[split] = logits
                found = self._metrics(split, logits)
                if not math.isfinite(found["nll"]):
                    self.history.pop()
                    return self._diverge(epoch)
                line |= {f"{split}_{name}": value for name, value in found.items()}
        on_first_host(lambda: self._record(line))

    def _diverge(self, epoch: int) -> None:
        message = (
            f"Training diverged in epoch {epoch}: the loss or the weights are not finite. Any "
            "checkpoint is from before that. Try a lower `learning_rate`, in a new folder."
        )
        self.failure = DivergedError(message)
        on_first_host(lambda: self._folder and self._folder.mark_diverged(message))

    def _record(self, line: dict[str, Any]) -> None:
        if self._folder:
            self._folder.log(line)
            if (start := time.monotonic()) >= self._next_save:
                self._folder.save(len(self.history), to_arrays(self.state))
                self._next_save = start + (1 + _WORK_PER_SAVE) * (time.monotonic() - start)

    def finish(self) -> tuple[classifier.Classifier, runs.Run]:
        """The trained model and its results, which are in the folder by then."""
        if self.failure:
            raise self.failure
        arrays, labels = to_arrays(self.state), self.data.labels
        on_first_host(lambda: self._folder and self._folder.save(len(self.history), arrays))
        model = classifier.Classifier(self._network, self.data.description, arrays)
        if self._folder and self._folder.finished and jax.process_count() == 1:
            return model, runs.read_run(self._folder.path)
        known = self._last_logits
        logits = {x: known[x] if x in known else self.logits(x) for x in labels}
        run = runs.Run(
            dataclasses.asdict(self.config),
            self.parameters,
            self.history,
            {split: self._metrics(split, logits[split]) for split in labels},
            {split: np.asarray(log_loss(logits[split], labels[split])) for split in labels},
            logits,
            labels,
        )
        on_first_host(lambda: self._folder and self._folder.finish(run))
        return model, run


@jax.jit
def _finite(state: TrainState) -> jax.Array:
    leaves = jax.tree.leaves((state.params, state.buffers))
    floats = [x.ravel() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.isfinite(jnp.concatenate(floats)).all()
