import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax
from benchmarks import workloads
from examples import kernels
from tests.runtime.cost.instrumented import measured
from xpujax.runtime.cost.amounts import Bursts, Bytes, Work
from xpujax.runtime.cost.counts import count
from xpujax.runtime.cost.estimate import kernel_seconds
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import BF16, F32, I8, I32, INDEX, U8
from xpujax.runtime.ir.expr import ONE, ZERO, apply, arg, clamp, const, counter, maximum, minimum, select, var
from xpujax.runtime.ir.isa import Buffer, Space, Tile
from xpujax.runtime.machine.chip import load_chip

CHIP = load_chip("xpu2")
FAR, NEAR = Buffer("far", Space.GLOBAL, F32, 4096), Buffer("near", Space.LOCAL, F32, 64)
SHARED = Buffer("shared", Space.SHARED, F32, 64)
CORE, CLUSTER = isa.core_id(5), isa.cluster_id(3)
i, j, n = var("i"), var("j"), var("n")


def fetch(length=ONE, stride=1):
    return isa.Dma((clamp(length, 0, 64),), Tile(NEAR, ZERO, (1,)), Tile(FAR, ZERO, (stride,)), wait=True)


def kernel(*body, clusters=3, cores=5, buffers=(NEAR, SHARED)):
    return isa.Kernel(isa.Engine.CLUSTER, clusters, cores, (FAR,), buffers, body)


def assert_counts_match(kernel):
    counts, actual = count(kernel, CHIP), measured(kernel, CHIP)
    assert not counts.assumptions
    assert actual
    for key, amounts in actual.items():
        np.testing.assert_array_equal(counts.amounts.get(key, 0), amounts, err_msg=str(key))


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


COMPILED = {
    "ragged broadcast": (lambda x, b: jnp.tanh(x + b), f32(1001, 2053), f32(2053)),
    "transpose": (lambda x: x.transpose(2, 0, 1) + 1, f32(37, 101, 67)),
    "long softmax": (jax.nn.softmax, f32(7, 20011)),
    "total": (jnp.sum, f32(300007)),
    "scan": (lambda x: jnp.cumsum(x, 1), f32(65, 3001)),
    "matmul": (lambda a, b: jax.nn.relu(a @ b), f32(3, 1101, 531), f32(531, 70)),
    "convolution": (lambda x, w: workloads.conv(x, w, 2), f32(3, 19, 21, 5), f32(3, 3, 5, 7)),
    "gather, scatter": (lambda x, k: x.at[k].add(x[k]), f32(100, 130), workloads.ints(77)),
}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_kernels_count_as_they_run(name):
    function, *shapes = COMPILED[name]
    for launch in xpujax.jit(function).lower(*shapes).program.launches:
        assert_counts_match(launch.kernel)


