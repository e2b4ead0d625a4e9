"""Finds races between the workers of a kernel with messages, with vector clocks.

A worker's clock has, for every worker, the latest of that one's epochs that it has heard of. An epoch ends
with each message that is sent. Each element keeps the last read and the last write that each unit of its chip
has completed, and the number of copies that are still reading or writing it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xpujax.runtime.errors import SanitizerError
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.isa import Buffer, Space, Tile
from xpujax.runtime.ir.program import Launch
from xpujax.runtime.sanitize.reports import Scene, peer
from xpujax.runtime.sanitize.requests import Observation


def window(flat: Array, start: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    return np.lib.stride_tricks.as_strided(flat[start:], shape, [x * flat.itemsize for x in strides])


@dataclass(frozen=True, eq=False)
class Touch:
    """A read or a write of some elements of the buffer of `owner`, which `worker` has asked for."""

    buffer: Buffer
    pick: Callable[[Array], tuple[Array, Any]]  # from a flat shadow, an array and the elements' index in it
    owner: int
    worker: int
    writes: bool
    origin: int
    is_copy: bool = True

    @classmethod
    def of(cls, tile: Tile, start: int, shape: Sequence[int], *rest: Any) -> Touch:
        return cls(tile.buffer, lambda shadow: (window(shadow, start, shape, tile.strides), ...), *rest)

    def get(self, shadow: Array) -> Array:
        array, index = self.pick(shadow)
        return np.asarray(array[index])

    def set(self, shadow: Array, value: Any) -> None:
        array, index = self.pick(shadow)
        array[index] = value

    @property
    def verb(self) -> str:
        return "DMA " * self.is_copy + ("write" if self.writes else "read")


class _Event(NamedTuple):
    """A touch, as the worker that saw it end knows it."""

    witness: int
    epoch: int
    worker: int
    verb: str
    origin: int


class _Shadow:
    def __init__(self, size: int) -> None:
        self.events: dict[tuple[int, bool], Array] = collections.defaultdict(lambda: np.zeros(size, np.int32))
        self.copies = {writes: np.zeros(size, np.int16) for writes in (False, True)}
        self.in_flight: list[Touch] = []

    def written(self, select: Callable[[Array], Array]) -> Array:
        planes = [select(plane) for (_, writes), plane in self.events.items() if writes]
        return np.asarray(sum(x > 0 for x in (*planes, select(self.copies[True]))) > 0)


class History:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.kernel, self.scene = launch, launch.kernel, Scene(launch, 0, 0)
        assert self.kernel.peers
        self.units = self.kernel.clusters
        self.clocks = np.eye(len(self.kernel.peers.chips) * self.units, dtype=np.int32)
        self.shadows: dict[tuple[Buffer, int], _Shadow] = {}
        self.events = [_Event(0, 0, 0, "", 0)]  # a witness's later epochs have higher numbers
        self.numbers: dict[_Event, int] = {}
        self.unfenced: dict[int, list[tuple[int, Touch]]] = collections.defaultdict(list)  # each with its tag
        self.early_read: SanitizerError | None = None  # a race would explain it, so it waits for the end

    def release(self, worker: int) -> Array:
        clock: Array = self.clocks[worker].copy()
        self.clocks[worker, worker] += 1
        return clock

    def acquire(self, worker: int, clocks: Sequence[Array]) -> None:
        self.clocks[worker] = np.max([self.clocks[worker], *clocks], axis=0)

    def observe(
        self, worker: int, seen: Observation, values: Sequence[int], data: Callable[[Buffer], Array]
    ) -> None:
        access, tag, unfenced = seen.access, values[0], self.unfenced[worker]
        if access is None:
            self.finish(worker, [touch for own, touch in unfenced if tag in (own, -1)])
            unfenced[:] = [(own, touch) for own, touch in unfenced if tag not in (own, -1)]
            return
        tile, shape = access.tile, values[3 : 3 + len(access.shape)]
        if min(shape, default=1) < 1:
            return
        who = worker, worker, access.writes, access.origin, seen.is_started
        if tile.index:
            moves = window(data(tile.index.buffer), values[2], shape, tile.index.strides)
            places = values[1] + moves + np.tensordot(tile.strides, np.indices(shape), 1)
            picked = places[moves != isa.SKIP.raw]
            touch = Touch(tile.buffer, lambda shadow: (shadow, picked), *who)
        else:
            touch = Touch.of(tile, values[1], shape, *who)
        if seen.needs and not self.early_read:
            self._check_written(touch, seen.needs)
        if seen.is_started:
            self.start(touch)
            unfenced.append((tag, touch))
        else:
            self._check(touch)
            self._stamp(worker, touch)

    def start(self, touch: Touch) -> None:
        self._check(touch)
        self._count(touch, 1)
        self._shadow(touch.buffer, touch.owner).in_flight.append(touch)

    def finish(self, witness: int, touches: Iterable[Touch]) -> None:
        for touch in touches:
            self._count(touch, -1)
            self._shadow(touch.buffer, touch.owner).in_flight.remove(touch)
            self._stamp(witness, touch)

    def close(self, partitions: Collection[int]) -> None:
        if self.early_read:
            raise self.early_read
        outputs = (self.kernel.params[k] for k in self.launch.fills)
        for buffer in (x for x in outputs if x not in self.kernel.scratch):
            for worker in (self.units * k for k in sorted(partitions)):
                if not (written := self._shadow(buffer, worker).written(lambda plane: plane)).all():
                    where = peer(self.kernel, worker, whole_chip=True)
                    problem = f"output {buffer.name}[{written.argmin()}] is never written on {where}"
                    lines = self.scene.line("the kernel is", 0), self.scene.describe(buffer)
                    raise SanitizerError(self.scene.report(problem, *lines))

    def _shadow(self, buffer: Buffer, owner: int) -> _Shadow:
        key = buffer, owner // self.units if buffer.space is Space.GLOBAL else owner
        return self.shadows.get(key) or self.shadows.setdefault(key, _Shadow(buffer.size))

    def _count(self, touch: Touch, change: int) -> None:
        copies = self._shadow(touch.buffer, touch.owner).copies[touch.writes]
        touch.set(copies, touch.get(copies) + change)

    def _stamp(self, witness: int, touch: Touch) -> None:
        event = _Event(witness, int(self.clocks[witness, witness]), touch.worker, touch.verb, touch.origin)
        if event not in self.numbers:
            self.numbers[event] = len(self.events)
            self.events.append(event)
        touch.set(self._shadow(touch.buffer, touch.owner).events[witness, touch.writes], self.numbers[event])

    def _check(self, touch: Touch) -> None:
        shadow = self._shadow(touch.buffer, touch.owner)
        for writes in {True, not touch.writes} if shadow.in_flight else ():
            if (busy := touch.get(shadow.copies[writes]) > 0).any():
                element = self._first(touch, busy)
                copies = (x for x in shadow.in_flight if x.writes == writes)
                copy = next(x for x in copies if element in x.get(np.arange(x.buffer.size)))
                why = "its DMA is in flight, and no wait has shown it to be over"
                raise self._race(
                    touch, element, why, self.scene.peer_event(copy.verb, copy.origin, copy.worker)
                )
        for (witness, writes), plane in shadow.events.items():
            if witness != touch.worker and (writes or touch.writes):
                event = self.events[(numbers := touch.get(plane)).max(initial=0)]
                if event.epoch > self.clocks[touch.worker, witness]:
                    element = self._first(touch, numbers == numbers.max())
                    earlier = self.scene.peer_event(event.verb, event.origin, event.worker)
                    raise self._race(touch, element, "no semaphore orders the two", earlier)

    def _check_written(self, touch: Touch, needs: Callable[..., Any]) -> None:
        written = self._shadow(touch.buffer, touch.owner).written(touch.get)
        if written.size and not needs(written):
            self.early_read = SanitizerError(
                self.scene.report(
                    f"use of uninitialised {touch.buffer.name}[{self._first(touch, ~written)}]",
                    self.scene.peer_event("read before any write or copy", touch.origin, touch.worker),
                    self.scene.describe(touch.buffer),
                )
            )

    def _first(self, touch: Touch, among: Array) -> int:
        return int(touch.get(np.arange(touch.buffer.size))[among].min())

    def _race(self, touch: Touch, element: int, why: str, earlier: str) -> SanitizerError:
        owner = peer(self.kernel, touch.owner, whole_chip=touch.buffer.space is Space.GLOBAL)
        return SanitizerError(
            self.scene.report(
                f"race on {touch.buffer.name}[{element}] of {owner}: {why}",
                earlier,
                self.scene.peer_event(touch.verb, touch.origin, touch.worker),
                self.scene.describe(touch.buffer),
            )
        )
