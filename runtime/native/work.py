"""How much a kernel does, and whether that depends on who does it."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import postorder
from xpujax.runtime.ir.walk import find

WORTH_SHARING = 150_000  # scalar operations; a smaller launch is over before another thread gets to it


class Work(NamedTuple):
    """Scalar operations, roughly. They only decide how the host goes about a launch."""

    total: int
    own: int  # outside the routines that kernels share


def work_of(block: isa.Block, workers: int) -> Work:
    total = own = 0
    for step in block:
        if isinstance(step, isa.Spread):
            times, parts = math.prod(counter.hi + 1 for counter in step.counters), [work_of(step.body, 1)]
        elif step.blocks:
            trips = (step.stop.hi - step.start.lo) // step.step if isinstance(step, isa.For) else 8
            times, parts = min(max(trips, 1), 1 << 20), [work_of(inner, workers) for inner in step.blocks]
        else:
            operations = math.prod(extent.hi for extent in step.extents) * (len(postorder(step.computed)) + 1)
            times, parts = (
                workers,
                [Work(operations + 16, 16 if isinstance(step, isa.Mma) else operations + 16)],
            )
        total += times * sum(part.total for part in parts)
        own += times * sum(part.own for part in parts)
    return Work(total, own)


def is_one_loop(body: isa.Block) -> bool:
    """Whether workers differ only in their share of one `Spread`, so that one can do the work of many."""
    if len(body) != 1 or not isinstance(body[0], isa.Spread):
        return False
    steps = list(isa.walk(body))
    exprs = [x for step in steps for x in (*step.computed, *step.controls, *step.extents)]
    exprs += [x.read_if for step in steps for x in step.operands]
    exprs += [x.offset for step in steps for x in step.tiles]
    is_alone = not any(isinstance(step, isa.Barrier | isa.Signal) for step in steps)
    return is_alone and all(variable.name not in ("core", "cluster") for variable in find(exprs, "var"))
