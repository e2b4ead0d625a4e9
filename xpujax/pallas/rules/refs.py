"""Loads and stores, and refs that are made inside a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xpujax.lowering.expand.registry import Unsupported
from xpujax.lowering.ir import effects
from xpujax.lowering.ir.effects import MemoryKind
from xpujax.pallas.primitive import perform
from xpujax.pallas.retrace import GridStep, argument_names, definition, is_global, rule, scratch_view
from xpujax.pallas.views import RefView


@rule("get")
def _get(step: GridStep, ref: RefView, *indices: Any, tree: Any) -> Any:
    """Kernels without bounds checks load past the end, and select the value away."""
    return dataclasses.replace(ref, clamps=not step.call.checks_bounds).load(tree.unflatten(indices))


@rule("swap")
def _swap(_: GridStep, ref: RefView, value: Any, *indices: Any, tree: Any) -> Any:
    old = ref.load(tree.unflatten(indices))
    ref.store(tree.unflatten(indices), jnp.asarray(value))
    return old


@rule("addupdate")
def _addupdate(_: GridStep, ref: RefView, value: Any, *indices: Any, tree: Any) -> None:
    ref.add(tree.unflatten(indices), value)


@rule("masked_load")
def _masked_load(_: GridStep, *leaves: Any, args_tree: Any, **__: Any) -> Any:
    ref, transforms, mask, other = args_tree.unflatten(leaves)
    loaded = ref.load(transforms, mask)
    if mask is None:
        return loaded
    return jnp.where(mask, loaded, jnp.asarray(0 if other is None else other, loaded.dtype))


@rule("masked_swap")
def _masked_swap(_: GridStep, *leaves: Any, args_tree: Any, **__: Any) -> Any:
    ref, transforms, value, mask = args_tree.unflatten(leaves)
    old = ref.load(transforms, mask)
    ref.store(transforms, jnp.asarray(value), mask)
    return old if mask is None else jnp.where(mask, old, value)


def _allocated(step: GridStep, aval: Any, name: str, value: Any = None) -> RefView:
    view = scratch_view(aval, name, step.line)
    perform(effects.Allocate(view.memory))
    if value is not None:
        view.store((), value)
    return view


@rule("run_scoped")
def _run_scoped(step: GridStep, *consts: Any, jaxpr: Any, **_: Any) -> Any:
    avals = [x.aval for x in [*jaxpr.constvars, *jaxpr.invars][len(consts) :]]
    if any(map(is_global, avals)):
        raise Unsupported("scoped memory lies in the matrix unit; give global scratch to the kernel's call")
    source = definition(jaxpr).called_from(step.call.caller)
    names = argument_names(jaxpr, [f"scoped{k}" for k in range(len(avals))])
    views = [scratch_view(aval, name, source) for aval, name in zip(avals, names, strict=True)]
    for view in views:
        perform(effects.Allocate(view.memory))
    results = step.run(jaxpr, *consts, *views)
    for view in views:
        perform(effects.Free(view.memory))
    return results


@rule("run_state")
def _run_state(step: GridStep, *operands: Any, jaxpr: Any, is_initialized: Sequence[bool], **_: Any) -> Any:
    given = iter(operands)
    values = [next(given) if is_given else None for is_given in is_initialized]
    views = [
        x if isinstance(x, RefView) else _allocated(step, variable.aval, "state", x)
        for x, variable in zip(values, jaxpr.invars, strict=True)
    ]
    step.run(jaxpr, *views)
    return [x if x is view else view.load(()) for x, view in zip(values, views, strict=True)]


@rule("new_ref")
def _new_ref(step: GridStep, value: Any, **_: Any) -> RefView:
    return _allocated(step, jax.typeof(value), "ref", value)


@rule("empty_ref")
def _empty_ref(step: GridStep, *, ty: Any, **_: Any) -> RefView:
    return _allocated(step, ty, "ref")


@rule("freeze")
def _freeze(_: GridStep, ref: RefView) -> Any:
    return ref.load(())


@rule("has_memory_space")
def _has_memory_space(_: GridStep, ref: RefView, *, memory_space: Any) -> Any:
    return np.bool_((ref.memory.kind is MemoryKind.ARRAY) == (str(memory_space) == "hbm"))
