"""Fused attention gives what the unfused ops give, and keeps no scores."""

import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax
from tests.agreement import assert_agree, xla_jit
from tests.lowering.emit.attention_forms import FORMS, causal, drawn, masked, shapes, with_gradients

TINY_CHIP = Path(__file__).parents[2] / "tiny_chip.toml"
SMALL = 1, 37, 41, 1, 2, 4, "float32"


@pytest.fixture(autouse=True)
def fused_however_small(monkeypatch, request):
    if "stores_its_scores" not in request.node.name:
        monkeypatch.setattr("xpujax.lowering.passes.fuse_attention._unfused_seconds", lambda *_: np.inf)


def fused(function, *arguments, chip=TINY_CHIP, **options):
    with xpujax.options(chip=chip, **options):
        compiled = xpujax.jit(function).lower(*arguments).compile()
        report = compiled.report()
        assert any(kernel.name.startswith("attention") for kernel in report.kernels)
        return compiled(*arguments)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMS)
def test_results_and_gradients_equal_jax_at_ragged_sizes(name):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    sizes = *random.integers([1, 24, 24, 1, 1, 2], [3, 60, 60, 3, 4, 6]).tolist(), "float32"
    function, arguments = with_gradients(FORMS[name]), drawn(random, *sizes)
    assert_agree(fused(function, *arguments), xla_jit(function)(*arguments), scale=8)


def test_bfloat16_is_as_close_to_float32_as_the_unfused_ops_are():
    function = with_gradients(causal)
    arguments = drawn(np.random.default_rng(0), 1, 301, 350, 1, 2, 24, "bfloat16")
    exact = xla_jit(function)(*(x.astype("float32") for x in arguments[:4]), arguments[4])
    with xpujax.options(disable_passes="fuse-attention"):
        unfused = xpujax.jit(function)(*arguments)
    results = map(jax.tree.leaves, (fused(function, *arguments, chip="xpu3"), unfused, exact))
    for *rounded, right in zip(*results, strict=True):
        own, usual = (np.linalg.norm(np.asarray(x, "float32") - right) for x in rounded)
        assert own < 1.1 * usual


def test_the_kernels_are_clean_under_the_sanitizers():
    function, arguments = with_gradients(masked), drawn(np.random.default_rng(1), *SMALL)
    assert_agree(fused(function, *arguments, sanitize=True), xla_jit(function)(*arguments), scale=8)


def test_a_bias_gets_its_gradient():
    function = with_gradients(masked, (0, 3))
    arguments = drawn(np.random.default_rng(2), 2, *SMALL[1:])
    assert_agree(fused(function, *arguments), xla_jit(function)(*arguments), scale=8)


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_operands_and_cotangents_that_are_broadcast(axis):
    def pooled(q, k, v, bias, mask):
        q, k = (jnp.broadcast_to(x[:, :, :1], x.shape) for x in (q, k))
        return masked(q, k, v, bias, mask).sum(axis)

    function, arguments = (
        with_gradients(pooled),
        drawn(np.random.default_rng(8), 2, 19, 21, 2, 1, 4, "float32"),
    )
    assert_agree(fused(function, *arguments), xla_jit(function)(*arguments), scale=8)


def test_layers_in_a_loop_with_checkpoints():
    def layers(q, k, v, bias, mask):
        layer = jax.checkpoint(lambda x, _: (causal(x, k, v, bias, mask), None))
        return lax.scan(layer, q, length=2)[0]

    function, arguments = with_gradients(layers), drawn(np.random.default_rng(3), *SMALL)
    assert_agree(fused(function, *arguments), xla_jit(function)(*arguments), scale=8)


ODD_CASES = {
    "a row that is masked entirely": (4, (0, 0, 3), False),
    "a NaN among the last values": (2, (0, -1, 0, 1), np.nan),
    "an infinite key that no query sees": (1, (0, -1, 0, 1), np.inf),
    "a NaN in a query": (0, (0, 20, 1, 0), np.nan),
}


def test_skipping_masked_tiles_changes_no_odd_case():
    function, arguments = with_gradients(masked), drawn(np.random.default_rng(4), *SMALL)
    with xpujax.options(chip=TINY_CHIP):
        compiled, reference = xpujax.jit(function).lower(*arguments).compile(), xla_jit(function)
        assert any("masked tiles" in str(x) for x in compiled.report().assumptions)
        for position, place, value in ODD_CASES.values():
            spoiled = [x.copy() for x in arguments]
            spoiled[position][place] = value
            assert_agree(compiled(*spoiled), reference(*spoiled), scale=8)


def minus_infinity(q, k, v, bias, mask):
    scores = jnp.where(mask, jnp.einsum("bqhd,bkgd->bhqk", q, k), -jnp.inf)
    return jnp.einsum("bhqk,bkgd->bqhd", jax.nn.softmax(scores), v)


def test_a_row_of_minus_infinity_gives_nan_and_one_that_only_starts_so_does_not():
    arguments = drawn(np.random.default_rng(5), *SMALL)
    arguments[-1][0, 0, 2], arguments[-1][0, 0, 5, :30] = False, False
    results = fused(minus_infinity, *arguments)
    assert np.isnan(results).any((0, 2, 3)).nonzero()[0].tolist() == [2]
    assert_agree(results, xla_jit(minus_infinity)(*arguments))
    with pytest.raises(
        FloatingPointError, match=r"test_attention.py:\d+.* sub made a NaN, which kernel attention"
    ):
        fused(minus_infinity, *arguments, check_nan=True)


def test_check_nan_accepts_what_is_masked():
    function, arguments = with_gradients(FORMS["merged_heads"]), drawn(np.random.default_rng(6), *SMALL)
    assert_agree(fused(function, *arguments, check_nan=True), xla_jit(function)(*arguments), scale=8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compare_judges_the_fused_kernels(dtype):
    arguments = drawn(np.random.default_rng(7), *SMALL[:-1], dtype)
    with xpujax.options(chip=TINY_CHIP):
        comparison = xpujax.compare(with_gradients(causal), *arguments)
    assert comparison.ok, comparison
    assert sum(kernel.name.startswith("attention") for kernel in comparison.kernels) >= 3


@pytest.mark.parametrize("name", FORMS)
def test_no_form_stores_its_scores(name):
    length, heads = 2048, 32
    arguments = shapes(1, length, length, 16, 2, 32, "bfloat16")
    with xpujax.options(chip="xpu3"):
        # In an exported module, the arrays that a function closes over are constants.
        function = jax.jit(with_gradients(FORMS[name]), keep_unused=True)
        module = jax.export.export(function)(*arguments).mlir_module_serialized
        report = xpujax.from_stablehlo(module).report()
    given = sum(x.size * x.dtype.itemsize for x in arguments)
    assert report.peak_bytes - given < heads * length**2 / 2
    assert any("masked tiles" in str(x) for x in report.assumptions) == (name != "through_logarithms")
