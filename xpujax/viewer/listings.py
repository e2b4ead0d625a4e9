"""A program's IR for the page: each stage and each pass's diff, with every row linked to its source."""

from __future__ import annotations

import base64
import collections
import gzip
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from xpujax.lowering import importer
from xpujax.lowering.compilation import Compilation
from xpujax.lowering.diff import diff_rows
from xpujax.lowering.ir import ops
from xpujax.lowering.ir.graph import Graph, Node
from xpujax.lowering.pipeline import STAGES
from xpujax.lowering.runner import rows_of
from xpujax.runtime.ir.listing import Row
from xpujax.runtime.ir.program import Launch, Program, Start, Step, Wait, walk
from xpujax.runtime.ir.source import Frame, Source
from xpujax.viewer.lines import Lines


def packed(content: Any) -> str:
    """The page unpacks a listing only when it is shown, so a large program opens as fast as a small one."""
    return base64.b64encode(gzip.compress(json.dumps(content).encode(), 3, mtime=0)).decode()


class Listings:
    """`numbers` gives the positions, among the page's actions, that each step has."""

    def __init__(self, compilation: Compilation, lines: Lines, numbers: Mapping[Step, Sequence[int]]) -> None:
        self.compilation, self.lines = compilation, lines
        self.actions: dict[Hashable, list[int]] = collections.defaultdict(list)
        twins = zip(walk(compilation.last_stage.steps), walk(compilation.program.steps), strict=True)
        for step, reported in twins:
            keys: list[Hashable] = [self._key(step)]
            if isinstance(step, Launch):
                keys += [step.kernel, id(step.sources)]
            elif isinstance(step, Wait):
                keys.append((step.collective.route, step.source))
            for key in keys:
                self.actions[key] += numbers.get(reported, ())

    def stages_and_passes(self) -> dict[str, Any]:
        compilation, ended_by = self.compilation, {last: stage for stage, last in STAGES.items()}
        stages = {} if compilation.jaxpr is None else {"jaxpr": self._listing(_jaxpr_rows(compilation.jaxpr))}
        stages["stablehlo"] = self._listing(importer.module_rows(compilation.module))
        passes, rows, shown = [], list[Row](), None
        for each in compilation.passes:
            is_same = _is_same(each.before, each.after)
            earlier = rows if each.before is shown else rows_of(each.before)
            shown, rows = each.after, earlier if is_same else rows_of(each.after)
            diff = [] if is_same else list(diff_rows(earlier, rows))
            added, removed = (sum(row.code[0] == mark for row in diff) for mark in "+-")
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
                stages[ended_by[each.name]] = self._listing(rows, [self._key(row.subject) for row in rows])
        return {"stages": stages, "passes": passes}

    def _key(self, subject: Hashable) -> Hashable:
        """A fusion's table of sources is handed on, as the same object, to its kernel call and its launch."""
        if isinstance(subject, Start | Wait):
            return subject.collective
        if not isinstance(subject, Node):
            return subject
        op = subject.op
        if isinstance(op, ops.Collective):
            return op.route, subject.source
        if isinstance(op, ops.KernelCall) and id(op.sources) not in self.actions:
            return op.kernel
        return id(op.sources) if isinstance(op, ops.Fusion | ops.Attention | ops.KernelCall) else None

    def _listing(self, rows: Sequence[Row], keys: Sequence[Hashable] = ()) -> str:
        groups: dict[Hashable, int] = {}
        return packed(
            {
                "rows": [row.text for row in rows],
                "lines": [-1 if row.source is None else self.lines.line(row.source) for row in rows],
                "groups": [groups.setdefault(key, len(groups)) for key in keys],
                "actions": [self.actions.get(key, []) for key in groups],
            }
        )


def _is_same(before: Graph | Program, after: Graph | Program) -> bool:
    if isinstance(before, Graph) and isinstance(after, Graph):
        return (after.nodes, after.results) == (before.nodes, before.results)
    return False


def _jaxpr_rows(jaxpr: Any) -> list[Row]:
    """JAX ends an equation's row with `# file:line:column (function)`."""
    rows = []
    for text in jaxpr.pretty_print(source_info=True, use_color=False).split("\n"):
        code, _, comment = text.rpartition(" # ")
        file, _, line = comment.partition(" (")[0].rpartition(":")[0].rpartition(":")
        if code and line.isdecimal():
            rows.append(Row(code.rstrip(), Source((Frame(file, int(line)),))))
        else:
            rows.append(Row(text.rstrip()))
    return rows
