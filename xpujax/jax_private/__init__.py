"""Everything that a release of JAX or jaxlib could break, because it leans on what they do not promise.

This module      JAX's private names: tracing, arrays, lowering rules and the loading of a backend
`xla`            jaxlib's private calls into XLA
`identity`       patches of devices that tell libraries, but not JAX itself, that the chip is a TPU
`partitioner`    XLA's SPMD partitioner, reached through a compiler dump
`sizes`          patches of `jax.Array` that tell from the call stack who reads a value under skip-run

No other code may import a private module of either. `tests/xpujax/test_jax_private.py` checks that, and
tries each trick alone, so run it first after an upgrade.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import (
    api,
    callback,
    compiler,
    config,
    core,
    distributed,
    dtypes,
    tree_util,
    xla_bridge,
)
from jax._src.interpreters import mlir, pxla
from jax._src.lax import linalg
from jax._src.mesh import empty_abstract_mesh, empty_concrete_mesh
from jax._src.named_sharding import SdyArray
from jax._src.sharding_impls import _internal_use_concrete_mesh, parse_flatten_op_sharding
from jaxlib import _jax, _profiler, xla_client

from xpujax.runtime.ir.dtypes import Array


def trace_context() -> Any:
    """The JAX settings that tracing depends on, as part of a cache key."""
    return config.trace_context()


def evaluate(closed: Any, consts: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
    return list(core.eval_jaxpr(closed.jaxpr, consts, *arguments))


def outward_effects(closed: Any) -> frozenset[Any]:
    """Those on a ref, whether an argument or its own, are not the caller's concern."""
    kept = (effect for effect in closed.effects if not hasattr(effect, "input_index"))
    return frozenset(kept) - {core.internal_mutable_array_effect}


def varying_axes_unchecked() -> Any:
    """A context in which part of a `shard_map`'s body can be traced alone."""
    return config._check_vma(False)


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """As `jax.set_mesh(None)`, which refuses to be used inside a `shard_map`."""
    with (
        jax.sharding.use_abstract_mesh(empty_abstract_mesh),
        _internal_use_concrete_mesh(empty_concrete_mesh),
    ):
        yield


def closed_over_tracers(traced: Any) -> list[Any]:
    """What JAX has made the leading arguments of a `jax.stages.Traced`'s jaxpr."""
    return list(traced._consts)


def pytree_registration(kind: type) -> Callable[[], object]:
    """A call that registers a class as it is registered now, for a copy of it in another process.

    The registry shows its entries only to the garbage collector: the class twice, then its two functions
    or the names of its fields.
    """
    held = gc.get_referents(tree_util.default_registry)
    entry = held[next(k for k, x in enumerate(held) if x is kind) + 2 :]
    names = list(itertools.takewhile(lambda x: isinstance(x, str), entry))
    if not names and entry and not isinstance(entry[0], type):
        return functools.partial(jax.tree_util.register_pytree_node, kind, *entry[:2])
    probe: object = object.__new__(kind)
    for name in names:
        object.__setattr__(probe, name, name)
    data = list(tree_util.flatten_one_level(probe)[0])
    static = [name for name in names if name not in data]
    dropped = [name for name in getattr(kind, "__dataclass_fields__", ()) if name not in names]
    return functools.partial(jax.tree_util.register_dataclass, kind, data, static, dropped)


def wrap_key(data: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=aval.dtype._impl)


def is_pallas_key(aval: Any) -> bool:
    """Whether it is a key for a TPU core's own generator."""
    return "pallas" in getattr(getattr(getattr(aval, "dtype", None), "_impl", None), "name", "")


def failed_checks(tree: Any, leaves: Sequence[Any]) -> list[tuple[Any, str]]:
    """From the operands of checkify's primitive, whether each check has failed, and its message."""
    error = tree.unflatten(leaves)
    found = zip(error._pred.values(), error._metadata.values(), error._payload.values(), strict=True)
    return [(failed, kind.unflatten(payload).fmt_string) for failed, kind, payload in found]


