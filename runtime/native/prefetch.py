"""Asks the host's caches for a loop's next tile while the current one is worked on.

The host's own prefetcher follows long runs of memory, but not the short rows of a 2-D tile.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from xpujax.runtime import isa
from xpujax.runtime.expr import Expr, const, terms
from xpujax.runtime.isa import Block, Tile
from xpujax.runtime.native.host import LINE_BYTES, LONG_RUN_BYTES, is_uncached
from xpujax.runtime.native.nest import Core, Nest


@dataclass(frozen=True, slots=True)
class Prefetch(isa.Instruction):
    """No instruction of the chip. It touches no memory, so the tile may lie out of bounds."""

    shape: isa.Extents
    tile: Tile


def with_prefetches(block: Block, counter: Expr | None = None) -> Block:
    """`counter` is the one that moves fastest in the loops around `block`."""
    steps: list[isa.Instruction] = []
    for step in block:
        if isinstance(step, isa.For | isa.Spread):
            own = (step.counter,) if isinstance(step, isa.For) else step.counters
            step = dataclasses.replace(step, body=with_prefetches(step.body, own[-1] if own else None))
        elif counter is not None and isinstance(step, isa.Dma | isa.Map | isa.Reduce):
            tiles = dict.fromkeys(isa.reads(step) + isa.writes(step))
            steps += filter(None, (_next_tile(tile, step.shape, counter) for tile in tiles))
        steps.append(step)
    return tuple(steps)


def _next_tile(tile: Tile, shape: isa.Extents, counter: Expr) -> Prefetch | None:
    buffer, distance = tile.buffer, terms(tile.offset)[0].get(counter)
    if not is_uncached(buffer) or tile.index or not distance:
        return None
    moving = sorted(
        ((s, n.hi) for s, n in zip(tile.strides, shape, strict=True) if s and n.hi > 1), reverse=True
    )
    if len(moving) != 2 or moving[1][0] != 1:
        return None
    (stride, rows), (_, run) = moving
    if run == stride or run * buffer.dtype.itemsize >= LONG_RUN_BYTES:
        return None
    line = LINE_BYTES // buffer.dtype.itemsize
    return Prefetch(
        (const(rows), const(-(-run // line))), Tile(buffer, tile.offset + distance, (stride, line))
    )


def prefetch(core: Core, step: Prefetch) -> None:
    nest = Nest(core, step.shape, [step.tile], width=1)
    with nest.loops(nest.dimensions):
        core.f.prefetch(nest.address(step.tile))
