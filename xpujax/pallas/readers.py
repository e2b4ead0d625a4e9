"""Reads the parameters of a Pallas call, and compiles its functions into graphs."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.extend import core

from xpujax.lowering.expand.registry import RULES, Operation, Unsupported
from xpujax.lowering.importer import import_module
from xpujax.lowering.ir import build
from xpujax.lowering.ir.effects import MemoryKind
from xpujax.lowering.ir.graph import Graph, Node
from xpujax.lowering.ir.rewrite import region, with_sources
from xpujax.lowering.pipeline import passes_named
from xpujax.lowering.runner import PassSpec, run_on_graph
from xpujax.pallas.blocks import BlockAxis, CallOperand
from xpujax.pallas.grid import GridCall
from xpujax.pallas.retrace import (
    Call,
    GridStep,
    argument_names,
    definition,
    is_global,
    is_ref,
    is_semaphore,
    memory_space,
    refusal,
    scratch_view,
)
from xpujax.pallas.rules.copies import outlasting
from xpujax.pallas.views import RefView, words_of
from xpujax.runtime.ir.dtypes import I32
from xpujax.runtime.ir.source import Source

_OPTIMISE = passes_named("drop-invariants", "fold", "count-trips", "simplify", "cse", "dce", "fuse")
_AtAStep = Callable[[GridStep, Sequence[Any]], Sequence[Any]]  # it also gets the ids along all axes


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def has_prints(jaxpr: Any) -> bool:
    return any(eqn.primitive.name == "debug_print" for eqn in _equations(jaxpr))


def _address(eqn: Any) -> tuple[Any, Any]:
    """The device and the core that it sends to, as far as it names them."""
    match eqn.primitive.name:
        case "semaphore_signal":
            *_, device, core_index = eqn.params["args_tree"].unflatten(eqn.invars)
            return device, core_index
        case "dma_start":
            return eqn.params["tree"].unflatten(eqn.invars)[-1], None
    return None, None


def _is_remote(eqn: Any) -> bool:
    return any(part is not None for part in _address(eqn))


class _Reader(abc.ABC):
    grid: tuple[int | None, ...]
    axis_names: Sequence[Any] = ()
    vmapped: Sequence[int] = ()
    core_axis: int | None = None  # the one with a step for each core, if cores talk to each other

    def __init__(self, call: Call, jaxpr: Any, params: dict[str, Any], op: Operation) -> None:
        self.call, self.jaxpr, self.params, self.op = call, jaxpr, params, op
        self.source = definition(jaxpr).called_from(call.caller)
        self.operands: list[CallOperand] = []
        self.views: list[RefView] = []  # for each of the kernel's arguments
        if "mosaic_gpu" in type(params["compiler_params"]).__module__:
            raise Unsupported("it is written for Mosaic GPU")

    @abc.abstractmethod
    def read(self) -> GridCall: ...

    def _arguments(self, inputs: int, outputs: int) -> list[tuple[Any, str]]:
        """The type and the name of each."""
        counts = {"in": inputs, "out": outputs, "scratch": len(self.jaxpr.invars) - inputs - outputs}
        roles = [f"{role}{k}" for role, count in counts.items() for k in range(count)]
        return list(zip((x.aval for x in self.jaxpr.invars), argument_names(self.jaxpr, roles), strict=True))

    def _add_array(self, aval: Any, name: str, is_output: bool, is_writable: bool) -> None:
        view = RefView.of(aval, name, MemoryKind.ARRAY, self.source, not is_writable)
        self.operands.append(CallOperand(view.memory, view.memory.shape, (), None, self.source, is_output))
        self.views.append(view)

    def _add_one_block(self, aval: Any, name: str, is_output: bool = False) -> None:
        view = RefView.of(aval, name, MemoryKind.BUFFER, self.source)
        shape = view.memory.shape
        cuts = tuple(BlockAxis(n, max(n, 1)) for n in shape)
        self.operands.append(
            CallOperand(view.memory, shape, cuts, self._first_block(len(cuts)), self.source, is_output)
        )
        self.views.append(view)

    def _finish(
        self,
        scratch: Sequence[tuple[Any, str]],
        parallel: frozenset[int],
        aliases: dict[int, int],
        body: _AtAStep,
    ) -> GridCall:
        """Scratch in global memory is one more output."""
        own = [self.call.generator.memory, self.call.barrier.memory]
        for aval, name in scratch:
            if is_global(aval):
                self._add_array(aval, name, True, True)
            else:
                self.views.append(scratch_view(aval, name, self.source))
                own.insert(-2, self.views[-1].memory)
        return GridCall(
            *(self.call.name, self.source, self.grid, parallel),
            size_types=tuple(x.dtype for x in self.op.inputs[: self.grid.count(None)]),
            operands=tuple(self.operands),
            aliases=aliases,
            scratch=tuple(own),
            body=self._graph(body),
            chips=self.op["chips"],
            core_axis=self.core_axis,
        )

    def _own(self, by_axis: Sequence[Any]) -> list[Any]:
        """Without the axes that `vmap` added, which the kernel does not see."""
        return [x for k, x in enumerate(by_axis) if k not in self.vmapped]

    def _first_block(self, rank: int) -> Graph:
        types = [(I32, ())] * (2 * len(self.grid) + 1)
        return self._run(passes_named("fuse"), region(types, lambda *_: [build.full((), 0, I32)] * rank))

    def _run(self, passes: Sequence[PassSpec], graph: Graph) -> Graph:
        return run_on_graph(passes, graph, self.op.chip, matmul=self.op.attrs.get("mode", "exact"))

    def _graph(self, function: _AtAStep) -> Graph:
        """What `function` does at a step of the grid, through the compiler's own rules and fusion."""
        rank, axis, call = len(self.grid), self.core_axis, self.call
        if axis is not None and self.axis_names:
            call = dataclasses.replace(call, core_axis_name=self.axis_names[axis])

        def at_a_step(*numbers: Any) -> Sequence[Any]:
            ids, sizes, names = map(self._own, (numbers[:rank], numbers[rank:-1], self.axis_names))
            own_core = np.int32(0) if axis is None else numbers[axis]
            return function(
                GridStep(call, ids, sizes, names, numbers[-1], own_core, self.source), numbers[:rank]
            )

        numbers = [jax.ShapeDtypeStruct((), jnp.int32)] * (2 * rank + 1)
        lowered = jax.jit(at_a_step, keep_unused=True).trace(*numbers).lower(lowering_platforms=("xpu",))
        imported = import_module(lowered.compiler_ir("stablehlo"), RULES).graph
        graph = with_sources(self._run(passes_named("inline"), imported), self._source_of)
        graph = self._run(passes_named("matmul-modes", "expand"), graph)
        for node in graph.walk():
            if any(value.dtype.kind == "complex" for value in node.inputs):
                raise refusal(node.source, call.name, node.label, "a matrix unit has no complex numbers")
        return self._run(_OPTIMISE, graph)

    def _source_of(self, node: Node) -> Source:
        """JAX's traceback goes on into this compile. The kernel's call site replaces that part."""
        own = itertools.takewhile(lambda frame: frame.file != __file__, node.source.frames)
        return dataclasses.replace(node.source, frames=tuple(own)).called_from(self.call.caller)


