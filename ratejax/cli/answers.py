"""The findings of `ratejax analyze` in plain words."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ratejax.analysis.certificates import rounded_up
from ratejax.analysis.comparisons import WITHIN_CHANCE
from ratejax.evaluation.findings import Findings
from ratejax.plots.style import printable

_WIDTH = 100
_MOST_SPELLED_OUT = 4  # models, beyond which only the closest comparisons get a line
_SHOWN = 3  # of the worst examples and groups


def _listed(names: Iterable[str]) -> str:
    *first, last = names = list(names)
    if len(names) > _MOST_SPELLED_OUT:
        first, last = names[: _MOST_SPELLED_OUT - 1], f"{len(names) - _MOST_SPELLED_OUT + 1} others"
    return f"{', '.join(first)} and {last}" if first else last


def _paragraph(sentences: Iterable[str], indent: int = 3) -> str:
    """Each sentence on lines of its own."""
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = []
    for sentence in sentences:
        wrapper.subsequent_indent = " " * indent
        wrapper.initial_indent = " " * indent * bool(lines)
        lines.append(wrapper.fill(printable(sentence)))
    return "\n".join(lines)


def _with_band(value: float, low: float | None, high: float | None) -> str:
    """A value and its interval, with the digits that tell them apart."""
    ends = [x for x in (low, high) if x is not None]
    reach = min((abs(x - value) for x in ends), default=0)
    digits = int(np.clip(3 + np.log10(abs(value) / reach), 3, 12)) if reach and value else 4
    text, lower, upper = (x is not None and f"{x:.{digits}g}" for x in (value, low, high))
    if not ends:
        return f"{text}"
    return f"{text} [{lower}, {upper}]" if len(ends) == 2 else f"{text} [at least {lower}]"


def _exp(*values: float | None) -> list[Any]:
    return [None if x is None else math.exp(x) if x < 700 else math.inf for x in values]


def _ranked(found: Findings, question: str = "mean") -> list[str]:
    return sorted(
        found,
        key=lambda x: found[x]["mean"] if question == "mean" else found[x]["tail"]["estimate"],
    )


def _rivals(found: Findings, name: str, question: str, verdict: str) -> list[str]:
    pairs = found[name]["versus"]
    return [
        x
        for x in _ranked(found, question)
        if x != name and pairs[x][question]["verdict"] == verdict
    ]


def _advice(found: Findings) -> str:
    best, safest = _ranked(found)[0], _ranked(found, "tail")[0]
    shifted = f" If the population may shift, take {safest}."
    shifted *= bool(_rivals(found, best, "tail", "higher"))
    if close := _rivals(found, best, "mean", "cannot tell"):
        lead = f"No clear winner: {best} has the lowest mean loss"
        return f"{lead}, but cannot be told from {_listed(close)}.{shifted}"
    lead = f"Take {best}: beyond chance, it is {'better' if len(found) == 2 else 'the best'}"
    if len(_rivals(found, best, "tail", "lower")) == len(found) - 1:
        return f"{lead} on average and in the bad tail."
    return f"{lead} on average.{shifted or ' The bad tail is open.'}"


def opening(found: Findings) -> str:
    """The advice, and what it rests on."""
    entries = found.values()
    sizes = sorted({x["size"] for x in entries})
    groups = {x["groups"] for x in entries}
    units = {x["units"] for x in entries}
    paired = {pair["paired"] for x in entries for pair in x["versus"].values()}
    facts = [
        f"{len(found)} model{'s' * (len(found) > 1)} on {sizes[0]:,}",
        f" to {sizes[-1]:,}" * (len(sizes) > 1),
        " independent" * (units == {"examples"}) + " examples",
        f" in {min(groups):,} groups" if len(groups) == 1 and units == {"groups"} else "",
        ", paired" if paired == {True} else ", unpaired" if paired == {False} else "",
        ". Less is better; brackets hold 95% intervals.",
        " The verdicts on a question hold together, over all pairs." * (len(found) > 2),
    ]
    lines = [_advice(found)] if len(found) > 1 else []
    lines.append("".join(facts))
    if False in paired and len(sizes) == 1:
        lines.append("If the models saw the same examples in one order, --paired is far sharper.")
    if "blocks" in units:
        depend = "evidently depend" if any(x["dependent"] for x in entries) else "may depend"
        lines.append(
            f"Neighbouring rows {depend} on each other, which the intervals allow for. If you know "
            "more, pass --group or --independent."
        )
    return _paragraph(lines, 0)


def table(found: Findings, perplexity: bool) -> tuple[list[str], list[list[str]]]:
    """The heads and the rows of the models' table, from the lowest mean loss up."""
    rows = []
    for name in _ranked(found):
        entry, tail = found[name], found[name]["tail"]
        mean = entry["mean"], entry["mean_band"]["low"], entry["mean_band"]["high"]
        row = {"": printable(name), "mean loss": _with_band(*mean)}
        row["perplexity"] = _with_band(*_exp(*mean)) if perplexity and mean[0] < 600 else ""
        row[f"bad tail, s = {tail['s']:g}"] = _with_band(
            tail["estimate"], tail["low"], tail["high"]
        )
        row["train loss"] = "" if entry["train_loss"] is None else f"{entry['train_loss']:.4g}"
        errors, certified = entry["error_rate"], entry.get("certificate")
        of_groups = " of groups" * (entry["units"] == "groups")
        row[f"error rate{of_groups}"] = f"{errors['estimate']:.4g}" if errors else ""
        row[f"certified rate{of_groups}"] = f"≤ {rounded_up(errors['mean']):g}" if errors else ""
        for head, key in ("certified mean", "mean"), ("certified tail", "kl_dro"):
            bound = certified and certified[key]
            row[head + of_groups] = "" if bound is None else f"≤ {rounded_up(bound):g}"
        row["clipped"] = f"{100 * certified['clipped']:.3g}%" if certified else ""
        rows.append(row)
    heads = list(dict.fromkeys(head for row in rows for head in row))
    heads = [head for head in heads if any(row.get(head) for row in rows)]
    return heads, [[row.get(head, "") for head in heads] for row in rows]


