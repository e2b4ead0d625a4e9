"""Flax models trained with Optax follow the CPU's loss curve."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import xpujax
from tests.agreement import xla_jit

STEPS = 20


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = images
        for features, pool in ((8, nn.max_pool), (16, nn.avg_pool)):
            x = nn.BatchNorm(use_running_average=False)(nn.Conv(features, (3, 3), use_bias=False)(x))
            x = pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(4)(nn.Dropout(0.2, deterministic=False)(x.reshape(len(x), -1)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(20, 16)(tokens) + nn.Embed(8, 16)(jnp.arange(8))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x))))
        return nn.Dense(20)(nn.LayerNorm()(x))


def assert_follows_the_cpu(model, optimizer, inputs, labels):
    def step(params, statistics, moments, key):
        key, dropout = jax.random.split(key)

        def loss(params):
            variables = {"params": params, **statistics}
            logits, updated = model.apply(
                variables, inputs, rngs={"dropout": dropout}, mutable=["batch_stats"]
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return value, (optax.apply_updates(params, updates), statistics, moments, key)

    def curve(jitted):
        state, losses = start, []
        for _ in range(STEPS):
            value, state = jitted(*state)
            losses.append(float(value))
        return losses

    rng, shapes = np.random.default_rng(0), jax.eval_shape(model.init, jax.random.key(0), inputs)
    variables = jax.tree.map(lambda x: rng.normal(x.ndim == 1, 0.2, x.shape).astype(x.dtype), shapes)
    params = variables.pop("params")
    moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(optimizer.init, params))
    start = params, variables, moments, jax.random.key(1)
    with xpujax.options(strict=True):
        losses = curve(xpujax.jit(step))
    np.testing.assert_allclose(losses, curve(xla_jit(step)), rtol=1e-3)
    assert losses[-1] < losses[0] / 2


def test_a_cnn_with_batch_norm_and_dropout():
    rng = np.random.default_rng(1)
    images, labels = rng.normal(size=(16, 8, 8, 3)).astype(np.float32), rng.integers(0, 4, 16)
    assert_follows_the_cpu(Cnn(), optax.adam(1e-2), images, labels)


def test_a_transformer():
    tokens = np.random.default_rng(1).integers(0, 20, (4, 9))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-2))
    assert_follows_the_cpu(Transformer(), optimizer, tokens[:, :-1], tokens[:, 1:])
