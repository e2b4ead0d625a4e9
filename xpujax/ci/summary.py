"""Writes and reads the failure summary of Paddle's CI. Its wording and trailing spaces are Paddle's."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from xpujax.ci.names import id_of, name_of

EXIT_CODE = 8
RULE = "=" * 40
HEADING = "Summary Failed Tests..."
_FAILED = "The following tests FAILED:"

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\(B")
# CTest's line, after any prefix such as a timestamp. The status may be followed by labels.
_ENTRY = re.compile(r"(?<![^\s\]])\d+\s+-\s+(\S+)\s+\([A-Z][^()]*\)")
_END_OF_BLOCK = re.compile(r"EXCODE=|The following (unit)?tests |={10}")


def _entries(test_ids: Iterable[str]) -> list[str]:
    names = sorted(set(map(name_of, test_ids)))
    return [f"\t{number:3} - {name} (Failed)" for number, name in enumerate(names, 1)]


def failed_block(test_ids: Collection[str], were_rerun: bool) -> list[str]:
    retries = [
        RULE,
        "There are failed tests, which have been executed re-run,but success rate is less than 50%:",
    ]
    return [*(retries if were_rerun else []), f"{HEADING} ", RULE, f"{_FAILED} ", *_entries(test_ids)]


def flaky_block(test_ids: Collection[str]) -> list[str]:
    heading = "There are failed tests, which have been successful after re-run:"
    return [RULE, heading, RULE, "The following tests have been re-ran:", *_entries(test_ids)]


def read_failures(log: Iterable[str]) -> list[set[str]]:
    """The ids of the failed tests, for each summary in a log.

    Only a list under the heading counts: CTest prints one like it for every attempt, flaky tests included.
    """
    runs: list[set[str]] = []
    after_heading = in_list = False
    for decorated in log:
        line = " ".join(_COLOUR.sub("", decorated.replace("\0", "")).split())
        if line.endswith(HEADING):
            after_heading, in_list = True, False
        elif after_heading and line.endswith(_FAILED):
            after_heading, in_list = False, True
            runs.append(set())
        elif in_list and (names := _ENTRY.findall(line)):
            runs[-1].add(id_of(names[-1]))
        elif in_list and _END_OF_BLOCK.search(line):
            in_list = False
    return runs