def _doubts(found: Findings, band: str) -> Iterator[str]:
    for reason in dict.fromkeys(x[band]["reason"] for x in found.values()):
        if reason:
            names = [name for name, x in found.items() if x[band]["reason"] == reason]
            yield f"No interval for {_listed(names)}: {reason}."


def _comparisons(found: Findings, question: str, perplexity: bool = False) -> Iterator[str]:
    best, *others = _ranked(found, question)
    few = len(found) <= _MOST_SPELLED_OUT
    for other in others if few else others[:1]:
        pair = found[other]["versus"][best][question]
        ends = pair["difference"], pair["low"], pair["high"]
        line = f"{best} is lower than {other} by {_with_band(*ends)}"
        if not pair["difference"]:
            line = f"{best} and {other} are level"
        elif perplexity and ends[0] < 600:
            line += f", a factor of {_with_band(*_exp(*ends))} in perplexity"
        if pair["verdict"] == "higher":
            yield f"{line}: beyond chance."
        else:
            yield f"{line}: " + (
                "within chance."
                if pair["reason"] == WITHIN_CHANCE
                else f"cannot tell, as {pair['reason']}."
            )
    if not few:
        beaten = len(_rivals(found, best, question, "lower"))
        yield f"It beats {beaten} of the {len(others)} others beyond chance."


def _average(found: Findings, perplexity: bool) -> Iterator[str]:
    yield "1. Which is better on average?"
    yield from (
        _comparisons(found, "mean", perplexity)
        if len(found) > 1
        else ["Pass another model's losses to compare."]
    )
    yield from _doubts(found, "mean_band")


