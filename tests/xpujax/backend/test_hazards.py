"""What aborts, hangs or corrupts a process whose PJRT entries are plain Python callbacks."""

import gc
import random
import signal
import sys
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.xpujax.backend.worker import on_xpu, python
from xpujax.backend.executable import BY_FINGERPRINT

double = jax.jit(lambda x: x + x)


def bytes_in_use():
    return jax.devices()[0].memory_stats()["bytes_in_use"]


def in_threads(work, count=6):
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-5)
    gc.set_threshold(10, 10, 10**6)
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(work, range(count)))
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)


@on_xpu
def test_an_array_freed_while_an_exception_unwinds():
    x, large = jnp.ones(4), jnp.ones(1 << 19)
    before = bytes_in_use()
    for _ in range(20):
        with pytest.raises(ZeroDivisionError):
            [double(x), double(large), 1 / 0]
    with pytest.raises(ZeroDivisionError):
        [jax.jit(lambda x: x - 1).lower(x).compile(), 1 / 0]
    assert bytes_in_use() == before


@on_xpu
def test_threads_share_and_read_arrays():
    base = np.arange(2000, dtype=np.float32)
    shared = [(double(base), 2)]

    def work(number):
        for step in range(150):
            array, factor = shared[0]
            doubled = double(array)
            shared[0] = (doubled, 2 * factor) if factor < 1000 else (jax.device_put(base), 1)
            assert np.array_equal(
                np.asarray(array), base * factor
            )  # often its first read, in several threads
            assert np.array_equal(doubled.block_until_ready(), base * 2 * factor)
            if step == number:
                assert jax.jit(lambda: jnp.float32(number) + bytes_in_use() * 0)() == number

    before = bytes_in_use()
    in_threads(work)
    assert bytes_in_use() == before


@on_xpu
def test_an_array_deleted_or_donated_under_another_thread_is_whole_or_gone():
    ones, step = np.ones(1 << 14, np.float32), jax.jit(lambda x: x + 1, donate_argnums=0)
    step(ones), double(ones)
    shared = [jax.device_put(ones)]
    uses = [(step, 2), (double, 2), (double, 2), (step, 2), (lambda x: x.copy(), 1)]

    def work(number):
        function, expected = uses[number]
        whole = 0
        for _ in range(150):
            array, shared[0] = shared[0], shared[0] if random.random() < 0.5 else jax.device_put(ones)
            try:
                result = np.asarray(function(array))
            except (RuntimeError, ValueError) as error:
                assert "deleted" in str(error)
            else:
                whole += 1
                assert (result == expected).all()
        return whole

    assert sum(in_threads(work, len(uses))) > 0


@on_xpu
def test_ctrl_c_at_any_moment_is_a_plain_keyboard_interrupt():
    host, generator, device = np.ones(4, np.float32), random.Random(0), jax.devices()[0]
    step = jax.jit(lambda x: x + 1, donate_argnums=0)

    def work():
        assert np.asarray(step(double(jax.device_put(double(host), may_alias=False))))[0] == 5
        device.memory_stats()

    work(), work(), gc.collect()
    before, interrupts = bytes_in_use(), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that lands in JAX's collector callback
    try:
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 1e-3))
                for _ in range(5000):
                    work()
            except KeyboardInterrupt:
                interrupts += 1
            except ValueError as error:  # JAX's caches wrap an interrupt that lands in a key's __eq__
                assert "Cache keys" in str(error) and "KeyboardInterrupt" in str(error)
                interrupts += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()
    work(), gc.collect()
    assert (interrupts, bytes_in_use()) == (300, before)


@on_xpu
def test_ctrl_c_and_exit_handlers_stop_an_endless_loop():
    spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x * x, x))
    spin(0.0), spin(0.0)
    for handler, kind in (
        (signal.default_int_handler, KeyboardInterrupt),
        (lambda *_: sys.exit(7), SystemExit),
    ):
        previous = signal.signal(signal.SIGALRM, handler)
        with pytest.raises(kind) as caught:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            spin(1.0)
        signal.signal(signal.SIGALRM, previous)
    assert (caught.value.code, spin(-1.0)) == (7, -1)


@on_xpu
def test_a_call_at_the_recursion_limit():
    x = double(double(jnp.ones(4)))

    def descend():
        assert np.asarray(double(x))[0] == 8
        descend()

    with pytest.raises((RecursionError, jax.errors.JaxRuntimeError), match=r"(?i)recursion|^$"):
        descend()
    assert double(x)[0] == 8


@on_xpu
def test_calls_and_dropped_functions_leave_nothing_behind():
    step, x = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(4)

    def blocks_after(calls):
        nonlocal x
        for _ in range(calls):
            x = step(double(x) - x)
        gc.collect()
        return sys.getallocatedblocks()

    assert -blocks_after(100) + blocks_after(3000) < 200
    assert x[0] == 3100
    known = set(BY_FINGERPRINT)
    function = jax.jit(lambda x: x * 17)
    function(x), function(x)
    (dropped,) = (weakref.ref(BY_FINGERPRINT[key]) for key in set(BY_FINGERPRINT) - known)
    del function
    gc.collect(), double(x), gc.collect()
    assert dropped() is None


@on_xpu
def test_a_large_array_returns_to_the_host_without_a_further_call():

    tracemalloc.start()
    try:
        x = jax.device_put(np.zeros(1 << 24, np.int8))
        held = tracemalloc.get_traced_memory()[0]
        del x
        time.sleep(0)
        assert held - tracemalloc.get_traced_memory()[0] > 1 << 23
    finally:
        tracemalloc.stop()


_EXIT = """
import atexit, os, signal, sys, threading
atexit.register(lambda: print("late", jax.jit(lambda x: x * 3)(kept[0]).tolist()))  # runs after the backend's
import jax, jax.extend, jax.numpy as jnp
jnp.ones(2)
jax.extend.backend.clear_backends()
kept = [jnp.ones(2), jnp.ones(1 << 19), jax.jit(jnp.sin).lower(1.0).compile()]
kept.append(kept)
sys.kept = kept

from xpujax.lowering import importer
parse = importer.parse

def interrupted_parse(code):
    importer.parse = parse
    os.kill(os.getpid(), signal.SIGINT)
    for _ in range(50):  # on some versions of jaxlib this is another thread, which is still here at exit
        threading.Event().wait(0.02)
    return parse(code)

importer.parse = interrupted_parse
jax.jit(jnp.cos)(1.0)
"""


def test_exit_with_live_arrays_after_ctrl_c_in_a_compile():
    ended = python("-c", _EXIT)
    assert (ended.returncode, ended.stdout) == (-signal.SIGINT, "late [3.0, 3.0]\n"), ended.stderr
    assert "\nKeyboardInterrupt\n" in ended.stderr and "Error" not in ended.stderr
