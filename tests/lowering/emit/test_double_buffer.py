import dataclasses

import jax
import pytest

import xpujax
from tests.runtime.cost import timed_kernels
from tests.runtime.cost.events import simulated_seconds
from tests.runtime.cost.timed_kernels import SHARED, SOURCE, TARGET, i, j, repeat, row
from xpujax.lowering.emit.double_buffer import double_buffered, fastest, stages
from xpujax.runtime.cost.estimate import kernel_seconds
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import F32, INDEX
from xpujax.runtime.ir.expr import ZERO, apply, arg, const, lane, var
from xpujax.runtime.ir.isa import Buffer, Space, Tile
from xpujax.runtime.machine.chip import load_chip
from xpujax.runtime.native.host import host
from xpujax.runtime.native.kernel import translate

CHIP = load_chip("xpu2")
SIZE = 256
SHAPE, AT = (const(SIZE),), var("at")
X, Y, Z = (Buffer(name, Space.LOCAL, F32, SIZE) for name in "xyz")
OVER_X, ALSO_OVER_X = (
    dataclasses.replace(buffer, name=f"{buffer.name}_over", reuses="x") for buffer in (Y, Z)
)
PLACES = Buffer("places", Space.LOCAL, INDEX, SIZE)


def fetch(into=X, source=SOURCE, at=i, index=None):
    return isa.Dma(SHAPE, row(into), Tile(source, at * SIZE, (1,), index), wait=True)


def compute(into=Y, source=X):
    value = arg(0, F32)
    for _ in range(6):
        value = apply("exp", value)
    return isa.Map(SHAPE, (row(source),), (row(into),), (value,))


def add_up(resume):
    x, y = arg(0, F32), arg(1, F32)
    return isa.Reduce(
        SHAPE, (row(X),), (Tile(Y, ZERO, (0,)),), (x,), (x + y,), (const(0, F32),), (0,), resume
    )


def store(source=Y, target=TARGET):
    return isa.Dma(SHAPE, Tile(target, i * SIZE, (1,)), row(source), wait=True)


def kernel(*body):
    used = {tile.buffer: None for step in isa.walk(body) for tile in step.tiles}
    buffers = tuple(buffer for buffer in used if buffer.space is not Space.GLOBAL)
    return dataclasses.replace(timed_kernels.kernel(*body), buffers=buffers)


READ_PLACE = isa.Load(AT, Tile(PLACES))
MAKE_PLACES = isa.Map(SHAPE, (), (row(PLACES),), (lane(0, SIZE) + i,))
PLAIN = repeat(50, fetch(), compute(), store())
LEGAL = {
    "a plain loop": (PLAIN, "xy"),
    "no loop": (isa.If(isa.core_id(2).eq(0), (fetch(at=ZERO), compute())), ""),
    "in place": (repeat(50, fetch(), compute(OVER_X), store(OVER_X)), "x"),
    "written while it goes out": (
        repeat(50, fetch(), compute(OVER_X), store(OVER_X), fetch(Z), compute(ALSO_OVER_X, Z)),
        "z",
    ),
    "an address read in the trip": (repeat(50, READ_PLACE, fetch(at=AT), compute(), store()), "y"),
    "an address read before the loop": (
        repeat(5, READ_PLACE, repeat(9, fetch(at=AT + j), compute(), name=j)),
        "x",
    ),
    "a branch on data": (repeat(50, READ_PLACE, isa.If(AT > 0, (fetch(), compute()))), ""),
    "a gather": (repeat(50, MAKE_PLACES, fetch(index=row(PLACES)), compute(), store()), "y"),
    "an update of what it reads": (repeat(50, fetch(source=TARGET), compute(), store()), ""),
    "through shared memory": (repeat(50, fetch(source=SHARED), compute(), store(target=SHARED)), ""),
    "kept for later trips": (repeat(50, isa.If(i.eq(0), (fetch(),)), compute(), store()), "y"),
    "read before it is fetched": (repeat(50, compute(), fetch(), store()), "y"),
    "a running total": (repeat(50, fetch(), add_up(i > 0), store()), "x"),
    "a total for each trip": (repeat(50, repeat(4, fetch(at=j), add_up(j > 0), name=j), store()), "xy"),
}


