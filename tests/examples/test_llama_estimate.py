import jax
import numpy as np

import xpujax
from benchmarks.workloads import fill
from examples import llama_estimate as llama


def test_the_shapes_are_llamas():
    counts = [
        sum(w.size for w in jax.tree.leaves(llama.weight_shapes(m, "float32"))) for m in llama.MODELS.values()
    ]
    assert counts == [8_030_261_248, 70_553_706_496]


def test_it_says_whether_a_step_fits(capsys):
    llama.main(["--layers", "1"])
    assert "It fits" in capsys.readouterr().out
    llama.main(["--layers", "1", "--model", "70B", "--dtype", "float32", "--chip", "xpu2"])
    assert "It does not fit" in (text := capsys.readouterr().out)
    assert "f32[128256,8192]  argument" in text


def test_the_step_that_it_estimates_really_trains():
    model = llama.Model(layers=1, width=32, heads=4, hidden=48, key_heads=2, vocabulary=50)
    weights = fill(llama.weight_shapes(model, "float32"))
    zeros, tokens = jax.tree.map(np.zeros_like, weights), np.arange(16).reshape(1, 16)
    state, losses = (weights, zeros, zeros, np.int32(0)), []
    step = xpujax.jit(llama.train_step, static_argnums=0, donate_argnums=1)
    for _ in range(3):
        state, value = step(model, state, tokens)
        losses.append(float(value))
    np.testing.assert_allclose(
        losses[0], jax.jit(llama.loss, static_argnums=0)(model, weights, tokens), rtol=1e-5
    )
    assert losses[0] > losses[1] > losses[2]
