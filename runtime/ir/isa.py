"""The instruction set: what the compiler and hand-written kernels both emit.

A kernel is the program of one core, or of one matrix unit. Offsets, strides and sizes count elements.
In a tile instruction's expressions, `arg(k)` is the current element of `inputs[k]` and `lane(d)` is
its position along dimension `d`. Any expression may read registers and loop counters (`var`).
An instruction whose shape is empty does nothing.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, get_args

from xpujax.runtime.errors import VerifyError
from xpujax.runtime.ir.dtypes import INDEX, Array, DType
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, Expr, const, counter, var

# In an index tile, marks an element that the transfer leaves out; a gather reads it as zero.
SKIP = const(INDEX.limits[0])
TAGS = 1 << 12  # the bounds of a transfer's tag lie in this range


class Space(enum.Enum):
    GLOBAL = "global"  # a kernel's parameter; the memory plan puts it in global memory or in L3
    SHARED = "shared"  # one for each cluster
    LOCAL = "local"  # one for each core, or a matrix unit's own buffer

    __hash__ = object.__hash__  # an enum's own runs in Python, for each buffer that is looked up


class Pipelined(enum.Enum):
    """What a transfer is to a TPU's pipeline, whose rules the sanitizers then hold it to."""

    FETCH = "fetch"  # of an input's block
    WRITE_BACK = "write-back"  # of an output's block, which may not come back
    OVERWRITE = "overwrite"  # the same over an aliased input: it may, but has to be whole each time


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
    # Several take turns: a transfer into the buffer starts a use ahead, and one out of it is waited for a use
    # later. That changes when data moves and never what is computed, so only time and capacity see it.
    copies: int = field(default=1, repr=False)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def storage(self) -> str:
        """The name of the buffer that owns its memory."""
        return self.reuses or self.name


class Limit(NamedTuple):
    """An axis of a view that a tile was cut from. Positions along it belong in `range(size)`."""

    start: Expr  # the position of the tile's first element
    steps: tuple[int, ...]  # how far each of the tile's dimensions moves along the axis
    size: int
    name: str  # for a message, such as "axis 1 of a view shaped [2, 8]"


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
    origin: int = field(default=0, repr=False, compare=False)  # where it is not its instruction's
    limits: tuple[Limit, ...] = field(default=(), repr=False, compare=False)  # only the sanitizers test them


Extents = tuple[Expr, ...]  # a tile's shape, clipped at the boundary at run time; `.hi` is the most
Block: TypeAlias = tuple["Instruction", ...]


class Operand(NamedTuple):
    """A tile, and what its instruction does with it."""

    role: str  # the field that holds it
    tile: Tile
    along: Sequence[int]  # for each of the tile's dimensions, its place among the instruction's extents
    is_written: bool
    read_if: Expr


@dataclass(frozen=True)
class _Instruction:
    """An instruction states its operands and its arithmetic. Whoever needs to know either asks it."""

    # The instruction's entry in its launch's table of sources. It takes no part in a kernel's identity.
    origin: int = field(default=0, kw_only=True, repr=False, compare=False)
    bodies: ClassVar[tuple[str, ...]] = ()  # the fields that hold blocks

    @abc.abstractmethod
    def _operands(self) -> Sequence[Operand]:
        """Inputs first."""
        raise VerifyError(f"{type(self).__name__} does not state its operands")

    @property
    @abc.abstractmethod
    def computed(self) -> tuple[Expr, ...]:
        """The expressions whose values it puts in tiles or registers, or sends."""
        raise VerifyError(f"{type(self).__name__} does not state its arithmetic")

    @property
    def controls(self) -> tuple[Expr, ...]:
        """The expressions that decide how often its blocks run."""
        return ()

    @property
    def extents(self) -> Extents:
        """The positions that it runs over."""
        return ()

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(self._operands())

    @cached_property
    def writes(self) -> tuple[Tile, ...]:
        return tuple([x.tile for x in self.operands if x.is_written])

    @cached_property
    def reads(self) -> tuple[Tile, ...]:
        """The tiles that it may read, index tiles included."""
        indices = [x.tile.index for x in self.operands if x.tile.index]
        return tuple([x.tile for x in self.operands if x.read_if is not FALSE] + indices)

    @cached_property
    def tiles(self) -> tuple[Tile, ...]:
        return self.reads + self.writes

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple([getattr(self, name) for name in self.bodies])

    def shape_of(self, operand: Operand) -> Extents:
        extents = self.extents
        return tuple([extents[d] for d in operand.along])

    def with_inputs(self, change: Callable[[Tile, Extents], Tile]) -> Self:
        """`change` gets each tile that is only read, with its shape."""
        changed: dict[str, Any] = {}
        for operand in self.operands:
            if not operand.is_written:
                tile, is_one = (
                    change(operand.tile, self.shape_of(operand)),
                    operand.tile is getattr(self, operand.role),
                )
                changed[operand.role] = tile if is_one else (*changed.get(operand.role, ()), tile)
        return dataclasses.replace(self, **changed) if changed else self

    def _reading(self, role: str, along: Sequence[int] | None = None) -> list[Operand]:
        return self._held_in(role, along, False, TRUE)

    def _writing(self, role: str, along: Sequence[int] | None = None, read_if: Expr = FALSE) -> list[Operand]:
        return self._held_in(role, along, True, read_if)

    def _held_in(
        self, role: str, along: Sequence[int] | None, is_written: bool, read_if: Expr
    ) -> list[Operand]:
        held, along = getattr(self, role), range(len(self.extents)) if along is None else along
        return [
            Operand(role, x, along, is_written, read_if) for x in ([held] if isinstance(held, Tile) else held)
        ]


