"""Writes a whole Pallas call as one kernel.

The parallel axes of the grid are dealt out to the matrix units. Each of their steps starts with empty
scratch, and walks the other axes in order. A kernel with messages deals out only the axis of its cores.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xpujax.lowering.ir import effects, ops
from xpujax.lowering.ir.effects import MemoryKind, RefMemory
from xpujax.lowering.ir.graph import Graph
from xpujax.pallas.accumulators import accumulate_in_place
from xpujax.pallas.blocks import Axis, BlockPipeline, CallOperand, arguments
from xpujax.pallas.body import Body
from xpujax.pallas.copies import drop_copies, without
from xpujax.pallas.retrace import refusal
from xpujax.pallas.storage import share_storage
from xpujax.pallas.unit import Unit
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import I32, INDEX, DType
from xpujax.runtime.ir.expr import FALSE, ZERO, Expr, all_of, const
from xpujax.runtime.ir.isa import Space, Tile
from xpujax.runtime.ir.isa_verify import check_capacity
from xpujax.runtime.ir.source import Source
from xpujax.runtime.machine.chip import Chip

_BEFORE_THE_GRID = -1  # as a depth


@dataclass(frozen=True)
class GridCall:
    """Its graphs take each axis's position, each axis's size and the chip's partition.

    It is given the unknown sizes first.
    """

    name: str
    source: Source
    grid: tuple[int | None, ...]
    parallel: frozenset[int]
    size_types: tuple[DType, ...]
    operands: tuple[CallOperand, ...]  # the inputs, then the outputs
    aliases: Mapping[int, int]  # from an input's place among the operands to an output's
    scratch: tuple[RefMemory, ...]
    body: Graph
    chips: tuple[int, ...]  # the number of each partition's
    core_axis: int | None


def write_call(call: GridCall, chip: Chip, unused: Collection[int]) -> tuple[ops.KernelCall, list[int]]:
    """The launch, and which of the call's outputs it gives. Some kernels use `unused` ones as scratch."""
    return _GridWriter(call, chip, unused).run()


def _actions(graph: Graph) -> list[tuple[effects.Action, Source]]:
    return [(node.op.action, node.source) for node in graph.walk() if isinstance(node.op, ops.Effect)]


def _written(graph: Graph) -> dict[RefMemory, Source]:
    """The memories that the graph writes, each with the last line that does."""
    written = {}
    for action, source in _actions(graph):
        match action:
            case (
                effects.Store(window=window)
                | effects.StartCopy(target=window)
                | effects.SendCopy(target=window)
            ):
                written[window.memory] = source
            case effects.Scatter(memory=memory):
                written[memory] = source
    return written


def _read(graph: Graph) -> set[RefMemory]:
    return {action.window.memory for action, _ in _actions(graph) if isinstance(action, effects.Load)}


def _semaphores(graph: Graph) -> tuple[set[RefMemory], set[RefMemory]]:
    """All that it uses, and those that the host keeps: with any messages, all but those of local copies."""
    used, of_copies, of_messages = set[RefMemory](), set[RefMemory](), set[RefMemory]()
    for action, _ in _actions(graph):
        match action:
            case effects.StartCopy(semaphore=window):
                of_copies.add(window.memory)
            case effects.AddToSemaphore(semaphore=window):
                used.add(window.memory)
            case effects.SignalPeer(semaphore=window):
                of_messages.add(window.memory)
            case effects.SendCopy(departure=window, arrival=other):
                of_messages |= {window.memory, other.memory}
    return used | of_copies | of_messages, of_messages and of_messages | (used - of_copies)


