"""Whether two descriptions are of the same run."""

from collections.abc import Callable
from typing import Any

from ratejax.runs.formats import CONFIG, OWN

Completion = Callable[[dict[str, Any]], dict[str, Any]]  # adds the defaults of missing settings


def _identity(description: dict[str, Any], complete: Completion) -> dict[str, Any]:
    """Data and first weights are known by their content, as files move."""
    config = complete(description["config"])
    hashes = {
        "data": description["data"]["sha256"],
        "groups": description["data"].get("groups_sha256"),
        "architecture": description.get("architecture"),
        "initial model": description.get("start"),
    }
    found = config | {"data": None, "init_from": config.get("init_from") and "given"}
    return found | {f"the hash of the {name}": x[:12] for name, x in hashes.items() if x}


def difference(stored: dict[str, Any], asked: dict[str, Any], complete: Completion) -> str | None:
    """How a stored run differs from one that is asked for, and what to do; or None.

    A hash that either lacks is not compared. Nor is that of a user's own model, optimizer or
    objective across releases or kinds of device, where the same code compiles to another program.
    """
    there, here = _identity(stored, complete), _identity(asked, complete)
    alike = stored["versions"] == asked.get("versions")
    alike = alike and set(stored["devices"]) == set(asked["devices"])
    changes = {
        name: f"{name} is {there[name]} there and {value} here"
        for name, value in here.items()
        if there.get(name, value) != value
        and (alike or not all(str(x).startswith(OWN) for x in (there[name], value)))
    }
    if not changes:
        return None
    further = " To train a finished run further, give it as --init-from, with a new folder."
    return (
        f"{'; '.join(changes.values())}. Choose another folder, or repeat the settings in its "
        f"{CONFIG} to resume it.{further * ('epochs' in changes)}"
    )
