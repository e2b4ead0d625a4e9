"""Elementwise ops."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import ml_dtypes

from xpujax.lowering.expand.registry import (
    ANY,
    BOOLEANS,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    SIGNED,
    Operation,
    native,
    rule,
    scalar_function,
)
from xpujax.lowering.ir import build
from xpujax.lowering.ir.graph import Value
from xpujax.lowering.ir.ops import axes
from xpujax.runtime.ir import dtypes
from xpujax.runtime.ir.dtypes import BOOL, F32, F64, DType
from xpujax.runtime.ir.expr import Expr, apply, arg, clamp, const, node, select
from xpujax.runtime.ir.walk import call

# The ops that are one scalar operation of the chip, by the elements that they take.
_SCALAR_OPERATIONS = {
    ANY: {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"},
    NUMBERS: {"subtract": "sub", "divide": "div", "power": "pow", "negate": "neg"},
    INTEGERS | FLOATS: {"remainder": "rem"},
    SIGNED | INEXACT: {"sign": "sign"},
    BOOLEANS | INTEGERS: {name: name for name in ("and", "or", "xor", "not")},
    INTEGERS: {
        "popcnt": "popcnt",
        "count_leading_zeros": "clz",
        "shift_left": "shl",
        "shift_right_logical": "shr",
        "shift_right_arithmetic": "sar",
    },
    FLOATS: {
        "ceil": "ceil",
        "floor": "floor",
        "round_nearest_afz": "round",
        "round_nearest_even": "roundeven",
        "fma": "fma",
        "chlo.erf": "erf",
        "@mhlo.erf": "erf",
    },
    INEXACT: {
        **{name: name for name in ("atan2", "cbrt", "log", "logistic", "rsqrt", "sqrt", "tan", "tanh")},
        "exponential": "exp",
        "exponential_minus_one": "expm1",
        "log_plus_one": "log1p",
        "sine": "sin",
        "cosine": "cos",
    },
}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def _scalar_operation(name: str, op: Operation) -> Value:
    name = _ON_BOOLEANS.get(name, name) if op.dtype is BOOL else name
    return build.elementwise(functools.partial(_applied, name), *op.inputs)


_applied = functools.lru_cache(1024)(apply)


for _kinds, _names in _SCALAR_OPERATIONS.items():
    for _name, _scalar in _names.items():
        native(_name, on=_kinds)(functools.partial(_scalar_operation, _scalar))


def real(x: Expr) -> Expr:
    return node("real", dtypes.part_of(x.dtype), (x,)) if x.dtype.kind == "complex" else x


def imag(x: Expr) -> Expr:
    return node("imag", dtypes.part_of(x.dtype), (x,)) if x.dtype.kind == "complex" else const(0, x.dtype)


def make_complex(re: Expr, im: Expr) -> Expr:
    return node("complex", dtypes.complex_of(re.dtype), (re, im))


def conjugate(x: Expr) -> Expr:
    return make_complex(real(x), -imag(x)) if x.dtype.kind == "complex" else x


def _exp2(x: Expr) -> Expr:
    wide = x.to(dtypes.widened(x.dtype))
    return (apply("pow", 2, wide) if x.dtype.is_float else apply("exp", wide * math.log(2))).to(x.dtype)


def _log2(x: Expr) -> Expr:
    """In double precision, so that powers of two come out exact."""
    wide = x.to(F64 if x.dtype.is_float else dtypes.C128)
    if not x.dtype.is_float:
        logarithm = apply("log", wide)
        return make_complex(real(logarithm) / math.log(2), imag(logarithm) / math.log(2)).to(x.dtype)
    estimate = apply("log", wide) / math.log(2)
    whole = apply("roundeven", estimate)
    return select(apply("pow", 2, whole).eq(wide), whole, estimate).to(x.dtype)


def _composed(function: Callable[..., Expr], op: Operation) -> Value:
    return build.elementwise(function, *op.inputs)


_COMPOSED: list[tuple[Callable[..., object], Callable[..., Expr]]] = [
    (native("abs", on=SIGNED | INEXACT), lambda x: node("abs", real(x).dtype, (x,))),
    (native("select"), select),
    (native("real", on=INEXACT), real),
    (native("imag", on=INEXACT), imag),
    (rule("complex", on=frozenset(["complex"])), make_complex),
    (rule("clamp"), lambda lo, x, hi: (x | lo) & hi if x.dtype is BOOL else clamp(x, lo, hi)),
    (rule("is_finite", on=FLOATS), lambda x: abs(x.to(dtypes.widened(x.dtype))) < math.inf),
    (rule("exp2", on=INEXACT), _exp2),
    (rule("log2", on=INEXACT), _log2),
    (native("chlo.square", on=INEXACT), lambda x: x * x),
]
for _register, _function in _COMPOSED:
    _register(functools.partial(_composed, _function))


def total_order_key(x: Expr) -> Expr:
    """A signed integer that orders as `x` does, with floats in IEEE's total order."""
    if not x.dtype.is_float:
        if x.dtype is dtypes.U64:
            return (x ^ 1 << 63).bitcast(dtypes.I64)
        return x.to(dtypes.I32 if x.dtype.limits[1] < 1 << 31 else dtypes.I64)
    x = x if x.dtype.bits >= 16 else x.to(dtypes.F32)
    bits = x.bitcast(dtypes.signed(x.dtype.bits))
    return bits ^ (bits >> x.dtype.bits - 1 & bits.dtype.limits[1])


