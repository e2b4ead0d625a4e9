"""The operations of the graph IR.

In their expressions, `axis(k, n)` is the position along the k-th dimension and `arg(k)` is an input's
element at that position. A combiner's arguments are the totals so far, then the new elements.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

from xpujax.lowering.ir.effects import Action
from xpujax.runtime.ir.collective import Cut, Route
from xpujax.runtime.ir.dtypes import Array, DType, Shape
from xpujax.runtime.ir.expr import TRUE, Expr, arg, axis, const, weighted_sum
from xpujax.runtime.ir.isa import Kernel, dense_strides
from xpujax.runtime.ir.program import ExpectedTrips, Site
from xpujax.runtime.ir.source import Source

if TYPE_CHECKING:
    from xpujax.lowering.ir.graph import Graph


def axes(shape: Sequence[int]) -> tuple[Expr, ...]:
    return _axes(tuple(shape))


@functools.lru_cache(4096)
def _axes(shape: Shape) -> tuple[Expr, ...]:
    return tuple([axis(position, extent) for position, extent in enumerate(shape)])


def flat(coordinates: Sequence[Expr], shape: Shape) -> Expr:
    """The row-major offset of an element."""
    return _flat(tuple(coordinates), tuple(shape))


@functools.lru_cache(4096)
def _flat(coordinates: tuple[Expr, ...], shape: Shape) -> Expr:
    return weighted_sum(zip(coordinates, dense_strides(shape), strict=True))


@functools.lru_cache(4096)
def own_offset(shape: Shape) -> Expr:
    """That of the element at `axes(shape)`."""
    return _flat(_axes(shape), shape)


def identity(combine: Sequence[Expr], dtype: DType) -> Expr | None:
    """If a combiner is one operation that may take its elements in any order, its identity in `dtype`."""
    operation, own = combine[0].op, combine[0].dtype
    if len(combine) != 1 or set(combine[0].args) != {arg(0, own), arg(1, own)}:
        return None
    if dtype.kind == "complex" and operation not in ("add", "mul"):
        return None
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    identities = {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1, "max": lowest, "min": highest}
    return const(identities[operation], dtype) if operation in identities else None


@dataclass(frozen=True)
class _Op:
    """Ops that compare equal compute the same results from the same inputs."""

    regions: tuple[Graph, ...] = field(default=(), kw_only=True)

    @property
    def has_effects(self) -> bool:
        return bool(self.regions) and any(region.has_effects for region in self.regions)

    @property
    def expressions(self) -> Sequence[Expr]:
        """The scalar expressions that it holds."""
        held = (x for value in vars(self).values() for x in (value if isinstance(value, tuple) else (value,)))
        return [x for x in held if isinstance(x, Expr)]

    def map_regions(self, change: Callable[[Graph], Graph]) -> Self:
        if not self.regions or (regions := tuple(map(change, self.regions))) == self.regions:
            return self
        return dataclasses.replace(self, regions=regions)


class Unique(_Op):
    """An op that is never merged with another."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


@dataclass(frozen=True, eq=False)
class Hlo(Unique):
    """A StableHLO op as imported. None is left after expansion."""

    name: str
    attrs: Mapping[str, Any]
    aliases: tuple[str, ...] = ()  # the JAX primitive and the function that it came from
    standalone: Callable[[], str] | None = None  # writes a module that holds this op alone

    def __post_init__(self) -> None:
        object.__setattr__(self, "attrs", MappingProxyType(self.attrs))

    @property
    def has_effects(self) -> bool:
        return bool(self.attrs.get("has_side_effect")) or super().has_effects


# The core ops


@dataclass(frozen=True, eq=False)
class Empty(Unique):
    """A tensor that has no elements, or whose elements are all about to be written."""


@dataclass(frozen=True)
class Constant(_Op):
    data: Array = field(compare=False)
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", hashlib.sha256(self.data.reshape(-1).view("u1").data).digest())


@dataclass(frozen=True)
class Map(_Op):
    """Elementwise, over inputs of the result's shape. With no inputs it is a splat or an iota."""

    expr: Expr


