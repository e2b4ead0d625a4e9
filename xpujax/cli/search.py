"""`xpujax search`: the best settings for a function that builds a program, or for an unmodified script."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from xpujax.cli.budgets import checked
from xpujax.cli.run import output_path
from xpujax.cli.script_job import ScriptJob
from xpujax.cli.scripts import INTERRUPTED, write
from xpujax.planning.choices import HARDWARE, Choice, Grid, candidates, meshes
from xpujax.planning.driver import PlanSearch
from xpujax.planning.functions import LoadedBuildJob
from xpujax.planning.outcome import Job
from xpujax.planning.ranking import Ranking
from xpujax.runtime.errors import OptionError
from xpujax.runtime.options import current_options
from xpujax.runtime.units import parse_seconds

_FORMATS = {".html": Ranking.to_html, ".json": Ranking.to_json, ".csv": Ranking.to_csv}
_BUILD = re.compile(r"(.+?\.py):+\s*([\w.]+)", re.IGNORECASE)
_SETTING = re.compile(r"\s*([^\W\d][\w.-]*)\s*=(.*)", re.DOTALL)
_VALUE = re.compile(r"(?:\([^)]*\)|\[[^]]*\]|[^,])+")  # a comma in brackets does not end it
_WORDS = {"true": True, "false": False}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "xpujax search FILE.py:BUILD [OPTIONS]\n       xpujax search [OPTIONS] [-m] SCRIPT [ARGUMENTS]"
    )
    add, listed = parser.add_argument, functools.partial(parser.add_argument, action="append", default=[])
    listed("--vary", metavar="NAME=A,B", help="values to try; chip and devices can vary too")
    add("--mesh", metavar="AXIS,AXIS", help="try every mesh of the devices; each axis is a NAME")
    add("--chip", help="a chip's name or a TOML file")
    add("--present-as", metavar="tpu", help="have libraries take their TPU path")
    add("--devices", metavar="N", help="how many chips jax.devices() lists")
    add("--assume-trips", metavar="[FILE:LINE=]N", help="the length of loops on data")
    add("--work", metavar="PRODUCT", help="rank by work a second, as in batch*4096 or batch/devices")
    add("--max-time", metavar="TIME", type=checked(parse_seconds), help="rule out slower plans, as in 50ms")
    add("--program", metavar="NAME", help="the script's program to rank by; the default is its slowest")
    add("--no-prune", action="store_true", help="estimate even the plans that cannot be the quickest")
    report = checked(functools.partial(output_path, _FORMATS))
    listed("--report", metavar="FILE", type=report, help=f"write {', '.join(_FORMATS)}; may be repeated")
    add("-m", dest="module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    add("command", nargs=argparse.REMAINDER, help="FILE.py:BUILD, or a script with {NAME} in its arguments")
    parser.set_defaults(parser=parser)


def run(arguments: argparse.Namespace) -> int:
    build = _take_leading_words(arguments)
    for name in ("chip", "present_as", "devices", "assume_trips"):
        if (value := getattr(arguments, name)) is not None:
            os.environ[f"XPUJAX_{name.upper()}"] = value
    grid = _grid(arguments.vary, keeps_spelling=build is None)
    choices = candidates(_with_meshes(grid, arguments.mesh) if arguments.mesh else grid)
    work = _product(arguments.work) if arguments.work else None
    job = _build_job(build, arguments, choices) if build else _script_job(arguments, choices)
    found = PlanSearch(job, choices, work, arguments.max_time, not arguments.no_prune).run()
    write(sys.stdout, found.table() + "\n")
    try:
        # The page is last, since it compiles again.
        for path in sorted(arguments.report, key=lambda path: path.suffix.lower() == ".html"):
            _FORMATS[path.suffix.lower()](found, path)
    except KeyboardInterrupt:
        return INTERRUPTED
    return INTERRUPTED if found.interrupted else int(found[0].error is not None)


def _take_leading_words(arguments: argparse.Namespace) -> re.Match[str] | None:
    """Gives FILE.py:BUILD, if it is there. Options may follow it, and a --vary may have several settings."""
    build = None
    while arguments.command:
        first, *rest = arguments.command
        if not build and _BUILD.fullmatch(first.strip()):
            build = _BUILD.fullmatch(first.strip())
        elif arguments.vary and _SETTING.fullmatch(first) and not os.path.exists(first):
            arguments.vary = [*arguments.vary, first]
        elif first != "--":
            break
        arguments.parser.parse_args(rest, arguments)
    if not build and not arguments.command:
        arguments.parser.error("give FILE.py:BUILD or a script")
    if not arguments.vary and not arguments.mesh:
        arguments.parser.error(
            "say what to try with --vary NAME=A,B or --mesh; for a script, before its name"
        )
    return build


def _grid(settings: Sequence[str], keeps_spelling: bool) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for setting in settings:
        if not (match := _SETTING.fullmatch(setting)):
            raise OptionError(f"--vary {setting}: write it like batch=1,2,4")
        values = grid.setdefault(match[1], [])
        for text in filter(None, map(str.strip, _VALUE.findall(match[2]))):
            value = _literal(text)
            values.append(text if keeps_spelling and str(value) != text else value)
    return {name: list({repr(x): x for x in values}.values()) for name, values in grid.items()}


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return _WORDS.get(text.lower(), text)


def _with_meshes(grid: dict[str, list[Any]], axes: str) -> list[Grid]:
    """An axis that is also varied takes only those sizes."""
    names = axes.replace(",", " ").split()
    counts = grid.get("devices", [current_options().devices])
    if counts == [1] or not all(isinstance(count, int) for count in counts):
        raise OptionError("--mesh needs a number of chips: give --devices N or --vary devices=A,B")

    def grids() -> Iterator[Grid]:
        for mesh in meshes(counts, *names):
            if all(size in grid.get(axis, [size]) for axis, size in mesh.items()):
                fixed = ({"devices": math.prod(mesh.values())} if "devices" in grid else {}) | mesh
                yield {name: [size] for name, size in fixed.items()} | {
                    x: grid[x] for x in grid if x not in fixed
                }

    if not (found := list(grids())):
        raise OptionError(
            f"no mesh of {' or '.join(map(str, counts))} chips has the sizes that --vary allows"
        )
    return found


def _product(text: str) -> Callable[..., float]:
    factors = re.split(r"\s*([*/])\s*", f"*{text.strip()}")[1:]

    def work(**choice: Any) -> float:
        known, product = {"devices": current_options().devices} | choice, 1.0
        for sign, word in zip(factors[::2], factors[1::2], strict=True):
            try:
                product *= float(known.get(word, word)) ** (1 if sign == "*" else -1)
            except (ValueError, TypeError, ZeroDivisionError):
                raise OptionError(
                    f"--work {text}: cannot use {known.get(word, word)!r}; multiply or divide numbers "
                    f"and the names {', '.join(known)}"
                ) from None
        return product

    return work


def _build_job(build: re.Match[str], arguments: argparse.Namespace, choices: Sequence[Choice]) -> Job:
    if arguments.command or arguments.program or arguments.module:
        raise OptionError(f"arguments, --program and -m are for a script, but {build[0]} is a function")
    return LoadedBuildJob(functools.partial(_load, Path(build[1]).resolve(strict=True), build[2]), choices)


def _load(file: Path, name: str) -> Any:
    from xpujax.cli import target  # it loads JAX, which only the workers need

    with target.naming_the_users_line():
        return target.find_function(file, name)


def _script_job(arguments: argparse.Namespace, choices: Sequence[Choice]) -> Job:
    command = arguments.command
    for name in choices[0]:
        # A script may work out the size of one axis of its mesh from the others.
        is_implied = name in HARDWARE or name in (arguments.mesh or "").replace(",", " ").split()[:1]
        if not is_implied and not any(f"{{{name}}}" in word for word in command):
            raise OptionError(f"{name} varies, but the script's arguments have no {{{name}}} to put it in")
    if not arguments.module and "{" not in command[0]:
        os.stat(command[0])
    return ScriptJob(command, arguments.module, arguments.program and arguments.program.strip())
