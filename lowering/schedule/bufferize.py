"""Gives each value a storage, and turns the graph into the steps of a program.

A value takes over the storage of one that dies where it is made, if it can. That one mechanism gives
in-place updates, loops that carry without copying, and donation.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from xpujax.lowering.emit.combiner import emit_combiner
from xpujax.lowering.emit.tile import copy_kernel
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.labels import pass_on
from xpujax.lowering.schedule.relocate import relocated
from xpujax.lowering.schedule.ties import ties
from xpujax.runtime.errors import VerifyError, unknown
from xpujax.runtime.ir.collective import Collective
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.program import (
    Branch,
    HostStep,
    Launch,
    Loop,
    Program,
    Repeat,
    Role,
    Start,
    Step,
    Steps,
    Storage,
    Tensor,
    Wait,
)
from xpujax.runtime.ir.source import Source
from xpujax.runtime.machine.chip import Chip

_Operands = tuple[tuple[Tensor, ...], tuple[Tensor, ...]]


def bufferize(
    graph: Graph,
    chip: Chip,
    name: str,
    donated: frozenset[int],
    sources: Sequence[Source],
    on_host: Collection[int] = (),
) -> Program:
    """`donated` and `on_host` are positions of parameters."""
    buffers = _ProgramState(chip)
    for param, source in zip(graph.params, sources, strict=True):
        buffers.storages[param] = _storage(Role.ARGUMENT, param, source)
    buffers.on_host.update(buffers.storages[graph.params[position]] for position in on_host)
    main = _Bufferizer(buffers, graph, [graph.params[k] for k in sorted(donated)], None)
    main.run()
    arguments, results = tuple(map(buffers.tensor, graph.params)), main.own_results()
    program = Program(name, chip, arguments, results, tuple(main.steps), donated, is_placed=False)
    final = {storage: dataclasses.replace(storage, on_host=True) for storage in buffers.on_host}
    for tensor in results:
        if tensor.storage.role is Role.TEMPORARY:
            storage = final.get(tensor.storage, tensor.storage)
            final[tensor.storage] = dataclasses.replace(storage, role=Role.RESULT, label=str(tensor))
    return relocated(program, final)


def _storage(role: Role, value: Value, source: Source, data: Array | None = None) -> Storage:
    return Storage(role, value.nbytes, repr(value), source, data, packing=value.dtype.packing)


class _ProgramState:
    """What all the graphs of one program share."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.storages: dict[Value, Storage] = {}
        self.on_host: set[Storage] = set()
        self.numbers = itertools.count()

    def name(self, label: str) -> str:
        return f"{label}_{next(self.numbers)}"

    def tensor(self, value: Value) -> Tensor:
        tensor = Tensor(self.storages[value], value.dtype, value.shape)
        pass_on([value], [tensor])
        return tensor


