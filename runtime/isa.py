"""The instruction set: what the compiler and hand-written kernels both emit.

A kernel is the program of one core, or of one matrix unit. Offsets, strides and sizes count elements.
In a tile instruction's expressions, `arg(k)` is the current element of `inputs[k]` and `lane(d)` is
its position along dimension `d`. Any expression may read registers and loop counters (`var`).
An instruction whose shape is empty does nothing.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xpujax.runtime.dtypes import INDEX, DType
from xpujax.runtime.expr import FALSE, TRUE, ZERO, Expr, const, counter

# In an index tile, marks an element that the transfer leaves out; a gather reads it as zero.
SKIP = const(INDEX.limits[0])


class Space(enum.Enum):
    GLOBAL = "global"  # a kernel's parameter; the memory plan puts it in global memory or in L3
    SHARED = "shared"  # one for each cluster
    LOCAL = "local"  # one for each core, or a matrix unit's own buffer


class Engine(enum.Enum):
    CLUSTER = "cluster"
    MATRIX = "matrix"


@dataclass(frozen=True, slots=True)
class Buffer:
    name: str
    space: Space
    dtype: DType
    size: int
    reuses: str | None = None  # the buffer, dead by then, whose storage this one takes
    origin: int = field(default=0, repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Tile:
    """A strided view of a buffer; the instruction gives the shape. A stride of 0 broadcasts.

    With `index`, a tile of `index` values in local memory, each element lies that much further on.
    Only a DMA takes such a tile, to gather or scatter.
    """

    buffer: Buffer
    offset: Expr = ZERO
    strides: tuple[int, ...] = ()
    index: Tile | None = None
    may_skip: bool = False  # whether `index` can hold SKIP


Extents = tuple[Expr, ...]  # a tile's shape, clipped at the boundary at run time; `.hi` is the most
Block = tuple["Instruction", ...]


@dataclass(frozen=True, slots=True)
class Instruction:
    # The instruction's entry in its launch's table of sources. It takes no part in a kernel's identity.
    origin: int = field(default=0, kw_only=True, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Dma(Instruction):
    """Copies between memories. Unless it waits, the copy is complete only after the next fence."""

    shape: Extents
    target: Tile
    source: Tile
    wait: bool = False


@dataclass(frozen=True, slots=True)
class Fence(Instruction):
    """Waits for this core's transfers."""


@dataclass(frozen=True, slots=True)
class Barrier(Instruction):
    """Meets the cluster's other cores."""


