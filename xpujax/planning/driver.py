"""The search itself: which candidates go to the workers, which the cache answers, and which are pruned."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xpujax.planning.choices import Choice, label
from xpujax.planning.formats import TIE, PlanRow, format_rate
from xpujax.planning.outcome import Cutoffs, Job, Outcome
from xpujax.planning.pickling import pickled
from xpujax.planning.pool import Task, replies
from xpujax.planning.ranking import Ranking
from xpujax.planning.row_cache import RowCache
from xpujax.planning.worker import Order, Reply
from xpujax.runtime.errors import OptionError, XpuError
from xpujax.runtime.units import format_seconds

_SECONDS_BETWEEN_LINES = 15  # of progress, where it cannot be redrawn


class PlanSearch:
    """The result depends on neither the number of cores nor the cache.

    Pruning is defined on the candidates in order: one is dropped if its floor is slower than the best before
    it. A worker knows only of those that have finished, so it drops no more, and `_rows` the rest.
    """

    def __init__(
        self,
        job: Job,
        choices: Sequence[Choice],
        work: Callable[..., float] | None = None,
        max_seconds: float | None = None,
        prune: bool = True,
        home: Any = None,
    ) -> None:
        if max_seconds is not None and not max_seconds > 0:
            raise OptionError(f"max_seconds must be above 0, not {max_seconds!r}")
        # A worker has one number of devices for life, so candidates with as many go together.
        self._choices = sorted(choices, key=lambda choice: int(choice.get("devices", 0)))
        self._job, self._prune, self._max_seconds = job, prune, max_seconds or math.inf
        self._work = [_amount(work, choice) if work else None for choice in self._choices]
        self._pickled_job = pickled(job, "the model", home)
        self._pickled = [pickled(choice, label(choice)) for choice in self._choices]
        self._outcomes: dict[int, Outcome] = {}

    def run(self) -> Ranking:
        cache, progress = RowCache(self._pickled_job.digest), _Progress(len(self._choices))
        best, keys, left = _Leaders(), dict[int, str](), dict[int, Outcome | None]()

        def record(number: int, outcome: Outcome, is_cached: bool) -> None:
            self._outcomes[number] = outcome
            progress.count(self._judged(number, outcome, best), is_cached)

        def is_answered(number: int, known: Outcome | None) -> bool:
            """From the cache. A row that was pruned serves only while an earlier plan still rules it out."""
            if known and (known.figures or known.error or self._cutoffs(number, best).rule_out(known.floor)):
                record(number, known, is_cached=True)
            return number in self._outcomes

        def draw(number: int | None) -> Task | None:
            while (number := untried.take(after=number)) is not None:
                if not is_answered(number, left[number]):
                    progress.show()
                    return self._task(number, cutoffs=self._cutoffs(number, best))
            return None

        is_interrupted = False
        try:
            for number, choice in enumerate(self._choices):
                keys[number] = cache.key(self._pickled[number].digest, self._job.environment(choice))
                if not is_answered(number, known := cache.load(keys[number])):
                    left[number] = known
            untried = _Stretches(list(left))
            with contextlib.closing(replies(self._job, self._pickled_job.data, draw)) as answered:
                for number, reply in answered:
                    record(number, reply.outcome, is_cached=False)
                    cache.save(keys[number], reply.outcome, reply.stamps)
                    progress.show()
        except KeyboardInterrupt:
            is_interrupted = True
        finally:
            progress.clear()
        return Ranking(self._rows(), is_interrupted, self._call_reports)

    def _task(self, number: int, **order: Any) -> Task:
        environment = self._job.environment(self._choices[number])
        return Task(number, environment, Order(self._pickled[number].data, **order))

    def _cutoffs(self, number: int, best: _Leaders) -> Cutoffs:
        """A candidate that takes longer can neither be the best on its hardware nor tie with it."""
        if not self._prune:
            return Cutoffs()
        slowest_tie = (1 + TIE) * (self._work[number] or 1)
        rivals = best.before(number).items()
        return Cutoffs(self._max_seconds, {hardware: cost * slowest_tie for hardware, cost in rivals})

    def _judged(self, number: int, outcome: Outcome, best: _Leaders) -> PlanRow:
        """Its row, given the best plans before it. Updates `best`."""
        floor, figures = outcome.floor, outcome.figures
        if self._cutoffs(number, best).rule_out(floor):
            rival = "the limit" if floor.seconds > self._max_seconds else "an earlier plan on these chips"
            why = f"pruned: its arithmetic alone takes {format_seconds(floor.seconds)}, slower than {rival}"
            outcome = Outcome(error=XpuError(why), floor=floor)
        elif figures and not outcome.error and figures.seconds > self._max_seconds:
            outcome = outcome._replace(
                error=XpuError(f"over the limit of {format_seconds(self._max_seconds)}")
            )
        row = PlanRow(number, self._choices[number], outcome, self._work[number])
        if not outcome.error:
            best.add(floor.hardware, number, row.cost)
        return row

    def _rows(self) -> Iterator[PlanRow]:
        best = _Leaders()
        not_tried = Outcome(error=XpuError("not tried: the search was interrupted"))
        for number in range(len(self._choices)):
            yield self._judged(number, self._outcomes.get(number, not_tried), best)

    def _call_reports(
        self, numbers: Sequence[int], method: str, /, *args: Any, **kwargs: Any
    ) -> dict[int, Any]:
        """Compiles those candidates again, and calls a method of each one's report."""
        tasks = (self._task(number, call=(method, args, kwargs)) for number in numbers)
        answered = replies(self._job, self._pickled_job.data, lambda _: next(tasks, None))
        with contextlib.closing(answered):
            return {number: self._returned(number, reply) for number, reply in answered}

    def _returned(self, number: int, reply: Reply) -> Any:
        if reply.outcome.figures != self._outcomes[number].figures:
            cause = reply.outcome.error or "the model has changed since the search"
            raise XpuError(f"cannot make the report of {label(self._choices[number])} again: {cause}")
        return reply.returned


