import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xpujax
from tests.lowering.loops.differences import assert_same_without, normal

LAYERS, HEADS, SIZE = 3, 2, 8


def plain(q, k, v, weigh=jax.nn.softmax):
    return jnp.einsum("hqk,khd->qhd", weigh(jnp.einsum("qhd,khd->hqk", q, k)), v)


def dropout(q, k, v, key):
    keep = jax.random.bernoulli(key, 0.8, (HEADS, len(q), len(k)))
    return plain(q, k, v, lambda s: jnp.where(keep, jax.nn.softmax(s) / 0.8, 0))


def segments(q, k, v, _):
    ids = (q[:, 0, 0] > 0).astype(int)
    return jax.nn.dot_product_attention(q, k, v, mask=(ids[:, None] == ids)[None])


FORMS = {
    "causal": lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "grouped": lambda q, k, v, _: jax.nn.dot_product_attention(q, k[:, :1], v[:, :1]),
    "window": lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, local_window_size=5),
    "segments": segments,
    "capped": lambda q, k, v, _: plain(q, k, v, lambda s: jax.nn.softmax(5 * jnp.tanh(s / 5))),
    "logarithms": lambda q, k, v, _: plain(q, k, v, lambda s: jnp.exp(jax.nn.log_softmax(s))),
    "squared weights": lambda q, k, v, _: plain(q, k, v, lambda s: jax.nn.softmax(s) ** 2),
    "two outputs": lambda q, k, v, _: plain(q, k, v) + plain(q, k, q),
    "chained": lambda q, k, v, _: plain(plain(q, k, v), k, v),
    "dropout": dropout,
}


def gradient(form, reverse=False):
    def loss(x, weights):
        def layer(x, given):
            w, key = given
            q, k, v = ((x @ each).reshape(len(x), HEADS, -1) for each in w)
            return x + form(q, k, v, key).reshape(x.shape), None

        keys = jax.random.split(jax.random.key(0), len(weights))
        return jnp.square(lax.scan(layer, x, (weights, keys), reverse=reverse)[0]).sum()

    return jax.grad(loss, (0, 1))


@pytest.mark.sweep
@pytest.mark.parametrize(("seed", "name"), list(enumerate(FORMS)))
def test_scores_that_are_made_again_give_the_same_gradients(seed, name):
    x, weights = normal(seed, (70 + 13 * seed, HEADS * SIZE), (LAYERS, 3, HEADS * SIZE, HEADS * SIZE))
    function = gradient(FORMS[name], reverse=seed % 2)
    stacked = f"{len(x)},{len(x)}] = scatter"
    passes = {each.name: each for each in xpujax.jit(function).lower(x, weights).passes}
    assert passes["residuals"].as_text().count(stacked) == (name == "dropout")  # its mask is dear to make
    assert passes["simplify"].as_text().count(stacked) >= 1 + (name == "dropout")
    assert_same_without("residuals", function, x, weights / 8, tolerance=2e-5)


@pytest.mark.parametrize("name", ["causal", "grouped", "window", "segments", "capped", "chained"])
def test_no_scores_are_stored(name):
    shapes = [jax.ShapeDtypeStruct(x, "bfloat16") for x in ((16384, 256), (LAYERS, 3, 256, 256))]
    with xpujax.options(chip="xpu3"):
        report = xpujax.jit(gradient(FORMS[name])).lower(*shapes).report()
    assert report.peak_bytes < HEADS * 16384**2
    assert not [advice for advice in report.advice if advice.kind == "scores"]


def test_weights_that_the_program_returns_stay_stacked():
    def weights_of_layers(x, keys):
        def layer(x, k):
            weights = jax.nn.softmax(x @ k.T)
            return weights @ k, weights

        last, weights = lax.scan(layer, x, keys)
        return last, weights, weights[jnp.argmax(last[0]) % LAYERS]

    arguments = normal(0, (40, 8), (LAYERS, 40, 8))
    assert_same_without("residuals", weights_of_layers, *arguments)


def test_a_stack_that_is_filled_only_in_part_keeps_its_zeros():
    def every_other(x, keys, at):
        def layer(i, state):
            weights = jax.nn.softmax(state[0] @ keys[i].T)
            return weights @ keys[i], lax.dynamic_update_slice(state[1], weights[None], (i // 2, 0, 0))

        last, stack = lax.fori_loop(0, LAYERS, layer, (x, jnp.zeros((LAYERS, 40, 40))))
        return last, stack[at]

    assert_same_without("residuals", every_other, *normal(0, (40, 8), (LAYERS, 40, 8)), np.int32(2))
