"""One run between its epochs: its state, its log, its checkpoints and its results."""

import math
import time
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ratejax import runs
from ratejax.models.variables import split as split_network
from ratejax.objectives.cross_entropy import log_loss
from ratejax.runs.folder import RunFolder, log_line
from ratejax.runs.formats import CHECKPOINTS, Arrays, resumed
from ratejax.runs.metrics import explosion, measured
from ratejax.training import checkpoints, classifier
from ratejax.training.checkpoints import from_arrays, to_arrays
from ratejax.training.config import completed
from ratejax.training.devices import DeviceData, from_first_host, on_first_host, replicate
from ratejax.training.step import Program, TrainState, first_state

_WORK_PER_SAVE = 20  # short epochs skip checkpoints, which keeps saving under 5% of the time
_NOT_FINITE = "the loss or the weights are not finite"


class DivergedError(FloatingPointError):
    """A run's loss or parameters are no longer finite, or its loss exploded and did not recover."""


class Course(NamedTuple):
    """How a run goes through its data."""

    epochs: int
    batch_size: int
    evaluate_every: int
    target_loss: float


class Trainer:
    """A run at the end of some epoch. It resumes from any folder, which it holds until `close`."""

    def __init__(
        self,
        network: nnx.Module,
        data: DeviceData,
        program: Program,
        course: Course,
        description: dict[str, Any],
        folder: RunFolder | None,
    ) -> None:
        self.data, self.course, self.description = data, course, description
        self._network, self._seed = network, int(program.seed)
        self.program: Program = replicate(data.mesh, program)
        self.steps_per_epoch = len(data.labels["train"]) // course.batch_size
        self.history: list[dict[str, Any]] = []
        self.failure: DivergedError | None = None
        self._folder = folder if jax.process_index() == 0 else None
        self._next_save = 0.0
        self._last_logits: Arrays = {}  # of the last epoch's evaluation
        state = first_state(program, **split_network(network)[1])
        arrays = to_arrays(state)
        with ExitStack() as holding:
            if folder:
                self.description, self.history = on_first_host(
                    lambda: self._resume(folder, holding, arrays)
                )
                arrays = from_first_host(arrays)
            self.state: TrainState = from_arrays(state, replicate(data.mesh, arrays))
            self.close = holding.pop_all().close

    def _resume(self, folder: RunFolder, holding: ExitStack, arrays: Arrays) -> list[Any]:
        """Take the folder, put its checkpoint in `arrays`, and give its description and log."""
        folder.same_run(self.description, completed)  # before anything is written
        holding.enter_context(folder.held())
        # Another run may have come and gone meanwhile.
        description = folder.same_run(self.description, completed) or self.description
        epoch, stored = checkpoints.restore(folder.path)
        folder.require_resumable(stored, arrays)
        arrays |= stored or {}
        description = resumed(description, self.description, epoch)
        return [description, folder.begin(description, epoch)]

    @property
    def done(self) -> bool:
        """Whether the run has diverged, reached its target loss or had all its epochs."""
        if self.failure or len(self.history) >= self.course.epochs:
            return True
        return bool(self.history) and self.history[-1]["train_nll"] < self.course.target_loss

    def batches(self) -> np.ndarray:
        """The next epoch's examples, a row for each step. The few left over sit this epoch out."""
        random, size = (
            np.random.RandomState([self._seed, len(self.history)]),
            self.course.batch_size,
        )
        order = random.permutation(self.data.indices["train"])
        return order[: self.steps_per_epoch * size].reshape(-1, size)

    def logits(self, indices: np.ndarray) -> np.ndarray:
        """The model's logits on some examples, without augmentation."""
        size = self.course.batch_size * (1 if self.data.platform == "cpu" else 8)
        static = self.program.graph, self.program.precision, self.data.mesh
        predict = partial(self.data.predict, static, (self.state.params, self.state.buffers))
        rows = np.resize(indices, (-(-len(indices) // size), size))
        # Each part is awaited: CPU devices can deadlock with many collectives under way.
        parts = [np.asarray(predict(self.data.examples, row)) for row in rows]
        return np.concatenate(parts)[: len(indices)]

    def _metrics(self, split: str, logits: np.ndarray) -> dict[str, float]:
        return measured(logits, self.data.labels[split], self.data.groups.get(split))

    def end_epoch(self, log: Arrays) -> None:
        """Evaluate, log and perhaps save, after the steps that gave `log`."""
        line = log_line(len(self.history) + 1, log)
        self.history.append(line)
        if line["objective"] is None or line["train_nll"] is None or not _finite(self.state):
            return self._diverge(_NOT_FINITE)
        if self.done or line["epoch"] % self.course.evaluate_every == 0:
            for split in sorted(set(self.data.labels) - {"train"}):
                logits = self.logits(self.data.indices[split])
                found = self._metrics(split, logits) if np.isfinite(logits.max(1)).all() else {}
                if not math.isfinite(found.get("nll", math.nan)):
                    return self._diverge(_NOT_FINITE)
                line |= {f"{split}_{name}": value for name, value in found.items()}
                self._last_logits |= {split: logits} if self.done else {}
        if self.done and (peak := explosion(self.history, self.data.labels["train"])):
            return self._diverge(f"the loss exploded to {peak:.3g}, and did not recover")
        on_first_host(lambda: self._record(line))

    def _diverge(self, cause: str) -> None:
        message = (
            f"Training diverged in epoch {self.history.pop()['epoch']}: {cause}. Any checkpoint is "
            "from an earlier epoch. Try a lower learning rate, in a new folder."
        )
        self.failure = DivergedError(message)
        on_first_host(lambda: self._folder and self._folder.mark_diverged(message))

    def _save(self, folder: RunFolder) -> None:
        with folder.writing(CHECKPOINTS):
            checkpoints.save(folder.path, len(self.history), to_arrays(self.state))

    def _record(self, line: dict[str, Any]) -> None:
        if self._folder:
            self._folder.log(line)
            if (start := time.monotonic()) >= self._next_save:
                self._save(self._folder)
                self._next_save = start + (1 + _WORK_PER_SAVE) * (time.monotonic() - start)

    def finish(self) -> tuple[classifier.Classifier, runs.Run]:
        """The trained model and its results, which are in the folder by then."""
        if self.failure:
            raise self.failure
        model = classifier.Classifier(self._network, self.description, to_arrays(self.state))
        folder, labels, known = self._folder, self.data.labels, self._last_logits
        if folder and folder.finished and jax.process_count() == 1:
            return model, runs.read_run(folder.path)
        logits = {x: known[x] if x in known else self.logits(self.data.indices[x]) for x in labels}
        run = runs.Run(
            self.description["config"],
            self.description["parameters"],
            self.history,
            {split: self._metrics(split, logits[split]) for split in labels},
            {split: np.asarray(log_loss(logits[split], labels[split])) for split in labels},
            logits,
            labels,
            self.data.groups,
        )

        def store() -> None:
            if folder and not folder.finished:
                self._save(folder)
                folder.finish(run)

        on_first_host(store)
        return model, run


@jax.jit
def _finite(state: TrainState) -> jax.Array:
    leaves = jax.tree.leaves((state.params, state.buffers))
    floats = [x.ravel() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.isfinite(jnp.concatenate(floats)).all()
