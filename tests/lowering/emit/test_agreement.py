"""Whatever plan is chosen for the cores, the results are JAX's."""

import inspect
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax
from tests.agreement import assert_agree, xla_jit
from tests.lowering.emit.families import FAMILIES, ragged_dimensions

pytestmark = pytest.mark.sweep

TINY_CHIP = Path(__file__).parents[2] / "tiny_chip.toml"
# Arithmetic is all that costs time, so it pays to share out even a short row.
SLOW_CORES = Path(__file__).with_name("slow_cores.toml")
ELEMENTS = {TINY_CHIP: 3000, SLOW_CORES: 3000, "xpu3": 200_000}


def check_family(name, chip, seed, sanitize):
    random = np.random.default_rng([zlib.crc32(name.encode()), seed])
    dimensions = ragged_dimensions(len(inspect.signature(FAMILIES[name]).parameters), ELEMENTS[chip], random)
    function, *given = FAMILIES[name](*dimensions)
    arguments = [each.drawn(random) for each in given]
    with xpujax.options(chip=chip, sanitize=sanitize):
        results = xpujax.jit(function)(*arguments)
    assert_agree(results, xla_jit(function)(*arguments))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("chip", "seed", "sanitize"),
    [("xpu3", 0, False), (TINY_CHIP, 1, False), (SLOW_CORES, 2, False), (SLOW_CORES, 3, True)],
    ids=["xpu3", "tiny", "slow cores", "sanitized"],
)
def test_results_equal_jax(name, chip, seed, sanitize):
    check_family(name, chip, seed, sanitize)


@pytest.mark.parametrize("length", [257, 1001, 4096])
def test_a_split_scan_keeps_the_order_of_a_combiner_that_does_not_commute(length):
    def fill_forward(x):
        latest = lambda before, new: jnp.where(new == 0, before, new)  # noqa: E731
        return lax.reduce_window(x, np.int32(0), latest, (length,), (1,), ((length - 1, 0),))

    random = np.random.default_rng(0)
    x = random.integers(1, 99, length, np.int32) * (random.random(length) < 0.1)
    with xpujax.options(chip=SLOW_CORES):
        compiled = xpujax.jit(fill_forward).lower(x).compile()
        assert compiled.report().launches > 1
        np.testing.assert_array_equal(compiled(x), x[np.maximum.accumulate(np.arange(length) * (x != 0))])
