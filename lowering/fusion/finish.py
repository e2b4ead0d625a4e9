"""Turns a group into a `Fusion` node in canonical form, so that equal work gives equal kernels."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from xpujax.lowering.fusion.groups import Group, Placement
from xpujax.lowering.fusion.stages import Kind, Stage
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.axes import extent, volume
from xpujax.lowering.ir.graph import Node, Value
from xpujax.lowering.ir.ops import roots_of, with_roots
from xpujax.runtime.ir.expr import ZERO, Expr, postorder, remake, terms
from xpujax.runtime.ir.expr import axis as expr_axis
from xpujax.runtime.ir.expr import node as expr_node
from xpujax.runtime.ir.scalar_ops import Folded
from xpujax.runtime.ir.walk import find, substitute_all, transform

_NAMED_OPS = 3
_UNINFORMATIVE = {"broadcast_in_dim", "constant", "convert", "iota", "reshape", "compare", "select"}


@dataclasses.dataclass(frozen=True)
class Fused:
    op: ops.Fusion
    inputs: list[Value]
    outputs: list[Value]
    label: str


class _Member(NamedTuple):
    """A stage of a group, with values and origins numbered within that group."""

    fold: ops.Fold | None
    writes: tuple[ops.Write, ...]
    outputs: tuple[int, ...]
    stored: tuple[bool, ...]  # for each output
    placement: tuple[tuple[Expr, Expr], ...]


class _Canonical(NamedTuple):
    """A fusion, and what its inputs, outputs and origins are in its group's numbers."""

    fusion: ops.Fusion
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    origins: tuple[int, ...]


def finish(group: Group, needed: Container[Value], origins: Sequence[Node]) -> Fused | None:
    """None if nothing needs the group's values. `origins` gives the node for each `origin`."""
    stages, own = [stage for stage, _ in group.members], _OwnNumbers(group.values, needed)
    members = tuple([own.member(*each) for each in group.members])
    if not any(any(member.stored) for member in members):
        return None
    made = _canonical(members, group.kind, tuple(group.axes), frozenset(group.inner))
    values, numbered = list(own.values), list(own.origins)
    lines = [origins[numbered[origin]] for origin in made.origins]
    central = [origins[x.fold.origin] for x in stages if x.fold] + [x.node for x in stages if x.bases]
    chief = central[0] if central else stages[-1].node
    fusion = dataclasses.replace(
        made.fusion,
        sources=(chief.source, *[node.source for node in lines]),
        notes=tuple(
            ("fusion", f"{s.node.label} at {s.node.source.short()} stays out: {why}")
            for s, why in group.refusals
        ),
    )
    bases = [
        x for stage, member in zip(stages, members, strict=True) if member.stored[0] for x in stage.bases
    ]
    inputs, outputs = ([values[k] for k in side] for side in (made.inputs, made.outputs))
    return Fused(fusion, inputs + bases, outputs, _label([*central, *lines, stages[-1].node]))


