"""A floor saves pricing what could not win, so the program has to be the same without it."""

import random

import jax
import jax.numpy as jnp
import pytest

import xpujax
from xpujax.lowering.emit import matrix, matrix_sizes, tile
from xpujax.lowering.fusion import finish
from xpujax.lowering.passes import fuse_attention, split_reductions

CHIPS = ["xpu2", "xpu3", "h100", "tpu-v5e"]
SIZES = [1, 3, 24, 100, 700, 4096, 50_000]


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def reduction(rng):
    def windows_of_a_corner(x):
        return jax.lax.reduce_window(x[:, :300], 0.0, jax.lax.add, (1, 200), (1, 1), "VALID").sum(-1)

    functions = [
        jax.nn.softmax,
        lambda x: x.sum(0),
        lambda x: x.var(-1),
        lambda x: jnp.cumsum(x, -1),
        lambda x: x[:, ::7].max(),
        lambda x: x[jnp.arange(40) % 2].sum(-1),
        windows_of_a_corner,
    ]
    return rng.choice(functions), [shaped(rng.choice(SIZES[:-1]), rng.choice([700, 4096, 50_000, 10**6]))]


def product(rng):
    batch, dtype = rng.choice([1, 1, 5]), rng.choice(["float32", "bfloat16", "int8"])
    m, n, k = (rng.choice(SIZES[1:]) for _ in range(3))
    return jnp.matmul, [shaped(batch, m, k, dtype=dtype), shaped(batch, k, n, dtype=dtype)]


def attention(rng):
    length, window = rng.choice([48, 200, 512, 1024, 3000]), rng.choice([None, (64, 0), (2000, 2000)])
    is_causal = rng.random() < 0.5

    def attend(*qkv):
        return jax.nn.dot_product_attention(*qkv, is_causal=is_causal, local_window_size=window).sum()

    x = shaped(
        rng.choice([1, 6]), length, 4, rng.choice([16, 128, 2048]), dtype=rng.choice(["float32", "bfloat16"])
    )
    return rng.choice([attend, jax.grad(attend, (0, 1, 2))]), [x] * 3


@pytest.mark.parametrize(
    "seed", [k if k < 4 else pytest.param(k, marks=pytest.mark.sweep) for k in range(40)]
)
@pytest.mark.parametrize(
    ("case", "owner", "floor"),
    [
        (reduction, split_reductions, "floor_on_cores"),
        (product, matrix_sizes._TileSearch, "_least_score"),
        (attention, fuse_attention, "unskipped_floor"),
    ],
    ids=["split reductions", "parts of a depth", "attention"],
)
def test_the_program_is_the_same_without_a_floor(case, owner, floor, seed, monkeypatch):
    function, shapes = case(random.Random(seed))

    def program():
        for remembered in (split_reductions._fastest, matrix._emitter, tile._emit):
            remembered.cache_clear()
        with xpujax.options(chip=CHIPS[seed % len(CHIPS)]):
            lowered = xpujax.jit(function).lower(*shapes)
        return lowered.as_text("kernels"), lowered.as_text("program")

    with_floor = program()
    monkeypatch.setattr(owner, floor, lambda *_: 0.0)
    assert program() == with_floor


def test_more_equal_layers_make_no_more_fusions():
    def fusions_made(layers):
        def model(x, weights):
            for w in weights:
                x = jnp.tanh(jax.nn.standardize(x) @ w) + x
            return x.sum()

        finish._canonical.cache_clear()
        xpujax.jit(jax.grad(model, 1)).lower(shaped(64, 256), [shaped(256, 256)] * layers).as_text()
        return finish._canonical.cache_info().misses

    assert fusions_made(12) == fusions_made(4) > 0
