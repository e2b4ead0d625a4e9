"""Run time over the workloads, as ratios measured in one run. Usage: python -m benchmarks.speed --help"""

import argparse
import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import xpujax
from benchmarks.timing import print_ratios, steady_allocator
from benchmarks.workloads import WORKLOADS, build, fill

Call = Callable[[], Any]


def on_chip(name: str, dtype: Any = jnp.float32, **options: Any) -> Call:
    function, shapes = build(name)
    arguments = jax.tree.map(lambda x: jnp.asarray(x, dtype if x.dtype == "float32" else None), fill(shapes))
    compiled = xpujax.jit(function)
    with xpujax.options(**options):
        context = contextvars.copy_context()
    return lambda: context.run(compiled, *arguments)


def on_xla(name: str) -> Call:
    function, shapes = build(name)
    arguments, compiled = jax.device_put(fill(shapes)), jax.jit(function)
    return lambda: compiled(*arguments)


# Each comparison's two sides; the ratio is the first over the second.
COMPARISONS: dict[str, dict[str, Callable[[str], Call]]] = {
    "xla": {"xpujax": on_chip, "XLA": on_xla},
    "bfloat16": {"bfloat16": lambda name: on_chip(name, jnp.bfloat16), "float32": on_chip},
    "sanitize": {"sanitized": lambda name: on_chip(name, sanitize=True), "plain": on_chip},
    "threads": {f"{n} thread": lambda name, n=n: on_chip(name, threads=n) for n in (1, 2)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", nargs="?", choices=COMPARISONS, default="xla")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="WORKLOAD")
    arguments = parser.parse_args()
    steady_allocator()
    sides = COMPARISONS[arguments.comparison]
    print_ratios(sides, arguments.only, lambda name: [side(name) for side in sides.values()])


if __name__ == "__main__":
    main()
