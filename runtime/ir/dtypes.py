"""Element types. The chip packs those of 2 and 4 bits in global memory; the host backs each with a byte."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Kind = Literal["bool", "int", "uint", "float", "complex", "token"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def packing(self) -> int:
        """The elements in a byte of global memory."""
        return 8 // self.bits if self.bits in (2, 4) else 1

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_narrow_float(self) -> bool:
        return self.kind == "float" and self.bits < 32

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest value of an integer or boolean type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: Kind, bits: int, scalar_type: DTypeLike) -> DType:
    return BY_NAME.setdefault(name, DType(name, kind, bits, np.dtype(scalar_type)))


def named(name: str) -> DType:
    return BY_NAME[name]


BOOL = _define("bool", "bool", 1, np.bool_)
I2, I4, I8, I16, I32, I64 = (_define(f"i{n}", "int", n, f"int{n}") for n in (2, 4, 8, 16, 32, 64))
U2, U4, U8, U16, U32, U64 = (_define(f"u{n}", "uint", n, f"uint{n}") for n in (2, 4, 8, 16, 32, 64))
F16, F32, F64 = (_define(f"f{n}", "float", n, f"float{n}") for n in (16, 32, 64))
BF16 = _define("bf16", "float", 16, ml_dtypes.bfloat16)
C64, C128 = (_define(f"c{n}", "complex", n, f"complex{n}") for n in (64, 128))
for _bits, _formats in {
    4: "e2m1fn",
    6: "e2m3fn e3m2fn",
    8: "e3m4 e4m3 e4m3fn e4m3fnuz e4m3b11fnuz e5m2 e5m2fnuz e5m3fnu e8m0fnu",
}.items():
    for _format in _formats.split():
        if hasattr(ml_dtypes, _name := f"float{_bits}_{_format}"):  # an older release lacks the newest
            _define(f"f{_bits}{_format}", "float", _bits, _name)

_BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values()}

# Sizes and offsets: 64 bits, and assumed never to wrap, which lets them be simplified algebraically.
INDEX = _define("index", "int", 64, np.int64)
# Orders side effects. It holds no data, so its shape is (0,).
TOKEN = _define("token", "token", 1, np.bool_)


def chip_bytes(dtype: DType, count: int) -> int:
    """What that many elements take in global memory."""
    return -(-count * dtype.itemsize // dtype.packing)


def from_numpy(dtype: DTypeLike) -> DType:
    return _BY_NUMPY[np.dtype(dtype)]


def unsigned(bits: int) -> DType:
    return BY_NAME[f"u{bits}"] if bits > 1 else BOOL


def signed(bits: int) -> DType:
    return BY_NAME[f"i{bits}"]


def part_of(dtype: DType) -> DType:
    """The type of a complex number's real and imaginary parts."""
    return BY_NAME[f"f{dtype.bits // 2}"]


def complex_of(part: DType) -> DType:
    return BY_NAME[f"c{part.bits * 2}"]


def widened(dtype: DType) -> DType:
    """The type that `dtype` computes and accumulates in."""
    return F32 if dtype.is_narrow_float else dtype


def type_text(dtype: DType, shape: Shape) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
