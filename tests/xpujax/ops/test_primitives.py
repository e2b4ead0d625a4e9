import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import mlir

import xpujax
from xpujax import ops

rng = np.random.default_rng(0)
same = functools.partial(np.testing.assert_array_equal)
both_jits = pytest.mark.parametrize("jit", [xpujax.jit, jax.jit], ids=["xpu", "portable"])
ARRAYS = {
    "matrix": rng.integers(-2, 3, (3, 5)).astype(np.float32),
    "long": rng.integers(0, 3, (7, 11, 41)).astype(np.int8),
    "odd floats": np.array([np.nan, -0.0, np.inf, 0, -np.nan, -1, -1], jnp.bfloat16),
    "none": np.zeros(4, bool),
    "empty": np.zeros((2, 0), np.float32),
    "scalar": np.array(3, np.int32),
}
arrays = pytest.mark.parametrize("x", ARRAYS.values(), ids=ARRAYS)


def wide(x):
    return np.asarray(x).astype(np.float64)


def padded(x, size):
    return np.concatenate([x, np.zeros((size, *x.shape[1:]), x.dtype)])[:size]


@arrays
def test_eager_calls_give_the_exact_size(x):
    same(ops.nonzero(x), np.argwhere(x).astype(np.int32), strict=True)
    selected = ops.masked_select(x, x != 0)
    assert selected.dtype == x.dtype
    same(wide(selected), wide(x)[x != 0], strict=True)
    extras = {"return_index": True, "return_inverse": True, "return_counts": True}
    for ours, right in zip(ops.unique(x, **extras), np.unique(wide(x), **extras), strict=True):
        same(wide(ours), wide(right), strict=True)


@both_jits
@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, None) for name in ARRAYS), ("matrix", 0), ("matrix", 2), ("matrix", 20), ("empty", 2)],
)
def test_traced_calls_are_padded_and_give_the_count(jit, name, size):
    x = ARRAYS[name]
    results = jit(
        lambda x: (
            ops.nonzero(x, size=size),
            ops.masked_select(x, x != 0, size=size),
            ops.unique(x, size=size),
        )
    )(x)
    for (values, count), right in zip(
        results, (np.argwhere(x), wide(x)[x != 0], np.unique(wide(x))), strict=True
    ):
        same(wide(values), wide(padded(right, x.size if size is None else size)), strict=True)
        assert count == len(right)


@both_jits
def test_the_extras_of_unique_under_a_trace(jit):
    unique = functools.partial(ops.unique, return_index=True, return_inverse=True, return_counts=True)
    x = np.array([5, 1, 5, 9, 1, 1])
    results = [[x.tolist() for x in jit(functools.partial(unique, size=size))(x)] for size in (2, 4)]
    assert results[0] == [[1, 5], [1, 0], [1, 0, 1, 2, 0, 0], [3, 2], 3]
    assert results[1] == [[1, 5, 9, 0], [1, 0, 3, 0], [1, 0, 1, 2, 0, 0], [3, 2, 1, 0], 3]


def test_lists_broadcasts_and_an_eager_size():
    same(ops.masked_select([[1, 2], [3, 4]], [True, False]), [1, 3])
    assert [x.tolist() for x in ops.nonzero([0, 7, 7], size=1)] == [[[1]], 2]


def test_64_bit_indices():
    with jax.enable_x64(True):
        assert ops.nonzero(np.ones((2, 2))).dtype == jax.jit(ops.unique)(np.ones(2))[1].dtype == np.int64


def reference_loss(x, label, ignore_index=-100, normalize=False):
    x, kept = wide(x), label != ignore_index
    return np.where(kept, np.logaddexp(0, x) - x * label, 0) / (max(kept.sum(), 1) if normalize else 1)


LOGITS = np.array([[-90, -1, 0, 2], [90, 0.5, -3, 1]], np.float32)
LABELS = np.array([[1, 0, 1, -100], [0, 0.25, -100, -100]], np.float32)


@pytest.mark.parametrize("jit", [lambda f: f, xpujax.jit, jax.jit], ids=["eager", "xpu", "portable"])
@pytest.mark.parametrize(
    ("labels", "params"),
    [
        (LABELS, {}),
        (LABELS, {"normalize": True}),
        (np.array([[1, 0, 2, 2]] * 2), {"ignore_index": 2, "normalize": True}),
        (np.full((2, 4), -100), {"normalize": True}),
    ],
)
def test_the_loss(jit, labels, params):
    loss = jit(functools.partial(ops.sigmoid_cross_entropy_with_logits, **params))(LOGITS, labels)
    np.testing.assert_allclose(loss, reference_loss(LOGITS, labels, **params), rtol=1e-6, atol=1e-30)


def test_a_narrow_loss_counts_its_labels_exactly():
    loss = ops.sigmoid_cross_entropy_with_logits(np.zeros(1001, jnp.bfloat16), np.ones(1001), normalize=True)
    same(loss, np.full(1001, np.log(2) / 1001, jnp.bfloat16), strict=True)


@both_jits
def test_the_gradient_of_the_loss_is_right_at_zero_and_where_ignored(jit):
    logits = np.where(LABELS == -100, np.inf, LOGITS)
    total = lambda x, z: ops.sigmoid_cross_entropy_with_logits(x, z, normalize=True).sum()  # noqa: E731
    by_logit, by_label = jit(jax.grad(total, (0, 1)))(logits, LABELS)
    expected = np.where(LABELS == -100, 0, 1 / (1 + np.exp(-wide(LOGITS))) - LABELS) / 5
    np.testing.assert_allclose(by_logit, expected, atol=1e-7)
    np.testing.assert_allclose(by_label, np.where(LABELS == -100, 0, -LOGITS) / 5, rtol=1e-6)


