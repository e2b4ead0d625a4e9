"""An op costs the same wherever it stands, and gives the CPU's values there."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xpujax
from tests.agreement import xla_jit

pytestmark = pytest.mark.sweep

LIMIT, COPIES, BF16 = 1.3, 4, jnp.bfloat16
MESH = AbstractMesh((COPIES,), ("d",), (AxisType.Auto,))


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def quantised_attention(q, cache):
    k, v = cache.astype(q.dtype) / 64, cache[:, ::-1].astype(q.dtype) / 64
    return jax.nn.dot_product_attention(q, k, v)


def experts(x, w):
    sizes = jnp.full(len(w), len(x) // len(w))
    return lax.ragged_dot(x, w, jnp.where(x[0, 0] == x[0, 0], sizes, 0))


def norm(x, gain):
    return x * lax.rsqrt(jnp.mean(jnp.square(x.astype("float32")), -1, keepdims=True)).astype(x.dtype) * gain


# Each keeps the shape of its first operand. From a scale n: that shape, the second's, and the second's type.
FAMILIES = {
    "product": (jnp.matmul, lambda n: ((16 * n, 32 * n), (32 * n, 32 * n), None)),
    "thin product": (jnp.matmul, lambda n: ((4, 64 * n), (64 * n, 64 * n), None)),
    "quantised product": (
        lambda x, w: x @ w.astype(x.dtype) / 999,
        lambda n: ((4, 64 * n), (64 * n, 64 * n), "int8"),
    ),
    "convolution": (convolve, lambda n: ((4, n // 4 + 3, 16, 4 * n), (3, 3, 4 * n, 4 * n), None)),
    "attention": (
        lambda q, kv: jax.nn.dot_product_attention(q, kv, kv, is_causal=True),
        lambda n: ((4, 16 * n, 6, n), (4, 16 * n, 6, n), None),
    ),
    "quantised cache": (quantised_attention, lambda n: ((24, 1, 8, n), (24, 64 * n, 2, n), "int8")),
    "ragged product": (experts, lambda n: ((64 * n, 16 * n), (4, 16 * n, 16 * n), None)),
    "norm": (norm, lambda n: ((128 * n, 32 * n), (32 * n,), None)),
}


def in_a_scan(op):
    return lambda x, w: lax.scan(lambda x, w: (op(x, w), None), x, w)[0]


def in_a_fori_loop(op):
    return lambda x, w: lax.fori_loop(0, COPIES, lambda i, x: op(x, w[i]), x)


def under_cond(op):
    return lambda x, w: lax.cond(w.ravel()[0] > -1000, op, lambda x, _: x, x, w)


def in_turn(op):
    return lambda x, w: functools.reduce(op, w, x)


def side_by_side(op):
    return lambda x, w: list(map(op, x, w))


def gradient(function):
    return jax.grad(lambda x, w: jnp.square(function(x, w).astype("float32")).sum())


def sharded(op):
    return lambda x, w: op(lax.with_sharding_constraint(x, NamedSharding(MESH, P("d"))), w)


# The setting and the plain form, each with how it takes both operands: one, a stack or a list.
SETTINGS = {
    "scan": ((in_a_scan, "one stack"), (in_turn, "one list")),
    "fori_loop": ((in_a_fori_loop, "one stack"), (in_turn, "one list")),
    "cond": ((under_cond, "one one"), (lambda op: op, "one one")),
    "vmap": ((jax.vmap, "stack stack"), (side_by_side, "list list")),
    "grad": (
        (lambda op: gradient(in_a_scan(op)), "one stack"),
        (lambda op: gradient(in_turn(op)), "one list"),
    ),
    "checkpoint": (
        (lambda op: gradient(in_a_scan(jax.checkpoint(op))), "one stack"),
        (lambda op: gradient(in_turn(jax.checkpoint(op))), "one list"),
    ),
    "sharded": ((sharded, "batch batch"), (lambda op: op, "one one")),
}


def scale(name, setting, least, most):
    return 8 * int(np.random.default_rng(zlib.crc32(f"{name} {setting}".encode())).integers(least, most))


def operands(layout, name, n):
    """For a batch, the first operand is that of all chips. So is the second, if it holds keys."""
    *shapes, dtype = FAMILIES[name][1](n)
    for k, (how, shape) in enumerate(zip(layout.split(), shapes, strict=True)):
        is_split = how == "batch" and (k == 0 or name in ("attention", "quantised cache"))
        shape = (COPIES, *shape) if how == "stack" else (COPIES * shape[0], *shape[1:]) if is_split else shape
        sharding = NamedSharding(MESH, P("d") if is_split else P()) if how == "batch" else None
        one = jax.ShapeDtypeStruct(shape, dtype if k and dtype else BF16, sharding=sharding)
        yield [one] * COPIES if how == "list" else one


def report(wrap, layout, name, n):
    with xpujax.options(chip="xpu3", verify=False):
        return xpujax.jit(wrap(FAMILIES[name][0])).lower(*operands(layout, name, n)).report()


ONE_KERNEL = "the plain form fuses all its layers into one kernel"
SMALL_LAUNCHES = "each trip adds launches, for the counter, the carry and what is stacked"
MISSES = {
    ("norm", "scan"): f"1.62x the time: {ONE_KERNEL}",
    ("norm", "fori_loop"): f"2.18x the time: {ONE_KERNEL}",
    ("norm", "grad"): f"4.96x the time: {ONE_KERNEL}",
    ("norm", "checkpoint"): f"2.42x the time: {ONE_KERNEL}",
    ("quantised product", "grad"): f"1.304x the time: {SMALL_LAUNCHES}",
    ("quantised cache", "grad"): f"1.31x the time: {SMALL_LAUNCHES}",
    (
        "attention",
        "grad",
    ): "1.36x the memory: each layer's output is stacked twice, also as the next one's queries",
}


def case(*key):
    return pytest.param(
        *key, marks=[pytest.mark.xfail(strict=True, reason=MISSES[key])] if key in MISSES else []
    )


@pytest.mark.parametrize(
    ("name", "setting"), [case(name, setting) for name in FAMILIES for setting in SETTINGS]
)
def test_time_and_memory_are_those_of_the_plain_form(name, setting):
    own, plain = (report(*form, name, scale(name, setting, 12, 17)) for form in SETTINGS[setting])
    assert own.seconds <= LIMIT * plain.seconds
    assert own.peak_bytes + own.peak_l3_bytes <= LIMIT * (plain.peak_bytes + plain.peak_l3_bytes)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", FAMILIES)
def test_values_are_the_cpus(name, setting):
    op, (wrap, layout), random = FAMILIES[name][0], SETTINGS[setting][0], np.random.default_rng(0)
    given = list(operands(layout, name, 3))
    x, w = (random.standard_normal(each.shape, "f4") for each in given)
    w = w / 4 if given[1].dtype == BF16 else (w * 30).astype(given[1].dtype)
    expected = xla_jit(op if setting == "sharded" else wrap(op))(x, w)
    np.testing.assert_allclose(
        xpujax.jit(wrap(op))(x, w), expected, rtol=0, atol=2e-4 * np.abs(expected).max()
    )
