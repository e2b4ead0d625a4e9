"""The emitter for attention, on the matrix units.

A unit keeps a tile of the outer axes, and streams the inner ones past it: keys past queries, or for the keys'
gradients the reverse. It computes each tile of scores afresh in every pass, and never stores one.

Two shortcuts are right only for ordinary numbers: skipping masked tiles, and the online softmax. After each,
a unit checks its rows, and computes them again without the shortcut if the check fails.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from xpujax.lowering.emit.address_tables import AddressTables
from xpujax.lowering.emit.double_buffer import fastest
from xpujax.lowering.emit.online import (
    FoldValues,
    OnlineSoftmax,
    dependencies,
    find_online,
    is_finite,
    result_of,
)
from xpujax.lowering.emit.spans import Span, Spans
from xpujax.lowering.emit.tiles import footprint
from xpujax.lowering.emit.units import UnitWriter, box, factors_of
from xpujax.lowering.fusion.stages import arithmetic_in
from xpujax.lowering.ir import ops
from xpujax.runtime.cost.amounts import rated_as, vector_cycles
from xpujax.runtime.cost.rates import Rates
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.assumptions import MASKED_TILES, ONE_PASS
from xpujax.runtime.ir.dtypes import BOOL, widened
from xpujax.runtime.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Expr,
    all_of,
    apply,
    arg,
    clamp,
    const,
    counter,
    maximum,
    minimum,
    postorder,
    select,
    terms,
    var,
    weighted_sum,
)
from xpujax.runtime.ir.isa import Buffer, Tile
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip

_KEPT_EDGES = (16, 8, 4, 2, 1)
_STREAMED_EDGES = (32, 16, 12, 8, 6, 4, 3, 2, 1)
_CANDIDATES = 3  # that are written out and estimated


@functools.lru_cache(256)
def emit_attention(op: ops.Attention, params: tuple[Buffer, ...], chip: Chip) -> tuple[isa.Kernel, str]:
    """The kernel, and the reason for its tile size."""
    axes = _AttentionAxes(op.body)
    write = functools.partial(_AttentionWriter, op, axes, params, chip)
    writers = list(map(write, _tile_sizes(axes, write(axes.tile(1, 1, 1)), chip)))
    spread = (x.spread([x.counters[a] for a in x.sizes if a in axes.outer], chip) for x in writers)
    position, kernel = fastest(spread, chip)
    best = writers[position]
    tile = "x".join(str(math.prod(best.sizes[a] for a in side)) for side in (axes.kept, axes.streamed))
    used = f"{kernel.footprint(isa.Space.LOCAL):,} of {chip.matrix_buffer:,} bytes"
    passes = "one pass" if best.passes == 1 else f"each of {best.passes} passes"
    reason = f"tiles of {tile} scores take {used} on {kernel.clusters} matrix units, made in {passes}"
    return kernel, reason + ", except where they are masked" * bool(op.masked)


def unskipped_floor(body: ops.Fusion, chip: Chip) -> float:
    """No kernel that skips nothing is quicker: it takes the products, and the exponentials at least once."""
    axes, rates = _AttentionAxes(body), Rates(chip, isa.Engine.MATRIX, 0)
    matrix = 0.0
    for fold in (fold for fold in body.folds if fold.kind == "dot"):
        types = [fold.mode or x.dtype.name for x in factors_of(fold, chip)]
        matrix += 2 * axes.volume(axes(*fold.values)) * max(rates.flop(rated_as(name)) for name in types)
    powers = [x for x in find(body.roots, "exp") if axes(x) == axes.scores]
    steps = dict.fromkeys(x for power in powers for x in arithmetic_in(power))
    by_lanes = vector_cycles([x for x in steps if x.dtype.is_float and axes(x) == axes.scores], chip)
    vector = sum(axes.volume(axes.scores) / lanes * cycles for lanes, cycles in by_lanes.items())
    vector *= rates.vector_cycle
    return float(matrix + vector * rates.exposed_share(vector, matrix)) / chip.matrix_units


class _AttentionAxes(Spans):
    """`scores` are the axes of the score matrices. The others are features, of queries, keys and values.

    A tile of scores lies along the outer axes `kept` and the inner axes `streamed`.
    """

    def __init__(self, op: ops.Fusion) -> None:
        super().__init__(op)
        self._place_results(frozenset())
        scores = [x for fold in op.folds for x in fold.values if find([x], "folded")]
        scores += [write.offset for write in op.writes if self(write.offset) >= {*op.inner}]
        self.scores = self(*scores) | {*op.inner}
        self._place_results(self.scores)
        # Grouped heads share a short run of queries. Lanes lie along the longest axis that is streamed.
        self.kept, self.streamed = self._side(self.scores & self.outer), self._side(op.inner)[::-1]

    def _place_results(self, scores: Span) -> None:
        """A product does not vary along an axis that its operands are broadcast along."""
        self._known.clear()
        for number, fold in enumerate(self.fusion.folds):
            span = self(*fold.values) | (frozenset() if fold.kind == "dot" else scores)
            self._known[result_of(self.fusion, number)] = span - {*fold.over}

    def _side(self, axes: Collection[int]) -> list[int]:
        """The longest axis that no product has as its batch, and those that every product treats like it."""
        products = [fold for fold in self.fusion.folds if fold.kind == "dot"]
        roles = {a: [[a in self(x) for x in fold.values] for fold in products] for a in axes}
        free = [
            a
            for a in sorted(axes, key=lambda a: (-self.fusion.extents[a], a))
            if all(a in fold.over or not all(role) for fold, role in zip(products, roles[a], strict=True))
        ]
        return [a for a in free if roles[a] == roles[free[0]]]

    def tile(self, kept: int, streamed: int, edge: int) -> dict[int, int]:
        """The size along each axis of a tile of at most `kept` by `streamed` scores."""
        extents = self.fusion.extents
        tiled = box(extents, self.kept, kept, edge) | box(extents, self.streamed, streamed, edge)
        features = {a: extents[a] for a in sorted(self.all - self.scores)}
        return {a: 1 for a in sorted(self.scores) if a not in tiled} | tiled | features


def _tile_sizes(axes: _AttentionAxes, smallest: _AttentionWriter, chip: Chip) -> list[dict[int, int]]:
    """The largest tiles that fit and leave work for every unit."""
    edge, needs = chip.matrix_edge, smallest.needs()
    doubled = needs + smallest.second_copies()
    choices: list[dict[int, int]] = []
    for kept in (edge * count for count in _KEPT_EDGES):
        # A long tile of the streamed side would reach far past a mask's diagonal.
        longest = max(kept, 8 * edge) if smallest.op.masked else math.inf
        lengths = [edge * count for count in _STREAMED_EDGES if kept / 2 <= edge * count <= longest]
        fitting = (axes.tile(kept, length, edge) for length in lengths)
        sizes = next((x for x in fitting if footprint(doubled, x) <= chip.matrix_buffer), None)
        if sizes and sizes not in choices:
            tiles = math.prod(-(-axes.fusion.extents[a] // sizes[a]) for a in axes.outer)
            choices += [sizes] if tiles >= chip.matrix_units or kept == edge else []
    smaller = (axes.tile(edge >> k, edge >> k, edge) for k in range(edge.bit_length()))
    fits = (sizes for sizes in smaller if footprint(needs, sizes) <= chip.matrix_buffer)
    return choices[:_CANDIDATES] or [next(fits, axes.tile(1, 1, edge))]


class _AttentionWriter(UnitWriter):
    """Writes, as it is built, what a unit does for one tile of the outer axes. Folds go by their number."""

    def __init__(
        self,
        op: ops.Attention,
        axes: _AttentionAxes,
        params: Sequence[Buffer],
        chip: Chip,
        sizes: dict[int, int],
    ) -> None:
        super().__init__(axes, params, sizes, addresses=AddressTables(axes, params, chip))
        self.op, self.chip, self.scores, self.online = op, chip, axes.scores, find_online(axes)
        self.folds, self.inner, writes = op.body.folds, op.body.inner, op.body.writes
        self.results = [result_of(op.body, number) for number in range(len(self.folds))]
        self.score_tiles: dict[Expr, Tile] = {}  # every loop makes its scores in the same tiles
        self.overlays: dict[Buffer, Buffer] = {}  # staging buffers that lie over an earlier loop's
        self.pass_of: dict[int, int] = {}  # for each fold over the inner axes
        for number, fold in enumerate(self.folds):
            if fold.over == self.inner:
                is_online = self.online and number in self.online.values
                self.pass_of[number] = 0 if is_online else self._earliest_pass(*fold.values)
        stored = [k for k, write in enumerate(writes) if axes(write.offset) >= {*self.inner}]
        last = max(*self.pass_of.values(), self._earliest_pass(*(writes[k].value for k in stored)), 0)
        self.passes, attempt = last + 1, counter("attempt", 2)
        skips = self._skip_masked(attempt)
        for number in range(self.passes):
            self._pass(number, stored if number == last else [])
        rest = {k: axes(write.offset) for k, write in enumerate(writes) if k not in stored}
        for span in dict.fromkeys(rest.values()):
            self.write([k for k in rest if rest[k] == span], span)
        if skips:
            is_done, runs = self._reduce_tile("is_done", op.may_skip, "and", TRUE), var("runs", BOOL)
            decide = isa.Assign(runs, ~is_done, (attempt.eq(0), MASKED_TILES))
            attempts = isa.For(attempt, ZERO, const(2), (decide, isa.If(runs, tuple(self.body))))
            self.body = [isa.Assign(is_done, FALSE), attempts]

    def storage(self) -> dict[Buffer, Buffer]:
        return super().storage() | {
            x: dataclasses.replace(x, reuses=y.name) for x, y in self.overlays.items()
        }

    def _earliest_pass(self, *roots: Expr) -> int:
        return max((self.pass_of[number] + 1 for number in dependencies(self.fusion, *roots)), default=0)

    def _skip_masked(self, attempt: Expr) -> bool:
        """Narrows the first attempt's loops to the tiles that are not masked. Tells whether any may be."""
        indices = [{x.axis: weight for x, weight in terms(index)[0].items()} for index in self.op.masked]
        for a in {a for weights in indices for a in weights} - {*self.inner}:
            # Tiles are taken from both ends in turn, so that each unit gets long rows and short ones.
            turn, size = self.counters[a], self.sizes[a]
            self.starts[a] = select((turn % 2).eq(0), turn // 2, turn.hi - turn // 2) * size
            self.extents[a] = clamp(self.fusion.extents[a] - self.starts[a], 1, size)
        narrowed, whole = dict(self.ranges), dict(self.ranges)
        for index, weights in zip(self.op.masked, indices, strict=True):
            (a,) = weights.keys() & {*self.inner}
            corner = terms(index)[1] + sum(min(w * (self.sizes[b] - 1), 0) for b, w in weights.items())
            least = weighted_sum(((self.starts[b], w) for b, w in weights.items() if b != a), corner)
            step, (first, stop) = weights[a] * self.sizes[a], narrowed[a]
            if step > 0:
                narrowed[a] = first, minimum(stop, -least // step + 1)
            else:
                narrowed[a] = maximum(first, -(-least // -step)), stop
        for a in (a for a in self.inner if self.tiles[a] > 1):
            first, is_first = clamp(narrowed[a][0], 0, self.tiles[a] - 1), attempt.eq(0)
            stop = maximum(narrowed[a][1], first + 1)
            self.ranges[a] = select(is_first, first, 0), select(is_first, stop, self.tiles[a])
        return self.ranges != whole

    def _pass(self, number: int, stored: Sequence[int]) -> None:
        """Streams the inner axes past once, for this pass's folds and for the writes of scores `stored`."""
        folds = {k: self.results[k] for k, own in self.pass_of.items() if own == number}
        self.fetch([x for x in self._needs(folds, stored)[0] if self.spans(x).isdisjoint(self.inner)])
        totals = {k: self.new_tile("total", x.dtype, self.spans(x)) for k, x in folds.items()}
        if self.online and not number:
            self._online_pass(self.online, totals, stored)
        else:
            with self._over_score_tiles(totals, stored) as later_trip:
                self._accumulate(totals, stored, later_trip, {})
        self.ready.update((self.results[k], total) for k, total in totals.items())

    def _values(self, number: int, values: tuple[Expr, ...] | None = None) -> tuple[Expr, ...]:
        """What a fold takes in, or `values` in its place, in the types that the unit multiplies."""
        fold = dataclasses.replace(self.folds[number], values=values or self.folds[number].values)
        return factors_of(fold, self.chip) if fold.kind == "dot" else fold.values

    def _needs(self, folds: Iterable[int], stored: Sequence[int]) -> tuple[list[Expr], list[int]]:
        """The loads that these folds and writes need, and the products that make their scores."""
        roots = [x for k in folds for x in self._values(k)] + [self.fusion.writes[k].value for k in stored]
        products = [x.folded.fold for x in find(roots, "folded") if x.folded.fold not in self.pass_of]
        return self.loads_in(roots + [x for k in products for x in self._values(k)]), products

    @contextlib.contextmanager
    def _over_score_tiles(self, folds: Iterable[int], stored: Sequence[int]) -> Iterator[Expr]:
        """Repeats what is written inside for each tile of scores. Gives the test for a later trip."""
        loads, products = self._needs(folds, stored)
        with self.loops(self.inner) as later_trip:
            self.fetch(loads)
            for number in products:
                if (scores := self.results[number]) not in self.ready:
                    if scores not in self.score_tiles:
                        self.score_tiles[scores] = self.new_tile("scores", scores.dtype, self.spans(scores))
                    self.ready[scores] = self.score_tiles[scores]
                    self._fold(number, self._values(number), self.ready[scores], FALSE)
            yield later_trip

    def _online_pass(self, online: OnlineSoftmax, totals: Mapping[int, Tile], stored: Sequence[int]) -> None:
        carries = any(self.tiles[a] > 1 for a in self.inner)
        for k, total in totals.items() if carries else ():
            self.fill(total, self.spans(self.results[k]), self.folds[k].init[0])
        outside = self.ready | {self.results[k]: total for k, total in totals.items()}
        with self._over_score_tiles(totals, stored):
            self._raise_maximum(online, totals, carries)
            rest = {k: total for k, total in totals.items() if k != online.maximum}
            self._accumulate(rest, stored, const(carries, BOOL), online.values)
            streamed = {
                x: tile.buffer for x, tile in self.ready.items() if x.op == "load" and x not in outside
            }
        self.ready = dict(outside)
        holds = self._reduce_tile("may_defer", all_of(online.conditions()), "and", TRUE)
        for k in online.values:
            result = self.results[k]
            if (finished := online.finished(k)) is not result:
                inputs, (value,) = self.operands([finished], self.spans(result))
                self.fill(totals[k], self.spans(result), value, inputs)
            # A sum is finite only if its terms are, and takes fewer operations than testing each.
            holds &= is_finite(self._reduce_tile(f"sum{k}", result, "add", const(0, result.dtype)))
        fails = var("fails", BOOL)
        before, self.body = [*self.body, isa.Assign(fails, ~holds, (FALSE, ONE_PASS))], []
        # The folds as the program wrote them. One round makes the denominators right, and the next the rest.
        for k in online.denominators:
            result = self.results[k]
            self.ready[result] = self.new_tile("denominator", result.dtype, self.spans(result))
            self.fill(self.ready[result], self.spans(result), arg(0, result.dtype), [totals[k]])
        with self._over_score_tiles(online.values, []) as later_trip:
            self._accumulate({k: totals[k] for k in online.values}, [], later_trip, {})
            self.overlays |= {self.ready[x].buffer: host for x, host in streamed.items() if x in self.ready}
        rounds = isa.For(counter("round", 2), ZERO, const(2), tuple(self.body))
        self.body, self.ready = [*before, isa.If(fails, (rounds,))], outside

    def _raise_maximum(self, online: OnlineSoftmax, totals: Mapping[int, Tile], carries: bool) -> None:
        """Takes this tile into the maximum, and scales the totals so far down to match."""
        number, shift = online.maximum, online.shift
        self.compute([online.score])
        self.ready[self.results[number]] = totals[number]
        before = self.compute([shift] * carries)
        self.ready.pop(shift, None)
        self._fold(number, self._values(number), totals[number], const(carries, BOOL))
        after = self.compute([shift])
        if carries:
            wide = widened(shift.dtype)
            scale = self.new_tile("y", wide, self.spans(shift))
            old, new = (arg(k, shift.dtype).to(wide) for k in range(2))
            self.fill(scale, self.spans(shift), apply("exp", old - new), before + after)
            for k in online.values:
                scaled = arg(0, self.results[k].dtype) * arg(1, wide).to(self.results[k].dtype)
                self.fill(totals[k], self.spans(self.results[k]), scaled, (totals[k], scale))

    def _accumulate(
        self, totals: Mapping[int, Tile], stored: Sequence[int], resume: Expr, changed: FoldValues
    ) -> None:
        """Takes one tile of scores into these totals. Some folds may take `changed` values."""
        values = {k: self._values(k, changed.get(k)) for k in totals}
        dots = [k for k in totals if self.folds[k].kind == "dot"]
        # One `map` gives the products their tiles of scores, and the reductions what is costly in theirs.
        factors = [x for k in dots for x in values[k]] + [self.fusion.writes[k].value for k in stored]
        reduced = [values[k][0] for k in totals if k not in dots]
        costly = self.costly_parts(factors + reduced[:1])
        shared = [x for x in postorder(reduced, costly) if x in costly] if factors or reduced[1:] else []
        self.compute([x for x in factors + shared if self.spans(x) == self.scores])
        for k, total in totals.items():
            self._fold(k, values[k], total, resume)
        self.write(stored, self.scores)

    def _fold(self, number: int, values: Sequence[Expr], total: Tile, resume: Expr) -> None:
        fold = self.folds[number]
        if fold.kind != "dot":
            return self._reduce(dataclasses.replace(fold, values=tuple(values)), self.scores, total, resume)
        axes = [a for a in self.dimensions if a in self.spans(self.results[number])]
        # The columns are the contiguous side of the total.
        left, right = values[::-1] if axes and axes[-1] not in self.spans(values[1]) else values
        rows, columns = ([a for a in axes if (a in self.spans(right)) == side] for side in (False, True))
        tiles = total, *self.compute([left]), *self.compute([right])
        depth = [a for a in self.dimensions if a in fold.over]
        return self.multiply(fold, ((), rows, columns, depth), list(map(self.strided, tiles)), resume)

    def _reduce(self, fold: ops.Fold, span: Span, total: Tile, resume: Expr) -> None:
        inputs, values = self.operands(fold.values, span)
        # Features come last. Without them, lanes lie along the streamed side.
        used = self.dimensions if span - self.scores else [a for a in self.dimensions if a in self.scores]
        over = tuple(d for d, a in enumerate(used) if a in fold.over or a not in span)
        lanes = next((self.lanes_along(used[d], self.chip) for d in over[::-1] if used[d] in span), 1)
        *tiles, into = (dataclasses.replace(x, strides=x.strides[: len(used)]) for x in (*inputs, total))
        operands = self.shape(span)[: len(used)], tuple(tiles), (into,), values
        self.body.append(
            isa.Reduce(*operands, fold.combine, fold.init, over, resume, lanes, origin=fold.origin)
        )

    def _reduce_tile(self, name: str, value: Expr, operation: str, init: Expr) -> Expr:
        """Reduces `value` over the whole tile, into a register."""
        span, dtype, total = self.spans(value), value.dtype, self.new_tile("total", value.dtype, frozenset())
        combine = apply(operation, arg(0, dtype), arg(1, dtype))
        self._reduce(ops.Fold("reduce", (value,), (init,), (combine,), over=tuple(span)), span, total, FALSE)
        self.body.append(isa.Load(var(name, dtype), Tile(total.buffer)))
        return var(name, dtype)
