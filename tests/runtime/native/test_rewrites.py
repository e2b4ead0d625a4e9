"""Each rewrite for the host, on against off: it changes the code, and no bit of the results."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import xpujax
from xpujax.runtime.execute.loaded import LoadedProgram
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import F32
from xpujax.runtime.ir.expr import FALSE, ZERO, arg, const, counter
from xpujax.runtime.ir.isa import Buffer, Space, Tile
from xpujax.runtime.ir.program import Launch, Program, Role, Storage, Tensor
from xpujax.runtime.ir.source import UNKNOWN
from xpujax.runtime.native import rewrites
from xpujax.runtime.native.host import host
from xpujax.runtime.native.rewrites import HOST_REWRITES, rewritten_body, rewritten_program
from xpujax.runtime.options import current_options


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def host_code(program, disabled=()):
    target = host("native", disabled)
    return [rewritten_body(launch.kernel, target) for launch in rewritten_program(program, target).launches]


def on_and_off(program, arguments, *names):
    """Asserts that the results are the same without those rewrites. Gives whether the code is not."""

    def results(disabled):
        (made,) = LoadedProgram(program, disabled_passes=disabled).run([arguments], current_options())
        return [x.tobytes() for x in made]

    assert results(()) == results(names)
    return host_code(program) != host_code(program, names)


# Compiled kernels, and ones that Pallas writes


def window_sums(x):
    return [lax.reduce_window(x, 0.0, lax.add, (1, n), (1, 1), "VALID") for n in (17, 20)]


def gram(x):
    x = lax.optimization_barrier(x)
    return x.T @ x


def small_products(x):
    matrices = x.reshape(-1)[: x.size // 16 * 16].reshape(-1, 4, 4)
    return matrices @ matrices


def running_mean(x):
    return lax.scan(lambda mean, item: (0.9 * mean + item, mean), x[0], x)


def swapping(x):
    return lax.fori_loop(0, 7, lambda i, pair: (pair[1], jnp.tanh(pair[0]) + x[i]), (x[0], x[1]))


def nested(x):
    def row(previous, item):
        return lax.scan(lambda left, above: (jnp.minimum(left, above + item), left), item, previous)[1], item

    return lax.scan(row, x, x)


def with_products(x):
    def step(state, item):
        square = jnp.outer(state, item)
        return jnp.tanh(square @ square.T).sum(0).at[jnp.argmax(item)].add(1), square.max()

    return lax.scan(step, x[0].reshape(-1), x.reshape(len(x), -1))


def with_two_views(x):
    def step(_, value):
        return lax.bitcast_convert_type(lax.bitcast_convert_type(value, "int32") ^ 5, "float32")[::-1]

    return lax.fori_loop(0, 5, step, x)


def in_pallas(x):
    def kernel(block, out):
        out[...] = block[...] * 2 + block[:, :1]

    rows = pl.BlockSpec((8, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(kernel, x, grid=(pl.cdiv(len(x), 8),), in_specs=[rows], out_specs=rows)(x)


WIDE, SMALL = [(67, 301), (128, 256), (33, 2003)], [(9,), (11, 3), (10, 33)]
CASES = {
    "host-forwarding": (
        WIDE[:1],
        {
            "elementwise": lambda x: jnp.tanh(x) * x[0],
            "softmax": lambda x: jax.nn.softmax(jnp.tile(x, (1, 20))),
            "product": lambda x: (x @ x.T, jax.nn.relu(x.T @ x)),
            "split product": lambda x: gram(jnp.resize(x, (20_000, 32))),
            "stencil": lambda x: x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2],
            "gather": lambda x: x[jnp.argsort(x[:, 0])] + jnp.pad(x, ((0, 0), (3, 0)))[:, 1:-2],
            "scan and scatter": lambda x: x.at[jnp.arange(9) % 4].add(jnp.cumsum(x[:9], 1)),
            "top_k": lambda x: lax.top_k(x * x, 5),
        },
    ),
    "host-pieces": (
        WIDE,
        {
            "concatenation": lambda x: jnp.concatenate([x[:, :70], -x[:, 100:133]], -1),
            "three parts": lambda x: (
                jnp.concatenate([x[:, :40], x[:, 50:51], x[:, 60:99] * 2], -1) + x[:, :80]
            ),
            "padding": lambda x: jnp.pad(x[:, :90], ((0, 0), (3, 17)), constant_values=2),
            "rotation": lambda x: jnp.concatenate([-x[:, 24:64], x[:, :24]], -1) * jnp.arange(64),
        },
    ),
    "host-summing-loops": (
        WIDE[:1],
        {
            "deep product": lambda x: gram(jnp.resize(x, (1024, 1024))),
            "deep ragged product": lambda x: gram(jnp.resize(x, (1000, 1100))),
            "matrix by vector": lambda x: (
                lax.optimization_barrier(jnp.resize(x, (1500, 2100))) @ jnp.resize(x, 2100)
            ),
        },
    ),
    "host-reshaping": (
        WIDE,
        {
            "window sums": window_sums,
            "two interleaved": lambda x: jnp.stack([x * 2, x + 1], -1),
            "three interleaved": lambda x: jnp.stack([x * 2, x + 1, -x], -1).astype(jnp.bfloat16),
            "complex": lambda x: lax.complex(x, x * x) * lax.complex(-x, x),
            "small products": small_products,
            "few terms": lambda x: (x[:30].reshape(10, 3, -1).sum(1), x[:32].reshape(8, 2, 2, -1).argmax(1)),
            "softmax of short rows": lambda x: jax.nn.softmax(x[:, :60].reshape(len(x), -1, 3) @ x[:3, :12]),
            "pallas": lambda x: in_pallas(x[:, :3]),
        },
    ),
    "host-small-loops": (
        SMALL,
        {f.__name__: f for f in (running_mean, swapping, nested, with_products, with_two_views)},
    ),
}


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in HOST_REWRITES for case in CASES[name][1]]
)
def test_a_rewrite_changes_the_code_and_no_bit(name, case):
    shapes, functions = CASES[name]
    inputs = [normal(*shape) for shape in shapes]
    assert any([on_and_off(xpujax.jit(functions[case]).lower(x).program, [x], name) for x in inputs])  # noqa: C419


@pytest.mark.parametrize("depth", [1024, 1000])
def test_a_product_takes_several_trips_at_once(depth):
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(1024, depth), (depth, 1024)])
    program = xpujax.jit(jnp.matmul).lower(*shapes).program
    before, after = (
        next(math.prod(n.hi for n in step.k) for step in isa.walk(body) if isinstance(step, isa.Mma))
        for (body,) in (host_code(program, HOST_REWRITES), host_code(program))
    )
    assert after >= 2 * before


def test_launches_that_threads_would_share_stay_apart():
    program = xpujax.jit(running_mean).lower(jax.ShapeDtypeStruct((10, 1 << 20), "float32")).program
    assert rewritten_program(program, host()) is program


def test_a_watched_run_still_sees_each_launch():
    compiled, x = xpujax.jit(running_mean), np.array([1, np.inf, -np.inf, 1], np.float32)
    assert np.isnan(compiled(x)[0])
    line = rf"test_rewrites\.py:{running_mean.__code__.co_firstlineno + 1}"
    with xpujax.options(check_nan=True), pytest.raises(xpujax.XpuError, match=line):
        compiled(x)


# Near misses: kernels that a rewrite would change, were it to take them for what the emitters write

X, OUT = (Buffer(name, Space.GLOBAL, F32, 256) for name in ("x", "out"))
A, B = (Buffer(name, Space.LOCAL, F32, 256) for name in "ab")
BOARD = Buffer("board", Space.SHARED, F32, 256)
TRIP, CORE = counter("trip", 2), isa.core_id(2)


def copy(target, source, size=256, to=ZERO, start=ZERO):
    return isa.Dma((ZERO + size,), Tile(target, ZERO + to, (1,)), Tile(source, ZERO + start, (1,)), wait=True)


def twice(*body):
    return isa.For(TRIP, ZERO, const(2), body)


def square(left=A, resume=FALSE):
    sides, operand = [(const(4),)] * 3, Tile(left, TRIP * 16 * (left is A), (4, 1))
    return isa.Mma(*sides, Tile(B, ZERO, (4, 1)), operand, Tile(A, ZERO, (4, 1)), resume)


def doubled(shape, source, target):
    return isa.Map(tuple(map(const, shape)), (source,), (target,), (arg(0, F32) + arg(0, F32),))


def in_pieces(staged, second_at, source=X, between=()):
    """Eight elements, as four and the rest."""
    pieces = copy(staged, source, 4), copy(staged, source, 8 - second_at, second_at, 50)
    return [
        *pieces,
        *between,
        doubled([8], Tile(staged, ZERO, (1,)), Tile(B, ZERO, (1,))),
        copy(OUT, B, 8, 20),
    ]


STORE = isa.Dma((const(4), const(4)), Tile(OUT, TRIP * 16, (4, 1)), Tile(B, ZERO, (4, 1)), wait=True)
NEAR_MISSES = {
    "a window reads what a longer copy left": [
        twice(
            copy(A, X, 8 - 4 * TRIP, start=TRIP * 8),
            doubled([6], Tile(A, const(1), (1,)), Tile(B, ZERO, (1,))),
            copy(OUT, B, 6, TRIP * 6),
        )
    ],
    "a total is stored on every trip": [copy(A, X), twice(square(resume=TRIP > 0), STORE)],
    "a product is skipped": [copy(A, X), twice(isa.If(TRIP.eq(0), (square(),)), STORE)],
    "a product reads its own total": [copy(A, X), copy(B, X), twice(square(B, TRIP > 0)), copy(OUT, B)],
    "rows overwrite each other": [
        copy(A, X),
        copy(B, X),
        doubled([64, 3], Tile(A, ZERO, (1, 64)), Tile(B, ZERO, (1, 1))),
        copy(OUT, B),
    ],
    "pieces overlap": in_pieces(A, 3),
    "a piece is overwritten at its source": [
        copy(OUT, X),
        *in_pieces(A, 4, OUT, between=[copy(OUT, X, start=9, size=8)]),
    ],
    "pieces are read twice": [*in_pieces(A, 4), copy(OUT, A, 8, 100)],
    "a barrier orders stores": [
        copy(BOARD, X, 128, CORE * 128, CORE * 128),
        copy(A, X, 4, start=CORE * 4),
        copy(OUT, A, 4, CORE * 4),
        isa.Barrier(),
        copy(B, BOARD, 4, start=8 + CORE * 4),
        copy(OUT, B, 4, 4 - CORE * 4),
    ],
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_rewrite_checks_its_conditions(case):
    body = tuple(NEAR_MISSES[case])
    kernel = isa.Kernel(isa.Engine.CLUSTER, 1, 1 + (isa.Barrier() in body), (X, OUT), (A, B, BOARD), body)
    x, out = (Tensor(Storage(Role.ARGUMENT, X.nbytes, "", UNKNOWN), F32, (256,)) for _ in range(2))
    launch = Launch("near_miss", kernel, (x, out), (UNKNOWN,))
    program = Program("near_miss", current_options().chip, (x, out), (out,), (launch,))
    on_and_off(program, [normal(256), np.zeros(256, np.float32)], *HOST_REWRITES)


# The list


def test_rewrites_are_dumped_and_disabled_by_name(tmp_path):
    def compiled(disabled):
        with xpujax.options(disable_passes=disabled, dump_to=tmp_path):
            lowered = xpujax.jit(running_mean).lower(normal(9))
            return lowered.as_text("llvm"), lowered.compile().loaded

    (llvm, loaded), (staged_llvm, staged) = compiled(""), compiled("Host_Forwarding, host-small-loops")
    assert llvm != staged_llvm
    assert loaded.executor(current_options()).program is not loaded.program
    assert staged.executor(current_options()).program is staged.program
    whole, part = (
        {x.stem[3:]: x.read_text() for x in sorted(folder.glob("*-host-*"))}
        for folder in sorted(tmp_path.iterdir())
    )
    assert (tuple(whole), tuple(part)) == (HOST_REWRITES, HOST_REWRITES[1:-1])
    assert whole["host-forwarding"].count("dma") < part["host-reshaping"].count("dma")
    assert "kernel loop(" in whole["host-small-loops"]


def test_no_kernel_is_rewritten_twice(monkeypatch):
    seen, forward = [], rewrites.forward
    monkeypatch.setitem(rewrites._OF_KERNELS, "host-forwarding", lambda k: seen.append(k) or forward(k))
    x = normal(13, 5)
    with xpujax.options(cache_dir="off"):
        compiled = xpujax.jit(running_mean).lower(x).compile()
        compiled(x)
        with xpujax.options(check_nan=True):
            compiled(x)
    assert len(seen) == len(set(seen)) > 0
    assert set(seen) <= {launch.kernel for launch in compiled.loaded.program.launches}


def test_a_watched_run_shares_the_executor_unless_loops_were_merged():
    for function, is_shared in (jnp.sin, True), (running_mean, False):
        loaded, options = xpujax.jit(function).lower(normal(9)).compile().loaded, current_options()
        assert (loaded.executor(options) is loaded.executor(options, is_watched=True)) == is_shared
