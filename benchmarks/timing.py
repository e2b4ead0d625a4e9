"""How the benchmarks time things on a noisy machine."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax

# With the default allocator settings, page faults swing XLA against itself by 3x.
_STEADY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_ARENA_MAX": "1"}
_CALLS, _BLOCKS = 10, 3


def steady_allocator() -> None:
    """Starts the script again with the allocator settings, which are read only at start-up."""
    if not _STEADY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _STEADY)


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_times(*calls: Callable[[], Any]) -> list[float]:
    """Each call's best time. They take turns in blocks, so that a slow spell hits them all."""
    rounds = [[min(seconds(call) for _ in range(_CALLS)) for call in calls] for _ in range(_BLOCKS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def geometric_mean(ratios: Iterable[float]) -> float:
    logs = [math.log(ratio) for ratio in ratios]
    return math.exp(sum(logs) / len(logs))
