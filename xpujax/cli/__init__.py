"""The `xpujax` command. Each subcommand is a module here with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from xpujax import __version__
from xpujax.runtime.errors import XpuError

_COMMANDS = {
    "demo": "train a small transformer on the virtual chip",
    "run": "run an unmodified JAX script on the virtual chip",
    "search": "find the best settings for a model, a script or a kernel",
    "diff": "show what changed in time and memory between two reports",
    "lower": "print a program at a stage of the compiler",
    "view": "write a page that shows a program's stages, kernels and memory",
    "ops": "list the ops and how each runs",
    "chips": "list the chips, or describe one",
    "calibrate": "fit a chip's figures to measured times",
    "quarantine": "turn CI logs into a list of tests to disable",
}


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="xpujax", description="JAX programs on a virtual XPU.")
    parser.add_argument("--version", action="version", version=f"xpujax {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        # Only the chosen command is imported: some must set the environment before JAX loads.
        if words[:1] == [name]:
            module = importlib.import_module(f"xpujax.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except (XpuError, OSError) as error:
        print(f"xpujax: {error}", file=sys.stderr)
        return 1
