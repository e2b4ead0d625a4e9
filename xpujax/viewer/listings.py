"""A program's IR for the page: each stage and each pass's diff, with every row linked to its source."""

from __future__ import annotations

import base64
import gzip
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xpujax.lowering import importer, ops
from xpujax.lowering.diff import diff_lines
from xpujax.lowering.expand.registry import RULES
from xpujax.lowering.graph import Graph
from xpujax.lowering.graph_text import graph_text
from xpujax.lowering.pipeline import STAGES
from xpujax.runtime.program import Launch, Program
from xpujax.stages import Lowered
from xpujax.viewer.lines import Lines

_JAXPR_SOURCE = re.compile(r" +# (.+):(\d+):\d+ \(.*\)$")
_FUSION = re.compile(r"( *)%.*? = fusion ")
_CALL = re.compile(r" +(?:%.*? = )?(\S+_k\d+)\(")
_DEFINITION = re.compile(r"kernel (\S+)\(")
_LAUNCH = re.compile(r" = launch (\S+)\(")

Links = list[Sequence[Launch]]  # for each row, the launches that it is part of


def packed(content: Any) -> str:
    """The page unpacks a listing only when it is shown, so a large program opens as fast as a small one."""
    return base64.b64encode(gzip.compress(json.dumps(content).encode(), 3, mtime=0)).decode()


class Listings:
    """`numbers` gives the rows of the kernel table that each launch has."""

    def __init__(self, lowered: Lowered, lines: Lines, numbers: Mapping[Launch, Sequence[int]]) -> None:
        self.lowered, self.numbers = lowered, numbers
        program, inlined = lowered.program, lowered.passes[0].after
        assert isinstance(inlined, Graph)
        sources = {*(node.source for node in inlined.walk()), *(s.source for s in program.storages)}
        sources.update(source for launch in program.launches for source in launch.sources)
        self.by_comment = {source.short(): lines.line(source) for source in sorted(sources, key=str)}

    def stages_and_passes(self) -> dict[str, Any]:
        lowered, ended_by = self.lowered, {last: stage for stage, last in STAGES.items()}
        stages = {} if lowered.jaxpr is None else {"jaxpr": self._listing(_jaxpr_rows(lowered.jaxpr))}
        stages["stablehlo"] = self._listing(_stablehlo_rows(lowered))
        passes, rows = [], graph_text(lowered.passes[0].before).split("\n")
        for each in lowered.passes:
            before, after = each.before, each.after
            is_same = isinstance(after, Graph) and (after.nodes, after.results) == (
                before.nodes,
                before.results,
            )
            earlier, rows = rows, rows if is_same else each.as_text().split("\n")
            diff = [] if is_same else list(diff_lines(earlier, rows))
            added, removed = (sum(row[0] == mark for row in diff) for mark in "+-")
            listing = self._listing(diff) if diff else None
            passes.append(
                {
                    "name": each.name,
                    "seconds": each.seconds,
                    "added": added,
                    "removed": removed,
                    "diff": listing,
                }
            )
            if each.name in ended_by:
                stages[ended_by[each.name]] = self._listing(rows, _links(rows, after, lowered.program))
        return {"stages": stages, "passes": passes}

    def _listing(self, rows: Sequence[str], links: Links | None = None) -> str:
        lines = [self.by_comment.get(row.rpartition("  # ")[2], -1) for row in rows]
        groups: dict[int, tuple[int, Sequence[Launch]]] = {}
        linked = [groups.setdefault(id(launches), (len(groups), launches))[0] for launches in links or ()]
        kernels = [[n for x in launches for n in self.numbers.get(x, ())] for _, launches in groups.values()]
        return packed({"rows": rows, "lines": lines, "groups": linked, "kernels": kernels})


def _jaxpr_rows(jaxpr: Any) -> list[str]:
    rows = jaxpr.pretty_print(source_info=True, use_color=False).split("\n")
    return [_JAXPR_SOURCE.sub(lambda m: f"  # {Path(m[1]).name}:{m[2]}", row).rstrip() for row in rows]


def _stablehlo_rows(lowered: Lowered) -> list[str]:
    """Reading the text back gives each op's row, and the ops come in the same order as they first did."""
    text = lowered.as_text("stablehlo")
    printed = importer.import_module(importer.parse(text), RULES).graph
    pairs = zip(printed.walk(), lowered.passes[0].before.walk(), strict=False)
    comments = {
        here.source.frames[0].line: f"  # {original.source.short()}"
        for here, original in pairs
        if here.source.frames and original.source.frames
    }
    return [row + comments.get(number, "") for number, row in enumerate(text.rstrip().split("\n"), 1)]


def _links(rows: Sequence[str], stage: Graph | Program, program: Program) -> Links:
    if isinstance(stage, Program):
        by_name = {launch.name: [launch] for launch in program.launches}
        return [by_name.get(match[1], ()) if (match := _LAUNCH.search(row)) else () for row in rows]
    # A fusion's table of sources is handed on, as the same object, to its kernel call and its launch.
    by_sources: dict[int, list[Launch]] = {}
    for launch in program.launches:
        by_sources.setdefault(id(launch.sources), []).append(launch)

    def launches_of(kind: type[ops.Fusion | ops.KernelCall]) -> Iterator[Sequence[Launch]]:
        return (by_sources.get(id(n.op.sources), ()) for n in stage.walk() if isinstance(n.op, kind))

    fusions, calls = launches_of(ops.Fusion), launches_of(ops.KernelCall)
    definitions: dict[str, list[Launch]] = {}
    links: Links = []
    block: Sequence[Launch] = ()
    indent = ""
    for row in rows:
        if match := _DEFINITION.match(row):
            block, indent = definitions.setdefault(match[1], []), " "
        elif match := _FUSION.match(row):
            block, indent = next(fusions, ()), match[1] + " "
        elif not row.startswith(indent or "\n"):
            block, indent = (), ""
            if match := _CALL.match(row):
                block = next(calls, ())
                definitions.setdefault(match[1], []).extend(block)
        links.append(block)
    return links
