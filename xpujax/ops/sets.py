"""`unique`: the distinct elements, in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from xpujax.ops.primitive import apply_sized, define, index_dtype, operand, over_batch
from xpujax.ops.selection import count_of, no_tangent, pack, places


def unique(
    x: Any,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    size: int | None = None,
) -> Any:
    """The sorted distinct elements of `x`, and the extras that `numpy.unique` gives. All NaNs are one.

    Under a trace, or with `size`, it gives `size` elements padded with zeros, the extras, and the count.
    """
    x, extras = operand(x), (bool(return_index), bool(return_inverse), bool(return_counts))
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"unique takes real numbers, not {x.dtype}")
    return apply_sized("unique", _unique, x, size=size, bound=math.prod(x.shape), extras=extras)


def _unique(x: Any, size: int, extras: Sequence[bool]) -> list[Any]:
    results = unique_p.bind(x, size=size, batched=0)
    return [result for result, wanted in zip(results, (True, *extras, True), strict=True) if wanted]


def _shapes(x: Any, size: int) -> list[Any]:
    """Values, first positions, inverse, occurrences and the count."""
    return [((size,), x.dtype), *((shape, index_dtype()) for shape in ((size,), x.shape, (size,), ()))]


def _zeros(x: Any, size: int) -> list[Any]:
    return [jnp.zeros(shape, dtype) for shape, dtype in _shapes(x, size)]


def _unique_xpu(x: Any, size: int) -> Any:
    if not x.size:
        return _zeros(x, size)
    positions = jnp.arange(x.size)
    ordered, order = lax.sort_key_val(x.reshape(-1), positions)
    previous = jnp.roll(ordered, 1)
    starts = (positions == 0) | ((ordered != previous) & (previous == previous))  # NaNs sort last
    ends = jnp.roll(starts, -1)
    groups = places(starts) + starts - 1
    return (
        pack(ordered, starts, size),
        pack(order, starts, size),
        jnp.zeros_like(groups).at[order].set(groups, unique_indices=True).reshape(x.shape),
        pack(positions + 1, ends, size) - pack(positions, starts, size),
        count_of(starts),
    )


def _unique_portable(x: Any, size: int) -> Any:
    if not x.size:
        return _zeros(x, size)
    values, first, inverse, counts = jnp.unique(x, True, True, True, size=max(size, 1))
    count = inverse.max().astype(index_dtype()) + 1
    values, first, counts = (_first(count, part[:size]) for part in (values, first, counts))
    first, inverse, counts = (part.astype(index_dtype()) for part in (first, inverse, counts))
    return values, first, inverse.reshape(x.shape), counts, count


def _first(count: Any, values: Any) -> Any:
    return jnp.where(jnp.arange(values.size) < count, values, jnp.zeros_like(values))


unique_p = define("xpu_unique", _shapes, xpu=_unique_xpu, portable=_unique_portable)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, size: int, batched: int) -> Any:
    """Each value moves with its first occurrence."""
    results = unique_p.bind(*primals, size=size, batched=batched)
    changes = list(map(no_tangent, results))
    if primals[0].size:
        pick = over_batch(lambda tangent, first, count: _first(count, tangent.reshape(-1)[first]))
        changes[0] = pick(ad.instantiate_zeros(tangents[0]), results[1], results[-1], batched=batched)
    return results, changes


ad.primitive_jvps[unique_p] = _jvp
