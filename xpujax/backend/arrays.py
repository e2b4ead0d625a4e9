"""What a device buffer holds: a contiguous NumPy array or, under skip-run, a placeholder."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from xpujax.backend import abi
from xpujax.backend.device import Device
from xpujax.backend.failures import ArgumentError
from xpujax.runtime import dtypes, memory
from xpujax.runtime.dtypes import Array, DType, Shape
from xpujax.runtime.options import current_options

# Skip-run keeps what the host gives it up to this size: programs put scalars and read them back.
_KEPT_BYTES = 4096
_Unbounded = ctypes.c_char * (1 << 62)  # making a type for each size is slow


def from_host(device: Device, args: abi.Words) -> Any:
    """`args` are those of PJRT_Client_BufferFromHostBuffer."""
    data, number, dimensions, rank, strides, stride_count = args[3:9]
    dtype = abi.ELEMENT_TYPES.get(number & 0xFF)
    if dtype is None:
        raise ArgumentError("the chip has no 1-bit integer type")
    shape = tuple(abi.words_at(dimensions)[:rank])
    steps = tuple(abi.words_at(strides)[:rank]) if stride_count else None
    return _place(device, dtype, shape, lambda: _host_view(data, dtype, shape, steps))


def duplicate(device: Device, contents: Any) -> Any:
    if contents is None:
        raise ArgumentError("the array was deleted or donated, or the call that made it failed")
    is_backed = isinstance(contents, np.ndarray)
    return _place(
        device, dtypes.from_numpy(contents.dtype), contents.shape, (lambda: contents) if is_backed else None
    )


def _place(device: Device, dtype: DType, shape: Shape, values: Any) -> Any:
    options, nbytes = current_options(), math.prod(shape) * dtype.itemsize
    if options is not device.options:
        device.adopt(options)
    device.admit(f"an array {dtypes.type_text(dtype, shape)}", nbytes)
    return memory.aligned_copy(values())


def _host_view(address: int, dtype: DType, shape: Shape, strides: Shape | None) -> Array:
    """Strides may be zero or negative."""
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    before = -sum(min((size - 1) * stride, 0) for size, stride in zip(shape, strides or (), strict=False))
    return np.ndarray(shape, dtype.numpy, _Unbounded.from_address(address - before), before, strides)
