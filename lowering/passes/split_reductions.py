"""Cuts the rows of a fusion into parts, where it has too few rows to occupy the chip.

Cores can share a row within one launch, but only those of one cluster. To use more, each pass
becomes a kernel that folds the parts and one that folds their totals. A scan first adds up each part, then
scans those totals, and starts each part from the total of all before it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xpujax.lowering.emit.cluster import WORTHWHILE, floor_on_cores, price_on_cores
from xpujax.lowering.emit.levels import Levels
from xpujax.lowering.emit.spans import Spans
from xpujax.lowering.emit.tile import kernel_params
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.build import resized
from xpujax.lowering.ir.graph import Graph, Node, Type, Value
from xpujax.lowering.ir.ops import Fold, Fusion, Write, axes
from xpujax.lowering.ir.rewrite import emit, rewrite
from xpujax.runtime.cost.roofline import EMPTY_LAUNCH, roofline_seconds
from xpujax.runtime.ir.dtypes import INDEX, DType, Shape
from xpujax.runtime.ir.expr import Expr, maximum, node, select
from xpujax.runtime.ir.isa import Buffer
from xpujax.runtime.ir.scalar_ops import Folded
from xpujax.runtime.ir.walk import call, find, substitute_all, transform, with_args
from xpujax.runtime.machine.chip import Chip

_FEWER_PARTS = 4  # the ratio between the numbers of parts that are tried


class _Launch(NamedTuple):
    """Values are numbered: the whole fusion's inputs, its outputs, and then what its launches pass on."""

    fusion: Fusion
    inputs: list[int]
    outputs: list[int]


def split_reductions(graph: Graph, chip: Chip) -> Graph:
    def split(whole: Node) -> Sequence[Value] | None:
        fusion = whole.op
        if not isinstance(fusion, Fusion) or not _is_splittable(fusion):
            return None
        found = _fastest(fusion, tuple(x.type for x in (*whole.inputs, *whole.outputs)), chip)
        if found is None:
            return None
        values = dict(enumerate(whole.inputs))
        for part, inputs, outputs in found.launches:
            part = dataclasses.replace(part, sources=fusion.sources, notes=(*fusion.notes, found.note))
            made = emit(part, [values[k] for k in inputs], [found.types[k] for k in outputs])
            values.update(zip(outputs, made, strict=True))
        return [values[len(whole.inputs) + k] for k in range(len(whole.outputs))]

    return rewrite(graph, split)


def _is_splittable(fusion: Fusion) -> bool:
    kinds = [fold.kind for fold in fusion.folds]
    return bool(fusion.inner) and (kinds == ["scan"] or set(kinds) == {"reduce"})


def _cut(fusion: Fusion) -> int:
    is_scan = fusion.folds[0].kind == "scan"
    return fusion.inner[0] if is_scan else max(fusion.inner, key=fusion.extents.__getitem__)


def _keeps_order(fusion: Fusion) -> bool:
    """Whether it is a scan whose combiner may not commute."""
    fold = fusion.folds[0]
    return fold.kind == "scan" and ops.identity(fold.combine, fold.init[0].dtype) is None


def _params(fusion: Fusion, inputs: Sequence[Type], outputs: Sequence[Type]) -> tuple[Buffer, ...]:
    read = inputs[: len(inputs) - sum(write.partial for write in fusion.writes)]
    return kernel_params(*([Value(*type_) for type_ in side] for side in (read, outputs)))


