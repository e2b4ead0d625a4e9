"""First calls and run time of all 64 programs, beside XLA's. Usage: python -m benchmarks.overall [PROGRAM...]

One new process starts with an empty cache and then times the runs. A second has what the first left there.
"""

import concurrent.futures
import functools
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax

import xpujax
from benchmarks import applications, assorted, workloads
from benchmarks.timing import best_times, both_jits, seconds, settle, steady_allocator, summary

NAMES = [*workloads.WORKLOADS, *applications.PROGRAMS, *assorted.PROGRAMS]


def both_sides(name: str) -> list[Callable[[], Any]]:
    if name in workloads.WORKLOADS:
        function, shapes = workloads.build(name)
    else:
        function, *shapes = (applications.PROGRAMS | assorted.PROGRAMS)[name]
    return both_jits(function, workloads.fill(shapes))


def first_call(call: Callable[[], Any]) -> float:
    settle()
    return seconds(call)


def measure(names: Sequence[str], cache: str, times_runs: bool) -> list[list[float]]:
    """For each program, both first calls, and then both runs."""
    rows = []
    with xpujax.options(cache_dir=cache):
        for jit in (xpujax.jit, jax.jit):  # each starts its compiler once
            jit(lambda x: x + 1)(1.0)
        for calls in map(both_sides, names):
            rows.append([*map(first_call, calls)])
            if times_runs:
                rows[-1] += best_times(*calls)
    return rows


def main() -> None:
    steady_allocator()
    names = sys.argv[1:] or NAMES
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with tempfile.TemporaryDirectory() as cache, concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        cold, warm = pool.map(functools.partial(measure, names, cache), [True, False])
    columns = {"empty cache": [x[:2] for x in cold], "warm cache": warm, "run": [x[2:] for x in cold]}
    print(f"JAX {jax.__version__}\n{'ms: ours, XLA, ratio':22}" + "".join(f"{x:>27}" for x in columns))
    for name, *pairs in zip(names, *columns.values(), strict=True):
        print(f"{name:22}" + "".join(f"{1e3 * x:11.2f}{1e3 * y:9.2f}{x / y:7.2f}" for x, y in pairs))
    for title, pairs in columns.items():
        print(f"{title}: {summary([ours / theirs for ours, theirs in pairs])}")


if __name__ == "__main__":
    main()
