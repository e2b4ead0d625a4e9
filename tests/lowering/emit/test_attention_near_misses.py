"""Programs that are almost attention give the same values fused as unfused, whatever the numbers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax

TINY_CHIP = Path(__file__).parents[2] / "tiny_chip.toml"
HEADS, QUERIES, KEYS, FEATURES = 2, 21, 35, 4


def total(x):
    return x.sum(-1, keepdims=True)


def exponentials(scores):
    return jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))


def positions(shift):
    return jnp.arange(QUERIES)[:, None] + shift >= jnp.arange(KEYS)


MASKS = {
    "data": lambda keep: keep,
    "causal": lambda keep: positions(0),
    "causal with empty rows": lambda keep: positions(-3),
    "always on": lambda keep: positions(-50),
    "causal and data": lambda keep: positions(4) & keep,
}
BEFORE = {
    "nothing": lambda s, keep: s,
    "minus infinity": lambda s, keep: jnp.where(keep, s, -jnp.inf),
    "a filler": lambda s, keep: jnp.where(keep, s, -1e9),
    "an added filler": lambda s, keep: s + jnp.where(keep, 0, -1e4),
}
SOFTMAXES = {
    "plain": lambda s, keep: jax.nn.softmax(s),
    "where": lambda s, keep: jax.nn.softmax(s, where=keep),
    "over heads": lambda s, keep: jax.nn.softmax(s, 0),
    "epsilon": lambda s, keep: (e := exponentials(s)) / (total(e) + 1e-6),
    "reciprocal": lambda s, keep: (e := exponentials(s)) * (1 / total(e)),
    "masked exponentials": lambda s, keep: (e := jnp.where(keep, exponentials(s), 0)) / total(e),
    "guarded": lambda s, keep: (e := exponentials(s) * keep) / jnp.where(total(e) == 0, 1, total(e)),
    "a sink": lambda s, keep: (
        (e := jnp.exp(s - (top := jnp.maximum(s.max(-1, keepdims=True), 9)))) / (total(e) + jnp.exp(-top))
    ),
    "no maximum": lambda s, keep: jnp.exp(s) / total(jnp.exp(s)),
}
AFTER = {
    "nothing": lambda p, keep: p,
    "zeroed": lambda p, keep: jnp.where(keep, p, 0),
    "multiplied by the mask": lambda p, keep: p * keep,
    "renormalised": lambda p, keep: p * keep / total(p * keep),
    "large factor": lambda p, keep: p * 5e4,
    "small factor": lambda p, keep: p * 1e-2,
    "NaN to zero": lambda p, keep: jnp.nan_to_num(p),
    "squared": lambda p, keep: p * p,
}
CHOICES = MASKS, BEFORE, SOFTMAXES, AFTER, AFTER, ["float32", "float32", "float16", "bfloat16"]


def program(mask, before, softmax, first, second, dtype):
    def attend(q, k, v, keep):
        keep = MASKS[mask](keep)
        weights = SOFTMAXES[softmax](BEFORE[before](q @ k.mT, keep), keep)
        weights = AFTER[second](AFTER[first](weights, keep), keep)
        return jnp.matmul(weights.astype(dtype), v.astype(dtype), preferred_element_type="float32")

    def with_gradients(q, k, v, keep, cotangent):
        out, backward = jax.vjp(lambda *floats: attend(*floats, keep), q, k, v)
        return out, *backward(cotangent)

    return with_gradients


def inputs(random, dtype):
    """Each kind of input by name, as q, k, v, the mask and the cotangent."""
    q, k, v, cotangent = (
        random.standard_normal((HEADS, rows, FEATURES), "float32") for rows in (QUERIES, KEYS, KEYS, QUERIES)
    )
    keep = random.random((QUERIES, KEYS)) < 0.7
    padded = (np.arange(QUERIES) < 15)[:, None] & (np.arange(KEYS) < 20)
    huge, spoiled = float(jnp.finfo(dtype).max) / 16, v.copy()
    spoiled[0, -1, 0], spoiled[1, 3, 1] = np.inf, np.nan
    return {
        "ordinary": (q, k, v, keep, cotangent),
        "padded": (q, k, v, padded, cotangent),
        "peaked": (8 * q, k, v, keep, cotangent),
        "huge values": (q / 8, k, np.full_like(v, huge), keep, 0 * cotangent),
        "tiny values": (q, k, v * 1e-3, keep, cotangent),
        "values that are not finite": (q, k, spoiled, keep, cotangent),
    }


def check(choice, random, monkeypatch):
    monkeypatch.setattr("xpujax.lowering.passes.fuse_attention._unfused_seconds", lambda *_: np.inf)
    cases, function = inputs(random, choice[-1]), program(*choice)
    with xpujax.options(disable_passes="fuse-attention"):
        unfused = xpujax.jit(function).lower(*cases["ordinary"]).compile()
    with xpujax.options(chip=TINY_CHIP, sanitize=True):
        fused = xpujax.jit(function).lower(*cases["ordinary"]).compile()
        results = {name: fused(*arguments) for name, arguments in cases.items()}
    rounding = max(4 * float(jnp.finfo(choice[-1]).eps), 1e-4)
    for name, arguments in cases.items():
        for got, right in zip(results[name], map(np.asarray, unfused(*arguments)), strict=True):
            size = np.abs(right[np.isfinite(right)]).max(initial=0)
            np.testing.assert_allclose(got, right, 0, rounding * size, err_msg=f"{choice} on {name}")
    return sum(kernel.name.startswith("attention") for kernel in fused.report().kernels)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(6))
def test_generated_programs(seed, monkeypatch):
    random = np.random.default_rng(seed)
    check([str(random.choice(list(options))) for options in CHOICES], random, monkeypatch)


KNOWN = {
    "a padded batch": ("data", "minus infinity", "plain", "zeroed", "nothing", "float32"),
    "renormalised to float16": ("causal", "nothing", "plain", "renormalised", "nothing", "float16"),
}


@pytest.mark.parametrize("name", KNOWN)
def test_common_programs_stay_fused(name, monkeypatch):
    assert check(KNOWN[name], np.random.default_rng(0), monkeypatch) >= 2


def test_a_softmax_over_heads_under_a_mask_that_is_always_on(monkeypatch):
    choice = "always on", "a filler", "over heads", "nothing", "nothing", "float32"
    check(choice, np.random.default_rng(0), monkeypatch)
