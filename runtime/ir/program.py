"""A compiled program: launches and control flow over tensors that have their places in memory."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from xpujax.runtime.errors import unknown
from xpujax.runtime.ir.collective import Collective, Partitioning
from xpujax.runtime.ir.dtypes import Array, DType, Shape, chip_bytes, type_text
from xpujax.runtime.ir.isa import Kernel
from xpujax.runtime.ir.outcomes import Outcome, Savings
from xpujax.runtime.ir.source import Source
from xpujax.runtime.machine.chip import Chip

ALIGNMENT = 64  # bytes; also the smallest allocation


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Role(enum.Enum):
    ARGUMENT = "argument"
    RESULT = "result"
    CONSTANT = "constant"
    TEMPORARY = "temporary"


@dataclass(frozen=True, eq=False)
class Storage:
    """A stretch of one memory. Temporaries share its arena; the others are allocations of their own."""

    role: Role
    nbytes: int
    label: str  # the type of the first tensor that it holds
    source: Source
    data: Array | None = None  # a constant's value
    in_l3: bool = False
    offset: int = 0  # a temporary's place in its arena
    live: tuple[int, int] = (0, 0)  # a temporary's first and last step, counted as `walk` lists them
    by_chip: bool = False  # a constant whose `data` has a row for each partition
    on_host: bool = False  # in pinned host memory, which kernels reach over the host link
    packing: int = 1  # as in `DType`

    @property
    def backing_bytes(self) -> int:
        """What the simulation needs for it."""
        return self.nbytes * self.packing


@dataclass(frozen=True, eq=False)
class Tensor:
    """A dense row-major array at the start of its storage."""

    storage: Storage
    dtype: DType
    shape: Shape

    @cached_property
    def nbytes(self) -> int:
        return chip_bytes(self.dtype, math.prod(self.shape))

    def __str__(self) -> str:
        return type_text(self.dtype, self.shape)


@dataclass(frozen=True)
class Site:
    """What a kernel's `Signal` means: `render` turns the cluster, the core and its values into text."""

    render: Callable[[int, int, Sequence[int]], str]
    error: type[Exception] | None = None  # raised for a fatal signal; any other is printed


class Use(NamedTuple):
    """What an action does with one of its tensors."""

    name: str
    tensor: Tensor
    is_read: bool
    is_written: bool


@dataclass(frozen=True, eq=False)
class Launch:
    name: str
    kernel: Kernel
    operands: tuple[Tensor, ...]  # one for each of the kernel's parameters
    sources: tuple[Source, ...]  # indexed by `origin`; the first stands for the whole kernel
    sites: tuple[Site, ...] = ()
    notes: tuple[tuple[str, str], ...] = ()  # the compiler's reasons, by topic
    fills: tuple[int, ...] = ()  # the operands that hold nothing before the launch, and are whole after it
    may_share: tuple[tuple[int, int], ...] = ()  # operands: an input, and an output that could overwrite it

    @property
    def source(self) -> Source:
        return self.sources[0]

    @cached_property
    def uses(self) -> list[Use]:
        read, written = self.kernel.read, self.kernel.written
        pairs = zip(self.kernel.params, self.operands, strict=True)
        return [Use(p.name, tensor, p in read or p not in written, p in written) for p, tensor in pairs]


@dataclass(frozen=True, eq=False)
class HostStep:
    """Runs a Python function on the host, between kernels."""

    name: str
    function: Callable[..., Sequence[Array]]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    source: Source
    fallback: bool = False  # the op has no chip kernel, as opposed to being the user's callback

    @property
    def uses(self) -> list[Use]:
        return [
            *(Use(f"in{k}", tensor, True, False) for k, tensor in enumerate(self.inputs)),
            *(Use(f"out{k}", tensor, False, True) for k, tensor in enumerate(self.outputs)),
        ]


@dataclass(frozen=True, eq=False)
class Transfer:
    """One end of a collective. Both ends lie in the same block of steps, and have the same tensors.

    In between, steps may read the inputs but not write them, and may not touch the outputs.
    """

    collective: Collective
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def source(self) -> Source:
        return self.collective.source

    @property
    def name(self) -> str:
        return f"{self.collective.name}_{type(self).__name__.lower()}"

    @property
    def uses(self) -> list[Use]:
        return [
            *(Use(f"in{k}", tensor, True, False) for k, tensor in enumerate(self.inputs)),
            *(Use(f"out{k}", tensor, False, isinstance(self, Wait)) for k, tensor in enumerate(self.outputs)),
        ]


class Start(Transfer):
    """Queues a collective on the links, and goes on."""


class Wait(Transfer):
    """Stops until the collective's outputs are whole."""


@dataclass(frozen=True, eq=False)
class Repeat:
    """A loop whose trips were counted at compile time."""

    trips: int
    body: Steps
    carried: tuple[Tensor, ...]
    source: Source


