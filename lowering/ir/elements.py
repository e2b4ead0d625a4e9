"""Follows single elements through maps and views, so that passes can compare what two values compute."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from xpujax.lowering.ir import ops
from xpujax.lowering.ir.axes import divided_axis, extent, is_affine, split_axis
from xpujax.lowering.ir.build import at_coordinates, static_view
from xpujax.lowering.ir.graph import Node, Value
from xpujax.runtime.ir.expr import ZERO, Expr, arg, node, terms, weighted_sum
from xpujax.runtime.ir.isa import dense_strides
from xpujax.runtime.ir.walk import find, substitute_all

Place = tuple[Expr, ...]  # an element's coordinates

_DEEPEST = 16  # ops that are followed


def axes_in(place: Iterable[Expr]) -> frozenset[Expr]:
    return frozenset(find(place, "var"))


def is_elementwise(node: Node) -> bool:
    """Whether each element comes from elements at known places."""
    return isinstance(node.op, ops.Map) or (isinstance(node.op, ops.View) and len(node.inputs) == 1)


def input_place(node: Node, place: Place) -> Place:
    if isinstance(node.op, ops.View):
        return substitute_all(node.op.coordinates, at_coordinates(node.output, place))
    return place


def behind_views_at(value: Value, place: Place) -> tuple[Value, Place]:
    while view := static_view(value):
        value, place = view.inputs[0], input_place(view, place)
    return value, place


def output_place(node: Node, place: Place) -> Place | None:
    """Where an elementwise node puts the element at `place`. None if a view drops or repeats elements."""
    source, result = node.inputs[0], node.output
    if not isinstance(node.op, ops.View):
        return place
    if source.size != result.size:
        return None
    offsets = ops.flat(node.op.coordinates, source.shape), ops.own_offset(result.shape)
    while division := divided_axis(find(offsets, "floordiv") + find(offsets, "mod")):
        high, low = split_axis(*division)
        read, written = substitute_all(offsets, {division[0]: high * division[1] + low})
        offsets = read, written
    strides, targets = terms(offsets[0])[0], terms(offsets[1])[0]
    digits = sorted(strides, key=lambda digit: -strides[digit])
    if not is_affine(offsets[0]) or strides.keys() != targets.keys():
        return None
    if tuple(strides[digit] for digit in digits) != dense_strides(list(map(extent, digits))):
        return None
    before = ops.flat(place, source.shape)
    after = weighted_sum((before // strides[digit] % extent(digit), targets[digit]) for digit in digits)
    steps = zip(dense_strides(result.shape), result.shape, strict=True)
    return tuple(after // stride % length if stride else ZERO for stride, length in steps)


class Elements:
    """Writes elements of values as expressions, whose `leaves` are loads. Equal ones are the same object."""

    def __init__(self) -> None:
        self.leaves: dict[Expr, tuple[Value, Place]] = {}
        self._numbers: dict[Value, int] = {}

    def of(self, value: Value, place: Place, whole: Container[Value] = (), depth: int = 0) -> Expr:
        """The values in `whole` are leaves, however they are made."""
        maker = value.node
        if maker and depth < _DEEPEST and (value not in whole or not maker.inputs):
            if isinstance(maker.op, ops.Map):
                return self.applied([maker.op.expr], maker.inputs, value, place, whole, depth)[0]
            if isinstance(maker.op, ops.View):
                at = self.applied(maker.op.coordinates, maker.inputs[1:], value, place, whole, depth)
                return self.of(maker.inputs[0], at, whole, depth + 1)
        number = self._numbers.setdefault(value, len(self._numbers))
        load = node("load", value.dtype, (ops.flat(place, value.shape),), number)
        self.leaves[load] = value, place
        return load

    def applied(
        self,
        exprs: Sequence[Expr],
        arguments: Sequence[Value],
        over: Value,
        place: Place,
        whole: Container[Value] = (),
        depth: int = 0,
    ) -> Place:
        """An op's expressions, which range over the axes of `over`, at one place."""
        given = {arg(k, x.dtype): self.of(x, place, whole, depth + 1) for k, x in enumerate(arguments)}
        return substitute_all(exprs, given | at_coordinates(over, place))
