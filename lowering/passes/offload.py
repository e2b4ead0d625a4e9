"""Decides which tensors lie in the host's memory, from the values that the user sent there."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import emit, rewrite_each


def offload(graph: Graph, on_host: Collection[int]) -> Graph:
    """`on_host` are the parameters that start there."""
    moves = {node.op for node in graph.find(ops.Offload)}
    if not moves:
        return graph
    if ops.TO_HOST not in moves and not on_host:  # there is nothing to fetch
        return rewrite_each(graph, ops.Offload, lambda node: node.inputs)
    return rewrite_each(graph, ops.Scatter, _stack_on_host)


def _stack_on_host(node: Node[ops.Scatter]) -> Sequence[Value] | None:
    """Storing an offloaded value in a tensor, as a scan does, offloads that tensor instead."""
    count = len(node.outputs)
    updates = [_before_offloading(x) for x in node.inputs[count : 2 * count]]
    on_chip = [x for x in updates if x is not None]
    if len(on_chip) < count:
        return None
    inputs = (*node.inputs[:count], *on_chip, *node.inputs[2 * count :])
    return emit(ops.TO_HOST, emit(node.op, inputs, node.types), node.types)


def _before_offloading(value: Value) -> Value | None:
    """The same elements, if `value` is an offloaded value or a view of one."""
    node = value.node
    if node and node.op == ops.TO_HOST:
        return node.inputs[node.outputs.index(value)]
    if (view := value.made_by(ops.View)) and (whole := _before_offloading(view.inputs[0])):
        return emit(view.op, (whole, *view.inputs[1:]), view.types)[0]
    return None
