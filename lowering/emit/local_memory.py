"""Lets a kernel's buffers take the storage of ones that are dead."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from xpujax.runtime import isa
from xpujax.runtime.isa import Buffer


def share_storage(
    body: Sequence[isa.Instruction], layouts: Mapping[Buffer, Hashable]
) -> dict[Buffer, Buffer]:
    """Gives the buffers that can reuse another of the same layout, each with its replacement."""
    steps = list(isa.walk(body))
    lives: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        for tile in isa.reads(step) + isa.writes(step):
            lives[tile.buffer] = lives.get(tile.buffer, (position,))[0], position
    carried = {
        tile.buffer for step in steps if isinstance(step, isa.Reduce | isa.Mma) for tile in isa.writes(step)
    }
    for start, step in enumerate(steps):
        if (
            end := start + sum(1 for block in isa.blocks(step) for _ in isa.walk(block))
            if isa.blocks(step)
            else 0
        ):
            for buffer, (first, last) in lives.items():
                stays_inside = start < first and last <= end and buffer not in carried
                if first <= end and last > start and not stays_inside:
                    lives[buffer] = min(first, start), max(last, end + 1)

    shared: dict[Buffer, Buffer] = {}
    busy_until: dict[Buffer, int] = {}
    for buffer in sorted((b for b in layouts if b in lives), key=lives.__getitem__):
        first, last = lives[buffer]
        # A map reads each element before it writes it, so its output may lie over an input that dies there.
        free_by = first if isinstance(steps[first], isa.Map) else first - 1
        host = next(
            (b for b, until in busy_until.items() if until <= free_by and layouts[b] == layouts[buffer]),
            buffer,
        )
        busy_until[host] = max(last, first + 1)
        if host is not buffer:
            shared[buffer] = dataclasses.replace(buffer, reuses=host.name)
    return shared
