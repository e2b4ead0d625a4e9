"""Finds an instruction that reads at one position what it writes at another, in no fixed order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import ZERO, lane, weighted_sum
from xpujax.runtime.ir.isa import Buffer, Instruction, Kernel, Space
from xpujax.runtime.sanitize.accesses import Access, Checks, Inputs, accesses, highest
from xpujax.runtime.sanitize.reports import Scene


def _may_overlap(read: Access, write: Access) -> bool:
    if read.buffer != write.buffer or read.tile == write.tile:
        return False
    gaps = (
        x.tile.offset + x.reach(1) - y.tile.offset - y.reach(-1) for x, y in ((read, write), (write, read))
    )
    return bool(read.tile.index or write.tile.index) or all(highest(gap) >= 0 for gap in gaps)


class Overlaps:
    """Only for hand-written kernels: the emitters give each result a tile of its own."""

    def __init__(self, kernel: Kernel, checks: Checks) -> None:
        self.checks, self.is_needed = checks, not kernel.stays_in_bounds
        self.writers: dict[Buffer, Buffer] = {}  # for each element, the position that writes it, from 1

    def check(self, step: Instruction) -> list[Instruction]:
        own = accesses(step) if self.is_needed and not isinstance(step, isa.Mma | isa.Send) else []
        pairs = itertools.product((x for x in own if not x.writes), (x for x in own if x.writes))
        return [new for pair in pairs if _may_overlap(*pair) for new in self._compare(*pair)]

    def _compare(self, read: Access, write: Access) -> list[Instruction]:
        buffer, sizes, inputs = read.buffer, [extent.hi for extent in read.shape], Inputs()
        writers = self.writers.setdefault(
            buffer, Buffer(f"{buffer.name}.writers", Space.LOCAL, INDEX, buffer.size)
        )
        lanes = (lane(d, size) for d, size in enumerate(sizes))
        position = weighted_sum(zip(lanes, isa.dense_strides(sizes), strict=True), 1)
        writer = inputs(read.over(writers))
        clashes, explain = writer.ne(0) & writer.ne(position), functools.partial(_explain, read)
        return [
            isa.Map(read.shape, (), (read.over(writers),), (ZERO,)),
            isa.Map(write.shape, (), (write.over(writers),), (position,)),
            *self.checks.signal(explain, clashes, [read.position(inputs)], read.shape, inputs),
        ]


def _explain(read: Access, scene: Scene, values: Sequence[int]) -> str:
    return scene.report(
        f"an input overlaps the output at {read.buffer.name}[{values[0]}], without being the same view",
        scene.event("read and written", read.origin),
        scene.describe(read.buffer),
    )
