"""A group is the stages that will share a kernel, placed on one set of axes.

A stage can join if it reads each of the group's values exactly where the group makes it. Lining the
two sets of axes up is a matter of comparing strides, and of splitting an axis where they differ.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xpujax.lowering.fusion.stages import Stage
from xpujax.lowering.ir.axes import extent, is_affine, split_axis, volume
from xpujax.lowering.ir.graph import Value
from xpujax.lowering.ir.ops import flat
from xpujax.runtime.ir.expr import ZERO, Expr, counter, terms
from xpujax.runtime.ir.walk import substitute, substitute_all

Placement = dict[Expr, Expr]  # each of a stage's axes in terms of the group's


@dataclass(frozen=True)
class Limits:
    loads: int  # each takes a buffer in local memory
    stages: int  # each may take one too
    addresses: int  # that a product may look up
    tile_edge: int  # of a product's largest square tile


class Refusal(Exception):
    """Why a stage cannot join a group."""


class Group:
    def __init__(self, stage: Stage, values: Sequence[Value]) -> None:
        placement = {axis: counter(f"g{k}", extent(axis)) for k, axis in enumerate(stage.axes)}
        self.values = values  # by number
        self.kind = stage.kind
        self.axes = list(placement.values())
        self.inner = {placement[axis] for axis in stage.inner}
        ragged = stage.fold.values[2::3] if stage.fold and stage.kind == "dot" else ()
        self.whole = {placement[axis] for axis in ragged}  # the axes that must not be split
        self.members: list[tuple[Stage, Placement]] = []
        self.made: dict[Value, Expr | None] = {}  # at which offset; None if no other stage can use it here
        self.read: dict[Value, Expr] = {}
        self.bases: set[Value] = set()
        self.loads: set[tuple[int, Expr]] = set()  # each value's number, with an offset
        self.is_consumed = False  # by another step, so it can no longer move later
        self.refusals: list[tuple[Stage, str]] = []
        self.add(stage, placement)

    def add(self, stage: Stage, placement: Placement) -> None:
        if stage.kind == "reduce" and self.kind == "loop":
            self.kind, self.inner = "reduce", _image(stage.inner, placement)
        self.members.append((stage, placement))
        self.bases.update(stage.bases)
        outside = [load for load in stage.loads if self.values[load.position] not in self.made]
        # Offsets are the same in equal layers, and so are placed once; the loads themselves are not.
        placed = substitute_all([*[x.args[0] for x in outside], *[x.offset for x in stage.writes]], placement)
        for load, offset in zip(outside, placed, strict=False):
            self.loads.add((load.position, offset))
            self.read[self.values[load.position]] = offset
        for value, write, offset in zip(stage.outputs, stage.writes, placed[len(outside) :], strict=True):
            self.made[value] = None if write.partial else offset

    def place(self, stage: Stage) -> Placement:
        """Where `stage` would lie on this group's axes. Raises `Refusal` if it cannot join."""
        anchors = [load for load in stage.loads if self._offset_of(self.values[load.position]) is not None]
        anchors = [load for load in anchors if is_affine(load.args[0])]
        if anchors:
            placement = self._line_up(stage, max(anchors, key=self._weight))
        elif stage.makes_its_rows and self.kind == "reduce" and volume(stage.axes) == volume(self.axes):
            sides = (sorted(each.axes, key=each.inner.__contains__) for each in (stage, self))
            placement = self._match(*(flat(axes, tuple(map(extent, axes))) for axes in sides))
        else:
            raise Refusal("it reads elements that another core makes")
        shared = [load for load in stage.loads if self.values[load.position] in self.made]
        for load, offset in zip(
            shared, substitute_all([load.args[0] for load in shared], placement), strict=True
        ):
            if offset is not self.made[self.values[load.position]]:
                raise Refusal("it reads elements that another core makes")
        if stage.kind == "reduce":
            over, covered = _image(stage.inner, placement), _image(stage.axes, placement)
            if len(covered) < len(self.axes) or (self.inner and over != self.inner):
                raise Refusal("it reduces over other axes")
        return placement

    def check_kinds(self, stage: Stage, limits: Limits) -> None:
        """Raises `Refusal` for the reasons that do not depend on how the axes line up."""
        if stage.kind == "dot":
            raise Refusal("a matmul reads whole operands from memory")
        if stage.kind not in ("loop", "reduce"):
            raise Refusal("it must walk its elements in order")
        if self.kind not in ("loop", "reduce", "dot"):
            raise Refusal("nothing can follow ordered work in its kernel")
        if self.kind == "dot" and stage.kind == "reduce":
            raise Refusal("matrix units do not reduce")
        read = {self.values[load.position] for load in stage.loads}
        if not self.bases.isdisjoint([*read, *stage.bases]) or any(
            b in self.read or b in self.made for b in stage.bases
        ):
            raise Refusal("one of the two updates in place what the other uses")
        fresh = sum(value not in self.made and value not in self.read for value in read)
        if len(self.members) >= limits.stages or len(self.loads) + fresh > limits.loads:
            raise Refusal("local memory would be split among too many buffers")

    def _weight(self, anchor: Expr) -> tuple[int, bool]:
        return volume(list(terms(anchor.args[0])[0])), self.values[anchor.position] in self.made

    def _offset_of(self, value: Value) -> Expr | None:
        return self.made[value] if value in self.made else self.read.get(value)

    def _line_up(self, stage: Stage, anchor: Expr) -> Placement:
        offset = self._offset_of(self.values[anchor.position])
        assert offset is not None
        placement = self._match(anchor.args[0], offset)
        used = _image(placement, placement)
        mine, theirs = [a for a in stage.axes if a not in placement], [a for a in self.axes if a not in used]
        if theirs and set(theirs) != self.inner:
            raise Refusal("their shapes differ")
        if mine:
            if self.kind != "reduce" or volume(mine) != volume(theirs):
                raise Refusal("it would repeat the work for each element of a broadcast")
            placement |= self._match(*(flat(axes, tuple(map(extent, axes))) for axes in (mine, theirs)))
        elif self.kind == "dot" and not theirs:
            raise Refusal("their shapes differ")
        return placement

    def _match(self, mine: Expr, theirs: Expr) -> Placement:
        """The placement that makes a stage's offset equal to one of the group's."""
        (my_strides, my_start), (their_strides, their_start) = terms(mine), terms(theirs)
        if my_start != their_start or not is_affine(theirs):
            raise Refusal("it reads elements that another core makes")
        placement = dict.fromkeys(my_strides, ZERO)
        wanted = sorted(((s, extent(a), a) for a, s in my_strides.items()), key=lambda digit: -abs(digit[0]))
        offered = sorted(((s, a) for a, s in their_strides.items()), key=lambda digit: -abs(digit[0]))
        while wanted and offered:
            (stride, length, axis), (their_stride, their_axis) = wanted.pop(), offered.pop()
            common = min(length, extent(their_axis))
            if stride != their_stride or length % common or extent(their_axis) % common:
                raise Refusal("their shapes do not line up")
            if extent(their_axis) > common:
                if their_axis in self.whole:
                    raise Refusal("it would split a ragged axis")
                high, their_axis = self._split(their_axis, common)
                offered.append((stride * common, high))
            placement[axis] += their_axis * (stride // my_strides[axis])
            if length > common:
                wanted.append((stride * common, length // common, axis))
        if wanted or offered:
            raise Refusal("it reads only part of the result")
        return placement

    def _split(self, axis: Expr, low_extent: int) -> tuple[Expr, Expr]:
        high, low = parts = split_axis(axis, low_extent)
        change = {axis: high * low_extent + low}
        position = self.axes.index(axis)
        self.axes[position : position + 1] = parts
        if axis in self.inner:
            self.inner = self.inner - {axis} | set(parts)
        tables: list[dict[Any, Expr]] = [self.read, *(placement for _, placement in self.members)]
        for table in tables:
            table.update(zip(list(table), substitute_all(list(table.values()), change), strict=True))
        self.made = {value: None if at is None else substitute(at, change) for value, at in self.made.items()}
        return parts


def _image(axes: Iterable[Expr], placement: Placement) -> set[Expr]:
    return {atom for axis in axes for atom in terms(placement[axis])[0]}
