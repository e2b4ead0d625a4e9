"""Checks that a graph is well formed, at any stage."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.lowering import ops
from xpujax.lowering.graph import Graph, Node, Value
from xpujax.runtime.chip import Chip
from xpujax.runtime.dtypes import BOOL, I32, Shape
from xpujax.runtime.errors import VerifyError
from xpujax.runtime.expr import Expr
from xpujax.runtime.isa_verify import verify_kernel
from xpujax.runtime.walk import postorder


def verify_graph(graph: Graph, chip: Chip) -> None:
    _verify(graph, chip, set(), set())


def _verify(graph: Graph, chip: Chip, visible: set[Value], checked: set[object]) -> None:
    own = list(graph.params)
    visible.update(own)
    for node in graph.nodes:
        try:
            _require(visible.issuperset(node.inputs), "reads a value that is not in scope")
            _require(visible.isdisjoint(node.outputs), "appears twice")
            _check(node)
            if isinstance(node.op, ops.KernelCall) and node.op.kernel not in checked:
                checked.add(node.op.kernel)
                verify_kernel(node.op.kernel, chip)
        except VerifyError as error:
            raise VerifyError(f"{type(node.op).__name__} of {node.label} at {node.source} {error}") from None
        for region in node.op.regions:
            if region not in checked:
                checked.add(region)
                _verify(region, chip, visible, checked)
        own += node.outputs
        visible.update(node.outputs)
    _require(visible.issuperset(graph.results), "a graph returns a value that is not in scope")
    visible.difference_update(own)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise VerifyError(problem)


def _types(values: Sequence[Value]) -> list[object]:
    return [value.type for value in values]


def _check_leaves(roots: Sequence[Expr], shape: Shape, inputs: Sequence[Value]) -> None:
    _require(all(x.shape == shape for x in inputs), f"has an input that is not of shape {shape}")
    for expr in postorder(roots):
        if expr.op == "var":
            _require(expr in ops.axes(shape), f"uses {expr.attr[0]}, which is not one of its axes")
        elif expr.op == "arg":
            _require(expr.attr < len(inputs) and inputs[expr.attr].dtype is expr.dtype, "misuses an input")


def _check_coordinates(coordinates: Sequence[Expr], shape: Shape) -> None:
    _require(len(coordinates) == len(shape), "has coordinates of the wrong rank")
    _require(
        all(c.lo >= 0 and c.hi < n for c, n in zip(coordinates, shape, strict=True)), "may go out of bounds"
    )


def _check(node: Node) -> None:
    op, inputs, outputs = node.op, node.inputs, node.outputs
    count = len(outputs)
    match op:
        case ops.Map():
            _check_leaves([op.expr], node.output.shape, inputs)
            _require(op.expr.dtype is node.output.dtype, "has the wrong type")
        case ops.View():
            _check_leaves(op.coordinates, node.output.shape, inputs[1:])
            _check_coordinates(op.coordinates, inputs[0].shape)
            _require(inputs[0].dtype is node.output.dtype, "has the wrong type")
        case ops.Scatter():
            _check_leaves((op.valid, *op.coordinates), inputs[count].shape, inputs[2 * count :])
            _check_coordinates(op.coordinates, node.output.shape)
            _require(_types(inputs[:count]) == _types(outputs), "changes its tensors' types")
        case ops.Reduce() | ops.Scan():
            dropped = op.axes if isinstance(op, ops.Reduce) else ()
            shape = tuple(n for a, n in enumerate(inputs[0].shape) if a not in dropped)
            _require([(x.dtype, shape) for x in op.combine] == _types(outputs), "has the wrong types")
            _require(
                [(x.dtype, ()) for x in op.combine] == _types(inputs[count:]), "does not start from scalars"
            )
            _require(
                [(x.dtype, inputs[0].shape) for x in op.combine] == _types(inputs[:count]), "has mixed inputs"
            )
        case ops.Dot():
            named = [
                *zip(op.left + op.right, inputs[0].shape + inputs[1].shape, strict=True),
                *enumerate(node.output.shape),
            ]
            _require(len(set(named)) == len(dict(named)), "gives one axis two extents")
        case ops.While():
            test, body = op.regions
            lists = (outputs, test.params, body.params, body.results)
            _require(all(_types(values) == _types(inputs) for values in lists), "changes what it carries")
            _require(_types(test.results) == [(BOOL, ())], "does not test a boolean")
        case ops.Case():
            _require(_types(inputs) == [(I32, ())], "does not choose by an int32")
            _require(
                all(_types(arm.results) == _types(outputs) for arm in op.regions), "has arms of other types"
            )
        case ops.Fusion():
            _require(
                [write.value.dtype for write in op.writes] == [x.dtype for x in outputs],
                "writes the wrong types",
            )
            accesses = [(write.offset, output) for write, output in zip(op.writes, outputs, strict=True)]
            for expr in postorder(op.roots):
                _require(expr.op != "var" or expr in ops.axes(op.extents), "uses an axis that is not its own")
                accesses += [(expr.args[0], inputs[expr.attr])] if expr.op == "load" else []
            for offset, value in accesses:
                if all(part.op in ("affine", "var", "const") for part in postorder([offset])):
                    _check_coordinates([offset], (value.size,))
        case ops.KernelCall():
            operands = inputs[: len(inputs) - len(op.updates)] + outputs
            expected = [(param.dtype, param.size) for param in op.kernel.params]
            _require(
                [(x.dtype, x.size) for x in operands] == expected, "does not match its kernel's parameters"
            )
