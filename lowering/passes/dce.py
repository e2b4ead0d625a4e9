"""Dead code elimination."""

from __future__ import annotations

from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import rewrite


def dce(graph: Graph) -> Graph:
    nodes = live(graph)[0]
    return graph if len(nodes) == len(graph.walk()) else rewrite(graph, lambda _: None, only=nodes)


def live(graph: Graph) -> tuple[set[Node], set[Value]]:
    """The nodes that have to run, and the values that they or the results need."""
    nodes: set[Node] = set()
    needed: set[Value] = set()
    _mark(graph, needed, nodes)
    return nodes, needed


def _mark(graph: Graph, needed: set[Value], nodes: set[Node]) -> None:
    needed.update(graph.results)
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.op.has_effects:
            nodes.add(node)
            needed.update(node.inputs)
            for region in node.op.regions:
                _mark(region, needed, nodes)
