"""A loop that updates a row of its carry does work in proportion to the row, however it is written."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax


def loop(step):
    return lambda x: lax.fori_loop(1, len(x), lambda i, t: step(x, i, t), x)


def ring(read_first):
    def step(state, row):
        table, i = state
        old = table[i] if read_first else None
        new = table.at[i].set(row + 1)
        return (new, i + 1), (old if read_first else table[(i * 7) % len(table)]) - new[i // 2]

    return lambda x: lax.scan(step, (x, 0), x)


def gradient(read):
    return jax.grad(lambda x: lax.scan(lambda c, i: (c + read(x, i).sum(), None), 0.0, jnp.arange(len(x)))[0])


def bumped(t, i):
    return t.at[i].set(t[i - 1] + 1)


LOOPS = {
    "read, then update": ring(True),
    "update, then read the old": ring(False),
    "where": loop(lambda x, i, t: jnp.where(x[i, 0] > 0, bumped(t, i), t)),
    "where, swapped": loop(lambda x, i, t: jnp.where(x[i, 0] > 0, t, bumped(t, i).at[0, 1].add(1))),
    "where by column": loop(lambda x, i, t: jnp.where(x[i] > 0, bumped(t, i), t.at[i - 1].mul(2))),
    "cond": loop(lambda x, i, t: lax.cond(x[i, 0] > 0, lambda t: bumped(t, i), lambda t: t, t)),
    "nested cond": loop(
        lambda x, i, t: lax.switch(
            i % 3,
            [
                lambda: t,
                lambda: t.at[i].add(1),
                lambda: lax.cond(x[i, 0] > 0, lambda: bumped(t, i), lambda: t),
            ],
        )
    ),
    "read around a cond": loop(
        lambda x, i, t: lax.cond(x[i, 0] > 0, lambda: bumped(t, i), lambda: t).at[0].add(t[i])
    ),
    "reshape": loop(lambda x, i, t: t.reshape(-1).at[i].add(1).at[2 * i].mul(2).reshape(t.shape)),
    "transpose": loop(lambda x, i, t: t.T.at[:, i].set(t[i - 1] * 0.5).T),
    "reversed blocks": loop(lambda x, i, t: t[::-1].reshape(-1, 4).at[i].add(1).reshape(t.shape)[::-1]),
    "gradient of a row": gradient(lambda x, i: x[i] ** 2),
    "gradient of two rows": gradient(lambda x, i: x[i] * x[i - 1]),
    "gradient of a gather": gradient(lambda x, i: jnp.sin(x[jnp.stack([i, i // 2, i])])),
}


@pytest.mark.parametrize("name", LOOPS)
def test_values_are_right(name):
    x = np.random.default_rng(0).standard_normal((13, 8), np.float32)
    got, expected = (jax.tree.leaves(jit(LOOPS[name])(x)) for jit in (xpujax.jit, jax.jit))
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", LOOPS)
def test_ten_times_the_rows_move_ten_times_the_bytes(name):
    reports = [
        xpujax.jit(LOOPS[name]).lower(jax.ShapeDtypeStruct((n, 64), "f4")).report() for n in (500, 5000)
    ]
    small, large = (report.bytes["global"] + report.bytes["l3"] for report in reports)
    assert large < 11 * small


def test_a_branch_spares_what_is_needed_after_it():
    def f(x, flag):
        y = jnp.exp(x)
        first, second = lax.cond(flag, lambda: (y.at[0].set(7), y), lambda: (y, y.at[1].add(y[0])))
        z = jnp.sin(x)
        return first, second, lax.cond(flag, lambda: z.at[2].set(7), lambda: z) + z

    for flag in (False, True):
        x = np.arange(4, dtype=np.float32)
        np.testing.assert_allclose(xpujax.jit(f)(x, flag), f(x, flag), rtol=1e-6)


def test_stacked_outputs_each_have_their_own_fill():
    stacked = xpujax.jit(lambda x: lax.scan(lambda c, _: (c + 1, (c, c * 2)), x, length=128)[1])
    report = stacked.lower(jax.ShapeDtypeStruct((1024, 1024), "f4")).report()
    assert report.peak_bytes <= (2 * 128 + 2) * 4 << 20
    assert not any(
        kernel.name.startswith("copy") and kernel.bytes["global"] > 8 << 20 for kernel in report.kernels
    )


def random_step(generator, depth=0):
    """A function from the tables so far, and an index, to one more table. It may use any earlier version."""
    a, b, shift = (generator.randrange(1, 100) for _ in range(3))
    kinds = ["set", "add", "where", "sum", "reshape", "transpose", "mix"] + ["cond", "cond", "loop"] * (
        depth < 2
    )
    kind = generator.choice(kinds)
    inner = [random_step(generator, depth + 1) for _ in range(2 * (kind in ("cond", "loop")))]

    def step(tables, i):
        t, other, row = tables[-1 - (a % 3 == 0) * a % len(tables)], tables[b % len(tables)], (i + shift) % 4
        match kind:
            case "set":
                return t.at[row].set(other[i % 4] + a)
            case "add":
                return t.at[jnp.stack([row, i % 2]), b % 6].add(other[0, row])
            case "where":
                return jnp.where(other[row] % 2 == 0, t, other)
            case "sum":
                return t + jnp.zeros_like(t).at[row].set(other[1])
            case "reshape":
                return t.reshape(3, 8).at[i % 3, 2:5].set(other[row, :3]).reshape(t.shape)
            case "transpose":
                return t.T.at[row].add(other[:, a % 6]).T
            case "mix":
                return t * 3 + other[row]
            case "cond":
                arms = [lambda: inner[0](tables, i), lambda: inner[1](tables, i), lambda: t]
                return lax.switch(other[0, row] % 3, arms)
            case "loop":
                return lax.fori_loop(0, 2, lambda j, t: inner[0]([other, t], i + j), t)

    return step


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_updates_agree_with_xla(seed):
    generator = random.Random(seed)
    steps = [random_step(generator) for _ in range(generator.randrange(2, 7))]
    kept = [generator.randrange(len(steps) + 2) for _ in range(2)]

    def trip(carried, i):
        tables = list(carried)
        for step in steps:
            tables.append(step(tables, i))
        return (tables[kept[0]], tables[-1]), tables[kept[1]][i % 4]

    def scanned(x, y):
        return lax.scan(trip, (x, y), jnp.arange(5))

    x, y = np.random.default_rng(seed).integers(0, 100, (2, 4, 6), np.int32)
    expected = jax.tree.leaves(jax.jit(scanned)(x, y))
    got = jax.tree.leaves(xpujax.jit(scanned, donate_argnums=seed % 2)(x, y))
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
