"""The table of rules, and what a rule has to work with."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Type, Value
from xpujax.runtime.ir.dtypes import Array, DType, Shape
from xpujax.runtime.ir.expr import Expr, arg, select
from xpujax.runtime.ir.walk import call
from xpujax.runtime.machine.chip import Chip

BOOLEANS, SIGNED, FLOATS, COMPLEX = (frozenset([kind]) for kind in ("bool", "int", "float", "complex"))
INTEGERS, INEXACT = SIGNED | {"uint"}, FLOATS | COMPLEX
NUMBERS = INTEGERS | INEXACT
ANY = BOOLEANS | NUMBERS


class Unsupported(Exception):
    """Raised by a rule, with the reason. All are gathered into one `CompileError`."""


class NotScalar(Unsupported):
    def __init__(self) -> None:
        super().__init__("its region has a loop, an effect, or a value that is not one of its own scalars")


class How(enum.Enum):
    NATIVE = "native"  # one core op, around which there are only views and conversions
    EXPANDED = "expanded"
    HOST = "host"


@dataclass(slots=True)
class Operation:
    """A StableHLO op. Its inputs and its regions have been expanded already."""

    name: str
    attrs: Mapping[str, Any]
    inputs: tuple[Value, ...]
    regions: tuple[Graph, ...]
    types: Sequence[Type]
    chip: Chip
    standalone: Callable[[], str] | None = None  # as in `ops.Hlo`
    unused: frozenset[int] = frozenset()  # the results that nothing reads, for a rule in Python

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.attrs:
            raise Unsupported(f"it lacks the attribute {attribute}")
        return self.attrs[attribute]

    def constant(self, position: int) -> Array:
        if (elements := build.known(self.inputs[position])) is None:
            raise Unsupported(f"dynamic shapes are not supported: operand {position} is not a constant")
        return elements

    @property
    def dtype(self) -> DType:
        return self.types[0][0]

    @property
    def shape(self) -> Shape:
        return self.types[0][1]


Expansion = Callable[[Operation], Value | Sequence[Value]]
_E = TypeVar("_E", bound=Expansion)


@dataclass(frozen=True)
class Rule:
    expand: Expansion
    how: How
    kinds: frozenset[str]  # the kinds of element that it is applied to

    def support(self, dtype: DType) -> How | None:
        if dtype.kind not in self.kinds:
            return None
        return How.EXPANDED if dtype.kind == "complex" and self.how is How.NATIVE else self.how


# By op name, without "stablehlo."; a custom call goes by "@" and its target.
RULES: dict[str, Rule] = {}


def rule_name(op: str) -> str:
    """A family of custom calls can share one rule, under their prefix and "_*"; "@*" takes the rest."""
    if op in RULES or op[0] != "@":
        return op
    family = f"{op.partition('_')[0]}_*"
    return family if family in RULES else "@*"


def rule(*names: str, on: frozenset[str] = ANY, how: How = How.EXPANDED) -> Callable[[_E], _E]:
    def register(function: _E) -> _E:
        for name in names:
            assert name not in RULES, f"{name} has two rules"
            RULES[name] = Rule(function, how, on)
        return function

    return register


def native(*names: str, on: frozenset[str] = ANY) -> Callable[[_E], _E]:
    return rule(*names, on=on, how=How.NATIVE)


def scalar_function(region: Graph) -> tuple[Expr, ...]:
    """A combiner or a comparator as expressions of its parameters."""
    known = {param: arg(position, param.dtype) for position, param in enumerate(region.params)}

    def expr_of(value: Value) -> Expr:
        if value in known:
            return known[value]
        if not value.node or value.size != 1 or region.has_effects:
            raise NotScalar
        inputs, position = value.node.inputs, value.node.outputs.index(value)
        match value.op:
            case ops.Map(expr=expr):
                known[value] = call([expr], [expr_of(x) for x in inputs])[0]
            case ops.View() | ops.Barrier():
                known[value] = expr_of(inputs[position])
            case ops.Case(regions=arms):
                result = expr_of(arms[-1].results[position])
                for number, arm in enumerate(arms[:-1]):
                    result = select(expr_of(inputs[0]).eq(number), expr_of(arm.results[position]), result)
                known[value] = result
            case _:
                raise NotScalar
        return known[value]

    for step in region.nodes:  # in order, so that the recursion stays shallow
        if isinstance(step.op, ops.Map) and all(x in known for x in step.inputs) and step.output.size == 1:
            expr_of(step.output)
    return tuple(map(expr_of, region.results))
