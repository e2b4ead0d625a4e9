"""Merges a loop of launches into one kernel, if they are so small that starting them is most of the time."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import ZERO, const, counter
from xpujax.runtime.ir.isa import Block, Buffer, Kernel, Space, Tile
from xpujax.runtime.ir.program import (
    Launch,
    Program,
    Repeat,
    Step,
    Steps,
    Storage,
    Tensor,
    map_children,
    touched,
    walk,
)
from xpujax.runtime.native.host import REGISTER_BYTES
from xpujax.runtime.native.work import WORTH_SHARING, is_one_loop, work_of

_MOST_STEPS = 32  # LLVM's time grows faster than a function does


def merge_small_loops(program: Program, body_of: Callable[[Kernel], Block]) -> tuple[Program, list[Kernel]]:
    """The new program, and the kernels that were made for it. `body_of` gives what a kernel is to run."""
    small = {x for x in walk(program.steps) if isinstance(x, Repeat) and _is_small(x, body_of)}
    if not small:
        return program, []
    mentions = _mentions(program.steps)
    mentions.update(tensor.storage for tensor in program.arguments + program.results)
    made = []

    def merged(step: Step) -> Step:
        if not (isinstance(step, Repeat) and step in small):
            return map_children(step, lambda steps: tuple(map(merged, steps)))
        launch = _Merger(step, mentions, body_of).launch()
        made.append(launch.kernel)
        return launch

    return dataclasses.replace(program, steps=tuple(map(merged, program.steps))), made


def _mentions(steps: Steps) -> collections.Counter[Storage]:
    return collections.Counter(tensor.storage for step in walk(steps) for tensor in touched(step))


def _is_small(loop: Repeat, body_of: Callable[[Kernel], Block]) -> bool:
    steps = list(walk(loop.body))
    if loop.trips <= 1 or len(steps) > _MOST_STEPS or not all(isinstance(x, Launch | Repeat) for x in steps):
        return False
    kernels = [step.kernel for step in steps if isinstance(step, Launch)]
    return (
        not any(kernel.library for kernel in kernels)
        and all(
            kernel.stays_in_bounds and (kernel.clusters == 1 or work_of(kernel.body, 1).total < WORTH_SHARING)
            for kernel in kernels
        )
        and all(is_one_loop(body_of(kernel)) for kernel in kernels)
    )


class _Merger:
    """Small values that the loop writes become local, where the translator can keep them in registers."""

    def __init__(
        self, loop: Repeat, mentions: Mapping[Storage, int], body_of: Callable[[Kernel], Block]
    ) -> None:
        self.loop, self.body_of = loop, body_of
        launches = [step for step in walk(loop.body) if isinstance(step, Launch)]
        views: dict[Storage, set[tuple[object, int]]] = collections.defaultdict(set)
        for launch in launches:
            for param, tensor in zip(launch.kernel.params, launch.operands, strict=True):
                views[tensor.storage].add((param.dtype, param.size))
        written = {use.tensor.storage for launch in launches for use in launch.uses if use.is_written}
        self.in_registers = {x for x in written if len(views[x]) == 1 and x.backing_bytes <= REGISTER_BYTES}
        self.used_outside = {x for x, count in _mentions(loop.body).items() if count < mentions[x]}
        self.operands: dict[tuple[Storage, object, int], tuple[Buffer, Tensor]] = {}
        self.buffers: list[Buffer] = []

    def launch(self) -> Launch:
        loop = self._step(self.loop, 0)
        params, before, after = {}, [], []
        for buffer, tensor in self.operands.values():
            if buffer.space is Space.GLOBAL:
                params[buffer] = tensor
                continue
            self.buffers.append(buffer)
            if tensor.storage in self.used_outside:
                far = Buffer(f"{buffer.name}_outside", Space.GLOBAL, buffer.dtype, buffer.size)
                params[far], ends = tensor, [Tile(x, ZERO, (1,)) for x in (buffer, far)]
                before.append(isa.Dma((const(buffer.size),), ends[0], ends[1]))
                after.append(isa.Dma((const(buffer.size),), ends[1], ends[0]))
        kernel = Kernel(isa.Engine.CLUSTER, 1, 1, tuple(params), tuple(self.buffers), (*before, loop, *after))
        return Launch("loop", kernel, tuple(params.values()), (self.loop.source,))

    def _step(self, step: Step, depth: int) -> isa.Instruction:
        if isinstance(step, Repeat):
            body = tuple(self._step(inner, depth + 1) for inner in step.body)
            return isa.For(counter(f"repeat{depth}", max(step.trips, 2)), ZERO, const(step.trips), body)
        assert isinstance(step, Launch)
        kernel, prefix = step.kernel, f"k{len(self.buffers)}_"
        own = {
            x: dataclasses.replace(x, name=prefix + x.name, reuses=x.reuses and prefix + x.reuses)
            for x in kernel.buffers
        }
        self.buffers += own.values()
        shared = {
            param: self._operand(param, x) for param, x in zip(kernel.params, step.operands, strict=True)
        }
        return isa.with_buffers(self.body_of(kernel), own | shared)[0]

    def _operand(self, param: Buffer, tensor: Tensor) -> Buffer:
        space = Space.LOCAL if tensor.storage in self.in_registers else Space.GLOBAL
        buffer = Buffer(f"value{len(self.operands)}", space, param.dtype, param.size)
        return self.operands.setdefault((tensor.storage, param.dtype, param.size), (buffer, tensor))[0]
