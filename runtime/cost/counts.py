"""Counts what one launch of a kernel does, from its instructions alone.

The kernel is walked once, for all workers and all trips together. `Boxes` says how often each worker gets
to the instruction at hand, and `Tariff` what one run of it amounts to.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from xpujax.runtime.cost.amounts import Amounts, Bursts, Measure, Sent, Tariff, Work
from xpujax.runtime.cost.boxes import Boxes
from xpujax.runtime.cost.tree import Loop, Step
from xpujax.runtime.errors import unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.assumptions import SEMAPHORES_IN_TURN
from xpujax.runtime.ir.dtypes import INDEX, Array
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, Expr, as_index, const, select, var
from xpujax.runtime.ir.walk import find, substitute, substitute_all
from xpujax.runtime.machine.chip import Chip

_UNBOUNDED = 1 << 30  # a bound this large comes from a value's type, not from the program
_MOST_WHILE_TRIPS = 1024
_COUNTER = "counter."
# The two assumptions that may count too little.
ONE_TRIP = "a loop's length depends on data; one trip is counted"
FIRST_TRIPS = f"only the first {_MOST_WHILE_TRIPS:,} trips of a while loop are counted"
_ANY_TAG = "a tag is not known in advance; any transfer that could have it is waited for"
_TAGGED = isa.Dma | isa.Fence | isa.Send | isa.Await

# What a real run counted for each worker, by an instruction's `id`: how often it was reached, how often it
# (or its body) ran, and the sum of each of its extents.
Taken: TypeAlias = Mapping[int, Sequence[Array]]

_Tiled = TypeVar("_Tiled", bound=isa.Instruction)


@dataclass(frozen=True)
class Counts:
    """Amounts for each worker: a core or a matrix unit."""

    root: Loop
    assumptions: tuple[tuple[int, str], ...]  # each with its instruction's origin
    guessed: tuple[isa.Instruction, ...]  # those whose trips, side or size were assumed

    @functools.cached_property
    def amounts(self) -> Mapping[Measure, Array]:
        totals: dict[Measure, Array] = {}
        for step in self.root.steps:
            for key, amount in step.amounts.items():
                totals[key] = totals.get(key, 0) + amount
        return totals

    @functools.cached_property
    def bursts(self) -> Mapping[int, int]:
        """For each parameter that is used."""
        return {key.position: self.total(key) for key in self.amounts if isinstance(key, Bursts)}

    def total(self, key: Measure, launches: int = 1) -> int:
        return round(float(self.amounts[key].sum()) * launches) if key in self.amounts else 0


_counted: weakref.WeakKeyDictionary[isa.Kernel, dict[Hashable, Counts]] = weakref.WeakKeyDictionary()


def counts_of(kernel: isa.Kernel, chip: Chip) -> Counts:
    by_chip = _counted.setdefault(kernel, {})
    # No rate changes a count, so chips that differ only in their rates share them.
    key = (
        chip.vector_bits,
        chip.index_bits,
        chip.costly_cycles,
        chip.cycles,
        chip.matrix_edge,
        chip.slowest_first,
    )
    return by_chip.get(key) or by_chip.setdefault(key, count(kernel, chip))


def share_counts(kernel: isa.Kernel, twin: isa.Kernel) -> None:
    """Saves counting `twin`, which differs only in its buffers' copies."""
    _counted[twin] = _counted.setdefault(kernel, {})


def count(kernel: isa.Kernel, chip: Chip, taken: Taken | None = None) -> Counts:
    """With `taken`, the counts are those of the average launch of a real run."""
    counter = _Counter(kernel, chip, taken)
    workers = kernel.clusters * kernel.cores
    boxes = Boxes(workers, np.arange(workers), {})
    ids: dict[Expr, tuple[Array, Array]] = {}
    for name, values in zip(("cluster", "core"), np.divmod(boxes.worker, kernel.cores), strict=True):
        counter.registers[name] = own = counter.new_counter(workers)
        ids[own] = (values.astype(float),) * 2
        counter.first_worker[own] = ZERO
    counter.block(kernel.body, Boxes(workers, boxes.worker, ids))
    return Counts(counter.loop, tuple(counter.assumptions), tuple(counter.guessed))


def _assigned(block: isa.Block) -> set[str]:
    return {register.name for register in isa.registers(block)}


def _varies(amount: Any) -> bool:
    """Whether it has an entry for each box."""
    return isinstance(amount, np.ndarray) and amount.ndim > 0


