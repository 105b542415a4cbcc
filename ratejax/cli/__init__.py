"""The command line. Each command is the `main` of one module, which is imported only to run it."""

import argparse
import logging
import os
import signal
import sys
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


def _run(command: str, arguments: list[str]) -> None:
    program = f"ratejax {command}"
    try:
        tyro, module = import_module("tyro"), import_module(f"ratejax.cli.{command}")
    except ModuleNotFoundError as error:
        extra = _COMMANDS[command][0]
        sys.exit(f"{program} needs {error.name}. In ratejax's checkout: pip install '.[{extra}]'")
    logging.getLogger("absl").disabled = True  # Orbax logs a traceback of each error that it raises
    try:
        style = tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff
        main = module.with_defaults(arguments) if command == "sweep" else module.main
        tyro.cli(main, prog=program, args=arguments, config=style)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"{program}: {error}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A mistake in its input ends it with a message, not a traceback."""
    parser = argparse.ArgumentParser(
        prog="ratejax", description="Rate functions of a model's losses."
    )
    parser.add_argument("--version", action="version", version=version("ratejax"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    chosen, rest = parser.parse_known_args(arguments)
    sys.unraisablehook = _unless_abandoned  # it stays, as those come even while Python exits
    previous = signal.signal(signal.SIGINT, _interrupted)
    try:
        _run(chosen.command, rest)
    finally:
        signal.signal(signal.SIGINT, previous)
