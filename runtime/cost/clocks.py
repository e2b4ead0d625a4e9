"""How a stretch of a kernel moves a worker's two clocks: when its arithmetic is done, and its transfers.

Each clock afterwards is the later of both clocks before, each plus a delay. That is a 2x2 matrix in max-plus
algebra, so stretches compose, and a loop is a power that has a closed form.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Seconds: TypeAlias = Any  # a number, or an array with one for each worker


class Stretch(NamedTuple):
    """The delay from each clock to each. The queue's clock is never behind the core's."""

    core_to_core: Seconds = 0.0
    queue_to_core: Seconds = -math.inf
    core_to_queue: Seconds = 0.0
    queue_to_queue: Seconds = 0.0

    def then(self, later: Stretch) -> Stretch:
        return Stretch(
            np.maximum(self.core_to_core + later.core_to_core, self.core_to_queue + later.queue_to_core),
            np.maximum(self.queue_to_core + later.core_to_core, self.queue_to_queue + later.queue_to_core),
            np.maximum(self.core_to_core + later.core_to_queue, self.core_to_queue + later.queue_to_queue),
            np.maximum(self.queue_to_core + later.core_to_queue, self.queue_to_queue + later.queue_to_queue),
        )

    def then_work(self, seconds: Seconds) -> Stretch:
        core, queue = self.core_to_core + seconds, self.queue_to_core + seconds
        return Stretch(
            core, queue, np.maximum(core, self.core_to_queue), np.maximum(queue, self.queue_to_queue)
        )

    def then_transfer(self, seconds: Seconds) -> Stretch:
        return Stretch(*self[:2], self.core_to_queue + seconds, self.queue_to_queue + seconds)

    def then_wait(self, in_flight: Seconds) -> Stretch:
        """Transfers finish in order, so waiting for one leaves just those that were started after it."""
        return Stretch(
            np.maximum(self.core_to_core, self.core_to_queue - in_flight),
            np.maximum(self.queue_to_core, self.queue_to_queue - in_flight),
            *self[2:],
        )

    def repeated(self, trips: Any, core_period: Seconds, queue_period: Seconds) -> Stretch:
        """A loop whose first trip is this. Each later one takes the two clocks their periods."""
        later = trips - 1
        slower = later * np.maximum(core_period, queue_period)
        # From one clock to the other and back, to spend the trips in between on whichever is slower.
        detour = self.core_to_queue + self.queue_to_core - np.maximum(self.core_to_core, self.queue_to_queue)
        return Stretch(
            np.maximum(self.core_to_core + later * core_period, detour + slower),
            self.queue_to_core + slower,
            self.core_to_queue + slower,
            np.maximum(self.queue_to_queue + later * queue_period, detour + slower),
        )

    @property
    def seconds(self) -> Seconds:
        """From an empty queue until all is done."""
        return np.maximum(self.core_to_queue, self.queue_to_queue)
