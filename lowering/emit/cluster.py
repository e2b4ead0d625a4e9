"""The emitter for everything regular that runs on the cores: loops, gathers, reductions, scans, scatters.

It starts from a plain tiling, which has long rows and so is also quick to simulate. If that is priced well
above the floor, it searches tile sizes, cooperative reductions, halos, shared copies and the vectors' axis.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xpujax.lowering.emit.cluster_amounts import TileAmounts, TilePrice
from xpujax.lowering.emit.cluster_body import ClusterTiling, write_body
from xpujax.lowering.emit.cluster_sizes import TileGrower, candidates
from xpujax.lowering.emit.cooperative import group_sizes, split_axis
from xpujax.lowering.emit.double_buffer import double_buffered
from xpujax.lowering.emit.halos import Halo, find_halos
from xpujax.lowering.emit.levels import Levels
from xpujax.lowering.emit.shared_memory import reused_inputs
from xpujax.lowering.emit.spans import Spans, unit_stride_axis
from xpujax.lowering.emit.tiles import footprint
from xpujax.lowering.ir import ops
from xpujax.runtime.cost.roofline import Totals, roofline_seconds
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array, chip_bytes
from xpujax.runtime.ir.expr import Expr
from xpujax.runtime.ir.isa import Buffer
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip

WORTHWHILE = 1.1  # a more intricate kernel has to be this many times as fast
_RETILING = 1.05  # the same for one that differs only in its tile
_SHORT_AXIS = 4


class _Choice(NamedTuple):
    tiling: ClusterTiling
    price: TilePrice


class FusionPrice(NamedTuple):
    """A quick estimate of a fusion on the cores."""

    seconds: float
    score: float  # the same, plus a penalty if it is slow to simulate
    floor: float  # if all cores could share the work
    tiles: int  # of the outer axes


def emit_cluster(fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> tuple[isa.Kernel, str]:
    """The kernel, and the reason for its tile size."""
    planner = _planner(fusion, tuple(params), chip)
    kernel, room = planner.kernel(), chip.local.capacity
    # The search sees the buffers of a typical tile. A rare one needs more, so search again in less room.
    while (needed := kernel.footprint(isa.Space.LOCAL)) > chip.local.capacity and planner.is_searched:
        room = room * chip.local.capacity // needed
        smaller = dataclasses.replace(chip, local=dataclasses.replace(chip.local, capacity=room))
        planner = _planner(fusion, tuple(params), smaller)
        kernel = planner.kernel()
    kernel = double_buffered(kernel, chip) if planner.best.price.is_doubled else kernel
    return kernel, _reason(planner, kernel, chip)


def price_on_cores(fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> FusionPrice:
    planner = _planner(fusion, tuple(params), chip)
    tiling, price = planner.best
    tiles = math.prod(-(-fusion.extents[a] // tiling.sizes[a]) for a in planner.spans.outer)
    return FusionPrice(float(price.seconds), float(price.score), planner.floor, tiles)


def floor_on_cores(fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> float:
    """The seconds that it takes to move its elements once, which is known without planning it."""
    spans, moved = Spans(fusion), collections.Counter[Buffer]()
    accesses = [(params[load.position], load.args[0]) for load in find(fusion.roots, "load")]
    accesses += zip(
        params[len(params) - len(fusion.writes) :], [x.offset for x in fusion.writes], strict=True
    )
    for far, offset in accesses:
        moved[far] = max(moved[far], min(spans.volume(spans(offset)), far.size))
    nbytes = sum(chip_bytes(far.dtype, elements) for far, elements in moved.items())
    return float(roofline_seconds(Totals(global_bytes=nbytes, serial_transfers=0), chip))


def _reason(planner: _Planner, kernel: isa.Kernel, chip: Chip) -> str:
    tiling = planner.best.tiling
    tile = "x".join(str(tiling.sizes[a]) for a in sorted(tiling.sizes)) or "1"
    cores = kernel.clusters * kernel.cores
    used = f"{kernel.footprint(isa.Space.LOCAL):,} of {chip.local.capacity:,} bytes of local memory"
    notes = [f"tiles of {tile} over {list(planner.extents)} take {used}, on {cores} cores"]
    if tiling.group_size > 1:
        notes.append(f"{tiling.group_size} cores share each row, and meet after each pass")
    if tiling.resident:
        notes.append("a whole row fits in local memory, so it is read once")
    elif planner.levels.count > 1:
        notes.append(
            f"a row does not fit in local memory, so each of {planner.levels.count} passes fetches it"
        )
    if tiling.halos:
        notes.append("strided and overlapping reads are fetched as whole boxes")
    if tiling.in_shared:
        names = " and ".join(far.name for far in tiling.in_shared)
        notes.append(f"shared memory holds {names}, which would be read again")
    return "; ".join(notes)


class _Planner:
    def __init__(self, fusion: ops.Fusion, params: Sequence[Buffer], chip: Chip) -> None:
        self.fusion, self.params, self.chip = fusion, params, chip
        self.spans = Spans(fusion)
        self.levels = Levels(self.spans)
        self.extents, self.inner = fusion.extents, fusion.inner
        self.reused_inputs = reused_inputs(self.spans, params, chip)
        kinds = {fold.kind for fold in fusion.folds}
        self.vectors = set(self.spans.outer if fusion.serial or "ordered" in kinds else self.spans.all)
        self.vectors -= set(self.inner[:-1] if "scan" in kinds else ()) | ({0} if fusion.last_part else set())
        self.vector, self.across = self._vector_axes()
        self.samples: dict[tuple[int | None, bool, bool], TileAmounts] = {}
        self.floor = self._sample(self.vector, {}, whole_rows=True).floor()
        self.best = plain = self._plain()
        self.holds_rows = plain.tiling.resident
        for choice in self._searched():
            tiling = choice.tiling
            margin = WORTHWHILE if tiling.halos or tiling.in_shared or tiling.group_size > 1 else _RETILING
            if choice.price.score < min(plain.price.score / margin, self.best.price.score):
                self.best = choice
        self.is_searched = self.best is not plain

    def kernel(self) -> isa.Kernel:
        writer = write_body(self.spans, self.levels, self.params, self.best.tiling, self.chip)
        return writer.kernel(isa.Engine.CLUSTER, self.chip.clusters, self.chip.cores)

    def _vector_axes(self) -> tuple[int | None, int | None]:
        """The axis along which most bytes are contiguous, and the runner-up if it needs a transpose."""
        fusion = self.fusion
        accesses = [(w.offset, 1.01 * w.value.dtype.itemsize) for w in fusion.writes]
        accesses += [(load.args[0], load.dtype.itemsize) for load in find(fusion.roots, "load")]
        contiguous: collections.Counter[int] = collections.Counter()
        for offset, itemsize in accesses:
            if (a := unit_stride_axis(offset)) is not None:
                contiguous[a] += round(itemsize * self.spans.volume(self.spans(offset)))
        long_enough = self.vectors - self._too_short(self.vectors)
        vector = max(long_enough, key=lambda a: (contiguous[a] * min(self.extents[a], 16), a), default=None)
        crossing = [
            a
            for offset, _ in accesses
            if (a := unit_stride_axis(offset)) not in (None, vector) and vector in self.spans(offset)
        ]
        return vector, next((a for a in crossing if a in self.vectors), None)

    def _too_short(self, axes: set[int]) -> set[int]:
        """The axes that would leave most lanes idle, where a long axis can do better."""
        if all(self.extents[a] < 16 for a in axes):
            return set()
        short = {a for a in axes if self.extents[a] <= _SHORT_AXIS}
        if self.spans.volume(frozenset(short)) <= _SHORT_AXIS:
            return short
        # In a batch of small matrices, the long axis has so large a stride that three lanes beat it.
        return {a for a in short if a in self.inner or self.extents[a] < 3}

    def _order(self, vector: int | None) -> list[int]:
        return sorted(self.spans.all, key=lambda a: (a == vector, a))

    def _sample(self, vector: int | None, halos: Mapping[Expr, Halo], whole_rows: bool) -> TileAmounts:
        """The kernel's amounts. Tiles with the same loops have the same buffers, so one sample serves all."""
        whole_rows = whole_rows and bool(self.fusion.folds)
        if (key := (vector, bool(halos), whole_rows)) not in self.samples:
            sizes = {a: self.extents[a] if whole_rows and a in self.inner else 2 for a in self._order(vector)}
            writer = write_body(
                self.spans, self.levels, self.params, ClusterTiling(sizes, whole_rows, halos), self.chip
            )
            self.samples[key] = TileAmounts(writer, self.chip)
        return self.samples[key]

    def _plain(self) -> _Choice:
        """The tile with the longest rows. They stay in local memory if at least a vector of them fits."""
        least = {a: self.extents[a] if a in self.inner else 1 for a in self._order(self.vector)}
        if self.vector is not None:
            least[self.vector] = max(least[self.vector], min(self.chip.lanes, self.extents[self.vector]))
        sample = self._sample(self.vector, {}, whole_rows=True)
        needs = sample.needs
        resident = self.levels.count > 1 and footprint(needs, least) <= self.chip.local.capacity
        if not resident:
            least, sample = dict.fromkeys(least, 1), self._sample(self.vector, {}, whole_rows=False)
            needs = max(sample.needs, needs, key=len) if self.levels.count == 1 else sample.needs
        sizes = TileGrower(self.spans, needs, least, self.vector, self.across, self.chip).grown()
        plain = _Choice(ClusterTiling(sizes, resident), sample.price(sizes))
        if self.reused_inputs and plain.price.seconds > WORTHWHILE * self.floor:
            price = sample.price(sizes, 1, self.reused_inputs)
            if price.seconds * WORTHWHILE < plain.price.seconds:
                return _Choice(ClusterTiling(sizes, resident, in_shared=self.reused_inputs), price)
        return plain

    def _searched(self) -> Iterator[_Choice]:
        """The best tilings for up to three vector axes. Stops once the best so far is near the floor."""
        found = None
        is_gather = any(dma.is_indexed for dma in self._sample(self.vector, {}, True).dmas.values())
        longest = sorted(self.vectors - {self.vector}, key=self.extents.__getitem__, reverse=True)
        for vector in (self.vector, *longest[:2]):
            best = self.best.price
            if best.seconds <= WORTHWHILE * self.floor:
                return
            if found is None:
                found = find_halos(self.spans, self.params, self.chip)
            elif not is_gather and (best.seconds - best.arithmetic) * WORTHWHILE >= best.seconds:
                return  # another axis would only fill the vectors better
            for halos in ({}, found) if found else ({},):
                yield from self._best_tiles(vector, halos)

    def _best_tiles(self, vector: int | None, halos: Mapping[Expr, Halo]) -> Iterator[_Choice]:
        """The best without copies in shared memory, and with them."""
        # Rows that one core can hold are never better streamed, and a streamed pass repeats all before it.
        streamed, whole = (self._sample(vector, halos, whole_rows) for whole_rows in (self.holds_rows, True))
        sizes = candidates(self.spans, self._order(vector), [streamed, whole], self.chip)
        if not sizes or not len(sizes[0]):
            return
        sizes, group_size = self._with_groups(sizes)
        is_whole = np.prod([np.ceil(self.extents[a] / sizes[a]) for a in self.inner], axis=0) == group_size
        parts = [(whole, is_whole)] + [(streamed, ~is_whole)] * (not self.holds_rows)
        for in_shared in ((), self.reused_inputs) if self.reused_inputs else ((),):
            prices = np.full((len(TilePrice._fields), len(group_size)), np.inf)
            for sample, rows in parts:
                if rows.any():
                    own = {a: each[rows] for a, each in sizes.items()}
                    prices[:, rows] = sample.price(own, group_size[rows], in_shared)
            at = np.argmin(TilePrice(*prices).score)
            tile, resident = (
                {a: int(x[at]) for a, x in sizes.items()},
                self.levels.count > 1 and bool(is_whole[at]),
            )
            yield _Choice(
                ClusterTiling(tile, resident, halos, in_shared, int(group_size[at])),
                TilePrice(*prices[:, at]),
            )

    def _with_groups(self, sizes: Mapping[int, Array]) -> tuple[dict[int, Array], Array]:
        """Each tile, once for each number of cores that could share its row and all have work."""
        group_size = np.array(group_sizes(self.fusion, self.chip))[:, None] * np.ones(len(sizes[0]))
        if (cut := split_axis(self.fusion)) is not None:
            tiles = np.ceil(self.extents[cut] / sizes[cut])
            group_size = np.ceil(tiles / np.ceil(tiles / group_size))
        is_new = np.diff(group_size, axis=0, prepend=0) != 0
        tile = np.nonzero(is_new)[1]
        return {a: each[tile] for a, each in sizes.items()}, group_size[is_new]


_planner = functools.lru_cache(1024)(_Planner)
