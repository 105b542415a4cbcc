"""A grid of runs, and where each of them lives."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ratejax.training.config import OBJECTIVE_SETTINGS, SETTINGS, Objective, Recipe, RunConfig

Ablation = Literal["weight-decay", "augmentation"]
_SWITCHED_OFF: dict[Ablation, tuple[str, Any]] = {
    "weight-decay": ("weight_decay", 0.0),
    "augmentation": ("augmentation", "none"),
}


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
    strength: tuple[float, ...] = ()
    """Strengths of cross-view."""
    blend: tuple[float, ...] = ()
    """Blends of cross-view's second view."""
    seed: tuple[int, ...] = (0,)
    """Seeds."""
    fixed_lam: bool = False
    """Try only the values of λ for inverse-rate, and leave those of s to kl-dro."""
    without: tuple[Ablation, ...] = ()
    """Also train each run without these, in every combination."""

    def values(self, name: str) -> tuple[Any, ...]:
        """A field's values. One value may stand without its tuple."""
        values = getattr(self, name)
        return (values,) if isinstance(values, (str, Path, int, float)) else tuple(values)

    def axes(self, objective: Objective) -> list[str]:
        """The settings whose values an objective tries."""
        fixed = objective == "inverse-rate" and self.fixed_lam
        return ["lam", "overlap"] if fixed else list(OBJECTIVE_SETTINGS.get(objective, ()))

    def _crossed(self, *names: str) -> Iterator[dict[str, Any]]:
        names = tuple(name for name in names if self.values(name))
        for values in itertools.product(*map(self.values, names)):
            yield dict(zip(names, values, strict=True))

    def _settings(self, objective: Objective) -> Iterator[dict[str, Any]]:
        if not {"lam", "s"} <= set(axes := self.axes(objective)):
            yield from self._crossed(*axes)
            return
        if self.values("lam") or not self.values("s"):
            yield from self._crossed("lam", "overlap")
        if self.values("s"):
            yield from self._crossed("s", "overlap", "decay")

    def runs(self) -> dict[str, RunConfig]:
        """Each run under its folder's relative path. Runs that share compiled code are adjacent."""
        recipe = {field.name: getattr(self, field.name) for field in dataclasses.fields(Recipe)}
        configs = [
            RunConfig(**recipe, **choice, **width, objective=objective, **settings, **seed)
            for choice in self._crossed("data", "model")
            for width in (self._crossed("width") if choice.get("model") == "lenet" else [{}])
            for objective in self.values("objective")
            for settings in self._settings(objective)
            for seed in self._crossed("seed")
        ]
        for name in "data", "model", "objective", "seed":
            if not self.values(name):
                raise ValueError(f"This sweep has no runs. Give at least one `{name}`.")
        for name in "width", *SETTINGS:
            if self.values(name) and all(getattr(config, name) is None for config in configs):
                raise ValueError(
                    f"No run of this sweep uses `{name}`. Leave it out, or add the objective or "
                    "model that takes it."
                )
        if unknown := set(self.values("without")) - set(_SWITCHED_OFF):
            raise ValueError(f"`without` takes {' and '.join(_SWITCHED_OFF)}, got {unknown}.")
        runs: dict[str, RunConfig] = {}
        for _, alike in itertools.groupby(configs, lambda x: (x.data, x.model, x.width)):
            for suffix, config in self._ablated(list(alike)):
                data, model = data_name(Path(config.data).resolve()), model_name(config) + suffix
                path = f"{data}/{model}/{setting_name(config)}/seed{config.seed}"
                if (other := runs.setdefault(path, config)) != config:
                    raise ValueError(
                        f"The data {other.data} and {config.data} share a name. Rename one."
                    )
        return runs

    def _ablated(self, configs: list[RunConfig]) -> list[tuple[str, RunConfig]]:
        """Runs of one recipe and their variants, each with the suffix of its model's folder."""
        variants = [("", config) for config in configs]
        for part, (field, off) in _SWITCHED_OFF.items():
            if part not in self.values("without"):
                continue
            if getattr(configs[0].resolved("cpu"), field) == off:
                raise ValueError(
                    f"The runs on {configs[0].data} have no {part} to go without. Set `{field}`, "
                    f"or take {part} out of `without`."
                )
            change = {field: off}
            variants += [(f"{x}-no-{part}", dataclasses.replace(y, **change)) for x, y in variants]
        return variants


def data_name(source: str | Path) -> str:
    """What folders and tables call a data set."""
    return Path(source).name.removesuffix(".npz").removesuffix(".tar.gz") or str(source)


def model_name(config: RunConfig) -> str:
    """What folders and tables call a run's model."""
    return config.model if config.width is None else f"{config.model}-{config.width}"


def setting_name(config: RunConfig) -> str:
    """The name of the folder that holds a setting's seeds."""
    return config.objective + "".join(f"-{k}{v}" for k, v in sorted(config.settings().items()))
