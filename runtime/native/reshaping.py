"""Gives tile instructions the shapes that suit the host: it merges, reorders and unrolls their dimensions.

The chip's vectors take any stride at one price. The host's are quick only along long, contiguous rows.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import FALSE, ONE, Expr, arg, const, lane, postorder, select
from xpujax.runtime.ir.isa import Block, Instruction, Tile
from xpujax.runtime.ir.walk import call, find, substitute, substitute_all
from xpujax.runtime.native.tiles import has_distinct_elements, transposed_dimension
from xpujax.runtime.native.widths import LONGEST_BODY, SHORT_STRIDE, vector_dimension

_LANES = 8
_LONG_ROW = 128  # elements, beside which starting a row costs nothing
_ROW_COST = 6  # of starting a row, in vector operations
_FEW_TERMS = 4
_WORTHWHILE = 1.15  # the gain below which a layout is left alone

Tiled: TypeAlias = isa.Dma | isa.Map | isa.Reduce


def reshape(block: Block) -> Block:
    return tuple(map(_reshaped, block))


def _reshaped(step: Instruction) -> Instruction:
    if isinstance(step, Tiled) and is_order_free(step):
        return _along_best_dimension(_unrolled(step, _folded(step)) if _is_short_fold(step) else step)
    return isa.map_blocks(step, reshape)


class _Layout(NamedTuple):
    vector: int  # the dimension that the host's vectors run along
    joined: tuple[int, ...] = ()  # the dimensions that continue it in memory, and are merged into it
    unrolled: tuple[int, ...] = ()


def is_order_free(step: Tiled) -> bool:
    """Whether no position reads or writes an element that another one writes."""
    if isinstance(step, isa.Scan) or (isinstance(step, isa.Dma) and transposed_dimension(step) is not None):
        return False
    shape = tuple(ONE if d in _folded(step) else extent for d, extent in enumerate(step.shape))
    return all(
        has_distinct_elements(tile, shape)
        and all(
            _elements(x) == _elements(tile) for x in step.reads if x.buffer.storage == tile.buffer.storage
        )
        for tile in step.writes
    )


def _elements(tile: Tile) -> tuple[object, ...]:
    return tile.offset, tile.strides, tile.index, tile.buffer.dtype.itemsize


def _moving(step: Tiled) -> list[int]:
    return [d for d, extent in enumerate(step.shape) if extent.hi > 1]


def _folded(step: Tiled) -> list[int]:
    return [d for d in _moving(step) if d in step.dimensions] if isinstance(step, isa.Reduce) else []


def _is_short_fold(step: Tiled) -> bool:
    """Whether it has so few terms, one after another, that the loop over them costs as much as they do."""
    folded = _folded(step)
    if (
        not folded
        or vector_dimension(step.shape) in folded
        or not all(step.shape[d].is_const for d in folded)
    ):
        return False
    terms = math.prod(step.shape[d].hi for d in folded)
    return terms <= _FEW_TERMS and terms * len(postorder(step.computed)) <= LONGEST_BODY // 4


def _along_best_dimension(step: Tiled) -> Tiled:
    moving, folded = _moving(step), _folded(step)
    if len(moving) < 2:
        return step
    last = moving[-1]
    if step.shape[last].hi >= _LONG_ROW and all(tile.strides[last] in (0, 1) for tile in step.tiles):
        return step
    plain = _Layout(last)
    operations = sum(bool(x.args) for x in postorder(step.computed)) + 1
    layouts = []
    for vector in (d for d in moving if d not in folded):
        unrolled = folded if last in folded else _interleaved(step, vector)
        if not all(step.shape[d].is_const for d in unrolled):
            continue
        if math.prod(step.shape[d].hi for d in unrolled) * (operations + len(step.tiles)) <= LONGEST_BODY:
            layouts.append(_Layout(vector, _joined(step, vector, folded), tuple(unrolled)))
    best = min(layouts, key=lambda layout: _cost(step, layout, operations), default=None)
    if best is None or _cost(step, best, operations) * _WORTHWHILE > _cost(step, plain, operations):
        return step if _loop_order(step, last)[-len(moving) :] == moving else _laid_along(step, plain)
    return _laid_along(_unrolled(step, best.unrolled) if best.unrolled else step, best)


def _interleaved(step: Tiled, vector: int) -> list[int]:
    """A short dimension that fills the gaps which vectors along `vector` leave in every output."""
    return [
        d
        for d in ([] if isinstance(step, isa.Reduce) else _moving(step))
        if step.shape[d].hi <= SHORT_STRIDE
        and all((x.strides[d], x.strides[vector]) == (1, step.shape[d].hi) for x in step.writes)
    ]


def _joined(step: Tiled, vector: int, folded: Sequence[int]) -> tuple[int, ...]:
    numbered = {x.dimension for x in find(step.computed, "lane")}
    others = [d for d in _moving(step) if d != vector and d not in numbered and d not in folded]
    joined, last = [], vector
    while vector not in numbered and step.shape[last].is_const:
        length = step.shape[last].hi
        following = [d for d in others if all(x.strides[d] == x.strides[last] * length for x in step.tiles)]
        if not following:
            break
        others.remove(last := following[0])
        joined.append(last)
    return tuple(joined)


def _cost(step: Tiled, layout: _Layout, operations: int) -> float:
    """The host's vector operations per element, roughly."""
    vector, folded = layout.vector, _folded(step)
    length = math.prod(step.shape[d].hi for d in (vector, *layout.joined))
    terms = math.prod(step.shape[d].hi for d in folded)
    vectors, row = -(-length // _LANES), float(_ROW_COST)
    if isinstance(step, isa.Reduce) and vector in folded:
        vectors = -(-length // step.lanes) * -(-step.lanes // _LANES)
        row += 2 * step.lanes.bit_length() * len(postorder(step.combine)) * length / terms

    def access(tile: Tile, is_store: bool) -> float:
        stride = abs(tile.strides[vector])
        if stride > SHORT_STRIDE or (tile.index and (stride > 1 or tile.index.strides[vector])):
            return (3.0 if is_store else 2.0) * _LANES
        if tile.strides[vector] in (0, 1):
            return 1.0
        return (3.0 if layout.unrolled else 6.0 * stride) if is_store else 1.5 * stride

    each = sum(access(x, False) for x in step.reads) + sum(access(x, True) for x in step.writes) / terms
    return (vectors * (operations + each) + row) / length


def _loop_order(step: Tiled, vector: int) -> list[int]:
    """Outermost first: by falling stride in global memory, except that a reduction's keep their order."""
    far = [tile for tile in step.tiles if tile.buffer.space is isa.Space.GLOBAL]
    moving, is_fold = _moving(step), isinstance(step, isa.Reduce)

    def depth(d: int) -> tuple[bool, bool, int]:
        return d in moving, d == vector, 0 if is_fold else -sum(abs(tile.strides[d]) for tile in far)

    return sorted(range(len(step.shape)), key=depth)


def _laid_along(step: Tiled, layout: _Layout) -> Tiled:
    shape = list(step.shape)
    for d in layout.joined:
        shape[layout.vector], shape[d] = shape[d] * shape[layout.vector].hi, ONE
    order = _loop_order(step, layout.vector)
    lanes = {x: lane(order.index(x.dimension), x.hi + 1) for x in find(step.computed, "lane")}
    (turned,) = isa.with_parts(
        (step,),
        {
            Tile: lambda x: dataclasses.replace(x, strides=tuple(x.strides[d] for d in order)),
            Expr: lambda x: substitute(x, lanes) if lanes else x,
        },
    )
    assert isinstance(turned, Tiled)
    if isinstance(turned, isa.Reduce):
        turned = dataclasses.replace(turned, dimensions=tuple(map(order.index, turned.dimensions)))
    return dataclasses.replace(turned, shape=tuple(shape[d] for d in order))


class _Unroller:
    """Builds the inputs and values of a `Map` in which `dimensions` of an instruction are unrolled."""

    def __init__(self, inputs: Sequence[Tile], dimensions: Sequence[int]) -> None:
        self.originals, self.dimensions = inputs, dimensions
        self.inputs: dict[Tile, int] = {}

    def tile(self, tile: Tile, position: Sequence[int]) -> Tile:
        offset = tile.offset + sum(
            tile.strides[d] * p for d, p in zip(self.dimensions, position, strict=True)
        )
        return dataclasses.replace(tile, offset=offset, index=tile.index and self.tile(tile.index, position))

    def read(self, tile: Tile) -> Expr:
        return arg(self.inputs.setdefault(tile, len(self.inputs)), tile.buffer.dtype)

    def values(self, exprs: Sequence[Expr], position: Sequence[int]) -> tuple[Expr, ...]:
        at = dict(zip(self.dimensions, position, strict=True))
        known = {x: const(at[x.dimension]) for x in find(exprs, "lane") if x.dimension in at}
        exprs = substitute_all(exprs, known)
        reads = {x: self.read(self.tile(self.originals[x.position], position)) for x in find(exprs, "arg")}
        return substitute_all(exprs, reads)


def _unrolled(step: Tiled, dimensions: Sequence[int]) -> isa.Map:
    if isinstance(step, isa.Dma):
        step = isa.Map(step.shape, (step.source,), (step.target,), (arg(0, step.source.buffer.dtype),))
    unroller = _Unroller(step.inputs, dimensions)
    positions = list(itertools.product(*(range(step.shape[d].hi) for d in dimensions)))
    if isinstance(step, isa.Reduce):
        outputs, values = step.totals, _totals(step, unroller, positions)
    else:
        outputs = tuple(unroller.tile(tile, position) for tile in step.outputs for position in positions)
        by_output = zip(*(unroller.values(step.values, position) for position in positions), strict=True)
        values = tuple(itertools.chain.from_iterable(by_output))
    shape = tuple(ONE if d in dimensions else extent for d, extent in enumerate(step.shape))
    return isa.Map(shape, tuple(unroller.inputs), outputs, values)


def _totals(step: isa.Reduce, unroller: _Unroller, positions: Sequence[Sequence[int]]) -> tuple[Expr, ...]:
    """An unrolled reduction's results, summed in the order that `isa.Reduce` specifies."""
    lanes = step.lanes if vector_dimension(step.shape) == unroller.dimensions[-1] else 1
    init = unroller.values(step.init, positions[0])
    partials = [init] * lanes
    if step.resume is not FALSE:
        partials[0] = tuple(
            select(step.resume, unroller.read(t), x) for t, x in zip(step.totals, init, strict=True)
        )
    for position in positions:
        at = position[-1] % lanes
        partials[at] = call(step.combine, [*partials[at], *unroller.values(step.values, position)])
    while (half := len(partials) // 2) > 0:
        partials = [call(step.combine, [*partials[k], *partials[k + half]]) for k in range(half)]
    return partials[0]
