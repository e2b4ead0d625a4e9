"""The pipeline, and the driver that times, keeps and verifies what each pass gives."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from xpujax.lowering.diff import diff_text
from xpujax.lowering.graph import Graph
from xpujax.lowering.graph_text import graph_text
from xpujax.lowering.graph_verify import verify_graph
from xpujax.lowering.importer import Module
from xpujax.lowering.passes.bufferize import bufferize
from xpujax.lowering.passes.cse import cse
from xpujax.lowering.passes.dce import dce
from xpujax.lowering.passes.expand import expand
from xpujax.lowering.passes.fold import fold
from xpujax.lowering.passes.fuse import fuse
from xpujax.lowering.passes.host_steps import black_list, check_fallbacks
from xpujax.lowering.passes.inline import inline
from xpujax.lowering.passes.loops import count_trips, drop_invariants
from xpujax.lowering.passes.matmul_modes import matmul_modes
from xpujax.lowering.passes.place import place
from xpujax.lowering.passes.simplify import simplify
from xpujax.lowering.passes.split_complex import split_complex, with_signature
from xpujax.lowering.passes.split_reductions import split_reductions
from xpujax.lowering.passes.split_scatters import split_scatters
from xpujax.lowering.passes.thin_products import thin_products
from xpujax.lowering.passes.tile import tile
from xpujax.runtime.chip import Chip
from xpujax.runtime.errors import VerifyError
from xpujax.runtime.options import Options
from xpujax.runtime.program import Program
from xpujax.runtime.program_text import program_text
from xpujax.runtime.program_verify import verify_program

# The pass that ends each stage.
STAGES = {"graph": "dce", "fused": "fuse", "kernels": "tile", "program": "plan-memory"}


def _passes(module: Module, options: Options) -> list[tuple[str, Callable[[Any], Graph | Program]]]:
    chip = options.chip
    return [
        ("inline", inline),
        ("black-list", partial(black_list, listed=options.black_list)),
        ("matmul-modes", partial(matmul_modes, options=options)),
        ("expand", partial(expand, chip=chip)),
        ("split-complex", split_complex),
        ("thin-products", thin_products),
        ("drop-invariants", drop_invariants),
        ("fold", fold),
        ("count-trips", count_trips),
        ("simplify", simplify),
        ("split-scatters", split_scatters),
        ("split-reductions", partial(split_reductions, chip=chip)),
        ("cse", cse),
        ("dce", dce),
        ("fuse", partial(fuse, chip=chip)),
        ("tile", partial(tile, chip=chip)),
        ("plan-memory", partial(_plan_memory, module=module, chip=chip)),
    ]


def _plan_memory(graph: Graph, module: Module, chip: Chip) -> Program:
    program = place(bufferize(graph, chip, module.name, module.donated, module.sources))
    return with_signature(program, module.graph)


@dataclass(frozen=True, eq=False, repr=False)
class Pass:
    """One pass as it ran. The IR is immutable, so keeping it costs no copy."""

    name: str
    seconds: float
    before: Graph
    after: Graph | Program

    def as_text(self) -> str:
        return program_text(self.after) if isinstance(self.after, Program) else graph_text(self.after)

    def diff(self) -> str:
        """A unified diff of what the pass changed."""
        return diff_text(graph_text(self.before), self.as_text(), self.name)

    def __repr__(self) -> str:
        return f"<pass {self.name}: {self.seconds * 1e3:.1f} ms>"


def run_passes(module: Module, options: Options) -> Iterator[Pass]:
    graph = module.graph
    for name, run in _passes(module, options):
        start = time.perf_counter()
        result = run(graph)
        seconds = time.perf_counter() - start
        if options.verify:
            try:
                verify_program(result) if isinstance(result, Program) else verify_graph(result, options.chip)
            except VerifyError as error:
                raise VerifyError(f"after {name}: {error}") from None
        if name == STAGES["graph"] and isinstance(result, Graph):
            check_fallbacks(result, options.strict)
        yield Pass(name, seconds, graph, result)
        graph = graph if isinstance(result, Program) else result
