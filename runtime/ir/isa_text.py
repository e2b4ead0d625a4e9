"""Printing kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xpujax.runtime.errors import unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.expr import FALSE, TRUE, ZERO, Expr
from xpujax.runtime.ir.expr_text import format_exprs, inline_text, letters


def kernel_text(kernel: isa.Kernel, name: str = "kernel") -> str:
    params = ", ".join(f"{p.name}: {p.dtype}[{p.size}]" for p in kernel.params)
    if kernel.library:
        return f"kernel {name}({params}): the library's {kernel.library.name}"
    if kernel.engine is isa.Engine.MATRIX:
        grid = f"{kernel.clusters} matrix units"
    else:
        grid = f"{kernel.clusters} clusters x {kernel.cores} cores"
    lines = [f"kernel {name}({params}) on {grid}:"]
    for buffer in kernel.buffers:
        copies = f" x {buffer.copies}" if buffer.copies > 1 else ""
        reuse = f" over {buffer.reuses}" if buffer.reuses else ""
        lines.append(f"  {buffer.space.value} {buffer.name}: {buffer.dtype}[{buffer.size}]{copies}{reuse}")
    return "\n".join([*lines, *_block(kernel.body)])


def tile_text(tile: isa.Tile) -> str:
    """`name[offset : strides]`, or the name alone for a dense tile at the start of a local buffer."""
    offset = [inline_text([tile.offset])] * (tile.offset is not ZERO)
    offset += [tile_text(tile.index)] if tile.index else []
    if not offset and tile.buffer.space is isa.Space.LOCAL and _is_dense(tile.strides):
        return tile.buffer.name
    strides = f" : {', '.join(map(str, tile.strides))}" if tile.strides else ""
    return f"{tile.buffer.name}[{' + '.join(offset) or 0}{strides}]"


def _is_dense(strides: Sequence[int]) -> bool:
    moving = [stride for stride in strides if stride]
    return not moving or (moving[-1] == 1 and moving == sorted(moving, reverse=True))


def _shape(extents: Sequence[Expr]) -> str:
    return f"<{inline_text(extents)}>"


def _block(block: isa.Block) -> Iterator[str]:
    for step in block:
        for line in _instruction(step):
            yield f"  {line}"


def _assignments(inputs: Sequence[isa.Tile], targets: Sequence[str], values: Sequence[Expr]) -> Iterator[str]:
    names = dict(enumerate(map(tile_text, inputs)))  # the verifier prints kernels that lack an input
    lines, texts = format_exprs(values, lambda x, _: names.get(x.position) if x.op == "arg" else None)
    yield from (f"  {line}" for line, _ in lines)
    yield from (f"  {target} {text}" for target, text in zip(targets, texts, strict=True))


def _instruction(step: isa.Instruction) -> Iterator[str]:
    match step:
        case isa.Dma():
            copy = f"{tile_text(step.target)} <- {tile_text(step.source)}"
            tag = "" if step.tag is ZERO else f" tagged {inline_text([step.tag])}"
            yield f"dma{'.atomic' * step.is_atomic}{'.wait' * step.wait} {_shape(step.shape)} {copy}{tag}"
        case isa.Fence():
            yield "fence" if step.tag is None else f"fence {inline_text([step.tag])}"
        case isa.Send():
            copy = f"{tile_text(step.target)} <- {tile_text(step.source)}"
            tags = inline_text([step.tag, step.arrival])
            yield f"send {_shape(step.shape)} {copy} {_to_peer(step)} tagged {tags}"
        case isa.Notify():
            yield f"notify {inline_text([step.tag])} by {inline_text([step.amount])} {_to_peer(step)}"
        case isa.Await():
            yield f"{tile_text(step.left)} = await {inline_text([step.tag])} for {inline_text([step.amount])}"
        case isa.Barrier():
            yield "barrier"
        case isa.Discard():
            yield f"discard {step.buffer.name}"
        case isa.Map():
            yield f"map {_shape(step.shape)}:"
            yield from _assignments(step.inputs, [f"{tile_text(t)} =" for t in step.outputs], step.values)
        case isa.Reduce():
            head = (
                f"scan -> {', '.join(map(tile_text, step.outputs))}"
                if isinstance(step, isa.Scan)
                else "reduce"
            )
            yield (
                f"{head} {_shape(step.shape)} along {list(step.dimensions)} in {step.lanes} lanes"
                f" by {inline_text(step.combine, letters)} from {inline_text(step.init)}"
                f"{_resume(step.resume)}:"
            )
            yield from _assignments(step.inputs, [f"{tile_text(t)} <-" for t in step.totals], step.values)
        case isa.Mma():
            shapes = f"m{_shape(step.m)} n{_shape(step.n)} k{_shape(step.k)}"
            product = f"{tile_text(step.total)} = {tile_text(step.left)} @ {tile_text(step.right)}"
            yield f"mma{'.' * bool(step.mode)}{step.mode} {shapes} {product}{_resume(step.resume)}"
        case isa.Load():
            yield f"{step.register.name} = load {tile_text(step.source)}"
        case isa.Store():
            yield f"store {tile_text(step.target)} = {inline_text([step.value])}"
        case isa.Assign():
            yield f"{step.register.name} = {inline_text([step.value])}"
        case isa.Signal():
            yield f"{'fault' if step.fatal else 'signal'} #{step.site} {_shape(step.shape)}:"
            guard = [step.condition] * (step.condition is not TRUE)
            labels = ["if"] * len(guard) + ["with"] * len(step.values)
            yield from _assignments(step.inputs, labels, [*guard, *step.values])
        case isa.For():
            bounds = [step.stop] if step.start is ZERO and step.step == 1 else [step.start, step.stop]
            stride = f", {step.step}" if step.step != 1 else ""
            yield f"for {inline_text([step.counter])} in range({inline_text(bounds)}{stride}):"
        case isa.Spread():
            counts = ", ".join(str(counter.hi + 1) for counter in step.counters)
            yield f"for {inline_text(step.counters) or '_'} in spread({counts or 1}):"
        case isa.While():
            yield f"while {inline_text([step.condition])}:"
        case isa.If():
            yield f"if {inline_text([step.condition])}:"
        case _:
            raise unknown(step)
    for position, block in enumerate(step.blocks):
        if position and block:
            yield "else:"
        yield from _block(block)


def _to_peer(step: isa.Send | isa.Notify) -> str:
    return f"on chip {inline_text([step.chip])}, unit {inline_text([step.unit])}"


def _resume(condition: Expr) -> str:
    return "" if condition is FALSE else f", resumed if {inline_text([condition])}"
