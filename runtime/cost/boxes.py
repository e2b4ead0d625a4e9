"""The times that a kernel reaches an instruction, as boxes of loop counters' values.

A box is cut only until an expression is constant on it, which interval arithmetic tells. So a loop of a
million full tiles and a clipped one is two boxes, and no loop is walked.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpujax.runtime.ir.dtypes import BOOL, INDEX, Array
from xpujax.runtime.ir.expr import Expr, postorder
from xpujax.runtime.ir.scalar_ops import COMPARISONS

MOST_BOXES = 1 << 20
_AT_LITTLE_COST = 1024  # boxes; up to about this many, the time goes to calling NumPy
_OWN_AND_NEXT = np.array([[0], [1]])

Interval = tuple[Any, Any]  # the least and the greatest value in each box, as floats so that none wraps


@dataclass(frozen=True)
class Boxes:
    """Each box belongs to one worker. `ranges` gives each variable's first and last value in each box."""

    workers: int
    worker: Array
    ranges: Mapping[Expr, tuple[Array, Array]]
    spreads: tuple[tuple[Expr, ...], ...] = ()  # counters whose values are shared out among the workers
    weight: Array | None = None  # for each worker, on its passes: what data made of branches and loops
    _intervals: dict[Expr, Interval] = field(default_factory=dict, init=False)

    @classmethod
    def point(cls, values: Mapping[Expr, int]) -> Boxes:
        return cls(1, np.zeros(1, int), {name: (np.full(1, float(x)),) * 2 for name, x in values.items()})

    def __len__(self) -> int:
        return len(self.worker)

    def take(self, rows: Array) -> Boxes:
        if rows.all():
            return self
        ranges = {name: (first[rows], last[rows]) for name, (first, last) in self.ranges.items()}
        some = Boxes(self.workers, self.worker[rows], ranges, self.spreads, self.weight)
        if "points" in vars(self):  # they are dear to count again
            vars(some)["points"] = self.points[rows]
        return some

    def looped(self, counter: Expr, trips: Array | float) -> Boxes:
        last = np.broadcast_to(np.asarray(trips, float) - 1, len(self))
        ranges = {**self.ranges, counter: (np.zeros(len(self)), last)}
        return dataclasses.replace(self, ranges=ranges).take(last >= 0)

    def weighted(self, factor: Array) -> Boxes:
        return dataclasses.replace(self, weight=factor if self.weight is None else self.weight * factor)

    def spread(self, counters: tuple[Expr, ...]) -> Boxes:
        whole = {x: (np.zeros(len(self)), np.full(len(self), float(x.hi))) for x in counters}
        boxes = dataclasses.replace(self, ranges={**self.ranges, **whole}, spreads=(*self.spreads, counters))
        return boxes.take(boxes.points > 0)

    def is_looped(self, counter: Expr) -> bool:
        """Whether each worker takes its own values of the counter, and not a share of them."""
        return counter in self.ranges and not any(counter in counters for counters in self.spreads)

    @functools.cached_property
    def points(self) -> Array:
        """How many times each box's worker passes through it."""
        points = np.ones(len(self)) if self.weight is None else self.weight[self.worker]
        for counters in self.spreads:
            share, rest = divmod(math.prod(counter.hi + 1 for counter in counters), self.workers)
            own_and_next = self.worker + _OWN_AND_NEXT
            below = self._numbered_below(counters, own_and_next * share + own_and_next * rest // self.workers)
            points *= below[1] - below[0]
        for counter in filter(self.is_looped, self.ranges):
            first, last = self.ranges[counter]
            points *= last - first + 1
        return points

    def by_worker(self, amount: Array | float) -> Array:
        """Each worker's total of what one pass amounts to in each box."""
        return np.bincount(self.worker, self.points * amount, self.workers).astype(float, copy=False)

    @functools.cached_property
    def passes(self) -> Array:
        """Of each worker."""
        return self.by_worker(1.0)

    def _numbered_below(self, counters: Sequence[Expr], limit: Array) -> Any:
        """The points of each box whose row-major number is less than `limit`."""
        below, inner_points = 0, 1
        for counter in reversed(counters):
            first, last = self.ranges[counter]
            limit, digit = np.divmod(limit, counter.hi + 1)
            length, passed = last - first + 1, digit - first
            whole = np.minimum(np.maximum(passed, 0), length)
            below = whole * inner_points + below * ((passed >= 0) & (passed < length))
            inner_points = inner_points * length
        return below + limit * inner_points

    def knows(self, expr: Expr) -> bool:
        """Whether the counters alone decide `expr`."""
        return all(x in self.ranges or _is_computable(x) for x in postorder([expr]))

    def interval(self, root: Expr) -> tuple[Array, Array]:
        done = self._intervals
        for expr in () if root in done else postorder([root], done):
            if expr in done:
                continue
            if expr in self.ranges:
                done[expr] = self.ranges[expr]
            elif _is_computable(expr):
                done[expr] = _wrapped(expr, *_interval(expr, [done[x] for x in expr.args]))
            else:
                done[expr] = np.float64(expr.lo), np.float64(expr.hi)
        least, greatest = done[root]
        zeros = np.zeros(len(self))
        return least + zeros, greatest + zeros

    def settled(self, expr: Expr) -> Boxes | None:
        """The same points, in boxes on which `expr` is constant. None if that takes too many."""
        counters = [x for x in postorder([expr]) if x in self.ranges]
        boxes, finished = self, list[Boxes]()
        while True:
            least, greatest = boxes.interval(expr)
            varies = least != greatest
            if not varies.any():
                return _joined([*finished, boxes])
            is_first = not finished
            finished.append(boxes.take(~varies))
            boxes = boxes.take(varies)
            if sum(map(len, finished)) + 2 * len(boxes) > MOST_BOXES or not counters:
                return None
            boxes = boxes._cut(counters, at_end=is_first)

    def _cut(self, counters: Sequence[Expr], at_end: bool) -> Boxes:
        """Cuts each box across its widest counter. It is mostly the last trip that differs."""
        widths = np.array([self.ranges[x][1] - self.ranges[x][0] + 1 for x in counters])
        widest, width = widths.argmax(0), widths.max(0)
        if at_end:
            edges = np.array([0 * width, width - 1, width])
        else:
            pieces = int(max(min(_AT_LITTLE_COST // len(self), width.max()), 2))
            edges = np.vstack([np.arange(pieces)[:, None] * width // pieces, width])
        starts, stops = edges[:-1], edges[1:]
        piece, box = np.nonzero(stops > starts)
        ranges = {name: (first[box], last[box]) for name, (first, last) in self.ranges.items()}
        for position, counter in enumerate(counters):
            (first, last), is_cut = ranges[counter], widest[box] == position
            ranges[counter] = (
                first + is_cut * starts[piece, box],
                np.where(is_cut, first + stops[piece, box] - 1, last),
            )
        parts = Boxes(self.workers, self.worker[box], ranges, self.spreads, self.weight)
        return parts.take(parts.points > 0)


def _joined(parts: Sequence[Boxes]) -> Boxes:
    if len(parts) == 1:
        return parts[0]
    ranges = {
        name: (
            np.concatenate([part.ranges[name][0] for part in parts]),
            np.concatenate([part.ranges[name][1] for part in parts]),
        )
        for name in parts[0].ranges
    }
    return dataclasses.replace(parts[0], worker=np.concatenate([p.worker for p in parts]), ranges=ranges)


def _on_integers(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: operation(*(np.asarray(x).astype(np.int64) for x in values)).astype(float)


# Operations whose extremes lie at the corners of their arguments' intervals.
_MONOTONE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "min": np.minimum, "max": np.maximum, "sign": np.sign,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "shl": lambda x, n: x * 2 ** np.clip(n, 0, 64),
    "sar": lambda x, n: x // 2 ** np.clip(n, 0, 64),
}  # fmt: skip
# Operations that are known only where their arguments are.
_POINTWISE: dict[str, Callable[..., Any]] = {
    "and": _on_integers(np.bitwise_and), "or": _on_integers(np.bitwise_or),
    "xor": _on_integers(np.bitwise_xor), "abs": np.abs,
}  # fmt: skip
_OTHERS = {"const", "affine", "floordiv", "mod", "div", "rem", "shr", "select", "convert", "not", "eq", "ne"}


def _is_computable(expr: Expr) -> bool:
    is_known = expr.op in _MONOTONE or expr.op in _POINTWISE or expr.op in _OTHERS
    return is_known and not any(x.dtype.is_float for x in (expr, *expr.args))


def _corners(operation: Callable[..., Any], args: Sequence[Interval]) -> Interval:
    values = [operation(*x) * 1.0 for x in itertools.product(*args)]
    return functools.reduce(np.minimum, values), functools.reduce(np.maximum, values)


def _where(condition: Any, if_true: Interval, if_false: Interval) -> Interval:
    return np.where(condition, if_true[0], if_false[0]), np.where(condition, if_true[1], if_false[1])


def _interval(expr: Expr, args: Sequence[Interval]) -> Interval:
    anything = float(expr.lo), float(expr.hi)
    lo, hi = args[0] if args else anything
    match expr.op:
        case "const":
            return np.float64(lo), np.float64(hi)
        case "affine":
            terms = list(zip(args, expr.affine.coefficients, strict=True))
            least = sum(x[c < 0] * float(c) for x, c in terms) + float(expr.affine.constant)
            return least, sum(x[c > 0] * float(c) for x, c in terms) + float(expr.affine.constant)
        case "floordiv":
            return lo // expr.divisor, hi // expr.divisor
        case "mod":
            return _where(
                lo // expr.divisor == hi // expr.divisor, (lo % expr.divisor, hi % expr.divisor), anything
            )
        case "div" | "rem":
            divisor, is_fixed = np.where(args[1][0] == 0, 1, args[1][0]), args[1][0] == args[1][1]
            least, most = _corners(lambda x: np.trunc(x / divisor), args[:1])
            if expr.op == "div":
                return _where(is_fixed, (least, most), anything)
            return _where(is_fixed & (least == most), (lo - least * divisor, hi - least * divisor), anything)
        case "shr":
            span = 2.0**expr.dtype.bits
            shifted = _corners(_MONOTONE["sar"], [(lo % span, hi % span), args[1]])
            return _where((lo >= 0) | (hi < 0), shifted, anything)
        case "select":
            either = np.minimum(args[1][0], args[2][0]), np.maximum(args[1][1], args[2][1])
            return _where(lo > 0, args[1], _where(hi > 0, either, args[2]))
        case "eq" | "ne":
            return _is_zero(_corners(np.subtract, args), negated=expr.op == "ne")
        case "convert":
            return _is_zero(args[0], negated=True) if expr.dtype is BOOL else args[0]
        case "not":
            return (1 - hi, 1 - lo) if expr.dtype is BOOL else (-1 - hi, -1 - lo)
        case "and" | "or" if expr.dtype is BOOL:
            return _corners(np.minimum if expr.op == "and" else np.maximum, args)
        case "min" | "max":
            return _MONOTONE[expr.op](lo, args[1][0]), _MONOTONE[expr.op](hi, args[1][1])
        case op if op in _MONOTONE:
            return _corners(_MONOTONE[op], args)
    is_point = np.all(np.broadcast_arrays(*(least == greatest for least, greatest in args)), axis=0)
    value = _POINTWISE[expr.op](*(np.where(is_point, np.clip(x, -(2.0**62), 2.0**62), 0) for x, _ in args))
    return _where(is_point, (value, value), anything)


def _is_zero(interval: Interval, negated: bool) -> Interval:
    lo, hi = interval
    surely, maybe = 1.0 * ((lo == 0) & (hi == 0)), 1.0 * ((lo <= 0) & (hi >= 0))
    return (1 - maybe, 1 - surely) if negated else (surely, maybe)


def _wrapped(expr: Expr, lo: Any, hi: Any) -> Interval:
    if expr.dtype is INDEX or expr.op in COMPARISONS:
        return lo, hi
    lowest, highest = map(float, expr.dtype.limits)
    span = highest - lowest + 1
    turns = (lo - lowest) // span
    return _where(turns == (hi - lowest) // span, (lo - turns * span, hi - turns * span), (lowest, highest))
