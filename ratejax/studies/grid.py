"""A grid of runs, and where each of them lives."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ratejax.training.config import OBJECTIVE_SETTINGS, SETTINGS, Objective, Recipe, RunConfig


@dataclass(frozen=True, kw_only=True)
class Sweep(Recipe):
    """A recipe, and the values to try of the other fields of `RunConfig`.

    Each objective is crossed only with the settings that it uses.

    Examples:
        >>> sweep = Sweep(objective=("mean", "inverse-rate"), lam=(0.1, 1.0), seed=(0, 1))
        >>> len(sweep.runs())
        6
    """

    data: tuple[str, ...] = ("digits",)
    """Data sets, each as `train` takes it."""
    model: tuple[str, ...] = ("resnet20",)
    """Names of models."""
    width: tuple[float, ...] = ()
    """Widths of lenet."""
    objective: tuple[Objective, ...] = ("mean",)
    """Objectives."""
    lam: tuple[float, ...] = ()
    """Values of λ."""
    s: tuple[float, ...] = ()
    """Divergences. For inverse-rate they are tried beside the values of λ."""
    overlap: tuple[float, ...] = ()
    """Values of ρ."""
    decay: tuple[float, ...] = ()
    """Decays, for the runs with an s."""
    smoothing: tuple[float, ...] = ()
    """Amounts of label smoothing."""
    gamma: tuple[float, ...] = ()
    """Exponents of focal loss."""
    seed: tuple[int, ...] = (0,)
    """Seeds."""

    def _values(self, name: str) -> tuple[Any, ...]:
        values = getattr(self, name)
        return (values,) if isinstance(values, (str, Path, int, float)) else tuple(values)

    def _crossed(self, *names: str) -> Iterator[dict[str, Any]]:
        names = tuple(name for name in names if self._values(name))
        for values in itertools.product(*map(self._values, names)):
            yield dict(zip(names, values, strict=True))

    def _settings(self, objective: Objective) -> Iterator[dict[str, Any]]:
        if objective != "inverse-rate":
            yield from self._crossed(*OBJECTIVE_SETTINGS.get(objective, ()))
            return
        if self._values("lam") or not self._values("s"):
            yield from self._crossed("lam", "overlap")
        if self._values("s"):
            yield from self._crossed("s", "overlap", "decay")

    def runs(self) -> dict[str, RunConfig]:
        """Each run under its folder's relative path. Runs that share compiled code are adjacent."""
        recipe = {field.name: getattr(self, field.name) for field in dataclasses.fields(Recipe)}
        configs = [
            RunConfig(**recipe, **choice, **width, objective=objective, **settings, **seed)
            for choice in self._crossed("data", "model")
            for width in (self._crossed("width") if choice.get("model") == "lenet" else [{}])
            for objective in self._values("objective")
            for settings in self._settings(objective)
            for seed in self._crossed("seed")
        ]
        for name in "data", "model", "objective", "seed":
            if not self._values(name):
                raise ValueError(f"This sweep has no runs. Give at least one `{name}`.")
        for name in "width", *SETTINGS:
            if self._values(name) and all(getattr(config, name) is None for config in configs):
                raise ValueError(
                    f"No run of this sweep uses `{name}`. Leave it out, or add the objective or "
                    "model that takes it."
                )
        runs: dict[str, RunConfig] = {}
        for config in configs:
            if (other := runs.setdefault(_path(config), config)) != config:
                raise ValueError(
                    f"The data {other.data} and {config.data} share a name. Rename one."
                )
        return runs


def _path(config: RunConfig) -> str:
    data = Path(config.data).resolve().name.removesuffix(".npz").removesuffix(".tar.gz")
    model = config.model if config.width is None else f"{config.model}-{config.width}"
    settings = "".join(f"-{name}{value}" for name, value in sorted(config.settings().items()))
    return f"{data}/{model}/{config.objective}{settings}/seed{config.seed}"
