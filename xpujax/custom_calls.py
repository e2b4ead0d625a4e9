"""Lets a JAX primitive be compiled by Python code of ours: a host step, or a hand-written kernel.

The primitive's lowering rule emits a custom call that carries a key. The key leads the compiler back to a
function that emits graph ops, so this also works for a module that arrives as bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from xpujax import jax_private
from xpujax.lowering.expand.custom_calls import TARGET, Handle
from xpujax.lowering.expand.registry import Expansion


def custom_call(
    context: Any, name: str, operands: Sequence[Any], expand: Expansion, *, has_side_effect: bool = False
) -> list[Any]:
    """For a lowering rule to return: results that `expand` will compute, and label with `name`.

    `expand` is a rule like those in `lowering.expand`. It may emit any core op, or a `KernelCall`.
    """
    types = [jax_private.ir_type(context, aval) for aval in context.avals_out]
    return list(custom_call_op(context, name, operands, expand, has_side_effect, types).results)


def custom_call_op(
    context: Any,
    name: str,
    operands: Sequence[Any],
    expand: Expansion,
    has_side_effect: bool,
    types: Sequence[Any],
) -> Any:
    """The MLIR operation itself, for a caller that has to set its attributes."""
    handle = Handle(expand)
    context.module_context.add_keepalive(handle)  # as long as JAX's lowering, and then its executable
    return stablehlo.CustomCallOp(
        types,
        list(operands),
        ir.StringAttr.get(TARGET),
        has_side_effect=ir.BoolAttr.get(has_side_effect),
        backend_config=ir.StringAttr.get(f"{name} {handle.key}"),
    )


@functools.cache
def print_effects() -> Any:
    """A print's effects, which JAX allows in loops and branches, and never drops."""
    return jax.make_jaxpr(lambda: jax.debug.print(""))().effects
