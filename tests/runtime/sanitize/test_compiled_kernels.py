"""The compiler's own kernels are clean, and are no longer so once they are damaged."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax
from benchmarks.workloads import WORKLOADS, build, fill
from tests.random_graphs import random_program
from xpujax.runtime.execute.loaded import LoadedProgram
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import INDEX
from xpujax.runtime.ir.expr import TRUE, const
from xpujax.runtime.ir.program import Launch
from xpujax.runtime.options import current_options

TINY_CHIP = Path(__file__).parents[2] / "tiny_chip.toml"


def check_clean(function, arguments, **options):
    compiled = xpujax.jit(function)
    with xpujax.options(**options):
        plain = compiled(*arguments)
    with xpujax.options(sanitize=True, **options):
        jax.tree.map(np.testing.assert_array_equal, compiled(*arguments), plain)


@pytest.mark.sweep
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_clean_and_unchanged(name):
    function, shapes = build(name)
    check_clean(function, fill(shapes))


@pytest.mark.parametrize("seed", range(12))
def test_random_program_is_clean_and_unchanged(seed):
    with jax.enable_x64():
        check_clean(*random_program(seed), chip=TINY_CHIP if seed % 2 else "xpu2")


def changing(kind, applies=lambda step: True, **fields):
    """A damage that sets fields of some instructions from their old values, or with none, drops them."""

    def damage(step):
        if not (isinstance(step, kind) and applies(step)):
            return [step]
        changes = {name: change(getattr(step, name)) for name, change in fields.items()}
        return [dataclasses.replace(step, **changes)] if fields else []

    return damage


def stores(step):
    return step.target.buffer.space is isa.Space.GLOBAL


def loads(step):
    return step.target.buffer.space is isa.Space.LOCAL


def indexes(step):
    return step.values[0].dtype is INDEX


def shifted(change):
    return lambda tile: dataclasses.replace(tile, offset=change(tile.offset))


def unclipped(shape):
    return tuple(const(extent.hi) for extent in shape)


def one_short(shape):
    return (*shape[:-1], shape[-1] - 1)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


PROGRAMS = {
    "loop": (jnp.sin, ones(100_003)),
    "long rows": (lambda x: x.max(1), ones(600, 5000)),
    "scan": (lambda x: x.cumsum(1), ones(3, 5000)),
    "matmul": (jnp.matmul, ones(70, 1100), ones(1100, 90)),
    "bias": (jnp.add, ones(4096, 1024), ones(1024)),
    "scatter": (lambda x, i, rows: x.at[i].add(rows), ones(40, 4096), np.arange(9) % 4, ones(9, 4096)),
    "gather": (lambda x, i: x[i], ones(5000), np.arange(5000, dtype=np.int32)),
}
DAMAGES = [
    ("loop", changing(isa.Fence), "DMA is in flight"),
    ("loop", changing(isa.Dma, loads, shape=unclipped), r"out-of-bounds read of in0\[100003\]"),
    ("loop", changing(isa.Dma, stores, target=shifted(lambda x: x + 1)), r"write of out0\[100003\]"),
    ("loop", changing(isa.Dma, stores, target=shifted(lambda x: x // 2)), "race on out0"),
    ("loop", changing(isa.Dma, stores, shape=one_short), "is never written"),
    ("loop", changing(isa.Dma, loads, shape=one_short), "use of uninitialised"),
    ("long rows", changing(isa.Reduce, resume=lambda _: TRUE), "use of uninitialised"),
    ("scan", changing(isa.Scan, resume=lambda _: TRUE), "use of uninitialised"),
    ("scan", changing(isa.Dma, loads, shape=one_short), "use of uninitialised"),
    ("matmul", changing(isa.Mma, resume=lambda _: TRUE), "use of uninitialised"),
    ("matmul", changing(isa.Dma, loads, shape=one_short), "use of uninitialised"),
    ("scatter", changing(isa.Map, indexes, values=lambda values: tuple(x // 4 for x in values)), "race on"),
    ("bias", changing(isa.Barrier), "race on in1_copy"),
    ("gather", changing(isa.Map, values=lambda values: tuple(x + 1 for x in values)), r"read of in.\[5000\]"),
    ("gather", changing(isa.Dma, lambda step: step.source.buffer.dtype.is_integer), "is used as an index"),
]


@pytest.mark.parametrize("name, damage, problem", DAMAGES, ids=[f"{x[0]}: {x[2]}" for x in DAMAGES])
def test_damage_is_caught(name, damage, problem):
    def damaged(block):
        return tuple(new for step in block for new in damage(isa.map_blocks(step, damaged)))

    def launch(step):
        assert isinstance(step, Launch)
        return dataclasses.replace(
            step, kernel=dataclasses.replace(step.kernel, body=damaged(step.kernel.body))
        )

    function, *arguments = PROGRAMS[name]
    program = xpujax.jit(function).lower(*arguments).program
    loaded = LoadedProgram(dataclasses.replace(program, steps=tuple(map(launch, program.steps))))
    with xpujax.options(sanitize=True, threads=2), pytest.raises(xpujax.SanitizerError, match=problem):
        loaded.run([arguments], current_options())
