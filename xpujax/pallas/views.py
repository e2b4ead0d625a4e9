"""A ref as the kernel has sliced, reshaped and cast it, and loads and stores through one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from xpujax import jax_private
from xpujax.lowering.expand.registry import Unsupported
from xpujax.lowering.ir import effects
from xpujax.lowering.ir.effects import MemoryKind, RefMemory, RefWindow
from xpujax.pallas.primitive import perform, strided
from xpujax.runtime.ir import dtypes
from xpujax.runtime.ir.dtypes import DType, Shape
from xpujax.runtime.ir.isa import dense_strides
from xpujax.runtime.ir.source import Source


def words_of(aval: Any) -> Shape:
    """The axes that each element adds in memory: those of a key's words."""
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), aval.dtype)).shape if is_key else ()


def element_type(dtype: Any) -> DType:
    if jnp.issubdtype(dtype, jax.dtypes.extended) or jnp.issubdtype(dtype, jnp.complexfloating):
        raise Unsupported(f"a ref holds booleans, integers, floats or keys, not {dtype}")
    return dtypes.from_numpy(dtype)


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


class _Axis(NamedTuple):
    size: int
    stride: int
    length: Any = None  # if only the running kernel knows it; `size` is then the most
    inside: Any = None  # how much of that length lies in the array, if the rest may be a TPU's padding


