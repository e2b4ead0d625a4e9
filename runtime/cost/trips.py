"""How often each step of a program runs: as observed, or as assumed where data would decide."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from xpujax.runtime.cost.communication import counted_seconds
from xpujax.runtime.cost.estimate import step_seconds
from xpujax.runtime.errors import unknown
from xpujax.runtime.ir.program import (
    Action,
    Branch,
    HostStep,
    Launch,
    Loop,
    Program,
    Repeat,
    Start,
    Step,
    Steps,
    Wait,
    children,
)
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.options import TripsByLine, current_options

# A `Loop`'s trips in all, the runs of each arm of a `Branch`, and what a `Launch`'s probes counted.
Choices = Mapping[Step, Sequence[int]]
Trips: TypeAlias = int | TripsByLine | None  # the option assume_trips


def frequencies(
    steps: Steps, runs: int, chip: Chip, choices: Choices | None = None, trips: Trips = None
) -> Iterator[tuple[Step, int]]:
    """Each step, in program order, with how often it is reached in that many `runs` of `steps`.

    Without `choices`, loops and branches on data do what is `assumed`.
    """
    for step in steps:
        yield step, runs
        for block, times in zip(children(step), _block_runs(step, runs, chip, choices, trips), strict=True):
            yield from frequencies(block, times, chip, choices, trips)


class Assumed(NamedTuple):
    """What a loop or a branch on data is taken to do."""

    number: int  # of trips, or of the arm
    text: str
    cure: str = ""  # none if the user has said so
    is_least: bool = False


def assumed(step: Loop | Branch, chip: Chip, trips: Trips) -> Assumed:
    if isinstance(step, Loop):
        length = _assumed_length(step, trips)
        return length._replace(text=f"a while loop's length depends on data; {length.text}")
    if step.expected is not None:
        return Assumed(step.expected, f"a branch depends on data; arm {step.expected} is counted, as assumed")
    times = [_seconds(arm, chip, trips) for arm in step.arms]
    slowest = times.index(max(times))
    text = f"a branch depends on data; its slowest arm, number {slowest}, is counted"
    return Assumed(slowest, text, "give its condition to xpujax.assume")


def _assumed_length(loop: Loop, trips: Trips) -> Assumed:
    """What is said of this loop goes before what is said of all."""
    lines, others = trips if isinstance(trips, TripsByLine) else ((), trips)
    if (count := next((n for line, n in lines if is_at(loop, line)), None)) is not None:
        return Assumed(count, f"it is counted with assume_trips={count}")
    most, is_assumed = loop.expected or (None, False)
    if most is not None and is_assumed:
        return Assumed(most, f"{most:,} trips are counted, as assumed")
    if others is not None and (most is None or others <= most):
        return Assumed(others, f"it is counted with assume_trips={others}")
    cure = f"give its bound to xpujax.assume, or use --assume-trips {os.path.basename(loop.source.line)}=N"
    if most is not None:
        return Assumed(most, f"the {most:,} trips that its test allows are counted", cure)
    return Assumed(1, "one trip is counted", cure, is_least=True)


def is_at(loop: Loop, line: str) -> bool:
    """`line` is FILE:LINE, with the end of the file's path. It may be any line of the loop's call stack."""
    file, _, number = line.rpartition(":")
    frames = (frame for frame in loop.source.frames if str(frame.line) == number)
    return any(
        x.file == os.path.abspath(file) or f"{os.sep}{x.file}".endswith(f"{os.sep}{file}") for x in frames
    )


def _block_runs(step: Step, runs: int, chip: Chip, choices: Choices | None, trips: Trips) -> Sequence[int]:
    match step:
        case Repeat():
            return (runs * step.trips,)
        case Loop():
            in_all = runs * assumed(step, chip, trips).number if choices is None else choices[step][0]
            return runs + in_all, in_all
        case Branch() if choices is not None:
            return choices[step]
        case Branch():
            taken = assumed(step, chip, trips).number
            return [runs * (position == taken) for position in range(len(step.arms))]
        case Launch() | HostStep() | Start() | Wait():
            return ()
    raise unknown(step)


def _seconds(steps: Steps, chip: Chip, trips: Trips) -> float:
    total = 0.0
    for step in steps:
        if isinstance(step, Action):
            total += step_seconds(step, chip)
        elif isinstance(step, Branch) and step.expected is None:
            total += max(_seconds(arm, chip, trips) for arm in step.arms)
        else:
            blocks = zip(children(step), _block_runs(step, 1, chip, None, trips), strict=True)
            total += sum(times * _seconds(block, chip, trips) for block, times in blocks)
    return total


def program_seconds(program: Program) -> float:
    """One run, as a report would give it."""
    counts = dict(frequencies(program.steps, 1, program.chip, trips=assumed_trips()))
    return counted_seconds(program, counts, step_seconds)


def assumed_trips() -> Trips:
    return current_options().assume_trips


def assumed_order(steps: Steps, chip: Chip) -> Iterator[Action]:
    """Actions one by one, in the order that a skip-run makes them."""
    for step in steps:
        match step:
            case Launch() | HostStep() | Start() | Wait():
                yield step
            case Loop():
                yield from assumed_order(step.test, chip)
                for _ in range(assumed(step, chip, assumed_trips()).number):
                    yield from assumed_order(step.body + step.test, chip)
            case Branch():
                yield from assumed_order(step.arms[assumed(step, chip, assumed_trips()).number], chip)
            case Repeat():
                for _ in range(step.trips):
                    yield from assumed_order(step.body, chip)
            case _:
                raise unknown(step)
