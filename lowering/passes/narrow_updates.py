"""Keeps an update of a few elements from becoming a pass over the whole tensor.

In a loop, such a pass on every trip makes the cost quadratic. So a choice, a sum or a reshape around
an update is moved inside it, where it touches only the updated elements.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.elements import Elements, Place, output_place
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.patterns import Const, Elementwise, Operand
from xpujax.lowering.ir.rewrite import Replacement, emit, first_of, on, replace, replacement, rewrite
from xpujax.lowering.passes.in_place import overwritable
from xpujax.runtime.ir.dtypes import Shape
from xpujax.runtime.ir.expr import TRUE, arg, terms
from xpujax.runtime.ir.walk import substitute_all

_LONGEST_CHAIN = 32  # updates, one upon another; keeps the search linear

_CONDITION, _FIRST, _SECOND = Operand(), Operand(), Operand()
_CHOICE = Elementwise("select", _CONDITION, _FIRST, _SECOND)
_SUM = Elementwise("add", _FIRST, _SECOND)


def narrow_updates(graph: Graph, donated: Collection[int]) -> Graph:
    if not graph.has(ops.Scatter):
        return graph
    writable = overwritable(graph, donated)
    around = first_of(
        _CHOICE.rule(lambda found: _chosen(found[_CONDITION], found[_FIRST], found[_SECOND])),
        _SUM.rule(lambda found: _added(found[_FIRST], found[_SECOND])),
    )
    rule = first_of(
        on(ops.Scatter, lambda node: _behind_rearrangement(node, writable)),
        on(ops.Map, lambda node: around(node) if _may_choose_or_add_updates(node) else None),
    )
    graph = rewrite(graph, rule)
    while nested := list(filter(None, map(_unnested, graph.find(ops.Scatter)))):
        old = [value for each in nested for value in each.old]
        graph = replace(graph, nested if len(set(old)) == len(old) else nested[:1])  # one inside another
    return graph


def _may_choose_or_add_updates(node: Node[ops.Map]) -> bool:
    return node.op.expr.op == "select" or any(isinstance(x.op, ops.Scatter) for x in node.inputs)


def _unnested(outer: Node[ops.Scatter]) -> Replacement | None:
    """Taking a part out, updating it and putting it back is an update of the whole."""
    whole, part, *indices = outer.inputs
    if len(outer.outputs) > 1 or outer.op.serial or outer.op.combine != (arg(1, whole.dtype),):
        return None
    views = []
    while (view := build.static_view(part)) and view.inputs[0].size == part.size:
        views.append(view)
        part = view.inputs[0]
    taken, updates = _history(part).popitem()

    def put_at(place: Place) -> Place | None:
        """From a place in the updated part to one among the outer update's elements."""
        at: Place | None = place
        for view in reversed(views):
            at = None if at is None else output_place(view, at)
        return at

    position, elements = ops.axes(part.shape), Elements()
    if not updates or (at := put_at(position)) is None:
        return None
    target = elements.applied(outer.op.coordinates, indices, outer.inputs[1], at, {whole})
    if elements.of(taken, position, {whole}) is not elements.of(whole, target, {whole}):
        return None

    def moved(place: Place, shape: Shape, own: Sequence[Value]) -> tuple[Place, list[Value]]:
        """The outer update's test and coordinates for that place, and the indices that they read."""
        at = put_at(place) or ()
        renumbered = {arg(k, x.dtype): arg(len(own) + k, x.dtype) for k, x in enumerate(indices)}
        given = renumbered | build.at_coordinates(outer.inputs[1], at)
        exprs = substitute_all((outer.op.valid, *outer.op.coordinates), given)
        return exprs, [*own, *(build.view(x, shape, *build.without_unread(at, own)) for x in indices)]

    def make() -> list[Value]:
        result = whole
        for update in updates:
            _, new, *own = update.inputs
            (valid, *coordinates), read = moved(update.op.coordinates, new.shape, own)
            op = dataclasses.replace(update.op, coordinates=tuple(coordinates), valid=valid & update.op.valid)
            (result,) = emit(op, (result, new, *read), [whole.type])
        (_, *coordinates), read = moved(position, part.shape, ())
        return [result, build.view(result, part.shape, coordinates, read)][: len(old)]

    # If the part always goes back, its other readers can take it from there.
    old = [outer.output, part] if outer.op.valid is TRUE else [outer.output]
    return replacement(old, make, outer)


