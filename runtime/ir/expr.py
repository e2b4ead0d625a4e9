"""Scalar expressions: the arithmetic of both IRs.

Expressions are immutable and interned, so equal ones are the same object and `==` is identity (use
`.eq()` to build a comparison). Those of type `index` are kept in a canonical affine form with known
bounds, which is what turns reshapes and transposes into plain strides.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from xpujax.runtime.forks import held_over_forks
from xpujax.runtime.ir.dtypes import BOOL, F32, F64, INDEX, DType
from xpujax.runtime.ir.scalar_ops import (
    COMPARISONS,
    SCALAR_OPS,
    Affine,
    Attribute,
    Folded,
    Lane,
    Symbol,
    check_form,
)

Operand: TypeAlias = "Expr | bool | int | float"


def _operator(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda left, right: apply(op, left, right)


def _reflected(op: str) -> Callable[[Expr, Operand], Expr]:
    return lambda right, left: apply(op, left, right)


def _attribute(*ops: str) -> Any:
    def read(expr: Expr) -> Attribute:
        if expr.op not in ops:
            raise TypeError(f"expected {' or '.join(ops)}, not {expr.op}")
        return expr.attr

    return property(read)


class Expr:
    """One operation of `scalar_ops`, and its arguments.

    `origin` numbers the source op that the operation came from (0 for none); whoever holds the
    expression holds the table. `lo` and `hi` bound an integer's value.
    """

    __slots__ = ("__weakref__", "args", "attr", "dtype", "hi", "is_const", "lo", "op", "order", "origin")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Attribute
    origin: int
    lo: int
    hi: int
    order: int  # a structural hash that is the same in every process
    is_const: bool

    # The attribute, by the name that it has for each op. Asking another op for it is an error.
    raw: int = _attribute("const")  # an integer's value, or a float's bits
    position: int = _attribute("arg", "load", "old")  # among the inputs or, for `old`, the outputs
    divisor: int = _attribute("floordiv", "mod")
    affine: Affine = _attribute("affine")
    folded: Folded = _attribute("folded")
    _symbol: Symbol = _attribute("var")
    _lane: Lane = _attribute("lane")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __lshift__ = _operator("xor"), _operator("shl")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")

    def __rshift__(self, count: Operand) -> Expr:
        return apply("sar" if self.dtype.kind == "int" else "shr", self, count)

    def __floordiv__(self, divisor: int) -> Expr:
        return _divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Expr:
        return _divmod(self, divisor)[1]

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs; use select()")

    def to(self, dtype: DType) -> Expr:
        return remake("convert", dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        return remake("bitcast", dtype, (self,))

    @property
    def value(self) -> Any:
        """A constant as a Python number."""
        if not self.dtype.is_float:
            return self.raw
        return float(np.array(self.raw, f"u{self.dtype.itemsize}").view(self.dtype.numpy))

    @property
    def name(self) -> str:
        return self._symbol.name

    @property
    def axis(self) -> int:
        number = self._symbol.axis
        if number is None:
            raise TypeError(f"{self.name} is not an axis")
        return number

    @property
    def dimension(self) -> int:
        return self._lane.dimension

    def __repr__(self) -> str:
        """Differs for any two expressions that compute differently."""
        number: dict[Expr, int] = {}
        parts = []
        for expr in postorder([self]):
            parts.append(f"{expr.op}:{expr.dtype.name}:{expr.attr}:{[number[x] for x in expr.args]}")
            number[expr] = len(number)
        return f"<{' '.join(parts)}>"


def postorder(roots: Iterable[Expr], stop: Container[Expr] = ()) -> list[Expr]:
    """Each distinct subexpression once, arguments first. Those in `stop` are listed but not entered."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    parents: list[tuple[Expr, Iterator[Expr]]] = []  # each with the arguments that its own parent has left
    pending = iter(roots)
    while True:
        for expr in pending:
            if expr not in seen:
                seen.add(expr)
                if expr.args and expr not in stop:
                    parents.append((expr, pending))
                    pending = iter(expr.args)
                    break
                order.append(expr)
        else:
            if not parents:
                break
            finished, pending = parents.pop()
            order.append(finished)
    return order


_interned: dict[tuple[Any, ...], weakref.ref[Expr]] = {}
_intern_lock = held_over_forks(threading.RLock())


def _forget(key: tuple[Any, ...], reference: weakref.ref[Expr], table: Any = _interned) -> None:
    if table.get(key) is reference:
        del table[key]