class CoreMeshReader(_Reader):
    """For `pl.kernel` and `pl.core_map`. The cores are a grid of one parallel axis, with no blocks."""

    core_axis = 0

    def read(self) -> GridCall:
        meshes = self.params.get("meshes", ())
        if not meshes:
            raise Unsupported("its refs are not those of a jitted function; put jax.jit around it")
        if [type(mesh).__name__ for mesh in meshes] != ["TensorCoreMesh"]:
            raise Unsupported(f"it runs on a {type(meshes[-1]).__name__}, and the chip has only tensor cores")
        self.axis_names, self.grid = zip(*meshes[0].shape.items(), strict=True)
        inputs, outputs = len(self.op.inputs), len(self.op.types)
        arguments = self._arguments(inputs, outputs)
        aliases = {k: inputs + output for k, output in self.params["input_output_aliases"].items()}
        counts = {}  # of the semaphores that outlast the kernel, as operands
        for k, (aval, name) in enumerate(arguments[: inputs + outputs]):
            is_near = not is_ref(aval) or memory_space(aval) in ("vmem", "smem") or is_semaphore(aval)
            if is_semaphore(aval):
                counts[k], aval = name, jax.ShapeDtypeStruct(aval.shape, jnp.int32)
            if is_near and k not in aliases:
                self._add_one_block(aval, name, k >= inputs)
            else:
                self._add_array(aval, name, k >= inputs, k >= inputs or k in aliases)
        for k, output in aliases.items():
            if self.operands[output].index_map:
                self.views[k] = self.views[output]
        if counts and any(map(_is_remote, _equations(self.jaxpr))):
            raise Unsupported("a copy between chips has to be waited for in the kernel that starts it")

        def body(step: GridStep, _: Sequence[Any]) -> Sequence[Any]:
            pairs = zip(self.views, arguments, strict=True)
            views = [x if is_ref(aval) else x.load(()) for x, (aval, _) in pairs]
            with contextlib.ExitStack() as stack:
                for k in (k for k in counts if k not in aliases.values()):
                    views[k] = scratch_view(arguments[k][0], counts[k], self.source)
                    stack.enter_context(outlasting(views[k], self.views[k], is_given=k < inputs))
                return step.run(self.jaxpr, *views)

        call = self._finish(arguments[inputs + outputs :], frozenset([0]), aliases, body)
        read = {value for node in call.body.walk() for value in node.reads}
        # Cores that cannot tell each other apart write the same bits, which is no race. One stands for all.
        are_alike = call.body.params[0] not in read and not (aliases or has_prints(self.jaxpr))
        return dataclasses.replace(call, grid=(1,)) if are_alike else call


