"""The kernel that is being built for a matrix unit: its refs, its temporaries and its checks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from xpujax.lowering.emit.builder import KernelBuilder
from xpujax.lowering.ir.effects import RefMemory
from xpujax.pallas.scalars import without_wrapping
from xpujax.runtime.errors import SanitizerError
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX, DType
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, Expr, arg, const, terms
from xpujax.runtime.ir.isa import Buffer, Extents, Space, Tile
from xpujax.runtime.ir.program import Site
from xpujax.runtime.ir.source import Source
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.sanitize.reports import quoted

Held: TypeAlias = Expr | Buffer  # a value of one element is a scalar, and any other a dense temporary
_UNBOUNDED = 1 << 30  # a bound this large comes from a type, not from the program


class Unit(KernelBuilder):
    def __init__(self, name: str, source: Source, chip: Chip, partitions: int, count: int) -> None:
        super().__init__(source)
        self.name, self.chip = name, chip
        self.chip_id, self.id = isa.chip_id(partitions), isa.cluster_id(count)
        self.homes: dict[RefMemory, Buffer] = {}
        self.temporaries: set[Buffer] = set()
        self._names: set[str] = set()
        self._definitions: dict[Expr, Expr] = {}
        self._room: dict[Expr, int] = {}  # for a counter, the trips that keep what it indexes in range

    @contextlib.contextmanager
    def at(self, source: Source) -> Iterator[None]:
        outer, self.line = self.line, source
        yield
        self.line = outer

    def named(self, name: str, space: Space, dtype: DType, size: int, copies: int = 1) -> Buffer:
        numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(candidate for candidate in numbered if candidate not in self._names)
        self._names.add(name)
        buffer = Buffer(name, space, dtype, size, origin=self.origin(), copies=copies)
        self.buffers += [buffer] * (space is Space.LOCAL)
        return buffer

    def home(self, memory: RefMemory) -> Buffer:
        if memory not in self.homes:
            with self.at(memory.source):
                self.homes[memory] = self.named(memory.name, Space.LOCAL, memory.dtype, memory.size)
        return self.homes[memory]

    def temporary(self, dtype: DType, size: int) -> Buffer:
        buffer = self.declare("value", Space.LOCAL, dtype, size)
        self.temporaries.add(buffer)
        return buffer

    def load(self, source: Tile) -> Expr:
        register = self.register("s", source.buffer.dtype)
        self.emit(isa.Load(register, source))
        return register

    def assign(self, value: Expr) -> Expr:
        register = self.register("s", value.dtype)
        self.emit(isa.Assign(register, value))
        if value.dtype.is_integer:
            self._definitions[register] = without_wrapping(value, self._definitions)
        return register

    def copy(self, shape: Extents, target: Tile, source: Tile) -> None:
        self.emit(isa.Map(shape, (source,), (target,), (arg(0, source.buffer.dtype),)))

    def set(self, variable: Held, value: Held | None) -> None:
        """Gives a register or a buffer the value, or zeros for None."""
        value = const(0, variable.dtype) if value is None else value
        if isinstance(variable, Expr):
            self.emit(isa.Assign(variable, self.load(Tile(value)) if isinstance(value, Buffer) else value))
        elif isinstance(value, Buffer):
            self.copy((const(variable.size),), flat(variable), flat(value))
        else:
            self.emit(isa.Map((const(variable.size),), (), (flat(variable),), (value,)))

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.nested() as body:
            yield
        if condition is TRUE:
            self.block += body
        elif body and condition is not FALSE:
            self.emit(isa.If(condition, tuple(body)))

    @contextlib.contextmanager
    def loop(self, counter: Expr, stop: Expr | None = None) -> Iterator[None]:
        """A constant counter is its own one trip."""
        stop = const(counter.hi + 1) if stop is None else stop
        if counter.is_const:
            with self.when(stop > 0):
                yield
            return
        with self.nested() as body:
            yield
        if counter in self._room and self._room[counter] < stop.hi and counter.hi >= _UNBOUNDED:
            most, trips = self._room[counter], self.register("trips", INDEX, stop.lo, stop.hi)
            why = f"a loop's length depends on data; the {most:,} trips that its indices allow are counted"
            self.emit(isa.Assign(trips, stop, (const(most), why)))
            stop = trips
        self.emit(isa.For(counter, ZERO, stop, tuple(body)))

    def stays_below(self, index: Expr, limit: int) -> None:
        """Notes a range that is checked, which tells an estimate how long a loop over data can be."""
        index = without_wrapping(index, self._definitions)
        for counter, step in terms(index)[0].items():
            rest = index - counter * step
            if step > 0 and rest.lo > -_UNBOUNDED and rest.hi < limit:
                most = (limit - 1 - rest.hi) // step + 1
                self._room[counter] = min(self._room.get(counter, most), most)

    def fail_if(
        self,
        condition: Expr,
        explain: Callable[..., str],
        values: Sequence[Expr] = (),
        over: Sequence[Buffer] = (),
        needs_sanitizers: bool = False,
    ) -> None:
        """`over` are searched, element by element."""
        if condition is FALSE:
            return
        name, line = self.name, self.line

        def render(unit: int, _: int, sent: Sequence[int]) -> str:
            problem, _break, details = explain(*sent[: len(values)]).partition("\n")
            place = quoted("found", line, f" on matrix unit {unit}")
            return "\n".join(filter(None, [f"kernel {name}: {problem}", details, place]))

        self.sites.append(Site(render, SanitizerError))
        shape = (const(over[0].size),) if over else ()
        signal = isa.Signal(
            len(self.sites) - 1, tuple(values), condition, True, shape, tuple(map(flat, over))
        )
        self.emit(dataclasses.replace(signal, needs_sanitizers=needs_sanitizers))


def flat(buffer: Buffer) -> Tile:
    return Tile(buffer, ZERO, (int(buffer.size > 1),))
