"""The one place that uses JAX's private names."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, core
from jax._src.interpreters import pxla

from xpujax.runtime.dtypes import Array


def trace_context() -> Any:
    """The JAX settings that tracing depends on, as part of a cache key."""
    return config.trace_context()


def evaluate(closed: Any, consts: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
    return list(core.eval_jaxpr(closed.jaxpr, consts, *arguments))


def closed_over_tracers(traced: Any) -> list[Any]:
    """What JAX has made the leading arguments of a `jax.stages.Traced`'s jaxpr."""
    return list(traced._consts)


def wrap_key(data: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=aval.dtype._impl)


@functools.cache
def _placement() -> tuple[Any, Any]:
    device = jax.devices()[0]
    return jax.sharding.make_single_device_sharding(device), [device]


def adopt(array: Array, aval: Any) -> Any:
    """`array` as a `jax.Array` of type `aval`, weak or not, without a copy where the device allows."""
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    if aval.dtype != array.dtype:
        return wrap_key(adopt(array, core.physical_aval(aval)), aval)
    sharding, devices = _placement()
    return pxla.batched_device_put(aval, sharding, [array], devices, committed=False)


def is_tracing() -> bool:
    return not core.trace_state_clean()
