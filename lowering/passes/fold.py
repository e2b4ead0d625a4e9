"""Constant folding: splats become immediates, and integer arithmetic on them is worked out.

Float arithmetic is left for the chip, so that a constant never rounds differently from a variable.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import emit, rewrite, splice
from xpujax.runtime.ir.expr import Expr, arg
from xpujax.runtime.ir.walk import call


def fold(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def _with_immediates(
    exprs: Sequence[Expr], inputs: Sequence[Value]
) -> tuple[tuple[Expr, ...], list[Value]] | None:
    """`exprs` with splats written in, and the inputs that they still read; None if no input is a splat."""
    splats = [build.splat_of(x) for x in inputs]
    if all(splat is None for splat in splats):
        return None
    exprs = call(
        exprs,
        [arg(k, x.dtype) if s is None else s for k, (x, s) in enumerate(zip(inputs, splats, strict=True))],
    )
    return build.without_unread(exprs, inputs)


def _fold(node: Node) -> Sequence[Value] | None:
    op, inputs = node.op, node.inputs
    match op:
        case ops.Map() if inputs:
            exprs, inputs_left = _with_immediates([op.expr], inputs) or ((op.expr,), list(inputs))
            if exprs[0].op == "arg":
                return [inputs_left[exprs[0].position]]
            if len(inputs_left) < len(inputs):
                return [build.generate(node.output.shape, exprs[0], inputs_left)]
        case ops.View():
            folded = _with_immediates(op.coordinates, inputs[1:])
            if folded or build.splat_of(inputs[0]) is not None:
                return [build.view(inputs[0], node.output.shape, *(folded or (op.coordinates, inputs[1:])))]
        case ops.Scatter():
            tensors = 2 * len(node.outputs)
            if folded := _with_immediates((op.valid, *op.coordinates), inputs[tensors:]):
                (valid, *coordinates), indices = folded
                scatter = dataclasses.replace(op, valid=valid, coordinates=tuple(coordinates))
                return emit(scatter, (*inputs[:tensors], *indices), node.types)
        case ops.Case() if (index := build.splat_of(inputs[0])) is not None:
            return splice(op.regions[index.raw if 0 <= index.raw < len(op.regions) else -1], [])
    return None
