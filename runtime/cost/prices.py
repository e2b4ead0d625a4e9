"""The time that amounts take on each of a chip's resources, if nothing else is in their way."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpujax.runtime.cost.amounts import Bursts, Bytes, Flops, Measure, PaddedFlops, Sent, Work
from xpujax.runtime.cost.clocks import Seconds
from xpujax.runtime.cost.collectives import copy_seconds
from xpujax.runtime.cost.counts import Counts
from xpujax.runtime.cost.rates import GLOBAL, HOST, L3, LINKS, LOCAL, SHARED, Rates
from xpujax.runtime.errors import unknown
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.isa import Engine, Kernel, Space
from xpujax.runtime.machine.chip import Chip

LATENCY, VECTOR, MATRIX = "DMA latency", "vector", "matrix"
CONTENDED = (GLOBAL, L3, HOST, SHARED)  # those that workers share
RESOURCES = (GLOBAL, L3, SHARED, LOCAL, LATENCY, VECTOR, MATRIX)  # those that every estimate lists


class Price(NamedTuple):
    seconds: Seconds  # from an instruction's start to its end
    busy: Mapping[str, Seconds]  # by resource


class Prices:
    """For one kernel, with the memory that each of its parameters lies in."""

    def __init__(self, kernel: Kernel, counts: Counts, places: Sequence[str], chip: Chip) -> None:
        self.places, self.cores, self.counts = places, kernel.cores, counts
        touched = [min(kernel.params[k].nbytes, x) for k, x in counts.bursts.items() if places[k] == GLOBAL]
        self.rates = Rates(chip, kernel.engine, sum(touched))
        self.exposed, self.crowded = 1.0, 1 / chip.matrix_crowded_efficiency if kernel.totals > 2 else 1.0
        self._charges = {measure: self._charge(measure) for measure in counts.amounts}
        if kernel.engine is Engine.MATRIX and chip.matrix_vector_overlap:
            busy = self.busy({measure: amounts.sum() for measure, amounts in counts.amounts.items()})
            self.exposed = float(self.rates.exposed_share(max(busy[VECTOR], busy[LOCAL]), busy[MATRIX]))
            self._charges = {measure: self._charge(measure) for measure in counts.amounts}

    def busy(self, amounts: Mapping[Measure, Any]) -> dict[str, Seconds]:
        return collections.defaultdict(float, self._busy(amounts))

    def _busy(self, amounts: Mapping[Measure, Any]) -> dict[str, Seconds]:
        busy: dict[str, Seconds] = {}
        for measure, amount in amounts.items():
            if charge := self._charges[measure]:
                resource, seconds = charge[0], amount * charge[1]
                busy[resource] = busy[resource] + seconds if resource in busy else seconds
        return busy

    def __call__(self, amounts: Mapping[Measure, Any]) -> Price:
        busy = self._busy(amounts)
        at_once = [seconds for resource, seconds in busy.items() if resource != LATENCY]
        longest = functools.reduce(np.maximum, at_once) if at_once else 0.0
        return Price(longest + busy[LATENCY] if LATENCY in busy else longest, busy)

    def by_all(self, resource: str, seconds: Array) -> Seconds:
        """For each worker, the sum over all that share the resource with it."""
        if resource == SHARED:
            return np.repeat(seconds.reshape(-1, self.cores).sum(1), self.cores)
        return seconds.sum() if resource in (*CONTENDED, LINKS) else seconds

    def _charge(self, measure: Measure) -> tuple[str, float] | None:
        """The resource that it keeps busy, and the seconds for one."""
        rates = self.rates
        match measure:
            case Bursts(position):
                return self.places[position], rates.byte[self.places[position]]
            case Bytes(Space.SHARED):
                return SHARED, rates.byte[SHARED]
            case Bytes(Space.LOCAL):
                return LOCAL, rates.byte[LOCAL] * self.exposed
            case PaddedFlops(operand_type):
                return MATRIX, rates.flop(operand_type) * self.crowded
            case Work.TRANSFERS | Work.BARRIERS:
                return LATENCY, rates.latency
            case Work.SIGNALS:
                return LATENCY, rates.chip.links.inside.latency_seconds
            case Sent(pairs, batch):
                routes = (x for x in self.counts.amounts if isinstance(x, Sent) and x.batch == batch)
                batched = tuple(dict.fromkeys(x.pairs for x in routes))
                return LINKS, copy_seconds(pairs, batched, rates.chip)[measure.counts_bytes]
            case Work.VECTOR_CYCLES:
                return VECTOR, rates.vector_cycle * self.exposed
            case Work.SCALAR_CYCLES:
                return VECTOR, rates.scalar_cycle
            case Bytes() | Flops() | Work.VECTOR_OPS | Work.VECTOR_FLOPS:
                return None
        raise unknown(measure)
