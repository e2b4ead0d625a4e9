"""How time and host memory grow with the data. Usage: python -m benchmarks.scaling (on Linux)"""

import concurrent.futures
import gc
import multiprocessing
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

import xpujax
from benchmarks.timing import best_times, steady_allocator
from benchmarks.workloads import build, fill

# The arguments that hold each workload's data, along their first axis, and a factor that takes the
# smaller size out of the host's caches too.
DATA = {
    "bias_gelu": ([0], 4),
    "softmax": ([0], 4),
    "layer_norm": ([0], 4),
    "column_sum": ([0], 8),
    "cumsum": ([0], 4),
    "top_k": ([0], 32),
    "embedding_grad": ([0, 1], 4),
    "matmul": ([0], 1),
    "attention": ([0, 1, 2], 2),
    "mlp_train": ([1, 2], 4),
    "resnet_train": ([1, 2], 4),
    "lstm_scan": ([1], 1),
    "gpt_train": ([1], 1),
}


def scaled(name: str, times: int) -> tuple[Any, Any]:
    (function, shapes), (positions, factor) = build(name), DATA[name]
    grown = [
        jax.ShapeDtypeStruct((x.shape[0] * factor * times, *x.shape[1:]), x.dtype) if k in positions else x
        for k, x in enumerate(shapes)
    ]
    return xpujax.jit(function), jax.block_until_ready(jax.device_put(fill(grown)))


def time_ratio(name: str) -> float:
    small, large = best_times(*(lambda f=f, x=x: f(*x) for f, x in (scaled(name, 1), scaled(name, 10))))
    return large / small


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def memory(name: str) -> tuple[int, int]:
    """The planned peak, and the most that the arguments, compiling and three runs take on the host."""
    function, arguments = scaled(name, 10)
    held = sum(np.asarray(x).nbytes for x in jax.tree.leaves(arguments))
    gc.collect()  # or garbage freed later would hide what the runs take
    Path("/proc/self/clear_refs").write_text("5")  # forgets the high-water mark
    before = _status("VmRSS")
    executable = function.lower(*arguments).compile()
    for _ in range(3):
        executable(*arguments)
    return executable.report().peak_bytes, held + _status("VmHWM") - before


def main() -> None:
    steady_allocator()
    os.environ["XPUJAX_CACHE_DIR"] = "off"
    # That allocator keeps freed memory, which would hide what a run takes from the processes that measure it.
    for name in [name for name in os.environ if name.startswith("MALLOC_")]:
        del os.environ[name]
    print(f"{'':16}{'10x time':>10}{'planned MB':>12}{'host MB':>10}")
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        for name in DATA:
            ratio, (planned, host) = time_ratio(name), pool.submit(memory, name).result()
            print(f"{name:16}{ratio:10.1f}{planned / 1e6:12.0f}{host / 1e6:10.0f}", flush=True)


if __name__ == "__main__":
    main()
