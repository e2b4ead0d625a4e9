"""Expands every StableHLO op into core ops, by its rule."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.lowering.expand.custom_calls import TARGET
from xpujax.lowering.expand.registry import ANY, RULES, Operation, Unsupported, rule_name
from xpujax.lowering.ir import build
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.ops import Hlo
from xpujax.lowering.ir.rewrite import on, rewrite
from xpujax.runtime.errors import CompileError
from xpujax.runtime.machine.chip import Chip


def expand(graph: Graph, chip: Chip) -> Graph:
    problems: dict[str, None] = {}
    unused = _unused_results(graph)

    def apply_rule(node: Node[Hlo]) -> Sequence[Value]:
        try:
            return _expanded(node, chip, unused.get(node.op, frozenset()))
        except Unsupported as reason:
            problems[f"  {node.source}: {node.op.name}: {reason}"] = None
            return [build.empty(*value.type) for value in node.outputs]

    expanded = rewrite(graph, on(Hlo, apply_rule))
    if problems:
        raise CompileError(
            "\n".join([f"cannot compile {len(problems)} op{'s' * (len(problems) > 1)}:", *problems])
        )
    return expanded


def _unused_results(graph: Graph) -> dict[Hlo, frozenset[int]]:
    """The results that nothing reads, for each op with a Python rule. Inlined copies share one op."""
    unused: dict[Hlo, frozenset[int]] = {}
    calls = [node for node in graph.find(Hlo) if node.op.name == f"@{TARGET}"]
    read = graph.count_uses().keys() if calls else ()
    for node in calls:
        own = frozenset(k for k, value in enumerate(node.outputs) if value not in read)
        unused[node.op] = unused.get(node.op, own) & own
    return unused


def _expanded(node: Node[Hlo], chip: Chip, unused: frozenset[int]) -> Sequence[Value]:
    op, types = node.op, node.types
    rule = RULES.get(rule_name(op.name))
    if rule is None:
        raise Unsupported("the chip has no kernel for it")
    if all(0 in shape for _, shape in types) and not op.has_effects:
        return [build.empty(*type_) for type_ in types]
    if rule.kinds != ANY and not any(rule.support(x.dtype) for x in node.inputs + node.outputs):
        raise Unsupported(f"it is not defined for {node.output.dtype}")
    try:
        outputs = rule.expand(
            Operation(op.name, op.attrs, node.inputs, op.regions, types, chip, op.standalone, unused)
        )
    except (ArithmeticError, LookupError, TypeError, ValueError):
        if op.name[0] != "@" or op.name[1:] == TARGET:
            raise
        # MLIR does not verify custom calls.
        raise Unsupported("its operands or attributes are malformed") from None
    results = [outputs] if isinstance(outputs, Value) else outputs
    if [x.type for x in results] != types:
        raise Unsupported(f"it gives {list(results)}, but is declared to give {list(node.outputs)}")
    return results
