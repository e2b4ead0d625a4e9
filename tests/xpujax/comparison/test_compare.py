import dataclasses
import inspect
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

import xpujax
from benchmarks import workloads
from xpujax import kps
from xpujax.comparison.naming import with_names
from xpujax.frontend.computation import Computation
from xpujax.lowering.expand.registry import RULES
from xpujax.lowering.ir import build
from xpujax.runtime.ir.expr import apply, clamp
from xpujax.runtime.ir.source import UNKNOWN


@pytest.fixture(autouse=True)
def _reproducers_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getsourcefile(function)}:{first + next(k for k, x in enumerate(lines) if text in x)}"


def plant(monkeypatch, name, expand):
    monkeypatch.setitem(RULES, name, dataclasses.replace(RULES[name], expand=expand))


def reproduces(difference):
    return runpy.run_path(difference.reproducer)["main"](difference.reproducer.parent) == 1


def transformer(blocks, x, middle=jnp.sin):
    x = workloads.block(blocks[0], x)
    hidden = workloads.normalize(x) @ blocks[1]["up"]
    hidden = hidden * 0.5
    hidden = middle(hidden)
    hidden = hidden + 0.25
    x = x + hidden @ blocks[1]["down"]
    return workloads.block(blocks[2], x)


BLOCKS, TOKENS = workloads.fill([workloads.block_shapes(False, 64)] * 3), normal(2, 8, 64)


def test_a_sound_transformer_is_clean_and_its_error_grows():
    found = xpujax.compare(transformer, BLOCKS, TOKENS)
    assert found.ok and found.first is None and found.lossiest is None
    assert found.kernels[0].drift < found.kernels[-1].drift < 1e-5
    assert "kernels agree with the CPU" in str(found)


def test_a_fault_in_the_compiler_is_traced_to_its_line_inside_a_fused_kernel(monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch, "sine", lambda op: build.elementwise(lambda x: apply("sin", x) * 1.001, *op.inputs))
        found = xpujax.compare(transformer, BLOCKS, TOKENS)
        assert reproduces(found.first)
    assert not reproduces(found.first)
    assert (found.first.source, found.first.op) == (line_of(transformer, "middle(hidden)"), "sin")
    (wrong,) = [kernel for kernel in found.kernels if not kernel.ok]
    assert wrong.name == found.first.kernel and wrong.source == line_of(transformer, '["up"]')
    position = found.kernels.index(wrong)
    assert found.kernels[position - 1].drift < 1e-5 < found.kernels[-1].drift
    assert found.first.source in str(found) and str(found.first.reproducer) in str(found)


def test_one_wrong_element_is_found():
    def faulty(x):
        return lax.platform_dependent(x, cpu=lambda x: x, default=lambda x: x.at[1, 5, 77].add(0.01))

    first = xpujax.compare(transformer, BLOCKS, TOKENS, middle=faulty).first
    assert first.source == line_of(faulty, "platform_dependent")
    assert first.stack[1].startswith(line_of(transformer, "middle(hidden)"))
    assert (first.count, first.worst.index) == (1, (1, 5, 77))
    assert first.worst.chip - first.worst.cpu == pytest.approx(0.01, rel=1e-3)


def test_a_fault_that_no_op_shows_alone(monkeypatch):
    def wrong_when_fused(op):
        return build.elementwise(lambda x: x * 2 if op.inputs[0].node else -x, *op.inputs)

    def function(x):
        x = -jnp.exp(x.astype(jnp.float32))
        return x + 1

    plant(monkeypatch, "negate", wrong_when_fused)
    first = xpujax.compare(function, normal(9, dtype=jnp.bfloat16)).first
    assert (first.op, first.source, first.count) == ("neg", line_of(function, "-jnp"), 9)
    assert reproduces(first)


def test_a_fault_that_only_the_whole_program_shows_is_laid_on_the_kernel(monkeypatch):
    def function(x):
        x = x @ x
        return -x

    signs = iter([1])
    plant(
        monkeypatch, "negate", lambda op: build.elementwise(lambda x: x * 2 * next(signs, -0.5), *op.inputs)
    )
    first = xpujax.compare(function, normal(4, 4)).first
    assert (first.op, first.source) == (None, line_of(function, "x @ x"))