def _tail(found: Findings) -> Iterator[str]:
    s = next(iter(found.values()))["tail"]["s"]
    yield (
        "2. Which is better if the population shifts? The bad tail is the worst mean loss within a "
        f"KL divergence of s = {s:g}. It covers any subpopulation with a share of "
        f"{100 * math.exp(-s):.3g}% or more."
    )
    yield from _comparisons(found, "tail")
    yield from _doubts(found, "tail")
    if any(x["tail"]["reason"] and not x["mean_band"]["reason"] for x in found.values()):
        yield "A lower --s rests on more losses."


def _example(example: dict[str, Any]) -> str:
    token = "" if example["token"] is None else f" token {example['token']}"
    group = "" if example["group"] is None or token else f" in group {example['group']}"
    return f"{example['id']}{token}{group} ({example['loss']:.3g})"


def _carriers(found: Findings) -> Iterator[str]:
    worst = found[best := _ranked(found)[0]]["worst"]
    yield f"3. Where does {best} fail?"
    if worst["groups"]:
        hardest = (f"{x['id']} ({x['mean']:.3g})" for x in worst["hardest_groups"][:_SHOWN])
        yield f"Hardest groups, by mean loss: {', '.join(hardest)}."
        heaviest = (f"{x['id']} ({100 * x['weight']:.3g}%)" for x in worst["groups"][:_SHOWN])
        yield f"Groups with most of the bad tail's weight: {', '.join(heaviest)}."
    examples = [x for x in worst["examples"][:_SHOWN] if x["loss"] > found[best]["least"]]
    yield f"Worst examples, by loss: {', '.join(map(_example, examples)) or 'all are alike'}."


def _settling(found: Findings) -> Iterator[str]:
    entry = found[best := _ranked(found)[0]]
    if not (luck := entry["selection_gap"]):
        return
    yield "4. How much is still open, and how much is luck?"
    close = _rivals(found, best, "mean", "cannot tell")
    for other in close[: _MOST_SPELLED_OUT - 1]:
        if needed := entry["versus"][other]["examples_needed"]:
            about = f"about {float(f'{needed:.2g}'):,.0f} such examples"
            yield f"If the lead of {best} over {other} is real, {about} would settle it."
        else:
            yield f"This sample cannot say how many examples would settle {best} against {other}."
    settled = "Its lead on average is settled. " * (bool(entry["versus"]) and not close)
    if luck["high"] is None:
        yield f"{settled}This sample cannot say how much of its score is luck."
    else:
        yield (
            f"{settled}As the best of {luck['candidates']}, its true mean loss may be up to "
            f"{luck['high'] - entry['mean']:.2g} higher."
        )


def _smoother(found: Findings, name: str, other: str) -> str:
    pair = found[name]["versus"][other]
    if pair["verdict"] == "cannot tell":
        return f"{name} against {other}: cannot tell, as {pair['reason']}."
    smoother, rougher = (name, other) if pair["verdict"] == "smoother" else (other, name)
    lower, upper = (np.array(found[x]["inverse_rate"]["estimate"]) for x in (smoother, rougher))
    crossing = " Further out the order reverses." if np.any(lower > 1.001 * upper) else ""
    reach = (
        f"up to a deviation of {pair['beta']:.3g}" if pair["beta"] else "as its losses are constant"
    )
    return f"{smoother} is smoother than {rougher}, {reach}.{crossing}"


