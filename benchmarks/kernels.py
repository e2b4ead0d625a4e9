"""The hand-written softmax beside XLA and Pallas's TPU interpreter. Usage: python -m benchmarks.kernels"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import xpujax
from benchmarks.agreement import relative_error
from benchmarks.timing import best_times, seconds, steady_allocator
from examples.kernels import softmax

_BLOCK_ROWS = 8


def interpreted_softmax(x: jax.Array) -> Any:
    def kernel(block: Any, out: Any) -> None:
        weights = jnp.exp(block[...] - block[...].max(1, keepdims=True))
        out[...] = weights / weights.sum(1, keepdims=True)

    rows = pl.BlockSpec((_BLOCK_ROWS, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // _BLOCK_ROWS,),
        in_specs=[rows],
        out_specs=rows,
        interpret=pltpu.InterpretParams(detect_races=True),
    )(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-pallas", action="store_true", help="leave out the interpreter, which is slow")
    arguments = parser.parse_args()
    steady_allocator()
    x = jnp.asarray(np.random.default_rng(0).standard_normal((4096, 1024), np.float32))
    on_xla, on_chip, on_pallas = jax.jit(jax.nn.softmax), xpujax.jit(softmax), jax.jit(interpreted_softmax)

    def run(sanitize: bool) -> Any:
        with xpujax.options(sanitize=sanitize):
            return on_chip(x)

    calls = {"XLA": lambda: on_xla(x), "kps": lambda: run(False), "kps, sanitized": lambda: run(True)}
    times = dict(zip(calls, best_times(*calls.values()), strict=True))
    errors = {name: relative_error(call(), on_xla(x)) for name, call in calls.items()}
    if not arguments.no_pallas:
        errors["Pallas, races"] = relative_error(on_pallas(x), on_xla(x))  # this run compiles it
        times["Pallas, races"] = seconds(lambda: on_pallas(x))
    print(f"softmax over float32{list(x.shape)}, JAX {jax.__version__}")
    print(f"{'':16}{'ms':>11}{'x XLA':>11}{'error':>11}")
    for name, time in times.items():
        print(f"{name:16}{time * 1e3:11.2f}{time / times['XLA']:11.2f}{errors[name]:11.1e}")
    if not arguments.no_pallas:
        print(f"sanitized is {times['Pallas, races'] / times['kps, sanitized']:.0f}x faster than Pallas")


if __name__ == "__main__":
    main()
