"""Copies and semaphores, on one core or between cores and chips."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xpujax.lowering.expand.registry import Unsupported
from xpujax.lowering.ir import effects
from xpujax.pallas.primitive import perform
from xpujax.pallas.retrace import GridStep, rule, unravel
from xpujax.pallas.views import RefView


def _with_views(refs: Sequence[Any], act: Callable[..., None]) -> None:
    """Calls `act` with each ref as a view. One that `pl.select_ref` has made is a branch."""
    for k, ref in enumerate(refs):
        if ref is None or isinstance(ref, RefView):
            continue

        def act_on(inner: Any, transforms: Sequence[Any], k: int = k) -> None:
            def transformed(view: RefView) -> None:
                _with_views([*refs[:k], view.transformed(transforms), *refs[k + 1 :]], act)

            _with_views([inner], transformed)

        if isinstance(ref.ref, tuple):
            choice, *transforms = ref.transforms
            lax.switch(choice.idx, [functools.partial(act_on, each, transforms) for each in ref.ref])
        else:
            act_on(ref.ref, ref.transforms)
        return
    act(*refs)


def _peer(step: GridStep, device: Any, id_type: Any, core: Any = None) -> tuple[Any, Any]:
    """The partition and the core that a `device_id` names. What it leaves out is the kernel's own."""
    mesh, core = step.call.mesh, step.core if core is None else core
    if device is None or id_type.value == "logical":
        return _int32(step.chip if device is None else device), _int32(core)
    if not isinstance(device, dict):
        indices = jax.tree.leaves(device)
        if len(indices) != len(mesh):
            raise Unsupported(
                f"its device_id has {len(indices)} indices, and the mesh has the axes {list(mesh)}"
            )
        device = dict(zip(mesh, indices, strict=True))
    position = step.position()
    for axes, index in device.items():
        names = axes if isinstance(axes, tuple) else (axes,)
        if names == (step.call.core_axis_name,):
            core = index
        elif mesh.keys() >= set(names):
            position |= unravel(_int32(index), {name: mesh[name] for name in names})
        else:
            raise Unsupported(f"{axes!r} is no axis of the mesh, nor one with a step for each core")
    chip, is_inside = _int32(0), True
    for name, size in mesh.items():
        chip, is_inside = (
            chip * size + position[name],
            (position[name] >= 0) & (position[name] < size) & is_inside,
        )
    return jnp.where(is_inside, chip, -1) if len(mesh) > 1 else chip, _int32(core)


def _int32(index: Any) -> Any:
    return jnp.asarray(index).astype(jnp.int32)


def _shorter(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [
        jnp.minimum(ours, theirs) if isinstance(ours + theirs, jax.core.Tracer) else min(ours, theirs)
        for ours, theirs in zip(first, second, strict=True)
    ]


@rule("dma_start")
def _dma_start(step: GridStep, *leaves: Any, tree: Any, add: bool, device_id_type: Any, **_: Any) -> None:
    *refs, device = tree.unflatten(leaves)
    if add:
        raise Unsupported("a transfer cannot add")

    def start(source: RefView, target: RefView, arrival: RefView | None, departure: RefView | None) -> None:
        if target.memory.is_read_only:
            raise Unsupported(f"it writes to the input {target.memory.name}; alias that to an output")
        if source.memory.dtype is not target.memory.dtype or len(source.extents) != len(target.extents):
            raise Unsupported(f"{source.memory.name} and {target.memory.name} hold different types")
        extents, itemsize = _shorter(source.moved, target.moved), target.memory.dtype.itemsize
        views = [view for view in (source, target, departure, arrival) if view]
        if device is not None:
            indices = (index for view in views for index in view.indices)
            send = effects.SendCopy(*(view.window for view in views))
            perform(send, *extents, *_peer(step, device, device_id_type), *indices)
            return
        # On one core, a copy whose source is free again is complete.
        indices = (index for view in views[:3] for index in view.indices)
        perform(effects.StartCopy(*(view.window for view in views[:3])), *extents, *indices)
        whole = _shorter(source.extents, target.extents)
        if any(axis.inside is not None for axis in source.axes + target.axes):
            _post(views[2], [math.prod(whole) - math.prod(extents)], itemsize)
        for semaphore in views[3:]:
            _post(semaphore, whole, itemsize)

    _with_views(refs, start)


@rule("dma_wait")
def _dma_wait(_: GridStep, *leaves: Any, tree: Any, **__: Any) -> None:
    def wait(awaited: RefView, semaphore: RefView | None) -> None:
        if semaphore:
            _post(semaphore, awaited.extents, -awaited.memory.dtype.itemsize)

    _with_views(tree.unflatten(leaves)[1:3], wait)


def _post(semaphore: RefView, factors: Sequence[Any], scale: int) -> Any:
    post = effects.AddToSemaphore(semaphore.window, len(factors), scale)
    return perform(post, *factors, *semaphore.indices, gives=jax.ShapeDtypeStruct((), jnp.int32))


@contextlib.contextmanager
def outlasting(semaphores: RefView, counts: RefView, is_given: bool) -> Iterator[None]:
    """Semaphores that one kernel hands to the next, as their counts. Their copies end with the first."""
    perform(effects.Allocate(semaphores.memory))
    places = [(semaphores.indexed(at), counts.indexed(at)) for at in np.ndindex(semaphores.shape)]
    for semaphore, count in places if is_given else ():
        _post(semaphore, [count.load(())], 1)
    yield
    for semaphore, count in places:
        count.store((), left := _post(semaphore, [], 0))
        _post(semaphore, [left], -1)


@rule("semaphore_signal")
def _semaphore_signal(step: GridStep, *leaves: Any, args_tree: Any, device_id_type: Any, **_: Any) -> None:
    whole, transforms, amount, device, core = args_tree.unflatten(leaves)
    semaphore = whole.transformed(transforms)
    if device is None and core is None:
        _post(semaphore, [amount], 1)
    else:
        peer = _peer(step, device, device_id_type, core)
        perform(effects.SignalPeer(semaphore.window), amount, *peer, *semaphore.indices)


@rule("semaphore_wait")
def _semaphore_wait(_: GridStep, *leaves: Any, args_tree: Any, decrement: bool = True, **__: Any) -> None:
    semaphore, transforms, amount, *rest = args_tree.unflatten(leaves)
    _post(semaphore.transformed(transforms), [amount], -1)
    kept = jnp.where(rest[0] if rest else decrement, 0, amount)  # an operand in JAX 0.10
    _post(semaphore.transformed(transforms), [kept], 1)


@rule("semaphore_read")
def _semaphore_read(_: GridStep, *leaves: Any, args_tree: Any) -> Any:
    semaphore, transforms = args_tree.unflatten(leaves)
    return _post(semaphore.transformed(transforms), [], 0)


@rule("get_barrier_semaphore")
def _get_barrier_semaphore(step: GridStep, **_: Any) -> RefView:
    return step.call.barrier
