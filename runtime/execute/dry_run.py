"""Runs only what decides a hand-written kernel's branches, loops and sizes, to count those."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from xpujax.runtime.cost.probes import probed
from xpujax.runtime.errors import SanitizerError
from xpujax.runtime.execute.executor import Executor
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.expr import Expr
from xpujax.runtime.ir.isa import Block, Buffer, Instruction, Kernel
from xpujax.runtime.ir.program import Launch, Program, Role, Storage, Tensor
from xpujax.runtime.ir.source import UNKNOWN
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.sanitize.accesses import controls


def skeleton(kernel: Kernel, chip: Chip) -> Kernel:
    """The kernel with probes, less all that they do not depend on. Its last parameter takes their counts."""
    kernel = probed(kernel, chip)
    needed: set[Buffer | Expr] = {kernel.params[-1]}

    def kept(block: Block) -> Block:
        steps: list[Instruction] = []
        for step in (isa.map_blocks(each, kept) for each in reversed(block)):
            sets = {*(tile.buffer for tile in step.writes), *isa.registers([step])}
            if any(step.blocks) or isinstance(step, isa.Barrier) or needed & sets:
                needed.update(
                    (tile.buffer for tile in step.reads), find([*controls(step), *step.computed], "var")
                )
                steps.append(step)
        return tuple(reversed(steps))

    known, body = 0, kernel.body
    while known < len(needed):  # a loop can pass a value to a step before it
        known, body = len(needed), kept(kernel.body)
    needed.update(tile.buffer for step in isa.walk(body) for tile in step.writes)
    storages = {x.storage for x in needed if isinstance(x, Buffer)}
    params, buffers = (
        tuple(x for x in each if x.storage in storages) for each in (kernel.params, kernel.buffers)
    )
    return dataclasses.replace(kernel, params=params, buffers=buffers, body=body, dry_run=None)


def dry_run(skeleton: Kernel, operands: Mapping[Buffer, Array], chip: Chip) -> Sequence[int] | None:
    """None if these operands lead it astray."""
    *given, counts = skeleton.params
    arrays = [*(np.array(operands[x]).reshape(-1) for x in given), np.zeros(counts.size, np.int64)]
    tensors = tuple(
        Tensor(Storage(Role.ARGUMENT, x.nbytes, x.name, UNKNOWN), x.dtype, (x.size,)) for x in skeleton.params
    )
    try:
        Executor(Program("dry run", chip, tensors, (), (Launch("dry run", skeleton, tensors, (UNKNOWN,)),)))(
            arrays, 1
        )
    except SanitizerError:
        return None
    return [int(count) for count in arrays[-1]]