class GridReader(_Reader):
    """For `pl.pallas_call`."""

    def read(self) -> GridCall:
        mapping = self.params["grid_mapping"]
        if self.jaxpr.constvars:
            raise Unsupported("it closes over a ref; pass that as an argument")
        self.grid = tuple(int(n) if hasattr(n, "__index__") else None for n in mapping.grid)
        self.axis_names, self.vmapped = mapping.grid_names or (), mapping.vmapped_dims
        parallel, prefetched = self._parallel(), mapping.num_index_operands
        if any(map(self._names_a_core, _equations(self.jaxpr))):
            self.core_axis = min(parallel.difference(self.vmapped), default=None)
        first_output = prefetched + mapping.num_inputs
        arguments = self._arguments(first_output, mapping.num_outputs)
        aliases = {k: first_output + output for k, output in self.params["input_output_aliases"]}
        for aval, name in arguments[:prefetched]:
            self._add_one_block(aval, name)
        scalars, blocks = self.views.copy(), dict(enumerate(mapping.block_mappings, prefetched))
        for k, block in blocks.items():
            aval, name = arguments[k]
            if is_global(aval):
                self._add_array(block.array_aval, name, k >= first_output, k >= first_output or k in aliases)
            else:
                self._add_blocks(block, aval, name, scalars, k >= first_output)

        def body(step: GridStep, ids: Sequence[Any]) -> Sequence[Any]:
            views = self.views.copy()
            for k, block in blocks.items():
                if self.operands[k].index_map is None and not _is_whole(block):
                    views[k] = _in_place(views[k], block, step.run(block.index_map_jaxpr, *ids, *scalars))
            return step.run(self.jaxpr, *views)

        return self._finish(arguments[len(self.views) :], parallel, aliases, body)

    def _names_a_core(self, eqn: Any) -> bool:
        device, core_index = _address(eqn)
        named = jax.tree.leaves(list(device)) if isinstance(device, dict) else ()
        return core_index is not None or any(name in self.axis_names for name in named)

    def _parallel(self) -> frozenset[int]:
        """The axes that `vmap` added are parallel, and `dimension_semantics` speaks of the others."""
        own = self._own(range(len(self.grid)))
        given = getattr(self.params["compiler_params"], "dimension_semantics", None)
        kinds = [getattr(x, "value", x) for x in (["arbitrary"] * len(own) if given is None else given)]
        if len(kinds) != len(own) or not {*kinds} <= {"parallel", "core_parallel", "arbitrary"}:
            wanted = f'"parallel" or "arbitrary" for each of the {len(own)} axes of the grid'
            raise Unsupported(f"dimension_semantics takes {wanted}, not {kinds}")
        declared = (k for k, kind in zip(own, kinds, strict=True) if kind != "arbitrary")
        return frozenset([*declared, *self.vmapped])

    def _add_blocks(
        self, block: Any, aval: Any, name: str, scalars: Sequence[RefView], is_output: bool
    ) -> None:
        view, words = RefView.of(aval, name, MemoryKind.BUFFER, self.source), words_of(aval)
        cuts = (*map(_cut, block.block_shape), *(BlockAxis(n, n) for n in words))
        mapped, mode, copies = block.index_map_jaxpr, block.pipeline_mode, None
        if block.has_trivial_window():
            index_map, source = self._first_block(len(cuts)), self.source
        else:
            source = definition(mapped.jaxpr).called_from(self.call.caller)
            zeros = [np.int32(0)] * len(words)
            index_map = self._graph(lambda step, ids: [*step.run(mapped, *ids, *scalars), *zeros])
            copies = mode and int(np.broadcast_to(mode.buffer_count, 2)[int(is_output)])
        if copies is not None and copies < 1:
            raise Unsupported(f"{name} cannot have {copies} buffers")
        may_revisit = is_output and getattr(getattr(mode, "revisit", None), "value", None) == "any"
        is_state = not is_output and memory_space(aval) == "smem"
        shape, is_pipelined = (*block.array_aval.shape, *words), not (may_revisit or is_state)
        self.operands.append(
            CallOperand(
                view.memory,
                shape,
                cuts,
                index_map,
                source,
                is_output,
                copies,
                self.call.is_on_tpu and is_pipelined,
            )
        )
        self.views.append(view)


def _is_whole(block: Any) -> bool:
    return bool(block.has_trivial_window()) and not any(isinstance(x, pl.Squeezed) for x in block.block_shape)


def _in_place(array: RefView, block: Any, indices: Sequence[Any]) -> RefView:
    """A block of an array that is left in global memory, as under `vmap`, is a view of it."""
    parts = []
    for dimension, index in zip(block.block_shape, indices, strict=True):
        cut = _cut(dimension)
        start = index * cut.step - cut.before
        parts.append(start if isinstance(dimension, pl.Squeezed) else pl.Slice(start, cut.size))
    return array.indexed(parts)


def _cut(dimension: Any) -> BlockAxis:
    match dimension:
        case pl.Squeezed():
            return BlockAxis(1, 1)
        case pl.Blocked():
            return BlockAxis(dimension.block_size, max(dimension.block_size, 1))
        case pl.Element():
            return BlockAxis(dimension.block_size, 1, *dimension.padding)
    raise Unsupported(f"a block cannot have the dimension {dimension}")
