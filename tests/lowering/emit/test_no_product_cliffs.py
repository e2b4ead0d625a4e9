"""No product, and no attention, is estimated at much more than a problem that contains it."""

import inspect
import zlib

import numpy as np
import pytest

import xpujax
from tests.lowering.emit.products import FAMILIES

pytestmark = pytest.mark.sweep

MOST = 1.5
# For each dimension, its size while another is varied, and the largest that it is varied to.
SIZES = {
    "matmul": [(300, 20_000), (2000, 200_000), (500, 20_000)],
    "transposed": [(20, 20_000), (3000, 200_000), (20, 20_000)],
    "batch": [(20_000, 200_000), (5, 150), (5, 150), (5, 150)],
    "int8_weights": [(4, 4000), (4096, 20_000), (4096, 20_000)],
    "fp8": [(1000, 5000), (1000, 5000), (1000, 5000)],
    "convolution": [(8, 100), (28, 200), (32, 600), (32, 600)],
    "filter_gradient": [(16, 100), (28, 200), (16, 600), (16, 600)],
    "grouped": [(8, 100), (28, 100), (16, 200), (4, 100)],
    "depthwise": [(16, 100), (28, 200), (96, 2000)],
    "experts": [(2000, 30_000), (8, 200), (500, 3000), (500, 3000)],
    "attention": [(8, 100), (600, 10_000), (600, 10_000), (64, 300)],
    "attention_gradient": [(4, 40), (700, 6000), (64, 300)],
}
SWEEPS = [(name, dimension) for name in SIZES for dimension in inspect.signature(FAMILIES[name]).parameters]


def seconds(name, dimensions):
    function, *given = FAMILIES[name](**dimensions)
    with xpujax.options(chip="xpu3", verify=False):
        return xpujax.jit(function).lower(*given).report().seconds


def sweep(name, dimension, seed, points):
    """Sizes from 1 up, in pairs of neighbours, with the estimate of each."""
    ranges = dict(zip(inspect.signature(FAMILIES[name]).parameters, SIZES[name], strict=True))
    random = np.random.default_rng([zlib.crc32(f"{name} {dimension}".encode()), seed])
    drawn = ranges[dimension][1] ** ((np.arange(points) + random.random(points)) / points)
    sizes = sorted({1, *(int(size) + step for size in drawn for step in (0, 1))})
    usual = {each: size for each, (size, _) in ranges.items()}
    return {size: seconds(name, usual | {dimension: size}) for size in sizes}


@pytest.mark.parametrize(("name", "dimension"), SWEEPS)
def test_a_larger_problem_is_never_much_quicker(name, dimension):
    estimates = sweep(name, dimension, seed=0, points=1 if "attention" in name else 2)
    times = np.array(list(estimates.values()))
    assert (times <= MOST * np.minimum.accumulate(times[::-1])[::-1]).all(), estimates
