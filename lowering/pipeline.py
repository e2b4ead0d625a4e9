"""The compiler's passes, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from xpujax.lowering.attention.unfused import stored_scores
from xpujax.lowering.importer import Module
from xpujax.lowering.ir.forms import Form, check_ops
from xpujax.lowering.ir.graph import Graph
from xpujax.lowering.loops.deferred_sums import defer_sums
from xpujax.lowering.loops.dry_runs import note_dry_runs
from xpujax.lowering.loops.expectations import note_expectations
from xpujax.lowering.loops.motion import hoist_invariants, sink_expansions
from xpujax.lowering.loops.prefetch import prefetch_gathers
from xpujax.lowering.loops.residuals import rematerialise_residuals
from xpujax.lowering.loops.stacks import reuse_stacks
from xpujax.lowering.loops.trips import count_trips, drop_invariants
from xpujax.lowering.passes.chip_constants import fold_chip_constants
from xpujax.lowering.passes.combine_collectives import combine_collectives
from xpujax.lowering.passes.cse import cse
from xpujax.lowering.passes.dce import dce
from xpujax.lowering.passes.expand import expand
from xpujax.lowering.passes.fold import fold
from xpujax.lowering.passes.fuse_attention import fuse_attention
from xpujax.lowering.passes.host_steps import black_list, check_fallbacks
from xpujax.lowering.passes.in_place import in_place
from xpujax.lowering.passes.inline import inline
from xpujax.lowering.passes.matmul_modes import matmul_modes
from xpujax.lowering.passes.narrow_updates import narrow_updates
from xpujax.lowering.passes.offload import offload
from xpujax.lowering.passes.place_products import place_products
from xpujax.lowering.passes.ragged_products import ragged_products
from xpujax.lowering.passes.reduce_scatters import form_reduce_scatters
from xpujax.lowering.passes.rematerialise import rematerialise
from xpujax.lowering.passes.simplify import simplify
from xpujax.lowering.passes.split_complex import split_complex, with_signature
from xpujax.lowering.passes.split_reductions import split_reductions
from xpujax.lowering.passes.split_scatters import split_scatters
from xpujax.lowering.passes.to_kernels import DCE, FUSE, TILE
from xpujax.lowering.rewrites.apply import apply_rewrite
from xpujax.lowering.runner import Context, Pass, PassSpec, run
from xpujax.lowering.schedule.bufferize import bufferize
from xpujax.lowering.schedule.order import schedule
from xpujax.lowering.schedule.overlap import overlap
from xpujax.lowering.schedule.place import place
from xpujax.lowering.thrift import Thrift
from xpujax.lowering.user_passes import Rewrite, UserPass, user_passes
from xpujax.runtime.cost.trips import program_seconds
from xpujax.runtime.errors import OptionError, XpuError
from xpujax.runtime.ir.outcomes import Savings
from xpujax.runtime.ir.program import Program, Role
from xpujax.runtime.ir.source import Source
from xpujax.runtime.native.rewrites import HOST_REWRITES
from xpujax.runtime.options import Options


def _schedule(graph: Graph, context: Context) -> Graph:
    return schedule(
        graph, context.module.donated, lambda order: place(_bufferize(order, context)).global_bytes
    )


def _bufferize(graph: Graph, context: Context) -> Program:
    module = context.module
    program = bufferize(graph, context.chip, module.name, module.donated, module.sources, module.on_host)
    program = with_signature(program, module.graph)
    return dataclasses.replace(program, partitioning=module.partitioning, rewrites=tuple(context.outcomes))


def _rewrite(name: str, rewrite: Rewrite, graph: Graph, context: Context) -> Graph:
    graph, outcome = apply_rewrite(graph, rewrite, name, context.options)
    context.outcomes.append(outcome)
    return graph


_optional = partial(PassSpec, is_optional=True)

PIPELINE = (
    PassSpec("inline", lambda g, c: inline(g, len(c.module.partitioning.chips) > 1), Form.IMPORTED),
    PassSpec("black-list", lambda g, c: black_list(g, c.options.black_list), Form.IMPORTED),
    PassSpec("matmul-modes", lambda g, c: matmul_modes(g, c.options), Form.IMPORTED),
    PassSpec("expand", lambda g, c: expand(g, c.chip), Form.EXPANDED),
    PassSpec("split-complex", lambda g, _: split_complex(g), Form.REAL),
    _optional("drop-invariants", lambda g, _: drop_invariants(g), Form.REAL),
    _optional("fold-chip-constants", lambda g, _: fold_chip_constants(g), Form.REAL),
    _optional("fold", lambda g, _: fold(g), Form.REAL),
    _optional("reduce-scatters", lambda g, c: form_reduce_scatters(g, c.module.partitioning), Form.REAL),
    _optional("count-trips", lambda g, _: count_trips(g), Form.REAL),
    PassSpec("expectations", lambda g, _: note_expectations(g), Form.REAL),
    _optional("dry-runs", lambda g, c: note_dry_runs(g, c.module.closures, c.chip), Form.REAL),
    _optional("reuse-stacks", lambda g, c: reuse_stacks(g, c.module.donated), Form.REAL),
    _optional("narrow-updates", lambda g, c: narrow_updates(g, c.module.donated), Form.REAL),
    _optional("simplify", lambda g, _: simplify(g), Form.REAL),
    _optional("sink-expansions", lambda g, _: sink_expansions(g), Form.REAL),
    _optional("residuals", lambda g, c: rematerialise_residuals(g, c.thrift), Form.REAL),
    _optional("defer-sums", lambda g, c: g if c.thrift else defer_sums(g), Form.REAL),
    _optional("fuse-attention", lambda g, c: fuse_attention(g, c.chip, bool(c.thrift)), Form.REAL),
    _optional("ragged-products", lambda g, _: ragged_products(g), Form.REAL),
    _optional("hoist", lambda g, c: g if c.thrift else hoist_invariants(g), Form.REAL),
    _optional("prefetch", lambda g, c: g if c.thrift else prefetch_gathers(g, c.chip), Form.REAL),
    _optional("thin-products", lambda g, c: place_products(g, c.chip), Form.REAL),
    PassSpec("offload", lambda g, c: offload(g, c.module.on_host), Form.REAL),
    _optional("split-scatters", lambda g, c: split_scatters(g, c.chip), Form.REAL),
    _optional("cse", lambda g, _: cse(g), Form.REAL),
    _optional("rematerialise", lambda g, c: rematerialise(dce(g), c.thrift) if c.thrift else g, Form.REAL),
    DCE,
    _optional(
        "combine-collectives",
        lambda g, c: g if c.thrift >= Thrift.GATHER_AGAIN else combine_collectives(g, c.chip),
        Form.REAL,
    ),
    _optional("in-place", lambda g, c: in_place(g, c.module.donated), Form.REAL),
    FUSE,
    _optional("split-reductions", lambda g, c: split_reductions(g, c.chip), Form.FUSED),
    TILE,
    _optional("schedule", _schedule, Form.TILED),
    PassSpec("bufferize", _bufferize, None),
    _optional("overlap", lambda program, _: overlap(program), None),
    PassSpec("plan-memory", lambda program, _: place(program), None),
)

# The pass that ends each stage.
STAGES = {"graph": "dce", "fused": "fuse", "kernels": "tile", "program": "plan-memory"}

_FIRST_WITH_THRIFT = "residuals"

_BY_NAME = {spec.name: spec for spec in PIPELINE}


def passes_named(*names: str) -> list[PassSpec]:
    """A slice of the pipeline for `run_on_graph`, in the pipeline's order."""
    return sorted((_BY_NAME[name] for name in names), key=PIPELINE.index)


