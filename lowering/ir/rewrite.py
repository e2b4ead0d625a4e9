"""Building graphs, and the two ways to change one: `rewrite` for single nodes, `replace` for subgraphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xpujax.lowering.ir.graph import Graph, Node, OpT, Type, Value
from xpujax.lowering.ir.labels import followed, pass_on
from xpujax.lowering.ir.ops import Op
from xpujax.runtime.errors import require
from xpujax.runtime.ir.source import UNKNOWN, Source

# Gives the values that replace a node's outputs, having emitted what computes them, or None to keep it.
Rule = Callable[[Node], Sequence[Value] | None]


@dataclass(eq=False)
class NodeList:
    """The nodes emitted so far. New ones take the block's source and label, so no rule can lose a line."""

    source: Source = UNKNOWN
    label: str = ""
    nodes: list[Node] = field(default_factory=list)


_current: ContextVar[NodeList] = ContextVar("xpujax_block")


def current_block() -> NodeList:
    return _current.get()


@contextlib.contextmanager
def building() -> Iterator[NodeList]:
    outer = _current.get(None)
    block = NodeList(outer.source, outer.label) if outer else NodeList()
    token = _current.set(block)
    try:
        yield block
    finally:
        _current.reset(token)


def emit(op: Op, inputs: Sequence[Value], types: Iterable[Type]) -> tuple[Value, ...]:
    block = _current.get()
    node = Node(op, inputs, types, block.source, block.label)
    block.nodes.append(node)
    return node.outputs


def region(types: Iterable[Type], body: Callable[..., Sequence[Value]]) -> Graph:
    """The graph that `body` emits when it is called on parameters of these types."""
    params = tuple(Value(*type_) for type_ in types)
    with building() as block:
        results = tuple(body(*params))
    return Graph(params, tuple(block.nodes), results)


def on(kind: type[OpT], rule: Callable[[Node[OpT]], Sequence[Value] | None]) -> Rule:
    """A rule that sees only the nodes with an op of that kind."""

    def if_of_kind(node: Node[Any]) -> Sequence[Value] | None:
        return rule(node) if isinstance(node.op, kind) else None

    return if_of_kind


def first_of(*rules: Rule) -> Rule:
    def first(node: Node) -> Sequence[Value] | None:
        for rule in rules:
            if (new := rule(node)) is not None:
                return new
        return None

    return first


def rewrite(
    graph: Graph, rule: Rule, replaced: dict[Value, Value] | None = None, only: Container[Node] | None = None
) -> Graph:
    """Applies `rule` to each node in order, after its inputs and its regions have been rewritten.

    `replaced` gives values to substitute from the start. With `only`, all other nodes are dropped.
    """
    new = {} if replaced is None else replaced
    is_unchanged, is_followed = new.keys().isdisjoint, bool(followed())
    with building() as block:
        for old in graph.nodes if only is None else filter(only.__contains__, graph.nodes):
            block.source, block.label = old.source, old.label
            inputs = old.inputs
            node = old if is_unchanged(inputs) else old.reading(map(new.get, inputs, inputs))
            if old.op.regions:
                op = old.op.map_regions(lambda inner: rewrite(inner, rule, new, only))
                if op is not old.op:
                    node = Node(op, node.inputs, old.types, old.source, old.label)
            outputs = rule(node)
            if outputs is None:
                block.nodes.append(node)
                outputs = node.outputs
            if outputs is old.outputs:
                continue
            if len(outputs) == len(old.outputs) == 1:
                new[old.outputs[0]] = outputs[0]
            else:
                new.update(zip(old.outputs, outputs, strict=True))
            if is_followed:
                pass_on(old.outputs, outputs)
    return _with_body(graph, block.nodes, map(new.get, graph.results, graph.results))


def rewrite_each(graph: Graph, kind: type[OpT], rule: Callable[[Node[OpT]], Sequence[Value] | None]) -> Graph:
    """Rewrites the nodes with an op of that kind. Many a graph has none, and is not walked again."""
    return rewrite(graph, on(kind, rule)) if graph.has(kind) else graph


def _with_body(graph: Graph, nodes: Iterable[Node], results: Iterable[Value]) -> Graph:
    """The same graph if nothing has changed, so that what holds it need not be copied either."""
    body = tuple(nodes), tuple(results)
    return graph if body == (graph.nodes, graph.results) else Graph(graph.params, *body)


