"""A grid of runs, and where each of them lives."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ratejax.training.config import ObjectiveName, Recipe, RunConfig, setting_fields
from ratejax.training.objectives import OBJECTIVES, SETTINGS, Objective

Ablation = Literal["weight-decay", "augmentation"]
_SWITCHED_OFF: dict[Ablation, tuple[str, Any]] = {
    "weight-decay": ("weight_decay", 0.0),
    "augmentation": ("augmentation", "none"),
}
Defaults = Mapping[str, Mapping[str, float | None]]  # of each objective's settings
DEFAULTS = {k: {name: x.default for name, x in v.settings.items()} for k, v in OBJECTIVES.items()}


@dataclass(frozen=True, kw_only=True)
class Sweep(setting_fields(tuple[float, ...], ()), Recipe):
    """A recipe, and the values to try of the other fields of `RunConfig`.

    Each objective is crossed only with the settings that it uses. Values of a setting that replaces
    another, as `s` does `lam`, are tried beside the other's.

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
    objective: tuple[ObjectiveName, ...] = ("mean",)
    """Objectives."""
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

    def axes(self, objective: str, kept: Defaults | None = None) -> list[str]:
        """The settings whose values an objective tries."""
        had = DEFAULTS | dict(kept or {})
        # In a begun sweep, a flag goes on serving just the objectives that it served then.
        taken = {name for x in self.values("objective") for name in had.get(x, ())}
        names = [x for x in DEFAULTS.get(objective, ()) if x in had[objective] or x not in taken]
        fixed = objective == "inverse-rate" and self.fixed_lam
        return [x for x in names if not (fixed and x in ("s", "decay"))]

    def _crossed(self, *names: str) -> Iterator[dict[str, Any]]:
        names = tuple(name for name in names if self.values(name))
        for values in itertools.product(*map(self.values, names)):
            yield dict(zip(names, values, strict=True))

    def _settings(self, objective: str, kept: Defaults) -> Iterator[dict[str, Any]]:
        known = OBJECTIVES.get(objective, Objective()).settings
        given = [name for name in self.axes(objective, kept) if self.values(name)]
        rivals = [(name, known[name].replaces) for name in given if known[name].replaces in given]
        for left_out in itertools.product(*rivals):
            names = [name for name in given if name not in left_out]
            present = {None, *names, *(k for k, x in known.items() if x.default is not None)}
            for chosen in self._crossed(*(x for x in names if known[x].needs in present)):
                usual = RunConfig(objective=objective, **chosen).settings()
                yield {k: x for k, x in kept.get(objective, {}).items() if k in usual} | chosen

    def runs(self, kept: Defaults | None = None) -> dict[str, RunConfig]:
        """Each run under its folder's relative path. Runs that share compiled code are adjacent.

        A sweep that has begun passes the defaults that it `kept`.
        """
        recipe = {field.name: getattr(self, field.name) for field in dataclasses.fields(Recipe)}
        configs = [
            RunConfig(**recipe, **choice, **width, objective=objective, **settings, **seed)
            for choice in self._crossed("data", "model")
            for width in (self._crossed("width") if choice.get("model") == "lenet" else [{}])
            for objective in self.values("objective")
            for settings in self._settings(objective, kept or {})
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
            if part in self.values("without"):
                suffix, change = f"-no-{part}", {field: off}
                variants += [(x + suffix, dataclasses.replace(y, **change)) for x, y in variants]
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
