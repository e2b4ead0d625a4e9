"""Finds the values around a softmax that have the shape of its scores, and what makes and consumes them.

No formula is matched. Whatever is elementwise on the scores belongs, so masks, biases, caps, dropout and the
gradient all come along.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from xpujax.lowering.ir import ops
from xpujax.lowering.ir.axes import divided_axis, split_axis, volume
from xpujax.lowering.ir.build import behind_views, static_view
from xpujax.lowering.ir.elements import Place, axes_in, input_place, is_elementwise, output_place
from xpujax.lowering.ir.graph import Graph, Node, Value, depth_first
from xpujax.lowering.ir.patterns import Elementwise, Made, Operand
from xpujax.runtime.ir.expr import Expr, counter, terms
from xpujax.runtime.ir.walk import find, substitute_all

Axes = frozenset[Expr]

MOST_VALUES = 150  # far more than any attention has; it bounds the search, and the depth of expressions
_DECODING = 8  # ops between a stored operand and its product
_NARROWER = 0.9

_SHIFT = Made(ops.View, where=lambda view: len(view.inputs) == 1)
_SHIFTED = Elementwise("exp", Elementwise("sub", Operand(), _SHIFT))


class NotAttention(Exception):
    """The values do not fit one set of axes."""


class DefUse:
    """Who reads each value of one graph, and in what order."""

    def __init__(self, graph: Graph) -> None:
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.results = set(graph.results)
        self.stored: set[Value] = set()  # by attention kernels, so that no other looks behind them
        self.readers: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            for value in dict.fromkeys(node.reads):
                self.readers[value].append(node)

    def maker(self, value: Value) -> Node | None:
        """None for a value from outside the graph."""
        return value.node if value.node in self.positions else None

    def epilogue(self, value: Value, place: Place) -> Iterator[tuple[Node, Place]]:
        """The roundings and changes of layout that follow a product, each with the place of its result."""
        while value not in self.results and len(readers := self.readers[value]) == 1:
            node = readers[0]
            onward = output_place(node, place) if is_elementwise(node) and len(node.inputs) == 1 else None
            if onward is None:
                return
            value, place = node.output, onward
            yield node, place

    def is_read_in_place(self, node: Node) -> bool:
        """Whether it is a slice or a gather of whole rows, from a tensor that is not updated meanwhile."""
        if not isinstance(node.op, ops.View):
            return False
        base, *indices = node.inputs
        last = set([axis for axis in ops.axes(node.output.shape) if not axis.is_const][-1:])
        views = list(map(static_view, indices))
        has_rows = all(view and last.isdisjoint(find(view.op.coordinates, "var")) for view in views)
        updates = (x for x in self.readers[base] if isinstance(x.op, ops.Scatter | ops.While | ops.Case))
        return has_rows and all(self.positions[x] > self._last_product(node) for x in updates)

    def _last_product(self, node: Node) -> int:
        """The position of the last node that reads its result, directly or through elementwise nodes."""
        reached = depth_first(
            node, lambda x: self.readers[x.output] if x is node or is_elementwise(x) else ()
        )
        return max(map(self.positions.__getitem__, reached))

    def is_decoding(self, node: Node) -> bool:
        """Whether a few operations make its result from less data, as for a quantised cache."""
        value = node.output
        most = _NARROWER * value.nbytes if value.dtype.is_float else value.nbytes
        return 0 < sum(self._origins(value, _DECODING).values()) <= most

    def _origins(self, value: Value, depth: int) -> dict[Value, float]:
        """The stored values that it is made from, and the bytes that it takes of each."""
        node = self.maker(value) if depth and value not in self.stored else None
        if not node or not is_elementwise(node):
            return {value: value.nbytes}
        read = volume(find(node.op.coordinates, "var")) if isinstance(node.op, ops.View) else value.size
        return {
            origin: nbytes * min(read / x.size, 1)
            for x in node.inputs
            for origin, nbytes in self._origins(x, depth - 1).items()
        }


@dataclass(frozen=True)
class Consumer:
    """Reduces each row of scores to a statistic, multiplies them, or stores them for other ops."""

    kind: Literal["statistic", "product", "store"]
    node: Node
    over: Axes  # the axes that it reduces


def is_exponential(value: Value) -> bool:
    while (
        value.node and isinstance(value.op, ops.Map) and value.op.expr.op == "convert" and value.node.inputs
    ):
        value = value.node.inputs[0]
    return isinstance(value.op, ops.Map) and value.op.expr.op == "exp"


def softmax_axes(node: Node) -> Sequence[int]:
    """The axes of its first input along which a softmax would run, if this node could be part of one.

    That is a maximum, a sum of exponentials, or `exp(x - m)` with an `m` that was kept for each row.
    """
    op = node.op
    if isinstance(op, ops.Reduce) and not op.ordered and len(node.outputs) == 1:
        return op.axes if op.combine[0].op == "max" or is_exponential(node.inputs[0]) else ()
    if isinstance(op, ops.Map) and op.expr.op == "exp" and (found := _SHIFTED.match(node.output)):
        varying = axes_in(found[_SHIFT].op.coordinates)
        return [a.axis for a in ops.axes(node.output.shape) if not a.is_const and a not in varying]
    return ()


def find_scores(uses: DefUse) -> Iterator[Scores]:
    seen: set[Value] = set()
    for node in uses.positions:
        if node.inputs and node.inputs[0] not in seen and softmax_axes(node):
            try:
                scores = Scores(node, uses)
            except NotAttention:
                continue
            seen.update(scores.places)
            yield scores


class Scores:
    """The values of the scores' shape around a node that has `softmax_axes`. Raises `NotAttention`."""

    def __init__(self, start: Node, uses: DefUse) -> None:
        seed, self.uses = start.inputs[0], uses
        self.size, self.nbytes = seed.size, seed.nbytes
        place = tuple(counter(f"s{k}", length) for k, length in enumerate(seed.shape))
        place = _refined(seed, place, uses)
        self.axes = [axis for at in place for axis in terms(at)[0]]
        self.keys = axes_in(place[a] for a in softmax_axes(start))
        self.rows = self.size // volume(list(self.keys))
        self.places: dict[Value, Place] = {}
        self.consumers: dict[Node, Consumer] = {}
        self._products: dict[tuple[Value, Place], dict[Node, Axes]] = {}
        products = self._products_behind(seed, place, 0)
        if not products:
            raise NotAttention
        # A bias may be a product too, but of larger operands or along other axes.
        self._shared = products[min(products, key=lambda node: sum(x.size for x in node.inputs))]
        self.queries = frozenset(self.axes) - self._shared
        self._grow(seed, place)
        is_softmax = any(map(is_exponential, self.places))
        if not is_softmax or all(consumer.kind != "product" for consumer in self.consumers.values()):
            raise NotAttention

    def _products_behind(self, value: Value, place: Place, depth: int) -> dict[Node, Axes]:
        """The products that `value` comes from, each with the axes of its operand on the keys' side."""
        node = self.uses.maker(value)
        if node is None or depth > MOST_VALUES:
            return {}
        if (value, place) not in self._products:
            found: dict[Node, Axes] = {}
            if isinstance(node.op, ops.Dot):
                sides = [
                    axes_in(place[a] for a in side if a < value.rank)
                    for side in (node.op.left, node.op.right)
                ]
                queries, keys = sorted(sides, key=lambda side: len(side & self.keys))
                found = {node: keys} if self.keys.isdisjoint(queries) else {}
            elif is_elementwise(node):
                for x in node.inputs:
                    if x.size == value.size:
                        found |= self._products_behind(x, input_place(node, place), depth + 1)
            self._products[value, place] = found
        return self._products[value, place]

    def _grow(self, seed: Value, start: Place) -> None:
        pending = [(seed, start)]
        while pending:
            value, place = pending.pop()
            if value in self.places:
                if self.places[value] != place:
                    raise NotAttention
                continue
            self.places[value] = place
            assert value.node
            if len(self.places) > MOST_VALUES or len(axes_in(place)) < len(self.axes):
                raise NotAttention
            if is_elementwise(value.node):
                at = input_place(value.node, place)
                same_size = (x for x in value.node.inputs if x.size == value.size)
                pending += [
                    (x, at) for x in same_size if self._shared in self._products_behind(x, at, 0).values()
                ]
            is_stored = value in self.uses.results
            for reader in self.uses.readers[value]:
                if is_elementwise(reader) and (onward := output_place(reader, place)) is not None:
                    pending.append((reader.output, onward))
                elif consumer := self._consumer(reader, value, place):
                    if self.consumers.setdefault(reader, consumer) is not consumer:
                        raise NotAttention  # both of its operands are scores
                else:
                    is_stored = True
            if is_stored and value.node in self.consumers:
                raise NotAttention  # a product that both consumes scores and makes them
            if is_stored:
                self.consumers[value.node] = Consumer("store", value.node, self.keys)

    def _consumer(self, reader: Node, value: Value, place: Place) -> Consumer | None:
        op = reader.op
        if isinstance(op, ops.Reduce) and not op.ordered and len(reader.outputs) == 1:
            over = _folded(place, op.axes)
            return Consumer("statistic", reader, over) if over == self.keys else None
        if isinstance(op, ops.Dot) and reader.inputs[0] is not reader.inputs[1]:
            own, other = (op.left, op.right) if reader.inputs[0] is value else (op.right, op.left)
            over = _folded(place, [d for d, a in enumerate(own) if a >= reader.output.rank])
            beside = axes_in(at for at, a in zip(place, own, strict=True) if a in other)
            if over == self.keys or (over and self.keys.isdisjoint(beside | over)):
                return Consumer("product", reader, over)
        return None

    def phases(self) -> list[list[Consumer]]:
        """Groups the consumers that can run at one point, such as those of the forward pass."""
        phases: list[list[Consumer]] = []
        deadline = -1
        for consumer in sorted(
            self.consumers.values(), key=lambda consumer: self.uses.positions[consumer.node]
        ):
            if self.uses.positions[consumer.node] >= deadline:
                phases.append([])
                deadline = len(self.uses.positions)
            phases[-1].append(consumer)
            deadline = min(deadline, self._deadline(consumer))
        return phases

    def _deadline(self, consumer: Consumer) -> int:
        """The position of the first node that needs its result. Elementwise nodes can wait along with it."""
        first, seen = len(self.uses.positions), set()
        pending = list(self.uses.readers[consumer.node.output])
        if consumer.kind == "store":
            pending = [node for node in pending if not self._is_inside(node)]
        while pending:
            node = pending.pop()
            if node in seen or self.uses.positions[node] >= first:
                continue
            seen.add(node)
            if not is_elementwise(node):
                first = self.uses.positions[node]
            elif node.output not in self.places:
                pending += self.uses.readers[node.output]
            elif consumer.kind != "statistic":
                first = self.uses.positions[node]
        return first

    def _is_inside(self, node: Node) -> bool:
        return node in self.consumers or (is_elementwise(node) and node.output in self.places)


def _refined(seed: Value, place: Place, uses: DefUse) -> Place:
    """Splits the axes that a reshape after the product has merged, as it may groups and their heads."""
    value, at = seed, place
    while (node := uses.maker(value)) and is_elementwise(node):
        full = [x for x in node.inputs if x.size == value.size and behind_views(x).size == value.size]
        if not full:
            break
        value, at = full[0], input_place(node, at)
        while division := divided_axis(find(at, "floordiv") + find(at, "mod")):
            high, low = split_axis(*division)
            split = {division[0]: high * division[1] + low}
            place, at = substitute_all(place, split), substitute_all(at, split)
    return place


def _folded(place: Place, dimensions: Sequence[int]) -> Axes:
    """The axes of these dimensions, or none if the other dimensions share one."""
    over = axes_in(place[d] for d in dimensions)
    kept = axes_in(at for d, at in enumerate(place) if d not in dimensions)
    return over if over.isdisjoint(kept) else frozenset()
