"""Decides when a program is hot, and then has its kernels optimized on another thread."""

from __future__ import annotations

import collections
import contextvars
import threading
from collections.abc import Mapping

from xpujax.runtime.forks import forks_wait
from xpujax.runtime.ir.isa import Kernel
from xpujax.runtime.ir.program import Launch, Loop, Repeat, Steps, children
from xpujax.runtime.native.engine import NativeKernel

# In scalar operations.
_HOT = 10**7  # in all its runs so far: about a millisecond
_LEAST_RUN = _HOT // 64  # what even an empty run counts as
_LONG_RUN = 10**10  # long enough that optimized code arrives before the first one ends

_one_at_a_time = threading.Lock()


class Warmup:
    def __init__(self, steps: Steps, kernels: Mapping[Kernel, NativeKernel]) -> None:
        self._work = collections.Counter[NativeKernel]()
        self._add(steps, kernels, 1)
        work = max(self._work.total(), _LEAST_RUN)
        self._runs_left = 1 if work >= _LONG_RUN else 1 + -(-_HOT // work)

    def _add(self, steps: Steps, kernels: Mapping[Kernel, NativeKernel], times: int) -> None:
        for step in steps:
            if isinstance(step, Launch) and (native := kernels[step.kernel]).is_quick:
                self._work[native] += times * native.work.own
            # A loop on data may last any time.
            trips = step.trips if isinstance(step, Repeat) else _LONG_RUN if isinstance(step, Loop) else 1
            for inner in children(step):
                self._add(inner, kernels, times * trips)

    def count_run(self) -> None:
        """Called as each run begins."""
        self._runs_left -= 1
        if self._runs_left <= 0 and self._work and threading.main_thread().is_alive():
            hottest_first = [native for native, _ in self._work.most_common()]
            self._work = collections.Counter()
            threading.Thread(
                target=contextvars.copy_context().run,
                args=(_optimize, hottest_first),
                name="xpujax-optimizer",
            ).start()


def _optimize(kernels: list[NativeKernel]) -> None:
    """The thread is no daemon, since LLVM must not be at work while the process unloads it."""
    for native in kernels:
        with forks_wait(), _one_at_a_time:
            if threading.main_thread().is_alive():
                native.optimize()