class ExpectedTrips(NamedTuple):
    trips: int
    is_assumed: bool  # by the user; otherwise it is the most that the loop's test allows


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `test`, which sets the boolean `flag`, then `body`, for as long as the flag is true."""

    test: Steps
    flag: Tensor
    body: Steps
    carried: tuple[Tensor, ...]
    source: Source
    expected: ExpectedTrips | None = None


@dataclass(frozen=True, eq=False)
class Branch:
    """Runs the arm that the int32 `index` names, or the last if it names none."""

    index: Tensor
    arms: tuple[Steps, ...]
    source: Source
    expected: int | None = None  # the arm that the user assumes


# The sets are closed: every match over one ends in `unknown`.
Action: TypeAlias = Launch | HostStep | Start | Wait  # does work, and takes time
Control: TypeAlias = Repeat | Loop | Branch  # holds other steps
Step: TypeAlias = Action | Control
Steps: TypeAlias = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    chip: Chip
    arguments: tuple[Tensor, ...]
    results: tuple[Tensor, ...]  # one that shares an argument's storage was donated that argument
    steps: Steps
    donated: frozenset[int] = field(default_factory=frozenset)  # the arguments that it may overwrite
    is_placed: bool = True  # until it is, temporaries have no offset and no life
    partitioning: Partitioning = field(default_factory=Partitioning)
    rewrites: tuple[Outcome, ...] = ()  # the user's
    stored_scores: tuple[
        tuple[Source, int], ...
    ] = ()  # the ops of unfused attention, with their scores' size
    savings: Savings | None = None  # if its quickest form did not fit

    @property
    def chips(self) -> tuple[int, ...]:
        """The numbers of the chips that run it, each with arguments of its own."""
        return self.partitioning.chips

    @cached_property
    def storages(self) -> tuple[Storage, ...]:
        tensors = [*self.arguments, *self.results, *(t for step in walk(self.steps) for t in touched(step))]
        return tuple(dict.fromkeys(tensor.storage for tensor in tensors))

    def role_bytes(self, role: Role, on_host: bool = False) -> int:
        return sum(aligned(s.nbytes) for s in self.storages if s.role is role and s.on_host == on_host)

    def arena_bytes(self, in_l3: bool, on_host: bool = False) -> int:
        temporaries = (s for s in self.storages if s.role is Role.TEMPORARY)
        members = (s for s in temporaries if s.in_l3 == in_l3 and s.on_host == on_host)
        return max((storage.offset + aligned(storage.nbytes) for storage in members), default=0)

    @cached_property
    def global_bytes(self) -> int:
        """The global memory that a run holds: arguments, results, constants and the arena."""
        return sum(map(self.role_bytes, (Role.ARGUMENT, Role.RESULT, Role.CONSTANT))) + self.arena_bytes(
            False
        )

    @cached_property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in walk(self.steps) if isinstance(step, Launch))


def children(step: Step) -> tuple[Steps, ...]:
    match step:
        case Launch() | HostStep() | Start() | Wait():
            return ()
        case Repeat():
            return (step.body,)
        case Loop():
            return step.test, step.body
        case Branch():
            return step.arms
    raise unknown(step)


def map_children(step: Step, change: Callable[[Steps], Steps]) -> Step:
    match step:
        case Repeat():
            return dataclasses.replace(step, body=change(step.body))
        case Loop():
            return dataclasses.replace(step, test=change(step.test), body=change(step.body))
        case Branch():
            return dataclasses.replace(step, arms=tuple(map(change, step.arms)))
        case Launch() | HostStep() | Start() | Wait():
            return step
    raise unknown(step)


def walk(steps: Steps) -> Iterator[Step]:
    """Every step once, in program order, a loop or a branch before its contents."""
    for step in steps:
        yield step
        for inner in children(step):
            yield from walk(inner)


def touched(step: Step) -> tuple[Tensor, ...]:
    """The tensors that the step itself reads, writes or carries."""
    match step:
        case Launch():
            return step.operands
        case HostStep() | Start() | Wait():
            return step.inputs + step.outputs
        case Repeat():
            return step.carried
        case Loop():
            return (step.flag, *step.carried)
        case Branch():
            return (step.index,)
    raise unknown(step)


def map_tensors(step: Step, change: Callable[[Tensor], Tensor]) -> Step:
    """Changes those that `touched` lists."""

    def each(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(map(change, tensors))

    match step:
        case Launch():
            return dataclasses.replace(step, operands=each(step.operands))
        case HostStep() | Start() | Wait():
            return dataclasses.replace(step, inputs=each(step.inputs), outputs=each(step.outputs))
        case Repeat():
            return dataclasses.replace(step, carried=each(step.carried))
        case Loop():
            return dataclasses.replace(step, flag=change(step.flag), carried=each(step.carried))
        case Branch():
            return dataclasses.replace(step, index=change(step.index))
    raise unknown(step)


def outputs(action: Action) -> list[Tensor]:
    return [use.tensor for use in action.uses if use.is_written]