@dataclass(frozen=True)
class View(_Op):
    """Reads the first input at `coordinates`, which stay in bounds: any reshape, slice, window or gather.

    The other inputs have the result's shape, and are the `arg`s.
    """

    coordinates: tuple[Expr, ...]


@dataclass(frozen=True)
class Scatter(_Op):
    """Takes n tensors, n updates and any indices (the `arg`s, shaped like the updates).

    Where `valid` holds, it combines each update into the element at `coordinates`. Only updates that
    differ along the `serial` axes may hit the same element; those go in order.
    """

    coordinates: tuple[Expr, ...]
    combine: tuple[Expr, ...]
    valid: Expr = TRUE
    serial: tuple[int, ...] = ()


@dataclass(frozen=True)
class Reduce(_Op):
    """Takes n tensors and n scalars to start from.

    Unless `ordered`, the combiner is associative and commutative, and the scalars are its identity.
    """

    axes: tuple[int, ...]
    combine: tuple[Expr, ...]
    ordered: bool = False


@dataclass(frozen=True)
class Scan(_Op):
    """Like `Reduce`, but keeps each running total."""

    axis: int
    combine: tuple[Expr, ...]


class TypicalGroups(NamedTuple):
    bounds: tuple[int, ...]
    is_guess: bool  # and not a constant, or what the user assumes


@dataclass(frozen=True)
class Dot(_Op):
    """A contraction, summed in the result's type.

    Each operand's dimensions are numbered by axis: first come the result's axes, then those summed over.
    With a `ragged` axis, two more inputs lie along the axes `groups`. They give each group's start and end on
    that axis, and only the terms in between count. An estimate takes the groups to lie between the positions
    `typical.bounds`.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    mode: str = ""  # as in `isa.Mma`
    ragged: int | None = None
    groups: tuple[int, ...] = ()
    typical: TypicalGroups | None = None


@dataclass(frozen=True)
class Sort(_Op):
    """A stable sort of n tensors along their last axis. `before` takes two elements of each, in pairs."""

    before: Expr


@dataclass(frozen=True)
class TopK(_Op):
    """The elements with the largest integer `key` along the last axis, and their int32 positions."""

    key: Expr


@dataclass(frozen=True, eq=False)
class While(Unique):
    """Its regions are the test and the body. With `trips` known, the test never runs."""

    trips: int | None = None
    expected: ExpectedTrips | None = None  # otherwise, for an estimate


@dataclass(frozen=True, eq=False)
class Case(Unique):
    """Runs the region that its int32 input names, or the last."""

    expected: int | None = None  # the arm that the user assumes


@dataclass(frozen=True, eq=False)
class Barrier(Unique):
    """Passes its inputs on, hidden from most optimisations. `xpujax.assume` gives one a `typical` value."""

    typical: Array | None = None


@dataclass(frozen=True, eq=False)
class Effect(Unique):
    """A Pallas kernel's access to a ref or a semaphore. No pass moves or drops one."""

    action: Action

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True)
class Offload(_Op):
    """Moves its inputs to the host's memory, or back to the chip's."""

    on_host: bool


TO_HOST = Offload(on_host=True)


@dataclass(frozen=True, eq=False)
class HostCall(Unique):
    name: str
    function: Callable[..., Sequence[Array]]
    effectful: bool = False
    fallback: bool = False
    reason: str = "the chip has no kernel for it"  # for a fallback

    @property
    def has_effects(self) -> bool:
        return self.effectful


@dataclass(frozen=True)
class ChipConstant(_Op):
    """A single integer or boolean that has a value for each partition."""

    values: tuple[int, ...]


@dataclass(frozen=True)
class Collective(_Op):
    """Exchanges each input with other chips, by its cut. One that reduces has a combiner for each too."""

    route: Route
    cuts: tuple[Cut, ...]
    combine: tuple[Expr, ...] = ()

    @property
    def may_share(self) -> tuple[tuple[int, int], ...]:
        """As in `KernelCall`: an all-reduce works in place."""
        return tuple((k, k) for k in range(len(self.cuts)) if self.route.kind == "all_reduce")


# After fusion


