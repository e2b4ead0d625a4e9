"""Rebuilds a program with other storages, since a storage never changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from xpujax.lowering.ir.labels import pass_on
from xpujax.runtime.ir.program import Program, Steps, Storage, Tensor, map_children, map_tensors


def relocated(program: Program, storages: Mapping[Storage, Storage]) -> Program:
    def move(tensor: Tensor) -> Tensor:
        if tensor.storage not in storages:
            return tensor
        moved = Tensor(storages[tensor.storage], tensor.dtype, tensor.shape)
        pass_on([tensor], [moved])
        return moved

    def block(steps: Steps) -> Steps:
        return tuple(map_children(map_tensors(step, move), block) for step in steps)

    arguments, results = (tuple(map(move, tensors)) for tensors in (program.arguments, program.results))
    return dataclasses.replace(program, arguments=arguments, results=results, steps=block(program.steps))
