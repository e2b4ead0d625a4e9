"""What instructions touch, and the pieces that every check is built from."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, Expr, arg, lane, minimum, terms, weighted_sum
from xpujax.runtime.ir.isa import Buffer, Extents, Instruction, Tile
from xpujax.runtime.sanitize.reports import Explain

_MOST_SPLITS = 8  # of a bound into the cases of a `min` or a `max`


class Inputs:
    """The input tiles of an instruction that is being written."""

    def __init__(self, tiles: Iterable[Tile] = ()) -> None:
        self.tiles = tuple(tiles)

    def __call__(self, tile: Tile) -> Expr:
        self.tiles += (tile,) * (tile not in self.tiles)
        return arg(self.tiles.index(tile), tile.buffer.dtype)


@dataclass(frozen=True)
class Access:
    tile: Tile
    shape: Extents
    writes: bool
    origin: int
    when: Expr = TRUE  # a total is read only if it is resumed
    is_atomic: bool = False

    @property
    def buffer(self) -> Buffer:
        return self.tile.buffer

    @property
    def verb(self) -> str:
        return "write" if self.writes else "read"

    @property
    def moving(self) -> list[tuple[int, Expr]]:
        """The stride and the extent of each dimension that reaches other elements."""
        return [(s, n) for s, n in zip(self.tile.strides, self.shape, strict=True) if s and n.hi > 1]

    @property
    def distinct(self) -> Extents:
        """The shape without the repeats of a broadcast."""
        along = self.tile.index.strides if self.tile.index else self.tile.strides
        steps = zip(self.shape, self.tile.strides, along, strict=True)
        return tuple(n if stride or other else minimum(n, 1) for n, stride, other in steps)

    def reach(self, sign: int) -> Expr:
        """How far the tile goes from its offset, up or down, given that it is not empty."""
        return weighted_sum((_if_filled(n) - 1, stride) for stride, n in self.moving if stride * sign > 0)

    def position(self, inputs: Inputs) -> Expr:
        """The index of the current element in the buffer."""
        lanes = (lane(d, n.hi) for d, n in enumerate(self.shape))
        start = self.tile.offset + (inputs(self.tile.index) if self.tile.index else ZERO)
        return start + weighted_sum(zip(lanes, self.tile.strides, strict=True))

    def happens(self, inputs: Inputs) -> Expr:
        skips = self.tile.index and self.tile.may_skip
        return self.when & (inputs(self.tile.index).ne(isa.SKIP) if self.tile.index and skips else TRUE)

    def over(self, buffer: Buffer, start: Expr = ZERO) -> Tile:
        """The same elements of a shadow that begins at `start` in `buffer`."""
        tile = self.tile
        return Tile(buffer, start + tile.offset, tile.strides, tile.index, tile.may_skip)


def _if_filled(extent: Expr) -> Expr:
    return extent.args[0] if extent.op == "max" and extent.args[1] is ZERO else extent


def highest(index: Expr, splits: int = _MOST_SPLITS) -> int:
    """A tighter `hi`, which sees that `start + min(size, n - start)` is at most `n`."""
    for atom, weight in terms(index)[0].items():
        if splits and atom.op == ("min" if weight > 0 else "max"):
            return min(index.hi, *(highest(index + (x - atom) * weight, splits - 1) for x in atom.args))
    return index.hi


def accesses(step: Instruction) -> list[Access]:
    """The step's operands over all of its extents, in the order of use: index tiles, reads, then writes."""
    shape = step.extents
    tiles = [(_broadcast(operand, len(shape)), operand) for operand in step.operands]
    is_atomic = isinstance(step, isa.Dma) and step.is_atomic

    def access(tile: Tile, writes: bool, when: Expr = TRUE) -> Access:
        return Access(tile, shape, writes, tile.origin or step.origin, when, is_atomic)

    return [
        *(access(tile.index, writes=False) for tile, _ in tiles if tile.index),
        *(access(tile, writes=False, when=x.read_if) for tile, x in tiles if x.read_if is not FALSE),
        *(access(tile, writes=True) for tile, x in tiles if x.is_written),
    ]


def _broadcast(operand: isa.Operand, rank: int) -> Tile:
    def spread(own: Sequence[int]) -> tuple[int, ...]:
        strides = dict(zip(operand.along, own, strict=True))
        return tuple([strides.get(d, 0) for d in range(rank)])

    tile = operand.tile
    limits = tuple([limit._replace(steps=spread(limit.steps)) for limit in tile.limits])
    return dataclasses.replace(tile, strides=spread(tile.strides), limits=limits)


def all_accesses(block: isa.Block) -> Iterator[Access]:
    return (access for step in isa.walk(block) for access in accesses(step))


def controls(step: Instruction) -> list[Expr]:
    """The expressions that decide what the step touches, or whether it runs."""
    touching = (x for operand in step.operands for x in (operand.tile.offset, operand.read_if))
    indexing = (operand.tile.index.offset for operand in step.operands if operand.tile.index)
    tags = [step.tag] if isinstance(step, isa.Dma | isa.Fence) and step.tag is not None else []
    addresses = step.computed if isinstance(step, isa.Message) else ()
    return [*step.controls, *step.extents, *indexing, *touching, *tags, *addresses]


class Checks:
    """Writes a kernel's checks, and keeps what each one means."""

    def __init__(self) -> None:
        self.faults: list[Explain | object] = []

    def signal(
        self,
        explain: Explain,
        condition: Expr,
        values: Sequence[Expr] = (),
        shape: Extents = (),
        inputs: Inputs | None = None,
        held: int = 0,
    ) -> list[Instruction]:
        if condition is FALSE:
            return []
        self.faults.append(explain)
        tiles = inputs.tiles if inputs else ()
        return [isa.Signal(-len(self.faults), tuple(values), condition, True, shape, tiles, held)]

    def request(self, meaning: object, values: Sequence[Expr]) -> Instruction:
        self.faults.append(meaning)
        return isa.Signal(-len(self.faults), tuple(x.to(INDEX) for x in values), suspends=True)


def fill(buffer: Buffer, value: Expr) -> Instruction:
    """Shared memory is filled by one core: the first to run."""
    step = isa.Map(whole(buffer), (), (Tile(buffer, ZERO, (1,)),), (value,))
    return step if buffer.space is isa.Space.LOCAL else on_first_core(step)


def whole(buffer: Buffer) -> Extents:
    return (ZERO + buffer.size,)


def on_first_core(*steps: Instruction) -> Instruction:
    return isa.If(isa.core_id(2).eq(0), steps)
