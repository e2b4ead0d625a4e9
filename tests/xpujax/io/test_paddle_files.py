"""Files that real Paddle wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax
from tests.xpujax.io.samples import INDEX, PADDLE, contents
from xpujax import io

pytestmark = pytest.mark.filterwarnings("ignore:.*JAX will narrow")


@pytest.mark.parametrize("sample", INDEX, ids=lambda sample: sample["file"])
def test_loads_bit_for_bit_and_saves_the_same_bytes(sample, tmp_path):
    path = PADDLE / sample["file"]
    weights = io.load_combine(path, sample["names"]) if sample["kind"] == "combined" else io.load(path)
    expected = np.load(PADDLE / sample["expected"])
    assert [(name, str(dtype), list(shape), bits) for name, dtype, shape, bits in contents(weights)] == [
        (name, dtype, shape, expected[name].tobytes())
        for name, dtype, shape in zip(sample["names"], sample["dtypes"], sample["shapes"], strict=True)
    ]
    assert list(weights.lod.values()) == sample["lods"]
    if sample["kind"] != "pdparams":
        io.save_combine(tmp_path / "copy", weights)
        assert (tmp_path / "copy").read_bytes() == path.read_bytes()


def test_floats_round_to_fp16_as_in_paddle(tmp_path):
    source = io.load(PADDLE / "v3/saved_as_fp16.source.npz")
    by_paddle = io.load_combine(PADDLE / "v3/saved_as_fp16.pdiparams", ["w", "d", "i"])
    io.save_combine(tmp_path / "half", source, save_as_fp16=True)
    assert contents(io.load_combine(tmp_path / "half", source)) == contents(by_paddle | {"i": source["i"]})


def test_persistable_inputs_are_named_too():
    weights = io.load(PADDLE / "v3/static.pdiparams")
    assert list(weights) == ["fc_0.b_0", "fc_0.w_0", "glob"]
    assert weights["glob"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_nested_checkpoint_keeps_its_structure(protocol):
    saved = io.load(PADDLE / f"v3/nested{protocol}.pdparams")
    assert (saved["epoch"], saved["note"], saved["best"], saved["list"][1]) == (3, "hi", 0.5, 1.5)
    assert list(saved["model"]) == ["weight", "bias"]
    for tensor in saved["model"]["weight"], saved["list"][0], saved["dense"]:
        assert tensor.tolist() == [[0, 1, 2], [3, 4, 5]]


def mlp(w, x):
    hidden = jax.nn.relu(x @ w["linear_0.w_0"] + w["linear_0.b_0"])
    return jax.nn.softmax(hidden @ w["linear_1.w_0"] + w["linear_1.b_0"])


def conv_net(w, x):
    x = jax.lax.conv(x, w["conv2d_0.w_0"], (1, 1), "SAME") + w["conv2d_0.b_0"][:, None, None]
    scale, bias, mean, variance = (
        w[f"batch_norm2d_0.{k}"][:, None, None] for k in ("w_0", "b_0", "w_1", "w_2")
    )
    x = jax.nn.relu((x - mean) / jnp.sqrt(variance + 1e-5) * scale + bias)
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return x.reshape(len(x), -1) @ w["linear_0.w_0"] + w["linear_0.b_0"]


@pytest.mark.parametrize(("model", "stem"), [(mlp, "v2/mlp"), (conv_net, "v3/conv")])
def test_models_give_paddles_outputs_on_the_chip(model, stem):
    weights, recorded = io.load(PADDLE / f"{stem}.pdiparams"), io.load(PADDLE / f"{stem}.io.npz")
    np.testing.assert_allclose(xpujax.jit(model)(weights, recorded["x"]), recorded["y"], rtol=1e-5, atol=1e-6)


def test_order_and_lod_survive_the_chip(tmp_path):
    weights = io.load_combine(PADDLE / "v3/lod.pdiparams", ["z", "y", "x"])
    with jax.enable_x64(True):
        doubled = xpujax.jit(lambda w: jax.tree.map(lambda x: x * 2, w))(weights)
    io.save_combine(tmp_path / "doubled", doubled)
    loaded = io.load_combine(tmp_path / "doubled", ["z", "y", "x"])
    assert loaded.lod == {"z": [[0, 2, 5]], "y": [[0, 1, 3], [0, 2, 3, 7]], "x": []}
    for name, array in weights.items():
        np.testing.assert_array_equal(loaded[name], array * 2)


@pytest.mark.parametrize("padding", range(4))
def test_unaligned_tensors_run_on_the_chip(padding, tmp_path):
    x = np.random.default_rng(0).integers(-4, 4, (96, 96)).astype(np.float32)
    io.save_combine(tmp_path / "x", [np.zeros(padding, np.uint8), x])
    product, total = unaligned_program(io.load(tmp_path / "x")[1])
    np.testing.assert_array_equal(product, x @ x.T + x)
    np.testing.assert_array_equal(total, x.sum(0))


unaligned_program = xpujax.jit(lambda x: (x @ x.T + x, x.sum(0)))
