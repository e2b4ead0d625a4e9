"""MLIR's locations as call stacks."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir

from xpujax.runtime.ir.source import UNKNOWN, Frame, Source, python_lines, shared_frames

_MOST_FRAMES = 200


class Locations:
    def __init__(self) -> None:
        self._known: dict[Any, Source] = {}

    def read(self, location: Any, depth: int = 0) -> Source:
        """Ops share most of their stacks, so each part is read once."""
        key = location.attr  # a location hashes as its wrapper, which is new each time
        if (known := self._known.get(key)) is not None:
            return known
        source = UNKNOWN
        if depth > _MOST_FRAMES:
            return source
        if isinstance(location, ir.CallSiteLoc):
            callee, caller = (self.read(part, depth + 1) for part in (location.callee, location.caller))
            source = callee.called_from(caller)
            if len(source.frames) > _MOST_FRAMES:
                source = dataclasses.replace(source, frames=source.frames[:_MOST_FRAMES])
        elif isinstance(location, ir.FileLineColLoc):
            file = "<stablehlo>" if location.filename == "-" else location.filename
            source = Source((Frame(file, location.start_line),))
        elif isinstance(location, ir.FusedLoc):
            for part in [each for each in location.locations if not isinstance(each, ir.UnknownLoc)][:1]:
                source = self.read(part, depth + 1)
        elif isinstance(location, ir.NameLoc):
            child = location.child_loc
            source = self.read(child, depth + 1)
            if isinstance(child, ir.FileLineColLoc):
                source = Source((source.frames[0]._replace(function=location.name_str),))
            else:
                names, _, last = location.name_str.rpartition("/")
                if last.endswith(")"):  # a call, which may carry the transformations: `jvp(jit(softmax))`
                    names = location.name_str
                primitive = last.removesuffix(":") or source.primitive
                source = Source(source.frames, names or source.name_stack, primitive)
        self._known[key] = source
        return source

    def of_arguments(self, locations: Sequence[Any], function: str, ops: Sequence[Source]) -> list[Source]:
        """JAX gives an argument its path but no line, so it gets that of the `function` with these `ops`."""
        own = _definition(function, ops)
        return [
            Source(
                self.read(location).frames or own,
                argument=location.name_str if isinstance(location, ir.NameLoc) else "",
            )
            for location in locations
        ]


def _definition(function: str, ops: Sequence[Source]) -> tuple[Frame, ...]:
    """The function's first line if it is on the ops' stacks, or else the line that called it."""
    for source in ops:
        for frame in reversed(source.frames):
            if frame.is_in(function):
                return (frame._replace(line=_first_line(frame)),)
    return shared_frames(source.frames for source in ops)


def _first_line(frame: Frame) -> int:
    start = re.compile(rf"\s*def\s+{re.escape(frame.function.rpartition('.')[2])}\b")
    above = python_lines(frame.file)[: frame.line]
    return max((number for number, text in enumerate(above, 1) if start.match(text)), default=frame.line)
