"""The names and versions of what is stored, and the upgrade from each earlier version.

A new setting or metric needs no new version: readers take a missing setting at its default, and a
missing metric as absent.
"""

import hashlib
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 2  # of a run's folder and of a sweep's plan
CONFIG, HISTORY, SUMMARY = "config.json", "metrics.jsonl", "summary.json"
CHECKPOINTS, DIVERGED, PLAN = "checkpoints", "diverged.txt", "sweep.json"
ARRAYS = "losses", "logits", "labels", "groups"  # each is an .npz file with an array for each split
OWN = "own-"  # and a hash: what stands for a model, optimizer or objective of the user's own
Arrays = dict[str, np.ndarray]

_DIGEST = "sha256"
_PACKAGES = "ratejax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"
# The objectives whose settings or defaults have changed since format 1.
_DEFAULTS_OF_1 = {
    "inverse-rate": {"lam": 0.5, "s": None, "overlap": 0.5, "decay": None},
    "kl-dro": {"s": 0.1, "decay": None},
    "tilted-risk": {"lam": 0.5},
}


class NewerFormatError(ValueError):
    """A later release of ratejax wrote this."""


def described(said: dict[str, Any], config: dict[str, Any], **facts: Any) -> dict[str, Any]:
    """The content of `config.json`, for settings as they were `said` and with their defaults."""
    defaults = {name: x for name, x in config.items() if x != said[name]}
    versions = {"python": platform.python_version()} | {x: version(x) for x in _PACKAGES}
    return {"format": FORMAT, "config": config, "defaults": defaults, **facts, "versions": versions}


def resumed(stored: dict[str, Any], now: dict[str, Any], epochs: int) -> dict[str, Any]:
    """The content of `config.json` for a run that goes on after some epochs, perhaps elsewhere."""
    # A resume that left no checkpoint has no part in the result.
    earlier = [x for x in stored.get("resumed", []) if x["after_epoch"] < epochs]
    here, last = {name: now[name] for name in ("versions", "devices")}, [stored, *earlier][-1]
    moved = any(last[name] != x for name, x in here.items())
    return stored | {"resumed": earlier + [{"after_epoch": epochs} | here] * moved}


def _require_known(stored: dict[str, Any], path: Path) -> None:
    if stored["format"] > FORMAT:
        raise NewerFormatError(f"{path} has format {stored['format']}. Upgrade ratejax to read it.")


def upgrade_description(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of a `config.json` in today's format."""
    _require_known(stored, path)
    if stored["format"] == 1:
        # These were the defaults, which the run's command may rely on.
        former = {"overlap": 0.5, "augmentation": "crop-flip"}
        defaults = {name: x for name, x in former.items() if stored["config"].get(name) == x}
        stored = stored | {"format": 2, "defaults": defaults}
    return stored


def upgrade_plan(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of a `sweep.json` in today's format."""
    _require_known(stored, path)
    if stored["format"] == 1:
        stored = stored | {"format": 2, "defaults": _DEFAULTS_OF_1}
    return stored


def _digest(arrays: Arrays) -> np.ndarray:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def sealed(arrays: Arrays) -> Arrays:
    """A checkpoint's arrays with their hash, as Orbax checks only its own index."""
    return arrays | {_DIGEST: _digest(arrays)}


def upgrade_checkpoint(stored: Arrays) -> Arrays:
    """A checkpoint's arrays under today's names, if they are as they were written."""
    arrays = {name: np.asarray(x) for name, x in stored.items() if name != _DIGEST}
    velocity = [name for name in arrays if name.startswith("velocity.")]
    if velocity and _DIGEST not in stored:  # format 1, which had no hash and only SGD
        for name in velocity:
            arrays[name.replace("velocity", "optimizer.1.0.trace", 1)] = arrays.pop(name)
        return arrays | {"optimizer.1.1.count": arrays["step"].copy()}
    if not np.array_equal(stored.get(_DIGEST, ()), _digest(arrays)):
        raise ValueError("The arrays do not match their hash.")
    return arrays
