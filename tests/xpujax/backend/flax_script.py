"""A training script as a Flax user writes it. Nothing here knows about xpujax."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.Dropout(0.1, deterministic=False)(nn.LayerNorm()(x.reshape(len(x), -1)))
        return nn.Dense(3)(x)


@jax.jit(donate_argnums=0)
def step(state, images, labels, key):
    def loss_of(params):
        logits = state.apply_fn(params, images, rngs={"dropout": jax.random.fold_in(key, state.step)})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def train():
    generator, key, network = np.random.default_rng(0), jax.random.key(0), Network()
    images, labels = generator.standard_normal((16, 8, 8, 1), np.float32), generator.integers(0, 3, 16)
    params = jax.jit(network.init)(key, images)
    state = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adamw(1e-2))
    losses = []
    for _ in range(10):
        state, loss = step(state, images, labels, key)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    print(*train(), sep="\n")
