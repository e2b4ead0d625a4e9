"""Small kernels, one feature each. Each takes `call`, which stands for `pl.pallas_call`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.pallas import primitives
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

KERNELS = {}
ANY = pl.BlockSpec(memory_space=pl.ANY)
DMA = pltpu.SemaphoreType.DMA


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def data(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return jnp.asarray(np.random.default_rng(shape).integers(-9, 10, shape), dtype)


def out(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def semantics(*kinds):
    return pltpu.CompilerParams(dimension_semantics=kinds)


def core_mesh(cores=None):
    make = getattr(pltpu, "TensorCoreMesh", None) or pltpu.create_tensorcore_mesh  # JAX 0.10
    return make(axis_name="core", **({"num_cores": cores} if cores else {}))


def rows(count, width):
    return pl.BlockSpec((count, width), lambda i, *_: (i, 0))


@kernel
def ragged_edges(call):
    def body(x, y, o):
        o[...] = x[...] * 2 + y[...] + pl.program_id(0) * pl.num_programs(1)

    tile, row = pl.BlockSpec((8, 16), lambda i, j: (i, j)), pl.BlockSpec((1, 16), lambda i, j: (0, j))
    settings = {"grid": (7, 3), "compiler_params": semantics("parallel", "parallel")}
    return call(body, out(53, 37), in_specs=[tile, row], out_specs=tile, **settings)(
        data(53, 37), data(1, 37)
    )


@kernel
def squeezed_dimensions(call):
    def body(x, o):
        o[...] = x[...].T

    source = pl.BlockSpec((None, 5, None, 7), lambda i, j: (i, 0, j, 0))
    target = pl.BlockSpec((None, None, 7, 5), lambda i, j: (j, i, 0, 0))
    return call(body, out(4, 3, 7, 5), grid=(3, 4), in_specs=[source], out_specs=target)(data(3, 5, 4, 7))


@kernel
def overlapping_windows(call):
    def body(x, o):
        inside = lax.broadcasted_iota(jnp.int32, (6, 8), 0) + pl.program_id(0) * 4
        padded = jnp.where((inside >= 1) & (inside <= 16), x[...], 0)
        o[...] = padded[:4] + padded[2:]

    window = pl.BlockSpec((pl.Element(6, (1, 1)), pl.Element(8)), lambda i: (4 * i, 0))
    return call(body, out(16, 8), grid=(4,), in_specs=[window], out_specs=rows(4, 8))(data(16, 8))


@kernel
def scalar_prefetch(call):
    def body(order, scale, x, o):
        o[...] = x[...] * scale[pl.program_id(0)]

    picked = pl.BlockSpec((4, 8), lambda i, order, _: (order[i], 0))
    grid = pltpu.PrefetchScalarGridSpec(2, grid=(5,), in_specs=[picked], out_specs=rows(4, 8))
    return call(body, out(20, 8), grid_spec=grid)(jnp.array([2, 2, 0, 3, 2]), data(5), data(16, 8))


@kernel
def outputs_revisited_later(call):
    def body(x, o):
        @pl.when(pl.program_id(0) == 0)
        def _():
            o[...] = jnp.zeros_like(o)

        o[...] = o[...] * 2 + x[...]

    source, target = (
        pl.BlockSpec((None, 4, 8), lambda k, i: (k, i, 0)),
        pl.BlockSpec((4, 8), lambda k, i: (i, 0)),
    )
    return call(body, out(12, 8), grid=(3, 3), in_specs=[source], out_specs=target)(data(3, 12, 8))


@kernel
def outputs_written_on_their_last_visit(call):
    def body(x, o):
        @pl.when(pl.program_id(0) == 1)
        def _():
            o[...] = x[...]

    spec = pl.BlockSpec((4, 8), lambda k, i: (i, 0))
    return call(body, out(12, 8), grid=(2, 3), in_specs=[spec], out_specs=spec)(data(12, 8))


@kernel
def outputs_filled_over_several_steps(call):
    def body(x, o):
        o[pl.ds(pl.program_id(0) % 3, 1), :] = x[...]

    target = pl.BlockSpec((3, 8), lambda i: (i // 3, 0))
    return call(body, out(12, 8), grid=(12,), in_specs=[rows(1, 8)], out_specs=target)(data(12, 8))


@kernel
def a_parallel_axis_inside_an_ordered_one(call):
    def body(x, o, total):
        total[...] = x[...]
        o[...] = jnp.where(pl.program_id(0) == 0, 0, o[...]) * 2 + total[...]

    source, target = (
        pl.BlockSpec((None, 2, 8), lambda k, i: (k, i, 0)),
        pl.BlockSpec((2, 8), lambda k, i: (i, 0)),
    )
    settings = {"scratch_shapes": [pltpu.VMEM((2, 8), jnp.float32)], "grid": (3, 15)}
    settings["compiler_params"] = semantics("arbitrary", "parallel")
    return call(body, out(30, 8), in_specs=[source], out_specs=target, **settings)(data(3, 30, 8))


@kernel
def scratch_carried_in_order(call):
    def body(x, o, total, count):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total[...] = jnp.zeros_like(total)
            count[0] = 0

        count[0] += 2
        total[...] += x[...]
        o[...] = total[...] + count[0]

    scratch = [pltpu.VMEM((2, 8), jnp.float32), pltpu.SMEM((1,), jnp.int32)]
    specs = {"in_specs": [rows(2, 8)], "out_specs": rows(2, 8)}
    return call(body, out(40, 8), grid=(20,), scratch_shapes=scratch, **specs)(data(40, 8))


@kernel
def unused_outputs_as_scratch(call):
    def body(x, spare, untouched, o):
        spare[...] = x[...] + 1
        o[...] = spare[...] * 2

    specs = {"in_specs": [rows(2, 8)], "out_specs": [pl.BlockSpec((2, 8), lambda i: (0, 0)), ANY, rows(2, 8)]}
    run = call(
        body, [out(2, 8), out(3), out(8, 8)], grid=(4,), compiler_params=semantics("parallel"), **specs
    )
    return run(data(8, 8))[2]


@kernel
def aliases(call):
    def body(x, y, first, second):
        first[...], second[...] = y[...] + 1, x[...] * 2

    specs = {"in_specs": [rows(4, 8)] * 2, "out_specs": [rows(4, 8)] * 2}
    x, y = data(16, 8), data(16, 8) + 3
    return call(body, [out(16, 8)] * 2, grid=(2,), input_output_aliases={0: 1, 1: 0}, **specs)(x, y), x


@kernel
def a_grid_whose_size_is_data(call):
    def body(x, o):
        o[...] = x[...] + pl.num_programs(0)

    def run(steps):
        specs = {"in_specs": [rows(2, 8)], "out_specs": rows(2, 8), "input_output_aliases": {0: 0}}
        return call(body, out(10, 8), grid=(steps,), **specs)(data(10, 8))

    return [run(lax.optimization_barrier(jnp.int32(steps))) for steps in (0, 3)]


@kernel
def loops(call):
    def body(count, x, o, numbers):
        def step(i, pair):
            return pair[1], pair[0] + x[pl.ds(i, 2), :]

        a, b = lax.fori_loop(1, count[0], step, (x[0:2, :], jnp.zeros((2, 8))))
        _, steps = lax.while_loop(
            lambda pair: pair[0] != 1,
            lambda pair: (jnp.where(pair[0] % 2, 3 * pair[0] + 1, pair[0] // 2), pair[1] + 1),
            (count[0], 0),
        )
        last, sums = lax.scan(lambda total, row: (total + row, total), a[0], x[0:2, :], reverse=True)
        o[...] = a * 2 + b + last + sums

        @pl.loop(0, 6, step=2)
        def _(i):
            numbers[i], numbers[i + 1] = steps + i, lax.fori_loop(0, i, lambda j, total: total + j, 0)

    return call(body, (out(2, 8), out(6, dtype=np.int32)))(jnp.array([7]), data(9, 8))


@kernel
def branches(call):
    def body(x, o):
        i = pl.program_id(0)
        arms = [lambda: (x[...], 1.0), lambda: (-x[...], 2.0), lambda: (jnp.ones(x.shape), x[0, 1])]
        value, scale = lax.switch(i - 1, arms)
        o[...] = lax.cond(x[...].sum() > 0, lambda: value * scale, lambda: value + scale)

    return call(body, out(12, 8), grid=(6,), in_specs=[rows(2, 8)], out_specs=rows(2, 8))(data(12, 8))


@kernel
def a_load_keeps_its_value(call):
    def body(x, o, square):
        o[...] = x[...]
        old = o[:, 0:4]
        o[:, 0:4] = o[:, 2:6]
        o[:, 4:8] = old
        o[1:, :] += o[:-1, :]
        square[...] = x[...]
        square[...] = square[...].T + 1
        square[...] = square[...] @ square[...]

    return call(body, (out(8, 8), out(8, 8)))(data(8, 8))


@kernel
def slices(call):
    def body(x, o):
        i = pl.program_id(0)
        part = x.at[1].at[pl.ds(pl.multiple_of(2 * i, 2), 4)]
        o[i, ::2, :] = part[::2, pl.ds(i, 3, 2)]
        o[i, 1::2, :] = x[-1, 3:5, 1:4] + x[i, i, i]

    return call(body, out(3, 4, 3), grid=(3,))(data(3, 8, 8))


@kernel
def masked_loads_and_stores(call):
    def body(x, o, tail):
        even = lax.broadcasted_iota(jnp.int32, (4, 8), 1) % 2 == 0
        o[...] = primitives.load(x, (slice(0, 4), slice(None)), mask=even, other=-1.0)
        pltpu.store(o, x[1:5, :] * 3, mask=x[0:4, :] > 0)
        places = pl.program_id(0) * 4 + jnp.arange(4)
        values = primitives.load(x, (places, 0), mask=places < 10, other=0.0)
        primitives.store(tail, (pl.ds(pl.program_id(0) * 4, 4),), values + values.sum(), mask=places < 10)

    return call(body, (out(4, 8), out(10)), grid=(3,))(data(10, 8))


@kernel
def arrays_as_indices(call):
    def body(x, picks, o, corners, counts):
        o[picks[...], :] = x[picks[...][::-1], :]
        corners[...] = x[picks[0:2][:, None], picks[1:4][None, :]]
        counts[...] = jnp.zeros_like(counts)
        jax.ref.addupdate(counts, picks[...] // 2, x[:, 0])

    return call(body, (out(4, 8), out(2, 3), out(2)))(data(4, 8), jnp.array([2, 0, 3, 1]))


@kernel
def scoped_memory(call):
    def body(x, o):
        def inner(spare):
            spare[...] = x[...] + 1
            return pl.run_scoped(lambda flag: spare[...].sum(), pltpu.SMEM((1,), jnp.int32))

        o[...] = x[...] * pl.run_scoped(inner, pltpu.VMEM((4, 8), jnp.float32))

    return call(body, out(8, 8), grid=(2,), in_specs=[rows(4, 8)], out_specs=rows(4, 8))(data(8, 8))


@kernel
def double_buffered_copies(call):
    def body(x, o, slots, result, semaphores):
        def fetch(i):
            return pltpu.make_async_copy(x.at[pl.ds(4 * i, 4)], slots.at[i % 2], semaphores.at[i % 2])

        fetch(0).start()

        @pl.loop(0, 5)
        def _(i):
            pl.when(i < 4)(lambda: fetch(i + 1).start())
            fetch(i).wait()
            result[...] = slots[i % 2] * 2
            pltpu.sync_copy(result, o.at[pl.ds(4 * i, 4)])

    scratch = [pltpu.VMEM((2, 4, 8), jnp.float32), pltpu.VMEM((4, 8), jnp.float32), DMA((2,))]
    return call(body, out(20, 8), in_specs=[ANY], out_specs=ANY, scratch_shapes=scratch)(data(20, 8))


@kernel
def copies_within_one_memory(call):
    def body(place, new, _, cache, o, spare, semaphore):
        pltpu.async_copy(new, cache.at[:, pl.ds(place[0], 2)], semaphore).wait()
        pltpu.async_copy(cache.at[1], spare, semaphore).wait()
        pltpu.async_copy(spare.at[2:6], o, semaphore).wait()

    scratch = [pltpu.VMEM((9, 8), jnp.float32), DMA]
    grid = pltpu.PrefetchScalarGridSpec(1, (1,), [ANY, ANY], [ANY, rows(4, 8)], scratch)
    run = call(body, (out(3, 9, 8), out(4, 8)), grid_spec=grid, input_output_aliases={2: 0})
    return run(jnp.array([4]), data(3, 2, 8), data(3, 9, 8))


@kernel
def counting_semaphores(call):
    def body(o, semaphore):
        pl.semaphore_signal(semaphore, 3)
        pl.semaphore_wait(semaphore, 1)
        o[0] = pl.semaphore_read(semaphore)
        pl.semaphore_wait(semaphore, 2)

    return call(body, out(1, dtype=np.int32), scratch_shapes=[pltpu.SemaphoreType.REGULAR])()


@kernel
def vmap(call):
    def body(x, y, o):
        o[...] = jnp.where(pl.program_id(0) == 0, 0, o[...]) + x[...] * y[...] + pl.num_programs(0)

    run = call(body, out(2, 8), grid=(3,), in_specs=[rows(2, 8)] * 2)
    return jax.vmap(jax.vmap(run, (1, None)), (None, 0))(data(6, 5, 8), data(4, 6, 8))


@kernel
def vmap_over_global_memory(call):
    def body(x, o):
        pltpu.sync_copy(x.at[2:4], o)

    return jax.vmap(call(body, out(2, 8), in_specs=[ANY]))(data(3, 6, 8))


@kernel
def reductions(call):
    def body(x, along, down, best, running, soft):
        along[...] = x[...].sum(2) - x[...].max(2) + x[...].min()
        down[...] = x[...].sum((0, 1)) + jnp.any(x[...] > 8, (0, 1))
        best[...] = jnp.argmax(x[...], 1)
        running[...] = jnp.cumsum(x[...], 1) + lax.cummax(x[...], 2)
        soft[...] = jax.nn.softmax(x[...])

    shapes = out(3, 20), out(37), out(3, 37, dtype=np.int32), out(3, 20, 37), out(3, 20, 37)
    return call(body, shapes)(data(3, 20, 37))


@kernel
def products(call):
    def body(x, y, batched, flipped, thin, whole):
        batched[...] = jnp.einsum("bik,bkj->bji", x[...], y[...])
        flipped[...] = jnp.einsum("bik,bkj->ij", x[...] + 1, y[...])
        thin[...] = (
            x[1] @ y[0, :, 3]
            + x[0, 0] @ x[1, 1]
            + lax.dot_general(x[0, :, 0], y[0, 0], (((), ()), ((), ())))[:, 2]
        )
        whole[...] = jnp.dot(x[0].astype(jnp.int8), y[1].astype(jnp.int8), preferred_element_type=jnp.int32)

    return call(body, (out(3, 9, 5), out(5, 9), out(5), out(5, 9, dtype=np.int32)))(
        data(3, 5, 20), data(3, 20, 9)
    )


@kernel
def layouts(call):
    def body(x, big, joined, padded, rolled, picked, stacked):
        value = x[...]
        joined[...] = jnp.concatenate([value, value[::-1] * 2, jnp.tile(value, (1, 2))], 1)
        padded[...] = jnp.pad(value, ((1, 2), (3, 0)), constant_values=7).at[2, 1:4].add(5.0)
        rolled[...] = pltpu.roll(value, 3, 1) + jnp.roll(value, x[0, 0].astype(jnp.int32), 0)
        order = jnp.abs(value).astype(jnp.int32) % 8
        picked[...] = jnp.take_along_axis(value, order, 1) + jnp.zeros((4, 8)).at[order[0] % 4].add(value[0])
        stacked[...] = jnp.concatenate([big[...] + 1, big[...] * 2, -big[...]], 1).reshape(192, 128)

    return call(body, (out(4, 32), out(7, 11), out(4, 8), out(4, 8), out(192, 128)))(
        data(4, 8), data(64, 128)
    )


@kernel
def casts(call):
    def body(x, words, flags, reshaped):
        words[...] = x.bitcast(jnp.uint32)[1:3, :] ^ pltpu.bitcast(x[0:4, :], jnp.uint32)
        flags[...] = x[...] > 0
        reshaped[...] = x.reshape(2, 4, 8)[1].astype(jnp.float16)

    shapes = out(2, 8, dtype=np.uint32), out(8, 8, dtype=bool), out(4, 8, dtype=np.float16)
    return call(body, shapes)(data(8, 8, dtype=jnp.bfloat16))


@kernel
def functions_inside(call):
    @jax.jit
    def add_into(target, value, step):
        target[...] += value + step

    def body(x, o):
        o[...] = jax.grad(lambda value: (jax.nn.relu(value) ** 2).sum())(x[...])
        add_into(o, jax.random.randint(jax.random.key(pl.program_id(0)), (4, 8), 0, 9), pl.program_id(0))

    return call(body, out(8, 8), grid=(2,), in_specs=[rows(4, 8)], out_specs=rows(4, 8))(data(8, 8))


@kernel
def inside_a_loop(call):
    def body(x, o):
        o[...] = x[...] + 1

    return lax.fori_loop(0, 3, lambda _, x: call(body, out(4, 8), input_output_aliases={0: 0})(x), data(4, 8))
