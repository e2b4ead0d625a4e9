"""What a program's own facts say would make it smaller or quicker, and by how much."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xpujax.runtime.cost.estimate import estimate
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.name_stack import Phase
from xpujax.runtime.ir.program import (
    Launch,
    Loop,
    Program,
    Repeat,
    Role,
    Step,
    Storage,
    Tensor,
    outputs,
    walk,
)
from xpujax.runtime.ir.source import Source
from xpujax.runtime.report.groups import any_number, scope_of
from xpujax.runtime.report.peak import SAVED, Access, Held, accesses, argument_paths, top_level
from xpujax.runtime.units import format_bytes, format_seconds

WORTH_SAYING = 0.02  # of the peak, or of the time
_LAYERS = 2  # to suggest checkpointing


@dataclass(frozen=True)
class Advice:
    kind: str  # docs/reports.md lists them
    program: str
    source: str
    text: str
    bytes: int = 0  # of the peak, that are at stake
    seconds: float = 0.0  # over all calls, that are at stake


def is_copy(launch: Launch) -> bool:
    """Whether the compiler added it, to keep a value that would be overwritten."""
    return launch.name.rpartition("_")[0] == "copy" and all(topic != "tiling" for topic, _ in launch.notes)


def memory_advice(program: Program, held: Sequence[Held]) -> list[Advice]:
    found = [*_donations(program), *_unused_donations(program), *_checkpoints(program, held)]
    worthwhile = (advice for advice in found if advice.bytes >= WORTH_SAYING * program.global_bytes)
    return sorted(worthwhile, key=lambda advice: -advice.bytes)


def time_advice(program: Program, counts: Mapping[Step, int]) -> list[Advice]:
    return [*_copied_carries(program, counts), *_padding(program, counts)]


def _donations(program: Program) -> Iterator[Advice]:
    if program.role_bytes(Role.RESULT) < WORTH_SAYING * program.global_bytes:  # the most that could be saved
        return
    paths = argument_paths(program)
    in_use = {top_level(paths[program.arguments[position].storage]) for position in program.donated}
    freed: dict[str, list[Storage]] = collections.defaultdict(list)
    for storage in _replaceable(
        program, [x for x in program.arguments if top_level(paths[x.storage]) not in in_use]
    ):
        freed[top_level(paths[storage])].append(storage)
    for name, storages in freed.items():
        size = sum(storage.nbytes for storage in storages)
        text = f"donate {name}, if the caller is done with it: results could reuse {format_bytes(size)} of it"
        yield Advice("donate", program.name, storages[0].source.line, text, bytes=size)


def _unused_donations(program: Program) -> Iterator[Advice]:
    """The donated arguments whose memory no result takes."""
    paths, taken = argument_paths(program), {tensor.storage for tensor in program.results}
    spare = program.role_bytes(Role.RESULT)
    unused: dict[str, list[Storage]] = collections.defaultdict(list)
    for tensor in (program.arguments[position] for position in sorted(program.donated)):
        if tensor.storage not in taken:
            unused[top_level(paths[tensor.storage])].append(tensor.storage)
    for name, storages in unused.items():
        size = min(sum(storage.nbytes for storage in storages), spare)
        text = (
            f"{format_bytes(size)} of {name} is donated, but no result reuses it: none has its size, "
            "or it is still read after that result is made"
        )
        yield Advice("donation", program.name, storages[0].source.line, text, bytes=size)


def _replaceable(program: Program, arguments: Sequence[Tensor]) -> Iterator[Storage]:
    """Pairs each result with an argument of its type: one that it updates, or else one that is done with."""
    used = accesses(program)
    free = {x.storage: str(x) for x in arguments if used[x.storage] and not x.storage.on_host}
    results = [x for x in program.results if x.storage.role is Role.RESULT and not x.storage.on_host]
    unpaired = []
    for result in sorted((x for x in results if used[x.storage]), key=lambda x: used[x.storage][0].position):
        updated = [x for x in _updated(result.storage, used) if free.get(x) == str(result)]
        if updated:
            del free[updated[0]]
            yield updated[0]
        else:
            unpaired.append(result)
    waiting: dict[str, list[Storage]] = collections.defaultdict(list)
    for storage in sorted(free, key=lambda storage: -used[storage][-1].position):
        waiting[free[storage]].append(storage)
    for result in unpaired:
        alike = waiting[str(result)]
        if alike and used[alike[-1]][-1].position < used[result.storage][0].position:
            yield alike.pop()


def _updated(result: Storage, used: Mapping[Storage, Sequence[Access]]) -> list[Storage]:
    """What the result could be written over in place. Other readers of that can go first, if need be."""
    step = used[result][0].step
    if not isinstance(step, Launch):
        return []
    operands = [tensor.storage for tensor in step.operands]
    pairs = ((0, 1),) if is_copy(step) else step.may_share
    later = {access.step for access in used[result][1:]}
    inputs = (operands[input_] for input_, output in pairs if operands[output] is result)
    return [x for x in inputs if later.isdisjoint(access.step for access in used[x])]


def _checkpoints(program: Program, held: Sequence[Held]) -> Iterator[Advice]:
    """A checkpoint keeps a layer's inputs, so it frees only what the layer both makes and reads back."""

    def layer(source: Source) -> str:
        """The outermost scope that is one of a numbered series, or else the op's whole scope."""
        names = scope_of(source, program.name).split("/")
        return "/".join(names[: next((k for k, x in enumerate(names, 1) if any_number(x) != x), None)])

    def advice(what: str, buffers: Sequence[Held]) -> Advice:
        size = sum(each.storage.nbytes for each in buffers)
        text = (
            f"put jax.checkpoint around {what}: at the peak, {format_bytes(size)} is saved there "
            "for the backward pass, and could be computed again"
        )
        return Advice("checkpoint", program.name, buffers[0].source.line, text, bytes=size)

    recomputed = {any_number(layer(x.source)) for x in program.launches if x.source.phase is Phase.RECOMPUTED}
    saved = [each for each in held if each.use == SAVED and not each.storage.in_l3]
    inside: dict[str, list[Held]] = collections.defaultdict(list)
    for each in saved:
        own = layer(each.source)
        if own and all(f"{layer(reader)}/".startswith(f"{own}/") for reader in each.readers):
            inside[any_number(own)].append(each)
    found = [
        advice(f"each {name}" if "*" in name else name, buffers)
        for name, buffers in inside.items()
        # What a program with checkpoints saves outside a series is what the checkpoints start from.
        if not recomputed or ("*" in name and name not in recomputed)
    ]
    whole = advice("runs of several layers", saved) if saved and not recomputed else None
    if whole and sum(each.bytes for each in found) < whole.bytes / 2:
        found = [whole]
    yield from sorted(found, key=lambda each: -each.bytes)[:_LAYERS]