@dataclass(frozen=True)
class _Tiled(_Instruction):
    shape: Extents

    @property
    def extents(self) -> Extents:
        return self.shape


class _Control(_Instruction):
    """Touches no memory."""

    computed = ()

    def _operands(self) -> Sequence[Operand]:
        return ()


@dataclass(frozen=True)
class Dma(_Tiled):
    """Copies between memories, or within local memory. It is complete if it waits, or after a fence."""

    target: Tile
    source: Tile
    wait: bool = False
    tag: Expr = ZERO  # by which a fence can wait for it alone
    # Part of an update that no other core comes between, so that two such transfers do not race.
    is_atomic: bool = field(default=False, repr=False)
    # It moves a block of an output, in or out. What is unwritten at one end stays so at the other.
    keeps_gaps: bool = field(default=False, repr=False)
    pipelined: Pipelined | None = field(default=None, repr=False)

    computed = ()

    def _operands(self) -> Sequence[Operand]:
        return self._reading("source") + self._writing("target")


@dataclass(frozen=True)
class Fence(_Control):
    """Waits for this core's transfers: those started with that `tag`, or all."""

    tag: Expr | None = None
    # For an estimate that cannot tell the tag: transfers take turns with several, so the latest goes on.
    lags: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Send(_Tiled):
    """Starts a copy into the `target` of another worker: the matrix unit `unit` of the partition `chip`.

    Its bytes are added to the semaphore `tag` here as they leave, and to `arrival` there as they come.
    """

    target: Tile
    source: Tile
    chip: Expr
    unit: Expr
    tag: Expr
    arrival: Expr

    @property
    def computed(self) -> tuple[Expr, ...]:
        return self.chip, self.unit, self.tag, self.arrival

    def _operands(self) -> Sequence[Operand]:
        return self._reading("source") + self._writing("target")


@dataclass(frozen=True)
class Notify(_Instruction):
    """Adds `amount` to the semaphore `tag` of a worker, which may be this one."""

    tag: Expr
    amount: Expr
    chip: Expr
    unit: Expr

    @property
    def computed(self) -> tuple[Expr, ...]:
        return self.chip, self.unit, self.tag, self.amount

    def _operands(self) -> Sequence[Operand]:
        return ()


@dataclass(frozen=True)
class Await(_Instruction):
    """Stops until this worker's semaphore `tag` holds `amount`, takes that, and writes the rest to `left`."""

    tag: Expr
    amount: Expr
    left: Tile

    @property
    def computed(self) -> tuple[Expr, ...]:
        return self.tag, self.amount

    def _operands(self) -> Sequence[Operand]:
        return self._writing("left")


@dataclass(frozen=True)
class Barrier(_Control):
    """Meets the cluster's other cores."""


@dataclass(frozen=True)
class Discard(_Control):
    """From here on, a local or shared buffer counts as unwritten for this core. It takes no time."""

    buffer: Buffer
    why: str = field(default="", repr=False)  # for a finding, where the user would not expect it


@dataclass(frozen=True)
class Map(_Tiled):
    """`outputs[k] = values[k]` at every position. An element's inputs are read before any is written."""

    inputs: tuple[Tile, ...]
    outputs: tuple[Tile, ...]
    values: tuple[Expr, ...]

    @property
    def computed(self) -> tuple[Expr, ...]:
        return self.values

    def _operands(self) -> Sequence[Operand]:
        return self._reading("inputs") + self._writing("outputs")


