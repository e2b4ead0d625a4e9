"""Gives float32 matmuls and convolutions the arithmetic that `options(matmul=...)` asks for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xpujax.lowering.expand.custom_calls import TARGET
from xpujax.lowering.ir import build
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.ops import Hlo
from xpujax.lowering.ir.rewrite import emit, rewrite_each
from xpujax.runtime.ir.dtypes import F32, F64, I16
from xpujax.runtime.ir.expr import Expr, apply, arg, clamp, maximum, select
from xpujax.runtime.options import Options

_LEVELS = 32767  # the int16 that stands for a tensor's largest magnitude
_LEAST_RANGE = 1e-30


def matmul_modes(graph: Graph, options: Options) -> Graph:
    mode = options.chip.float32_mode if options.matmul == "chip" else options.matmul
    if mode == "exact":
        return graph

    def lower_precision(node: Node[Hlo]) -> Sequence[Value] | None:
        op = node.op
        is_kernel = op.name == f"@{TARGET}"  # a Pallas kernel has products of its own
        if is_kernel or (mode == "tf32" and _is_affected(node)):
            return emit(dataclasses.replace(op, attrs={**op.attrs, "mode": mode}), node.inputs, node.types)
        return [_in_int16(node)] if _is_affected(node) else None

    return rewrite_each(graph, Hlo, lower_precision)


def _is_affected(node: Node[Hlo]) -> bool:
    """Whether this is a float32 product that leaves its precision to the device."""
    op = node.op
    return (
        op.name in ("dot_general", "dot", "convolution", "dynamic_conv")
        and all(x.dtype is F32 and x.size for x in node.inputs[:2])
        and node.output.dtype.is_float
        and "HIGHEST" not in op.attrs.get("precision_config", ())
        and "algorithm" not in op.attrs
    )


def _in_int16(node: Node) -> Value:
    factors, padding = node.inputs[:2], node.inputs[2:]
    ranges = [_largest_magnitude(x) for x in factors]
    operands = [
        build.elementwise(_quantise, x, build.elementwise(lambda most: _LEVELS / most, largest))
        for x, largest in zip(factors, ranges, strict=True)
    ]
    # float64 holds the sum of 2**23 such products exactly, and hosts multiply it faster than int64.
    (total,) = emit(node.op, [*operands, *padding], [(F64, node.output.shape)])
    scale = build.elementwise(lambda left, right: left.to(F64) * right.to(F64) / _LEVELS**2, *ranges)
    return build.elementwise(lambda x, factor: (x * factor).to(node.output.dtype), total, scale)


def _largest_magnitude(x: Value) -> Value:
    magnitudes = build.elementwise(lambda element: select(element.ne(element), 0, abs(element)), x)
    start, larger = build.full((), _LEAST_RANGE, F32), maximum(arg(0, F32), arg(1, F32))
    return build.reduce([magnitudes], [start], range(x.rank), [larger])[0]


def _quantise(x: Expr, factor: Expr) -> Expr:
    level = apply("roundeven", x * factor)
    return select(level.ne(level), _LEVELS, clamp(level, -_LEVELS, _LEVELS)).to(I16)
