"""A stage is the unit of fusion: one loop nest that computes stored values from loads of others."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from xpujax.lowering.ir.axes import divided_axis, split_axis, volume
from xpujax.lowering.ir.graph import Node, Value
from xpujax.lowering.ir.ops import Dot, Fold, Write, roots_of, with_roots
from xpujax.runtime.ir.dtypes import INDEX, Shape
from xpujax.runtime.ir.expr import Expr, postorder, terms
from xpujax.runtime.ir.walk import find, substitute_all
from xpujax.runtime.machine.chip import Chip

Kind = Literal["loop", "reduce", "ordered", "scan", "dot", "scatter"]


def dot_shape(node: Node) -> Shape:
    """The extents of a product's axes: the result's, then those summed over."""
    dot = node.op
    assert isinstance(dot, Dot)
    extents = dict(enumerate(node.output.shape))
    for side, operand in zip((dot.left, dot.right, dot.groups), node.inputs, strict=False):
        extents.update(zip(side, operand.shape, strict=True))
    return tuple(extents[a] for a in sorted(extents))


def most_addresses(chip: Chip) -> int:
    """How many offsets a matrix unit may keep in tables: an eighth of its buffer, with their sources."""
    return chip.matrix_buffer // (8 * 2 * INDEX.itemsize)


def is_fetchable(offset: Expr, addresses: int) -> bool:
    """Whether a tile at this offset is whole runs, at strides or at no more than so many places from data."""
    strides = terms(offset)[0]
    irregular = [atom for atom in strides if atom.op != "var"]
    varying = find(irregular, "var")
    has_runs = not varying or any(a.op == "var" and s == 1 and a not in varying for a, s in strides.items())
    return all(find([atom], "load") for atom in irregular) and has_runs and volume(varying) <= addresses


def arithmetic_in(expr: Expr) -> list[Expr]:
    """The operations on the loaded elements, and not those that give their addresses."""
    parts = postorder([expr], set(find([expr], "load")))
    return [part for part in parts if part.args and part.op != "load" and part.dtype is not INDEX]


@dataclass(eq=False)
class Stage:
    """Until `finish` renumbers them, a `load` indexes the fuser's values, and a `folded` names an origin."""

    node: Node
    kind: Kind
    axes: tuple[Expr, ...]
    inner: frozenset[Expr]
    outputs: tuple[Value, ...]
    writes: tuple[Write, ...]
    fold: Fold | None = None
    bases: tuple[Value, ...] = ()  # what partly written outputs start as

    def __post_init__(self) -> None:
        self.roots = roots_of([self.fold] if self.fold else [], self.writes)
        self.exprs = postorder(self.roots)
        self.loads = [expr for expr in self.exprs if expr.op == "load"]

    @property
    def makes_its_rows(self) -> bool:
        """Whether it reduces values that it computes and does not load, as a sum of a one-hot does.

        Such a stage can join any reduction of its shape.
        """
        return self.kind == "reduce" and self.inner.isdisjoint(postorder(self.loads))

    def with_roots(self, roots: Sequence[Expr]) -> tuple[Fold | None, tuple[Write, ...]]:
        """The fold and the writes, with `roots` in place of their own."""
        folds, writes = with_roots([self.fold] if self.fold else [], self.writes, roots)
        return folds[0] if folds else None, writes

    def refined(self) -> Stage:
        """Splits axes until none is divided by one of its factors, which turns reshapes into strides."""
        division = divided_axis(self.exprs)
        return self._split(*division).refined() if division else self

    def _split(self, axis: Expr, low_extent: int) -> Stage:
        parts = split_axis(axis, low_extent)
        replacement = {axis: parts[0] * low_extent + parts[1]}
        fold, writes = self.with_roots(substitute_all(self.roots, replacement))
        axes = tuple(new for old in self.axes for new in (parts if old is axis else [old]))
        inner = self.inner - {axis} | set(parts) if axis in self.inner else self.inner
        return dataclasses.replace(self, axes=axes, inner=inner, fold=fold, writes=writes)
