"""Groups ops into kernels.

Walking the graph once, each elementwise op and view becomes an expression over loads, so reshapes,
transposes and slices end up as index maps. A value is kept in memory, as a stage, only where that is
needed or cheaper than computing it again. Each stage then joins the group of one that it reads, if it
can, and a value that only its own group reads is never written after all.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence

from xpujax.lowering.fusion.finish import finish
from xpujax.lowering.fusion.groups import Group, Limits, Refusal
from xpujax.lowering.fusion.stages import Kind, Stage, arithmetic_in, dot_shape, is_fetchable, most_addresses
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.axes import volume
from xpujax.lowering.ir.build import at_coordinates, behind_views, splat_of
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.labels import pass_on
from xpujax.lowering.ir.ops import Fold, Write, axes, flat, own_offset
from xpujax.runtime.errors import VerifyError, unknown
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import Expr, const, is_costly, postorder, terms
from xpujax.runtime.ir.expr import node as expr_node
from xpujax.runtime.ir.scalar_ops import Folded
from xpujax.runtime.ir.walk import call, find, substitute
from xpujax.runtime.machine.chip import Chip

_LARGEST_INLINE = 96  # subexpressions
_CHEAP = 10  # operations that are as good as free next to a load
_DECODING = 16  # operations that a product may repeat on each tile of an operand that is stored narrow
_NARROWER = 0.9
_TILE_BYTES = (
    16  # for each element of a square tile: the total, and two copies of both factors and the result
)
_STRIDING = ("const", "var", "affine", "floordiv", "mod")
_NEARBY = 8  # steps; joining from further away would keep buffers alive for long


def fuse(graph: Graph, chip: Chip) -> Graph:
    memory = chip.local.capacity
    limits = Limits(
        loads=min(max(memory // 64, 3), 20),
        stages=min(max(memory // 32, 2), 256),
        addresses=most_addresses(chip),
        tile_edge=math.isqrt(chip.matrix_buffer // _TILE_BYTES),
    )
    return _Fuser(graph, limits, {}).run()


class _Fuser:
    def __init__(self, graph: Graph, limits: Limits, replaced: dict[Value, Value]) -> None:
        self.graph, self.limits, self.replaced = graph, limits, replaced
        self.uses = collections.Counter([value for node in graph.nodes for value in set(node.inputs)])
        self.needed = {
            *graph.results,
            *(value for n in graph.nodes if not isinstance(n.op, ops.Regular) for value in n.reads),
        }
        scatters, dots = ([n for n in graph.nodes if isinstance(n.op, op)] for op in (ops.Scatter, ops.Dot))
        self.in_memory = self.needed | {x for node in scatters for x in node.inputs[: len(node.outputs)]}
        self.in_memory |= {behind_views(x) for node in dots for x in node.inputs[2:]}
        self.reads_by_products: collections.Counter[Value] = collections.Counter()
        for node in dots:  # a factor is read once for each tile of the other one
            terms_summed = math.prod(dot_shape(node))
            for x in node.inputs[:2]:
                other_side = terms_summed // x.size
                self.reads_by_products[behind_views(x)] += -(-other_side // limits.tile_edge)
        self.inlined: dict[Value, Expr] = {}  # over the value's own axes
        self.numbers: dict[Value, int] = {}
        self.values: list[Value] = []
        self.origins: list[Node] = list(graph.nodes[:1])  # origin 0 means none
        self.steps: dict[Group | Node, int] = {}  # with their positions in the schedule
        self.clock = 0
        self.makers: dict[Value, Group | Node] = {}
        self.last_readers: dict[Value, Group] = {}
        self.last_reduction: Group | None = None

    def run(self) -> Graph:
        for node in self.graph.nodes:
            self.origins.append(node)
            self._visit(node, len(self.origins) - 1)
        nodes = list(filter(None, map(self._emit, sorted(self.steps, key=self.steps.__getitem__))))
        return Graph(
            self.graph.params, tuple(nodes), tuple(self.replaced.get(v, v) for v in self.graph.results)
        )

    def _emit(self, step: Group | Node) -> Node | None:
        if isinstance(step, Node):
            op = step.op.map_regions(lambda region: _Fuser(region, self.limits, self.replaced).run())
            inputs, outputs, source, label = list(step.inputs), list(step.outputs), step.source, step.label
        elif fused := finish(step, self.needed, self.origins):
            op, source, label = fused.op, fused.op.sources[0], fused.label
            inputs, outputs = fused.inputs, fused.outputs
        else:
            return None
        inputs = [self.replaced.get(value, value) for value in inputs]
        node = Node(op, inputs, [x.type for x in outputs], source, label)
        self.replaced.update(zip(outputs, node.outputs, strict=True))
        pass_on(outputs, node.outputs)
        return node

    # Expressions

    def _number(self, value: Value) -> int:
        if value not in self.numbers:
            self.numbers[value] = len(self.values)
            self.values.append(value)
        return self.numbers[value]

    def _expr(self, value: Value) -> Expr:
        if value in self.inlined:
            return self.inlined[value]
        return self._load(value) if (splat := splat_of(value)) is None else splat

    def _load(self, value: Value) -> Expr:
        return expr_node("load", value.dtype, (own_offset(value.shape),), self._number(value))

    def _exprs(self, values: Sequence[Value]) -> list[Expr]:
        """The values' expressions, having stored as many as it takes for all to fit one kernel."""
        while True:
            exprs = [self._expr(value) for value in values]
            parts = postorder(exprs)
            if len(parts) <= _LARGEST_INLINE and [x.op for x in parts].count("load") <= self.limits.loads:
                return exprs
            pending = [value for value in values if value in self.inlined and self.inlined[value].args]
            if not pending:
                return exprs
            self._store(max(pending, key=lambda value: len(postorder([self.inlined[value]]))))

    def _is_cheap(self, expr: Expr, within_bytes: float | None = None) -> bool:
        """Whether computing `expr` again costs no more than loading it would."""
        parts = postorder([expr])
        loads = [part for part in parts if part.op == "load"]
        operations = [part for part in parts if part.args and part.op != "load" and part.dtype is not INDEX]
        if len(operations) > _CHEAP or (loads and any(map(is_costly, operations))):
            return False
        if within_bytes is None or not operations:
            return True
        return sum(_bytes_touched(load) for load in loads) <= within_bytes

    def _visit(self, node: Node, origin: int) -> None:
        op = node.op
        match op:
            case ops.Map():
                self._define(node, call([op.expr], self._exprs(node.inputs), origin)[0])
            case ops.View():
                operand = node.inputs[0]
                repeats = node.output.size > operand.size or self.uses[operand] > 1
                if repeats and operand in self.inlined and not self._is_cheap(self.inlined[operand]):
                    self._store(operand)
                element, *indices = self._exprs(node.inputs)
                self._define(
                    node, substitute(element, at_coordinates(operand, call(op.coordinates, indices)))
                )
            case ops.Reduce():
                self._fold(node, "ordered" if op.ordered else "reduce", op.axes, op.combine, origin)
            case ops.Scan():
                self._fold(node, "scan", [op.axis], op.combine, origin)
            case ops.Dot():
                self._dot(node, op, origin)
            case ops.Scatter():
                self._scatter(node, op, origin)
            case _ if isinstance(op, ops.Irregular | ops.Attention | ops.Effect | ops.Final):
                self._consume(node.reads, node)
                self._schedule(node)
                self.makers.update(dict.fromkeys(node.outputs, node))
            case ops.Hlo() | ops.Fusion():
                raise VerifyError(f"{type(op).__name__} cannot be fused")
            case _:
                raise unknown(op)

    def _define(self, node: Node, expr: Expr) -> None:
        value = node.output
        self.inlined[value] = expr
        # Rounded where it is made, a product goes to memory in the narrower type.
        narrows = expr.op == "convert" and any(isinstance(x.op, ops.Dot | ops.Scan) for x in node.inputs)
        is_shared = self.uses[value] > 1 and not self._is_cheap(expr, 1.25 * value.nbytes + 4096)
        is_read_whole = value in self.reads_by_products and not self._is_read_in_place(expr, value)
        if value in self.in_memory or narrows or is_shared or is_read_whole:
            self._store(value)

    def _is_read_in_place(self, expr: Expr, value: Value) -> bool:
        """Whether a product does better to fetch and compute this factor a tile at a time than to copy it."""
        loads, operations = find([expr], "load", outermost=True), arithmetic_in(expr)
        atoms = [atom for load in loads for atom in terms(load.args[0])[0] if not find([atom], "load")]
        if not loads or len(operations) > _DECODING or any(x.op not in _STRIDING for x in postorder(atoms)):
            return False
        if not operations:
            return True
        if not any(x.op == "convert" for x in operations):
            return False
        is_narrower = sum(map(_bytes_touched, loads)) <= _NARROWER * value.nbytes
        # What a kernel of this graph makes is better converted there.
        is_from_outside = not any(isinstance(self.makers.get(self.values[x.position]), Group) for x in loads)
        return is_narrower or (is_from_outside and self.reads_by_products[value] == self.uses[value] == 1)

    # Stages

    def _store(self, value: Value) -> None:
        assert value.node
        write = Write(own_offset(value.shape), self.inlined.pop(value))
        self._place(_stage(value.node, "loop", axes(value.shape), (), [value], [write]))

    def _fold(
        self, node: Node, kind: Kind, over: Sequence[int], combine: tuple[Expr, ...], origin: int
    ) -> None:
        assert kind in ("reduce", "ordered", "scan")
        count, position = len(node.outputs), axes(node.inputs[0].shape)
        exprs = self._exprs(node.inputs)
        fold = Fold(kind, tuple(exprs[:count]), tuple(exprs[count:]), combine, origin)
        offset = flat(
            [i for a, i in enumerate(position) if a not in over or kind == "scan"], node.output.shape
        )
        writes = [
            Write(offset, expr_node("folded", x.dtype, attr=Folded(origin, k)))
            for k, x in enumerate(node.outputs)
        ]
        self._place(_stage(node, kind, position, [position[a] for a in over], node.outputs, writes, fold))

    def _dot(self, node: Node, dot: ops.Dot, origin: int) -> None:
        result, position = node.output, axes(dot_shape(node))
        sides = (dot.left, dot.right, dot.groups, dot.groups)[: len(node.inputs)]
        write = Write(
            flat(position[: result.rank], result.shape),
            expr_node("folded", result.dtype, attr=Folded(origin, 0)),
        )
        while True:
            values = [
                substitute(self.inlined.get(x, self._load(x)), at_coordinates(x, [position[a] for a in side]))
                for x, side in zip(node.inputs, sides, strict=True)
            ]
            if dot.ragged is not None:
                values[2:] = position[dot.ragged], *values[2:], position[dot.groups[-1]]
            fold = Fold(
                "dot",
                tuple(values),
                (const(0, result.dtype),),
                origin=origin,
                mode=dot.mode,
                typical=dot.typical,
            )
            stage = _stage(node, "dot", position, position[result.rank :], [result], [write], fold)
            assert stage.fold
            # A ragged axis has to stay whole, and so do its groups.
            is_split = any(x.op != "var" for x in stage.fold.values[2::3])
            irregular = [
                x
                for x, factor in zip(node.inputs[:2], stage.fold.values, strict=False)
                if x in self.inlined and (is_split or not self._can_fetch(factor))
            ]
            if not irregular:
                return self._place(stage)
            self._store(irregular[0])

    def _can_fetch(self, factor: Expr) -> bool:
        """A factor that is computed may read a small input, such as a scale, in any order."""
        loads = find([factor], "load", outermost=True)
        checked = loads if factor.op == "load" else [x for x in loads if find(x.args, "load")]
        return all(is_fetchable(load.args[0], self.limits.addresses) for load in checked)

    def _scatter(self, node: Node, scatter: ops.Scatter, origin: int) -> None:
        count = len(node.outputs)
        bases, operands = node.inputs[:count], node.inputs[count:]
        # What still reads the old tensor is stored, so that the update can be in place.
        for operand in operands:
            if operand in self.inlined and any(
                self.values[x.position] in bases for x in find([self.inlined[operand]], "load")
            ):
                self._store(operand)
        exprs = self._exprs(operands)
        old = [expr_node("old", value.dtype, attr=self._number(value)) for value in node.outputs]
        values = call(scatter.combine, [*old, *exprs[:count]], origin)
        valid, *coordinates = call((scatter.valid, *scatter.coordinates), exprs[count:])
        writes = [Write(flat(coordinates, bases[0].shape), value, valid, partial=True) for value in values]
        position = axes(operands[0].shape)
        kind: Kind = "scatter" if scatter.serial or find(values, "old") else "loop"
        self._place(
            _stage(
                node, kind, position, [position[a] for a in scatter.serial], node.outputs, writes, None, bases
            )
        )

    # Groups

    def _schedule(self, step: Group | Node) -> None:
        self.clock += 1
        self.steps[step] = self.clock

    def _consume(self, values: Iterable[Value], consumer: Group | Node) -> None:
        for value in values:
            maker = self.makers.get(value)
            if maker is not consumer:
                self.needed.add(value)
                if isinstance(maker, Group):
                    maker.is_consumed = True

    def _place(self, stage: Stage) -> None:
        loaded = [self.values[load.position] for load in stage.loads]
        makers = {self.makers[value] for value in (*loaded, *stage.bases) if value in self.makers}
        producers = sorted(
            (m for m in makers if isinstance(m, Group)), key=self.steps.__getitem__, reverse=True
        )
        siblings = [
            self.last_readers[value]
            for value in loaded
            if value in self.last_readers and (value.size > 1 or not stage.axes)
        ]
        if stage.makes_its_rows and self.last_reduction:
            siblings.append(self.last_reduction)
        siblings = [g for g in siblings if g.kind != "dot" and self.clock - self.steps[g] < _NEARBY]
        group = next(
            (g for g in dict.fromkeys(producers[:3] + siblings) if self._join(stage, g, makers)), None
        )
        if group is None:
            group = Group(stage, self.values)
            self._schedule(group)
        self._consume([*loaded, *stage.bases], group)
        self.makers.update(dict.fromkeys(stage.outputs, group))
        self.last_readers.update(dict.fromkeys(loaded, group))
        if stage.kind == "reduce":
            self.last_reduction = group

    def _join(self, stage: Stage, group: Group, makers: set[Group | Node]) -> bool:
        must_move = any(self.steps[maker] > self.steps[group] for maker in makers)
        try:
            group.check_kinds(stage, self.limits)
            if must_move and (group.is_consumed or self.clock - self.steps[group] >= _NEARBY):
                raise Refusal("it also needs a result that comes later")
            group.add(stage, group.place(stage))
        except Refusal as reason:
            if group in makers:
                group.refusals.append((stage, str(reason)))
            return False
        if must_move:
            self._schedule(group)
        return True


def _stage(
    node: Node,
    kind: Kind,
    position: Sequence[Expr],
    inner: Sequence[Expr],
    outputs: Sequence[Value],
    writes: Sequence[Write],
    fold: Fold | None = None,
    bases: Sequence[Value] = (),
) -> Stage:
    moving = tuple(axis for axis in position if not axis.is_const)
    return Stage(
        node, kind, moving, frozenset(inner) & set(moving), tuple(outputs), tuple(writes), fold, tuple(bases)
    ).refined()


def _bytes_touched(load: Expr) -> int:
    return volume(find([load], "var")) * load.dtype.itemsize
