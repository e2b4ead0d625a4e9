"""A report's rows: one for each kernel, host step and collective."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xpujax.runtime.cost.communication import Overlap, sent_bytes
from xpujax.runtime.cost.estimate import (
    estimate_runs,
    host_bytes,
    seconds_by_origin,
    step_seconds,
)
from xpujax.runtime.ir.isa import Space
from xpujax.runtime.ir.program import Action, HostStep, Launch, Program, Wait
from xpujax.runtime.ir.source import Source, is_library
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.report.advice import is_copy
from xpujax.runtime.report.groups import Work, scope_of

_MOVES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", "jit", ""}


def internal(**settings: Any) -> Any:
    """A field that is left out of comparisons, `repr` and JSON."""
    return field(repr=False, compare=False, **settings)


@dataclass(frozen=True)
class StepReport:
    """One step of one program. Amounts and times are the totals of all its runs."""

    name: str
    program: str
    source: str
    library_source: str
    scope: str
    phase: str
    op: str
    seconds: float
    step: Action = field(repr=False, compare=False)

    @property
    def line(self) -> str:
        return f"{self.source} > {self.library_source}" if self.library_source else self.source

    def _work(self, bound: str, seconds: float, *amounts: int) -> Work:
        return Work(self.program, self.scope, self.phase, self.line, self.op, bound, seconds, *amounts)


@dataclass(frozen=True)
class ScratchpadBuffer:
    name: str
    memory: str
    bytes: int  # of each copy
    copies: int


@dataclass(frozen=True)
class KernelReport(StepReport):
    engine: str
    workers: int
    launches: int
    bound: str
    limits: dict[str, float]
    waiting: dict[str, float]
    lines: dict[str, float]  # the seconds of each, if the kernel was written by hand
    bytes: dict[str, int]
    transfers: int
    flops: int
    matrix_flops: int
    vector_ops: int
    scratchpad_bytes: int  # of each core's local memory, or of each unit's buffer
    buffers: list[ScratchpadBuffer]  # if the kernel was written by hand
    matrix_seconds: float = internal()  # for `matrix_flops`, at the whole chip's rate

    @property
    def launch(self) -> Launch:
        assert isinstance(self.step, Launch)
        return self.step


@dataclass(frozen=True)
class HostStepReport(StepReport):
    fallback: bool
    calls: int
    bytes: int


@dataclass(frozen=True)
class CollectiveReport(StepReport):
    """Its `seconds` are those on the links, of which launches hide all but the exposed."""

    kind: str
    axes: list[str]
    chips: int  # in each group
    calls: int
    bytes: int
    exposed_seconds: float
    caller: str  # the line that called `source`, which is often a helper that every layer uses


def work_of(
    kernels: Sequence[KernelReport],
    host_steps: Sequence[HostStepReport],
    collectives: Sequence[CollectiveReport],
) -> list[Work]:
    return [
        *(k._work(k.bound, k.seconds, k.launches, k.flops, k.bytes["global"]) for k in kernels),
        *(step._work("host transfers", step.seconds) for step in host_steps),
        *(step._work("communication", step.exposed_seconds) for step in collectives),
    ]


def _place(program: Program, step: Action, name: str, source: Source, op: str) -> Mapping[str, Any]:
    return {
        "name": name,
        "program": program.name,
        "op": op,
        "step": step,
        **_origin(source, program.name),
    }


@functools.lru_cache(1024)  # layers repeat their call stacks
def _origin(source: Source, program: str) -> Mapping[str, str]:
    return {
        "source": source.line,
        "library_source": str(source.library_frame or ""),
        "scope": scope_of(source, program),
        "phase": source.phase.value,
    }


def kernel_report(
    program: Program, launch: Launch, source: Source, times: int, probed: Sequence[int] | None
) -> KernelReport:
    chip, kernel = program.chip, launch.kernel
    cost = estimate_runs(launch, chip, times, probed)
    return KernelReport(
        **_place(program, launch, launch.name, source, _op(launch)),
        engine=kernel.engine.value,
        workers=kernel.clusters * kernel.cores,
        launches=times,
        seconds=cost.seconds,
        bound=cost.bound,
        limits=dict(cost.limits),
        waiting=dict(cost.waiting),
        lines={line: times * seconds for line, seconds in _lines(launch, chip, probed).items()},
        bytes=dict(cost.bytes),
        transfers=cost.transfers,
        flops=cost.matrix_flops + cost.vector_flops,
        matrix_flops=cost.matrix_flops,
        vector_ops=cost.vector_ops,
        scratchpad_bytes=kernel.footprint(Space.LOCAL),
        buffers=[
            ScratchpadBuffer(x.name, x.space.value, x.nbytes, x.copies)
            for x in (() if kernel.stays_in_bounds else kernel.buffers)
            if not x.reuses
        ],
        matrix_seconds=cost.matrix_seconds,
    )


def host_step_report(program: Program, step: HostStep, source: Source, times: int) -> HostStepReport:
    return HostStepReport(
        **_place(program, step, step.name, source, step.name),
        seconds=times * step_seconds(step, program.chip),
        fallback=step.fallback,
        calls=times,
        bytes=times * host_bytes(step),
    )


def collective_report(
    program: Program, step: Wait, source: Source, times: int, one: Overlap
) -> CollectiveReport:
    route = step.collective.route
    return CollectiveReport(
        **_place(program, step, step.collective.name, source, route.kind),
        seconds=times * one.seconds,
        kind=route.kind,
        axes=list(route.axes),
        chips=max(map(len, route.groups), default=0),
        calls=times,
        bytes=times * sent_bytes(step),
        exposed_seconds=times * one.exposed,
        caller=_caller(source),
    )


def _caller(source: Source) -> str:
    own = (str(frame) for frame in source.frames if not is_library(frame.file))
    return next((line for line in own if line != source.line), "")


def _lines(launch: Launch, chip: Chip, probed: Sequence[int] | None) -> dict[str, float]:
    """The compiler's own kernels are the ones that are known to stay in bounds."""
    seconds: dict[str, float] = collections.defaultdict(float)
    by_origin = {} if launch.kernel.stays_in_bounds else seconds_by_origin(launch, chip, probed)
    for origin, amount in by_origin.items():
        seconds[source_of(launch, origin).line] += amount
    return seconds


def source_of(launch: Launch, origin: int) -> Source:
    return launch.sources[origin] if origin < len(launch.sources) else launch.source


def _op(launch: Launch) -> str:
    """The JAX primitive that the kernel is built around; a copy or a hand-written kernel has its own name."""
    primitives = () if is_copy(launch) else [source.primitive for source in launch.sources]
    telling = (name for name in primitives if name not in _MOVES and "(" not in name)
    return next(telling, None) or launch.name.rpartition("_")[0] or launch.name