def _smoothness(found: Findings, epsilon: float) -> Iterator[str]:
    fitted = [name for name in _ranked(found) if found[name]["interpolates"]]
    may_fit = [name for name in _ranked(found) if found[name]["interpolates"] is not False]
    if len(found) > 1:
        yield (
            "5. Which is smoother? That reads the low tail, by the inverse rate, and ranks only "
            "models that fit their training data equally well: an untrained model is smooth too."
        )
        if len(fitted) > 1:
            yield f"{_listed(fitted)} interpolate, with a training loss of at most {epsilon:g}."
            fitted = sorted(fitted, key=lambda name: found[name]["variance"])[:_MOST_SPELLED_OUT]
            yield from (_smoother(found, *pair) for pair in itertools.pairwise(fitted))
        elif len(may_fit) > 1:
            yield f"If they fit alike: {_smoother(found, *may_fit[:2])}"
        else:
            yield f"No two models have a training loss of at most {epsilon:g}, so none is ranked."
    elif next(iter(found.values()))["pac_chernoff"]:
        yield "5. What does the PAC-Chernoff bound say? It reads the low tail, by the inverse rate."
    yield from _bounds(found)
    yield from _theorems(found)


def _bounds(found: Findings) -> Iterator[str]:
    bounds = {name: x["pac_chernoff"] for name, x in found.items() if x["pac_chernoff"]}
    if saturated := [name for name, pac in bounds.items() if pac["saturated"]]:
        yield (
            f"For {_listed(saturated)}, the PAC-Chernoff bound saturates: it asks more than the "
            "sample can show, and only repeats the mean loss."
        )
    for name, pac in bounds.items():
        if not pac["saturated"]:
            total = "its training loss" if pac["bound"] is None else f"{pac['train_loss']:.4g}"
            yield (
                f"The PAC-Chernoff bound of {name} is {total} + {pac['inverse_rate']:.4g}, at "
                f"s = {pac['s']:.3g}: an estimate, not a certificate."
            )
    if wrong := [name for name, pac in bounds.items() if pac["consistent"] is False]:
        yield (
            f"The held-out losses contradict the bound of {_listed(wrong)}. Check --parameters and "
            "--n, that no loss is negative, and that both sets come from one distribution."
        )


def _theorems(found: Findings) -> Iterator[str]:
    fitted = [name for name, x in found.items() if x["smoothest_interpolator"] is not None]
    if len(fitted) > 1:
        chosen = [name for name in fitted if found[name]["smoothest_interpolator"]]
        yield f"Of the interpolators, the least bound is that of {_listed(chosen)}."
    for name in (x for x in fitted if found[x]["smoothest_interpolator"]):
        pairs = found[name]["versus"].items()
        if others := [other for other, pair in pairs if pair["smoothness_bound"] is not None]:
            yield (
                f"By its smoothness, {name} may be better than {_listed(others)}, and is worse by "
                f"at most {found[name]['train_loss']:.3g}: an estimate."
            )


def _certificates(found: Findings) -> Iterator[str]:
    every = [
        (k, x[key]) for k, x in found.items() for key in ("certificate", "error_rate") if x.get(key)
    ]
    if withheld := {name: x["reason"] for name, x in every if x["reason"]}:
        yield f"No certificate for {_listed(withheld)}: {next(iter(withheld.values()))}."
    if given := [x for _, x in every if not x["reason"]]:
        upper = next((x["upper"] for x in given if x["upper"] is not None), None)
        grouped = any(x["unit"] == "group" for x in given)
        yield (
            "Certified bounds hold for any distribution of independent, held-out "
            f"{'groups' if grouped else 'examples'}. Each fails with a chance of at most "
            f"{given[0]['delta']:.3g}"
            + ", so a column holds as a whole, and you may pick its best" * (len(found) > 1)
            + ("." if upper is None else f". The mean and tail are those of min(loss, {upper:g}).")
            + " Each group counts once, by its mean, and the tail is over groups." * grouped
        )


def questions(found: Findings, perplexity: bool, epsilon: float) -> str:
    """The five questions, and what any certificates mean."""
    parts = _average(found, perplexity), _tail(found), _carriers(found), _settling(found)
    paragraphs = (
        *map(_paragraph, (*parts, _smoothness(found, epsilon))),
        _paragraph(_certificates(found), 0),
    )
    return "\n\n".join(filter(None, paragraphs))
