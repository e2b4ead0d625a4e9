"""What it costs to estimate a large model, and what the debug machinery costs when it is off.

python -m benchmarks.skip_run
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import jax

import xpujax
from benchmarks import workloads
from benchmarks.timing import best_times
from xpujax.runtime.options import current_options

EXAMPLE = Path(__file__).parent.parent / "examples" / "llama_estimate.py"


def estimate(*arguments: str) -> tuple[float, float]:
    """The example's wall time in seconds and its peak RAM in GB, start-up included."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, EXAMPLE, *arguments],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"XPUJAX_CACHE_DIR": "off"},
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the example failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def level_zero(name: str) -> float:
    """A run at debug level 0 over a run of the bare executor, which knows of no debug level."""
    function, shapes = workloads.build(name)
    loaded = xpujax.jit(function).lower(*shapes).compile().loaded
    arguments, options = jax.tree.leaves(workloads.fill(shapes)), current_options()
    executor = loaded.executor(options)
    whole, bare = best_times(
        lambda: loaded.run([arguments], current_options()), lambda: executor(arguments, options.threads)
    )
    return whole / bare


def main() -> None:
    seconds, gigabytes = estimate()
    print(f"Llama 8B step on xpu3: {seconds:.1f} s (target 20), {gigabytes:.2f} GB of RAM (target 1.5)")
    few, many = (estimate("--layers", layers)[0] for layers in ("16", "160"))
    print(f"160 layers over 16: {many:.1f} s / {few:.1f} s = {many / few:.1f}x (target 12)")
    for name in workloads.WORKLOADS:
        print(f"level 0 over the bare executor, {name}: {level_zero(name):.3f}x")


if __name__ == "__main__":
    main()