class _OwnNumbers:
    """Numbers a group's values and origins from the start, which makes the groups of equal layers equal."""

    def __init__(self, by_number: Sequence[Value], needed: Container[Value]) -> None:
        self.by_number, self.needed = by_number, needed
        self.values: dict[Value, int] = {}
        self.origins = {0: 0}

    def member(self, stage: Stage, placement: Placement) -> _Member:
        fold, writes = stage.with_roots(transform(stage.roots, self._renumbered))
        stored = [value in self.needed for value in stage.outputs]
        return _Member(
            fold and dataclasses.replace(fold, origin=self._origin(fold.origin)),
            writes,
            tuple(map(self._value, stage.outputs)),
            (any(stored),) * len(stored) if stage.bases else tuple(stored),
            tuple(placement.items()),
        )

    def _renumbered(self, expr: Expr, args: tuple[Expr, ...]) -> Expr:
        attr = expr.attr
        if expr.op in ("load", "old"):
            attr = self._value(self.by_number[expr.position])
        elif expr.op == "folded":
            attr = Folded(self._origin(expr.folded.fold), expr.folded.result)
        elif not expr.origin and args == expr.args:
            return expr
        return expr_node(expr.op, expr.dtype, args, attr, self._origin(expr.origin))

    def _value(self, value: Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def _origin(self, origin: int) -> int:
        return self.origins.setdefault(origin, len(self.origins))


@functools.lru_cache(1024)
def _canonical(
    members: tuple[_Member, ...], kind: Kind, axes: tuple[Expr, ...], inner: frozenset[Expr]
) -> _Canonical:
    folds, writes = _gather(members)
    roots = roots_of(folds, writes.values())
    exprs = postorder(roots)
    runs = _merge_axes(_ordered_axes(kind, axes, inner, exprs, writes.values()), inner, exprs, roots)
    renamed = dict.fromkeys(axes, ZERO)
    renamed |= {run[-1]: expr_axis(k, volume(run)) for k, run in enumerate(runs)}
    inputs: dict[int, int] = {}
    lines = {0: 0}

    def renumber(expr: Expr, args: tuple[Expr, ...]) -> Expr:
        attr = expr.attr
        match expr.op:
            case "var":
                return renamed[expr]
            case "load":
                attr = inputs.setdefault(expr.position, len(inputs))
            case "folded":
                attr = Folded([fold.origin for fold in folds].index(expr.folded.fold), expr.folded.result)
            case "old":
                attr = list(writes).index(expr.position)
        return remake(expr.op, expr.dtype, args, attr, lines.setdefault(expr.origin, len(lines)))

    new_folds, new_writes = with_roots(folds, writes.values(), transform(roots, renumber))
    fusion = ops.Fusion(
        extents=tuple(map(volume, runs)),
        inner=tuple(k for k, run in enumerate(runs) if run[0] in inner),
        folds=tuple(dataclasses.replace(x, origin=lines.setdefault(x.origin, len(lines))) for x in new_folds),
        writes=new_writes,
        serial=kind == "scatter",
    )
    return _Canonical(fusion, tuple(inputs), tuple(writes), tuple(lines)[1:])


def _gather(members: Sequence[_Member]) -> tuple[list[ops.Fold], dict[int, ops.Write]]:
    """The folds and the writes on the group's axes, with each load of its own values made the value."""
    folds: list[ops.Fold] = []
    writes: dict[int, ops.Write] = {}
    computed: dict[int, Expr] = {}
    for member in members:
        parts = [member.fold] if member.fold else [], member.writes
        roots = roots_of(*parts)
        inside = {load: computed[load.position] for load in find(roots, "load") if load.position in computed}
        own_folds, own = with_roots(*parts, substitute_all(roots, dict(member.placement) | inside))
        folds += own_folds
        computed.update((number, write.value) for number, write in zip(member.outputs, own, strict=True))
        writes.update(itertools.compress(zip(member.outputs, own, strict=True), member.stored))
    return folds, writes


def _ordered_axes(
    kind: Kind,
    axes: Sequence[Expr],
    inner: Container[Expr],
    exprs: Sequence[Expr],
    writes: Iterable[ops.Write],
) -> list[Expr]:
    """Outer axes, then inner ones, each by falling stride in the largest access where order is free."""
    offsets = [write.offset for write in writes] + [expr.args[0] for expr in exprs if expr.op == "load"]
    strides = [{a: abs(s) for a, s in terms(offset)[0].items() if a.op == "var"} for offset in offsets]
    if kind != "dot":
        strides.sort(key=lambda table: -volume(list(table)))

    def rank(axis: Expr) -> tuple[bool, int]:
        if axis in inner and kind in ("ordered", "scan", "scatter"):
            return True, 0
        return axis in inner, -next((table[axis] for table in strides if axis in table), 1 << 62)

    return sorted(axes, key=rank)


def _merge_axes(
    axes: Sequence[Expr], inner: Container[Expr], exprs: Sequence[Expr], roots: Sequence[Expr]
) -> list[list[Expr]]:
    """Runs of neighbouring axes that every index walks as if they were one."""
    uses = {x for expr in exprs if expr.op != "affine" for x in expr.args} | set(roots)
    indices = [terms(x)[0] for x in uses if x.op in ("affine", "var")]
    runs: list[list[Expr]] = []
    for axis in axes:
        previous = runs[-1][-1] if runs else None
        if (
            previous is not None
            and (previous in inner) == (axis in inner)
            and all(index.get(previous, 0) == index.get(axis, 0) * extent(axis) for index in indices)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _label(nodes: Sequence[Node]) -> str:
    labels = list(dict.fromkeys(node.label for node in nodes))
    name = "_".join(([label for label in labels if label not in _UNINFORMATIVE] or labels[-1:])[:_NAMED_OPS])
    # Two ops side by side must not read as the collective.
    return name if "reduce_scatter" in labels else name.replace("reduce_scatter", "reduce_and_scatter")
