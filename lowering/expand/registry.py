"""The table of rules, and what a rule has to work with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xpujax.lowering import ops
from xpujax.lowering.graph import Graph, Type, Value
from xpujax.runtime.dtypes import DType, Shape
from xpujax.runtime.expr import Expr, arg
from xpujax.runtime.walk import call


class Unsupported(Exception):
    """Raised by a rule, with the reason. All are gathered into one `CompileError`."""


@dataclass(frozen=True)
class Operation:
    """A StableHLO op. Its inputs and its regions have been expanded already."""

    name: str
    attrs: Mapping[str, Any]
    inputs: tuple[Value, ...]
    regions: tuple[Graph, ...]
    types: Sequence[Type]

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    @property
    def dtype(self) -> DType:
        return self.types[0][0]

    @property
    def shape(self) -> Shape:
        return self.types[0][1]


Rule = Callable[[Operation], Value | Sequence[Value]]

# By op name, without "stablehlo."; a custom call goes by "@" and its target.
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def scalar_function(region: Graph) -> tuple[Expr, ...]:
    """A combiner or a comparator as expressions of its parameters."""
    known = {param: arg(position, param.dtype) for position, param in enumerate(region.params)}

    def expr_of(value: Value) -> Expr:
        if value not in known:
            node = value.node
            if not node or value.size != 1 or not isinstance(node.op, ops.Map | ops.View | ops.Barrier):
                raise Unsupported("its region is not elementwise arithmetic on its own parameters")
            if isinstance(node.op, ops.Map):
                known[value] = call([node.op.expr], [expr_of(x) for x in node.inputs])[0]
            else:
                known[value] = expr_of(node.inputs[node.outputs.index(value)])
        return known[value]

    for node in region.nodes:  # in order, so that the recursion stays shallow
        if isinstance(node.op, ops.Map) and all(x in known for x in node.inputs) and node.output.size == 1:
            expr_of(node.output)
    return tuple(map(expr_of, region.results))
