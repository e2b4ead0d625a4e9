"""Adds counters to hand-written kernels wherever data decides a branch, a loop's length or a tile's size.

Each worker counts in registers, and adds them to its row of one more argument when it ends. Compiled
kernels get none, so that a profile of a compiled program stays the same as its skip-run.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from xpujax.runtime.cost.counts import Taken, count, counts_of
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import I64, Array
from xpujax.runtime.ir.expr import ONE, ZERO, Expr, all_of, select, var
from xpujax.runtime.ir.isa import Buffer, Kernel, Space, Tile
from xpujax.runtime.ir.program import Launch, Program, Role, Step, Steps, Storage, Tensor, map_children
from xpujax.runtime.ir.source import UNKNOWN
from xpujax.runtime.machine.chip import Chip


class Probes:
    """`program` has the same steps as the one given, and takes `blank()` after that one's arguments."""

    def __init__(self, program: Program) -> None:
        self.tensors: dict[Launch, Tensor] = {}
        self._chip = program.chip
        for launch in program.launches:
            if needs_probes(launch.kernel, program.chip):
                rows = probed(launch.kernel, program.chip).params[-1]
                storage = Storage(Role.ARGUMENT, rows.nbytes, rows.name, UNKNOWN)
                self.tensors[launch] = Tensor(storage, I64, (rows.size,))
        arguments = (*program.arguments, *self.tensors.values())
        steps = self._steps(program.steps)
        self.program = (
            dataclasses.replace(program, steps=steps, arguments=arguments) if self.tensors else program
        )

    def blank(self) -> list[Array]:
        return [np.zeros(tensor.shape, np.int64) for tensor in self.tensors.values()]

    def read(self, filled: Sequence[Array]) -> dict[Step, Sequence[int]]:
        """For each launch, what `taken` understands. The counts of several runs add up."""
        return {launch: counts.tolist() for launch, counts in zip(self.tensors, filled, strict=True)}

    def _steps(self, steps: Steps) -> Steps:
        return tuple(map(self._step, steps))

    def _step(self, step: Step) -> Step:
        if isinstance(step, Launch) and step in self.tensors:
            operands = (*step.operands, self.tensors[step])
            return dataclasses.replace(step, kernel=probed(step.kernel, self._chip), operands=operands)
        return map_children(step, self._steps)


def needs_probes(kernel: Kernel, chip: Chip) -> bool:
    return not kernel.stays_in_bounds and bool(counts_of(kernel, chip).guessed)


def taken(kernel: Kernel, chip: Chip, counted: Sequence[int]) -> Taken:
    """What a launch's counters say."""
    columns = iter(np.array(counted, float).reshape(kernel.clusters * kernel.cores, -1).T)
    return {id(site): [next(columns) for _ in range(_width(site))] for site in _sites(kernel, chip)}


def _width(site: isa.Instruction) -> int:
    return 2 + len(site.extents)


@functools.lru_cache(256)
def _sites(kernel: Kernel, chip: Chip) -> list[isa.Instruction]:
    """The instructions that data decides, and any inside those that could vary."""
    sites: dict[int, isa.Instruction] = {}
    for guessed in count(kernel, chip).guessed:  # kept counts may hold the instructions of a twin
        for step in isa.walk([guessed]):
            is_loop_or_branch = isinstance(step, isa.For | isa.While | isa.If)
            if is_loop_or_branch or not (
                isinstance(step, isa.Signal) or all(x.is_const for x in step.extents)
            ):
                sites[id(step)] = step
    return list(sites.values())


@functools.lru_cache(256)
def probed(kernel: Kernel, chip: Chip) -> Kernel:
    sites = enumerate(_sites(kernel, chip))
    registers = {id(x): [var(f"probe{n}.{k}") for k in range(_width(x))] for n, x in sites}
    row = [register for own in registers.values() for register in own]

    def counting(block: isa.Block) -> tuple[isa.Instruction, ...]:
        steps = ((isa.map_blocks(step, counting), registers.get(id(step))) for step in block)
        return tuple(x for step, own in steps for x in (_counted(step, *own) if own else [step]))

    staged = Buffer("probes.row", Space.LOCAL, I64, len(row))
    rows = Buffer("probes", Space.GLOBAL, I64, kernel.clusters * kernel.cores * len(row))
    worker = isa.cluster_id(kernel.clusters) * kernel.cores + isa.core_id(kernel.cores)
    near, far, before = Tile(staged, ZERO, (1,)), Tile(rows, worker * len(row), (1,)), var("probes.old", I64)
    body: list[isa.Instruction] = [isa.Assign(register, ZERO) for register in row]
    body += [*counting(kernel.body), isa.Dma((ONE * len(row),), near, far, wait=True)]
    for k, register in enumerate(row):
        body += [
            isa.Load(before, Tile(staged, ONE * k)),
            isa.Store(Tile(staged, ONE * k), before + register.to(I64)),
        ]
    body.append(isa.Dma((ONE * len(row),), far, near, wait=True))
    return dataclasses.replace(
        kernel, params=(*kernel.params, rows), buffers=(*kernel.buffers, staged), body=tuple(body)
    )


def _counted(step: isa.Instruction, visits: Expr, runs: Expr, *sizes: Expr) -> Iterator[isa.Instruction]:
    yield isa.Assign(visits, visits + 1)
    if isinstance(step, isa.For | isa.While | isa.If):
        yield dataclasses.replace(step, body=(isa.Assign(runs, runs + 1), *step.body))
        return
    has_elements = all_of(extent > 0 for extent in step.extents)
    for total, amount in zip((runs, *sizes), (ONE, *step.extents), strict=True):
        yield isa.Assign(total, total + select(has_elements, amount, ZERO))
    yield step
