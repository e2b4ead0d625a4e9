"""Decides, by estimate, whether a thin product runs on the matrix units or on the cores, as multiply and sum.

A matrix times a vector, a depthwise convolution and a batch of 3x3 matrices leave a unit mostly padding.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

from xpujax.lowering.emit.units import multiplied_as
from xpujax.lowering.fusion.stages import dot_shape
from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import rewrite
from xpujax.lowering.passes.pricing import excerpt, graph_seconds, padding_of, sides_of, structure
from xpujax.runtime.cost.roofline import Totals, arithmetic_seconds, roofline_seconds
from xpujax.runtime.ir.expr import Expr
from xpujax.runtime.ir.tf32 import cut_to_tf32
from xpujax.runtime.machine.chip import Chip

_MOSTLY_PADDING = 4
_TINY = 50  # a launch outlasts the work this many times, so it hardly matters where that runs
_NEAR_ENOUGH = 1.15  # to the time that any kernel takes to move the data
_CLOSE = 1.1  # what fuses with a product can slow the cores down, so the units win a close call
_MOST_PREPARING = 4  # levels of the ops that lead up to an operand, which may fuse with the product


def place_products(graph: Graph, chip: Chip) -> Graph:
    choices: dict[Hashable, bool] = {}

    def place(node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Dot) or node.op.ragged is not None:
            return None
        if math.prod(dot_shape(node)) == node.output.size:  # nothing is summed
            return _on_cores(node)
        # A product with a vector reuses nothing, and on the cores it fuses with what comes before it.
        on_cores = min(sides_of(node)) == 1
        if on_cores or _is_mostly_padding(node, chip):
            # What prepares a small operand, such as a norm, ends a kernel that runs anyway.
            larger = max(node.inputs, key=lambda x: x.size)
            nodes = [*dict.fromkeys(_preparing(larger, _MOST_PREPARING)), node]
            if (key := structure(nodes)) not in choices:
                choices[key] = _is_better_on_cores(excerpt(nodes, node.outputs), on_cores, chip)
            on_cores = choices[key]
        return _on_cores(node) if on_cores else None

    return rewrite(graph, place)


def _is_mostly_padding(product: Node, chip: Chip) -> bool:
    """So much that the cores would multiply sooner."""
    if padding_of(product, chip) <= _MOSTLY_PADDING:
        return False
    by_matrix, by_vector = _multiplying_seconds(product, chip)
    return by_vector < by_matrix


def _multiplying_seconds(product: Node, chip: Chip) -> tuple[float, float]:
    """The arithmetic alone: on the matrix units, and on the cores."""
    assert isinstance(product.op, ops.Dot)
    flops, total = 2 * math.prod(dot_shape(product)), product.output.dtype
    types = (product.op.mode or multiplied_as(x.dtype, total, chip).name for x in product.inputs)
    padded = Totals(
        matrix_flops=flops * padding_of(product, chip), operand_type=min(types, key=chip.matrix_rate)
    )
    return arithmetic_seconds(padded, chip), arithmetic_seconds(
        Totals(vector_cycles=flops / chip.lanes), chip
    )


def _preparing(value: Value, depth: int) -> Iterator[Node]:
    """The elementwise ops and views that give an operand, in order."""
    node = value.node
    if node and isinstance(node.op, ops.Map | ops.View) and depth:
        for x in node.inputs:
            yield from _preparing(x, depth - 1)
        yield node


def _is_better_on_cores(product: Graph, is_by_default: bool, chip: Chip) -> bool:
    start = roofline_seconds(Totals(), chip)
    moving = roofline_seconds(
        Totals(global_bytes=sum(x.nbytes for x in product.params + product.results)), chip
    )
    # The units need a launch before theirs to pad a convolution's input, however small that is.
    is_padded = any(isinstance(node.op, ops.Map) and node.op.expr.op == "select" for node in product.nodes)
    if moving - start + min(_multiplying_seconds(product.nodes[-1], chip)) < start / _TINY and not is_padded:
        return is_by_default
    on_units = graph_seconds(product, chip)
    if on_units < moving * _NEAR_ENOUGH:
        return is_by_default and on_units < 2 * start  # then a neighbour's launch is the most to be saved
    on_cores = rewrite(product, lambda node: _on_cores(node) if isinstance(node.op, ops.Dot) else None)
    return graph_seconds(on_cores, chip) * _CLOSE < on_units


def _on_cores(node: Node) -> Sequence[Value]:
    dot, result, shape = node.op, node.output, dot_shape(node)
    assert isinstance(dot, ops.Dot)
    factors = [
        build.broadcast(x, shape, side) for x, side in zip(node.inputs, (dot.left, dot.right), strict=True)
    ]

    def read(x: Expr) -> Expr:
        return (cut_to_tf32(x) if dot.mode == "tf32" else x).to(result.dtype)

    products = build.elementwise(lambda x, y: read(x) * read(y), *factors)
    return [build.total(products, range(result.rank, len(shape)))]
