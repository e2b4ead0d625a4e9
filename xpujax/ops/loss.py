"""`sigmoid_cross_entropy_with_logits`, with Paddle's meaning."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from xpujax.ops.primitive import apply, define, operand, over_batch


def sigmoid_cross_entropy_with_logits(
    x: Any, label: Any, *, ignore_index: int = -100, normalize: bool = False
) -> Any:
    """The loss of each logit in `x`, which is 0 where `label` is `ignore_index`.

    `normalize` divides by the number of labels that are not ignored.
    """
    x, label = operand(x), operand(label)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"the logits must be floats, not {x.dtype}")
    if x.shape != label.shape:
        raise ValueError(f"logits and labels must have one shape, not {x.shape} and {label.shape}")
    params = {"ignore_index": operator.index(ignore_index), "normalize": bool(normalize)}
    return apply("sigmoid_cross_entropy_with_logits", _loss, x, label, **params)


def _loss(x: Any, label: Any, **params: Any) -> Any:
    return sigmoid_cross_entropy_p.bind(x, label, batched=0, **params)[0]


def _widened(x: Any, label: Any) -> tuple[Any, Any]:
    """A narrow float cannot hold every label or count exactly."""
    dtype = x.dtype if x.dtype.itemsize >= 4 else jnp.float32
    return x.astype(dtype), label.astype(dtype)


def _weighted(values: Any, label: Any, ignore_index: int, normalize: bool) -> Any:
    is_kept = label != ignore_index
    kept = jnp.where(is_kept, values, 0)
    return kept / jnp.maximum(is_kept.sum(), 1).astype(kept.dtype) if normalize else kept


def _loss_xpu(x: Any, label: Any, **params: Any) -> Any:
    logit, label = _widened(x, label)
    loss = jnp.maximum(logit, 0) - logit * label + jnp.log1p(jnp.exp(-jnp.abs(logit)))
    return [_weighted(loss, label, **params).astype(x.dtype)]


def _loss_portable(x: Any, label: Any, **params: Any) -> Any:
    logit, label = _widened(x, label)
    loss = label * jax.nn.softplus(-logit) + (1 - label) * jax.nn.softplus(logit)
    return [_weighted(loss, label, **params).astype(x.dtype)]


sigmoid_cross_entropy_p = define(
    "xpu_sigmoid_cross_entropy",
    lambda x, label, **_: [(x.shape, x.dtype)],
    xpu=_loss_xpu,
    portable=_loss_portable,
)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    logit, label = _widened(*primals)
    slopes = jax.nn.sigmoid(logit) - label, -logit
    changes = [
        over_batch(_weighted)(slope, label, **params) * tangent.astype(logit.dtype)
        for slope, tangent in zip(slopes, tangents, strict=True)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    ]
    change = sum(changes[1:], changes[0]) if changes else jnp.zeros_like(logit)
    return sigmoid_cross_entropy_p.bind(*primals, **params), [change.astype(primals[0].dtype)]


ad.primitive_jvps[sigmoid_cross_entropy_p] = _jvp
