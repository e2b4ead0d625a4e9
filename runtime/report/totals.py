"""What ran or would run, whether it fits, and where the estimated time goes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from xpujax.runtime.cost.communication import overlaps, replicated_arrays
from xpujax.runtime.cost.estimate import (
    LEVELS,
    step_seconds,
)
from xpujax.runtime.cost.sensitivity import seconds_resting_on, timed_figures
from xpujax.runtime.cost.trips import Choices, Trips, assumed_trips, frequencies, is_at
from xpujax.runtime.ir.name_stack import INTERPRETED
from xpujax.runtime.ir.outcomes import merged, miss_texts
from xpujax.runtime.ir.program import Branch, HostStep, Launch, Loop, Program, Role, Step, Wait, walk
from xpujax.runtime.ir.source import UNKNOWN, Source
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.options import TripsByLine
from xpujax.runtime.report import doubts
from xpujax.runtime.report.advice import WORTH_SAYING, Advice, memory_advice, time_advice
from xpujax.runtime.report.doubts import Assumption, Doubt
from xpujax.runtime.report.groups import Work, scope_of
from xpujax.runtime.report.losses import losses
from xpujax.runtime.report.peak import OTHERS, Held, RoleReport, held_at_peak, offloaded_bytes, roles
from xpujax.runtime.report.steps import (
    CollectiveReport,
    HostStepReport,
    KernelReport,
    collective_report,
    host_step_report,
    internal,
    kernel_report,
    work_of,
)

JSON_VERSION = 1  # within a version, keys are added but never removed or changed


@dataclass(frozen=True)
class Tally:
    """Runs of one program from one line. Without `choices`, loops and branches on data are assumed."""

    program: Program
    lowered: object = None  # for the viewer
    runs: int = 1
    choices: Choices | None = None
    caller: Source = UNKNOWN  # if known, it stands for every line of the program
    held_by_others: int = 0  # the most global memory that other arrays took meanwhile
    trips: Trips = field(default_factory=assumed_trips)
    refused: bool = False  # it did not fit, and is counted as if it had

    def steps(self) -> Iterator[tuple[Step, int]]:
        return frequencies(self.program.steps, self.runs, self.program.chip, self.choices, self.trips)

    def probed(self, step: Step) -> Sequence[int] | None:
        """What a real run counted inside a kernel whose loops or branches depend on data."""
        return self.choices.get(step) if self.choices and isinstance(step, Launch) else None

    def source(self, own: Source) -> Source:
        return dataclasses.replace(self.caller, primitive=own.primitive) if self.caller.frames else own

    def where(self, source: Source) -> str:
        return self.source(source).line

    @property
    def peak_bytes(self) -> int:
        return self.program.global_bytes + self.held_by_others


@dataclass(frozen=True)
class BufferReport:
    type: str
    bytes: int
    role: str
    memory: str
    source: str
    path: str = ""
    use: str = ""
    scope: str = ""


@dataclass(frozen=True)
class ProgramReport:
    name: str
    calls: int
    seconds: float
    call_seconds: float  # the mean
    matrix_utilisation: float
    bandwidth_utilisation: float
    peak_bytes: int
    refused: bool
    tallies: Sequence[Tally] = internal()


@dataclass(frozen=True, repr=False)
class Report:
    """The figures alone; users get the front end's subclass, which also shows them.

    All times are estimates of chip time, and all figures are one chip's. `peak_bytes` is global memory; L3
    is counted apart.
    """

    chip: str
    chips: int
    seconds: float
    is_lower_bound: bool  # a loop on data is counted once
    guessed_share: float  # of the time, which rests on guesses about data
    assumed_share: float  # of the time, which rests on figures of the chip that are marked as assumed
    compute_seconds: float
    hidden_seconds: float
    exposed_seconds: float
    launches: int
    bound: str
    bytes: dict[str, int]
    flops: int
    matrix_flops: int
    vector_ops: int
    peak_bytes: int
    least_bytes: int | None  # with all that the compiler can do; it looks only if the program does not fit
    capacity_bytes: int
    peak_l3_bytes: int
    offloaded_bytes: int
    peak_program: str
    peak_roles: list[RoleReport]
    programs: list[ProgramReport]
    advice: list[Advice]
    warnings: list[str]
    assumptions: list[str]
    doubts: list[Doubt]  # the same, with what is at stake
    rewrites: dict[str, int]  # by name, the places that each of the user's has replaced
    kernels: list[KernelReport]
    host_steps: list[HostStepReport]
    collectives: list[CollectiveReport]
    peak_buffers: list[BufferReport]
    tallies: Sequence[Tally] = internal()
    work: Sequence[Work] = internal()  # of the kernels, then the host steps, then the collectives

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.capacity_bytes

    def sensitivity(self) -> dict[str, float]:
        """By the chip file's key of each rate and latency, the share of the time that rests on it.

        If a figure with the share s became twice as good, the time would fall by at most s / 2.
        """
        shares: dict[str, float] = collections.defaultdict(float)
        for runs in _runs_of(self.tallies):
            for key in timed_figures(runs.program.chip):
                shares[key] += runs.resting_on([key]) / (self.seconds or 1)
        return dict(sorted(shares.items(), key=lambda pair: -pair[1]))

    def to_json(self) -> str:
        return json.dumps({"version": JSON_VERSION, **public(self)}, default=public, indent=1)


def public(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record) if each.compare}


def _runs_of(tallies: Sequence[Tally]) -> list[_Runs]:
    by_program: dict[Program, list[Tally]] = collections.defaultdict(list)
    for tally in tallies:
        by_program[tally.program].append(tally)
    return [_Runs(program, own) for program, own in by_program.items()]


def build_report(tallies: Sequence[Tally], chip: Chip) -> Report:
    """`chip` is named if nothing ran."""
    runs = _runs_of(tallies)
    by_program = [each.program for each in runs]
    kernels = [kernel for each in runs for kernel in each.kernels]
    host_steps = [step for each in runs for step in each.host_steps]
    collectives = [step for each in runs for step in each.collectives]
    work = work_of(kernels, host_steps, collectives)
    by_bound: dict[str, float] = collections.defaultdict(float)
    for part in work:
        by_bound[part.bound] += part.seconds
    seconds = math.fsum(part.seconds for part in work)
    exposed = math.fsum(step.exposed_seconds for step in collectives)
    fullest = max(tallies, key=lambda tally: tally.peak_bytes, default=None)
    held = held_at_peak(fullest.program) if fullest else []
    quicker = [x for each in runs for x in each.advice() if x.seconds >= WORTH_SAYING * seconds or x.bytes]
    smaller = memory_advice(fullest.program, held) if fullest and not fullest.caller.frames else []
    ranked = doubts.ranked(doubt for each in runs for doubt in each.doubts())
    savings = fullest.program.savings if fullest else None
    outcomes = merged(outcome for program in by_program for outcome in program.rewrites)
    return Report(
        chip=", ".join(dict.fromkeys(program.chip.name for program in by_program)) or chip.name,
        chips=max((len(program.chips) for program in by_program), default=1),
        seconds=seconds,
        is_lower_bound=any(doubt.is_lower_bound for doubt in ranked),
        guessed_share=min(sum(each.guessed_seconds() for each in runs) / (seconds or 1), 1.0),
        assumed_share=min(sum(each.assumed_seconds() for each in runs) / (seconds or 1), 1.0),
        compute_seconds=math.fsum(step.seconds for step in (*kernels, *host_steps)),
        hidden_seconds=max(math.fsum(step.seconds for step in collectives) - exposed, 0.0),
        exposed_seconds=exposed,
        launches=sum(kernel.launches for kernel in kernels),
        bound=max(by_bound, key=by_bound.__getitem__, default="launch"),
        bytes={level: sum(kernel.bytes[level] for kernel in kernels) for level in LEVELS},
        flops=sum(kernel.flops for kernel in kernels),
        matrix_flops=sum(kernel.matrix_flops for kernel in kernels),
        vector_ops=sum(kernel.vector_ops for kernel in kernels),
        peak_bytes=fullest.peak_bytes if fullest else 0,
        least_bytes=savings.least_bytes + fullest.held_by_others if fullest and savings else None,
        capacity_bytes=(fullest.program.chip if fullest else chip).main.capacity,
        peak_l3_bytes=max((program.arena_bytes(True) for program in by_program), default=0),
        offloaded_bytes=max(map(offloaded_bytes, by_program), default=0),
        peak_program=fullest.program.name if fullest else "",
        peak_roles=roles(fullest.program, held, fullest.held_by_others) if fullest else [],
        programs=sorted((each.totals() for each in runs), key=lambda program: -program.seconds),
        advice=smaller + sorted(quicker, key=lambda advice: -advice.seconds),
        warnings=[
            *dict.fromkeys(text for each in runs for text in each.warnings()),
            *miss_texts(outcomes),
            *_unmatched_lines(tallies),
        ],
        rewrites={outcome.name: outcome.matches for outcome in outcomes},
        assumptions=list(map(str, ranked)),
        doubts=ranked,
        kernels=kernels,
        host_steps=host_steps,
        collectives=collectives,
        peak_buffers=_peak_buffers(fullest, held) if fullest else [],
        tallies=tallies,
        work=work,
    )


def _peak_buffers(tally: Tally, held: Sequence[Held]) -> list[BufferReport]:
    buffers = [
        BufferReport(
            type=storage.label,
            bytes=storage.nbytes,
            role=storage.role.value,
            memory="l3" if storage.in_l3 else "global",
            source=tally.where(source),
            path=storage.source.argument if storage.role is Role.ARGUMENT else "",
            use=use,
            scope="" if storage.role is Role.ARGUMENT else scope_of(tally.source(source), tally.program.name),
        )
        for storage, use, source, _ in held
    ]
    if tally.held_by_others > 0:  # below zero if one array was passed as several arguments
        buffers.append(BufferReport("", tally.held_by_others, OTHERS, "global", UNKNOWN.line, use=OTHERS))
    return sorted(buffers, key=lambda buffer: -buffer.bytes)


class _Runs:
    """All the runs of one program. An eager op has a row for each line that called it."""

    def __init__(self, program: Program, tallies: Sequence[Tally]) -> None:
        self.program, self.tallies = program, tallies
        self.counts: dict[Step, int] = collections.Counter()
        self.probed: dict[Step, Sequence[int]] = {}
        self.assumed: dict[tuple[str, Assumption], set[Step]] = collections.defaultdict(set)  # by its line
        reached: dict[tuple[Step, Source], list[tuple[Tally, int]]] = collections.defaultdict(list)
        callers: dict[str, Tally] = {}  # the first from each line
        for tally in tallies:
            first = callers.setdefault(tally.caller.line, tally)
            for step, times in tally.steps():
                self.counts[step] += times
                if times:
                    reached[step, first.source(step.source)].append((tally, times))
                    for each in _assumptions(tally, step, times):
                        self.assumed[tally.where(each.source), each._replace(source=UNKNOWN)].add(step)
        timed = overlaps(program, self.counts, step_seconds)
        self.kernels: list[KernelReport] = []
        self.host_steps: list[HostStepReport] = []
        self.collectives: list[CollectiveReport] = []
        for (step, source), shares in reached.items():
            times = sum(count for _, count in shares)
            if isinstance(step, Launch):
                probed = _summed([tally.probed(step) for tally, _ in shares])
                self.probed |= {step: probed} if probed else {}
                self.kernels.append(kernel_report(program, step, source, times, probed))
            elif isinstance(step, HostStep):
                self.host_steps.append(host_step_report(program, step, source, times))
            elif isinstance(step, Wait):
                self.collectives.append(
                    collective_report(program, step, source, times, timed[step.collective])
                )

    def totals(self) -> ProgramReport:
        chip, calls = self.program.chip, sum(tally.runs for tally in self.tallies)
        seconds = math.fsum(part.seconds for part in work_of(self.kernels, self.host_steps, self.collectives))
        at_full_rate = sum(kernel.matrix_seconds for kernel in self.kernels)
        at_full_bandwidth = sum(kernel.bytes["global"] for kernel in self.kernels) / chip.main.bandwidth
        return ProgramReport(
            name=self.program.name,
            calls=calls,
            seconds=seconds,
            call_seconds=seconds / calls,
            matrix_utilisation=at_full_rate / seconds if seconds else 0.0,
            bandwidth_utilisation=at_full_bandwidth / seconds if seconds else 0.0,
            peak_bytes=max(tally.peak_bytes for tally in self.tallies),
            refused=any(tally.refused for tally in self.tallies),
            tallies=self.tallies,
        )

    @functools.cached_property
    def _seconds(self) -> dict[Step, float]:
        seconds: dict[Step, float] = collections.defaultdict(float)
        for each in (*self.kernels, *self.host_steps):
            seconds[each.step] += each.seconds
        for waited in self.collectives:
            seconds[waited.step] += waited.exposed_seconds
        return seconds

    def doubts(self) -> Iterator[Doubt]:
        for (line, each), steps in self.assumed.items():
            yield Doubt(
                line, each.text, each.cure, doubts.seconds_inside(steps, self._seconds), each.is_lower_bound
            )

    def guessed_seconds(self) -> float:
        guessed = (step for (_, each), steps in self.assumed.items() if each.cure for step in steps)
        return doubts.seconds_inside(guessed, self._seconds)

    def assumed_seconds(self) -> float:
        chip = self.program.chip
        return self.resting_on([key for key in timed_figures(chip) if chip.figures[key].origin == "assumed"])

    def resting_on(self, keys: Sequence[str]) -> float:
        return seconds_resting_on(keys, self.program, self.counts, self.probed)

    def advice(self) -> Iterator[Advice]:
        caller = self.tallies[0].caller
        for advice in time_advice(self.program, self.counts) + losses(self.program, self.counts):
            yield dataclasses.replace(advice, source=caller.line) if caller.frames else advice

    def warnings(self) -> Iterator[str]:
        for source, text in replicated_arrays(self.program):
            yield f"{self.tallies[0].where(source)}: {text}"
        sources = (
            x for launch in self.program.launches for x in launch.sources if INTERPRETED in x.name_stack
        )
        by_depth = sorted(sources, key=lambda x: -len(x.frames))  # the call's own line has the shortest stack
        for source in {x.name_stack.partition(INTERPRETED)[0]: x for x in by_depth}.values():
            yield (
                f"{self.tallies[0].where(source)}: a Pallas call has interpret=True, so its "
                'time and its arithmetic are the interpreter\'s; present_as="tpu" compiles it as a kernel'
            )


def _summed(counted: Sequence[Sequence[int] | None]) -> list[int] | None:
    """None unless every run was counted."""
    known = [counts for counts in counted if counts is not None]
    return list(map(sum, zip(*known, strict=True))) if len(known) == len(counted) else None


def _assumptions(tally: Tally, step: Step, times: int) -> list[Assumption]:
    chip = tally.program.chip
    if isinstance(step, Launch):
        return doubts.of_launch(step, chip, times, tally.probed(step))
    if isinstance(step, Loop | Branch) and tally.choices is None:
        return [doubts.of_control(step, chip, tally.trips)]
    return []


def _unmatched_lines(tallies: Sequence[Tally]) -> Iterator[str]:
    named = (x.trips.lines for x in tallies if isinstance(x.trips, TripsByLine))
    for line in dict.fromkeys(line for lines in named for line, _ in lines):
        loops = (step for x in tallies for step in walk(x.program.steps) if isinstance(step, Loop))
        if not any(is_at(loop, line) for loop in loops):
            yield f"assume_trips names {line}, but no loop on data is at that line"