SPACED = np.array([[0.5, -1, 2], [1.5, -0.5, 1]], np.float32)
FUNCTIONS = {
    "nonzero": lambda x: x * ops.nonzero(x)[1],
    "masked_select": lambda x: ops.masked_select(x, x > 0, size=3)[0] ** 2,
    "unique": lambda x: ops.unique(x, size=7)[0] ** 2,
    "loss": lambda x: ops.sigmoid_cross_entropy_with_logits(x, jnp.where(x > 1.2, -100, 1), normalize=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_agree_with_differences(name):
    function = lambda x: jnp.sin(FUNCTIONS[name](x)).sum()  # noqa: E731
    steps = 1e-2 * np.eye(6, dtype=np.float32).reshape(6, 2, 3)

    @jax.jit
    def derivatives(x):
        above, below = (jax.vmap(jax.value_and_grad(function))(x + sign * steps) for sign in (1, -1))
        differences = [(a - b) / 2e-2 for a, b in zip(above, below, strict=True)]
        return (jax.jacfwd(function)(x), jax.jacrev(jax.grad(function))(x)), differences

    for exact, estimate in zip(*derivatives(SPACED), strict=True):
        assert np.any(exact)
        np.testing.assert_allclose(exact.reshape(estimate.shape), estimate, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_batches_and_gradients_on_the_chip(name):
    function = jax.value_and_grad(lambda x: jnp.sin(FUNCTIONS[name](x)).sum())
    batch = np.stack([SPACED, -SPACED, SPACED + 1, SPACED * 3], -1).reshape(2, 3, 2, 2)
    values, gradients = xpujax.jit(jax.vmap(jax.vmap(function, 2), 2))(batch)
    for index in np.ndindex(2, 2):
        value, gradient = jax.jit(function)(batch[(..., *index)])
        np.testing.assert_allclose(values[index], value, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(gradients[index], gradient, rtol=1e-5, atol=1e-6)


def test_transformations_outside_any_jit():
    masks = np.array([[True, False, True], [False, False, True]])
    values, counts = jax.vmap(lambda mask: ops.masked_select(SPACED[0], mask))(masks)
    assert (values.tolist(), counts.tolist()) == ([[0.5, 2, 0], [2, 0, 0]], [2, 1])
    same(jax.grad(lambda x: ops.masked_select(x, masks)[0].sum())(SPACED), masks)


def test_they_are_primitives_with_no_host_step():
    def function(x):
        return ops.nonzero(x), ops.unique(x), FUNCTIONS["masked_select"](x), FUNCTIONS["loss"](x)

    lowered = xpujax.jit(function).lower(SPACED)
    for name in ("nonzero", "masked_select", "unique", "sigmoid_cross_entropy"):
        assert f"xpu_{name}[" in lowered.as_text("jaxpr")
    assert not lowered.report().host_steps
    assert "callback" not in jax.jit(function).lower(SPACED).as_text()


def test_under_skip_run_the_count_is_the_element_count():
    x = jax.ShapeDtypeStruct((3000, 5000), np.float32)
    with xpujax.options(skip_run=True), xpujax.profile() as profile:
        assert ops.nonzero(x).shape == (15_000_000, 2)
        assert ops.nonzero(np.zeros((2, 3, 4))).shape == (24, 3)
        assert ops.masked_select(x, jax.ShapeDtypeStruct((5000,), bool)).shape == (15_000_000,)
        assert ops.unique(ops.sigmoid_cross_entropy_with_logits(x, x, normalize=True)).shape == (15_000_000,)
    assert profile.report().seconds > 0


def test_eager_calls_take_the_line_of_each_caller(capsys):
    with xpujax.options(debug_level=1), xpujax.profile() as profile:
        ops.nonzero(SPACED)
        ops.nonzero(SPACED)
        line = sys._getframe().f_lineno
    expected = {f"{__file__}:{line - 2}", f"{__file__}:{line - 1}"}
    assert {kernel.source for kernel in profile.report().kernels} == expected
    assert {int(text.rpartition(":")[2]) for text in capsys.readouterr().err.splitlines()} == {
        line - 2,
        line - 1,
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.masked_select(SPACED, SPACED), "boolean mask"),
        (lambda: ops.masked_select(SPACED, np.ones(4, bool)), "broadcast"),
        (lambda: ops.nonzero(SPACED, size=-1), "size of 0 or more"),
        (lambda: ops.nonzero(jax.ShapeDtypeStruct((1 << 31,), bool)), "jax_enable_x64"),
        (lambda: ops.unique(SPACED * 1j), "real numbers"),
        (lambda: ops.sigmoid_cross_entropy_with_logits(SPACED, SPACED[0]), "one shape"),
        (lambda: ops.sigmoid_cross_entropy_with_logits([1], [1]), "floats"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_users_primitive_has_a_lowering_for_each_device():
    primitive = core.Primitive("which_device")
    primitive.def_abstract_eval(lambda x, *, step: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x, *, step: x - step, multiple_results=False))
    ops.register_lowering(primitive, lambda x, *, step: x + step)
    function = functools.partial(primitive.bind, step=2)
    assert (xpujax.jit(function)(10), jax.jit(function)(10)) == (12, 8)
