"""Orders a graph's kernels so that few values wait in memory at once.

The order that the user wrote is one candidate, and stays unless another needs less memory once planned.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable

from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph, Node, Value, depth_first
from xpujax.lowering.ir.rewrite import map_graphs
from xpujax.lowering.schedule.ties import ties

_LEAST_GAIN = 0.01  # of the peak; less is within the quick model's error


def schedule(graph: Graph, donated: Collection[int], planned_bytes: Callable[[Graph], int]) -> Graph:
    """`planned_bytes` is exact but slow, so a quick model picks one candidate for it to judge."""
    has_changed = False

    def reordered(region: Graph) -> Graph:
        nonlocal has_changed
        is_outermost = region.params is graph.params
        nodes = _best_order(region, [region.params[k] for k in donated] if is_outermost else region.params)
        has_changed |= nodes != region.nodes
        return dataclasses.replace(region, nodes=nodes)

    candidate = map_graphs(graph, reordered)
    return candidate if has_changed and planned_bytes(candidate) < planned_bytes(graph) else graph


def _best_order(graph: Graph, writable: Iterable[Value]) -> tuple[Node, ...]:
    dependencies = _Dependencies(graph, writable)
    written = _Timeline(dependencies)
    for node in graph.nodes:
        written.run(node)
    # Two greedy orders, depth first from every node or from the sinks. Both run at once what frees memory.
    others = (_Timeline(dependencies).on_demand(targets) for targets in (graph.nodes, dependencies.sinks))
    best = min(others, key=lambda timeline: timeline.peak)
    return tuple(best.order) if best.peak < written.peak * (1 - _LEAST_GAIN) else graph.nodes


def _reusable(node: Node) -> set[Value]:
    """The inputs whose storage an output can take."""
    shared = node.op.may_share if isinstance(node.op, ops.KernelCall) else ()
    return {base for _, base in ties(node)} | {node.inputs[position] for position, _ in shared}


class _Dependencies:
    """What has to come before what, and which values take memory."""

    def __init__(self, graph: Graph, writable: Iterable[Value]) -> None:
        self.reads = {node: tuple(dict.fromkeys(node.reads)) for node in graph.nodes}
        self.readers: dict[Value, list[Node]] = collections.defaultdict(list)
        for node, values in self.reads.items():
            for value in values:
                self.readers[value].append(node)
        made = [x for node in graph.nodes if not isinstance(node.op, ops.Constant) for x in node.outputs]
        self.sizes = {value: value.nbytes for value in (*writable, *made)}
        self.taken = {node: sum([self.sizes.get(x, 0) for x in node.outputs]) for node in graph.nodes}
        self.reusable = {node: _reusable(node) for node in graph.nodes}
        self.freeable = self.sizes.keys() - graph.results
        self.before = self._predecessors(graph)
        self.after: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        depths: dict[Node, int] = {}
        for node, earlier in self.before.items():
            depths[node] = 1 + max((depths.get(x, 0) for x in earlier), default=0)
            earlier.sort(key=lambda x: depths.get(x, 0), reverse=True)  # the longest chain goes first
            for each in earlier:
                self.after[each].append(node)
        self.sinks = [node for node in graph.nodes if not self.after[node]]

    def _feeds(self, node: Node) -> bool:
        return any(self.readers.get(value) for value in node.outputs)

    def _predecessors(self, graph: Graph) -> dict[Node, list[Node]]:
        before: dict[Node, list[Node]] = {}
        last_effect: list[Node] = []
        in_line: set[Node] = set()  # those that an update waits for
        for node in graph.nodes:
            earlier = [x.node for x in self.reads[node] if x.node is not None and x.node in before]
            for _, base in ties(node):
                if self.readers[base][-1] is node:  # an update that is in place stays so
                    earlier += self.readers[base][:-1]
                    in_line.update(self.readers[base][:-1])
            if node.op.has_effects:
                earlier, last_effect = earlier + last_effect, [node]
            before[node] = list(dict.fromkeys(earlier))
        # A result that nothing waits for can itself wait, until the argument that it replaces is free.
        last = {x for x in graph.nodes if not (self._feeds(x) or x in in_line or x.op.has_effects)}
        for node in filter(last.__contains__, graph.nodes):
            shared = node.op.may_share if isinstance(node.op, ops.KernelCall) else ()
            replaced = (x for k, _ in shared if (x := node.inputs[k]).node is None and x in self.sizes)
            readers = (reader for x in replaced for reader in self.readers[x] if reader not in last)
            before[node] = list(dict.fromkeys([*before[node], *readers]))
        return before


class _Timeline:
    """The nodes ordered so far, and the memory that they hold beyond the graph's inputs."""

    def __init__(self, dependencies: _Dependencies) -> None:
        self.dependencies = dependencies
        self.order: dict[Node, None] = {}
        self.held = self.peak = 0
        self.unread = {value: len(dependencies.readers.get(value, ())) for value in dependencies.freeable}
        self.waiting = {node: len(earlier) for node, earlier in dependencies.before.items()}

    def on_demand(self, targets: Iterable[Node]) -> _Timeline:
        """Runs each target after whatever it needs, depth first."""
        before = self.dependencies.before
        for target in (x for x in targets if x not in self.order):
            for node in depth_first(target, lambda each: (x for x in before[each] if x not in self.order)):
                if node not in self.order:
                    self._run_and_free_memory(node)
        return self

    def _run_and_free_memory(self, first: Node) -> None:
        """After `first`, runs each node that is ready and frees at least as much as it takes."""
        self.run(first)
        suspects, taken = self._affected_by(first), self.dependencies.taken
        while suspects:
            node = suspects.pop()
            if node not in self.order and not self.waiting[node] and taken[node] <= self._freed(node):
                self.run(node)
                suspects += self._affected_by(node)

    def _affected_by(self, node: Node) -> list[Node]:
        """The nodes that may have become ready, or become the last reader of a value."""
        last_reads = (value for value in self.dependencies.reads[node] if self._dies(value))
        readers = [reader for value in last_reads for reader in self.dependencies.readers[value]]
        return (self.dependencies.after[node] + readers)[::-1]

    def _dies(self, value: Value) -> bool:
        return self.unread.get(value) == 1

    def _freed(self, node: Node) -> int:
        return sum(
            self.dependencies.sizes[value] for value in self.dependencies.reads[node] if self._dies(value)
        )

    def run(self, node: Node) -> None:
        taken = self.dependencies.taken[node]
        reused = sum(value.nbytes for value in self.dependencies.reusable[node] if self._dies(value))
        self.peak = max(self.peak, self.held + max(taken - reused, 0))
        unused = sum(value.nbytes for value in node.outputs if self.unread.get(value) == 0)
        self.held += taken - unused - self._freed(node)
        self.order[node] = None
        for value in self.unread.keys() & self.dependencies.reads[node]:
            self.unread[value] -= 1
        for later in self.dependencies.after[node]:
            self.waiting[later] -= 1
