"""Write api.md from the docstrings: python docs/build_api.py"""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

MODULES = [f"ratejax{x}" for x in ("", ".plots", ".training", ".studies", ".models", ".data")]
LAYERS = "core", "objectives", "analysis"
HEAD = """# API reference

Built from the docstrings by `python docs/build_api.py`. The examples assume `import jax, optax`,
`import jax.numpy as jnp` and `import ratejax as rj`."""


def signature(name: str, thing: Any) -> str:
    parameters = inspect.signature(thing).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters]
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a Google-style docstring."""
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        body = inspect.cleandoc("\n" + body)
        if title == "Examples:":
            yield f"```pycon\n{body}\n```"
        elif title in ("Args:", "Attributes:", "Raises:"):
            yield re.sub(r"(?m)^([\w*]+):", r"- `\1`:", body)
        elif title in ("Returns:", "References:"):
            yield f"**{title}** {body}"
        else:
            yield paragraph


def fields(record: type) -> str:
    """A dataclass's fields, each with its default, and its help or the string that follows it."""
    written = (x for x in record.__mro__ if "__firstlineno__" in vars(x))
    source = "".join(map(inspect.getsource, written))
    texts = dict(re.findall(r'(?m)^    (\w+): .* = .*\n    """(.*)"""$', source))
    described = ((x, x.doc or texts.get(x.name)) for x in dataclasses.fields(record))
    return "\n".join(f"- `{x.name}={x.default!r}`: {text}" for x, text in described if text)


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(thing, tuple):
        yield ", ".join(f"`{x}`" for x in thing) + "."
        return
    if inspect.isfunction(thing):
        yield f"```text\n{signature(name, thing)}\n```"
    yield from markdown(inspect.getdoc(thing) or "")
    if dataclasses.is_dataclass(thing) and (listed := fields(thing)):
        yield listed


def place(thing: Any) -> tuple[int, str, int]:
    """Lower layers come first, and each file keeps its own order."""
    if isinstance(thing, tuple):
        return len(LAYERS), "", 0
    layer = [*LAYERS, found := thing.__module__.split(".")[1]].index(found)
    return layer, thing.__module__, inspect.getsourcelines(thing)[1]


def reference() -> str:
    parts = [HEAD]
    for module in map(import_module, MODULES):
        prefix = module.__name__.replace("ratejax", "rj")
        parts += [f"## `{module.__name__}`", str(module.__doc__)]
        for name in sorted(module.__all__, key=lambda name: place(getattr(module, name))):
            parts += entry(f"{prefix}.{name}", getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
