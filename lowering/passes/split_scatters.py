"""Spreads a scatter over the cores, although its updates may hit the same element.

Left alone, such updates wait for one another. They can instead be dealt out to private copies of a small
target, or sorted by the row that they hit. The estimate chooses, and none of these depends on timing.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xpujax.lowering.emit.cluster import WORTHWHILE
from xpujax.lowering.emit.radix import KEY_SHIFT, RadixSort
from xpujax.lowering.emit.scatter import Rows, by_sorted_rows, into_copies
from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import current_block, emit, rewrite
from xpujax.lowering.passes.known_indices import varying_axes, with_known_indices
from xpujax.runtime.cost.estimate import kernel_seconds
from xpujax.runtime.cost.roofline import EMPTY_LAUNCH, Totals, roofline_seconds
from xpujax.runtime.ir.dtypes import BF16, F32, I32, I64, INDEX
from xpujax.runtime.ir.expr import TRUE, Expr, arg, clamp, const, maximum, minimum, select, terms
from xpujax.runtime.ir.isa import Kernel, Space
from xpujax.runtime.ir.walk import call, find, substitute_all
from xpujax.runtime.machine.chip import Chip

_LATER = maximum(arg(0, I32), arg(1, I32))
_BF16_TERMS = 256  # ones that add up exactly
_TRANSFERS_A_STEP = 4  # of updates that wait for one another: the index, the update, the old row and the new


def split_scatters(graph: Graph, chip: Chip) -> Graph:
    def split(node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Scatter):
            return None
        count = len(node.outputs)
        tensors = node.inputs[: 2 * count]
        if len(node.inputs) == len(tensors) and not node.op.serial:
            return None
        scatter, indices = with_known_indices(node.op, node.inputs[len(tensors) :])
        if count == 1:
            result = _faster(scatter, tensors[0], tensors[1], indices, chip)
        else:
            result = _together(scatter, tensors[:count], tensors[count:], indices, chip)
        return result or (None if scatter == node.op else emit(scatter, (*tensors, *indices), node.types))

    return rewrite(graph, split)


def _faster(
    scatter: ops.Scatter, target: Value, updates: Value, indices: list[Value], chip: Chip
) -> list[Value] | None:
    if _would_stall(scatter, target, updates):
        wide = dataclasses.replace(scatter, combine=(arg(0, F32) + arg(1, F32),))
        if total := _spread(wide, build.convert(target, F32), updates, indices, chip):
            return [build.convert(total[0], BF16)]
    operands = scatter, target, updates, indices
    return _by_comparing(*operands) or _interleaved(*operands, chip) or _spread(*operands, chip)


def _would_stall(scatter: ops.Scatter, target: Value, updates: Value) -> bool:
    """Whether a bfloat16 sum has more terms than can count in it. Such a sum is kept in float32 instead."""
    is_sum = scatter.combine == (arg(0, BF16) + arg(1, BF16),)
    return is_sum and bool(scatter.serial) and updates.size > _BF16_TERMS * target.size


def _together(
    scatter: ops.Scatter, targets: Sequence[Value], updates: Sequence[Value], indices: list[Value], chip: Chip
) -> list[Value] | None:
    """Tensors that are updated alone and alike, as a complex sum's parts are, go as one or one by one."""
    count, dtype = len(targets), targets[0].dtype
    own = [{arg(k, dtype): arg(0, dtype), arg(count + k, dtype): arg(1, dtype)} for k in range(count)]
    pairs = list(zip(scatter.combine, own, strict=True))
    combine = {substitute_all([x], renamed) for x, renamed in pairs}
    if (
        len(combine) > 1
        or not scatter.serial
        or any(not renamed.keys() >= {*find([x], "arg")} for x, renamed in pairs)
    ):
        return None
    one = dataclasses.replace(scatter, combine=combine.pop())

    def applied(op: ops.Scatter, target: Value, update: Value, at: list[Value]) -> Value:
        return (_faster(op, target, update, at, chip) or emit(op, (target, update, *at), [target.type]))[0]

    if updates[0].size < targets[0].size:  # stacking the targets would cost more than the updates
        return [applied(one, x, y, indices) for x, y in zip(targets, updates, strict=True)]
    target, update = (build.stack(parts) for parts in (targets, updates))
    stacked = dataclasses.replace(one, coordinates=(*one.coordinates, ops.axes(update.shape)[-1]))
    return build.columns(
        applied(stacked, target, update, [build.broadcast(x, update.shape, range(x.rank)) for x in indices])
    )


