"""Keeps every access inside its buffer and its view: with one test for a tile, or none if it cannot leave."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, Expr, all_of, const, minimum, var
from xpujax.runtime.ir.isa import Block, Buffer, Instruction, Kernel, Space, Tile
from xpujax.runtime.ir.walk import substitute_all
from xpujax.runtime.sanitize.accesses import Access, Checks, Inputs, accesses, fill, highest
from xpujax.runtime.sanitize.coverage import maybe_unwritten
from xpujax.runtime.sanitize.reports import Scene
from xpujax.runtime.sanitize.requests import requested


@functools.lru_cache(256)
def guarded(kernel: Kernel) -> Kernel:
    """The kernel as it runs without sanitizers. A hand-written one still stays in its buffers."""
    if kernel.stays_in_bounds:
        return kernel
    checks = Checks()
    bounds = Bounds(kernel, checks)

    def guard(block: Block) -> Block:
        kept = (step for step in block if not (isinstance(step, isa.Signal) and step.needs_sanitizers))
        made = (bounds.around(step, [requested(isa.map_blocks(step, guard), checks)]) for step in kept)
        return tuple(itertools.chain.from_iterable(made))

    body = (*scrub(kernel, maybe_unwritten(kernel)), *guard(kernel.body))
    return dataclasses.replace(kernel, body=body, stays_in_bounds=True, faults=tuple(checks.faults))


def scrub(kernel: Kernel, unwritten: set[Buffer]) -> list[Instruction]:
    """Memory that may be read before it is written starts as NaN or -1, so that every run is alike."""
    buffers = () if kernel.stays_in_bounds else filter(unwritten.__contains__, kernel.buffers)
    return [fill(x, const(math.nan if x.dtype.is_float else -1, x.dtype)) for x in buffers]


def _keeps_its_promise(loop: isa.For) -> bool:
    last = highest(loop.stop) - 1
    last -= (last - loop.start.lo) % loop.step if loop.start.is_const else 0
    return loop.counter.lo <= loop.start.lo and last <= loop.counter.hi


class Bounds:
    def __init__(self, kernel: Kernel, checks: Checks, of_views: bool = False) -> None:
        self.checks, self.of_views = checks, of_views
        # A register's bounds are only a promise, and so are a counter's unless its loop bears them out.
        loops = (step for step in isa.walk(kernel.body) if isinstance(step, isa.For))
        unsure = isa.registers(kernel.body) | {loop.counter for loop in loops if not _keeps_its_promise(loop)}
        self.unpromised = {x: var(x.name, x.dtype) for x in unsure}

    def around(
        self, step: Instruction, steps: Sequence[Instruction], on_indices: Sequence[Instruction] = ()
    ) -> list[Instruction]:
        """`steps`, which make the accesses of `step`, behind the checks that these need.

        `on_indices` run once the index tiles are known to be in bounds, before their values are tested.
        """
        own = accesses(step)
        signals = [signal for access in own if not access.tile.index for signal in self._check(access)]
        if self.of_views:
            signals += [
                signal for x in own for limit in x.tile.limits for signal in self._check_view(x, limit)
            ]
        signals += [*on_indices, *(x for access in own if access.tile.index for x in self._check(access))]
        if signals and any(access.writes and access.buffer.space is Space.GLOBAL for access in own):
            # In a block of its own, the translator cannot move the store ahead of its check.
            return [*signals, isa.If(TRUE, tuple(steps))]
        return [*signals, *steps]

    def _check(self, access: Access) -> list[Instruction]:
        inputs, index, first = Inputs(), access.tile.index, access.tile.offset
        shape: isa.Extents = ()
        if index:  # one test for each index, over all the elements that it moves
            shape = tuple(
                n if stride else minimum(n, 1) for n, stride in zip(access.shape, index.strides, strict=True)
            )
            first = dataclasses.replace(access, shape=shape).position(inputs)
        happens = access.happens(inputs) if index else TRUE
        strides = (0 if index and index.strides[d] else x for d, x in enumerate(access.tile.strides))
        part = dataclasses.replace(access, tile=Tile(access.buffer, first, tuple(strides)))
        values = [first, *(n for _, n in part.moving)]
        outside = happens & self._leaves(part, access.buffer.size)
        return self.checks.signal(functools.partial(_explain, part), outside, values, shape, inputs)

    def _check_view(self, access: Access, limit: isa.Limit) -> list[Instruction]:
        along = dataclasses.replace(access, tile=Tile(access.buffer, limit.start, limit.steps))
        values = [access.tile.offset, limit.start, *(n for _, n in along.moving)]
        explain = functools.partial(_explain_view, access, limit)
        return self.checks.signal(explain, self._leaves(along, limit.size), values)

    def _leaves(self, access: Access, size: int) -> Expr:
        """Whether some element's position is not in `range(size)`."""
        parts = (access.tile.offset, access.reach(-1), access.reach(1))
        offset, down, up = substitute_all(parts, self.unpromised)
        # The offset stands alone in both comparisons, since any sum with it could wrap.
        below = offset < -down if highest(-offset - down) > 0 else FALSE
        above = offset >= size - up if highest(offset + up) >= size else FALSE
        return (below | above) & all_of(extent > ZERO for extent in access.shape)


def _first_outside(offset: int, strides: Sequence[int], extents: Sequence[int], size: int) -> list[int]:
    """The coordinates of a tile's first element, in row-major order, that is not in `range(size)`."""
    coordinates = []
    for d, stride in enumerate(strides):
        spans = [s * (n - 1) for s, n in zip(strides[d + 1 :], extents[d + 1 :], strict=False)]
        low, high = offset + sum(min(x, 0) for x in spans), offset + sum(max(x, 0) for x in spans)
        room = size - 1 - high if stride > 0 else low
        coordinates.append(room // abs(stride) + 1 if low >= 0 and high < size else 0)
        offset += stride * coordinates[-1]
    return coordinates


def _position(start: int, strides: Sequence[int], coordinates: Sequence[int]) -> int:
    return start + sum(stride * at for stride, at in zip(strides, coordinates, strict=True))


def _report(access: Access, scene: Scene, index: int, why: str = "") -> str:
    return scene.report(
        f"out-of-bounds {access.verb} of {access.buffer.name}[{index}]{why}",
        scene.event(access.verb, access.origin),
        scene.describe(access.buffer),
    )


def _explain(access: Access, scene: Scene, values: Sequence[int]) -> str:
    strides = [stride for stride, _ in access.moving]
    coordinates = _first_outside(values[0], strides, values[1:], access.buffer.size)
    return _report(access, scene, _position(values[0], strides, coordinates))


def _explain_view(access: Access, limit: isa.Limit, scene: Scene, values: Sequence[int]) -> str:
    moving = [d for d, step in enumerate(limit.steps) if step and access.shape[d].hi > 1]
    steps, strides = ([along[d] for d in moving] for along in (limit.steps, access.tile.strides))
    coordinates = _first_outside(values[1], steps, values[2:], limit.size)
    why = f": position {_position(values[1], steps, coordinates)} is outside {limit.name}"
    return _report(access, scene, _position(values[0], strides, coordinates), why)
