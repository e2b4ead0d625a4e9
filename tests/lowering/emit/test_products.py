"""However a product is placed, tiled and cut, the results are JAX's."""

import inspect
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax
from tests.agreement import assert_agree, xla_jit
from tests.lowering.emit.products import PRODUCTS, drawn, experts, fp8, int8_weights, matmul, of

TINY_CHIP = Path(__file__).parents[2] / "tiny_chip.toml"


@pytest.mark.sweep
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("seed", "volume", "options"),
    [
        (0, 400_000, {"chip": "xpu3"}),
        (1, 8000, {"chip": TINY_CHIP, "disable_passes": "thin-products"}),
        (2, 4000, {"chip": TINY_CHIP, "sanitize": True}),
    ],
    ids=["xpu3", "tiny units", "sanitized"],
)
def test_results_equal_jax(name, seed, volume, options):
    random, names = (
        np.random.default_rng([zlib.crc32(name.encode()), seed]),
        inspect.signature(PRODUCTS[name]).parameters,
    )
    shares = zip(names, random.dirichlet([1.5] * len(names)), strict=True)
    dimensions = [round(volume ** (share / 2 if name == "edge" else share)) for name, share in shares]
    function, *given = PRODUCTS[name](*dimensions)
    arguments = drawn(random, given)
    with xpujax.options(**options):
        results = xpujax.jit(function)(*arguments)
    print(name, dimensions)
    assert_agree(results, xla_jit(function)(*arguments))


def test_an_int8_tile_of_one_column(chip_file):
    def convolve(x, w):
        layout = lax.ConvDimensionNumbers((0, 1, 2, 3), (0, 1, 2, 3), (2, 3, 0, 1))
        pads = (2, 1), (2, 5)
        y = lax.conv_general_dilated(x + 1, w[..., ::-1], (1, 1), pads, None, None, layout, 1, 2, None, "i4")
        return jnp.maximum(y + 2, 0)

    chip = chip_file(
        "launch_seconds = 0",
        "cores = {clusters=1, per_cluster=2, vector_bits=256, index_bits=16}",
        'matrix = {units=1, buffer="24 KiB", edge=4}',
        'memory = {local.capacity="1 KiB", l3.capacity="1 KiB", global.bandwidth="1 GB/s"}',
    )
    arguments = drawn(np.random.default_rng(0), [of("int8", 6, 16, 5, 5), of("int8", 2, 16, 3, 2)])
    with xpujax.options(chip=chip):
        assert_agree(xpujax.jit(convolve)(*arguments), xla_jit(convolve)(*arguments))


def lowered(function, *given):
    with xpujax.options(chip="xpu3"):
        return xpujax.jit(function).lower(*given).report()


def test_a_long_depth_is_cut_and_the_epilogue_follows_the_sum():
    function, *given = matmul(7, 5003, 6)
    arguments = drawn(np.random.default_rng(0), given)
    with xpujax.options(chip=TINY_CHIP, disable_passes="thin-products", sanitize=True):
        compiled = xpujax.jit(function).lower(*arguments).compile()
        assert_agree(compiled(*arguments), xla_jit(function)(*arguments))
    function, *given = matmul(64, 300_007, 64)
    arguments = drawn(np.random.default_rng(0), given)
    assert lowered(function, *given).launches == 2
    with xpujax.options(chip="xpu3"):
        assert_agree(xpujax.jit(function)(*arguments), xla_jit(function)(*arguments))


@pytest.mark.parametrize("rows", [1, 8, 2048])
def test_quantised_weights_are_never_stored_wide(rows):
    narrow, wide = lowered(*int8_weights(rows, 4096, 4096)), lowered(*matmul(rows, 4096, 4096))
    assert wide.peak_bytes - narrow.peak_bytes > 0.95 * 4096**2
    assert narrow.seconds < (0.8 if rows < 64 else 1.1) * wide.seconds


def test_fp8_is_multiplied_at_the_rate_of_a_type_that_holds_it():
    assert lowered(*fp8(4096, 4096, 4096)).seconds < 1.15 * lowered(*matmul(4096, 4096, 4096)).seconds


def test_ragged_products_do_each_row_once():
    tokens, k, n = 4096, 512, 768
    report = lowered(*experts(tokens, 16, k, n))
    assert sum(kernel.matrix_flops for kernel in report.kernels) == 3 * 2 * tokens * k * n
    assert any("equal size" in str(x) for x in report.assumptions)


@pytest.mark.parametrize("sizes", [(0, 0, 0), (50, 0, 0), (0, 0, 50), (1, 0, 17), (30, 30, 30)])
def test_groups_may_be_empty_or_reach_past_the_rows(sizes):
    function, *given = experts(50, 3, 9, 11)
    x, w, _, cotangent = drawn(np.random.default_rng(0), given)
    arguments = x, w, np.array(sizes, np.int32), cotangent
    with xpujax.options(chip=TINY_CHIP):
        assert_agree(xpujax.jit(function)(*arguments), xla_jit(function)(*arguments))


def test_a_batch_of_ragged_products_with_an_epilogue_that_reshapes():
    def function(x, w, sizes, scale):
        return jnp.maximum(jax.vmap(lax.ragged_dot)(x, w, sizes).reshape(2, 4, 6, 5) * scale, 1)

    x, w, scale = drawn(
        np.random.default_rng(0), [of("float32", 2, 24, 7), of("float32", 2, 3, 7, 5), of("float32", 6, 1)]
    )
    arguments = x, w, np.array([[3, 11, 10], [20, 0, 1]], np.int32), scale
    with xpujax.options(chip=TINY_CHIP):
        compiled = xpujax.jit(function).lower(*arguments).compile()
        assert any("equal size" in str(x) for x in compiled.report().assumptions)
        assert_agree(compiled(*arguments), xla_jit(function)(*arguments))