def _interleaved(
    scatter: ops.Scatter, target: Value, updates: Value, indices: list[Value], chip: Chip
) -> list[Value] | None:
    """Updates of every few elements of each row touch all its vectors, so the rows are rewritten whole."""
    if indices or scatter.serial or scatter.valid is not TRUE or updates.size < 2:
        return None
    *leading, last = scatter.coordinates
    (strides, first), width = terms(last), target.shape[-1]
    along = next(iter(strides), last)
    step, walked = strides.get(along, 0), _walked(scatter, target, updates)
    is_even = (
        len(strides) == 1
        and along.op == "var"
        and 0 <= first < step
        and (along.hi + 1) * step >= width - step + 1
    )
    if not is_even or not 1 < step <= chip.lanes or any(not x.is_const and x.op != "var" for x in leading):
        return None
    if math.prod(target.shape[d] for d in walked.values()) * width < target.size:
        return None
    *rows, column = ops.axes(target.shape)
    at = {a: rows[d] for a, d in walked.items() if d < len(rows)} | {
        along.axis: minimum(column // step, along.hi)
    }
    spread = build.view(updates, target.shape, [at.get(a, const(0)) for a in range(updates.rank)])
    is_hit = (column % step).eq(first) & (column // step <= along.hi)
    old = arg(0, target.dtype)
    return [build.generate(target.shape, select(is_hit, scatter.combine[0], old), [target, spread])]


def _walked(scatter: ops.Scatter, target: Value, updates: Value) -> dict[int, int]:
    """The axes of the updates that just run along a whole dimension of the target, each with that."""
    return {
        x.axis: d
        for d, x in enumerate(scatter.coordinates)
        if x.op == "var" and x.axis not in scatter.serial and updates.shape[x.axis] == target.shape[d]
    }


def _by_comparing(
    scatter: ops.Scatter, target: Value, updates: Value, indices: list[Value]
) -> list[Value] | None:
    """One update for each row of a fill is a one-hot. As an expression, it is never stored."""
    fill, walked = build.splat_of(target), _walked(scatter, target, updates)
    if fill is None or scatter.serial or math.prod(updates.shape[a] for a in walked) < updates.size:
        return None
    # A slab at a single place would be read again for each place where it is not.
    read = find([scatter.valid, *scatter.coordinates], "arg")
    if (updates.size > 1 and not varying_axes(read, indices)) or target.size > I32.limits[1]:
        return None
    picked = [d for d in range(target.rank) if d not in walked.values()]

    def place(coordinates: Sequence[Expr]) -> Expr:
        return ops.flat([coordinates[d] for d in picked], tuple(target.shape[d] for d in picked)).to(I32)

    hit = build.generate(updates.shape, select(scatter.valid, place(scatter.coordinates), -1), indices)
    values = build.elementwise(lambda update: call(scatter.combine, [fill, update])[0], updates)
    spread = [
        build.broadcast(x, target.shape, [walked.get(a, 0) for a in range(x.rank)]) for x in (hit, values)
    ]
    is_hit = arg(0, I32).eq(place(ops.axes(target.shape)))
    return [build.generate(target.shape, select(is_hit, arg(1, target.dtype), fill), spread)]


class _Way(NamedTuple):
    seconds: float
    kernel: Kernel
    sort: RadixSort | None = None
    copies: int = 0
    winners: bool = False  # the kernel finds each row's last update, which is then fetched


def _spread(
    scatter: ops.Scatter, target: Value, updates: Value, indices: list[Value], chip: Chip
) -> list[Value] | None:
    """Lays both tensors out as batches of rows, and applies the quickest way, if that beats waiting."""
    walked = _walked(scatter, target, updates)
    others = [x for d, x in enumerate(scatter.coordinates) if d not in walked.values()]
    varying = varying_axes([scatter.valid, *others], indices)
    batch, across = ([a for a in walked if (a in varying) == is_batch] for is_batch in (True, False))
    listed = [a for a in range(updates.rank) if a not in walked]
    named = [d for d in range(target.rank) if d not in walked.values()]
    batches, count, width = (math.prod(updates.shape[a] for a in axes) for axes in (batch, listed, across))
    rows = Rows(
        batches, math.prod(target.shape[d] for d in named), count, width, scatter.combine[0], updates.dtype
    )
    order = [*map(walked.__getitem__, batch), *named, *map(walked.__getitem__, across)]
    moved = 4 * target.nbytes * (order != sorted(order))
    steps = math.prod(updates.shape[a] for a in scatter.serial)
    if steps == 1 or not target.size or (way := _fastest(rows, steps, moved, chip)) is None:
        return None

    shape = tuple(updates.shape[a] for a in batch + listed)
    position = dict(zip(batch + listed, ops.axes(shape), strict=True))
    at = [position.get(a, const(0)) for a in range(updates.rank)]
    row = ops.flat(others, tuple(target.shape[d] for d in named))
    valid, row = substitute_all((scatter.valid, row), build.at_coordinates(updates, at))
    indices = [build.view(x, shape, at) for x in indices]
    table, updates = build.transpose(target, order), build.transpose(updates, batch + listed + across)
    if way.winners:
        table = _last_updates(
            table, build.generate(shape, select(valid, row, rows.rows).to(I32), indices), updates, rows, chip
        )
    elif way.sort:
        number = ops.own_offset(shape)
        row = select(valid, number // count * rows.rows + row, batches * rows.rows)
        items = way.sort.emit(build.generate(shape, (row * (1 << KEY_SHIFT) + number).to(I64), indices))
        launch = _call(way.kernel, "each core combines the updates of its own rows, in order", updates=(0,))
        (table,) = emit(launch, (items, updates, table), [table.type])
    else:
        names = build.generate(shape, select(valid, row, rows.rows).to(I32), indices)
        table = _through_copies(way, rows.combine, table, names, updates)
    return [build.transpose(table, [order.index(d) for d in range(target.rank)])]


def _last_updates(table: Value, names: Value, updates: Value, rows: Rows, chip: Chip) -> Value:
    """Where updates overwrite, only a row's last one counts. That is the largest of their numbers."""
    listed, whole = (rows.batch, rows.updates), (rows.batch, rows.rows, rows.width)
    name = arg(0, I32).to(INDEX)
    at = ops.axes(listed)[0], clamp(name, 0, rows.rows - 1)
    latest = ops.Scatter(at, (_LATER,), name < rows.rows, serial=(1,))
    operands = build.full(whole[:2], -1, I32), build.iota(listed, 1), build.reshape(names, listed)
    (winners,) = _spread(latest, *operands[:2], [operands[2]], chip) or emit(
        latest, operands, [operands[0].type]
    )
    winners, (batch, _, column) = build.broadcast(winners, whole, (0, 1)), ops.axes(whole)
    place = batch, clamp(name, 0, rows.updates - 1), column
    new = build.view(build.reshape(updates, (*listed, rows.width)), whole, place, [winners])
    result = build.elementwise(
        lambda at, x, old: select(at >= 0, x, old), winners, new, build.reshape(table, whole)
    )
    return build.reshape(result, table.shape)


def _call(kernel: Kernel, why: str, updates: tuple[int, ...] = ()) -> ops.KernelCall:
    return ops.KernelCall(kernel, (current_block().source,), updates, notes=(("tiling", why),))


def _through_copies(way: _Way, combine: Expr, table: Value, names: Value, updates: Value) -> Value:
    identity = _identity(combine)
    assert identity is not None
    launch = _call(way.kernel, f"the updates are dealt out to {way.copies} copies of the target, one a core")
    copies = emit(launch, (names, updates), [(table.dtype, (way.copies, *table.shape))])
    totals = build.reduce(copies, [build.generate((), identity)], [0], [combine])
    return build.combined([combine], [table], totals)[0]


def _identity(combine: Expr) -> Expr | None:
    """None if the order of the updates decides the answer. A narrow float rounds so coarsely that it does."""
    if combine.dtype.is_narrow_float or (identity := ops.identity([combine], combine.dtype)) is None:
        return None
    if combine.dtype.is_float and combine.op == "add":
        return const(-0.0, combine.dtype)  # adding +0 would change an untouched -0
    return identity


@functools.lru_cache(64)
def _fastest(rows: Rows, steps: int, moved: int, chip: Chip) -> _Way | None:
    """`steps` updates would wait for one another, and laying the target out as rows moves so many bytes."""
    row_bytes, updates = rows.width * rows.combine.dtype.itemsize, rows.batch * rows.updates
    bursts = updates * (row_bytes + 2 * max(row_bytes, chip.vector_bits // 8))
    in_turn = Totals(serial_transfers=steps * _TRANSFERS_A_STEP)
    unspread = max(roofline_seconds(x, chip) for x in (in_turn, Totals(global_bytes=bursts)))
    # Every way also needs a launch that works out the rows, and any transposes.
    limit = unspread / WORTHWHILE - roofline_seconds(Totals(global_bytes=moved, serial_transfers=0), chip)
    launch = roofline_seconds(EMPTY_LAUNCH, chip)
    if limit <= 2 * launch or max(updates, rows.batch * rows.rows) >= I32.limits[1]:
        return None
    ways, identity = [], _identity(rows.combine)
    if identity is not None and (dealt := into_copies(rows, identity, chip)):
        kernel, copies = dealt
        combining = Totals(global_bytes=(copies + 2) * rows.batch * rows.rows * row_bytes, serial_transfers=0)
        ways.append(
            _Way(kernel_seconds(kernel, chip) + roofline_seconds(combining, chip), kernel, copies=copies)
        )
    numbers = rows._replace(width=1, combine=_LATER, given=I32)
    if rows.combine is arg(1, rows.given) and (latest := _fastest(numbers, steps, 0, chip)):
        fetching = Totals(global_bytes=3 * rows.batch * rows.rows * max(row_bytes, chip.vector_bits // 8))
        ways.append(
            _Way(latest.seconds + 2 * launch + roofline_seconds(fetching, chip), latest.kernel, winners=True)
        )
    if min([limit, *(way.seconds for way in ways)]) > 4 * launch:
        kernel, sort = by_sorted_rows(rows, chip), RadixSort(updates, rows.batch * rows.rows, chip)
        ways.append(_Way(kernel_seconds(kernel, chip) + sort.seconds(), kernel, sort))
    fitting = [
        way
        for way in ways
        if way.seconds < limit and way.kernel.footprint(Space.LOCAL) <= chip.local.capacity
    ]
    return min(fitting, key=lambda way: way.seconds, default=None)
