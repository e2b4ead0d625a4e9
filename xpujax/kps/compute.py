"""Arithmetic on local memory: elementwise functors, reductions and the matrix unit's product."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from xpujax.kps import machine
from xpujax.kps.dma import clip_to, copy
from xpujax.kps.functors import Functor
from xpujax.kps.lowering import Number, evaluate
from xpujax.kps.refs import Ref, clipped, expect
from xpujax.kps.scalars import Integer, cast, is_float, operand
from xpujax.kps.tracing import current, mistake
from xpujax.runtime import isa
from xpujax.runtime.dtypes import BOOL, DType, Shape
from xpujax.runtime.errors import SanitizerError
from xpujax.runtime.expr import TRUE, Expr, arg, const
from xpujax.runtime.isa import Extents, Space, Tile
from xpujax.runtime.program import Site

Function = Callable[..., Any]
_SLOTS_AT_ONCE = 64  # in a global reduction, which has a row of them in shared memory for each core


def _local(ref: Any, role: str = "what a core computes on") -> Ref:
    return expect(ref, Space.LOCAL, role)


def _spread(ref: Ref, shape: Shape) -> Ref:
    """`ref` broadcast to `shape`. As flat buffers do upstream, any of the same size will do."""
    padded = (1,) * (len(shape) - ref.ndim) + ref.shape
    if len(padded) == len(shape) and all(n in (1, m) for n, m in zip(padded, shape, strict=True)):
        strides = (0,) * (len(shape) - ref.ndim) + ref.strides
        return ref.view(
            shape, tuple(s if n == m else 0 for s, n, m in zip(strides, padded, shape, strict=True))
        )
    if ref.size != math.prod(shape):
        raise mistake(f"{ref} does not fit an output of shape {list(shape)}")
    return ref.reshape(shape)


def _applied(functor: Function, operands: Sequence[Expr | Number], dtype: DType) -> Expr:
    if not callable(functor) or isinstance(functor, type):
        raise mistake(f"expected a function, or a functor such as kps.AddFunctor(), not {functor!r}")
    if not isinstance(functor, Functor):
        return evaluate(functor, operands).to(dtype)
    is_pure = all(isinstance(setting, Hashable) for setting in vars(functor).values())
    return evaluate(functor, [cast(x, dtype) if functor.casts_first else x for x in operands], is_pure).to(
        dtype
    )


def _check_divisors(
    functor: object, operands: Sequence[Expr | Number], shape: Extents, inputs: tuple[Tile, ...]
) -> None:
    if not isinstance(functor, Functor) or not functor.refuses_zero(any(map(is_float, operands))):
        return
    trace = current()
    where = f"kernel {trace.name}: division by zero at {trace.source()}"
    trace.sites.append(
        Site(lambda cluster, core, _: f"{where} on cluster {cluster}, core {core}", SanitizerError)
    )
    trace.emit(isa.Signal(len(trace.sites) - 1, (), ~cast(operands[-1], BOOL), True, shape, inputs))


def _check_overlap(out: Tile, tile: Tile, extents: Extents) -> None:
    """In place is fine, but reading an element that another lane writes would depend on their order."""
    shift = tile.offset - out.offset
    if tile.buffer != out.buffer or tile == out or not shift.is_const or not all(n.is_const for n in extents):
        return

    def elements(start: int, strides: Sequence[int]) -> set[int]:
        found = {start}
        for stride, extent in zip(strides, extents, strict=True):
            found = {x + stride * i for x in found for i in range(extent.hi if stride else 1)}
        return found

    if tile.buffer.nbytes <= current().chip.local.capacity and elements(0, out.strides) & elements(
        shift.attr, tile.strides
    ):
        raise mistake("an input overlaps the output without being the same view; go through another buffer")


def map_tiles(out: Ref, operands: Sequence[Any], functor: Function | None, extents: Extents) -> None:
    """`out = functor(*operands)`, or a copy of the one operand."""
    inputs: list[Tile] = []
    values: list[Expr | Number] = []
    target = out.tile(extents)
    for value in operands:
        if isinstance(value, Ref):
            values.append(arg(len(inputs), value.buffer.dtype))
            inputs.append(_spread(_local(value), out.shape).tile(extents))
            _check_overlap(target, inputs[-1], extents)
        else:
            values.append(operand(value))
    dtype = out.buffer.dtype
    result = cast(values[0], dtype) if functor is None else _applied(functor, values, dtype)
    _check_divisors(functor, values, extents, tuple(inputs))
    current().emit(isa.Map(extents, tuple(inputs), (target,), (result,)))


def _elementwise(
    out: Ref, operands: Sequence[Any], functor: Function | None, read_lens: Integer | None
) -> None:
    out = _local(out) if _local(out).shape else out.reshape(1)
    if read_lens is not None and out.ndim == 1:  # the buffers may then differ in length
        operands = [
            x.reshape(-1).view(out.shape, x.reshape(-1).strides) if isinstance(x, Ref) and x.size > 1 else x
            for x in operands
        ]
    map_tiles(out, operands, functor, out.extents(read_lens))


def init(dst: Ref, value: Any, read_lens: Integer | None = None) -> None:
    """Fills `dst` with a scalar, or copies another local view into it."""
    _elementwise(dst, [value], None, read_lens)


def elementwise_constant(out: Ref, functor: Function, read_lens: Integer | None = None) -> None:
    _elementwise(out, [], functor, read_lens)


def elementwise_unary(out: Ref, x: Any, functor: Function, read_lens: Integer | None = None) -> None:
    _elementwise(out, [x], functor, read_lens)


def elementwise_binary(out: Ref, x: Any, y: Any, functor: Function, read_lens: Integer | None = None) -> None:
    _elementwise(out, [x, y], functor, read_lens)


def elementwise_ternary(
    out: Ref, x: Any, y: Any, z: Any, functor: Function, read_lens: Integer | None = None
) -> None:
    _elementwise(out, [x, y, z], functor, read_lens)


def elementwise_any(
    out: Ref, inputs: Sequence[Any], functor: Function, read_lens: Integer | None = None
) -> None:
    """`functor` takes one sequence, with an element of each input."""
    _elementwise(out, list(inputs), lambda *elements: functor(elements), read_lens)


def cycle_binary(out: Ref, row: Ref, rows: Ref, functor: Function) -> None:
    """`out[y, x] = functor(row[x], rows[y, x])`."""
    width = _local(row).size
    _elementwise(
        _local(out).reshape(-1, width), [row.reshape(width), _local(rows).reshape(-1, width)], functor, None
    )


def reduce(
    out: Ref,
    x: Ref,
    functor: Function,
    mode: str = "local",
    *,
    read_lens: Integer | None = None,
    ordered: bool = True,
    reduce_last_dim: bool = True,
) -> None:
    """In "local" mode, folds each row of `x` into its element of `out`, which the caller has initialised.

    In "global" mode, folds each element across the cluster's cores, and gives every core the result.
    """
    out, x, kind = _local(out), _local(x), str(mode).strip().lower()
    if kind == "local":
        _reduce_rows(out.reshape(-1), x, functor, read_lens, ordered)
    elif kind != "global":
        raise mistake(f'a reduction\'s mode is "local" or "global", not {mode!r}')
    elif out.size != x.size or read_lens is not None:
        raise mistake(f"a global reduction takes whole views of one size, not {x} and {out}")
    elif reduce_last_dim:
        _reduce_cores(out.reshape(-1), x.reshape(-1), functor)


def _reduce_rows(out: Ref, x: Ref, functor: Function, read_lens: Integer | None, ordered: bool) -> None:
    if x.ndim > 1 and math.prod(x.shape[:-1]) != out.size:
        raise mistake(f"{x} has {math.prod(x.shape[:-1])} rows, but the output is {out}")
    x, dtype = x.reshape(out.size, -1), out.buffer.dtype
    totals, extents, along = out.view(x.shape, (out.strides[0], 0)), x.extents(read_lens), 1
    if out.size > 1 and abs(x.strides[0]) < abs(x.strides[1]):  # so that vectors run along what is dense
        x, totals, extents, along = x.T, totals.T, extents[::-1], 0
    _check_overlap(totals.tile(extents), x.tile(extents), extents)
    identity = functor.identity(out.dtype) if isinstance(functor, Functor) else None
    if identity is None and not ordered:
        raise mistake("ordered=False takes a standard functor for a sum, a product, an extreme or logic")
    any_order = (
        isinstance(functor, Functor) and identity is not None and not (ordered and functor.rounds(out.dtype))
    )
    lanes = min(current().chip.lanes, 1 << (extents[1].hi - 1).bit_length()) if any_order and along else 1
    inputs, element = (x.tile(extents),), arg(0, x.buffer.dtype).to(dtype)
    _check_divisors(functor, [element], extents, inputs)
    combine = _applied(functor, [arg(0, dtype), arg(1, dtype)], dtype)
    start = const(identity if any_order else 0, dtype)
    current().emit(
        isa.Reduce(
            extents, inputs, (totals.tile(extents),), (element,), (combine,), (start,), (along,), TRUE, lanes
        )
    )


def _reduce_cores(out: Ref, x: Ref, functor: Function) -> None:
    """Core 0 folds the cores' values in order, between two barriers."""
    trace, dtype, width = current(), out.buffer.dtype, min(out.size, _SLOTS_AT_ONCE)
    rows = Ref.whole(
        trace.scratch("partials", Space.SHARED, dtype, trace.cores * width), (trace.cores, width)
    )
    result = Ref.whole(trace.scratch("reduced", Space.SHARED, dtype, width), (width,))
    row = Ref.whole(trace.scratch("staging", Space.LOCAL, dtype, width), (width,))
    init(out, x)
    for start in machine.range_(0, out.size, width):
        part, extents = (
            out.view((width,), out.strides, start * out.strides[0]),
            (clipped(out.size - start, width),),
        )
        copy(part, rows[machine.core_id()], extents)
        machine.sync_all()
        with machine.when(machine.core_id() == 0):
            for core in machine.range_(1, trace.cores):
                copy(rows[core], row, extents)
                map_tiles(part, [part, row], functor, extents)
            copy(part, result, extents)
        machine.sync_all()
        copy(result, part, extents)


