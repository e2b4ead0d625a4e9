"""How much of an estimate rests on each of the chip's rates and latencies.

A figure's share is the time that is lost when it gets a little worse, as a share of that change. The kernels
stay as they are. Time is proportional to all these figures together, so their shares add up to one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from xpujax.runtime.cost.communication import counted_seconds
from xpujax.runtime.cost.estimate import launch_seconds, step_seconds
from xpujax.runtime.ir.program import Action, Launch, Program, Step
from xpujax.runtime.machine.chip import Chip

_NUDGE = 1e-4


def timed_figures(chip: Chip) -> list[str]:
    """The keys of its rates and its latencies."""
    return [key for key in chip.figures if key.endswith(("_seconds", "bandwidth", "_hz")) or ".rates." in key]


def seconds_resting_on(
    keys: Collection[str], program: Program, counts: Mapping[Step, int], probed: Mapping[Step, Sequence[int]]
) -> float:
    """`probed` is what real runs counted inside some kernels."""
    chip, worse = program.chip, _slightly_worse(program.chip, tuple(keys))

    @functools.cache
    def seconds(step: Action, on: Chip) -> float:
        if isinstance(step, Launch) and step in probed:
            return launch_seconds(step, on, probed[step])
        return step_seconds(step, on)

    before, after = (
        counted_seconds(dataclasses.replace(program, chip=x), counts, seconds) for x in (chip, worse)
    )
    return max(after - before, 0.0) / _NUDGE


@functools.lru_cache(64)
def _slightly_worse(chip: Chip, keys: tuple[str, ...]) -> Chip:
    factors = {key: (1 + _NUDGE) ** (1 if key.endswith("_seconds") else -1) for key in keys}
    return chip.changed({key: chip.figures[key].value * factor for key, factor in factors.items()})