def _per(amount: Array, times: Array) -> Array:
    return np.asarray(amount / np.maximum(times, 1))


class _Counter:
    def __init__(self, kernel: isa.Kernel, chip: Chip, taken: Taken | None) -> None:
        self.taken = taken or {}
        self.guessed: list[isa.Instruction] = []
        self.typical: set[Expr] = set()  # the registers that were taken to hold a typical value
        self.around: tuple[isa.Instruction, ...] = ()
        self.tariff, self.workers = Tariff(kernel, chip), kernel.clusters * kernel.cores
        self.loop = Loop(np.ones(self.workers))  # the innermost so far
        self.is_detailed = False  # inside a loop with a barrier
        self.first_worker: dict[Expr, Expr] = {}  # its ids; tags are matched for it alone
        self.assumptions: dict[tuple[int, str], None] = {}
        self.registers: dict[str, Expr] = {}  # those that are known, in terms of the boxes' counters
        self.numbers = itertools.count()
        self.peers = kernel.peers
        self.has_lagging_fences = any(isinstance(x, isa.Fence) and x.lags for x in isa.walk(kernel.body))
        self.batch = 0  # of copies to other chips, with no wait and no branch between them
        self.conditions: tuple[Expr, ...] = ()  # of the branches around

    def new_counter(self, extent: int) -> Expr:
        return var(f"{_COUNTER}{next(self.numbers)}", INDEX, 0, extent - 1)

    def assume(self, step: isa.Instruction, text: str) -> None:
        self.assumptions[step.origin, text] = None

    def guess(self, step: isa.Instruction, text: str) -> None:
        self.guessed.append(step)
        self.assume(step, text)

    def add(self, step: isa.Instruction, boxes: Boxes, amounts: Amounts) -> None:
        runs = boxes.passes
        totals = {key: boxes.by_worker(x) if _varies(x) else runs * x for key, x in amounts.items()}
        detail = (boxes, amounts) if self.is_detailed else None
        tag = self.resolve(step.tag) if isinstance(step, _TAGGED) and step.tag is not None else None
        arrival = self.resolve(step.arrival) if isinstance(step, isa.Send) else None
        lags = False
        if (
            tag is not None
            and not tag.is_const
            and not all(x.name.startswith(_COUNTER) for x in find([tag], "var"))
        ):
            lags = isinstance(step, isa.Fence) and step.lags
            if lags or not self.has_lagging_fences:
                self.assume(step, SEMAPHORES_IN_TURN if lags else _ANY_TAG)
        tag, arrival = (
            x if x is None or x.is_const else substitute(x, self.first_worker) for x in (tag, arrival)
        )
        self.loop.body.append(Step(step, runs, totals, self.around, tag, detail, arrival, lags))

    def sent(self, step: isa.Send, sizes: Sequence[Any]) -> Amounts:
        assert self.peers
        chips, nbytes = self.peers.chips, math.prod(sizes) * step.source.buffer.dtype.itemsize
        own, target, pairs = isa.chip_id(len(chips)), self.resolve(step.chip), []
        midway = {x: const(x.hi // 2) for x in find([target], "var") if x.name.startswith(_COUNTER)}
        for k, number in enumerate(chips):
            found, *taken = substitute_all([substitute(target, midway), *self.conditions], {own: const(k)})
            if not found.is_const:
                self.assume(step, "a copy's chip is not known in advance; the next one is counted")
            if FALSE not in taken:
                pairs.append((number, chips[(found.raw if found.is_const else k + 1) % len(chips)]))
        route = tuple(pair for pair in pairs if pair[0] != pair[1])
        amounts = self.tariff.transfer(step, sizes)
        if route:
            amounts[Sent(route, self.batch, False)], amounts[Sent(route, self.batch, True)] = 1, nbytes
        return amounts

    # Values

    def resolve(self, expr: Expr) -> Expr:
        if expr.is_const:
            return expr
        known = {x: self.registers[x.name] for x in find([expr], "var") if x.name in self.registers}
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

    def sizes(self, step: isa.Instruction, boxes: Boxes) -> tuple[Boxes, Sequence[Any]]:
        """Boxes on which the step's extents are constant, and each extent's value in each box."""
        resolved = [self.resolve(extent) for extent in step.extents]
        for extent in resolved:
            boxes, is_exact = self.settle(boxes, extent)
            if not is_exact:
                self.guess(step, "a tile's size is not known in advance; its upper bound is counted")
        longest = [extent.hi for extent in step.extents]
        for operand in step.operands:  # no tile is longer than the buffers that it lies in
            for tile in filter(None, (operand.tile, operand.tile.index)):
                for d in itertools.compress(operand.along, tile.strides):
                    longest[d] = min(longest[d], tile.buffer.size)
        return boxes, [
            max(min(float(x.raw), most), 0.0) if x.is_const else boxes.interval(x)[1].clip(0, most)
            for x, most in zip(resolved, longest, strict=True)
        ]

    # Instructions

    def block(self, block: isa.Block, boxes: Boxes) -> None:
        for step in block:
            if self.typical and not self.typical.isdisjoint(find([*step.controls, *step.extents], "var")):
                self.guessed.append(step)
            match step:
                case isa.Dma():
                    boxes = self.tiled(step, boxes, self.tariff.transfer)
                case isa.Send():
                    boxes = self.tiled(step, boxes, self.sent)
                case isa.Notify():
                    is_local = not self.peers or step.chip is isa.chip_id(len(self.peers.chips))
                    self.add(step, boxes, {Work.SCALAR_CYCLES if is_local else Work.SIGNALS: 1})
                case isa.Await():
                    self.batch += 1
                    self.add(step, boxes, {})
                case isa.Map() | isa.Reduce():
                    boxes = self.tiled(step, boxes, self.tariff.vector)
                case isa.Mma():
                    boxes = self.tiled(step, boxes, self.tariff.product)
                case isa.Load():
                    self.add(step, boxes, self.tariff.scalar(step))
                    self.forget([step.register.name])
                case isa.Store():
                    self.add(step, boxes, self.tariff.scalar(step))
                case isa.Assign():
                    self.add(step, boxes, self.tariff.scalar(step))
                    self.assign(step, boxes)
                case isa.Barrier():
                    self.add(step, boxes, {Work.BARRIERS: 1})
                case isa.Fence():
                    self.add(step, boxes, {})
                case isa.Spread():
                    self.spread(step, boxes)
                case isa.For() | isa.While() if id(step) in self.taken:
                    self.trips_taken(step, boxes)
                case isa.For():
                    self.for_(step, boxes)
                case isa.While():
                    self.while_(step, boxes)
                case isa.If():
                    self.if_(step, boxes)
                case isa.Signal() | isa.Discard():
                    pass  # both are for debugging
                case _:
                    raise unknown(step)

    def inside(self, step: isa.Instruction, block: isa.Block, boxes: Boxes, condition: Expr = TRUE) -> None:
        outer = self.around, self.conditions
        self.around, self.conditions = (*self.around, step), (*self.conditions, condition)
        self.batch += bool(block)
        if len(boxes):  # what never runs takes no time, assumes nothing and holds no buffer's spare copy
            self.block(block, boxes)
        self.batch += bool(block)
        self.around, self.conditions = outer

    def tiled(self, step: _Tiled, boxes: Boxes, amounts: Callable[[_Tiled, Sequence[Any]], Amounts]) -> Boxes:
        if id(step) in self.taken:
            visits, ran, *sums = self.taken[id(step)]
            means = [_per(total, ran)[boxes.worker] for total in sums]
            self.add(step, boxes.weighted(_per(ran, visits)), amounts(step, means))
            return boxes
        boxes, sizes = self.sizes(step, boxes)
        runs = np.full(len(boxes), math.prod(sizes) > 0)
        if (running := boxes.take(runs)) is not boxes:
            sizes = [x[runs] if _varies(x) else x for x in sizes]
        self.add(step, running, amounts(step, sizes))
        return boxes

    def spread(self, step: isa.Spread, boxes: Boxes) -> None:
        own = {x.name: self.new_counter(x.hi + 1) for x in step.counters if not x.is_const}
        self.registers.update(own)
        self.trips(step, boxes.spread(tuple(own.values())), tuple(own.values()))

    def trips(self, step: isa.For | isa.Spread | isa.While, boxes: Boxes, counters: tuple[Expr, ...]) -> None:
        outer, was_detailed, carried = self.loop, self.is_detailed, _assigned(step.body)
        self.loop = Loop(boxes.passes, counters, step)
        outer.body.append(self.loop)
        self.is_detailed |= any(isinstance(x, isa.Barrier) for x in isa.walk(step.body))
        self.forget(carried)
        self.add(step, boxes, {Work.SCALAR_CYCLES: 1})
        self.inside(step, step.body, boxes)
        self.forget(carried)
        self.loop, self.is_detailed = outer, was_detailed

    def trips_taken(self, step: isa.For | isa.While, boxes: Boxes) -> None:
        """The boxes are not told of its counter, which serves only to match tags."""
        visits, trips = self.taken[id(step)]
        trip = self.new_counter(math.ceil(_per(trips, visits).max()) + 1)
        if isinstance(step, isa.For):
            start = as_index(self.resolve(step.start))
            value = (start if boxes.knows(start) else ZERO) + trip * step.step
            self.registers[step.counter.name] = value.to(step.counter.dtype)
        self.trips(step, boxes.weighted(_per(trips, visits)), (trip,))

    def for_(self, step: isa.For, boxes: Boxes) -> None:
        start = as_index(self.resolve(step.start))
        trips = (as_index(self.resolve(step.stop)) - start + (step.step - 1)) // step.step
        boxes, is_exact = self.settle(boxes, trips)
        most = boxes.interval(trips)[1]
        if not is_exact and most.max(initial=0) * step.step < _UNBOUNDED:
            self.guess(step, "a loop's length is not known in advance; its upper bound is counted")
        elif not is_exact:
            self.guess(step, ONE_TRIP)
            most = np.ones(len(boxes))
        trip = self.new_counter(max(int(most.max(initial=0)), 1))
        self.registers[step.counter.name] = (start + trip * step.step).to(step.counter.dtype)
        self.trips(step, boxes.looped(trip, most), (trip,))

    def while_(self, step: isa.While, boxes: Boxes) -> None:
        """The one loop that is walked, for all workers at once, for as long as its test can be told."""
        for trip in range(_MOST_WHILE_TRIPS):
            condition = self.resolve(step.condition)
            boxes, is_exact = self.settle(boxes, condition)
            if not is_exact:
                self.guess(step, ONE_TRIP)
                if not trip:
                    self.trips(step, boxes.looped(only := self.new_counter(1), 1), (only,))
                break
            boxes = boxes.take(boxes.interval(condition)[0] > 0)
            if not len(boxes):
                break
            self.add(step, boxes, {Work.SCALAR_CYCLES: 1})
            self.block(step.body, boxes)
        else:
            self.guess(step, FIRST_TRIPS)
        self.forget(_assigned(step.body))

    def if_(self, step: isa.If, boxes: Boxes) -> None:
        condition = self.resolve(step.condition)
        self.add(step, boxes, {Work.SCALAR_CYCLES: 1})
        if id(step) in self.taken:
            visits, ran = self.taken[id(step)]
            is_exact, sides = False, [boxes.weighted(_per(x, visits)) for x in (ran, visits - ran)]
        else:
            boxes, is_exact = self.settle(boxes, condition)
            if not is_exact and not all(
                isinstance(x, isa.Signal | isa.Fence) for x in isa.walk([*step.body, *step.otherwise])
            ):
                self.guess(step, "a branch is not known in advance; both of its sides are counted")
            surely, maybe = boxes.interval(condition)
            sides = [boxes.take(maybe > 0), boxes.take(surely < 1)]
        before = dict(self.registers)
        self.inside(step, step.body, sides[0], condition)
        if_true, self.registers = self.registers, before
        self.inside(step, step.otherwise, sides[1], ~condition if step.otherwise else TRUE)
        if not all(map(len, sides)):  # only one side is ever taken
            self.registers = if_true if len(sides[0]) else self.registers
            return
        self.registers = {
            name: select(condition, if_true[name], value)
            for name, value in self.registers.items()
            if name in if_true and (is_exact or if_true[name] is value)
        }

    def assign(self, step: isa.Assign, boxes: Boxes) -> None:
        value = self.resolve(step.value)
        if step.typical and not boxes.knows(value) and not self.taken:
            value = self.resolve(step.typical[0])
            self.typical.add(step.register)
            if step.typical[1]:
                self.assume(step, step.typical[1])
        unknown_names = {x.name for x in find([value], "var") if not x.name.startswith(_COUNTER)}
        if boxes.knows(value) or unknown_names == {"chip"}:  # which tells where a copy goes
            self.registers[step.register.name] = value
        else:
            self.forget([step.register.name])
