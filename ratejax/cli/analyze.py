"""`ratejax analyze`."""

import sys
from json import dumps
from pathlib import Path
from typing import Literal

import tyro

from ratejax.cli import answers
from ratejax.cli.output import print_table
from ratejax.evaluation import carriers, figures
from ratejax.evaluation.candidates import Reading, read_candidates
from ratejax.evaluation.findings import Settings, findings, gather
from ratejax.evaluation.sources import Meaning
from ratejax.plots.style import FigureFormat, as_bytes, printable
from ratejax.runs.outputs import Outputs

_WEIGHTS = "weights.csv"


def main(
    paths: tyro.conf.Positional[list[Path]],
    paired: bool = False,
    group: str | None = None,
    independent: bool = False,
    id: str | None = None,
    mask: str | None = None,
    arrays: tuple[str, ...] = (),
    values: Meaning | None = None,
    s: float = 0.1,
    perplexity: bool = False,
    upper: float | None = None,
    candidates: int | None = None,
    delta: float = 0.05,
    weights: bool = False,
    json: bool = False,
    out: Path | None = None,
    format: FigureFormat = "png",
    split: Literal["test", "validation"] = "test",
    train: tuple[str, ...] = (),
    held_out: tuple[str, ...] = (),
    parameters: int | None = None,
    levels: float = 2.0**32,
    n: int | None = None,
    epsilon: float = 0.01,
) -> None:
    """Say which model to take, how sure that is and where it fails, from held-out losses.

    Args:
        paths: Run folders, and files of per-example losses: .npy, .npz, .safetensors, .csv, .tsv,
            .jsonl or .parquet.
        paired: The models saw the same examples in the same order. Run folders know this.
        group: The column that holds each loss's document, patient or other group; or "rows", if
            each row of an array is one sequence's losses.
        independent: The examples do not depend on each other. By default neighbours may.
        id: The column of examples' ids. Rows are paired and listed by it.
        mask: The array that is 1 where a loss counts. One called mask is found without it.
        arrays: Score only these arrays or columns.
        values: What the files hold. Log-likelihoods are negated, and scores taken from 1.
        s: The shift of the bad tail, as a KL divergence. It covers any subpopulation with a share
            of exp(-s) or more.
        perplexity: Show exp(mean loss) too, for log losses in nats.
        upper: Certify min(loss, UPPER). Choose it before you see the losses.
        candidates: How many models you tried on these examples, if more than you pass.
        delta: δ, the probability that a certificate or a bound fails.
        weights: Write each example's weight in the bad tail to weights.csv.
        json: Print JSON in place of words. Figures are then written only with --out.
        out: The folder for figures and weights; by default ratejax-analysis.
        format: The figures' file type.
        split: Which held-out losses to take, where a model has both.
        train: Which samples hold training losses, as SAMPLE or MODEL=SAMPLE. Those with the word
            "train" in their name are known without it.
        held_out: Samples that are models, although their names say "train".
        parameters: P, the number of parameters, for the PAC-Chernoff bound. A run knows it.
        levels: k, the values that a parameter can take; by default those of float32.
        n: The number of training examples; by default that of the training losses.
        epsilon: A model interpolates if its training loss is at most this.
    """
    if not paths:
        raise ValueError("Pass at least one run folder or file of losses.")
    settings = Settings(s, upper, candidates, parameters, levels, n, delta, epsilon)
    settings.check()
    reading = Reading(arrays, train, held_out, split, paired, group, id, mask, independent, values)
    notes: list[str] = []
    try:
        models = read_candidates(paths, reading, notes)
    finally:
        sys.stderr.writelines(f"{printable(note)}\n" for note in dict.fromkeys(notes))
    if weights:
        carriers.require_few_weights(models)
    drawn = [f"{name}.{format}" for name in figures.NAMES] * (out is not None or not json)
    names = drawn + [_WEIGHTS] * weights
    outputs = Outputs(out or "ratejax-analysis", "analyze", names) if names else None

    evidence = gather(models, s)
    found = findings(models, evidence, settings)
    try:
        if json:
            print(dumps(found, indent=2, allow_nan=False))
        else:
            print(answers.opening(found))
            print_table(*answers.table(found, perplexity))
            print(answers.questions(found, perplexity, epsilon), flush=True)
    finally:  # the files are wanted even if the reader has left, as `head` does
        if outputs:
            made = zip(drawn, figures.figures(evidence, s), strict=False)
            files = {name: as_bytes(figure, format) for name, figure in made}
            if weights:
                tilts = {name: x.tilt for name, x in evidence.items()}
                files[_WEIGHTS] = carriers.weights_csv(models, tilts)
            outputs.write(files)
    if outputs:
        print(f"\nIn {outputs.folder}: {', '.join(names)}", file=sys.stderr if json else sys.stdout)
