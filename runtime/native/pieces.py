"""Reads in place a tile that the chip puts together from pieces, as for a concatenation or padding.

The `Map` that reads it is cut where the pieces meet. Each part then knows which of them it selects.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import ZERO, arg, const, lane, postorder
from xpujax.runtime.ir.isa import Block, Instruction, Space, Tile
from xpujax.runtime.ir.walk import find, substitute_all
from xpujax.runtime.native.reshaping import is_order_free
from xpujax.runtime.native.widths import LONGEST_BODY


def read_pieces_in_place(kernel: isa.Kernel) -> Block:
    steps, mutable = list(isa.walk(kernel.body)), {x.name for x in isa.registers(kernel.body)}
    reads = collections.Counter(tile.buffer for step in steps for tile in step.reads)
    writes = collections.Counter(tile.buffer for step in steps for tile in step.writes)

    def pieces_of(tile: Tile, step: isa.Map, before: Sequence[Instruction]) -> list[isa.Dma]:
        """The transfers that are all there is to `tile`, if the place and time of each do not matter."""
        found = [x for x in before if isinstance(x, isa.Dma) and x.target.buffer == tile.buffer]
        is_private = tile.buffer.space is Space.LOCAL and (reads[tile.buffer], writes[tile.buffer]) == (
            1,
            len(found),
        )
        if not is_private or len(found) < 2 or not _fill_rows(found, tile, step.shape):
            return []
        sources = [x.source for x in found]
        if any(x.index or x.buffer.space is not Space.GLOBAL or writes[x.buffer] for x in sources):
            return []
        variables = find([*step.shape, *(x.offset for x in sources)], "var")
        return found if mutable.isdisjoint(x.name for x in variables) else []

    def rewritten(block: Block) -> Block:
        done: list[Instruction] = []
        for step in block:
            if isinstance(step, isa.Map):
                pieces = {tile: found for tile in step.inputs if (found := pieces_of(tile, step, done))}
                if pieces and is_order_free(step) and (parts := _cut(step, pieces)):
                    done = [x for x in done if not any(x in found for found in pieces.values())] + parts
                    continue
            done.append(isa.map_blocks(step, rewritten))
        return tuple(done)

    return rewritten(kernel.body)


def _fill_rows(pieces: Sequence[isa.Dma], tile: Tile, shape: isa.Extents) -> bool:
    """Whether they follow one another along the last dimension, and make up just `tile`."""
    if tile.index or tile.offset is not ZERO or tile.strides != isa.dense_strides([n.hi for n in shape]):
        return False
    end = ZERO
    for piece in pieces:
        target = piece.target
        if target.index or (target.offset, target.strides, piece.shape[:-1]) != (
            end,
            tile.strides,
            shape[:-1],
        ):
            return False
        if not piece.shape or not piece.shape[-1].is_const or piece.shape[-1].hi < 1:
            return False
        end += piece.shape[-1]
    return end is shape[-1]


def _cut(step: isa.Map, pieces: Mapping[Tile, Sequence[isa.Dma]]) -> list[isa.Map]:
    """No parts, if together they would be too long to be worth compiling."""
    cuts = sorted({x.target.offset.raw for found in pieces.values() for x in found} | {step.shape[-1].raw})
    if (len(cuts) - 2) * len(postorder(step.values)) > LONGEST_BODY:
        return []
    return [_part(step, pieces, start, end) for start, end in itertools.pairwise(cuts)]


def _part(step: isa.Map, pieces: Mapping[Tile, Sequence[isa.Dma]], start: int, end: int) -> isa.Map:
    def read(tile: Tile) -> Tile:
        if tile not in pieces:
            return _moved(tile, start)
        piece = [x for x in pieces[tile] if x.target.offset.raw <= start][-1]
        return _moved(piece.source, start - piece.target.offset.raw)

    last = len(step.shape) - 1
    lanes = {x: lane(last, end - start) + start for x in find(step.values, "lane") if x.dimension == last}
    values = substitute_all(step.values, lanes)
    used = find(values, "arg")
    return dataclasses.replace(
        step,
        shape=(*step.shape[:-1], const(end - start)),
        inputs=tuple(read(step.inputs[x.position]) for x in used),
        outputs=tuple(_moved(tile, start) for tile in step.outputs),
        values=substitute_all(values, {x: arg(k, x.dtype) for k, x in enumerate(used)}),
    )


def _moved(tile: Tile, distance: int) -> Tile:
    """Along its last dimension."""
    offset = tile.offset + distance * tile.strides[-1]
    return dataclasses.replace(tile, offset=offset, index=tile.index and _moved(tile.index, distance))
