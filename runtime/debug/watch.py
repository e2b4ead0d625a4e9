"""Shows each step of a run to watchers, with the data that it reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from xpujax.runtime.dtypes import Array
from xpujax.runtime.executor import Run
from xpujax.runtime.program import HostStep, Launch, Program, Role, Storage, Tensor, touched, walk


@dataclass(frozen=True)
class Operand:
    name: str
    tensor: Tensor
    is_read: bool
    is_written: bool
    data: Array | None  # None under skip-run


class Watcher(Protocol):
    def before(self, step: Launch | HostStep, operands: Sequence[Operand]) -> None: ...

    def after(self, step: Launch | HostStep, operands: Sequence[Operand]) -> None: ...


def operands_of(step: Launch | HostStep, data: Sequence[Array] | None = None) -> list[Operand]:
    if isinstance(step, Launch):
        written, read = step.kernel.written, step.kernel.read
        roles = [(p.name, p in read or p not in written, p in written) for p in step.kernel.params]
    else:
        roles = [(f"in{k}", True, False) for k in range(len(step.inputs))]
        roles += [(f"out{k}", False, True) for k in range(len(step.outputs))]
    return [
        Operand(name, tensor, is_read, is_written, data[k] if data else None)
        for k, (tensor, (name, is_read, is_written)) in enumerate(zip(touched(step), roles, strict=True))
    ]


class Watch:
    """An observer of `program`, or of a version of it with checks added. Watchers see `program`'s steps.

    It clears each buffer at the start of its life, so that what a kernel leaves unwritten is the same
    from run to run.
    """

    stepping = True

    def __init__(self, program: Program, running: Program, watchers: Sequence[Watcher]) -> None:
        self.watchers = watchers
        self.steps = list(walk(program.steps))
        self.positions = {step: position for position, step in enumerate(walk(running.steps))}
        self.seen: set[Storage] = set()

    def _current(self, run: Run, step: Launch | HostStep) -> tuple[Launch | HostStep, list[Operand]]:
        own = self.steps[self.positions[step]]
        assert isinstance(own, Launch | HostStep)
        return own, operands_of(own, [run.view(tensor) for tensor in touched(own)])

    def before(self, run: Run, step: Launch | HostStep) -> None:
        own, operands = self._current(run, step)
        for operand in operands:
            storage = operand.tensor.storage
            is_born = storage.role is Role.TEMPORARY and storage.live[0] == self.positions[step]
            is_new = storage not in self.seen and storage.role in (Role.TEMPORARY, Role.RESULT)
            if (is_born or is_new) and operand.data is not None:
                operand.data.reshape(-1).view("u1")[:] = 0
            self.seen.add(storage)
        for watcher in self.watchers:
            watcher.before(own, operands)

    def after(self, run: Run, step: Launch | HostStep) -> None:
        for watcher in self.watchers:
            watcher.after(*self._current(run, step))

    def finished(self, run: Run) -> None:
        pass
