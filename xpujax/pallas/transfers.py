"""Asynchronous copies and their semaphores.

A semaphore counts the bytes that were started on it and are not waited for yet, and its number is the tag
of those transfers. Transfers finish in any order, so only a wait that leaves nothing over is a fence.
The host keeps the semaphores that other cores can reach, and the kernel keeps the rest in its own buffer.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence

from xpujax.lowering.ir.effects import RefMemory
from xpujax.pallas.retrace import refusal
from xpujax.pallas.unit import Unit
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import I32, I64, Shape
from xpujax.runtime.ir.expr import ONE, ZERO, Expr, arg, clamp, const, lane
from xpujax.runtime.ir.isa import Buffer, Space, Tile
from xpujax.runtime.sanitize.reports import quoted


class AsyncCopies:
    def __init__(self, unit: Unit, shared: Collection[RefMemory]) -> None:
        self.unit, self.shared_memories = unit, shared
        self.names = [""]  # by tag; other transfers have the first
        self.first_tags: dict[Buffer, int] = {}
        self.posters: dict[Buffer, Buffer] = {}  # for each of its own, the line that last added to it

    def declare(self, semaphores: Buffer) -> None:
        if semaphores not in self.first_tags:
            self.first_tags[semaphores] = len(self.names)
            if len(self.names) + semaphores.size > isa.TAGS:
                reason = f"a kernel has at most {isa.TAGS - 1:,} semaphores"
                raise refusal(self.unit.line, self.unit.name, semaphores.name, reason)
            self.names += [f"{semaphores.name}[{k}]" for k in range(semaphores.size)]
            if all(self.unit.homes.get(memory) != semaphores for memory in self.shared_memories):
                lines = self.unit.named(f"{semaphores.name}.lines", Space.LOCAL, I32, semaphores.size)
                self.posters[semaphores] = lines
        if semaphores in self.posters:
            for buffer in (semaphores, self.posters[semaphores]):
                self.unit.set(buffer, None)

    def release(self, semaphores: Buffer) -> None:
        sources = self.unit.sources
        if semaphores not in self.posters:
            return

        def explain(position: int, count: int, origin: int) -> str:
            return (
                f"a copy or a signal is never waited for: {semaphores.name}[{position}] ends at {count:,}\n"
                + quoted("started", list(sources)[origin])
            )

        count, poster = arg(0, semaphores.dtype), arg(1, I32)
        values = [lane(0, semaphores.size), count, poster]
        self.unit.fail_if(count.ne(0), explain, values, over=[semaphores, self.posters[semaphores]])

    def _tag(self, semaphore: Tile) -> Expr:
        return self.first_tags[semaphore.buffer] + clamp(semaphore.offset, 0, semaphore.buffer.size - 1)

    def post(self, semaphore: Tile, amount: Expr, sign: int) -> Expr:
        """Signals, reads or waits, as `sign` says. Gives the new count, except after a signal."""
        if semaphore.buffer in self.posters:
            count = self._post_own(dataclasses.replace(semaphore, strides=()), amount)
        elif sign > 0:
            self.notify(semaphore, amount, (self.unit.chip_id, self.unit.id))
            return amount
        else:
            left = Tile(self.unit.temporary(I64, 1))
            self.unit.emit(isa.Await(self._tag(semaphore), -amount, left))
            count = self.unit.load(left)
        if sign < 0:
            with self.unit.when(count.eq(0)):
                self.unit.emit(isa.Fence(self._tag(semaphore), lags=True))
        return count

    def _post_own(self, cell: Tile, amount: Expr) -> Expr:
        unit = self.unit

        def explain(position: int, wanted: int, held: int) -> str:
            name = f"{cell.buffer.name}[{position}]"
            return f"a wait for {wanted:,} on {name} never ends: only {held:,} were started or signalled"

        before = unit.load(cell)
        count = before + amount.to(before.dtype)
        if amount is ZERO:
            return count
        unit.emit(isa.Store(cell, count))
        if amount.lo < 0:
            unit.fail_if(count < 0, explain, [cell.offset, -amount, before])
        if amount.hi > 0:
            line = Tile(self.posters[cell.buffer], cell.offset)
            unit.emit(isa.Store(line, const(unit.origin(), I32)))
        return count

    def notify(self, semaphore: Tile, amount: Expr, peer: tuple[Expr, Expr]) -> None:
        if amount is not ZERO:
            self.unit.emit(isa.Notify(self._tag(semaphore), amount, *peer))

    def start(self, lengths: Sequence[Expr], most: Shape, *tiles: Tile) -> None:
        (source, target, semaphore), shape = tiles, _clipped(lengths, most)
        self.unit.emit(isa.Dma(shape, target, source, tag=self._tag(semaphore)))
        self.post(semaphore, math.prod(shape, start=ONE) * target.buffer.dtype.itemsize, 1)

    def send(self, lengths: Sequence[Expr], most: Shape, peer: tuple[Expr, Expr], *tiles: Tile) -> None:
        source, target, departure, arrival = tiles
        tags = self._tag(departure), self._tag(arrival)
        self.unit.emit(isa.Send(_clipped(lengths, most), target, source, *peer, *tags))


def _clipped(lengths: Sequence[Expr], most: Shape) -> isa.Extents:
    return tuple(clamp(length, 0, size) for length, size in zip(lengths, most, strict=True))
