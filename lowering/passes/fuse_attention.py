"""Replaces attention and its gradient by kernels that keep no score matrix, where the estimate agrees."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress

from xpujax.lowering.attention.bodies import AttentionBody
from xpujax.lowering.attention.masks import MaskProof, Range, prove_masks
from xpujax.lowering.attention.row_sums import row_sums_from_outputs
from xpujax.lowering.attention.scores import Consumer, DefUse, NotAttention, Scores, find_scores, softmax_axes
from xpujax.lowering.emit.attention import unskipped_floor
from xpujax.lowering.emit.online import largest
from xpujax.lowering.ir import build, ops
from xpujax.lowering.ir.graph import Graph, Node, Value
from xpujax.lowering.ir.rewrite import Replacement, building, emit, on, replace, rewrite
from xpujax.lowering.passes.dce import dce, live
from xpujax.lowering.passes.place_products import place_products
from xpujax.lowering.passes.pricing import excerpt, graph_seconds, structure
from xpujax.runtime.cost.roofline import Totals, roofline_seconds
from xpujax.runtime.ir.dtypes import BOOL
from xpujax.runtime.ir.expr import ZERO, Expr, all_of, arg
from xpujax.runtime.ir.expr import node as expr_node
from xpujax.runtime.ir.walk import find
from xpujax.runtime.machine.chip import Chip

_WORTH_THE_MEMORY = 1.25  # how much slower fused kernels may be, where scores would go to global memory


def has_softmax(graph: Graph) -> bool:
    return any(map(softmax_axes, graph.walk()))


def fuse_attention(graph: Graph, chip: Chip, at_any_cost: bool = False) -> Graph:
    """`at_any_cost`, it also fuses what would be quicker unfused, to save the scores' memory."""
    if not has_softmax(graph):
        return graph
    graph = dce(graph)
    if shortcuts := row_sums_from_outputs(graph):
        graph = dce(replace(graph, shortcuts))
    choices: dict[Hashable, bool | None] = {}  # equal layers are priced once
    replacements = []
    for region in graph.with_regions():
        for phases in _find_attention(region):
            bodies = [body for phase in phases.values() for body in phase]
            key = structure(_covered(bodies)), *(body.fusion for body in bodies)
            if key not in choices:
                choices[key] = _choose(bodies, chip, at_any_cost)
            if (skips := choices[key]) is not None:
                replacements += [_fused(phase, skips, after) for after, phase in phases.items()]
    return _without_unread(replace(graph, replacements))


def _find_attention(graph: Graph) -> Iterator[dict[Node, list[AttentionBody]]]:
    """For each softmax, the kernels that could do its work, by the node that they would follow."""
    uses = DefUse(graph)
    found = list(find_scores(uses))
    for product in (x.node for scores in found for x in scores.consumers.values() if x.kind == "product"):
        steps = list(uses.epilogue(product.output, ops.axes(product.output.shape)))
        uses.stored.update(node.output for node, _ in steps[-1:])
    taken: set[Value] = set()
    for scores in found:
        try:
            phases = {phase[-1].node: _bodies(scores, phase) for phase in scores.phases()}
        except NotAttention:
            continue
        outputs = [value for phase in phases.values() for body in phase for value in body.outputs]
        if taken.isdisjoint(outputs):
            taken.update(outputs)
            yield phases


def _without_unread(graph: Graph) -> Graph:
    """Drops dead code, and the statistics that no later kernel reads."""
    nodes, values = live(graph)
    is_read = {id(x.op): [value in values for value in x.outputs] for x in graph.find(ops.Attention)}

    def narrowed(node: Node[ops.Attention]) -> Sequence[Value] | None:
        if all(kept := is_read[id(node.op)]):
            return None
        body = dataclasses.replace(node.op.body, writes=tuple(compress(node.op.body.writes, kept)))
        made = iter(emit(dataclasses.replace(node.op, body=body), node.inputs, compress(node.types, kept)))
        return [next(made) if is_kept else old for old, is_kept in zip(node.outputs, kept, strict=True)]

    return rewrite(graph, on(ops.Attention, narrowed), only=nodes)


def _covered(bodies: Sequence[AttentionBody]) -> list[Node]:
    """The nodes whose work the bodies do, in order."""
    return sorted({x for body in bodies for x in body.origins}, key=bodies[0].uses.positions.__getitem__)


