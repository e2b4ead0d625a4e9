"""Follows a counted kernel's waits to the time of a launch. docs/cost-model.md states the model.

Every trip of a loop is taken to be that worker's average trip, so no loop is walked.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xpujax.runtime.cost.clocks import Seconds, Stretch
from xpujax.runtime.cost.fences import Level, in_flight, staged
from xpujax.runtime.cost.prices import CONTENDED, LATENCY, RESOURCES, Price, Prices
from xpujax.runtime.cost.rates import LOCAL, SHARED
from xpujax.runtime.cost.tree import Loop, Node, Step, steps
from xpujax.runtime.cost.turns import turns
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array

_WAITS = isa.Dma | isa.Send | isa.Notify | isa.Barrier


class _Place(NamedTuple):
    """Where in the kernel some nodes stand."""

    levels: tuple[Level, ...]
    turns: Seconds = 1.0  # how many of a cluster's cores come here one after another, not at once

    @property
    def passes(self) -> Array:
        return self.levels[-1].passes


class Timing:
    """`weights` slows the instructions of some origins. Without `barriers`, no core waits for another."""

    def __init__(
        self,
        kernel: isa.Kernel,
        root: Loop,
        prices: Prices,
        weights: Mapping[int, float] | None = None,
        barriers: bool = True,
    ) -> None:
        self.prices, self.cores, self.barriers = prices, kernel.cores, barriers
        self.doubled = {x.name: x.storage for x in kernel.buffers if x.copies > 1}
        self.priced = {step: prices(step.amounts) for step in root.steps}
        for step, (seconds, busy) in self.priced.items():
            if weights and (weight := weights.get(step.instruction.origin)):
                self.priced[step] = Price(seconds * weight, {name: x * weight for name, x in busy.items()})
        self.started = 0  # the transfers that the walk has passed
        self.queued: dict[Step, Seconds] = {}  # behind the cluster's other cores
        self.stagger: Seconds = 0.0  # until the last worker has had its first turn at a memory
        self.filling: Seconds = 0.0  # of buffers with two copies, whose first use nothing hides

        busy = self._busy(self.priced)
        self.limits = dict.fromkeys(RESOURCES, 0.0)
        self.limits |= {name: float(np.max(prices.by_all(name, x))) for name, x in busy.items()}
        self.arithmetic = float(np.max(self._arithmetic(self.priced)))
        if root.uses_links:
            root = self._on_the_links(root, lambda part: Timing(kernel, part, prices, weights))
            self.doubled = {}
        self.numbers = {step: number for number, step in enumerate(root.transfers)}
        self.path = self._loop(root, root.trips, _Place(())).seconds
        longest = float(np.max(self.path + self.stagger + self.filling))
        self.with_full_overlap = max(longest, *self.limits.values())
        memory = max(self.limits.get(name, 0.0) for name in CONTENDED)
        self.seconds = float(prices.rates.with_interference(self.with_full_overlap, memory, self.arithmetic))

    def _on_the_links(self, loop: Loop, timed: Callable[[Loop], Timing]) -> Loop:
        """The loop as the links' own queue sees it: all between two of their steps is one piece of work."""
        body: list[Node] = []
        for uses_links, nodes in itertools.groupby(loop.body, lambda node: node.uses_links):
            if uses_links:
                body += [self._on_the_links(x, timed) if isinstance(x, Loop) else x for x in nodes]
            else:
                part = timed(Loop(np.maximum(loop.trips, 1), body=list(nodes)))
                body.append(piece := Step(isa.Map((), (), (), ()), loop.trips, {}, ()))
                self.priced[piece] = Price(part.path * loop.trips + part.stagger + part.filling, {})
        return Loop(loop.trips, loop.counters, loop.instruction, body)

    def _busy(self, among: Iterable[Step], only: Container[str] | None = None) -> dict[str, Array]:
        busy: dict[str, Array] = {}
        for step in among:
            for resource, seconds in self.priced[step].busy.items():
                if only is None or resource in only:
                    busy[resource] = busy[resource] + seconds if resource in busy else seconds
        return busy

    def _arithmetic(self, among: Iterable[Step]) -> Seconds:
        return sum(self.priced[x].seconds for x in among if not isinstance(x.instruction, _WAITS))

    def _transfer_seconds(self, step: Step) -> Seconds:
        seconds = self.priced[step].seconds
        return seconds + self.queued[step] if step in self.queued else seconds

    # Loops

    def _loop(self, loop: Loop, entries: Array, outer: _Place) -> Stretch:
        """One of the `entries` times that a worker comes to the loop."""
        passes = np.maximum(loop.trips, entries)
        place = _Place((*outer.levels, Level(loop, passes, 0)), outer.turns)
        if loop.meets and self.barriers:
            first, later = self._phases(loop.body, place)
        else:
            self._start_up(loop, place)
            first = later = self._run(loop.body, place)
        period = np.maximum(later.queue_to_queue, self._memory_period(loop, passes, entries) / place.turns)
        return first.repeated(passes / entries, later.core_to_core, period)

    def _memory_period(self, loop: Loop, passes: Array, entries: Array) -> Seconds:
        """What the memories take to serve one of every worker's later trips."""
        later, period = passes - entries, np.float64(0)
        if later.any():
            share, most = later / passes, later.max()
            for resource, seconds in self._busy(loop.steps, (*CONTENDED, LOCAL)).items():
                period = np.maximum(period, self.prices.by_all(resource, seconds * share) / most)
        return period

    def _start_up(self, loop: Loop, place: _Place) -> None:
        """Workers begin together, so at first they queue for the memories. That puts them out of step."""
        batches = self._batches(loop.body)
        self._note_stagger(batches, place)
        ahead = [x for x in batches[0] if staged(x.instruction)[0].name in self.doubled]
        if ahead:
            hidden = np.minimum(sum(map(self._transfer_seconds, ahead)), self._arithmetic(loop.steps))
            restarts = [
                x.passes for x in place.levels if any(x.loop.instruction is y.restarted_by for y in ahead)
            ]
            self.filling += hidden / place.passes * (restarts[-1] if restarts else 1)

    def _note_stagger(self, batches: Iterable[Sequence[Step]], place: _Place) -> None:
        for batch in filter(None, batches):
            busy = self._busy(batch, (*CONTENDED, LATENCY))
            moving = (sum(map(self._transfer_seconds, batch)) - busy.get(LATENCY, 0.0)) / place.passes
            for resource in busy.keys() & CONTENDED:
                served = self.prices.by_all(resource, busy[resource] / place.passes / place.turns)
                self.stagger = np.maximum(self.stagger, (served - moving) * (moving > 0))

    def _batches(self, nodes: Sequence[Node]) -> list[list[Step]]:
        """The inward transfers and the outward ones, without those of inner loops.

        Work lies between, so their queues overlap.
        """
        own = [(x, staged(x.instruction)[1]) for x in nodes if isinstance(x, Step) and x.is_transfer]
        return [[step for step, is_inward in own if is_inward == side] for side in (True, False)]

    # Between barriers

    def _phases(self, body: Sequence[Node], place: _Place) -> tuple[Stretch, Stretch]:
        """The first trip, and a later one, whose start runs on from the end of the trip before."""
        pieces: list[Stretch] = []
        for meets, group in itertools.groupby(body, lambda node: node.meets):
            nodes = list(group)
            pieces.append(self._run(nodes, place) if meets else self._phase(nodes, place))
        first = later = functools.reduce(Stretch.then, map(self._slowest, pieces))
        if not body[0].meets and not body[-1].meets:
            around = [pieces[-1].then(pieces[0]), *pieces[1:-1]]
            later = functools.reduce(Stretch.then, map(self._slowest, around))
        return first, later

    def _phase(self, nodes: Sequence[Node], place: _Place) -> Stretch:
        timed = [(x.detail[0], self.prices(x.detail[1]).seconds) for x in steps(nodes) if x.detail]
        if timed:
            counters = [x for level in place.levels for x in level.loop.counters if timed[0][0].is_looped(x)]
            ratio = turns(timed, counters, self.cores)
            level = place.levels[-1]._replace(passes=np.maximum(place.passes / ratio, 1))
            place = _Place((*place.levels[:-1], level), ratio)
        # A barrier puts the cluster's cores back in step, so they queue again.
        batches = self._batches(nodes)
        delays = [{step: self._behind_cluster(step, place) for step in batch} for batch in batches]
        self.queued.update(max(delays, key=lambda delay: np.max(sum(delay.values()))))
        self._note_stagger(batches, place)
        return self._run(nodes, place)

    def _behind_cluster(self, step: Step, place: _Place) -> Seconds:
        seconds, busy = self.priced[step]
        served = functools.reduce(np.maximum, (busy.get(x, 0 * seconds) for x in CONTENDED))
        by_cluster = self.prices.by_all(SHARED, served) / place.turns
        return np.maximum(by_cluster - (seconds - busy[LATENCY]), 0) * (step.runs > 0)

    def _slowest(self, stretch: Stretch) -> Stretch:
        """For each worker, the slowest of its cluster."""

        def longest(delay: Seconds) -> Seconds:
            return np.repeat(delay.reshape(-1, self.cores).max(1), self.cores) if np.ndim(delay) else delay

        return Stretch(*map(longest, stretch))

    # Instructions

    def _run(self, nodes: Sequence[Node], place: _Place) -> Stretch:
        """One pass over the nodes."""
        so_far: Stretch | None = None
        for is_work, group in itertools.groupby(nodes, operator.attrgetter("is_work")):
            if is_work:
                seconds = sum(self.priced[step].seconds for step in steps(group)) / place.passes
                so_far = (so_far or Stretch()).then_work(seconds)
            else:
                for node in group:
                    so_far = self._after(so_far, node, place)
        return so_far or Stretch()

    def _after(self, before: Stretch | None, node: Node, place: _Place) -> Stretch:
        if isinstance(node, Loop):
            loop = self._loop(node, place.passes, place)
            return before.then(loop) if before else loop
        stretch = before or Stretch()
        if node.is_transfer:
            self.started += 1
            stretch = stretch.then_transfer(self._transfer_seconds(node) / place.passes)
            if not (isinstance(node.instruction, isa.Dma) and node.instruction.wait):
                return stretch
        return stretch.then_wait(self._in_flight(node, place))

    def _in_flight(self, fence: Step, place: _Place) -> Seconds:
        levels = [
            level._replace(started=self.started - self.numbers[level.loop.transfers[0]])
            if level.loop.transfers
            else level
            for level in place.levels
        ]
        left = sum(self._transfer_seconds(x) * share for x, share in in_flight(fence, levels, self.doubled))
        return np.where(fence.runs > 0, left, np.inf)
