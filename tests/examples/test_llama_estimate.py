import jax
import numpy as np
import pytest

import xpujax
from benchmarks.workloads import fill
from examples import llama_estimate as llama

pytestmark = pytest.mark.sweep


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


def test_decoding_a_token_gives_the_logits_of_the_whole_sequence():
    model = llama.Model(layers=1, width=32, heads=4, hidden=48, key_heads=2, vocabulary=50)
    weights, tokens = fill(llama.weight_shapes(model, "float32")), np.array([[3, 1, 4], [1, 5, 9]], np.int32)
    caches = [[np.zeros((2, 5, 2, 8), np.float32)] * 2]
    step = xpujax.jit(llama.decode_step, static_argnums=0)
    for position in range(3):
        logits, caches = step(model, weights, caches, tokens[:, position], np.int32(position))
    x, _ = llama.layer(model, weights["layers"][0], weights["embedding"][tokens])
    expected = llama.rms_norm(x[:, -1], weights["norm"]) @ weights["head"]
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-6)


def test_the_table_has_a_row_for_each_step(capsys, monkeypatch):
    small = llama.Model(layers=1, width=64, heads=2, hidden=64, key_heads=1, vocabulary=64)
    monkeypatch.setitem(llama.MODELS, "8b", small)
    llama.main(["--table", "--length", "8"])
    text = capsys.readouterr().out
    assert (text.count("x the time to read"), text.count("of the matrix rate")) == (6, 1)
