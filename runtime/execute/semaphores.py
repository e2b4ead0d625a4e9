"""A semaphore that other workers can reach, with the signals and the copies that are counted on it."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass, field

from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.sanitize.history import Touch


@dataclass(eq=False)
class Credit:
    """What one signal, or one end of a copy, adds to a semaphore."""

    amount: int  # that no wait has taken yet
    sender: int
    origin: int
    clock: Array | None = None  # the sender's, under the sanitizers
    deliver: Callable[[], None] | None = None
    touch: Touch | None = None  # the copy's read or write, which is in flight until this is complete
    departure: Credit | None = None  # of an arrival: the same copy's credit at its sender
    follows: list[Credit] = field(default_factory=list)  # arrivals that had left the sender before this began


class Semaphore:
    """Waits take the oldest credits first. That is one order in which they could have come.

    Copies can overtake each other, so one is complete only when none that could have done so is left.
    """

    def __init__(self) -> None:
        self.count = 0
        self.credits: collections.deque[Credit] = collections.deque()
        self._taken: list[Credit] = []  # but not known to be complete

    def add(self, credit: Credit) -> None:
        if credit.departure:
            own = (x for x in (*self._taken, *self.credits) if x.sender == credit.sender)
            credit.follows = [x for x in own if x.departure and not x.departure.amount]
        self.count += credit.amount
        self.credits.append(credit)

    def take(self, amount: int) -> tuple[list[Credit], list[Credit]]:
        """The credits that it draws on, and the copies that are now complete."""
        self.count -= amount
        drawn = []
        while self.credits and (amount > 0 or not self.credits[0].amount):
            drawn.append(credit := self.credits[0])
            part = min(amount, credit.amount)
            amount, credit.amount = amount - part, credit.amount - part
            if not credit.amount:
                self.credits.popleft()
                self._taken += [credit] * bool(credit.touch)
                if credit.deliver:
                    credit.deliver()
        complete = [x for x in self._taken if all(x in later.follows for later in self.credits)]
        self._taken = [x for x in self._taken if x not in complete]
        return drawn, complete
