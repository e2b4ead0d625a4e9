"""Passes over `while` loops: what they need not carry, and how often they run."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.patterns import Const, Elementwise, Operand
from xpujax.lowering.ir.rewrite import emit, rewrite, rewrite_each
from xpujax.runtime.ir.expr import Expr, counter

_COUNTER, _CONSTANT = Operand(lambda x: x.dtype.is_integer), Const()
_TEST = Elementwise(("lt", "le", "gt", "ge"), _COUNTER, _CONSTANT)
_STEP = Elementwise(("add", "sub"), _COUNTER, _CONSTANT)


def drop_invariants(graph: Graph) -> Graph:
    """A value that the body passes on unchanged is read from outside instead of being carried."""
    return rewrite(graph, _drop_invariants) if graph.has(ops.While) or graph.has(ops.Hlo) else graph


def _drop_invariants(node: Node) -> Sequence[Value] | None:
    if not (node.op.name == "while" if isinstance(node.op, ops.Hlo) else isinstance(node.op, ops.While)):
        return None
    test, body = node.op.regions
    carried = [k for k, param in enumerate(body.params) if param is not body.results[k]]
    if len(carried) == len(node.inputs):
        return None

    def narrowed(region: Graph, results: Sequence[Value]) -> Graph:
        outside = dict(zip(region.params, node.inputs, strict=True))
        params = tuple(region.params[k] for k in carried)
        for param in params:
            del outside[param]
        return rewrite(Graph(params, region.nodes, tuple(results)), lambda _: None, outside)

    regions = narrowed(test, test.results), narrowed(body, [body.results[k] for k in carried])
    inputs = [node.inputs[k] for k in carried]
    outputs = emit(dataclasses.replace(node.op, regions=regions), inputs, [x.type for x in inputs])
    final = dict(zip(carried, outputs, strict=True))
    return [final.get(k, value) for k, value in enumerate(node.inputs)]


def count_trips(graph: Graph) -> Graph:
    """Finds the loops that step an integer from one constant to another."""
    return rewrite_each(rewrite_each(graph, ops.While, _count_trips), ops.While, _with_one_counter)


def _with_one_counter(loop: Node[ops.While]) -> Sequence[Value] | None:
    """`fori_loop` counts twice, and each count takes a launch."""
    known, params = counters(loop), loop.op.regions[1].params
    keys = [(known[x], x.dtype) if x in known else x for x in params]
    first = [keys.index(key) for key in keys]
    if (kept := sorted(set(first))) == first:
        return None

    def narrowed(region: Graph, results: Sequence[Value]) -> Graph:
        same = {
            x: region.params[k]
            for x, k in zip(region.params, first, strict=True)
            if x is not region.params[k]
        }
        return rewrite(
            Graph(tuple(region.params[k] for k in kept), region.nodes, tuple(results)), lambda _: None, same
        )

    test, body = loop.op.regions
    regions = narrowed(test, test.results), narrowed(body, [body.results[k] for k in kept])
    inputs = [loop.inputs[k] for k in kept]
    outputs = emit(dataclasses.replace(loop.op, regions=regions), inputs, [x.type for x in inputs])
    return [outputs[kept.index(k)] for k in first]


def _count_trips(node: Node[ops.While]) -> Sequence[Value] | None:
    test, body = node.op.regions
    tested = _TEST.match(test.results[0])
    if node.op.trips is not None or test.has_effects or not tested or tested[_COUNTER] not in test.params:
        return None
    position = test.params.index(tested[_COUNTER])
    start, stepped = build.splat_of(node.inputs[position]), _STEP.match(body.results[position])
    if start is None or not stepped or stepped[_COUNTER] is not body.params[position]:
        return None
    step = stepped[_CONSTANT].raw * (1 if stepped[_STEP] == "add" else -1)
    if step == 0 or (step > 0) != (tested[_TEST] in ("lt", "le")):
        return None  # it does not approach its bound
    stop = tested[_CONSTANT].raw + {"le": 1, "ge": -1}.get(tested[_TEST], 0)
    trips = max(0, -((start.raw - stop) // step))
    lowest, highest = start.dtype.limits
    if not lowest <= start.raw + trips * step <= highest or trips >= 1 << 63:
        return None  # the counter wraps
    return emit(ops.While(trips, regions=node.op.regions), node.inputs, node.types) if trips else node.inputs


def counters(loop: Node[ops.While]) -> dict[Value, Expr]:
    """The body's parameters that step evenly from a constant, as indices in terms of the trip."""
    body, found = loop.op.regions[1], {}
    for init, param, result in zip(loop.inputs, body.params, body.results, strict=True):
        start, stepped = build.splat_of(init), _STEP.match(result)
        if (
            (loop.op.trips or 0) > 1
            and start is not None
            and not param.rank
            and stepped
            and stepped[_COUNTER] is param
        ):
            step = stepped[_CONSTANT].raw * (1 if stepped[_STEP] == "add" else -1)
            position = counter("trip", loop.op.trips or 0) * step + start.raw
            if param.dtype.limits[0] <= position.lo and position.hi <= param.dtype.limits[1]:
                found[param] = position
    return found
