"""Moves an operand's blocks between its array and the unit's buffer, as the grid goes by."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xpujax.lowering.ir.effects import RefMemory
from xpujax.lowering.ir.graph import Graph
from xpujax.pallas.body import Body
from xpujax.pallas.scalars import index_of
from xpujax.pallas.unit import Unit
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import I32, Shape
from xpujax.runtime.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Expr,
    clamp,
    maximum,
    minimum,
    select,
    terms,
    weighted_sum,
)
from xpujax.runtime.ir.isa import Buffer, Tile, dense_strides
from xpujax.runtime.ir.source import Source

_NEVER_FETCHED = "  A TPU fetches no output's block, aliased or not. Read the input, and write it all."


class BlockAxis(NamedTuple):
    """How a block spec cuts one axis. Index `i` starts at `i * step - before`."""

    size: int
    step: int
    before: int = 0
    after: int = 0


@dataclass(frozen=True)
class CallOperand:
    """An input or an output of the call. One that is left in global memory has no index map."""

    memory: RefMemory
    shape: Shape  # of the whole array
    cuts: tuple[BlockAxis, ...]
    index_map: Graph | None
    source: Source
    is_output: bool = False
    copies: int | None = None  # if `pl.Buffered` says
    keeps_to_tpu_rules: bool = False


class Axis(NamedTuple):
    """One axis of the grid, as the kernel walks it."""

    number: int
    counter: Expr
    size: Expr


def arguments(grid: Sequence[Axis], unit: Unit) -> list[Expr]:
    """Those of a call's graphs."""
    return [
        x.to(I32) for x in (*(axis.counter for axis in grid), *(axis.size for axis in grid), unit.chip_id)
    ]


