"""A counted kernel: its instructions, in their loops, with what each worker does there over a whole launch.

A branch leaves only its test and its steps. A step that is sometimes skipped just has fewer runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from xpujax.runtime.cost.ahead import restarted_by
from xpujax.runtime.cost.amounts import Amounts, Measure
from xpujax.runtime.cost.boxes import Boxes
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.expr import Expr


@dataclass(frozen=True, eq=False)
class Step:
    """A loop's or a branch's own step is its test."""

    instruction: isa.Instruction
    runs: Array
    amounts: Mapping[Measure, Array]
    around: tuple[isa.Instruction, ...]  # its loops and branches, outermost first
    tag: Expr | None = None  # of a transfer or a fence, in terms of the loops' counters
    # Which trips it runs on, and what a run amounts to in each box. Kept only inside loops with barriers.
    detail: tuple[Boxes, Amounts] | None = None
    arrival: Expr | None = None  # a copy to another worker stands for the one that comes here with this tag
    lags: bool = False  # a fence that is taken to leave the latest of its transfers in flight

    @cached_property
    def uses_links(self) -> bool:
        return isinstance(self.instruction, isa.Send | isa.Await)

    @cached_property
    def meets(self) -> bool:
        return isinstance(self.instruction, isa.Barrier)

    @cached_property
    def is_transfer(self) -> bool:
        return isinstance(self.instruction, isa.Dma | isa.Send)

    @cached_property
    def is_work(self) -> bool:
        """Whether it only takes the core's time. So does a barrier, once the cores are level."""
        return not isinstance(self.instruction, isa.Dma | isa.Fence | isa.Send | isa.Await)

    @cached_property
    def restarted_by(self) -> isa.Instruction | None:
        """The loop whose trips a transfer cannot run ahead of."""
        assert isinstance(self.instruction, isa.Dma)
        return restarted_by(self.instruction, self.around)


@dataclass(frozen=True, eq=False)
class Loop:
    """The kernel itself is a loop with no counter and one trip."""

    trips: Array
    counters: tuple[Expr, ...] = ()
    instruction: isa.Instruction | None = None
    body: list[Node] = field(default_factory=list)

    @cached_property
    def meets(self) -> bool:
        return any(node.meets for node in self.body)

    @cached_property
    def uses_links(self) -> bool:
        return any(node.uses_links for node in self.body)

    @cached_property
    def steps(self) -> list[Step]:
        return steps(self.body)

    @cached_property
    def transfers(self) -> list[Step]:
        return [step for step in self.steps if step.is_transfer]

    @cached_property
    def is_work(self) -> bool:
        return not self.meets and all(node.is_work for node in self.body)


Node: TypeAlias = Step | Loop


def steps(nodes: Iterable[Node]) -> list[Step]:
    return [step for node in nodes for step in (node.steps if isinstance(node, Loop) else (node,))]
