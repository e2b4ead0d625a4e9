"""A fast path for repeated calls of a small program, of which eager code and test suites are made.

It skips the Python of `Device.run`, which is most of such a call's time; see docs/performance.md.
"""

from __future__ import annotations

import ctypes
import itertools
from typing import Any

import numpy as np

from xpujax.backend import abi
from xpujax.backend.front import Front
from xpujax.runtime.execute import profile
from xpujax.runtime.execute.device import Device
from xpujax.runtime.execute.loaded import LoadedProgram
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.program import Launch, Role
from xpujax.runtime.native.abi import Run
from xpujax.runtime.options import Options

_MOST_BYTES = 1 << 16  # past this, fresh memory costs more than `Device.run` does


class Shortcut:
    """Stands in for `Device.run` while `is_open`, with the driver's state prepared once."""

    @staticmethod
    def suits(loaded: LoadedProgram, options: Options) -> bool:
        """Whether the driver can run the whole program on one thread, and it only makes new arrays."""
        if not options.is_plain or options.sanitize or loaded.donated or loaded.needs_exchange:
            return False
        executor, results = loaded.executor(options), [tensor.storage for tensor in loaded.program.results]
        commands = executor.commands
        needed = (
            executor.arena_bytes + commands.scratch_bytes + sum(size for _, size in executor.result_slots)
        )
        return (
            needed <= _MOST_BYTES
            and not (executor.has_log or commands.is_parallel)
            and all(step is None or isinstance(step, Launch) for step in commands.steps)
            and len({storage for storage in results if storage.role is Role.RESULT}) == len(results)
        )

    def __init__(self, device: Device, loaded: LoadedProgram, options: Options, front: Front) -> None:
        self._executor = executor = loaded.executor(options)
        self._device, self._options, self._own_bytes = device, options, loaded.own_bytes
        self._types = [(shape, dtype) for _, shape, dtype in executor.results]
        self._heap, self._rerun = abi.Heap(), front.rerun
        state = executor.state[:]
        state[Run.THREADS] = 1
        words = [  # as in `abi.Word`
            ctypes.cast(executor.driver.drive, ctypes.c_void_p).value or 0,
            executor.commands.address,
            *self._heap.array(state),
            executor.visits_at,
            executor.arena_bytes,
            self._heap.words([*executor.argument_slots, -1]),
            self._heap.words([*(slot for slot, _, _ in executor.results), -1]),
        ]
        self._record = self._heap.words(words)

    def is_open(self, options: Options) -> bool:
        """Whether `Device.run` would record nothing: no new options, no new peak and no open profile."""
        device = self._device
        return (
            options is self._options is device.options
            and not profile.open_profiles
            and device.bytes_in_use + self._own_bytes <= device.peak_bytes
        )

    def run(self, arguments: list[Any]) -> list[Array] | None:
        """None, and nothing has run, if an argument is missing or the host has no memory."""
        self._executor.warmup.count_run()
        results = [*itertools.starmap(np.empty, self._types)]
        return results if self._rerun(self._record, arguments, results) else None
