"""A small array library over the core ops, for rules to be written in. Each function emits nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Node, Value
from xpujax.lowering.ir.ops import axes
from xpujax.lowering.ir.rewrite import emit, region
from xpujax.runtime.ir import dtypes
from xpujax.runtime.ir.dtypes import I32, INDEX, U64, Array, DType, Shape
from xpujax.runtime.ir.expr import TRUE, ZERO, Expr, all_of, arg, clamp, const, minimum, select
from xpujax.runtime.ir.isa import dense_strides
from xpujax.runtime.ir.walk import call, find

_SMALL = 4096  # elements: below this, one kernel that picks elements beats several that copy rows
_INTERLEAVED = 16  # parts of one element each; more would not fit the buffers of one kernel

# Making tensors


def empty(dtype: DType, shape: Shape) -> Value:
    return emit(ops.Empty(), (), [(dtype, shape)])[0]


def generate(shape: Shape, expr: Expr, inputs: Sequence[Value] = ()) -> Value:
    """`expr` at every position. It may use `axes(shape)` and the inputs' `arg`s."""
    if 0 in shape:
        return empty(expr.dtype, shape)
    return emit(ops.Map(expr), inputs, [(expr.dtype, shape)])[0]


def full(shape: Shape, value: Any, dtype: DType) -> Value:
    return generate(shape, const(value, dtype))


def iota(shape: Shape, dimension: int, dtype: DType = I32) -> Value:
    return generate(shape, axes(shape)[dimension].to(dtype))


def constant(data: Array) -> Value:
    dtype = dtypes.from_numpy(data.dtype)
    if data.size == 0:
        return empty(dtype, data.shape)
    if data.size == 1 or not any(data.strides):
        return full(data.shape, data[(0,) * data.ndim], dtype)
    return emit(ops.Constant(np.ascontiguousarray(data)), (), [(dtype, data.shape)])[0]


def known(x: Value) -> Array | None:
    """The elements of `x`, if it is a constant."""
    if (splat := splat_of(x)) is not None:
        return np.full(x.shape, splat.value)
    return x.op.data if isinstance(x.op, ops.Constant) else np.empty(x.shape, int) if x.size == 0 else None


def splat_of(x: Value) -> Expr | None:
    """The constant that fills `x`, if one is known to."""
    op = x.op
    return op.expr if isinstance(op, ops.Map) and op.expr.is_const else None


def without_unread(exprs: Sequence[Expr], inputs: Sequence[Value]) -> tuple[tuple[Expr, ...], list[Value]]:
    """Drops the inputs that `exprs` do not read, and renumbers their `arg`s to match."""
    read = sorted(leaf.position for leaf in find(exprs, "arg"))
    renumbered = [arg(read.index(k) if k in read else k, x.dtype) for k, x in enumerate(inputs)]
    return call(exprs, renumbered), [inputs[k] for k in read]


# Elementwise


def elementwise(function: Callable[..., Expr], *inputs: Value) -> Value:
    """Applies a function of scalar expressions. Scalar inputs are broadcast."""
    shape = max([x.shape for x in inputs], key=len)
    expr = function(*[arg(k, x.dtype) for k, x in enumerate(inputs)])
    return generate(shape, expr, [x if x.shape == shape else broadcast(x, shape) for x in inputs])


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else elementwise(lambda element: element.to(dtype), x)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return elementwise(select, condition, if_true, if_false)


