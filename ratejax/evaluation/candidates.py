"""The models in some files and run folders: their names, losses, groups and pairing."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ratejax import runs
from ratejax.analysis.intervals import doubt_of_units
from ratejax.evaluation import arrays, names, pairing, roles
from ratejax.evaluation.columns import Column, Sheet, in_memory
from ratejax.evaluation.samples import Summary, summarise
from ratejax.evaluation.sources import Meaning, Source, require_clear_shape
from ratejax.runs.files import local_path

_TABLES = ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".pq"


class Reading(NamedTuple):
    """How to read the files. The fields are the flags of `ratejax analyze`."""

    arrays: tuple[str, ...] = ()
    train: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    split: str = "test"
    paired: bool = False
    group: str | None = None
    id: str | None = None
    mask: str | None = None
    independent: bool = False
    values: Meaning | None = None


class Candidate(NamedTuple):
    """A model in a comparison. Models with equal `examples`, other than None, are paired."""

    source: Source
    summary: Summary
    training: Summary | None = None
    parameters: int | None = None
    examples: str | None = None
    errors: Source | None = None  # a run's mistakes, as losses of 0 or 1


class _Sample(NamedTuple):
    sheet: Sheet
    column: Column | None  # None for a run's folder
    parts: tuple[str, ...]


def _sheets(paths: Sequence[Path], reading: Reading, notes: list[str]) -> list[Sheet]:
    sheets = []
    for path in {x.resolve(): x for x in map(local_path, paths)}.values():
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
        if path.is_dir():
            sheets.append(Sheet(path, []))
        elif path.suffix.lower() in _TABLES:
            from ratejax.evaluation.tables import read_table  # arrays need not wait for DuckDB

            sheets += read_table(path, reading.arrays, notes)
        else:
            tensors = path.suffix.lower() == ".safetensors"
            sheets.append(
                Sheet(path, (arrays.tensor_columns if tensors else arrays.numpy_columns)(path))
            )
    present = list(dict.fromkeys(x.label for sheet in sheets for x in sheet.columns))
    group = None if reading.group == "rows" else reading.group
    for name in filter(None, (*reading.arrays, group, reading.id, reading.mask)):
        if name not in present:
            raise ValueError(f"No file holds an array or column {name!r}; they hold {present}.")
    return sheets


def _parts(sheet: Sheet, column: Column, only: bool, sheets: list[Sheet]) -> tuple[str, ...]:
    """The path that will name a column. A sheet's `only` one may go by the sheet's name."""
    path = sheet.path.resolve()
    plain = sheet.log or sheet.part or (sheet.table and names.is_plain(column.label))
    own = () if column.name in (None, "arr_0") or (only and plain) else (column.label,)
    # The harness names a log's folder after the model, and the file after the task and the time.
    apart = sheet.log and len({x.path.resolve().parent for x in sheets}) == len(sheets) > 1
    return *path.parts[1:-1], *([] if apart else [path.stem]), *sheet.part, *own


def _samples(sheets: list[Sheet], reading: Reading, notes: list[str]) -> list[_Sample]:
    """The runs and the columns of losses."""
    flagged, found = {x for x in (reading.group, reading.id, reading.mask) if x}, []
    for sheet in sheets:
        if not sheet.columns:
            found.append(_Sample(sheet, None, sheet.path.resolve().parts[1:]))
            continue
        if sheet.log:
            columns = [x for x in sheet.columns[1:] if x.numeric]
        elif reading.arrays and sheet.columns[0].name is not None:
            columns = [x for x in sheet.columns if x.name in reading.arrays]
        else:
            alone = len(sheets) == 1 or sheet.path.stem in reading.arrays
            columns = roles.scored(sheet, flagged, alone, notes)
        for column in columns:
            if column.fault or not column.numeric:
                fault = column.fault or "holds text, not real numbers"
                raise ValueError(f"{column} {fault}. To score other columns, pass --arrays.")
            found.append(_Sample(sheet, column, _parts(sheet, column, len(columns) == 1, sheets)))
    if not found:
        listed = [x.label for sheet in sheets for x in sheet.columns]
        raise ValueError(
            f"{sheets[0].path} holds ids, labels or text, not losses: {listed}. Save a loss for "
            "each example, such as rj.log_loss(logits, labels), or name the losses with --arrays. "
            "A table needs a row for each example: in JSON, a line or a record."
        )
    return found


def _named(samples: list[_Sample], split: str) -> dict[str, _Sample]:
    """Each sample by name. Of a model's test and validation losses, only those of `split` stay."""

    def model(x: _Sample) -> tuple:
        return x.sheet.path, names.model_of(x.parts)

    present = {model(x) for x in samples if x.column and names.split_of(x.parts[-1]) == split}
    samples = [
        x
        for x in samples
        if names.split_of(x.parts[-1]) in (split, "train", None) or model(x) not in present
    ]
    short = names.shortest({i: x.parts for i, x in enumerate(samples)})
    return {
        short[i] or str(x.column).replace(": ", ":").replace("'", ""): x
        for i, x in enumerate(samples)
    }


