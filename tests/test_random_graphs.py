import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest

import xpujax
from tests.random_graphs import random_program

pytestmark = pytest.mark.sweep

TINY_CHIP = Path(__file__).with_name("tiny_chip.toml")
OLDER_CPU = "haswell" if llvm.get_host_cpu_features().get("avx2") else "native"
SETTINGS = {
    "default": {},
    "tiny chip": {"chip": TINY_CHIP},
    "older cpu": {"chip": "xpu3", "host_cpu": OLDER_CPU},
}


@pytest.mark.parametrize("seed", range(60))
def test_random_program_equals_jax(seed):
    with jax.enable_x64():
        function, arguments = random_program(seed)
        expected = jax.jit(function)(*arguments)
        compiled = xpujax.jit(function)
        for name, settings in SETTINGS.items():
            with xpujax.options(**settings):
                for ours, theirs in zip(compiled(*arguments), expected, strict=True):
                    np.testing.assert_array_equal(ours, theirs, name, strict=True)


def inexact_program(x, w):
    hidden = jnp.tanh(x @ w)
    weights = jax.nn.softmax(hidden)
    return weights, weights.sum(0), jnp.cumsum(hidden, 1), hidden.var(), jax.lax.erf(hidden).T @ x


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("chip", ["xpu2", TINY_CHIP], ids=["xpu2", "tiny"])
def test_rounding_does_not_depend_on_the_host(chip, dtype):
    normal = np.random.default_rng(0).standard_normal
    run = functools.partial(
        xpujax.jit(inexact_program), *(normal(s).astype(dtype) for s in [(701, 90), (90, 333)])
    )
    results = []
    for host in ({"threads": 1}, {"threads": 2}, {"threads": 5}, {"host_cpu": OLDER_CPU}):
        with xpujax.options(chip=chip, **host):
            results.append([np.asarray(x).tobytes() for x in run()])
    assert all(result == results[0] for result in results)
