"""Random programs under random shardings give what one device does.

They work on small integers, so every order of a sum gives the same bits.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.sharding import lower, mesh_of

pytestmark = pytest.mark.sweep

MESHES = [{"a": 8}, {"a": 2, "b": 4}, {"a": 2, "b": 2, "c": 2}, {"a": 3, "b": 2}]
N = 24

OPS = [
    lambda x, y: x @ y,
    lambda x, y: x.T @ y + y.T @ x,
    lambda x, y: x * y.T,
    lambda x, y: x - y.sum(0),
    lambda x, y: jnp.where(x > y.max(1, keepdims=True) - 2, x, y),
    lambda x, y: x + y.argmax(0),
    lambda x, y: jnp.roll(x, 5, 0) + y[::-1],
    lambda x, y: jnp.cumsum(x, 0) + jnp.sort(y, 1),
    lambda x, y: x[y[0] % N],
    lambda x, y: x.at[y[:, 1] % N].add(y),
    lambda x, y: jnp.concatenate([x[:7], y[7:]]),
    lambda x, y: x.reshape(4, -1).T.reshape(N, N) + y,
    lambda x, y: lax.dynamic_update_slice(x, y[:5, :9], (y[0, 0], y[1, 1])),
    lambda x, y: x + lax.top_k(y, 3)[0].sum(1, keepdims=True),
    lambda x, y: lax.reduce_window(x, 0, lax.add, (3, 2), (1, 1), "SAME"),
    lambda x, y: lax.fori_loop(0, 2, lambda k, z: (z @ y + k) % 7, x),
    lambda x, y: lax.scan(lambda held, row: ((held + row @ y) % 7,) * 2, x[0], x)[1],
    lambda x, y: lax.cond(x.sum() % 2 == 0, lambda: x @ y, lambda: y.T - x.min(0)),
    lambda x, y: lax.while_loop(lambda z: z.sum() > N * N, lambda z: z.T // 2, x + y),
    lambda x, y: jax.grad(lambda w: ((y @ w) ** 2).sum())(x.astype(jnp.float32)).astype(x.dtype),
]


def random_spec(rng, mesh):
    dimensions = [], [], []  # the last is for the axes that are left out
    for axis in rng.sample(mesh.axis_names, len(mesh.axis_names)):
        rng.choice(dimensions).append(axis)
    return P(*map(tuple, dimensions[:2]))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program(seed):
    rng = random.Random(seed)
    mesh = mesh_of(**rng.choice(MESHES))
    ops = [OPS[seed % len(OPS)], *rng.choices(OPS, k=2)]
    steps = [(op, rng.choices(range(3 + k), k=2), random_spec(rng, mesh)) for k, op in enumerate(ops)]

    def program(constrain, *values):
        for op, operands, spec in steps:
            values += (constrain(op(*(values[k] for k in operands)) % 7, spec),)
        return values[3:]

    def on_mesh(*values):
        return program(lambda x, spec: lax.with_sharding_constraint(x, NamedSharding(mesh, spec)), *values)

    arguments = list(np.random.default_rng(seed).integers(0, 7, (3, N, N), np.int32))
    donated = rng.sample(range(3), rng.randrange(3))
    lowered = lower(
        on_mesh, mesh, [random_spec(rng, mesh) for _ in arguments], *arguments, donate_argnums=donated
    )
    assert lowered.report().chips == mesh.size
    expected = jax.jit(lambda *values: program(lambda x, _: x, *values))(*arguments)
    np.testing.assert_array_equal(lowered.compile()(*arguments), expected)