def enabled_user_passes(options: Options) -> list[UserPass]:
    """Also checks the names in `disable_passes`."""
    own = user_passes(options, [*_BY_NAME, *HOST_REWRITES])
    optional = [*(spec.name for spec in PIPELINE if spec.is_optional), *HOST_REWRITES]
    for name in sorted(options.disable_passes.difference(optional, *(each.aliases for each in own))):
        problem = "cannot be left out" if name in _BY_NAME else "is not a pass"
        raise OptionError(
            f"disable_passes (XPUJAX_DISABLE_PASSES): {name!r} {problem}; "
            f"the optional ones are {', '.join([*(each.name for each in own), *optional])}"
        )
    return [each for each in own if each.aliases.isdisjoint(options.disable_passes)]


def run_passes(module: Module, options: Options) -> Iterator[Pass]:
    """Runs the whole pipeline, with the user's rewrites after `inline`.

    If the program does not fit, the later passes run again with as little thrift as makes it fit.
    """
    rewrites = [
        PassSpec(each.name, partial(_rewrite, each.name, each.action), Form.IMPORTED)
        for each in enabled_user_passes(options)
        if isinstance(each.action, Rewrite)
    ]
    context, graph = Context(module, options, []), module.graph
    first = PIPELINE.index(_BY_NAME[_FIRST_WITH_THRIFT])
    for each in _checked([PIPELINE[0], *rewrites, *PIPELINE[1:first]], context, graph):
        graph = each.after
        yield each
    passes: list[Pass] = []
    try:
        passes += _checked(PIPELINE[first:], context, graph)
    except XpuError:
        yield from passes  # a dump shows how far it got
        raise
    yield from _fitted(
        passes, lambda thrift: [*_checked(PIPELINE[first:], context._replace(thrift=thrift), graph)]
    )


def _checked(specs: Sequence[PassSpec], context: Context, graph: Graph) -> Iterator[Pass]:
    """The ops that end a stage are checked even without `verify`."""
    scores: tuple[tuple[Source, int], ...] = ()
    for each in run(specs, context, graph):
        form = _BY_NAME[each.name].gives if each.name in STAGES.values() else None
        if form:
            check_ops(each.after, form)
        if each.name == STAGES["graph"]:
            check_fallbacks(each.after, context.options.strict)
            scores = stored_scores(each.after)
        if each.name == STAGES["program"] and scores:
            each = dataclasses.replace(each, after=dataclasses.replace(each.after, stored_scores=scores))
        yield each


def _fitted(passes: list[Pass], compile_with: Callable[[Thrift], list[Pass]]) -> list[Pass]:
    """The first form that fits or, if none does, the smallest."""
    quickest = passes[-1].after
    capacity, compiled = quickest.chip.main.capacity, functools.cache(compile_with)
    arguments = quickest.role_bytes(Role.ARGUMENT)
    if quickest.global_bytes <= capacity or arguments > capacity:
        return passes

    def needed(thrift: Thrift) -> int:
        return int(compiled(thrift)[-1].after.global_bytes)

    least = min(needed(max(Thrift)), quickest.global_bytes)
    levels = list(Thrift)[1:] if least <= capacity else []
    thrift = next((each for each in levels if needed(each) <= capacity), max(Thrift))
    if least == quickest.global_bytes:
        thrift = Thrift.NONE
    *earlier, last = compiled(thrift) if thrift else passes
    savings = Savings(
        thrift.measures, program_seconds(quickest), quickest.global_bytes, min(least, last.after.global_bytes)
    )
    return [*earlier, dataclasses.replace(last, after=dataclasses.replace(last.after, savings=savings))]
