"""Shows each step of a run to watchers."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.runtime.debug.watch import WatchedTensor, Watcher, operands_of
from xpujax.runtime.execute.executor import Run
from xpujax.runtime.ir.program import Action, Program, Role, Storage, touched, walk


class Watch:
    """An observer of `program`, or of a version of it with checks added. Watchers see `program`'s steps.

    It clears each buffer at the start of its life, so that what a kernel leaves unwritten is the same
    from run to run.
    """

    def __init__(self, program: Program, running: Program, watchers: Sequence[Watcher]) -> None:
        self.watchers = watchers
        self.steps = list(walk(program.steps))
        self.positions = {step: position for position, step in enumerate(walk(running.steps))}
        self.seen: set[Storage] = set()

    def _current(self, run: Run, step: Action) -> tuple[Action, list[WatchedTensor]]:
        own = self.steps[self.positions[step]]
        assert isinstance(own, Action)
        return own, operands_of(own, [run.view(tensor) for tensor in touched(own)])

    def before(self, run: Run, step: Action) -> None:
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

    def after(self, run: Run, step: Action) -> None:
        for watcher in self.watchers:
            watcher.after(*self._current(run, step))

    def finished(self, run: Run) -> None:
        pass
