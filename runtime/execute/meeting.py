"""Runs one launch of a kernel with messages, on all the matrix units of all the chips that come to it.

The workers take turns, each up to its next wait, so a wait that would never end is found and reported. A copy
takes its data when it starts and delivers it when it is waited for, which is as late as it may.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpujax.runtime.errors import SanitizerError, unknown
from xpujax.runtime.execute import memory
from xpujax.runtime.execute.executor import Run
from xpujax.runtime.execute.semaphores import Credit, Semaphore
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.program import Launch
from xpujax.runtime.native.kernel import local_offsets
from xpujax.runtime.sanitize.bounds import guarded
from xpujax.runtime.sanitize.history import History, Touch, window
from xpujax.runtime.sanitize.reports import Scene, peer
from xpujax.runtime.sanitize.requests import Observation

_MOST_STATES = 6  # that a deadlock's message lists


@dataclass(eq=False)
class _Worker:
    number: int  # chip by chip
    run: Run
    memory: Array
    wait: tuple[isa.Await, int, int] | None = None  # with its semaphore and its amount
    last_message: int = 0  # as an origin
    is_done: bool = False


class Meeting:
    """`naming` puts some partitions' chips in an error that passes through it."""

    def __init__(
        self,
        launch: Launch,
        sanitize: bool,
        naming: Callable[[Sequence[int]], contextlib.AbstractContextManager[None]],
    ) -> None:
        kernel = guarded(launch.kernel)
        assert kernel.peers
        self.launch, self.kernel, self.peers, self.naming = launch, kernel, kernel.peers, naming
        self.scene, self.units, self.offsets = Scene(launch, 0, 0), kernel.clusters, local_offsets(kernel)[0]
        self.history = History(launch) if sanitize else None
        self.semaphores: dict[tuple[int, int], Semaphore] = collections.defaultdict(Semaphore)  # worker, tag
        self.workers: dict[int, _Worker] = {}
        self.left: set[int] = set()  # the partitions that have finished

    @property
    def is_over(self) -> bool:
        return len(self.left) == len(self.peers.chips)

    @property
    def is_stuck(self) -> bool:
        return any(worker.wait for worker in self.workers.values())

    def enter(self, partition: int, run: Run) -> None:
        size = run.executor.commands.kernels[self.launch.kernel].scratch_bytes
        for number in range(partition * self.units, (partition + 1) * self.units):
            self.workers[number] = _Worker(number, run, memory.allocate(size))
            self.workers[number].memory[:] = 0

    def advance(self) -> list[int]:
        """Runs until no worker can, and gives the partitions that have finished meanwhile."""
        while able := [x for x in self.workers.values() if self._can_go_on(x)]:
            for worker in able:
                self._take_turn(worker)
        busy = {x.number // self.units for x in self.workers.values() if not x.is_done}
        finished = {number // self.units for number in self.workers} - busy - self.left
        self.left |= finished
        return sorted(finished)

    def close(self) -> None:
        for (number, tag), semaphore in self.semaphores.items():
            if semaphore.count:
                credit, name = semaphore.credits[0], self.peers.semaphores[tag]
                raise self._error(
                    f"a copy or a signal is never waited for: {name} ends at {semaphore.count:,} "
                    f"on {peer(self.kernel, number)}",
                    self.scene.peer_event("started", credit.origin, credit.sender),
                )
        if self.history:
            self.history.close(self.left)

    def deadlock(self, elsewhere: Callable[[int], str]) -> SanitizerError:
        """`elsewhere` says what has become of a partition that never came."""
        first = next(worker for worker in self.workers.values() if worker.wait)
        assert first.wait
        _, tag, amount = first.wait
        states: dict[object, str] = {}
        for number in [first.number, *range(len(self.peers.chips) * self.units)]:
            worker = self.workers.get(number)
            if worker is None:
                states.setdefault(None, elsewhere(number // self.units))
            elif worker.wait:  # the first does not stand for others at its line, so that two are named
                key = worker.wait[0].origin, worker is first
                what = f"{peer(self.kernel, number)} waits on {self.peers.semaphores[worker.wait[1]]}"
                states.setdefault(key, self.scene.line(what, worker.wait[0].origin))
            else:
                what = f"{peer(self.kernel, number)} has finished, and was last"
                states.setdefault(worker.last_message, self.scene.line(what, worker.last_message))
        return self._error(
            f"a wait for {amount:,} on {self.peers.semaphores[tag]} never ends: "
            f"only {self.semaphores[first.number, tag].count:,} were started or signalled",
            *list(states.values())[:_MOST_STATES],
        )

    def _error(self, problem: str, *details: str) -> SanitizerError:
        return SanitizerError(self.scene.report(problem, *details))

    def _can_go_on(self, worker: _Worker) -> bool:
        if worker.wait:
            return self.semaphores[worker.number, worker.wait[1]].count >= worker.wait[2]
        return not worker.is_done

    def _take_turn(self, worker: _Worker) -> None:
        """Even a wait that could pass ends the turn, so that the others get as far ahead as they may."""
        if worker.wait:
            self._end_wait(worker, *worker.wait)
        while not (worker.wait or worker.is_done):
            with self.naming([worker.number // self.units]):
                request = worker.run.resume(worker.number % self.units, worker.memory)
            if request is None:
                worker.is_done = True
            else:
                self._serve(worker, self.kernel.faults[-1 - request[0]], request[1:])

    def _serve(self, worker: _Worker, step: isa.Message | Observation, values: Sequence[int]) -> None:
        """`values` are laid out as `sanitize.requests` says."""
        if isinstance(step, Observation):
            assert self.history
            self.history.observe(worker.number, step, values, lambda buffer: self._data(worker, buffer))
            return
        worker.last_message = step.origin
        match step:
            case isa.Await():
                worker.wait = step, values[0], values[1]
            case isa.Notify():
                receiver = self._receiver(worker, step, *values[:2])
                if values[3] < 0:
                    problem = f"a signal of {values[3]:,} would lower {self.peers.semaphores[values[2]]}"
                    raise self._error(problem, self.scene.peer_event("sent", step.origin, worker.number))
                clock = self.history.release(worker.number) if self.history else None
                self.semaphores[receiver, values[2]].add(Credit(values[3], worker.number, step.origin, clock))
            case isa.Send():
                self._send(worker, step, *values)
            case _:
                raise unknown(step)

    def _receiver(self, worker: _Worker, step: isa.Send | isa.Notify, chip: int, unit: int) -> int:
        for what, index, count in (("chip", chip, len(self.peers.chips)), ("core", unit, self.units)):
            if not 0 <= index < count:
                problem = f"device_id names no {what} of the {count} that run the kernel"
                raise self._error(problem, self.scene.peer_event("sent", step.origin, worker.number))
        return chip * self.units + unit

    def _data(self, worker: _Worker, buffer: isa.Buffer) -> Array:
        if buffer.space is isa.Space.GLOBAL:
            return worker.run.view(self.launch.operands[self.kernel.params.index(buffer)]).reshape(-1)
        return memory.typed(worker.memory, buffer.dtype, (buffer.size,), self.offsets[buffer.storage])

    def _send(self, worker: _Worker, step: isa.Send, *values: int) -> None:
        chip, unit, tag, arrival_tag, start, target_start, *shape = values[: 6 + len(step.shape)]
        sender, receiver = worker.number, self._receiver(worker, step, chip, unit)
        if not math.prod(shape):
            return
        data = window(self._data(worker, step.source.buffer), start, shape, step.source.strides).copy()

        def deliver() -> None:
            target = self._data(self.workers[receiver], step.target.buffer)
            window(target, target_start, shape, step.target.strides)[...] = data

        departure = Credit(data.nbytes, sender, step.origin)
        arrival = Credit(data.nbytes, sender, step.origin, deliver=deliver, departure=departure)
        if self.history:
            departure.touch = Touch.of(step.source, start, shape, sender, sender, False, step.origin)
            arrival.touch = Touch.of(step.target, target_start, shape, receiver, sender, True, step.origin)
            self.history.start(departure.touch)
            self.history.start(arrival.touch)
            arrival.clock = self.history.release(sender)
        self.semaphores[sender, tag].add(departure)
        self.semaphores[receiver, arrival_tag].add(arrival)

    def _end_wait(self, worker: _Worker, step: isa.Await, tag: int, amount: int) -> None:
        semaphore, worker.wait = self.semaphores[worker.number, tag], None
        drawn, complete = semaphore.take(amount)
        self._data(worker, step.left.buffer)[0] = semaphore.count
        if self.history:
            self.history.acquire(worker.number, [x.clock for x in drawn if x.clock is not None])
            self.history.finish(worker.number, [x.touch for x in complete if x.touch])
