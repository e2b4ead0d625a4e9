"""Kernels start on quick code, and get optimized code with the same bits once they are hot."""

import collections
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax
from xpujax.runtime.native import engine
from xpujax.runtime.options import current_options

X = np.random.default_rng(0).standard_normal((37, 130), np.float32)


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    def forget():
        monkeypatch.setattr(engine, "_kernels", collections.OrderedDict())

    forget()
    with xpujax.options(cache_dir=tmp_path, quick_start=True):
        yield forget


def quick_kernels(compiled):
    for thread in threading.enumerate():
        if thread.name == "xpujax-optimizer":
            thread.join()
    return [x.is_quick for x in compiled.loaded.executor(current_options()).commands.kernels.values()]


def bits(results):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(results)]


FUNCTIONS = {
    "transcendentals": lambda x: (jnp.tanh(x) * x + jnp.exp(x), jnp.sin(x * 100) / x, jnp.abs(x) ** x),
    "products and sums": lambda x: (jax.nn.softmax(x @ x.T), (x * x + x).sum(0), jnp.cumsum(x, 1)),
    "narrow types": lambda x: [(x.astype(t) * 3 + 1).max(1) for t in ("bfloat16", "float16", "int8", "int4")],
    "irregular": lambda x: (jnp.argsort(x), lax.top_k(x, 3), x.at[jnp.argmax(x, 0) % 37].add(1)),
    "random bits": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_hot_program_is_optimized_and_keeps_its_bits(new_process, name):
    compiled = xpujax.jit(FUNCTIONS[name]).lower(X).compile()
    first = bits(compiled(X))
    assert all(quick_kernels(compiled))
    for _ in range(65):
        assert bits(compiled(X)) == first
    assert not any(quick_kernels(compiled))
    assert bits(compiled(X)) == first


def test_optimized_code_replaces_quick_code_on_disk(new_process):
    def starts_quick(calls):
        new_process()
        compiled = xpujax.jit(jnp.sin).lower(X).compile()
        before = quick_kernels(compiled)
        for _ in range(calls):
            compiled(X)
        quick_kernels(compiled)
        return before

    assert [starts_quick(calls) for calls in (1, 65, 0)] == [[True], [True], [False]]


def test_a_long_first_run_does_not_wait_for_a_second(new_process):
    on_data = (
        xpujax.jit(lambda x: lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, x)).lower(X).compile()
    )
    on_data(X)
    assert not any(quick_kernels(on_data))
    heavy = xpujax.jit(lambda: jnp.sin(lax.iota("float32", 2**31 - 1)).sum()).lower().compile()
    assert not all(quick_kernels(heavy))


def test_the_quick_start_can_be_turned_off(new_process):
    assert quick_kernels(xpujax.jit(jnp.cos).lower(X).compile()) == [True]
    with xpujax.options(quick_start=False):
        assert quick_kernels(xpujax.jit(lambda x: (jnp.cos(x), x.sum(0))).lower(X).compile()) in (
            [False],
            [False] * 2,
        )
        assert quick_kernels(xpujax.jit(jnp.cos).lower(X).compile()) == [False]


def test_a_process_ends_cleanly_while_kernels_are_optimized(tmp_path):
    script = f"""
import jax, numpy, xpujax
with xpujax.options(cache_dir={str(tmp_path)!r}, quick_start=True):
    f = xpujax.jit(lambda x: [jax.numpy.sort(jax.numpy.sin(x[k:])) for k in range(6)])
    for _ in range(3):
        f(numpy.ones(100_000, "float32"))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
