"""`xpujax run`: a script as `python` would run it, but on the virtual chip, with a summary and budgets."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from xpujax.backend import PLATFORM
from xpujax.backend.summary import recording, summary_text, whole_report
from xpujax.cli.budgets import checked, parse_time_budget, verdicts
from xpujax.cli.scripts import run_to_end, starter, write
from xpujax.frontend.report import Report
from xpujax.runtime.debug_level import parse_level
from xpujax.runtime.machine.chip import load_chip, shipped_chips
from xpujax.runtime.options import guard_files, options
from xpujax.runtime.units import parse_bytes

_FORMATS: dict[str, Callable[[Report], str]] = {
    ".html": Report.to_html,
    ".trace.json": Report.to_chrome_trace,
    ".json": Report.to_json,
    ".txt": lambda report: report.table(None) + "\n",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--chip", type=checked(_chip), help=f"{', '.join(shipped_chips())} or a TOML file")
    devices, trips = (checked(functools.partial(_option, name)) for name in ("devices", "assume_trips"))
    add("--devices", metavar="N", type=devices, help="how many chips jax.devices() lists")
    add(
        "--passes",
        metavar="FILE.py:NAME",
        type=checked(_passes),
        action="append",
        help="a rewrite or a pass of your own, or a list of them; may be repeated",
    )
    presented = checked(lambda text: _option("present_as", text) and text)
    add("--present-as", metavar="tpu", type=presented, help="have libraries take their TPU path")
    add("--skip-run", action="store_true", help="compile and account, but compute and store nothing")
    add(
        "--assume-trips",
        metavar="[FILE:LINE=]N",
        type=trips,
        action="append",
        help="under skip-run, the length of every loop on data, or of the one at that line; may be repeated",
    )
    add("--allow-writes", action="store_true", help="let a skip-run write, replace and remove files")
    add("--debug", metavar="LEVEL", type=checked(parse_level), help="such as 0x11 or trace,checksum")
    add("--sanitize", action="store_true", help="check kernels for races and bad accesses")
    report = checked(functools.partial(output_path, _FORMATS))
    add("--report", metavar="FILE", type=report, help=f"write {', '.join(_FORMATS)}")
    add("--max-memory", metavar="SIZE", type=checked(parse_bytes), help="fail above this peak, such as 24GiB")
    add(
        "--max-time",
        metavar="[PROGRAM=]TIME",
        type=checked(parse_time_budget),
        action="append",
        default=[],
        help="fail above this estimate: 2s for the whole script, or train_step=250ms for one call",
    )
    add("-m", dest="module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    add("command", metavar="SCRIPT", nargs=argparse.PARSER, help="a Python file, then its own arguments")


def _chip(text: str) -> str:
    """Paths are made absolute, since the script may change its folder."""
    load_chip(text)
    name = text.strip()
    return name if name.lower() in shipped_chips() else str(Path(name).expanduser().absolute())


def output_path(endings: Collection[str], text: str) -> Path:
    path = Path(text.strip()).expanduser().absolute()
    if not path.name.lower().endswith(tuple(endings)):
        raise ValueError(f"{text!r} must end in one of {', '.join(endings)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {text!r}: its folder is missing or read-only, or it is a folder")
    return path


def _passes(text: str) -> str:
    with options(passes=text) as parsed:
        return ",".join(parsed.passes)


def joined_trips(given: Sequence[str] | None) -> str | None:
    """Of several plain numbers, the last counts."""
    if not given:
        return None
    return ", ".join([x for x in given if ":" in x] + [x for x in given if ":" not in x][-1:])


def _option(name: str, text: str) -> str:
    with options(**{name: text}) as parsed:
        return str(getattr(parsed, name))


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[0] == "--" :]
    start = starter(command, arguments.module)
    settings = {
        "JAX_PLATFORMS": PLATFORM,
        "XPUJAX_CHIP": arguments.chip,
        "XPUJAX_PASSES": arguments.passes and ",".join(arguments.passes),
        "XPUJAX_PRESENT_AS": arguments.present_as,
        "XPUJAX_DEVICES": arguments.devices,
        "XPUSIM_SKIP_RUN": "1" if arguments.skip_run else None,
        "XPUJAX_ASSUME_TRIPS": joined_trips(arguments.assume_trips),
        "XPUJAX_ALLOW_WRITES": "1" if arguments.allow_writes else None,
        "XPUAPI_DEBUG": None if arguments.debug is None else hex(arguments.debug),
        "XPUJAX_SANITIZE": "1" if arguments.sanitize else None,
    }
    os.environ.update({name: value for name, value in settings.items() if value is not None})
    stdout, stderr = sys.stdout, sys.stderr  # the script may replace them, and close what it put there
    guard_files()
    with recording() as recorded:
        status, error = run_to_end(start, stderr)
        report = whole_report(recorded, error)
    found = list(verdicts(report, arguments.max_memory, arguments.max_time))
    try:
        if path := arguments.report:
            render = next(render for end, render in _FORMATS.items() if path.name.lower().endswith(end))
            with options(allow_writes=True):
                path.write_text(render(report), encoding="utf-8")
    finally:
        write(sys.stdout, "")
        write(stdout, "")
        write(stderr, "".join([summary_text(report), "\n", *(f"xpujax: {each.text}\n" for each in found)]))
    return status or int(any(verdict.fails for verdict in found))
