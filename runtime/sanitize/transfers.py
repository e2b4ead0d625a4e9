"""Finds memory that is touched while a transfer to or from it is in flight, and transfers left so.

The transfers of one core with one tag are a channel. A transfer that does not wait marks its elements
with the time, its channel and its own number, and a fence notes the time for its channels: a mark that is
no older than that is in flight. Another core's fence counts only once a barrier has followed it. All of
these are stored negated, so that none is ever taken for a stamp.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from xpujax.runtime.errors import unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import TRUE, ZERO, Expr, all_of, arg, const, counter, select, var
from xpujax.runtime.ir.isa import Block, Buffer, Instruction, Kernel, Space, Tile
from xpujax.runtime.sanitize import races, taint
from xpujax.runtime.sanitize.accesses import Access, Checks, Inputs, accesses, fill, on_first_core, whole
from xpujax.runtime.sanitize.reports import Scene
from xpujax.runtime.sanitize.shadow_memory import LEDGER, Clock, ShadowLayout, size_of_home

Use = tuple[Buffer, bool]  # a buffer, and whether it is written
Pending = frozenset[tuple[Use, Expr]]  # each with its transfer's tag

_NOW, _AT_BARRIER = var("transfers.now"), var("transfers.barrier")
# Many channels can read an element at once, so each has marks of its own. Past this many words for a
# buffer, channels share their marks, and the latest reader hides the others.
_MOST_MARKS = 1 << 24


class _Hazards:
    """Finds the transfers that some path may touch before a fence. Most kernels have none."""

    def __init__(self, kernel: Kernel, homes: Mapping[Buffer, Buffer]) -> None:
        self.homes = homes
        self.found: set[Use] = set()
        self.past_barriers: set[Use] = set()
        self._left_by: dict[int, Pending] = {}
        self.at_the_end = self._flow(kernel.body, frozenset())

    def _flow(self, block: Block, pending: Pending) -> Pending:
        for step in block:
            uses = [(self.homes[access.buffer], access.writes) for access in accesses(step)]
            clashing = {(home, was) for home, writes in uses for was in (True, not writes)}
            self.found |= {use for use, _ in pending if use in clashing}
            match step:
                case isa.Dma():
                    pending |= {(use, step.tag) for use in uses if not step.wait}
                case isa.Fence(tag=None):
                    pending = frozenset()
                case isa.Fence():
                    pending -= {(use, tag) for use, tag in pending if tag is step.tag and tag.is_const}
                case isa.Barrier():
                    self.past_barriers |= {use for use, _ in pending if use[0].space is not Space.LOCAL}
                case isa.If():
                    pending = self._flow(step.body, pending) | self._flow(step.otherwise, pending)
                case isa.For() | isa.While() | isa.Spread():
                    if id(step) not in self._left_by:
                        self._left_by[id(step)] = self._flow(step.body, frozenset())
                    pending |= self._left_by[id(step)]
                    self._flow(step.body, pending)
                case isa.Map() | isa.Reduce() | isa.Mma() | isa.Load() | isa.Store():
                    pass
                case isa.Assign() | isa.Signal() | isa.Discard() | isa.Send() | isa.Notify() | isa.Await():
                    pass
                case _:
                    raise unknown(step)
        return pending


class InFlight:
    def __init__(
        self, kernel: Kernel, checks: Checks, layout: ShadowLayout, homes: Mapping[Buffer, Buffer]
    ) -> None:
        self.kernel, self.checks, self.layout, self.homes = kernel, checks, layout, homes
        hazards, written = _Hazards(kernel, homes), {homes[buffer] for buffer in kernel.written}
        self.seen_by_others = {use for use in hazards.past_barriers if use[0] in written}
        self.watched = hazards.found | self.seen_by_others
        steps = list(isa.walk(kernel.body))
        self.has_rounds = any(isinstance(step, isa.Barrier) for step in steps)
        self.started = [step for step in steps if isinstance(step, isa.Dma) and not step.wait]
        self.numbers = {id(step): number for number, step in enumerate(self.started)}
        awaited = [step.tag for step in steps if isinstance(step, isa.Fence) and step.tag is not None]
        highest = max(tag.hi for tag in awaited + [x.tag for x in self.started]) if awaited else 0
        # Powers of two, so that a mark is taken apart by shifts.
        self.tags = 1 << highest.bit_length()
        self.channels = self.tags << (kernel.cores - 1).bit_length()
        self.per_channel = 1 << len(self.started).bit_length()
        self.tick = self.per_channel * self.channels
        self.core = isa.core_id(kernel.cores)
        # For each tag, the number of the core's latest transfer that is in flight, or -1.
        self.latest = Buffer("transfers.latest", Space.LOCAL, INDEX, self.tags)
        self.may_end_early = bool(hazards.at_the_end)
        self.buffers = [self.latest] * self.may_end_early

    def _tag(self, tag: Expr) -> Expr:
        """Tags make no difference to a kernel that only ever waits for all."""
        return tag if self.tags > 1 else ZERO

    @functools.cached_property
    def _fences(self) -> Expr:
        """The time of each channel's last fence; then the same as of the last barrier, and its time."""
        return self.layout.region("fences", 2 * self.channels + 1)

    def prologue(self) -> list[Instruction]:
        steps = [fill(self.latest, const(-1))] * self.may_end_early
        if not self.watched:
            return steps
        clock, start = Clock.TRANSFERS.tile, (_NOW // self.tick + 1) * self.tick
        reset = isa.Map((const(self.channels),), (), (Tile(LEDGER, self._fences, (1,)),), (-start,))
        return [
            *steps,
            on_first_core(isa.Load(_NOW, clock), isa.Store(clock, start), reset),
            *self.new_round(),
        ]

    def new_round(self) -> list[Instruction]:
        if not self.seen_by_others:
            return []
        now, then = (Tile(LEDGER, self._fences + k * self.channels, (1,)) for k in range(2))
        time = Tile(LEDGER, self._fences + 2 * self.channels)
        keep = isa.Map((const(self.channels),), (now,), (then,), (arg(0, INDEX),))
        return [
            on_first_core(keep, isa.Load(_NOW, Clock.TRANSFERS.tile), isa.Store(time, -_NOW)),
            isa.Load(_AT_BARRIER, time),
        ]

    def fence(self, step: isa.Fence) -> list[Instruction]:
        first, count = (ZERO, self.tags) if step.tag is None else (self._tag(step.tag), 1)
        steps: list[Instruction] = []
        if self.may_end_early:
            steps.append(isa.Map((const(count),), (), (Tile(self.latest, first, (1,)),), (const(-1),)))
        if self.watched:
            fences = Tile(LEDGER, self._fences + self.core * self.tags + first, (1,))
            steps += [isa.Load(_NOW, Clock.TRANSFERS.tile), isa.Map((const(count),), (), (fences,), (-_NOW,))]
        return steps

    def epilogue(self) -> list[Instruction]:
        if not self.may_end_early:
            return []
        inputs = Inputs()
        number = inputs(Tile(self.latest, ZERO, (1,)))
        return self.checks.signal(
            self._explain_ending, number >= 0, [number], whole(self.latest), inputs, taint.RANK
        )

    @functools.cached_property
    def _reading_tags(self) -> dict[Buffer, range]:
        """The tags of the transfers that read each buffer."""
        found: dict[Buffer, range] = {}
        for step in self.started:
            tag = self._tag(step.tag)
            for home in (self.homes[tile.buffer] for tile in step.reads):
                known = found.get(home, range(tag.lo, tag.hi + 1))
                found[home] = range(min(known.start, tag.lo), max(known.stop, tag.hi + 1))
        return found

    def _planes(self, use: Use) -> int:
        """How many marks an element has."""
        home, writes = use
        if writes:
            return 1
        readers = len(self._reading_tags[home]) * (self.kernel.cores if use in self.seen_by_others else 1)
        return max(min(readers, _MOST_MARKS // max(size_of_home(self.homes, home), 1)), 1)

    def _own_plane(self, use: Use, tag: Expr) -> Expr:
        home, writes = use
        if writes:
            return ZERO
        tags, core = self._reading_tags[home], self.core if use in self.seen_by_others else ZERO
        return (core * len(tags) + tag - tags.start) % self._planes(use)

    def _marks(self, access: Access, use: Use, plane: Expr) -> Tile:
        size, planes = size_of_home(self.homes, use[0]), self._planes(use)
        if use[0].space is Space.LOCAL and self.has_rounds:
            plane, planes = plane + self.core * planes, planes * self.kernel.cores
        return access.over(LEDGER, self.layout.region(("marks", use), size * planes) + plane * size)

    def note(self, step: Instruction) -> list[Instruction]:
        steps = []
        for access in accesses(step):
            for writes in (True, False) if access.writes else (True,):
                if (use := (self.homes[access.buffer], writes)) in self.watched:
                    steps += self._check(access, use)
        return steps + self._start(step) if isinstance(step, isa.Dma) and not step.wait else steps

    def _start(self, step: isa.Dma) -> list[Instruction]:
        tag, number, clock = self._tag(step.tag), self.numbers[id(step)], Clock.TRANSFERS.tile
        mark = _NOW + (self.core * self.tags + tag) * self.per_channel + number
        steps: list[Instruction] = [
            isa.Map(access.distinct, (), (self._marks(access, use, self._own_plane(use, tag)),), (-mark,))
            for access in accesses(step)
            if (use := (self.homes[access.buffer], access.writes)) in self.watched
        ]
        if steps:
            steps = [isa.Load(_NOW, clock), isa.Store(clock, _NOW + self.tick), *steps]
        if self.may_end_early:
            moves_anything = all_of(extent > 0 for extent in step.shape)
            steps.append(isa.If(moves_anything, (isa.Store(Tile(self.latest, tag), const(number)),)))
        return steps

    def _check(self, access: Access, use: Use) -> list[Instruction]:
        inputs, shape, plane = Inputs(), access.distinct, counter("transfers.plane", self._planes(use))
        mark = -inputs(self._marks(access, use, plane))
        channel = mark // self.per_channel % self.channels
        is_own = (channel // self.tags).eq(self.core)
        entry, counts = channel, is_own if self.kernel.cores > 1 else TRUE
        if use in self.seen_by_others:
            entry, counts = channel + select(is_own, 0, self.channels), is_own | (mark < -_AT_BARRIER)
        steps: list[Instruction] = []
        if self.tags == 1 and use not in self.seen_by_others:
            fence = Tile(LEDGER, self._fences + self.core, (0,) * len(shape))
        else:
            sizes = [extent.hi for extent in shape]
            self.buffers.append(
                Buffer(f"transfers.{len(self.buffers)}", Space.LOCAL, INDEX, math.prod(sizes))
            )
            entries = Tile(self.buffers[-1], ZERO, isa.dense_strides(sizes))
            steps.append(isa.Map(shape, inputs.tiles, (entries,), (entry,)))
            fence = Tile(LEDGER, self._fences, (0,) * len(shape), entries)
        in_flight = counts & (mark >= -inputs(fence))
        explain, values = functools.partial(self._explain, access, use[1]), [access.position(inputs), mark]
        steps += self.checks.signal(explain, in_flight, values, shape, inputs, races.RANK)
        return steps if plane.is_const else [isa.For(plane, ZERO, const(plane.hi + 1), tuple(steps))]

    def _explain(self, access: Access, writes: bool, scene: Scene, values: Sequence[int]) -> str:
        channel, number = divmod(values[1] % self.tick, self.per_channel)
        core = channel // self.tags
        why = "with no fence since" if core == scene.core else "with no fence before the last barrier"
        return scene.report(
            f"race on {access.buffer.name}[{values[0]}]: its DMA is in flight, {why}",
            scene.event(
                f"DMA {'write' if writes else 'read'}", self.started[number].origin, (scene.cluster, core)
            ),
            scene.event(access.verb, access.origin),
            scene.describe(access.buffer),
        )

    def _explain_ending(self, scene: Scene, values: Sequence[int]) -> str:
        step = self.started[values[0]]
        route = f"from {step.source.buffer.name} to {step.target.buffer.name}"
        return scene.report(
            f"it ends while a DMA is in flight, {route}, that nothing waits for",
            scene.event("DMA started", step.origin),
        )
