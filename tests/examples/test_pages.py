"""Each example's programs have a page."""

import jax
import pytest

import xpujax
from examples import gpt2, kernels, plan_70b, train_8b
from examples import llama_estimate as llama

pytestmark = pytest.mark.sweep


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def generating():
    shapes = {"wte": (101, 24), "wpe": (16, 24), "ln_f": (24,), "h.0.ln_1": (24,), "h.0.ln_2": (24,)}
    shapes |= {"h.0.attn.c_attn": (24, 72), "h.0.attn.c_proj": (24, 24)}
    shapes |= {"h.0.mlp.c_fc": (24, 96), "h.0.mlp.c_proj": (96, 24)}
    weights = {f"{name}.weight": array(*shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": array(shape[-1]) for name, shape in shapes.items()}
    step = xpujax.jit(gpt2.generate, static_argnums=(2, 3, 4))
    return step.lower(weights, array(3, dtype="int32"), 12, 1, 3).report()


def hand_written():
    def all_of_them(x, gain, labels):
        slope = jax.grad(lambda x: kernels.layer_norm(x, gain, gain).sum())(x)
        y = kernels.matmul(kernels.softmax(kernels.broadcast_add(slope, gain)), x.T)
        return kernels.row_sum(y), kernels.column_sum(y), kernels.histogram(labels, 10)

    return xpujax.jit(all_of_them).lower(array(301, 203), array(203), array(99, dtype="int32")).report()


def decoding():
    model = llama.Model(layers=1, width=4096, heads=32, hidden=14336, key_heads=8, vocabulary=128256)
    return llama.decoding(model, 2, 2048, is_int8=True)[0]


def training():
    params = jax.eval_shape(lambda: train_8b.init(jax.random.key(0), 1, "bfloat16"))
    state = jax.eval_shape(train_8b.optimizer.init, params)
    return xpujax.jit(train_8b.train_step).lower(params, state, array(1, 2049, dtype="int32")).report()


def sharded_training():
    return plan_70b.plan(plan_70b.MODELS["70b"]._replace(layers=2), data=4, tensor=2, batch=4, length=256)


@pytest.mark.parametrize("example", [generating, hand_written, decoding, training, sharded_training])
def test_the_page_is_written(example):
    report = example()
    page = report.to_html()
    assert "</html>" in page
    assert report.kernels[0].name in page
