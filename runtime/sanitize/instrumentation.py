"""Adds all the checks to a program's kernels. What comes out is only ever translated."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX, Array
from xpujax.runtime.ir.expr import ZERO, Expr, const
from xpujax.runtime.ir.isa import Block, Buffer, Instruction, Kernel, Tile
from xpujax.runtime.ir.program import (
    Launch,
    Program,
    Role,
    Step,
    Steps,
    Storage,
    Tensor,
    map_children,
)
from xpujax.runtime.ir.source import UNKNOWN
from xpujax.runtime.sanitize.accesses import Checks, Inputs, accesses
from xpujax.runtime.sanitize.bounds import Bounds, scrub
from xpujax.runtime.sanitize.coverage import maybe_unwritten
from xpujax.runtime.sanitize.overlaps import Overlaps
from xpujax.runtime.sanitize.pipelines import PipelineRules
from xpujax.runtime.sanitize.races import Races
from xpujax.runtime.sanitize.requests import Reporting, received, requested
from xpujax.runtime.sanitize.shadow_memory import LEDGER, ShadowLayout, borrowed
from xpujax.runtime.sanitize.taint import Taint
from xpujax.runtime.sanitize.transfers import InFlight


def instrument(program: Program, cleared: Container[Launch] = (), for_any_data: bool = False) -> Program:
    """The same steps with checked kernels. If these need a ledger, it is one more argument.

    Those that are `cleared` stay as they are. Checks `for_any_data` let no value hide an unwritten one.
    """
    kernels = {
        x: (x.kernel, 0)
        if x in cleared or x.kernel.library
        else _instrument(x.kernel, aliases(x), x.fills, for_any_data)
        for x in program.launches
    }
    size = max((size for _, size in kernels.values()), default=0)
    words = Tensor(Storage(Role.ARGUMENT, size * INDEX.itemsize, LEDGER.name, UNKNOWN), INDEX, (size,))

    def checked(step: Step) -> Step:
        if isinstance(step, Launch):
            kernel, needed = kernels[step]
            return dataclasses.replace(step, kernel=kernel, operands=step.operands + (words,) * bool(needed))
        return map_children(step, each)

    def each(steps: Steps) -> Steps:
        return tuple(map(checked, steps))

    return dataclasses.replace(
        program, steps=each(program.steps), arguments=program.arguments + (words,) * bool(size)
    )


@contextlib.contextmanager
def ledger(checked: Program) -> Iterator[list[Array]]:
    """The arguments that a run of an instrumented program takes after the original's."""
    if checked.arguments and checked.arguments[-1].dtype is INDEX:
        with borrowed(checked.arguments[-1].shape[0]) as words:
            yield [words]
    else:
        yield []


def keeps_shadows(launch: Launch) -> bool:
    checked, words = _instrument(launch.kernel, aliases(launch), launch.fills, False)
    return bool(words) or checked.buffers != launch.kernel.buffers


def aliases(launch: Launch) -> tuple[int, ...]:
    """For each operand, the last one with the same storage: for an update in place, the output."""
    last = {tensor.storage: position for position, tensor in enumerate(launch.operands)}
    return tuple(last[tensor.storage] for tensor in launch.operands)


class _Order:
    """The checks that accesses are ordered: after transfers by fences, and between cores by barriers."""

    def __init__(
        self,
        kernel: Kernel,
        checks: Checks,
        layout: ShadowLayout,
        homes: Mapping[Buffer, Buffer],
        fills: Sequence[Buffer],
    ) -> None:
        self.transfers = InFlight(kernel, checks, layout, homes)
        self.races = Races(kernel, checks, layout, homes, fills)
        self.fills, self.is_blank, self.before = self.races.fills, self.races.is_blank, self.transfers.note

    @property
    def buffers(self) -> list[Buffer]:
        return self.transfers.buffers + self.races.atomics.buffers

    def prologue(self) -> list[Instruction]:
        return self.races.prologue() + self.transfers.prologue() + self.races.atomics.prologue()

    def epilogue(self) -> list[Instruction]:
        return self.transfers.epilogue() + self.races.epilogue()

    def barrier(self, step: isa.Barrier) -> list[Instruction]:
        atomics, new_round = self.races.atomics, self.races.new_round() + self.transfers.new_round()
        return [*atomics.before_barrier(), step, *new_round, *atomics.after_barrier()]

    def fence(self, step: isa.Fence) -> list[Instruction]:
        return self.transfers.fence(step) + self.races.atomics.fence(step)

    def note(self, step: Instruction, is_gap: Callable[[Inputs], Expr] | None) -> list[Instruction]:
        notes = [note for access in accesses(step) for note in self.races.note(access, is_gap)]
        return notes + self.races.atomics.after(step)