class BlockPipeline:
    """It changes at most once for each trip of the innermost of `loops`, and outlasts those inside them.

    The axes of `grid` that have not begun by then stand at 0. Along `lasts`, the innermost that have, it is
    kept while its index stays the same; `is_first` marks the steps that begin a unit's share of those.
    """

    def __init__(
        self,
        body: Body,
        operand: CallOperand,
        array: Buffer,
        grid: Sequence[Axis],
        loops: Sequence[Axis],
        *,
        lasts: Sequence[Axis],
        is_first: Expr,
        has_contents: bool,
        is_volatile: bool,
        is_wanted: bool,
        writer: Source,
    ) -> None:
        self.body, self.unit, self.operand, self.array = body, body.unit, operand, array
        self.grid, self.loops, self.writer = grid, loops, writer
        self.has_contents, self.is_volatile, self.is_wanted = has_contents, is_volatile, is_wanted
        self.lasts, self.is_first = lasts, is_first
        self.buffer = self.unit.home(operand.memory)
        self.indices: list[Expr] = []

    def enter(self) -> None:
        unit = self.unit
        with unit.at(self.operand.source):
            self.indices = self._indices({})
            self._check()
            with unit.when(self._differs_from_neighbour(-1)):
                shape, near, far = self._transfer()
                is_fetched = self.has_contents or self._is_revisited()
                if not is_fetched or any(
                    n.lo < cut.size for n, cut in zip(shape, self.operand.cuts, strict=True)
                ):
                    unit.emit(isa.Discard(self.buffer))
                is_on_tpu, is_output = self.operand.keeps_to_tpu_rules, self.operand.is_output
                if is_fetched:
                    role = isa.Pipelined.FETCH if is_on_tpu and not is_output else None
                    gaps = not self.has_contents
                    unit.emit(isa.Dma(shape, near, far, wait=True, keeps_gaps=gaps, pipelined=role))
                if is_on_tpu and is_output and self.has_contents:
                    unit.emit(isa.Discard(self.buffer, _NEVER_FETCHED))

    def leave(self) -> None:
        if self.operand.is_output and (self.is_wanted or self.has_contents or self._is_revisited()):
            with self.unit.at(self.writer), self.unit.when(self._differs_from_neighbour(1)):
                shape, near, far = self._transfer()
                role = isa.Pipelined.OVERWRITE if self.has_contents else isa.Pipelined.WRITE_BACK
                is_on_tpu = self.operand.keeps_to_tpu_rules
                gaps, pipelined = is_on_tpu or not self.has_contents, role if is_on_tpu else None
                self.unit.emit(isa.Dma(shape, far, near, wait=True, keeps_gaps=gaps, pipelined=pipelined))

    def _indices(self, moved: Mapping[int, Expr]) -> list[Expr]:
        """At the step where some axes have `moved` to other positions."""
        assert self.operand.index_map
        grid = [axis._replace(counter=moved.get(axis.number, axis.counter)) for axis in self.grid]
        return [index_of(x) for x in self.body.scalars(self.operand.index_map, arguments(grid, self.unit))]

    def _counts(self) -> list[int]:
        """How many indices each axis has. An empty one has an empty block."""
        pairs = zip(self.operand.cuts, self.operand.shape, strict=True)
        return [max(-(-(cut.before + extent + cut.after) // cut.step), 1) for cut, extent in pairs]

    def _check(self) -> None:
        operand, counts = self.operand, self._counts()

        def explain(*values: int) -> str:
            block = [cut.size for cut in operand.cuts]
            return (
                f"block index {list(values[: len(counts)])} of {operand.memory.name} is out of range "
                f"at grid step {list(values[len(counts) :])}\n"
                f"  {list(operand.shape)} in blocks of {block} has indices below {counts}"
            )

        for index, count in zip(self.indices, counts, strict=True):
            self.unit.stays_below(index, count)
        outside = ((index < 0) | (index >= n) for index, n in zip(self.indices, counts, strict=True))
        step = [axis.counter for axis in self.grid]
        self.unit.fail_if(functools.reduce(operator.or_, outside, FALSE), explain, [*self.indices, *step])

    def _moves_with(self, axis: Axis) -> bool:
        """Whether some index is a multiple of this axis's counter, plus a constant."""
        return any(list(terms(index)[0]) == [axis.counter] for index in self.indices)

    def _is_revisited(self) -> bool:
        return self.is_volatile or not all(self._moves_with(x) for x in self.loops if not x.counter.is_const)

    def _differs_from_neighbour(self, direction: int) -> Expr:
        """Whether the step before, or the one after, is known to work on another block or is not there."""
        axes = list(itertools.takewhile(lambda axis: not self._moves_with(axis), reversed(self.lasts)))
        if not axes or self.is_volatile:
            return TRUE
        moved, carries = {}, TRUE
        for number, counter, size in axes:
            last = maximum(size - 1, 0)
            is_at_edge = counter.eq(ZERO if direction < 0 else last)
            following = maximum(counter - 1, 0) if direction < 0 else minimum(counter + 1, last)
            if number != axes[-1].number:  # where the outermost wraps, the answer is yes anyway
                following = select(is_at_edge, last if direction < 0 else ZERO, following)
            moved[number], carries = select(carries, following, counter), carries & is_at_edge
        changes = (ours.ne(theirs) for ours, theirs in zip(self.indices, self._indices(moved), strict=True))
        return functools.reduce(operator.or_, changes, carries | self.is_first)

    def _transfer(self) -> tuple[isa.Extents, Tile, Tile]:
        """The part of the block that lies in the array, with its tile in the buffer and in the array."""
        operand, shape, skipped, starts = self.operand, [], [], []
        for cut, index, count, extent in zip(
            operand.cuts, self.indices, self._counts(), operand.shape, strict=True
        ):
            start = clamp(index, 0, count - 1) * cut.step - cut.before
            skipped.append(maximum(-start, 0))
            starts.append(maximum(start, 0))
            shape.append(maximum(minimum(cut.size - skipped[-1], extent - starts[-1]), 0))
        near, far = dense_strides([cut.size for cut in operand.cuts]), dense_strides(operand.shape)
        return (
            tuple(shape),
            Tile(self.buffer, weighted_sum(zip(skipped, near, strict=True)), near),
            Tile(self.array, weighted_sum(zip(starts, far, strict=True)), far),
        )
