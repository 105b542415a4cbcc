"""The command line. Each command is the `main` of one module, which is imported only to run it."""

import logging
import os
import signal
import sys
from dataclasses import make_dataclass
from importlib import import_module
from importlib.metadata import version
from typing import Any

# Each command's extra and summary.
_COMMANDS = {
    "demo": ("train", "train a small CNN with and without the regularizer"),
    "train": ("train", "train or resume one run"),
    "sweep": ("train", "train or resume a grid of runs"),
    "report": ("train", "turn a sweep into tables and figures"),
    "analyze": ("cli", "compare models by their per-example losses"),
}


def _unless_abandoned(unraisable: Any) -> None:
    # After one read or write fails, Orbax abandons the others, and each would print a traceback.
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _interrupted(*_: object) -> None:
    # JAX can swallow a KeyboardInterrupt, and a run's folder is safe to leave at any moment.
    show_cursor = b"\x1b[?25h" * os.isatty(2)
    os.write(2, show_cursor + b"\nInterrupted. The same command resumes a run or a sweep.\n")
    os._exit(130)


def _run(arguments: list[str]) -> None:
    command, rest = (arguments or [""])[0], arguments[1:]
    program, extra = f"ratejax {command}".strip(), _COMMANDS.get(command, ["cli"])[0]
    try:
        tyro = import_module("tyro")
        module = import_module(f"ratejax.cli.{command}") if command in _COMMANDS else None
    except ModuleNotFoundError as error:
        place = "In ratejax's checkout" + ", with Python 3.14" * (extra == "train")
        sys.exit(f"{program} needs {error.name}. {place}: pip install '.[{extra}]'")
    if module is None:  # this ends in the list of commands, without importing any
        about = {name: {"__doc__": summary} for name, (_, summary) in _COMMANDS.items()}
        stubs = {name: make_dataclass(name, [], namespace=x) for name, x in about.items()}
        return tyro.extras.subcommand_cli_from_dict(stubs, prog="ratejax", args=arguments)
    for name in "absl", "asyncio":  # Orbax has them log a traceback of each error that it raises
        logging.getLogger(name).disabled = True
    try:
        style = tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff
        main = module.with_defaults(rest) if command == "sweep" else module.main
        tyro.cli(main, prog=program, args=rest, config=style)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has left, and Python's last flush must not complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        sys.exit(f"{program}: {error}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A mistake in its input ends it with a message, not a traceback."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments == ["--version"]:
        print(version("ratejax"))
        sys.exit()
    sys.unraisablehook = _unless_abandoned  # it stays, as those come even while Python exits
    previous = signal.signal(signal.SIGINT, _interrupted)
    try:
        _run(arguments)
    finally:
        signal.signal(signal.SIGINT, previous)
