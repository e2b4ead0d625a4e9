"""Limits on a module. They are far above any real model, and are checked before the work that they bound."""

from __future__ import annotations

import re

import numpy as np

from xpujax.runtime.errors import CompileError

MAX_MODULE_BYTES = 2 << 30
MAX_OPS = 2_000_000  # once every call is inlined
MAX_NESTING = 100  # regions and calls
MAX_BRACKETS = 1000  # MLIR's parser recurses on them, and would overflow its stack
MAX_RANK = 32
MAX_ELEMENTS = 1 << 56

_NOT_SYNTAX = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"|//[^\n]*|->')
_BRACKETS = bytes.maketrans(b"([{<)]}>", b"\x01\x01\x01\x01\xff\xff\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b"([{<)]}>"))


def check(what: str, found: int, limit: int, where: object = "the module") -> None:
    if found > limit:
        raise CompileError(f"{where}: {what} is {found:,}, past the limit of {limit:,}")


def check_text(text: bytes) -> None:
    steps = np.frombuffer(_NOT_SYNTAX.sub(b"", text).translate(_BRACKETS, _OTHERS), np.int8)
    check("the nesting of brackets", int(steps.cumsum(dtype=np.int32).max(initial=0)), MAX_BRACKETS)