@dataclass(frozen=True)
class Reduce(_Tiled):
    """Folds `values` into `totals` along `dimensions`, where the totals have stride 0.

    `combine` takes the totals, then the new values, as its `arg`s. Totals start from `init` unless
    `resume` holds. Elements are folded in row-major order. With several `lanes`, the last dimension
    is dealt out to that many partial totals, which start from `init` and are folded by halves at the end.
    """

    inputs: tuple[Tile, ...]
    totals: tuple[Tile, ...]
    values: tuple[Expr, ...]
    combine: tuple[Expr, ...]
    init: tuple[Expr, ...]
    dimensions: tuple[int, ...]
    resume: Expr = FALSE
    lanes: int = 1

    @property
    def computed(self) -> tuple[Expr, ...]:
        return self.values + self.init + self.combine

    def _operands(self) -> Sequence[Operand]:
        return self._reading("inputs") + self._writing("totals", read_if=self.resume)


@dataclass(frozen=True)
class Scan(Reduce):
    """A reduction along one dimension that also writes each running total to `outputs`.

    With several `lanes`, each run of that many values is scanned by doubling, then added to the total.
    """

    outputs: tuple[Tile, ...] = ()

    def _operands(self) -> Sequence[Operand]:
        return [*super()._operands(), *self._writing("outputs")]


@dataclass(frozen=True)
class Mma(_Instruction):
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

    computed = ()

    @property
    def extents(self) -> Extents:
        return self.m + self.n + self.k

    def _operands(self) -> Sequence[Operand]:
        places = iter(range(len(self.extents)))
        m, n, k = ([next(places) for _ in side] for side in (self.m, self.n, self.k))
        return (
            self._reading("left", m + k)
            + self._reading("right", k + n)
            + self._writing("total", m + n, self.resume)
        )


@dataclass(frozen=True)
class Load(_Instruction):
    register: Expr
    source: Tile

    computed = ()

    def _operands(self) -> Sequence[Operand]:
        return self._reading("source")


@dataclass(frozen=True)
class Store(_Instruction):
    target: Tile
    value: Expr

    @property
    def computed(self) -> tuple[Expr, ...]:
        return (self.value,)

    def _operands(self) -> Sequence[Operand]:
        return self._writing("target")


@dataclass(frozen=True)
class Assign(_Instruction):
    register: Expr
    value: Expr
    # For a value that depends on data: what an estimate takes it to be, and any assumption to list.
    typical: tuple[Expr, str] | None = None

    @property
    def computed(self) -> tuple[Expr, ...]:
        return (self.value,)

    def _operands(self) -> Sequence[Operand]:
        return ()


@dataclass(frozen=True)
class Signal(_Instruction):
    """Sends `site` and `values` to the host for the first position where `condition` holds.

    Prints and checks are both this. A `fatal` one ends the program: at once or, if it is `held` in a
    kernel that runs `in_order`, after the launch, unless one that is held with a higher rank turns up.
    One that `suspends` stops the worker until the host resumes it.
    """

    site: int
    values: tuple[Expr, ...] = ()
    condition: Expr = TRUE
    fatal: bool = False
    shape: Extents = ()
    inputs: tuple[Tile, ...] = ()
    held: int = 0
    suspends: bool = False
    needs_sanitizers: bool = False  # without them, it is left out

    @property
    def extents(self) -> Extents:
        return self.shape

    @property
    def computed(self) -> tuple[Expr, ...]:
        return (self.condition, *self.values)

    def _operands(self) -> Sequence[Operand]:
        return self._reading("inputs")


@dataclass(frozen=True)
class For(_Control):
    """`for counter in range(start, stop, step)`, with the bounds evaluated once and a positive step."""

    counter: Expr
    start: Expr
    stop: Expr
    body: Block
    step: int = 1

    bodies = ("body",)

    @property
    def controls(self) -> tuple[Expr, ...]:
        return self.start, self.stop


@dataclass(frozen=True)
class Spread(_Control):
    """Runs `body` once for each value of `counters` (from 0 to their `.hi`), over the whole launch.

    The values are numbered in row-major order. Of `n` values, worker `w` of `W` (cores counted
    cluster by cluster) takes those from `w * n // W` up to `(w + 1) * n // W`.
    """

    counters: tuple[Expr, ...]
    body: Block

    bodies = ("body",)


@dataclass(frozen=True)
class While(_Control):
    condition: Expr
    body: Block

    bodies = ("body",)

    @property
    def controls(self) -> tuple[Expr, ...]:
        return (self.condition,)


@dataclass(frozen=True)
class If(_Control):
    condition: Expr
    body: Block
    otherwise: Block = ()

    bodies = ("body", "otherwise")

    @property
    def controls(self) -> tuple[Expr, ...]:
        return (self.condition,)


Message: TypeAlias = Send | Notify | Await  # between workers, which the host carries

# The set is closed: every match over it ends in `unknown`.
Instruction: TypeAlias = (
    Dma
    | Fence
    | Send
    | Notify
    | Await
    | Barrier
    | Discard
    | Map
    | Reduce
    | Scan
    | Mma
    | Load
    | Store
    | Assign
    | Signal
    | For
    | Spread
    | While
    | If
)


