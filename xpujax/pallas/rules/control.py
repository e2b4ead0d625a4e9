"""The grid, calls, branches and loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from xpujax.lowering.expand.registry import Unsupported
from xpujax.pallas.retrace import GridStep, rule
from xpujax.pallas.views import RefView


@rule("program_id")
def _program_id(step: GridStep, *, axis: int) -> Any:
    return step.ids[axis]


@rule("num_programs")
def _num_programs(step: GridStep, *, axis: int) -> Any:
    return step.sizes[axis]


@rule("axis_index")
def _axis_index(step: GridStep, *, axis_name: Any) -> Any:
    if axis_name in step.axis_names:
        return step.ids[step.axis_names.index(axis_name)]
    if axis_name not in step.call.mesh:
        raise Unsupported(f"{axis_name!r} is no axis of the grid, or of a shard_map around the kernel")
    return step.position()[axis_name]


@rule("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
def _call(step: GridStep, *operands: Any, **params: Any) -> Any:
    return step.run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], *operands)


@rule("cond")
def _cond(step: GridStep, index: Any, *operands: Any, branches: Sequence[Any], **params: Any) -> Any:
    if platforms := params.get("branches_platforms"):
        for_tpu = [k for k, names in enumerate(platforms) if step.call.is_on_tpu and "tpu" in (names or ())]
        if not for_tpu and None not in platforms:
            raise Unsupported("lax.platform_dependent has no default for this chip")
        return step.run(branches[for_tpu[0] if for_tpu else platforms.index(None)], *operands)
    return lax.switch(index, [functools.partial(step.run, branch, *operands) for branch in branches])


@rule("platform_index")
def _platform_index(*_: Any, **__: Any) -> Any:
    return np.int32(0)


@rule("while")
def _while(step: GridStep, *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, **counts: int) -> Any:
    first, second = counts["cond_nconsts"], counts["cond_nconsts"] + counts["body_nconsts"]
    return lax.while_loop(
        lambda carried: step.run(cond_jaxpr, *operands[:first], *carried)[0],
        lambda carried: step.run(body_jaxpr, *operands[first:second], *carried),
        list(operands[second:]),
    )


@rule("scan")
def _scan(step: GridStep, *operands: Any, jaxpr: Any, length: int, reverse: bool, **params: Any) -> Any:
    """Never unrolled: that changes no value, and a matrix unit has no instructions to overlap."""
    if "ft_in" in params:
        consts, initial, sliced = map(list, params["ft_in"].update(operands).unpack())
    else:  # JAX 0.10
        first, second = params["num_consts"], params["num_consts"] + params["num_carry"]
        consts, initial, sliced = map(list, (operands[:first], operands[first:second], operands[second:]))
    if any(isinstance(x, RefView) for x in sliced):
        raise Unsupported("it scans over a ref; index the ref in its body")

    def body(carried: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = step.run(jaxpr, *consts, *carried, *slices)
        return results[: len(carried)], results[len(carried) :]

    final, stacked = lax.scan(body, initial, sliced, length, reverse)
    return [*final, *stacked]
