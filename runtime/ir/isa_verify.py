"""Checks that a kernel is well formed and within the chip's limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xpujax.runtime.errors import CompileError, VerifyError, require, unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import BOOL, INDEX, DType
from xpujax.runtime.ir.expr import Expr, postorder
from xpujax.runtime.ir.isa import Space, Tile
from xpujax.runtime.ir.isa_text import kernel_text
from xpujax.runtime.ir.scalar_ops import SCALAR_OPS, Where
from xpujax.runtime.ir.source import UNKNOWN, Source
from xpujax.runtime.machine.chip import Chip


class _Form(NamedTuple):
    spaces: tuple[Space, ...] = (Space.LOCAL,)  # where its tiles may lie
    takes_indices: bool = False
    engine: isa.Engine | None = None  # the only one that has it


LEGAL_FORMS: dict[type[isa.Instruction], _Form] = {
    isa.Dma: _Form(tuple(Space), takes_indices=True),
    isa.Barrier: _Form(engine=isa.Engine.CLUSTER),
    isa.Send: _Form((Space.LOCAL, Space.GLOBAL), engine=isa.Engine.MATRIX),
    **dict.fromkeys((isa.Mma, isa.Notify, isa.Await), _Form(engine=isa.Engine.MATRIX)),
    **dict.fromkeys((isa.Load, isa.Store), _Form((Space.LOCAL, Space.SHARED))),
    **dict.fromkeys((isa.Map, isa.Reduce, isa.Scan, isa.Signal, isa.Assign, isa.Fence), _Form()),
    **dict.fromkeys((isa.For, isa.Spread, isa.While, isa.If, isa.Discard), _Form()),
}


def capacity(chip: Chip, engine: isa.Engine, space: Space) -> int:
    if engine is isa.Engine.MATRIX:
        return chip.matrix_buffer if space is Space.LOCAL else 0
    return chip.local.capacity if space is Space.LOCAL else chip.shared.capacity


def check_capacity(kernel: isa.Kernel, chip: Chip, name: str, sources: Sequence[Source]) -> None:
    """Refuses a kernel whose buffers do not fit, listing each with its line."""
    for space in (Space.LOCAL, Space.SHARED):
        needed, available = kernel.footprint(space), capacity(chip, kernel.engine, space)
        if needed > available:
            memory = "matrix buffer" if kernel.engine is isa.Engine.MATRIX else f"{space.value} memory"
            lines = [f"kernel {name} needs {needed:,} bytes of {memory}, but {chip.name} has {available:,}:"]
            for buffer in kernel.buffers:
                if buffer.space is space and not buffer.reuses:
                    source = sources[buffer.origin] if buffer.origin < len(sources) else UNKNOWN
                    copies = f" x {buffer.copies}" if buffer.copies > 1 else ""
                    size = f"{buffer.dtype}[{buffer.size}]{copies}, {buffer.nbytes * buffer.copies:,} bytes"
                    lines.append(f"  {buffer.name}: {size}, at {source}")
            error = CompileError("\n".join(lines))
            error.needed, error.capacity = needed, available
            raise error


def verify_kernel(kernel: isa.Kernel, chip: Chip) -> None:
    try:
        _Verifier(kernel, chip).run()
    except VerifyError as error:
        raise VerifyError(f"{error}\n{kernel_text(kernel)}") from None


class _Verifier:
    def __init__(self, kernel: isa.Kernel, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self.buffers = {buffer.name: buffer for buffer in kernel.params + kernel.buffers}
        self.on_matrix = kernel.engine is isa.Engine.MATRIX
        self.defined = {"core", "cluster", "chip"}

    def run(self) -> None:
        kernel, chip = self.kernel, self.chip
        clusters, cores = (chip.matrix_units, 1) if self.on_matrix else (chip.clusters, chip.cores)
        require(
            1 <= kernel.clusters <= clusters and 1 <= kernel.cores <= cores, "the launch exceeds the chip"
        )
        require(len(self.buffers) == len(kernel.params + kernel.buffers), "two buffers share a name")
        require(all(p.space is Space.GLOBAL for p in kernel.params), "a parameter is not in global memory")
        for buffer in kernel.buffers:
            host = self.buffers.get(buffer.storage)
            require(buffer.space is not Space.GLOBAL, f"{buffer.name} is global but no parameter")
            fits = host is not None and host.space is buffer.space and host.nbytes >= buffer.nbytes
            require(fits and not (host and host.reuses), f"{buffer.name} cannot reuse {buffer.reuses}")
        for space in (Space.LOCAL, Space.SHARED):
            require(
                kernel.footprint(space) <= capacity(chip, kernel.engine, space), f"{space.value} overflows"
            )
        for step in isa.walk(kernel.body):
            self.instruction(step)

    def exprs(self, roots: Sequence[Expr], arguments: Sequence[DType] = ()) -> None:
        for expr in postorder(roots):
            require(Where.KERNEL in SCALAR_OPS[expr.op].where, f"{expr.op} cannot stand in a kernel")
            if expr.op == "var":
                require(expr.name in self.defined, f"{expr.name} is read before it is set")
            elif expr.op == "arg":
                is_given = expr.position < len(arguments) and arguments[expr.position] is expr.dtype
                require(is_given, f"arg {expr.position} is no {expr.dtype} input")

    def tile(self, tile: Tile, shape: isa.Extents, form: _Form) -> None:
        name, space = tile.buffer.name, tile.buffer.space
        require(self.buffers.get(name) == tile.buffer, f"{name} is not declared")
        require(space in form.spaces, f"{name} is in {space.value} memory, out of reach")
        require(
            len(tile.strides) == len(shape), f"{name} has {len(tile.strides)} strides for rank {len(shape)}"
        )
        require(all(x.dtype is INDEX for x in (tile.offset, *shape)), f"{name} is not addressed by indices")
        self.exprs((tile.offset, *shape))
        for limit in tile.limits:
            require(len(limit.steps) == len(shape), f"a limit of {name} is not of rank {len(shape)}")
            self.exprs([limit.start])
        if tile.index:
            require(form.takes_indices and tile.index.buffer.dtype is INDEX, f"{name} cannot take this index")
            self.tile(tile.index, shape, _Form())

    def tag(self, tag: Expr) -> None:
        self.exprs([tag])
        require(tag.dtype is INDEX and 0 <= tag.lo <= tag.hi < isa.TAGS, f"a tag may leave range({isa.TAGS})")

    def stores(self, tiles: Sequence[Tile], values: Sequence[Expr]) -> None:
        require(
            [t.buffer.dtype for t in tiles] == [v.dtype for v in values], "a value's type is not its buffer's"
        )

    def instruction(self, step: isa.Instruction) -> None:
        form, kind = LEGAL_FORMS.get(type(step)), type(step).__name__
        if form is None:
            raise VerifyError(f"{kind} is not an instruction")
        require(
            form.engine in (None, self.kernel.engine),
            f"{kind} cannot run on a {self.kernel.engine.value} engine",
        )
        for operand in step.operands:
            self.tile(operand.tile, step.shape_of(operand), form)
        self.exprs([*step.controls, *(operand.read_if for operand in step.operands)])
        self.contract(step, [x.tile.buffer.dtype for x in step.operands if not x.is_written])

    def contract(self, step: isa.Instruction, inputs: Sequence[DType]) -> None:
        """What each instruction asks for beyond its form."""
        match step:
            case isa.Dma():
                require(step.source.buffer.dtype is step.target.buffer.dtype, "a DMA cannot convert")
                spaces = {step.source.buffer.space, step.target.buffer.space}
                is_legal = self.on_matrix or len(spaces) == 2 or Space.LOCAL in spaces
                require(is_legal, "a DMA stays in one far memory")
                require(step.wait or not step.is_atomic, "an atomic DMA does not wait")
                self.tag(step.tag)
            case isa.Send() | isa.Notify() | isa.Await():
                require(self.kernel.peers is not None, "a kernel with messages does not know its peers")
                self.exprs(step.computed)
                self.tag(step.tag)
            case isa.Map() | isa.Store():
                self.exprs(step.computed, inputs)
                self.stores(step.writes, step.computed)
            case isa.Reduce():
                self.exprs(step.values + step.init, inputs)
                self.exprs(step.combine, [total.buffer.dtype for total in step.totals] * 2)
                for values in (step.values, step.init, step.combine):
                    self.stores(step.totals, values)
                require(not any(t.strides[d] for t in step.totals for d in step.dimensions), "a total moves")
                require(
                    step.lanes == 1 or len(step.shape) - 1 in step.dimensions, "lanes on a kept dimension"
                )
            case isa.Mma():
                for extents in (step.m, step.n, step.k):
                    inner = [extent for extent in extents if extent.hi > 1][1:]
                    require(all(extent.is_const for extent in inner), "mma is clipped on an inner dimension")
            case isa.Load():
                self.stores([step.source], [step.register])
                self.defined.add(step.register.name)
            case isa.Assign():
                self.exprs([step.value])
                require(step.value.dtype is step.register.dtype, "a value's type is not its register's")
                self.defined.add(step.register.name)
            case isa.Signal():
                self.exprs(step.computed, inputs)
                require(step.condition.dtype is BOOL, "a condition is not boolean")
            case isa.For():
                require(
                    step.step > 0 and step.counter.op == "var", "a loop needs a counter and a positive step"
                )
                self.defined.add(step.counter.name)
            case isa.Spread():
                self.defined.update(counter.name for counter in step.counters)
            case isa.While() | isa.If():
                require(step.condition.dtype is BOOL, "a condition is not boolean")
            case isa.Fence():
                if step.tag is not None:
                    self.tag(step.tag)
            case isa.Discard():
                require(step.buffer in self.kernel.buffers, f"{step.buffer.name} cannot be discarded")
            case isa.Barrier():
                pass
            case _:
                raise unknown(step)
