"""Arrays count against the chip's global memory, and JAX's statistics say so."""

import contextlib
import gc
import itertools
import resource
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax
from tests.xpujax.backend.worker import on_xpu

KIB = 1024
CLOCKS = itertools.count(10**9)


def stats():
    return jax.devices()[0].memory_stats()


def kibibytes(count):
    return jax.device_put(np.ones(count * KIB // 4, np.float32))


@contextlib.contextmanager
def small_chip():
    """Each is a new chip, so its peak starts from nothing."""
    Path("small.toml").write_text(
        f'base = "xpu2"\nclock_hz = {next(CLOCKS)}\nmemory.global.capacity = "100 KiB"'
    )
    with xpujax.options(chip="small.toml"):
        yield


@on_xpu
def test_statistics_follow_the_arrays():
    with small_chip():
        assert stats()["bytes_limit"] == 100 * KIB
        x, y, made = kibibytes(10), kibibytes(20), stats()["num_allocs"]
        z = -y
        assert (stats()["bytes_in_use"], stats()["num_allocs"]) == (50 * KIB, made + 1)
        assert z.on_device_size_in_bytes() == 20 * KIB
        y.delete()
        del z
        assert (stats()["bytes_in_use"], stats()["peak_bytes_in_use"]) == (10 * KIB, 50 * KIB)
        del x
        assert stats()["bytes_in_use"] == 0


@on_xpu
def test_running_out_is_explained_and_loses_nothing():
    grow = jax.jit(lambda x: (x + 1, x * 2), donate_argnums=0)
    with small_chip():
        x = grow(grow(kibibytes(30))[0])[0]
        negate = jax.jit(lambda x: -x)
        negate(x), negate(x)
        other = kibibytes(50)
        refusals = [
            (lambda: negate(x), r"needs 110\.00 KiB.*small has 100\.00 KiB.*other arrays 50\.00 KiB"),  # warm
            (lambda: x - 1, r"needs 110\.\d\d KiB.*other arrays 50\.00 KiB.*test_memory\.py"),  # cold
            (lambda: jnp.zeros(KIB * KIB), r"needs 4\.00 MiB"),  # too large even alone
            (lambda: kibibytes(21), r"f32\[5376\] needs 21\.00 KiB.*other arrays hold 80\.00 KiB"),
            (lambda: jax.device_put(x, may_alias=False), r"needs 30\.00 KiB"),
        ]
        for number, (call, reason) in enumerate(refusals):
            with pytest.raises(
                jax.errors.JaxRuntimeError, match=f"(?s)^RESOURCE_EXHAUSTED: .*{reason}"
            ) as caught:
                call()
            assert caught.value.error_code_string == "RESOURCE_EXHAUSTED"
            if number < 3:
                assert isinstance(caught.value, xpujax.OutOfMemoryError)
                assert caught.value.needed > caught.value.capacity == 100 * KIB
        with pytest.raises(ValueError, match=r"^RESOURCE_EXHAUSTED"):  # as on a GPU, and x is kept
            grow(x)
        del caught
        gc.collect()
        assert stats()["bytes_in_use"] == 80 * KIB
        other.delete()
        assert grow(x)[0][0] == 4


@on_xpu
def test_exactly_the_capacity_fits_and_garbage_is_collected_first():
    with small_chip():
        cycle = [kibibytes(60)]
        cycle.append(cycle)
        del cycle
        assert kibibytes(100).shape == (25 * KIB,)


@on_xpu
def test_donation_reuses_the_memory():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    with small_chip():
        x = kibibytes(90)
        address = x.unsafe_buffer_pointer()
        for _ in range(3):
            old, x = x, step(x)
            assert old.is_deleted()
        assert (x.unsafe_buffer_pointer(), stats()["peak_bytes_in_use"]) == (address, 90 * KIB)
        assert np.asarray(x)[-1] == 4
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            step(old)


@on_xpu
def test_donation_spares_what_was_read_and_refuses_an_array_passed_twice():
    add = jax.jit(lambda x, y: x + y, donate_argnums=0)
    host = np.ones(4, np.float32)
    x = jax.device_put(host)
    read = np.asarray(x)
    for _ in range(2):
        with pytest.raises(
            (jax.errors.JaxRuntimeError, ValueError), match=r"arguments 0 and 1 .* are the same array"
        ):
            add(x, x)
        assert add(host, x).tolist() == [2] * 4
    assert (add(x, host).tolist(), read.tolist(), host.tolist()) == ([2] * 4, [1] * 4, [1] * 4)


@on_xpu
def test_the_analyses_match_what_a_run_takes():
    def f(w, x):
        return w + 1, jnp.tanh(x @ w) @ w

    Path("lean.toml").write_text('base = "xpu2"\nmemory.l3.capacity = 64')
    with xpujax.options(chip="lean.toml"):
        w, x = (jax.device_put(np.ones(shape, np.float32)) for shape in ((64, 64), (32, 64)))
        compiled = jax.jit(f, donate_argnums=0).lower(w, x).compile()
        sizes, costs = compiled.memory_analysis(), compiled.cost_analysis()
        assert (sizes.argument_size_in_bytes, sizes.output_size_in_bytes) == (24 * KIB, 24 * KIB)
        assert sizes.alias_size_in_bytes in (0, 16 * KIB) and sizes.temp_size_in_bytes >= 8 * KIB
        total = 48 * KIB - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
        with xpujax.profile() as ran:
            compiled(w, x)
        report = ran.report()
        assert stats()["peak_bytes_in_use"] == sizes.peak_memory_in_bytes == report.peak_bytes == total
        assert (costs["matrix flops"], costs["flops"]) == (2 * 2 * 32 * 64 * 64, report.flops)
        assert costs["bytes accessed"] >= 48 * KIB
        assert costs["estimated_seconds"] == pytest.approx(report.seconds)


@on_xpu
def test_skip_run_holds_more_than_the_host_has():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with xpujax.options(chip="xpu3", skip_run=True), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        x = jax.device_put(np.broadcast_to(np.float32(1), (1 << 16, 1 << 17)))
        y = xpujax.jit(jnp.negative)(x)
        assert (stats()["bytes_in_use"], isinstance(y, jax.Array)) == (64 << 30, True)
        assert (y[:2, 0].tolist(), float(y.sum()), int(jax.device_put(7))) == ([0, 0], 0, 7)
        np.ones(5000), np.ones(5000)  # leaves the host's heap dirty
        assert not np.asarray(y[0, :10_000]).any() and not np.asarray(y[:2048])[-1].any()  # 1 GiB
        assert [(w.filename, "read as zeros" in str(w.message)) for w in warned] == [(__file__, True)]
        with pytest.raises(xpujax.OutOfMemoryError, match=r"other arrays 32.00 GiB"):
            x * 2
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before


@on_xpu
def test_iterating_an_array_needs_no_computed_value():
    assert [int(x) for x in jnp.arange(203)] == list(range(203))
    with xpujax.options(skip_run=True):
        assert sum(1 for _ in jnp.arange(203)) == 203
