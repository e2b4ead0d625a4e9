"""Translates a kernel into a function that runs one cluster, or one matrix unit.

Without barriers, a core is an iteration of a loop, and all cores reuse one local memory. With them,
each core is a state machine with memory of its own, which runs to its next barrier in each round.
A matrix unit with messages is such a machine too. Each call runs it up to its next request to the host.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xpujax.runtime.errors import VerifyError, unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import Expr
from xpujax.runtime.ir.isa import Buffer, Space
from xpujax.runtime.ir.program import aligned
from xpujax.runtime.native import abi, tiles
from xpujax.runtime.native.abi import Run
from xpujax.runtime.native.host import REGISTER_BYTES, Host
from xpujax.runtime.native.ir import Function, Value, i64, memory_type, register_type
from xpujax.runtime.native.mma import mma
from xpujax.runtime.native.nest import Nest, scalars, unless_empty
from xpujax.runtime.native.prefetch import prefetch
from xpujax.runtime.native.rewrites import rewritten_body
from xpujax.runtime.native.work import Work, is_one_loop, work_of
from xpujax.runtime.sanitize.bounds import guarded

ENTRY = "kernel"
_POLL_EVERY = 1 << 20  # scalar operations, roughly
_ABANDONED = -1  # in place of a barrier's number: the core was stopped, since a fault is held


class Translation(NamedTuple):
    function: Function
    scratch_bytes: int  # what each host thread needs
    work: Work


def translate(kernel: isa.Kernel, host: Host) -> Translation:
    return _Translator(guarded(kernel), rewritten_body(kernel, host), host).run()


def local_offsets(kernel: isa.Kernel) -> tuple[dict[str, int], int]:
    """Where a unit with messages keeps each buffer in its memory, and where they end.

    The first word is the number of the request that it has stopped at, or 0.
    """
    own = [buffer for buffer in kernel.buffers if not buffer.reuses]
    *starts, end = itertools.accumulate((aligned(buffer.nbytes) for buffer in own), initial=aligned(8))
    return {buffer.name: start for buffer, start in zip(own, starts, strict=True)}, end


def _stops(step: isa.Instruction) -> bool:
    return isinstance(step, isa.Barrier) or (isinstance(step, isa.Signal) and step.suspends)


class _Translator:
    def __init__(self, kernel: isa.Kernel, body: isa.Block, host: Host) -> None:
        self.host, self.body = host, body
        self.kernel = dataclasses.replace(kernel, cores=1) if is_one_loop(self.body) else kernel
        self.f = Function(ENTRY, run="ptr", operands="ptr", cluster="i64", scratch="ptr")
        self.state, self.operands, self.cluster, self.scratch = self.f.params.values()
        self.steps = list(isa.walk(self.body))
        self.stops = [self.f.new_label() for step in self.steps if _stops(step)]  # barriers, or requests
        self.stops_written = 0
        self.reached = self.f.slot("i64")  # the stop at which the core's turn ended
        self.holds = (
            kernel.in_order
            and not kernel.peers
            and any(isinstance(x, isa.Signal) and x.held for x in self.steps)
        )
        self.exit, self.suspend = self.f.new_label(), self.f.new_label()
        self.addresses: dict[str, Value] = {}
        self.slots: dict[str, Value] = {}
        self.scratch_bytes = 0
        self.core = i64(0)
        self.frame = self.scratch  # a state machine's registers
        self.countdown = self.f.slot("i64", initial=i64(_POLL_EVERY))

    def run(self) -> Translation:
        f = self.f
        bases = f.item(self.state, Run.BASES, "ptr")
        for position, param in enumerate(self.kernel.params):
            base = f.item(bases, f.item(self.operands, 2 * position), "ptr")
            self.addresses[param.name] = f.offset(base, "i8", f.item(self.operands, 2 * position + 1))
        self._lay_out(Space.SHARED)
        if self.kernel.peers:
            self._run_to_next_request()
        elif self.stops:
            self._run_in_rounds()
        else:
            self._lay_out(Space.LOCAL)
            with f.loop(i64(self.kernel.cores)) as self.core:
                self.block(self.body)
                f.jump(self.suspend, self.suspend)
        f.jump(self.exit, self.exit)
        if self.holds:
            with f.when(self._is_held()), f.when(f.compare("eq", self.cluster, self.kernel.clusters - 1)):
                self._claim_stop()
        workers = self.kernel.clusters * self.kernel.cores
        return Translation(f, self.scratch_bytes, work_of(self.body, workers))

    # Memory

    def workspace(self, nbytes: int) -> Value:
        self.scratch_bytes += aligned(nbytes)
        return self.f.offset(self.scratch, "i8", self.scratch_bytes - aligned(nbytes))

    def _lay_out(self, space: Space) -> None:
        touched = {tile.buffer for step in self.steps for tile in step.tiles}
        needed = {buffer.storage for buffer in touched}
        for buffer in self.kernel.buffers:
            if buffer.space is space and buffer.name in needed:
                # LLVM may assume that a slot is written before it is read, which `guarded` ensures.
                if space is Space.LOCAL and 0 < buffer.nbytes <= REGISTER_BYTES:
                    self.addresses[buffer.name] = self.f.array(memory_type(buffer.dtype), buffer.size)
                else:
                    self.addresses[buffer.name] = self.workspace(buffer.nbytes)

    def address(self, buffer: Buffer) -> Value:
        return self.addresses[buffer.storage]

    def _slot(self, name: str, element: str = "i64") -> Value:
        if not self.stops:
            key = f"{name}.{element}"  # kernels that were merged may give one name to two types
            return self.slots.get(key) or self.slots.setdefault(key, self.f.slot(element))
        word = self.slots.setdefault(name, i64(len(self.slots)))
        return self.f.offset(self.frame, "i64", word)

    def _get(self, name: str, element: str = "i64") -> Value:
        return self.f.load(self._slot(name, element), element)

    def _set(self, name: str, value: Value) -> None:
        self.f.store(value, self._slot(name, value.element))

    def register(self, variable: Expr) -> Value:
        name = variable.name
        if name in ("core", "cluster"):
            return self.core if name == "core" else self.cluster
        if name == "chip":
            return self.f.item(self.state, Run.CHIP)
        return self._get(name, register_type(variable.dtype))

    # Control flow

    def _frame_bytes(self) -> int:
        return aligned(8 * sum(3 + len(getattr(step, "counters", ())) for step in self.steps))

    def _resume(self, stop: Value) -> None:
        """Runs from that stop, or for 0 from the start, up to the next, whose number is left in `reached`."""
        f, start = self.f, self.f.new_label()
        cases = " ".join(f"i64 {n + 1}, label %{label}" for n, label in enumerate(self.stops))
        f.do(f"switch {stop}, label %{start} [{cases}]")
        f.place(start)
        self.block(self.body)
        f.store(i64(0), self.reached)
        f.jump(self.suspend, self.suspend)

    def _run_to_next_request(self) -> None:
        f = self.f
        offsets, self.scratch_bytes = local_offsets(self.kernel)
        self.addresses |= {name: f.offset(self.scratch, "i8", offset) for name, offset in offsets.items()}
        self.frame, self.cluster = self.workspace(self._frame_bytes()), f.item(self.state, Run.UNIT)
        self._resume(f.load(self.scratch, "i64"))
        f.store(f.load(self.reached, "i64"), self.scratch)

    def _run_in_rounds(self) -> None:
        f, cores, frame_bytes = self.f, i64(self.kernel.cores), self._frame_bytes()
        local = [b for b in self.kernel.buffers if b.space is Space.LOCAL and not b.reuses]
        core_bytes = frame_bytes + sum(aligned(buffer.nbytes) for buffer in local)
        memories = self.workspace(core_bytes * self.kernel.cores)
        waiting_at, first_reached = f.slot("i64", initial=i64(0)), f.slot("i64")
        round_ = f.new_label()
        f.jump(round_, round_)
        with f.loop(cores) as self.core:
            self.frame = f.offset(memories, "i8", f.mul(self.core, core_bytes))
            offset = frame_bytes
            for buffer in local:
                self.addresses[buffer.name] = f.offset(self.frame, "i8", offset)
                offset += aligned(buffer.nbytes)
            self._resume(f.load(waiting_at, "i64"))
            mine = f.load(self.reached, "i64")
            with f.when(f.compare("eq", self.core, 0)):
                f.store(mine, first_reached)
            first = f.load(first_reached, "i64")
            both_ran = f.compare("ne", f.intrinsic("smin", mine, first), _ABANDONED)
            with f.when(f.binary("and", both_ran, f.compare("ne", mine, first))):
                self._stop(abi.DIVERGENT_BARRIER, [first, mine])
        if self.holds:
            with f.when(self._is_held()):
                f.jump(self.exit)
        f.store(first := f.load(first_reached, "i64"), waiting_at)
        f.leave_unless(f.compare("eq", first, 0), round_)

    def _end_turn(self) -> None:
        self.stops_written += 1
        self.f.store(i64(self.stops_written), self.reached)
        self.f.jump(self.suspend, self.stops[self.stops_written - 1])

    def _poll(self, work: int) -> None:
        f = self.f
        left = f.add(f.load(self.countdown, "i64"), -work)
        f.store(left, self.countdown)
        with f.when(f.expect(f.compare("sle", left, 0), False)):
            f.store(i64(_POLL_EVERY), self.countdown)
            stop = f.let(f"call i64 {f.item(self.state, Run.POLL, 'ptr').text}({self.state})", "i64")
            f.leave_unless(f.compare("eq", stop, 0), self.exit)
            self._abandon_if_held()

    @contextlib.contextmanager
    def _repeat(
        self, condition: Callable[[], Value], body: isa.Block, most_trips: float, counter: Expr | None = None
    ) -> Iterator[None]:
        """A loop polls the host for Ctrl-C unless it is sure to be short."""
        head, after = self.f.new_label(), self.f.new_label()
        self.f.jump(head, head)
        self.f.leave_unless(condition(), after)
        yield
        self.block(body, counter)
        work = min(work_of(body, 1).total + 1, _POLL_EVERY)
        if most_trips * work > _POLL_EVERY or any(step.blocks for step in body):
            self._poll(work)
        self.f.jump(head, after)

    @contextlib.contextmanager
    def _count(
        self, start: Value, stop: Value, step: int, body: isa.Block, most_trips: int, counter: Expr | None
    ) -> Iterator[Value]:
        """Gives each position, for the caller to set the counters by before `body` runs."""
        f, name = self.f, self.f.new_label()
        following, limit = f"next.{name}", f"stop.{name}"
        self._set(following, start)
        self._set(limit, stop)
        with self._repeat(
            lambda: f.compare("slt", self._get(following), self._get(limit)), body, most_trips, counter
        ):
            position = self._get(following)
            self._set(
                following, f.add(position, 1) if step == 1 else f.intrinsic("sadd.sat", position, i64(step))
            )
            yield f.opaque(position)

    def _spread(self, step: isa.Spread) -> None:
        f = self.f
        count, workers = math.prod(c.hi + 1 for c in step.counters), self.kernel.clusters * self.kernel.cores
        worker = f.add(f.mul(self.cluster, self.kernel.cores), self.core)
        if count == workers:
            self._set_digits(step.counters, worker)
            self.block(step.body)
            return
        start, stop = (f.binary("udiv", f.mul(f.add(worker, k), count), workers) for k in (0, 1))
        fastest = next(reversed(step.counters), None)
        with self._count(start, stop, 1, step.body, -(-count // workers), fastest) as number:
            self._set_digits(step.counters, number)

    def _set_digits(self, counters: Sequence[Expr], number: Value) -> None:
        for counter in reversed(counters[1:]):
            self._set(counter.name, self.f.binary("urem", number, counter.hi + 1))
            number = self.f.binary("udiv", number, counter.hi + 1)
        if counters:
            self._set(counters[0].name, number)

    # Signals

    def _record(self, entry: Value, site: int, values: Sequence[Value]) -> None:
        f = self.f
        record = f.offset(f.item(self.state, Run.LOG, "ptr"), "i64", f.mul(entry, abi.SIGNAL_WORDS))
        for position, word in enumerate([i64(site), self.cluster, self.core, *values][: abi.SIGNAL_WORDS]):
            f.store(word, f.offset(record, "i64", position))

    def _claim_stop(self) -> Value:
        """Stops the run. True for the first thread to do so."""
        f = self.f
        claim = (
            f"cmpxchg {f.offset(self.state, 'i64', Run.STOP)}, i64 0, i64 {abi.Stop.FAULT} seq_cst seq_cst"
        )
        return f.let(f"extractvalue {f.let(claim, '{i64, i1}')}, 1", "i1")

    def _stop(self, site: int, values: Sequence[Value]) -> None:
        with self.f.when(self._claim_stop()):
            self._record(i64(0), site, values)
        self.f.jump(self.exit)

    def _is_held(self) -> Value:
        return self.f.compare("ne", self.f.item(self.state, Run.HELD), 0)

    def _abandon_if_held(self) -> None:
        """Once a fault is pending, later ones may only be its effects, so the core stops."""
        if self.holds:
            with self.f.when(self._is_held()):
                self.f.store(i64(_ABANDONED), self.reached)
                self.f.jump(self.suspend)

    def _send(self, step: isa.Signal, values: Sequence[Value]) -> None:
        f = self.f
        if not step.fatal:
            before = f.let(f"atomicrmw add {f.offset(self.state, 'i64', Run.LOGGED)}, i64 1 seq_cst", "i64")
            with f.when(f.compare("slt", before, abi.LOG_CAPACITY)):
                self._record(f.add(before, 1), step.site, values)
        elif step.held and self.holds:
            with f.when(f.compare("slt", f.item(self.state, Run.HELD), step.held)):
                f.store(i64(step.held), f.offset(self.state, "i64", Run.HELD))
                self._record(i64(0), step.site, values)
        else:
            self._abandon_if_held()
            self._stop(step.site, values)

    def _signal(self, step: isa.Signal) -> None:
        """Searches in vectors, and only on a hit goes back over the tile, one element at a time."""
        f, hit, done = self.f, None, self.f.new_label()
        if any(extent.hi > 1 for extent in step.shape):
            nest = Nest(self, step.shape, step.inputs)
            found = f.slot("i1", initial=Value("false", "i1"))
            with nest.loops(nest.dimensions):
                lanes = nest.evaluate([step.condition], step.inputs)[0]
                lanes = f.binary("and", lanes, nest.edge.mask) if nest.edge else lanes
                if lanes.width > 1:
                    lanes = f.compare("ne", f.let(f"bitcast {lanes} to i{lanes.width}", f"i{lanes.width}"), 0)
                f.store(f.binary("or", f.load(found, "i1"), lanes), found)
            hit = f.load(found, "i1")
        with f.when(hit):
            nest = Nest(self, step.shape, step.inputs, width=1)
            with nest.loops(nest.dimensions), f.when(nest.evaluate([step.condition], step.inputs)[0]):
                values = zip(nest.evaluate(step.values, step.inputs), step.values, strict=True)
                self._send(step, [self._as_word(*pair) for pair in values])
                f.jump(done)
        f.jump(done, done)

    def _as_word(self, value: Value, expr: Expr) -> Value:
        """An integer's value or a float's bits."""
        bits = self.f.cast("bitcast", value, f"i{expr.dtype.bits}")
        return self.f.cast("sext" if expr.dtype.kind == "int" else "zext", bits, "i64")

    # Instructions

    def block(self, block: isa.Block, counter: Expr | None = None) -> None:
        """`counter` is that of the loop whose body this is."""
        for step in block:
            if any(extent.hi < 1 for extent in step.extents):
                continue
            if counter is not None:
                prefetch(self, step, counter)
            with unless_empty(self, step.extents):
                self._instruction(step)

    def _instruction(self, step: isa.Instruction) -> None:
        f = self.f
        match step:
            case isa.Dma():
                tiles.dma(self, step)
            case isa.Map():
                tiles.map_(self, step)
            case isa.Reduce():
                tiles.fold(self, step)
            case isa.Mma():
                mma(self, step)
            case isa.Load():
                self._set(step.register.name, Nest(self, (), [step.source]).load(step.source))
            case isa.Store():
                Nest(self, (), [step.target]).store(step.target, scalars(self, [step.value])[0])
            case isa.Assign():
                self._set(step.register.name, scalars(self, [step.value])[0])
            case isa.Signal(suspends=True):
                self._record(i64(0), step.site, scalars(self, step.values))
                self._end_turn()
            case isa.Send() | isa.Notify() | isa.Await():
                raise VerifyError("a message was not turned into a request")
            case isa.Signal():
                self._signal(step)
            case isa.Barrier():
                self._end_turn()
            case isa.Spread():
                self._spread(step)
            case isa.For():
                start, stop = scalars(self, [step.start, step.stop])
                most_trips = (step.stop.hi - step.start.lo) // step.step + 1
                with self._count(start, stop, step.step, step.body, most_trips, step.counter) as position:
                    self._set(step.counter.name, position)
            case isa.While():
                with self._repeat(lambda: scalars(self, [step.condition])[0], step.body, math.inf):
                    pass
            case isa.If():
                condition = scalars(self, [step.condition])[0]
                f.branch(condition, lambda: self.block(step.body), lambda: self.block(step.otherwise))
            case isa.Fence():
                pass  # the host's copies are complete at once
            case isa.Discard():
                pass
            case _:
                raise unknown(step)