@functools.lru_cache(2048)
def _instrument(
    kernel: Kernel, places: tuple[int, ...], fills: tuple[int, ...], for_any_data: bool
) -> tuple[Kernel, int]:
    """The checked kernel, and the words of the ledger that it needs."""
    named = {buffer.name: buffer for buffer in kernel.buffers}
    homes = {param: kernel.params[k] for param, k in zip(kernel.params, places, strict=True)}
    homes |= {buffer: named[buffer.storage] for buffer in kernel.buffers}
    checks, layout = Checks(), ShadowLayout()
    bounds = Bounds(kernel, checks, of_views=True)
    overlaps = Overlaps(kernel, checks)
    outputs = [kernel.params[k] for k in fills if kernel.params[k].size]
    order = (
        Reporting(kernel, checks, outputs) if kernel.peers else _Order(kernel, checks, layout, homes, outputs)
    )
    pipeline = PipelineRules(kernel, checks, layout)
    unwritten = (maybe_unwritten(kernel) - received(kernel)) | (kernel.read & set(order.fills))
    taint = Taint(kernel, checks, unwritten, order.is_blank, for_any_data)

    def checked(step: Instruction) -> list[Instruction]:
        before = taint.check_controls(step)
        match step:
            case isa.Barrier():
                return order.barrier(step)
            case isa.Fence():
                return [*before, step, *order.fence(step)]
            case isa.While():
                return [*before, isa.While(step.condition, (*each(step.body), *before))]
            case isa.For() | isa.If() | isa.Spread():
                return [*before, isa.map_blocks(step, each)]
        # The shadows share the data's offsets, so they are touched only once these are in bounds.
        keeps_gaps = isinstance(step, isa.Dma) and step.keeps_gaps
        is_gap = functools.partial(taint.is_gap, accesses(step)[0]) if keeps_gaps else None
        shadows = overlaps.check(step) + pipeline.check(step) + order.before(step) + taint.follow(step)
        shadows += [*order.note(step, is_gap), requested(step, checks)]
        return before + bounds.around(step, shadows, taint.check_indices(step))

    def each(block: Block) -> Block:
        return tuple(new for step in block for new in checked(step))

    prologue = scrub(kernel, unwritten) + taint.prologue() + order.prologue() + pipeline.prologue()
    body = (*prologue, *each(kernel.body), *order.epilogue())
    if layout.private:
        clear = tuple(
            isa.Map((const(n),), (), (Tile(LEDGER, at, (1,)),), (ZERO,)) for at, n in layout.private
        )
        worker = isa.cluster_id(kernel.clusters) * kernel.cores + isa.core_id(kernel.cores)
        body = (isa.If(worker.eq(0), clear), *body, isa.If(worker.eq(worker.hi), clear))
    return dataclasses.replace(
        kernel,
        params=kernel.params + (LEDGER,) * bool(layout.size),
        buffers=(
            *kernel.buffers,
            *taint.buffers,
            *order.buffers,
            *pipeline.buffers,
            *overlaps.writers.values(),
        ),
        body=body,
        stays_in_bounds=True,
        in_order=kernel.in_order or bool(layout.size),
        faults=tuple(checks.faults),
    ), layout.size
