"""What one run of an instruction amounts to. Sizes are arrays, with one entry for each box."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX, Array
from xpujax.runtime.ir.expr import Expr, is_costly, postorder
from xpujax.runtime.ir.isa import Space, Tile
from xpujax.runtime.machine.chip import Chip


class Work(enum.Enum):
    TRANSFERS = enum.auto()
    BARRIERS = enum.auto()
    SIGNALS = enum.auto()  # to another chip
    VECTOR_OPS = enum.auto()  # operations on elements
    VECTOR_FLOPS = enum.auto()  # those of them on floats
    VECTOR_CYCLES = enum.auto()
    SCALAR_CYCLES = enum.auto()

    __hash__ = object.__hash__  # an enum's own runs in Python


@dataclass(frozen=True)
class Bytes:
    """Moved to or from a memory, or the kernel's parameter at that position."""

    place: Space | int


@dataclass(frozen=True)
class Bursts:
    """A parameter's bytes, with each contiguous run rounded up to a whole vector."""

    position: int


@dataclass(frozen=True)
class Flops:
    """Matrix work, in which a multiply and an add count as two."""

    operand_type: str


@dataclass(frozen=True)
class PaddedFlops:
    """Matrix work on tiles that are padded to the unit's edge."""

    operand_type: str


@dataclass(frozen=True)
class Sent:
    """Bytes that go to other chips, or else the copies that take them. A `batch` is started together."""

    pairs: tuple[tuple[int, int], ...]  # of chips: each source, and its target
    batch: int
    counts_bytes: bool


Measure: TypeAlias = Work | Bytes | Bursts | Flops | PaddedFlops | Sent
Amounts: TypeAlias = dict[Measure, Any]


