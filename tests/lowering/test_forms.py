"""Forms of one op that are compiled in different ways give the CPU's values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xpujax
from tests.agreement import xla_jit
from tests.lowering.loops.differences import normal


def assert_as_on_the_cpu(function, *arguments, tolerance=0, chip="xpu2"):
    with xpujax.options(sanitize=True, chip=chip):
        results = xpujax.jit(function)(*arguments)
    for own, right in zip(*map(jax.tree.leaves, (results, xla_jit(function)(*arguments))), strict=True):
        np.testing.assert_allclose(np.asarray(own), np.asarray(right), rtol=0, atol=tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "k"), [("float32", 257), ("float32", 700), ("int32", 300), ("int8", 450)])
def test_top_k_in_rounds_keeps_ties_in_order(dtype, k):
    x = np.random.default_rng(0).integers(-20, 20, (3, 30_000)).astype(dtype)
    limits = (-np.inf, np.inf) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x[1], x[2, :-100] = limits[0], limits[0]
    x[1, ::150] = limits[1]
    top = functools.partial(lax.top_k, k=k)
    assert xpujax.jit(top).lower(x).as_text("graph").count("= top") > 1
    assert_as_on_the_cpu(top, x)


@pytest.mark.parametrize("by", [-700, -1, 0, 5, 332, 333])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_roll_by_data(by, axis):
    assert_as_on_the_cpu(lambda x, by: jnp.roll(x, by, axis), *normal(0, (70, 333)), np.int32(by))


@pytest.mark.parametrize(
    ("start", "stop", "step"), [(0, None, 2), (1, None, 2), (2, None, 3), (0, -9, 2), (5, None, 4)]
)
@pytest.mark.parametrize("width", [40, 41])
def test_strided_updates(start, stop, step, width):
    columns = slice(start, stop, step)
    x, new = normal(1, (5, 3, width), (5, 3, len(range(width)[columns])))

    def updates(x, new):
        return (
            x.at[..., columns].set(new),
            x.at[..., columns].mul(new),
            x.at[:, 1, columns].set(0),
            x[..., np.arange(width)[columns]],
        )

    assert_as_on_the_cpu(updates, x, new)


@pytest.mark.parametrize(
    ("size", "stride"), [((3, 3), (2, 2)), ((5, 2), (3, 4)), ((1, 7), (2, 1)), ((4, 5), (2, 2))]
)
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_transposed_convolution_multiplies_no_inserted_zero(size, stride, padding):
    x, w = normal(2, (2, 5, 6, 3), (*size, 3, 4))
    x[1, 2, 3, 0] = np.nan  # it reaches the results that it does on the CPU, and no others
    assert_as_on_the_cpu(lambda x, w: lax.conv_transpose(x, w, stride, padding), x, w, tolerance=1e-5)


def test_a_bfloat16_sum_of_many_terms_does_not_stall():
    total = functools.partial(jax.ops.segment_sum, num_segments=2)
    result = xpujax.jit(total)(np.ones((4096, 40), jnp.bfloat16), np.arange(4096) % 2)
    np.testing.assert_array_equal(np.asarray(result, "f4"), np.full((2, 40), 2048))


@pytest.mark.parametrize("rows", [7, 4000])
def test_a_complex_scatter(rows):
    random = np.random.default_rng(3)
    x, new = (random.integers(-9, 9, (n, 5, 2)).astype("f4").view("complex64")[..., 0] for n in (rows, 900))
    at = random.integers(-2, rows + 2, 900)
    assert_as_on_the_cpu(lambda x, at, new: (x.at[at].add(new), x.at[at[:3]].mul(new[:3])), x, at, new)


RAGGED_SPECS = {"whole": (P(), P()), "tokens": (P("d"), P()), "experts": (P(), P("d"))}


def sharded_ragged_product(split):
    mesh = AbstractMesh((2,), ("d",), (AxisType.Auto,))

    def product(x, w, sizes):
        x, w = (
            lax.with_sharding_constraint(y, NamedSharding(mesh, spec))
            for y, spec in zip((x, w), RAGGED_SPECS[split], strict=True)
        )
        return lax.ragged_dot(x, w, sizes)

    return xpujax.jit(product)


@pytest.mark.parametrize("sizes", [[100, 0, 250, 130], [3, 4, 0, 0], [0, 0, 0, 299], [0, 0, 0, 0]])
@pytest.mark.parametrize("split", RAGGED_SPECS)
def test_a_sharded_ragged_product(sizes, split):
    arguments = *normal(4, (480, 70), (4, 70, 66)), np.array(sizes, "int32")
    expected = xla_jit(lax.ragged_dot)(*arguments)
    with xpujax.options(sanitize=True):
        np.testing.assert_allclose(sharded_ragged_product(split)(*arguments), expected, atol=1e-4)


GATHERED_STARTS = pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    strict=True,
    reason="4x the work: JAX 0.10 finds the groups' starts by a gather of their ends, which is not matched",
)


@pytest.mark.parametrize("split", ["whole", "tokens", pytest.param("experts", marks=GATHERED_STARTS)])
def test_a_sharded_ragged_product_does_only_its_share(split):
    lowered = sharded_ragged_product(split).lower(*normal(4, (480, 70), (4, 70, 66)), np.zeros(4, "int32"))
    assert lowered.report().matrix_flops == 2 * 480 * 70 * 66 / (1 if split == "whole" else 2)


def paged(q, pages, table):
    k = pages[table].reshape(len(table), -1, *pages.shape[2:])
    return jax.nn.dot_product_attention(q, k, k)


OPERANDS = {
    "an expert chosen by data": (
        lambda x, w, at: jnp.einsum("bk,bkn->bn", x, w[at]),
        (5, 90),
        (3, 90, 70),
        (5,),
    ),
    "a slice at a computed place": (
        lambda x, w, at: x @ lax.dynamic_slice(w, (at[0], at[1]), (90, 70)),
        *((66, 90), (100, 80), (2,)),
    ),
    "gathered rows": (lambda x, w, at: w[at] @ x, (90, 70), (20, 90), (75,)),
    "pages": (paged, (3, 1, 4, 16), (9, 16, 2, 16), (3, 40)),
}


@pytest.mark.parametrize(("name", "chip"), itertools.product(OPERANDS, ["xpu2", "tests/tiny_chip.toml"]))
def test_operands_at_places_from_data(name, chip):
    function, *shapes, indices = OPERANDS[name]
    at = np.random.default_rng(5).integers(-3, 12, indices)
    assert_as_on_the_cpu(function, *normal(5, *shapes), at, tolerance=1e-4, chip=chip)


def test_a_paged_cache_is_not_copied():
    shapes = [((64, 1, 8, 128), "bfloat16"), ((32768, 16, 1, 128), "bfloat16"), ((64, 512), "int32")]
    with xpujax.options(chip="xpu3"):
        q, pages, table = (jax.ShapeDtypeStruct(*x) for x in shapes)
        own = xpujax.jit(paged).lower(q, pages, table).report()
        cache = jax.ShapeDtypeStruct((64, 8192, 1, 128), "bfloat16")
        plain = xpujax.jit(lambda q, k: jax.nn.dot_product_attention(q, k, k)).lower(q, cache).report()
    assert own.seconds < 1.3 * plain.seconds and own.peak_bytes < 1.05 * plain.peak_bytes


@pytest.mark.parametrize("layers", [2, 80, 500])
def test_a_layer_of_a_quantised_cache_is_not_copied_however_deep_the_stack(layers):
    def attend(q, cache, scale):
        k = cache[1].astype(q.dtype) * scale[1]
        return jax.nn.dot_product_attention(q, k, k)

    rows = (layers, 16, 8192, 1)
    shapes = [((16, 1, 8, 128), "bfloat16"), ((*rows, 128), "int8"), ((*rows, 1), "bfloat16")]
    with xpujax.options(chip="xpu3"):
        report = xpujax.jit(attend).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).report()
    assert [kernel.name for kernel in report.kernels if "attention" not in kernel.name] == []


@pytest.mark.parametrize("log", [lambda old, new: new, lambda old, new: old, lambda old, new: new - old])
def test_an_update_beside_a_norm_gives_the_right_values_in_place(log):
    def step(w, change):
        return w - change, jnp.square(log(w, w - change)).sum()

    w, change = normal(6, (300, 1001), (300, 1001))
    for sanitize in (False, True):
        with xpujax.options(sanitize=sanitize):
            new, total = xpujax.jit(step, donate_argnums=0)(jnp.array(w), change)
        np.testing.assert_array_equal(new, w - change)
        np.testing.assert_allclose(total, np.square(log(w, w - change), dtype=float).sum(), rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 5])
def test_of_many_updates_that_overwrite_a_row_the_last_wins(rows):
    x, new = normal(7, (3, rows, 6), (3, 5000, 6))
    at = np.random.default_rng(7).integers(-rows - 1, rows + 2, (3, 5000))
    at[1] = rows
    overwrite = jax.vmap(lambda x, at, new: x.at[at].set(new))
    assert "copies of the target" in str(
        [launch.notes for launch in xpujax.jit(overwrite).lower(x, at, new).program.launches]
    )
    assert_as_on_the_cpu(overwrite, x, at, new)


@pytest.mark.parametrize("size", [0, 77, 300])
def test_a_ragged_product_of_one_group_leaves_out_the_spare_rows(size):
    def loss(x, w, sizes):
        return jnp.square(lax.ragged_dot(x, w, xpujax.assume(sizes, 100))).sum()

    arguments = *normal(8, (300, 70), (1, 70, 66)), np.int32([size])
    function = jax.grad(loss, (0, 1))
    assert_as_on_the_cpu(function, *arguments, tolerance=5e-3)
    assert xpujax.jit(function).lower(*arguments).report().matrix_flops == 3 * 2 * 100 * 70 * 66