def combined(combine: Sequence[Expr], left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    return [elementwise(lambda *args, expr=expr: call([expr], args)[0], *left, *right) for expr in combine]


# Views


def at_coordinates(x: Value, coordinates: Sequence[Expr]) -> dict[Expr, Expr]:
    """The substitution that moves an expression over `x`'s axes to these coordinates."""
    return {axis: place for axis, place in zip(axes(x.shape), coordinates, strict=True) if not axis.is_const}


def static_view(x: Value) -> Node[ops.View] | None:
    """The view that makes `x`, unless its coordinates depend on data."""
    node = x.made_by(ops.View)
    return node if node and len(node.inputs) == 1 else None


def behind_views(x: Value) -> Value:
    """The value that `x` is a chain of static views of."""
    while node := static_view(x):
        x = node.inputs[0]
    return x


def view(x: Value, shape: Shape, coordinates: Sequence[Expr], indices: Sequence[Value] = ()) -> Value:
    if 0 in shape:
        return empty(x.dtype, shape)
    if (splat := splat_of(x)) is not None:
        return generate(shape, splat)
    if shape == x.shape and tuple(coordinates) == axes(shape):
        return x
    return emit(ops.View(tuple(coordinates)), (x, *indices), [(x.dtype, shape)])[0]


def broadcast(x: Value, shape: Shape, dimensions: Sequence[int] = ()) -> Value:
    """Dimension k of `x` becomes dimension `dimensions[k]`."""
    position = axes(shape)
    return view(x, shape, [position[d] if n > 1 else ZERO for d, n in zip(dimensions, x.shape, strict=True)])


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    return broadcast(
        x, tuple(x.shape[d] for d in permutation), [list(permutation).index(d) for d in range(x.rank)]
    )


def reshape(x: Value, shape: Shape) -> Value:
    if 0 in shape:
        return empty(x.dtype, shape)
    offset = ops.own_offset(shape)
    strides = dense_strides(x.shape)
    return view(x, shape, [offset // s % n if s else ZERO for s, n in zip(strides, x.shape, strict=True)])


def strided(x: Value, starts: Sequence[int], shape: Shape, steps: Sequence[int]) -> Value:
    return view(
        x, shape, [start + i * step for start, i, step in zip(starts, axes(shape), steps, strict=True)]
    )


def section(x: Value, dimension: int, start: int, stop: int, step: int = 1) -> Value:
    """`x[start:stop:step]` along one dimension."""
    shape = resized(x.shape, dimension, len(range(start, stop, step)))
    return strided(
        x, resized((0,) * x.rank, dimension, start), shape, resized((1,) * x.rank, dimension, step)
    )


def columns(x: Value) -> list[Value]:
    """`x[..., k]` for each k."""
    return [view(x, x.shape[:-1], [*axes(x.shape[:-1]), const(k)]) for k in range(x.shape[-1])]


def stack(parts: Sequence[Value]) -> Value:
    """Along a new last dimension; `columns` undoes it."""
    views, position = [static_view(x) for x in parts], axes(parts[0].shape)
    if views[0] and (whole := views[0].inputs[0]).shape == (*parts[0].shape, len(parts)):
        columns_of = [(x.inputs[0], x.op.coordinates) for x in views if x]
        if columns_of == [(whole, (*position, const(k))) for k in range(len(parts))]:
            return whole
    return concatenate([reshape(x, (*x.shape, 1)) for x in parts], parts[0].rank)


def reverse(x: Value, dimensions: Sequence[int]) -> Value:
    return view(
        x, x.shape, [x.shape[d] - 1 - i if d in dimensions else i for d, i in enumerate(axes(x.shape))]
    )


def resized(shape: Shape, dimension: int, extent: int) -> Shape:
    return (*shape[:dimension], extent, *shape[dimension:][1:])


def index_arg(position: int, dtype: DType) -> Expr:
    """An integer input as an index. The largest uint64 values stay large instead of wrapping."""
    element = arg(position, dtype)
    return (minimum(element, INDEX.limits[1]) if dtype is U64 else element).to(INDEX)


def _clamped_window(shape: Shape, within: Shape, starts: Sequence[Value]) -> tuple[list[Expr], list[Value]]:
    positions = zip(starts, axes(shape), shape, within, strict=True)
    coordinates = [
        clamp(index_arg(k, s.dtype), 0, n - size) + i for k, (s, i, size, n) in enumerate(positions)
    ]
    return coordinates, [broadcast(start, shape) for start in starts]


def dynamic_slice(x: Value, starts: Sequence[Value], shape: Shape) -> Value:
    return view(x, shape, *_clamped_window(shape, x.shape, starts))


# Updates


def overwrite(
    x: Value, update: Value, coordinates: Sequence[Expr], indices: Sequence[Value] = (), valid: Expr = TRUE
) -> Value:
    """`x` with each element of `update` written at its own coordinates."""
    if update.size == 0:
        return x
    scatter = ops.Scatter(tuple(coordinates), (arg(1, x.dtype),), valid)
    return emit(scatter, (x, update, *indices), [x.type])[0]


def dynamic_update(x: Value, update: Value, starts: Sequence[Value]) -> Value:
    return (
        update
        if update.shape == x.shape
        else overwrite(x, update, *_clamped_window(update.shape, x.shape, starts))
    )


def pad(x: Value, filler: Value, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Value:
    steps = [gap + 1 for gap in interior]
    spans = [max((n - 1) * step + 1, 0) for n, step in zip(x.shape, steps, strict=True)]
    shape = tuple(max(a + span + b, 0) for a, span, b in zip(low, spans, high, strict=True))
    if min([*low, *high], default=0) < 0:
        kept = [
            range(max(-(a // step), 0), min(n, -((a - extent) // step)))
            for a, step, n, extent in zip(low, steps, x.shape, shape, strict=True)
        ]
        x = strided(x, [r.start for r in kept], tuple(map(len, kept)), [1] * x.rank)
        low = [a + r.start * step for a, r, step in zip(low, kept, steps, strict=True)]
    if x.size == 0 or 0 in shape:
        return broadcast(filler, shape)
    if shape == x.shape:
        return x
    # Where each element leads or follows its own fillers, a split axis reads it with no clamp.
    interleaves = [
        0 <= a < step and extent == n * step
        for a, step, n, extent in zip(low, steps, x.shape, shape, strict=True)
    ]
    if not interleaves[-1] and math.prod(shape) > _SMALL:
        places = [a + i * step for a, i, step in zip(low, axes(x.shape), steps, strict=True)]
        return overwrite(broadcast(filler, shape), x, places)
    inside, nearest = [], []
    for i, a, step, n, is_even in zip(axes(shape), low, steps, x.shape, interleaves, strict=True):
        j, end = i - a, (n - 1) * step
        inside.append((i % step).eq(a) if is_even else (j >= 0) & (j <= end) & (j % step).eq(0))
        nearest.append((i if is_even else clamp(j, 0, end)) // step)
    return elementwise(functools.partial(select, all_of(inside)), view(x, shape, nearest), filler)


def concatenate(parts: Sequence[Value], dimension: int, is_small: bool = False) -> Value:
    """If it `is_small` for the chip, one kernel picks each element, instead of one copying each part."""
    shape = resized(parts[0].shape, dimension, sum(part.shape[dimension] for part in parts))
    filled = [part for part in parts if part.size]
    if len(filled) == 1:
        return filled[0]
    # Selection computes every part at every position, so large parts have to be few and mere loads.
    is_small = is_small or math.prod(shape) * len(filled) <= 4 * _SMALL
    if is_small and len({part.shape for part in filled}) == 1 and filled[0].shape[dimension] > 1:
        # Stacked, equal parts need no clamped coordinate, which would take a transfer more for each load.
        layer = (*shape[:dimension], 1, *filled[0].shape[dimension:])
        return reshape(concatenate([reshape(part, layer) for part in filled], dimension, True), shape)
    by_selection = (
        is_small
        or shape[dimension] == len(filled) <= (_INTERLEAVED if math.prod(shape[dimension + 1 :]) == 1 else 4)
        or (len(filled) == 2 and not any(behind_views(part).node for part in filled))
    )
    result, start = empty(parts[0].dtype, shape), 0
    for part in filled:
        extent = part.shape[dimension]
        if by_selection:
            position = axes(shape)
            within = [
                clamp(i - start, 0, extent - 1) if d == dimension else i for d, i in enumerate(position)
            ]
            piece = view(part, shape, within)
            result = (
                elementwise(functools.partial(select, position[dimension] >= start), piece, result)
                if start
                else piece
            )
        else:
            result = overwrite(
                result, part, [i + start if d == dimension else i for d, i in enumerate(axes(part.shape))]
            )
        start += extent
    return result


# Reductions


def reduce(
    inputs: Sequence[Value],
    init: Sequence[Value],
    over: Sequence[int],
    combine: Sequence[Expr],
    ordered: bool = False,
) -> list[Value]:
    shape = tuple(n for d, n in enumerate(inputs[0].shape) if d not in over)
    if inputs[0].size == 0:
        return [broadcast(start, shape) for start in init]
    if inputs[0].size == math.prod(shape):
        return combined(combine, init, [reshape(x, shape) for x in inputs])
    reduction = ops.Reduce(tuple(sorted(over)), tuple(combine), ordered)
    return list(emit(reduction, (*inputs, *init), [(x.dtype, shape) for x in inputs]))


def total(x: Value, over: Sequence[int]) -> Value:
    return reduce([x], [full((), 0, x.dtype)], over, [arg(0, x.dtype) + arg(1, x.dtype)])[0]


def contract(
    left: Value,
    left_axes: Sequence[int],
    right: Value,
    right_axes: Sequence[int],
    dtype: DType,
    shape: Shape,
    mode: str = "",
) -> Value:
    """An `ops.Dot` that gives `dtype`, summed in at least 32 bits and rounded once."""
    if left.size == 0 or right.size == 0:
        return full(shape, 0, dtype)
    involved = (left.dtype, right.dtype, dtype)
    bits = max(32, *(each.bits // 2 if each.kind == "complex" else each.bits for each in involved))
    kinds = {each.kind for each in involved}
    summed = dtypes.signed(bits) if kinds.isdisjoint(["float", "complex"]) else dtypes.named(f"f{bits}")
    summed = dtypes.complex_of(summed) if "complex" in kinds else summed
    product = emit(ops.Dot(tuple(left_axes), tuple(right_axes), mode), (left, right), [(summed, shape)])[0]
    return convert(product, dtype)


# Control flow


def repeat(trips: int, body: Callable[..., Sequence[Value]], init: Sequence[Value]) -> list[Value]:
    """A counted loop. `body` takes the int32 trip number and the carried values, and gives the next."""
    carried = [full((), 0, I32), *init]
    types = [x.type for x in carried]
    test = region(types, lambda trip, *_: [elementwise(lambda i: i < trips, trip)])
    step = region(types, lambda trip, *rest: [elementwise(lambda i: i + 1, trip), *body(trip, *rest)])
    return list(emit(ops.While(trips, regions=(test, step)), carried, types)[1:])
