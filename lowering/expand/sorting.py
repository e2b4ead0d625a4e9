"""Ops that order elements."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.lowering import build, ops
from xpujax.lowering.emit.top_k import top_k_bytes
from xpujax.lowering.expand.elementwise import total_order_key
from xpujax.lowering.expand.registry import (
    ANY,
    COMPLEX,
    FLOATS,
    Operation,
    Unsupported,
    native,
    rule,
    scalar_function,
)
from xpujax.lowering.graph import Value
from xpujax.lowering.rewrite import emit
from xpujax.runtime.dtypes import I32
from xpujax.runtime.expr import Expr, arg


def _sorted(inputs: Sequence[Value], dimension: int, before: Expr) -> Sequence[Value]:
    if len({x.shape for x in inputs}) != 1:
        raise Unsupported("its operands differ in shape")
    rank = inputs[0].rank
    dimension %= rank
    if inputs[0].shape[dimension] == 1 or not inputs[0].size:
        return inputs
    order = [*(d for d in range(rank) if d != dimension), dimension]
    rows = [build.transpose(x, order) for x in inputs]
    results = emit(ops.Sort(before), rows, [x.type for x in rows])
    return [build.transpose(x, [order.index(d) for d in range(rank)]) for x in results]


@native("sort")
def _sort(op: Operation) -> Sequence[Value]:
    return _sorted(op.inputs, op.attrs.get("dimension", -1), scalar_function(op.regions[0])[0])


@native("chlo.top_k", "@mhlo.topk", on=ANY - COMPLEX)
def _top_k(op: Operation) -> Sequence[Value]:
    x, k = op.inputs[0], op.shape[-1]
    key, other_key = (total_order_key(arg(side, x.dtype)) for side in range(2))
    if x.size and top_k_bytes(x.dtype, key, k) <= op.chip.local.capacity // 2:
        shape = (*x.shape[:-1], min(k, x.shape[-1]))
        return emit(ops.TopK(key), [x], [(x.dtype, shape), (I32, shape)])
    ranked = _sorted([x, build.iota(x.shape, x.rank - 1)], -1, key > other_key)
    return [build.section(column, x.rank - 1, 0, min(k, x.shape[-1])) for column in ranked]


@rule("@ApproxTopK", on=FLOATS)
def _approximate_top_k(op: Operation) -> Sequence[Value]:
    """The exact answer is as good an approximation as any."""
    dimension = op["mhlo.backend_config"]["reduction_dim"]
    ranked = _sorted(op.inputs[: len(op.types)], dimension, scalar_function(op.regions[0])[0])
    k = min(op.shape[dimension], op.inputs[0].shape[dimension])
    return [build.section(column, dimension, 0, k) for column in ranked]
