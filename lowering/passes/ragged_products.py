"""Turns JAX's expansion of `ragged_dot` back into a product that does each position's work once.

JAX gives each group a copy of the operand, with zeros outside the group's own run, and multiplies them all.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from xpujax.lowering.fusion.stages import dot_shape
from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.collectives import table_of
from xpujax.lowering.ir.elements import Elements, Place, axes_in, behind_views_at
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.patterns import Const, Elementwise, Operand
from xpujax.lowering.ir.positions import as_position
from xpujax.lowering.ir.rewrite import emit, rewrite_each
from xpujax.lowering.ir.typical import typical_element
from xpujax.runtime.ir.dtypes import I64
from xpujax.runtime.ir.expr import Expr, arg, clamp, const, counter, maximum, minimum, select
from xpujax.runtime.ir.walk import find, substitute, substitute_all

_MASK, _KEPT = Operand(), Operand()
_MASKED = Elementwise("select", _MASK, _KEPT, Const(0))
_START, _ENDS, _SIZES = Operand(), Operand(), Operand()
_STARTS = Elementwise("and", Elementwise("le", _START, Operand()), Operand())
_INDEX = Operand()
_RANGE = Elementwise("and", Elementwise("le", _START, _INDEX), Elementwise("lt", _INDEX, _ENDS))
_FROM_ZERO = Elementwise("and", Elementwise("le", Const(0), _INDEX), Elementwise("lt", _INDEX, _ENDS))
_DIFFERENCE = Elementwise("sub", _ENDS, _SIZES)


class _RaggedGroups(NamedTuple):
    """Groups that follow each other along `position`. Each of the others is a value at some coordinates."""

    position: Expr
    group: Expr
    ends: tuple[Value, Place]
    sizes: tuple[Value, Place]
    all_sizes: Value  # of all chips' groups
    first: tuple[Value, Place] | None  # where this chip's share of the positions starts


def ragged_products(graph: Graph) -> Graph:
    return rewrite_each(graph, ops.Dot, lambda product: _without_copies(product) or _with_one_group(product))


def _with_one_group(product: Node[ops.Dot]) -> Sequence[Value] | None:
    """A chip that holds a single expert. A group needs an axis, so an empty second one is added."""
    dot, shape, rank = product.op, dot_shape(product), product.output.rank
    if dot.ragged is not None or 1 not in shape:
        return None
    position, sides = ops.axes(shape), [dot.left, dot.right]
    places = [tuple(position[a] for a in side) for side in sides]
    masked = [_masked_by_range(*each) for each in zip(product.inputs, places, strict=True)]
    if (found := next(filter(None, masked), None)) is None:
        return None
    along, limits = found[0].axis, found[1]
    is_summed = along >= rank
    groups = [a for a in sides[masked.index(found)] if shape[a] == 1 and (a >= rank) != is_summed]
    if not groups or (along in dot.left and along in dot.right) != is_summed:
        return None
    group, operands = groups[0], list[Value]()
    for x, side, own in zip(product.inputs, sides, masked, strict=True):
        value, at = own[2:] if own and own[:2] == found[:2] else (x, places[len(operands)])
        renamed = {position[a]: axis for a, axis in zip(side, ops.axes(x.shape), strict=True) if shape[a] > 1}
        doubled = tuple(2 if a == group else shape[a] for a in side)
        operands.append(build.view(value, doubled, substitute_all(at, renamed)))
    if len(limits) == 1:
        limits = (build.full((), 0, limits[0][0].dtype), ()), *limits
    start, end = (build.view(value, (2,), at) for value, at in limits)
    ends = build.elementwise(
        lambda start, end: clamp(maximum(start, end).to(I64), 0, shape[along]), start, end
    )
    starts = build.elementwise(
        lambda start, end: select(ops.axes((2,))[0].eq(0), minimum(maximum(start.to(I64), 0), end), end),
        start,
        ends,
    )
    known = [typical_element(*each, {}) for each in limits]
    is_guess = not all(x.is_const for x in known)
    first, last = (0, shape[along]) if is_guess else (min(max(x.raw, 0), shape[along]) for x in known)
    typical = ops.TypicalGroups((first, *[max(first, last)] * 2), is_guess)
    result = build.resized(product.output.shape, group, 2) if is_summed else product.output.shape
    ragged = dataclasses.replace(dot, ragged=along, groups=(group,), typical=typical)
    (total,) = emit(ragged, (*operands, starts, ends), [(product.output.dtype, result)])
    return [build.section(total, group, 0, 1) if is_summed else total]


def _masked_by_range(
    operand: Value, place: Place
) -> tuple[Expr, tuple[tuple[Value, Place], ...], Value, Place] | None:
    """For `where((start <= i) & (i < end), x, 0)` with scalar limits: `i`, the limits and `x`.

    A start of 0 is left out.
    """
    operand, place = behind_views_at(operand, place)
    if not (found := _MASKED.match(operand)):
        return None
    mask, at = behind_views_at(found[_MASK], place)
    if not (limits := _RANGE.match(mask) or _FROM_ZERO.match(mask)):
        return None
    index = as_position(limits[_INDEX], at)
    ends = tuple(behind_views_at(limits[x], at) for x in (_START, _ENDS) if x in limits.bound)
    if index is None or index.op != "var" or any(axes_in(own) for _, own in ends):
        return None
    return index, ends, *behind_views_at(found[_KEPT], place)


def _without_copies(product: Node[ops.Dot]) -> Sequence[Value] | None:
    dot = product.op
    if dot.ragged is not None:
        return None
    position, rank = ops.axes(dot_shape(product)), product.output.rank
    sides = [dot.left, dot.right]
    masked = [
        _masked(x, tuple(position[a] for a in side)) for x, side in zip(product.inputs, sides, strict=True)
    ]
    runs = next((found[0] for found in masked if found), None)
    if runs is None:
        return None
    along, group = runs.position.axis, runs.group.axis
    others = sorted({x.axis for x in axes_in(runs.ends[1])} - {group})
    is_shared = along in dot.left and along in dot.right
    if (
        (along >= rank) == (group >= rank)
        or is_shared != (along >= rank)
        or any(a >= rank or a == along for a in others)
    ):
        return None

    def over(numbers: Sequence[int], value: Value, place: Place) -> Value:
        shape = tuple(position[a].hi + 1 for a in numbers)
        renamed = {
            position[a]: own for a, own in zip(numbers, ops.axes(shape), strict=True) if not own.is_const
        }
        return build.view(value, shape, substitute_all(place, renamed))

    operands = list(product.inputs)
    for k, found in enumerate(masked):
        if found and found[0] == runs:
            sides[k] = tuple(a for a in sides[k] if a != group)
            operands[k] = over(sides[k], *found[1:])
    length, sides_of_groups = runs.position.hi + 1, [*others, group]
    ends, sizes = (build.convert(over(sides_of_groups, *x), I64) for x in (runs.ends, runs.sizes))
    if runs.first:
        ends = build.elementwise(
            lambda end, first: end - first.to(I64), ends, over(sides_of_groups, *runs.first)
        )
    starts = build.elementwise(lambda end, size: clamp(end - size, 0, length), ends, sizes)
    # Each group starts where the last one ends, whatever the data, so that no two write the same rows.
    sizes = build.elementwise(lambda start, end: clamp(end - start, 0, length), starts, ends)
    (ends,) = emit(
        ops.Scan(len(others), (arg(0, I64) + arg(1, I64),)), (sizes, build.full((), 0, I64)), [sizes.type]
    )
    lowest = build.view(starts, starts.shape, [*ops.axes(starts.shape)[:-1], const(0)])
    ends = build.elementwise(lambda end, start: end + start, ends, lowest)
    starts = build.elementwise(lambda end, size: end - size, ends, sizes)
    ragged = ops.Dot(sides[0], sides[1], dot.mode, along, tuple(sides_of_groups), _typical(runs))
    return emit(ragged, (*operands, starts, ends), product.types)


def _typical(runs: _RaggedGroups) -> ops.TypicalGroups:
    """Unless their sizes are known, all chips' groups are taken to share all chips' positions evenly."""
    whole, groups, length = runs.all_sizes, runs.group.hi + 1, runs.position.hi + 1
    place, count = ops.axes(whole.shape), whole.shape[-1] if whole.size == whole.shape[-1] else groups
    sizes = [
        typical_element(whole, (*(const(0) for _ in place[1:]), const(k)), {})
        for k in range(min(count, whole.shape[-1]))
    ]
    if is_guess := len(sizes) < groups or not all(size.is_const for size in sizes):
        positions = length + (max(table_of(runs.first[0]) or [0]) if runs.first else 0)
        ends = [k * positions // count for k in range(count + 1)]
    else:
        ends = [0, *itertools.accumulate(max(size.raw, 0) for size in sizes)]
    # Where the groups are dealt out, the chip with most work sets the pace.
    shares = (ends[k : k + groups + 1] for k in range(0, len(ends) - groups, groups))
    busiest = max(shares, key=lambda share: min(share[-1], length) - min(share[0], length))
    return ops.TypicalGroups(tuple(min(end, length) for end in busiest), is_guess)


def _masked(operand: Value, place: Place) -> tuple[_RaggedGroups, Value, Place] | None:
    """For `where((start <= i) & (i < end), x, 0)`, with one `x` for all groups: the groups and `x`."""
    operand, place = behind_views_at(operand, place)
    if not (found := _MASKED.match(operand)) or not (runs := _runs(found[_MASK], place)):
        return None
    x, at = behind_views_at(found[_KEPT], place)
    return None if runs.group in axes_in(at) else (runs, x, at)


def _runs(mask: Value, place: Place) -> _RaggedGroups | None:
    elements = Elements()
    test = elements.of(mask, place)
    if test.op != "and" or [x.op for x in test.args] != ["le", "lt"]:
        return None
    position, end = test.args[1].args
    is_shared = position is test.args[0].args[1]
    offsets = [x for x in position.args if position.op == "add" and x.op == "load" and not find([x], "var")]
    if offsets:
        position = position.args[position.args[0] is offsets[0]]
    if (
        not is_shared
        or position.op != "convert"
        or position.args[0].op != "var"
        or position.args[0].hi > end.hi
    ):
        return None
    ends, at = elements.leaves.get(end, (mask, place))
    first = elements.leaves[offsets[0]] if offsets else None
    scan = ends.made_by(ops.Scan)
    if scan and [x.op for x in scan.op.combine] == ["add"] and Const(0).match(scan.inputs[1]):
        sizes, group = (scan.inputs[0], at), at[scan.op.axis]
        if group.op != "var" or not _are_consecutive(elements, (mask, place), sizes, end, group):
            return None
        whole = build.behind_views(sizes[0])
    elif (size := _size(mask, place, ends)) and (summed := _running_sum_of((ends, at), size)):
        sizes, group, whole = size, at[0], summed
    else:
        return None
    return _RaggedGroups(position.args[0], group, (ends, at), sizes, whole, first)


def _are_consecutive(
    elements: Elements, mask: tuple[Value, Place], sizes: tuple[Value, Place], end: Expr, group: Expr
) -> bool:
    """Whether each group starts where the one before ends, which versions of JAX say in different ways."""
    start, size = elements.of(*mask, {sizes[0]}).args[0].args[0], elements.of(*sizes, {sizes[0]})
    ends = [const(0, end.dtype), *(substitute(end, {group: const(k)}) for k in range(group.hi))]
    return start is end - size or all(substitute(start, {group: const(k)}) is x for k, x in enumerate(ends))


def _running_sum_of(ends: tuple[Value, Place], sizes: tuple[Value, Place]) -> Value | None:
    """The partitioner makes a running sum a sliding window. Each step drops a zero and gains a size."""
    total, elements = ends[0].made_by(ops.Reduce), Elements()
    if (
        not total
        or total.op.axes != (1,)
        or total.op.combine[0].op != "add"
        or [x.op for x in ends[1]] != ["var"]
    ):
        return None
    (group,), window = ends[1], total.inputs[0]
    step, last = counter("step", window.shape[1]), const(window.shape[1] - 1)
    if elements.of(window, (group + 1, step)) is not elements.of(window, (group, step + 1)):
        return None
    changes = elements.of(window, (group, const(0))), elements.of(window, (group + 1, last))
    roots = *changes, substitute(elements.of(*sizes), {group: group + 1})
    tables = {x: table for x, (value, _) in elements.leaves.items() if (table := table_of(value))}
    whole, *others = {elements.leaves[x][0] for x in find(changes, "load") if x not in tables} or {window}
    gather = whole.made_by(ops.Collective)
    is_gathered = gather is not None and gather.op.route.kind == "all_gather" and gather.inputs == (sizes[0],)
    for offsets, k in itertools.product(set(zip(*tables.values(), strict=True)) or [()], range(group.hi)):
        known = {x: const(offset, x.dtype) for x, offset in zip(tables, offsets, strict=True)}
        dropped, gained, size = substitute_all(roots, known | {group: const(k)})
        is_own = is_gathered and gained.op == "load" and gained.args[0] % (group.hi + 1) is const(k + 1)
        if others or dropped is not const(0, dropped.dtype) or not (gained is size or is_own):
            return None
    return whole


def _size(mask: Value, place: Place, ends: Value) -> tuple[Value, Place] | None:
    """What the mask subtracts from `ends` to find the starts."""
    found = _STARTS.match(mask)
    starts, at = behind_views_at(found[_START], place) if found else (mask, place)
    found = _DIFFERENCE.match(starts)
    return (found[_SIZES], at) if found and build.behind_views(found[_ENDS]) is ends else None
