"""Small programs unlike the workloads, beside XLA. Usage: python -m benchmarks.assorted"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.timing import both_jits, print_ratios, steady_allocator
from benchmarks.workloads import conv, fill, ints


def of(dtype: str) -> Callable[..., jax.ShapeDtypeStruct]:
    return lambda *shape: jax.ShapeDtypeStruct(shape, dtype)


f32, i8, c64 = map(of, ("float32", "int8", "complex64"))


def max_pool(x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def gravity(x: jax.Array) -> jax.Array:
    apart = x[:, None] - x
    return (apart * ((apart * apart).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)


def relax(x: jax.Array) -> jax.Array:
    return lax.fori_loop(0, 10_000, lambda _, x: 0.99 * x + 0.01 * jnp.tanh(x[::-1]), x)


PROGRAMS: dict[str, tuple[Any, ...]] = {
    "argmax": (lambda x: x.argmax(-1), f32(4096, 1000)),
    "argsort": (jnp.argsort, f32(200_000)),
    "batch_of_4x4": (jnp.matmul, f32(16384, 4, 4), f32(16384, 4, 4)),
    "cholesky": (lambda x: jnp.linalg.cholesky(x @ x.T + jnp.eye(512)), f32(512, 512)),
    "complex": (lambda x, y: x * y + x, c64(1024, 1024), c64(1024, 1024)),
    "concatenate": (lambda *parts: jnp.concatenate(parts, -1), f32(4096, 300), f32(4096, 200)),
    "fft": (jnp.fft.fft, f32(256, 1024)),
    "gather_rows": (lambda table, at: table[at % 30000], f32(30000, 256), ints(8192)),
    "gravity": (gravity, f32(1024, 3)),
    "histogram": (lambda x: jnp.bincount(x % 256, length=256), ints(1_000_000)),
    "int8_matmul": (functools.partial(lax.dot, preferred_element_type="int32"), i8(512, 512), i8(512, 512)),
    "matrix_vector": (jnp.matmul, f32(2048, 2048), f32(2048)),
    "max_pool": (max_pool, f32(8, 112, 112, 32)),
    "roll": (lambda x: sum(jnp.roll(x, by, axis) for by in (1, -1) for axis in (0, 1)), f32(1024, 1024)),
    "segment_sum": (lambda x, at: jax.ops.segment_sum(x, at % 1000, 1000), f32(100_000, 16), ints(100_000)),
    "small_loop": (relax, f32(64)),
    "strided_conv": (functools.partial(conv, stride=2), f32(4, 224, 224, 3), f32(7, 7, 3, 64)),
    "to_nchw": (lambda x: x.transpose(0, 3, 1, 2), f32(16, 64, 64, 48)),
}


def both_sides(name: str) -> list[Callable[[], Any]]:
    function, *shapes = PROGRAMS[name]
    return both_jits(function, fill(shapes))


if __name__ == "__main__":
    steady_allocator()
    print_ratios(("xpujax", "XLA"), PROGRAMS, both_sides)
