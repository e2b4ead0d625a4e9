import os
import signal
import subprocess
import sys
import textwrap
import threading

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from jax import lax

import xpujax
from xpujax.runtime.native.driver import driver_source


def test_a_launch_leaves_the_hosts_floating_point_state_alone():
    xpujax.jit(lambda x: x + 1)(np.ones(8, np.float32))
    assert np.longdouble(1) + 1 == 2
    assert np.fmod(7.0, 4.0) == 3


def test_subnormals_are_kept_even_under_xla():
    tiny = np.full(4, 1e-38, np.float32)
    quartered = jax.jit(xpujax.jit(lambda x: x / 4))(tiny)
    np.testing.assert_array_equal(quartered, tiny / 4)


def test_ctrl_c_stops_an_endless_loop():
    spin = xpujax.jit(lambda x, limit: lax.while_loop(lambda y: y < limit, jnp.sin, x))
    spin(0.5, 0.0)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        spin(0.5, 2.0)
    assert spin(0.5, 0.0) == 0.5


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="reads thread states from /proc")
def test_idle_workers_sleep():
    code = """
        import os, pathlib, time, numpy as np, xpujax
        with xpujax.options(threads=4):
            xpujax.jit(lambda x: x @ x)(np.ones((512, 512), np.float32))
        def running():
            others = (p for p in pathlib.Path("/proc/self/task").iterdir() if p.name != str(os.getpid()))
            try:
                return any((p / "stat").read_text().rpartition(") ")[2][0] == "R" for p in others)
            except OSError:  # one of the compiler's threads ended just now, so look again
                return True
        while running():
            time.sleep(0.05)
    """
    run_script(code)


def run_script(code):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], timeout=200, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_apples_arm_is_put_in_ieee_mode_without_the_c_library():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("arm64-apple-darwin").create_target_machine()
    generic, own = (machine.emit_assembly(llvm.parse_assembly(driver_source(x))) for x in ("other", "arm64"))
    assert "mov\tx0, #-1" in generic  # the argument of fesetenv
    assert "mov\tx0, #-1" not in own
    assert own.count("msr\tFPCR, xzr") == 2  # in a worker, and in the caller


def test_a_child_that_is_forked_while_another_thread_compiles_can_compile():
    run_script("""
        import itertools, os, signal, threading, time, warnings, numpy as np, xpujax
        warnings.simplefilter("ignore")
        def run(size):
            kind = f"tensor<{size}xf32>"
            body = f"%y = stablehlo.cosine %x : {kind} return %y : {kind}"
            text = f"func.func @main(%x: {kind}) -> {kind} {{ {body} }}"
            return xpujax.from_stablehlo(text).compile()(np.zeros(size, np.float32))[0].sum() == size
        run(1)
        done = threading.Event()
        thread = threading.Thread(target=lambda: any(run(n) and done.is_set() for n in itertools.count(2)))
        thread.start()
        statuses = []
        for trial in range(8):
            time.sleep(0.007 * trial)
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(not run(10_000 + trial))
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        assert statuses == [0] * 8, statuses
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="counts on how Linux places mappings")
def test_kernels_link_in_a_fragmented_address_space():
    run_script("""
        import ctypes, mmap, jax.numpy as jnp, numpy as np, xpujax
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        reserve = lambda size: libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        x = np.float32([1, 8, 27])
        xpujax.jit(jnp.tanh)(x)
        wide = reserve(8 << 30)
        for n in range(1, 12):
            while reserve(4096) > wide:  # fills every hole above it, then opens one page at its far end
                pass
            libc.munmap(wide + (8 << 30) - 8192 * n, 4096)
            got = xpujax.jit(lambda x: jnp.exp(jnp.cbrt(x)) + n)(x)
            np.testing.assert_allclose(got, np.exp([1, 2, 3]) + n, rtol=1e-5)
    """)