@native("compare")
def _compare(op: Operation) -> Value:
    key = total_order_key if op.attrs.get("compare_type") == "TOTALORDER" else lambda x: x
    return build.elementwise(
        lambda x, y: apply(op["comparison_direction"].lower(), key(x), key(y)), *op.inputs
    )


@native("convert")
def _convert(op: Operation) -> Value:
    return build.convert(op.inputs[0], op.dtype)


@rule("map")
def _map(op: Operation) -> Value:
    body = scalar_function(op.regions[0])
    return build.elementwise(lambda *elements: call(body, elements)[0], *op.inputs)


@native("bitcast_convert")
def _bitcast_convert(op: Operation) -> Value:
    """Between widths, the narrow elements lie along a last dimension, least significant first."""
    x, dtype = op.inputs[0], op.dtype
    if x.dtype is dtype:
        return x
    if x.dtype.kind == "complex":
        x = build.stack([build.elementwise(part, x) for part in (real, imag)])
    if dtype.kind != "complex":
        return _with_bits_of(x, dtype, op.shape)
    pairs = _with_bits_of(x, dtypes.part_of(dtype), (*op.shape, 2))
    return build.elementwise(make_complex, *build.columns(pairs))


def _with_bits_of(x: Value, dtype: DType, shape: dtypes.Shape) -> Value:
    if x.dtype.bits == dtype.bits:
        return build.reshape(build.elementwise(lambda element: element.bitcast(dtype), x), shape)
    narrow, wide = (dtypes.unsigned(bits) for bits in sorted((x.dtype.bits, dtype.bits)))
    ratio = wide.bits // narrow.bits
    if x.dtype.bits > dtype.bits:
        pieces = (x.size, ratio)
        shift = (axes(pieces)[1] * narrow.bits).to(wide)
        piece = (arg(0, x.dtype).bitcast(wide) >> shift & narrow.limits[1]).to(narrow).bitcast(dtype)
        repeated = build.broadcast(build.reshape(x, (x.size,)), pieces, [0])
        return build.reshape(build.generate(pieces, piece, [repeated]), shape)

    def joined(*elements: Expr) -> Expr:
        shifted: Sequence[Expr] = [
            e.bitcast(narrow).to(wide) << k * narrow.bits for k, e in enumerate(elements)
        ]
        return functools.reduce(operator.or_, shifted).bitcast(dtype)

    return build.elementwise(joined, *build.columns(build.reshape(x, (*shape, ratio))))


@rule("reduce_precision", on=FLOATS)
def _reduce_precision(op: Operation) -> Value:
    """Rounds to nearest even; what the narrower exponent cannot hold becomes infinity or zero."""
    dtype = op.dtype if op.dtype.bits >= 16 else F32
    info, own = ml_dtypes.finfo(dtype.numpy), ml_dtypes.finfo(op.dtype.numpy)
    mantissa, exponent = int(info.nmant), int(info.nexp)
    if op["mantissa_bits"] >= own.nmant and op["exponent_bits"] >= own.nexp:
        return op.inputs[0]  # as `jax.checkpoint` marks what it saves
    x = arg(0, op.dtype).to(dtype)
    bits = x.bitcast(dtypes.unsigned(dtype.bits))
    if op["mantissa_bits"] < own.nmant:
        dropped = mantissa - op["mantissa_bits"]
        bits = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped << dropped
    if op["exponent_bits"] < own.nexp:
        infinity, zero = (1 << exponent) - 1 << mantissa, bits & 1 << dtype.bits - 1
        bias, reach = (1 << exponent - 1) - 1, (1 << op["exponent_bits"] - 1) - 1
        in_range = select(bits & infinity <= bias - reach << mantissa, zero, bits)
        bits = select(bits & infinity > bias + reach << mantissa, zero | infinity, in_range)
    return build.generate(op.shape, select(x.ne(x), x, bits.bitcast(dtype)).to(op.dtype), op.inputs)
