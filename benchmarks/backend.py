"""What the JAX backend costs: `python -m benchmarks.backend [calls] [memory] [startup] [large]`.

Each ratio has both of its sides measured in this run. The exit status is 1 if a
target is missed.
"""

import argparse
import ctypes
import functools
import gc
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

Figure = tuple[str, float, str, float | None]  # what, the value, its unit, the target


def _best_microseconds(calls: dict[str, Callable[[], object]], count: int) -> dict[str, float]:
    """The sides take turns, so that a busy moment hits both."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(150):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(count):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / count * 1e6)
    return best


def calls() -> Iterator[Figure]:
    double, host = jax.jit(lambda x: jax.tree.map(lambda leaf: leaf + leaf, x)), np.ones(4, np.float32)
    cases: dict[str, Callable[[Any], Callable[[], object]]] = {
        "jitted call": lambda x: lambda: double(x),
        "call and block": lambda x: lambda: double(x).block_until_ready(),
        "eager op": lambda x: lambda: x + x,
        "NumPy in and out": lambda x: lambda: np.asarray(double(jax.device_put(host, x.device))),
        "100 arrays in and out": lambda x: functools.partial(double, [x.copy() for _ in range(100)]),
    }
    for name, make in cases.items():
        sides = {side: make(jax.device_put(host, jax.devices(side)[0])) for side in ("xpu", "cpu")}
        best = _best_microseconds(sides, 5 if "100" in name else 50)
        label = f"{name}: {best['xpu']:.1f} us against the CPU backend's {best['cpu']:.1f}"
        yield label, best["xpu"] / best["cpu"], "x", 1.5 if name == "jitted call" else None


def _resident_mebibytes() -> float:
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def _growth(action: Callable[[int], object], warm_up: int, count: int) -> float:
    for number in range(warm_up):
        action(number)
    before = _resident_mebibytes()
    for number in range(warm_up, warm_up + count):
        action(number)
    return _resident_mebibytes() - before


def memory() -> Iterator[Figure]:
    os.environ["XPUJAX_CACHE_DIR"] = "off"
    host, step = np.ones(4096, np.float32), jax.jit(lambda x: x * 2 + 1, donate_argnums=0)
    growth = _growth(lambda _: np.asarray(step(step(jax.device_put(host)))), 200, 10_000)
    yield "growth over 10,000 rounds of put, two calls and get", growth, "MiB", 2
    for side in ("xpu", "cpu"):
        x = jax.device_put(host, jax.devices(side)[0])
        growth = _growth(lambda number, x=x: jax.jit(lambda x: x * (number + 0.5))(x), 200, 1000)
        target = 20 if side == "xpu" else None
        yield f"growth over 1,000 compiles of different dropped functions, {side}", growth, "MiB", target


def _python(*words: str, platforms: str, **variables: str) -> str:
    environment = os.environ | {"JAX_PLATFORMS": platforms, **variables}
    return subprocess.check_output([sys.executable, *words], env=environment, text=True)


def startup() -> Iterator[Figure]:
    timed = "import jax, time; start = time.process_time(); {}; print(time.process_time() - start)"
    for label, code, platforms, target in (
        ("added to a program that does not ask", "import xpujax.backend as b; b.initialize()", "", 20),
        ("starting the backend", "jax.devices()", "xpu", None),
    ):
        seconds = min(float(_python("-c", timed.format(code), platforms=platforms)) for _ in range(3))
        yield label, seconds * 1e3, "ms", target


def large() -> Iterator[Figure]:
    script, start = Path(__file__).parents[1] / "examples" / "train_8b.py", time.perf_counter()
    _python(
        "-m",
        "xpujax",
        "run",
        "--skip-run",
        "--chip",
        "xpu3",
        str(script),
        platforms="",
        XPUJAX_CACHE_DIR="off",
    )
    yield "8 billion parameters, three steps, under skip-run", time.perf_counter() - start, "s", 60
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    yield "its peak RAM", peak / 1e9, "GB", 2


def main() -> int:
    parts = {part.__name__: part for part in (large, startup, calls, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "xpu")
    print(f"JAX {jax.__version__}")
    missed = False
    for name in chosen:
        for label, value, unit, target in parts[name]():
            verdict = (
                "" if target is None else f"  ({'within' if value <= target else 'OVER'} {target} {unit})"
            )
            print(f"{label:<72} {value:7.2f} {unit}{verdict}", flush=True)
            missed |= target is not None and value > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