def test_a_fault_in_a_later_trip_of_a_loop():
    def cell(total, x):
        x = lax.platform_dependent(x, cpu=lambda x: x, default=lambda x: jnp.minimum(x, 2))
        return total + x, total

    first = xpujax.compare(lambda xs: lax.scan(cell, xs[0], xs), np.arange(20).reshape(5, 4) // 4).first
    assert (first.launch, first.source) == (3, line_of(cell, "platform_dependent"))


def test_a_jitted_library_function_is_blamed_on_the_call_that_went_wrong(monkeypatch):
    def function(x):
        small = jax.nn.silu(x)
        large = jax.nn.silu(x * 100)
        return small + large

    plant(
        monkeypatch,
        "exponential",
        lambda op: build.elementwise(lambda x: apply("exp", clamp(x, -5, 5)), *op.inputs),
    )
    assert xpujax.compare(function, normal(20)).first.source == line_of(function, "x * 100")


def test_a_primitives_own_lowering_is_checked_against_its_portable_one():
    cube_p = core.Primitive("cube")
    cube_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(cube_p, mlir.lower_fun(lambda x: x**3, multiple_results=False))
    xpujax.ops.register_lowering(cube_p, lambda x: jnp.abs(x) * x * x)
    assert xpujax.compare(cube_p.bind, np.abs(normal(9))).ok
    first = xpujax.compare(transformer, BLOCKS, TOKENS, middle=cube_p.bind).first
    assert (first.op, first.source) == ("cube", line_of(transformer, "middle(hidden)"))


@pytest.mark.parametrize("factor", [2, 3])
def test_a_hand_written_kernel_is_checked_against_a_reference(factor):
    def scale(x, out):
        tile = kps.local(8)
        kps.read_data(tile, x, 8)
        kps.elementwise_unary(tile, tile, lambda element: element * factor)
        kps.write_data(out, tile, 8)

    def function(x):
        kernel = kps.call(scale, x, clusters=1, cores=1)
        return lax.platform_dependent(kernel(x), cpu=lambda x: x * 2, default=kernel)

    found = xpujax.compare(function, normal(8))
    assert [(kernel.ok, kernel.unjudged) for kernel in found.kernels] == [(True, 8), (factor == 2, 0)]
    assert found.ok or found.first.source == line_of(function, "platform_dependent")


def test_a_nan_differs_from_a_number():
    def function(x):
        return lax.platform_dependent(x, cpu=jnp.abs, default=lambda x: jnp.sqrt(x) ** 2)

    first = xpujax.compare(function, np.float32([1, 4, -4])).first
    assert first.worst.index == (2,) and np.isnan(first.worst.chip) and reproduces(first)


def test_a_choice_is_judged_unless_rounding_could_decide_it(monkeypatch):
    def choose(x):
        return jnp.argmax(jnp.exp(x), 1)

    rows = np.float32([[1, 2, 0], [3, 3, 0]])
    found = xpujax.compare(choose, rows)
    assert found.ok and [kernel.unjudged for kernel in found.kernels] == [1] and "not judged" in str(found)
    plant(monkeypatch, "exponential", lambda op: build.elementwise(lambda x: -x, *op.inputs))
    first = xpujax.compare(choose, rows).first
    assert (first.op, first.count, first.worst.chip, first.worst.cpu) == ("exp", 1, 2, 1)


def test_a_print_is_made_once(capsys):
    def function(x):
        jax.debug.print("sum {}", x.sum())
        return x + 1

    assert xpujax.compare(function, np.arange(4)).ok
    assert capsys.readouterr().out == "sum 6\n"


def test_int16_shows_the_layer_with_an_outlier():
    def model(x, sound, spiked):
        x = jnp.tanh(x @ sound)
        x = jnp.tanh(x @ spiked)
        return jnp.matmul(x, sound, precision="highest")

    sound, spiked = normal(32, 32) / 6, normal(32, 32, seed=1) / 6
    spiked[0, 0] = 1e3
    with xpujax.options(matmul="int16"):
        found = xpujax.compare(model, normal(8, 32), sound, spiked)
    assert found.first.source == line_of(model, "x @ sound") and reproduces(found.first)
    assert found.lossiest.source == line_of(model, "x @ spiked") and found.lossiest.error > 0.01
    assert found.kernels[-1].ok and found.kernels[-1].drift > 0.01


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_is_checked_in_the_layout_that_it_is_stored_in(groups):
    def function(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups).max()

    arguments = normal(4, 4, 4, 4), normal(4, 4 // groups, 3, 3)
    assert xpujax.compare(function, *arguments).ok
    with xpujax.options(matmul="tf32"):
        first = xpujax.compare(function, *arguments).first
    assert (first.op, first.size) == ("conv_general_dilated", 256)


def control_flow(x):
    x = lax.while_loop(lambda x: x.sum() < 50, lambda x: jnp.abs(x) * 1.5 + 0.1, x)
    x = lax.switch(jnp.argmax(x[0]) % 3, [jnp.sin, jnp.cos, jnp.tanh], x)
    x = jax.vmap(lambda row: lax.while_loop(lambda r: r.max() < 3, jnp.exp, row))(x)
    total, rows = lax.scan(lambda c, row: (jnp.tanh(c + row), c), x[0], x, reverse=True, unroll=3)
    return jax.grad(lambda y: jax.checkpoint(xpujax.jit(jnp.sin))(y).sum())(total), rows


def masked_softmax(x):
    return jax.nn.softmax(jnp.where(x > 0, x * 60, -jnp.inf))


def through_a_ref(x):
    ref = jax.new_ref(jnp.exp(x))
    ref[0] += 1
    return jnp.sin(ref[...])


def small_network(x):
    return workloads.normalize(jax.nn.gelu(x @ x.T))[0].max()


def on_an_edge(x):
    same = jnp.log(jnp.exp(x))
    return same > x, jnp.floor(same - x), jnp.where(same == x, 1, 100).sum(1), jnp.argmax(same - x, 1)


CLEAN = {
    "control flow": (control_flow, normal(4, 5)),
    "infinities and NaNs": (masked_softmax, np.vstack([normal(7, 64), -np.ones((1, 64), "f4")])),
    "comparisons that rounding decides": (on_an_edge, normal(64, 64)),
    "cancellation": (lambda x: (x - x.mean(0)).sum(0), normal(500, 8) + 1000),
    "sums of like terms": (lambda x: (x @ x.T, x.sum(), x.cumsum(1)), np.full((4, 20000), 0.1, "f4")),
    "subnormals": (lambda x: (jnp.log(x), x * 1e30, x > 0), np.float32([1e-40, 1e-38, 1])),
    "bfloat16": (jax.grad(small_network), normal(9, 300, dtype=jnp.bfloat16)),
    "float16": (lambda x: jax.nn.log_softmax(x * 4), normal(4, 300, dtype="f2")),
    "random": (lambda key: jax.random.uniform(jax.random.split(key)[1], (50,)), jax.random.key(0)),
    "refs": (through_a_ref, normal(50)),
    "linear algebra": (lambda x: jnp.linalg.cholesky(x @ x.T + jnp.eye(6)), normal(6, 6)),
    "nothing to run": (lambda x: x, normal(0, 3)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CLEAN)
def test_rounding_is_not_reported(name):
    found = xpujax.compare(*CLEAN[name])
    assert found.ok, found


@pytest.mark.parametrize("name", ["resnet_train", "lstm_scan", "attention"])
def test_naming_values_changes_no_kernel(name):
    function, shapes = workloads.build(name)
    closed = jax.make_jaxpr(function)(*shapes)
    plain, named = (Computation(x, name, UNKNOWN).lower().program for x in (closed, with_names(closed)))
    assert [(x.name, x.kernel.body) for x in named.launches] == [
        (x.name, x.kernel.body) for x in plain.launches
    ]


@pytest.mark.parametrize("name", ["softmax", "column_sum", "top_k", "embedding_grad", "matmul"])
def test_workloads_are_clean(name):
    function, shapes = workloads.build(name)
    assert xpujax.compare(function, *workloads.fill(shapes)).ok


def test_values_are_needed():
    with pytest.raises(TypeError, match="hold values"):
        xpujax.compare(jnp.sin, jax.ShapeDtypeStruct((2,), "f4"))
    with xpujax.options(skip_run=True), pytest.raises(xpujax.XpuError, match="skip-run"):
        xpujax.compare(jnp.sin, normal(2))
