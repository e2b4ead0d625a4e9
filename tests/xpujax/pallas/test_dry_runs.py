"""An estimate counts what a kernel does wherever typical values of its operands can be had."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas.ops.tpu import megablox, splash_attention

import xpujax
from tests.sharding import lower, mesh_of
from tests.xpujax.pallas.kernels import data, out
from tests.xpujax.pallas.test_newer_forms import pipelined_product


def written(report):
    (kernel,) = (kernel for kernel in report.kernels if kernel.lines)
    return kernel.matrix_flops, kernel.bytes["global"] + kernel.bytes["l3"], kernel.seconds


def check_against_a_run(function, *arguments):
    with xpujax.profile() as profile:
        xpujax.jit(function)(*arguments)
    report = xpujax.jit(function).lower(*arguments).report()
    with xpujax.options(disable_passes="dry-runs"):
        assert written(xpujax.jit(function).lower(*arguments).report())[2] > written(report)[2]
    assert written(report) == pytest.approx(written(profile.report()), rel=1e-9)
    return report


def test_a_pipeline_that_needs_no_data():
    assert check_against_a_run(pipelined_product, data(768, 384), data(384, 128)).guessed_share == 0


def test_a_mask_that_is_closed_over():
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((512, 512))])
    attend, x = splash_attention.make_splash_mha_single_device(mask), data(1, 512, 128)
    assert check_against_a_run(lambda x: attend(x, x, x), x).guessed_share == 0


@pytest.mark.parametrize("sizes", [[128, 128, 0, 0], [1, 2, 3, 250], [0, 0, 0, 0]])
def test_assumed_groups(sizes):
    def function(x, w, given):
        return megablox.gmm(x, w, xpujax.assume(given, sizes))

    check_against_a_run(function, data(512, 128), data(4, 128, 128), jnp.array(sizes))


def test_groups_that_are_data_stay_a_guess():
    report = xpujax.jit(megablox.gmm).lower(out(512, 128), out(4, 128, 128), out(4, dtype=np.int32)).report()
    assert written(report)[0] == 7 * 2 * 128**3
    assert any("trips that its indices allow" in text for text in report.assumptions)


@pytest.mark.parametrize("chips", [2, 8])
def test_a_routers_choices_are_spread_evenly_over_all_chips_experts(chips):
    tokens, experts = 512, 8

    def layer(scores, rows, w):
        chosen = jnp.bincount(lax.top_k(scores, 2)[1].reshape(-1), length=experts)
        own = lax.dynamic_slice_in_dim(lax.psum(chosen, "x"), lax.axis_index("x") * len(w), len(w))
        return megablox.gmm(rows, w, own)

    mesh, spec = mesh_of(x=chips), jax.P("x")
    shapes = out(chips * tokens, experts), out(chips * chips * 2 * tokens, 128), out(experts, 128, 128)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    report = lower(mapped, mesh, [spec] * 3, *shapes).report()
    assert written(report)[0] == 2 * (2 * tokens) * 128 * 128
    assert any("a top-k picks" in text for text in report.assumptions)
