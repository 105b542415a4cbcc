"""What the names of samples say: whether they are losses, of which model, and of which split."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

_SPLITS = {"train": "train", "test": "test"}
_SPLITS |= dict.fromkeys(["val", "valid", "validation"], "validation")
_LOSS = {"loss", "losses", "nll", "nlls", "error", "errors", "ce", "xent", "mse", "mae", "wer"}
_FILLER = {*_SPLITS, "training", "loss", "losses", "set"}
_PREDICTIONS = (
    r"(.*_)?(pred(iction)?s?|logits?|(?<!log_)probs?|probabilit(y|ies)|confidences?|acc|accuracy"
    r"|timestamp|latency|seconds|ms)"
)
_MARKS = r"labels?|targets?|correct|ids?|idx|ind(ex|ices)|masks?|lengths?|len"
_GAINS = (
    r"f_1|dice|m?iou|auc|bleu|rouge(_.*)?|rewards?|acc|accuracy|correct|ll|log_?(prob|lik)[a-z]*"
)
_COUNTERS = (
    r"y(_true|_hat)?|docs?|documents?|groups?|class(es)?|tokens?|pos(itions?)?|rows?|epochs?|steps?"
    r"|seeds?|folds?|patients?|subjects?|weights?|time|text|unnamed_\d+|index_level_\d+"
)


def words(name: str) -> list[str]:
    """The words of snake_case, camelCase, `trainloss` or `train2`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|loss|\d)", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def says_loss(name: str) -> bool:
    """Whether a name calls its values losses."""
    return bool(_LOSS & set(words(name)))


def is_plain(name: str) -> bool:
    """Whether a name, such as `token_losses`, tells nothing of the model or the split."""
    plain = {"token", "per", "example", "sample", "log", "logprob", "logprobs", "probs", "json"}
    return bool(re.fullmatch(r"column\d+|\d+", name)) or set(words(name)) <= _LOSS | plain


def says_other(name: str, whole: bool) -> bool:
    """Whether a name calls its values ids, labels, predictions or the like.

    `random_labels` may be a model, so such a name counts only if the values are `whole` numbers.
    """
    rest = "_".join(word for word in words(name) if word not in _SPLITS)
    marks = f"(.*_)?({_MARKS})" if whole else _MARKS
    return bool(re.fullmatch(f"{_PREDICTIONS}|{marks}|{_COUNTERS}", rest))


def says_gain(name: str) -> bool:
    """Whether a name calls its values scores or log-likelihoods, of which more is better."""
    negated = says_loss(name) or {"neg", "negative"} & set(words(name))
    return not negated and bool(re.fullmatch(f"(.*_)?({_GAINS})", "_".join(words(name))))


def says_mask(name: str) -> bool:
    """Whether a name calls its values a mask of the tokens to keep."""
    return "_".join(words(name)) in ("mask", "masks", "attention_mask", "loss_mask", "token_mask")


def split_of(name: str) -> str | None:
    """The split that a name mentions. `adv_training` is a method, but `training_loss` a split."""
    found = words(name)
    of_split = set(found) <= _FILLER or re.search(r"training (loss|set)", " ".join(found))
    if "training" in found and of_split:
        return "train"
    return next((_SPLITS[word] for word in found if word in _SPLITS), None)


def model_of(parts: Sequence[str]) -> tuple[str, ...]:
    """What is left of a path without words such as `train` and `test`."""
    by_training = split_of(parts[-1]) == "train" and "train" not in words(parts[-1])
    fillers = _FILLER if by_training else _FILLER - {"training"}
    return tuple(word for word in words("/".join(parts)) if word not in fillers)


def shortest[Key](paths: Mapping[Key, tuple[str, ...]]) -> dict[Key, str]:
    """The shortest end of each path that is its own, or "" if another path is the same."""
    ends = Counter(x[-depth:] for x in paths.values() for depth in range(1, len(x) + 1))
    return {
        key: "/".join(next((x[-n:] for n in range(1, len(x) + 1) if ends[x[-n:]] == 1), ()))
        for key, x in paths.items()
    }


def owners(
    paths: Mapping[str, tuple[str, ...]], stated: list[list[str]], held_out: Collection[str]
) -> dict[str, list[str]]:
    """The samples of training losses, each with the models that it belongs to.

    Args:
        paths: Each sample's path, by its name.
        stated: Pairs of a model and its training losses, or the training losses alone.
        held_out: Samples that are models, whatever their names say.
    """
    models = {entry[0] for entry in stated if len(entry) == 2}
    training = {entry[-1] for entry in stated}
    unnamed = {name for name, x in paths.items() if set(words(x[-1])) <= _FILLER}
    anyone_s = training | unnamed  # these can go to the only model, whatever its name
    training |= {k for k, x in paths.items() if split_of(x[-1]) == "train"} - models - {*held_out}
    rest = [name for name in paths if name not in training]
    found = {}
    for name in sorted(training):
        alike = [x for x in rest if model_of(paths[x]) == model_of(paths[name])]
        if not alike and name in anyone_s and len(rest) == 1:
            alike = rest
        explicit = [entry[0] for entry in stated if entry[1:] == [name]]
        found[name] = explicit or [x for x in alike if x not in models]
    return found