@functools.lru_cache(4096)
def _name_hash(name: str) -> int:
    return zlib.crc32(name.encode())


def node(op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Attribute = None, origin: int = 0) -> Expr:
    """The expression exactly as given, with no simplification."""
    key = (op, dtype, args, attr, origin)
    reference = _interned.get(key)
    if reference is not None and (found := reference()) is not None:
        return found
    with _intern_lock:
        reference = _interned.get(key)
        if reference is not None and (found := reference()) is not None:
            return found
        check_form(op, len(args), attr)
        expr = Expr()
        expr.op, expr.dtype, expr.args, expr.attr, expr.origin = key
        expr.is_const = op == "const"
        expr.lo, expr.hi = _bounds(expr) if dtype is INDEX or expr.is_const else dtype.limits
        name = attr.name if isinstance(attr, Symbol) else attr
        label = _name_hash(name) if isinstance(name, str) else name or 0
        expr.order = hash((_name_hash(op), dtype.bits, label, *[arg.order for arg in args]))
        _interned[key] = weakref.ref(expr, functools.partial(_forget, key))
    return expr


def _bounds(expr: Expr) -> tuple[int, int]:
    """Of a constant or an index."""
    op, args, attr = expr.op, expr.args, expr.attr
    if op == "const":
        return expr.raw, expr.raw
    if isinstance(attr, Affine):
        lo = hi = attr.constant
        for arg, coefficient in zip(args, attr.coefficients, strict=True):
            lo += coefficient * (arg.lo if coefficient > 0 else arg.hi)
            hi += coefficient * (arg.hi if coefficient > 0 else arg.lo)
        return lo, hi
    if isinstance(attr, Symbol | Lane):
        return attr.lo, attr.hi
    match op:
        case "floordiv":
            return args[0].lo // expr.divisor, args[0].hi // expr.divisor
        case "mod":
            return 0, expr.divisor - 1
        case "min" | "max":
            pick = min if op == "min" else max
            return pick(args[0].lo, args[1].lo), pick(args[0].hi, args[1].hi)
        case "select":
            return min(args[1].lo, args[2].lo), max(args[1].hi, args[2].hi)
        case "convert" if args[0].dtype.bits < 64 and not args[0].dtype.is_float:
            return args[0].dtype.limits
    return INDEX.limits


# Leaves


def const(value: Any, dtype: DType = INDEX) -> Expr:
    """A constant. An integer wraps to its type; a float is rounded to it."""
    if dtype is INDEX:
        return node("const", dtype, attr=int(value))
    if dtype.is_float:
        if (number := np.asarray(value)).dtype != dtype.numpy:
            with np.errstate(over="ignore"):
                number = number.astype(dtype.numpy)
        return node("const", dtype, attr=int.from_bytes(number.tobytes(), sys.byteorder))
    if dtype.kind == "complex":
        part = F32 if dtype.bits == 64 else F64
        return node("complex", dtype, (const(np.real(value), part), const(np.imag(value), part)))
    lo, hi = dtype.limits
    return node("const", dtype, attr=(int(value) - lo) % (hi - lo + 1) + lo)


ZERO, ONE = const(0), const(1)
FALSE, TRUE = const(False, BOOL), const(True, BOOL)


def var(name: str, dtype: DType = INDEX, lo: int | None = None, hi: int | None = None) -> Expr:
    """A named scalar: a register, a loop counter or an axis. An index may promise bounds."""
    lowest, highest = dtype.limits
    return node("var", dtype, attr=Symbol(name, lowest if lo is None else lo, highest if hi is None else hi))


@functools.lru_cache(1024)
def counter(name: str, extent: int) -> Expr:
    """An index that runs over `range(extent)`."""
    return var(name, INDEX, 0, extent - 1) if extent > 1 else ZERO


@functools.lru_cache(1024)
def axis(number: int, extent: int) -> Expr:
    """The position along an op's or a fusion's axis."""
    return node("var", INDEX, attr=Symbol(f"i{number}", 0, extent - 1, number)) if extent > 1 else ZERO


@functools.lru_cache(1024)
def arg(position: int, dtype: DType) -> Expr:
    """The current element of an op's or an instruction's input."""
    return node("arg", dtype, attr=position)


def lane(dimension: int, extent: int) -> Expr:
    """The current element's position along a dimension of an instruction's tile."""
    return node("lane", INDEX, attr=Lane(dimension, 0, extent - 1)) if extent > 1 else ZERO


