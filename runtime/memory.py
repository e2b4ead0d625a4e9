"""The host memory that stands in for the chip's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from xpujax.runtime.dtypes import Array, DType, Shape
from xpujax.runtime.program import ALIGNMENT


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def allocate(nbytes: int) -> Array:
    """Uninitialised bytes, aligned so that JAX can adopt them without a copy."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + nbytes]


def typed(block: Array, dtype: DType, shape: Shape, offset: int = 0) -> Array:
    return np.ndarray(shape, dtype.numpy, block, offset if math.prod(shape) else 0)


_spare_arenas: list[Array] = []


@contextlib.contextmanager
def borrowed_arena(nbytes: int) -> Iterator[Array]:
    """Runs take turns with one arena, because touching fresh pages costs more than most kernels do."""
    try:
        arena = _spare_arenas.pop()
    except IndexError:
        arena = allocate(0)
    if arena.size < nbytes:
        del arena
        arena = allocate(nbytes)
    try:
        yield arena
    finally:
        _spare_arenas[:] = [arena]


def aligned_copy(array: Array) -> Array:
    copy = np.ndarray(array.shape, array.dtype, allocate(array.nbytes))
    copy[...] = array
    return copy
