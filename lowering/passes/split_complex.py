"""Replaces each complex tensor by its real and imaginary parts: the chip has no complex type.

Where the host sees one, it is packed as NumPy stores it, with the two parts along a last dimension.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Type, Value
from xpujax.lowering.ir.labels import pass_on
from xpujax.lowering.ir.rewrite import building, current_block, emit, region
from xpujax.lowering.passes.complex_math import OPERATIONS, Complex
from xpujax.runtime.errors import CompileError, VerifyError, unknown
from xpujax.runtime.ir import dtypes
from xpujax.runtime.ir.dtypes import Array, DType
from xpujax.runtime.ir.expr import Expr, arg, const, postorder
from xpujax.runtime.ir.program import Program, Tensor
from xpujax.runtime.ir.walk import with_args

Parts = Sequence[Value]


def _is_complex(x: Value | Expr) -> bool:
    return x.dtype.kind == "complex"


def _touches_complex(node: Node) -> bool:
    exprs = [node.op.expr] if isinstance(node.op, ops.Map) else []
    return any(map(_is_complex, node.inputs + node.outputs)) or any(map(_is_complex, postorder(exprs)))


def split_complex(graph: Graph) -> Graph:
    values = [x for each in graph.with_regions() for x in each.params]
    values += [x for node in graph.walk() for x in node.outputs]
    exprs = postorder({node.op.expr for node in graph.find(ops.Map)})
    if not any(map(_is_complex, values)) and not any(map(_is_complex, exprs)):
        return graph
    splitter, params = _Splitter(), tuple(Value(*_packed_type(x.type)) for x in graph.params)
    with building() as block:
        block.source, block.label = (graph.nodes[0].source, "complex") if graph.nodes else (block.source, "")
        for old, new in zip(graph.params, params, strict=True):
            splitter.parts[old] = build.columns(new) if _is_complex(old) else [new]
        splitter.visit(graph.nodes)
        results = tuple(_pack(splitter.parts[x]) for x in graph.results)
    return Graph(params, tuple(block.nodes), results)


def with_signature(program: Program, graph: Graph) -> Program:
    """Gives the program's packed arguments and results their complex types again."""

    def retyped(tensors: Sequence[Tensor], values: Sequence[Value]) -> tuple[Tensor, ...]:
        pairs = zip(tensors, values, strict=True)
        return tuple(
            dataclasses.replace(t, dtype=x.dtype, shape=x.shape) if _is_complex(x) else t for t, x in pairs
        )

    return dataclasses.replace(
        program,
        arguments=retyped(program.arguments, graph.params),
        results=retyped(program.results, graph.results),
    )


def _part_types(types: Iterable[Type]) -> list[Type]:
    return [(part, shape) for dtype, shape in types for part in _part_dtypes(dtype)]


def _part_dtypes(dtype: DType) -> list[DType]:
    return [dtypes.part_of(dtype)] * 2 if dtype.kind == "complex" else [dtype]


def _packed_type(type_: Type) -> Type:
    dtype, shape = type_
    return (dtypes.part_of(dtype), (*shape, 2)) if dtype.kind == "complex" else type_


def _pack(parts: Parts) -> Value:
    return parts[0] if len(parts) == 1 else build.stack(parts)


def _numbered(values: Sequence[Value]) -> dict[int, list[Expr]]:
    """For each `arg`, the `arg`s that stand for its parts."""
    numbers = itertools.count()
    return {k: [arg(next(numbers), part) for part in _part_dtypes(x.dtype)] for k, x in enumerate(values)}


def _split(roots: Sequence[Expr], args: Mapping[int, Sequence[Expr]]) -> tuple[Expr, ...]:
    done: dict[Expr, Expr | Complex] = {}
    for expr in postorder(roots):
        operands = [done[x] for x in expr.args]
        if expr.op == "arg":
            done[expr] = Complex(*args[expr.position]) if _is_complex(expr) else args[expr.position][0]
        elif not any(map(_is_complex, (expr, *expr.args))):
            done[expr] = with_args(expr, tuple(x for x in operands if isinstance(x, Expr)))
        elif expr.op == "convert":
            x, part = operands[0], _part_dtypes(expr.dtype)[0]
            re, im = (
                (x.re.to(part), x.im.to(part)) if isinstance(x, Complex) else (x.to(part), const(0, part))
            )
            done[expr] = Complex(re, im) if _is_complex(expr) else re
        else:
            done[expr] = OPERATIONS[expr.op](*operands)
    results = [done[root] for root in roots]
    return tuple(part for x in results for part in ((x.re, x.im) if isinstance(x, Complex) else (x,)))


