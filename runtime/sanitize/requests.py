"""Turns a kernel's messages into requests to the host, and has a sanitized one report what it touches.

A request is a signal that suspends. Its site stands for the message, or for an `Observation`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpujax.runtime.errors import VerifyError
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, Expr
from xpujax.runtime.ir.isa import Buffer, Instruction, Kernel, Space
from xpujax.runtime.sanitize.accesses import Access, Checks, Inputs, accesses


@dataclass(frozen=True)
class Observation:
    """Of a fence's tag, or of an access: its tag, its offset, that of its indices, and its shape."""

    access: Access | None
    is_started: bool = False  # it lasts until a fence
    # For a read, how much of it has to have been written. Masks are not seen, so mostly some will do.
    needs: Callable[..., Any] | None = None


def requested(step: Instruction, checks: Checks) -> Instruction:
    """A message's values are those that it computes; then, of a copy, the two offsets and the shape."""
    if not isinstance(step, isa.Message):
        return step
    ends = (step.source.offset, step.target.offset, *step.shape) if isinstance(step, isa.Send) else ()
    return checks.request(step, (*step.computed, *ends))


def received(kernel: Kernel) -> set[Buffer]:
    """The buffers that other workers write."""
    return {step.target.buffer for step in isa.walk(kernel.body) if isinstance(step, isa.Send)}


class Reporting:
    """Stands in for the checks of order, which suppose that one worker runs after another."""

    fills: Sequence[Buffer] = ()
    buffers: Sequence[Buffer] = ()

    def __init__(self, kernel: Kernel, checks: Checks, fills: Sequence[Buffer]) -> None:
        self.checks = checks
        in_flight = isa.asynchronous_buffers(kernel.body)
        self.watched = {x for x in kernel.written if x in in_flight or x.space is Space.GLOBAL}
        self.start_unwritten = {*fills, *(x for x in received(kernel) if x.space is Space.LOCAL)}

    def prologue(self) -> list[Instruction]:
        return []

    epilogue = prologue

    def barrier(self, step: isa.Barrier) -> list[Instruction]:
        raise VerifyError("a matrix unit has no barriers")

    def is_blank(self, read: Access, inputs: Inputs) -> Expr:
        return FALSE

    def fence(self, step: isa.Fence) -> list[Instruction]:
        return [self.checks.request(Observation(None), [ZERO - 1 if step.tag is None else step.tag])]

    def before(self, step: Instruction) -> list[Instruction]:
        return []

    def note(self, step: Instruction, is_gap: object) -> list[Instruction]:
        own = [] if isinstance(step, isa.Message) else accesses(step)
        return [self._report(step, access) for access in own if access.buffer in self.watched]

    def _report(self, step: Instruction, access: Access) -> Instruction:
        tile, copy = access.tile, step if isinstance(step, isa.Dma) else None
        needs = np.any if access.buffer in self.start_unwritten and not access.writes else None
        if needs and copy and copy.keeps_gaps:
            needs = np.all if access.buffer.space is Space.LOCAL else None
        values = [copy.tag if copy else ZERO, tile.offset, tile.index.offset if tile.index else ZERO]
        observation = Observation(access, bool(copy and not copy.wait), needs)
        request = self.checks.request(observation, [*values, *access.distinct])
        return request if access.when is TRUE else isa.If(access.when, (request,))