def as_index(value: Expr | int) -> Expr:
    return value.to(INDEX) if isinstance(value, Expr) else const(value)


# Operations


def apply(op: str, *operands: Operand) -> Expr:
    """`op` on operands of one type; Python numbers take the type of the others."""
    dtypes = {x.dtype for x in operands if isinstance(x, Expr)}
    if len(dtypes) > 1:
        raise TypeError(f"{op} of mixed types {[x.dtype for x in operands if isinstance(x, Expr)]}")
    dtype = dtypes.pop() if dtypes else INDEX
    args = tuple([x if isinstance(x, Expr) else const(x, dtype) for x in operands])
    return remake(op, BOOL if op in COMPARISONS else dtype, args)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    dtype = next((x.dtype for x in (if_true, if_false) if isinstance(x, Expr)), INDEX)
    choices = [x if isinstance(x, Expr) else const(x, dtype) for x in (if_true, if_false)]
    if condition.dtype is not BOOL or choices[0].dtype is not choices[1].dtype:
        raise TypeError(f"select of types {[x.dtype for x in (condition, *choices)]}")
    return remake("select", dtype, (condition, *choices))


def minimum(left: Operand, right: Operand) -> Expr:
    return apply("min", left, right)


def maximum(left: Operand, right: Operand) -> Expr:
    return apply("max", left, right)


def clamp(value: Operand, lo: Operand, hi: Operand) -> Expr:
    return minimum(maximum(value, lo), hi)


def is_costly(expr: Expr) -> bool:
    """Whether this one operation takes many times longer than an addition."""
    if expr.op in ("div", "rem") and not expr.dtype.is_float and expr.args[1].is_const:
        return False  # a multiplication and a shift
    return SCALAR_OPS[expr.op].is_costly


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, TRUE)


def remake(op: str, dtype: DType, args: tuple[Expr, ...], attr: Attribute = None, origin: int = 0) -> Expr:
    """Like `node`, but simplified. Float arithmetic is never folded: the chip computes it."""
    if op == "select":
        if args[0].op == "const" or args[1] is args[2]:
            return args[1] if args[0] is TRUE else args[2]
    elif op in ("convert", "bitcast") and args[0].dtype is dtype:
        return args[0]
    elif args and not dtype.is_float and not args[0].dtype.is_float:
        if args[0].dtype is INDEX:
            return _of_indices(op, dtype, args, attr, 0 if dtype is INDEX else origin)
        if (simpler := _simplify_integer(op, dtype, args)) is not None:
            return simpler
    return node(op, dtype, args, attr, 0 if dtype is INDEX else origin)


@functools.lru_cache(1 << 14)  # equal layers, and the ways to tile one kernel, repeat the same arithmetic
def _of_indices(op: str, dtype: DType, args: tuple[Expr, ...], attr: Attribute, origin: int) -> Expr:
    if (simpler := _simplify_index(op, args, attr)) is None:
        simpler = _simplify_integer(op, dtype, args)
    return node(op, dtype, args, attr, origin) if simpler is None else simpler


_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": min,
    "max": max,
    "sign": lambda x: (x > 0) - (x < 0),
}


def _simplify_integer(op: str, dtype: DType, args: tuple[Expr, ...]) -> Expr | None:
    if all(x.op == "const" for x in args):
        if op == "convert":
            return const(args[0].raw != 0 if dtype is BOOL else args[0].raw, dtype)
        if op in ("div", "rem") and args[1].raw > 0:  # they round towards zero
            magnitude = divmod(abs(args[0].raw), args[1].raw)[op == "rem"]
            return const(-magnitude if args[0].raw < 0 else magnitude, dtype)
        return const(_FOLDS[op](*[x.raw for x in args]), dtype) if op in _FOLDS else None
    if len(args) == 2:
        for constant, other in (args, args[::-1]):
            if constant.op != "const":
                continue
            if (op, constant.raw) in (("add", 0), ("or", 0), ("xor", 0), ("mul", 1)):
                return other
            if dtype is BOOL and op in ("and", "or"):
                return other if (op, constant.raw) == ("and", 1) else constant
    return None


# Index algebra


def terms(index: Expr) -> tuple[dict[Expr, int], int]:
    """An index as its terms' coefficients and a constant."""
    if index.op == "affine":
        coefficients, constant = index.affine
        return dict(zip(index.args, coefficients, strict=True)), constant
    return ({}, index.raw) if index.op == "const" else ({index: 1}, 0)