def mesh_around(context: Any) -> dict[Any, int]:
    """The axes of the `shard_map` that a lowering rule is called in."""
    mesh = getattr(context.module_context.axis_context, "mesh", None)
    return {} if mesh is None else dict(mesh.shape)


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
    return xla_client.batched_device_put(aval, sharding, [array], devices, False)


def release_adopted() -> None:
    """Frees what dropped arrays had adopted. JAX puts that off until it next makes an array."""
    _jax.collect_garbage()


def register_array_type(kind: type, aval_of: Callable[[Any], Any], read: Callable[[Any], Any]) -> None:
    """Lets JAX trace instances of `kind` as they are. It calls `read` only to put one on a device."""
    core.pytype_aval_mappings[kind] = aval_of
    dtypes.register_canonicalize_value_handler(kind, lambda x: x)
    pxla.shard_arg_handlers[kind] = lambda xs, *placement: pxla.shard_args(*placement, list(map(read, xs)))


def is_tracing() -> bool:
    return not core.trace_state_clean()


def primitives() -> dict[str, Any]:
    """By name, each primitive that has a lowering rule for the CPU."""
    return {p.name: p for p in (*mlir._lowerings, *mlir._platform_specific_lowerings["cpu"])}


def register_xpu_lowering(primitive: Any, rule: Callable[..., Any]) -> None:
    """Unlike JAX's own function, this works before "xpu" is a known platform."""
    inline = mlir._lowerings[linalg.qr_p].inline
    mlir._platform_specific_lowerings["xpu"][primitive] = mlir.LoweringRuleEntry(rule, inline)


class _Rules(dict[Any, Any]):
    """The lowering rules for "xpu", among them some for primitives that JAX has not defined yet.

    A primitive with no rule of ours and none for all platforms takes the CPU's.
    """

    named: dict[str, Callable[..., Any]]

    def __contains__(self, primitive: Any) -> bool:
        if (rule := self.named.get(primitive.name)) and not super().__contains__(primitive):
            register_xpu_lowering(primitive, functools.partial(rule, mlir._lowerings[primitive].rule))
        is_for_cpu = (
            primitive not in mlir._lowerings and primitive in mlir._platform_specific_lowerings["cpu"]
        )
        return is_for_cpu or super().__contains__(primitive)

    def __missing__(self, primitive: Any) -> Any:
        return mlir._platform_specific_lowerings["cpu"][primitive]

    def get(self, primitive: Any, default: Any = None) -> Any:
        return self[primitive] if primitive in self else default  # noqa: SIM401


def register_xpu_lowerings_by_name(rules: dict[str, Callable[..., Any]]) -> None:
    """Needs no import of the modules that define the primitives. Each rule first takes JAX's own."""
    table = _Rules(mlir._platform_specific_lowerings["xpu"])
    table.named = rules
    mlir._platform_specific_lowerings["xpu"] = table


def borrow_lowering(name: str, platform: str) -> None:
    rules = mlir._platform_specific_lowerings
    (primitive,) = (each for each in rules[platform] if each.name == name)
    rules["xpu"][primitive] = rules[platform][primitive]


def ir_type(context: Any, aval: Any) -> Any:
    return mlir.aval_to_ir_type(context.module_context, aval)


def set_sharding(context: Any, operation: Any, sharding: Any, has_token: bool) -> None:
    """`sharding` is what `emit_python_callback` was given, which leaves out a token before other results."""
    if has_token and len(operation.results) > 1:
        token = SdyArray(
            mesh_shape=(), dim_shardings=(), logical_device_ids=sharding.shardings[0].logical_device_ids
        )
        sharding = type(sharding)((token, *sharding.shardings))
    mlir.set_sharding(context.module_context, operation, sharding)


