"""Printing programs."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from xpujax.runtime.program import (
    Branch,
    HostStep,
    Launch,
    Loop,
    Program,
    Repeat,
    Role,
    Steps,
    Storage,
    Tensor,
)
from xpujax.runtime.units import format_bytes

_PREFIXES = {Role.ARGUMENT: "arg", Role.RESULT: "out", Role.CONSTANT: "const", Role.TEMPORARY: "tmp"}


def storage_names(program: Program) -> dict[Storage, str]:
    counts: collections.Counter[Role] = collections.Counter()
    names = {}
    for storage in program.storages:
        names[storage] = f"{_PREFIXES[storage.role]}{counts[storage.role]}"
        counts[storage.role] += 1
    return names


def program_text(program: Program) -> str:
    names = storage_names(program)

    def listed(tensors: Iterable[Tensor]) -> str:
        return ", ".join(names[tensor.storage] for tensor in tensors)

    def block(steps: Steps, indent: str) -> Iterator[str]:
        for step in steps:
            where = f"  # {step.source.short()}"
            match step:
                case Launch():
                    pairs = list(zip(step.kernel.params, step.operands, strict=True))
                    outputs = listed(tensor for param, tensor in pairs if param in step.kernel.written)
                    inputs = listed(tensor for param, tensor in pairs if param not in step.kernel.written)
                    yield f"{indent}{outputs or '_'} = launch {step.name}({inputs}){where}"
                case HostStep():
                    outputs, inputs = listed(step.outputs), listed(step.inputs)
                    yield f"{indent}{outputs or '_'} = host {step.name}({inputs}){where}"
                case Repeat():
                    yield f"{indent}repeat {step.trips}:{where}"
                    yield from block(step.body, indent + "  ")
                case Loop():
                    yield f"{indent}loop:{where}"
                    yield from block(step.test, indent + "  ")
                    yield f"{indent}  break unless {names[step.flag.storage]}"
                    yield from block(step.body, indent + "  ")
                case Branch():
                    for position, arm in enumerate(step.arms):
                        yield f"{indent}case {names[step.index.storage]} = {position}:{where}"
                        yield from block(arm, indent + "  ")

    usage = f"{format_bytes(program.global_bytes)} global, {format_bytes(program.arena_bytes(True))} L3"
    lines = [f"program {program.name} for {program.chip.name} ({usage}):"]
    for storage, name in names.items():
        place = "L3" if storage.in_l3 else "GM"
        if storage.role is Role.TEMPORARY:
            place += f"+{storage.offset:#x}, steps {storage.live[0]} to {storage.live[1]}"
        lines.append(f"  {name}: {storage.label} in {place}  # {storage.source.short()}")
    return "\n".join([*lines, *block(program.steps, "  "), f"  return {listed(program.results)}"])
