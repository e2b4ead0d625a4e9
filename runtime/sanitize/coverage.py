"""Proves that a core writes what it reads beforehand. Such buffers need no shadow."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import FALSE, ONE, Expr
from xpujax.runtime.ir.isa import Block, Buffer, Kernel, Space
from xpujax.runtime.ir.walk import find, substitute
from xpujax.runtime.sanitize.accesses import Access, accesses, all_accesses, highest
from xpujax.runtime.sanitize.partition import published

_MOST_FACTS = 8  # for one buffer, which keeps the proof linear in a kernel's length

Written = dict[Buffer, tuple[Access, ...]]


def maybe_unwritten(kernel: Kernel) -> set[Buffer]:
    """The local and shared buffers with a read that no earlier write is known to cover."""
    prover = _Prover(kernel)
    opening = [x for x in published(kernel) if not x.tile.index and not _variables(x)]
    if opening:
        prover.block(kernel.body[:1], {}, {})
    known: Written = {write.buffer: (write,) for write in opening if not prover.overlays[write.buffer]}
    prover.block(kernel.body[bool(opening) :], known, {})
    return prover.unproven


def overlays(kernel: Kernel) -> dict[Buffer, list[Buffer]]:
    """For each buffer, the others that have the same storage."""
    groups = collections.defaultdict(list)
    for buffer in kernel.buffers:
        groups[buffer.storage].append(buffer)
    return {b: [other for other in groups[b.storage] if other != b] for b in kernel.buffers}


def _variables(access: Access) -> set[Expr]:
    unsure = [n for n in access.shape if n.lo < 1]
    return set(find([access.tile.offset, *(n for _, n in access.moving), *unsure], "var"))


def _covers(write: Access, read: Access) -> bool:
    if read.tile.index:
        return False
    unsure = {n for n in write.shape if n.lo < 1} - set(read.shape)
    is_part = collections.Counter(read.moving) <= collections.Counter(write.moving)
    if is_part and not unsure and write.tile.offset is read.tile.offset:
        return True
    length = ONE
    for stride, extent in sorted(write.moving, key=lambda dimension: dimension[0]):
        if not length.is_const or length.raw != stride:
            return False
        length = extent * stride
    start = read.tile.offset - write.tile.offset
    return (
        unsure <= {n for _, n in write.moving}
        and highest(-start - read.reach(-1)) <= 0
        and highest(start + read.reach(1) - length) < 0
    )


class _Prover:
    def __init__(self, kernel: Kernel) -> None:
        self.overlays, self.registers = overlays(kernel), isa.registers(kernel.body)
        self.unproven: set[Buffer] = set()
        self.overwritten: frozenset[Buffer] = (
            frozenset()
        )  # by an overlay or a discard, within the loops of `starts`

    def block(self, block: Block, written: Written, starts: Mapping[Expr, Expr]) -> Written:
        """`starts` has the first value of each counter whose loop runs this block on every trip."""
        written = dict(written)
        for step in block:
            if step.blocks:
                written = self._nested(step, written, starts)
            elif isinstance(step, isa.Discard):
                written[step.buffer] = ()
            for access in accesses(step):
                if access.buffer.space is Space.GLOBAL or (access.writes and isinstance(step, isa.Send)):
                    continue
                known = written.get(access.buffer, ())
                if access.writes:
                    written |= dict.fromkeys(self.overlays[access.buffer], ())
                    if isinstance(step, isa.Dma) and step.keeps_gaps:
                        written[access.buffer] = ()
                    elif not access.tile.index and _variables(access).isdisjoint(self.registers):
                        written[access.buffer] = (*known[: _MOST_FACTS - 1], access)
                elif not any(_covers(x, access) for x in known) and not self._resumes(access, starts):
                    self.unproven.add(access.buffer)
        return written

    def _resumes(self, total: Access, starts: Mapping[Expr, Expr]) -> bool:
        """Whether a total is read only after an earlier trip of the same instruction has written it."""
        counters = set(find([total.when], "var"))
        return (
            substitute(total.when, starts) is FALSE
            and _variables(total).isdisjoint(counters | self.registers)
            and total.buffer not in self.overwritten
        )

    def _nested(self, step: isa.Instruction, written: Written, starts: Mapping[Expr, Expr]) -> Written:
        stores = {x.buffer for block in step.blocks for x in all_accesses(block) if x.writes}
        lost = frozenset(other for buffer in stores for other in self.overlays.get(buffer, ()))
        lost |= {x.buffer for x in isa.walk([step]) if isinstance(x, isa.Discard)}
        written = {buffer: known for buffer, known in written.items() if buffer not in lost}
        outer = self.overwritten
        self.overwritten = outer if starts else lost
        if isinstance(step, isa.For) and step.start.hi < step.stop.lo:
            is_fixed = step.start.is_const and step.stop.is_const
            after = self.block(step.body, written, {**starts, step.counter: step.start} if is_fixed else {})
            written = {
                b: tuple(x for x in known if step.counter not in _variables(x)) for b, known in after.items()
            }
        else:
            for block in step.blocks:
                self.block(block, written, {})
        self.overwritten = outer
        return written