def _copied_carries(program: Program, counts: Mapping[Step, int]) -> Iterator[Advice]:
    seen: set[Launch] = set()
    for loop in reversed([step for step in walk(program.steps) if isinstance(step, Repeat | Loop)]):
        carried = {tensor.storage for tensor in loop.carried}
        copies = [
            step
            for step in walk(loop.body)
            if isinstance(step, Launch) and counts[step] and step not in seen and is_copy(step)
            if any(tensor.storage in carried for tensor in step.operands)
        ]
        seen.update(copies)
        if copies:
            seconds = sum(counts[copy] * estimate(copy, program.chip).seconds for copy in copies)
            largest = max((copy.operands[0] for copy in copies), key=lambda tensor: tensor.nbytes)
            text = (
                f"the loop copies its carry {largest} ({format_bytes(largest.nbytes)}) on every trip, and "
                f"its copies take {format_seconds(seconds)}: the old value is still needed when the new one "
                "is made, or changes places with another"
            )
            yield Advice("carry", program.name, loop.source.line, text, seconds=seconds)


def _padding(program: Program, counts: Mapping[Step, int]) -> Iterator[Advice]:
    """Padding costs time only as far as the matrix units are what a kernel waits for."""
    wasted: dict[tuple[str, str], float] = collections.defaultdict(float)
    for launch in program.launches:
        cost = estimate(launch, program.chip)
        if counts[launch] and cost.bound == "matrix" and cost.padded_flops > cost.matrix_flops:
            used = cost.matrix_flops / cost.padded_flops
            next_limit = max(seconds for name, seconds in cost.limits.items() if name != "matrix")
            lost = cost.limits["matrix"] - max(used * cost.limits["matrix"], next_limit)
            text = f"only {used:.0%} of the work for {outputs(launch)[0]} is not padding"
            wasted[launch.source.line, text + _padded_sides(launch, program.chip.matrix_edge)] += (
                counts[launch] * lost
            )
    for (line, fact), seconds in wasted.items():
        text = (
            f"{fact}, which costs {format_seconds(seconds)}; "
            f"a product's rows and columns are best in multiples of {program.chip.matrix_edge}"
        )
        yield Advice("padding", program.name, line, text, seconds=seconds)


def _padded_sides(launch: Launch, edge: int) -> str:
    products = [step for step in isa.walk(launch.kernel.body) if isinstance(step, isa.Mma)]
    sides = (side for step in products for side in (step.m, step.n))
    sizes = sorted({math.prod(extent.hi for extent in side) for side in sides})
    padded = [f"{size} is padded to {-(-size // edge) * edge}" for size in sizes if size % edge]
    return f" (a side of {' and of '.join(padded)})" if padded else ""