def route_callbacks(emit: Callable[..., Any]) -> None:
    """Has `emit` stand in for `emit_python_callback`, which refuses platforms that it does not know.

    The function is public, and libraries have imported it by now. So it is its code that is replaced.
    """
    public = callback.emit_python_callback
    original = types.FunctionType(public.__code__, public.__globals__, argdefs=public.__defaults__)
    original.__kwdefaults__ = public.__kwdefaults__

    def routed(ctx: Any, *args: Any, _emitters: Any, **kwargs: Any) -> Any:
        return _emitters[tuple(ctx.module_context.platforms) == ("xpu",)](ctx, *args, **kwargs)

    public.__kwdefaults__, public.__code__ = {"_emitters": (original, emit)}, routed.__code__


def register_backend(platform: str, start: Callable[[], Any]) -> None:
    """`jax.extend` has this function too, but importing that imports Pallas."""
    xla_bridge.register_backend_factory(platform, start, priority=-100, fail_quietly=False)


def load_plugin(platform: str, capsule: object, compile_through: Callable[..., Any]) -> None:
    """Loads a PJRT table. Each of its compiles becomes `compile_through(compile)`, on the caller's thread."""
    xla_client.load_pjrt_plugin_with_c_api(platform, capsule)
    _profiler.register_plugin_profiler(capsule)
    mlir._platforms_with_donation.append(platform)
    original = compiler.backend_compile_and_load

    def compile_and_load(backend: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, backend, *args, **kwargs)
        return compile_through(call) if backend.platform == platform else call()

    compiler.backend_compile_and_load = compile_and_load
    # JAX 0.10 counts the chunks of `iter(array)` on the device, where a skip-run would make them none.
    if hasattr(xla_client.ArrayImpl, "_chunk_iter"):
        xla_client.ArrayImpl._chunk_iter = _chunks


def _chunks(array: Any, size: int) -> Iterator[Any]:
    if len(array) < size:
        yield array
    else:
        for start in range(0, len(array), size):
            yield jax.lax.dynamic_slice_in_dim(array, start, min(size, len(array) - start))


def plugin_client(platform: str) -> Any:
    return xla_bridge.make_pjrt_c_api_client(platform)


def process_count() -> int:
    """As given to `jax.distributed.initialize`; `jax.process_count` would start the backends."""
    return int(distributed.global_state.num_processes or 1)


def enter_python_after_call() -> Callable[..., None]:
    """Has the warm jit call in progress run some Python before it returns. Gives what undoes that."""
    hook = api._post_hook_state
    earlier = hook.get_local()

    def undo(*_: object) -> None:
        if hook.get_local() is undo:
            hook.set_local(earlier)

    hook.set_local(undo)
    return undo


def mesh_of(lowered: Any) -> Any:
    """The mesh that a `jax.stages.Lowered` is for: one with devices if there is one, or else None."""
    settings = lowered._lowering.compile_args
    shardings = (x for side in ("in", "out", "intermediate") for x in settings[f"{side}_shardings"] or ())
    found = [*(getattr(sharding, "mesh", None) for sharding in shardings), settings["context_mesh"]]
    meshes = [mesh for mesh in found if mesh is not None and mesh.size == settings["num_devices"]]
    return min(meshes, key=lambda mesh: isinstance(mesh, jax.sharding.AbstractMesh), default=None)


def partition_spec(sharding: Any, mesh: Any) -> Any:
    """An `OpSharding` in terms of the mesh's axes."""
    return parse_flatten_op_sharding(sharding, mesh)[0]


def spread(array: Array, aval: Any, sharding: Any) -> Any:
    """As `adopt`, but on the devices of a sharding."""
    if aval.dtype != array.dtype:
        return wrap_key(spread(array, core.physical_aval(aval), sharding), aval)
    places = sharding.addressable_devices_indices_map(array.shape)
    shards = [np.asarray(array[place]) for place in places.values()]
    return pxla.batched_device_put(
        core.update_aval_with_sharding(aval, sharding), sharding, shards, list(places)
    )
