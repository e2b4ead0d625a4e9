"""What a Pallas kernel does to its refs and semaphores. An `ops.Effect` holds one of these actions.

The node's inputs are the operands that an action's docstring names, then the indices of its windows.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from xpujax.runtime.ir.dtypes import DType, Shape
from xpujax.runtime.ir.source import Source


class MemoryKind(enum.Enum):
    BUFFER = enum.auto()  # in the matrix unit: VMEM and SMEM alike
    ARRAY = enum.auto()  # left in global memory
    SEMAPHORE = enum.auto()


@dataclass(frozen=True, eq=False)
class RefMemory:
    """The storage behind a ref."""

    name: str
    kind: MemoryKind
    dtype: DType
    shape: Shape
    source: Source
    is_read_only: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class RefWindow(NamedTuple):
    """A strided slice of a memory. It starts at `offset`, plus each run-time index times its step."""

    memory: RefMemory
    offset: int
    steps: tuple[int, ...]
    shape: Shape
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The number of elements from its first to its last, gaps included."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))


class Allocate(NamedTuple):
    """Starts a scoped memory's life: a buffer is uninitialised, and semaphores are zero."""

    memory: RefMemory


class Free(NamedTuple):
    """Ends it. Semaphores have to be back at zero."""

    memory: RefMemory


class CheckSlice(NamedTuple):
    """Takes the start and the length of a slice, and stops the program if it is out of bounds."""

    name: str
    shape: Shape
    axis: int
    stride: int
    needs_sanitizers: bool = False


class Load(NamedTuple):
    """Gives the window's whole span, so that fusion sees the real strides. The gaps are undefined."""

    window: RefWindow


class Store(NamedTuple):
    """Takes the value."""

    window: RefWindow


class Gather(NamedTuple):
    """Takes flat indices into the memory, and gives those elements. A negative index is skipped."""

    memory: RefMemory


class Scatter(NamedTuple):
    """Takes indices as `Gather` does, and the elements."""

    memory: RefMemory


class StartCopy(NamedTuple):
    """Takes the extents, starts a DMA, and adds its bytes to the semaphore."""

    source: RefWindow
    target: RefWindow
    semaphore: RefWindow


class AddToSemaphore(NamedTuple):
    """Takes `factors` scalars, adds their product times `scale`, and gives the count. A wait subtracts."""

    semaphore: RefWindow
    factors: int
    scale: int


class SendCopy(NamedTuple):
    """Takes the extents, a chip and a core, and starts a DMA into that one's `target`."""

    source: RefWindow
    target: RefWindow
    departure: RefWindow  # the semaphore here
    arrival: RefWindow  # and the one there


class SignalPeer(NamedTuple):
    """Takes an amount, a chip and a core, and adds it to that one's semaphore."""

    semaphore: RefWindow


class Check(NamedTuple):
    """Takes a flag and an integer for `explain`, and stops the program if the flag is set."""

    explain: Callable[[int], str]
    needs_sanitizers: bool


class Print(NamedTuple):
    """Takes the values that `render` formats."""

    render: Callable[..., str]


Action: TypeAlias = (
    Allocate
    | Free
    | CheckSlice
    | Check
    | Load
    | Store
    | Gather
    | Scatter
    | Print
    | StartCopy
    | AddToSemaphore
    | SendCopy
    | SignalPeer
)
