"""The emitter for contractions, which run on the matrix units with their epilogue.

Rows, columns and depth may each be several axes, so a convolution's windows are multiplied as they lie.
Factors may be expressions, which are computed a tile at a time. Where the result has too few tiles for the
units, the depth is cut into parts, and a second kernel adds these up.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from xpujax.lowering.emit.address_tables import AddressTables, Strided
from xpujax.lowering.emit.contraction import Contraction, Ragged
from xpujax.lowering.emit.double_buffer import double_buffered
from xpujax.lowering.emit.halos import find_halos
from xpujax.lowering.emit.matrix_sizes import ProductTiling, best_tiling
from xpujax.lowering.emit.online import result_of
from xpujax.lowering.emit.units import UnitWriter
from xpujax.lowering.ir import ops
from xpujax.runtime.cost.roofline import Totals, arithmetic_seconds
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.assumptions import EVEN_GROUPS
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import (
    TRUE,
    ZERO,
    Expr,
    arg,
    axis,
    clamp,
    const,
    counter,
    minimum,
    node,
    select,
    var,
    weighted_sum,
)
from xpujax.runtime.ir.isa import Buffer, Tile
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip


def emit_matrix(fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> tuple[isa.Kernel, str]:
    """The kernel, and the reason for its tile size. With `summed_parts`, it gives only their totals."""
    return _emitter(fusion, tuple(params), chip).run()


def price_on_units(fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> float:
    """A quick estimate in seconds, which includes the kernel of `summed_parts`."""
    return _emitter(fusion, tuple(params), chip).tiling.seconds


def summed_parts(fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> ops.Fusion | None:
    """If the depth is cut, the fusion that takes the parts' totals as one more input, and does the rest."""
    emitter = _emitter(fusion, tuple(params), chip)
    if not emitter.is_summed:
        return None
    outer, parts, fold = emitter.result_shape, emitter.tiling.parts, fusion.folds[0]
    offset = ops.flat([axis(len(outer), parts), *ops.axes(outer)], (parts, *outer))
    dtype = fold.init[0].dtype
    totals = node("load", dtype, (offset,), len(params) - len(fusion.writes))
    add = ops.Fold("reduce", (totals,), fold.init, (arg(0, dtype) + arg(1, dtype),), fold.origin)
    return ops.Fusion((*outer, parts), (len(outer),), (add,), fusion.writes)


def _vectors_can_compete(padding: float, operand_type: str, chip: Chip) -> bool:
    """Whether a unit's vector arithmetic, at two cycles for a multiply and add, beats its padded matrix."""
    by_matrix = Totals(matrix_flops=padding * chip.lanes, operand_type=operand_type)
    by_vector = Totals(vector_cycles=1, operand_type=operand_type)
    return bool(arithmetic_seconds(by_vector, chip) < arithmetic_seconds(by_matrix, chip))


@functools.lru_cache(1024)
def _emitter(fusion: ops.Fusion, params: tuple[Buffer, ...], chip: Chip) -> _ProductEmitter:
    return _ProductEmitter(fusion, params, chip)


