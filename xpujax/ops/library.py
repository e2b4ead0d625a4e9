"""`library_call`: a call into the vendor's library, described by its values and by what it costs."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from xpujax import jax_private
from xpujax.custom_calls import custom_call
from xpujax.frontend.excerpts import ArrayShape, lower_at
from xpujax.frontend.stages import Lowered
from xpujax.lowering.expand.registry import Operation
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Type, Value
from xpujax.lowering.ir.rewrite import emit
from xpujax.lowering.user_passes import function_names
from xpujax.ops.primitive import on_chip, over_batch
from xpujax.runtime.errors import CompileError
from xpujax.runtime.execute.executor import Executor
from xpujax.runtime.ir import dtypes, isa
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.source import error_text
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.options import current_options, options

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False, repr=False)
class _Routine:
    """A library call for one structure of arguments, as a function of flat arrays."""

    name: str
    reference: Function
    cost: Function  # of one element of the batch
    batch: int = 0  # the leading axes that `vmap` has given the operands

    def __repr__(self) -> str:
        return self.name

    def evaluate(self, *operands: Any) -> Any:
        return over_batch(self.reference)(*operands, batched=self.batch)


def library_call(reference: Function, cost: Function) -> Function:
    """A JAX function that is one launch on the chip, with the values of `reference` and the time of `cost`.

    `cost` takes the operands' shapes, and gives seconds or a Pallas `CostEstimate`.
    """
    if not callable(reference) or not callable(cost):
        raise TypeError("library_call takes two functions: a reference, and a cost of the operands' shapes")
    name = next(iter(function_names(reference)), "library_call")

    def call(*arguments: Any) -> Any:
        operands, tree = jax.tree.flatten(arguments)
        results = _bind(operands, _routine(name, reference, cost, tree))
        return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(reference, *arguments)), results)

    call.__name__ = name
    return call


def _bind(operands: Sequence[Any], routine: _Routine) -> Any:
    """A search pickles `call` with what it names, and a copy of the primitive would have no rules."""
    return library_call_p.bind(*operands, routine=routine)


@functools.lru_cache(256)
def _routine(name: str, reference: Function, cost: Function, tree: Any) -> _Routine:
    def flat(*operands: Any) -> list[Any]:
        return jax.tree.leaves(reference(*tree.unflatten(operands)))

    return _Routine(name, flat, lambda *shapes: cost(*tree.unflatten(shapes)))


def _abstract(*avals: Any, routine: _Routine) -> list[Any]:
    traced = jax.make_jaxpr(routine.evaluate)(*avals)
    if any(isinstance(x, jax.core.Tracer) for x in traced.consts) or traced.effects:
        raise TypeError(
            f"{routine.name}: a library call's reference has no effects, and closes over no tracer"
        )
    return list(traced.out_avals)


def _stated(routine: _Routine, inputs: Sequence[Type], moved_bytes: int) -> dict[str, Any]:
    """The fields of an `isa.LibraryRoutine` that hold the cost."""
    count = math.prod(inputs[0][1][: routine.batch]) if inputs else 1
    try:
        cost = routine.cost(*(ArrayShape(dtype, shape[routine.batch :]) for dtype, shape in inputs))
    except Exception as error:
        raise CompileError(f"the cost of {routine.name} failed: {error_text(error)}") from error
    fields = {"flops": "flops", "transcendentals": "transcendentals", "nbytes": "bytes_accessed"}
    is_estimate = all(hasattr(cost, field) for field in fields.values())
    figures = (
        {key: getattr(cost, field) for key, field in fields.items()} if is_estimate else {"seconds": cost}
    )
    figures = {key: x.item() if getattr(x, "shape", None) == () else x for key, x in figures.items()}
    if not all(isinstance(x, numbers.Real) and 0 <= float(x) < math.inf for x in figures.values()):
        raise CompileError(
            f"the cost of {routine.name} is {cost!r}; give seconds from 0 up, or a CostEstimate"
        )
    if is_estimate:
        return {"seconds": None} | {key: count * int(x) for key, x in figures.items()}
    return {"seconds": count * float(figures["seconds"]), "nbytes": moved_bytes}


def _runner(routine: _Routine, inputs: Sequence[Type], chip: Chip) -> Callable[..., list[Array]]:
    """The values come from the reference as the chip computes it. Nothing counts its time or its memory."""

    @functools.cache
    def executor() -> tuple[Executor, object]:
        with options(chip=chip, passes=(), disable_passes=(), matmul="exact", dump_to=None):
            keepalive = lower_at(routine.evaluate, inputs)
            return Executor(Lowered(keepalive.compiler_ir("stablehlo")).program), keepalive

    return lambda *arrays: executor()[0](arrays, current_options().threads)


def _lowering(context: Any, *operands: Any, routine: _Routine) -> list[Any]:
    def expand(op: Operation) -> Sequence[Value]:
        inputs = [x.type for x in op.inputs]
        sides = {"in": inputs, "out": op.types}
        params = tuple(
            isa.Buffer(f"{side}{k}", isa.Space.GLOBAL, dtype, math.prod(shape))
            for side, types in sides.items()
            for k, (dtype, shape) in enumerate(types)
        )
        stated = _stated(routine, inputs, sum(dtypes.chip_bytes(x.dtype, x.size) for x in params))
        library = isa.LibraryRoutine(routine.name, _runner(routine, inputs, op.chip), len(inputs), **stated)
        kernel = isa.Kernel(
            isa.Engine.CLUSTER, op.chip.clusters, op.chip.cores, params, (), (), library=library
        )
        return emit(ops.KernelCall(kernel, notes=(("tiling", "a library call"),)), op.inputs, op.types)

    return custom_call(context, routine.name, operands, expand)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, routine: _Routine) -> tuple[Any, Any]:
    """The derivative is the reference's, which is compiled and modelled as any other code."""
    changes = jax.jvp(routine.evaluate, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))[1]
    return library_call_p.bind(*primals, routine=routine), changes


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, routine: _Routine) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    fronted = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
    results = library_call_p.bind(*fronted, routine=_batched(routine))
    return results, [0] * len(results)


@functools.lru_cache(256)
def _batched(routine: _Routine) -> _Routine:
    return _Routine(routine.name, routine.reference, routine.cost, routine.batch + 1)


library_call_p = core.Primitive("library_call")
library_call_p.multiple_results = True
library_call_p.def_abstract_eval(_abstract)
library_call_p.def_impl(lambda *xs, routine: on_chip(routine.name, library_call_p.bind, routine=routine)(*xs))
ad.primitive_jvps[library_call_p] = _jvp
batching.primitive_batchers[library_call_p] = _batch
mlir.register_lowering(library_call_p, mlir.lower_fun(lambda *xs, routine: routine.evaluate(*xs)))
jax_private.register_xpu_lowering(library_call_p, _lowering)
