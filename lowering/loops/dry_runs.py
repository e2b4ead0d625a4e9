"""Lets an estimate count what a hand-written kernel does, where typical values of its operands can be had.

Those that decide its path are mostly small tables, made from constants or from a router's choices. The ops
that make them are compiled as a program of their own, and run, when an estimate first asks.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value, depth_first
from xpujax.lowering.ir.rewrite import building, emit, rewrite, rewrite_each
from xpujax.lowering.passes.cse import cse
from xpujax.lowering.passes.fold import fold
from xpujax.lowering.passes.to_kernels import TO_KERNELS
from xpujax.lowering.runner import run_on_graph
from xpujax.lowering.schedule.bufferize import bufferize
from xpujax.lowering.schedule.place import place
from xpujax.runtime.cost.probes import needs_probes
from xpujax.runtime.execute.dry_run import dry_run, skeleton
from xpujax.runtime.execute.executor import Executor
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.assumptions import EVEN_CHOICES
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.machine.chip import Chip

_MOST_ELEMENTS = 1 << 24  # of a value that is worked out for an estimate
_Call = Node[ops.KernelCall]


def note_dry_runs(graph: Graph, closures: Mapping[int, Callable[[], Array]], chip: Chip) -> Graph:
    """`closures` gives the values of some of the graph's parameters."""
    calls = [x for x in graph.find(ops.KernelCall) if not (x.op.kernel.stays_in_bounds or x.op.kernel.peers)]
    runs = _DryRuns(calls, {graph.params[k]: read for k, read in closures.items()}, chip)

    def noted(node: _Call) -> Sequence[Value] | None:
        if node.op not in runs.calls:
            return None
        kernel = dataclasses.replace(node.op.kernel, dry_run=functools.partial(runs.of, node.op))
        return emit(dataclasses.replace(node.op, kernel=kernel), node.inputs, node.types)

    return rewrite_each(graph, ops.KernelCall, noted) if calls else graph


def _is_choice(value: Value) -> bool:
    return bool(value.node and isinstance(value.op, ops.TopK) and value is value.node.outputs[-1])


def _operands(call: _Call) -> dict[isa.Buffer, Value]:
    """What the kernel's parameters hold as it starts. An output is there too, and can never be had."""
    params, inputs = call.op.kernel.params, len(call.inputs) - len(call.op.updates)
    updated = {params[inputs + k]: x for k, x in zip(call.op.updates, call.inputs[inputs:], strict=True)}
    return dict(zip(params, (*call.inputs[:inputs], *call.outputs), strict=True)) | updated


class _DryRuns:
    def __init__(
        self, calls: Sequence[_Call], closures: Mapping[Value, Callable[[], Array]], chip: Chip
    ) -> None:
        self.calls, self.closures, self.chip = {call.op: call for call in calls}, closures, chip

    def of(self, op: ops.KernelCall) -> isa.DryRun | None:
        return self._all.get(op)

    @functools.cached_property
    def _all(self) -> dict[ops.KernelCall, isa.DryRun]:
        plans = {}
        for op, call in self.calls.items():
            if needs_probes(op.kernel, self.chip):
                kernel, operands = skeleton(op.kernel, self.chip), _operands(call)
                wanted = {param: operands[param] for param in kernel.params[:-1]}
                if (made_of := self._made_of([*wanted.values()])) is not None:
                    plans[op] = kernel, wanted, EVEN_CHOICES * any(map(_is_choice, made_of))
        values = self._evaluate(
            [*dict.fromkeys(x for _, wanted, _ in plans.values() for x in wanted.values())]
        )
        found = {}
        for op, (kernel, wanted, assumption) in plans.items():
            if counted := dry_run(kernel, {param: values[x] for param, x in wanted.items()}, self.chip):
                found[op] = isa.DryRun(counted, assumption)
        return found

    def _is_given(self, value: Value) -> bool:
        is_assumed = isinstance(value.op, ops.Barrier) and value.op.typical is not None
        return is_assumed or value in self.closures or _is_choice(value)

    def _made_of(self, values: Sequence[Value]) -> list[Value] | None:
        """They and all that they need, in order; or None if they need data."""

        def can_be_made(value: Value) -> bool:
            if value.size > _MOST_ELEMENTS or not (value.node or self._is_given(value)):
                return False
            is_ragged = isinstance(value.op, ops.Collective) and any(cut.is_ragged for cut in value.op.cuts)
            is_foreign = isinstance(value.op, ops.HostCall | ops.KernelCall | ops.Offload)
            return not (is_ragged or is_foreign or (value.op and value.op.has_effects))

        def needs(value: Value | None) -> Sequence[Value]:
            if value is None:
                return values
            return value.node.reads if value.node and can_be_made(value) and not self._is_given(value) else ()

        order = [x for x in depth_first(None, needs) if x]
        return order if all(map(can_be_made, order)) else None

    def _evaluate(self, values: Sequence[Value]) -> dict[Value, Array]:
        if not values:
            return {}
        order = self._made_of(values) or []
        with building() as block:
            given = {x: self._typical(x) for x in order if self._is_given(x)}
        nodes = (*block.nodes, *dict.fromkeys(x.node for x in order if x.node and x not in given))
        graph = cse(fold(rewrite(Graph((), nodes, tuple(values)), _on_one_chip, given)))
        program = place(
            bufferize(run_on_graph(TO_KERNELS, graph, self.chip), self.chip, "typical", frozenset(), ())
        )
        return dict(zip(values, Executor(program)([], 1), strict=True))

    def _typical(self, value: Value) -> Value:
        if value.node and _is_choice(value):
            turn = ops.own_offset(value.shape) % value.node.inputs[0].shape[-1]
            return build.generate(value.shape, turn.to(value.dtype))
        data = value.op.typical if isinstance(value.op, ops.Barrier) else self.closures[value]()
        assert data is not None
        return emit(ops.Constant(data.copy()), (), [value.type])[0]


def _on_one_chip(node: Node) -> Sequence[Value] | None:
    """The first chip stands for all, so what it gets from each of the others is what it would give itself."""
    op = node.op
    if isinstance(op, ops.ChipConstant):
        return [build.full(node.output.shape, op.values[0], node.output.dtype)]
    if not isinstance(op, ops.Collective):
        return None
    members, results = max(map(len, op.route.groups)), []
    for k, (x, result, cut) in enumerate(zip(node.inputs, node.outputs, op.cuts, strict=True)):
        piece = [n // members if d == cut.split else n for d, n in enumerate(x.shape)]
        own = build.view(
            x, result.shape, [at % n for at, n in zip(ops.axes(result.shape), piece, strict=True)]
        )
        is_sum = bool(op.combine) and op.combine[k].op == "add"
        results.append(build.elementwise(lambda each: each * members, own) if is_sum else own)
    return results
