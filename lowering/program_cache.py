"""Keeps whole compiled programs on disk, so that a new process runs no pass on a module that it has met.

The key is a digest of all that the passes see: the imported graph with its source lines, the options and the
compiler's own source. A user's pass over the module has run by then. What runs Python code of this process
later has no such key, and is not kept: rewrites, hand-written kernels and host steps.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import pickle
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import ml_dtypes
import numpy as np

from xpujax.lowering.importer import Module
from xpujax.lowering.importer.mlir_ops import Standalone
from xpujax.lowering.pipeline import enabled_user_passes
from xpujax.lowering.user_passes import Rewrite
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.expr import Expr, node, postorder
from xpujax.runtime.ir.program import HostStep, Program, walk
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.native import cache
from xpujax.runtime.options import Options, current_options

# Our own custom calls name Python rules, or values that `compare` follows; `compute_on` gets a warning.
_NEED_THE_PASSES = (b"@xpujax.", b"_xla_compute_type")


def key_of(module: Module, options: Options) -> str | None:
    """None if the passes have to run."""
    has_rewrites = any(isinstance(each.action, Rewrite) for each in enabled_user_passes(options))
    if has_rewrites or options.black_list or options.verify or options.dump_to or not cache.is_on():
        return None
    # Only the dry runs of hand-written kernels read what a function closes over.
    seen = _Writer().bytes_of(dataclasses.replace(module, closures={}))
    if any(mark in seen for mark in _NEED_THE_PASSES):
        return None
    versions = [cache.version(), cache.version_of(Path(__file__).parent)]
    versions += [library.__version__ for library in (jax, ml_dtypes, np)]
    settings = [
        sorted(x) if isinstance(x, frozenset) else x for name, x in options.compiled if name != "passes"
    ]
    settings.append(current_options().assume_trips)  # choices that weigh whole programs count their loops
    return f"program {versions} {settings!a} {hashlib.sha256(seen).hexdigest()}"


def save(key: str, program: Program) -> None:
    if not any(isinstance(step, HostStep) for step in walk(program.steps)):
        writer = _Writer()
        body = writer.bytes_of(program)
        cache.save(key, pickle.dumps((writer.expressions, body)))


def load(key: str, chip: Chip) -> Program | None:
    if (entry := cache.load(key)) is None:
        return None
    expressions, body = pickle.loads(entry)
    program = _Reader(expressions, body, chip).load()
    assert isinstance(program, Program)
    return program


def _shared(number: int) -> Any:
    """Stands, in a pickle, for the object of that number in `_Reader`'s table."""
    raise pickle.UnpicklingError("a program has to be read with its table of expressions")


def _compact(array: Array) -> Any:
    """A constant that repeats one element is a broadcast, and has to stay one."""
    distinct = array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]
    return array.__reduce__() if distinct.size == array.size else (np.broadcast_to, (distinct, array.shape))


class _Writer:
    """Lists expressions apart, arguments first: they have to be interned again, and nest too deeply."""

    def __init__(self) -> None:
        self.expressions: list[tuple[Any, ...]] = []
        self._numbers: dict[Expr, int] = {}  # from 1, since 0 is the chip

    def bytes_of(self, root: object) -> bytes:
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {
            Expr: self._numbered,
            Chip: lambda _: (_shared, (0,)),
            Standalone: lambda _: (tuple, ()),  # only a host step calls it
            MappingProxyType: lambda mapping: (dict, (dict(mapping),)),
            np.ndarray: _compact,
        }
        pickler.dump(root)
        return file.getvalue()

    def _numbered(self, root: Expr) -> Any:
        numbers = self._numbers
        for x in postorder([root], numbers):
            if x not in numbers:
                self.expressions.append((x.op, x.dtype, [numbers[arg] for arg in x.args], x.attr, x.origin))
                numbers[x] = len(self.expressions)
        return _shared, (numbers[root],)


class _Reader(pickle.Unpickler):
    def __init__(self, expressions: list[tuple[Any, ...]], body: bytes, chip: Chip) -> None:
        super().__init__(io.BytesIO(body))
        self._table: list[Any] = [chip]
        for op, dtype, args, attr, origin in expressions:
            self._table.append(node(op, dtype, tuple([self._table[k] for k in args]), attr, origin))

    def find_class(self, module: str, name: str) -> Any:
        is_shared = (module, name) == (__name__, _shared.__name__)
        return self._table.__getitem__ if is_shared else super().find_class(module, name)
