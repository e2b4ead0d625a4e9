"""`kps.call`: traces a kernel, and makes it a JAX primitive that the compiler turns into a launch."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from xpujax import jax_private
from xpujax.custom_calls import custom_call, print_effects
from xpujax.frontend.jitted import jit
from xpujax.kps.batching import batched
from xpujax.kps.lowering import element_type
from xpujax.kps.refs import Ref
from xpujax.kps.tracing import Trace, mistake
from xpujax.lowering.expand.registry import Operation
from xpujax.lowering.host import cpu_context
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Value
from xpujax.lowering.ir.rewrite import emit
from xpujax.runtime.errors import CompileError
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.isa import Buffer, Engine, Space
from xpujax.runtime.ir.isa_verify import check_capacity
from xpujax.runtime.ir.source import Frame, Source, caller_source
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.options import current_options

_UNITS = {"cores": Engine.CLUSTER, "matrix": Engine.MATRIX}


def call(
    kernel: Callable[..., None],
    out_shape: Any,
    *,
    clusters: int | None = None,
    cores: int | None = None,
    unit: str = "cores",
    name: str | None = None,
    input_output_aliases: Mapping[int, int] | None = None,
    scratch_shapes: Sequence[Any] = (),
) -> Callable[..., Any]:
    """A JAX function that runs `kernel(*inputs, *outputs, *scratch)` on every core, and gives the outputs.

    `out_shape` is anything with a shape and a dtype, or a tuple or list of such, and so are the
    `scratch_shapes`, which are in global memory. An output that an input aliases starts as that input.
    """
    engine = _UNITS.get(str(unit).strip().lower())
    if engine is None:
        raise mistake(f'unit is "cores" or "matrix", not {unit!r}')
    out_tree: Any = jax.tree.structure(out_shape)
    outputs, scratch = (
        _abstract_arrays(out_shape, "out_shape"),
        _abstract_arrays(scratch_shapes, "scratch_shapes"),
    )
    written = inspect.unwrap(kernel.func if isinstance(kernel, functools.partial) else kernel)
    title = re.sub(r"\W+", "_", name or getattr(written, "__name__", "")).strip("_") or "kernel"
    code = getattr(written, "__code__", None)
    source = Source((Frame(code.co_filename, code.co_firstlineno, title),)) if code else caller_source()

    def launch(*inputs: Any) -> Any:
        given = jax.tree.map(jax.typeof, inputs)
        aliases = _checked_aliases(
            input_output_aliases or {}, jax.tree.leaves(given), jax.tree.leaves(outputs)
        )
        tracer = _Tracer(kernel, title, source, engine, clusters, cores, given, outputs, scratch, aliases)
        traced = _Kernel(title, source, jax.tree.leaves((outputs, scratch)), aliases, tracer.trace)
        results = kps_call_p.bind(*jax.tree.leaves(inputs), kernel=traced)
        return out_tree.unflatten(results[: out_tree.num_leaves])

    launch.__name__ = title
    return jit(launch)  # type: ignore[no-any-return]


def _abstract_arrays(shapes: Any, argument: str) -> Sequence[Any]:
    """One pytree for each of the kernel's parameters."""
    if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in jax.tree.leaves(shapes)):
        raise mistake(f"{argument} takes arrays or jax.ShapeDtypeStructs, not {shapes!r}")
    arrays = jax.tree.map(lambda x: jax.core.ShapedArray(tuple(x.shape), element_type(x.dtype).numpy), shapes)
    return arrays if isinstance(arrays, tuple | list) else [arrays] * (arrays is not None)


