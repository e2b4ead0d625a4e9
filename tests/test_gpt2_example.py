import jax
import numpy as np

import xpujax
from examples.gpt2 import generate


def test_a_small_random_model_generates_the_cpus_tokens():
    width, normal = 24, np.random.default_rng(0).standard_normal
    shapes = {"wte": (101, width), "wpe": (16, width), "ln_f": (width,)}
    for layer in ("h.0", "h.1"):
        shapes |= {f"{layer}.ln_1": (width,), f"{layer}.attn.c_attn": (width, 3 * width)}
        shapes |= {f"{layer}.ln_2": (width,), f"{layer}.attn.c_proj": (width, width)}
        shapes |= {f"{layer}.mlp.c_fc": (width, 4 * width), f"{layer}.mlp.c_proj": (4 * width, width)}
    weights = {f"{name}.weight": normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": normal(shape[-1], np.float32) for name, shape in shapes.items()}
    ours, theirs = (
        jit(generate, static_argnums=(2, 3, 4))(weights, np.array([5, 9, 2]), 12, 2, 3).tolist()
        for jit in (xpujax.jit, jax.jit)
    )
    assert ours == theirs
    assert len(set(ours[3:])) > 2
