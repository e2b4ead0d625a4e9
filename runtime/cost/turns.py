"""Finds cores that take turns between barriers.

A barrier waits for the slowest core of each trip, which need not be the core that is slowest on average.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xpujax.runtime.cost.boxes import Boxes
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.expr import Expr

_MOST_CELLS = 1024  # runs of like trips that are looked at; those stand for any that follow


def turns(timed: Sequence[tuple[Boxes, Array]], counters: Sequence[Expr], cores: int) -> Array:
    """For each worker's cluster, the sum of each trip's longest time over the longest sum of times.

    `timed` has the seconds of one run in each box, and `counters` number the trips, outermost first.
    """
    edges, room = {}, _MOST_CELLS
    for counter in reversed(counters):
        ends = [end + shift for boxes, _ in timed for shift, end in enumerate(boxes.ranges[counter])]
        edges[counter] = np.unique(np.concatenate([[0, counter.hi + 1], *ends]))[: room + 1]
        room //= len(edges[counter]) - 1

    # A box adds its time to a block of cells: marked at the corners here, and filled in by running sums.
    workers = timed[0][0].workers
    shape, places, marks = (workers, *map(len, edges.values())), [], []
    for boxes, seconds in timed:
        corners, signed = [boxes.worker], [boxes.points * seconds]
        for counter, cuts in edges.items():
            first, last = boxes.ranges[counter]
            sides = [cuts[:-1].searchsorted(end) for end in (first, last + 1)]
            corners = [corner * len(cuts) + side for corner in corners for side in sides]
            signed = [each / length for each in signed for length in (last - first + 1, first - last - 1)]
        places += corners
        marks += signed
    cells = np.bincount(np.concatenate(places), np.concatenate(marks), math.prod(shape)).reshape(shape)
    for axis, cuts in enumerate(edges.values(), 1):
        trips = np.diff(cuts, append=cuts[-1]).reshape(-1, *(1,) * (len(edges) - axis))
        cells = cells.cumsum(axis) * trips

    cells = cells.reshape(workers // cores, cores, -1)
    in_turn, side_by_side = cells.max(1).sum(1), cells.sum(2).max(1)
    ratio = np.divide(in_turn, side_by_side, out=np.ones(len(cells)), where=side_by_side > 0)
    return np.repeat(np.clip(ratio, 1, cores), cores)
