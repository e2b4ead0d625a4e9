"""The ledger: the shadow memory in which checks record who touched each element, and when.

Every note comes from a clock that only goes forward, so what earlier launches left behind is simply
out of date, and the ledger is never cleared, but for regions with notes of other kinds. Kernels that use it
run their clusters in order.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from xpujax.runtime.ir.dtypes import INDEX, Array
from xpujax.runtime.ir.expr import Expr, const
from xpujax.runtime.ir.isa import Buffer, Space, Tile

LEDGER = Buffer("ledger.", Space.GLOBAL, INDEX, 0)  # its size is known only once the checks are written


class Clock(enum.IntEnum):
    STAMPS = 0  # how many have been given out
    LAUNCH = 1  # the first stamp of the current launch
    TRANSFERS = 2  # the time, which moves on with each transfer

    @property
    def tile(self) -> Tile:
        return Tile(LEDGER, const(self))


def size_of_home(homes: Mapping[Buffer, Buffer], home: Buffer) -> int:
    """That of the largest buffer that lies there."""
    return max(each.size for each in homes if homes[each] == home)


class ShadowLayout:
    """One kernel's use of the ledger."""

    def __init__(self) -> None:
        self._starts: dict[Hashable, int] = {}
        self._end = 8  # past the words, on a cache line
        self.private: list[tuple[Expr, int]] = []  # the regions that a launch begins and ends by clearing

    def private_region(self, size: int) -> Expr:
        self.private.append((self.region(object(), size), size))
        return self.private[-1][0]

    def region(self, key: Hashable, size: int) -> Expr:
        if key not in self._starts:
            self._starts[key], self._end = self._end, self._end + -(-size // 8) * 8
        return const(self._starts[key])

    @property
    def size(self) -> int:
        return self._end if self._starts else 0


_spare: list[Array] = []


@contextlib.contextmanager
def borrowed(size: int) -> Iterator[Array]:
    """Runs take turns with one ledger. One that fails does not hand it on."""
    try:
        words = _spare.pop()
    except IndexError:
        words = np.zeros(0, np.int64)
    if words.size < size:
        del words
        words = np.zeros(size, np.int64)
    yield words[:size]
    _spare[:] = [words]
