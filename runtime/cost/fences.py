"""What a fence leaves in flight: the transfers that were started after the last one that it waits for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xpujax.runtime.cost.boxes import Boxes
from xpujax.runtime.cost.tree import Loop, Step
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.expr import Expr

DEEPEST = 16  # trips that are searched for a tag; a deeper pipeline has nothing left to hide


class Level(NamedTuple):
    """A loop around a fence."""

    loop: Loop
    passes: Array  # of each worker through its body
    started: int  # how many of the loop's transfers come before the fence


def in_flight(fence: Step, levels: Sequence[Level], doubled: Mapping[str, str]) -> list[tuple[Step, Array]]:
    """Each transfer, with a share of its whole time. `doubled` has the storage of each doubled buffer."""
    left: list[tuple[Step, Array]] = []
    searching = np.minimum(fence.runs, 1.0)  # the chance that no later transfer was waited for
    latest: dict[tuple[str, bool], list[Step]] = {}
    lags = fence.lags
    for step, depth, lap in _backwards(levels):
        passes, tags = levels[depth].passes, (x for x in (step.tag, step.arrival) if x is not None)
        is_awaited = fence.tag is None or any(_may_be(x, fence.tag, levels, depth, lap) for x in tags)
        if is_awaited and lags:
            is_awaited = lags = False
        if _has_spare_copy(step, doubled, latest) or not is_awaited:
            left.append((step, searching / passes))
            continue
        # Transfers for each run of the fence. If several, all but one pile up; if fewer, it may find none.
        each = np.minimum(step.runs, passes) / np.minimum(np.maximum(fence.runs, 1), passes)
        if each.max() > 1:
            left.append((step, searching * np.maximum(each - 1, 0) / passes))
        searching = searching * np.maximum(1 - each, 0)
        if not searching.any():
            break
    return left


def _backwards(levels: Sequence[Level]) -> Iterator[tuple[Step, int, int]]:
    """The transfers before a fence, latest first, each with its loop's depth and its age in trips."""
    for depth, (loop, _, started) in reversed(list(enumerate(levels))):
        for lap in range(1 + min(DEEPEST, int(loop.trips.max()) - 1) if loop.counters else 1):
            for step in reversed(loop.transfers[: None if lap else started]):
                yield step, depth, lap


def _may_be(own: Expr, tag: Expr, levels: Sequence[Level], depth: int, lap: int) -> bool:
    """Compares a transfer's tag and a fence's on a trip far enough from the first, for the first worker."""
    if own.is_const and tag.is_const:
        return own is tag
    now = {x: min(x.hi, DEEPEST) for level in levels for x in level.loop.counters}
    then = {x: now[x] for level in levels[: depth + 1] for x in level.loop.counters}
    for counter in levels[depth].loop.counters[-1:]:
        then[counter] -= lap
    (least, most), (first, last) = Boxes.point(now).interval(tag), Boxes.point(then).interval(own)
    return bool(first[0] <= most[0] and least[0] <= last[0])


def _has_spare_copy(
    step: Step, doubled: Mapping[str, str], latest: dict[tuple[str, bool], list[Step]]
) -> bool:
    """Whether it belongs to the latest use of a storage with two copies, which nothing waits for yet."""
    buffer, is_inward = staged(step.instruction)
    if buffer.name not in doubled:
        return False
    later = latest.setdefault((doubled[buffer.name], is_inward), [])
    is_latest = all(x is not step and staged(x.instruction)[0].name == buffer.name for x in later)
    later.append(step)
    return is_latest


def staged(step: isa.Instruction) -> tuple[isa.Buffer, bool]:
    """A transfer's buffer that is nearer to the core, and whether that is its target."""
    assert isinstance(step, isa.Dma | isa.Send)
    source, target = step.source.buffer, step.target.buffer
    is_inward = target.space is isa.Space.LOCAL or source.space is isa.Space.GLOBAL
    return (target if is_inward else source), is_inward
