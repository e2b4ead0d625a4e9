import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax
from xpujax import kps

X = np.linspace(-2, 2, 24).reshape(4, 6).astype(np.float32)


def fused(x):
    y = x * 2
    y = jnp.log(y)  # here
    return jnp.sqrt(y - 9) + 1


def after_a_masked_nan(x):
    y = jnp.where(x > 0, jnp.log(x), 0)
    z = jnp.sqrt(x + 1)  # here
    return y + z


def before_a_reduction(x):
    y = jnp.sqrt(x)  # here
    return jax.nn.softmax(y)


def in_a_reduction(x):
    y = x * 1e30 * 1e30
    total = y.sum()  # here
    return total + 1


def in_a_product(x):
    y = x * 1e30 * 1e30
    z = y.T @ jnp.abs(x)  # here
    return jnp.tanh(z)


def in_an_epilogue(x):
    y = x @ x.T
    z = jnp.log(y)  # here
    return z * 2


def from_a_constant(x):
    y = x + 1
    z = jnp.where(y > 0, y, jnp.nan)  # here
    return z * 2


def in_a_later_trip(x):
    def body(_, y):
        y = y - 1
        return jnp.sqrt(y)  # here

    return lax.fori_loop(0, 9, body, x + 9)


def in_a_scatter(x):
    y = x * 1e30 * 1e30
    return jnp.zeros(6, x.dtype).at[jnp.array([0, 0, 0, 0])].add(y[:, 0])  # here


def in_a_library(x):
    y = jnp.where(x > 9, x, -jnp.inf)
    z = jax.nn.softmax(y)  # here
    return z + 1


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + ['# here' in line for line in lines].index(True)}: "


def failure(function, x, donate=(), **settings):
    with xpujax.options(**settings), pytest.raises(FloatingPointError) as caught:
        xpujax.jit(function, donate_argnums=donate)(x)
    assert isinstance(caught.value, xpujax.XpuError)
    return str(caught.value)


@pytest.mark.parametrize(
    "function",
    [
        *(fused, after_a_masked_nan, before_a_reduction, in_a_reduction, in_a_product, in_an_epilogue),
        *(from_a_constant, in_a_later_trip, in_a_scatter, in_a_library),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_it_names_the_line_that_made_the_nan(function, dtype):
    assert failure(function, X.astype(dtype), check_nan=True).startswith(marked_line(function))


@pytest.mark.parametrize("settings", [{"donate": 0}, {"sanitize": True}, {"debug_level": 0x11}])
def test_in_place_and_beside_other_checks(settings):
    message = failure(fused, X, check_nan=True, **settings)
    assert message.startswith(marked_line(fused) + "log made a NaN")
    assert "at [0, 0]" in message


def test_complex_numbers():
    def function(x):
        y = x * 0
        return y / y  # here

    assert failure(function, X.astype(np.complex64), check_nan=True).startswith(marked_line(function))


def overflows(x):
    y = x * 100
    z = jnp.exp(y)  # here
    return z + 1


def test_infinities_count_only_when_asked():
    with xpujax.options(check_nan=True):
        assert np.isinf(xpujax.jit(overflows)(X)).any()
    assert failure(overflows, X, check_inf=True).startswith(marked_line(overflows) + "exp made an infinity")


def test_an_infinite_input_does_not_excuse_a_nan():
    assert "made a NaN" in failure(lambda x: x * 0, X * np.inf, check_inf=True)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: jax.nn.softmax(jnp.where(jnp.tri(4, 6, dtype=bool), x, -jnp.inf)), X),
        (lambda x: jnp.where(x > 0, jnp.log(x), 0), X),
        (lambda x: (x @ x.T).at[0].set(1), X * np.nan),
        (lambda x: lax.scan(lambda c, row: (c + row, row), x[0], x), np.where(X < -1, np.nan, X)),
        (lambda x: jnp.concatenate([x, x + 1]).astype(jnp.float32), np.full(4, -1)),
    ],
)
def test_what_is_masked_or_inherited_is_clean(function, x):
    with xpujax.options(check_nan=True):
        jax.tree.map(np.testing.assert_array_equal, xpujax.jit(function)(x), unchecked(function, x))


def unchecked(function, x):
    with xpujax.options(check_nan=False):
        return xpujax.jit(function)(x)


@pytest.mark.parametrize("sanitize", [False, True])
def test_inside_a_hand_written_kernel(sanitize):
    def kernel(x, out):
        row = kps.local(6)
        kps.gm2lm(x[kps.core_id()], row)
        kps.elementwise_unary(row, row, lambda v: jnp.where(v > 0, jnp.log(v), -1))
        kps.elementwise_unary(row, row, jnp.sqrt)  # here
        kps.elementwise_unary(row, row, jnp.exp)
        kps.lm2gm(row, out[kps.core_id()])

    function = kps.call(kernel, X, clusters=1, cores=4)
    assert failure(function, X, check_nan=True, sanitize=sanitize).startswith(marked_line(kernel))
