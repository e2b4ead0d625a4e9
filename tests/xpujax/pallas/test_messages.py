"""Kernels whose chips or cores talk to each other."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import xpujax
from tests.sharding import lower, mesh_of, per_chip
from tests.xpujax.backend.worker import python
from tests.xpujax.pallas.kernels import ANY, DMA, core_mesh, data, out
from tests.xpujax.pallas.on_chips import BLOCK, BUGS, CHIPS, SIGNAL, X, call, neighbour, on_ring, send

RING = mesh_of(x=CHIPS)


def run(name, bug):
    return per_chip(functools.partial(BUGS[name][0], bug), RING, jax.P("x"), X)


def check_finding(name):
    function, pattern, _ = BUGS[name]
    with pytest.raises(xpujax.SanitizerError, match=f"(?s){pattern}") as caught:
        run(name, bug=1)
    lines, first = inspect.getsourcelines(function)
    must, may = ({k for k, line in enumerate(lines, first) if line.endswith(f"# {mark}\n")} for mark in "!?")
    shown = set(map(int, re.findall(r"(?<!declared) at \S*on_chips.py:(\d+)", str(caught.value))))
    assert must <= shown <= must | may, caught.value


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_caught_at_its_lines_and_its_twin_is_clean(name):
    with xpujax.options(sanitize=True):
        check_finding(name)
        assert_array_equal(run(name, bug=0), BUGS[name][2])


@pytest.mark.parametrize("name", [name for name in BUGS if re.match("a |device_id", BUGS[name][1])])
def test_semaphores_are_checked_without_sanitizers(name):
    check_finding(name)


@pytest.mark.sweep
def test_the_tpu_interpreter_agrees_about_races():
    script = """if True:
        import functools, jax, traceback
        from jax._src.pallas.mosaic.interpret import interpret_pallas_call
        from jax.experimental.pallas import tpu as pltpu
        from tests.xpujax.pallas.on_chips import BUGS, CHIPS, X, on_ring

        mesh = jax.make_mesh((CHIPS,), ("x",), (jax.sharding.AxisType.Auto,))
        for name in [name for name in BUGS if BUGS[name][1].startswith("race")]:
            for bug in (0, 1):
                interpreter = pltpu.InterpretParams(detect_races=True, dma_execution_mode="eager")
                function = functools.partial(BUGS[name][0], bug, interpret=interpreter)
                try:
                    jax.block_until_ready(jax.jit(on_ring(function, mesh))(X))
                    is_race = interpret_pallas_call.races.races_found
                except Exception as error:  # as later releases of JAX do
                    is_race = "RACE" in "".join(traceback.format_exception(error))
                    pltpu.reset_tpu_interpret_mode_state()
                    jax._src.dispatch.runtime_tokens.clear()
                if is_race != bug:
                    print("differs:", name, bug)
    """
    done = python("-c", script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(CHIPS))
    assert done.returncode == 0, done.stderr
    # It finishes copies in the order of their starts, which a TPU need not.
    assert re.findall("differs: (.*)", done.stdout) == ["two_arrivals_on_one_semaphore 1"]


def gathered_product(x, w, overlaps=True):
    """Each chip has rows of x, and multiplies all of them as they come round."""
    chips = lax.axis_size("x")

    def body(x, w, o, semaphores, slots):
        slots[0] = x[...]

        @pl.loop(0, chips)
        def _(step):
            copy = send(slots.at[step], slots.at[jnp.minimum(step + 1, chips - 1)], semaphores)
            pl.when(step < chips - 1)(copy.start)
            pl.when((step < chips - 1) & (not overlaps))(copy.wait)
            o[neighbour(chips - step)] = slots[step] @ w[...]
            pl.when((step < chips - 1) & overlaps)(copy.wait)

    scratch = [DMA((2,)), pltpu.VMEM((chips, *x.shape), x.dtype)]
    return pl.pallas_call(body, out(chips, len(x), w.shape[1]), scratch_shapes=scratch)(x, w)


@pytest.mark.parametrize("chips", [1, 2, 3, 8])
@pytest.mark.parametrize("sanitize", [False, True])
def test_a_collective_product(chips, sanitize):
    x, w = data(8 * chips, 16), data(16, 24)
    with xpujax.options(sanitize=sanitize):
        found = per_chip(lambda x: gathered_product(x, w), mesh_of(x=chips), jax.P("x"), x)
    assert_array_equal(found.reshape(chips, -1, 24), np.broadcast_to(x @ w, (chips, len(x), 24)))


def estimated(function, *shapes, chips=4):
    with xpujax.options(chip="tpu-v5p"):
        mesh = mesh_of(x=chips)
        return lower(on_ring(function, mesh), mesh, [jax.P("x")] * len(shapes), *shapes).report()


def test_a_copy_takes_the_time_of_the_same_permute():
    def by_kernel(x):
        def body(x, o, semaphores):
            copy = send(x, o, semaphores)
            copy.start()
            copy.wait()

        return pl.pallas_call(body, x, in_specs=[ANY], out_specs=ANY, scratch_shapes=[DMA((2,))])(x)

    for chips in (2, 4, 64):
        pairs = [(k, (k + 1) % chips) for k in range(chips)]
        ours = estimated(by_kernel, out(chips << 12, 4096), chips=chips)
        theirs = estimated(
            functools.partial(lax.ppermute, axis_name="x", perm=pairs), out(chips << 12, 4096), chips=chips
        )
        assert ours.kernels[0].bound == "links" and not ours.doubts
        assert ours.seconds == pytest.approx(theirs.seconds, rel=0.01)


def test_copies_hide_behind_products_only_if_the_kernel_lets_them():
    shapes = out(4 * 512, 1024), out(4 * 1024, 1024)
    hidden, exposed = (
        estimated(functools.partial(gathered_product, overlaps=x), *shapes).kernels[0] for x in (True, False)
    )
    links, products = hidden.limits["links"], hidden.limits["matrix"]
    assert exposed.seconds > links + products
    assert max(links, products) < hidden.seconds < exposed.seconds - 0.7 * min(links, products * 3 / 4)


def test_copies_in_opposite_directions_go_at_once_on_a_torus():
    def both_ways(x, distances):
        def body(x, o, semaphores):
            copies = [send(x, o.at[k], semaphores, distance) for k, distance in enumerate(distances)]
            for act in ("start", "wait"):
                for copy in copies:
                    getattr(copy, act)()

        return pl.pallas_call(
            body, out(2, *x.shape), in_specs=[ANY], out_specs=ANY, scratch_shapes=[DMA((2,))]
        )(x)

    opposite, same = (
        estimated(functools.partial(both_ways, distances=x), out(64 << 11, 4096), chips=64).seconds
        for x in ((1, -1), (1, 1))
    )
    assert opposite == pytest.approx(same / 2, rel=0.02)


@pytest.mark.parametrize("form", ["dictionary", "tuple", "joined axes"])
def test_device_ids_on_a_mesh_of_two_axes(form):
    def body(x, o, semaphores):
        a, b = lax.axis_index("a"), (lax.axis_index("b") + 1) % 3
        device = {"dictionary": {"b": b}, "tuple": (a, b), "joined axes": {("a", "b"): 3 * a + b}}[form]
        copy = pltpu.make_async_remote_copy(x, o, semaphores.at[0], semaphores.at[1], device)
        copy.start()
        copy.wait()

    x = data(2, 3, 8, 128)
    with xpujax.options(sanitize=True):
        found = per_chip(lambda x: call(body, x[0, 0])[None, None], mesh_of(a=2, b=3), jax.P("a", "b"), x)
    assert_array_equal(found, np.roll(x, 1, 1))


def test_axis_index_in_a_kernel():
    def function(x):
        block = pl.BlockSpec((1, 128), lambda i: (i, 0))

        def body(x, o):
            o[...] = x[...] + lax.axis_index(("b", "a"))

        return pl.pallas_call(body, x, grid=(2,), in_specs=[block], out_specs=block)(x)

    found = per_chip(function, mesh_of(a=2, b=3), jax.P(("a", "b")), np.zeros((12, 128), np.float32))
    assert_array_equal(found[::2, 0], [0, 2, 4, 1, 3, 5])


def test_in_a_scan_between_collectives_and_under_a_profile():
    shift = functools.partial(BUGS["inbox_cleared_with_no_barrier_after_it"][0], 0)

    def function(x):
        return lax.scan(lambda x, _: (shift(x) + lax.psum(0 * x + 1, "x"), None), x, length=3)[0]

    with xpujax.options(sanitize=True, check_nan=True), xpujax.profile() as profile:
        assert_array_equal(per_chip(function, RING, jax.P("x"), X), np.roll(X, 24, 0) + 3 * CHIPS)
    assert [kernel.launches for kernel in profile.report().kernels if "links" in kernel.limits] == [3]


def test_a_chip_that_skips_the_kernel_is_named():
    shift = functools.partial(BUGS["inbox_cleared_with_no_barrier_after_it"][0], 0)
    with pytest.raises(xpujax.SanitizerError, match=r"(?s)never ends.*chip 2 has finished"):
        per_chip(lambda x: lax.cond(lax.axis_index("x") != 2, shift, jnp.negative, x), RING, jax.P("x"), X)


def test_only_some_chips_run_the_kernel():
    shift = functools.partial(BUGS["inbox_cleared_with_no_barrier_after_it"][0], 0)
    x = np.concatenate([X, X])
    found = per_chip(
        lambda x: lax.cond(lax.axis_index("a") == 1, shift, jnp.negative, x),
        mesh_of(a=2, x=CHIPS),
        jax.P(("a", "x")),
        x,
    )
    assert_array_equal(found, np.concatenate([-X, np.roll(X, 8, 0)]))


def passed_between_cores(x, meets):
    def body(x, o, staging, block, arrived):
        core = lax.axis_index("core")
        pltpu.sync_copy(x.at[core], staging.at[core])
        pltpu.core_barrier(arrived, core_axis_name="core") if meets else None
        pltpu.sync_copy(staging.at[(core + 1) % 3], block)
        pltpu.core_barrier(arrived, core_axis_name="core")
        pltpu.sync_copy(block, o.at[core])

    scratch = [pltpu.HBM(x.shape, x.dtype), BLOCK, SIGNAL]
    return pl.kernel(body, x, mesh=core_mesh(3), scratch_types=scratch)(x)


def test_cores_are_ordered_by_their_semaphores():
    x = data(3, 8, 128)
    with xpujax.options(sanitize=True):
        assert_array_equal(xpujax.jit(lambda x: passed_between_cores(x, True))(x), np.roll(x, -1, 0))
        with pytest.raises(
            xpujax.SanitizerError, match=r"(?s)race on staging.*chip 0, core 0.*chip 0, core 1"
        ):
            xpujax.jit(lambda x: passed_between_cores(x, False))(x)


def test_more_cores_than_units_cannot_meet():
    with xpujax.options(chip="tpu-v5p"), pytest.raises(xpujax.CompileError, match=r"3 cores.*2 matrix units"):
        xpujax.jit(lambda x: passed_between_cores(x, True))(data(3, 8, 128))


def test_prints_come_from_every_chip(capsys):
    def body(x, o, semaphores):
        copy = send(x, o, semaphores)
        copy.start()
        copy.wait()
        pl.debug_print("got {}", o[0, 0])

    per_chip(functools.partial(call, body), mesh_of(x=2), jax.P("x"), X[:16])
    assert capsys.readouterr().out == "chip 0: got 1024.0\nchip 1: got 0.0\n"
