"""Runs one program on several chips. They take turns on one thread, so a deadlock is found and reported."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from xpujax.runtime.errors import SanitizerError, XpuError
from xpujax.runtime.execute import memory
from xpujax.runtime.execute.executor import Executor, Observer, Run
from xpujax.runtime.execute.meeting import Meeting
from xpujax.runtime.ir.collective import Collective, Cut, Route
from xpujax.runtime.ir.dtypes import F32, Array, DType, chip_bytes
from xpujax.runtime.ir.isa import Kernel
from xpujax.runtime.ir.program import Launch, Program, Role, Storage, Tensor, Wait, walk
from xpujax.runtime.native.host import Host

# Runs a reduction's program on its arguments.
Reducer = Callable[[Executor, Sequence[Array]], object]


class Exchange:
    """Carries out a program's collectives. Chips are indexed by their partition here, not by their number."""

    def __init__(self, program: Program, target: Host) -> None:
        self.chips = program.chips
        self.partitions = {chip: k for k, chip in enumerate(self.chips)}
        waits = [step for step in walk(program.steps) if isinstance(step, Wait)]
        self.parties = {route: self._parties(route) for route in {wait.collective.route for wait in waits}}
        self.reductions = {
            (wait.collective, members): Executor(_reduction(program, wait, members), target)
            for wait in waits
            if wait.collective.combiners
            for members in {len(group) for group in wait.collective.route.groups}
        }

    def _parties(self, route: Route) -> list[tuple[int, ...]]:
        """For each chip, all that it has to meet, itself included: its group, or its chain of pairs."""
        parties: list[tuple[int, ...]] = [(k,) for k in range(len(self.chips))]
        for group in route.groups:
            party = tuple(dict.fromkeys(k for chip in group for k in parties[self.partitions[chip]]))
            for k in party:
                parties[k] = party
        return parties

    def run(
        self, runs: Sequence[Run], observers: Sequence[Sequence[Observer]], reduce: Reducer, sanitize: bool
    ) -> None:
        ready = collections.deque(range(len(runs)))
        waiting: dict[int, Wait | Launch] = {}
        arrivals: collections.Counter[tuple[Wait | Launch, int]] = collections.Counter()
        meetings: dict[tuple[Launch, int], Meeting] = {}  # the chips' first launches meet, then their second

        def release(party: Sequence[int]) -> None:
            ready.extend(sorted(party))
            for member in party:
                del waiting[member]

        while ready:
            k = ready.popleft()
            with self._naming([k]):
                step = runs[k].advance(observers[k])
            if isinstance(step, Launch):
                waiting[k], key = step, (step, arrivals[step, k])
                arrivals[step, k] += 1
                meetings[key] = meetings.get(key) or Meeting(step, sanitize, self._naming)
                meetings[key].enter(k, runs[k])
            elif step:
                waiting[k], party = step, self.parties[step.collective.route][k]
                arrivals[step, party[0]] += 1
                if arrivals[step, party[0]] == len(party):
                    del arrivals[step, party[0]]
                    with self._naming(party):
                        self._exchange(step, party, runs, reduce)
                    release(party)
            for key in [] if ready else list(meetings):
                release(meetings[key].advance())
                if meetings[key].is_over:
                    meetings.pop(key).close()
        if waiting:
            raise self._deadlock(waiting, [*meetings.values()])
        for meeting in meetings.values():
            meeting.close()

    @contextlib.contextmanager
    def _naming(self, party: Sequence[int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            where = f"chip{'s' * (len(party) > 1)} {', '.join(str(self.chips[k]) for k in party)}"
            if len(self.chips) > 1 and isinstance(error, XpuError):
                error.args = (f"{where}: {error}",)
            elif len(self.chips) > 1:
                error.add_note(f"This happened on {where}.")
            raise

    def _deadlock(self, waiting: dict[int, Wait | Launch], meetings: Sequence[Meeting]) -> SanitizerError:
        def state(k: int) -> str:
            match waiting.get(k):
                case Wait(source=source, collective=Collective(route=route)):
                    return f"  chip {self.chips[k]} waits at {source}: {route.kind} {route}"
                case Launch(name=name, source=source):
                    return f"  chip {self.chips[k]} waits in kernel {name} at {source}"
            return f"  chip {self.chips[k]} has finished"

        for meeting in meetings:
            if meeting.is_stuck:
                return meeting.deadlock(state)
        first, wait = min(waiting.items())
        assert isinstance(wait, Wait)
        absent = next(k for k in self.parties[wait.collective.route][first] if waiting.get(k) is not wait)
        return SanitizerError(
            "chips wait for each other at different collectives, which would hang real ones\n"
            f"{state(first)}\n{state(absent)}\n"
            "Every chip of a group must reach the same collectives in the same order. Look for a branch or "
            "a loop whose condition differs between them."
        )

    def _exchange(self, wait: Wait, party: Sequence[int], runs: Sequence[Run], reduce: Reducer) -> None:
        collective = wait.collective
        sent = [[runs[k].view(tensor) for k in party] for tensor in wait.inputs]
        received = [[runs[k].view(tensor) for k in party] for tensor in wait.outputs]
        if collective.combiners:
            self._reduce(collective, sent, received, reduce)
        elif collective.route.kind in ("permute", "broadcast"):
            senders = self._senders(collective.route, party)
            for inputs, outputs in zip(sent, received, strict=True):
                for output, sender in zip(outputs, senders, strict=True):
                    output[...] = 0 if sender is None else inputs[sender]
        else:
            for position, cut in enumerate(collective.cuts):
                if cut.is_ragged:
                    self._send_rows(wait, party, sent[position], sent[position + 1], received[position])
                else:
                    _concatenate(cut, sent[position], received[position])

    def _send_rows(
        self, wait: Wait, party: Sequence[int], inputs: list[Array], tables: list[Array], outputs: list[Array]
    ) -> None:
        for output in outputs:
            output[...] = 0
        for k, rows, table in zip(party, inputs, tables, strict=True):
            for piece, (origin, length, target) in enumerate(table.tolist()):
                output = outputs[piece * len(party) // len(table)]
                if length and not (
                    length > 0 and 0 <= origin <= len(rows) - length and 0 <= target <= len(output) - length
                ):
                    raise SanitizerError(
                        f"{wait.source}: ragged_all_to_all goes out of bounds: chip {self.chips[k]} sends "
                        f"{length} rows from row {origin} of {len(rows)} to row {target} of {len(output)}"
                    )
                output[target : target + length] = rows[origin : origin + length]

    def _senders(self, route: Route, party: Sequence[int]) -> list[int | None]:
        """For each member of the party, the member that sends to it."""
        places = {self.chips[k]: place for place, k in enumerate(party)}
        skipped = route.kind == "permute"
        senders = {
            chip: places[group[0]] for group in route.groups if group[0] in places for chip in group[skipped:]
        }
        return [senders.get(chip) for chip in places]

    def _reduce(
        self, collective: Collective, sent: list[list[Array]], received: list[list[Array]], reduce: Reducer
    ) -> None:
        members, is_scattered = len(sent[0]), collective.route.kind == "reduce_scatter"
        totals = [inputs[0] for inputs in sent]
        if members > 1:
            totals = [memory.empty_like(x) for x in totals] if is_scattered else [x[0] for x in received]
            pairs = zip(collective.combiners, totals, strict=True)
            wide = [
                memory.typed(memory.allocate(4 * x.size), F32, x.shape) for c, x in pairs if c.conversions
            ]
            operands = [x for inputs in sent for x in inputs]
            reduce(self.reductions[collective, members], [*totals, *operands, *wide])
        for cut, total, outputs in zip(collective.cuts, totals, received, strict=True):
            for output, piece in zip(outputs, _pieces(total, cut.split, members), strict=True):
                if output is not piece:
                    output[...] = piece


def _pieces(array: Array, axis: int | None, count: int) -> list[Array]:
    if axis is None:
        return [array] * count
    size, before = array.shape[axis] // count, (slice(None),) * axis
    return [array[(*before, slice(k * size, (k + 1) * size))] for k in range(count)]


def _concatenate(cut: Cut, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    if cut.split is None:
        np.concatenate(inputs, cut.join, out=outputs[0])
        for output in outputs[1:]:
            output[...] = outputs[0]
        return
    pieces = [_pieces(array, cut.split, len(inputs)) for array in inputs]
    for output, parts in zip(outputs, zip(*pieces, strict=True), strict=True):
        np.concatenate(parts, cut.join, out=output)


def _reduction(program: Program, wait: Wait, members: int) -> Program:
    """Adds up the members in order.

    Its arguments are a result for each operand, each operand of each member, and the totals that are wider.
    """

    def like(tensor: Tensor, dtype: DType) -> Tensor:
        storage = Storage(Role.ARGUMENT, chip_bytes(dtype, math.prod(tensor.shape)), str(tensor), wait.source)
        return Tensor(storage, dtype, tensor.shape)

    name, results = wait.collective.name, [like(x, x.dtype) for x in wait.inputs]
    parts = [[like(x, x.dtype) for _ in range(members)] for x in results]
    wide, steps = [], []
    for (step, conversions), result, own in zip(wait.collective.combiners, results, parts, strict=True):
        total = like(result, F32) if conversions else result
        calls: list[tuple[Kernel, tuple[Tensor, ...]]] = [
            (step, (total if k > 1 or conversions else own[0], own[k], total)) for k in range(1, members)
        ]
        if conversions:
            wide.append(total)
            calls = [(conversions[0], (own[0], total)), *calls, (conversions[1], (total, result))]
        steps += [Launch(name, kernel, operands, (wait.source,)) for kernel, operands in calls]
    return Program(
        name, program.chip, (*results, *(x for own in parts for x in own), *wide), (), tuple(steps)
    )
