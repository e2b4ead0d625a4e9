"""A program from disk is the one that the passes would give, and only ever that."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

import xpujax
from xpujax.lowering import compilation
from xpujax.lowering.passes import host_steps
from xpujax.runtime.ir.program_text import program_rows
from xpujax.runtime.machine.chip import load_chip
from xpujax.runtime.native import cache
from xpujax.viewer.lines import Lines
from xpujax.viewer.listings import Listings

X = np.random.default_rng(0).standard_normal((24, 40), np.float32)


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """Has an entry for each time that the passes ran."""
    ran, run_passes = [], compilation.run_passes
    monkeypatch.setattr(compilation, "run_passes", lambda *given: ran.append(1) or run_passes(*given))
    with xpujax.options(cache_dir=tmp_path / "cache", verify=False):
        yield ran


def compiled(function, x=X, jit=(), **options):
    jax.clear_caches()
    with xpujax.options(**options):
        return xpujax.jit(function, **dict(jit)).lower(x).compile()


def deep(x):
    for _ in range(700):
        x = jnp.sin(x) * 2
    return x


def in_loops(x):
    total = lax.scan(lambda c, row: (jnp.tanh(c + row), c.sum()), x[0], x)
    return total, lax.while_loop(
        lambda y: y.max() > 1, lambda y: lax.cond(y[0, 0] > 0, jnp.sin, jnp.cos, y), x
    )


FUNCTIONS = {
    "attention": jax.grad(lambda x: (jax.nn.softmax(x @ x.T) @ x).sum()),
    "loops": in_loops,
    "irregular": lambda x: (jnp.sort(x), lax.top_k(x, 3), x.at[jnp.argmax(x, 0)].add(1), jnp.fft.fft(x)),
    "narrow constants": lambda x: [
        x.astype(t) * jnp.array(list(range(4)) * 10, t) for t in ("bfloat16", "int4")
    ],
    "deep": deep,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_program_comes_back_whole(compiles, name):
    made, found = [compiled(FUNCTIONS[name]) for _ in range(2)]
    assert len(compiles) == 1
    assert [x.text for x in program_rows(found.loaded.program)] == [
        x.text for x in program_rows(made.loaded.program)
    ]
    assert str(found.report()) == str(made.report())
    jax.tree.map(np.testing.assert_array_equal, found(X), made(X))


def test_a_sharded_program_comes_back_whole(compiles):
    mesh = jax.sharding.AbstractMesh((4,), ("x",))
    sharded = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, P("x")))
    made, found = [compiled(lambda x: (x * x).sum(0), sharded).report() for _ in range(2)]
    assert (len(compiles), str(found)) == (1, str(made))
    assert found.collectives


def test_a_huge_constant_of_one_value_is_not_written_out(compiles):
    text = """func.func @main() -> tensor<100000x20000xf32> {
      %0 = stablehlo.constant dense<2.0> : tensor<100000x20000xf32>
      return %0 : tensor<100000x20000xf32>
    }"""
    assert len({xpujax.from_stablehlo(text).report().seconds for _ in range(2)}) == len(compiles) == 1


def scaled(factor):
    return lambda x: x @ x.T * factor


BASE = {"function": scaled(2.0)}
CHANGES = {
    "a constant": {"function": scaled(3.0)},
    "a shape": {"x": X[:, :39]},
    "donation": {"jit": {"donate_argnums": 0}},
    "the chip": {"chip": "xpu3"},
    "one figure": {"chip": dataclasses.replace(load_chip("xpu2"), launch_seconds=1e-3)},
    "the mode of products": {"matmul": "tf32"},
    "a disabled pass": {"disable_passes": "cse"},
    "assumed trips": {"assume_trips": 5},
    "verifying": {"verify": True},
}


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_program_depends_on_is_in_its_key(compiles, change):
    counts = [compiled(**settings) and len(compiles) for settings in (BASE, BASE | CHANGES[change], BASE)]
    assert counts == [1, 2, 2]


def test_source_lines_and_the_compiler_are_in_the_key(compiles, monkeypatch):
    functions = [
        lambda x: x + 1,
        lambda x: x + 1,
    ]
    assert len({compiled(function).report().kernels[0].source for function in functions}) == 2
    for version in "ab":
        monkeypatch.setattr(cache, "version_of", lambda _, version=version: version)
        compiled(jnp.sin)
    assert len(compiles) == 4


def test_a_users_pass_is_never_answered_from_an_earlier_one():
    def times(factor):
        return xpujax.rewrite(lambda x: jnp.sin(x), lambda x: x * factor, X)

    def swapped_for(name):
        def edit(module):
            return type(module).parse(str(module).replace("stablehlo.sine", name), module.context)

        return edit

    passes = [times(2), times(3), swapped_for("stablehlo.abs"), swapped_for("stablehlo.negate")]
    for each, expected in zip(passes, [X * 2, X * 3, abs(X), -X], strict=True):
        np.testing.assert_array_equal(compiled(jnp.sin, passes=[each])(X), expected)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
def test_programs_that_call_python_are_compiled_each_time(compiles):
    def with_kernel(x):
        return pl.pallas_call(lambda source, out: out.set(source[...] * 2), x)(x)

    for _ in range(2):
        np.testing.assert_array_equal(compiled(with_kernel)(X), X * 2)
        assert compiled(lambda x: jnp.linalg.eigvals(x[:4, :4])).report().host_steps
    assert len(compiles) == 4


def test_the_page_of_a_program_from_disk_links_its_stages(compiles):
    found = [compiled(in_loops) for _ in range(2)][1].loaded
    assert len(compiles) == 1
    numbers = {launch: [k] for k, launch in enumerate(found.program.launches)}
    actions = Listings(found.lowered, Lines(), numbers).actions
    assert [actions[launch] for launch in found.lowered.last_stage.launches] == list(numbers.values())


def test_compare_judges_every_kernel_each_time():
    def layers(x):
        return jnp.tanh(jnp.tanh(x @ x.T) @ x) @ x.T

    first, second = [jax.clear_caches() or len(xpujax.compare(layers, X).kernels) for _ in range(2)]
    assert first == second == 3


@pytest.mark.parametrize(
    ("attributes", "black_list"),
    [("", "sien"), ('{mhlo.frontend_attributes = {_xla_compute_type = "host"}}', "")],
)
def test_every_process_gets_the_warning_of_a_pass(monkeypatch, attributes, black_list):
    text = f"""func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {{
      %y = stablehlo.negate %x {attributes} : tensor<3xf32>
      return %y : tensor<3xf32> }}"""
    for _ in range(2):
        monkeypatch.setattr(host_steps, "_warned", set())
        with pytest.warns(host_steps.HostFallbackWarning), xpujax.options(black_list=black_list):
            xpujax.from_stablehlo(text).compile()