class _GridWriter:
    def __init__(self, call: GridCall, chip: Chip, unused: Collection[int]) -> None:
        self.outputs = [k for k, operand in enumerate(call.operands) if operand.is_output]
        self.unused = [self.outputs[k] for k in sorted(unused)]
        used, shared = _semaphores(call.body)
        self.scratch = [x for x in call.scratch if x.kind is not MemoryKind.SEMAPHORE or x in used]
        self.has_messages = bool(shared)
        parallel = call.parallel & {call.core_axis} if shared else call.parallel
        steps = math.prod(call.grid[number] or 1 for number in parallel)
        self.call, self.chip, self.units = call, chip, min(chip.matrix_units, steps)
        if shared and steps > self.units:
            reason = f"{chip.name} has {chip.matrix_units} matrix units, and all must run at once to meet"
            raise refusal(call.source, call.name, f"a mesh of {steps} cores", reason)
        self.unit = Unit(call.name, call.source, chip, len(call.chips), self.units)
        self.body, self.written = Body(self.unit, shared), _written(call.body)
        self.sizes = [self.unit.named("grid_size", Space.GLOBAL, dtype, 1) for dtype in call.size_types]
        self.arrays = {
            k: self.unit.named(x.memory.name, Space.GLOBAL, x.memory.dtype, math.prod(x.shape))
            for k, x in enumerate(call.operands)
            if k not in call.aliases
        }
        self.grid = self._axes()
        moving = [axis for axis in self.grid if not axis.counter.is_const]
        self.spread = [axis for axis in moving if axis.number in parallel and axis.size.is_const]
        self.loops = [axis for axis in moving if axis not in self.spread]
        self.counts_steps = any(
            x.keeps_to_tpu_rules and x.memory in self.written and not x.is_output for x in call.operands
        )
        self.blocks: dict[int, list[BlockPipeline]] = {depth: [] for depth in range(-1, len(self.loops) + 1)}
        for position, operand in enumerate(call.operands):
            self._place(operand, position)

    def _axes(self) -> list[Axis]:
        unit, unknown, axes = self.unit, iter(self.sizes), []
        for number, extent in enumerate(self.call.grid):
            if extent is None:
                given = next(unknown)
                cell = Tile(unit.temporary(given.dtype, 1))
                unit.emit(isa.Dma((), cell, Tile(given), wait=True))
                size = unit.load(cell).to(I32).to(INDEX)
            else:
                size = const(extent)
            axes.append(Axis(number, self.body.counter("grid", size.hi), size))
        return axes

    def _place(self, operand: CallOperand, position: int) -> None:
        """A block is moved outside all the loops that its index does not depend on."""
        memory, unit = operand.memory, self.unit
        array = self.arrays[self.call.aliases.get(position, position)]
        if operand.index_map is None:
            unit.homes[memory] = array
            return
        graph = operand.index_map
        used = {*graph.results, *(value for node in graph.nodes for value in node.reads)}
        is_volatile = not _read(graph).isdisjoint(self.written)
        varying = [
            axis for axis in self.spread + self.loops if graph.params[axis.number] in used or is_volatile
        ]
        depth = max((k + 1 for k, axis in enumerate(self.loops) if axis in varying), default=0)
        is_constant = not (operand.is_output or memory in self.written or position in self.call.aliases)
        if not (varying or is_volatile or operand.is_output or memory in self.written):
            depth = _BEFORE_THE_GRID
        takes_turns = depth > 0 or (bool(varying) and self.units < math.prod(x.size.hi for x in self.spread))
        with unit.at(operand.source):
            unit.homes[memory] = unit.named(
                f"{array.name if position in self.arrays else memory.name}.block",
                *(Space.LOCAL, memory.dtype, memory.size),
                copies=operand.copies or 1 + takes_turns,
            )
        begun = self.spread + self.loops[:depth] if depth >= 0 else []
        loops, is_first = self.loops[: max(depth, 0)], FALSE
        # An input that can change is fetched again, so that its values do not depend on the units' shares.
        lasts = begun if is_constant else loops if operand.is_output else loops[-1:]
        if is_constant and self.spread and depth >= 0:
            is_first = self._starts_a_share() & all_of(axis.counter.eq(0) for axis in loops)
        block = BlockPipeline(
            *(self.body, operand, array),
            [axis if axis in begun else axis._replace(counter=ZERO) for axis in self.grid],
            loops,
            lasts=lasts,
            is_first=is_first,
            has_contents=not operand.is_output or position in self.call.aliases.values(),
            is_volatile=is_volatile,
            is_wanted=position not in self.unused,
            writer=self.written.get(memory, self.call.source),
        )
        self.blocks[depth].append(block)

    def _starts_a_share(self) -> Expr:
        """Whether the parallel step is the first that its unit takes."""
        sizes = [axis.size.hi for axis in self.spread]
        number = ops.flat([axis.counter for axis in self.spread], tuple(sizes))
        if math.prod(sizes) % self.units == 0:
            return (number % (math.prod(sizes) // self.units)).eq(0)
        return (number * self.units + (self.units - 1)) % math.prod(sizes) < self.units

    def run(self) -> tuple[ops.KernelCall, list[int]]:
        unit = self.unit
        if self.counts_steps:
            unit.emit(isa.Assign(isa.GRID_STEP, ZERO))
        with unit.when(all_of(axis.size > 0 for axis in self.grid)):
            for block in self.blocks[_BEFORE_THE_GRID]:
                block.enter()
            with unit.nested() as step:
                for memory in self.scratch:
                    self.body.declare(memory)
                self._walk(0)
                for memory in self.scratch:
                    self.body.release(memory)
            unit.emit(isa.Spread(tuple(axis.counter for axis in self.spread), tuple(step)))
        kernel, notes = self._fitted(self._kernel())
        given = [k for k in self.outputs if self.arrays[k] in kernel.params]
        updates = tuple(given.index(k) for k in self.call.aliases.values())
        launch = ops.KernelCall(kernel, tuple(unit.sources), updates, sites=tuple(unit.sites), notes=notes)
        return launch, [self.outputs.index(k) for k in given]

    def _walk(self, depth: int) -> None:
        for block in self.blocks[depth]:
            block.enter()
        if depth < len(self.loops):
            with self.unit.loop(self.loops[depth].counter, self.loops[depth].size):
                self._walk(depth + 1)
        else:
            if self.counts_steps:
                self.unit.emit(isa.Assign(isa.GRID_STEP, isa.GRID_STEP + 1))
            self.body.run(self.call.body, arguments(self.grid, self.unit))
        for block in self.blocks[depth]:
            block.leave()

    def _kernel(self) -> isa.Kernel:
        unit = self.unit
        body = drop_copies(tuple(unit.block), unit.temporaries)
        body, shared = share_storage(accumulate_in_place(body, unit.temporaries), unit.temporaries)
        touched = {tile.buffer for step in isa.walk(body) for tile in step.tiles}
        scratch = [self.arrays[k] for k in self.unused if k not in self.call.aliases.values()]
        return isa.Kernel(
            *(isa.Engine.MATRIX, self.units, 1),
            (*self.sizes, *(x for x in self.arrays.values() if x in touched or x not in scratch)),
            (*(x for x in unit.buffers if x in touched and x not in unit.temporaries), *shared),
            without(body, lambda step: isinstance(step, isa.Discard) and step.buffer not in touched),
            stays_in_bounds=False,
            scratch=tuple(x for x in scratch if x in touched),
            in_order=any(site.error is None for site in unit.sites),
            peers=isa.Peers(self.call.chips, tuple(self.body.transfers.names)) if self.has_messages else None,
        )

    def _fitted(self, kernel: isa.Kernel) -> tuple[isa.Kernel, tuple[tuple[str, str], ...]]:
        """Until the kernel fits, drops second buffers that nobody asked for, the largest first."""
        room, single = self.chip.matrix_buffer, list[str]()
        asked = {self.unit.home(x.memory) for x in self.call.operands if x.copies}
        for buffer in sorted(
            (x for x in kernel.buffers if x.copies > 1 and x not in asked), key=lambda x: -x.nbytes
        ):
            if kernel.footprint(Space.LOCAL) > room:
                one = {buffer: dataclasses.replace(buffer, copies=1)}
                buffers = tuple(one.get(x, x) for x in kernel.buffers)
                kernel = dataclasses.replace(kernel, buffers=buffers, body=isa.with_buffers(kernel.body, one))
                single.append(buffer.name)
        check_capacity(kernel, self.chip, self.call.name, list(self.unit.sources))
        parts = [
            f"written in Pallas; it takes {kernel.footprint(Space.LOCAL):,} of {room:,} bytes on "
            f"{self.units} of {self.chip.matrix_units} matrix units",
            f"grid axes {_numbers(self.spread)} are parallel" if self.spread else "no grid axis is parallel",
        ]
        if in_order := [axis for axis in self.loops if axis.number in self.call.parallel]:
            why = (
                "the kernel talks to other chips"
                if self.has_messages
                else "their sizes are not known in advance"
            )
            parts.append(f"axes {_numbers(in_order)} run in order, since {why}")
        if single:
            parts.append(f"there is no room to double-buffer {', '.join(single)}")
        return kernel, (("tiling", "; ".join(parts)),)


def _numbers(axes: Sequence[Axis]) -> list[int]:
    return [axis.number for axis in axes]
