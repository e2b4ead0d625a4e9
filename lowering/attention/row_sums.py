"""Spares a softmax's gradient one pass over the scores.

With weights `p`, values `v` and the output's cotangent `g`, the gradient needs `sum(p * (g @ v.T))` for each
row before anything else. That equals `sum(g * (p @ v))`, and the forward pass has made `p @ v`.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from xpujax.lowering.attention.scores import DefUse, NotAttention, Scores, find_scores
from xpujax.lowering.emit.online import unconverted
from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.axes import extent, is_affine
from xpujax.lowering.ir.elements import Elements, Place, axes_in, behind_views_at
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.patterns import Const
from xpujax.lowering.ir.rewrite import Replacement, replacement
from xpujax.runtime.ir.dtypes import widened
from xpujax.runtime.ir.expr import ZERO, Expr, apply, const, counter, select, terms
from xpujax.runtime.ir.walk import substitute_all

_MOST_FACTORS = 32


class _Factor(NamedTuple):
    """A constant, or an element of a value. A "mask" keeps the product where it holds, and else gives 0."""

    role: Literal["mul", "div", "mask"]
    value: Value | Expr
    place: Place = ()


def row_sums_from_outputs(graph: Graph) -> list[Replacement]:
    found = []
    for region in graph.with_regions():
        for scores in find_scores(DefUse(region)):
            along_keys = [x for x in scores.consumers.values() if x.over == scores.keys]
            outputs = [x.node for x in along_keys if x.kind == "product"]
            for total in (x.node for x in along_keys if x.kind == "statistic" and _is_sum(x.node)):
                earlier = (x for x in outputs if scores.uses.positions[x] < scores.uses.positions[total])
                found += next(filter(None, (_from_output(scores, total, x) for x in earlier)), [])
    return found


def rounded_output(uses: DefUse, product: Node, place: Place) -> list[tuple[Node, Place]]:
    """The part of a product's epilogue that only moves its elements, or rounds them to 16 bits or more."""
    steps = []
    for node, onward in uses.epilogue(product.output, place):
        if isinstance(node.op, ops.Map) and (node.op.expr.op != "convert" or not _is_rounding(node.op.expr)):
            break
        if node.output.nbytes > node.inputs[0].nbytes:
            break
        steps.append((node, onward))
    return steps


def _is_rounding(expr: Expr) -> bool:
    return unconverted(expr).op == "arg"


def _is_sum(node: Node) -> bool:
    assert isinstance(node.op, ops.Reduce)
    return (
        node.op.combine[0].op == "add" and node.output.dtype.is_float and bool(Const(0).match(node.inputs[1]))
    )


def _from_output(scores: Scores, total: Node, output: Node) -> list[Replacement] | None:
    assert isinstance(total.op, ops.Reduce)
    summed, (weights,) = total.inputs[0], [x for x in output.inputs if x in scores.places]
    try:
        ours, theirs = (collections.Counter(_factors(scores, x, scores.places[x])) for x in (summed, weights))
    except NotAttention:
        return None
    extra, missing = list((ours - theirs).elements()), list((theirs - ours).elements())
    varying = [x for x in extra if not scores.keys.isdisjoint(axes_in(x.place))]
    # A factor that only the output has must be undone, which cannot be done for a zero.
    can_undo = all(x.role == "div" and scores.keys.isdisjoint(axes_in(x.place)) for x in missing)
    rows = [at for d, at in enumerate(scores.places[summed]) if d not in total.op.axes]
    if len(varying) != 1 or varying[0].role != "mul" or not can_undo or not all(map(is_affine, rows)):
        return None
    extra.remove(varying[0])
    if not (pair := _cotangent_and_output(scores, varying[0], output, weights)):
        return None
    feature, operands = pair
    factors = [*extra, *(x._replace(role="mul") for x in missing)]
    row_sum = functools.partial(_row_sum, total.output, rows, feature, operands, factors)
    return [replacement(total.outputs, lambda: [row_sum()], total), *_unrounded(scores, varying[0])]


def _unrounded(scores: Scores, gradient: _Factor) -> Iterator[Replacement]:
    """The row's sum is subtracted from each `g @ v.T`. Rounding only one of the two would add an error."""
    for value in scores.places:
        widened = value.made_by(ops.Map)
        if not widened or not _is_rounding(widened.op.expr) or value.dtype is not gradient.value.dtype:
            continue
        narrow, at = behind_views_at(widened.inputs[0], ops.axes(value.shape))
        rounded = narrow.made_by(ops.Map)
        if rounded and _is_rounding(rounded.op.expr) and rounded.inputs == (gradient.value,):
            yield replacement(
                [value], functools.partial(_viewed, rounded.inputs[0], value.shape, at), widened
            )


def _viewed(value: Value, shape: tuple[int, ...], at: Place) -> list[Value]:
    return [build.view(value, shape, at)]


