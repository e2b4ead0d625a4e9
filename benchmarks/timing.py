"""How the benchmarks time things on a noisy machine."""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

import xpujax

# With the default allocator settings, page faults swing XLA against itself by 3x.
_STEADY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_ARENA_MAX": "1"}
_CALLS, _BLOCKS = 10, 3
_IDLE_SECONDS = 0.05


def steady_allocator() -> None:
    """Starts the script again with the allocator settings, which are read only at start-up."""
    if not _STEADY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _STEADY)


def both_jits(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Callable[[], Any]]:
    """The call under `xpujax.jit`, and under `jax.jit`."""
    arguments = jax.device_put(arguments)
    jax.jit(function).trace(*arguments)  # JAX keeps the trace, so neither side should pay for it
    return [functools.partial(jit(function), *arguments) for jit in (xpujax.jit, jax.jit)]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def settle() -> None:
    """Waits until this process is idle, so that no work of one side is left to slow the other's."""
    while True:
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 10:
            return


def best_times(*calls: Callable[[], Any]) -> list[float]:
    """Each call's best time once it is hot. They take turns in blocks, so that a slow spell hits them all."""

    def block() -> list[float]:
        return [min(seconds(call) for _ in range(_CALLS)) for call in calls]

    block()
    settle()
    return [min(times) for times in zip(*(block() for _ in range(_BLOCKS)), strict=True)]


def print_ratios(
    titles: Iterable[str], names: Iterable[str], sides: Callable[[str], Iterable[Callable[[], Any]]]
) -> None:
    """A table of each program's two times, and of the first over the second."""
    print(f"JAX {jax.__version__}\n{'ms':22}" + "".join(f"{title:>11}" for title in (*titles, "ratio")))
    ratios = []
    for name in names:
        first, second = best_times(*sides(name))
        ratios.append(first / second)
        print(f"{name:22}{first * 1e3:11.2f}{second * 1e3:11.2f}{ratios[-1]:11.2f}", flush=True)
    print(summary(ratios))


def summary(ratios: Sequence[float]) -> str:
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    return f"geometric mean {mean:.2f}, median {median:.2f}, largest {max(ratios):.2f}"
