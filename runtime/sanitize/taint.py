"""Follows uninitialised values through a kernel, and reports one only where it would matter.

An element's shadow is negative until it is written. From then on it is 0 if the value is sound, and
otherwise names the read of unwritten memory that the value came from, with its core and element.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from xpujax.runtime.errors import unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import BOOL, I32, I64
from xpujax.runtime.ir.expr import FALSE, ZERO, Expr, arg, const, lane, maximum, postorder, select, var
from xpujax.runtime.ir.isa import Buffer, Instruction, Kernel, Space, Tile
from xpujax.runtime.ir.walk import find
from xpujax.runtime.sanitize.accesses import Access, Checks, Inputs, accesses, all_accesses, controls, fill
from xpujax.runtime.sanitize.coverage import overlays
from xpujax.runtime.sanitize.reports import Scene

RANK = 1  # a race outranks this: it is the usual reason that shared data is not there yet
_LANES = 16


def _reached(kernel: Kernel, seeds: Iterable[Buffer]) -> set[Buffer | Expr]:
    """The buffers and registers that a value from one of `seeds` can get to."""
    flows: dict[Buffer | Expr, list[Buffer | Expr]] = {}
    for step in isa.walk(kernel.body):
        targets: list[Buffer | Expr] = [t.buffer for t in step.writes if t.buffer.space is not Space.GLOBAL]
        targets += [step.register] if isinstance(step, isa.Assign | isa.Load) else []
        for tile in step.reads:
            flows.setdefault(tile.buffer, []).extend(targets)
        for register in find(step.computed, "var"):
            flows.setdefault(register, []).extend(targets)
    reached: set[Buffer | Expr] = set()
    waiting: list[Buffer | Expr] = list(seeds)
    while waiting:
        if (place := waiting.pop()) not in reached:
            reached.add(place)
            waiting += flows.get(place, ())
    return reached


def decides_anything(kernel: Kernel, buffers: Iterable[Buffer]) -> bool:
    """Whether the kernel's path, or the elements that it touches, can depend on what these hold."""
    from_data, steps = _reached(kernel, buffers), list(isa.walk(kernel.body))
    deciding = find((x for step in steps for x in controls(step)), "var")
    indices = [tile.index.buffer for step in steps for tile in step.tiles if tile.index]
    return not from_data.isdisjoint([*deciding, *indices])


