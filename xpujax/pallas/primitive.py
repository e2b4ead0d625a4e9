"""The JAX primitive that carries an effect on a ref through JAX's lowering, into the graph IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from xpujax import jax_private
from xpujax.custom_calls import custom_call, print_effects
from xpujax.lowering.expand.registry import Expansion, Operation
from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.effects import Action
from xpujax.lowering.ir.graph import Value
from xpujax.lowering.ir.rewrite import emit
from xpujax.runtime.ir.dtypes import Shape
from xpujax.runtime.ir.expr import weighted_sum


def perform(action: Action, *operands: Any, gives: jax.ShapeDtypeStruct | None = None) -> Any:
    """Adds the effect to the function that is being traced. `gives` is its result's type, if it has one."""

    def expand(op: Operation) -> Sequence[Value]:
        return emit(ops.Effect(action), op.inputs, op.types)

    avals = () if gives is None else (jax.core.ShapedArray(gives.shape, gives.dtype),)
    name = type(action).__name__.lower()
    results = _graph_op_p.bind(*operands, name=name, expand=expand, avals=avals, has_effects=True)
    return None if gives is None else results[0]


def strided(span: Any, shape: Shape, strides: Sequence[int]) -> Any:
    """The elements of a flat array that lie at these strides, for which StableHLO has no op."""

    def expand(op: Operation) -> Value:
        return build.view(op.inputs[0], shape, [weighted_sum(zip(ops.axes(shape), strides, strict=True))])

    avals = (jax.core.ShapedArray(shape, span.dtype),)
    return _graph_op_p.bind(span, name="slice", expand=expand, avals=avals, has_effects=False)[0]


def _abstract(*_: Any, avals: Sequence[Any], has_effects: bool, **__: Any) -> tuple[Sequence[Any], Any]:
    return avals, print_effects() if has_effects else core.no_effects


def _lowering(context: Any, *operands: Any, name: str, expand: Expansion, has_effects: bool, **_: Any) -> Any:
    return custom_call(context, name, operands, expand, has_side_effect=has_effects)


_graph_op_p = core.Primitive("graph_op")
_graph_op_p.multiple_results = True
_graph_op_p.def_effectful_abstract_eval(_abstract)
jax_private.register_xpu_lowering(_graph_op_p, _lowering)
