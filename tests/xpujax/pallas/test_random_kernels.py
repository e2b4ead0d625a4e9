"""Random loads, stores and control flow over overlapping slices, against Pallas's interpreter.

They are aimed at what works in place: a dropped copy or a shared buffer must never change a value.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import xpujax
from tests.xpujax.pallas.kernels import data, out

pytestmark = pytest.mark.sweep

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.T - b,
    lambda a, b: a @ b,
    lambda a, b: a * 3 + 1,
    lambda a, b: a - b.max(1, keepdims=True),
    lambda a, b: a + b.sum(0),
    lambda a, b: a[::-1] ^ b[1, 2],
    lambda a, b: jnp.cumsum(a, 0),
    lambda a, b: jnp.concatenate([a[:, 1:], b[:, :1]], 1),
    lambda a, b: a.at[1:3].set(b[:2]),
    lambda a, b: a.at[b[0] % len(a)].add(b),
    lambda a, b: jnp.where(a > b, a, b.sum()),
    lambda a, b: jnp.concatenate([a, b + 1])[1 : len(a) + 1],
    lambda a, b: jnp.concatenate([a[: len(a) // 2], b[len(a) // 2 :] * 2]),
    lambda a, b: jnp.concatenate([a, b, a], 1)[:, ::3],
    lambda a, b: jnp.stack([a, b]).max(0),
    lambda a, b: pltpu.roll(a, 1, 0) - b,
    lambda a, b: pltpu.roll(a, b[0, 0] % len(a), 1),
    lambda a, b: jnp.pad(a[1:, :-2], ((0, 1), (2, 0)), constant_values=7),
    lambda a, b: lax.dynamic_update_slice(a, b[:2, 1:], (b[1, 1] % 3, 0)),
    lambda a, b: jnp.take_along_axis(a, b % len(a), 1),
    lambda a, b: a.reshape(2, -1).T.reshape(a.shape),
    lambda a, b: jnp.tile(a[:2], (len(a) // 2, 1)) + jnp.repeat(b[:, ::2], 2, 1),
    lambda a, b: jnp.tril(a) + jnp.argmax(b, 1)[:, None],
    lambda a, b: jnp.einsum("bij,bkj->bik", *(x.reshape(2, -1, len(a)) for x in (a, b))).sum() + a,
]


def statements(rng, refs, values, index, count, depth):
    """Integers wrap alike everywhere, so any difference is a fault."""
    side = len(values[0])

    def place():
        ref = rng.choice(refs)
        starts = [rng.choice([0, n - side, (index + rng.randrange(3)) % (n - side + 1)]) for n in ref.shape]
        return ref.at[tuple(pl.ds(start, side) for start in starts)]

    def inner(seed, given, index):
        return statements(random.Random(seed), refs, [*values, *given], index, 4, depth + 1)

    def step(kind, seed):
        recent = values[-3:] if rng.random() < 0.6 else values
        a, b = rng.choice(recent), rng.choice(values)
        match kind:
            case "load":
                return [place()[...]]
            case "store":
                place()[...] = a
            case "add":
                place()[...] += a
            case "compute":
                return [rng.choice(OPERATIONS)(a, b)]
            case "branch":
                return lax.cond(a[0, 0] % 2 == 0, lambda: inner(seed, [], index), lambda: [b, a])
            case "loop":
                trips = rng.choice([2, 3, a[0, 1] % 3])
                return lax.fori_loop(0, trips, lambda i, pair: inner(seed, pair, i), [a, b])
        return []

    for _ in range(count):
        kinds = ["load", "store", "compute"] * 3 + ["add"] + ["branch", "loop"] * (depth < 2)
        values = [*values, *step(rng.choice(kinds), rng.random())]
    return [rng.choice(values[-3:]), rng.choice(values[-3:])]


def agree(body, shapes, x, sanitize):
    expected = jax.jit(pl.pallas_call(body, shapes, grid=(2,), interpret=True))(x)
    with xpujax.options(sanitize=sanitize):
        found = xpujax.jit(pl.pallas_call(body, shapes, grid=(2,)))(x)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("side", "seed"), [*((4, n) for n in range(6)), (64, 6), (128, 7), (128, 8), (128, 9)]
)
def test_agrees_with_the_interpreter(side, seed):
    """Fusion chooses otherwise for large blocks: it stores the parts of a concatenation, for example."""

    def body(x, *refs):
        for ref in refs:
            ref[...] = x[: ref.shape[0], : ref.shape[1]] + ref.shape[0]
        start = x[1 : side + 1, 2 : side + 2]
        first, second = statements(random.Random(seed), refs, [start], pl.program_id(0), 14, 0)
        refs[0][...] += first - 2 * second

    shapes = [out(side + rows, side + columns, dtype=np.int32) for rows, columns in [(0, 0), (2, 0), (2, 3)]]
    agree(body, shapes, data(side + 4, side + 4, dtype=np.int32), sanitize=seed % 4 == 0)


@pytest.mark.parametrize("shape", [(64, 128), (128, 128)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_block_is_one_part_of_a_larger_value(shape, axis):
    def body(x, joined, rolled):
        joined[...] = jnp.concatenate([x[...], x[...] + 1], axis)
        rolled[...] = pltpu.roll(x[...], 1, axis)

    doubled = [n * (1 + (d == axis)) for d, n in enumerate(shape)]
    agree(body, [out(*doubled), out(*shape)], data(*shape), sanitize=True)
