"""`xpujax quarantine`: turns CI logs into a disable list."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from xpujax.atomic import atomic_write
from xpujax.ci import disable_list, summary
from xpujax.ci.names import SESSION, name_of
from xpujax.cli import positive

_HEADER = "# Tests that pytest --xpu-disable-list skips, one name per line.\n"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "logs",
        nargs="+",
        type=Path,
        metavar="LOG",
        help="the output of pytest --xpu-summary or of Paddle's CI",
    )
    add(
        "-n",
        "--min-runs",
        type=positive,
        default=3,
        metavar="N",
        help="list tests that failed in at least N runs (default: 3)",
    )
    add(
        "--max-failures",
        type=positive,
        default=20,
        metavar="N",
        help="ignore runs with more than N failures (default: 20)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="add the tests to this list instead of printing them",
    )


def run(arguments: argparse.Namespace) -> int:
    runs = list(_runs(arguments.logs, arguments.max_failures))
    counts = Counter(test_id for failed in runs for test_id in failed - {SESSION})
    chosen = sorted(
        (test_id for test_id, count in counts.items() if count >= arguments.min_runs), key=name_of
    )
    _say(f"failing runs: {len(runs)}; tests that failed in at least {arguments.min_runs}: {len(chosen)}")
    output: Path | None = arguments.output
    # Disabled tests no longer fail in the logs, so a list that was written afresh would lose them.
    text = (disable_list.read_text(output) if output and output.is_file() else "") or _HEADER
    listed = disable_list.parse(text)
    text = (
        text.removesuffix("\n")
        + "\n"
        + "".join(f"{name_of(each)}\n" for each in chosen if each not in listed)
    )
    if output:
        with atomic_write(output) as file:
            file.write(text.encode())
    else:
        print(text, end="")
    return 0


def _runs(logs: Sequence[Path], max_failures: int) -> Iterator[set[str]]:
    for path in {log.resolve(): log for log in logs}.values():  # a log that is named twice counts once
        with path.open(encoding="utf-8-sig", errors="replace") as log:
            runs = summary.read_failures(log)
        if not runs:
            _say(f"{path}: no failure summary; the run passed, was cut short or did not use --xpu-summary")
        for failed in runs:
            if not failed:
                _say(f"{path}: ignoring a summary that lists no tests")
            elif len(failed) > max_failures:
                _say(f"{path}: ignoring a run with {len(failed)} failures (--max-failures is {max_failures})")
            else:
                yield failed


def _say(message: str) -> None:
    print(message, file=sys.stderr)
