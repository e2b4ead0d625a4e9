"""What planning costs, over what JAX takes to trace and lower the same programs.

python -m benchmarks.search
"""

import concurrent.futures
import functools
import itertools
import multiprocessing
import statistics
import sys
import time
import types
from typing import Any

import jax

import xpujax
from benchmarks.skip_run import planning
from benchmarks.timing import summary
from examples import plan_70b
from xpujax.runtime.options import current_options

TARGET, ROUNDS = 3, 7
CHOICES = {
    "mesh": xpujax.meshes(64, "data", "tensor")[:4],
    "remat": list(plan_70b.REMAT),
    "microbatches": [1, 2],
    "batch": [128, 256],
    "length": [2048, 4096],
}


def plain_jit(function: Any, **settings: Any) -> Any:
    """`jax.jit`, which has to be told a platform if the mesh has no devices."""
    trace = jax.jit(function, **settings).trace
    return types.SimpleNamespace(lower=lambda *args: trace(*args).lower(lowering_platforms=("cpu",)))


def searching() -> tuple[float, float, int]:
    """JAX's seconds for one plan after another, the search's, and how many plans that estimated."""
    build = functools.partial(plan_70b.training, plan_70b.MODELS["70b"])
    start = time.perf_counter()
    for values in itertools.product(*CHOICES.values()):
        build(**dict(zip(CHOICES, values, strict=True)), jit=plain_jit)
    middle = time.perf_counter()
    with xpujax.options(chip="xpu3", cache_dir="off"):
        found = xpujax.search(build, CHOICES, work=lambda batch, length, **_: batch * length, prune=False)
    return middle - start, time.perf_counter() - middle, sum(plan.seconds is not None for plan in found)


def unrolled() -> list[tuple[float, float]]:
    """The lowering's seconds and the estimate's. Each round has a new process, so that none finds a cache."""
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        return [pool.submit(planning).result() for _ in range(ROUNDS)]


def main() -> None:
    print(f"JAX {jax.__version__}, {current_options().threads} cores; the target is {TARGET}x")
    rounds = unrolled()
    ratios, (theirs, ours) = [y / x for x, y in rounds], map(statistics.median, zip(*rounds, strict=True))
    print(
        f"the unrolled 8B step's estimate: about {ours:.1f} s / {theirs:.1f} s; {summary(ratios)}", flush=True
    )
    theirs, ours, count = searching()
    print(
        f"a search of {count} plans for 70B on 64 chips: {ours:.1f} s / {theirs:.1f} s = {ours / theirs:.2f}x"
    )
    sys.exit(max(statistics.median(ratios), ours / theirs) > TARGET)


if __name__ == "__main__":
    main()