class Taint:
    """`unwritten` are the buffers that may be read too early; `is_blank` tests an element of a global one."""

    def __init__(
        self,
        kernel: Kernel,
        checks: Checks,
        unwritten: Collection[Buffer],
        is_blank: Callable[[Access, Inputs], Expr],
        for_any_data: bool,
    ) -> None:
        # The registers that may hold data, if data must not decide what is passed on.
        self.data = isa.registers(kernel.body) if for_any_data else None
        self.checks, self.unwritten, self.is_blank = checks, unwritten, is_blank
        self.overlays, self.read = overlays(kernel), kernel.read
        suspects = (x for x in all_accesses(kernel.body) if not x.writes and x.buffer in unwritten)
        self.reads: list[Access] = list(dict.fromkeys(suspects))
        # Each of these reads has a code for each core and element. Codes count down, so that the
        # worst of several taints is the one that was read first.
        self.starts = [0]
        for read in self.reads:
            self.starts.append(self.starts[-1] + kernel.cores * read.buffer.size)
        self.first_code = {
            x: self.starts[-1] - start - isa.core_id(kernel.cores) * x.buffer.size
            for x, start in zip(self.reads, self.starts, strict=False)
        }
        self.dtype = I32 if self.starts[-1] < I32.limits[1] else I64
        self.sound = const(0, self.dtype)
        reached = _reached(kernel, unwritten)
        self.shadows = {
            buffer: Buffer(f"{buffer.name}.taint", buffer.space, self.dtype, buffer.size)
            for buffer in kernel.buffers
            if buffer in reached
        }
        ordered = sorted((x for x in reached if isinstance(x, Expr)), key=lambda x: x.name)
        self.registers = {x: var(f"{x.name}.taint", self.dtype) for x in ordered}
        # One core cannot forget shared memory while others still read it. So each counts its discards, and
        # an element is unwritten unless its writer's count was the same.
        discards = [x for x in isa.walk(kernel.body) if isinstance(x, isa.Discard)]
        discarded, self.reasons = [x.buffer for x in discards], {x.buffer: [x.why] for x in discards if x.why}
        self.ages = {
            x: (Buffer(f"{x.name}.age", x.space, I32, x.size), var(f"{x.name}.discards", I32))
            for x in discarded
            if x.space is Space.SHARED and x in unwritten
        }
        self.buffers = [*self.shadows.values(), *(ages for ages, _ in self.ages.values())]

    def prologue(self) -> list[Instruction]:
        resets = [isa.Assign(register, self.sound) for register in self.registers.values()]
        resets += [isa.Assign(count, const(0, I32)) for _, count in self.ages.values()]
        return [*resets, *(self._forget(buffer) for buffer in self.shadows if buffer in self.unwritten)]

    def _forget(self, buffer: Buffer) -> Instruction:
        return fill(self.shadows[buffer], (-1 - lane(0, buffer.size)).to(self.dtype))

    # The taint of values

    def _worst(self, taints: Iterable[Expr]) -> Expr:
        real = [x for x in dict.fromkeys(taints) if x is not self.sound]
        return functools.reduce(maximum, real) if real else self.sound

    def _of_read(self, read: Access, inputs: Inputs) -> Expr:
        code = self.first_code.get(read)
        if read.buffer in self.shadows:
            shadow = inputs(read.over(self.shadows[read.buffer]))
            if read.buffer in self.ages:
                ages, count = self.ages[read.buffer]
                blank = (-1 - read.position(inputs)).to(self.dtype)
                shadow = select(inputs(read.over(ages)).eq(count), shadow, blank)
            taint = shadow if code is None else select(shadow < 0, (code + 1).to(self.dtype) + shadow, shadow)
            return select(read.when, taint, 0)
        if code is None:
            return self.sound
        is_blank = self.is_blank(read, inputs) & read.happens(inputs)
        return select(is_blank, (code - read.position(inputs)).to(self.dtype), 0)

    def _of(self, roots: Sequence[Expr], arguments: Sequence[Expr] = ()) -> list[Expr]:
        """`arguments` has the taint of each `arg`. A value that is selected away passes nothing on."""
        taints: dict[Expr, Expr] = {}
        from_data: set[Expr] = set()
        for expr in postorder(roots):
            parts = [taints[x] for x in expr.args]
            if self.data is not None and (
                expr.op == "arg" or expr in self.data or from_data & set(expr.args)
            ):
                from_data.add(expr)
            if expr.op == "arg":
                taints[expr] = arguments[expr.position]
            elif expr.op == "var":
                taints[expr] = self.registers.get(expr, self.sound)
            elif expr.op == "select" and expr.args[0] not in from_data:
                taints[expr] = self._worst([parts[0], select(expr.args[0], parts[1], parts[2])])
            elif expr.dtype is BOOL and expr.op in ("and", "or"):
                left, right = (
                    FALSE if x in from_data else x.eq(expr.op == "or") & taint.eq(0)
                    for x, taint in zip(expr.args, parts, strict=True)
                )
                taints[expr] = select(left | right, self.sound, self._worst(parts))
            else:
                taints[expr] = self._worst(parts)
        return [taints[root] for root in roots]

    # Instructions

    def check_controls(self, step: Instruction) -> list[Instruction]:
        """Comes before the step's bounds are checked."""
        if not self.registers:
            return []
        taint = self._worst(self._of(controls(step)))
        use = "decides a branch or a loop" if step.blocks else "is used as an index or a length"
        return self._report(lambda _: use, step.origin, taint)

    def check_indices(self, step: Instruction) -> list[Instruction]:
        signals, indices = [], [tile.index for tile in step.tiles if tile.index]
        for read in accesses(step)[: len(indices)]:
            inputs = Inputs()
            taint = self._of_read(read, inputs)
            signals += self._report(lambda _: "is used as an index", step.origin, taint, read, inputs)
        return signals

    def follow(self, step: Instruction) -> list[Instruction]:
        """Does to the shadows what the step is about to do to the data."""
        own = accesses(step)
        reads, writes = [x for x in own if not x.writes], [x for x in own if x.writes]
        steps: list[Instruction] = []
        match step:
            case isa.Dma(keeps_gaps=True):
                steps = self._move_block(reads[-1], writes[0], step.pipelined is isa.Pipelined.OVERWRITE)
            case isa.Dma():
                inputs = Inputs()
                steps = self._store(writes, [self._of_read(reads[-1], inputs)], inputs)
            case isa.Send():
                inputs = Inputs()
                taint = self._of_read(reads[0], inputs)
                steps = self._report(
                    lambda _: "is sent to another core", step.origin, taint, reads[0], inputs
                )
            case isa.Await():
                steps = self._store(writes, [self.sound], Inputs())
            case isa.Map():
                inputs = Inputs(step.inputs)
                taints = self._of(step.values, [self._of_read(read, inputs) for read in reads])
                steps = self._store(writes, taints, inputs)
            case isa.Store():
                steps = self._store(writes, self._of([step.value]), Inputs())
            case isa.Assign() if step.register in self.registers:
                steps = [isa.Assign(self.registers[step.register], self._of([step.value])[0])]
            case isa.Load() if step.register in self.registers:
                steps = self._load(self.registers[step.register], reads[0])
            case isa.Reduce() if any(write.buffer in self.shadows for write in writes):
                steps = self._reduce(step, reads, writes)
            case isa.Mma() if step.total.buffer in self.shadows:
                steps = self._multiply(step, reads, writes[0])
            case isa.Discard() if step.buffer in self.ages:
                count = self.ages[step.buffer][1]
                steps = [isa.Assign(count, count + 1)]
            case isa.Discard() if step.buffer in self.unwritten:
                steps = [self._forget(step.buffer)]
            case isa.Assign() | isa.Load() | isa.Reduce() | isa.Mma() | isa.Discard() | isa.Notify():
                pass  # no unwritten value can get to what it sets
            case (
                isa.Signal() | isa.Fence() | isa.Barrier() | isa.For() | isa.Spread() | isa.While() | isa.If()
            ):
                pass
            case _:
                raise unknown(step)
        lost = dict.fromkeys(other for write in writes for other in self.overlays.get(write.buffer, ()))
        return steps + [self._forget(buffer) for buffer in lost if buffer in self.unwritten]

    def is_gap(self, read: Access, inputs: Inputs) -> Expr:
        """Whether the element that a transfer reads is unwritten."""
        if read not in self.first_code:
            return FALSE
        if read.buffer.space is Space.GLOBAL:
            return self.is_blank(read, inputs)
        return inputs(read.over(self.shadows[read.buffer])) < 0

    def _move_block(self, read: Access, write: Access, must_be_whole: bool) -> list[Instruction]:
        """A gap that goes out is a finding at once, unless the block can come back to have it filled."""
        inputs = Inputs()
        is_gap = self.is_gap(read, inputs)
        if write.buffer.space is not Space.GLOBAL:
            unwritten = (-1 - write.position(inputs)).to(self.dtype)
            return self._store([write], [select(is_gap, unwritten, 0)], inputs)

        def explain(scene: Scene, values: Sequence[int]) -> str:
            return scene.report(
                f"output {write.buffer.name}[{values[0]}] is never written",
                scene.event("its block is left without it, after the write", write.origin),
                scene.describe(write.buffer),
                *self.reasons.get(read.buffer, ()),
            )

        is_final = is_gap if must_be_whole or write.buffer not in self.read else FALSE
        steps = self.checks.signal(explain, is_final, [write.position(inputs)], write.shape, inputs, RANK)
        return steps + self._store([write], [select(is_gap, 0, self._of_read(read, inputs))], inputs)

    def _store(self, writes: Sequence[Access], taints: Sequence[Expr], inputs: Inputs) -> list[Instruction]:
        if writes and (write := writes[0]).buffer.space is Space.GLOBAL:
            taint = select(write.happens(inputs), taints[0], 0)
            use = f"is written to {write.buffer.name}"
            return self._report(lambda index: f"{use}[{index}]", write.origin, taint, write, inputs)
        kept = {
            x.over(self.shadows[x.buffer]): t
            for x, t in zip(writes, taints, strict=True)
            if x.buffer in self.shadows
        }
        kept |= {
            x.over(self.ages[x.buffer][0]): self.ages[x.buffer][1] for x in writes if x.buffer in self.ages
        }
        return [isa.Map(writes[0].shape, inputs.tiles, tuple(kept), tuple(kept.values()))] if kept else []

    def _temporary(self, size: int) -> Buffer:
        self.buffers.append(Buffer(f"taint.{len(self.buffers)}", Space.LOCAL, self.dtype, size))
        return self.buffers[-1]

    def _load(self, register: Expr, read: Access) -> list[Instruction]:
        inputs, cell = Inputs(), Tile(self._temporary(1))
        taint = self._of_read(read, inputs)
        return [isa.Map((), inputs.tiles, (cell,), (taint,)), isa.Load(register, cell)]

    def _fold(
        self, shape: isa.Extents, dimensions: Sequence[int], inputs: Inputs, taint: Expr
    ) -> tuple[isa.Reduce, Tile]:
        """The worst of `taint` along `dimensions`, and the tile that it is left in."""
        kept = [1 if d in dimensions else extent.hi for d, extent in enumerate(shape)]
        size = math.prod(kept)
        worst = Tile(self._temporary(size), ZERO, isa.dense_strides(kept))
        combine = maximum(arg(0, self.dtype), arg(1, self.dtype))
        last = max((d for d, extent in enumerate(shape) if extent.hi > 1), default=None)
        fields = shape, inputs.tiles, (worst,), (taint,), (combine,), (self.sound,), tuple(dimensions)
        return isa.Reduce(*fields, lanes=_LANES if last in dimensions else 1), worst

    def _reduce(
        self, step: isa.Reduce, reads: Sequence[Access], writes: Sequence[Access]
    ) -> list[Instruction]:
        """The totals are combined with each other, so they share one taint."""
        inputs, count = Inputs(step.inputs), len(step.totals)
        arguments = [self._of_read(read, inputs) for read in reads]
        own = self._of(step.values + step.init, arguments) + self._of(step.combine, [self.sound] * 2 * count)
        fold, worst = self._fold(
            step.shape, step.dimensions, inputs, self._worst(own + arguments[len(step.inputs) :])
        )
        steps: list[Instruction] = [fold]
        if isinstance(step, isa.Scan):
            running = Tile(
                self._temporary(writes[-1].buffer.size), writes[-1].tile.offset, writes[-1].tile.strides
            )
            fields = {field.name: getattr(fold, field.name) for field in dataclasses.fields(fold)}
            steps = [isa.Scan(**fields, outputs=(running,))]
            steps += self._store(writes[count:], [arg(0, self.dtype)] * count, Inputs([running]))
        totals = [dataclasses.replace(write, shape=writes[0].distinct) for write in writes[:count]]
        return steps + self._store(totals, [arg(0, self.dtype)] * count, Inputs([worst]))

    def _multiply(self, step: isa.Mma, reads: Sequence[Access], write: Access) -> list[Instruction]:
        """An element of the product is as bad as the worst of its row and its column."""
        steps: list[Instruction] = []
        depth, inputs = range(len(step.m + step.n), len(write.shape)), Inputs()
        taints = [self._of_read(total, inputs) for total in reads[2:]]
        for read in reads[:2]:
            own = Inputs()
            if (taint := self._of_read(read, own)) is not self.sound:
                fold, worst = self._fold(read.distinct, depth, own, taint)
                steps.append(fold)
                taints.append(inputs(worst))
        return steps + self._store(
            [dataclasses.replace(write, shape=write.distinct)], [self._worst(taints)], inputs
        )

    def _report(
        self,
        use: Callable[[int], str],
        origin: int,
        taint: Expr,
        over: Access | None = None,
        inputs: Inputs | None = None,
    ) -> list[Instruction]:
        def explain(scene: Scene, values: Sequence[int]) -> str:
            place = self.starts[-1] - values[0]
            number = bisect.bisect_right(self.starts, place) - 1
            read = self.reads[number]
            core, index = divmod(place - self.starts[number], read.buffer.size)
            element = f"{read.buffer.name}[{index}]"
            return scene.report(
                f"use of uninitialised {element}",
                scene.event("read before any write", read.origin, (scene.cluster, core)),
                scene.event(f"a value made from it {use(values[1])}", origin),
                scene.describe(read.buffer),
                *self.reasons.get(read.buffer, ()),
            )

        values = [taint, over.position(inputs) if over and inputs else ZERO]
        return self.checks.signal(explain, taint.ne(0), values, over.shape if over else (), inputs, RANK)
