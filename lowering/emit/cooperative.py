"""Cooperative reductions: a group of one cluster's cores shares each row.

Each member takes a stretch of the row. After a pass they meet, and each folds all their partial totals in
the members' order. So a row that no one core can hold is still read once, and a few rows fill the chip.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from xpujax.lowering.emit.halos import Halo
from xpujax.lowering.emit.spans import Spans
from xpujax.lowering.emit.tiles import TileWriter
from xpujax.lowering.ir import ops
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import TRUE, ZERO, Expr, arg, const, counter, minimum, var
from xpujax.runtime.ir.isa import Buffer, Space, Tile
from xpujax.runtime.machine.chip import Chip


def split_axis(fusion: ops.Fusion) -> int | None:
    """The axis that a group would divide, if the order of the folds is free."""
    if not fusion.folds or any(fold.kind != "reduce" for fold in fusion.folds):
        return None
    whole = [a for a in fusion.inner if not fusion.last_part or a != fusion.last_part[0]]
    return max(whole, key=fusion.extents.__getitem__, default=None)


def group_sizes(fusion: ops.Fusion, chip: Chip) -> list[int]:
    """From one core up, each about twice the last. A member has at least a vector's worth of each row."""
    if split_axis(fusion) is None:
        return [1]
    most = max(math.prod(fusion.extents[a] for a in fusion.inner) // chip.lanes, 1)
    return sorted({min(chip.cores >> halvings, most) for halvings in range(chip.cores.bit_length())})


class CooperativeWriter(TileWriter):
    """Groups take the tiles of the outer axes in turn.

    All of a cluster's cores must come to each barrier, so a group with no tile left reads the last one
    again, and writes nothing.
    """

    def __init__(
        self,
        spans: Spans,
        params: Sequence[Buffer],
        sizes: Mapping[int, int],
        halos: Mapping[Expr, Halo],
        in_shared: Sequence[Buffer],
        group_size: int,
        chip: Chip,
    ) -> None:
        extents, cut = spans.fusion.extents, split_axis(spans.fusion)
        assert cut is not None
        self.cut, self.group_size, self.lanes = cut, group_size, chip.lanes
        self.count = math.prod(-(-extents[a] // sizes[a]) for a in spans.outer)
        trips = -(-self.count // (chip.clusters * (chip.cores // group_size)))
        self.groups = -(-self.count // (trips * chip.clusters))  # in each cluster
        self.clusters = -(-self.count // (trips * self.groups))
        self.core, self.trip = isa.core_id(self.groups * group_size), counter("trip", trips)
        self.rank = self.core % group_size
        self.first = (self.trip * self.clusters + isa.cluster_id(self.clusters)) * self.groups
        self.turn = self.first + self.core // group_size
        self.share = -(-extents[cut] // (sizes[cut] * group_size))  # in tiles
        super().__init__(spans, params, sizes, halos, in_shared)
        start = self.rank * self.share
        self.ranges[cut] = start, minimum(start + self.share, self.tiles[cut])
        self.exchanges = 0

    def _counters(self) -> dict[int, Expr]:
        counters, number = super()._counters(), minimum(self.turn, self.count - 1)
        # With clipped axes as the leading digits, the cost model finds the short tiles in few steps.
        for a in sorted(self.spans.outer, key=lambda a: (self.fusion.extents[a] % self.sizes[a] > 0, -a)):
            counters[a], number = number % self.tiles[a], number // self.tiles[a]
        return counters | ({self.cut: self.rank} if self.share == 1 else {})

    @contextlib.contextmanager
    def _only_if(self, condition: Expr) -> Iterator[None]:
        if condition is TRUE:
            yield
            return
        outside, ready, self.body = self.body, dict(self.ready), []
        yield
        self.body, self.ready = [*outside, isa.If(condition, tuple(self.body))], ready

    def leader(self) -> contextlib.AbstractContextManager[None]:
        """What is written inside runs once for each tile."""
        return self._only_if(self.rank.eq(0) & (self.turn < self.count))

    def write(self, positions: Sequence[int], span: frozenset[int], also: Sequence[Expr] = ()) -> None:
        is_busy = self.turn < self.count
        if span != self.spans.all or is_busy is TRUE or not positions:
            return super().write(positions, span, also)
        writes = [self.fusion.writes[k] for k in positions]
        values = [write.value for write in writes]
        # What is needed later too is computed by all; the rest only where it is stored.
        if also:
            self.compute([*values, *also], span)
        self.fetch(self.loads_in(values))
        with self._only_if(is_busy):
            return super().write(positions, span)

    def publish(self, partials: Sequence[Tile]) -> list[Buffer]:
        """Shows this member's totals to the others. Gives the buffers that hold every core's."""
        published = []
        for tile in partials:
            own = tile.buffer
            totals_of_all = Buffer(
                f"{own.name}_all", Space.SHARED, own.dtype, own.size * self.groups * self.group_size
            )
            place = dataclasses.replace(tile, buffer=totals_of_all, offset=self.core * own.size)
            if own.size == 1:
                register = var(f"{own.name}_own", own.dtype)
                self.body += [
                    isa.Load(register, Tile(own)),
                    isa.Store(Tile(totals_of_all, self.core), register),
                ]
            else:
                self.body.append(isa.Dma(self.shape(self.spans.outer), place, tile))
            published.append(totals_of_all)
        if any(tile.buffer.size > 1 for tile in partials):
            self.body.append(isa.Fence())
        self.body.append(isa.Barrier())
        self.shared += published
        self.exchanges += 1
        return published

    def gather(
        self,
        published: Sequence[Buffer],
        like: Sequence[Tile],
        combine: Sequence[Expr],
        init: Sequence[Expr],
        origin: int,
    ) -> list[Tile]:
        """Folds the group's totals, which are laid out `like` this member's."""
        starts, init = self.operands(init, self.spans.outer)
        size = like[0].buffer.size
        # Vectors lie along the members if there is only one total.
        shape = (const(self.group_size), *(self.shape(self.spans.outer) if size > 1 else ()))

        def along_members(tile: Tile, stride: int) -> Tile:
            return dataclasses.replace(tile, strides=(stride, *tile.strides)[: len(shape)])

        copies = []
        for totals_of_all, tile in zip(published, like, strict=True):
            buffer = Buffer(f"x{len(self.buffers)}", Space.LOCAL, totals_of_all.dtype, self.group_size * size)
            self.buffers[buffer] = (self.cut, *self.spans.outer)  # a layout that no other kind of buffer has
            copy = along_members(dataclasses.replace(tile, buffer=buffer), size)
            far = dataclasses.replace(copy, buffer=totals_of_all, offset=(self.core - self.rank) * size)
            self.body.append(isa.Dma(shape, copy, far))
            copies.append(copy)
        self.fence()
        totals = [
            self.new_tile("total", totals_of_all.dtype, self.spans.outer) for totals_of_all in published
        ]
        self.body.append(
            isa.Reduce(
                shape,
                (*(along_members(tile, 0) for tile in starts), *copies),
                tuple(along_members(tile, 0) for tile in totals),
                tuple(arg(len(starts) + k, totals_of_all.dtype) for k, totals_of_all in enumerate(published)),
                tuple(combine),
                init,
                dimensions=(0,),
                lanes=1 if size > 1 else min(self.lanes, 1 << (self.group_size - 1).bit_length()),
                origin=origin,
            )
        )
        return totals

    def kernel(self, engine: isa.Engine, clusters: int, cores: int) -> isa.Kernel:
        body = tuple(self.body)
        if not self.trip.is_const:
            # With a single meeting, a quick member could replace its total before the others have read it.
            body += (isa.Barrier(),) * (self.exchanges == 1)
            step = self.clusters * self.groups
            left = self.count - (self.first - self.trip * step)
            body = (isa.For(self.trip, ZERO, (left + step - 1) // step, body),)
        return self._launch(engine, self.clusters, self.groups * self.group_size, body)
