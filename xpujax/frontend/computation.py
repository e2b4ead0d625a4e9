"""A traced function over flat arrays, and the JAX primitive that runs one on the chip.

Each transformation of the primitive traces a new computation, so gradients run on the chip too.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from xpujax import jax_private
from xpujax.frontend import callbacks
from xpujax.frontend.stages import Executable, Lowered, Variants, no_data, sharded
from xpujax.lowering.importer import Module
from xpujax.lowering.importer.partition import spread_over_its_mesh
from xpujax.presentation import answering
from xpujax.runtime.errors import XpuError
from xpujax.runtime.execute.device import Device
from xpujax.runtime.execute.executor import Observer
from xpujax.runtime.execute.loaded import LoadedProgram
from xpujax.runtime.execute.placeholder import Placeholder
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.source import Source
from xpujax.runtime.options import Options, current_options


def _is_key(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jax.dtypes.prng_key))


def _is_float0(aval: Any) -> bool:
    return bool(aval.dtype == jax.dtypes.float0)


def _is_on_a_mesh(aval: Any) -> bool:
    mesh = aval.sharding.mesh
    return not mesh.empty and not mesh.manual_axes


def _struct(aval: Any, sharding: Any = None) -> Any:
    """Explicit mesh axes are part of a type, so only automatic ones need a `sharding`."""
    if sharding is None and _is_on_a_mesh(aval) and aval.sharding.mesh.explicit_axes:
        sharding = aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _sharding_of(argument: Any) -> Any:
    sharding = None if isinstance(argument, jax.core.Tracer) else getattr(argument, "sharding", None)
    return sharding if isinstance(sharding, jax.sharding.NamedSharding) else None


def _skipped(result: Placeholder, aval: Any, options: Options) -> Any:
    """JAX takes nothing in place of a key, so a skip-run gives real ones, of zeros."""
    if _is_key(aval) or _is_float0(aval):
        return jax_private.adopt(np.zeros(result.shape, result.dtype), aval)
    return Placeholder(aval.shape, aval.dtype, options, aval.weak_type)


def shape_aval(x: Any) -> Any:
    """The type of a `jax.ShapeDtypeStruct` or a placeholder."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, True)
    if sharding := _sharding_of(x):
        return jax.typeof(jax.ShapeDtypeStruct(x.shape, dtype, weak_type=x.weak_type, sharding=sharding))
    return jax.core.ShapedArray(x.shape, dtype, x.weak_type)


jax_private.register_array_type(Placeholder, shape_aval, np.asarray)


def _on_mesh(result: Any, aval: Any, sharding: Any, mesh: Any, options: Options) -> Any:
    """A whole result, sharded as the program left it. On a mesh that has no devices, it stays whole."""
    placed = jax.sharding.NamedSharding(mesh, jax_private.partition_spec(sharding, mesh))
    if aval.sharding.mesh.explicit_axes and aval.sharding.mesh.are_all_axes_explicit:
        placed = jax.sharding.NamedSharding(mesh, aval.sharding.spec)
    if options.skip_run and not _is_key(aval) and not _is_float0(aval):
        result = _skipped(result, aval, options)
        result.sharding = placed
        return result
    result = np.zeros(result.shape, result.dtype) if options.skip_run else result
    if isinstance(mesh, jax.sharding.Mesh) and not _is_float0(aval):
        return jax_private.spread(result, aval, placed)
    return jax_private.adopt(result, aval.update(sharding=None))


def _backend_would_run(arguments: Iterable[Any]) -> bool:
    """Whether `jax.jit` would run a function of these arguments on the chip."""
    if "xpu" not in (jax.config.jax_platforms or "").lower() or jax.default_backend() != "xpu":
        return False
    places = [jax.config.jax_default_device or "xpu"]
    for argument in arguments:
        if isinstance(argument, jax.Array):
            places += argument.devices()
        elif isinstance(argument, jax.ShapeDtypeStruct):
            return False
    return all(getattr(place, "platform", place) == "xpu" for place in places)


