import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax
from examples import kernels


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def check(ours, theirs, *arguments, tolerance=1e-5):
    """The kernel agrees with JAX, is clean, and gives the same bits under the sanitizers."""
    compiled = xpujax.jit(ours)
    plain = jax.tree.leaves(compiled(*arguments))
    with xpujax.options(sanitize=True):
        checked = jax.tree.leaves(compiled(*arguments))
    for x, y, expected in zip(plain, checked, jax.tree.leaves(theirs(*arguments)), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)
        scale = max(float(np.abs(expected).max()), 1)
        np.testing.assert_allclose(x, expected, rtol=0, atol=tolerance * scale, strict=True)


@pytest.mark.parametrize(
    "shapes",
    [[(1,), (1,)], [(401, 333), (333,)], [(7, 1, 5), (3, 1)], [(9, 301, 67), (9, 1, 67)], [(), (20_011,)]],
)
def test_broadcast_add(shapes):
    check(kernels.broadcast_add, np.add, *(normal(*shape) for shape in shapes), tolerance=0)


@pytest.mark.parametrize("shape", [(1, 1), (13, 4099), (67, 45)])
def test_row_and_column_sums(shape):
    both = lambda x: (kernels.row_sum(x), kernels.column_sum(x))  # noqa: E731
    check(both, lambda x: (x.sum(1), x.sum(0)), normal(*shape))


@pytest.mark.parametrize("shape", [(1, 1), (1031, 77), (5, 1024), (3, 2500)])
def test_softmax(shape):
    check(kernels.softmax, jax.jit(jax.nn.softmax), 30 * normal(*shape), tolerance=1e-6)


@pytest.mark.parametrize("shape", [(3, 7), (601, 330)])
def test_layer_norm_and_its_gradient(shape):
    def plain(x, gain, bias):
        return (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias

    def with_gradient(function):
        def run(*arguments):
            y, pull_back = jax.vjp(function, *arguments)
            return y, pull_back(jnp.sin(y))

        return run

    gain, bias = normal(2, shape[1])
    check(with_gradient(kernels.layer_norm), jax.jit(with_gradient(plain)), normal(*shape), gain, bias)


@pytest.mark.parametrize(
    "m, k, n, dtype", [(1, 1, 1, "float32"), (257, 130, 391, "float32"), (100, 300, 7, jnp.bfloat16)]
)
def test_matmul(m, k, n, dtype):
    product = lambda a, b: a.astype(np.float32) @ b.astype(np.float32)  # noqa: E731
    check(kernels.matmul, product, normal(m, k, dtype=dtype), normal(k, n, dtype=dtype))


@pytest.mark.parametrize("count, bins", [(1, 1), (70_001, 101), (300, 1024)])
def test_histogram(count, bins):
    labels = np.random.default_rng(0).integers(-2, bins + 2, count, np.int32)
    expected = np.bincount(labels[(labels >= 0) & (labels < bins)], minlength=bins).astype(np.int32)
    check(lambda x: kernels.histogram(x, bins), lambda _: expected, labels, tolerance=0)