def _history(value: Value) -> dict[Value, list[Node[ops.Scatter]]]:
    """`value` and its earlier versions, newest first, each with the small updates that lead from it."""
    history: dict[Value, list[Node[ops.Scatter]]] = {value: []}
    while len(history) <= _LONGEST_CHAIN and (update := value.made_by(ops.Scatter)):
        if len(update.outputs) > 1 or update.inputs[1].size >= value.size:
            break
        history[update.inputs[0]] = [update, *history[value]]
        value = update.inputs[0]
    return history


def _chosen(condition: Value, if_true: Value, if_false: Value) -> Value | None:
    """Turns `select(c, updated(x), updated(x))` into updates of `x` that are predicated on `c`."""
    when_true, when_false = _history(if_true), _history(if_false)
    result = next((version for version in when_true if version in when_false), None)
    if result is None:
        return None
    for update in when_true[result] + when_false[result]:
        scatter, (_, updates, *indices) = update.op, update.inputs
        there = build.view(condition, updates.shape, scatter.coordinates, indices)
        holds = arg(len(indices), condition.dtype)
        valid = scatter.valid & (holds if update.output in when_true else ~holds)
        (result,) = emit(
            dataclasses.replace(scatter, valid=valid), (result, updates, *indices, there), update.types
        )
    return result


def _added(total: Value, sparse: Value) -> Value | None:
    """Turns `total + scatter(zeros)`, the gradient of an indexed read, into a scatter-add into `total`.

    A negative zero elsewhere in `total` keeps its sign.
    """
    blank, updates = _history(sparse).popitem()
    if not updates or not Const(0).match(blank):
        return None
    old, new = arg(0, total.dtype), arg(1, total.dtype)
    for update in updates:
        # Setting an element is adding to it if it is still zero. A narrow float would round each time.
        is_set_once = update.op.combine == (new,) and not update.op.serial and update is updates[0]
        if not is_set_once and (update.op.combine != (old + new,) or total.dtype.is_narrow_float):
            return None
    for update in updates:
        adding = dataclasses.replace(update.op, combine=(old + new,))
        (total,) = emit(adding, (total, *update.inputs[1:]), update.types)
    return total


def _behind_rearrangement(node: Node[ops.Scatter], writable: Collection[Value]) -> Sequence[Value] | None:
    """An update of a reshaped or transposed tensor is made in the tensor itself, and then rearranged."""
    base, *rest = node.inputs
    places, viewed = node.op.coordinates, ops.axes(base.shape)
    while (view := base.made_by(ops.View)) and _is_rearrangement(view):
        places, viewed = (
            substitute_all(view.op.coordinates, build.at_coordinates(base, at)) for at in (places, viewed)
        )
        base = view.inputs[0]
    if len(node.outputs) > 1 or base is node.inputs[0] or _history(base).popitem()[0] not in writable:
        return None
    (updated,) = emit(dataclasses.replace(node.op, coordinates=places), (base, *rest), [base.type])
    return [build.view(updated, node.output.shape, viewed)]


def _is_rearrangement(view: Node[ops.View]) -> bool:
    """Whether the view shows each element of its input exactly once."""
    strides = terms(ops.flat(view.op.coordinates, view.inputs[0].shape))[0]
    covered = 1
    for position in sorted(strides, key=lambda each: abs(strides[each])):
        if position.op != "var" or abs(strides[position]) != covered:
            return False
        covered *= position.hi + 1
    return covered == view.inputs[0].size == view.output.size
