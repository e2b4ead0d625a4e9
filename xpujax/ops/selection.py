"""`nonzero` and `masked_select`: the chosen elements, packed to the front."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from xpujax.ops.primitive import apply_sized, define, index_dtype, operand

_RUN = 1024  # elements that one core counts through


def nonzero(x: Any, *, size: int | None = None) -> Any:
    """The indices of the elements that are not zero, as `[count, x.ndim]` in row-major order.

    Under a trace, or with `size`, it gives `size` rows padded with zeros, and the count.
    """
    x = operand(x)
    return apply_sized("nonzero", _nonzero, x, size=size, bound=math.prod(x.shape))


def masked_select(x: Any, mask: Any, *, size: int | None = None) -> Any:
    """The elements of `x` where the boolean `mask` holds, in row-major order. The two are broadcast.

    Under a trace, or with `size`, it gives `size` elements padded with zeros, and the count.
    """
    x, mask = operand(x), operand(mask)
    if mask.dtype != np.bool_:
        raise TypeError(f"masked_select takes a boolean mask, not one of {mask.dtype}")
    bound = math.prod(np.broadcast_shapes(x.shape, mask.shape))
    return apply_sized("masked_select", _masked_select, x, mask, size=size, bound=bound)


def _nonzero(x: Any, size: int) -> Any:
    return nonzero_p.bind(x, size=size, batched=0)


def _masked_select(x: Any, mask: Any, size: int) -> Any:
    return masked_select_p.bind(*jnp.broadcast_arrays(x, mask), size=size, batched=0)


# On the chip


def places(mask: Any) -> Any:
    """For each element of a flat mask, how many are set before it. Cores count a run each."""
    counts = mask.astype(index_dtype())
    if mask.size <= _RUN:
        return jnp.cumsum(counts) - counts
    runs = jnp.pad(counts, (0, -mask.size % _RUN)).reshape(-1, _RUN)
    before = jnp.cumsum(runs, axis=1) - runs + places(runs.sum(1))[:, None]
    return before.reshape(-1)[: mask.size]


def pack(values: Any, mask: Any, size: int) -> Any:
    """No two elements go to one place, so all cores scatter at once."""
    packed = jnp.zeros(size, values.dtype)
    if not size or not mask.size:
        return packed
    targets = jnp.where(mask, places(mask), -1 - jnp.arange(mask.size))
    return packed.at[targets].set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


def count_of(mask: Any) -> Any:
    return mask.sum(dtype=index_dtype())


def _coordinates(offsets: Any, shape: Sequence[int]) -> Any:
    strides = [max(math.prod(shape[d + 1 :]), 1) for d in range(len(shape))]
    columns = [jax.lax.rem(jax.lax.div(offsets, s), max(n, 1)) for s, n in zip(strides, shape, strict=True)]
    return jnp.stack(columns, axis=1) if columns else jnp.zeros((offsets.size, 0), offsets.dtype)


def _nonzero_xpu(x: Any, size: int) -> Any:
    mask = x.reshape(-1) != 0
    return _coordinates(pack(jnp.arange(mask.size), mask, size), x.shape), count_of(mask)


def _select_xpu(x: Any, mask: Any, size: int) -> Any:
    return pack(x.reshape(-1), mask.reshape(-1), size), count_of(mask)


def _expand(packed: Any, mask: Any) -> Any:
    if not packed.size:
        return [jnp.zeros(mask.shape, packed.dtype)]
    spread = packed.at[places(mask.reshape(-1))].get(mode="fill", fill_value=0).reshape(mask.shape)
    return [jnp.where(mask, spread, jnp.zeros_like(spread))]


# Elsewhere


def _nonzero_portable(x: Any, size: int) -> Any:
    return _coordinates(jnp.flatnonzero(x, size=size), x.shape), count_of(x != 0)


def _select_portable(x: Any, mask: Any, size: int) -> Any:
    kept = jnp.extract(mask, x, size=min(size, x.size))
    return jnp.pad(kept, (0, size - kept.size)), count_of(mask)


nonzero_p = define(
    "xpu_nonzero",
    lambda x, size: [((size, x.ndim), index_dtype()), ((), index_dtype())],
    xpu=_nonzero_xpu,
    portable=_nonzero_portable,
)
masked_select_p = define(
    "xpu_masked_select",
    lambda x, mask, size: [((size,), x.dtype), ((), index_dtype())],
    xpu=_select_xpu,
    portable=_select_portable,
)
# The transpose of masked_select: it puts each element back, with zeros between.
masked_expand_p = define(
    "xpu_masked_expand", lambda packed, mask: [(mask.shape, packed.dtype)], xpu=_expand, portable=_expand
)


def no_tangent(x: Any) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _nonzero_jvp(primals: Sequence[Any], _: Any, **params: Any) -> Any:
    results = nonzero_p.bind(*primals, **params)
    return results, list(map(no_tangent, results))


def _select_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    values, count = masked_select_p.bind(*primals, **params)
    change = masked_select_p.bind(ad.instantiate_zeros(tangents[0]), primals[1], **params)[0]
    return [values, count], [change, no_tangent(count)]


def _select_transpose(cotangents: Sequence[Any], _: Any, mask: Any, *, size: int, batched: int) -> Any:
    return masked_expand_p.bind(ad.instantiate_zeros(cotangents[0]), mask, batched=batched)[0], None


def _expand_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    changes = masked_expand_p.bind(ad.instantiate_zeros(tangents[0]), primals[1], **params)
    return masked_expand_p.bind(*primals, **params), changes


def _expand_transpose(cotangents: Sequence[Any], packed: Any, mask: Any, *, batched: int) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return masked_select_p.bind(cotangent, mask, size=packed.aval.shape[-1], batched=batched)[0], None


ad.primitive_jvps[nonzero_p] = _nonzero_jvp
ad.primitive_jvps[masked_select_p] = _select_jvp
ad.primitive_jvps[masked_expand_p] = _expand_jvp
ad.primitive_transposes[masked_select_p] = _select_transpose
ad.primitive_transposes[masked_expand_p] = _expand_transpose
