"""Runs programs. The native driver does the work; Python steps in for host steps and observers."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from xpujax.runtime.errors import VerifyError, XpuError
from xpujax.runtime.execute import memory, signals
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.program import Action, HostStep, Launch, Program, Role, Step, Tensor, Wait, aligned
from xpujax.runtime.ir.program import outputs as outputs_of
from xpujax.runtime.native import abi
from xpujax.runtime.native.abi import Run as Word
from xpujax.runtime.native.commands import CommandList
from xpujax.runtime.native.driver import driver
from xpujax.runtime.native.host import Host, host
from xpujax.runtime.native.warmup import Warmup

# As plain numbers: a tiny run is over in the time that a few look-ups in an enum take.
_BASES, _VISITS, _SCRATCH, _THREADS, _WORDS = map(
    int, (Word.BASES, Word.VISITS, Word.SCRATCH, Word.THREADS, Word.WORDS)
)


class Observer(Protocol):
    """Watches a run. It sees each launch and host step, at the cost of a call into Python."""

    def before(self, run: Run, step: Action) -> None: ...

    def after(self, run: Run, step: Action) -> None: ...

    def finished(self, run: Run) -> None: ...


class Executor:
    """A program translated for one host CPU. Any number of threads may run it at once."""

    def __init__(self, program: Program, target: Host | None = None) -> None:
        self.program, self.target = program, target or host()
        self.commands = CommandList(program, self.target)
        self.warmup = Warmup(program.steps, self.commands.kernels)
        self.driver = driver()
        self.has_log = any(map(signals.sends_signals, program.launches))
        self.prints = any(site.error is None for launch in program.launches for site in launch.sites)
        allocations = self.commands.allocations
        self.argument_slots = [allocations[tensor.storage] for tensor in program.arguments]
        self.result_slots = [
            (slot, s.backing_bytes) for s, slot in allocations.items() if s.role is Role.RESULT
        ]
        self.results = [(allocations[t.storage], t.shape, t.dtype.numpy) for t in program.results]
        self.arena_bytes = aligned(self.commands.arena_bytes)
        # What each run starts from: the driver's state, each allocation's address, and visit counts.
        self.blocks: list[Array] = [memory.allocate(0)] * (len(allocations) + 1)
        self.visits_at = Word.WORDS + len(self.blocks)
        self.state = array.array("q", [0]) * (self.visits_at + 2 * len(self.commands.steps))
        self.state[Word.SCRATCH_BYTES] = self.commands.scratch_bytes
        self.tables = [(slot, s.data) for s, slot in allocations.items() if s.by_chip and s.data is not None]
        for storage, slot in allocations.items():
            if storage.data is not None:
                self.blocks[slot] = np.ascontiguousarray(storage.data)
                self.state[Word.WORDS + slot] = memory.address_of(self.blocks[slot])

    def __call__(
        self,
        arguments: Sequence[Array],
        threads: int,
        observers: Sequence[Observer] = (),
        commit: Callable[[], None] | None = None,
    ) -> list[Array]:
        """Runs on one chip. `arguments` are contiguous and of the program's types.

        Donated ones are overwritten. `commit` is called once nothing can refuse the run; it may swap them.
        """
        threads = threads if self.commands.is_parallel else 1
        scratch_bytes = self._scratch_bytes(threads) if threads > 1 else self.commands.scratch_bytes
        with memory.borrowed_arena(self.arena_bytes + scratch_bytes) as arena:
            run = Run(self, arena, threads)
            if commit:
                commit()
            run.bind(arguments)
            if run.advance(observers):
                raise VerifyError(f"{self.program.name} waits for other chips or cores")
            return run.results()

    def _scratch_bytes(self, threads: int) -> int:
        """The pool may be larger than a run asks for, and a late worker must still find its scratch."""
        if threads > self.driver.threads:
            self.driver.grow(threads)
        return self.commands.scratch_bytes * (self.driver.threads if threads > 1 else 1)

    @contextlib.contextmanager
    def runs(self, threads: int) -> Iterator[list[Run]]:
        """A run for each of the program's chips, with all the memory that it needs but its arguments."""
        threads, chips = threads if self.commands.is_parallel else 1, self.program.chips
        each = self.arena_bytes + self._scratch_bytes(threads)
        with memory.borrowed_arena(each * len(chips)) as arena:
            runs = [Run(self, arena[k * each : (k + 1) * each], threads) for k in range(len(chips))]
            for partition, run in enumerate(runs if len(runs) > 1 else ()):
                run.become(partition)
            yield runs