def mma(
    total: Ref, left: Ref, right: Ref, accumulate: Any = False, *, clip: Sequence[Integer] | None = None
) -> None:
    """`total = left @ right`, added to what is there if `accumulate` holds. `clip` cuts m, n and k short."""
    if current().engine is not isa.Engine.MATRIX:
        raise mistake('mma runs on the matrix units: pass unit="matrix" to kps.call')
    total, left, right = (_local(x, "each tile of mma") for x in (total, left, right))
    if {total.ndim, left.ndim, right.ndim} != {2} or (*left.shape, right.shape[1]) != (
        total.shape[0],
        right.shape[0],
        total.shape[1],
    ):
        raise mistake(f"cannot multiply {left} by {right} into {total}")
    summed = total.buffer.dtype
    if (
        summed.bits < 32
        or summed.kind == "uint"
        or any(x.buffer.dtype.is_float and not summed.is_float for x in (left, right))
    ):
        raise mistake(f"mma cannot sum products of {left.dtype} and {right.dtype} in {total.dtype}")
    if total.shape[1] > 1 and total.strides[1] != 1:
        raise mistake("the rows of mma's total must be dense")
    if total.buffer in (left.buffer, right.buffer):
        raise mistake("mma's total must be in a buffer of its own")
    m, n, k = clip_to((*total.shape, left.shape[1]), clip)
    tiles = total.tile((m, n)), left.tile((m, k)), right.tile((k, n))
    current().emit(isa.Mma((m,), (n,), (k,), *tiles, cast(accumulate, BOOL)))
