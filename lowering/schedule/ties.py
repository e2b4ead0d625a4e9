"""Tied operands: the outputs that start as a value that their node reads, and so can be made in place."""

from __future__ import annotations

from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph, Node, Value


def ties(node: Node) -> list[tuple[Value, Value]]:
    """Each tied output with its base, the value that it starts as.

    A branch's output is tied if any arm returns a value from outside, updated or not.
    """
    if isinstance(node.op, ops.KernelCall):
        updates = node.op.updates
        return [
            (node.outputs[k], node.inputs[j]) for j, k in enumerate(updates, len(node.inputs) - len(updates))
        ]
    if isinstance(node.op, ops.While | ops.Offload):
        return list(zip(node.outputs, node.inputs, strict=True))
    if isinstance(node.op, ops.Case):
        outputs: dict[Value, Value] = {}
        for arm in node.op.regions:
            for output, base in zip(node.outputs, _origins(arm), strict=True):
                if base in arm.captures and output not in outputs.values():
                    outputs.setdefault(base, output)
        return [(output, base) for base, output in outputs.items()]
    return []


def _origins(graph: Graph) -> list[Value]:
    """What each result was before any update in place."""
    origins: dict[Value, Value] = {}
    for node in graph.nodes:
        origins.update((output, origins.get(base, base)) for output, base in ties(node))
    return [origins.get(value, value) for value in graph.results]