def _owners(named: dict[str, _Sample], reading: Reading, notes: list[str]) -> dict[str, list[str]]:
    files = {name: x for name, x in named.items() if x.column}

    def known(name: str) -> str:
        same_file = [k for k, x in files.items() if x.sheet.path == Path(name)]
        if name not in files and len(same_file) != 1:
            raise ValueError(f"A flag names {name!r}, but the files' samples are {list(files)}.")
        return name if name in files else same_file[0]

    stated = [[known(x) for x in entry.rsplit("=", entry not in files)] for entry in reading.train]
    paths = {name: x.parts for name, x in files.items()}
    owners = names.owners(paths, stated, [known(x) for x in reading.held_out])
    for name, whose in owners.items():
        remedy = f" Say whose with --train MODEL={name}, or score it with --held-out {name}."
        note = f"{name} is read as training losses of {', '.join(whose) or 'no known model'}."
        notes.append(note + remedy * (not whose))
    if len(owners) == len(named):
        raise ValueError(
            f"{list(owners)} are training losses, which say nothing of generalization. Add "
            "held-out losses; or, if these are held out, name them with --held-out."
        )
    return owners


def _companion(sample: _Sample, name: str | None, sheets: list[Sheet]) -> Column | None:
    """The column of that name beside a sample's losses, or else the one in any other file."""
    if name is None or sample.column is None:
        return None
    losses = sample.column
    found = [x for x in sample.sheet.columns if x.label == name]
    found = found or [x for sheet in sheets for x in sheet.columns if x.label == name][:2]
    if len(found) > 1:
        raise ValueError(f"{sample.sheet.path} has no {name!r}, as others have. Add it there too.")
    if found[0].shape not in (losses.shape, losses.shape[:1]):
        raise ValueError(
            f"{found[0]} has shape {found[0].shape}, but {losses} has {losses.shape}. Save one "
            "entry for each loss or each row, or choose other losses with --arrays."
        )
    return found[0]


def _source(sample: _Sample, sheets: list[Sheet], reading: Reading, held_out: bool) -> Source:
    losses = sample.column
    assert losses is not None
    beside = {x.label: x for x in sample.sheet.columns if x.shape == losses.shape}
    mask = beside.get(reading.mask or next(filter(names.says_mask, beside), ""))
    meaning = "losses" if losses.converted else reading.values
    source, by_rows = Source(losses, meaning, mask), reading.group == "rows"
    if held_out:
        each_row = by_rows or (sample.sheet.log and not reading.group)
        source = source._replace(
            mask=mask or _companion(sample, reading.mask, sheets),
            groups=None if by_rows else _companion(sample, reading.group, sheets),
            ids=sample.sheet.columns[0]
            if sample.sheet.log
            else _companion(sample, reading.id, sheets),
            independent=reading.independent or (each_row and not source.has_tokens),
        )
        pairing.require_distinct_ids(source)
    require_clear_shape(source, bool(reading.group) or not held_out)
    return source


