"""A core's generator of random bits, and Pallas's keys for it. It is Threefry, so the bits are no TPU's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xpujax.lowering.expand.registry import Unsupported
from xpujax.pallas.retrace import GridStep, rule


def _threefry(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _words(seed: Any) -> list[Any]:
    is_key = jnp.issubdtype(jax.typeof(seed).dtype, jax.dtypes.prng_key)
    return list((jax.random.key_data(seed) if is_key else jnp.asarray(seed)).astype(jnp.uint32).reshape(-1))


@rule("prng_seed")
def _prng_seed(step: GridStep, *seeds: Any) -> None:
    key = _threefry(jnp.zeros(2, jnp.uint32))
    for word in (word for seed in seeds for word in _words(seed)):
        key = jax.random.fold_in(key, word)
    step.call.generator.store((), jax.random.key_data(key))


@rule("prng_random_bits")
def _prng_random_bits(step: GridStep, *, shape: Sequence[int]) -> Any:
    following, key = jax.random.split(_threefry(step.call.generator.load(())))
    step.call.generator.store((), jax.random.key_data(following))
    return lax.bitcast_convert_type(jax.random.bits(key, shape, jnp.uint32), jnp.int32)


@rule("prng_split")
def _prng_split(_: GridStep, key: Any) -> list[Any]:
    return _words(key)


@rule("prng_join")
def _prng_join(_: GridStep, *words: Any, impl: Any) -> Any:
    return jax.random.wrap_key_data(jnp.stack(words).astype(jnp.uint32)[None], impl=impl)


# JAX's own primitives come here only for Pallas's keys. One with no words stands for the generator's state.


@rule("random_seed")
def _random_seed(step: GridStep, seed: Any, *, impl: Any) -> Any:
    if not impl.key_shape:
        return step.call.generator
    return jax.random.wrap_key_data(jnp.full(impl.key_shape, jnp.asarray(seed).astype(jnp.uint32)), impl=impl)


@rule("random_bits")
def _random_bits(step: GridStep, key: Any, *, bit_width: int, shape: Sequence[int], **_: Any) -> Any:
    is_seeded = key is not step.call.generator
    if bit_width != 32 or (is_seeded and key.shape):
        raise Unsupported("Pallas's keys give 32 bits, one key at a time")
    if is_seeded:
        _prng_seed(step, key)
    return lax.bitcast_convert_type(_prng_random_bits(step, shape=shape), jnp.uint32)


@rule("random_fold_in")
def _random_fold_in(_: GridStep, key: Any, data: Any) -> Any:
    words = jax.random.key_data(key)
    folded = jax.random.key_data(jax.random.fold_in(_threefry(words.reshape(2)), data))
    return jax.random.wrap_key_data(folded.reshape(words.shape), impl=jax.random.key_impl(key))
