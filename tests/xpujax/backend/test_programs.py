"""Plain JAX on the backend gives what it gives on the CPU."""

import contextlib
import gc
import io
import pickle
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import xpujax
from benchmarks.agreement import relative_error, weight_change
from benchmarks.workloads import WORKLOADS, build, fill
from tests.xpujax.backend import flax_script
from tests.xpujax.backend.worker import on_xpu
from xpujax.backend import abi, lowered
from xpujax.runtime.execute.device import Device
from xpujax.runtime.ir import dtypes


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@on_xpu
def test_there_is_one_xpu_and_it_is_the_default():
    (device,) = jax.devices()
    assert (device.platform, device.id, jax.default_backend()) == ("xpu", 0, "xpu")
    assert device.device_kind == "xpu2"
    assert (jnp.arange(3) + 1).devices() == {device}


@pytest.mark.sweep
@pytest.mark.parametrize("name", WORKLOADS)
@on_xpu
def test_workloads_agree_with_the_cpu(name):
    function, shapes = build(name)
    arguments = fill(shapes)
    ours = jax.jit(function)(*arguments)
    with on_cpu():
        theirs = jax.jit(function)(*arguments)
    assert [jax.tree.leaves(x)[0].device.platform for x in (ours, theirs)] == ["xpu", "cpu"]
    assert relative_error(ours, theirs) <= 1e-4
    if name.endswith("_train"):
        assert relative_error(*(weight_change(x, arguments[0]) for x in (ours, theirs))) <= 1e-2


@on_xpu
def test_a_flax_and_optax_script_follows_the_cpu():
    with xpujax.profile() as ran:
        ours = flax_script.train()
    with on_cpu():
        theirs = flax_script.train()
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < 0.8 * ours[0]
    assert ran.report().matrix_flops > 0


@on_xpu
def test_every_element_type_goes_there_and_back():
    with jax.enable_x64(True):
        for dtype in abi.ELEMENT_TYPES.values():
            # JAX has no arrays of 6-bit floats, nor of floats that are newer than it is.
            is_unknown = dtype.is_float and not jax.dtypes.issubdtype(dtype.numpy, jnp.floating)
            if dtype is not dtypes.TOKEN and dtype.bits != 6 and not is_unknown:
                values = np.array([[1, 0, 1], [0, 1, 1]]).astype(dtype.numpy)
                back = jax.device_get(jax.device_put(values))
                assert (back.dtype, back.tobytes()) == (values.dtype, values.tobytes()), dtype


@on_xpu
def test_host_arrays_of_any_strides_are_copied():
    base = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    views = base.T, base[::-1, 1::2, ::-2], np.broadcast_to(base[0, 0], (2, 5)), base[:0], base[1, 2, 3]
    expected, placed = [view.copy() for view in views], [jax.device_put(view) for view in views]
    base[...] = -1
    for array, values in zip(placed, expected, strict=True):
        np.testing.assert_array_equal(array, values, strict=True)


@on_xpu
def test_arrays_move_between_backends_and_through_pickle():
    x = jnp.arange(4.0)
    there = jax.device_put(x, jax.devices("cpu")[0])
    copies = jax.device_put(there, jax.devices()[0]), jax.device_put(x, may_alias=False)
    assert copies[1].unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
    for copy in (*copies, pickle.loads(pickle.dumps(x))):
        assert (copy.device.platform, copy.tolist()) == ("xpu", [0, 1, 2, 3])


@on_xpu
def test_programs_with_no_arguments_or_no_results():
    assert jax.jit(lambda: jnp.arange(3))().tolist() == [0, 1, 2]
    assert jax.jit(lambda x: None)(1.0) is None
    assert jax.jit(lambda x: x + 1)(np.zeros((0, 3))).shape == (0, 3)


@on_xpu
def test_callbacks_run_in_order():
    seen = []

    @jax.jit
    def f(x):
        jax.debug.print("x is {}", x, ordered=True)
        io_callback(lambda x: seen.append(float(x)), None, x, ordered=True)
        # This one runs JAX on the chip from inside a run.
        y = jax.pure_callback(lambda x: np.asarray(jnp.sin(jax.device_put(x, jax.devices()[0]))), x, x)
        io_callback(lambda y: seen.append(float(y)), None, y, ordered=True)
        return y

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        f(1.0), f(2.0), jax.debug.print("eager {}", 3)
        jax.effects_barrier()
    assert printed.getvalue() == "x is 1.0\nx is 2.0\neager 3\n"
    np.testing.assert_allclose(seen, [1, np.sin(1), 2, np.sin(2)], rtol=1e-6)


@on_xpu
def test_a_failing_callback_raises_from_the_call_cold_or_warm():
    def check(x):
        if x < 0:
            raise KeyError("negative")
        return x

    f = jax.jit(lambda x: jax.pure_callback(check, x, x))
    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"INTERNAL: KeyError: 'negative'") as caught:
            f(-1.0)
        assert isinstance(caught.value.__cause__, KeyError)
        assert f(2.0) == 2.0
    jax.effects_barrier()


@on_xpu
def test_linear_algebra_falls_back_to_the_host():
    with warnings.catch_warnings(action="ignore"):
        values = jnp.linalg.eigvalsh(np.array([[2.0, 1.0], [1.0, 2.0]]))
    np.testing.assert_allclose(values, [1, 3], rtol=1e-5)


