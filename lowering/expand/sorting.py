"""Ops that order elements."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.lowering import ops
from xpujax.lowering.expand.elementwise import total_order_key
from xpujax.lowering.expand.registry import Operation, rule
from xpujax.lowering.graph import Value
from xpujax.lowering.rewrite import emit
from xpujax.runtime.expr import arg


@rule("chlo.top_k")
def _top_k(op: Operation) -> Sequence[Value]:
    return emit(ops.TopK(total_order_key(arg(0, op.dtype))), op.inputs, op.types)
