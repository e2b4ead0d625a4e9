"""Adds up across chips once, after a loop, what the loop only adds up over its trips.

That is gradient accumulation: each chip keeps a running total of its own part.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.patterns import Elementwise, Operand
from xpujax.lowering.ir.rewrite import building, current_block, emit, rewrite_each
from xpujax.lowering.loops.carries import Carry, Loop, carries_of, emit_loop
from xpujax.lowering.passes.dce import dce
from xpujax.runtime.ir.dtypes import BF16, DType
from xpujax.runtime.ir.expr import Expr, arg

_TOTAL, _TERM = Operand(), Operand()
_SUM = Elementwise("add", _TOTAL, _TERM)


class _Term(NamedTuple):
    """A term of the sum, as a chip's own part and the way from a total of those parts to a total of terms."""

    own: Value
    finish: Callable[[Value], Value]


def defer_sums(graph: Graph) -> Graph:
    return rewrite_each(graph, ops.While, _deferred) if graph.has(ops.Collective) else graph


def _deferred(loop: Loop) -> Sequence[Value] | None:
    test, body = loop.op.regions
    uses, carries, terms = test.count_uses() + body.count_uses(), carries_of(loop), dict[int, _Term]()
    for k, carry in enumerate(carries if loop.op.trips != 1 else ()):
        sums = (found[_TERM] for found in _SUM.matches(carry.result) if found[_TOTAL] is carry.param)
        added = next(sums, None) if carry.is_private(uses) and _has_range(carry.param.dtype) else None
        if added and (term := _as_term(added, body, uses)):
            terms[k] = term
    if not terms:
        return None
    nodes = list(body.nodes)
    for k, term in terms.items():
        dtype = carries[k].param.dtype
        new = Carry.starting_as(build.full(term.own.shape, 0, dtype))
        with building() as block:
            block.source, block.label = _maker(carries[k].result).source, "add"
            total = build.elementwise(lambda x, y: x + y, new.param, build.convert(term.own, dtype))
        carries[k] = new._replace(result=total)
        nodes += block.nodes
    inner = dce(Graph(tuple(x.param for x in carries), tuple(nodes), tuple(x.result for x in carries)))
    carries = [x._replace(result=result) for x, result in zip(carries, inner.results, strict=True)]
    outputs = list(emit_loop(loop, carries, inner.nodes))
    for k, term in terms.items():
        outputs[k] = build.elementwise(lambda x, y: x + y, loop.inputs[k], term.finish(outputs[k]))
    return outputs


def _has_range(dtype: DType) -> bool:
    """In float16, one chip's total may overflow where the total of all chips does not."""
    return dtype.is_integer or (dtype.is_float and (dtype.bits >= 32 or dtype is BF16))


def _maker(value: Value) -> Node:
    assert value.node
    return value.node


def _as_term(value: Value, body: Graph, uses: collections.Counter[Value]) -> _Term | None:
    """Looks through what commutes with a sum: views, and conversions that lose nothing."""
    node = value.node
    if not node or node not in body.nodes or uses[value] > 1 or len(node.outputs) > 1:
        return None
    op = node.op
    if isinstance(op, ops.Collective):
        return _Term(node.inputs[0], lambda total: _summed(node, total)) if _adds(op) else None
    is_widening = isinstance(op, ops.Map) and len(node.inputs) == 1 and _is_widening(op.expr)
    if not (is_widening or build.static_view(value)) or not (inner := _as_term(node.inputs[0], body, uses)):
        return None
    if is_widening:
        return inner
    return _Term(inner.own, lambda total: emit(op, [inner.finish(total)], [(total.dtype, value.shape)])[0])


def _is_widening(expr: Expr) -> bool:
    narrow = expr.args[0] if expr.op == "convert" else expr
    return (
        narrow.op == "arg"
        and narrow.dtype.is_float
        and expr.dtype.is_float
        and expr.dtype.bits >= 32 >= narrow.dtype.bits
    )


def _adds(op: ops.Collective) -> bool:
    return (
        len(op.combine) == 1
        and op.combine[0].op == "add"
        and ops.identity(op.combine, op.combine[0].dtype) is not None
    )


def _summed(collective: Node, total: Value) -> Value:
    assert isinstance(collective.op, ops.Collective)
    block, add = current_block(), arg(0, total.dtype) + arg(1, total.dtype)
    block.source, block.label = collective.source, collective.label
    op = dataclasses.replace(collective.op, combine=(add,))
    return emit(op, [total], [(total.dtype, collective.output.shape)])[0]
