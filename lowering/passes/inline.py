"""Replaces each call by a copy of the function, whose ops keep the whole call stack."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.ops import Hlo
from xpujax.lowering.ir.rewrite import current_block, region, with_sources
from xpujax.runtime.ir.source import UNKNOWN, Source, is_library, shared_frames

CALLS = ("func.call", "composite")


def inline(graph: Graph, is_partitioned: bool = False) -> Graph:
    def copy_region(inner: Graph, copies: dict[Value, Value], caller: Source) -> Graph:
        return region([x.type for x in inner.params], lambda *params: copy(inner, params, copies, caller))

    def copy(
        inner: Graph, arguments: Sequence[Value], copies: dict[Value, Value], caller: Source
    ) -> list[Value]:
        copies.update(zip(inner.params, arguments, strict=True))
        nodes, borrowed = current_block().nodes, _neighbours_lines(inner) if is_partitioned else {}
        for old in inner.nodes:
            op, inputs = old.op, [copies[value] for value in old.inputs]
            source = borrowed.get(old, old.source).called_from(caller)
            if isinstance(op, Hlo) and op.name in CALLS:
                outputs: Sequence[Value] = copy(op.regions[0], inputs, {}, source)
            else:
                if op.regions:
                    op = op.map_regions(functools.partial(copy_region, copies=copies, caller=caller))
                nodes.append(Node(op, inputs, old.types, source, old.label))
                outputs = nodes[-1].outputs
            copies.update(zip(old.outputs, outputs, strict=True))
        return [copies[value] for value in inner.results]

    return _with_whole_stacks(copy_region(graph, {}, UNKNOWN))


def _neighbours_lines(graph: Graph) -> dict[Node, Source]:
    """What the partitioner adds for a parameter or a result has no line, so it takes its neighbour's."""
    lines = {node: node.source for node in graph.nodes if node.source.frames}
    for node in filter(lines.__contains__, reversed(graph.nodes)):
        lines.update((x.node, lines[node]) for x in node.inputs if x.node and x.node not in lines)
    for node in graph.nodes:
        if node not in lines and (maker := next((x.node for x in node.inputs if x.node in lines), None)):
            lines[node] = lines[maker]
    return lines


def _with_whole_stacks(graph: Graph) -> Graph:
    """JAX keeps only the innermost frames, so an op deep in a library lacks the user's line."""
    sources = {id(node.source): node.source for node in graph.walk()}  # ops share them; hashing one is slow
    own = {key: [x for x in source.frames if not is_library(x.file)] for key, source in sources.items()}
    entry = Source(shared_frames(own.values()))
    whole = {key: x.called_from(entry) for key, x in sources.items() if x.frames and not own[key]}
    return with_sources(graph, lambda node: whole.get(id(node.source), node.source)) if whole else graph