class _ProductEmitter:
    def __init__(self, fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> None:
        self.fusion, self.params, self.chip = fusion, params, chip
        ways = [Contraction(fusion, chip)]
        self.addresses = AddressTables(ways[0].spans, params, chip)
        if _vectors_can_compete(ways[0].padding(chip.matrix_edge), ways[0].operand_type, chip):
            ways.append(Contraction(fusion, chip, by_vector=True))
        self.result_shape = fusion.extents[: len(ways[0].spans.outer)]
        self.tiling = min(
            (tiling for product in ways for tiling in self._tilings(product)),
            key=lambda tiling: tiling.seconds,
        )
        self.is_summed = self.tiling.parts > 1 and not self.tiling.product.has_ragged_rows

    def _tilings(self, product: Contraction) -> Iterator[ProductTiling]:
        """Windows that overlap can be fetched as they lie, or as the box that they cover."""
        found = {} if product.ragged else find_halos(product.spans, self.params, self.chip)
        loads = find([product.left, product.right], "load")
        windows = {load: found[load] for load in loads if load in found and len(found[load].shifts) == 1}
        ones = dict.fromkeys(
            product.groups + product.batch + product.rows + product.columns + product.depth, 1
        )
        for halos in [{}, windows] if windows else [{}]:
            yield best_tiling(product, self._write(ProductTiling(product, halos, ones, 1, 0)), self.chip)

    def run(self) -> tuple[isa.Kernel, str]:
        product, chip, tiling = self.tiling.product, self.chip, self.tiling
        writer, looped = self._write(tiling), [product.ragged.axis] if product.ragged else []
        # Groups come last, so that each unit gets some of each, however their sizes differ.
        axes = product.batch + product.rows + product.columns + product.groups
        dealt = [a for a in axes if a not in looped]
        kernel = writer.spread([counter("part", tiling.parts), *(writer.counters[a] for a in dealt)], chip)
        kernel = double_buffered(kernel, chip)
        sides = (product.rows, product.columns, product.depth)
        tile = "x".join(str(math.prod(tiling.sizes[a] for a in side)) for side in sides)
        whole = [math.prod(self.fusion.extents[a] for a in side) for side in sides]
        used = f"{kernel.footprint(isa.Space.LOCAL):,} of {chip.matrix_buffer:,} bytes"
        notes = [
            f"tiles of {tile} over m, n, k = {whole} take {used} on {kernel.clusters} matrix units: the best "
            "estimate among those that fit, weighing idle units and padding against re-reading operands"
        ]
        if (members := math.prod(tiling.sizes[a] for a in product.batch)) > 1:
            notes.append(f"a tile holds {members} products of the batch")
        if product.by_vector:
            notes.append("it is multiplied by vector, as it would leave the matrix mostly padding")
        if self.is_summed:
            notes.append(f"the depth is cut into {tiling.parts} parts")
        return kernel, "; ".join(notes)

    def _write(self, tiling: ProductTiling) -> UnitWriter:
        product, folded = tiling.product, result_of(self.fusion, 0)
        writer = UnitWriter(product.spans, self.params, tiling.sizes, tiling.halos, self.addresses)
        writer.dimensions = [a for a in product.batch + product.rows + product.columns if tiling.sizes[a] > 1]
        total = writer.new_tile("total", folded.dtype, product.spans.outer)
        if product.has_ragged_rows:
            self._write_ragged_rows(writer, product, total, tiling.parts)
            return writer
        if product.ragged:
            cut = product.ragged.axis
            self._cover(writer, cut, *self._group_bounds(writer, product.ragged))
        else:
            cut = max(product.depth, key=writer.tiles.__getitem__, default=-1)
        self._take_part(writer, cut, tiling.parts)
        self._multiply(writer, product, total)
        if tiling.parts > 1:
            self._store_part(writer, total, tiling.parts)
        else:
            self._finish(writer, total)
        return writer

    def _take_part(self, writer: UnitWriter, a: int, parts: int) -> None:
        if parts > 1:
            part, trips = counter("part", parts), writer.ranges[a][1]
            writer.ranges[a] = part * trips // parts, (part + 1) * trips // parts

    def _finish(self, writer: UnitWriter, total: Tile) -> None:
        writer.ready[result_of(self.fusion, 0)] = total
        writer.write(range(len(self.fusion.writes)), writer.spans.outer)

    def _multiply(self, writer: UnitWriter, product: Contraction, total: Tile) -> None:
        may_be_empty = product.ragged is not None and not product.has_ragged_rows
        if may_be_empty:
            writer.fill(total, product.spans.outer, product.fold.init[0])
        with writer.loops(product.depth) as later_trip:
            tiles = (
                writer.strided(total),
                *(writer.factor(x, product.strides(x)) for x in (product.left, product.right)),
            )
            sides = product.batch, product.rows, product.columns, product.depth
            resume = TRUE if may_be_empty else later_trip
            if product.by_vector:
                self._multiply_by_vector(writer, product, tiles, resume)
            else:
                writer.multiply(product.fold, sides, tiles, resume)

    def _multiply_by_vector(
        self, writer: UnitWriter, product: Contraction, tiles: Sequence[Strided], resume: Expr
    ) -> None:
        fold, dtype, last = product.fold, product.fold.init[0].dtype, product.lane_axis(self.chip.lanes)
        axes = sorted((a for a, size in writer.sizes.items() if size > 1), key=lambda a: a == last)
        total, *factors = (
            dataclasses.replace(tile, strides=tuple(strides.get(a, 0) for a in axes))
            for tile, strides in tiles
        )
        left, right = (arg(k, tile.buffer.dtype).to(dtype) for k, tile in enumerate(factors))
        summed = tuple(d for d, a in enumerate(axes) if a in product.depth)
        lanes = writer.lanes_along(axes[-1], self.chip) if len(axes) - 1 in summed else 1
        shape, add = tuple(writer.extents[a] for a in axes), arg(0, dtype) + arg(1, dtype)
        fields = shape, tuple(factors), (total,), (left * right,), (add,), fold.init, summed, resume, lanes
        writer.body.append(isa.Reduce(*fields, origin=fold.origin))

    def _store_part(self, writer: UnitWriter, total: Tile, parts: int) -> None:
        shape, results = self.result_shape, math.prod(self.result_shape)
        totals = Buffer("out0", isa.Space.GLOBAL, total.buffer.dtype, parts * results)
        writer.params = (*self.params[: len(self.params) - len(self.fusion.writes)], totals)
        far = writer.far_tile(totals, ops.own_offset(shape))
        far = dataclasses.replace(far, offset=far.offset + counter("part", parts) * results)
        writer.body += [isa.Dma(writer.shape(writer.spans.outer), far, total), isa.Fence()]

    # Ragged products

    def _group_bounds(self, writer: UnitWriter, ragged: Ragged) -> list[Expr]:
        """The registers that hold where the current group starts and ends."""
        typical, group = self.fusion.folds[0].typical, writer.starts[ragged.group.axis]
        assert typical
        length, limits = self.fusion.extents[ragged.axis], []
        writer.fetch([ragged.start, ragged.end])
        for number, (name, bound) in enumerate([("start", ragged.start), ("end", ragged.end)]):
            loaded, limit = var(f"{name}.given", bound.dtype), var(name, INDEX, 0, length)
            assumed = _entry(typical.bounds, group + number), EVEN_GROUPS * typical.is_guess
            writer.body.append(isa.Load(loaded, Tile(writer.compute([bound])[0].buffer)))
            writer.body.append(isa.Assign(limit, clamp(loaded.to(INDEX), 0, length), assumed))
            limits.append(limit)
        return limits

    def _cover(self, writer: UnitWriter, a: int, start: Expr, stop: Expr) -> None:
        """Has the loop along that axis cover these positions."""
        size = writer.sizes[a]
        writer.counters[a] = counter(f"t{a}", max(writer.tiles[a], 2))
        writer.ranges[a] = ZERO, clamp((stop - start + size - 1) // size, 0, writer.tiles[a])
        writer.starts[a] = start + writer.counters[a] * size
        writer.extents[a] = clamp(stop - writer.starts[a], 1, size)

    def _write_ragged_rows(self, writer: UnitWriter, product: Contraction, total: Tile, parts: int) -> None:
        """Rows that are in no group are zero. The first and the last group write those beside them."""
        ragged, stretch = product.ragged, counter("stretch", 3)
        assert ragged
        start, end = self._group_bounds(writer, ragged)
        group, length = writer.starts[ragged.group.axis], self.fusion.extents[ragged.axis]
        edges = select(group.eq(0), 0, start), start, end, select(group.eq(ragged.group.hi), length, end)
        first, last = (
            select(stretch.eq(0), x, select(stretch.eq(1), y, z)) for x, y, z in (edges[:3], edges[1:])
        )
        self._cover(writer, ragged.axis, first, last)
        self._take_part(writer, ragged.axis, parts)
        before, writer.body = writer.body, []
        with writer.loops([ragged.axis]):
            writer.fill(total, product.spans.outer, product.fold.init[0])
            clearing, writer.body = tuple(writer.body), []
            self._multiply(writer, product, total)
            writer.body = [isa.If(stretch.eq(1), tuple(writer.body), clearing)]
            self._finish(writer, total)
        writer.body = [*before, isa.For(stretch, ZERO, const(3), tuple(writer.body))]


def _entry(table: Sequence[int], position: Expr) -> Expr:
    """`table[position]`, for a table that rises. It is short if the table does so evenly, or stops."""
    rising = table.index(table[-1])
    if all(
        x == table[0] + k * (table[-1] - table[0]) // max(rising, 1) for k, x in enumerate(table[:rising])
    ):
        return minimum(position, rising) * (table[-1] - table[0]) // max(rising, 1) + table[0]
    steps = enumerate(itertools.pairwise(table))
    return weighted_sum(((clamp(position - k, 0, 1), high - low) for k, (low, high) in steps), table[0])