def _choose(bodies: Sequence[AttentionBody], chip: Chip, at_any_cost: bool) -> bool | None:
    """Whether the fused kernels should skip masked tiles; None if the ops are better left unfused."""

    @functools.cache
    def priced(skips: bool) -> float:
        fused = skipping if skips else plain
        return graph_seconds(excerpt(fused.nodes, fused.new), chip)

    def loses(seconds: float) -> bool:
        return seconds >= (math.inf if at_any_cost else _unfused_seconds(bodies, seconds, chip))

    plain, skipping = (_fused(bodies, skips, _covered(bodies)[-1]) for skips in (False, True))
    # Where the floor of the plain kernels decides, they are never written out.
    floor = sum(unskipped_floor(body.fusion, chip) for body in bodies)
    if len(skipping.nodes) == len(bodies):  # no mask was proved
        return None if loses(floor) or loses(priced(False)) else False
    # A causal mask saves half at best, and each check takes a launch.
    checks = sum(isinstance(node.op, ops.Reduce) for node in skipping.nodes)
    worth_checking = 2 * checks * roofline_seconds(Totals(), chip)

    def skipping_beats(seconds: float) -> bool:
        return seconds > worth_checking and priced(True) < seconds

    skips = skipping_beats(floor) or skipping_beats(priced(False))
    return None if loses(priced(skips)) else skips


def _unfused_seconds(bodies: Sequence[AttentionBody], to_beat: float, chip: Chip) -> float:
    """If storing the scores already takes longer than `to_beat`, it gives that without emitting the ops."""
    nbytes, results = bodies[0].scores.nbytes, [x for body in bodies for x in body.outputs]
    in_l3 = nbytes <= chip.l3.capacity // 2
    weight = 1 if in_l3 else _WORTH_THE_MEMORY
    # Each is written and read, before the softmax and after it.
    least = weight * float(roofline_seconds(Totals(global_bytes=0 if in_l3 else 4 * nbytes), chip))
    if least > to_beat:
        return least
    return weight * graph_seconds(place_products(excerpt(_covered(bodies), results), chip), chip)


def _bodies(scores: Scores, phase: Sequence[Consumer]) -> list[AttentionBody]:
    """One for each set of axes that is folded. The first makes the statistics that the others read."""
    folded = sorted(dict.fromkeys(consumer.over for consumer in phase), key=lambda over: over != scores.keys)
    return [AttentionBody(scores, [x for x in phase if x.over == over]) for over in folded]


def _fused(bodies: Sequence[AttentionBody], skips: bool, after: Node) -> Replacement:
    made: dict[Value, Value] = {}

    @functools.cache
    def is_all_within(value: Value, limits: Range) -> Value:
        inside = build.elementwise(functools.partial(_is_within, limits), made.get(value, value))
        both, start = arg(0, BOOL) & arg(1, BOOL), build.full((), True, BOOL)
        return build.reduce([inside], [start], range(value.rank), [both])[0]

    with building() as block:
        for body in bodies:
            block.source, block.label = body.fusion.sources[0], "attention"
            op, inputs = ops.Attention(body.fusion), [made.get(x, x) for x in body.inputs]
            if skips and (proof := _prove_masks(body)):
                # What the proof assumes of the inputs is checked before the kernel, and of each row in it.
                loads = [(x.position, limits) for x, limits in proof.assumed.items() if x.op == "load"]
                flags = dict.fromkeys(is_all_within(body.read[k], limits) for k, limits in loads)
                rows = [_is_within(limits, x) for x, limits in proof.assumed.items() if x.op == "folded"]
                may_skip = all_of([expr_node("load", BOOL, (ZERO,), len(inputs)), *rows])
                inputs.append(build.elementwise(lambda *x: all_of(x), build.full((), True, BOOL), *flags))
                op = ops.Attention(body.fusion, proof.masked, may_skip)
            made.update(zip(body.outputs, emit(op, inputs, [x.type for x in body.outputs]), strict=True))
    return Replacement([*made], [*made.values()], block.nodes, after)


def _prove_masks(body: AttentionBody) -> MaskProof | None:
    consumers = body.scores.consumers
    if any(consumers[x.node].kind == "store" for x in body.outputs if x.node in consumers):
        return None
    # The program checks what the proof assumes, so a wrong guess of an input's role costs only time.
    return _proof(body.fusion, tuple(k for k, x in enumerate(body.read) if x.size == body.scores.rows))


@functools.lru_cache(64)
def _proof(fusion: ops.Fusion, statistics: tuple[int, ...]) -> MaskProof | None:
    sums = [load.position for load in find((x.args[1] for x in find(fusion.roots, "div")), "load")]
    return prove_masks(fusion, statistics, sums)


def _is_within(limits: Range, x: Expr) -> Expr:
    return (x >= max(limits[0], -largest(x.dtype))) & (x <= min(limits[1], largest(x.dtype)))
