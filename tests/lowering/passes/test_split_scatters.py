"""Long scatters into small targets, which run on private copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax


def is_split(function, *arguments):
    passes = xpujax.jit(function).lower(*arguments).passes
    return bool(next(each for each in passes if each.name == "split-scatters").diff())


def whole_numbers(shape, dtype, low=-8, high=8):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize("sanitize", [False, True])
@pytest.mark.parametrize(
    ("method", "dtype", "count", "row"),
    [
        ("add", "int32", (4096,), ()),
        ("add", "float32", (4099,), ()),
        ("add", "float32", (2053,), (5,)),
        ("add", "uint8", (3, 1500), (2,)),
        ("add", "complex64", (2048,), ()),
        ("multiply", "int32", (1500,), ()),
        ("max", "float32", (1500, 3), ()),
        ("min", "int16", (1025,), (2, 20)),
        ("max", "bool", (1100,), ()),
    ],
)
def test_results_are_those_of_one_update_at_a_time(method, dtype, count, row, sanitize):
    def scatter(target, indices, updates):
        return getattr(target.at[indices], method)(updates)

    updates = whole_numbers(count + row, dtype)
    updates = updates | 1 if method == "multiply" else updates
    arguments = whole_numbers((20, *row), dtype), whole_numbers(count, "int32", -25, 25), updates
    with xpujax.options(sanitize=sanitize):
        np.testing.assert_array_equal(xpujax.jit(scatter)(*arguments), jax.jit(scatter)(*arguments))
    assert is_split(scatter, *arguments) == (dtype != "complex64")


def test_each_row_of_a_batch_has_its_own_histogram():
    histograms = jax.vmap(lambda row: jnp.bincount(row, length=7))
    rows = whole_numbers((3, 2001), "int32", 0, 7)
    assert is_split(histograms, rows)
    np.testing.assert_array_equal(xpujax.jit(histograms)(rows), [np.bincount(row) for row in rows])


def test_untouched_elements_keep_their_bits():
    target = np.array([0.0, -0.0, np.inf, np.nan, 1e-45], np.float32)
    result = xpujax.jit(lambda x, at: x.at[at].add(1))(target, np.zeros(2000, np.int32))
    assert result[0] == 2000
    assert np.asarray(result)[1:].tobytes() == target[1:].tobytes()


@pytest.mark.parametrize(("method", "dtype"), [("set", "float32"), ("add", "bfloat16")])
def test_updates_whose_order_decides_the_answer_stay_in_order(method, dtype):
    def scatter(indices, updates):
        return getattr(jnp.zeros(4, dtype).at[indices], method)(updates)

    assert not is_split(scatter, np.zeros(4096, np.int32), jnp.ones(4096, dtype))


def test_a_histogram_does_not_wait_for_each_element():
    histogram = xpujax.jit(lambda x: jnp.bincount(x, length=256))
    short, long = (
        histogram.lower(jax.ShapeDtypeStruct((n,), jnp.int32)).compile().report() for n in (1000, 1_000_000)
    )
    assert long.seconds < 10 * short.seconds