class _HostArrays:
    """A call's arguments, as the donor of those that are `jax.Array`s."""

    spared: Collection[int] = ()

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._arguments = arguments

    def give_up(self, position: int) -> None:
        array = self._arguments[position]
        if isinstance(array, jax.Array) and not array.is_deleted():
            array.delete()  # its memory lasts as long as the device's view of it

    def reclaim(self) -> None:
        jax_private.release_adopted()


def _as_range(const: Any) -> tuple[int, int] | None:
    """The start and the step of a list of evenly spaced positions."""
    aval = jax.typeof(const)
    if (
        isinstance(const, jax.Array)
        or getattr(aval, "ndim", 0) != 1
        or aval.size < 2
        or aval.dtype != np.int32
    ):
        return None
    steps = np.diff(positions := np.asarray(const))
    return (int(positions[0]), int(steps[0])) if (steps == steps[0]).all() else None


class Computation:
    """Closed-over values become leading arguments, so that they never turn into constants of the module.

    Only a range is written out, since masks and gathers that are made of ranges cost less.
    """

    def __init__(
        self, closed: Any, name: str, source: Source, donated: Sequence[int] = (), eager: bool = False
    ) -> None:
        self.closed, self.name, self.source = closed, name, source
        self.consts = list(closed.consts)
        self._ranges = {k: found for k, x in enumerate(self.consts) if (found := _as_range(x))}
        self.donated = frozenset(len(self.consts) + position for position in donated)
        self.in_avals = [jax.typeof(const) for const in self.consts] + list(closed.in_avals)
        self.out_avals = list(closed.out_avals)
        self.effects = jax_private.outward_effects(closed)
        self._special_in = [k for k, aval in enumerate(self.in_avals) if _is_key(aval) or _is_float0(aval)]
        self._dtypes = [None if k in self._special_in else aval.dtype for k, aval in enumerate(self.in_avals)]
        self._variants = Variants(eager)
        self._takes_shards = any(map(_is_on_a_mesh, self.in_avals))
        self._by_shardings: dict[Hashable, Variants] = {}
        self._derived: dict[Hashable, tuple[Computation, Any]] = {}
        self._x64 = jax.config.jax_enable_x64

    def __repr__(self) -> str:
        return self.name

    def evaluate(self, *arguments: Any) -> list[Any]:
        """Runs the function's ops under whatever trace is current."""
        count = len(self.consts)
        consts = list(arguments[:count])
        for k, (first, step) in self._ranges.items():
            consts[k] = jax.lax.iota(self.in_avals[k].dtype, self.in_avals[k].size) * step + first
        return list(jax_private.evaluate(self.closed, consts, arguments[count:]))

    def _function(self) -> Callable[..., list[Any]]:
        """A new one each time, under the user's name, so that JAX traces it afresh."""

        def function(*arguments: Any) -> list[Any]:
            return self.evaluate(*arguments)

        function.__name__ = self.name
        return function

    def lower(self, wrap: Callable[..., Lowered] = Lowered, arguments: Sequence[Any] = ()) -> Lowered:
        """For the shardings of `arguments`, if they are given."""

        def amend(keepalive: object, module: Module) -> Module:
            module = module.without_tokens()
            paths = ["closure"] * len(self.consts) + list(self.closed.jaxpr.debug_info.arg_names or ())
            paths += [""] * (len(module.sources) - len(paths))
            sources = tuple(
                Source(self.source.frames, argument=path) for path in paths[: len(module.sources)]
            )
            closures = {
                k: functools.partial(np.asarray, x)
                for k, x in enumerate(self.consts)
                if isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
                if jnp.issubdtype(x.dtype, np.integer) and x.shape == module.graph.params[k].shape
            }
            return dataclasses.replace(
                module, name=self.name, donated=self.donated, sources=sources, closures=closures
            )

        callbacks.install()
        shardings = list(map(_sharding_of, arguments)) if arguments else itertools.repeat(None)
        with jax.enable_x64(self._x64), jax_private.varying_axes_unchecked(), answering():
            traced = jax.jit(self._function(), keep_unused=True).trace(
                *map(_struct, self.in_avals, shardings)
            )
            lowered = traced.lower(lowering_platforms=("xpu",))
        module, mesh = lowered.compiler_ir("stablehlo"), jax_private.mesh_of(lowered)
        is_one_shard = any(aval.sharding.mesh.manual_axes for aval in self.in_avals + self.out_avals)
        if not is_one_shard and (axes := spread_over_its_mesh(module)):
            mesh = jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes))
        # JAX's object owns the callbacks that the module names, so it has to last until the import.
        return wrap(module, mesh=mesh, jaxpr=self.closed, amend=functools.partial(amend, lowered))

    def loaded(self, options: Options) -> LoadedProgram:
        return self._variants.get(options, lambda _: self.lower())

    def _loaded_for(self, arguments: Sequence[Any], options: Options) -> LoadedProgram:
        variants = self._by_shardings.setdefault(tuple(map(_sharding_of, arguments)), Variants())
        return variants.get(options, lambda _: self.lower(arguments=arguments))

    @functools.cached_property
    def _on_backend(self) -> Any:
        """Under JAX_PLATFORMS=xpu, `jax.jit` reaches the chip too, and counts the arrays against it."""
        return jax.jit(self._function(), donate_argnums=sorted(self.donated))

    def run(
        self,
        arguments: Sequence[Any],
        loaded: LoadedProgram | None = None,
        observers: Sequence[Observer] = (),
    ) -> list[Any]:
        """Runs on the chip, from anything that JAX takes as an array to `jax.Array`s, or placeholders.

        Donated `jax.Array`s are deleted.
        """
        if loaded is None and _backend_would_run(arguments):
            return list(self._on_backend(*arguments))
        options = current_options()
        loaded = loaded or (
            self._loaded_for(arguments, options) if self._takes_shards else self.loaded(options)
        )
        donor = _HostArrays(arguments)
        arrays = [] if options.skip_run else self._as_numpy(arguments)
        donor.reclaim()
        if loaded.is_sharded:
            return self._run_sharded(loaded, arrays, options, donor, observers)
        (results,) = Device.run([Device(0, options)], loaded, [arrays], options, [donor], observers)
        pairs = zip(results, self.out_avals, strict=True)
        if options.skip_run:
            return [_skipped(result, aval, options) for result, aval in pairs]
        return [jax_private.adopt(result, aval) for result, aval in pairs]

    def _run_sharded(
        self,
        loaded: LoadedProgram,
        arrays: Sequence[Array],
        options: Options,
        donor: _HostArrays,
        observers: Sequence[Observer],
    ) -> list[Any]:
        if observers:
            raise XpuError(f"{self.name} is sharded, and kernels can be compared only on one chip")
        assert isinstance(loaded.lowered, Lowered)
        whole, mesh = loaded.lowered.sharded, loaded.lowered.mesh
        results = zip(whole.run(loaded, arrays, options, donor), self.out_avals, whole.results, strict=True)
        return [_on_mesh(result, aval, layout.sharding, mesh, options) for result, aval, layout in results]

    def _as_numpy(self, arguments: Sequence[Any]) -> list[Array]:
        try:
            arrays = list(arguments)
            for k in self._special_in:
                aval = self.in_avals[k]
                arrays[k] = jax.random.key_data(arrays[k]) if _is_key(aval) else np.zeros(aval.shape, bool)
            return [np.asarray(x, dtype, order="C") for x, dtype in zip(arrays, self._dtypes, strict=True)]
        except (TypeError, ValueError):
            for position, argument in enumerate(arguments, -len(self.consts)):
                if isinstance(argument, jax.ShapeDtypeStruct):
                    raise no_data(position, argument) from None
            raise

    def derive(self, kind: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, a transformation of this computation, on the chip."""
        tree: Any
        leaves, tree = jax.tree.flatten(arguments)
        avals = tuple(map(jax.typeof, leaves))
        key = kind, tree, avals
        if key not in self._derived:
            structs = (_struct(aval, aval.sharding if _is_on_a_mesh(aval) else None) for aval in avals)
            with answering():  # a custom gradient is traced only now
                closed, shapes = jax.make_jaxpr(function, return_shape=True)(*tree.unflatten(structs))
            self._derived[key] = Computation(closed, self.name, self.source), jax.tree.structure(shapes)
        derived, out_tree = self._derived[key]
        return out_tree.unflatten(xpu_call_p.bind(*derived.consts, *leaves, computation=derived))


xpu_call_p = core.Primitive("xpu_call")
xpu_call_p.multiple_results = True
xpu_call_p.def_impl(lambda *arguments, computation: computation.run(arguments))
xpu_call_p.def_effectful_abstract_eval(lambda *_, computation: (computation.out_avals, computation.effects))


def _merged(fixed: Sequence[Any], varying: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    given = dict(zip(positions, varying, strict=True))
    return [given.get(k, x) for k, x in enumerate(fixed)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, computation: Computation) -> tuple[Any, Any]:
    """Two calls, the second of them linear, so that reverse mode has only to transpose that one."""
    moving = tuple(k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero)
    inexact = [k for k, aval in enumerate(computation.out_avals) if jnp.issubdtype(aval.dtype, np.inexact)]

    def linearize(*arguments: Any) -> Any:
        def function(*varying: Any) -> Any:
            results = computation.evaluate(*_merged(arguments, varying, moving))
            return [results[k] for k in inexact], results

        return jax.linearize(function, *(arguments[k] for k in moving), has_aux=True)[1:]

    linear, results = computation.derive(("linearize", moving), linearize, *primals)
    changes = computation.derive(("jvp", moving), lambda f, *t: f(*t), linear, *(tangents[k] for k in moving))
    return results, _merged(
        [ad.Zero(aval.to_tangent_aval()) for aval in computation.out_avals], changes, inexact
    )


def _transpose(cotangents: Sequence[Any], *arguments: Any, computation: Computation) -> list[Any]:
    linear = tuple(k for k, argument in enumerate(arguments) if ad.is_undefined_primal(argument))
    present = tuple(k for k, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero)

    def transposed(fixed: Sequence[Any], given: Sequence[Any]) -> Any:
        def function(*varying: Any) -> list[Any]:
            results = computation.evaluate(*_merged(fixed, varying, linear))
            return [results[k] for k in present]

        return jax.linear_transpose(function, *(_struct(computation.in_avals[k]) for k in linear))(
            list(given)
        )

    fixed = _merged(arguments, [None] * len(linear), linear)
    gradients = computation.derive(
        ("transpose", linear, present), transposed, fixed, [cotangents[k] for k in present]
    )
    return _merged([None] * len(arguments), gradients, linear)


def _batch(
    arguments: Sequence[Any], axes: Sequence[int | None], *, computation: Computation
) -> tuple[Any, Any]:
    results = computation.derive(
        ("vmap", tuple(axes)), jax.vmap(computation.evaluate, tuple(axes)), *arguments
    )
    return results, [0] * len(results)


def _through_callback(*arguments: Any, computation: Computation) -> list[Any]:
    """Inside a program that XLA compiles, the chip is reached by a call back into Python."""
    keys = [k for k, aval in enumerate(computation.in_avals) if _is_key(aval)]
    plain = _merged(arguments, [jax.random.key_data(arguments[k]) for k in keys], keys)
    plain = [np.zeros(x.shape, bool) if _is_float0(x) else x for x in plain]
    loaded = computation.loaded(current_options())
    outputs = loaded.program.results
    extents = [x.shape for x in sharded(loaded).results] if loaded.is_sharded else [x.shape for x in outputs]
    shapes = [jax.ShapeDtypeStruct(shape, x.dtype.numpy) for shape, x in zip(extents, outputs, strict=True)]
    call: Any = io_callback if computation.effects else jax.pure_callback
    results = call(
        lambda *arrays: Executable(computation.loaded(current_options())).run(arrays), shapes, *plain
    )
    return [
        jax_private.wrap_key(x, aval)
        if _is_key(aval)
        else np.zeros(aval.shape, aval.dtype)
        if _is_float0(aval)
        else x
        for x, aval in zip(results, computation.out_avals, strict=True)
    ]


def _lowering(context: Any, *operands: Any, computation: Computation) -> Any:
    on_chip = tuple(context.module_context.platforms) == ("xpu",)
    function = (
        computation.evaluate if on_chip else functools.partial(_through_callback, computation=computation)
    )
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


ad.primitive_jvps[xpu_call_p] = _jvp
ad.primitive_transposes[xpu_call_p] = _transpose
batching.primitive_batchers[xpu_call_p] = _batch
mlir.register_lowering(xpu_call_p, _lowering)
