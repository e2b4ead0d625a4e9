"""Moves work out of a loop if no trip changes it, and into one if it only spreads a little data wide."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from xpujax.lowering.ir import ops
from xpujax.lowering.ir.elements import is_elementwise
from xpujax.lowering.ir.graph import Graph, Node, Value, depth_first
from xpujax.lowering.ir.rewrite import building, current_block, emit, rewrite, rewrite_each, splice
from xpujax.lowering.loops.carries import Loop, carries_of, emit_loop
from xpujax.runtime.ir.expr import is_costly, postorder

_CHEAP = 32  # ops that fuse into their reader at next to no cost
_EXPANDING = 4  # how many times a value must outnumber the elements that it is made from

_MOVABLE = ops.Regular | ops.Sort | ops.TopK | ops.Collective | ops.Constant | ops.ChipConstant


def hoist_invariants(graph: Graph) -> Graph:
    """Runs once, before the loop, what every trip would do alike. Its results stay in memory meanwhile."""
    return rewrite_each(graph, ops.While, _hoisted)


def _hoisted(loop: Loop) -> Sequence[Value] | None:
    body = loop.op.regions[1]
    varying, invariant = set(body.params), dict[Node, None]()
    for node in body.nodes:
        if isinstance(node.op, _MOVABLE) and varying.isdisjoint(node.inputs):
            invariant[node] = None
        else:
            varying.update(node.outputs)

    def inputs_of(node: Node) -> Iterator[Node]:
        return (x.node for x in node.inputs if x.node and x.node in invariant)

    hoisted: set[Node] = set()
    for node in reversed(invariant):
        if node not in hoisted and _is_work(node):
            hoisted.update(depth_first(node, inputs_of))
    if not hoisted or loop.op.trips == 1:
        return None
    current_block().nodes += [node for node in invariant if node in hoisted]
    return emit_loop(loop, carries_of(loop), [node for node in body.nodes if node not in hoisted])


def _is_work(node: Node) -> bool:
    """Whether it takes time of its own. What fuses into its readers for free is better left beside them."""
    if isinstance(node.op, ops.Map):
        narrows = node.output.dtype.is_float and node.output.nbytes < sum(x.nbytes for x in node.inputs)
        return not _expansion(node.output) and (narrows or not _is_cheap(node))
    return not isinstance(node.op, ops.View | ops.Constant | ops.ChipConstant)


def sink_expansions(graph: Graph) -> Graph:
    """A mask or a broadcast that a loop or a branch reads is made inside, to fuse with its readers."""
    return rewrite(graph, _with_expansions) if any(node.op.regions for node in graph.nodes) else graph


def _with_expansions(node: Node) -> Sequence[Value] | None:
    if not any(map(_expansion, node.captures)):
        return None
    return emit(node.op.map_regions(_with_own_expansions), node.inputs, node.types)


def _with_own_expansions(region: Graph) -> Graph:
    read = {x for node in region.nodes for x in node.reads}
    values = [x for x in region.captures if x in read and _expansion(x)]
    nodes = dict.fromkeys(node for x in values for node in _expansion(x))
    with building() as block:
        copies = splice(Graph((), tuple(nodes), tuple(values)), ())
    inner = rewrite(region, _with_expansions, dict(zip(values, copies, strict=True)))
    return Graph(inner.params, (*block.nodes, *inner.nodes), inner.results)


def _is_cheap(node: Node) -> bool:
    return is_elementwise(node) and not any(map(is_costly, postorder(node.op.expressions)))


def _expansion(value: Value) -> Collection[Node]:
    """The few cheap nodes that make the value from far fewer elements, in order, if there are such."""

    def is_large(x: Value) -> bool:
        return x.size * _EXPANDING > value.size

    def inputs_of(node: Node) -> Iterator[Node]:
        spreads = (x for x in node.inputs if is_large(x) or _expansion(x) or (x.node and not x.node.inputs))
        return (x.node for x in spreads if x.node and _is_cheap(x.node))

    if not value.node or not _is_cheap(value.node) or value.size < _EXPANDING:
        return ()
    nodes = list(itertools.islice(depth_first(value.node, inputs_of), _CHEAP + 1))
    leaves = (x for node in nodes for x in node.inputs if x.node not in nodes)
    return () if len(nodes) > _CHEAP or any(map(is_large, leaves)) else nodes