@dataclass(frozen=True, eq=False)
class RefView:
    memory: RefMemory
    dtype: DType
    axes: tuple[_Axis, ...]
    offset: int = 0
    moves: tuple[tuple[Any, int], ...] = ()  # traced indices, each with its stride
    packed: tuple[_Axis, ...] = ()  # after a cast to a wider type, the elements that make up each one
    keys: Any = None  # the type of a ref of random keys, whose words are `packed`
    clamps: bool = False  # a slice that leaves its axis is moved back in, and only the sanitizers object

    @classmethod
    def of(
        cls, aval: Any, name: str, kind: MemoryKind, source: Source, is_read_only: bool = False
    ) -> RefView:
        is_key, shape = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key), tuple(aval.shape)
        dtype = dtypes.U32 if is_key else element_type(aval.dtype)
        view = cls.whole(RefMemory(name, kind, dtype, shape + words_of(aval), source, is_read_only))
        axes, packed = view.axes[: len(shape)], view.axes[len(shape) :]
        return dataclasses.replace(view, axes=axes, packed=packed, keys=aval if is_key else None)

    @classmethod
    def whole(cls, memory: RefMemory) -> RefView:
        return cls(memory, memory.dtype, tuple(map(_Axis, memory.shape, dense_strides(memory.shape))))

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def window(self) -> RefWindow:
        axes, steps = self.axes + self.packed, tuple(stride for _, stride in self.moves)
        strides = tuple(axis.stride * (axis.size > 1) for axis in axes)
        return RefWindow(self.memory, self.offset, steps, tuple(axis.size for axis in axes), strides)

    @property
    def indices(self) -> list[Any]:
        """The window's operands."""
        return [index for index, _ in self.moves]

    @property
    def extents(self) -> list[Any]:
        return [np.int32(x.size) if x.length is None else x.length for x in self.axes + self.packed]

    @property
    def moved(self) -> list[Any]:
        """The extents without any padding."""
        pairs = zip(self.axes + self.packed, self.extents, strict=True)
        return [extent if axis.inside is None else axis.inside for axis, extent in pairs]

    # Transforms

    def transformed(self, transforms: Sequence[Any]) -> RefView:
        view = self
        for transform in transforms:
            match type(transform).__name__:
                case "NDIndexer":
                    view = view.indexed(transform.indices)
                case "ReshapeTransform":
                    view = view._reshaped(transform.shape)
                case "TransposeTransform":
                    view = dataclasses.replace(view, axes=tuple(view.axes[d] for d in transform.permutation))
                case "BitcastTransform":
                    view = view._cast(element_type(transform.dtype))
                case "AccessAssumptionTransform" | "MemorySpaceCastTransform":
                    pass
                case name:
                    raise Unsupported(f"a ref cannot take a {name}")
        return view

    def indexed(self, indices: Sequence[Any]) -> RefView:
        axes, offset, moves = [], self.offset, self.moves
        for d, (index, axis) in enumerate(zip(indices, self.axes, strict=True)):
            if isinstance(index, pl.Slice):
                start, count, step = index.start, index.size, index.stride
                size, length = (axis.size, count) if _is_traced(count) else (int(count), None)
                axes.append(_Axis(size, axis.stride * step, length))
                if length is not None and self.memory.kind is MemoryKind.ARRAY and d >= len(indices) - 2:
                    count = self._without_padding(d, start, count)
                    axes[-1] = axes[-1]._replace(inside=count)
            elif isinstance(index, RefView) or not hasattr(index, "__index__") or np.ndim(index):
                raise Unsupported("only a load or a store can index a ref with an array")
            else:
                start, count, step = _from_the_start(index, axis.size), 1, 1
            if not _stays_inside(start, count, step, axis.size):
                self._check(d, start, count, step)
            if _is_traced(start):
                start = jnp.clip(start, 0, axis.size - 1 - (count - 1) * step) if self.clamps else start
                moves += ((start, axis.stride),)
            else:
                offset += int(start) * axis.stride
        return dataclasses.replace(self, axes=tuple(axes), offset=offset, moves=moves)

    def _without_padding(self, d: int, start: Any, count: Any) -> Any:
        """A TPU pads an array's last two axes to whole tiles, to which `emit_pipeline` rounds lengths."""
        size, packing = self.shape[d], max(32 // self.dtype.bits, 1)
        is_last = d == len(self.shape) - 1
        least = 128 if is_last else min(pl.next_power_of_2(size), 8)
        most = (128 if is_last else 8) * (1 if is_last and d else packing)
        is_padded = (count % least == 0) & (start + count - size < most)
        return jnp.where(is_padded, jnp.minimum(count, jnp.maximum(size - start, 1)), count)

    def _check(self, axis: int, start: Any, count: Any, step: int = 1) -> None:
        perform(
            effects.CheckSlice(self.memory.name, self.shape, axis, step, self.clamps and _is_traced(start)),
            start,
            count,
        )

    def _reshaped(self, shape: Sequence[int]) -> RefView:
        runs: list[_Axis] = []  # of axes that can be walked as one, innermost first
        for axis in reversed([axis for axis in self.axes if axis.size > 1]):
            if runs and axis.stride == runs[-1].size * runs[-1].stride:
                runs[-1] = _Axis(runs[-1].size * axis.size, runs[-1].stride)
            else:
                runs.append(axis)
        axes: list[_Axis] = []
        for size in reversed(shape):
            if size <= 1:
                axes.append(_Axis(size, 0))
                continue
            if not runs or runs[0].size % size or any(axis.length is not None for axis in self.axes):
                raise Unsupported(f"this part of {self.memory.name} has gaps, so it cannot be {list(shape)}")
            axes.append(_Axis(size, runs[0].stride))
            rest = _Axis(runs[0].size // size, runs[0].stride * size)
            runs[:1] = [rest] * (rest.size > 1)
        return dataclasses.replace(self, axes=tuple(reversed(axes)))

    def _cast(self, dtype: DType) -> RefView:
        """As on a TPU, a wider element is made of neighbouring rows."""
        if dtype.bits == self.dtype.bits:
            return dataclasses.replace(self, dtype=dtype)
        if dtype.bits < self.dtype.bits or self.packed or len(self.axes) < 2:
            raise Unsupported(f"a ref of {self.dtype} cannot be cast to {dtype}; cast the loaded value")
        *outer, rows, columns = self.axes
        count = dtype.bits // self.dtype.bits
        axes = (*outer, _Axis(rows.size // count, rows.stride * count), columns)
        return dataclasses.replace(self, dtype=dtype, axes=axes, packed=(_Axis(count, rows.stride),))

    # Loads and stores

    def load(self, transforms: Sequence[Any], mask: Any = None) -> Any:
        """What the mask leaves out is unspecified."""
        self._require_in_reach()
        if _picks_elements(transforms, mask):
            view = self.transformed(transforms[:-1])
            places = view._places(transforms[-1], mask)
            gives = jax.ShapeDtypeStruct(places.shape, self.memory.dtype.numpy)
            return view._as_cast(perform(effects.Gather(self.memory), places, gives=gives))
        view = self.transformed(transforms)
        window, dtype = view._fixed_window(), self.memory.dtype.numpy
        if 0 in window.shape:
            return jnp.zeros(view.shape, view.dtype.numpy)
        is_dense = window.strides == dense_strides(window.shape)
        gives = jax.ShapeDtypeStruct(window.shape if is_dense else (window.span,), dtype)
        span = perform(effects.Load(window), *view.indices, gives=gives)
        return view._as_cast(span if is_dense else strided(span, window.shape, window.strides))

    def store(self, transforms: Sequence[Any], value: Any, mask: Any = None) -> None:
        self._require_in_reach()
        if _picks_elements(transforms, mask):
            view = self.transformed(transforms[:-1])
            perform(effects.Scatter(self.memory), view._places(transforms[-1], mask), view._as_stored(value))
            return
        view = self.transformed(transforms)
        if mask is not None:
            value = jnp.where(mask, value, view.load(()))
        if value.size:
            perform(effects.Store(view._fixed_window()), view._as_stored(value), *view.indices)

    def add(self, transforms: Sequence[Any], value: Any) -> None:
        if not _picks_elements(transforms, None):
            view = self.transformed(transforms)
            view.store((), view.load(()) + value)
            return
        view, whole = self.transformed(transforms[:-1]), RefView.whole(self.memory)
        if view.dtype is not self.memory.dtype:
            raise Unsupported("it adds at an array of indices to a ref that is cast")
        flat = whole.load(()).reshape(-1).at[view._places(transforms[-1], None)].add(value)  # they may repeat
        whole.store((), flat.reshape(whole.shape))

    def _require_in_reach(self) -> None:
        if self.memory.kind is not MemoryKind.BUFFER:
            where = (
                "is a semaphore" if self.memory.kind is MemoryKind.SEMAPHORE else "is left in global memory"
            )
            raise Unsupported(
                f"{self.memory.name} {where}, where loads and stores do not reach; "
                "give it a block, or copy it with pltpu.async_copy"
            )

    def _fixed_window(self) -> RefWindow:
        if any(axis.length is not None for axis in self.axes):
            raise Unsupported("only a copy can take a slice whose size is not known in advance")
        return self.window

    def _as_cast(self, stored: Any) -> Any:
        if self.keys:
            return jax_private.wrap_key(stored, self.keys)
        is_cast = self.dtype is not self.memory.dtype
        return lax.bitcast_convert_type(stored, self.dtype.numpy) if is_cast else stored

    def _as_stored(self, value: Any) -> Any:
        if self.keys:
            return jax.random.key_data(value)
        is_cast = self.dtype is not self.memory.dtype
        return lax.bitcast_convert_type(value, self.memory.dtype.numpy) if is_cast else value

    def _places(self, indexer: Any, mask: Any) -> Any:
        """Each element's place in the memory, or -1. What the mask leaves out may be out of range."""
        shape = tuple(indexer.get_indexer_shape())
        mask = jnp.broadcast_to(True if mask is None else mask, shape)
        places = jnp.full(shape, self.offset, jnp.int32) + sum(_int32(i) * step for i, step in self.moves)
        for d, (position, axis) in enumerate(zip(_coordinates(indexer, shape), self.axes, strict=True)):
            is_outside = mask & ((position < 0) | (position >= axis.size))
            worst = jnp.max(jnp.where(is_outside, position, np.iinfo(np.int32).min), initial=-(2**31))
            self._check(d, worst, jnp.any(is_outside).astype(jnp.int32))
            places += position * axis.stride
        for axis in self.packed:
            places, mask = places[..., None] + axis.stride * lax.iota(jnp.int32, axis.size), mask[..., None]
        return jnp.where(mask, places, -1)


def _int32(index: Any) -> Any:
    return lax.convert_element_type(index, jnp.int32)


def _from_the_start(index: Any, size: int) -> Any:
    return index if _is_traced(index) else int(index) + size * (int(index) < 0)


def _stays_inside(start: Any, count: Any, step: int, size: int) -> bool:
    if _is_traced(start) or _is_traced(count):
        return False
    return bool(start >= 0 and start + (count - 1) * step < size)


def _picks_elements(transforms: Sequence[Any], mask: Any) -> bool:
    """Whether the access has an array for an index, or a mask that may be all that keeps it in range."""
    if not transforms or type(transforms[-1]).__name__ != "NDIndexer":
        return False
    indexer = transforms[-1]
    if indexer.int_indexer_shape or mask is None:
        return bool(indexer.int_indexer_shape)
    parts = ((x.start, x.size, x.stride) if isinstance(x, pl.Slice) else (x, 1, 1) for x in indexer.indices)
    pairs = zip(parts, indexer.shape, strict=True)
    return not all(_stays_inside(start, count, step, size) for (start, count, step), size in pairs)


def _coordinates(indexer: Any, shape: Shape) -> list[Any]:
    """As in NumPy, the arrays' axes stand where they do, or first if a slice lies between two of them."""
    picked = [d for d, index in enumerate(indexer.indices) if not isinstance(index, pl.Slice)]
    first = picked[0] if picked and picked[-1] - picked[0] == len(picked) - 1 else 0
    picked_axes = range(first, first + len(indexer.int_indexer_shape))
    sliced_axes = itertools.filterfalse(picked_axes.__contains__, range(len(shape)))
    coordinates = []
    for index, size in zip(indexer.indices, indexer.shape, strict=True):
        if isinstance(index, pl.Slice):
            along = lax.broadcasted_iota(jnp.int32, shape, next(sliced_axes))
            coordinates.append(_int32(index.start) + along * index.stride)
        elif isinstance(index, RefView) or not hasattr(index, "__index__"):
            raise Unsupported("a ref cannot be an index; load it first")
        else:
            index = _int32(index if np.ndim(index) else _from_the_start(index, size))
            spread = jnp.broadcast_to(index, indexer.int_indexer_shape)
            coordinates.append(lax.broadcast_in_dim(spread, shape, tuple(picked_axes)))
    return coordinates
