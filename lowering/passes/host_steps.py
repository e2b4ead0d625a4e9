"""Ops that run on the host: sending the black list there, and warning of or refusing the others."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Sequence

from jax.extend.core import primitives

from xpujax.lowering import host, ops
from xpujax.lowering.expand.registry import RULES, How, Unsupported
from xpujax.lowering.graph import Graph, Node, Value
from xpujax.lowering.rewrite import emit, rewrite
from xpujax.runtime.errors import CompileError
from xpujax.runtime.source import UNKNOWN, Source

_LISTED = "XPU_BLACK_LIST names it"
_CONTROL_FLOW = ("while", "case", "if")
_warned: set[str] = set()


class HostFallbackWarning(UserWarning):
    """An op runs on the host instead of the chip."""


def _warn_once(message: str, source: Source = UNKNOWN) -> None:
    if (key := f"{source}: {message}") not in _warned:
        _warned.add(key)
        file, line, _ = source.frame or ("xpujax", 0, "")
        warnings.warn_explicit(message, HostFallbackWarning, file, line)


def to_host(node: Node, op: ops.Hlo, reason: str) -> Sequence[Value]:
    """Emits a host step in which XLA runs the op as it was written."""
    if op.standalone is None or op.has_effects or any(map(_reads_variables, op.regions)):
        raise Unsupported(f"{reason}, and it cannot run on the host either")
    call = ops.HostCall(node.label, host.module_on_cpu(op.standalone), fallback=True, reason=reason)
    return emit(call, node.inputs, node.types)


def _reads_variables(region: Graph) -> bool:
    return any(not value.node or value.node.label != "constant" for value in region.captures)


def _plain(name: str) -> str:
    return name.lower().rpartition(".")[2].removeprefix("@")


def black_list(graph: Graph, listed: frozenset[str]) -> Graph:
    """Sends ops to the host by their StableHLO name, or by that of the JAX primitive that they came from."""
    if not listed:
        return graph
    names = set(map(_plain, listed))
    known = {*map(_plain, RULES), *(getattr(p, "name", "") for p in vars(primitives).values())}
    known |= {x for node in graph.walk() if isinstance(node.op, ops.Hlo) for x in node.op.aliases}
    for name in sorted(names - known):
        close = difflib.get_close_matches(name, known, 1)
        _warn_once(
            f"XPU_BLACK_LIST: there is no op {name!r}" + (f"; did you mean {close[0]}?" if close else "")
        )
    for name in sorted(names & {*_CONTROL_FLOW, "cond", "scan"}):
        _warn_once(f"XPU_BLACK_LIST: {name} is control flow, which stays where it is; list the ops inside")
        names.remove(name)

    chosen: dict[object, None] = {}

    def choose(inner: Graph) -> None:
        for node in inner.nodes:
            op = node.op
            assert isinstance(op, ops.Hlo)
            if op.name in _CONTROL_FLOW:  # a combiner's ops are not steps of their own
                for region in op.regions:
                    choose(region)
            elif node.label.lower() in names or (op.name != "constant" and not names.isdisjoint(op.aliases)):
                is_data = all(x.dtype.kind != "token" for x in node.inputs + node.outputs)
                on_chip = op.name in RULES and RULES[op.name].how is not How.HOST
                if is_data and on_chip and op.standalone and not any(map(_reads_variables, op.regions)):
                    chosen[op.standalone] = None

    def send(node: Node) -> Sequence[Value] | None:
        op = node.op
        return to_host(node, op, _LISTED) if isinstance(op, ops.Hlo) and op.standalone in chosen else None

    choose(graph)
    return rewrite(graph, send)


def check_fallbacks(graph: Graph, strict: bool) -> None:
    """Warns of each op that is left on the host, or under `strict` refuses those that nobody sent there."""
    calls = [(n.source, n.op) for n in graph.walk() if isinstance(n.op, ops.HostCall) and n.op.fallback]
    refused = {f"  {source}: {op.name}: {op.reason}": None for source, op in calls if op.reason != _LISTED}
    if strict and refused:
        raise CompileError("\n".join(["the strict option forbids falling back to the host:", *refused]))
    for source, op in calls:
        _warn_once(f"{op.name} runs on the host: {op.reason}", source)
