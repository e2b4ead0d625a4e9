"""Chooses a product's tile, and into how many parts to cut its depth, by a quick estimate of all choices.

Sizes are arrays here, with one dimension for each choice that there is to make.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xpujax.lowering.emit.contraction import Contraction, strides_of
from xpujax.lowering.emit.halos import Halo
from xpujax.lowering.emit.tiles import footprint
from xpujax.lowering.emit.units import UnitWriter, box
from xpujax.lowering.fusion.stages import arithmetic_in
from xpujax.runtime.cost.amounts import burst_bytes, run_length
from xpujax.runtime.cost.clocks import Seconds
from xpujax.runtime.cost.quick import Computation, TiledKernel, Transfer, quick_estimate
from xpujax.runtime.cost.rates import GLOBAL, Amount
from xpujax.runtime.cost.roofline import Totals, arithmetic_seconds, roofline_seconds
from xpujax.runtime.ir.expr import Expr, is_costly
from xpujax.runtime.ir.isa import Buffer, Engine
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip

# The translator keeps a table entry for each row, column and step of a tile.
_LONGEST_EDGE = 2048
_DEEPEST = 4096
_SHARES = (1, 2, 3, 4, 6, 8, 12, 16, 24)  # about 1.4x apart, and with the factors of usual unit counts
_ARITHMETIC_WEIGHT = 0.1  # hidden arithmetic counts a little, since it shows if the operands land in L3
_AS_GOOD = 1.01  # among tiles this close to the quickest, the host does best with the fewest


class ProductTiling(NamedTuple):
    product: Contraction
    halos: Mapping[Expr, Halo]  # of the windows that are fetched as one box
    sizes: dict[int, int]
    parts: int  # of the depth or, if the rows are ragged, of each group's rows
    seconds: float


def best_tiling(product: Contraction, sample: UnitWriter, chip: Chip) -> ProductTiling:
    """`sample` has written the kernel for some tile, and so knows its buffers."""
    return _TileSearch(product, sample, chip).run()


def _up(amount: Amount, unit: Amount) -> Amount:
    return -(-amount // unit)


class _TileSearch:
    def __init__(self, product: Contraction, sample: UnitWriter, chip: Chip) -> None:
        self.product, self.chip, self.extents = product, chip, product.extents
        self.halos: Mapping[Expr, Halo] = sample.halos
        self.params, self.outputs = sample.params, sample.outputs
        self.needs, self.second_copies = sample.needs(), sample.second_copies()
        edge = chip.matrix_edge
        self.choices = [
            self._boxes(product.batch, chip.lanes if product.by_vector else 1, 1, _DEEPEST),
            self._boxes(product.rows, edge, edge, _LONGEST_EDGE),
            self._boxes(product.columns, edge, edge, _LONGEST_EDGE),
            self._boxes(product.depth, chip.lanes, edge, _DEEPEST),
        ]
        *picks, _ = np.ix_(*(range(len(boxes)) for boxes in self.choices), [0])  # the last is for `parts`
        self.sizes: dict[int, Amount] = dict.fromkeys(product.groups, 1)
        for boxes, pick in zip(self.choices, picks, strict=True):
            self.sizes |= {a: np.array([each[a] for each in boxes], float)[pick] for a in boxes[0]}

    def _boxes(self, axes: Sequence[int], multiple: int, least: int, most: int) -> list[dict[int, int]]:
        """The tiles worth trying for one side, largest first."""
        volume = math.prod(self.extents[a] for a in axes)
        even_shares = {_up(volume, count * multiple) * multiple for count in _SHARES}
        limits = {1 << n for n in range(most.bit_length())} | {
            3 * least << n for n in range(most.bit_length())
        }
        whole_edges = set(range(least, most, least) if multiple == least > 1 else ())
        limits = {n for n in limits | even_shares | whole_edges if n <= most}
        if self.chip.matrix_buffer >= 64 * least**2:  # there is no need to go below a whole edge
            limits = {n for n in limits if n >= min(least, volume)} or {most}
        boxes = [box(self.extents, axes, limit, multiple) for limit in sorted(limits, reverse=True)]
        return list({tuple(each.values()): each for each in boxes}.values())

    def run(self) -> ProductTiling:
        """The depth stays whole at first. That tells which numbers of parts could do better."""
        seconds, arithmetic, steps = self._estimate(np.ones(1, int))
        to_beat = np.min(seconds + _ARITHMETIC_WEIGHT * arithmetic) * _AS_GOOD
        counts = np.unique(np.minimum([*_SHARES, self.chip.matrix_units], self.chip.matrix_units))
        parts = counts[(counts == 1) | (self._least_score(counts) <= to_beat)]
        if len(parts) > 1:
            seconds, arithmetic, steps = self._estimate(parts)
        shape = (*map(len, self.choices), parts.size)
        seconds, arithmetic, steps = (np.broadcast_to(x, shape) for x in (seconds, arithmetic, steps))
        if np.isinf(seconds.min()):
            return ProductTiling(self.product, self.halos, dict.fromkeys(self.sizes, 1), 1, math.inf)
        score = seconds + _ARITHMETIC_WEIGHT * arithmetic
        cost = np.where(score <= score.min() * _AS_GOOD, steps * score, np.inf)
        *picks, part = best = np.unravel_index(cost.argmin(), shape)
        sizes = dict.fromkeys(self.product.groups, 1)
        for boxes, pick in zip(self.choices, picks, strict=True):
            sizes |= boxes[pick]
        return ProductTiling(self.product, self.halos, sizes, int(parts.flat[part]), float(seconds[best]))

    def _least_score(self, parts: Amount) -> Seconds:
        """With the depth in that many parts: all units multiply, and then a launch adds up their totals."""
        product, chip, spans = self.product, self.chip, self.product.spans
        if product.ragged or product.by_vector:
            return 0.0
        work = Totals(matrix_flops=2 * spans.volume(spans.all), operand_type=product.operand_type)
        totals = parts * spans.volume(spans.outer) * product.fold.init[0].dtype.itemsize
        seconds = roofline_seconds(work, chip) + roofline_seconds(Totals(global_bytes=totals), chip)
        return seconds + _ARITHMETIC_WEIGHT * arithmetic_seconds(work, chip)

    def _volume(self, axes: Iterable[int]) -> Amount:
        return math.prod(self.sizes[a] for a in axes)

    def _tiles(self, axes: Iterable[int]) -> Amount:
        return math.prod(_up(self.extents[a], self.sizes[a]) for a in axes)

    def _estimate(self, parts: Amount) -> tuple[Seconds, Seconds, Amount]:
        """The time of the launch, that of its arithmetic, and how many steps all units take together."""
        product, chip = self.product, self.chip
        tiles = self._tiles(product.groups + product.batch + product.rows + product.columns)
        depth = self._tiles(product.depth)
        if product.ragged and product.has_ragged_rows:
            cut = self._tiles([product.ragged.axis])
            shares, run, trips = tiles / cut * parts, _up(cut, parts), depth
        else:
            lengths = [self._tiles([a]) for a in ([product.ragged.axis] if product.ragged else product.depth)]
            cut = np.max(np.broadcast_arrays(1, *lengths), 0)
            shares, run, trips = tiles * parts, 1, depth / cut * _up(cut, parts)
        is_summed = (parts > 1) & (not product.has_ragged_rows)
        rounds = _up(shares, chip.matrix_units) * run
        kernel, summing = self._amounts(tiles, parts, shares, rounds, depth, trips, is_summed)
        single, double, arithmetic = quick_estimate(kernel, chip)
        needed = footprint(self.needs, self.sizes)
        has_room = needed + footprint(self.second_copies, self.sizes) <= chip.matrix_buffer
        seconds = np.where(has_room, double, single) + np.where(is_summed, roofline_seconds(summing, chip), 0)
        is_legal = (needed <= chip.matrix_buffer) & (parts <= cut)
        return np.where(is_legal, seconds, np.inf), arithmetic, tiles * depth

    def _amounts(
        self,
        tiles: Amount,
        parts: Amount,
        shares: Amount,
        rounds: Amount,
        depth: Amount,
        trips: Amount,
        is_summed: Amount,
    ) -> tuple[TiledKernel, Totals]:
        """Those of the product, and of the kernel that adds up its parts if it `is_summed`.

        The result has `tiles` tiles of `depth` steps each, which are dealt out as `shares`. The busiest unit
        takes `rounds` of `trips` steps.
        """
        product, factors = self.product, [self.product.left, self.product.right]
        writes, steps = product.fusion.writes, rounds * trips
        results = [write.value for write in writes]
        transfers = [
            Transfer(GLOBAL, *self._load_bytes(load), steps, tiles * depth, is_load=True)
            for load in find(factors, "load", outermost=True)
        ]
        own_shares = _up(shares, self.chip.matrix_units) if product.ragged else 0
        if product.ragged:  # a group's start and end
            transfers += [Transfer(GLOBAL, 0, 0, own_shares, shares, True, False)] * 2
        # With parts, the epilogue moves to the second kernel, and this one stores its totals instead.
        epilogue = [(self._load_bytes(load), True) for load in find(results, "load", outermost=True)]
        epilogue += [(self._bytes(w.offset, far), False) for w, far in zip(writes, self.outputs, strict=True)]
        own_rounds, own_tiles = rounds * ~is_summed, tiles * ~is_summed
        transfers += [Transfer(GLOBAL, *each, own_rounds, own_tiles, is_load) for each, is_load in epilogue]
        total = self._volume(product.spans.outer) * product.fold.init[0].dtype.itemsize
        transfers.append(Transfer(GLOBAL, total, total, rounds * is_summed, tiles * parts * is_summed, False))
        computations = [
            self._multiplication(steps),
            Computation(steps, self._vector_cycles(factors)),
            Computation(own_rounds, self._vector_cycles(results)),
        ]
        kernel = TiledKernel(
            engine=Engine.MATRIX,
            transfers=transfers,
            computations=computations,
            predictable=1 - np.maximum(own_shares - 1, 0) / steps,
            workers=np.minimum(shares, self.chip.matrix_units),
            working_set=sum(far.nbytes for far in self.params),
        )
        summed = parts * total + sum(delivered for (_, delivered), _ in epilogue)
        return kernel, Totals(global_bytes=tiles * summed)

    def _multiplication(self, steps: Amount) -> Computation:
        product, chip, edge = self.product, self.chip, self.chip.matrix_edge
        if product.by_vector:
            dtype = product.fold.init[0].dtype
            cycles = 2 + sum(x.dtype is not dtype for x in (product.left, product.right))
            lanes, along = chip.vector_bits // dtype.bits, product.lane_axis(chip.lanes)
            row = 1 if along is None else self.sizes[along]
            each_row = _up(row, lanes) * cycles + (lanes.bit_length() - 1) * (along in product.depth)
            return Computation(steps, self._volume(self.sizes) / row * each_row)
        padded = math.prod(_up(self._volume(side), edge) * edge for side in (product.rows, product.columns))
        return Computation(
            steps * self._volume(product.batch),
            matrix_flops=2 * padded * self._volume(product.depth),
            operand_type=product.operand_type,
            scalar_cycles=1,
        )

    def _vector_cycles(self, roots: Sequence[Expr]) -> Amount:
        chip, cycles = self.chip, 0
        for root in roots:
            operations = arithmetic_in(root)
            widths = (max(part.dtype.itemsize for part in (x, *x.args)) for x in operations)
            each = sum(
                width * chip.cycles_of(x.op, is_costly(x))
                for x, width in zip(operations, widths, strict=True)
            )
            cycles = cycles + each * self._volume(self.product.spans(root))
        return cycles / (chip.vector_bits // 8)

    def _load_bytes(self, load: Expr) -> tuple[Amount, Amount]:
        if load not in self.halos:
            return self._bytes(load.args[0], self.params[load.position])
        edges = self.halos[load].edges
        elements = math.prod(edge.length(self.sizes) for edge in edges)
        run = run_length((abs(e.stride), e.length(self.sizes)) for e in reversed(edges) if not e.limits)
        return elements * load.dtype.itemsize, burst_bytes(
            elements, run, self.params[load.position], self.chip
        )

    def _bytes(self, offset: Expr, far: Buffer) -> tuple[Amount, Amount]:
        """Those of one tile: in local memory, and as global memory delivers them."""
        strides = sorted(strides_of(offset).items(), key=lambda pair: pair[1])
        run = run_length((stride, self.sizes[a]) for a, stride in strides)
        elements = self._volume(self.product.spans(offset))
        return elements * far.dtype.itemsize, burst_bytes(elements, run, far, self.chip)
