"""Time from StableHLO to ready native code, beside XLA's. Usage: python -m benchmarks.compile_time

One new process starts with an empty kernel cache, and a second with what the first left there.
"""

import concurrent.futures
import multiprocessing
import tempfile

import jax

import xpujax
from benchmarks.timing import seconds
from benchmarks.workloads import WORKLOADS, build


def compile_times(cache: str) -> dict[str, tuple[float, float]]:
    def measure(name: str) -> tuple[float, float]:
        function, shapes = build(name)
        ours, theirs = xpujax.jit(function).lower(*shapes), jax.jit(function).lower(*shapes)
        return seconds(lambda: ours.compile().loaded.executor(options)), seconds(theirs.compile)

    with xpujax.options(cache_dir=cache) as options:
        return {name: measure(name) for name in WORKLOADS}


def main() -> None:
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with tempfile.TemporaryDirectory() as cache, concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        cold, warm = pool.map(compile_times, [cache, cache])
    rows = {name: (*cold[name], *warm[name]) for name in WORKLOADS}
    rows["sum"] = totals = tuple(map(sum, zip(*rows.values(), strict=True)))
    print(
        f"JAX {jax.__version__}\n{'seconds':16}" + "".join(f"{x:>8}" for x in ("cold", "XLA", "warm", "XLA"))
    )
    for name, row in rows.items():
        print(f"{name:16}" + "".join(f"{time:8.3f}" for time in row))
    print(f"cold {totals[0] / totals[1]:.2f}x XLA, warm {totals[2] / totals[3]:.2f}x")


if __name__ == "__main__":
    main()
