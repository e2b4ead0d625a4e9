"""Meshes of cores, pipelines, buffers, keys and the smaller primitives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import xpujax
from tests.xpujax.pallas.kernels import ANY, DMA, core_mesh, data, out, rows, semantics

X = data(32, 128)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


@pytest.fixture(autouse=True)
def sanitized():
    with xpujax.options(sanitize=True):
        yield


def run(body, shape, *arguments, **settings):
    return xpujax.jit(pl.pallas_call(body, shape, **settings))(*arguments)


def kernel_of(function, *arguments):
    (kernel,) = xpujax.jit(function).lower(*arguments).report().kernels
    return kernel


def pipelined_product(x, y):
    def body(x, y, o, total):
        def step(x, y, o):
            pl.when(pl.program_id(2) == 0)(lambda: total.set(jnp.zeros_like(total)))
            total[...] += x[...] @ y[...]
            o[...] = total[...]

        maps = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
        left, right, result = (pl.BlockSpec((128, 128), each) for each in maps)
        pltpu.emit_pipeline(
            step,
            grid=(len(x) // 128, y.shape[1] // 128, len(y) // 128),
            in_specs=[left, right],
            out_specs=result,
            core_axis_name="core",
            dimension_semantics=(pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY),
        )(x, y, o)

    scratch = [pltpu.VMEM((128, 128), jnp.float32)]
    return pl.kernel(body, out(len(x), y.shape[1]), mesh=core_mesh(), scratch_types=scratch)(x, y)


@pytest.mark.parametrize(("chip", "cores"), [("tpu-v5e", 1), ("tpu-v5p", 2), ("xpu2", 6)])
def test_a_pipeline_on_all_of_the_chips_cores(chip, cores):
    x, y = data(7 * 128, 256), data(256, 128)
    with xpujax.options(chip=chip), xpujax.profile() as profile:
        assert_array_equal(xpujax.jit(pipelined_product)(x, y), x @ y)
    (kernel,) = profile.report().kernels
    assert (kernel.workers, kernel.matrix_flops) == (cores, 2 * x.size * 128)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize("shape", [(100, 128), (64, 300), (35, 129)])
def test_a_pipeline_whose_blocks_do_not_divide_the_array(shape, dtype):
    def body(x, o):
        block = pl.BlockSpec((32, 128), lambda i, j: (i, j))
        grid = pl.cdiv(shape[0], 32), pl.cdiv(shape[1], 128)
        pltpu.emit_pipeline(double, grid=grid, in_specs=[block], out_specs=block)(x, o)

    x = data(*shape, dtype=dtype)
    assert_array_equal(run(body, x, x, in_specs=[ANY], out_specs=ANY), 2 * x)


@pytest.mark.parametrize(("start", "length"), [(30, 3), (24, 16), (32, 8)])
def test_only_a_tiles_padding_may_be_copied_past_the_end(start, length):
    def body(lengths, x, o):
        part = pl.ds(lengths[1], lengths[0])
        pltpu.sync_copy(x.at[part], o.at[pl.ds(0, lengths[0])])

    with pytest.raises(xpujax.SanitizerError, match="out-of-bounds"):
        run(body, X, jnp.array([length, start]), X, in_specs=[SMEM, ANY])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="JAX 0.10 puts the scalar before the ref, then drops the ref's update: all 4,096 stay old",
    strict=True,
)
def test_core_map_closes_over_refs_and_scalars():
    def function(x, amount):
        ref = jax.new_ref(x)

        @pl.core_map(core_mesh(4))
        def _():
            @functools.partial(pl.run_scoped, block=pltpu.VMEM((8, 128), x.dtype))
            def _(block):
                own = ref.at[pl.ds(8 * lax.axis_index("core"), 8)]
                pltpu.sync_copy(own, block)
                block[...] += amount
                pltpu.sync_copy(block, own)

        return ref[...]

    assert_array_equal(xpujax.jit(function)(X, jnp.float32(3)), X + 3)


def test_cores_that_write_the_same_bits_do_not_race_but_others_do():
    def copy(x, o, shift):
        pltpu.sync_copy(x.at[pl.ds(shift * lax.axis_index("core") if shift else 0, 8)], o)

    def function(shift):
        return xpujax.jit(
            lambda x: pl.kernel(functools.partial(copy, shift=shift), X[:8], mesh=core_mesh(2))(x)
        )

    assert_array_equal(function(0)(X), X[:8])
    with pytest.raises(xpujax.SanitizerError, match="race on o"):
        function(8)(X)


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="JAX 0.10 has no refs of semaphores between kernels"
)
@pytest.mark.parametrize("space", [pl.ANY, pltpu.VMEM])
def test_a_copy_that_one_kernel_starts_and_another_awaits(space):
    def function(x):
        source, types = jax.new_ref(x), (x if space is pl.ANY else pltpu.VMEM.like(x), DMA(()))
        copy, semaphore = pl.kernel(
            lambda *refs: pltpu.make_async_copy(*refs).start(), types, mesh=core_mesh(1)
        )(source)
        target = jax.new_ref(copy, memory_space=None if space is pl.ANY else space)
        waits = pl.kernel(lambda *refs: pltpu.make_async_copy(*refs).wait(), mesh=core_mesh(1))
        waits(source, target, jax.new_ref(semaphore, memory_space=pltpu.SEMAPHORE))
        return jax.freeze(target)

    assert_array_equal(xpujax.jit(function)(X), X)


def double(x, o):
    o[...] = 2 * x[...]


def buffered(count, height=8):
    spec = pl.BlockSpec((height, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(count))
    return pl.pallas_call(
        double, out(4 * height, 128), grid=(4,), in_specs=[spec], out_specs=rows(height, 128)
    )


@pytest.mark.parametrize("count", [1, 2, 3, 64])
def test_buffered_gives_that_many_buffers(count):
    kernel = kernel_of(buffered(count), X)
    assert [(x.name, x.bytes, x.copies) for x in kernel.buffers] == [
        ("x.block", 4096, count),
        ("o.block", 4096, 2),
    ]
    assert kernel.scratchpad_bytes == 4096 * (count + 2)
    assert_array_equal(xpujax.jit(buffered(count))(X), 2 * X)


def test_buffers_that_were_asked_for_are_not_given_up():
    with pytest.raises(xpujax.CompileError, match=r"x.block: f32\[32768\] x 64"):
        kernel_of(buffered(64, 256), out(1024, 128))


SUMS = {
    "in place": (lambda total, product, x: total + product, True),
    "the other way round": (lambda total, product, x: product + total, True),
    "rescaled": (lambda total, product, x: total * x[:, :1] + product, True),
    "transposed": (lambda total, product, x: total + product.T, True),
    "subtracted": (lambda total, product, x: total - product, False),
    "used twice": (lambda total, product, x: (total + product) + product, False),
}


@pytest.mark.parametrize("form", SUMS)
@pytest.mark.parametrize("is_a_factor", [False, True])
def test_a_product_is_added_where_its_sum_lies(form, is_a_factor):
    combine, is_in_place = SUMS[form]

    def body(x, y, o):
        o[...] = y[...]
        for _ in range(2):
            o[...] = combine(o[...], (o if is_a_factor else x)[...] @ y[...], x[...])

    x, y = data(16, 16), data(16, 16).T
    call = functools.partial(pl.pallas_call, body, x)
    assert_array_equal(xpujax.jit(call())(x, y), call(interpret=True)(x, y))
    if not is_a_factor:
        assert (kernel_of(call(), x, y).scratchpad_bytes < 4 * x.nbytes) == is_in_place


@pytest.mark.parametrize("seed", range(12))
def test_a_block_is_fetched_only_when_its_index_changes(seed):
    random = np.random.default_rng(seed)
    grid, weights, divisor = tuple(random.integers(1, 6, 3).tolist()), random.integers(0, 3, 3), 1 + seed % 5
    parallel = seed % 4

    def index(*ids):
        return sum(int(w) * i for w, i in zip(weights, ids, strict=True)) // divisor % 4

    def function(x):
        blocks = {
            "in_specs": [pl.BlockSpec((8, 128), lambda *ids: (index(*ids), 0))],
            "out_specs": pl.BlockSpec((None, None, None, 8, 128), lambda *ids: (*ids, 0, 0)),
        }
        kinds = semantics(*["parallel"] * parallel, *["arbitrary"] * (3 - parallel))
        return pl.pallas_call(double, out(*grid, 8, 128), grid=grid, compiler_params=kinds, **blocks)(x)

    steps, shares = np.array([index(*ids) for ids in np.ndindex(grid)]), int(np.prod(grid[:parallel]))
    assert_array_equal(xpujax.jit(function)(X).reshape(-1, 8, 128), 2 * X.reshape(4, 8, 128)[steps])
    kernel = kernel_of(function, X)
    firsts = [k * shares // kernel.workers * len(steps) // shares for k in range(1, kernel.workers)]
    fetches = sum(1 + np.count_nonzero(np.diff(part)) for part in np.split(steps, firsts))
    assert kernel.transfers == len(steps) + fetches


def test_refs_of_keys():
    def body(keys, o, following):
        o[...] = jax.random.uniform(keys[1], o.shape)
        following[...] = jax.random.split(keys[0])

    keys = jax.random.split(jax.random.key(7), 4)
    pair = pl.BlockSpec((2,), lambda i: (i,))
    shapes = out(16, 128), jax.ShapeDtypeStruct(keys.shape, keys.dtype)
    found, following = run(body, shapes, keys, grid=(2,), in_specs=[pair], out_specs=[rows(8, 128), pair])
    assert_array_equal(found[8:], jax.random.uniform(keys[3], (8, 128)))
    assert_array_equal(*map(jax.random.key_data, (following[2:], jax.random.split(keys[2]))))


def test_the_cores_own_generator():
    def sample(seed):
        def body(o):
            pltpu.prng_seed(seed)
            o[0], o[1] = (pltpu.stateful_uniform((64, 128)) for _ in range(2))

        return np.asarray(run(body, out(2, 64, 128)))

    found = sample(-1)
    assert_array_equal(found, sample(-1))
    assert abs(found.mean() - 0.5) < 0.01 and 0 <= found.min() < 0.01 and 0.99 < found.max() < 1
    assert all((found[0] != other).mean() > 0.99 for other in (found[1], sample(1)[0]))


def test_samples_of_a_pallas_key_do_not_depend_on_the_blocks():
    def sample(block, seed=0):
        def body(key, o):
            o[...] = pltpu.sample_block(jax.random.uniform, key[...], block, (8, 128), (32, 256))

        grid, spec = (32 // block[0], 256 // block[1]), pl.BlockSpec(block, lambda i, j: (i, j))
        key = pltpu.to_pallas_key(jax.random.key(seed))
        return np.asarray(run(body, out(32, 256), key, grid=grid, in_specs=[SMEM], out_specs=spec))

    found = sample((8, 128))
    assert_array_equal(found, sample((16, 256)))
    assert len(np.unique(found)) > 8000 and (found != sample((8, 128), 1)).mean() > 0.99


def test_debug_checks_hold_when_they_are_enabled():
    def body(x, o):
        pl.debug_check(x[0, 0] < 100, "too large")
        o[...] = x[...]

    assert_array_equal(run(body, X, X + 200), X + 200)
    with pl.enable_debug_checks(True), xpujax.options(sanitize=False):
        assert_array_equal(run(body, X, X), X)
        with pytest.raises(xpujax.SanitizerError, match=r"(?s)too large.*pl.debug_check\(x"):
            run(body, X, X + 200)


def test_without_bounds_checks_only_the_sanitizers_object_to_a_load():
    def body(x, o):
        row = pl.program_id(0) + 1
        o[...] = jnp.where(row < 32, x[pl.ds(row, 1)], 0)

    settings = {
        "grid": (32,),
        "out_specs": rows(1, 128),
        "compiler_params": pltpu.CompilerParams(disable_bounds_checks=True),
    }
    with pytest.raises(xpujax.SanitizerError, match="out-of-bounds index 32"):
        run(body, X, X, **settings)
    with xpujax.options(sanitize=False):
        assert_array_equal(run(body, X, X, **settings), jnp.roll(X, -1, 0).at[-1].set(0))


def test_select_ref():
    def body(x, y, o, semaphore):
        pltpu.async_copy(pl.select_ref(pl.program_id(0), x.at[:8], y.at[8:16]), o, semaphore).wait()

    found = run(
        body,
        out(16, 128),
        X,
        -X,
        grid=(2,),
        in_specs=[ANY, ANY],
        out_specs=rows(8, 128),
        scratch_shapes=[DMA],
    )
    assert_array_equal(found, np.concatenate([X[:8], -X[8:16]]))


@pytest.mark.parametrize(
    ("wide", "narrow"), [("float32", "bfloat16"), ("int32", "int16"), ("int32", "int8"), ("int32", "int4")]
)
def test_packing_and_its_inverse(wide, narrow):
    count = 32 // jax.dtypes.itemsize_bits(jnp.dtype(narrow))

    def body(x, packed, o):
        packed[...] = pltpu.pack_elementwise([x[k] for k in range(count)], packed_dtype=jnp.dtype(narrow))
        for k in range(count):
            types = {"packed_dtype": jnp.dtype(narrow), "unpacked_dtype": jnp.dtype(wide)}
            o[k] = pltpu.unpack_elementwise(packed[...], index=k, **types)

    x = jnp.clip(data(count, 8, 128, dtype=wide), -8, 7)
    packed, found = run(body, (out(8, 128, dtype=jnp.uint32), x), x)
    assert_array_equal(found, x)
    assert_array_equal(packed, lax.bitcast_convert_type(jnp.moveaxis(x, 0, -1).astype(narrow), jnp.uint32))


def test_stochastic_rounding_is_right_on_average():
    def body(x, bits, o):
        o[...] = pltpu.stochastic_round(x[...], bits[...], target_dtype=jnp.bfloat16)

    bits = jax.random.bits(jax.random.key(0), (64, 128))
    found = np.float64(run(body, out(64, 128, dtype=jnp.bfloat16), jnp.full((64, 128), -1 - 2.0**-9), bits))
    assert set(found.flat) == {-1, -1 - 2**-7} and (found < -1).mean() == pytest.approx(0.25, abs=0.02)


def test_refs_that_a_kernel_makes_and_hints():
    def body(x, o):
        def add_up(total):
            for k in range(4):
                total[...] += x[8 * k : 8 * k + 8]

        ref = jax.new_ref(pl.run_state(add_up)(jnp.ones((8, 128))))
        pl.loop(0, 3)(lambda k: ref.set(ref[...] + k))
        pl.delay(100)
        pltpu.touch(o)
        pltpu.trace_value("first", x[0, 0])
        o[...] = jax.freeze(ref)

    assert_array_equal(run(body, out(8, 128), X), X.reshape(4, 8, 128).sum(0) + 4)


def test_a_copy_between_global_arrays_read_before_its_wait():
    def body(x, staged, o, semaphores, is_early):
        copy = pltpu.async_copy(x, staged, semaphores.at[0])
        pl.when(not is_early)(copy.wait)
        pltpu.async_copy(staged, o, semaphores.at[1]).wait()
        pl.when(is_early)(copy.wait)

    settings = {"in_specs": [ANY], "out_specs": [ANY, pl.BlockSpec()], "scratch_shapes": [DMA((2,))]}
    assert_array_equal(run(functools.partial(body, is_early=False), (X, X), X, **settings)[1], X)
    with pytest.raises(xpujax.SanitizerError, match=r"race on staged\[0\]: its DMA is in flight"):
        run(functools.partial(body, is_early=True), (X, X), X, **settings)


def test_sparse_cores_are_refused_by_name():
    from jax.experimental.pallas import tpu_sc

    device = jax.sharding.AbstractDevice(
        "TPU v5p", 1, *["tpu"] * (len(jax.sharding.AbstractDevice.__dataclass_fields__) - 2)
    )
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        mesh = tpu_sc.ScalarSubcoreMesh(axis_name="core", num_cores=1)
        with pytest.raises(xpujax.CompileError, match=r"test_newer_forms.py:\d+.*ScalarSubcoreMesh"):
            kernel_of(lambda x: pl.kernel(pltpu.sync_copy, x, mesh=mesh)(x), X)
