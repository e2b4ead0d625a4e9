"""Lowers a user's function, in the middle of a compile, for the types of the operands that it is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from xpujax.frontend import callbacks
from xpujax.lowering.host import cpu_context
from xpujax.lowering.ir.graph import Type
from xpujax.runtime.ir.dtypes import DType, Shape


class ArrayShape(tuple[int, ...]):
    """An operand's shape, which also answers as the array would about its `shape`, `dtype` and size."""

    dtype: np.dtype[Any]

    def __new__(cls, dtype: DType, shape: Shape) -> Self:
        self = super().__new__(cls, shape)
        self.dtype = dtype.numpy
        return self

    shape = property(tuple)
    ndim = property(len)
    size = property(math.prod)


def lower_at(function: Callable[..., Any], types: Sequence[Type]) -> Any:
    """A `jax.stages.Lowered` for one chip, whatever trace or mesh is current. Its results are flat."""
    callbacks.install()
    shapes = [jax.ShapeDtypeStruct(shape, dtype.numpy) for dtype, shape in types]
    is_wide = any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in shapes)
    with cpu_context(), jax.enable_x64(is_wide or jax.config.jax_enable_x64):
        jitted = jax.jit(lambda *operands: jax.tree.leaves(function(*operands)), keep_unused=True)
        return jitted.trace(*shapes).lower(lowering_platforms=("xpu",))