@pytest.mark.parametrize("name", LEGAL)
def test_only_what_is_known_a_trip_ahead_is_doubled(name):
    step, expected = LEGAL[name]
    assert "".join(buffer.name for buffer in stages(kernel(step))) == expected


def test_it_gains_what_the_events_do():
    plain = kernel(PLAIN)
    doubled = double_buffered(plain, CHIP)
    assert kernel_seconds(plain, CHIP) > 1.5 * kernel_seconds(doubled, CHIP)
    assert kernel_seconds(doubled, CHIP) == pytest.approx(simulated_seconds(doubled, CHIP), rel=0.02)


def test_a_pipeline_fills_again_after_each_address_that_is_read():
    def seconds(at):
        inner = repeat(2, fetch(at=at + j), compute(), name=j)
        return kernel_seconds(double_buffered(kernel(repeat(100, READ_PLACE, inner)), CHIP), CHIP)

    assert seconds(AT) - seconds(i) == pytest.approx(99 * CHIP.dma_latency_seconds, rel=0.1)


@pytest.mark.parametrize(("room", "copies"), [(2, [1, 1]), (3, [2, 1]), (4, [2, 2])])
def test_it_takes_only_the_room_that_there_is(chip_file, room, copies):
    chip = load_chip(chip_file(f"memory.local.capacity = {room * X.nbytes}"))
    assert [buffer.copies for buffer in double_buffered(kernel(PLAIN), chip).buffers] == copies


def test_a_kernel_that_gains_nothing_stays_as_it_is():
    copy = kernel(repeat(50, fetch(), store(X)))
    assert double_buffered(copy, dataclasses.replace(CHIP, clock_hz=1e30)) is copy


def test_the_fastest_is_judged_with_its_copies():
    shorter_but_stuck = kernel(repeat(40, fetch(source=TARGET), compute(), store()))
    assert kernel_seconds(shorter_but_stuck, CHIP) < kernel_seconds(kernel(PLAIN), CHIP)
    assert fastest([shorter_but_stuck, kernel(PLAIN), kernel(PLAIN)], CHIP)[0] == 1


def test_the_host_runs_the_same_code():
    plain = kernel(PLAIN)
    texts = [
        translate(each, host("native")).function.text() for each in (plain, double_buffered(plain, CHIP))
    ]
    assert texts[0] == texts[1]


RUNS_LOW = pytest.mark.xfail(strict=True, reason="the closed form is 11% low: 70.8 us against 79.7")


@pytest.mark.parametrize(
    "shape", [(1024, 4096, 2048), pytest.param((8, 4096, 4096), marks=RUNS_LOW), (3000, 500, 3000)]
)
def test_a_compiled_product_takes_as_long_as_its_events(shape):
    left, right = (jax.ShapeDtypeStruct(sizes, "bfloat16") for sizes in (shape[:2], shape[1:]))
    product = xpujax.jit(jax.numpy.matmul).lower(left, right).program.launches[0].kernel
    assert kernel_seconds(product, CHIP) == pytest.approx(simulated_seconds(product, CHIP), rel=0.1)


def test_transfers_that_never_run_do_not_take_the_spare_copy():
    """Attention's fallback stages its keys in the storage of the usual pass."""

    def without_fallback(block):
        is_fallback = [
            isinstance(x, isa.If) and x.condition.op == "var" and x.condition.name == "fails" for x in block
        ]
        return [
            isa.If(x.condition, ()) if is_dead else isa.map_blocks(x, without_fallback)
            for x, is_dead in zip(block, is_fallback, strict=True)
        ]

    x = jax.ShapeDtypeStruct((1, 1024, 1, 16), "float32")
    gradient = jax.grad(lambda *qkv: jax.nn.dot_product_attention(*qkv).sum(), (0, 1, 2))
    kernels = [launch.kernel for launch in xpujax.jit(gradient).lower(x, x, x).program.launches]
    pairs = [(x, dataclasses.replace(x, body=tuple(without_fallback(x.body)))) for x in kernels]
    changed = [(whole, cut) for whole, cut in pairs if whole.body != cut.body]
    assert changed
    for whole, cut in changed:
        assert kernel_seconds(whole, CHIP) == pytest.approx(kernel_seconds(cut, CHIP), rel=1e-9)
