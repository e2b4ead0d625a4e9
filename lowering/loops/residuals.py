"""Rematerialisation across loops: what a scan saves for its gradient is made again in the backward loop.

A slice of a stack is a function of the same slice of other stacks. So a stack can go if its readers compute
it from those, with new stacks for whatever else they need. Attention's scores and masks always go that way.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xpujax.lowering.attention.row_sums import rounded_output, row_sums_from_outputs
from xpujax.lowering.attention.scores import DefUse, Scores, find_scores
from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.axes import volume
from xpujax.lowering.ir.elements import input_place, is_elementwise, output_place
from xpujax.lowering.ir.graph import Graph, Node, Value, depth_first
from xpujax.lowering.ir.positions import as_position
from xpujax.lowering.ir.rewrite import Replacement, building, replace, replacement, splice
from xpujax.lowering.loops.carries import (
    Carry,
    Loop,
    Stack,
    carries_of,
    emit_loop,
    read_slice,
    slice_index,
    stacks_of,
    write_slice,
)
from xpujax.lowering.loops.trips import counters
from xpujax.lowering.passes.cse import cse
from xpujax.lowering.passes.dce import dce, live
from xpujax.lowering.thrift import Thrift, is_repeatable
from xpujax.runtime.ir.expr import postorder

_CHEAP_MASK = 48  # subexpressions; a dearer mask, as dropout's is, stays stacked while memory allows
_FEW = 12  # ops
_SMALL = 8  # how many times the new stacks must be smaller than the one that they replace


def rematerialise_residuals(graph: Graph, thrift: Thrift) -> Graph:
    sliced = {node.inputs[0] for node in graph.find(ops.View) if slice_index(node)}
    if all(sliced.isdisjoint(loop.outputs) for loop in graph.find(ops.While)):
        return graph
    graph = dce(cse(graph))
    for number in reversed(range(len(graph.find(ops.While)))):  # an inner loop before the one around it
        loop = graph.find(ops.While)[number]
        if stacks_of(loop) and (saved := _Saved(graph, loop, thrift)).dropped:
            graph = replace(graph, [saved.with_missing_stacks()])
            graph = _Saved(graph, graph.find(ops.While)[number], thrift).recomputed()
            graph = _without_unread_stacks(graph, number)
    return graph


class _Recipe(NamedTuple):
    """The nodes of a body that compute a value, and the values of that body which they start from."""

    nodes: Sequence[Node]
    leaves: Sequence[Value]


class _Saved:
    """What one loop stacks, and which of those stacks are `dropped`."""

    def __init__(self, graph: Graph, loop: Loop, thrift: Thrift) -> None:
        self.graph, self.loop, self.body = graph, loop, loop.op.regions[1]
        self.uses, stacks = DefUse(self.body), stacks_of(loop)
        self.stacks = [stack for stack in stacks if stack.order is stacks[0].order]
        self.reads: dict[Value, list[tuple[Graph, Node]]] = collections.defaultdict(list)
        for home in graph.with_regions():
            for node in filter(slice_index, home.nodes):
                self.reads[node.inputs[0]].append((home, node))
        self.scores = list(find_scores(self.uses))
        self.repeated = {node for scores in self.scores for node in self._making(scores, thrift)}
        # Each tensor that has a slice for every trip, with that slice, by the value that it rearranges.
        self.scanned = dict(self._scanned())
        self.kept = dict(self.scanned)
        self.dropped: dict[Stack, _Recipe] = {}
        counts = graph.count_uses()
        for stack in sorted(self.stacks, key=self._position):
            output, value = loop.outputs[stack.position], self._stacked(stack)
            is_only_sliced = 0 < counts[output] == len(self.reads[output])
            if is_only_sliced and (recipe := self._worthwhile(stack, thrift)):
                self.dropped[stack] = recipe
            else:
                self.kept.setdefault(value, (output, stack.slice))
        # The gradient's row sums can use the attention's output, if that is at hand.
        made = {node for recipe in self.dropped.values() for node in recipe.nodes}
        self.outputs = [
            x for scores in self.scores for x in self._outputs(scores) if made & self._own(scores)
        ]

    def _scanned(self) -> Iterator[tuple[Value, tuple[Value, Value]]]:
        known, outside = counters(self.loop), set(self.body.captures)
        for node in self.body.nodes:
            index, is_whole = (
                slice_index(node),
                node.inputs and node.inputs[0].shape[:1] == (self.loop.op.trips,),
            )
            is_scanned = index and is_whole and as_position(index, known=known) is self.stacks[0].order
            if is_scanned and node.inputs[0] in outside:
                yield node.output, (node.inputs[0], node.output)

    def _position(self, stack: Stack) -> int:
        maker = self.uses.maker(self._stacked(stack))
        return self.uses.positions[maker] if maker else -1

    def _stacked(self, stack: Stack) -> Value:
        return self._stacked_as(stack.slice)

    def _rearranged(self, value: Value) -> list[Value]:
        """The value, and each earlier one in the body that holds the same elements."""
        chain = [value]
        while (view := build.static_view(value)) and view in self.uses.positions:
            if output_place(view, ops.axes(view.inputs[0].shape)) is None:
                break
            chain.append(value := view.inputs[0])
        return chain

    # What to make again

    def _own(self, scores: Scores) -> set[Node]:
        return {value.node for value in scores.places if value.node}

    def _making(self, scores: Scores, thrift: Thrift) -> Iterator[Node]:
        """The nodes that make the scores from operands and statistics, masks and biases included."""
        own, least = self._own(scores), volume([*scores.keys, *scores.queries])
        yield from own

        def inputs_of(node: Node) -> Iterator[Node]:
            makers = (maker for x in node.inputs if (maker := self.uses.maker(x)) and maker not in own)
            return (x for x in makers if is_elementwise(x) and (x.output.size >= least or not x.inputs))

        for node in filter(is_elementwise, own):
            for root in inputs_of(node):
                nodes = list(depth_first(root, inputs_of))
                size = len(nodes) + len(postorder(x for each in nodes for x in each.op.expressions))
                if thrift or size <= _CHEAP_MASK:
                    yield from nodes

    def _worthwhile(self, stack: Stack, thrift: Thrift) -> _Recipe | None:
        value = self._stacked(stack)
        if value.node in self.repeated or build.behind_views(value).node in self.repeated:
            return self._recipe(stack.slice, self.repeated.__contains__)
        # What is scanned over is as quick to read as its copy, or as a widened copy.
        recipe = self._recipe(stack.slice, is_elementwise)
        is_copy = all(x in self.scanned for x in recipe.leaves) and len(recipe.nodes) <= _FEW
        if is_copy and sum(x.nbytes for x in recipe.leaves) <= value.nbytes:
            return recipe
        recipe = self._recipe(stack.slice, lambda node: is_repeatable(node, thrift))
        missing = sum(x.nbytes for x in recipe.leaves if self._stacked_as(x) not in self.kept)
        return recipe if thrift and missing * _SMALL < value.nbytes else None

    def _stacked_as(self, value: Value) -> Value:
        return self._rearranged(value)[-1]

    def _recipe(self, value: Value, is_repeated: Callable[[Node], bool]) -> _Recipe:
        def is_made(x: Value) -> bool:
            node = self.uses.maker(x)
            if node is None or x in self.kept or isinstance(node.op, ops.Unique):
                return False
            return bool(build.static_view(x)) or not node.inputs or is_repeated(node)

        def inputs_of(node: Node) -> Iterator[Node]:
            return (x.node for x in node.inputs if x.node and is_made(x))

        nodes = list(depth_first(value.node, inputs_of)) if value.node and is_made(value) else []
        read = dict.fromkeys([value, *(x for node in nodes for x in node.inputs)])
        is_own = {*self.body.params}.__contains__
        return _Recipe(nodes, [x for x in read if (is_own(x) or self.uses.maker(x)) and not is_made(x)])

    def _outputs(self, scores: Scores) -> Iterator[tuple[Value, _Recipe]]:
        for product in (x.node for x in scores.consumers.values() if x.kind == "product"):
            steps = rounded_output(self.uses, product, ops.axes(product.output.shape))
            own = {product, *(node for node, _ in steps)}
            value = steps[-1][0].output if steps else product.output
            kept, self.kept = self.kept, {x: y for x, y in self.kept.items() if x.node not in own}
            recipe = self._recipe(value, (own | self.repeated).__contains__)
            self.kept = kept
            yield value, recipe

    # The two steps

    def with_missing_stacks(self) -> Replacement:
        recipes = [*self.dropped.values(), *(recipe for _, recipe in self.outputs)]
        needed = [*(x for recipe in recipes for x in recipe.leaves), *(value for value, _ in self.outputs)]
        missing = {self._stacked_as(x): x for x in needed if self._stacked_as(x) not in self.kept}
        loop, index = self.loop, self.stacks[0].at

        def make() -> Sequence[Value]:
            carries = [
                Carry.starting_as(build.empty(x.dtype, (loop.op.trips or 0, *x.shape)))
                for x in missing.values()
            ]
            with building() as block:
                for k, value in enumerate(missing.values()):
                    block.source = value.node.source if value.node else loop.source
                    carries[k] = carries[k]._replace(result=write_slice(carries[k].param, value, index))
            outputs = emit_loop(loop, carries_of(loop) + carries, (*self.body.nodes, *block.nodes))
            return outputs[: len(loop.outputs)]

        return replacement(loop.outputs, make, loop)

    def recomputed(self) -> Graph:
        """Every stack that is needed has to be there by now."""
        readers: dict[tuple[Graph, Value], list[tuple[Stack, Node]]] = collections.defaultdict(list)
        for stack in self.dropped:
            for home, node in self.reads[self.loop.outputs[stack.position]]:
                readers[home, build.behind_views(node.inputs[1])].append((stack, node))
        copies, loads = [], []
        for (home, index), own in readers.items():
            with building() as block:
                first = min((node for _, node in own), key=home.nodes.index)
                block.source, block.label = first.source, first.label
                made = self._copied([stack for stack, _ in own], home, index)
            copies.append(Replacement([node.output for _, node in own], made[: len(own)], block.nodes, first))
            for copy, (value, _) in zip(made[len(own) :], self.outputs, strict=True):
                load = functools.partial(self._loaded, [value], home, index)
                loads += [replacement([copy], load, copy.node)] if copy.node else []
        # The copies of the outputs are there to be recognised, and then give way to what was saved.
        graph = replace(self.graph, copies)
        return replace(graph, row_sums_from_outputs(graph) + loads)

    def _copied(self, stacks: Sequence[Stack], home: Graph, index: Value) -> Sequence[Value]:
        """One trip's slices of these stacks, and then its outputs of attention."""
        recipes = [*map(self.dropped.__getitem__, stacks), *(recipe for _, recipe in self.outputs)]
        nodes = sorted({node for x in recipes for node in x.nodes}, key=self.uses.positions.__getitem__)
        leaves = tuple(dict.fromkeys(leaf for x in recipes for leaf in x.leaves))
        results = (*(stack.slice for stack in stacks), *(value for value, _ in self.outputs))
        return splice(Graph(leaves, tuple(nodes), results), self._loaded(leaves, home, index))

    def _loaded(self, values: Sequence[Value], home: Graph, index: Value) -> list[Value]:
        return [self._load(value, home, index) for value in values]

    def _load(self, value: Value, home: Graph, index: Value) -> Value:
        """One trip's `value`, from the stack that holds its elements."""
        wanted = self._rearranged(value)
        output, part = self.kept[wanted[-1]]
        place = ops.axes(value.shape)
        for each in wanted[:-1]:
            assert each.node
            place = input_place(each.node, place)
        for each in reversed(self._rearranged(part)[:-1]):
            assert each.node
            place = output_place(each.node, place) or ()
        known = (node.output for at, node in self.reads[output] if at is home and slice_index(node) is index)
        return build.view(next(known, None) or read_slice(output, index), value.shape, place)


def _without_unread_stacks(graph: Graph, number: int) -> Graph:
    loop, uses = graph.find(ops.While)[number], live(graph)[1]
    unread = {stack.position for stack in stacks_of(loop) if loop.outputs[stack.position] not in uses}
    kept = {
        x: carry
        for k, (x, carry) in enumerate(zip(loop.outputs, carries_of(loop), strict=True))
        if k not in unread
    }
    params, results = (tuple(getattr(x, name) for x in kept.values()) for name in ("param", "result"))
    body = dce(Graph(params, loop.op.regions[1].nodes, results))
    carries = [x._replace(result=result) for x, result in zip(kept.values(), body.results, strict=True)]
    return dce(replace(graph, [replacement(list(kept), lambda: emit_loop(loop, carries, body.nodes), loop)]))