@dataclass(frozen=True, eq=False)
class LibraryRoutine:
    """A vendor's kernel, known only by its values and its cost: `seconds`, or else amounts of work."""

    name: str
    run: Callable[..., Sequence[Array]]
    inputs: int  # the other parameters are outputs
    seconds: float | None
    nbytes: int
    flops: int = 0
    transcendentals: int = 0


class DryRun(NamedTuple):
    """What a kernel's probes count on typical data, and what that data assumes."""

    counted: Sequence[int]
    assumption: str


class Peers(NamedTuple):
    """What a kernel with messages knows of the other workers that run it."""

    chips: tuple[int, ...]  # the number of each partition's chip
    semaphores: tuple[str, ...]  # their names, by tag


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
    stays_in_bounds: bool = True  # if not, every access that could leave its buffer is checked first
    in_order: bool = False  # clusters run one after another, not on several host threads
    scratch: tuple[Buffer, ...] = ()  # the outputs that need not be written completely
    # What the checks that were added to it mean. Their sites are -1, -2 and so on.
    faults: tuple[Any, ...] = field(default=(), repr=False)
    library: LibraryRoutine | None = field(default=None, repr=False)  # it stands in for an empty body
    peers: Peers | None = None  # if it has messages
    dry_run: Callable[[], DryRun | None] | None = field(default=None, repr=False)  # for estimates

    @cached_property
    def written(self) -> frozenset[Buffer]:
        if self.library:
            return frozenset(self.params[self.library.inputs :])
        return frozenset(tile.buffer for step in walk(self.body) for tile in step.writes)

    @cached_property
    def read(self) -> frozenset[Buffer]:
        if self.library:
            return frozenset(self.params[: self.library.inputs])
        return frozenset(tile.buffer for step in walk(self.body) for tile in step.reads)

    @cached_property
    def totals(self) -> int:
        """How many tiles its products are added up in."""
        return len({step.total.buffer.storage for step in walk(self.body) if isinstance(step, Mma)})

    @cached_property
    def _footprints(self) -> Mapping[Space, int]:
        own = [x for x in self.buffers if not x.reuses]
        return {space: sum(x.nbytes * x.copies for x in own if x.space is space) for space in Space}

    def footprint(self, space: Space) -> int:
        return self._footprints[space]


def cluster_id(clusters: int) -> Expr:
    return counter("cluster", clusters)


def core_id(cores: int) -> Expr:
    return counter("core", cores)


def chip_id(partitions: int) -> Expr:
    return counter("chip", partitions)


# A kernel that keeps to a TPU's rules counts the steps of its grid in this register, from 1.
GRID_STEP = var("grid.step")


def map_blocks(step: Instruction, change: Callable[[Block], Sequence[Instruction]]) -> Instruction:
    changed: dict[str, Any] = {name: tuple(change(getattr(step, name))) for name in step.bodies}
    return dataclasses.replace(step, **changed) if changed else step


def walk(block: Sequence[Instruction]) -> Iterator[Instruction]:
    for step in block:
        yield step
        for name in step.bodies:
            yield from walk(getattr(step, name))


def registers(block: Sequence[Instruction]) -> set[Expr]:
    """Those that `block` sets."""
    return {step.register for step in walk(block) if isinstance(step, Assign | Load)}


def asynchronous_buffers(block: Sequence[Instruction]) -> set[Buffer]:
    """Those at either end of a transfer that may still be in flight after its instruction."""
    started = (x for x in walk(block) if isinstance(x, Send) or (isinstance(x, Dma) and not x.wait))
    return {tile.buffer for step in started for tile in step.tiles}


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, with 0 for a dimension of one element."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step if extent > 1 else 0)
        step *= extent
    return tuple(reversed(strides))


def with_parts(block: Block, changes: Mapping[type, Callable[[Any], Any]]) -> Block:
    """Changes each expression, buffer or tile by the function for its type, from the inside out."""

    def changed(part: Any) -> Any:
        kind = type(part)
        if kind is tuple:
            part = tuple(map(changed, part))
        elif kind is Limit:
            part = Limit(*map(changed, part))
        elif kind in _FIELD_NAMES:
            part = kind(**{name: changed(getattr(part, name)) for name in _FIELD_NAMES[kind]})
        return changes[kind](part) if kind in changes else part

    return tuple(map(changed, block))


_FIELD_NAMES = {kind: [x.name for x in dataclasses.fields(kind)] for kind in (Tile, *get_args(Instruction))}


def with_buffers(block: Block, replacements: Mapping[Buffer, Buffer]) -> Block:
    return with_parts(block, {Buffer: lambda x: replacements.get(x, x)}) if replacements else block