def _cotangent_and_output(
    scores: Scores, gradient: _Factor, output: Node, weights: Value
) -> tuple[Expr, list[_Factor]] | None:
    """If `gradient` is `g @ v.T` for the `v` of the output: the axis of the features, and both elements."""
    product = gradient.value.made_by(ops.Dot) if isinstance(gradient.value, Value) else None
    if product is None or product.op.ragged is not None:
        return None
    assert isinstance(output.op, ops.Dot)
    side = output.inputs.index(weights)
    ours = _all_axes(product, dict(enumerate(gradient.place)))
    theirs = _all_axes(
        output, dict(zip((output.op.left, output.op.right)[side], scores.places[weights], strict=True))
    )
    features = axes_in([*ours.values(), *theirs.values()]).difference(scores.axes)
    elements, places = Elements(), _operand_places(product, ours)
    values = elements.of(output.inputs[1 - side], _operand_places(output, theirs)[1 - side])
    same = [k for k in range(2) if elements.of(product.inputs[k], places[k]) is values]
    if len(features) != 1 or len(same) != 1 or not scores.keys.isdisjoint(axes_in(places[1 - same[0]])):
        return None
    value, place = output.output, tuple(theirs[a] for a in range(output.output.rank))
    for node, onward in rounded_output(scores.uses, output, place):
        value, place = node.output, onward
    cotangent = _Factor("mul", product.inputs[1 - same[0]], places[1 - same[0]])
    return next(iter(features)), [cotangent, _Factor("mul", value, place)]


def _all_axes(product: Node, at: dict[int, Expr]) -> dict[int, Expr]:
    """Those that `at` lacks are features, named by their number and length."""
    assert isinstance(product.op, ops.Dot)
    left, right = product.inputs
    lengths = dict(zip(product.op.left + product.op.right, left.shape + right.shape, strict=True))
    features = [a for a in sorted(lengths) if a not in at and lengths[a] > 1]
    named = {a: counter(f"f{k}of{lengths[a]}", lengths[a]) for k, a in enumerate(features)}
    return dict.fromkeys(lengths, ZERO) | named | at


def _operand_places(product: Node, at: dict[int, Expr]) -> list[Place]:
    assert isinstance(product.op, ops.Dot)
    return [tuple(at[a] for a in side) for side in (product.op.left, product.op.right)]


def _row_sum(
    result: Value, rows: Sequence[Expr], feature: Expr, summed: Sequence[_Factor], factors: Sequence[_Factor]
) -> Value:
    wide = widened(result.dtype)

    def spread(factor: _Factor, shape: tuple[int, ...]) -> Value:
        if isinstance(factor.value, Expr):
            return build.generate(shape, factor.value)
        pairs = zip([*rows, feature], ops.axes(shape), strict=False)
        renamed = {x: new // stride % extent(x) for old, new in pairs for x, stride in terms(old)[0].items()}
        return build.view(factor.value, shape, substitute_all(factor.place, renamed))

    def applied(total: Value, factor: _Factor) -> Value:
        def combine(x: Expr, y: Expr) -> Expr:
            return select(y, x, 0) if factor.role == "mask" else apply(factor.role, x, y.to(wide))

        return build.elementwise(combine, total, spread(factor, result.shape))

    operands = (spread(x, (*result.shape, feature.hi + 1)) for x in summed)
    total = build.total(build.elementwise(lambda x, y: x.to(wide) * y.to(wide), *operands), [result.rank])
    return build.convert(functools.reduce(applied, factors, total), result.dtype)


def _factors(scores: Scores, value: Value, place: Place) -> list[_Factor]:
    """What varies along the keys is taken apart, as far as it is a product."""

    def of_value(value: Value, place: Place) -> Iterator[_Factor]:
        value, place = behind_views_at(value, place)
        node = value.made_by(ops.Map) if value in scores.places else None
        parts = list(of_expr(node.op.expr, node, place)) if node and _is_product(node.op.expr) else None
        if parts is not None and len(parts) > _MOST_FACTORS:
            raise NotAttention
        yield from [_Factor("mul", value, place)] if parts is None else parts

    def of_expr(expr: Expr, node: Node, place: Place) -> Iterator[_Factor]:
        if (expr := unconverted(expr)).is_const:
            yield _Factor("mul", expr)
        elif expr.op == "arg":
            yield from of_value(node.inputs[expr.position], place)
        elif expr.op == "neg":
            yield from (_Factor("mul", const(-1, expr.dtype)), *of_expr(expr.args[0], node, place))
        elif expr.op == "select":
            yield _Factor("mask", *behind_views_at(node.inputs[expr.args[0].position], place))
            yield from of_expr(expr.args[1], node, place)
        else:
            yield from of_expr(expr.args[0], node, place)
            for factor in of_expr(expr.args[1], node, place):
                if expr.op == "div" and factor.role != "mul":
                    raise NotAttention
                yield factor._replace(role="div") if expr.op == "div" else factor

    return list(of_value(value, place))


def _is_product(expr: Expr) -> bool:
    expr = unconverted(expr)
    if expr.op == "select":
        condition, kept, otherwise = expr.args
        return condition.op == "arg" and otherwise.is_const and otherwise.value == 0 and _is_product(kept)
    is_leaf = expr.op in ("arg", "const") and expr.dtype.is_float
    return is_leaf or (expr.op in ("mul", "div", "neg") and all(map(_is_product, expr.args)))
