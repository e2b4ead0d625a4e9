"""Lets `x + a @ b` add its products to `x` where the sum is to lie, with no buffer for the product."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, arg
from xpujax.runtime.ir.isa import Block, Buffer, Instruction
from xpujax.runtime.ir.walk import call, find


def accumulate_in_place(body: Block, temporaries: Collection[Buffer]) -> Block:
    steps = list(isa.walk(body))
    uses = collections.Counter(tile.buffer for step in steps for tile in step.tiles)
    in_flight = {x.buffer for step in steps if isinstance(step, isa.Dma | isa.Send) for x in step.tiles}

    def rewritten(block: Block) -> Block:
        done: list[Instruction] = []
        for step in (isa.map_blocks(each, rewritten) for each in block):
            read = {x.buffer for x in step.reads if x.buffer in temporaries and uses[x.buffer] == 2}
            for at, product in enumerate(done) if read and isinstance(step, isa.Map) else ():
                if isinstance(product, isa.Mma) and product.total.buffer in read:
                    joined = _joined(product, step)
                    if joined and _can_wait(product, done[at + 1 :], in_flight):
                        done[at:] = [*done[at + 1 :], *joined]
                        break
            else:
                done.append(step)
        return tuple(done)

    return rewritten(body)


def _can_wait(product: isa.Mma, between: list[Instruction], in_flight: Collection[Buffer]) -> bool:
    """Whether it reads the same after those steps as before them."""
    steps, factors = list(isa.walk(between)), {tile.buffer for tile in product.reads}
    changed = {tile.buffer for step in steps for tile in step.writes}
    changed |= {step.buffer for step in steps if isinstance(step, isa.Discard)}
    changed.update(in_flight if any(isinstance(x, isa.Fence | isa.Message) for x in steps) else ())
    addresses = find([tile.offset for tile in product.reads], "var")
    return factors.isdisjoint(changed) and isa.registers(between).isdisjoint(addresses)


def _joined(product: isa.Mma, step: Instruction) -> Block | None:
    """If all that the step does is add the product to something."""
    if not isinstance(step, isa.Map) or len(step.values) != 1 or step.values[0].op != "add":
        return None
    position = next(k for k, tile in enumerate(step.inputs) if tile.buffer == product.total.buffer)
    total, (target,), own = step.inputs[position], step.outputs, arg(position, product.total.buffer.dtype)
    start = next((x for x, y in (step.values[0].args, step.values[0].args[::-1]) if y is own), None)
    if start is None or own in find([start], "arg") or product.resume is not FALSE:
        return None
    moves = {(s, n): t for s, n, t in zip(total.strides, step.shape, target.strides, strict=True) if n.hi > 1}
    axes = list(zip(product.total.strides, product.m + product.n, strict=True))
    if total.offset is not ZERO or product.total.offset is not ZERO or moves.keys() != set(axes):
        return None
    strides = tuple(moves[axis] for axis in axes)
    is_dense = strides[len(product.m) :] == isa.dense_strides([extent.hi for extent in product.n])
    if not is_dense or any(tile.buffer == target.buffer for tile in product.reads):
        return None
    others = step.inputs[:position] + step.inputs[position + 1 :]
    renumbered = [arg(k - (k > position), tile.buffer.dtype) for k, tile in enumerate(step.inputs)]
    first = dataclasses.replace(step, inputs=others, values=call([start], renumbered))
    return first, dataclasses.replace(
        product, total=dataclasses.replace(target, strides=strides), resume=TRUE
    )
