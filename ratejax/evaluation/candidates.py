"""The models to compare: their names and held-out losses, and what is known of their training."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ratejax import runs
from ratejax.evaluation import loss_files
from ratejax.evaluation.loss_files import Loaded

_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(["val", "valid", "validation"], "validation")
_FILLER = {*_SPLITS, "loss", "losses", "set"}
_NOT_LOSSES = re.compile(r"labels?|targets?|correct|pred(iction)?s?|logits?|ids?|ind(ex|ices)|y")


class Candidate(NamedTuple):
    """A model in a comparison. Models with equal `examples`, other than None, are paired."""

    held_out: Loaded
    training: Loaded | None = None
    parameters: int | None = None
    examples: str | None = None


class _Source(NamedTuple):
    path: Path  # a file, or a run's folder
    array: str | None

    def parts(self) -> tuple[str, ...]:
        path = self.path.resolve()
        last = path.name if path.is_dir() else path.stem
        return *path.parts[1:-1], last, *([] if self.array in (None, "arr_0") else [self.array])


def _sources(paths: Sequence[Path], arrays: Sequence[str]) -> list[_Source]:
    sources = []
    for path in {path.resolve(): path for path in paths}.values():
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
        names = [None] if path.is_dir() else loss_files.array_names(path)
        sources += [_Source(path, name) for name in names]
    present = [x.array for x in sources if x.array]
    if missing := set(arrays) - set(present):
        raise ValueError(f"No file holds the array {min(missing)!r}; they hold {present}.")
    for path, name in sources:
        if (
            name
            and not arrays
            and _NOT_LOSSES.fullmatch("_".join(x for x in _words(name) if x not in _SPLITS))
        ):
            raise ValueError(
                f"{path}: the array {name!r} looks like logits or labels, not losses. Choose the "
                f"losses among {present} with --arrays."
            )
    return [x for x in sources if not arrays or x.array is None or x.array in arrays]


def _named(sources: list[_Source]) -> dict[str, _Source]:
    """Each source under the shortest end of its path that is its own."""
    parts = {source: source.parts() for source in sources}
    ends = Counter(x[-depth:] for x in parts.values() for depth in range(1, len(x) + 1))
    named = {}
    for source, own in parts.items():
        unique = (own[-depth:] for depth in range(1, len(own) + 1) if ends[own[-depth:]] == 1)
        name = "/".join(next(unique, ())) or ":".join(map(str, filter(None, source)))
        named[name] = source
    return named


def _words(name: str) -> list[str]:
    """The words of snake_case, camelCase, `trainloss` or `train2`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|loss|\d)", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def _split_of(source: _Source) -> str | None:
    """The split that a sample's own name mentions."""
    return next((_SPLITS[word] for word in _words(source.parts()[-1]) if word in _SPLITS), None)


def _model_of(source: _Source) -> tuple[str, ...]:
    """What is left of a path without words such as `train` and `test`."""
    return tuple(word for word in _words("/".join(source.parts())) if word not in _FILLER)


def _one_split(sources: list[_Source], split: str) -> list[_Source]:
    """Where a file has a model's test and validation losses, keep only those of `split`."""
    present = {(x.path, _model_of(x)) for x in sources if x.array and _split_of(x) == split}
    return [
        x
        for x in sources
        if _split_of(x) in (split, "train", None) or (x.path, _model_of(x)) not in present
    ]


def _owners(named: dict[str, _Source], train: Sequence[str]) -> dict[str, list[str]]:
    """The samples of training losses, each with the models that it belongs to."""
    files = {name: source for name, source in named.items() if not source.path.is_dir()}

    def known(name: str) -> str:
        same_file = (k for k, x in files.items() if x == (Path(name), None))
        if (found := name if name in files else next(same_file, None)) is None:
            raise ValueError(f"`train` names {name!r}, but the files' samples are {list(files)}.")
        return found

    given = [[known(name) for name in entry.rsplit("=", entry not in files)] for entry in train]
    stated = {entry[0] for entry in given if len(entry) == 2}
    training = {entry[-1] for entry in given}
    unnamed = {name for name, x in files.items() if set(_words(x.parts()[-1])) <= _FILLER}
    anyone_s = training | unnamed  # these can go to the only model, whatever its name
    training |= {name for name, x in files.items() if _split_of(x) == "train"} - stated
    held_out = [name for name in files if name not in training]
    owners = {}
    for name in sorted(training):
        alike = [x for x in held_out if _model_of(files[x]) == _model_of(files[name])]
        if not alike and name in anyone_s and len(held_out) == 1:
            alike = held_out
        explicit = [entry[0] for entry in given if entry[1:] == [name]]
        owners[name] = explicit or [x for x in alike if x not in stated]
    return owners


def _from_run(folder: Path, split: str) -> Candidate:
    description = runs.read_description(folder)
    runs.read_summary(folder)
    losses = folder / "losses.npz"
    if split not in loss_files.array_names(losses):
        raise ValueError(f"The run in {folder} has no {split} set. Train it with `validation`.")
    # Runs on other subsets of one data set still share their held-out examples.
    examples = hashlib.sha256(
        runs.read_arrays(folder, "labels", [split])[split].tobytes()
    ).hexdigest()
    held_out, training = (loss_files.load(losses, name) for name in (split, "train"))
    return Candidate(held_out, training, description["parameters"], examples)


def read_candidates(
    paths: Sequence[Path], arrays: Sequence[str], train: Sequence[str], split: str, paired: bool
) -> tuple[dict[str, Candidate], dict[str, list[str]]]:
    """The models in some files and run folders, and whose each sample of training losses is."""
    named = _named(_one_split(_sources(paths, arrays), split))
    owners = _owners(named, train)
    training = {name: loss_files.load(*named[name]) for name in owners}
    candidates = {}
    for name, source in named.items():
        if source.path.is_dir():
            candidates[name] = _from_run(source.path, split)
        elif name not in owners:
            own = [x for x, models in owners.items() if name in models]
            if len(own) > 1:
                raise ValueError(f"{own} all seem to be training losses of {name}. Pass only one.")
            candidates[name] = Candidate(
                loss_files.load(*source), training[own[0]] if own else None
            )
    if not candidates:
        raise ValueError(
            f"{list(owners)} are training losses, which say nothing of generalization. Add "
            "held-out losses; or, if these are held out, take the word `train` out of their names."
        )
    if paired:
        if len({x.held_out.size for x in candidates.values()}) > 1:
            sizes = {name: x.held_out.size for name, x in candidates.items()}
            raise ValueError(f"Paired samples must have one size, got {sizes}. Leave `paired` out.")
        candidates = {name: x._replace(examples="the same") for name, x in candidates.items()}
    return candidates, owners