def _checked_aliases(
    aliases: Mapping[int, int], inputs: Sequence[Any], outputs: Sequence[Any]
) -> dict[int, int]:
    if not isinstance(aliases, Mapping) or len(set(aliases.values())) < len(aliases):
        raise mistake(f"input_output_aliases maps inputs' positions to distinct outputs', unlike {aliases!r}")
    for given, updated in aliases.items():
        if given not in range(len(inputs)) or updated not in range(len(outputs)):
            counts = f"{len(inputs)} inputs and {len(outputs)} outputs"
            raise mistake(f"input_output_aliases has {given!r}: {updated!r}, but there are {counts}")
        old, new = (f"{x.dtype}{list(x.shape)}" for x in (inputs[given], outputs[updated]))
        if old != new:
            raise mistake(f"input {given} is {old}, so it cannot be output {updated}, which is {new}")
    return dict(aliases)


class _Kernel:
    """A kernel for one signature. It is built again for each chip, since it may ask for the chip's size."""

    def __init__(
        self,
        name: str,
        source: Source,
        results: Sequence[Any],
        aliases: Mapping[int, int],
        build: Callable[[Chip], ops.KernelCall],
    ) -> None:
        self.name, self.source, self.results, self.aliases = name, source, results, aliases
        self.on = functools.cache(build)
        self.prints = self.on(current_options().chip).has_effects

    def __repr__(self) -> str:
        return self.name


@dataclass
class _Tracer:
    function: Callable[..., object]
    name: str
    source: Source
    engine: Engine
    clusters: int | None
    cores: int | None
    # A pytree of abstract arrays for each of the function's parameters.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    scratch: Sequence[Any]
    aliases: Mapping[int, int]

    def __post_init__(self) -> None:
        self.arguments = (*self.inputs, *self.outputs, *self.scratch)
        self.input_count, self.output_count = (len(jax.tree.leaves(x)) for x in (self.inputs, self.outputs))
        self._x64 = jax.config.jax_enable_x64

    def _grid(self, chip: Chip) -> Iterator[int]:
        most = _size(chip, self.engine)
        for what, wanted, limit in zip(("clusters", "cores"), (self.clusters, self.cores), most, strict=True):
            if wanted is not None and wanted not in range(1, limit + 1):
                raise CompileError(
                    f"{self.source}: kernel {self.name} asks for {what}={wanted!r}, "
                    f"but {chip.name} allows 1 to {limit}"
                )
            yield limit if wanted is None else int(wanted)

    def _names(self) -> Iterator[str]:
        signature = inspect.signature(self.function)
        try:
            bound = signature.bind(*self.arguments).arguments
        except TypeError as error:
            counts = f"{self.input_count} inputs and {self.output_count} outputs"
            counts += f", and {len(self.scratch)} for scratch" * bool(self.scratch)
            raise CompileError(
                f"{self.source}: kernel {self.name}{signature} is given {counts}: {error}"
            ) from None
        for name, argument in bound.items():
            for path, _ in jax.tree.leaves_with_path(argument):
                yield re.sub(r"\W+", "_", name + jax.tree_util.keystr(path)).rstrip("_")

    def trace(self, chip: Chip) -> ops.KernelCall:
        trace, taken = Trace(self.name, self.source, chip, self.engine, *self._grid(chip)), set[str]()
        avals, tree = jax.tree.flatten(self.arguments)
        with cpu_context(), jax.enable_x64(self._x64):
            buffers = [
                Buffer(_unused(name, taken), Space.GLOBAL, element_type(aval.dtype), math.prod(aval.shape))
                for name, aval in zip(self._names(), avals, strict=True)
            ]
            params = tuple(buffer for k, buffer in enumerate(buffers) if k not in self.aliases)
            trace.inputs.update(buffers[: self.input_count])
            for given, updated in self.aliases.items():
                buffers[given] = buffers[self.input_count + updated]
            refs = [Ref.whole(buffer, aval.shape, trace) for buffer, aval in zip(buffers, avals, strict=True)]
            if trace.run(self.function, jax.tree.unflatten(tree, refs)) is not None:
                raise CompileError(
                    f"{self.source}: kernel {self.name} returns a value; it has to write its outputs"
                )
        named = {
            b: dataclasses.replace(b, name=_unused(_variable_name(b, trace), taken)) for b in trace.buffers
        }
        atomics = (x for x in isa.walk(trace.block) if isinstance(x, isa.Dma) and x.is_atomic)
        kernel = isa.Kernel(
            self.engine,
            trace.clusters,
            trace.cores,
            params,
            tuple(named.values()),
            isa.with_buffers(tuple(trace.block), named),
            stays_in_bounds=False,
            in_order=any(site.error is None for site in trace.sites)
            or any(x.target.buffer.space is Space.GLOBAL for x in atomics),
            scratch=tuple(buffers[self.input_count + self.output_count :]),
        )
        check_capacity(kernel, chip, self.name, list(trace.sources))
        return ops.KernelCall(
            kernel,
            tuple(trace.sources),
            updates=tuple(self.aliases.values()),
            sites=tuple(trace.sites),
            notes=(("tiling", "written by hand"),),
        )


