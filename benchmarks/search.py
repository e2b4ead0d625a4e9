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
from benchmarks.timing import summary
from examples import llama_estimate, plan_70b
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


def unrolled(jit_name: str) -> tuple[float, float]:
    """The seconds that one `jit` takes to lower the 8B step and, for ours, those from there to its report."""
    model, jit = llama_estimate.MODELS["8b"], {"xpujax": xpujax.jit, "jax": plain_jit}[jit_name]
    weights = llama_estimate.weight_shapes(model, "bfloat16")
    state = weights, weights, weights, jax.ShapeDtypeStruct((), "int32")
    step = jit(llama_estimate.train_step, static_argnums=0, donate_argnums=1)
    with xpujax.options(chip="xpu3", cache_dir="off"):
        start = time.perf_counter()
        lowered = step.lower(model, state, jax.ShapeDtypeStruct((1, 2048), "int32"))
        middle = time.perf_counter()
        if jit_name == "xpujax":
            lowered.report()
    return middle - start, time.perf_counter() - middle


def main() -> None:
    print(f"JAX {jax.__version__}, {current_options().threads} cores; the target is {TARGET}x")
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:  # so that no round finds a cache
        rounds = [[*pool.map(unrolled, ["xpujax", "jax"])] for _ in range(ROUNDS)]
    estimates = [estimate for (_, estimate), _ in rounds]
    ratios = [estimate / lowering for (lowering, estimate), _ in rounds]
    to_plain = [estimate / plain for (_, estimate), (plain, _) in rounds]
    print(f"the unrolled 8B step's estimate takes {statistics.median(estimates):.1f} s")
    print(f"  over its tracing and lowering: {summary(ratios)}")
    print(f"  over that under jax.jit, which traces once and not twice: {summary(to_plain)}", flush=True)
    theirs, ours, count = searching()
    print(
        f"a search of {count} plans for 70B on 64 chips: {ours:.1f} s / {theirs:.1f} s = {ours / theirs:.2f}x"
    )
    sys.exit(max(statistics.median(ratios), ours / theirs) > TARGET)


if __name__ == "__main__":
    main()