@on_xpu
def test_a_mesh_of_one_device_works():
    mesh, spec = jax.make_mesh((1,), ("i",)), jax.P("i")
    x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, spec))
    summed = jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=spec, out_specs=jax.P())
    assert jax.jit(summed)(x).tolist() == [0, 1, 2, 3]
    assert jax.pmap(lambda x: x + jax.lax.axis_index("i"), "i")(np.ones((1, 2))).tolist() == [[1, 1]]


@on_xpu
def test_a_program_for_more_devices_than_there_are_is_refused():
    mesh = jax.sharding.AbstractMesh((2,), ("i",))
    shape = jax.ShapeDtypeStruct((4,), np.float32, sharding=jax.NamedSharding(mesh, jax.P("i")))
    module = jax.jit(jnp.sin).trace(shape).lower(lowering_platforms=("xpu",)).as_text()
    device = jax.devices()[0]
    settings = jax.extend.backend.get_compile_options(1, 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"there is only 1\. Set XPUJAX_DEVICES=2"):
        device.client.compile_and_load(module, [device], settings)


@on_xpu
def test_a_compile_error_is_raised_by_compile():
    call = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((), np.float32))
    with pytest.raises(
        xpujax.CompileError, match=r"(?s)INVALID_ARGUMENT.*test_programs.py.*no_such"
    ) as caught:
        jax.jit(call).lower(1.0).compile()
    assert isinstance(caught.value, jax.errors.JaxRuntimeError)


@on_xpu
def test_our_stages_are_reachable_from_a_compiled_function():
    x = np.ones((256, 256), np.float32)
    assert "mma" in lowered(jax.jit(jnp.matmul).lower(x, x).compile()).as_text("kernels")
    with on_cpu(), pytest.raises(ValueError, match="not compiled for the XPU"):
        lowered(jax.jit(jnp.matmul).lower(x, x).compile())


@on_xpu
def test_xpujax_jit_works_beside_the_backend():
    f = xpujax.jit(lambda x, key: (x * x).sum() + jax.random.uniform(key, maxval=0.0))
    x, key = jnp.arange(3.0), jax.random.key(0)
    assert (f(x, key).device.platform, f(x, key), jax.jit(f)(x, key)) == ("xpu", 5, 5)
    assert jax.grad(f)(x, key).tolist() == [0, 2, 4]
    assert f.lower(x, key).compile()(x, key) == 5


@on_xpu
def test_our_primitives_work_eagerly_and_under_jit():
    x = jnp.array([0.0, 3.0, 0.0, 5.0])
    assert xpujax.ops.nonzero(x).tolist() == [[1], [3]]
    values, count = jax.jit(lambda x: xpujax.ops.masked_select(x, x > 0, size=3))(x)
    assert (values[:count].tolist(), values.device.platform) == ([3, 5], "xpu")


@on_xpu
def test_introspection_works_or_raises_but_never_aborts():
    x = jnp.ones((2, 3))
    compiled = jax.jit(jnp.sin).lower(x).compile()
    assert (compiled.out_info.shape, compiled.output_formats, compiled.input_formats[0]) == (
        (2, 3),
        x.format,
        (x.format,),
    )
    assert x.format.layout.major_to_minor == (0, 1) and jax.profiler.device_memory_profile()
    for thing in (
        x.device,
        x.device.default_memory(),
        x.device.client,
        compiled,
        compiled.runtime_executable(),
    ):
        for name in [name for name in dir(thing) if not name.startswith("_")]:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                getattr(thing, name)()
    with pytest.raises(jax.errors.JaxRuntimeError, match="UNIMPLEMENTED"):
        np.from_dlpack(x)


@on_xpu
def test_references_and_nan_debugging():
    reference = jax.new_ref(jnp.zeros(2))
    for _ in range(2):
        jax.jit(lambda r: r.__setitem__(0, r[0] + 5))(reference)
    assert reference[...].tolist() == [10, 0]
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jnp.sqrt(-1.0)


@on_xpu
def test_callbacks_outlive_the_lowering_that_made_them():
    def loaded():
        function = jax.jit(lambda x: jax.pure_callback(np.negative, x, x))
        return function.lower(1.0).compile().runtime_executable()

    executable = loaded()
    jax.clear_caches(), gc.collect()
    with xpujax.options(matmul="tf32"):
        assert executable.execute([jnp.float32(2)])[0] == -2


@on_xpu
def test_a_warm_small_call_is_still_checked_counted_and_watched():
    f = jax.jit(lambda x, n: (jax.lax.fori_loop(0, n, lambda i, x: x * 2 + i, x).sum(0), n + 1))
    x, n = jnp.ones((3, 4)), jnp.int32(3)
    for _ in range(3):
        f(x, n)
    with mock.patch.object(Device, "run", side_effect=AssertionError("the long way")):
        assert [each.tolist() for each in f(x, n)] == [[36] * 4, 4]
    with xpujax.profile() as ran:
        f(x, n)
    assert ran.report().launches > 3
    huge = x * 3e38
    with xpujax.options(check_inf=True), pytest.raises(xpujax.XpuError, match=r"(?i)inf"):
        f(huge, n)
    executable = f.lower(x, n).compile().runtime_executable()
    for _ in range(3):
        executable.execute([x, n])
    for wrong in ([x], [x, n, n], [n, x]):
        with pytest.raises(jax.errors.JaxRuntimeError, match="argument"):
            executable.execute(wrong)
