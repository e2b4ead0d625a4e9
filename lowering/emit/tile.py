"""Turns each fused group, and each irregular op, into a call of a tiled kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from xpujax.lowering.emit.attention import emit_attention
from xpujax.lowering.emit.cluster import emit_cluster
from xpujax.lowering.emit.cluster_body import reads_before_writes
from xpujax.lowering.emit.levels import Levels
from xpujax.lowering.emit.matrix import emit_matrix, summed_parts
from xpujax.lowering.emit.sort import emit_sort
from xpujax.lowering.emit.spans import Spans
from xpujax.lowering.emit.top_k import call_top_k
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import emit, rewrite
from xpujax.runtime.errors import VerifyError, unknown
from xpujax.runtime.ir.dtypes import DType
from xpujax.runtime.ir.expr import Expr, axis, postorder
from xpujax.runtime.ir.expr import node as expr_node
from xpujax.runtime.ir.isa import Buffer, Kernel, Space
from xpujax.runtime.ir.isa_verify import check_capacity
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip


def tile(graph: Graph, chip: Chip) -> Graph:
    def to_kernel(node: Node) -> Sequence[Value] | None:
        op = node.op
        match op:
            case ops.Barrier():
                return node.inputs
            case ops.Fusion():
                return _fusion(op, node.inputs, node, chip)
            case ops.Attention():
                kernel, reason = emit_attention(op, kernel_params(node.inputs, node.outputs), chip)
                call = ops.KernelCall(kernel, op.sources, notes=(("tiling", reason),))
            case ops.TopK():
                return call_top_k(node, op, chip)
            case ops.Sort():
                return _sort(node, op, chip)
            case ops.KernelCall():
                call = op
            case _ if isinstance(op, ops.Final):
                return None
            case _ if isinstance(op, ops.Hlo | ops.Regular | ops.Effect):
                raise VerifyError(f"{type(op).__name__} cannot be tiled")
            case _:
                raise unknown(op)
        check_capacity(call.kernel, chip, node.label, call.sources)
        return emit(call, node.inputs, node.types)

    return rewrite(graph, to_kernel)


def _fusion(fusion: ops.Fusion, inputs: Sequence[Value], node: Node, chip: Chip) -> Sequence[Value]:
    updates = tuple(k for k, write in enumerate(fusion.writes) if write.partial)
    operands, bases = inputs[: len(inputs) - len(updates)], inputs[len(inputs) - len(updates) :]
    params = kernel_params(operands, node.outputs)
    kernel, reason, may_share = _emit(fusion, params, chip)
    check_capacity(kernel, chip, node.label, fusion.sources)
    call = functools.partial(
        ops.KernelCall, kernel, fusion.sources, notes=(*fusion.notes, ("tiling", reason))
    )
    if not _is_product(fusion) or (adding := summed_parts(fusion, params, chip)) is None:
        return emit(call(updates, may_share), inputs, node.types)
    totals = emit(call(), operands, [(kernel.params[-1].dtype, (kernel.params[-1].size,))])
    adding = dataclasses.replace(adding, sources=fusion.sources)
    return _fusion(adding, (*operands, *totals, *bases), node, chip)


def _is_product(fusion: ops.Fusion) -> bool:
    return any(fold.kind == "dot" for fold in fusion.folds)


def _sort(node: Node, sort: ops.Sort, chip: Chip) -> Sequence[Value]:
    values = node.inputs
    kernels = emit_sort(sort.before, values[0].shape[-1], kernel_params(values, values), chip)
    for number, kernel in enumerate(kernels):
        check_capacity(kernel, chip, node.label, (node.source,))
        why = "merges pairs of sorted runs" if number else "sorts runs that fit in local memory"
        values = emit(ops.KernelCall(kernel, (node.source,), notes=(("tiling", why),)), values, node.types)
    return values


def kernel_params(inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Buffer, ...]:
    sides = (("in", inputs), ("out", outputs))
    return tuple([_param(side, k, x.dtype, x.size) for side, values in sides for k, x in enumerate(values)])


@functools.lru_cache(1024)
def _param(side: str, position: int, dtype: DType, size: int) -> Buffer:
    return Buffer(f"{side}{position}", Space.GLOBAL, dtype, size)


def copy_kernel(value: Value, chip: Chip) -> Kernel:
    offset = axis(0, value.size)
    write = ops.Write(offset, expr_node("load", value.dtype, (offset,), 0))
    fusion = ops.Fusion((value.size,) * (value.size > 1), (), (), (write,))
    return _emit(fusion, kernel_params([value], [value]), chip)[0]


@functools.lru_cache(1024)
def _emit(
    fusion: ops.Fusion, params: tuple[Buffer, ...], chip: Chip
) -> tuple[Kernel, str, tuple[tuple[int, int], ...]]:
    is_dot = _is_product(fusion)
    kernel, reason = (emit_matrix if is_dot else emit_cluster)(fusion, params, chip)
    return kernel, reason, _shareable(fusion, params)


def _read_later(fusion: ops.Fusion) -> list[Expr] | None:
    """What may be read after the `map` that makes the outputs. None if there is no one such `map`."""
    if _is_product(fusion) or not fusion.inner:
        return postorder(x for fold in fusion.folds for x in fold.values + fold.init)
    levels = Levels(Spans(fusion))
    last = levels.count - 1
    if fusion.serial or any(map(levels.writes, range(last))) or any(x.kind != "reduce" for x in fusion.folds):
        return None
    of_rows = postorder(fusion.writes[k].value for k in levels.row_writes)
    if reads_before_writes(fusion, levels):
        return of_rows
    folded = [x for k in levels.folds(last) for x in fusion.folds[k].values + fusion.folds[k].init]
    return of_rows + postorder(folded, {fusion.writes[k].value for k in levels.writes(last)})


def _shareable(fusion: ops.Fusion, params: Sequence[Buffer]) -> tuple[tuple[int, int], ...]:
    """The inputs that are read only at the very elements that an output is written to, by one `map`."""
    loads = find(fusion.roots, "load")
    outputs = params[len(params) - len(fusion.writes) :]
    if any(write.value.op == "load" for write in fusion.writes) or (later := _read_later(fusion)) is None:
        return ()
    return tuple(
        (load.position, k)
        for load in loads
        if sum(other.position == load.position for other in loads) == 1 and load not in later
        for k, (write, output) in enumerate(zip(fusion.writes, outputs, strict=True))
        if write.offset is load.args[0]
        and not write.partial
        and (output.size, output.nbytes) == (params[load.position].size, params[load.position].nbytes)
    )
