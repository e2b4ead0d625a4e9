"""Translates `mma` into calls of the packing routines and the micro-kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from xpujax.runtime import isa
from xpujax.runtime.expr import ONE
from xpujax.runtime.native.host import Host
from xpujax.runtime.native.ir import Value, i64, memory_type, register_type
from xpujax.runtime.native.nest import Core, scalars, start_of
from xpujax.runtime.native.routines import host_lanes
from xpujax.runtime.walk import known_factor

# Micro-kernel shapes, as rows by vectors, for each size of register file.
_BLOCKS = {32: ((6, 4), (8, 2), (8, 1), (4, 4), (2, 8), (1, 8), (1, 2)), 16: ((6, 2), (8, 1), (2, 4), (1, 8))}
_CHAINS = 8  # the independent sums that it takes to keep the host's multipliers busy
_WORTH_PACKING_ROWS = 32  # with fewer rows to share it, packing a panel costs more than it saves
_L1_WAY_BYTES = 4096


class MatrixUnit(Core, Protocol):
    def workspace(self, nbytes: int) -> Value: ...


@dataclass(frozen=True)
class _Side:
    """The offsets of an operand's elements along m, n or k."""

    offsets: tuple[int, ...]

    @classmethod
    def of(cls, shape: isa.Extents, strides: Sequence[int]) -> _Side:
        offsets = [0]
        for extent, stride in zip(shape, strides, strict=True):
            offsets = [start + i * stride for start in offsets for i in range(extent.hi)]
        return cls(tuple(offsets))

    @classmethod
    def even(cls, count: int, stride: int) -> _Side:
        return cls(tuple(range(0, count * stride, stride)))

    def is_contiguous(self, run: int) -> bool:
        """Whether each aligned run of that many elements is dense."""
        offsets = self.offsets
        return all(offsets[i] == offsets[i - 1] + 1 for i in range(1, len(offsets)) if i % run)

    @property
    def step(self) -> int:
        return abs(self.offsets[1]) if len(self.offsets) > 1 else 0


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _block_shape(host: Host, lanes: int, rows: int, columns: int) -> tuple[int, int]:
    def cost(block: tuple[int, int]) -> float:
        height, vectors = block
        step = max(height * vectors, _CHAINS) + (height + vectors) / 3  # products, and the loads for them
        return -(-rows // height) * -(-columns // (vectors * lanes)) * step

    return min(_BLOCKS[host.vector_registers], key=cost)


def mma(unit: MatrixUnit, step: isa.Mma) -> None:
    f, dtype = unit.f, step.total.buffer.dtype
    element, lanes = register_type(dtype), host_lanes(unit.host, dtype)
    left_m, left_k = (
        _Side.of(step.m, step.left.strides[: len(step.m)]),
        _Side.of(step.k, step.left.strides[len(step.m) :]),
    )
    right_k, right_n = (
        _Side.of(step.k, step.right.strides[: len(step.k)]),
        _Side.of(step.n, step.right.strides[len(step.k) :]),
    )
    total_m = _Side.of(step.m, step.total.strides[: len(step.m)])
    rows, depth, columns = len(left_m.offsets), len(left_k.offsets), len(right_n.offsets)
    counts = [math.prod(side, start=ONE) for side in (step.m, step.n, step.k)]
    m, n, k, resume = scalars(unit, [*counts, step.resume])
    height, vectors = _block_shape(unit.host, lanes, rows, columns)
    panel = vectors * lanes

    def packer(tile: isa.Tile, outer: _Side, inner: _Side) -> str:
        layout = "rows" if inner.is_contiguous(lanes) else "columns" if outer.is_contiguous(lanes) else "any"
        return f"pack.{layout}.{step.mode or tile.buffer.dtype}.{dtype}"

    left = start_of(unit, step.left)
    thrashes = left_k.step * dtype.itemsize * 16 >= _L1_WAY_BYTES and columns > panel
    if step.left.buffer.dtype is not dtype or step.mode or thrashes:
        by_rows = not left_m.is_contiguous(lanes) or left_k.is_contiguous(lanes)
        outer, inner, sizes = (left_m, left_k, (m, k)) if by_rows else (left_k, left_m, (k, m))
        width = (math.ceil(len(inner.offsets) / lanes) | 1) * lanes  # odd, to use every cache set
        packed = unit.workspace(_round_up(len(outer.offsets), lanes) * width * dtype.itemsize)
        tables = f.table(outer.offsets), f.table(inner.offsets)
        f.call(packer(step.left, outer, inner), left, *tables, *sizes, packed, i64(width))
        left = packed
        left_m, left_k = _Side.even(rows, width if by_rows else 1), _Side.even(depth, 1 if by_rows else width)

    right, total = start_of(unit, step.right), start_of(unit, step.total)
    stored = step.right.buffer.dtype
    is_ready = stored is dtype and not step.mode and right_k.step <= 2 * panel
    in_place = (
        known_factor(counts[1]) % panel == 0
        and right_n.is_contiguous(panel)
        and (is_ready or rows <= _WORTH_PACKING_ROWS)
    )
    with f.loop(n, panel) as column:
        remaining = f.binary("sub", n, column)
        if in_place:
            first = f.item(f.table(right_n.offsets), column)
            source, steps = f.offset(right, memory_type(stored), first), right_k
        else:
            source = unit.workspace(_round_up(depth, lanes) * panel * dtype.itemsize)
            steps = _Side.even(depth, panel)
            tables = f.table(right_k.offsets), f.offset(f.table(right_n.offsets), "i64", column)
            f.call(packer(step.right, right_k, right_n), right, *tables, k, remaining, source, i64(panel))
        f.call(
            f"gemm.{step.mode or stored if in_place else dtype}.{dtype}.{height}.{vectors}",
            *(left, f.table(left_m.offsets), f.table(left_k.offsets), source, f.table(steps.offsets)),
            *(f.offset(total, element, column), f.table(total_m.offsets), m, remaining, k, resume),
        )
