import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax
from benchmarks import workloads
from xpujax.runtime.native import commands

S = jax.ShapeDtypeStruct


@pytest.fixture
def skipping():
    with xpujax.options(skip_run=True):
        yield


@pytest.mark.sweep
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_it_accounts_as_a_real_run_does_and_that_run_makes_no_nan(name):
    function, shapes = workloads.build(name)
    jitted = xpujax.jit(function)
    with xpujax.options(verify=False):
        with xpujax.options(check_nan=True), xpujax.profile() as real:
            jitted(*workloads.fill(shapes))
        with xpujax.options(skip_run=True), xpujax.profile() as skipped:
            jitted(*shapes)
    assert real.report().kernels
    assert real.report().to_json() == skipped.report().to_json()


def test_it_backs_no_buffer_and_translates_no_kernel(skipping, monkeypatch):
    monkeypatch.setattr(commands, "load_kernels", None)
    step = xpujax.jit(lambda x: jnp.tanh(x @ x), donate_argnums=0)
    tracemalloc.start()
    try:
        y = step(step(S((40000, 40000), "float32")))
        with pytest.warns(RuntimeWarning):
            assert np.asarray(y)[-1, -1] == 0
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert (y.shape, y.dtype, y.nbytes) == ((40000, 40000), np.float32, 6_400_000_000)


def test_results_read_as_zeros_with_one_warning(skipping):
    x, total = xpujax.jit(lambda x: (x + 1, x.sum() + 1))(np.ones(3, jnp.bfloat16))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.block_until_ready(x), repr(x), len(x)
        assert not caught
        np.testing.assert_array_equal(np.array(x), np.zeros(3, jnp.bfloat16), strict=True)
        assert (float(total), f"{total:.1f}", total.item(), x[1], jnp.sum(x), total + 2) == (
            0,
            "0.0",
            0,
            0,
            0,
            2,
        )
        total += 3
        assert total == 3
    assert [warning.filename for warning in caught] == [__file__]


def test_a_result_is_never_a_size(skipping):
    with pytest.raises(TypeError, match="not computed"):
        range(xpujax.jit(lambda x: x.sum())(np.arange(3)))


def test_results_feed_other_functions_and_transformations(skipping):
    key, x, weak = xpujax.jit(lambda key: (jax.random.split(key)[0], jax.random.normal(key, (4, 3)), 1.0))(
        jax.random.key(0)
    )
    total = xpujax.jit(lambda x: jnp.sin(x).sum())
    assert jax.random.split(key).shape == (2,)
    assert (jax.grad(total)(x).shape, jax.vmap(total)(x).shape) == ((4, 3), (4,))
    assert xpujax.jit(lambda w, y: w * y)(weak, S((2,), "bfloat16")).dtype == jnp.bfloat16
    assert total.lower(x).compile()(x).shape == ()


def test_a_module_takes_shapes_and_checks_them(skipping):
    executable = xpujax.from_stablehlo(jax.jit(jnp.sin).lower(S((5,), "float32")).as_text()).compile()
    assert executable(*executable(S((5,), "float32")))[0].shape == (5,)
    with pytest.raises(TypeError, match="compiled as"):
        executable(S((6,), "float32"))
    with xpujax.options(skip_run=False), pytest.raises(TypeError, match="holds no data"):
        executable(S((5,), "float32"))


def test_a_real_run_refuses_shapes():
    with pytest.raises(TypeError, match="argument 1 is a ShapeDtypeStruct, which holds no data"):
        xpujax.jit(jnp.add)(1.0, S((5,), "float32"))


def test_too_large_a_program_is_refused(skipping):
    with pytest.raises(xpujax.OutOfMemoryError):
        xpujax.jit(jnp.sin)(S((5 << 30,), "float32"))


def test_counted_loops_are_not_walked(skipping):
    def function(x):
        inner = lambda x, _: (lax.fori_loop(5, 10**9, lambda _, y: jnp.sin(y), x), None)  # noqa: E731
        return lax.scan(inner, x, length=10**6)[0]

    with xpujax.profile() as profile:
        xpujax.jit(function)(S((8,), "float32"))
    report = profile.report()
    assert [k.launches for k in report.kernels if "sine" in k.name] == [10**6 * (10**9 - 5)]
    assert not report.assumptions


def test_data_never_decides_a_loop_or_a_branch(skipping):
    def function(x, n):
        x = lax.fori_loop(0, n, lambda _, y: jnp.tanh(y), x)
        return lax.switch(n, [jnp.sin, lambda y: y @ y @ y, jnp.cos], x)

    with xpujax.profile() as profile:
        xpujax.jit(function)(np.ones((64, 64), np.float32), 0)
    report = profile.report()
    names = [kernel.name for kernel in report.kernels for _ in range(kernel.launches)]
    assert [sum(op in name for name in names) for op in ("tanh", "dot", "sine")] == [1, 2, 0]
    line = function.__code__.co_firstlineno
    assert report.assumptions == [
        f"{__file__}:{line + 1}: a while loop's length depends on data; one trip is counted",
        f"{__file__}:{line + 2}: a branch depends on data; its slowest arm, number 1, is counted",
    ]


def test_callbacks_are_counted_but_not_called(skipping):
    calls = []
    with xpujax.profile() as profile:
        xpujax.jit(lambda x: jax.debug.callback(calls.append, x))(1.0)
    assert (calls, [step.calls for step in profile.report().host_steps]) == ([], [1])


@pytest.mark.parametrize(
    ("text", "skips"), [("1", True), (" TRUE\r", True), ("0", False), ("false", False), ("", False)]
)
@pytest.mark.parametrize("simulator", ["", "1"])
def test_the_variable(monkeypatch, text, skips, simulator):
    monkeypatch.setenv("XPUSIM_SKIP_RUN", text)
    monkeypatch.setenv("XPU_SIMULATOR_MODE", simulator)
    assert isinstance(xpujax.jit(jnp.sin)(1.0), jax.Array) != skips
