"""Small programs of kinds that back ends get wrong. The values follow from StableHLO's specification."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax

NAN, INF = np.nan, np.inf


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def bf16(values):
    return np.array(values, jnp.bfloat16)


# A function, its arguments and its results.
CASES = {
    "bf16_is_not_an_integer": (
        lambda a, b: (a @ b, a < b),
        (bf16([-5, 2.5]), bf16([-2, 2])),
        (15, [True, False]),
    ),
    "nan_wins_a_reduction": (lambda x: (x.max(), x.argmax(), x.argmin()), (f32([6, NAN, 8]),), (NAN, 1, 1)),
    "float_to_int_saturates": (
        lambda x: x.astype(jnp.int8),
        (f32([INF, 510, -200, NAN]),),
        ([127, 127, -128, 0],),
    ),
    "column_update": (lambda x: x.at[:, 0].set(x[:, 0] * 5), (f32([[1, 2], [3, 4]]),), ([[5, 2], [15, 4]],)),
    "repeated_scatter_index": (
        lambda u, i: jnp.zeros(4).at[i].add(u),
        (f32([1, 2, 3]), i32([0, 2, 0])),
        ([4, 0, 2, 0],),
    ),
    "gather_clamps": (lambda x, i: x[i], (f32(range(10)), i32([100])), ([9],)),
    "nested_slice_clamps": (
        lambda x, i, j: lax.dynamic_slice(lax.dynamic_slice(x, (i,), (4,)), (j,), (1,)),
        (f32(range(10)), i32(9), i32(0)),
        ([6],),
    ),
    "empty_input_full_output": (
        lambda a, b, c: (a @ b, jnp.pad(c, 1, constant_values=7), c.sum()),
        (f32(np.ones((2, 0))), f32(np.ones((0, 3))), f32([])),
        (np.zeros((2, 3)), [7, 7], 0),
    ),
    "matmul_keeps_float32": (
        lambda a, b: jnp.dot(a, b, precision="highest"),
        (f32([[1 + 2**-12]]), f32([[1]])),
        ([[1 + 2**-12]],),
    ),
    "bf16_accumulates_wide": (lambda a: a @ a, (bf16(np.ones(4096)),), (4096,)),
    "ragged_last_tile": (lambda x: (x.max(), x.sum()), (-f32(range(1, 131)),), (-1, -8515)),
}


@pytest.mark.parametrize("name", CASES)
def test_gives_the_specified_value(name):
    function, arguments, expected = CASES[name]
    for actual, right in zip(jax.tree.leaves(xpujax.jit(function)(*arguments)), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(actual).astype(float), np.asarray(right, float), strict=True)
