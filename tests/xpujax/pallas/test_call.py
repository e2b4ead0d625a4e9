"""A Pallas call as a launch: its place in a program, its reports, its prints and what it refuses."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, matmul
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import xpujax
from tests.xpujax.backend.worker import python
from tests.xpujax.pallas.kernels import ANY, DMA, data, out, rows, semantics
from xpujax.lowering import runner
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph
from xpujax.runtime.ir import isa


def copy(x, o):
    o[...] = x[...]


def launches(function, *arguments):
    return list(xpujax.jit(function).lower(*arguments).program.launches)


def product(x, y):
    return matmul.matmul(x, y, block_shape=(256, 256))


def test_a_vmapped_call_is_one_launch_on_the_matrix_units():
    run = pl.pallas_call(
        copy, out(8, 8), grid=(2,), in_specs=[rows(4, 8)], out_specs=rows(4, 8), name="my copy"
    )
    (launch,) = launches(jax.vmap(run), out(64, 8, 8))
    assert launch.name.startswith("my_copy")
    assert (launch.kernel.engine, launch.kernel.clusters) == (isa.Engine.MATRIX, 6)


def test_a_report_counts_the_products_and_only_the_blocks_that_change():
    def body(x, y, o):
        o[...] = x[...] @ y[...]

    specs = [pl.BlockSpec((128, 256), lambda i, j: (i, 0)), pl.BlockSpec((256, 64), lambda i, j: (0, j // 2))]
    tile = pl.BlockSpec((128, 64), lambda i, j: (i, j))
    run = pl.pallas_call(body, out(512, 512), grid=(4, 8), in_specs=specs, out_specs=tile)
    report = xpujax.jit(run).lower(out(512, 256), out(256, 256)).compile().report()
    (kernel,) = report.kernels
    assert kernel.matrix_flops == 2 * 512 * 512 * 256
    assert kernel.bytes["global"] == 4 * (512 * 256 + 4 * 256 * 256 + 512 * 512)
    assert not report.assumptions


def seconds(function, *arguments):
    return xpujax.jit(function).lower(*arguments).compile().report().seconds


def test_parallel_axes_and_skipped_steps_shorten_the_estimate():
    def products(kind):
        def body(x, o):
            o[...] = x[...] @ x[...].T @ x[...] @ x[...].T @ x[...]

        specs = {
            "in_specs": [rows(128, 512)],
            "out_specs": rows(128, 512),
            "compiler_params": semantics(kind),
        }
        return seconds(pl.pallas_call(body, out(6144, 512), grid=(48,), **specs), out(6144, 512))

    def attention(causal):
        return seconds(
            lambda q: flash_attention.flash_attention(q, q, q, causal=causal), out(1, 6, 2048, 128)
        )

    assert products("parallel") < products("arbitrary") / 2
    assert attention(causal=True) < 0.7 * attention(causal=False)


def test_a_loop_over_data_is_estimated_by_what_its_indices_allow_and_counted_when_it_runs():
    def body(count, x, o):
        def step(i, total):
            return total + x[pl.ds(64 * i, 64), :] @ x[:64, :]

        o[...] = jax.lax.fori_loop(0, count[0], step, jnp.zeros(o.shape))

    run, arguments = xpujax.jit(pl.pallas_call(body, out(64, 64))), (jnp.array([3]), data(640, 64))
    report = run.lower(*arguments).compile().report()
    assert report.kernels[0].matrix_flops == 10 * 2 * 64**3
    assert "the 10 trips that its indices allow" in report.assumptions[0]
    with xpujax.profile() as profile:
        run(*arguments)
    assert profile.report().kernels[0].matrix_flops == 3 * 2 * 64**3
    assert not profile.report().assumptions


def test_skip_run_takes_any_size():
    big = out(1 << 15, 1 << 15, dtype=jnp.bfloat16)
    with xpujax.options(skip_run=True), xpujax.profile() as profile:
        assert xpujax.jit(product)(big, big).shape == big.shape
    assert profile.report().kernels[0].matrix_flops == 2 << 45


def test_products_follow_the_matmul_option():
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    with xpujax.options(matmul="tf32"):
        found, plain = xpujax.jit(product)(x, x), xpujax.jit(jnp.dot)(x, x)
    assert np.abs(found - plain).max() < 1e-4 < np.abs(found - xpujax.jit(product)(x, x)).max()


def test_an_alias_updates_a_donated_array_in_place():
    def body(_, cache, semaphore):
        pltpu.async_copy(cache.at[0], cache.at[1], semaphore).wait()

    specs = {"in_specs": [ANY], "out_specs": ANY, "scratch_shapes": [DMA], "input_output_aliases": {0: 0}}
    run = xpujax.jit(pl.pallas_call(body, out(64, 300, 300), **specs), donate_argnums=0)
    assert len(run.lower(out(64, 300, 300)).program.launches) == 1
    cache = np.array(data(64, 300, 300))
    np.testing.assert_array_equal(run(jnp.array(cache)), cache[[0, 0, *range(2, 64)]])


def test_blocks_that_do_not_fit_are_listed_with_their_sizes():
    with pytest.raises(xpujax.CompileError) as caught:
        launches(pl.pallas_call(copy, out(1024, 1024)), out(1024, 1024))
    assert re.match(
        r"kernel copy needs 8,388,608 bytes of matrix buffer, but xpu2 has 4,194,304", str(caught.value)
    )
    line = inspect.getsourcelines(copy)[1]
    assert re.search(
        rf"x.block: f32\[1048576\], 4,194,304 bytes, at \S*test_call.py:{line}\b", str(caught.value)
    )


@pytest.mark.parametrize(("height", "copies"), [(128, [2, 2]), (320, [1, 2]), (512, [1, 1])])
def test_blocks_are_double_buffered_where_there_is_room(height, copies):
    spec, array = rows(height, 1024), out(4 * height, 1024)
    (launch,) = launches(pl.pallas_call(copy, array, grid=(4,), in_specs=[spec], out_specs=spec), array)
    assert [buffer.copies for buffer in launch.kernel.buffers] == copies


def test_a_long_chain_of_values_takes_turns_in_a_few_buffers():
    def body(x, o):
        value = x[...]
        for _ in range(20):
            value = jnp.tanh(value @ value).T
        o[...] = value

    (launch,) = launches(pl.pallas_call(body, out(256, 256)), out(256, 256))
    assert launch.kernel.footprint(isa.Space.LOCAL) <= 4 * 256 * 256 * 4


def test_prints_come_in_the_order_of_the_grid(capsys):
    def body(x, o):
        pl.debug_print("step {} starts at {:.1f}, {}", pl.program_id(0), x[0, 0], "it says")
        pl.when(pl.program_id(0) == 1)(lambda: pl.debug_print("block", x[...].astype(jnp.int8) - 50))
        o[...] = x[...]

    x = np.arange(96, dtype=np.float32).reshape(12, 8)
    specs = {"in_specs": [rows(4, 8)], "out_specs": rows(4, 8), "compiler_params": semantics("parallel")}
    xpujax.jit(pl.pallas_call(body, out(12, 8), grid=(3,), **specs))(x)
    lines = [f"step {k} starts at {32 * k}.0, it says" for k in range(3)]
    lines.insert(2, f"block {x[4:8].astype(np.int8) - 50}")
    assert capsys.readouterr().out == "\n".join([*lines, ""])


def test_random_bits_depend_on_the_seed_and_move_on():
    def body(o):
        pltpu.prng_seed(7, pl.program_id(0) // 2)
        o[:32], o[32:] = pltpu.prng_random_bits((32, 128)), pltpu.prng_random_bits((32, 128))

    run = pl.pallas_call(body, out(192, 128, dtype=np.int32), grid=(3,), out_specs=rows(64, 128))
    with xpujax.options(sanitize=True):
        first, again, other = np.asarray(xpujax.jit(run)()).reshape(3, 64, 128)
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) > 16_380
    assert abs(np.unpackbits(first.view(np.uint8)).mean() - 0.5) < 0.005


def test_64_bit_types():
    with jax.enable_x64(True):
        x = np.arange(64.0).reshape(8, 8) + 2.0**-40

        def body(x, o):
            o[...] = jax.lax.fori_loop(0, 4, lambda i, total: total + x[pl.ds(i, 1), :], x[...] @ jnp.eye(8))

        run = pl.pallas_call(
            body, out(8, 8, dtype=np.float64), grid=(2,), in_specs=[rows(4, 8)], out_specs=rows(4, 8)
        )
        blocks = x.reshape(2, 4, 8)
        np.testing.assert_array_equal(
            xpujax.jit(run)(x), (blocks + blocks.sum(1, keepdims=True)).reshape(8, 8)
        )


def test_empty_operands():
    def body(nothing, x, empty, o):
        empty[...], o[...] = nothing[...], x[...] + nothing[...].sum()

    empty, same = xpujax.jit(pl.pallas_call(body, (out(0, 8), out(2))))(data(0, 8), data(2))
    assert empty.shape == (0, 8)
    np.testing.assert_array_equal(same, data(2))


def test_a_copy_whose_length_is_data():
    def body(count, x, _, o):
        pltpu.sync_copy(x.at[pl.ds(1, count[0])], o.at[pl.ds(2, count[0])])

    specs = {"in_specs": [pl.BlockSpec(memory_space=pltpu.SMEM), ANY, ANY], "out_specs": ANY}
    run, x = xpujax.jit(pl.pallas_call(body, out(6, 8), input_output_aliases={2: 0}, **specs)), data(6, 8)
    np.testing.assert_array_equal(run(jnp.array([3]), x, -x), (-x).at[2:5].set(x[1:4]))
    with pytest.raises(xpujax.SanitizerError, match="out-of-bounds slice 2:7 on axis 0 of o"):
        run(jnp.array([5]), x, -x)


@pytest.mark.filterwarnings("ignore:pltpu.emit_pipeline")
def test_an_inner_pipeline_once_pallas_is_told_of_a_tpu():
    def body(x, o):
        pltpu.emit_pipeline(copy, grid=(4,), in_specs=[rows(8, 128)], out_specs=rows(8, 128))(x, o)

    extra = {"platform": "tpu"} if "platform" in inspect.signature(AbstractDevice).parameters else {}
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v5e", 1, **extra))
    with use_abstract_mesh(mesh), xpujax.options(sanitize=True):
        found = xpujax.jit(pl.pallas_call(body, out(32, 128), in_specs=[ANY], out_specs=ANY))(data(32, 128))
    np.testing.assert_array_equal(found, data(32, 128))


def remote_copy(x, o, semaphores):
    pltpu.make_async_remote_copy(x, o, semaphores.at[0], semaphores.at[1], 1).start()


def remote_signal(x, o, semaphores):
    pl.run_scoped(lambda counter: pl.semaphore_signal(counter, device_id=(0, 1)), pltpu.SemaphoreType.REGULAR)


def load_from_global_memory(x, o, semaphores):
    o[...] = x[...]


def copy_to_an_input(x, o, semaphores):
    pltpu.async_copy(o, x, semaphores.at[0])


def sort(x, o, semaphores):
    o[...] = jnp.sort(o[...])


def callback(x, o, semaphores):
    jax.debug.callback(print, o[...])


def host_primitive(x, o, semaphores):
    o[...] = jnp.linalg.qr(o[...])[0]


def complex_numbers(x, o, semaphores):
    o[...] = jnp.abs(o[...] * 1j)


def bad_format(x, o, semaphores):
    pl.debug_print("{} {}", o[0, 0])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (
            remote_copy,
            r"dma_start is not supported: its device_id has 1 indices, and the mesh has the axes \[\]",
        ),
        (remote_signal, "semaphore_signal is not supported: its device_id has 2 indices"),
        (load_from_global_memory, "get is not supported: x is left in global memory"),
        (copy_to_an_input, "dma_start is not supported: it writes to the input x"),
        (sort, "sort is not supported"),
        (callback, "debug_callback is not supported"),
        (host_primitive, "qrf? is not supported"),
        (complex_numbers, "is not supported: a matrix unit has no complex numbers"),
        (bad_format, "debug_print is not supported: its format"),
    ],
)
def test_what_a_kernel_cannot_do_is_refused_by_name_and_line(body, problem):
    line = inspect.getsourcelines(body)[1] + 1
    with pytest.raises(
        xpujax.CompileError, match=rf"test_call.py:{line}\b.*kernel {body.__name__}: .*{problem}"
    ):
        launches(pl.pallas_call(body, out(8, 8), in_specs=[ANY], scratch_shapes=[DMA((2,))]), out(8, 8))


def test_mosaic_gpu_is_refused():
    from jax.experimental.pallas import mosaic_gpu

    run = pl.pallas_call(copy, out(8, 8), compiler_params=mosaic_gpu.CompilerParams())
    with pytest.raises(xpujax.CompileError, match=r"test_call.py:\d+.*written for Mosaic GPU"):
        launches(lambda x: run(x), out(8, 8))


def test_semantics_that_do_not_match_the_grid_are_refused():
    run = pl.pallas_call(copy, out(8, 8), grid=(1, 1), compiler_params=semantics("parallel"))
    with pytest.raises(xpujax.CompileError, match=r"test_call.py:\d+.*each of the 2 axes"):
        launches(lambda x: run(x), out(8, 8))


def test_a_call_that_asks_for_the_interpreter_gets_it():
    run = pl.pallas_call(copy, out(1024, 1024), interpret=True)
    np.testing.assert_array_equal(xpujax.jit(run)(data(1024, 1024)), data(1024, 1024))


_ON_THE_BACKEND = """
import sys, jax, jax.numpy as jnp, xpujax
x = jnp.arange(256 * 256.0).reshape(256, 256) % 7
expected = x @ x
assert not [name for name in sys.modules if "pallas" in name and name.startswith("xpujax")]
assert "jax.experimental.pallas" not in sys.modules
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.matmul import matmul
print(bool((matmul(x, x, block_shape=(128, 128)) == expected).all()), expected.device)
def copy(x, o):
    o[...] = x[...]
