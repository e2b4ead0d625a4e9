"""`pl.debug_print`, as signals to the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from xpujax.lowering.ir.graph import Type
from xpujax.pallas.unit import Held, Unit
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import ZERO, Expr, arg, minimum
from xpujax.runtime.ir.isa import Buffer, Tile
from xpujax.runtime.ir.program import Site
from xpujax.runtime.native import abi


def write_print(unit: Unit, text: Callable[..., str], values: Sequence[Held], types: Sequence[Type]) -> None:
    """The scalars go first, and then each array in whole signals of its own."""
    scalars = [x for x in values if isinstance(x, Expr)]
    firsts = range(0, max(len(scalars), 1), abi.SIGNAL_VALUES)
    starts, scalars_seen, end = [], 0, len(firsts) * abi.SIGNAL_VALUES
    for value in values:
        starts.append(end if isinstance(value, Buffer) else scalars_seen)
        if isinstance(value, Buffer):
            end += -(-value.size // abi.SIGNAL_VALUES) * abi.SIGNAL_VALUES
        else:
            scalars_seen += 1

    def render(_unit: int, _core: int, sent: Sequence[int]) -> str:
        words = np.array(sent, np.int64)
        arrays = (
            words[start : start + math.prod(shape)]
            .astype(f"u{dtype.itemsize}")
            .view(dtype.numpy)
            .reshape(shape)
            for start, (dtype, shape) in zip(starts, types, strict=True)
        )
        return text(*(array[()] for array in arrays))

    unit.sites.append(Site(render))
    for first in firsts:
        site = abi.CONTINUED if first else len(unit.sites) - 1
        unit.emit(isa.Signal(site, tuple(scalars[first : first + abi.SIGNAL_VALUES])))
    for array in values:
        if isinstance(array, Buffer) and array.size:
            last = (array.size - 1) // abi.SIGNAL_VALUES
            part = unit.register("part", INDEX, 0, last) if last else ZERO
            places = [
                minimum(part * abi.SIGNAL_VALUES + k, array.size - 1)
                for k in range(min(abi.SIGNAL_VALUES, array.size))
            ]
            sent = tuple(arg(k, array.dtype) for k in range(len(places)))
            with unit.loop(part):
                unit.emit(isa.Signal(abi.CONTINUED, sent, inputs=tuple(Tile(array, x) for x in places)))
