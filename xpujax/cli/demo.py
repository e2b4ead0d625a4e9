"""`xpujax demo`: trains a small transformer on the chip, beside the same training on the CPU."""

from __future__ import annotations

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from xpujax.cli import positive
from xpujax.frontend.jitted import jit
from xpujax.runtime.options import current_options, options

_DIGITS, _LENGTH, _BATCH = 10, 8, 32
_WIDTH, _HEADS, _LAYERS = 64, 4, 2
_LEARNING_RATE, _MOMENTUM = 0.05, 0.9
_REPORTS = 6
_TOLERANCE = 1e-3

Weights = dict[str, Any]


def _initial_weights(rng: np.random.Generator) -> Weights:
    def matrix(rows: int, columns: int) -> Any:
        return rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)

    shapes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [{k: matrix(i * _WIDTH, o * _WIDTH) for k, (i, o) in shapes.items()} for _ in range(_LAYERS)]
    ends = {
        "digit": matrix(_DIGITS, _WIDTH),
        "place": matrix(_LENGTH, _WIDTH),
        "head": matrix(_WIDTH, _DIGITS),
    }
    return {"layers": layers, **ends}


def _logits(weights: Weights, digits: Any) -> jax.Array:
    x = weights["digit"][digits] + weights["place"]
    for layer in weights["layers"]:
        heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*digits.shape, 3 * _HEADS, -1)
        x += jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2)).reshape(x.shape) @ layer["mix"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jnp.matmul(jax.nn.standardize(x), weights["head"])


def _loss(weights: Weights, digits: Any) -> jax.Array:
    log_odds = jax.nn.log_softmax(_logits(weights, digits))
    return -jnp.take_along_axis(log_odds, jnp.sort(digits)[..., None], -1).mean()


def _train_step(weights: Weights, velocity: Weights, digits: Any) -> tuple[jax.Array, Weights, Weights]:
    loss, gradient = jax.value_and_grad(_loss)(weights, digits)
    velocity = jax.tree.map(lambda v, g: _MOMENTUM * v + g, velocity, gradient)
    return loss, jax.tree.map(lambda w, v: w - _LEARNING_RATE * v, weights, velocity), velocity


def _difference(ours: Any, theirs: Any) -> float:
    """The largest relative L2 error among the leaves."""
    pairs = zip(*(map(np.asarray, jax.tree.leaves(tree)) for tree in (ours, theirs)), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=300, help="training steps (default: 300)")
    parser.add_argument("--chip", help="a name or a TOML file (default: xpu2)")


def run(arguments: argparse.Namespace) -> int:
    jax.config.update("jax_platforms", "cpu")
    with options(chip=arguments.chip or current_options().chip, skip_run=False) as settings:
        console = Console(highlight=False, markup=False, soft_wrap=True)
        console.print(
            f"Teaching a {_LAYERS}-layer transformer to sort digits, on a virtual {settings.chip.name}."
        )
        return _train(arguments.steps, console)


def _train(steps: int, console: Console) -> int:
    rng = np.random.default_rng(0)
    weights = _initial_weights(rng)
    velocity = jax.tree.map(np.zeros_like, weights)
    on_chip, on_cpu = jit(_train_step), jax.jit(_train_step)
    start, differences = time.perf_counter(), []
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("compiling", total=steps)
        for step in range(1, steps + 1):
            state = weights, velocity, rng.integers(0, _DIGITS, (_BATCH, _LENGTH))
            loss, weights, velocity = result = on_chip(*state)
            progress.update(task, advance=1, description=f"loss {loss:.4f}")
            if step in (1, steps) or step % -(-steps // _REPORTS) == 0:
                expected = on_cpu(*state)
                differences.append(_difference(result, expected))
                console.print(f"  step {step:4}   loss on the chip {loss:.5f}   on the CPU {expected[0]:.5f}")
    digits = rng.integers(0, _DIGITS, (1, _LENGTH))
    answer = jit(lambda *inputs: _logits(*inputs).argmax(-1))(weights, digits)
    console.print(
        f"After {time.perf_counter() - start:.1f} s of wall time, it sorts {digits[0]} into {answer[0]}."
    )
    agrees = bool(np.max(differences) <= _TOLERANCE)
    console.print(
        f"The chip {'agrees' if agrees else 'DISAGREES'} with JAX on the CPU: at the steps shown, "
        f"losses, weights and gradients differ by at most {np.max(differences):.1e} (relative)."
    )
    return int(not agrees)
