"""Holds a Pallas kernel to the rules of a TPU's pipeline, where its transfers are marked as `Pipelined`.

A TPU fetches an input's block a step ahead, and only if its index has changed. It never fetches an output's,
and waits for a write-back only when the next one has begun.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import ZERO, Expr, const, var
from xpujax.runtime.ir.isa import Buffer, Instruction, Kernel, Pipelined, Space
from xpujax.runtime.sanitize import taint
from xpujax.runtime.sanitize.accesses import Access, Checks, Inputs, accesses, fill
from xpujax.runtime.sanitize.reports import Explain, Scene
from xpujax.runtime.sanitize.shadow_memory import LEDGER, ShadowLayout

_PER_UNIT = 1 << 40  # write-backs are numbered unit by unit


def _last_offset(block: Buffer) -> Expr:
    return var(f"{block.name}.fetched")


def _count(array: Buffer) -> Expr:
    return var(f"{array.name}.write_backs")


class PipelineRules:
    def __init__(self, kernel: Kernel, checks: Checks, layout: ShadowLayout) -> None:
        self.kernel, self.checks = kernel, checks
        steps = list(isa.walk(kernel.body))
        moves = [step for step in steps if isinstance(step, isa.Dma) and step.pipelined]
        self.fetched = [step.target.buffer for step in moves if step.pipelined is Pipelined.FETCH]
        self.stores = {
            tile.buffer: tile.origin or step.origin
            for step in steps
            if not (isinstance(step, isa.Dma) and step.pipelined)
            for tile in step.writes
            if tile.buffer in self.fetched
        }
        # For each element of an input's block, the step of the grid that changed it.
        self.changes = {x: Buffer(f"{x.name}.changed", Space.LOCAL, INDEX, x.size) for x in self.stores}
        self.buffers = list(self.changes.values())
        # For each element of an output that is read, the number of its last write-back. Workers with
        # messages do not run in order, so they cannot use the ledger.
        self.write_backs = {x.target.buffer: x.origin for x in moves if x.pipelined is not Pipelined.FETCH}
        self.numbers = {
            x: layout.private_region(x.size)
            for x in self.write_backs
            if x in kernel.read and not kernel.peers
        }

    def prologue(self) -> list[Instruction]:
        first = isa.cluster_id(self.kernel.clusters) * _PER_UNIT
        return [
            *(isa.Assign(_last_offset(block), const(-1)) for block in self.fetched),
            *(isa.Assign(_count(array), first) for array in self.numbers),
        ]

    def check(self, step: Instruction) -> list[Instruction]:
        own = accesses(step) if self.changes or self.numbers else []
        if own and isinstance(step, isa.Dma) and step.pipelined is Pipelined.FETCH:
            block, last = step.target.buffer, _last_offset(step.target.buffer)
            fresh = [fill(self.changes[block], ZERO)] if block in self.changes else []
            fetch = isa.If(
                step.source.offset.ne(last), (*self._read_array(own[0], max(block.copies, 2)), *fresh)
            )
            return [fetch, isa.Assign(last, step.source.offset)]
        if own and isinstance(step, isa.Dma) and step.pipelined and step.target.buffer in self.numbers:
            return self._write_back(own[1], step.pipelined)
        is_own_copy = isinstance(step, isa.Dma) and not step.wait
        found = self._read_array(own[0], 1) if own and is_own_copy else []
        return found + [new for access in own if access.buffer in self.changes for new in self._use(access)]

    def _write_back(self, write: Access, kind: Pipelined) -> list[Instruction]:
        numbers, count, inputs = (
            write.over(LEDGER, self.numbers[write.buffer]),
            _count(write.buffer),
            Inputs(),
        )
        steps: list[Instruction] = [
            isa.Assign(count, count + 1),
            isa.Map(write.shape, (), (numbers,), (count,)),
        ]
        if kind is Pipelined.OVERWRITE:
            return steps
        explain = functools.partial(_explain_revisit, write)
        return [*self._signal(explain, inputs(numbers) > 0, write, inputs), *steps]

    def _read_array(self, read: Access, buffers: int) -> list[Instruction]:
        if read.buffer not in self.numbers:
            return []
        inputs = Inputs()
        number = inputs(read.over(LEDGER, self.numbers[read.buffer]))
        is_recent = (number > 0) & (number > _count(read.buffer) - buffers)
        explain = functools.partial(_explain_early_read, read, self.write_backs[read.buffer])
        return self._signal(explain, is_recent, read, inputs)

    def _use(self, access: Access) -> list[Instruction]:
        steps, inputs = access.over(self.changes[access.buffer]), Inputs()
        if access.writes:
            return [isa.Map(access.distinct, (), (steps,), (isa.GRID_STEP,))]
        is_stale = access.when & (inputs(steps) > 0) & inputs(steps).ne(isa.GRID_STEP)
        explain = functools.partial(_explain_changed, access, self.stores[access.buffer])
        return self._signal(explain, is_stale, access, inputs)

    def _signal(self, explain: Explain, found: Expr, access: Access, inputs: Inputs) -> list[Instruction]:
        values = [access.position(inputs)]
        return self.checks.signal(explain, found, values, access.distinct, inputs, taint.RANK)


def _explain_revisit(write: Access, scene: Scene, values: Sequence[int]) -> str:
    return scene.report(
        f"the output block with {write.buffer.name}[{values[0]}] is left and then revisited",
        scene.event("written", write.origin),
        "  A TPU does not fetch it again, so what it held is lost. Put the axes that it does not move with "
        "last in the grid.",
    )


def _explain_early_read(read: Access, store: int, scene: Scene, values: Sequence[int]) -> str:
    return scene.report(
        f"race on {read.buffer.name}[{values[0]}]: it is read while its block is being written back",
        scene.event("written", store),
        scene.event("read", read.origin),
        "  A TPU fetches a step ahead and writes back a step late, so it may get the old value or the new.",
    )


def _explain_changed(read: Access, store: int, scene: Scene, values: Sequence[int]) -> str:
    return scene.report(
        f"the input {read.buffer.name}[{values[0]}] is changed, and used again at a later step",
        scene.event("changed", store),
        scene.event("read", read.origin),
        "  A TPU fetches a block only when its index changes. Keep changed values in scratch.",
    )