class Tariff:
    """Gives the amounts of one kernel's instructions on one chip."""

    def __init__(self, kernel: isa.Kernel, chip: Chip) -> None:
        self.chip = chip
        self.positions = {param.name: position for position, param in enumerate(kernel.params)}

    def scalar(self, step: isa.Load | isa.Store | isa.Assign) -> Amounts:
        cycles = sum(_cycles(expr, self.chip) for expr in postorder(step.computed) if expr.args)
        return {Work.SCALAR_CYCLES: max(cycles, 1), **self._traffic(step.tiles, ())}

    def transfer(self, step: isa.Dma | isa.Send, sizes: Sequence[Array]) -> Amounts:
        amounts = self._traffic(step.tiles, sizes)
        amounts[Work.TRANSFERS] = 1
        for tile in (step.source, step.target):
            if tile.buffer.space is Space.GLOBAL:
                run = run_length(_unindexed_strides(tile, sizes))
                elements = amounts[Bytes(self._place(tile))] / _element_bytes(tile.buffer)
                bursts = burst_bytes(elements, np.maximum(run, 1), tile.buffer, self.chip)
                amounts[Bursts(self.positions[tile.buffer.name])] = bursts
        return amounts

    def vector(self, step: isa.Map | isa.Reduce, sizes: Sequence[Array]) -> Amounts:
        mapped, combined = _operations(step)
        on_floats = [x for x in mapped + combined if x.dtype.is_float and x.op not in ("convert", "select")]
        elements = math.prod(sizes)
        # Vectors lie along the last dimension that has more than one element.
        along = max((d for d, extent in enumerate(step.shape) if extent.hi > 1), default=None)
        row_length = 1 if along is None else sizes[along]
        cycles = row_cycles(vector_cycles(_timed(step, mapped, combined), self.chip), row_length)
        if isinstance(step, isa.Reduce):
            cycles += sum(self._combining_cycles(step, x, row_length, along) for x in combined)
        return {
            **self._traffic(step.inputs + step.writes, sizes),
            Work.VECTOR_OPS: elements * len(mapped + combined),
            Work.VECTOR_FLOPS: elements * len(on_floats),
            Work.VECTOR_CYCLES: elements / np.maximum(row_length, 1) * cycles,
        }

    def product(self, step: isa.Mma, sizes: Sequence[Array]) -> Amounts:
        rest = iter(sizes)
        m, n, k = (math.prod(itertools.islice(rest, len(side))) for side in (step.m, step.n, step.k))
        types = [step.mode] if step.mode else [tile.buffer.dtype.name for tile in (step.left, step.right)]
        slowest = min(map(rated_as, types), key=self.chip.matrix_rate)
        edge = self.chip.matrix_edge
        return {
            Flops(slowest): 2 * m * n * k,
            PaddedFlops(slowest): 2 * _rounded_up(m, edge) * _rounded_up(n, edge) * k,
        }

    def _combining_cycles(self, step: isa.Reduce, operation: Expr, row_length: Any, along: int | None) -> Any:
        """What one operation of a combiner takes for a row."""
        lanes, cycles = _lanes(operation, self.chip), _cycles(operation, self.chip)
        if along not in step.dimensions:
            return -(-row_length // lanes) * cycles
        # Along the vector, only the partial totals work side by side, and they are halved at the end.
        vectors, halvings = -(-row_length // min(lanes, step.lanes)), step.lanes.bit_length() - 1
        doublings = halvings if isinstance(step, isa.Scan) else 0
        return vectors * cycles * (1 + doublings) + halvings

    def _place(self, tile: Tile) -> Space | int:
        return self.positions[tile.buffer.name] if tile.buffer.space is Space.GLOBAL else tile.buffer.space

    def _traffic(self, tiles: Iterable[Tile], sizes: Sequence[Array]) -> Amounts:
        """An element that is broadcast moves once."""
        amounts: Amounts = collections.defaultdict(int)
        for tile in tiles:
            elements = math.prod([size for d, size in enumerate(sizes) if _moves(tile, d)])
            amounts[Bytes(self._place(tile))] += elements * _element_bytes(tile.buffer)
        return amounts


def cycles_by_lanes(step: isa.Map | isa.Reduce, chip: Chip) -> tuple[dict[int, float], dict[int, float]]:
    """The cycles for one vector, by the lanes that it has: those of the values, and those of the combiner."""
    mapped, combined = _operations(step)
    return vector_cycles(_timed(step, mapped, combined), chip), vector_cycles(combined, chip)


def row_cycles(by_lanes: Mapping[int, float], length: Any) -> Any:
    """A row is padded to whole vectors."""
    return sum(np.ceil(length / lanes) * cycles for lanes, cycles in by_lanes.items())


def run_length(dimensions: Iterable[tuple[int, Any]]) -> Any:
    """The elements in each contiguous run of a transfer, from each dimension's stride and size, by stride."""
    run: Any = 1
    for stride, size in dimensions:
        run = run + (stride <= run) * stride * (size - 1)
    return run


def burst_bytes(elements: Any, run: Any, far: isa.Buffer, chip: Chip) -> Any:
    """What global memory delivers for these elements: whole vectors for each contiguous `run` of them."""
    vector_bytes = chip.vector_bits // 8
    return elements / run * np.ceil(run * (_element_bytes(far) / vector_bytes)) * vector_bytes


def _operations(step: isa.Map | isa.Reduce) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    combine = step.combine if isinstance(step, isa.Reduce) else ()
    return _varying_operations(step.values), _varying_operations(combine)


def _timed(step: isa.Map | isa.Reduce, mapped: Sequence[Expr], combined: Sequence[Expr]) -> Sequence[Expr]:
    """With no operation at all, the copy itself takes a cycle for each vector."""
    return mapped if mapped or combined else step.values[:1]


def rated_as(operand_type: str) -> str:
    """The name of its matrix rate."""
    return "i16" if operand_type == "int16" else operand_type


def vector_cycles(operations: Iterable[Expr], chip: Chip) -> dict[int, float]:
    """For one vector, by the lanes that it has."""
    cycles: dict[int, float] = collections.defaultdict(int)
    for operation in operations:
        cycles[_lanes(operation, chip)] += _cycles(operation, chip)
    return cycles


def _cycles(operation: Expr, chip: Chip) -> float:
    return chip.cycles_of(operation.op, is_costly(operation))


def _lanes(operation: Expr, chip: Chip) -> int:
    """An operation fills a vector with its widest type."""
    dtypes = (x.dtype for x in (operation, *operation.args))
    return chip.vector_bits // max(chip.index_bits if x is INDEX else 8 * x.itemsize for x in dtypes)


def _element_bytes(buffer: isa.Buffer) -> float:
    """Types narrower than a byte are packed only in a kernel's parameters."""
    return buffer.dtype.itemsize / (buffer.dtype.packing if buffer.space is Space.GLOBAL else 1)


@functools.lru_cache(1024)
def _varying_operations(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The operations that differ from element to element. The rest is scalar work, done once."""
    varying: dict[Expr, None] = {}
    for expr in postorder(roots):
        if expr.op in ("arg", "lane") or any(x in varying for x in expr.args):
            varying[expr] = None
    return tuple([expr for expr in varying if expr.args and expr.op != "bitcast"])


def _rounded_up(amount: Any, multiple: int) -> Any:
    return -(-amount // multiple) * multiple


def _moves(tile: Tile, dimension: int) -> bool:
    return bool(tile.strides[dimension] or (tile.index and tile.index.strides[dimension]))


def _unindexed_strides(tile: Tile, sizes: Sequence[Array]) -> list[tuple[int, Array]]:
    """The stride and the size of each dimension that moves without the index tile, by rising stride."""
    moving = sorted((abs(stride), d) for d, stride in enumerate(tile.strides) if stride)
    return [(stride, sizes[d]) for stride, d in moving if not (tile.index and tile.index.strides[d])]
