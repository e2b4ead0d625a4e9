"""Expands every StableHLO op into core ops, by its rule."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.lowering import build
from xpujax.lowering.expand.registry import RULES, Operation, Unsupported
from xpujax.lowering.graph import Graph, Node, Value
from xpujax.lowering.ops import Hlo
from xpujax.lowering.rewrite import rewrite
from xpujax.runtime.errors import CompileError


def expand(graph: Graph) -> Graph:
    problems: dict[str, None] = {}

    def apply_rule(node: Node) -> Sequence[Value] | None:
        op = node.op
        if not isinstance(op, Hlo):
            return None
        if not op.has_effects and all(0 in value.shape for value in node.outputs):
            return [build.empty(*value.type) for value in node.outputs]
        name = f"@{op.attrs['call_target_name']}" if op.name == "custom_call" else op.name
        try:
            if name not in RULES:
                raise Unsupported("the chip has no kernel for it")
            if any(value.dtype.kind == "complex" for value in node.inputs + node.outputs):
                raise Unsupported("it works on complex numbers")
            outputs = RULES[name](Operation(name, op.attrs, node.inputs, op.regions, node.types))
        except Unsupported as reason:
            problems[f"  {node.source}: {name}: {reason}"] = None
            return [build.empty(*value.type) for value in node.outputs]
        return [outputs] if isinstance(outputs, Value) else outputs

    expanded = rewrite(graph, apply_rule)
    if problems:
        raise CompileError(
            "\n".join([f"cannot compile {len(problems)} op{'s' * (len(problems) > 1)}:", *problems])
        )
    return expanded
