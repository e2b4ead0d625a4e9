"""Turns the signals that kernels send into printed lines and errors."""

from __future__ import annotations

import sys

from xpujax.runtime import isa
from xpujax.runtime.dtypes import Array
from xpujax.runtime.errors import SanitizerError
from xpujax.runtime.native import abi
from xpujax.runtime.program import Launch


def sends_signals(launch: Launch) -> bool:
    return bool(launch.sites) or any(isinstance(step, isa.Barrier) for step in isa.walk(launch.kernel.body))


def print_signals(launch: Launch, log: Array, count: int) -> None:
    """Prints cluster by cluster, so that the text does not depend on how host threads ran."""
    records = log[1 : 1 + min(count, abi.LOG_CAPACITY)].tolist()
    for site, cluster, core, *values in sorted(records, key=lambda record: record[1]):
        print(launch.sites[site].render(cluster, core, values))
    if count > abi.LOG_CAPACITY:
        print(f"{launch.name}: only {abi.LOG_CAPACITY:,} of {count:,} lines were kept", file=sys.stderr)


def fault(launch: Launch, log: Array) -> Exception:
    site, cluster, core, *values = log[0].tolist()
    if site != abi.DIVERGENT_BARRIER:
        return (launch.sites[site].error or SanitizerError)(launch.sites[site].render(cluster, core, values))
    barriers = [step for step in isa.walk(launch.kernel.body) if isinstance(step, isa.Barrier)]

    def state(number: int) -> str:
        return (
            f"waits at the barrier at {launch.sources[barriers[number - 1].origin]}"
            if number
            else "has finished"
        )

    return SanitizerError(
        f"barrier not reached by every core, in kernel {launch.name}, cluster {cluster}:\n"
        f"  core 0 {state(values[0])}\n  core {core} {state(values[1])}"
    )
