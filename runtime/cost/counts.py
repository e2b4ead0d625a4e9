"""Counts what one launch of a kernel does, from its instructions alone."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpujax.runtime import isa
from xpujax.runtime.chip import Chip
from xpujax.runtime.cost.boxes import Boxes
from xpujax.runtime.dtypes import INDEX, Array
from xpujax.runtime.expr import ZERO, Expr, as_index, is_costly, select, var
from xpujax.runtime.isa import Space, Tile
from xpujax.runtime.walk import find, postorder, substitute

COSTLY_CYCLES = 8  # for a division, a root or a transcendental function; any other operation takes one
_UNBOUNDED = 1 << 30  # a bound this large comes from a value's type, not from the program
_MOST_WHILE_TRIPS = 1024


@dataclass(frozen=True)
class Counts:
    """Amounts for each worker (a core or a matrix unit). The keys are:

    ("bytes", place)     moved to or from a `Space`, or the parameter at that position
    ("bursts", place)    the same for a parameter, with each contiguous run rounded up to a whole vector
    "transfers", "barriers"
    "vector_ops"         operations on elements; "vector_flops" are those on floats
    "vector_cycles", "scalar_cycles"
    "matrix_flops"       a multiply and an add count as two
    ("padded", type)     the same by operand type, on tiles padded to the matrix unit's edge
    """

    amounts: Mapping[Hashable, Array]
    assumptions: tuple[tuple[int, str], ...]  # each with its instruction's origin

    def total(self, key: Hashable) -> int:
        return int(self.amounts[key].sum()) if key in self.amounts else 0


def count(kernel: isa.Kernel, chip: Chip) -> Counts:
    counter = _Counter(kernel, chip)
    workers = kernel.clusters * kernel.cores
    boxes = Boxes(workers, np.arange(workers), {})
    ids = {}
    for name, values in zip(("cluster", "core"), np.divmod(boxes.worker, kernel.cores), strict=True):
        counter.registers[name] = own = counter.new_counter(workers)
        ids[own] = (values.astype(float),) * 2
    counter.block(kernel.body, Boxes(workers, boxes.worker, ids))
    return Counts(dict(counter.amounts), tuple(counter.assumptions))


def _assigned(block: isa.Block) -> set[str]:
    return {step.register.attr[0] for step in isa.walk(block) if isinstance(step, isa.Assign | isa.Load)}


def _operations(roots: Iterable[Expr]) -> list[Expr]:
    """The operations that differ from element to element. The rest is scalar work, done once."""
    varying: dict[Expr, None] = {}
    for expr in postorder(roots):
        if expr.op in ("arg", "lane") or any(x in varying for x in expr.args):
            varying[expr] = None
    return [expr for expr in varying if expr.args and expr.op != "bitcast"]


def _bits(expr: Expr) -> int:
    """An operation fills a vector with its widest type. The chip's indices have 32 bits."""
    return max(32 if x.dtype is INDEX else 8 * x.dtype.itemsize for x in (expr, *expr.args))


