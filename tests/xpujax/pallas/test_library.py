"""The kernels that JAX ships, unmodified and under the sanitizers, against their references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import example_kernel, matmul, megablox
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention, quantization_utils, util
from jax.experimental.pallas.ops.tpu.random import philox, threefry

import xpujax

pytestmark = pytest.mark.sweep


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def agrees(function, reference, *arguments, tolerance=2e-5):
    expected = jax.jit(reference)(*arguments)
    with xpujax.options(sanitize=True):
        found = xpujax.jit(function)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def with_gradients(function):
    def both(cotangent, *arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(cotangent)

    return both


def test_the_example():
    agrees(example_kernel.double, lambda x: 2 * x, *normal((8, 128)), tolerance=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("bfloat16", 4e-3), ("int8", 0)])
def test_matmul(dtype, tolerance):
    x, y = ((20 * x).astype(dtype) for x in normal((256, 384), (384, 256)))
    wide = jnp.int32 if dtype == "int8" else jnp.float32
    result = wide if dtype == "int8" else dtype
    ours = functools.partial(matmul.matmul, block_shape=(128, 128), block_k=128, out_dtype=result)
    agrees(ours, functools.partial(jnp.dot, preferred_element_type=wide), x, y, tolerance=tolerance)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_and_its_gradients(causal):
    def reference(q, k, v):
        return flash.mha_reference_no_custom_vjp(q, k, v, causal=causal, sm_scale=0.125)

    ours = functools.partial(flash.flash_attention, causal=causal, sm_scale=0.125)
    agrees(with_gradients(ours), with_gradients(reference), *normal(*[(1, 2, 256, 64)] * 4))


def test_flash_attention_with_a_bias_segments_and_inner_blocks():
    ids = jnp.arange(512)[None].repeat(2, 0) // 200
    segments = flash.SegmentIds(ids, ids)
    sizes = flash.BlockSizes(block_q=128, block_k_major=256, block_k=128, block_b=2)
    agrees(
        lambda *x: flash.flash_attention(*x, segments, block_sizes=sizes, sm_scale=0.1),
        lambda *x: flash.mha_reference_no_custom_vjp(*x, segments, sm_scale=0.1),
        *normal(*[(2, 1, 512, 128)] * 3, (2, 1, 512, 512)),
    )


@pytest.mark.parametrize(("depth", "columns"), [(256, 256), (200, 136)])
def test_grouped_matmul_and_its_gradients(depth, columns):
    sizes = jnp.array([100, 0, 156, 128], jnp.int32)
    agrees(
        with_gradients(lambda x, y: megablox.gmm(x, y, sizes)),
        with_gradients(lambda x, y: jax.lax.ragged_dot(x, y, sizes)),
        *normal((384, columns), (384, depth), (4, depth, columns)),
    )


@pytest.mark.parametrize(
    ("settings", "is_quantised"),
    [
        ({}, False),
        ({"megacore_mode": "batch", "inline_seq_dim": False}, False),
        ({"megacore_mode": "kv_head"}, True),
    ],
)
def test_paged_attention(settings, is_quantised):
    q, *pages = normal((4, 8, 128), *[(2, 32, 16, 128)] * 2, dtype=jnp.bfloat16)
    lengths = jnp.array([5, 128, 70, 33], jnp.int32)
    table = jnp.asarray(np.random.default_rng(0).permutation(32).reshape(4, 8), jnp.int32)
    if is_quantised:
        pages = [quantization_utils.quantize_to_int8(x) for x in pages]

    def reference(q, *pages):
        pages = [quantization_utils.unquantize_from_int8(x) if is_quantised else x for x in pages]
        k, v = (x[:, table].reshape(2, 4, 128, 128).swapaxes(0, 1).astype(jnp.float32) for x in pages)
        return util.grouped_query_attention_reference(q, k, v, lengths)

    def ours(q, k, v):
        return paged_attention(q, k, v, lengths, table, pages_per_compute_block=2, **settings)

    agrees(ours, reference, q.astype(jnp.float32) / 8, *pages, tolerance=8e-3 if is_quantised else 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 8e-3)])
def test_ragged_paged_attention(dtype, tolerance):
    q, pages = normal((48, 4, 128), (24, 16, 4, 128), dtype=dtype)
    lengths, ends = jnp.array([40, 100, 7], jnp.int32), jnp.array([0, 30, 41, 48], jnp.int32)
    table = jnp.asarray(np.random.default_rng(0).permutation(24).reshape(3, 8), jnp.int32)
    arguments = q, pages, lengths, table, ends, jnp.array([3], jnp.int32)
    expected = ragged.ref_ragged_paged_attention(*arguments, sm_scale=0.1)
    ours = functools.partial(
        ragged.ragged_paged_attention, sm_scale=0.1, num_kv_pages_per_block=2, num_queries_per_block=16
    )
    agrees(ours, lambda *_: expected, *arguments, tolerance=tolerance)


@pytest.mark.parametrize("is_fused", [False, True])
def test_splash_attention_and_its_gradients(is_fused):
    masks = [splash.CausalMask((256, 256)), splash.LocalMask((256, 256), (70, 10), 0)]
    names = [
        "q",
        "kv",
        "kv_compute",
        "q_dkv",
        "kv_dkv",
        "kv_dkv_compute",
        *([] if is_fused else ["q_dq", "kv_dq"]),
    ]
    sizes = splash.BlockSizes(**{f"block_{name}": 128 for name in names}, use_fused_bwd_kernel=is_fused)
    ours = splash.make_splash_mha_single_device(splash.MultiHeadMask(masks), block_sizes=sizes)

    def reference(q, k, v):
        scores = jnp.where(np.stack([mask[:, :] for mask in masks]), q @ k.mT, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    cotangent, q, k, v = normal(*[(2, 256, 128)] * 4)
    agrees(with_gradients(ours), with_gradients(reference), cotangent, q / 8, k, v)


def test_threefry():
    def bits(impl, seed):
        return jax.random.bits(jax.random.key(seed, impl=impl), (256, 384))

    ours = functools.partial(bits, threefry.plthreefry_prng_impl.name)
    agrees(ours, functools.partial(bits, "threefry2x32"), 7, tolerance=0)


def test_philox():
    key = jnp.array([3, 5], jnp.uint32)
    count = jnp.arange(256 * 256, dtype=jnp.uint32).reshape(256, 256)

    def reference(key):
        zero = jnp.zeros_like(count)
        return jnp.stack(philox.philox_4x32(zero, count, zero, zero, *key)[:2])

    agrees(
        lambda key: philox.philox_4x32_count(key, (256, 256), fuse_output=False), reference, key, tolerance=0
    )
