"""The order that atomics give: what a fence put before one comes before all that follows a later one.

It is kept in vector clocks. A core's time moves on with each fence and barrier, and its clock `seen` says
how much of each core's time lies before it. A fence copies that to `fenced`. An atomic adds `fenced` to its
element's clock, and that to `seen`. Only a count whose old value decides something is followed so.
"""

from __future__ import annotations

import math

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import ZERO, Expr, arg, const, maximum, var
from xpujax.runtime.ir.isa import Buffer, Instruction, Kernel, Space, Tile
from xpujax.runtime.sanitize.accesses import Access, Inputs, fill, on_first_core
from xpujax.runtime.sanitize.shadow_memory import LEDGER, ShadowLayout
from xpujax.runtime.sanitize.taint import decides_anything

_MOST_WORDS = 1 << 22  # past this, an array's elements share clocks, which can hide a race but invent none
_TIME, _OLD, _UNFENCED = (var(f"atomics.{name}") for name in ("time", "old", "unfenced"))
_FIRST, _SECOND = arg(0, INDEX), arg(1, INDEX)


def _is_count(step: Instruction) -> bool:
    """Whether it is the read of an atomic on one element."""
    return (
        isinstance(step, isa.Dma)
        and step.is_atomic
        and step.target.buffer.space is Space.LOCAL
        and step.target.buffer.size == 1
    )


class AtomicOrder:
    def __init__(self, kernel: Kernel, layout: ShadowLayout) -> None:
        self.kernel, self.layout = kernel, layout
        steps = list(isa.walk(kernel.body))
        counts = [x for x in steps if isinstance(x, isa.Dma) and _is_count(x)]
        self.counts = {id(x) for x in counts if decides_anything(kernel, [x.target.buffer])}
        self.is_needed = bool(self.counts) and any(isinstance(step, isa.Fence) for step in steps)
        self.workers = kernel.clusters * kernel.cores
        self.first_of_cluster = isa.cluster_id(kernel.clusters) * kernel.cores
        self.me = self.first_of_cluster + isa.core_id(kernel.cores)
        self.clocks: dict[Buffer, tuple[Expr, int]] = {}
        self.times: dict[object, Expr] = {}
        tags = 1 + max(
            (x.tag.hi for x in steps if isinstance(x, isa.Dma | isa.Fence) and x.tag is not None), default=0
        )
        self.unfenced = Buffer("atomics.by_tag", Space.LOCAL, INDEX, tags)  # transfers outward
        self.buffers = [self.unfenced] * self.is_needed
        if self.is_needed:
            self.seen, self.fenced = (layout.private_region(self.workers**2) for _ in range(2))

    def _clock(self, start: Expr, row: Expr) -> Tile:
        return Tile(LEDGER, start + row * self.workers, (1,))

    def _join(self, into: Tile, other: Tile) -> Instruction:
        return isa.Map((const(self.workers),), (into, other), (into,), (maximum(_FIRST, _SECOND),))

    def _tick(self) -> list[Instruction]:
        return [
            isa.Assign(_TIME, _TIME + 1),
            isa.Store(Tile(LEDGER, self.seen + self.me * (self.workers + 1)), _TIME),
        ]

    def prologue(self) -> list[Instruction]:
        starts = [isa.Assign(_TIME, ZERO), isa.Assign(_UNFENCED, ZERO), fill(self.unfenced, ZERO)]
        return starts if self.is_needed else []

    def before_barrier(self) -> list[Instruction]:
        return self._tick() if self.is_needed else []

    def after_barrier(self) -> list[Instruction]:
        """The first core gathers the cluster's clocks, and hands them back before it goes on."""
        if not self.is_needed:
            return []
        core, cores = var("atomics.core", INDEX, 0, self.kernel.cores), const(self.kernel.cores)
        first, other = (self._clock(self.seen, self.first_of_cluster + k) for k in (0, core))
        joins = (
            isa.For(core, ZERO, cores, (self._join(*pair),)) for pair in ((first, other), (other, first))
        )
        return [on_first_core(*joins)]

    def fence(self, step: isa.Fence) -> list[Instruction]:
        """One with a tag counts if it leaves no write in flight."""
        if not self.is_needed:
            return []
        waited: list[Instruction] = [fill(self.unfenced, ZERO), isa.Assign(_UNFENCED, ZERO)]
        if step.tag is not None:
            cell = Tile(self.unfenced, step.tag)
            waited = [isa.Load(_OLD, cell), isa.Store(cell, ZERO), isa.Assign(_UNFENCED, _UNFENCED - _OLD)]
        publish = self._join(self._clock(self.fenced, self.me), self._clock(self.seen, self.me))
        return [*waited, isa.If(_UNFENCED.eq(0), (*self._tick(), publish))]

    def after(self, step: Instruction) -> list[Instruction]:
        if not (self.is_needed and isinstance(step, isa.Dma)):
            return []
        if not step.wait and step.target.buffer.space is not Space.LOCAL:
            cell = Tile(self.unfenced, step.tag)
            return [isa.Load(_OLD, cell), isa.Store(cell, _OLD + 1), isa.Assign(_UNFENCED, _UNFENCED + 1)]
        if not _is_count(step):
            return []
        array, place = step.source.buffer, step.source.offset
        size = array.size * (self.kernel.clusters if array.space is Space.SHARED else 1)
        if array.space is Space.SHARED:
            place += isa.cluster_id(self.kernel.clusters) * array.size
        if array not in self.clocks:
            rows = max(min(size, _MOST_WORDS // self.workers), 1)
            self.clocks[array] = self.layout.private_region(rows * self.workers), rows
        start, rows = self.clocks[array]
        clock = self._clock(start, maximum(place, 0) % rows)
        release = self._join(clock, self._clock(self.fenced, self.me))
        return [release, *[self._join(self._clock(self.seen, self.me), clock)] * (id(step) in self.counts)]

    def time_of(self, access: Access) -> Expr:
        """An atomic is ordered by itself, and needs no later fence."""
        return maximum(_TIME - 1, 0) if access.is_atomic else _TIME

    def times_of(self, access: Access, key: object, size: int) -> Tile:
        """Beside some stamps, the time at which each was made."""
        if key not in self.times:
            self.times[key] = self.layout.private_region(size)
        return access.over(LEDGER, self.times[key])

    def has_seen(
        self, access: Access, worker: Expr, time: Expr, inputs: Inputs
    ) -> tuple[list[Instruction], Expr]:
        """Steps, after which a test tells whether that `time` of that `worker` lies before this core."""
        sizes = [extent.hi for extent in access.distinct]
        self.buffers.append(Buffer(f"atomics.{len(self.buffers)}", Space.LOCAL, INDEX, math.prod(sizes)))
        workers = Tile(self.buffers[-1], ZERO, isa.dense_strides(sizes))
        look_up = isa.Map(access.distinct, inputs.tiles, (workers,), (worker,))
        seen = Tile(LEDGER, self.seen + self.me * self.workers, (0,) * len(sizes), workers)
        return [look_up], time < inputs(seen)
