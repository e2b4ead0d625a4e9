"""Runs every entry of the registry against XLA. ALL_KINDS=1 runs primitives on every kind of type too."""

import os

import jax
import pytest
from jaxlib.mlir.dialects import stablehlo

import xpujax
from tests.agreement import assert_agree, xla_jit
from tests.lowering import op_cases
from xpujax import registry
from xpujax.cli import main
from xpujax.lowering import host, importer
from xpujax.lowering.expand.registry import RULES, How, rule_name
from xpujax.lowering.ir import ops
from xpujax.lowering.passes.inline import CALLS
from xpujax.registry.uses import uses
from xpujax.runtime.ir.dtypes import named

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on the host")

COLUMNS = [named(name) for name in ("bool", "i32", "u32", "f32", "c64")]
# Rules that only JAX's own lowering can reach, each with a function that does.
THROUGH_JAX = {
    "@xpujax.call": uses()["pure_callback"],
    "@lapack_*": uses()["svd"],
}
# Rules for what JAX lowers for other platforms.
FOR_OTHERS = {
    "@ProductOfElementaryHouseholderReflectors": uses()["householder_product"],
    "@Qr": lambda x: jax.numpy.linalg.qr(x, mode="raw"),
}
# What XLA runs instead, where some release of it cannot run the primitive on the CPU.
REFERENCES = {
    "mulhi": lambda x: ((~x).astype(f"{x.dtype.kind}8") * x >> 32).astype(x.dtype),
    "pmax": lambda x: x,
    "pmin": lambda x: x,
}
DIALECT = {kind.OPERATION_NAME for kind in vars(stablehlo).values() if hasattr(kind, "OPERATION_NAME")}


def names_in(graph):
    return {rule_name(node.op.name) for node in graph.walk()}


def test_every_rule_has_a_case_and_every_case_a_rule():
    assert sorted([*op_cases.CASES, *THROUGH_JAX, *FOR_OTHERS, "@*"]) == sorted(registry.op_names())


def run_in_xla(case, dtypes, arguments):
    return host.module_on_cpu(lambda: op_cases.module(case.reference or case, dtypes))(*arguments)


@pytest.mark.parametrize("name", op_cases.CASES)
def test_op_agrees_with_xla(name):
    if name in ("exp2", "fma", "log2") and f"stablehlo.{name}" not in DIALECT:
        pytest.skip("this jaxlib's StableHLO does not have the op yet")
    case = op_cases.CASES[name]
    dtypes = [dtype for dtype, how in zip(COLUMNS, registry.op_row(name, COLUMNS), strict=True) if how]
    arguments = [x for dtype in dtypes for x in op_cases.arguments(dtype)]
    text = op_cases.module(case, dtypes)
    assert name in names_in(importer.import_module(importer.parse(text), RULES).graph), (
        "the rule is not reached"
    )
    with xpujax.options(strict=True):
        results = xpujax.from_stablehlo(text).compile()(*arguments)
    expected = run_in_xla(case, dtypes, arguments)
    if name == "rng_bit_generator":  # XLA gives unsigned bits, whatever type the module declares
        results = [x.view(bits.dtype) for x, bits in zip(results, expected, strict=True)]
    assert_agree(results, expected)


def on_each(function, dtypes):
    arguments = [op_cases.arguments(dtype)[4] for dtype in dtypes]
    return (lambda *matrices: [function(x) for x in matrices]), arguments


@pytest.mark.parametrize("name", THROUGH_JAX)
def test_host_op_agrees_with_xla(name):
    function, arguments = on_each(THROUGH_JAX[name], [x for x in COLUMNS if RULES[name].support(x)])
    lowered = xpujax.jit(function).lower(*arguments)
    assert name in names_in(lowered.passes[0].after)
    assert RULES[name].how is How.HOST
    assert lowered.compile().report().host_steps
    assert_agree(lowered.compile()(*arguments), jax.jit(function)(*arguments))


@pytest.mark.parametrize("name", FOR_OTHERS)
def test_host_op_of_another_platform_agrees_with_xla(name):
    function, arguments = on_each(FOR_OTHERS[name], [x for x in COLUMNS if RULES[name].support(x)])
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert name in text
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    assert_agree(xpujax.from_stablehlo(text).compile()(*arguments), expected)


def test_lapack_calls_in_a_module_for_the_cpu_agree_with_xla():
    function, arguments = on_each(jax.numpy.linalg.inv, [x for x in COLUMNS if RULES["@lapack_*"].support(x)])
    text = jax.jit(function).lower(*arguments).as_text()
    assert "@lapack_" in text
    assert_agree(xpujax.from_stablehlo(text).compile()(*arguments), jax.jit(function)(*arguments))


@pytest.mark.sweep
@pytest.mark.parametrize("name", registry.primitive_names())
def test_primitive_agrees_with_xla(name):
    entries = {x: how for x, how in zip(COLUMNS, registry.primitive_row(name, COLUMNS), strict=True) if how}
    assert entries, "JAX refuses this use for every type"
    if not os.environ.get("ALL_KINDS"):  # the ops that it lowers to are run on every kind
        dtype = named("f32") if named("f32") in entries else next(iter(entries))
        entries = {dtype: entries[dtype]}
    function, arguments = on_each(uses()[name], entries)
    with jax.enable_x64(True):
        executable = xpujax.jit(function).lower(*arguments).compile()
        expected = xla_jit(on_each(REFERENCES.get(name, uses()[name]), entries)[0])(*arguments)
        assert_agree(executable(*arguments), expected)
    assert bool(executable.report().host_steps) == (How.HOST in entries.values())


def test_native_ops_are_one_core_op():
    for name, case in op_cases.CASES.items():
        if name in CALLS or RULES[name].support(named("f32")) is not How.NATIVE or name == "fma":
            continue
        passes = xpujax.from_stablehlo(op_cases.module(case, [named("f32")])).passes
        graph = next(each.after for each in passes if each.name == "dce")
        work = [n for n in graph.nodes if n.label == name and n.inputs and not isinstance(n.op, ops.View)]
        assert sum(not isinstance(node.op, ops.Map) for node in work) <= 1, name


def test_the_host_primitives_are_in_the_table():
    for name in ("eig", "eigh", "geqp3", "hessenberg", "qr", "schur", "svd", "tridiagonal"):
        assert registry.primitive_row(name, [named("f32"), named("i32")]) == [How.HOST, None]


def test_the_command_prints_markdown(capsys):
    assert main(["ops", "cholesky", "--by", "stablehlo", "--dtype", "i32,f32", "--markdown"]) == 0
    assert "| `cholesky` | - | expanded |" in capsys.readouterr().out


def test_the_command_prints_both_tables(capsys):
    assert main(["ops", " SVD", "cumsum", "stablehlo.Popcnt", "--dtype", "Float32, i4"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    for row in ("popcnt - native", "cumsum expanded expanded", "svd host -", "JAX primitive f32 i4"):
        assert row.split() in lines


def test_the_command_explains_bad_words(capsys):
    assert main(["ops", "convolusion"]) == 1
    assert "did you mean convolution?" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["ops", "--dtype", "f33"])
    assert "no type 'f33'" in capsys.readouterr().err