class Run:
    """One execution of a program, on one chip."""

    chip: int | None = None  # its number, if it is one of several
    _position = 0
    _awaited: Wait | Launch | None = None

    def __init__(self, executor: Executor, arena: Array, threads: int) -> None:
        self.executor, self.program, self._commands = executor, executor.program, executor.commands
        executor.warmup.count_run()
        self.blocks = blocks = executor.blocks.copy()
        self._state = state = executor.state[:]
        self._address = address = state.buffer_info()[0]
        blocks[0], state[_WORDS] = arena, memory.address_of(arena)
        for slot, nbytes in executor.result_slots:
            blocks[slot] = memory.allocate(nbytes)
            state[_WORDS + slot] = memory.address_of(blocks[slot])
        state[_BASES] = address + 8 * _WORDS
        state[_VISITS] = address + 8 * executor.visits_at
        state[_SCRATCH] = state[_WORDS] + executor.arena_bytes
        state[_THREADS] = threads
        if executor.has_log:
            self._log = np.empty((1 + abi.LOG_CAPACITY * executor.prints, abi.SIGNAL_WORDS), np.int64)
            state[Word.LOG] = memory.address_of(self._log)

    def become(self, partition: int) -> None:
        """Makes this the run of one of several chips, with that chip's row of each table of constants."""
        self.chip, self._state[Word.CHIP] = self.program.chips[partition], partition
        for slot, table in self.executor.tables:
            self.blocks[slot] = table[partition : partition + 1]
            self._state[_WORDS + slot] = memory.address_of(self.blocks[slot])

    def bind(self, arguments: Sequence[Array]) -> None:
        blocks, state = self.blocks, self._state
        for slot, argument in zip(self.executor.argument_slots, arguments, strict=True):
            blocks[slot], state[_WORDS + slot] = argument, memory.address_of(argument)

    def results(self) -> list[Array]:
        blocks = self.blocks
        return [np.ndarray(shape, dtype, blocks[slot]) for slot, shape, dtype in self.executor.results]

    def view(self, tensor: Tensor) -> Array:
        """The tensor's memory. A temporary's is valid only until the run goes on."""
        slot, offset = self._commands.locate(tensor)
        block = self.blocks[slot].reshape(-1).view(np.uint8) if slot else self.blocks[0]
        return memory.typed(block, tensor.dtype, tensor.shape, offset)

    def counts(self) -> dict[Step, tuple[int, ...]]:
        """Each loop's trips in all, and each arm's runs."""
        visits = self._state[self.executor.visits_at :: 2].tolist()
        return {step: tuple(visits[k] for k in records) for step, records in self._commands.arms.items()}

    def advance(self, observers: Sequence[Observer]) -> Wait | Launch | None:
        """Runs to the end, or to a wait or a launch with messages, which the caller has to carry out."""
        commands, drive = self._commands, self.executor.driver.drive
        budget = 1 if observers or self.executor.prints else -1
        position, end = self._position, len(commands.steps) - 1
        if self._awaited:
            for observer in observers:
                observer.after(self, self._awaited)
        while position < end:
            step = commands.steps[position]
            if step:
                for observer in observers:
                    observer.before(self, step)
            if step is None or (isinstance(step, Launch) and not (step.kernel.library or step.kernel.peers)):
                position = drive(self._address, commands.address, position, budget)
                if self.executor.has_log:
                    self._read_signals(step, commands.steps[position])
            else:
                position += 1
                if isinstance(step, HostStep):
                    self._call(step, step.function, step.inputs, step.outputs)
                elif isinstance(step, Launch) and (library := step.kernel.library):
                    self._call(step, library.run, step.operands[: library.inputs], outputs_of(step))
                elif isinstance(step, Wait | Launch):  # data moves only now, which is as late as it may
                    self._position, self._awaited = position, step
                    return step
            if step:
                for observer in observers:
                    observer.after(self, step)
        for observer in observers:
            observer.finished(self)
        return None

    def resume(self, unit: int, own_memory: Array) -> list[int] | None:
        """Runs a unit of the awaited launch up to its next request, and gives that one's site and values."""
        state = self._state
        scratch, state[_SCRATCH], state[Word.UNIT] = state[_SCRATCH], memory.address_of(own_memory), unit
        self.executor.driver.drive(self._address, self._commands.address, self._position + 1, 1)
        state[_SCRATCH] = scratch
        self._read_signals(self._awaited, self._awaited)
        site, _, _, *values = self._log[0].tolist()
        return [site, *values] if own_memory[:8].any() else None

    def _read_signals(self, started: Step | None, stopped_at: Step | None) -> None:
        if self._state[Word.LOGGED] and isinstance(started, Launch):
            prefix = "" if self.chip is None else f"chip {self.chip}: "
            signals.print_signals(started, self._log, int(self._state[Word.LOGGED]), prefix)
            self._state[Word.LOGGED] = 0
        if self._state[Word.STOP] and isinstance(stopped_at, Launch):
            raise signals.fault(stopped_at, self._log)

    def _call(
        self, step: Action, function: Callable[..., Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        results = function(*[self.view(tensor).copy() for tensor in inputs])
        for tensor, result in zip(outputs, map(np.asarray, results), strict=True):
            if (result.dtype, result.shape) != (tensor.dtype.numpy, tensor.shape):
                raise XpuError(
                    f"{step.source}: {step.name} gave {result.dtype}{list(result.shape)}, not {tensor}"
                )
            self.view(tensor)[...] = result