@dataclass(frozen=True)
class Fold:
    """A reduction over a fusion's inner axes.

    The values of a `dot` are its two factors and then, if it is ragged, that axis, its start,
    its end and the groups' axis.
    """

    kind: Literal["reduce", "ordered", "scan", "dot"]
    values: tuple[Expr, ...]
    init: tuple[Expr, ...]
    combine: tuple[Expr, ...] = ()
    origin: int = 0
    mode: str = ""
    over: tuple[int, ...] = ()  # in `Attention`, the axes that it folds
    typical: TypicalGroups | None = None  # of a ragged product


class Write(NamedTuple):
    offset: Expr
    value: Expr
    valid: Expr = TRUE
    partial: bool = False  # the output starts as one of the node's trailing inputs


def roots_of(folds: Iterable[Fold], writes: Iterable[Write]) -> list[Expr]:
    folded = [x for fold in folds for x in fold.values + fold.init]
    return folded + [x for write in writes for x in (write.offset, write.value, write.valid)]


def with_roots(
    folds: Iterable[Fold], writes: Iterable[Write], roots: Iterable[Expr]
) -> tuple[tuple[Fold, ...], tuple[Write, ...]]:
    """The folds and the writes, with `roots` in the places of those that `roots_of` lists."""
    rest = iter(roots)
    new_folds = [
        dataclasses.replace(
            x, values=tuple(islice(rest, len(x.values))), init=tuple(islice(rest, len(x.init)))
        )
        for x in folds
    ]
    return tuple(new_folds), tuple([Write(next(rest), next(rest), next(rest), x.partial) for x in writes])


@dataclass(frozen=True)
class Fusion(_Op):
    """One kernel's work, as expressions over a single set of axes, with one `Write` for each output.

    Their leaves are `load` (of an input, at an offset), `folded` (a result of a fold) and `old`
    (what an output holds where it is about to be written). The `inner` axes
    are folded over or, if `serial`, walked in order; the others are independent.
    """

    extents: Shape
    inner: tuple[int, ...]
    folds: tuple[Fold, ...]
    writes: tuple[Write, ...]
    serial: bool = False
    # If axis 0 numbers the parts of an inner axis, and the last is shorter: that axis, and its length there.
    last_part: tuple[int, int] | None = None
    sources: tuple[Source, ...] = field(default=(), compare=False)  # by `origin`
    notes: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    @property
    def expressions(self) -> Sequence[Expr]:
        return self.roots + [x for fold in self.folds for x in fold.combine]

    @property
    def roots(self) -> list[Expr]:
        return roots_of(self.folds, self.writes)


@dataclass(frozen=True)
class Attention(_Op):
    """Products and the softmax between them, with no score matrix in memory.

    Each fold of `body` either runs over its inner axes, or is a `dot` that makes scores. In a row where
    `may_skip` holds, the positions at which one of the indices `masked` is positive add nothing to any fold.
    """

    body: Fusion
    masked: tuple[Expr, ...] = ()
    may_skip: Expr = TRUE

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.body.sources

    @property
    def expressions(self) -> Sequence[Expr]:
        return [*self.body.expressions, self.may_skip, *self.masked]


# After tiling


@dataclass(frozen=True, eq=False)
class KernelCall(Unique):
    """Launches a kernel, whose parameters are the inputs and then the outputs.

    The outputs listed in `updates` start as the node's trailing inputs, which are no parameters.
    """

    kernel: Kernel
    sources: tuple[Source, ...] = ()
    updates: tuple[int, ...] = ()
    may_share: tuple[tuple[int, int], ...] = ()  # an input and an output that can have one storage
    sites: tuple[Site, ...] = ()
    notes: tuple[tuple[str, str], ...] = ()

    @property
    def has_effects(self) -> bool:
        return any(site.error is None for site in self.sites)


# The sets are closed: every match over one ends in `unknown`. `forms` says which stage may hold which.
Regular: TypeAlias = Map | View | Reduce | Scan | Dot | Scatter  # fusion turns these into expressions
Irregular: TypeAlias = Sort | TopK | Barrier  # tiling gives these kernels of their own, or none
Final: TypeAlias = (  # these become storages and steps
    Empty | Constant | ChipConstant | While | Case | Offload | HostCall | KernelCall | Collective
)
Op: TypeAlias = Hlo | Regular | Irregular | Attention | Fusion | Effect | Final
