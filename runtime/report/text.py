"""A report as text for the terminal: the totals first, then where time and memory go."""

from __future__ import annotations

import collections
import heapq
import os
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from xpujax.runtime.ir.name_stack import Phase
from xpujax.runtime.ir.source import python_lines
from xpujax.runtime.report.doubts import NEGLIGIBLE
from xpujax.runtime.report.groups import Group, Node, scope_tree
from xpujax.runtime.report.peak import RoleReport
from xpujax.runtime.report.steps import CollectiveReport, KernelReport, StepReport
from xpujax.runtime.report.totals import Report
from xpujax.runtime.units import format_bytes, format_count, format_seconds

_FEW = 5  # rows, of the tables that only back the others up
_LONGEST_CODE = 70  # characters
_PARTS = 3  # of an argument
_WORTH_A_ROW = 0.005  # of the time, for a scope inside another
_Step = TypeVar("_Step", bound=StepReport)


def columns(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True))
        yield ("  " + "  ".join(cells)).rstrip()


def short_line(line: str) -> str:
    return " > ".join(map(os.path.basename, line.split(" > ")))


def _share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.1%}"


def _more(count: int, width: int) -> list[list[str]]:
    return [[f"({count:,} more)", *[""] * (width - 1)]] if count > 0 else []


def report_text(report: Report, rows: int | None) -> str:
    few = None if rows is None else _FEW
    sections = (
        [*_totals(report, few), *_communication(report), _peak(report)],
        _scopes(report, rows),
        _memory(report, few),
        _listed("Advice:", [f"{short_line(x.source)}: {x.text}" for x in report.advice], few),
        _listed(
            "Rewrites:",
            [f"{name}: {n:,} match{'es' * (n != 1)}" for name, n in report.rewrites.items()],
            None,
        ),
        _listed("Warnings:", report.warnings, few),
        _listed("Assumptions:", assumption_texts(report, fold=rows is not None), None),
        _kernels(report, rows),
        _hand_written(report, few),
        _collectives(report, rows),
        _host_steps(report),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _listed(title: str, texts: Sequence[str], rows: int | None) -> Iterator[str]:
    if texts:
        yield title
        yield from (f"  {text}" for text in texts[:rows])
        yield from columns(_more(len(texts) - len(texts[:rows]), 1), "<")


def headline(report: Report) -> str:
    chips = f"each of {report.chips:,} chips, " * (report.chips > 1) + report.chip
    time = "at least " * report.is_lower_bound + format_seconds(report.seconds)
    return f"Estimated time on {chips}: {time} (a model, not a measurement); {resting_text(report)}"


def resting_text(report: Report) -> str:
    guessed, assumed = report.guessed_share, report.assumed_share
    return f"{guessed:.0%} rests on guesses about data, {assumed:.0%} on assumed figures of the chip"


def assumption_texts(report: Report, fold: bool) -> list[str]:
    """With `fold`, those that cannot matter take one line together."""
    shown = [doubt for doubt in report.doubts if doubt.matters(report.seconds) or not fold]
    texts = []
    for doubt in shown:
        stake = f" ({_share(doubt.seconds, report.seconds)} of the time is at stake)" * bool(doubt.source)
        texts.append(f"{doubt}{stake}" + f"; {doubt.cure}" * bool(doubt.cure))
    if hidden := len(report.doubts) - len(shown):
        texts.append(f"({hidden:,}{' more' * bool(shown)}, each with under {NEGLIGIBLE:.1%} of the time)")
    return texts


def _totals(report: Report, rows: int | None) -> Iterator[str]:
    yield headline(report)
    shown = report.programs[:rows] + [x for x in report.programs[len(report.programs[:rows]) :] if x.refused]
    table = [
        [
            program.name + " (refused)" * program.refused,
            *(f"{program.calls:,} x", format_seconds(program.call_seconds)),
            _share(program.seconds, report.seconds),
            *(f"{program.matrix_utilisation:.0%}", f"{program.bandwidth_utilisation:.0%}"),
            format_bytes(program.peak_bytes),
        ]
        for program in shown
    ]
    if table:
        heading = ["program", "calls", "one call", "share", "of matrix rate", "of bandwidth", "peak"]
        yield from columns([heading, *table, *_more(len(report.programs) - len(shown), 7)], "<>>>>>>")


def _communication(report: Report) -> Iterator[str]:
    if report.chips > 1:
        parts = report.compute_seconds, report.exposed_seconds, report.hidden_seconds
        compute, exposed, hidden = map(format_seconds, parts)
        yield f"Computing takes {compute} and exposed communication {exposed}; {hidden} more is hidden"


def _peak(report: Report) -> str:
    peak, capacity, l3 = map(format_bytes, (report.peak_bytes, report.capacity_bytes, report.peak_l3_bytes))
    shortfall = format_bytes(report.peak_bytes - report.capacity_bytes)
    verdict = "" if report.fits else f" (does not fit: {shortfall} too much)"
    offloaded = f"\nOffloaded to the host: {format_bytes(report.offloaded_bytes)}" * bool(
        report.offloaded_bytes
    )
    return f"Peak memory: {peak} of {capacity} global{verdict}, {l3} of L3{offloaded}"


def _scopes(report: Report, rows: int | None) -> Iterator[str]:
    """The outermost rows add up to the total, and indented rows to the one above them."""
    roots = scope_tree(report.work)
    if not roots:
        return
    shown = _slowest_nodes(roots, rows, _WORTH_A_ROW * report.seconds)
    present = {work.phase for work in report.work}
    phases = [phase for phase in Phase if phase and phase in present and present & {Phase.BACKWARD}]

    def row(title: str, members: Iterable[int]) -> list[str]:
        group = Group.of(title, [report.work[k] for k in members], report.seconds)
        split = (format_seconds(group.phases[phase]) if phase in group.phases else "" for phase in phases)
        return [title, format_seconds(group.seconds), f"{group.share:.1%}", *split]

    def rows_of(nodes: Sequence[Node], members: Iterable[int], indent: str) -> Iterator[list[str]]:
        listed = [node for node in nodes if node in shown]
        for node in listed:
            yield row(indent + node.title, node.members)
            yield from rows_of(node.children, node.members, indent + "  ")
        rest = set(members).difference(*(node.members for node in listed))
        if rest and (listed or not indent):
            yield row(f"{indent}(the rest)", rest)

    table = [["scope", "time", "share", *phases], *rows_of(roots, range(len(report.work)), "")]
    yield "Time by scope:"
    yield from columns([*table, row("total", range(len(report.work)))], "<>>" + ">" * len(phases))


def _slowest_nodes(roots: Sequence[Node], count: int | None, least: float) -> set[Node]:
    """No scope is slower than the one around it, so each that is chosen has its parent chosen too."""

    def all_of(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            yield node
            yield from all_of(node.children)

    if count is None:
        return set(all_of(roots))
    worthwhile = (node for node in all_of(roots) if node.seconds >= least)
    return set(heapq.nlargest(count, worthwhile, key=lambda node: node.seconds))


def role_rows(roles: Sequence[RoleReport], rows: int | None = None) -> Iterator[str]:
    whole, table = sum(role.bytes for role in roles), []
    for role in roles[:rows]:
        largest = list(role.parts.items())[:_PARTS]
        parts = [f"{path.removeprefix(role.name)} {format_bytes(size)}" for path, size in largest]
        name = f"argument {role.name}" if role.is_argument and role.name != "arguments" else role.name
        parts += ["..."] * (len(role.parts) > _PARTS)
        table.append([format_bytes(role.bytes), _share(role.bytes, whole), name, ", ".join(parts)])
    if rest := roles[len(table) :]:
        size = sum(role.bytes for role in rest)
        table.append([format_bytes(size), _share(size, whole), f"({len(rest):,} more)", ""])
    return columns(table, ">><<")


def _memory(report: Report, rows: int | None) -> Iterator[str]:
    if not report.peak_roles:
        return
    yield f"Global memory at the peak{f', in {report.peak_program}' * bool(report.peak_program)}:"
    yield from role_rows(report.peak_roles, rows and 2 * rows)
    largest = report.peak_buffers[:rows]
    table = [
        [format_bytes(b.bytes), b.type, b.role, b.memory, short_line(b.source), b.path or b.scope]
        for b in largest
    ]
    if table:
        yield "Largest buffers:"
        yield from columns(table, "><<<<<")
    if rest := report.peak_buffers[len(largest) :]:
        yield f"  and {format_bytes(sum(buffer.bytes for buffer in rest))} in {len(rest):,} more"


def _alike(steps: Sequence[_Step], rows: int | None, key: Callable[[_Step], Hashable]) -> list[list[_Step]]:
    """Slowest first. Unless all rows are wanted, the steps that layers repeat share one."""
    found = collections.defaultdict(list)
    for position, step in enumerate(steps):
        found[position if rows is None else (step.program, step.line, step.phase, key(step))].append(step)
    return sorted(found.values(), key=lambda same: -sum(step.seconds for step in same))


def _name(same: Sequence[StepReport]) -> list[str]:
    first = same[0]
    place = short_line(first.line)
    return [first.name + f" x{len(same):,}" * (len(same) > 1), place]


def _kernels(report: Report, rows: int | None) -> Iterator[str]:
    def figures(some: Sequence[KernelReport | Report]) -> list[str]:
        seconds = sum(each.seconds for each in some)
        return [
            f"{sum(each.launches for each in some):,}",
            *(format_seconds(seconds), _share(seconds, report.seconds)),
            *(format_bytes(sum(each.bytes[level] for each in some)) for level in ("global", "l3")),
            format_count(sum(each.flops for each in some)),
            some[0].bound,
        ]

    if not report.kernels:
        return
    slowest = _alike(report.kernels, rows, lambda kernel: (kernel.launch.kernel, kernel.bound))[:rows]
    table = [
        ["kernel", "source", "launches", "time", "share", "global", "L3", "flops", "bound by"],
        *([*_name(same), *figures(same)] for same in slowest),
        *_more(len(report.kernels) - sum(map(len, slowest)), 9),
        ["total", "", *figures([report])],
    ]
    yield "Slowest kernels:"
    yield from columns(table, "<<>>>>>><")


def _hand_written(report: Report, rows: int | None) -> Iterator[str]:
    """For one launch of each: what every resource would take alone, the waits, and the lines' times."""
    written = [kernel for kernel in report.kernels if kernel.lines]
    for kernel, *_ in _alike(written, rows, lambda kernel: kernel.launch.kernel)[:rows]:

        def amounts(seconds: Mapping[str, float], launches: int = kernel.launches) -> str:
            largest_first = sorted(seconds.items(), key=lambda item: -item[1])
            return ", ".join(f"{name} {format_seconds(x / launches)}" for name, x in largest_first if x)

        yield f"Inside {kernel.name}, for one launch of {format_seconds(kernel.seconds / kernel.launches)}:"
        yield f"  limits: {amounts(kernel.limits)}"
        yield f"  waiting: {amounts(kernel.waiting) or 'none'}"
        held = (x for x in sorted(kernel.buffers, key=lambda x: -x.bytes * x.copies)[:rows] if x.bytes)
        sizes = (f"{x.name} {f'{x.copies} x ' * (x.copies > 1)}{format_bytes(x.bytes)}" for x in held)
        yield f"  scratchpad: {format_bytes(kernel.scratchpad_bytes)} ({', '.join(sizes)})"
        slowest = sorted(kernel.lines, key=lambda line: -kernel.lines[line])[: rows and 2 * rows]
        table = [
            [
                short_line(line),
                *(
                    format_seconds(kernel.lines[line] / kernel.launches),
                    _share(kernel.lines[line], kernel.seconds),
                ),
                _code(line),
            ]
            for line in slowest
        ]
        yield from columns(table + _more(len(kernel.lines) - len(slowest), 4), "<>><")


def _code(line: str) -> str:
    file, _, number = line.rpartition(":")
    texts = python_lines(file)[int(number) - 1 : int(number)] if number.isdecimal() else []
    return textwrap.shorten("".join(texts), _LONGEST_CODE, placeholder=" ...")


def _collectives(report: Report, rows: int | None) -> Iterator[str]:
    def row(same: Sequence[CollectiveReport]) -> list[str]:
        first = same[0]
        return [
            *_name(same),
            short_line(first.caller),
            ", ".join(first.axes) or f"{first.chips} chips",
            f"{sum(step.calls for step in same):,}",
            format_bytes(sum(step.bytes for step in same)),
            format_seconds(sum(step.seconds for step in same)),
            format_seconds(sum(step.exposed_seconds for step in same)),
        ]

    if not report.collectives:
        return
    alike = _alike(report.collectives, rows, lambda step: (step.kind, step.caller, *step.axes))
    slowest = sorted(alike, key=lambda same: -sum(step.exposed_seconds for step in same))[:rows]
    heading = ["collective", "source", "called from", "over", "calls", "bytes", "time", "exposed"]
    more = _more(len(report.collectives) - sum(map(len, slowest)), 8)
    yield "Collectives:"
    yield from columns([heading, *map(row, slowest), *more], "<<<<>>>>")


def _host_steps(report: Report) -> Iterator[str]:
    table = [
        [
            *(*_name([step]), "fallback" if step.fallback else "callback"),
            *(f"{step.calls:,} x", format_bytes(step.bytes), format_seconds(step.seconds)),
        ]
        for step in sorted(report.host_steps, key=lambda step: -step.seconds)
    ]
    if table:
        yield "Host steps:"
        yield from columns(table, "<<<>>>")
