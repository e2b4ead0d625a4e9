"""Writes a fused graph as the instructions of one matrix unit: its control flow, and its effects."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from xpujax.lowering.ir import effects, ops
from xpujax.lowering.ir.effects import MemoryKind, RefWindow
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.pallas.printing import write_print
from xpujax.pallas.retrace import refusal
from xpujax.pallas.scalars import index_of, lifted
from xpujax.pallas.transfers import AsyncCopies
from xpujax.pallas.unit import Held, Unit, flat
from xpujax.pallas.whole_tiles import write_fusion
from xpujax.runtime.errors import unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import I32, INDEX
from xpujax.runtime.ir.expr import ZERO, Expr, arg, const, maximum, postorder, select, weighted_sum
from xpujax.runtime.ir.isa import Buffer, Tile, dense_strides
from xpujax.runtime.ir.walk import find

_LONGEST_INLINE = 32  # subexpressions; a longer scalar is computed once, into a register


class Body:
    def __init__(self, unit: Unit, shared_semaphores: Collection[effects.RefMemory]) -> None:
        self.unit, self.transfers = unit, AsyncCopies(unit, shared_semaphores)
        self.held: dict[Value, Held | None] = {}  # None for a value that holds nothing yet
        self.counters = {unit.chip_id}

    def counter(self, name: str, most_trips: int) -> Expr:
        counter = self.unit.register(name, INDEX, 0, most_trips - 1) if most_trips > 1 else ZERO
        self.counters.add(counter)
        return counter

    def run(self, graph: Graph, arguments: Sequence[Held | None]) -> list[Held | None]:
        self.held.update(zip(graph.params, arguments, strict=True))
        used = {*graph.results, *(value for node in graph.nodes for value in node.reads)}
        for node in graph.nodes:
            is_load = isinstance(node.op, ops.Effect) and isinstance(
                node.op.action, effects.Load | effects.Gather
            )
            if is_load and node.output not in used:
                continue
            with self.unit.at(node.source):
                self.held.update(zip(node.outputs, self._node(node), strict=True))
        return [self.held[value] for value in graph.results]

    def scalars(self, graph: Graph, arguments: Sequence[Held | None]) -> list[Expr]:
        self.run(graph, arguments)
        return [self._scalar(value) for value in graph.results]

    def _node(self, node: Node) -> Sequence[Held | None]:
        op, inputs = node.op, [self.held[value] for value in node.inputs]
        match op:
            case ops.Fusion():
                return [self._settled(x) for x in write_fusion(self.unit, op, inputs, node.outputs)]
            case ops.While():
                return self._while(node, op)
            case ops.Case():
                return self._case(node, op)
            case ops.Effect():
                return self._effect(node, op.action)
            case ops.Barrier():
                return inputs
            case ops.Empty():
                return [None]
            case ops.Constant():
                buffer = self.unit.temporary(node.output.dtype, node.output.size)
                for position, element in enumerate(op.data.flat):
                    self.unit.emit(isa.Store(Tile(buffer, const(position)), const(element, buffer.dtype)))
                return [buffer]
        what = node.source.primitive or node.label
        raise refusal(node.source, self.unit.name, what, "a matrix unit has no instruction for it")

    def _settled(self, held: Held) -> Held:
        """Arithmetic on counters stays an expression, which can be reasoned about."""
        if isinstance(held, Buffer) or not held.args:
            return held
        parts = postorder([held])
        is_plain = len(parts) <= _LONGEST_INLINE and not any(x.dtype.is_float for x in parts)
        return held if is_plain and self.counters.issuperset(find([held], "var")) else self.unit.assign(held)

    def _scalar(self, value: Value) -> Expr:
        held = self.held[value]
        return held if isinstance(held, Expr) else self.unit.load(Tile(self._buffer(value)))

    def _buffer(self, value: Value) -> Buffer:
        held = self.held[value]
        if isinstance(held, Buffer):
            return held
        buffer = self.unit.temporary(value.dtype, value.size)
        self.unit.set(buffer, held)
        return buffer

    # Effects

    def _tile(self, window: RefWindow, operands: Iterator[Value]) -> Tile:
        moves = [(index_of(self._scalar(next(operands))), step) for step in window.steps]
        offset = weighted_sum(moves, window.offset)
        return Tile(self.unit.home(window.memory), offset, window.strides, origin=self.unit.origin())

    def _indices(self, operands: Iterator[Value], count: int) -> list[Expr]:
        return [index_of(self._scalar(next(operands))) for _ in range(count)]

    def _effect(self, node: Node, effect: effects.Action) -> Sequence[Held]:
        unit, operands = self.unit, iter(node.inputs)
        match effect:
            case effects.Allocate(memory=memory):
                self.declare(memory)
            case effects.Free(memory=memory):
                self.release(memory)
            case effects.CheckSlice():
                self._check_slice(effect, *(index_of(self._scalar(x)) for x in operands))
            case effects.Load(window=window):
                source = self._tile(window, operands)
                if node.output.size == 1:
                    return [unit.load(dataclasses.replace(source, strides=()))]
                span = unit.temporary(window.memory.dtype, node.output.size)
                unit.copy(tuple(map(const, window.shape)), Tile(span, ZERO, window.strides), source)
                return [span]
            case effects.Store(window=window):
                value, target = next(operands), self._tile(window, operands)
                if value.size == 1:
                    unit.emit(isa.Store(dataclasses.replace(target, strides=()), self._scalar(value)))
                else:
                    source = Tile(self._buffer(value), ZERO, dense_strides(window.shape))
                    unit.copy(tuple(map(const, window.shape)), target, source)
            case effects.Gather(memory=memory):
                picked = unit.temporary(memory.dtype, node.output.size)
                source = self._picked(unit.home(memory), node.inputs[0])
                unit.emit(isa.Dma((const(picked.size),), flat(picked), source, wait=True))
                return [picked]
            case effects.Scatter(memory=memory):
                target, elements = (
                    self._picked(unit.home(memory), node.inputs[0]),
                    self._buffer(node.inputs[1]),
                )
                unit.emit(isa.Dma((const(elements.size),), target, flat(elements), wait=True))
            case effects.StartCopy():
                lengths = self._indices(operands, len(effect.target.shape))
                self.transfers.start(lengths, effect.target.shape, *(self._tile(x, operands) for x in effect))
            case effects.SendCopy():
                *lengths, chip, core = self._indices(operands, len(effect.target.shape) + 2)
                tiles = [self._tile(x, operands) for x in effect]
                self.transfers.send(lengths, effect.target.shape, (chip, core), *tiles)
            case effects.SignalPeer():
                amount, chip, core = self._indices(operands, 3)
                self.transfers.notify(self._tile(effect.semaphore, operands), amount, (chip, core))
            case effects.AddToSemaphore():
                amount = math.prod(self._indices(operands, effect.factors), start=const(effect.scale))
                return [
                    self.transfers.post(self._tile(effect.semaphore, operands), amount, effect.scale).to(I32)
                ]
            case effects.Check():
                failed, shown = self._scalar(next(operands)), self._indices(operands, 1)
                unit.fail_if(failed, effect.explain, shown, needs_sanitizers=effect.needs_sanitizers)
            case effects.Print():
                values = [self._scalar(x) if x.size == 1 else self._buffer(x) for x in node.inputs]
                write_print(unit, effect.render, values, [x.type for x in node.inputs])
            case _:
                raise unknown(effect)
        return []

    def declare(self, memory: effects.RefMemory) -> None:
        if memory.kind is MemoryKind.SEMAPHORE:
            self.transfers.declare(self.unit.home(memory))
        else:
            self.unit.emit(isa.Discard(self.unit.home(memory)))

    def release(self, memory: effects.RefMemory) -> None:
        if memory.kind is MemoryKind.SEMAPHORE:
            self.transfers.release(self.unit.home(memory))

    def _check_slice(self, within: effects.CheckSlice, start: Expr, count: Expr) -> None:
        def explain(first: int, length: int) -> str:
            part = f"index {first}" if length == 1 else f"slice {first}:{first + length * within.stride}"
            return (
                f"out-of-bounds {part} on axis {within.axis} of {within.name}, "
                f"which is shaped {list(within.shape)} there"
            )

        last = start + (count - 1) * within.stride
        is_outside = (count < 0) | (count > 0) & ((start < 0) | (last >= within.shape[within.axis]))
        self.unit.stays_below(last, within.shape[within.axis])
        self.unit.fail_if(is_outside, explain, [start, count], needs_sanitizers=within.needs_sanitizers)

    def _picked(self, memory: Buffer, places: Value) -> Tile:
        index, place = self.unit.temporary(INDEX, places.size), arg(0, places.dtype)
        value = select(place < 0, isa.SKIP, place.to(INDEX))
        self.unit.emit(isa.Map((const(index.size),), (flat(self._buffer(places)),), (flat(index),), (value,)))
        return Tile(memory, ZERO, (0,), flat(index), may_skip=True)

    # Control flow

    def _variable(self, value: Value) -> Held:
        """A place that is written more than once."""
        is_scalar = value.size == 1
        return (
            self.unit.register("v", value.dtype)
            if is_scalar
            else self.unit.temporary(value.dtype, value.size)
        )

    def _case(self, node: Node, case: ops.Case) -> Sequence[Held]:
        index, results = self._scalar(node.inputs[0]), [self._variable(value) for value in node.outputs]
        arms = []
        for region in case.regions:
            with self.unit.nested() as arm:
                for result, held in zip(results, self.run(region, ()), strict=True):
                    self.unit.set(result, held)
            arms.append(tuple(arm))
        chosen = arms[-1]
        for number in reversed(range(len(arms) - 1)):
            is_other = lifted(index.ne(number))
            chosen = (isa.If(is_other, chosen, arms[number], origin=self.unit.origin()),)
        self.unit.block += chosen
        return results

    def _while(self, node: Node, loop: ops.While) -> Sequence[Held | None]:
        (test, body), unit = loop.regions, self.unit
        steps = {k: step for k in range(len(node.inputs)) if (step := _step_of(body, k)) is not None}
        starts = {k: self._scalar(node.inputs[k]) for k in steps}
        trips = self._trips(test, node.inputs, steps, starts) if loop.trips is None else const(loop.trips)
        counted = {} if trips is None else steps
        carried = {k: self._variable(value) for k, value in enumerate(node.inputs) if k not in counted}
        for k, variable in carried.items():
            self.unit.set(variable, self.held[node.inputs[k]])

        def after(count: Expr) -> list[Held]:
            moved = {k: lifted(starts[k] + (count * counted[k]).to(starts[k].dtype)) for k in counted}
            return [(carried | moved)[k] for k in range(len(node.inputs))]

        def trip(count: Expr) -> None:
            results = self.run(body, after(count))
            following = {k: self._variable(node.inputs[k]) for k in carried}  # they may trade places
            for k in carried:
                self.unit.set(following[k], results[k])
            for k in carried:
                self.unit.set(carried[k], following[k])

        if trips is not None:
            counter = self.counter("trip", trips.hi)
            with unit.loop(counter, trips):
                trip(counter)
            return after(trips)
        goes_on = unit.assign(self.scalars(test, after(ZERO))[0])
        with unit.nested() as repeated:
            trip(ZERO)
            unit.emit(isa.Assign(goes_on, self.scalars(test, after(ZERO))[0]))
        unit.emit(isa.While(goes_on, tuple(repeated)))
        return after(ZERO)

    def _trips(
        self, test: Graph, initial: Sequence[Value], steps: dict[int, int], starts: dict[int, Expr]
    ) -> Expr | None:
        """If the loop counts by ones up to a bound that it does not change."""
        match test.nodes:
            case (Node(op=ops.Fusion(writes=(write,), extents=())) as only,) if write.value.op == "lt":
                if test.results != only.outputs or not all(
                    x.op == "load" or x.is_const for x in write.value.args
                ):
                    return None
                counter, bound = (only.inputs[x.position] if x.op == "load" else x for x in write.value.args)
                position = next((k for k in steps if test.params[k] is counter), None)
                if position is None or steps[position] != 1 or bound in test.params:
                    return None
                if initial[position].dtype.bits > 32:
                    return None
                stop = self._scalar(bound) if isinstance(bound, Value) else bound
                return maximum(index_of(stop) - index_of(starts[position]), 0)
        return None


def _step_of(body: Graph, position: int) -> int | None:
    """The constant that each trip adds to an integer scalar, if it does no more to it."""
    param, result = body.params[position], body.results[position]
    if not result.node or not isinstance(result.op, ops.Fusion) or result.size != 1:
        return None
    value = result.op.writes[result.node.outputs.index(result)].value
    if value.op != "add" or not value.dtype.is_integer or value.dtype.bits > 32:
        return None
    for own, step in (value.args, value.args[::-1]):
        if own.op == "load" and result.node.inputs[own.position] is param and step.is_const:
            return step.raw
    return None