def _summary(source: Source, notes: list[str]) -> Summary:
    """The summary of losses, if it is clear that less is better."""
    found = summarise(source)
    if source.meaning is None:
        remedy = "pass --values log-likelihoods or --values scores; if less is, --values losses."
        if found.least < 0 >= found.largest:
            raise ValueError(f"No value of {source.losses} is above 0. If more is better, {remedy}")
        if source.losses.name and names.says_gain(source.losses.name):
            raise ValueError(f"{source.losses} is named as a gain. If more is better, {remedy}")
        if found.mean < 0 or ((found.least, found.largest) == (0, 1) and found.mean > 0.5):
            kind = "negative" if found.mean < 0 else "near 1"
            notes.append(f"Most values of {source.losses} are {kind}. If more is better, {remedy}")
    if source.meaning == "log-likelihoods" and found.least < 0 >= found.largest:
        raise ValueError(
            f"No value of {source.losses} is below 0, as for losses, but --values says "
            "log-likelihoods of every file. Save them alike, or negate log-densities yourself."
        )
    return found


def _from_run(folder: Path, reading: Reading) -> Candidate:
    run, split = runs.read_run(folder), reading.split
    if split not in run.losses:
        raise ValueError(f"The run in {folder} has no {split} set. Train it with `validation`.")
    labels, ids = run.labels[split], run.groups.get(split)
    # Few or very unequal groups are kinds of example, such as a class on a background, not draws.
    kinds = ids is None or doubt_of_units(np.unique(ids, return_counts=True)[1])
    independent = reading.independent or bool(kinds)
    groups = None if ids is None else in_memory(folder, "groups", ids)
    source = Source(
        in_memory(folder, split, run.losses[split]), "losses", None, groups, None, independent
    )
    wrong = in_memory(folder, split, run.logits[split].argmax(1) != labels)
    training = summarise(Source(in_memory(folder, "train", run.losses["train"])))
    # Runs on other subsets of one data set still share their held-out examples.
    summary, errors = summarise(source), source._replace(losses=wrong)
    examples = hashlib.sha256(labels.tobytes()).hexdigest() + summary.pattern * source.grouped
    return Candidate(source, summary, training, run.parameters, examples, errors)


def read_candidates(
    paths: Sequence[Path], reading: Reading, notes: list[str]
) -> dict[str, Candidate]:
    """The models in some files and run folders. What was assumed is added to `notes`."""
    sheets = _sheets(paths, reading, notes)
    named = _named(_samples(sheets, reading, notes), reading.split)
    owners = _owners(named, reading, notes)
    splits = {names.split_of(x.parts[-1]) for x in named.values() if x.column}
    if {"test", "validation"} <= splits:
        notes.append(
            "Some samples are test losses and some validation losses. Choose with --arrays."
        )
    held_out = {name: x for name, x in named.items() if name not in owners}
    in_order, by_id = pairing.in_one_order(
        [x.sheet for x in held_out.values()], reading.id, reading.paired
    )
    sheets = [in_order.get(id(x), x) for x in sheets]

    candidates = {}
    for name, sample in held_out.items():
        if sample.column is None:
            candidates[name] = _from_run(sample.sheet.path, reading)
            continue
        sheet = in_order.get(id(sample.sheet), sample.sheet)
        column = next(x for x in sheet.columns if x.name == sample.column.name)
        source = _source(_Sample(sheet, column, sample.parts), sheets, reading, held_out=True)
        own = [x for x, models in owners.items() if name in models]
        if len(own) > 1:
            raise ValueError(f"{own} all seem to be training losses of {name}. Pass only one.")
        training = (
            _summary(_source(named[own[0]], sheets, reading, held_out=False), notes)
            if own
            else None
        )
        candidates[name] = Candidate(source, _summary(source, notes), training)
    paired = [name for name, x in candidates.items() if reading.paired or (by_id and not x.errors)]
    pairing.require_alike({name: candidates[name][:2] for name in paired})
    return candidates | {name: candidates[name]._replace(examples="the same") for name in paired}
