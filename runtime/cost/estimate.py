"""Turns a launch's counts into time on the chip. docs/cost-model.md states the model."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xpujax.runtime.cost.amounts import Bytes, Flops, PaddedFlops, Work
from xpujax.runtime.cost.communication import link_seconds
from xpujax.runtime.cost.counts import Counts, count, counts_of
from xpujax.runtime.cost.prices import RESOURCES, Prices
from xpujax.runtime.cost.probes import taken
from xpujax.runtime.cost.rates import GLOBAL, HOST, L3
from xpujax.runtime.cost.roofline import Totals, roofline_seconds
from xpujax.runtime.cost.timing import Timing
from xpujax.runtime.errors import unknown
from xpujax.runtime.ir.isa import Kernel, Space
from xpujax.runtime.ir.program import Action, HostStep, Launch, Start, Wait
from xpujax.runtime.machine.chip import Chip

LEVELS = ("global", "l3", "shared", "local")
STATED = "stated cost"  # what bounds a library call
_NUDGE = 1e-4  # by which a line is slowed, to see how much of that the launch feels


@dataclass(frozen=True)
class Estimate:
    """One launch. `limits` is the time that each resource alone would take.

    `seconds` is the launch, the busiest worker's arithmetic, and `waiting` for "transfers" and at "barriers".
    """

    seconds: float
    bound: str
    limits: Mapping[str, float]
    waiting: Mapping[str, float]
    bytes: Mapping[str, int]
    transfers: int
    vector_ops: int
    vector_flops: int
    matrix_flops: int
    padded_flops: int
    matrix_seconds: float  # what `matrix_flops` would take at the whole chip's rate
    assumptions: tuple[tuple[int, str], ...]


_T = TypeVar("_T")
Places: TypeAlias = tuple[str, ...]  # the memory of each operand


class _Timed(NamedTuple):
    """What is kept of a launch's `Timing`."""

    counts: Counts
    start: float
    seconds: float  # after the start
    arithmetic: float
    limits: Mapping[str, float]


# A kernel is timed as its emitter chooses it, as it is scheduled and for each report, and layers share it.
_ByKernel: TypeAlias = weakref.WeakKeyDictionary[Kernel, dict[tuple[Chip, Places], _T]]
_timings: _ByKernel[_Timed] = weakref.WeakKeyDictionary()
_estimates: _ByKernel[Estimate] = weakref.WeakKeyDictionary()


def _of_kernel(table: _ByKernel[_T], kernel: Kernel) -> dict[tuple[Chip, Places], _T]:
    return table.get(kernel) or table.setdefault(kernel, {})


def places_of(launch: Launch) -> Places:
    storages = [tensor.storage for tensor in launch.operands]
    return tuple([HOST if x.on_host else L3 if x.in_l3 else GLOBAL for x in storages])


def estimate(launch: Launch, chip: Chip) -> Estimate:
    known, key = _of_kernel(_estimates, launch.kernel), (chip, places_of(launch))
    return known.get(key) or known.setdefault(key, _estimate(launch, chip, 1, None))


def estimate_runs(launch: Launch, chip: Chip, runs: int, probed: Sequence[int] | None = None) -> Estimate:
    """The totals of that many launches. `probed` is what their probes counted, if they had any."""
    return _times(estimate(launch, chip), runs) if probed is None else _estimate(launch, chip, runs, probed)


def _times(one: Estimate, runs: int) -> Estimate:
    return one if runs == 1 else Estimate(**{name: _scaled(x, runs) for name, x in vars(one).items()})


def kernel_seconds(kernel: Kernel, chip: Chip, in_l3: Sequence[bool] | None = None) -> float:
    """For choosing between kernels before memory is planned. By default, no operand is in L3."""
    return _seconds(kernel, chip, tuple(L3 if x else GLOBAL for x in in_l3 or [False] * len(kernel.params)))


def launch_seconds(launch: Launch, chip: Chip, probed: Sequence[int] | None = None) -> float:
    """The `seconds` of an estimate, without the rest."""
    return _seconds(launch.kernel, chip, places_of(launch), probed)


def _seconds(kernel: Kernel, chip: Chip, places: Places, probed: Sequence[int] | None = None) -> float:
    if kernel.library:
        return _stated(kernel, chip).seconds
    timed = _timed(kernel, chip, places, probed)
    return timed.start + timed.seconds


def _timed(kernel: Kernel, chip: Chip, places: Places, probed: Sequence[int] | None) -> _Timed:
    known = _of_kernel(_timings, kernel) if probed is None else {}  # what a real run counted is not kept
    if (timed := known.get((chip, places))) is None:
        counts = _counts(kernel, chip, probed)
        prices = Prices(kernel, counts, places, chip)
        timing = Timing(kernel, counts.root, prices)
        timed = _Timed(counts, prices.rates.launch, timing.seconds, timing.arithmetic, timing.limits)
        known[chip, places] = timed
    return timed