@dataclass(frozen=True, slots=True)
class Map(Instruction):
    """`outputs[k] = values[k]` at every position. An element's inputs are read before any is written."""

    shape: Extents
    inputs: tuple[Tile, ...]
    outputs: tuple[Tile, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Reduce(Instruction):
    """Folds `values` into `totals` along `dimensions`, where the totals have stride 0.

    `combine` takes the totals, then the new values, as its `arg`s. Totals start from `init` unless
    `resume` holds. Elements are folded in row-major order. With several `lanes`, the last dimension
    is dealt out to that many partial totals, which start from `init` and are folded by halves at the end.
    """

    shape: Extents
    inputs: tuple[Tile, ...]
    totals: tuple[Tile, ...]
    values: tuple[Expr, ...]
    combine: tuple[Expr, ...]
    init: tuple[Expr, ...]
    dimensions: tuple[int, ...]
    resume: Expr = FALSE
    lanes: int = 1


@dataclass(frozen=True, slots=True)
class Scan(Reduce):
    """A reduction along one dimension that also writes each running total to `outputs`.

    With several `lanes`, each run of that many values is scanned by doubling, then added to the total.
    """

    outputs: tuple[Tile, ...] = ()


@dataclass(frozen=True, slots=True)
class Mma(Instruction):
    """`total[m, n] = left[m, k] @ right[k, n]`, added to what is there if `resume` holds.

    Products are added in the order of `k`, fused, in the type of `total`. Each of `m`, `n` and `k` may
    be several dimensions, of which only the first that is longer than 1 may be clipped. `total` is
    dense along `n`, and is a float or an integer of 32 or 64 bits.
    """

    m: Extents
    n: Extents
    k: Extents
    total: Tile
    left: Tile
    right: Tile
    resume: Expr = FALSE
    mode: str = ""  # the precision that the operands were cut to, where their type does not say it


@dataclass(frozen=True, slots=True)
class Load(Instruction):
    register: Expr
    source: Tile


@dataclass(frozen=True, slots=True)
class Store(Instruction):
    target: Tile
    value: Expr


@dataclass(frozen=True, slots=True)
class Assign(Instruction):
    register: Expr
    value: Expr


@dataclass(frozen=True, slots=True)
class Signal(Instruction):
    """Sends `site` and `values` to the host for the first position where `condition` holds.

    Prints and checks are both this. A `fatal` one ends the program: at once or, if it is `held` in a
    kernel that runs `in_order`, after the launch, unless one that is held with a higher rank turns up.
    """

    site: int
    values: tuple[Expr, ...] = ()
    condition: Expr = TRUE
    fatal: bool = False
    shape: Extents = ()
    inputs: tuple[Tile, ...] = ()
    held: int = 0


@dataclass(frozen=True, slots=True)
class For(Instruction):
    """`for counter in range(start, stop, step)`, with the bounds evaluated once and a positive step."""

    counter: Expr
    start: Expr
    stop: Expr
    body: Block
    step: int = 1


@dataclass(frozen=True, slots=True)
class Spread(Instruction):
    """Runs `body` once for each value of `counters` (from 0 to their `.hi`), over the whole launch.

    The values are numbered in row-major order. Of `n` values, worker `w` of `W` (cores counted
    cluster by cluster) takes those from `w * n // W` up to `(w + 1) * n // W`.
    """

    counters: tuple[Expr, ...]
    body: Block


@dataclass(frozen=True, slots=True)
class While(Instruction):
    condition: Expr
    body: Block


@dataclass(frozen=True, slots=True)
class If(Instruction):
    condition: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """Launched on `clusters` x `cores` cores, or on `clusters` matrix units (then `cores` is 1).

    A launch may pass one storage as an input and as an output only if a single `Map` computes each
    element of the output from that same element of the input, and nothing later needs the input.
    """

    engine: Engine
    clusters: int
    cores: int
    params: tuple[Buffer, ...]
    buffers: tuple[Buffer, ...]
    body: Block
    trusted: bool = True  # if not, every access that could leave its buffer is checked first
    in_order: bool = False  # clusters run one after another, not on several host threads
    checked: bool = False  # such checks have been added
    # What those checks mean. Their sites are -1, -2 and so on.
    faults: tuple[Any, ...] = field(default=(), repr=False)

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset(tile.buffer for step in walk(self.body) for tile in writes(step))

    @cached_property
    def read(self) -> frozenset[Buffer]:
        return frozenset(tile.buffer for step in walk(self.body) for tile in reads(step))

    def footprint(self, space: Space) -> int:
        return sum(buffer.nbytes for buffer in self.buffers if buffer.space is space and not buffer.reuses)


def cluster_id(clusters: int) -> Expr:
    return counter("cluster", clusters)


def core_id(cores: int) -> Expr:
    return counter("core", cores)


def blocks(step: Instruction) -> tuple[Block, ...]:
    if isinstance(step, If):
        return step.body, step.otherwise
    return (step.body,) if isinstance(step, For | Spread | While) else ()


def map_blocks(step: Instruction, change: Callable[[Block], Sequence[Instruction]]) -> Instruction:
    if isinstance(step, If):
        return dataclasses.replace(
            step, body=tuple(change(step.body)), otherwise=tuple(change(step.otherwise))
        )
    if isinstance(step, For | Spread | While):
        return dataclasses.replace(step, body=tuple(change(step.body)))
    return step


def walk(block: Sequence[Instruction]) -> Iterator[Instruction]:
    for step in block:
        yield step
        for inner in blocks(step):
            yield from walk(inner)


def shape_of(step: Instruction) -> Extents:
    return step.m + step.n + step.k if isinstance(step, Mma) else getattr(step, "shape", ())


def writes(step: Instruction) -> tuple[Tile, ...]:
    match step:
        case Dma() | Store():
            return (step.target,)
        case Map():
            return step.outputs
        case Scan():
            return step.totals + step.outputs
        case Reduce():
            return step.totals
        case Mma():
            return (step.total,)
    return ()


def reads(step: Instruction) -> tuple[Tile, ...]:
    """The tiles that `step` may read, index tiles included."""
    tiles: tuple[Tile, ...] = ()
    match step:
        case Dma() | Load():
            tiles = (step.source,)
        case Map() | Signal():
            tiles = step.inputs
        case Reduce():
            tiles = step.inputs + (() if step.resume is FALSE else step.totals)
        case Mma():
            tiles = (step.left, step.right) + (() if step.resume is FALSE else (step.total,))
    return tiles + tuple(tile.index for tile in tiles + writes(step) if tile.index)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, with 0 for a dimension of one element."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step if extent > 1 else 0)
        step *= extent
    return tuple(reversed(strides))


def with_buffers(block: Block, replacements: Mapping[Buffer, Buffer]) -> Block:
    def replaced(part: Any) -> Any:
        if isinstance(part, Tile):
            buffer = replacements.get(part.buffer, part.buffer)
            return Tile(buffer, part.offset, part.strides, replaced(part.index), part.may_skip)
        if isinstance(part, Instruction):
            return type(part)(**{f.name: replaced(getattr(part, f.name)) for f in dataclasses.fields(part)})
        return tuple(map(replaced, part)) if isinstance(part, tuple) else part

    return replaced(block) if replacements else block
