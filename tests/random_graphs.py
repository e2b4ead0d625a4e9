"""Seeded random programs.

Their values are small whole numbers, which every dtype here holds and sums exactly in any order. So the
results must equal the reference's to the bit, and no tolerance can hide a misplaced element.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DTYPES = ["float32"] * 4 + ["bfloat16", "float16", "float64", "int8", "int16", "int32", "int64"]
DTYPES += ["uint8", "uint16", "uint32", "uint64", "bool"]
EXTENTS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 31, 33, 64, 100, 130, 257, 1000, 5000]
MOST_ELEMENTS = 60_000
STEPS = []


def step(function):
    STEPS.append(function)
    return function


def random_shape(rng):
    while True:
        shape = tuple(
            rng.choice(EXTENTS[rng.random() < 0.9 :]) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4]))
        )
        if math.prod(max(n, 1) for n in shape) <= MOST_ELEMENTS:
            return shape


def random_array(rng, shape, dtype):
    lowest = 0 if np.dtype(dtype).kind in "ub" else -4
    return np.random.default_rng(rng.getrandbits(32)).integers(lowest, 5, shape).astype(dtype)


def tamed(x):
    """Back within 0 to 6, where the next op is exact again."""
    return x if x.dtype == bool else lax.rem(jnp.abs(x), jnp.array(7, x.dtype))


def summed(function, *operands):
    """Long sums are exact in float32, but not in a narrower float."""
    dtype = operands[0].dtype
    wide = jnp.int32 if dtype == jnp.bool_ else jnp.float32 if dtype in (jnp.bfloat16, jnp.float16) else dtype
    return tamed(function(*(x.astype(wide) for x in operands))).astype(dtype)


def some_axes(rng, x):
    return tuple(a for a in range(x.ndim) if rng.random() < 0.5)


@step
def binary(rng, x, new):
    other = new([n if rng.random() < 0.7 else 1 for n in x.shape], x.dtype)
    return tamed(rng.choice([jnp.add, jnp.multiply, jnp.maximum, jnp.minimum])(x, other))


@step
def choose(rng, x, new):
    return jnp.where(rng.choice([jnp.less, jnp.equal])(x, new(x.shape, x.dtype)), x, new(x.shape, x.dtype))


@step
def convert(rng, x, new):
    return tamed(x).astype(rng.choice(DTYPES))


@step
def add_iota(rng, x, new):
    return jnp.maximum(
        x, (lax.broadcasted_iota(jnp.int32, x.shape, rng.randrange(x.ndim)) % 5).astype(x.dtype)
    )


@step
def transpose(rng, x, new):
    return x.transpose(rng.sample(range(x.ndim), x.ndim))


@step
def reshape(rng, x, new):
    first = rng.choice([n for n in range(1, 200) if x.size % n == 0])
    second = rng.choice([n for n in range(1, 20) if x.size // first % n == 0])
    return x.reshape(
        rng.choice([(x.size,), (first, x.size // first), (first, x.size // first // second, second)])
    )


@step
def section(rng, x, new):
    return x[
        tuple(
            slice(rng.randint(0, n // 2), rng.randint(n // 2, n + 1) + 1, rng.choice([1, 1, 2]))
            for n in x.shape
        )
    ]


@step
def reverse(rng, x, new):
    return lax.rev(x, some_axes(rng, x))


@step
def pad(rng, x, new):
    edges = [(rng.randint(-min(n // 2, 2), 3), rng.randint(0, 2), rng.choice([0, 0, 0, 1])) for n in x.shape]
    return lax.pad(x, new((), x.dtype), edges)


@step
def concatenate(rng, x, new):
    axis = rng.randrange(x.ndim)
    shape = [rng.choice([0, 1, 5]) if a == axis else n for a, n in enumerate(x.shape)]
    return jnp.concatenate(rng.sample([x, new(shape, x.dtype), x], 3)[: rng.choice([2, 3])], axis)


@step
def broadcast(rng, x, new):
    axis = rng.randint(0, x.ndim)
    return jnp.repeat(jnp.expand_dims(x, axis), rng.choice([2, 3, 17]), axis)


@step
def total(rng, x, new):
    axes = some_axes(rng, x)
    return summed(lambda y: y.sum(axes, y.dtype), x)


@step
def against_own_reduction(rng, x, new):
    axes = some_axes(rng, x)
    peak = x == x.max(axes, keepdims=True, initial=False if x.dtype == bool else 0)
    return jnp.where(peak, x, summed(lambda y: y.sum(axes, y.dtype, keepdims=True), x))


@step
def arg_extremum(rng, x, new):
    return rng.choice([jnp.argmax, jnp.argmin])(x, rng.randrange(x.ndim)) % 101 if x.size else x


@step
def running_total(rng, x, new):
    axis, backwards = rng.randrange(x.ndim), rng.random() < 0.3
    return summed(lambda y: rng.choice([lax.cumsum, lax.cummax])(y, axis, backwards), x)


@step
def contract(rng, x, new):
    order = rng.sample(range(x.ndim), x.ndim)
    over, batch = order[: rng.choice([1, 1, 2])], order[2 : rng.choice([2, 3])]
    sizes = [x.shape[a] for a in over + batch] + [rng.choice([1, 3, 20, 70])]
    layout = rng.sample(range(len(sizes)), len(sizes))
    other = new([sizes[k] for k in layout], x.dtype)
    theirs = [layout.index(k) for k in range(len(sizes) - 1)]
    numbers = ((over, theirs[: len(over)]), (batch, theirs[len(over) :]))
    if jnp.issubdtype(x.dtype, jnp.floating):
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return tamed(lax.dot_general(x, other, numbers, preferred_element_type=wide)).astype(x.dtype)
    return summed(lambda a, b: lax.dot_general(a, b, numbers), x, other)


@step
def convolve(rng, x, new):
    if x.ndim < 3 or not x.size or x.shape[1] > 64:
        return x
    space = range(x.ndim - 2)
    weights = new([rng.choice([1, 4, 18]), x.shape[1], *(rng.randint(1, 3) for _ in space)], jnp.float32)
    strides = [rng.randint(1, 2) for _ in space]
    return tamed(lax.conv(tamed(x).astype(jnp.float32), weights, strides, "SAME")).astype(x.dtype)


@step
def pool(rng, x, new):
    if x.dtype == bool:
        return x
    window, strides = ([rng.randint(1, 2 + (most < 3)) for _ in x.shape] for most in (x.ndim, 3))
    return summed(lambda y: lax.reduce_window(y, np.zeros((), y.dtype), lax.add, window, strides, "SAME"), x)


@step
def gather(rng, x, new):
    axis = rng.randrange(x.ndim)
    return jnp.take(x, new([rng.choice([1, 3, 40])], jnp.int32) * 3, axis, mode="clip") if x.size else x


@step
def scatter(rng, x, new):
    places = new([rng.choice([1, 3, 40])], jnp.int32)
    if not x.size:
        return x
    return summed(
        lambda y, z: y.at[places].add(z, mode="drop"), x, new([*places.shape, *x.shape[1:]], x.dtype)
    )


@step
def dynamic_window(rng, x, new):
    starts = [[jnp.abs(new((), jnp.int32)) for _ in x.shape] for _ in range(2)]
    window = lax.dynamic_slice(x, starts[0], [rng.randint(min(n, 1), n) for n in x.shape])
    return lax.dynamic_update_slice(x, window, starts[1])


@step
def scan(rng, x, new):
    def advance(carry, row):
        return tamed(carry + row), carry

    return lax.scan(advance, new(x.shape[1:], x.dtype), x)[1] if x.shape[0] < 200 else x


@step
def loop_and_branch(rng, x, new):
    other, axes = new(x.shape, x.dtype), some_axes(rng, x)

    def body(state):
        count, a, b = state
        return count + 1, b, lax.cond(count % 2 == 0, lambda: tamed(a + b), lambda: lax.rev(a, axes))

    limit = new((), jnp.int32)
    return lax.while_loop(lambda state: state[0] < limit, body, (jnp.int32(0), x, other))[rng.choice([1, 2])]


def random_program(seed):
    """A function and its arguments. To be called, like the function, with 64-bit types enabled."""
    arguments = []

    def run(given):
        rng, supply = random.Random(seed), iter(given or ())

        def new(shape, dtype):
            array = random_array(rng, tuple(shape), dtype)
            if given is None:
                arguments.append(array)
            return jnp.asarray(array) if given is None else next(supply)

        values = [new(random_shape(rng), rng.choice(DTYPES))]
        for _ in range(rng.randint(2, 9)):
            x = rng.choice([values[-1], values[-1], rng.choice(values)])
            y = rng.choice(STEPS)(rng, x if x.ndim else x[None], new)
            twins = [v for v in values if (v.shape, v.dtype) == (y.shape, y.dtype)]
            y = jnp.maximum(y, rng.choice(twins)) if twins and rng.random() < 0.5 else y
            values.append(y if y.size <= 2 * MOST_ELEMENTS else x)
        return values[-1], rng.choice(values)

    jax.eval_shape(lambda: run(None))
    return lambda *given: run(given), arguments
