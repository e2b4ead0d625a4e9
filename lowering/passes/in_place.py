"""Prepares updates to run in place, by removing the later reads of the tensors that they overwrite."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Sequence

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value, depth_first
from xpujax.lowering.ir.rewrite import Replacement, emit, map_graphs, replace, replacement, rewrite

_UPDATES = ops.Scatter | ops.While


def overwritable(graph: Graph, donated: Collection[int]) -> set[Value]:
    """The donated arguments, and what loops carry."""
    carried = (x for node in graph.walk() for region in node.op.regions for x in region.params)
    return {*(graph.params[position] for position in donated), *carried}


def in_place(graph: Graph, donated: Collection[int]) -> Graph:
    if not any(map(_bases, graph.walk())):
        return graph
    untouchable = set(graph.params) - overwritable(graph, donated)
    return map_graphs(_with_own_fills(graph), lambda each: _with_early_reads(each, untouchable))


def _bases(node: Node) -> Sequence[Value]:
    """The values that the node's outputs start as."""
    if isinstance(node.op, ops.Case):
        updated = {x for arm in node.op.regions for inner in arm.nodes for x in _bases(inner)}
        return [x for x in dict.fromkeys(node.captures) if x in updated]
    return node.inputs[: len(node.outputs)] if isinstance(node.op, _UPDATES) else ()


def _with_own_fills(graph: Graph) -> Graph:
    """Where several ops update one constant tensor, each gets its own: filling is cheaper than copying."""
    uses = graph.count_uses()

    def refill(node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, _UPDATES):
            return None
        inputs = list(node.inputs)
        for position, base in enumerate(_bases(node)):
            if base.node and uses[base] > 1 and _is_fill(base):
                (inputs[position],) = emit(base.node.op, base.node.inputs, [base.type])
        return None if tuple(inputs) == node.inputs else emit(node.op, inputs, node.types)

    return rewrite(graph, refill)


def _is_fill(x: Value) -> bool:
    if view := build.static_view(x):
        return view.inputs[0].size == 1
    node = x.made_by(ops.Map)
    return node is not None and not node.inputs


def _with_early_reads(graph: Graph, untouchable: Collection[Value]) -> Graph:
    """A part that is read from a tensor, and needed after the tensor's update, is copied out before it."""
    late = _late_reads(graph, untouchable)
    if not late:
        return graph
    pending, ahead_of = set(graph.nodes), collections.defaultdict(list)
    for view, update in late.items():
        ahead_of[update].append(view)

    def pending_inputs(node: Node) -> list[Node]:
        return [x.node for x in reversed(node.reads) if x.node and x.node in pending]

    order: dict[Node, None] = {}
    for node in graph.nodes:
        for view in ahead_of.get(node, ()):
            needed = list(depth_first(view, pending_inputs)) if view in pending else []
            if node not in needed and not any(each.op.has_effects for each in needed):
                order.update(dict.fromkeys(needed))
                pending.difference_update(needed)
        order[node] = None
        pending.discard(node)
    return replace(dataclasses.replace(graph, nodes=tuple(order)), [_pinned(view) for view in late])


def _pinned(view: Node) -> Replacement:
    """Fusion would read a view where it is used. Behind a barrier, it is read where it stands."""
    return replacement(
        view.outputs, lambda: emit(ops.Barrier(), emit(view.op, view.inputs, view.types), view.types), view
    )


def _late_reads(graph: Graph, untouchable: Collection[Value]) -> dict[Node, Node]:
    """The views that alone keep a tensor alive past its update, each with that update."""
    # When each node's inputs are really read: fusion computes a map or a view where it is used.
    read_at: dict[Node, int] = {}
    readers: dict[Value, list[Node]] = collections.defaultdict(list)
    for position, node in reversed(list(enumerate(graph.nodes))):
        users = readers[node.output] if isinstance(node.op, ops.Map | ops.View) else ()
        read_at[node] = max([position, *map(read_at.__getitem__, users)])
        for value in dict.fromkeys(node.reads):
            readers[value].append(node)
    late: dict[Node, Node] = {}
    for update in graph.nodes:
        for base in _bases(update):
            # A scatter's own operands are fusion's concern.
            since = read_at[update] + isinstance(update.op, ops.Scatter)
            after = [x for x in readers[base] if x is not update and read_at[x] >= since]
            are_parts = all(isinstance(x.op, ops.View) for x in after)
            is_free = base not in untouchable and base not in graph.results
            if is_free and are_parts and sum(x.output.size for x in after) < base.size:
                late.update(dict.fromkeys(after, update))
    return late