def _size(chip: Chip, engine: Engine) -> tuple[int, int]:
    return (chip.matrix_units, 1) if engine is Engine.MATRIX else (chip.clusters, chip.cores)


def _variable_name(buffer: Buffer, trace: Trace) -> str:
    """The Python variable that holds the buffer, in the function that declared it."""
    variables = trace.unnamed[buffer].f_locals.items() if buffer in trace.unnamed else ()
    holders = ((name, x) for name, x in variables if isinstance(x, Ref) and x.buffer is buffer)
    return next((name for name, x in holders if x.size == buffer.size), buffer.name.partition(".")[0])


def _unused(name: str, taken: set[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    name = next(candidate for candidate in candidates if candidate not in taken)
    taken.add(name)
    return name


def _abstract(*_: Any, kernel: _Kernel) -> tuple[list[Any], Any]:
    return list(kernel.results), print_effects() if kernel.prints else frozenset()


def _lowering(context: Any, *operands: Any, kernel: _Kernel) -> list[Any]:
    def expand(op: Operation) -> Sequence[Value]:
        inputs = [x for k, x in enumerate(op.inputs) if k not in kernel.aliases]
        inputs += [op.inputs[k] for k in kernel.aliases]
        return emit(dataclasses.replace(kernel.on(op.chip)), inputs, op.types)

    return custom_call(context, kernel.name, operands, expand, has_side_effect=kernel.prints)


def _batch(inputs: Sequence[Any], axes: Sequence[int | None], *, kernel: _Kernel) -> tuple[Any, Any]:
    count = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
    is_mapped = [axis is not None for k, axis in enumerate(axes) if k not in kernel.aliases]

    def in_front(position: int) -> Any:
        x, axis = inputs[position], axes[position]
        if axis is not None:
            return jax.numpy.moveaxis(x, axis, 0)
        return jax.numpy.broadcast_to(x, (count, *jax.numpy.shape(x))) if position in kernel.aliases else x

    def build(chip: Chip) -> ops.KernelCall:
        one = kernel.on(chip)
        # What a kernel prints names the cluster that it believes itself to be on.
        clusters = one.kernel.clusters if kernel.prints else _size(chip, one.kernel.engine)[0]
        whole = batched(one.kernel, count, is_mapped + [True] * len(kernel.results), clusters)
        return dataclasses.replace(one, kernel=whole)

    results = [jax.core.ShapedArray((count, *x.shape), x.dtype) for x in kernel.results]
    mapped = _Kernel(kernel.name, kernel.source, results, kernel.aliases, build)
    return kps_call_p.bind(*map(in_front, range(len(inputs))), kernel=mapped), [0] * len(results)


def _jvp(*_: Any, kernel: _Kernel) -> Any:
    raise CompileError(
        f"{kernel.source}: kernel {kernel.name} has no derivative; give it one with jax.custom_vjp"
    )


kps_call_p = core.Primitive("kps_call")
kps_call_p.multiple_results = True
kps_call_p.def_effectful_abstract_eval(_abstract)
ad.primitive_jvps[kps_call_p] = _jvp
batching.primitive_batchers[kps_call_p] = _batch
jax_private.register_xpu_lowering(kps_call_p, _lowering)
