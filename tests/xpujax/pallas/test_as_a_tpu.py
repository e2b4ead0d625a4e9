"""`present_as="tpu"`: what libraries are told, and the rules that kernels are then held to."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import xpujax
from tests.xpujax.backend.worker import python
from tests.xpujax.pallas.kernels import data, out, rows, semantics

X = data(32, 128)
RULES = {}


def rule(finding, right, intended=None):
    """Without the option, the bug gives what was `intended`."""

    def register(function):
        RULES[function.__name__] = function, finding, right, right if intended is None else intended
        return function

    return register


@rule(r"output block with o\[0\] is left and then revisited", 2 * X)
def summed_axis_outermost(bug, call):
    def body(x, o):
        pl.when(pl.program_id(1 - bug) == 0)(lambda: o.set(jnp.zeros_like(o)))
        o[...] += x[...]

    spec = pl.BlockSpec((8, 128), lambda *ids: (ids[bug], 0))
    return call(body, X, grid=(2, 4) if bug else (4, 2), in_specs=[spec], out_specs=spec)(X)


@rule(r"output block with o\[0\] is left and then revisited", X[:16])
def table_that_comes_back_to_a_block(bug, call):
    def body(table, x, o):
        o[...] = x[...]

    spec = pl.BlockSpec((8, 128), lambda i, j, table: (table[2 * i + j], 0))
    grid = pltpu.PrefetchScalarGridSpec(1, (2, 2), [spec], spec)
    return call(body, out(16, 128), grid_spec=grid)(jnp.array([0, 1, 0, 1] if bug else [0, 0, 0, 1]), X)


@rule(r"(?s)use of uninitialised o.block\[0\].*A TPU fetches no output", X + 1)
def aliased_output_read(bug, call):
    def body(x, o):
        o[...] = (o if bug else x)[...] + 1

    spec = rows(8, 128)
    return call(body, X, grid=(4,), in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})(X)


@rule(r"(?s)output o\[128\] is never written.*A TPU fetches no output", X.at[::8].set(0))
def aliased_output_partly_written(bug, call):
    def body(x, o):
        if not bug:
            o[...] = x[...]
        o[0] = jnp.zeros(128)

    spec = rows(8, 128)
    return call(body, X, grid=(4,), in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})(X)


@rule(r"input w.block\[0\] is changed, and used again", X + jnp.tile(2 * X[:8], (4, 1)))
def input_changed_and_used_again(bug, call):
    def body(x, w, o):
        if bug:
            w[...] *= 2
        o[...] = x[...] + w[...] * (2 - bug)

    first = pl.BlockSpec((8, 128), lambda i, j: (j // 4, 0))
    blocks = {"in_specs": [rows(8, 128), first], "out_specs": rows(8, 128)}
    grid = {"grid": (4, 1), "compiler_params": semantics("parallel", "arbitrary")}
    return call(body, X, **grid, **blocks)(X, X)


@rule(
    r"race on o\[0\]: it is read while its block is being written back",
    X + 1,
    jnp.tile(X[:8], (4, 1)) + jnp.arange(32)[:, None] // 8 + 1,
)
def block_read_just_after_it_is_written(bug, call):
    def body(x, o):
        o[...] = x[...] + 1

    source = pl.BlockSpec((8, 128), lambda i: ((i - bug) % 4, 0))
    x = X.at[24:].set(X[:8]) if bug else X
    return call(body, X, grid=(4,), in_specs=[source], out_specs=rows(8, 128), input_output_aliases={0: 0})(x)


@rule(r"pl.multiple_of is false: 4 is no multiple of 8", X[8:16], X[4:12])
def false_promise(bug, call):
    def body(start, x, o):
        o[...] = x[pl.ds(pl.multiple_of(start[0], 8), 8)]

    return call(body, out(8, 128), grid_spec=pltpu.PrefetchScalarGridSpec(1))(jnp.array([8 - 4 * bug]), X)


def run(name, bug):
    return xpujax.jit(functools.partial(RULES[name][0], bug, pl.pallas_call))()


@pytest.mark.parametrize("name", RULES)
def test_a_broken_rule_is_a_finding_only_on_a_tpu(name):
    _, finding, right, intended = RULES[name]
    with xpujax.options(sanitize=True, chip="tpu-v5p"):
        assert_array_equal(run(name, 1), intended)
        with xpujax.options(present_as="tpu"):
            assert_array_equal(run(name, 0), right)
            with pytest.raises(xpujax.SanitizerError, match=finding) as caught:
                run(name, 1)
            with xpujax.options(sanitize=False):
                assert_array_equal(run(name, 1), intended)
    assert re.search(r"at \S*test_as_a_tpu.py:\d+", str(caught.value))


# The interpreter fetches no block ahead, and believes `multiple_of`.
@pytest.mark.parametrize("name", [*RULES][:5])
def test_the_tpu_interpreter_gets_the_bug_wrong_and_the_twin_right(name):
    function, _, right, intended = RULES[name]
    call = functools.partial(pl.pallas_call, interpret=pltpu.InterpretParams())
    assert_array_equal(function(0, call), right)
    try:
        is_as_intended = np.array_equal(function(1, call), intended)
    except Exception as error:
        is_as_intended = "Revisited block" not in str(error)
        pltpu.reset_tpu_interpret_mode_state()
        jax._src.dispatch.runtime_tokens.clear()
    assert not is_as_intended


def test_what_a_tpu_allows_is_clean():
    def scaled_in_place(x, o):
        x[...] *= 2
        o[...] = x[...]

    def add(x, o):
        pl.when(pl.program_id(0) == 0)(lambda: o.set(jnp.zeros_like(o)))
        o[...] += x[...]

    anywhere = pl.BlockSpec(
        (8, 128), lambda k, i: (i, 0), pipeline_mode=pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    )
    spec = rows(8, 128)
    with xpujax.options(sanitize=True, present_as="tpu"):
        once = pl.pallas_call(scaled_in_place, X, grid=(4,), in_specs=[spec], out_specs=spec)
        twice = pl.pallas_call(add, X, grid=(2, 4), in_specs=[anywhere], out_specs=anywhere)
        for kernel in (once, twice):
            assert_array_equal(xpujax.jit(kernel)(X), 2 * X)


def what_is_said():
    device = jax.devices()[0]
    return jax.default_backend(), device.platform, device.device_kind, pltpu.is_tpu_device()


@pytest.mark.parametrize(
    ("chip", "kind"), [("tpu-v4", "TPU v4"), ("tpu-v5e", "TPU v5 lite"), ("xpu3", "TPU v5p")]
)
def test_libraries_are_told_of_a_tpu_only_inside_the_block(chip, kind):
    with xpujax.options(present_as=" TPU ", chip=chip):
        assert what_is_said() == ("tpu", "tpu", kind, True)
        assert jax.jit(jnp.linalg.eigvalsh)(jnp.eye(2)).tolist() == [1, 1]  # JAX itself is not misled
    assert what_is_said() == ("cpu", "cpu", "cpu", False)
    with pytest.raises(ValueError, match="Unsupported TPU device kind"):
        pltpu.get_tpu_info()


def test_a_trace_is_not_reused_for_other_answers():
    inner = jax.jit(lambda x: x + (jax.default_backend() == "tpu") + pltpu.get_tpu_info().num_cores)
    function = xpujax.jit(lambda x: inner(x))
    for settings, expected in 2 * [
        ({"chip": "tpu-v5e"}, 1),
        ({"chip": "tpu-v5p"}, 2),
        ({"chip": "tpu-v5p", "present_as": "tpu"}, 3),
    ]:
        with xpujax.options(**settings):
            assert function(0) == expected


def test_compare_gets_the_same_answers():
    assert xpujax.compare(lambda x: x * pltpu.get_tpu_info().num_cores, jnp.ones(4)).ok


def test_tpu_info_comes_from_the_chip_file(chip_file):
    with xpujax.options(chip=chip_file("[matrix]", "units = 3", 'buffer = "12 MiB"')):
        info = pltpu.get_tpu_info()
    assert (info.num_cores, info.vmem_capacity_bytes, info.sparse_core) == (3, 12 << 20, None)


@pytest.mark.parametrize(
    "first", ["jax.default_backend() == 'tpu'", "t.is_tpu_device()", "t.get_tpu_info().generation == 4"]
)
def test_the_backend_answers_the_very_first_question(first):
    script = (
        f"import jax; from jax.experimental.pallas import tpu as t; assert {first}\n"
        "assert [x.platform for x in (*jax.devices(), *jax.devices('cpu'))] == ['tpu', 'tpu', 'cpu']\n"
        "assert jax.devices()[1].coords == [0, 0, 1] and jax.make_mesh((2,), 'x').size == 2"
    )
    done = python("-c", script, XPUJAX_PRESENT_AS="tpu", XPUJAX_CHIP="tpu-v4", XPUJAX_DEVICES="2")
    assert done.returncode == 0, done.stderr


def test_the_variable_does_not_start_jax_before_the_command_has_chosen_its_backend(tmp_path):
    (tmp_path / "ask.py").write_text("import jax; print(jax.default_backend(), jax.devices())")
    done = python("-m", "xpujax", "run", tmp_path / "ask.py", XPUJAX_PRESENT_AS="tpu", JAX_PLATFORMS="")
    assert done.stdout == "tpu [XpuDevice(id=0)]\n", done.stderr


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()])
def test_an_interpreted_call_is_warned_of_or_else_compiled(interpret):
    def body(x, o):
        o[...] = 2 * x[...]

    def function(x):
        return pl.pallas_call(
            body, x, grid=(4,), in_specs=[rows(8, 128)], out_specs=rows(8, 128), interpret=interpret
        )(x)

    (warning,) = xpujax.jit(function).lower(X).report().warnings
    assert re.match(r".*test_as_a_tpu.py:\d+: a Pallas call has interpret=True", warning)
    with xpujax.options(present_as="tpu"):
        report = xpujax.jit(function).lower(X).report()
        assert_array_equal(xpujax.jit(function)(X), 2 * X)
    assert (report.warnings, report.launches) == ([], 1)


def test_only_a_tpu_can_be_presented():
    with (
        pytest.raises(xpujax.XpuError, match="present_as='gpu': expected tpu"),
        xpujax.options(present_as="gpu"),
    ):
        pass
