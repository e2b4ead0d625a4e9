"""Generates text with GPT-2 on the virtual chip, and checks the tokens against the CPU's.

The model is plain JAX. It needs the `examples` extra (`pip install ".[examples]"`), and downloads its
weights from Hugging Face unless `--model` names a folder.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xpujax

Weights = dict[str, Any]
Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, by position


def forward(weights: Weights, heads: int, token: jax.Array, position: jax.Array, cache: Cache) -> Any:
    """The logits of the token after this one, and the cache with this one in it."""

    def norm(name: str, x: jax.Array) -> jax.Array:
        scaled = (x - x.mean()) * lax.rsqrt(x.var() + 1e-5)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, updated = weights["wte.weight"][token] + weights["wpe.weight"][position], []
    for layer, (keys, values) in enumerate(cache):
        query, key, value = dense(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x)).reshape(3, heads, -1)
        keys, values = keys.at[position].set(key), values.at[position].set(value)
        scores = jnp.einsum("hd,thd->ht", query, keys) / np.sqrt(query.shape[-1])
        attention = jax.nn.softmax(scores, where=jnp.arange(len(keys)) <= position)
        x += dense(f"h.{layer}.attn.c_proj", jnp.einsum("ht,thd->hd", attention, values).ravel())
        hidden = jax.nn.gelu(dense(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x)))
        x += dense(f"h.{layer}.mlp.c_proj", hidden)
        updated.append((keys, values))
    return weights["wte.weight"] @ norm("ln_f", x), updated


def generate(weights: Weights, prompt: jax.Array, count: int, layers: int, heads: int) -> jax.Array:
    """The prompt and `count` more tokens, each the likeliest. The whole loop runs on the device."""
    tokens = jnp.pad(prompt, (0, count))
    empty = jnp.zeros((len(tokens), heads, weights["wte.weight"].shape[1] // heads))

    def advance(position: jax.Array, state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        tokens, cache = state
        logits, cache = forward(weights, heads, tokens[position], position, cache)
        following = jnp.where(position + 1 < len(prompt), tokens[position + 1], logits.argmax())
        return tokens.at[position + 1].set(following), cache

    return lax.fori_loop(0, len(tokens) - 1, advance, (tokens, [(empty, empty)] * layers))[0]


def main() -> int:
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Once upon a time, in a small village,")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    arguments = parser.parse_args()

    folder = Path(arguments.model)
    if not folder.is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(snapshot_download(arguments.model, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    stored = xpujax.io.load(folder / "model.safetensors")
    weights = {name.removeprefix("transformer."): jnp.asarray(tensor) for name, tensor in stored.items()}
    prompt = np.array(tokenizer.encode(arguments.prompt).ids or [config["bos_token_id"]], np.int32)
    if not 0 <= arguments.tokens <= (room := config["n_positions"] - len(prompt)):
        parser.error(f"after this prompt, the model has room for 0 to {room} tokens")

    def run(jit: Callable[..., Any], device: str) -> list[int]:
        start = time.perf_counter()
        compiled = jit(generate, static_argnums=(2, 3, 4))
        tokens = compiled(weights, prompt, arguments.tokens, config["n_layer"], config["n_head"]).tolist()
        print(f"{device} ({time.perf_counter() - start:.1f} s with compiling): {tokenizer.decode(tokens)!r}")
        return list(tokens)

    same = run(xpujax.jit, "chip") == run(jax.jit, "CPU ")
    print("The tokens are the same." if same else "The tokens DIFFER.")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
