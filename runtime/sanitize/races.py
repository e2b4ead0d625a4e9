"""Finds races, and outputs that are never written, by stamping each element with its last accesses.

The host runs a launch cluster by cluster, each in rounds from barrier to barrier, and each round core by
core. Stamps rise in that order, so those that nothing orders before the running core form two ranges:
the launch's earlier clusters, and this round's earlier cores. Where a kernel is one `Spread`, which
core takes a trip is an accident, so each trip counts as a core. `atomics` can order two of those ranges.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import FALSE, Expr, lane, maximum, select, var, weighted_sum
from xpujax.runtime.ir.isa import Buffer, Instruction, Kernel, Space, Tile
from xpujax.runtime.ir.walk import find
from xpujax.runtime.sanitize import taint
from xpujax.runtime.sanitize.accesses import (
    Access,
    Checks,
    Inputs,
    all_accesses,
    controls,
    on_first_core,
    whole,
)
from xpujax.runtime.sanitize.atomics import AtomicOrder
from xpujax.runtime.sanitize.partition import is_private, is_published, written_once
from xpujax.runtime.sanitize.reports import Scene
from xpujax.runtime.sanitize.shadow_memory import LEDGER, Clock, ShadowLayout, size_of_home

RANK = taint.RANK + 1
# The first stamp of the launch, of the cluster and of the round.
_LAUNCH, _CLUSTER, _ROUND = (var(f"stamp.{name}") for name in ("launch", "cluster", "round"))


class _Kind(enum.Enum):
    """An element has a stamp for each. Two accesses clash unless both are reads, or both are atomic."""

    WRITE = enum.auto()
    READ = enum.auto()
    ATOMIC = enum.auto()


def _kind(access: Access) -> _Kind:
    return _Kind.ATOMIC if access.is_atomic else _Kind.WRITE if access.writes else _Kind.READ


class Races:
    """`homes` gives one buffer for all that share a storage. `fills` must be written completely."""

    def __init__(
        self,
        kernel: Kernel,
        checks: Checks,
        layout: ShadowLayout,
        homes: Mapping[Buffer, Buffer],
        fills: Sequence[Buffer],
    ) -> None:
        self.kernel, self.checks, self.layout, self.homes = kernel, checks, layout, homes
        self.cluster, self.core = isa.cluster_id(kernel.clusters), isa.core_id(kernel.cores)
        self.has_rounds = any(isinstance(step, isa.Barrier) for step in isa.walk(kernel.body))
        self.watched: set[Buffer] = set()
        self.fills: list[Buffer] = []  # those that are not proved to be filled before they are read
        fills = [x for x in fills if x in kernel.read or x not in kernel.scratch]
        for home in dict.fromkeys(homes[x] for x in homes if x in kernel.written or x in fills):
            self._consider(home, home in fills)
        self.accesses = list(
            dict.fromkeys(x for x in all_accesses(kernel.body) if homes[x.buffer] in self.watched)
        )
        self.numbers = {access: number for number, access in enumerate(self.accesses)}
        self.kinds = {(homes[access.buffer], _kind(access)) for access in self.accesses}
        self.per_core = max(len(self.accesses), 1)
        self.atomics = AtomicOrder(kernel, layout)
        self.grid = () if self.atomics.is_needed else self._independent_trips()
        places = self.grid or (self.cluster, self.core)
        self.extents = [place.hi + 1 for place in places]
        self.per_round = self.per_core * math.prod(self.extents)
        self.worker = weighted_sum(zip(places, isa.dense_strides(self.extents), strict=True))
        self.mine = _ROUND + self.worker * self.per_core

    def _independent_trips(self) -> tuple[Expr, ...]:
        """The counters of a `Spread` that holds all the watched accesses, none of which asks for its core."""
        holders = [x for x in self.kernel.body if not self.numbers.keys().isdisjoint(all_accesses((x,)))]
        match holders:
            case [isa.Spread() as spread] if not self.has_rounds:
                used = (x for step in isa.walk(spread.body) for x in (*controls(step), *step.computed))
                is_anonymous = {self.cluster, self.core}.isdisjoint(find(used, "var"))
                if is_anonymous and all(home.space is Space.GLOBAL for home in self.watched):
                    return spread.counters
        return ()

    def _consider(self, home: Buffer, must_fill: bool) -> None:
        kernel, aliases = self.kernel, [buffer for buffer, own in self.homes.items() if own == home]
        if home.space is Space.GLOBAL:
            count = written_once(kernel, aliases)
            if must_fill and (count != home.size or home in kernel.read):
                self.fills.append(home)
            is_safe = home not in self.fills and (count is not None or kernel.clusters * kernel.cores == 1)
        elif home.space is Space.SHARED and kernel.cores > 1:
            is_safe = aliases == [home] and (is_private(kernel, home) or is_published(kernel, home))
        else:
            is_safe = True
        if not is_safe:
            self.watched.add(home)

    def prologue(self) -> list[Instruction]:
        if not self.watched:
            return []
        is_first = self.cluster.eq(0) & self.core.eq(0)
        return [
            *self.new_round(),
            isa.Assign(_CLUSTER, _ROUND),
            isa.If(is_first, (isa.Store(Clock.LAUNCH.tile, _ROUND),)),
            isa.Load(_LAUNCH, Clock.LAUNCH.tile),
        ]

    def new_round(self) -> list[Instruction]:
        if not self.watched:
            return []
        clock = Clock.STAMPS.tile
        advance = on_first_core(isa.Load(_ROUND, clock), isa.Store(clock, _ROUND + self.per_round))
        return [advance, isa.Load(_ROUND, clock), isa.Assign(_ROUND, _ROUND - self.per_round + 1)]

    def _start(self, buffer: Buffer, kind: _Kind) -> Expr:
        return self.layout.region(
            ("stamps", self.homes[buffer], kind), size_of_home(self.homes, self.homes[buffer])
        )

    def _times(self, access: Access, kind: _Kind) -> Tile:
        home = self.homes[access.buffer]
        return self.atomics.times_of(access, (home, kind), size_of_home(self.homes, home))

    def _is_concurrent(self, stamp: Expr, space: Space) -> Expr:
        if space is Space.GLOBAL and not self.has_rounds:
            return (stamp >= _LAUNCH) & (stamp < self.mine)
        in_other_cluster = (stamp >= _LAUNCH) & (stamp < _CLUSTER) if space is Space.GLOBAL else FALSE
        return in_other_cluster | ((stamp >= _ROUND) & (stamp < self.mine))

    def is_blank(self, read: Access, inputs: Inputs) -> Expr:
        return inputs(read.over(LEDGER, self._start(read.buffer, _Kind.WRITE))) < _LAUNCH

    def note(self, access: Access, is_gap: Callable[[Inputs], Expr] | None = None) -> list[Instruction]:
        """An output that is read back keeps its old stamps where a write leaves gaps."""
        if access not in self.numbers:
            return []
        space, shape, steps = access.buffer.space, access.distinct, list[Instruction]()
        home, kind = self.homes[access.buffer], _kind(access)
        for clashing in (x for x in _Kind if (home, x) in self.kinds and (x is not kind or x is _Kind.WRITE)):
            inputs = Inputs()
            other = inputs(access.over(LEDGER, self._start(access.buffer, clashing)))
            values = [access.position(inputs), other - _LAUNCH, self.worker]
            collides = self._is_concurrent(other, space)
            if self.atomics.is_needed:
                worker = maximum(other - _LAUNCH, 0) % self.per_round // self.per_core
                time = inputs(self._times(access, clashing))
                look_up, is_ordered = self.atomics.has_seen(access, worker, time, inputs)
                steps, collides = steps + look_up, collides & ~is_ordered
            steps += self.checks.signal(
                lambda *seen: self._explain(access, *seen), collides, values, shape, inputs, RANK
            )
        own, inputs, stays = access.over(LEDGER, self._start(access.buffer, kind)), Inputs(), FALSE
        if kind is not _Kind.WRITE:  # of several, the first stays: this core may yet write
            stays = self._is_concurrent(inputs(own), space)
        elif is_gap and space is Space.GLOBAL and access.buffer in self.kernel.read:
            stays = is_gap(inputs)
        notes = {own: self.mine + self.numbers[access]}
        if self.atomics.is_needed:
            notes[self._times(access, kind)] = self.atomics.time_of(access)
        values = [new if stays is FALSE else select(stays, inputs(old), new) for old, new in notes.items()]
        return [*steps, isa.Map(shape, inputs.tiles, tuple(notes), tuple(values))]

    def epilogue(self) -> list[Instruction]:
        signals = []
        for buffer in (x for x in self.fills if x not in self.kernel.scratch):
            inputs = Inputs()
            is_blank = inputs(Tile(LEDGER, self._start(buffer, _Kind.WRITE), (1,))) < _LAUNCH
            stores = [x.origin for x in self.accesses if x.writes and x.buffer == buffer]
            explain = functools.partial(_explain_unwritten, buffer, stores)
            signals += self.checks.signal(
                explain, is_blank, [lane(0, buffer.size)], whole(buffer), inputs, taint.RANK
            )
        is_last = self.cluster.eq(self.kernel.clusters - 1) & self.core.eq(self.kernel.cores - 1)
        return [isa.If(is_last, tuple(signals))] if signals else []

    def _explain(self, access: Access, scene: Scene, values: Sequence[int]) -> str:
        worker, number = divmod(values[1] % self.per_round, self.per_core)
        trips = [[int(at) for at in np.unravel_index(x, self.extents)] for x in (worker, values[2])]
        if self.grid:
            worker = ((worker + 1) * self.kernel.clusters * self.kernel.cores - 1) // math.prod(self.extents)
        earlier, (cluster, core) = self.accesses[number], divmod(worker, self.kernel.cores)
        why = "no barrier lies between them" if cluster == scene.cluster else "nothing orders two clusters"
        why = f"nothing orders the parallel steps {trips[0]} and {trips[1]}" if self.grid else why
        return scene.report(
            f"race on {access.buffer.name}[{values[0]}]: {why}",
            scene.event(earlier.verb, earlier.origin, (cluster, core)),
            scene.event(access.verb, access.origin),
            scene.describe(access.buffer),
        )


def _explain_unwritten(buffer: Buffer, stores: Collection[int], scene: Scene, values: Sequence[int]) -> str:
    lines = [
        scene.line(f"no core reaches it with the write to {buffer.name}", x) for x in dict.fromkeys(stores)
    ]
    return scene.report(
        f"output {buffer.name}[{values[0]}] is never written",
        *(lines or [scene.line(f"nothing writes to {buffer.name} in the kernel", 0)]),
        scene.describe(buffer),
    )
