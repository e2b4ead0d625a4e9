"""JAX's name stacks, such as `jit(step)/transpose(jvp(Model))/Block_3/Dense_0/dot_general`."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_TRANSFORMS = re.compile(r"(?:(?:jvp|transpose|vmap)\()*")
# What JAX adds for a call, a loop or a branch.
_STRUCTURE = re.compile(
    r"(?<![^/])(?:while/(?:body_pred|body|cond)|cond/branch_\d+_fun|checkpoint|rematted_computation"
    r"|closed_call|shard_map)(?![^/])"
)
_CALL = re.compile(r"(?:p?jit|pmap)\(.*\)")
_EINSUM = re.compile(r"[\w. ]*(?:,[\w. ]*)*->[\w. ]*|[a-zA-Z.]+(?:,[a-zA-Z.]+)+")
# Where XLA has merged ops, it lists all their stacks with semicolons between. This matches all but the last.
_MERGED = re.compile(r"^.*;(?=p?jit\()")
# Inside a call, only the first of them is whole. What gets merged there is changes of layout.
_MERGED_IN_CALL = re.compile(r"/(?:transpose|reshape|broadcast_in_dim);.*")
_BREAK = "\0"

INTERPRETED = "pallas_interpreter"  # the scope of the ops that stand for a kernel with `interpret=True`


class Phase(enum.StrEnum):
    NONE = ""  # not under differentiation, as an optimiser is not
    FORWARD = "forward"
    BACKWARD = "backward"
    RECOMPUTED = "recomputed"


class Named(NamedTuple):
    scope: tuple[str, ...]  # the names that the user or a library gave, outermost first
    phase: Phase


@functools.lru_cache(1 << 16)
def parse(stack: str) -> Named:
    """`stack` lacks the primitive's name at its end."""
    stack = _MERGED_IN_CALL.sub("", _MERGED.sub("", stack))
    phase = _phase(stack)
    runs: list[list[str]] = [[]]
    for name in _names(_STRUCTURE.sub(_BREAK, stack)):
        if name == _BREAK:
            runs.append([])
        elif name and not _EINSUM.fullmatch(name):
            runs[-1].append(name)
    if phase in (Phase.BACKWARD, Phase.RECOMPUTED):
        runs = list(map(_without_echo, runs))
    return Named(tuple(name for run in runs for name in run), phase)


def _phase(stack: str) -> Phase:
    if "rematted_computation" in stack.split("/"):
        return Phase.RECOMPUTED
    transforms = "".join(_transforms(part) for part in stack.split("/"))
    return (
        Phase.BACKWARD if "transpose" in transforms else Phase.FORWARD if "jvp" in transforms else Phase.NONE
    )


def _transforms(part: str) -> str:
    return match[0] if (match := _TRANSFORMS.match(part)) else ""


def _names(stack: str) -> Iterator[str]:
    """A transformation wraps the name that follows it, and that name may hold slashes."""
    unclosed = 0
    for part in stack.split("/"):
        opening = _transforms(part)
        name, unclosed = part[len(opening) :], unclosed + opening.count("(")
        while unclosed and name.endswith(")") and name.count(")") > name.count("("):
            name, unclosed = name[:-1], unclosed - 1
        yield _BREAK if _CALL.fullmatch(name) else name


def _without_echo(names: list[str]) -> list[str]:
    """To transpose a checkpoint or a custom derivative, JAX enters the same scopes a second time."""
    for length in range(len(names) // 2, 0, -1):
        if names[:length] == names[length : 2 * length]:
            return _without_echo(names[length:])
    return names