def map_graphs(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Applies `change` to each region, innermost first, and then to the graph itself."""

    def in_regions(node: Node) -> Sequence[Value] | None:
        return emit(node.op.map_regions(change), node.inputs, node.types) if node.op.regions else None

    return change(rewrite(graph, in_regions) if any(x.op.regions for x in graph.nodes) else graph)


class Replacement(NamedTuple):
    """New `nodes`, whose values `new` take the place of `old`. They go into the graph that holds `after`."""

    old: Sequence[Value]
    new: Sequence[Value]
    nodes: Sequence[Node]
    after: Node


def replacement(old: Sequence[Value], make: Callable[[], Sequence[Value]], after: Node) -> Replacement:
    """Records what `make` emits, by default with the source and label of `after`. Nothing changes yet."""
    with building() as block:
        block.source, block.label = after.source, after.label
        return Replacement(old, make(), block.nodes, after)


def replace(graph: Graph, replacements: Sequence[Replacement]) -> Graph:
    """Makes all the replacements at once, in the graph and its regions.

    Whatever read an old value reads the new one, and so do the new nodes. A node is dropped if all its
    outputs are replaced; others that become dead are left for `dce`. The order is kept, except that a node
    moves down until its inputs exist. It is an error if that makes a cycle.
    """
    new_for = {old: new for each in replacements for old, new in zip(each.old, each.new, strict=True)}
    is_unchanged = new_for.keys().isdisjoint
    added: dict[Node, list[Node]] = {}
    for each in replacements:
        added.setdefault(each.after, []).extend(each.nodes)
        pass_on(each.old, each.new)

    def current(value: Value) -> Value:
        while value in new_for:
            value = new_for[value]
        return value

    def rebuilt(inner: Graph) -> Graph:
        nodes: list[Node] = []
        for node in inner.nodes:
            if is_unchanged(node.outputs) or not all(x in new_for for x in node.outputs):
                nodes.append(node)
            if node in added:
                nodes += added[node]
        nodes = _in_dependency_order(nodes, current)
        for position, old in enumerate(nodes):
            node = old if is_unchanged(old.inputs) else old.reading(map(current, old.inputs))
            if old.op.regions and (op := old.op.map_regions(rebuilt)) is not old.op:
                node = Node(op, node.inputs, old.types, old.source, old.label)
            if node is not old:
                nodes[position] = node
                for output, copy in zip(old.outputs, node.outputs, strict=True):
                    new_for.setdefault(output, copy)
                pass_on(old.outputs, node.outputs)
        return _with_body(inner, nodes, map(current, inner.results))

    return rebuilt(graph) if replacements else graph


def _in_dependency_order(nodes: Sequence[Node], current: Callable[[Value], Value]) -> list[Node]:
    unmade = {value for node in nodes for value in node.outputs}
    waiting: dict[Value, list[Node]] = {}
    order, pending = [], list(reversed(nodes))
    while pending:
        node = pending.pop()
        if not unmade.isdisjoint(map(current, node.reads)):
            missing = next(x for x in map(current, node.reads) if x in unmade)
            waiting.setdefault(missing, []).append(node)
            continue
        order.append(node)
        unmade.difference_update(node.outputs)
        if waiting:
            pending += [reader for value in node.outputs for reader in waiting.pop(value, ())][::-1]
    require(not waiting, "a replacement depends on a value that it replaces")
    return order


def splice(
    graph: Graph, arguments: Sequence[Value], source_of: Callable[[Node], Source] = lambda node: node.source
) -> list[Value]:
    """Emits a copy of `graph`'s nodes, reading `arguments` for its parameters."""

    def copy(inner: Graph, bound: Sequence[Value]) -> list[Value]:
        new.update(zip(inner.params, bound, strict=True))
        for old in inner.nodes:
            op = old.op.map_regions(
                lambda g: region([p.type for p in g.params], lambda *params: copy(g, params))
            )
            node = Node(
                op, [new.get(value, value) for value in old.inputs], old.types, source_of(old), old.label
            )
            current_block().nodes.append(node)
            new.update(zip(old.outputs, node.outputs, strict=True))
        return [new.get(value, value) for value in inner.results]

    new: dict[Value, Value] = {}
    return copy(graph, arguments)


def with_sources(graph: Graph, source_of: Callable[[Node], Source]) -> Graph:
    """A copy of the graph in which each node has the source that `source_of` gives for its original."""
    return region([x.type for x in graph.params], lambda *params: splice(graph, params, source_of))
