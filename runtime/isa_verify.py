"""Checks that a kernel is well formed and within the chip's limits."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.runtime import isa
from xpujax.runtime.chip import Chip
from xpujax.runtime.dtypes import BOOL, INDEX
from xpujax.runtime.errors import CompileError, VerifyError
from xpujax.runtime.expr import Expr
from xpujax.runtime.isa import Space, Tile
from xpujax.runtime.isa_text import kernel_text
from xpujax.runtime.source import UNKNOWN, Source
from xpujax.runtime.walk import postorder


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
                    size = f"{buffer.dtype}[{buffer.size}], {buffer.nbytes:,} bytes"
                    lines.append(f"  {buffer.name}: {size}, at {source}")
            raise CompileError("\n".join(lines))


def verify_kernel(kernel: isa.Kernel, chip: Chip) -> None:
    try:
        _Verifier(kernel, chip).run()
    except VerifyError as error:
        raise VerifyError(f"{error}\n{kernel_text(kernel)}") from None


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise VerifyError(problem)


class _Verifier:
    def __init__(self, kernel: isa.Kernel, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self.buffers = {buffer.name: buffer for buffer in kernel.params + kernel.buffers}
        self.on_matrix = kernel.engine is isa.Engine.MATRIX
        self.defined = {"core", "cluster"}

    def run(self) -> None:
        kernel, chip = self.kernel, self.chip
        clusters, cores = (chip.matrix_units, 1) if self.on_matrix else (chip.clusters, chip.cores)
        _require(
            1 <= kernel.clusters <= clusters and 1 <= kernel.cores <= cores, "the launch exceeds the chip"
        )
        _require(len(self.buffers) == len(kernel.params + kernel.buffers), "two buffers share a name")
        _require(all(p.space is Space.GLOBAL for p in kernel.params), "a parameter is not in global memory")
        for buffer in kernel.buffers:
            host = self.buffers.get(buffer.reuses or buffer.name)
            _require(buffer.space is not Space.GLOBAL, f"{buffer.name} is global but no parameter")
            fits = host is not None and host.space is buffer.space and host.nbytes >= buffer.nbytes
            _require(fits and not (host and host.reuses), f"{buffer.name} cannot reuse {buffer.reuses}")
        for space in (Space.LOCAL, Space.SHARED):
            _require(
                kernel.footprint(space) <= capacity(chip, kernel.engine, space), f"{space.value} overflows"
            )
        for step in isa.walk(kernel.body):
            self.instruction(step)

    def exprs(self, roots: Sequence[Expr], inputs: Sequence[Tile] = ()) -> None:
        for expr in postorder(roots):
            if expr.op == "var":
                _require(expr.attr[0] in self.defined, f"{expr.attr[0]} is read before it is set")
            elif expr.op == "arg":
                known = expr.attr < len(inputs) and inputs[expr.attr].buffer.dtype is expr.dtype
                _require(known, f"arg {expr.attr} is no {expr.dtype} input")

    def tiles(self, tiles: Sequence[Tile], shape: isa.Extents, *spaces: Space, indexed: bool = False) -> None:
        for tile in tiles:
            name = tile.buffer.name
            _require(self.buffers.get(name) == tile.buffer, f"{name} is not declared")
            _require(
                tile.buffer.space in spaces, f"{name} is in {tile.buffer.space.value} memory, out of reach"
            )
            _require(
                len(tile.strides) == len(shape),
                f"{name} has {len(tile.strides)} strides for rank {len(shape)}",
            )
            _require(
                all(x.dtype is INDEX for x in (tile.offset, *shape)), f"{name} is not addressed by indices"
            )
            self.exprs((tile.offset, *shape))
            if tile.index:
                _require(indexed and tile.index.buffer.dtype is INDEX, f"{name} cannot take this index")
                self.tiles([tile.index], shape, Space.LOCAL)

    def stores(self, tiles: Sequence[Tile], values: Sequence[Expr]) -> None:
        _require(
            [t.buffer.dtype for t in tiles] == [v.dtype for v in values], "a value's type is not its buffer's"
        )

    def instruction(self, step: isa.Instruction) -> None:
        match step:
            case isa.Dma():
                self.tiles([step.source, step.target], step.shape, *Space, indexed=True)
                _require(step.source.buffer.dtype is step.target.buffer.dtype, "a DMA cannot convert")
                _require(
                    step.source.buffer.space is not step.target.buffer.space, "a DMA stays in one memory"
                )
            case isa.Map():
                self.tiles(step.inputs + step.outputs, step.shape, Space.LOCAL)
                self.exprs(step.values, step.inputs)
                self.stores(step.outputs, step.values)
            case isa.Reduce():
                self.tiles(step.inputs + isa.writes(step), step.shape, Space.LOCAL)
                self.exprs((*step.values, *step.init, step.resume), step.inputs)
                for values in (step.values, step.init, step.combine):
                    self.stores(step.totals, values)
                _require(not any(t.strides[d] for t in step.totals for d in step.dimensions), "a total moves")
                _require(
                    step.lanes == 1 or len(step.shape) - 1 in step.dimensions, "lanes on a kept dimension"
                )
            case isa.Mma():
                _require(self.on_matrix, "mma outside a matrix unit")
                self.tiles([step.left], step.m + step.k, Space.LOCAL)
                self.tiles([step.right], step.k + step.n, Space.LOCAL)
                self.tiles([step.total], step.m + step.n, Space.LOCAL)
                for extents in (step.m, step.n, step.k):
                    inner = [extent for extent in extents if extent.hi > 1][1:]
                    _require(all(extent.is_const for extent in inner), "mma is clipped on an inner dimension")
            case isa.Load():
                self.tiles([step.source], (), Space.LOCAL, Space.SHARED)
                self.stores([step.source], [step.register])
                self.defined.add(step.register.attr[0])
            case isa.Store():
                self.tiles([step.target], (), Space.LOCAL, Space.SHARED)
                self.exprs([step.value])
                self.stores([step.target], [step.value])
            case isa.Assign():
                self.exprs([step.value])
                _require(step.value.dtype is step.register.dtype, "a value's type is not its register's")
                self.defined.add(step.register.attr[0])
            case isa.For():
                self.exprs([step.start, step.stop])
                _require(
                    step.step > 0 and step.counter.op == "var", "a loop needs a counter and a positive step"
                )
                self.defined.add(step.counter.attr[0])
            case isa.Spread():
                self.defined.update(counter.attr[0] for counter in step.counters)
            case isa.While() | isa.If():
                self.exprs([step.condition])
                _require(step.condition.dtype is BOOL, "a condition is not boolean")
            case isa.Barrier():
                _require(not self.on_matrix, "a barrier on a matrix unit")
