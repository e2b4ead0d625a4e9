"""One typical use of each JAX primitive, on a square matrix. Lowering it shows which ops it needs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.lax import linalg

SHAPE = (4, 4)

Use = Callable[[Any], Any]

_ROWS = np.array([[2], [0], [2], [1]], np.int32)
_WINDOW = (2, 2), (1, 2), "SAME"
_SPLIT = jax.P("chip")
_BY_ROW = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def _mesh() -> Any:
    return jax.sharding.Mesh(jax.devices()[:1], ("chip",))


def _mapped(function: Use) -> Use:
    return lambda x: jax.shard_map(
        function, mesh=_mesh(), in_specs=_SPLIT, out_specs=_SPLIT, check_vma=False
    )(x)


def _pooled(reducer: Any, start: float) -> Use:
    def use(x: Any) -> Any:
        limits = jnp.iinfo(x.dtype) if jnp.issubdtype(x.dtype, np.integer) else None
        first = np.clip(start, limits.min, limits.max) if limits else start
        return lax.reduce_window(x, np.array(first).astype(x.dtype), reducer, *_WINDOW)

    return use


def _key(x: Any, kind: str = "threefry2x32") -> Any:
    return jax.random.wrap_key_data(x[0, : 2 if kind == "threefry2x32" else 4], impl=kind)


def _zero(x: Any) -> Any:
    return np.zeros((), x.dtype)


_USES: dict[str, Use] = {
    "after_all": lambda x: (lax.after_all(lax.create_token(), lax.create_token()), x)[1],
    "all_gather": _mapped(lambda x: lax.all_gather(x, "chip", tiled=True)),
    "all_to_all": _mapped(lambda x: lax.all_to_all(x, "chip", 0, 1, tiled=True)),
    "approx_top_k": lambda x: lax.approx_max_k(x, 2)[0],
    "argmax": lambda x: lax.argmax(x, 1, np.int32),
    "argmin": lambda x: lax.argmin(x, 0, np.int32),
    "axis_index": _mapped(lambda x: lax.axis_index("chip")[None]),
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x, np.uint8 if x.dtype.kind != "b" else bool),
    "broadcast_in_dim": lambda x: lax.broadcast_in_dim(x, (4, 3, 4), (0, 2)),
    "cholesky": lambda x: linalg.cholesky(x, symmetrize_input=False),
    "cholesky_update": lambda x: linalg.cholesky_update(jnp.triu(x), x[0]),
    "clamp": lambda x: lax.clamp(x, x.T, x[::-1]),
    "concatenate": lambda x: lax.concatenate([x, x], 1),
    "cond": lambda x: lax.cond(x[0, 0] == x[1, 1], lambda: x, lambda: x.T),
    "conv_general_dilated": lambda x: lax.conv(x[None], x[:, :, None], (1,), "SAME"),
    "convert_element_type": lambda x: lax.convert_element_type(
        x, np.float16 if x.dtype.kind != "c" else complex
    ),
    "copy": jnp.copy,
    "custom_linear_solve": lambda x: lax.custom_linear_solve(lambda v: v * 2, x, lambda _, v: v / 2),
    "debug_callback": lambda x: jax.debug.callback(lambda _: None, x),
    "debug_print": lambda x: jax.debug.print("{}", x),
    "device_put": jax.device_put,
    "dot_general": lambda x: lax.dot(x, x),
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (1, 3), (2, 2)),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, x[:2, :2], (1, 3)),
    "eig": linalg.eig,
    "eigh": lambda x: linalg.eigh(x, symmetrize_input=False),
    "fft": lambda x: lax.fft(x, lax.FftType.FFT if x.dtype.kind == "c" else lax.FftType.RFFT, SHAPE),
    "gather": lambda x: lax.gather(
        x, _ROWS, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 4), mode="promise_in_bounds"
    ),
    "geqp3": lambda x: linalg.qr(x, pivoting=True),
    "hessenberg": linalg.hessenberg,
    "householder_product": lambda x: linalg.householder_product(x, x[0]),
    "integer_pow": lambda x: lax.integer_pow(x, 3),
    "io_callback": lambda x: io_callback(np.transpose, x, x, ordered=True),
    "iota": lambda x: lax.broadcasted_iota(x.dtype, SHAPE, 1),
    "lu": linalg.lu,
    "lu_pivots_to_permutation": lambda x: linalg.lu_pivots_to_permutation(x & 3, 4),
    "mulhi": lambda x: lax.mulhi(~x, x),
    "optimization_barrier": lax.optimization_barrier,
    "pad": lambda x: lax.pad(x, _zero(x), [(1, -1, 0), (0, 2, 1)]),
    "pmax": _mapped(lambda x: lax.pmax(x, "chip")),
    "pmin": _mapped(lambda x: lax.pmin(x, "chip")),
    "polygamma": lambda x: lax.polygamma(lax.floor(x), x),
    "ppermute": _mapped(lambda x: lax.ppermute(x, "chip", [(0, 0)])),
    "psum": _mapped(lambda x: lax.psum(x, "chip")),
    "pure_callback": lambda x: jax.pure_callback(np.transpose, x, x),
    "ormqr": lambda x: linalg.ormqr(x, x[0], x.T),
    "qr": linalg.qr,
    "ragged_dot_general": lambda x: lax.ragged_dot(x, jnp.stack([x, x.T]), jnp.array([1, 3], np.int32)),
    "random_bits": lambda x: jax.random.bits(_key(x), SHAPE, np.uint32),
    "random_gamma": lambda x: jax.random.gamma(jax.random.key(0), x, dtype=x.dtype),
    "reduce": lambda x: lax.reduce(x, _zero(x), lambda a, b: lax.max(b, lax.max(a, b)), (0,)),
    "reduce_precision": lambda x: lax.reduce_precision(x, 4, 2),
    "reduce_scatter": _mapped(lambda x: lax.psum_scatter(x, "chip", tiled=True)),
    "reduce_window": lambda x: lax.reduce_window(x, _zero(x), lambda a, b: lax.max(b, a), *_WINDOW),
    "reduce_window_max": _pooled(lax.max, -np.inf),
    "reduce_window_min": _pooled(lax.min, np.inf),
    "reduce_window_sum": _pooled(lax.add, 0),
    "regularized_incomplete_beta": lambda x: lax.betainc(x, x.T, 1 / (1 + x)),
    "reshape": lambda x: lax.reshape(x, (2, 8)),
    "rev": lambda x: lax.rev(x, (1,)),
    "rng_bit_generator": lambda x: lax.rng_bit_generator(np.arange(4, dtype=np.uint32), SHAPE, x.dtype),
    "scan": lambda x: lax.scan(lambda total, row: (lax.max(total, row), total), x[0], x),
    "schur": linalg.schur,
    "select_and_gather_add": lambda x: jax.jvp(_pooled(lax.max, -np.inf), (x,), (x.T,))[1],
    "select_and_scatter_add": lambda x: jax.vjp(_pooled(lax.max, -np.inf), x)[1](x[:, :2]),
    "select_n": lambda x: lax.select_n(np.eye(4, dtype=bool), x, x),
    "sharding_constraint": lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(_mesh(), _SPLIT)),
    "slice": lambda x: lax.slice(x, (1, 0), (4, 4), (2, 1)),
    "sort": lax.sort,
    "split": lambda x: lax.split(x, (1, 3)),
    "squeeze": lambda x: lax.squeeze(x[:1], (0,)),
    "stop_gradient": lax.stop_gradient,
    "stack": lambda x: jnp.stack([x, x.T]),
    "symmetric_product": lambda x: linalg.symmetric_product(x, x, symmetrize_output=True),
    "tile": lambda x: lax.tile(x, (1, 2)),
    "svd": linalg.svd,
    "top_k": lambda x: lax.top_k(x, 2),
    "transpose": lambda x: lax.transpose(x, (1, 0)),
    "triangular_solve": lambda x: linalg.triangular_solve(x, x.T, left_side=True, lower=True),
    "tridiagonal": linalg.tridiagonal,
    "tridiagonal_solve": lambda x: linalg.tridiagonal_solve(x[0], x[1] + x[1] + x[1], x[2], x),
    "while": lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1].T), (0, x))[1],
    "zeta": lambda x: lax.zeta(x + 1, x),
}
_ALONG_AN_AXIS = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
_REDUCTIONS = ("and", "max", "min", "or", "prod", "sum", "xor")
_SCATTERS = ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub")


def _elementwise(function: Callable[..., Any], arity: int, x: Any) -> Any:
    return function(*(x, x.T, x[::-1])[:arity])


def _scattered(function: Callable[..., Any], x: Any) -> Any:
    return function(x, _ROWS[1:], x[1:], _BY_ROW)


@functools.cache
def uses() -> dict[str, Use]:
    """By primitive. Elementwise primitives are found in `jax.lax`, so new ones appear by themselves."""
    found = {name: functools.partial(getattr(lax, name), axis=1) for name in _ALONG_AN_AXIS}
    found |= {
        f"reduce_{name}": functools.partial(getattr(lax, f"reduce_{name}"), axes=(1,)) for name in _REDUCTIONS
    }
    found |= {name: functools.partial(_scattered, getattr(lax, name.replace("-", "_"))) for name in _SCATTERS}
    for attribute, primitive in vars(lax).items():
        name = attribute.removesuffix("_p")
        function = getattr(lax, name, None) or getattr(lax, f"bitwise_{name}", None)
        if attribute.endswith("_p") and function and primitive.name not in found:
            required = [
                p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty
            ]
            if required and all(len(parameter) <= 2 for parameter in required):
                found[primitive.name] = functools.partial(_elementwise, function, len(required))
    return found | _USES