def _padded(amount: Any, multiple: int) -> Any:
    return -(-amount // multiple) * multiple


class _Counter:
    def __init__(self, kernel: isa.Kernel, chip: Chip) -> None:
        self.chip, self.workers = chip, kernel.clusters * kernel.cores
        self.positions = {param.name: position for position, param in enumerate(kernel.params)}
        self.amounts: dict[Hashable, Array] = collections.defaultdict(lambda: np.zeros(self.workers))
        self.assumptions: dict[tuple[int, str], None] = {}
        self.registers: dict[str, Expr] = {}  # those that are known, in terms of the boxes' counters
        self.numbers = itertools.count()

    def new_counter(self, extent: int) -> Expr:
        return var(f"counter.{next(self.numbers)}", INDEX, 0, extent - 1)

    def assume(self, step: isa.Instruction, text: str) -> None:
        self.assumptions[step.origin, text] = None

    def add(self, boxes: Boxes, amounts: Mapping[Hashable, Any], runs: Any = True) -> None:
        points = boxes.points() * runs
        for key, amount in amounts.items():
            self.amounts[key] += np.bincount(boxes.worker, points * amount, self.workers)

    # Values

    def resolve(self, expr: Expr) -> Expr:
        known = {x: self.registers[x.attr[0]] for x in find([expr], "var") if x.attr[0] in self.registers}
        return substitute(expr, known) if known else expr

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.registers.pop(name, None)

    def settle(self, boxes: Boxes, expr: Expr) -> tuple[Boxes, bool]:
        """Boxes on which `expr` is constant, and whether there are such."""
        if expr.is_const:
            return boxes, True
        settled = boxes.settled(expr) if boxes.knows(expr) else None
        return (boxes, False) if settled is None else (settled, True)

    def extents(
        self, step: isa.Instruction, boxes: Boxes, shape: isa.Extents
    ) -> tuple[Boxes, Sequence[Array]]:
        resolved = [self.resolve(extent) for extent in shape]
        for extent in resolved:
            boxes, is_exact = self.settle(boxes, extent)
            if not is_exact:
                self.assume(step, "a tile's size is not known in advance; its upper bound is counted")
        # No tile is longer than the buffers that it lies in.
        tiles = isa.reads(step) + isa.writes(step)
        sizes = []
        for d, (extent, own) in enumerate(zip(resolved, shape, strict=True)):
            moving = [] if isinstance(step, isa.Mma) else [t.buffer.size for t in tiles if t.strides[d]]
            sizes.append(np.clip(boxes.interval(extent)[1], 0, max(min([own.hi, *moving]), 0)))
        return boxes, sizes

    # Control flow

    def block(self, block: isa.Block, boxes: Boxes) -> None:
        for step in block:
            match step:
                case isa.Dma() | isa.Map() | isa.Reduce():
                    boxes, sizes = self.extents(step, boxes, step.shape)
                    amounts = self.dma(step, sizes) if isinstance(step, isa.Dma) else self.map(step, sizes)
                    self.add(boxes, amounts, math.prod(sizes) > 0)
                case isa.Mma():
                    boxes, sizes = self.extents(step, boxes, step.m + step.n + step.k)
                    self.add(boxes, self.mma(step, sizes))
                case isa.Load() | isa.Store() | isa.Assign():
                    self.scalar(step, boxes)
                case isa.Barrier():
                    self.add(boxes, {"barriers": 1})
                case isa.Spread():
                    counters = [x for x in step.counters if not x.is_const]
                    own = tuple(self.new_counter(x.hi + 1) for x in counters)
                    self.registers.update(zip((x.attr[0] for x in counters), own, strict=True))
                    self.loop_body(step.body, boxes.spread(own))
                case isa.For():
                    self.for_(step, boxes)
                case isa.While():
                    self.while_(step, boxes)
                case isa.If():
                    self.if_(step, boxes)

    def loop_body(self, body: isa.Block, boxes: Boxes) -> None:
        carried = _assigned(body)
        self.forget(carried)
        self.add(boxes, {"scalar_cycles": 1})
        self.block(body, boxes)
        self.forget(carried)

    def for_(self, step: isa.For, boxes: Boxes) -> None:
        start = as_index(self.resolve(step.start))
        trips = (as_index(self.resolve(step.stop)) - start + (step.step - 1)) // step.step
        boxes, is_exact = self.settle(boxes, trips)
        most = boxes.interval(trips)[1]
        if not is_exact and most.max(initial=0) * step.step < _UNBOUNDED:
            self.assume(step, "a loop's length is not known in advance; its upper bound is counted")
        elif not is_exact:
            self.assume(step, "a loop's length depends on data; one trip is counted")
            most = np.ones(len(boxes))
        trip = self.new_counter(max(int(most.max(initial=0)), 1))
        self.registers[step.counter.attr[0]] = (start + trip * step.step).to(step.counter.dtype)
        self.loop_body(step.body, boxes.looped(trip, most))

    def while_(self, step: isa.While, boxes: Boxes) -> None:
        """The one loop that is walked, for all workers at once, for as long as its test can be told."""
        for trip in range(_MOST_WHILE_TRIPS):
            condition = self.resolve(step.condition)
            boxes, is_exact = self.settle(boxes, condition)
            if not is_exact:
                self.assume(step, "a loop's length depends on data; one trip is counted")
                if not trip:
                    self.loop_body(step.body, boxes)
                break
            boxes = boxes.take(boxes.interval(condition)[0] > 0)
            if not len(boxes):
                break
            self.add(boxes, {"scalar_cycles": 1})
            self.block(step.body, boxes)
        else:
            self.assume(step, f"only the first {_MOST_WHILE_TRIPS:,} trips of a while loop are counted")
        self.forget(_assigned(step.body))

    def if_(self, step: isa.If, boxes: Boxes) -> None:
        condition = self.resolve(step.condition)
        self.add(boxes, {"scalar_cycles": 1})
        boxes, is_exact = self.settle(boxes, condition)
        if not is_exact and not all(isinstance(x, isa.Signal) for x in step.body + step.otherwise):
            self.assume(step, "a branch is not known in advance; both of its sides are counted")
        surely, maybe = boxes.interval(condition)
        before = dict(self.registers)
        self.block(step.body, boxes.take(maybe > 0))
        if_true, self.registers = self.registers, before
        self.block(step.otherwise, boxes.take(surely < 1))
        self.registers = {
            name: select(condition, if_true[name], value)
            for name, value in self.registers.items()
            if name in if_true and (is_exact or if_true[name] is value)
        }

    # Instructions

    def place(self, tile: Tile) -> Space | int:
        return self.positions[tile.buffer.name] if tile.buffer.space is Space.GLOBAL else tile.buffer.space

    def scalar(self, step: isa.Load | isa.Store | isa.Assign, boxes: Boxes) -> None:
        value = ZERO if isinstance(step, isa.Load) else step.value
        work = [x for x in postorder([value]) if x.args]
        amounts: dict[Hashable, Any] = {
            "scalar_cycles": max(sum(COSTLY_CYCLES if is_costly(x) else 1 for x in work), 1)
        }
        for tile in isa.reads(step) + isa.writes(step):
            amounts["bytes", self.place(tile)] = tile.buffer.dtype.itemsize
        self.add(boxes, amounts)
        if isinstance(step, isa.Assign) and boxes.knows(value := self.resolve(value)):
            self.registers[step.register.attr[0]] = value
        elif not isinstance(step, isa.Store):
            self.forget([step.register.attr[0]])

    def traffic(self, tiles: Iterable[Tile], sizes: Sequence[Array]) -> dict[Hashable, Any]:
        """An element that is broadcast moves once."""
        amounts: dict[Hashable, Any] = collections.defaultdict(int)
        for tile in tiles:
            elements = math.prod(size for d, size in enumerate(sizes) if _moves(tile, d))
            amounts["bytes", self.place(tile)] += elements * tile.buffer.dtype.itemsize
        return amounts

    def dma(self, step: isa.Dma, sizes: Sequence[Array]) -> dict[Hashable, Any]:
        amounts = self.traffic(isa.reads(step) + isa.writes(step), sizes)
        amounts["transfers"] = 1
        for tile in (step.source, step.target):
            if tile.buffer.space is Space.GLOBAL:
                run = np.maximum(_contiguous(tile, sizes), 1) * tile.buffer.dtype.itemsize
                runs = amounts["bytes", self.place(tile)] / run
                amounts["bursts", self.place(tile)] = runs * _padded(run, self.chip.vector_bits // 8)
        return amounts

    def map(self, step: isa.Map | isa.Reduce, sizes: Sequence[Array]) -> dict[Hashable, Any]:
        amounts = self.traffic(step.inputs + isa.writes(step), sizes)
        combine = _operations(step.combine) if isinstance(step, isa.Reduce) else []
        operations = _operations(step.values) + combine
        elements = math.prod(sizes)
        amounts["vector_ops"] = elements * len(operations)
        amounts["vector_flops"] = elements * sum(
            x.dtype.is_float and x.op not in ("convert", "select") for x in operations
        )
        # Vectors lie along the last dimension. A fold along it in one lane is scalar work.
        along = max((d for d, extent in enumerate(step.shape) if extent.hi > 1), default=None)
        length = 1 if along is None else sizes[along]
        rows = elements / np.maximum(length, 1)
        cycles: collections.Counter[int] = collections.Counter()  # by lanes
        for expr in _operations(step.values) or step.values[: not combine]:
            cycles[self.chip.vector_bits // _bits(expr)] += COSTLY_CYCLES if is_costly(expr) else 1
        for expr in combine:
            assert isinstance(step, isa.Reduce)
            lanes, each = self.chip.vector_bits // _bits(expr), COSTLY_CYCLES if is_costly(expr) else 1
            if along in step.dimensions:
                lanes, halvings = min(lanes, step.lanes), step.lanes.bit_length() - 1
                each *= 1 + halvings * isinstance(step, isa.Scan)
                amounts["vector_cycles"] += rows * halvings
            cycles[lanes] += each
        amounts["vector_cycles"] += sum(rows * -(-length // lanes) * each for lanes, each in cycles.items())
        return amounts

    def mma(self, step: isa.Mma, sizes: Sequence[Array]) -> dict[Hashable, Any]:
        rest = iter(sizes)
        m, n, k = (math.prod(itertools.islice(rest, len(side))) for side in (step.m, step.n, step.k))
        types = [step.mode] if step.mode else [tile.buffer.dtype.name for tile in (step.left, step.right)]
        slowest = min(({"int16": "i16"}.get(name, name) for name in types), key=self.chip.matrix_rate)
        edge = self.chip.matrix_edge
        return {
            "matrix_flops": 2 * m * n * k,
            ("padded", slowest): 2 * _padded(m, edge) * _padded(n, edge) * k,
        }


def _moves(tile: Tile, dimension: int) -> bool:
    return bool(tile.strides[dimension] or (tile.index and tile.index.strides[dimension]))


def _contiguous(tile: Tile, sizes: Sequence[Array]) -> Any:
    """The elements in each unbroken run of a transfer."""
    run: Any = 1
    for stride, d in sorted((abs(stride), d) for d, stride in enumerate(tile.strides) if stride):
        if not (tile.index and tile.index.strides[d]):
            run = np.where(stride <= run, run + stride * (sizes[d] - 1), run)
    return run
