"""The wording of the sanitizers' errors."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpujax.runtime.ir.isa import Buffer, Engine, Kernel, Space
from xpujax.runtime.ir.program import Launch
from xpujax.runtime.ir.source import Frame, Source, is_library

_MOST_CALLERS = 8


def worker(engine: Engine, cluster: int, core: int) -> str:
    return f"matrix unit {cluster}" if engine is Engine.MATRIX else f"cluster {cluster}, core {core}"


def peer(kernel: Kernel, number: int, whole_chip: bool = False) -> str:
    """A worker of a kernel with messages, by its number among all of them."""
    assert kernel.peers
    partition, unit = divmod(number, kernel.clusters)
    chip = f"chip {kernel.peers.chips[partition]}"
    return chip if whole_chip or kernel.clusters == 1 else f"{chip}, core {unit}"


def _code(frame: Frame | None) -> list[str]:
    code = linecache.getline(frame.file, frame.line).strip() if frame else ""
    return [f"      {code}"] * bool(code)


def callers(source: Source) -> list[str]:
    """The lines that say how the user's code came to the line that is shown."""
    outer = [frame for frame in source.frames if not is_library(frame.file)][1 : 1 + _MOST_CALLERS]
    return [line for x in outer for line in (f"    called from {x.file}:{x.line}", *_code(x))]


def quoted(what: str, source: Source, after: str = "") -> str:
    return "\n".join([f"  {what} at {source}{after}", *_code(source.frame), *callers(source)])


@dataclass(frozen=True)
class Scene:
    """The core on which a check failed."""

    launch: Launch
    cluster: int
    core: int

    def report(self, problem: str, *details: str) -> str:
        return "\n".join([f"kernel {self.launch.name}: {problem}", *details])

    def line(self, what: str, origin: int, after: str = "") -> str:
        """Says that `what` is at an instruction's line, and quotes that line."""
        return quoted(what, self.launch.sources[origin if origin < len(self.launch.sources) else 0], after)

    def peer_event(self, what: str, origin: int, number: int) -> str:
        """For a worker of a kernel with messages."""
        return self.line(what, origin, f" on {peer(self.launch.kernel, number)}")

    def event(self, what: str, origin: int, other: tuple[int, int] | None = None) -> str:
        place = worker(self.launch.kernel.engine, *(other or (self.cluster, self.core)))
        return self.line(what, origin, f" on {place}")

    def describe(self, buffer: Buffer) -> str:
        text = f"  {buffer.name} is {buffer.dtype}[{buffer.size}] in {buffer.space.value} memory"
        if buffer.space is Space.GLOBAL:
            tensor = self.launch.operands[self.launch.kernel.params.index(buffer)]
            return text + (f", shaped {list(tensor.shape)}" if len(tensor.shape) > 1 else "")
        return text + (f", declared at {self.launch.sources[buffer.origin]}" if buffer.origin else "")


# Turns the values that a failed check sent into its message.
Explain = Callable[[Scene, Sequence[int]], str]
