"""The findings of `ratejax analyze` in plain words."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

Findings = dict[str, dict[str, Any]]

_MOST_FOR_ALL_PAIRS = 4
_WIDEST_BAND = 0.4  # at small s, of the estimate: the variance then rests on under 25 losses


def _pair(found: Findings, name: str, other: str) -> str:
    pair = found[name]["versus"][other]
    how = "paired" if pair["paired"] else "unpaired"
    if pair["verdict"] == "cannot tell":
        return f"- {name} against {other}: cannot tell ({how})."
    smoother, rougher = (name, other) if pair["verdict"] == "smoother" else (other, name)
    lower, upper = (np.array(found[x]["inverse_rate"]["estimate"]) for x in (smoother, rougher))
    crossing = " Further out the order reverses." if np.any(lower > 1.001 * upper) else ""
    return f"- {smoother} is smoother than {rougher}, {_reach(pair['beta'])} ({how}).{crossing}"


def _reach(beta: float) -> str:
    return f"up to β = {beta:.3g}" if beta else "as its losses are constant"


def _smoothness(found: Findings) -> Iterator[str]:
    names = sorted(found, key=lambda name: found[name]["variance"])
    if len(names) == 1:
        yield "Pass another model's losses to compare their smoothness."
        return
    verdicts = {k: {x["verdict"] for x in found[k]["versus"].values()} for k in names}
    if winner := next((name for name in names if verdicts[name] == {"smoother"}), None):
        beta = min(pair["beta"] for pair in found[winner]["versus"].values())
        yield f"{winner} is the smoothest, {_reach(beta)}, at 95% confidence."
        if not found[winner]["interpolates"]:
            known = "does not" if found[winner]["train_loss"] is not None else "is not known to"
            yield (
                f"But it {known} fit its training set, and only then can smoothness imply a low "
                "loss: an untrained model is smooth too."
            )
    else:
        yield "Cannot tell which is the smoothest: none beats all the others at 95% confidence."
    few = len(names) <= _MOST_FOR_ALL_PAIRS
    for name, other in itertools.combinations(names, 2) if few else itertools.pairwise(names):
        yield _pair(found, name, other)


def _cautions(found: Findings) -> Iterator[str]:
    starts = {
        name: [x["inverse_rate"][k][0] for k in ("low", "estimate", "high")]
        for name, x in found.items()
    }
    if few := [name for name, (low, _, _) in starts.items() if low is None]:
        yield f"Too few losses for a band or a verdict, which need over 50: {', '.join(few)}."
    banded = {name: x for name, x in starts.items() if name not in few}
    if heavy := [name for name, (low, a, high) in banded.items() if high - low > _WIDEST_BAND * a]:
        yield (
            f"A few losses make up the variance of {', '.join(heavy)}. The real confidence is then "
            "under 95%; more held-out examples would restore it."
        )


def _bounds(found: Findings) -> Iterator[str]:
    bounds = {name: x["pac_chernoff"] for name, x in found.items() if x["pac_chernoff"]}
    if not bounds:
        yield "For the PAC-Chernoff bound give --parameters, and training losses or --n."
        return
    yield "PAC-Chernoff bounds are estimates from these samples, not certificates."
    for name, pac in bounds.items():
        total = "its training loss" if pac["bound"] is None else f"{pac['train_loss']:.4g}"
        line = (
            f"- {name}: expected loss ≤ {total} + {pac['inverse_rate']:.4g} at s = {pac['s']:.3g}"
        )
        if pac["saturated"]:
            largest = found[name]["resolution"]["s"]
            yield f"{line}; saturated, as the sample resolves s ≤ {largest:.3g}."
        else:
            yield f"{line}; not saturated, with a gap of {pac['gap']:.3g} to the held-out mean."
        if pac["consistent"] is False and pac["gap"] < 0:
            yield "  Some of its losses are negative, so Theorems 4 and 5 do not apply."
        elif pac["consistent"] is False:
            yield (
                f"  Its held-out mean of {found[name]['mean']:.4g} contradicts that, so Theorems 4 "
                "and 5 do not apply. Check P, n, and that both sets come from one distribution."
            )
    if any(pac["saturated"] for pac in bounds.values()):
        yield (
            "A saturated bound is the training loss plus the held-out mean, less the least loss. "
            "It tells nothing new, and if it looks tight, that is by construction."
        )


def _theorems(found: Findings, epsilon: float) -> Iterator[str]:
    fitted = [name for name, x in found.items() if x["smoothest_interpolator"] is not None]
    for name in fitted:
        pairs = found[name]["versus"].items()
        if others := [other for other, pair in pairs if pair["smoothness_bound"] is not None]:
            yield (
                f"Theorem 4's condition holds in the samples: the expected loss of {name} is "
                f"at most {found[name]['train_loss']:.3g} above that of {', '.join(others)}."
            )
    if len(fitted) > 1:
        chosen = " or ".join(name for name in fitted if found[name]["smoothest_interpolator"])
        yield f"Of {len(fitted)} with a training loss ≤ {epsilon:g}, Theorem 5 picks {chosen}."
    if any(found[name]["pac_chernoff"]["saturated"] for name in fitted) and len(found) > 1:
        yield "When saturated, Theorems 4 and 5 do little more than compare held-out means."


def verdict(found: Findings, epsilon: float) -> str:
    """Paragraphs on smoothness, on the bounds, and on what the theorems add."""
    paragraphs = map(
        "\n".join, (_smoothness(found), _cautions(found), _bounds(found), _theorems(found, epsilon))
    )
    return "\n\n".join(filter(None, paragraphs))
