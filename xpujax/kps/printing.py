"""Printing from a kernel."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpujax.kps.refs import Ref
from xpujax.kps.scalars import Scalar, Variable
from xpujax.kps.tracing import current, mistake
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import DType, Shape
from xpujax.runtime.ir.expr import Expr, arg
from xpujax.runtime.ir.isa import Space, Tile
from xpujax.runtime.ir.program import Site
from xpujax.runtime.native import abi
from xpujax.runtime.sanitize.reports import worker

_MOST_VALUES = 1024
# What Python makes of a scalar, a variable or a view, which have no value while the kernel is traced.
_PLACEHOLDER = re.compile(
    r"<run-time \w+>|<a kps\.variable|\b(local|shared|global) (bool|u?int\d+|b?float\d\w*)\[[\d, ]*\]"
)


def _elements(ref: Ref) -> list[Tile]:
    if ref.buffer.space is Space.GLOBAL:
        raise mistake(f"a core cannot read {ref}; copy it to local memory first")
    places = itertools.product(*map(range, ref.shape))
    return [ref.select((), (), dict(enumerate(at))).tile(()) for at in places]


def _decoded(words: Sequence[int], dtype: DType, shape: Shape) -> Any:
    bits = np.array(words, np.int64)
    values = (
        bits.astype(f"u{dtype.itemsize}").view(dtype.numpy) if dtype.is_float else bits.astype(dtype.numpy)
    )
    if dtype.is_narrow_float:
        values = values.astype(np.float32)
    if shape:
        return values.reshape(shape)
    return float(str(values[0])) if dtype.is_float else values[0].item()  # the shortest digits for its type


def print_(text: str, *values: Any) -> None:
    """Prints `text.format(*values)` on each core that gets here. A value may be a scalar or a view."""
    trace, words = current(), list[Expr | Tile]()
    values = tuple(x.value if isinstance(x, Variable) else x for x in values)
    if sum(x.size if isinstance(x, Ref) else 1 for x in values) > _MOST_VALUES:
        raise mistake(f"one line can print at most {_MOST_VALUES:,} values; take a slice")
    layout: dict[int, tuple[int, DType, Shape]] = {}  # by position: the first word, and the type
    for position, value in enumerate(values):
        if isinstance(value, Ref):
            layout[position] = len(words), value.buffer.dtype, value.shape
            words += _elements(value)
        elif isinstance(value, Scalar):
            layout[position] = len(words), value.expr.dtype, ()
            words.append(value.expr)
    fixed = [None if position in layout else value for position, value in enumerate(values)]
    engine = trace.engine

    def render(cluster: int, core: int, sent: Sequence[int]) -> str:
        shown = list(fixed)
        for position, (start, dtype, shape) in layout.items():
            shown[position] = _decoded(sent[start : start + math.prod(shape)], dtype, shape)
        return f"[{worker(engine, cluster, core)}] {text.format(*shown)}"

    try:
        sample = render(0, 0, [0] * len(words))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise mistake(f"kps.print takes a format string and its values; {text!r} gives: {error}") from None
    if found := _PLACEHOLDER.search(sample):
        raise mistake(
            f"Python has formatted {found[0]} before it has a value, as an f-string or a list does; "
            'pass each value by itself: kps.print("{} {:.2f}", a, b)'
        )
    if values and not any(field is not None for _, field, _, _ in string.Formatter().parse(text)):
        raise mistake(f"{text!r} has no {{}} to print its values in")
    trace.sites.append(Site(render))
    for start in range(0, max(len(words), 1), abi.SIGNAL_VALUES):
        part = words[start : start + abi.SIGNAL_VALUES]
        inputs = tuple(x for x in part if isinstance(x, Tile))
        sent = tuple(arg(inputs.index(x), x.buffer.dtype) if isinstance(x, Tile) else x for x in part)
        trace.emit(isa.Signal(abi.CONTINUED if start else len(trace.sites) - 1, sent, inputs=inputs))
