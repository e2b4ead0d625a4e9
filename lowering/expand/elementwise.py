"""Elementwise ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from xpujax.lowering import build
from xpujax.lowering.expand.registry import RULES, Operation, Unsupported, rule
from xpujax.lowering.graph import Value
from xpujax.runtime import dtypes
from xpujax.runtime.dtypes import BOOL
from xpujax.runtime.expr import Expr, apply, clamp, select

# StableHLO ops that are one scalar operation of the chip.
NATIVE = {
    **{name: name for name in ("abs", "and", "atan2", "cbrt", "ceil", "floor", "log", "logistic", "not")},
    **{name: name for name in ("or", "popcnt", "rsqrt", "sign", "sqrt", "tan", "tanh", "xor")},

        "add": "add",
        "subtract": "sub",
        "multiply": "mul",
        "divide": "div",
        "remainder": "rem",
        "power": "pow"
    ,
    "maximum": "max", "minimum": "min", "negate": "neg", "count_leading_zeros": "clz",
    "exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p", "chlo.erf": "erf",
    "sine": "sin", "cosine": "cos", "round_nearest_afz": "round", "round_nearest_even": "roundeven",
    "shift_left": "shl", "shift_right_logical": "shr", "shift_right_arithmetic": "sar",
}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def _native(name: str, op: Operation) -> Value:
    name = _ON_BOOLEANS.get(name, name) if op.dtype is BOOL else name
    return build.elementwise(functools.partial(apply, name), *op.inputs)


def _composed(function: Callable[..., Expr], op: Operation) -> Value:
    return build.elementwise(function, *op.inputs)


_COMPOSED: dict[str, Callable[..., Expr]] = {
    "select": select,
    "clamp": lambda lo, x, hi: clamp(x, lo, hi),
    "is_finite": lambda x: abs(x.to(dtypes.widened(x.dtype))) < math.inf,
    "chlo.square": lambda x: x * x,
}
RULES.update({name: functools.partial(_native, scalar) for name, scalar in NATIVE.items()})
RULES.update({name: functools.partial(_composed, function) for name, function in _COMPOSED.items()})


def total_order_key(x: Expr) -> Expr:
    """A signed integer that orders as `x` does, with floats in IEEE's total order."""
    if not x.dtype.is_float:
        if x.dtype is dtypes.U64:
            return (x ^ 1 << 63).bitcast(dtypes.I64)
        return x.to(dtypes.I32 if x.dtype.limits[1] < 1 << 31 else dtypes.I64)
    x = x if x.dtype.bits >= 16 else x.to(dtypes.F32)
    bits = x.bitcast(dtypes.signed(x.dtype.bits))
    return bits ^ (bits >> x.dtype.bits - 1 & bits.dtype.limits[1])


@rule("compare")
def _compare(op: Operation) -> Value:
    key = total_order_key if op.attrs.get("compare_type") == "TOTALORDER" else lambda x: x
    return build.elementwise(
        lambda x, y: apply(op["comparison_direction"].lower(), key(x), key(y)), *op.inputs
    )


@rule("convert")
def _convert(op: Operation) -> Value:
    return build.convert(op.inputs[0], op.dtype)


@rule("bitcast_convert")
def _bitcast_convert(op: Operation) -> Value:
    if op.inputs[0].dtype.bits != op.dtype.bits:
        raise Unsupported("it changes the element's width")
    return build.elementwise(lambda x: x.bitcast(op.dtype), *op.inputs)