class _Stretches:
    """Deals out the candidates so that each core walks a stretch of neighbours, which share most kernels."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers, self._positions = numbers, {number: k for k, number in enumerate(numbers)}
        self._ends = {0: len(numbers)} if numbers else {}  # of each stretch that is left, by its start

    def take(self, after: int | None) -> int | None:
        """The next in line or, if there is none, the first of the later half of the longest stretch."""
        if not self._ends:
            return None
        position = 0 if after is None else self._positions[after] + 1
        if position not in self._ends:
            start = max(self._ends, key=lambda each: self._ends[each] - each)
            position = (start + self._ends[start]) // 2
            self._ends[start], self._ends[position] = position, self._ends[start]
        if (end := self._ends.pop(position)) > position + 1:
            self._ends[position + 1] = end
        return self._numbers[position]


class _Leaders:
    """For each kind of hardware, the costs of the candidates that beat all earlier ones known at the time."""

    def __init__(self) -> None:
        self._costs: dict[str, dict[int, float]] = {}

    def add(self, hardware: str, number: int, cost: float) -> None:
        if cost < self.before(number).get(hardware, math.inf):
            self._costs.setdefault(hardware, {})[number] = cost

    def before(self, number: int) -> dict[str, float]:
        """The lowest cost among the earlier candidates."""
        return {
            hardware: min((cost for other, cost in costs.items() if other < number), default=math.inf)
            for hardware, costs in self._costs.items()
        }


def _amount(work: Callable[..., float], choice: Choice) -> float:
    amount = float(work(**choice))
    if not 0 < amount < math.inf:
        raise OptionError(f"the work of {label(choice)} is {amount}, but must be above 0")
    return amount


class _Progress:
    """One line on stderr, which a terminal or a notebook redraws."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._cached = total, 0, 0
        self._best: PlanRow | None = None
        self._redraws = sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__
        self._width, self._shown_at = 0, time.monotonic()

    def count(self, row: PlanRow, is_cached: bool) -> None:
        self._done += 1
        self._cached += is_cached
        if not row.outcome.error and (self._best is None or row.cost < self._best.cost):
            self._best = row

    def show(self) -> None:
        line = f"xpujax: searched {self._done:,} of {self._total:,} plans"
        if self._cached:
            line += f" ({self._cached:,} from the cache)"
        if best := self._best:
            line += (
                f", best {f'{format_rate(best.rate)} a second' if best.rate else format_seconds(best.cost)}"
            )
        if self._redraws:
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        elif time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
            print(line, file=sys.stderr, flush=True)
            self._shown_at = time.monotonic()

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
