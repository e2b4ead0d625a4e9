"""Builds the body of one attention kernel. It recomputes the scores for those consumers that it replaces."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from xpujax.lowering.attention.masks import plain_comparisons
from xpujax.lowering.attention.scores import MOST_VALUES, Axes, Consumer, NotAttention, Scores
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.axes import divided_axis, extent, split_axis
from xpujax.lowering.ir.build import at_coordinates
from xpujax.lowering.ir.elements import Place, axes_in, input_place, is_elementwise
from xpujax.lowering.ir.graph import Node, Value
from xpujax.runtime.ir.dtypes import Array, DType
from xpujax.runtime.ir.expr import Expr, arg, axis, const, counter, is_costly, postorder, select, weighted_sum
from xpujax.runtime.ir.expr import node as expr_node
from xpujax.runtime.ir.name_stack import Phase
from xpujax.runtime.ir.scalar_ops import Folded
from xpujax.runtime.ir.walk import find, substitute_all


class AttentionBody:
    """`consumers` all reduce the same axes. `fusion` reads `inputs`, and gives their `outputs`."""

    def __init__(self, scores: Scores, consumers: Sequence[Consumer]) -> None:
        self.scores, self.uses, self.inner = scores, scores.uses, consumers[0].over
        self.inputs: list[Value] = []
        self.read: list[Value] = []  # for each input, the part of it that the kernel reads
        self.outputs: list[Value] = []
        self.origins: dict[Node, int] = {}  # of every node that it does the work of
        self._folds: list[tuple[ops.Fold, Axes]] = []
        self._own: dict[Value, tuple[Place, Expr]] = {}  # the statistics that it makes
        self._known: dict[tuple[Value, Place], Expr] = {}
        self._kinds: dict[Value, tuple[bool, bool]] = {}
        writes = [self._write(consumer) for consumer in consumers]
        self.fusion = self._finished(writes)

    def _origin(self, node: Node) -> int:
        return self.origins.setdefault(node, len(self.origins) + 1)

    # Consumers

    def _write(self, consumer: Consumer) -> ops.Write:
        node, value = consumer.node, consumer.node.output
        if consumer.kind == "store":
            place = self.scores.places[value]
            result = self._element(value, place)
        elif isinstance(node.op, ops.Reduce):
            scores = self.scores.places[node.inputs[0]]
            place = tuple(at for d, at in enumerate(scores) if d not in node.op.axes)
            values, init = (self._element(node.inputs[0], scores),), (self._element(node.inputs[1], ()),)
            result = self._fold(
                ops.Fold("reduce", values, init, node.op.combine, self._origin(node)), consumer.over
            )
            self._own[value] = place, result
        else:
            assert isinstance(node.op, ops.Dot)
            sides = zip((node.op.left, node.op.right), node.inputs, strict=True)
            side, x = next((side, x) for side, x in sides if x in self.scores.places)
            place, result = self._product(node, dict(zip(side, self.scores.places[x], strict=True)))
            for step, onward in self.uses.epilogue(value, place):
                result, value, place = self._applied(step, onward, [result]), step.output, onward
        self.outputs.append(value)
        return ops.Write(ops.flat(place, value.shape), result)

    def _product(self, node: Node, at: dict[int, Expr]) -> tuple[Place, Expr]:
        """`at` gives some of the product's axes. The rest are features, named so as to share loads."""
        dot, result = node.op, node.output
        assert isinstance(dot, ops.Dot)
        lengths = dict(zip(dot.left + dot.right, node.inputs[0].shape + node.inputs[1].shape, strict=True))
        features = [a for a in sorted(lengths) if a not in at]
        at = at | {a: counter(f"f{k}of{lengths[a]}", lengths[a]) for k, a in enumerate(features)}
        factors = tuple(
            self._element(x, tuple(at[a] for a in side), is_operand=x not in self.scores.places)
            for x, side in zip(node.inputs, (dot.left, dot.right), strict=True)
        )
        fold = ops.Fold("dot", factors, (const(0, result.dtype),), origin=self._origin(node), mode=dot.mode)
        over = axes_in(at[a] for a in at if a >= result.rank)
        return tuple(at[a] for a in range(result.rank)), self._fold(fold, over)

    def _fold(self, fold: ops.Fold, over: Axes) -> Expr:
        self._folds.append((fold, over))
        return expr_node("folded", fold.init[0].dtype, attr=Folded(len(self._folds) - 1, 0))

    # Elements

    def _element(self, value: Value, place: Place, is_operand: bool = False, depth: int = 0) -> Expr:
        if depth > MOST_VALUES:
            raise NotAttention
        if (value, place) not in self._known:
            self._known[value, place] = self._new_element(value, place, is_operand, depth)
        return self._known[value, place]

    def _new_element(self, value: Value, place: Place, is_operand: bool, depth: int) -> Expr:
        node = None if value in self.uses.stored else self.uses.maker(value)
        if value in self._own or value in self.scores.places:
            own_place, result = self._own.get(value) or (self.scores.places[value], None)
            if own_place != place or is_operand:
                raise NotAttention
            if result is not None:
                return result
        if node and value in self.scores.places and isinstance(node.op, ops.Dot):
            if any(x in self.scores.places for x in node.inputs):
                raise NotAttention
            return self._product(node, dict(enumerate(place)))[1]
        if isinstance(value.op, ops.Map) and value.op.expr.is_const and not is_operand:
            return value.op.expr
        if node and is_elementwise(node) and self._is_inlined(node, place, is_operand):
            at = input_place(node, place)
            return self._applied(
                node, place, [self._element(x, at, is_operand, depth + 1) for x in node.inputs]
            )
        table = value.op.data if isinstance(value.op, ops.Constant) and not is_operand else None
        if table is not None and (formula := _formula(table, value.dtype, place)) is not None:
            return formula
        if node and is_operand and self.uses.is_read_in_place(node):
            assert isinstance(node.op, ops.View)
            indices = [self._element(x, place, is_operand, depth + 1) for x in node.inputs[1:]]
            given = {arg(k, x.dtype): x for k, x in enumerate(indices)} | at_coordinates(value, place)
            at = substitute_all(node.op.coordinates, given)
            self._origin(node)
            return self._load(node.inputs[0], ops.flat(at, node.inputs[0].shape), value)
        return self._load(value, ops.flat(place, value.shape), value)

    def _load(self, value: Value, offset: Expr, part: Value) -> Expr:
        if part not in self.read:
            self.inputs.append(value)
            self.read.append(part)
        return expr_node("load", value.dtype, (offset,), self.read.index(part))

    def _applied(self, node: Node, place: Place, arguments: Sequence[Expr]) -> Expr:
        origin = self._origin(node)
        if not isinstance(node.op, ops.Map):
            return arguments[0]
        given = {arg(k, x.dtype): x for k, x in enumerate(arguments)} | at_coordinates(node.output, place)
        return substitute_all([node.op.expr], given, origin)[0]

    def _is_inlined(self, node: Node, place: Place, is_operand: bool) -> bool:
        if isinstance(node.op, ops.View) or is_operand:
            return isinstance(node.op, ops.View) or self.uses.is_decoding(node)
        spanned = axes_in(place)
        is_matrix = self.scores.keys & spanned and self.scores.queries & spanned
        return bool(is_matrix) or node.output in self.scores.places or any(self._kind(node.output, 0))

    def _kind(self, value: Value, depth: int) -> tuple[bool, bool]:
        """Whether it comes from a statistic, and whether it is a cheap function of its position alone."""
        node = self.uses.maker(value)
        if value not in self._kinds:
            consumer = self.scores.consumers.get(node) if node else None
            if node and is_elementwise(node) and value not in self.scores.places and depth < MOST_VALUES:
                kinds = [self._kind(x, depth + 1) for x in node.inputs]
                is_cheap = not any(map(is_costly, postorder(node.op.expressions)))
                self._kinds[value] = any(k[0] for k in kinds), is_cheap and all(k[1] for k in kinds)
            else:
                is_table = isinstance(value.op, ops.Constant) and not value.dtype.is_float
                self._kinds[value] = (
                    consumer is not None and consumer.kind == "statistic",
                    is_table,
                )
        return self._kinds[value]

    # The op

    def _finished(self, writes: Sequence[ops.Write]) -> ops.Fusion:
        roots, scores = ops.roots_of((x for x, _ in self._folds), writes), self.scores
        features = [x for x in find(roots, "var") if x not in scores.axes]
        # Where a table lists pages, the pages and the rows of a page are two axes.
        tables = find((load.args[0] for load in find(roots, "load")), "load")
        paged, length = divided_axis(find(tables, "floordiv")) or (None, 0)
        parts = {x: split_axis(x, length) if x is paged else (x,) for x in (*scores.axes, *features)}
        inner = [part for x in scores.axes if x in self.inner for part in parts[x]]
        order = [part for x in parts if x not in self.inner for part in parts[x]] + inner
        numbered = {x: axis(k, extent(x)) for k, x in enumerate(order)}
        if paged is not None:
            numbered[paged] = numbered[parts[paged][0]] * length + numbered[parts[paged][-1]]

        def renamed(*roots: Expr) -> tuple[Expr, ...]:
            return plain_comparisons(substitute_all(roots, numbered))

        folds = [
            dataclasses.replace(
                x,
                values=renamed(*x.values),
                over=tuple(sorted(order.index(part) for a in over for part in parts[a])),
            )
            for x, over in self._folds
        ]
        products = {k for k, (_, over) in enumerate(self._folds) if over != self.inner}
        for k, fold in enumerate(folds):
            if k not in products and products.isdisjoint(x.folded.fold for x in find(fold.values, "folded")):
                raise NotAttention  # a mask that is always on has left no scores
        first_product = list(self.origins)[folds[0].origin - 1]
        # A backward kernel makes the forward pass's scores again, but its time belongs to the backward pass.
        backward = (node for node in self.origins if node.source.phase is Phase.BACKWARD)
        return ops.Fusion(
            tuple(map(extent, order)),
            tuple(range(len(order) - len(inner), len(order))),
            tuple(folds),
            tuple(ops.Write(renamed(x.offset)[0], renamed(x.value)[0]) for x in writes),
            sources=tuple(node.source for node in (next(backward, first_product), *self.origins)),
        )


def _formula(data: Array, dtype: DType, place: Place) -> Expr | None:
    """A constant as a function of its position, if it is a range or a triangular mask."""
    moving = [at for at, length in zip(place, data.shape, strict=True) if length > 1]
    data = data.squeeze()
    if dtype.is_integer and dtype.bits >= 8 and data.ndim == 1:
        first, step = int(data[0]), int(data[1]) - int(data[0])
        is_range = data.tolist() == [first + k * step for k in range(len(data))]
        return weighted_sum([(moving[0], step)], first).to(dtype) if is_range else None
    if data.ndim == 2 and data[-1, 0] != data[0, -1]:
        below, above = data[-1, 0], data[0, -1]
        diagonal = (
            int((data[0] == below).sum()) - 1 if data[0, 0] == below else -int((data[:, 0] == above).sum())
        )
        if np.array_equal(
            data, np.where(np.tri(len(data), data.shape[1], diagonal, dtype=bool), below, above)
        ):
            return select(moving[1] - moving[0] > diagonal, const(above, dtype), const(below, dtype))
    return None