def weighted_sum(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """The sum of indices times integers, in canonical form."""
    total: dict[Expr, int] = {}
    for part, weight in parts:
        if part.op == "const":
            constant += weight * part.lo
        elif isinstance(form := part.attr, Affine):
            constant += weight * form.constant
            for atom, coefficient in zip(part.args, form.coefficients, strict=True):
                total[atom] = total.get(atom, 0) + weight * coefficient
        else:
            total[part] = total.get(part, 0) + weight
    return _affine({atom: weight for atom, weight in total.items() if weight}, constant)


def _affine(total: Mapping[Expr, int], constant: int) -> Expr:
    if not total:
        return const(constant)
    for low, weight in total.items():
        if low.op == "mod" and len(total) > 1 and (joined := _join_digits(total, low)) is not None:
            high, whole = joined
            others = [(atom, w) for atom, w in total.items() if atom is not low and atom is not high]
            return weighted_sum([*others, (whole, weight)], constant)
    atoms = sorted(total, key=lambda atom: (-abs(total[atom]), atom.order))
    if len(atoms) == 1 and total[atoms[0]] == 1 and not constant:
        return atoms[0]
    return node("affine", INDEX, tuple(atoms), Affine(tuple([total[atom] for atom in atoms]), constant))


def _join_digits(total: Mapping[Expr, int], low: Expr) -> tuple[Expr, Expr] | None:
    """Finds `x // c * c` beside `low`, which is `x % c`, and gives it with what the two add up to."""
    whole, base = low.args[0], low.divisor
    quotient = whole // base
    for high, weight in total.items():
        if weight == total[low] * base:
            if high is quotient:
                return high, whole
            if high.op == "mod" and high.args[0] is quotient:
                return high, whole % (base * high.divisor)
    return None


@functools.lru_cache(4096)
def _divmod(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    if index.dtype is not INDEX or divisor < 1:
        raise TypeError(f"// and % need an index and a positive integer, not {index.dtype} and {divisor}")
    if index.lo // divisor == index.hi // divisor:
        return const(index.lo // divisor), index - index.lo // divisor * divisor
    coefficients, constant = terms(index)
    exact = {atom: c // divisor for atom, c in coefficients.items() if c % divisor == 0}
    if exact or not 0 <= constant < divisor:
        rest = weighted_sum([(a, c) for a, c in coefficients.items() if a not in exact], constant % divisor)
        quotient, remainder = _divmod(rest, divisor)
        return weighted_sum([*exact.items(), (quotient, 1)], constant // divisor), remainder
    # Terms that stay below a factor of the divisor pass through to the remainder.
    for factor in sorted({math.gcd(c, divisor) for c in coefficients.values()} - {1}, reverse=True):
        low = weighted_sum([(a, c) for a, c in coefficients.items() if c % factor], constant % factor)
        if low.lo >= 0 and low.hi < factor:
            quotient, remainder = _divmod((index - low) // factor, divisor // factor)
            return quotient, remainder * factor + low
    if index.op == "mod" and index.divisor % divisor == 0:
        quotient, remainder = _divmod(index.args[0], divisor)
        return quotient % (index.divisor // divisor), remainder
    remainder = node("mod", INDEX, (index,), divisor)
    if index.op == "floordiv":
        return index.args[0] // (index.divisor * divisor), remainder
    return node("floordiv", INDEX, (index,), divisor), remainder


def _simplify_index(op: str, args: tuple[Expr, ...], attr: Attribute) -> Expr | None:
    match op:
        case "affine" if isinstance(attr, Affine):
            return weighted_sum(zip(args, attr.coefficients, strict=True), attr.constant)
        case "add" | "sub":
            return weighted_sum([(args[0], 1), (args[1], 1 if op == "add" else -1)])
        case "neg":
            return weighted_sum([(args[0], -1)])
        case "mul" if args[0].is_const or args[1].is_const:
            factor, other = args if args[0].is_const else args[::-1]
            return weighted_sum([(other, factor.raw)])
        case "floordiv" | "mod" if isinstance(attr, int):
            return _divmod(args[0], attr)[op == "mod"]
        case "min" | "max":
            for low, high in (args, args[::-1]):
                if low.hi <= high.lo:
                    return low if op == "min" else high
        case _ if op in COMPARISONS:
            gap = args[0] - args[1]
            outcomes = {_FOLDS[op](x, 0) for x in (gap.lo, gap.hi, min(max(0, gap.lo), gap.hi))}
            if len(outcomes) == 1:
                return const(outcomes.pop(), BOOL)
    return None
