"""Control flow and ordering."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.lowering import build, ops
from xpujax.lowering.expand.registry import Operation, rule
from xpujax.lowering.graph import Value
from xpujax.lowering.rewrite import emit
from xpujax.runtime.dtypes import I32


@rule("while")
def _while(op: Operation) -> Sequence[Value]:
    return emit(ops.While(regions=op.regions), op.inputs, op.types)


@rule("case")
def _case(op: Operation) -> Sequence[Value]:
    return emit(ops.Case(regions=op.regions), op.inputs, op.types)


@rule("if")
def _if(op: Operation) -> Sequence[Value]:
    return emit(ops.Case(regions=op.regions[::-1]), [build.convert(op.inputs[0], I32)], op.types)


@rule("optimization_barrier")
def _optimization_barrier(op: Operation) -> Sequence[Value]:
    return emit(ops.Barrier(), op.inputs, op.types)
