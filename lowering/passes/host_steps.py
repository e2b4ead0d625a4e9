"""Ops that run on the host: sending the black list there, and warning of or refusing the others."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterator, Sequence

from xpujax.lowering import host
from xpujax.lowering.expand.registry import RULES, How
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import emit, rewrite_each
from xpujax.runtime.errors import CompileError
from xpujax.runtime.ir.dtypes import TOKEN
from xpujax.runtime.ir.source import UNKNOWN, Source

_LISTED = "XPU_BLACK_LIST names it"
_CONTROL_FLOW = ("while", "case", "if", "manual_computation")
_warned: set[str] = set()


class HostFallbackWarning(UserWarning):
    """An op runs on the host instead of the chip."""


def _warn_once(message: str, source: Source = UNKNOWN) -> None:
    if (key := f"{source}: {message}") not in _warned:
        _warned.add(key)
        file, line, _ = source.frame or ("xpujax", 0, "")
        warnings.warn_explicit(message, HostFallbackWarning, file, line)


def _can_leave(node: Node[ops.Hlo]) -> bool:
    """Whether the op is on the chip, and XLA can run it alone."""
    op = node.op
    inside = [inner.label for region in op.regions for inner in region.walk()]
    return (
        op.name in RULES
        and RULES[op.name].how is not How.HOST
        and not op.name.startswith(("@", "sdy."))
        and all(x.dtype is not TOKEN for x in node.inputs + node.outputs)
        and all(value.node and value.node.label == "constant" for value in node.captures)
        and "while" not in inside
    )


def _plain(name: str) -> str:
    return name.lower().rpartition(".")[2].removeprefix("@")


def _is_meant_for_host(node: Node[ops.Hlo]) -> bool:
    return bool(node.op.attrs.get("mhlo.frontend_attributes", {}).get("_xla_compute_type") == "host")


def black_list(graph: Graph, listed: frozenset[str]) -> Graph:
    """Sends ops to the host by their StableHLO name, or by that of the JAX primitive that they came from."""
    if asked := next(filter(_is_meant_for_host, graph.find(ops.Hlo)), None):
        _warn_once(
            "compute_on is not simulated: these ops run on the chip, and are timed there", asked.source
        )
    if not listed:
        return graph
    from jax.extend.core import primitives  # it imports Pallas, which is slow

    names = set(map(_plain, listed))
    known = {*map(_plain, RULES), *(getattr(p, "name", "") for p in vars(primitives).values())}
    known |= {x for node in graph.find(ops.Hlo) for x in node.op.aliases}
    for name in sorted(names - known):
        close = difflib.get_close_matches(name, known, 1)
        _warn_once(
            f"XPU_BLACK_LIST: there is no op {name!r}" + (f"; did you mean {close[0]}?" if close else "")
        )
    for name in sorted(names & {*_CONTROL_FLOW, "cond", "scan"}):
        _warn_once(f"XPU_BLACK_LIST: {name} is control flow, which stays where it is; list the ops inside")
        names.remove(name)

    steps = set(_steps(graph))
    named = (node for node in graph.find(ops.Hlo) if node in steps and _is_named(node, names))
    chosen = {node.op.standalone for node in named if _can_leave(node)}

    def send(node: Node[ops.Hlo]) -> Sequence[Value] | None:
        if not node.op.standalone or node.op.standalone not in chosen:
            return None
        function = host.module_on_cpu(node.op.standalone)
        return emit(
            ops.HostCall(node.label, function, fallback=True, reason=_LISTED), node.inputs, node.types
        )

    return rewrite_each(graph, ops.Hlo, send)


def _steps(graph: Graph) -> Iterator[Node]:
    """The ops that run on their own: not control flow, and not those inside a combiner."""
    for node in graph.nodes:
        if node.label in _CONTROL_FLOW:
            for region in node.op.regions:
                yield from _steps(region)
        else:
            yield node


def _is_named(node: Node[ops.Hlo], names: set[str]) -> bool:
    op = node.op
    return node.label.lower() in names or (op.name != "constant" and not names.isdisjoint(op.aliases))


def check_fallbacks(graph: Graph, strict: bool) -> None:
    """Warns of each op that is left on the host, or under `strict` refuses those that nobody sent there."""
    calls = [(n.source, n.op) for n in graph.find(ops.HostCall) if n.op.fallback]
    refused = {f"  {source}: {op.name}: {op.reason}": None for source, op in calls if op.reason != _LISTED}
    if strict and refused:
        raise CompileError("\n".join(["the strict option forbids falling back to the host:", *refused]))
    for source, op in calls:
        _warn_once(f"{op.name} runs on the host: {op.reason}", source)
