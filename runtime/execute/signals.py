"""Turns the signals that kernels send into printed lines and errors."""

from __future__ import annotations

import sys

from xpujax.runtime.errors import SanitizerError
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.program import Launch
from xpujax.runtime.native import abi
from xpujax.runtime.sanitize.bounds import guarded
from xpujax.runtime.sanitize.reports import Scene


def _barriers(launch: Launch) -> list[isa.Instruction]:
    return [step for step in isa.walk(launch.kernel.body) if isinstance(step, isa.Barrier)]


def sends_signals(launch: Launch) -> bool:
    return bool(launch.sites or launch.kernel.peers or guarded(launch.kernel).faults or _barriers(launch))


def print_signals(launch: Launch, log: Array, count: int, prefix: str = "") -> None:
    """Prints cluster by cluster, so that the text does not depend on how host threads ran."""
    lines: list[list[int]] = []
    for record in sorted(log[1 : 1 + min(count, abi.LOG_CAPACITY)].tolist(), key=lambda record: record[1]):
        if record[0] == abi.CONTINUED:
            lines[-1] += record[3:]
        else:
            lines.append(record)
    is_cut = count > abi.LOG_CAPACITY
    for site, cluster, core, *values in lines[:-1] if is_cut else lines:
        print(prefix + launch.sites[site].render(cluster, core, values))
    if is_cut:
        print(f"{launch.name} printed too much: only {len(lines) - 1:,} lines were kept", file=sys.stderr)


def fault(launch: Launch, log: Array) -> Exception:
    site, cluster, core, *values = log[0].tolist()
    scene = Scene(launch, cluster, core)
    if site < 0:
        return SanitizerError(guarded(launch.kernel).faults[-1 - site](scene, values))
    if site != abi.DIVERGENT_BARRIER:
        return (launch.sites[site].error or SanitizerError)(launch.sites[site].render(cluster, core, values))

    def state(each: int, number: int) -> str:
        if not number:
            return f"  cluster {cluster}, core {each} has finished"
        return scene.line(f"cluster {cluster}, core {each} waits", _barriers(launch)[number - 1].origin)

    return SanitizerError(
        scene.report("a barrier is not reached by every core", state(0, values[0]), state(core, values[1]))
    )
