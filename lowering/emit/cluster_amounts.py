"""What a kernel on the cores moves and computes, as a function of its tile size.

The kernel is written once, for a sample tile. Its instructions then give the amounts for thousands of
candidate tiles at once, as arrays, and `runtime/cost/quick.py` turns those into seconds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xpujax.lowering.emit.cooperative import split_axis
from xpujax.lowering.emit.halos import Edge
from xpujax.lowering.emit.tiles import TileWriter, footprint, length_of
from xpujax.runtime.cost.amounts import burst_bytes, cycles_by_lanes, row_cycles, run_length
from xpujax.runtime.cost.clocks import Seconds
from xpujax.runtime.cost.quick import Computation, TiledKernel, Transfer, quick_estimate
from xpujax.runtime.cost.rates import GLOBAL, SHARED, Amount
from xpujax.runtime.cost.roofline import Totals, roofline_seconds
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import ONE
from xpujax.runtime.ir.isa import Buffer, Space
from xpujax.runtime.machine.chip import Chip

Side = int | Edge  # a dimension of a buffer: one of the fusion's axes, or an edge of a halo
Sizes = Mapping[int, Amount]  # of a tile, by axis

# The simulator's own overheads, each as the number of elements that the host could process in that time.
_PER_CALL, _PER_STEP, _PER_RUN, _PER_ROW = 30_000, 32, 64, 8
_HOST_WEIGHT = 0.2  # the most chip time, as a share, that is given up for a tile that is quicker to simulate
_DOUBLING_GAIN = 0.05  # the least share of the time that double buffering has to save


class _Dma(NamedTuple):
    far: Buffer
    sides: Sequence[Side]
    strides: Sequence[tuple[int, Side]]  # rising; those that an index tile moves along are left out
    is_inner: bool  # whether it runs for each tile of the inner axes
    is_load: bool
    is_indexed: bool
    pieces: int = 1  # a padded row comes in several transfers


class _VectorStep(NamedTuple):
    sides: Sequence[Side]  # vectors lie along the last that is longer than 1
    mapping: Mapping[int, float]  # cycles for a vector, by its lanes
    combining: Mapping[int, float]  # the same for a fold's combiner
    operands: Sequence[tuple[Sequence[Side], int]]  # each with its elements' size
    is_inner: bool


class _Runs(NamedTuple):
    """How often an instruction runs."""

    busiest: Amount  # on the busiest core
    total: Amount


class TilePrice(NamedTuple):
    """Each field has an entry for each candidate."""

    score: Seconds  # the seconds, plus a penalty if it is slow to simulate; infinite if it does not fit
    seconds: Seconds
    arithmetic: Seconds  # the part of them for which the busiest core computes
    is_doubled: Amount  # whether they assume double buffering


class TileAmounts:
    """`writer` holds the kernel for a sample tile that is longer than 1 along every axis."""

    def __init__(self, writer: TileWriter, chip: Chip) -> None:
        self.chip, self.fusion, self.spans = chip, writer.fusion, writer.spans
        self.extents = dict(enumerate(self.fusion.extents))
        self.dmas: dict[Buffer, _Dma] = {}  # by the buffer in local memory
        self.steps: list[_VectorStep] = []
        self.totals: list[list[int]] = []  # for each fold instruction, the sizes of its totals' elements
        for step in isa.walk(writer.body):
            if isinstance(step, isa.Dma):
                self._add_dma(writer, step)
            elif isinstance(step, isa.Map | isa.Reduce):
                self._add_step(writer, step)
        reused = writer.storage()
        self.needs = [(box, x.dtype.itemsize) for x, box in writer.buffers.items() if x not in reused]
        staged = {
            reused[x].reuses if x in reused else x.name: (tuple(each.sides), x.dtype.itemsize)
            for x, each in self.dmas.items()
            if x.space is Space.LOCAL and not each.is_indexed
        }
        self.second_copies = list(staged.values())
        self.touched: dict[Buffer, int] = {}  # the bytes of each parameter that are read or written
        for each in self.dmas.values():
            nbytes = _volume(each.sides, self.extents) * each.far.dtype.itemsize
            self.touched[each.far] = min(self.touched.get(each.far, 0) + nbytes, each.far.nbytes)

    def _is_inner(self, sides: Iterable[Side]) -> bool:
        axes = (a for side in sides for a in ([side] if isinstance(side, int) else dict(side.weights)))
        return not self.spans.outer.issuperset(axes)

    def _add_dma(self, writer: TileWriter, step: isa.Dma) -> None:
        is_load = step.target.buffer.space is Space.LOCAL
        far, near = (step.source, step.target) if is_load else (step.target, step.source)
        every: Sequence[Side] = (
            writer.edges.get(near.buffer, writer.dimensions) if is_load else writer.dimensions
        )
        indexed = far.index.strides if far.index else (0,) * len(every)
        moves = list(zip(every, far.strides, indexed, strict=True))
        sides = [side for side, stride, index in moves if stride or index]
        strides = sorted(((abs(s), side) for side, s, index in moves if s and not index), key=lambda x: x[0])
        # The piece that moves along most sides stands for all.
        key = far.buffer if near.buffer in self.dmas and not is_load else near.buffer
        dma = _Dma(far.buffer, sides, strides, self._is_inner(sides), is_load, bool(far.index))
        if other := self.dmas.get(key):
            dma = max(other, dma, key=lambda each: len(each.sides))._replace(pieces=other.pieces + 1)
        self.dmas[key] = dma

    def _add_step(self, writer: TileWriter, step: isa.Map | isa.Reduce) -> None:
        every: Sequence[Side] = writer.edges.get(step.writes[0].buffer, writer.dimensions)
        sides = [side for side, extent in zip(every, step.shape, strict=True) if extent is not ONE]
        operands = [
            (list(itertools.compress(every, tile.strides)), tile.buffer.dtype.itemsize)
            for tile in step.inputs + step.writes
        ]
        mapping, combining = cycles_by_lanes(step, self.chip)
        self.steps.append(_VectorStep(sides, mapping, combining, operands, self._is_inner(sides)))
        if isinstance(step, isa.Reduce):
            self.totals.append([total.buffer.dtype.itemsize for total in step.totals])

    def floor(self) -> float:
        """The seconds that no tile could beat: everything moves once, and all cores use full vectors."""
        nbytes = sum(self.touched.values())
        cycles = sum(
            _volume(step.sides, self.extents) * each / lanes
            for step in self.steps
            for lanes, each in (*step.mapping.items(), *step.combining.items())
        )
        streaming = Totals(global_bytes=nbytes, vector_cycles=cycles, serial_transfers=0)
        computing = Totals(vector_cycles=cycles, serial_transfers=len(self.touched))
        return float(max(roofline_seconds(streaming, self.chip), roofline_seconds(computing, self.chip)))

    def price(self, sizes: Sizes, group_size: Amount = 1, in_shared: Sequence[Buffer] = ()) -> TilePrice:
        """`group_size` cores share each row, and the inputs `in_shared` are copied to shared memory."""
        kernel, host_overhead = self._kernel(sizes, group_size, in_shared)
        single, double, arithmetic = quick_estimate(kernel, self.chip)
        local, shared = self._footprints(sizes, group_size, in_shared)
        has_room = local + footprint(self.second_copies, sizes) <= self.chip.local.capacity
        is_doubled = has_room & (double < single * (1 - _DOUBLING_GAIN))
        seconds = np.where(is_doubled, double, single)
        wasted = host_overhead / (host_overhead + self.spans.volume(self.spans.all) + _PER_CALL)
        fits = (local <= self.chip.local.capacity) & (shared <= self.chip.shared.capacity)
        score = np.where(fits, seconds * (1 + _HOST_WEIGHT * wasted), np.inf)
        return TilePrice(*np.broadcast_arrays(score, seconds, arithmetic, is_doubled))

    def _footprints(
        self, sizes: Sizes, group_size: Amount, in_shared: Sequence[Buffer]
    ) -> tuple[Amount, Amount]:
        """The bytes of local memory and of shared memory."""
        partials = (group_size > 1) * _volume(self.spans.outer, sizes) * sum(map(sum, self.totals))
        local = footprint(self.needs, sizes) + (group_size + 1) * partials
        return local, sum(far.nbytes for far in in_shared) + self.chip.cores * partials

    def _kernel(
        self, sizes: Sizes, group_size: Amount, in_shared: Sequence[Buffer]
    ) -> tuple[TiledKernel, Amount]:
        """The kernel's amounts, and the simulator's overhead for it."""
        tiles = {a: np.ceil(extent / sizes[a]) for a, extent in self.extents.items()}
        mean = {a: extent / tiles[a] for a, extent in self.extents.items()}
        outer, inner = self._runs(tiles, group_size)
        clusters = np.minimum(outer.total / group_size, self.chip.clusters)
        transfers = [Transfer(GLOBAL, 0, far.nbytes, 1, clusters, True, False) for far in in_shared]
        computations, host = [], 0
        for dma in self.dmas.values():
            runs, elements = inner if dma.is_inner else outer, _volume(dma.sides, mean)
            nbytes = elements * dma.far.dtype.itemsize
            if dma.far in in_shared:
                transfers.append(Transfer(SHARED, nbytes, nbytes, *runs, True, not dma.is_indexed))
                continue
            run = run_length((stride, length_of(side, sizes)) for stride, side in dma.strides)
            delivered = burst_bytes(elements, run, dma.far, self.chip)
            transfers.append(Transfer(GLOBAL, nbytes, delivered, *runs, dma.is_load, not dma.is_indexed))
            transfers += [Transfer(GLOBAL, 0, 0, *runs, True, not dma.is_indexed)] * (dma.pieces - 1)
            host = host + runs.total * elements / run * _PER_RUN
        for step in self.steps:
            runs, (cycles, rows) = inner if step.is_inner else outer, self._cycles(step, sizes)
            nbytes = sum(_volume(sides, sizes) * itemsize for sides, itemsize in step.operands)
            computations.append(Computation(runs.busiest, cycles, nbytes))
            host = host + runs.total * (_PER_STEP + rows * _PER_ROW)
        barriers: Amount = int(bool(in_shared))
        if np.any(group_size > 1):
            exchanges = _Runs(*((group_size > 1) * each for each in outer))
            row = _volume(self.spans.outer, sizes)
            parts = list(self._exchange(row, group_size, exchanges))
            transfers += [x for x in parts if isinstance(x, Transfer)]
            computations += [x for x in parts if isinstance(x, Computation)]
            barriers = barriers + exchanges.busiest * len(self.totals)
            host = host + exchanges.total * len(self.totals) * (4 * _PER_STEP + group_size * row)
        kernel = TiledKernel(
            engine=isa.Engine.CLUSTER,
            transfers=transfers,
            computations=computations,
            workers=np.minimum(
                outer.total, self.chip.clusters * (self.chip.cores // group_size) * group_size
            ),
            working_set=sum(self.touched.values()),
            clusters=clusters,
            barriers=barriers,
        )
        return kernel, host

    def _runs(self, tiles: Sizes, group_size: Amount) -> tuple[_Runs, _Runs]:
        """For an instruction outside the loops over the inner axes, and for one inside them."""
        chip, split = self.chip, split_axis(self.fusion)
        outer, inner = (math.prod(tiles[a] for a in axes) for axes in (self.spans.outer, self.fusion.inner))
        own = inner if split is None else inner / tiles[split] * np.ceil(tiles[split] / group_size)
        rounds = np.ceil(outer / (chip.clusters * (chip.cores // group_size)))
        return _Runs(rounds, outer * group_size), _Runs(rounds * own, outer * inner)

    def _exchange(self, row: Amount, group_size: Amount, runs: _Runs) -> Iterator[Transfer | Computation]:
        """Each core publishes its `row` partial totals of each fold, then fetches and folds its group's."""
        lanes = self.chip.lanes
        for itemsize in itertools.chain(*self.totals):
            own = row * itemsize
            yield Transfer(SHARED, own, own, (row > 1) * runs.busiest, (row > 1) * runs.total, False, False)
            yield Transfer(SHARED, group_size * own, group_size * own, *runs, True, False, after_barrier=True)
            yield Computation(runs.busiest, group_size * np.where(row > 1, np.ceil(row / lanes), 1 / lanes))

    def _cycles(self, step: _VectorStep, sizes: Sizes) -> tuple[Amount, Amount]:
        """The cycles for one tile, and its number of rows."""
        row: Amount = 1
        is_folded: Amount = False
        for side in step.sides:
            length = length_of(side, sizes)
            row = np.where(length > 1, length, row)
            is_folded = np.where(length > 1, side in self.fusion.inner, is_folded)
        rows, combining = _volume(step.sides, sizes) / row, row_cycles(step.combining, row)
        if step.combining:
            # Along the vector, only the partial totals work side by side, and they are halved at the end.
            kind, lanes, each = self.fusion.folds[0].kind, self.chip.lanes, sum(step.combining.values())
            vectors, halvings = np.ceil(row / lanes), np.ceil(np.log2(np.minimum(row, lanes)))
            along = row if kind == "ordered" else vectors * (1 + halvings * (kind == "scan")) + halvings
            combining = np.where(is_folded, along * each, combining)
        return rows * (row_cycles(step.mapping, row) + combining), rows


def _volume(sides: Iterable[Side], sizes: Sizes) -> Amount:
    return math.prod([length_of(side, sizes) for side in sides])
