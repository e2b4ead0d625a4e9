"""Copy propagation: instructions read and write a ref directly, wherever that changes no value.

A load is written as a copy into a temporary, and a store as a copy out of one, which is always right.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import ZERO, Expr
from xpujax.runtime.ir.isa import Block, Buffer, Instruction, Tile
from xpujax.runtime.ir.walk import find


def drop_copies(body: Block, temporaries: Collection[Buffer]) -> Block:
    return _Dropper(body, temporaries).block(body)


def without(block: Block, is_needless: Callable[[Instruction], bool]) -> Block:
    kept = (step for step in block if not is_needless(step))
    return tuple(isa.map_blocks(step, lambda inner: without(inner, is_needless)) for step in kept)


def copied(step: Instruction) -> tuple[Tile, Tile] | None:
    """The source and the target, if the step is a copy between two places with one layout."""
    match step:
        case isa.Map(inputs=(source,), outputs=(target,), values=(value,)):
            if value.op == "arg" and source.strides == target.strides:
                return source, target
    return None


def overwrites_in_step(step: Instruction, buffer: Buffer, output: Tile) -> bool:
    """Whether the step reads each element of `buffer`, if at all, only as it writes that one of `output`."""
    reads = [tile for tile in step.reads if tile.buffer == buffer]
    is_aligned = all((tile.offset, tile.strides) == (output.offset, output.strides) for tile in reads)
    return not reads or (isinstance(step, isa.Map) and is_aligned)


def _moved(step: Instruction, temporary: Buffer, home: Tile) -> Instruction:
    def move(tile: Tile) -> Tile:
        if tile.buffer != temporary:
            return tile
        return dataclasses.replace(
            tile, buffer=home.buffer, offset=home.offset + tile.offset, origin=home.origin
        )

    return isa.with_parts((step,), {Tile: move})[0]


class _Uses:
    """What an instruction touches, with all that it holds."""

    def __init__(self, step: Instruction, in_flight: Iterable[Buffer]) -> None:
        inside = list(isa.walk([step]))
        self.step = step
        self.reads = collections.Counter(tile.buffer for x in inside for tile in x.reads)
        self.changes: set[Buffer | Expr] = {tile.buffer for x in inside for tile in x.writes}
        self.changes.update(isa.registers([step]), (x.buffer for x in inside if isinstance(x, isa.Discard)))
        # An access keeps its side of a wait, or the sanitizers would not see that it is on the wrong one.
        self.changes.update(in_flight if any(isinstance(x, isa.Fence | isa.Message) for x in inside) else ())
        self.signals = any(isinstance(x, isa.Signal) for x in inside)

    def touches(self, buffers: Collection[Buffer]) -> bool:
        return any(buffer in self.reads or buffer in self.changes for buffer in buffers)


class _Dropper:
    def __init__(self, body: Block, temporaries: Collection[Buffer]) -> None:
        steps = list(isa.walk(body))
        self.reads = collections.Counter(tile.buffer for step in steps for tile in step.reads)
        writes = collections.Counter(tile.buffer for step in steps for tile in step.writes)
        self.made_once = {buffer for buffer in temporaries if writes[buffer] == 1}
        self.in_flight = isa.asynchronous_buffers(body)

    def block(self, block: Block) -> Block:
        steps = [self._uses(isa.map_blocks(step, self.block)) for step in block]
        for drop in (self._drop_load, self._drop_store):
            position = 0
            while position < len(steps):
                ends = copied(steps[position].step)
                if not (ends and drop(steps, position, *ends)):
                    position += 1
        return tuple(x.step for x in steps)

    def _uses(self, step: Instruction) -> _Uses:
        return _Uses(step, self.in_flight)

    def _drop_load(self, steps: list[_Uses], position: int, source: Tile, target: Tile) -> bool:
        value, remaining = target.buffer, self.reads[target.buffer]
        # A copy that fills only a part, as in a concatenation, leaves readers that reach past the source.
        is_whole = target.offset is ZERO and value.size == _span(steps[position].step, target)
        if value not in self.made_once or not is_whole:
            return False
        needs, readers = {source.buffer, *find([source.offset], "var")}, []
        for at in range(position + 1, len(steps)):
            if not remaining:
                break
            if not needs.isdisjoint(steps[at].changes):
                return False
            if value in steps[at].reads:
                remaining -= steps[at].reads[value]
                readers.append(at)
        if remaining:
            return False
        for at in readers:
            steps[at] = self._uses(_moved(steps[at].step, value, source))
        self.reads[source.buffer] += self.reads[value] - 1
        del steps[position]
        return True

    def _drop_store(self, steps: list[_Uses], position: int, source: Tile, target: Tile) -> bool:
        """The value's maker writes to the ref: where it stands if it can, or else where the copy does."""
        value, home = source.buffer, target.buffer
        at = next((at for at in reversed(range(position)) if value in steps[at].changes), None)
        is_whole = source.offset is ZERO and value.size == math.prod(
            n.hi for n in steps[position].step.extents
        )
        if value not in self.made_once or self.reads[value] != 1 or at is None or not is_whole:
            return False
        maker, between = _moved(steps[at].step, value, target), steps[at + 1 : position]
        outputs = [tile for tile in maker.writes if tile.buffer == home]
        if len(outputs) != 1 or not overwrites_in_step(maker, home, outputs[0]):
            return False
        needs = {home, *find([target.offset], "var")}
        if not any(x.signals or x.touches([home]) or not needs.isdisjoint(x.changes) for x in between):
            steps[at] = self._uses(maker)
            del steps[position]
            return True
        offsets = [tile.offset for tile in steps[at].step.tiles]
        inputs = {*steps[at].reads, *find([*maker.computed, *offsets], "var")}
        others = [tile.buffer for tile in steps[at].step.writes]
        if any(x.touches(others) or not inputs.isdisjoint(x.changes) or x.step.blocks for x in between):
            return False
        steps[at : position + 1] = [*between, self._uses(maker)]
        return True


def _span(step: Instruction, tile: Tile) -> int:
    """The elements from the tile's first to its last, gaps included."""
    return 1 + sum((n.hi - 1) * stride for n, stride in zip(step.extents, tile.strides, strict=True))
