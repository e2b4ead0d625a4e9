"""Lets transfers overlap with work, by giving the buffers that stage them two copies.

Emitters write plain loops that wait for each transfer. Where a buffer has two copies, the next tile comes
into one, or the last goes out of it, while the other is worked on. No instruction changes.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xpujax.runtime.cost.ahead import restarted_by
from xpujax.runtime.cost.counts import share_counts
from xpujax.runtime.cost.estimate import kernel_seconds
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import Expr
from xpujax.runtime.ir.isa import Buffer, Kernel, Space
from xpujax.runtime.ir.isa_verify import capacity
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip

_TIE = 1e-9  # rounding must not decide between equally quick kernels


def fastest(kernels: Iterable[Kernel], chip: Chip) -> tuple[int, Kernel]:
    """The position of the one that is quickest with second copies, and that kernel, with them if they pay.

    Earlier ones win ties.
    """
    forms = [list(_forms(kernel, chip)) for kernel in kernels]
    position = _quickest([each[-1] for each in forms], chip)
    return position, forms[position][_quickest(forms[position], chip)]


def _quickest(kernels: Sequence[Kernel], chip: Chip) -> int:
    if len(kernels) == 1:
        return 0
    seconds = [kernel_seconds(kernel, chip) for kernel in kernels]
    return next(k for k, own in enumerate(seconds) if own <= min(seconds) * (1 + _TIE))


def double_buffered(kernel: Kernel, chip: Chip) -> Kernel:
    return fastest([kernel], chip)[1]


def stages(kernel: Kernel) -> list[Buffer]:
    """The buffers with storage of their own that may have two copies, those in the innermost loops first."""
    uses: dict[str, list[_Use]] = collections.defaultdict(list)
    for use in _uses(kernel.body, ()):
        uses[use.buffer.storage].append(use)
    legal = [x for x in kernel.buffers if x.copies == 1 and _may_double(uses[x.name], kernel)]
    return sorted(legal, key=lambda x: -max(len(use.around) for use in uses[x.name] if use.is_transfer))


def _forms(kernel: Kernel, chip: Chip) -> Iterator[Kernel]:
    yield kernel
    room = capacity(chip, kernel.engine, Space.LOCAL) - kernel.footprint(Space.LOCAL)
    chosen = set()
    for buffer in stages(kernel):
        if buffer.nbytes <= room:
            chosen.add(buffer.name)
            room -= buffer.nbytes
    if chosen:
        twins = {x: dataclasses.replace(x, copies=2) for x in kernel.buffers if x.storage in chosen}
        buffers = tuple(twins.get(x, x) for x in kernel.buffers)
        twin = dataclasses.replace(kernel, buffers=buffers, body=isa.with_buffers(kernel.body, twins))
        share_counts(kernel, twin)
        yield twin


# What is legal


class _Use(NamedTuple):
    buffer: Buffer
    step: isa.Instruction
    is_written: bool
    around: tuple[isa.Instruction, ...]  # the loops and branches, outermost first
    is_index: bool = False

    @property
    def is_transfer(self) -> bool:
        return isinstance(self.step, isa.Dma) and not self.is_index

    def is_within(self, other: _Use) -> bool:
        """Whether it is in the other's block, or deeper in that."""
        return list(map(id, self.around[: len(other.around)])) == list(map(id, other.around))


def _uses(block: isa.Block, around: tuple[isa.Instruction, ...]) -> Iterator[_Use]:
    for step in block:
        for operand in step.operands:
            if operand.tile.index:
                yield _Use(operand.tile.index.buffer, step, False, around, is_index=True)
            if operand.tile.buffer.space is Space.LOCAL:
                yield _Use(operand.tile.buffer, step, operand.is_written, around)
        for inner in step.blocks:
            yield from _uses(inner, (*around, step))


def _may_double(uses: Sequence[_Use], kernel: Kernel) -> bool:
    """`uses` are those of one storage, in order."""
    transfers = [use for use in uses if use.is_transfer]
    if not any(map(_innermost_loop, transfers)):
        return False
    for use in transfers:
        own = [other for other in uses if other.buffer == use.buffer]
        if not all(other.is_within(use) for other in own):
            return False  # what it holds outlasts the trip
        if not (_can_start_early(use, own) if use.is_written else _can_end_late(use, own, kernel)):
            return False
    # While one copy is filled ahead and the other goes out, only a transfer, which queues behind, has room.
    writes_and_stores = [use for use in uses if use.is_written or use.is_transfer]
    following = zip(writes_and_stores, writes_and_stores[1:] + writes_and_stores[:1], strict=True)
    is_fetched = any(use.is_written for use in transfers)
    return not is_fetched or all(after.is_transfer for use, after in following if not use.is_written)


def _innermost_loop(use: _Use) -> isa.Instruction | None:
    return next((x for x in reversed(use.around) if not isinstance(x, isa.If)), None)


def _can_start_early(use: _Use, own: Sequence[_Use]) -> bool:
    """Whether what it fetches, and that it runs at all, is known a trip ahead."""
    assert isinstance(use.step, isa.Dma)
    is_first = all(other.is_transfer and other.is_written for other in own[: own.index(use)])
    return is_first and restarted_by(use.step, use.around) is not _innermost_loop(use)


def _can_end_late(use: _Use, own: Sequence[_Use], kernel: Kernel) -> bool:
    """Whether nothing reads what it stores, and the next trip makes the buffer anew."""
    assert isinstance(use.step, isa.Dma)
    target, first = use.step.target, own[0]
    resumes = [x.read_if for x in first.step.operands if x.tile.buffer == use.buffer]
    inner = {x.counter.name for x in first.around[len(use.around) :] if isinstance(x, isa.For)}
    return (
        target.buffer.space is Space.GLOBAL
        and target.buffer not in kernel.read
        and not target.index
        and first.is_written
        and not isinstance(first.step, isa.Store)
        and _variables(resumes) <= inner
        and all(not (x.is_const and x.raw) for x in resumes)
        and not any(other.is_written for other in own[own.index(use) :])
    )


def _variables(exprs: Iterable[Expr]) -> set[str]:
    return {x.name for x in find(exprs, "var")}
