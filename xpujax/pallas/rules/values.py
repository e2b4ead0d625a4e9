"""Checks, prints, hints, and the arithmetic that only a TPU has a lowering for."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xpujax import jax_private
from xpujax.lowering.expand.registry import Unsupported
from xpujax.lowering.ir import effects
from xpujax.pallas.primitive import perform
from xpujax.pallas.retrace import GridStep, rule
from xpujax.pallas.views import RefView


@rule("delay", "add_dependency", "trace_value", "request_p_state", "free_ref")
def _hint(*_: Any, **__: Any) -> None:
    """It changes no value."""


@rule("check")
def _check(step: GridStep, *leaves: Any, err_tree: Any, debug: bool) -> None:
    if not debug:
        raise Unsupported("use pl.debug_check, or put the kernel under checkify")
    for is_failed, message in jax_private.failed_checks(err_tree, leaves) if step.call.has_checks else ():
        explain = functools.partial(_explain_check, message)
        perform(effects.Check(explain, needs_sanitizers=False), is_failed, np.int32(0))


def _explain_check(message: str, _: int) -> str:
    return f"a debug_check has failed: {message}"


@rule("multiple_of")
def _multiple_of(step: GridStep, x: Any, *, values: Sequence[int]) -> Any:
    """A TPU's compiler takes the promise for true, and drops the low bits of an address."""
    for factor in values if step.call.is_on_tpu and not np.ndim(x) else ():
        explain = functools.partial(_explain_multiple, factor)
        perform(
            effects.Check(explain, needs_sanitizers=True),
            lax.rem(x, jnp.asarray(factor, jax.typeof(x).dtype)) != 0,
            x,
        )
    return x


def _explain_multiple(factor: int, value: int) -> str:
    return f"pl.multiple_of is false: {value} is no multiple of {factor}"


def _unsigned(dtype: Any) -> Any:
    return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


@rule("pack_elementwise")
def _pack_elementwise(_: GridStep, *parts: Any, packed_dtype: Any) -> Any:
    """The first part takes the lowest bits."""
    word, bits = _unsigned(parts[0].dtype), jax.dtypes.itemsize_bits(packed_dtype)
    fields = (lax.bitcast_convert_type(x.astype(packed_dtype), _unsigned(packed_dtype)) for x in parts)
    return functools.reduce(lax.bitwise_or, (x.astype(word) << k * bits for k, x in enumerate(fields)))


@rule("unpack_elementwise")
def _unpack_elementwise(_: GridStep, x: Any, *, index: int, packed_dtype: Any, unpacked_dtype: Any) -> Any:
    field = lax.bitcast_convert_type(x, _unsigned(x.dtype)) >> index * jax.dtypes.itemsize_bits(packed_dtype)
    return lax.bitcast_convert_type(field.astype(_unsigned(packed_dtype)), packed_dtype).astype(
        unpacked_dtype
    )


@rule("stochastic_round")
def _stochastic_round(_: GridStep, x: Any, random_bits: Any, *, target_dtype: Any) -> Any:
    """Rounds away from zero with the chance of the part that is cut off."""
    if x.dtype != jnp.float32 or not jnp.issubdtype(target_dtype, jnp.floating):
        raise Unsupported("it rounds float32 to narrower floats")
    cut = np.uint32((1 << 23 - jnp.finfo(target_dtype).nmant) - 1)
    rounded = lax.bitcast_convert_type(x, jnp.uint32) + (random_bits & cut) & ~cut
    return jnp.where(jnp.isfinite(x), lax.bitcast_convert_type(rounded, jnp.float32), x).astype(target_dtype)


@rule("debug_print")
def _debug_print(
    _: GridStep, *traced: Any, fmt: str, in_tree: Any, static_args: Any, has_placeholders: bool, **params: Any
) -> None:
    def render(*values: Any) -> str:
        leaves = list(values)
        for position, value in sorted(static_args, key=lambda pair: pair[0]):
            leaves.insert(position, value)
        args, kwargs = in_tree.unflatten(leaves)
        with np.printoptions(**dict(params["np_printoptions"])):
            return fmt.format(*args, **kwargs) if has_placeholders else " ".join([fmt, *map(str, args)])

    values = [x.load(()) if isinstance(x, RefView) else jnp.asarray(x) for x in traced]
    try:
        render(*(np.zeros(x.shape, x.dtype)[()] for x in values))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"its format {fmt!r} gives: {error}") from None
    perform(effects.Print(render), *values)
