"""The seconds that one unit of each amount takes on a chip. Every estimate of a launch is made from these."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from xpujax.runtime.cost.clocks import Seconds
from xpujax.runtime.ir.isa import Engine
from xpujax.runtime.machine.chip import Chip

Amount: TypeAlias = Any  # a number, or an array with one for each way of doing the work

GLOBAL, L3, SHARED, LOCAL = "global memory", "L3", "shared memory", "local memory"
HOST, LINKS = "host transfers", "links"


class Rates:
    """For one worker of a launch that touches `working_set` bytes of global memory."""

    def __init__(self, chip: Chip, engine: Engine, working_set: Amount) -> None:
        self.chip = chip
        on_matrix = engine is Engine.MATRIX
        # A matrix unit's vector rate and local bandwidth are stated in whole clusters.
        width = chip.cores * chip.matrix_vector_speed if on_matrix else 1
        sustained = chip.main.bandwidth * chip.main_efficiency
        hits = 0.0
        if chip.cache.capacity:
            hits = np.minimum(chip.cache.capacity / np.maximum(working_set, 1), 1) ** 2  # a miss also evicts
        self.launch = chip.launch_seconds + on_matrix * chip.matrix_startup_seconds
        self.latency = chip.dma_latency_seconds  # of a transfer or a barrier
        self.scalar_cycle = 1 / chip.clock_hz
        self.vector_cycle = 1 / (chip.clock_hz * (width if on_matrix else chip.core_efficiency))
        self.byte: dict[str, Seconds] = {
            GLOBAL: hits / max(chip.cache.bandwidth, sustained) + (1 - hits) / sustained,
            L3: 1 / chip.l3.bandwidth,
            HOST: 1 / chip.host_bandwidth,
            SHARED: 1 / chip.shared.bandwidth,
            LOCAL: 1 / (chip.local.bandwidth * width),
        }

    def flop(self, operand_type: str) -> float:
        return self.chip.matrix_units / (self.chip.matrix_rate(operand_type) * self.chip.matrix_efficiency)

    def exposed_share(self, vector: Seconds, matrix: Seconds) -> Amount:
        """The share of a unit's vector work that does not hide behind its products."""
        return 1 - self.chip.matrix_vector_overlap * np.minimum(matrix / np.maximum(vector, 1e-30), 1)

    def with_interference(self, seconds: Seconds, memory: Seconds, arithmetic: Seconds) -> Seconds:
        """Adds back part of the time that was hidden: transfers and arithmetic slow each other down."""
        if self.chip.overlap == 1:
            return seconds
        return seconds + (1 - self.chip.overlap) * np.maximum(memory + arithmetic - seconds, 0.0)