class _Splitter:
    def __init__(self) -> None:
        self.parts: dict[Value, Parts] = {}

    def flat(self, values: Iterable[Value]) -> list[Value]:
        return [part for value in values for part in self.parts[value]]

    def bind(self, values: Iterable[Value], parts: Iterable[Value]) -> None:
        rest = iter(parts)
        for value in values:
            self.parts[value] = list(itertools.islice(rest, 1 + _is_complex(value)))
            if not _is_complex(value):
                pass_on([value], self.parts[value])

    def region(self, graph: Graph) -> Graph:
        def body(*params: Value) -> list[Value]:
            self.bind(graph.params, params)
            self.visit(graph.nodes)
            return self.flat(graph.results)

        return region(_part_types(x.type for x in graph.params), body)

    def visit(self, nodes: Iterable[Node]) -> None:
        block = current_block()
        for node in nodes:
            block.source, block.label = node.source, node.label
            if node.op.regions or not _touches_complex(node):
                op = node.op.map_regions(self.region)
                self.bind(node.outputs, emit(op, self.flat(node.inputs), _part_types(node.types)))
            else:
                self.bind(node.outputs, self.split(node))

    def split(self, node: Node) -> Parts:
        op, inputs, types = node.op, self.flat(node.inputs), _part_types(node.types)
        match op:
            case ops.Constant():
                return [build.constant(op.data.real), build.constant(op.data.imag)]
            case ops.Map():
                return [_map(node.output, expr, inputs) for expr in _split([op.expr], _numbered(node.inputs))]
            case ops.View():
                return [build.view(x, node.output.shape, op.coordinates, inputs[2:]) for x in inputs[:2]]
            case ops.Scatter() | ops.Reduce() | ops.Scan():
                op = dataclasses.replace(op, combine=_split(op.combine, _numbered(node.outputs * 2)))
            case ops.Sort():
                sides = {
                    2 * k + side: [arg(2 * part.position + side, part.dtype) for part in parts]
                    for k, parts in _numbered(node.inputs).items()
                    for side in range(2)
                }
                op = ops.Sort(_split([op.before], sides)[0])
            case ops.Dot():
                return _dot(op, self.parts[node.inputs[0]], self.parts[node.inputs[1]], types[0])
            case ops.HostCall():
                packed = [_pack(self.parts[x]) for x in node.inputs]
                results = emit(_on_packed(op, node), packed, map(_packed_type, node.types))
                pairs = zip(node.outputs, results, strict=True)
                return [
                    part for x, new in pairs for part in (build.columns(new) if _is_complex(x) else [new])
                ]
            case ops.KernelCall() | ops.Effect():
                raise CompileError(f"{node.source}: {node.label}: a kernel cannot take complex numbers")
            case ops.Empty() | ops.Barrier() | ops.Offload():
                pass
            case ops.Collective():  # its rule leaves it only sums, which take the parts one by one
                cuts = [cut for x, cut in zip(node.inputs, op.cuts, strict=True) for _ in self.parts[x]]
                sums = [arg(0, x.dtype) + arg(1, x.dtype) for x in inputs if op.combine]
                op = ops.Collective(op.route, tuple(cuts), tuple(sums))
            case ops.Hlo() | ops.Fusion() | ops.Attention():
                raise VerifyError(f"{type(op).__name__} is no op of the expanded form")
            case ops.TopK() | ops.While() | ops.Case() | ops.ChipConstant():
                raise VerifyError(f"{type(op).__name__} has no complex form")
            case _:
                raise unknown(op)
        return emit(op, inputs, types)


def _map(result: Value, expr: Expr, inputs: Parts) -> Value:
    """Takes only the inputs that `expr` reads, so that a part that nothing needs is dropped."""
    (renumbered,), read = build.without_unread([expr], inputs)
    return build.generate(result.shape, renumbered, read)


def _dot(dot: ops.Dot, left: Parts, right: Parts, type_: Type) -> Parts:
    products = [emit(dot, (x, y), [type_])[0] for x in left for y in right]
    if len(products) < 4:
        return [*products, build.full(type_[1], 0, type_[0])][:2]
    real, crossed, other_crossed, imaginary = products
    return [
        build.elementwise(Expr.__sub__, real, imaginary),
        build.elementwise(Expr.__add__, crossed, other_crossed),
    ]


def _on_packed(host: ops.HostCall, node: Node) -> ops.HostCall:
    given, expected = [x.type for x in node.inputs], node.types

    def function(*arrays: Array) -> list[Array]:
        pairs = zip(arrays, given, strict=True)
        results = host.function(*(x.view(dtype.numpy).reshape(shape) for x, (dtype, shape) in pairs))
        return [
            np.stack([x.real, x.imag], -1) if dtype.kind == "complex" else x
            for x, (dtype, _) in zip(results, expected, strict=True)
        ]

    return dataclasses.replace(host, function=function)
