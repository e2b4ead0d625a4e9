"""Software pipelining: a trip's first gather of weights is made during the trip before.

Later gathers of a trip already hide behind its earlier work. The first has none, unless it moves up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from xpujax.lowering.fusion.stages import dot_shape
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.collectives import is_lone_gather
from xpujax.lowering.ir.graph import Graph, Node, Value, depth_first
from xpujax.lowering.ir.rewrite import building, rewrite, rewrite_each, splice
from xpujax.lowering.loops.carries import Carry, Loop, carries_of, emit_loop
from xpujax.lowering.loops.trips import counters
from xpujax.lowering.passes.dce import dce
from xpujax.runtime.cost.communication import route_seconds
from xpujax.runtime.cost.roofline import Totals, roofline_seconds
from xpujax.runtime.machine.chip import Chip

_WORTHWHILE = 1.02


def prefetch_gathers(graph: Graph, chip: Chip) -> Graph:
    if not graph.has(ops.Collective):
        return graph
    return rewrite_each(graph, ops.While, lambda loop: _pipelined(loop, chip))


def _pipelined(loop: Loop, chip: Chip) -> Sequence[Value] | None:
    body, carries, known = loop.op.regions[1], carries_of(loop), counters(loop)
    stepping = [carry for carry in carries if carry.param in known]
    recipes = ((node, _recipe(node, body, stepping)) for node in body.nodes if is_lone_gather(node))
    gather, recipe = next(((node, recipe) for node, recipe in recipes if recipe), (None, None))
    if gather is None or recipe is None or (position := _start(gather, loop, chip)) is None:
        return None
    ahead = Carry.starting_as(*splice(recipe, [carry.init for carry in stepping]))
    with building() as block:
        # After the last trip this gathers that trip's slice again, since an index is clamped.
        steps = Graph(
            recipe.params,
            tuple(x.result.node for x in stepping if x.result.node),
            tuple(x.result for x in stepping),
        )
        (following,) = splice(recipe, splice(steps, recipe.params))
    nodes = [x for x in (*body.nodes[:position], *block.nodes, *body.nodes[position:]) if x is not gather]
    whole = Graph((*body.params, ahead.param), tuple(nodes), (*body.results, following))
    inner = dce(rewrite(whole, lambda _: None, {gather.output: ahead.param}))
    carries = [x._replace(result=result) for x, result in zip([*carries, ahead], inner.results, strict=True)]
    return emit_loop(loop, carries, inner.nodes)[:-1]


def _recipe(gather: Node, body: Graph, stepping: Sequence[Carry]) -> Graph | None:
    """The gather as a function of the counters, if it needs nothing else that a trip changes."""
    own, params = set(body.nodes), tuple(carry.param for carry in stepping)
    hidden: Mapping[Value, Value] = {
        output: given
        for node in body.nodes
        if isinstance(node.op, ops.Barrier)
        for output, given in zip(node.outputs, node.inputs, strict=True)
    }

    def inputs_of(node: Node) -> Iterator[Node]:
        return (maker for x in node.inputs if (maker := hidden.get(x, x).node) and maker in own)

    nodes = list(depth_first(gather, inputs_of))
    read = {hidden.get(x, x) for node in nodes for x in node.inputs}
    is_simple = all(
        isinstance(x.op, ops.Map | ops.View | ops.ChipConstant) or is_lone_gather(x) for x in nodes
    )
    if not is_simple or not read.intersection(body.params) <= set(params):
        return None
    return rewrite(Graph(params, tuple(nodes), gather.outputs), lambda _: None, dict(hidden))


def _start(gather: Node, loop: Loop, chip: Chip) -> int | None:
    """Where in the body the next trip's gather goes, if moving it pays.

    After the last reader of this trip's, it can use the same memory. Any earlier, it has to be copied there.
    """
    nodes, size = loop.op.regions[1].nodes, gather.output.nbytes
    holders, last = {gather.output}, 0
    for position, node in enumerate(nodes):
        if not holders.isdisjoint(node.reads):
            last = position
            holders.update(node.outputs if isinstance(node.op, ops.View) else ())
    work, links = zip(*(_seconds(node, chip) for node in nodes), strict=True)
    own, gathers = links[nodes.index(gather)], sum(map(is_lone_gather, nodes))
    before = max(sum(work) + own, sum(links) + sum(work) / gathers)
    extra = own / (loop.op.trips or 1)
    in_place = max(sum(work) + max(own - sum(work[last + 1 :]), 0), sum(links))
    copied = max(sum(work), sum(links)) + roofline_seconds(Totals(global_bytes=2 * size), chip)
    if (min(in_place, copied) + extra) * _WORTHWHILE > before:
        return None
    return len(nodes) if in_place <= copied else 0


def _seconds(node: Node, chip: Chip) -> tuple[float, float]:
    """Roughly, on the matrix units and on the links."""
    nbytes = sum(x.nbytes for x in node.inputs)
    if isinstance(node.op, ops.Collective):
        return 0.0, route_seconds(node.op.route, nbytes, chip)
    if not isinstance(node.op, ops.Dot):
        return 0.0, 0.0
    flops, operands = 2 * math.prod(dot_shape(node)), node.op.mode or node.inputs[0].dtype.name
    return float(
        roofline_seconds(Totals(global_bytes=nbytes, matrix_flops=flops, operand_type=operands), chip)
    ), 0.0