def seconds_by_origin(launch: Launch, chip: Chip, probed: Sequence[int] | None = None) -> dict[int, float]:
    """Shares out one launch's time after its start: an origin gets what would be gained if it were quicker.

    So a transfer gets the time that is spent waiting for it, and what is hidden gets none.
    """
    if launch.kernel.library:
        return {}
    kernel, counts = launch.kernel, _counts(launch.kernel, chip, probed)
    prices = Prices(kernel, counts, places_of(launch), chip)
    whole = Timing(kernel, counts.root, prices).seconds
    origins = sorted({step.instruction.origin for step in counts.root.steps if step.amounts})
    felt = {x: max(Timing(kernel, counts.root, prices, {x: 1 + _NUDGE}).seconds - whole, 0) for x in origins}
    total = sum(felt.values())
    return {origin: whole * part / total if total else 0.0 for origin, part in felt.items()}


def _counts(kernel: Kernel, chip: Chip, probed: Sequence[int] | None) -> Counts:
    if probed is not None:
        return count(kernel, chip, taken(kernel, chip, probed))
    if not (kernel.dry_run and (typical := kernel.dry_run())):
        return counts_of(kernel, chip)
    counts = count(kernel, chip, taken(kernel, chip, typical.counted))
    assumed = ((0, typical.assumption),) * bool(typical.assumption)
    return dataclasses.replace(counts, assumptions=assumed + counts.assumptions)


def _scaled(figure: Any, runs: int) -> Any:
    if isinstance(figure, Mapping):
        return {name: runs * x for name, x in figure.items()}
    return runs * figure if isinstance(figure, int | float) else figure


def _stated(kernel: Kernel, chip: Chip) -> Estimate:
    """A library call takes its stated time or, if it states amounts, their roofline."""
    routine = kernel.library
    assert routine
    operand_type = kernel.params[0].dtype.name
    totals = Totals(
        global_bytes=routine.nbytes,
        vector_cycles=routine.transcendentals * chip.cycles_of("exp") / chip.lanes,
        matrix_flops=routine.flops,
        operand_type=operand_type,
    )
    seconds = float(roofline_seconds(totals, chip)) if routine.seconds is None else routine.seconds
    return Estimate(
        seconds=seconds,
        bound=STATED,
        limits=dict.fromkeys((*RESOURCES, "launch"), 0.0) | {STATED: seconds},
        waiting={"transfers": 0.0, "barriers": 0.0},
        bytes=dict.fromkeys(LEVELS, 0) | {"global": routine.nbytes},
        transfers=0,
        vector_ops=routine.transcendentals,
        vector_flops=0,
        matrix_flops=routine.flops,
        padded_flops=routine.flops,
        matrix_seconds=routine.flops / chip.matrix_rate(operand_type),
        assumptions=(),
    )


def _estimate(launch: Launch, chip: Chip, runs: int, probed: Sequence[int] | None) -> Estimate:
    kernel, places = launch.kernel, places_of(launch)
    if kernel.library:
        return _times(_stated(kernel, chip), runs)
    timed = _timed(kernel, chip, places, probed)
    counts = timed.counts
    at_barriers, total = 0.0, functools.partial(counts.total, launches=runs)
    if counts.root.meets:
        apart = Timing(kernel, counts.root, Prices(kernel, counts, places, chip), barriers=False)
        at_barriers = max(timed.seconds - apart.seconds, 0.0)
    for_transfers = max(timed.seconds - timed.arithmetic - at_barriers, 0.0)
    limits = {**timed.limits, "launch": timed.start}
    far = [sum(total(Bytes(k)) for k, x in enumerate(places) if x == level) for level in (GLOBAL, L3)]
    near = [total(Bytes(space)) for space in (Space.SHARED, Space.LOCAL)]
    flops = {key.operand_type: total(key) for key in counts.amounts if isinstance(key, Flops)}
    return Estimate(
        seconds=runs * (timed.start + timed.seconds),
        bound=max(limits, key=limits.__getitem__),
        limits=_scaled(limits, runs),
        waiting={"transfers": runs * for_transfers, "barriers": runs * at_barriers},
        bytes=dict(zip(LEVELS, far + near, strict=True)),
        transfers=total(Work.TRANSFERS),
        vector_ops=total(Work.VECTOR_OPS),
        vector_flops=total(Work.VECTOR_FLOPS),
        matrix_flops=sum(flops.values()),
        padded_flops=sum(total(PaddedFlops(name)) for name in flops),
        matrix_seconds=sum(amount / chip.matrix_rate(name) for name, amount in flops.items()),
        assumptions=counts.assumptions,
    )


def host_bytes(step: HostStep) -> int:
    return sum(tensor.nbytes for tensor in step.inputs + step.outputs)


def step_seconds(step: Action, chip: Chip) -> float:
    """A host step costs its transfers; what the host takes to compute is not chip time."""
    match step:
        case Launch():
            return launch_seconds(step, chip)
        case HostStep():
            return chip.launch_seconds + host_bytes(step) / chip.host_bandwidth
        case Start():
            return 0.0
        case Wait():  # if nothing hides it; `communication.overlaps` says how much does
            return link_seconds(step, chip)
    raise unknown(step)
