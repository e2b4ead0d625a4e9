"""Loaded tensors under skip-run and on the XPU device."""

import os
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest

import xpujax
from tests.xpujax.io.samples import PADDLE
from xpujax import io


@pytest.mark.filterwarnings("ignore:.*skip-run left")
@pytest.mark.parametrize("as_fp16", [False, True])
def test_skip_run_copies_no_weights_and_keeps_the_checkpoint(as_fp16, tmp_path):
    path = tmp_path / "model.pdiparams"
    io.save_combine(path, [np.ones((2048, 2048), np.float32)])
    step = xpujax.jit(lambda w: jax.tree.map(lambda x: x * 2, w), donate_argnums=0)
    with xpujax.options(skip_run=True):
        step(io.load_combine(path, ["w"], as_fp16))  # compiles
        tracemalloc.start()
        try:
            updated = step(io.load_combine(path, ["w"], as_fp16))
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()
        assert (updated["w"].shape, updated["w"].dtype) == (
            (2048, 2048),
            np.float16 if as_fp16 else np.float32,
        )
        with pytest.warns(UserWarning, match="was not written: 'w' came from skip-run"):
            io.save_combine(path, updated)
    with pytest.raises(xpujax.XpuError, match="no values to save"):
        io.save_combine(path, updated)
    assert io.load(path)[0].all()


SCRIPT = """
import sys, jax, xpujax
weights = jax.device_put(xpujax.io.load(sys.argv[1]))
assert {device.platform for array in weights.values() for device in array.devices()} == {"xpu"}
add = jax.jit(lambda a, b: jax.tree.map(lambda x, y: x + y, a, b), donate_argnums=(0, 1))
xpujax.io.save_combine(sys.argv[2], add(weights, xpujax.io.load(sys.argv[1])))
"""


@pytest.mark.parametrize("skip_run", ["0", "1"])
def test_on_the_xpu_device(skip_run, tmp_path):
    source, saved = PADDLE / "v2/mlp.pdiparams", tmp_path / "doubled"
    environment = os.environ | {"JAX_PLATFORMS": "xpu", "XPUSIM_SKIP_RUN": skip_run}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, source, saved], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    if skip_run == "1":
        assert "was not written" in result.stderr
        assert not saved.exists()
    else:
        assert [x.tolist() for x in io.load(saved).values()] == [
            (2 * x).tolist() for x in io.load(source).values()
        ]
