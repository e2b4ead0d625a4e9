"""The planners' quick prices agree with the full estimate of the kernels that they go on to write."""

import inspect
import zlib

import numpy as np
import pytest

import xpujax
from tests.lowering.emit.families import FAMILIES, Given, ragged_dimensions
from tests.lowering.emit.products import PRODUCTS
from tests.lowering.emit.test_no_product_cliffs import SIZES
from xpujax.lowering.emit.cluster import price_on_cores
from xpujax.lowering.emit.matrix import price_on_units
from xpujax.lowering.emit.tile import kernel_params, tile
from xpujax.lowering.ir import ops
from xpujax.lowering.passes.pricing import excerpt
from xpujax.runtime.cost.estimate import kernel_seconds
from xpujax.runtime.machine.chip import load_chip

pytestmark = pytest.mark.sweep

CALIBRATED = {
    "memory.cache.capacity": "24 MiB",
    "memory.cache.bandwidth": "5000 GB/s",
    "overlap": 0.6,
    "matrix.startup_seconds": 3e-6,
}


def problems(seed):
    for name, family in (FAMILIES | {name: PRODUCTS[name] for name in PRODUCTS if name in SIZES}).items():
        random = np.random.default_rng([zlib.crc32(name.encode()), seed])
        if name in SIZES:
            sizes = [max(round(usual * 4 ** random.uniform(-1, 1)), 1) for usual, _ in SIZES[name]]
        else:
            count = len(inspect.signature(family).parameters)
            sizes = ragged_dimensions(count, 2 ** random.uniform(12, 25), random)
        function, *given = family(*sizes)
        yield f"{name}{sizes}", function, [x.abstract() if isinstance(x, Given) else x for x in given]


def ratios(chip, seed):
    """The quick price over the full estimate, for each fusion of each problem."""
    for name, function, arguments in problems(seed):
        with xpujax.options(chip=chip, verify=False):
            passes = xpujax.jit(function).lower(*arguments).passes
        graph = next(each.before for each in passes if each.name == "tile")
        for node in graph.walk():
            if isinstance(fusion := node.op, ops.Fusion):
                read = node.inputs[: len(node.inputs) - sum(write.partial for write in fusion.writes)]
                params = kernel_params(read, node.outputs)
                if any(fold.kind == "dot" for fold in fusion.folds):
                    quick = price_on_units(fusion, params, chip)
                else:
                    quick = price_on_cores(fusion, params, chip).seconds
                kernels = tile(excerpt([node], node.outputs), chip)
                full = sum(kernel_seconds(each.op.kernel, chip) for each in kernels.nodes)
                yield f"{name} {fusion.extents}", quick / full


@pytest.mark.parametrize(("name", "changes"), [("xpu2", {}), ("xpu3", {}), ("xpu3", CALIBRATED)])
def test_95_in_100_prices_are_within_a_tenth(name, changes):
    found = [each for seed in range(2) for each in ratios(load_chip(name).changed(changes), seed)]
    misses = [(kernel, round(ratio, 2)) for kernel, ratio in found if abs(ratio - 1) > 0.1]
    assert len(found) > 100
    assert len(misses) <= 0.05 * len(found), misses