for length in (256, 8192):
    spec = pl.BlockSpec((128, length), lambda i: (i, 0))
    try:
        pl.pallas_call(copy, x, grid=(3,), in_specs=[spec], out_specs=spec, name="c")(x).block_until_ready()
    except Exception as error:
        print(str(error).splitlines()[0])
"""


def test_the_backend_loads_pallas_only_when_it_is_used():
    ended = python("-c", _ON_THE_BACKEND, JAX_PLATFORMS="xpu")
    first, out_of_range, too_large = ended.stdout.splitlines()
    assert first == "True xpu:0", ended.stderr
    assert "block index [2, 0] of x is out of range" in out_of_range
    assert "needs 8,388,608 bytes of matrix buffer" in too_large


def test_a_kernels_body_goes_through_the_pass_runner(monkeypatch):
    """So it is verified after each pass, and `disable_passes` reaches it."""

    def body(x, y):
        y[...] = jnp.exp(x[...]) + 1

    def passes_verified(**settings):
        seen = []

        def spy(ir, spec, _chip):
            if isinstance(ir, Graph) and ir.find(ops.Effect):
                seen.append(spec.name)

        monkeypatch.setattr(runner, "_verify", spy)
        with xpujax.options(**settings):
            xpujax.jit(pl.pallas_call(body, out(8))).lower(data(8)).compile()
        return seen

    assert {"expand", "cse", "fuse"} <= {*passes_verified(verify=True)}
    assert "cse" not in passes_verified(verify=True, disable_passes=["cse"])
    assert not passes_verified(verify=False)