a, b = counter("a", 7), counter("b", 13)
HAND_WRITTEN = {
    "grid stride": [isa.For(i, CLUSTER * 320, const(10007), (fetch(10007 - i - CORE * 64),), 960)],
    "triangle": [isa.For(i, ZERO, const(40), (isa.For(j, CORE, i, (fetch(i - j),), 3),))],
    "one core": [isa.If(CORE.eq(0) & (CLUSTER > 0), (fetch(const(9)),), (fetch(), fetch()))],
    "spread": [isa.Spread((a, b), (fetch(a * b % 5 + CORE),))],
    "spread in a loop": [isa.For(i, ZERO, const(3), (isa.Spread((a,), (fetch(a - i),)),))],
    "tree": [
        isa.Assign(n, const(4)),
        isa.While(
            n > 0,
            (
                isa.If(n > CORE, (isa.Store(Tile(SHARED, CORE), const(1, F32)),)),
                isa.Barrier(),
                isa.Assign(n, n // 2),
            ),
        ),
    ],
    "register set in a branch": [
        isa.Assign(n, ONE),
        isa.If(CORE > 2, (isa.Assign(n, CORE * 3),)),
        isa.For(i, ZERO, n, (fetch(),)),
    ],
    "register set in a while loop": [
        isa.Assign(n, CORE),
        isa.While(n < 9, (fetch(n), isa.Assign(n, n + CLUSTER + 1))),
    ],
}


@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_hand_written_kernels_count_as_they_run(name):
    assert_counts_match(kernel(*HAND_WRITTEN[name]))


def random_integer(rng, dtype, depth):
    if not depth:
        return rng.choice([i, i, j, CORE, CLUSTER, const(rng.randint(-9, 40))]).to(dtype)
    x, y = (random_integer(rng, dtype, rng.randrange(depth)) for _ in range(2))
    small = const(rng.randint(1, 5), dtype)
    choices = [
        *(x + y, x - y, x * y, -x, ~x, x & y, x | y, x ^ y, minimum(x, y), maximum(x, y)),
        *(x << small, x >> small, x / small, apply("rem", x, small)),
        *(select(x < y, x, small), select(x.eq(y) | (x > 3), y, x), (x.to(INDEX) % 7).to(dtype)),
    ]
    return rng.choice(choices)


@pytest.mark.parametrize("seed", range(12))
def test_any_integer_arithmetic_on_counters_is_exact(seed):
    rng = random.Random(seed)
    sizes = [random_integer(rng, dtype, 4).to(INDEX) for dtype in (INDEX, I32, I8, U8) * 2]
    inner = isa.For(j, ZERO, const(6), tuple(map(fetch, sizes)))
    assert_counts_match(kernel(isa.For(i, const(-20), const(50), (inner,), 3)))


def test_a_long_loop_is_not_walked():
    size = 10**13 + 5
    counts = count(kernel(isa.For(i, ZERO, const(size), (fetch(size - i),), 64), clusters=1, cores=1), CHIP)
    assert counts.total(Bytes(0)) == 4 * size
    assert not counts.assumptions


@pytest.mark.parametrize(
    ("step", "transfers", "text"),
    [
        (isa.For(i, ZERO, minimum(n, 10), (fetch(),)), 10, "upper bound"),
        (isa.For(i, ZERO, n, (fetch(),)), 1, "one trip"),
        (isa.While(n > 0, (fetch(), isa.Assign(n, n - 1))), 1, "one trip"),
        (isa.If(n > 0, (fetch(),), (fetch(),)), 2, "both"),
        (fetch(n), 1, "upper bound"),
    ],
)
def test_what_data_decides_is_assumed_and_said(step, transfers, text):
    lengths = Buffer("lengths", Space.LOCAL, INDEX, 1)
    counts = count(kernel(isa.Load(n, Tile(lengths)), step, clusters=1, cores=1), CHIP)
    assert counts.total(Work.TRANSFERS) == transfers
    assert [text in said for _, said in counts.assumptions] == [True]


def test_nothing_is_assumed_of_a_branch_that_never_runs():
    lengths = Buffer("lengths", Space.LOCAL, INDEX, 1)
    never = isa.If(CORE * CORE > 100, (isa.Load(n, Tile(lengths)), fetch(n)))
    body = isa.Assign(n, const(7)), never, fetch(n)
    assert_counts_match(kernel(*body, buffers=(NEAR, lengths)))


def test_a_register_carried_by_a_loop_is_not_taken_for_its_first_value():
    body = isa.For(i, ZERO, const(4), (isa.For(j, ZERO, n, (fetch(),)), isa.Assign(n, n + 1)))
    assert count(kernel(isa.Assign(n, ONE), body), CHIP).assumptions


def test_short_runs_take_whole_bursts():
    dense, strided = (count(kernel(fetch(const(32), stride), clusters=1, cores=1), CHIP) for stride in (1, 2))
    assert dense.total(Bytes(0)) == strided.total(Bytes(0)) == dense.total(Bursts(0)) == 128
    assert strided.total(Bursts(0)) == 32 * 64


@pytest.mark.parametrize(("dtype", "vectors"), [(F32, 3), (BF16, 2)])
def test_vector_work_goes_by_dtype_and_is_padded(dtype, vectors):
    tile, x = Tile(Buffer("t", Space.LOCAL, dtype, 66), ZERO, (33, 1)), arg(0, dtype)
    step = isa.Map((const(2), const(33)), (tile,), (tile,), (apply("exp", x) + x,))
    counts = count(kernel(step, clusters=1, cores=1), CHIP)
    assert counts.total(Work.VECTOR_FLOPS) == 2 * 66
    assert counts.total(Work.VECTOR_CYCLES) == 2 * vectors * (CHIP.costly_cycles + 1)


def seconds(*body, **grid):
    return kernel_seconds(kernel(*body, **grid), CHIP) - CHIP.launch_seconds


def test_many_small_transfers_are_slow():
    small, large = (isa.For(i, ZERO, const(6400 // size), (fetch(const(size)),)) for size in (16, 64))
    moving = 4 * 6400 / CHIP.local.bandwidth
    for step, transfers in (small, 400), (large, 100):
        assert seconds(step) == pytest.approx(
            transfers * (CHIP.dma_latency_seconds + 1 / CHIP.clock_hz) + moving, rel=1e-3
        )


def test_the_busiest_core_decides():
    work = counter("work", 150)
    shared_out = seconds(isa.Spread((work,), (fetch(),)))
    on_one_core = seconds(isa.If(CORE.eq(0) & CLUSTER.eq(0), (isa.For(i, ZERO, const(150), (fetch(),)),)))
    assert on_one_core == pytest.approx(15 * shared_out, rel=0.01)


def test_a_clusters_cores_share_its_bandwidth():
    size = 2048
    near, shared = (Buffer(space.value, space, F32, size) for space in (Space.LOCAL, Space.SHARED))
    copy = isa.Dma((const(size),), Tile(near, ZERO, (1,)), Tile(shared, ZERO, (1,)))
    assert seconds(copy, clusters=8, cores=64) == pytest.approx(
        CHIP.dma_latency_seconds + 64 * 4 * size / CHIP.shared.bandwidth
    )


EXAMPLES = {
    "broadcast_add": (f32(301, 203), f32(203)),
    "row_sum": (f32(21, 5003),),
    "column_sum": (f32(301, 203),),
    "softmax": (f32(601, 2050),),
    "matmul": (f32(301, 203), f32(203, 150)),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_kernels_count_as_they_run(name):
    (launch,) = xpujax.jit(getattr(kernels, name)).lower(*EXAMPLES[name]).program.launches
    assert_counts_match(launch.kernel)