class _Bufferizer:
    """Handles one graph, which may overwrite the `writable` values and has to fill any `destinations`."""

    def __init__(
        self,
        buffers: _ProgramState,
        graph: Graph,
        writable: Collection[Value],
        destinations: Sequence[Storage] | None,
    ) -> None:
        self.buffers, self.graph, self.storages = buffers, graph, buffers.storages
        self.destinations = destinations
        self.steps: list[Step] = []
        self.now = 0
        self.last_use = {value: k for k, node in enumerate(graph.nodes) for value in node.reads}
        self.last_use |= dict.fromkeys(graph.results, len(graph.nodes))
        self.owned = set(writable)
        self.busy_until = {self.storages[value]: self.last_use.get(value, -1) for value in writable}
        # Where each value that ends up as a result should be; None if any storage can be handed over.
        self.goals: dict[Value, Storage | None] = dict(
            zip(graph.results, destinations or itertools.repeat(None), strict=False)
        )
        for node in reversed(graph.nodes):
            self.goals.update(
                (base, self.goals[x]) for x, base in ties(node) if x in self.goals and base not in self.goals
            )
        self.bound_for_host: set[Value] = set()
        for node in reversed(graph.nodes):
            is_offload = node.op == ops.TO_HOST
            self.bound_for_host.update(
                base for x, base in ties(node) if is_offload or x in self.bound_for_host
            )
        self.donations: dict[int, list[Storage]] = collections.defaultdict(list)
        for value in writable if destinations is None else ():
            self.donations[value.nbytes].append(self.storages[value])

    def run(self) -> Steps:
        for position, node in enumerate(self.graph.nodes):
            self.now = position
            self._add_steps(node)
        if self.destinations is not None:
            self._move_results(self.destinations)
        return tuple(self.steps)

    # Storage

    def _dies_here(self, value: Value) -> bool:
        return (
            value in self.owned
            and self.last_use[value] == self.now
            and self.busy_until[self.storages[value]] <= self.now
        )

    def _assign(self, value: Value, storage: Storage) -> None:
        self.storages[value] = storage
        self.owned.add(value)
        self.busy_until[storage] = max(self.last_use.get(value, 0), self.now + 1)

    def _suits(self, storage: Storage, value: Value) -> bool:
        """Whether a storage that held something else is of the right kind."""
        is_for_host = value in self.bound_for_host or value.op == ops.TO_HOST
        return storage.packing == value.dtype.packing and (storage in self.buffers.on_host) == is_for_host

    def _allocate(self, value: Value, source: Source, reusable: Sequence[Value] = ()) -> None:
        """`reusable` are the inputs that `value` may be written over."""
        dying = [
            self.storages[x] for x in reusable if self._dies_here(x) and self._suits(self.storages[x], value)
        ]
        wanted: Iterable[Storage] = ()
        if goal := self.goals.get(value):
            wanted = [goal]
        elif value in self.goals:  # a result of the program, which may take any donated argument
            idle = (s for s in self.donations[value.nbytes] if self.busy_until[s] < self.now)
            wanted = itertools.chain(
                (s for s in dying if s.role is Role.ARGUMENT), (s for s in idle if self._suits(s, value))
            )
        usable = (s for s in wanted if s in dying or self.busy_until.get(s, -1) < self.now)
        spare = (s for s in dying if s.role is Role.TEMPORARY and s not in (self.destinations or ()))
        storage = next(usable, None) or next(spare, None) or _storage(Role.TEMPORARY, value, source)
        if value in self.goals and storage in self.donations[value.nbytes]:
            self.donations[value.nbytes].remove(storage)
        self._assign(value, storage)

    def _copy(self, value: Value, origin: Storage, target: Storage, source: Source) -> None:
        if value.size:
            operands = Tensor(origin, value.dtype, value.shape), Tensor(target, value.dtype, value.shape)
            name, kernel = self.buffers.name("copy"), copy_kernel(value, self.buffers.chip)
            why = "fusion", "the original is still needed, or is not ours to overwrite"
            self.steps.append(Launch(name, kernel, operands, (source,), notes=(why,), fills=(1,)))

    def _tie(self, node: Node) -> None:
        """Each tied output takes over the storage of its base if that dies here, or starts as a copy."""
        tied = ties(node)
        reads = collections.Counter(node.reads) if tied else {}
        for output, base in tied:
            if self._dies_here(base) and reads[base] == 1:
                self._assign(output, self.storages[base])
            else:
                self._allocate(output, node.source)
                if not isinstance(base.op, ops.Empty):
                    self._copy(base, self.storages[base], self.storages[output], node.source)

    def _move(self, node: Node, on_host: bool) -> None:
        """A value that is made only to be offloaded is made on the host. Any other move is a copy."""
        hosted = self.buffers.on_host
        for output, base in ties(node):
            origin = self.storages[base]
            can_be_moved = on_host and origin.role is Role.TEMPORARY
            if self._dies_here(base) and ((origin in hosted) == on_host or can_be_moved):
                self._assign(output, origin)
            else:
                self._allocate(output, node.source)
                self._copy(base, origin, self.storages[output], node.source)
            hosted.update([self.storages[output]] if on_host else [])
        self._allocate_outputs(node)  # for the labels of its tensors

    def _move_results(self, destinations: Sequence[Storage]) -> None:
        """Copies results to their destinations as a parallel move: one that is in the way is saved first."""
        moves, taken = [], set(destinations)
        for value, target in zip(self.graph.results, destinations, strict=True):
            origin, source = self.storages[value], target.source
            if origin is not target:
                if origin in taken:
                    aside = _storage(Role.TEMPORARY, value, source)
                    self._copy(value, origin, aside, source)
                    origin = aside
                moves.append((value, origin, target, source))
        for move in moves:
            self._copy(*move)

    def own_results(self) -> tuple[Tensor, ...]:
        """The program's results, each in a storage of its own."""
        results, given = [], set()
        for value in self.graph.results:
            storage = self.storages[value]
            if value not in self.owned or storage in given:
                origin, storage = storage, _storage(Role.TEMPORARY, value, storage.source)
                self._copy(value, origin, storage, storage.source)
                if value.op == ops.TO_HOST:
                    self.buffers.on_host.add(storage)
            given.add(storage)
            results.append(Tensor(storage, value.dtype, value.shape))
        return tuple(results)

    # Steps

    def _allocate_outputs(self, node: Node, may_share: Sequence[tuple[int, int]] = ()) -> _Operands:
        """Allocates the outputs that have no storage yet. Returns the node's input and output tensors."""
        for k, output in enumerate(node.outputs):
            if output not in self.storages:
                reusable = (node.inputs[i] for i, j in may_share if j == k)
                self._allocate(output, node.source, [x for x in reusable if node.inputs.count(x) == 1])
        return tuple(map(self.buffers.tensor, node.inputs)), tuple(map(self.buffers.tensor, node.outputs))

    def _add_steps(self, node: Node) -> None:
        op, source = node.op, node.source
        match op:
            case ops.Constant():
                self.storages[node.output] = _storage(Role.CONSTANT, node.output, source, op.data)
            case ops.ChipConstant():
                value, table = node.output, np.array(op.values, node.output.dtype.numpy)
                self.storages[value] = Storage(
                    Role.CONSTANT, value.nbytes, repr(value), source, table, by_chip=True
                )
            case ops.Empty():
                self._allocate_outputs(node)
            case ops.Offload():
                self._move(node, op.on_host)
            case ops.KernelCall():
                self.steps.append(self._launch(node, op))
            case ops.HostCall():
                inputs, outputs = self._allocate_outputs(node)
                self.steps.append(HostStep(op.name, op.function, inputs, outputs, source, op.fallback))
            case ops.Collective():
                self.steps += self._collective(node, op)
            case ops.Case():
                self.steps.append(self._branch(node, op.expected))
            case ops.While():
                self.steps.append(self._loop(node, op))
            case _ if not isinstance(op, ops.Final):
                raise VerifyError(f"{type(op).__name__} cannot become a step")
            case _:
                raise unknown(op)

    def _launch(self, node: Node, call: ops.KernelCall) -> Launch:
        self._tie(node)
        inputs, outputs = self._allocate_outputs(node, call.may_share)
        given, source = inputs[: len(inputs) - len(call.updates)], node.source
        fills = tuple(len(given) + k for k in range(len(outputs)) if k not in call.updates)
        name, sources = self.buffers.name(node.label), call.sources or (source,)
        if source.name_stack and not any(x.name_stack for x in sources):  # written by hand
            sources = tuple(dataclasses.replace(x, name_stack=source.name_stack) for x in sources)
        if source.rewrite:  # the kernel as a whole stands for what it replaces
            sources = (source, *sources[1:])
        pairs = tuple((i, len(given) + j) for i, j in call.may_share)
        return Launch(name, call.kernel, given + outputs, sources, call.sites, call.notes, fills, pairs)

    def _collective(self, node: Node, op: ops.Collective) -> Steps:
        inputs, outputs = self._allocate_outputs(node, op.may_share)
        reduced = zip(op.combine, node.inputs, strict=False)
        kernels = tuple(emit_combiner(combine, x.size, self.buffers.chip) for combine, x in reduced)
        collective = Collective(self.buffers.name(op.route.kind), op.route, op.cuts, kernels, node.source)
        return Start(collective, inputs, outputs), Wait(collective, inputs, outputs)

    def _branch(self, node: Node, expected: int | None) -> Branch:
        """An output takes over a value that dies at the branch, which the arms may then overwrite."""
        donated = {base: x for x, base in ties(node) if self._dies_here(base) and base not in node.inputs}
        for base, output in donated.items():
            self._assign(output, self.storages[base])
        (index,), outputs = self._allocate_outputs(node)
        results = [tensor.storage for tensor in outputs]
        arms = tuple(_Bufferizer(self.buffers, arm, donated, results).run() for arm in node.op.regions)
        return Branch(index, arms, node.source, expected)

    def _loop(self, node: Node, op: ops.While) -> Repeat | Loop:
        self._tie(node)
        outputs, (test, body) = self._allocate_outputs(node)[1], node.op.regions
        carried = [tensor.storage for tensor in outputs]
        for region in (test, body):
            self.storages.update(zip(region.params, carried, strict=True))
        checks = _Bufferizer(self.buffers, test, (), None).run() if op.trips is None else ()
        steps = _Bufferizer(self.buffers, body, body.params, carried).run()
        if op.trips is not None:
            return Repeat(op.trips, steps, outputs, node.source)
        return Loop(checks, self.buffers.tensor(test.results[0]), steps, outputs, node.source, op.expected)
