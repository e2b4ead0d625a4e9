"""The time of a launch from its totals alone, for a pass that has not tiled it yet.

The work is taken to be spread evenly over the chip, with transfers and arithmetic side by side.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from xpujax.runtime.cost.clocks import Seconds
from xpujax.runtime.cost.rates import GLOBAL, Amount, Rates
from xpujax.runtime.ir.isa import Engine
from xpujax.runtime.machine.chip import Chip


@dataclass(frozen=True, kw_only=True)
class Totals:
    """What one launch does, summed over the chip. Amounts that are arrays give an array of times."""

    global_bytes: Amount = 0
    vector_cycles: Amount = 0  # one for each cheap operation on a full vector
    matrix_flops: Amount = 0  # with rows and columns padded to the unit's edge
    operand_type: str | None = None  # of the matrix work; None for a launch on the cores
    serial_transfers: Amount = 2  # whose latency nothing hides; at least a fetch and a store, as a rule


EMPTY_LAUNCH = Totals(serial_transfers=0)


def roofline_seconds(totals: Totals, chip: Chip) -> Seconds:
    """With the launch's start. `Totals()` gives the least that any kernel takes."""
    rates, arithmetic = _rates(totals, chip), arithmetic_seconds(totals, chip)
    memory = totals.global_bytes * rates.byte[GLOBAL]
    seconds = totals.serial_transfers * rates.latency + np.maximum(memory, arithmetic)
    return rates.launch + rates.with_interference(seconds, memory, arithmetic)


def arithmetic_seconds(totals: Totals, chip: Chip) -> Seconds:
    """What the vector and matrix work alone would take."""
    rates = _rates(totals, chip)
    on_vectors = totals.vector_cycles * rates.vector_cycle
    if totals.operand_type is None:
        return on_vectors / (chip.clusters * chip.cores)
    return (on_vectors + totals.matrix_flops * rates.flop(totals.operand_type)) / chip.matrix_units


def _rates(totals: Totals, chip: Chip) -> Rates:
    engine = Engine.CLUSTER if totals.operand_type is None else Engine.MATRIX
    return Rates(chip, engine, totals.global_bytes)
