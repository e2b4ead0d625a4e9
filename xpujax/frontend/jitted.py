"""`xpujax.jit`: pytrees, static arguments, donation and the cache of signatures."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from xpujax import jax_private
from xpujax.frontend import refs
from xpujax.frontend.computation import Computation, shape_aval, xpu_call_p
from xpujax.frontend.stages import Executable, Lowered
from xpujax.presentation import answering, trace_key
from xpujax.runtime.execute.loaded import LoadedProgram
from xpujax.runtime.ir.source import Frame, Source, caller_source, is_library
from xpujax.runtime.options import current_options

_UNSPECIFIED = object()  # None is a sharding


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    in_shardings: Any = _UNSPECIFIED,
    out_shardings: Any = _UNSPECIFIED,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
) -> Any:
    """Like `jax.jit`, but compiles for the virtual chip and runs there."""
    settings: dict[str, Any] = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames
        if isinstance(static_argnames, str | None)
        else tuple(static_argnames),
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
    }
    shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
    settings["shardings"] = {side: x for side, x in shardings.items() if x is not _UNSPECIFIED}
    return functools.partial(Jitted, **settings) if fun is None else Jitted(fun, **settings)


class _Traced:
    """A function at one signature, with the arrays, refs and tracers that it closes over."""

    def __init__(self, staged: Any, name: str, source: Source, eager: bool) -> None:
        closed, self.out_tree = staged.jaxpr, staged.out_tree
        self.tracers, infos = jax_private.closed_over_tracers(staged), jax.tree.leaves(staged.args_info)
        donated = [k for k, info in enumerate(infos, len(self.tracers)) if info.donated]
        self.captured = [*closed.consts, *self.tracers]
        avals = [*map(jax.typeof, closed.consts), *closed.in_avals]
        self._refs = refs.positions_of_refs(avals)
        if self._refs:
            donated = [*(len(closed.consts) + k for k in donated), *self._refs]
            closed = refs.without_refs(closed, avals)
        self.computation = Computation(closed, name, source, donated, eager)
        self._may_change = bool(closed.consts or self._refs)

    def call(self, leaves: Sequence[Any], loaded: LoadedProgram | None = None) -> Any:
        if self._may_change and not current_options().skip_run:
            self.captured, self._may_change = list(map(_snapshot, self.captured)), False
        arguments = [*self.captured, *leaves]
        if self._refs:
            values = [*self.computation.consts, *refs.read(arguments, self._refs)]
            return self.out_tree.unflatten(refs.write(arguments, self._refs, self._call(values, loaded)))
        return self.out_tree.unflatten(self._call(arguments, loaded))

    def _call(self, arguments: Sequence[Any], loaded: LoadedProgram | None) -> Sequence[Any]:
        if jax_private.is_tracing() or any(isinstance(x, jax.core.Tracer) for x in arguments):
            return list(xpu_call_p.bind(*arguments, computation=self.computation))
        return self.computation.run(arguments, loaded)

    def lower(self, wrap: Callable[..., Lowered], leaves: Sequence[Any]) -> Lowered:
        own = self.computation.consts if self._refs else ()
        return self.computation.lower(wrap, [*own, *self.captured, *leaves])


def _snapshot(value: Any) -> Any:
    """As under `jax.jit`, a change to a closed-over NumPy array after the first call is not seen."""
    if isinstance(value, jax.Array | jax.core.Tracer | jax.Ref) or not hasattr(value, "__array__"):
        return value
    return np.array(value)


def _static_parameters(
    fun: Callable[..., Any], numbers: Any, names: Any
) -> tuple[frozenset[int], frozenset[str]]:
    """As in JAX, giving only positions or only names implies the other."""
    positions = frozenset([numbers] if isinstance(numbers, int) else numbers or ())
    keywords = frozenset([names] if isinstance(names, str) else names or ())
    if (numbers is None) == (names is None):
        return positions, keywords
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return positions, keywords
    either = {k: p.name for k, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
    chosen = {k: name for k, name in either.items() if k in positions or name in keywords}
    return positions | chosen.keys(), keywords | set(chosen.values())


def _aval(leaf: Any) -> Any:
    return shape_aval(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)


class Jitted:
    def __init__(
        self,
        fun: Callable[..., Any],
        eager: bool = False,
        shardings: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self._eager = eager  # an op that many lines share: each call is put down to its own
        static = {key: x for key, x in settings.items() if key.startswith("static")}
        # In an inner `jit` the shardings are part of the jaxpr, so every transformation keeps them.
        self._jitted: Any = jax.jit(jax.jit(fun, **shardings, **static) if shardings else fun, **settings)
        functools.update_wrapper(self, fun, updated=())
        self._name = getattr(fun, "__name__", type(fun).__name__).strip("<>")
        self._positions, self._keywords = _static_parameters(
            fun, settings.get("static_argnums"), settings.get("static_argnames")
        )
        code = getattr(fun, "__code__", None)
        own = code is not None and not is_library(code.co_filename)
        self._source = (
            Source((Frame(code.co_filename, code.co_firstlineno, self._name),))
            if code and own
            else caller_source()
        )
        self._traces: dict[Hashable, _Traced] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled programs stay in their process."""
        return vars(self) | {"_traces": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced, leaves = self._trace(args, kwargs)
        return traced.call(leaves)

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """Takes arrays or `jax.ShapeDtypeStruct`s."""
        traced = self._trace(args, kwargs)[0]
        leaves, tree = jax.tree.flatten(self._split(args, kwargs)[1])
        return traced.lower(
            functools.partial(_LoweredFunction, traced, tree, list(map(_aval, leaves))), leaves
        )

    def clear_cache(self) -> None:
        self._traces.clear()
        self._jitted.clear_cache()

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The static arguments, and the others as they would be passed without them."""
        if not self._positions and not self._keywords:
            return (), (args, kwargs)
        static = {
            k: x for k, x in enumerate(args) if k in self._positions or k - len(args) in self._positions
        }
        named = sorted((name, type(x), x) for name, x in kwargs.items() if name in self._keywords)
        dynamic = tuple(x for k, x in enumerate(args) if k not in static)
        key = (*((k, type(x), x) for k, x in static.items()), *named)
        return key, (dynamic, {name: x for name, x in kwargs.items() if name not in self._keywords})

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Traced, list[Any]]:
        static, dynamic = self._split(args, kwargs)
        leaves, tree = jax.tree.flatten(dynamic)
        try:
            key = static, tree, tuple(map(_aval, leaves)), jax_private.trace_context(), trace_key()
            traced = self._traces.get(key)
        except (TypeError, OverflowError):
            self._jitted.trace(*args, **kwargs)  # JAX says which argument is at fault
            raise
        if traced is None:
            with answering():
                traced = _Traced(self._jitted.trace(*args, **kwargs), self._name, self._source, self._eager)
            if not traced.tracers:
                self._traces[key] = traced
        return traced, leaves


class _LoweredFunction(Lowered):
    def __init__(self, traced: _Traced, tree: Any, avals: Sequence[Any], module: Any, **rest: Any) -> None:
        super().__init__(module, **rest)
        self._signature = traced, tree, avals

    def compile(self) -> Executable:
        return _CompiledFunction(super().compile(), *self._signature)


class _CompiledFunction(Executable):
    """Takes and gives pytrees. As in JAX, static arguments are left out of the call."""

    def __init__(self, flat: Executable, traced: _Traced, tree: Any, avals: Sequence[Any]) -> None:
        super().__init__(flat.loaded)
        self._traced, self._tree, self._avals = traced, tree, avals

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree != self._tree:
            raise TypeError(f"compiled for arguments {self._tree}, but called with {tree}")
        for position, (given, expected) in enumerate(zip(map(_aval, leaves), self._avals, strict=True)):
            if (given.shape, given.dtype) != (expected.shape, expected.dtype):
                raise TypeError(
                    f"argument {position} is {given.str_short()}, but was compiled as {expected.str_short()}"
                )
        return self._traced.call(leaves, self.loaded)
