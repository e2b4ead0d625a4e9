"""The lowering rule of `pl.pallas_call`, `pl.kernel` and `pl.core_map`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from xpujax import jax_private
from xpujax.custom_calls import custom_call
from xpujax.lowering.expand.registry import Operation
from xpujax.lowering.host import cpu_context
from xpujax.lowering.ir import build
from xpujax.lowering.ir.effects import MemoryKind, RefMemory
from xpujax.lowering.ir.graph import Value
from xpujax.lowering.ir.rewrite import current_block, emit
from xpujax.pallas.grid import write_call
from xpujax.pallas.readers import CoreMeshReader, GridReader, has_prints
from xpujax.pallas.retrace import Call, definition, refusing
from xpujax.pallas.views import RefView
from xpujax.runtime.ir.dtypes import I64, U32
from xpujax.runtime.ir.name_stack import INTERPRETED
from xpujax.runtime.options import current_options


def lower(by_jax: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    """A `pallas_call` that asks for an interpreter gets it, unless the chip stands for a TPU."""
    is_on_tpu, has_grid = current_options().present_as == "tpu", "grid_mapping" in params
    if params["interpret"] and has_grid and not is_on_tpu:
        marked = context.replace(name_stack=context.name_stack.extend(INTERPRETED))
        results = by_jax(marked, *operands, **params)
        context.tokens_out = marked.tokens_out
        return results
    context.set_tokens_out(context.tokens_in)  # an interpreter would have called back in order
    jaxpr = params["jaxpr"] if "jaxpr" in params else params["jaxprs"][0]
    name = re.sub(r"\W+", "_", params["name"] or jaxpr.debug_info.func_name).strip("_") or "kernel"
    x64, has_checks = jax.config.jax_enable_x64, pl.enable_debug_checks.value
    checks_bounds = not getattr(params["compiler_params"], "disable_bounds_checks", False)
    mesh = jax_private.mesh_around(context)

    def expand_call(op: Operation) -> Sequence[Value]:
        caller = current_block().source
        source = definition(jaxpr).called_from(caller)
        generator = RefView.whole(RefMemory("prng", MemoryKind.BUFFER, U32, (2,), source))
        barrier = RefView.whole(RefMemory("barrier", MemoryKind.SEMAPHORE, I64, (), source))
        common = Call(name, caller, mesh, is_on_tpu, has_checks, checks_bounds, generator, barrier)
        with refusing(caller, name, "this call"), cpu_context(), jax.enable_x64(x64), jax.disable_jit(False):
            call = (GridReader if has_grid else CoreMeshReader)(common, jaxpr, params, op).read()
        aliased = [len(call.size_types) + k for k in call.aliases]
        inputs = [x for k, x in enumerate(op.inputs) if k not in aliased] + [op.inputs[k] for k in aliased]
        scratch = [(x.memory.dtype, x.shape) for x in call.operands if x.is_output][len(op.types) :]
        types = [*op.types, *scratch]
        launch, given = write_call(call, op.chip, {*op.unused, *range(len(op.types), len(types))})
        results = dict(zip(given, emit(launch, inputs, [types[k] for k in given]), strict=True))
        return [results[k] if k in results else build.empty(*type_) for k, type_ in enumerate(op.types)]

    return custom_call(context, name, operands, expand_call, has_side_effect=has_prints(jaxpr))
