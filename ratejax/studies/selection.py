"""Seeds grouped into settings, and one setting chosen for each objective, on validation data."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ratejax.runs import read_description
from ratejax.runs.metrics import METRICS
from ratejax.studies.outcomes import Outcome
from ratejax.studies.sweep import data_name, model_name, setting_name
from ratejax.training.config import Recipe, RunConfig
from ratejax.training.objectives import OBJECTIVES

CONTESTED = [metric for metric in METRICS if metric != "temperature"]
if TYPE_CHECKING:
    Criterion = str
else:
    Criterion = Literal[*CONTESTED]
_RECIPE = [x.name for x in dataclasses.fields(Recipe) if x.name != "evaluate_every"]


def grouped[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """The items with each key, in their own order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def interval(values: list[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% t interval, which is NaN for one value."""
    mean, n = sum(values) / len(values), len(values)
    if n == 1:
        return mean, math.nan
    error = math.sqrt(sum((x - mean) ** 2 for x in values) / (n - 1) / n)
    return mean, float(stdtrit(n - 1, 0.975)) * error


class Setting(NamedTuple):
    """The runs that differ only in their seed."""

    runs: list[Outcome]

    @property
    def config(self) -> RunConfig:
        """The first run's settings."""
        return self.runs[0].config

    @property
    def finished(self) -> list[Outcome]:
        """The runs with results."""
        return [run for run in self.runs if run.metrics]

    @property
    def statuses(self) -> Counter[str]:
        """How many runs have each status."""
        return Counter(run.status for run in self.runs)

    @property
    def diverged(self) -> bool:
        """Whether any run has."""
        return "diverged" in self.statuses

    def values(self, split: str, metric: str) -> list[float]:
        """A metric of each finished run, or of none if one of them lacks it."""
        found = [run.metrics.get(split, {}) for run in self.runs if run.metrics]
        return [x[metric] for x in found] if all(metric in x for x in found) else []

    def cost(self, split: str, metric: str) -> float:
        """A metric's mean over seeds, signed so that less is better."""
        return float(np.mean(self.values(split, metric))) * (-1 if METRICS[metric].accuracy else 1)


class Method(NamedTuple):
    """One objective on one data set, model and recipe.

    Attributes:
        recipe: The recipe's fields that vary on this data set and model, and their values here.
        chosen: The best setting on validation data, or the only one. None if there is no telling.
    """

    data: str
    model: str
    recipe: tuple[tuple[str, Any], ...]
    objective: str
    settings: list[Setting]
    chosen: Setting | None

    @property
    def runs(self) -> list[Outcome]:
        """The runs of all its settings."""
        return [run for setting in self.settings for run in setting.runs]

    @property
    def shown(self) -> list[Setting]:
        """The chosen setting; or all of them, if they have results but none could be chosen."""
        if self.chosen:
            return [self.chosen]
        return self.settings if any(x.finished for x in self.settings) else []

    @property
    def complete(self) -> bool:
        """Whether every run has finished or diverged, so that the choice is final."""
        return all(run.status in ("finished", "diverged") for run in self.runs)


def on_shared_seeds(settings: list[Setting]) -> list[Setting]:
    """The settings, each cut to the seeds that all have finished, if there are such seeds.

    On its own seeds, a setting that was run once could win by luck over one that was confirmed.
    """
    shared = set.intersection(*({run.config.seed for run in x.finished} for x in settings))
    return [
        Setting([run for run in x.runs if run.config.seed in shared] or x.runs) for x in settings
    ]


def _choose(settings: list[Setting], criterion: Criterion) -> Setting | None:
    if len(settings) == 1:
        return settings[0]
    known = [x for x in settings if x.finished]
    # The seeds that survive flatter a setting that diverges, so such a setting comes last.
    known = [x for x in known if not x.diverged] or known
    if not known or not all(x.values("validation", criterion) for x in known):
        return None
    costs = [x.cost("validation", criterion) for x in on_shared_seeds(known)]
    return known[np.argsort(costs, kind="stable")[0]]


def _require_comparable(runs: list[Outcome]) -> None:
    """Refuse runs of one recipe whose names hide a difference, and copies of one run."""
    content = {}
    for run in runs:
        if run.metrics:
            description = read_description(run.folder)
            content[description["data"]["sha256"], description["architecture"]] = run
    copies = grouped(runs, lambda x: (setting_name(x.config), x.config.seed))
    clashes = [("are the same run by their settings", x) for x in copies.values()]
    clashes += [("have other data or models under one name", list(content.values()))]
    for what, clash in clashes:
        if len(clash) > 1:
            raise ValueError(
                f"{clash[0].folder} and {clash[1].folder} {what}. Report on a folder that holds "
                "only one of them; or give models of your own other class names, or other seeds."
            )


def _data(run: Outcome) -> str:
    """The name that a sweep gave a run's data, whose path may mean something else by now."""
    in_sweep = run.folder.parent.name == setting_name(run.config)
    return run.folder.parent.parent.parent.name if in_sweep else data_name(run.config.data)


def _recipes(runs: list[Outcome]) -> dict[tuple[tuple[str, Any], ...], list[Outcome]]:
    varied = [name for name in _RECIPE if len({getattr(x.config, name) for x in runs}) > 1]
    return grouped(runs, lambda x: tuple((name, getattr(x.config, name)) for name in varied))


def methods(outcomes: list[Outcome], criterion: Criterion) -> list[Method]:
    """The methods of a sweep. Test metrics play no part in choosing their settings."""
    if criterion not in CONTESTED:
        raise ValueError(f"`select` must be one of {CONTESTED}, got {criterion!r}.")
    found = []
    pairs = grouped(outcomes, lambda x: (_data(x), model_name(x.config)))
    for (data, model), on_pair in pairs.items():
        for recipe, runs in _recipes(on_pair).items():
            _require_comparable(runs)
            for objective in dict.fromkeys([*OBJECTIVES, *(x.config.objective for x in runs)]):
                own = (run for run in runs if run.config.objective == objective)
                by_setting = grouped(own, lambda x: tuple(sorted(x.config.settings().items())))
                if settings := [Setting(by_setting[key]) for key in sorted(by_setting)]:
                    chosen = _choose(settings, criterion)
                    found.append(Method(data, model, recipe, objective, settings, chosen))
    return found