@functools.lru_cache(1024)
def _fastest(fusion: Fusion, types: tuple[Type, ...], chip: Chip) -> _Split | None:
    """Tries fewer and fewer parts, for as long as that is faster. None if the whole is about as fast."""
    params = _params(fusion, types[: -len(fusion.writes)], types[-len(fusion.writes) :])
    whole = price_on_cores(fusion, params, chip)
    cores, length = chip.clusters * chip.cores, fusion.extents[_cut(fusion)]
    # Each pass that folds takes a launch more.
    more_launches = len(set(Levels(Spans(fusion)).of_folds))
    unbeatable = WORTHWHILE * (whole.floor + more_launches * roofline_seconds(EMPTY_LAUNCH, chip))
    if whole.score <= unbeatable or whole.tiles >= 2 * cores:
        return None
    # A fold that keeps its order has its vectors across the parts.
    parts, best, least = min(cores * (chip.lanes if _keeps_order(fusion) else 1), length // 2), None, math.inf
    while parts > 1:
        share = -(-length // parts)
        multiple = chip.lanes if share > 4 * chip.lanes else 1
        split = _Split(fusion, types, -(-share // multiple) * multiple)
        parts //= _FEWER_PARTS
        if split.floor(chip) >= whole.score:
            continue
        score = split.score(chip)
        if score > least * WORTHWHILE:
            break
        best, least = (split, score) if score < least else (best, least)
        if least <= unbeatable:
            break
    return best if least < whole.score else None


class _Split:
    """The launches that compute a fusion with one of its inner axes cut into parts of `share` elements."""

    def __init__(self, fusion: Fusion, types: Sequence[Type], share: int) -> None:
        self.fusion, self.types, self.share = fusion, list(types), share
        self.first_output = len(types) - len(fusion.writes)
        updates = [k for k, write in enumerate(fusion.writes) if write.partial]
        self.bases = dict(
            zip(updates, range(self.first_output - len(updates), self.first_output), strict=True)
        )
        self.cut = _cut(fusion)
        self.parts = -(-fusion.extents[self.cut] // share)
        self.rows = fusion.extents[: len(fusion.extents) - len(fusion.inner)]
        self.row = ops.own_offset(self.rows)
        self.known: dict[Expr, Expr] = {}  # the results of folds, as loads
        self.launches: list[_Launch] = []
        self.note = "fusion", f"too few rows to occupy the cores, so each is cut into {self.parts} parts"
        if fusion.folds[0].kind == "scan":
            self._scan(fusion.folds[0])
        else:
            self._reduce(Levels(Spans(fusion)))

    def floor(self, chip: Chip) -> float:
        return sum(floor_on_cores(fusion, params, chip) for fusion, params in self._kernels())

    def score(self, chip: Chip) -> float:
        return sum(price_on_cores(fusion, params, chip).score for fusion, params in self._kernels())

    def _kernels(self) -> Iterator[tuple[Fusion, tuple[Buffer, ...]]]:
        for fusion, *sides in self.launches:
            yield fusion, _params(fusion, *([self.types[k] for k in side] for side in sides))

    def _reduce(self, levels: Levels) -> None:
        fusion, writes = self.fusion, self._writes
        row_writes = writes(levels.row_writes)
        for level in range(levels.count):
            folds = {k: fusion.folds[k] for k in levels.folds(level)}
            if not folds:
                self._launch(fusion.extents, (), {}, writes(levels.writes(level)))
                continue
            partials = self._fold_parts(folds, writes(levels.writes(level)), self.parts)
            later = [x for after in range(level + 1, levels.count) for x in levels.roots(after)]
            is_last = not any(map(levels.folds, range(level + 1, levels.count)))
            later += [] if is_last else [write.value for write in row_writes.values()]
            kept = {x: self._new_value(x.dtype, self.rows) for x in find(later, "folded") if x in partials}
            totals = {number: Write(self.row, x) for x, number in kept.items()}
            self._fold_totals(folds, partials, self.parts, totals | (row_writes if is_last else {}))
            self.known |= {x: _load(x.dtype, self.row, number) for x, number in kept.items()}

    def _scan(self, scan: Fold) -> None:
        """The last part's total is never needed."""
        before, count = self.parts - 1, math.prod(self.rows)
        adding = dataclasses.replace(scan, kind="ordered" if _keeps_order(self.fusion) else "reduce")
        running = self._fold_parts({0: adding}, {}, before)
        if before > 1:
            partials, running = running, {x: self._new_value(x.dtype, (before, *self.rows)) for x in running}
            place = axes((*self.rows, before))[-1] * count + self.row
            self._fold_totals({0: scan}, partials, before, {k: Write(place, x) for x, k in running.items()})
        extents, moved = self._in_parts(self.parts)
        part, *position = axes(extents)
        place = maximum(part - 1, 0) * count + substitute_all([self.row], moved)[0]
        values = substitute_all(scan.values, moved)
        carried = call(
            scan.combine, [*(_load(x.dtype, place, k) for x, k in running.items()), *values], scan.origin
        )
        is_first = sum((position[a] for a in self.fusion.inner), (part < 1).to(INDEX)).eq(0)
        started = tuple(select(is_first, *pair) for pair in zip(carried, values, strict=True))
        writes = _moved(self._writes(range(len(self.fusion.writes))), moved)
        self._launch_parts(extents, {0: dataclasses.replace(scan, values=started)}, writes)

    def _writes(self, positions: Iterable[int]) -> dict[int, Write]:
        return {self.first_output + k: self.fusion.writes[k] for k in positions}

    def _new_value(self, dtype: DType, shape: Shape) -> int:
        self.types.append((dtype, shape))
        return len(self.types) - 1

    def _in_parts(self, parts: int) -> tuple[Shape, dict[Expr, Expr]]:
        """Axes with the parts in front, if there are several, and the fusion's own in terms of them."""
        extents = resized(self.fusion.extents, self.cut, self.share)
        if parts == 1:
            return extents, dict(zip(axes(self.fusion.extents), axes(extents), strict=True))
        part, *position = axes((parts, *extents))
        position[self.cut] += part * self.share
        return (parts, *extents), dict(zip(axes(self.fusion.extents), position, strict=True))

    def _fold_parts(self, folds: Mapping[int, Fold], writes: dict[int, Write], parts: int) -> dict[Expr, int]:
        """Gives the value that holds each result, for each of the first `parts`."""
        extents, moved = self._in_parts(parts)
        moved |= zip(self.known, substitute_all(list(self.known.values()), moved), strict=True)
        outer = extents[: len(extents) - len(self.fusion.inner)]
        partials = {
            x: self._new_value(x.dtype, outer) for k, fold in folds.items() for x in _results(k, fold)
        }
        folds = {
            k: dataclasses.replace(fold, values=substitute_all(fold.values, moved))
            for k, fold in folds.items()
        }
        totals = {number: Write(ops.own_offset(outer), x) for x, number in partials.items()}
        self._launch_parts(extents, folds, _moved(writes, moved) | totals)
        return partials

    def _launch_parts(self, extents: Shape, folds: Mapping[int, Fold], writes: dict[int, Write]) -> None:
        inner, rest = len(self.fusion.inner), self.fusion.extents[self.cut] % self.share
        has_last = len(extents) > len(self.fusion.extents) and extents[0] == self.parts
        last_part = (self.cut + 1, rest) if rest and has_last else None
        self._launch(extents, range(len(extents) - inner, len(extents)), folds, writes, last_part)

    def _fold_totals(
        self, folds: Mapping[int, Fold], partials: Mapping[Expr, int], parts: int, writes: dict[int, Write]
    ) -> None:
        extents = (*self.rows, parts)
        place = axes(extents)[-1] * math.prod(self.rows) + self.row
        over_parts = {
            k: dataclasses.replace(
                fold, values=tuple(_load(x.dtype, place, partials[x]) for x in _results(k, fold))
            )
            for k, fold in folds.items()
        }
        if writes:
            self._launch(extents, [len(self.rows)], over_parts, writes)

    def _launch(
        self,
        extents: Shape,
        inner: Iterable[int],
        folds: Mapping[int, Fold],
        writes: Mapping[int, Write],
        last_part: tuple[int, int] | None = None,
    ) -> None:
        """Numbers its folds and its inputs from 0. The results of earlier folds become loads."""
        roots = substitute_all(ops.roots_of(folds.values(), writes.values()), self.known)
        inputs = list(dict.fromkeys(load.position for load in find(roots, "load")))

        def renumber(expr: Expr, args: tuple[Expr, ...]) -> Expr:
            if expr.op == "load":
                return node("load", expr.dtype, args, inputs.index(expr.position), expr.origin)
            if expr.op == "folded":
                return node(
                    "folded", expr.dtype, attr=Folded(list(folds).index(expr.folded.fold), expr.folded.result)
                )
            return with_args(expr, args)

        renumbered = ops.with_roots(folds.values(), writes.values(), transform(roots, renumber))
        bases = [self.bases[number - self.first_output] for number, write in writes.items() if write.partial]
        fusion = Fusion(extents, tuple(inner), *renumbered, last_part=last_part)
        self.launches.append(_Launch(fusion, inputs + bases, list(writes)))


def _load(dtype: DType, offset: Expr, number: int) -> Expr:
    return node("load", dtype, (offset,), number)


def _results(number: int, fold: Fold) -> list[Expr]:
    return [node("folded", x.dtype, attr=Folded(number, j)) for j, x in enumerate(fold.init)]


def _moved(writes: Mapping[int, Write], moved: Mapping[Expr, Expr]) -> dict[int, Write]:
    def move(write: Write) -> Write:
        offset, value, valid = substitute_all((write.offset, write.value, write.valid), moved)
        return Write(offset, value, valid, write.partial)

    return {number: move(write) for number, write in writes.items()}
