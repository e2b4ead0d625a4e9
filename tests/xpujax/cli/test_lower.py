import io
import json
import re
import sys

import pytest

from xpujax.cli import main

MODEL = """\
import jax, jax.numpy as jnp
print("loading")
def layer(x, w):
    return jax.nn.softmax(jnp.tanh(x @ w) + jnp.tanh(x @ w))
def tree(params, x, scale=1.0, axes=(0,)):
    return (x @ params["w"] + params["rest"][0] * scale).sum(axes)
def build(width):
    return layer, [jax.ShapeDtypeStruct((width, width), "float32")] * 2
update = jax.jit(lambda n, x: x * n, static_argnums=0, donate_argnums=1)
def sample(key):
    return jax.random.bits(key, (4,))
"""
LAYER = ("model.py:layer", "f32[8,128]", "f32[128,64]")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def command(*words, status=0):
        assert main(words) == status
        return capsys.readouterr()[status]

    return command


@pytest.mark.parametrize(
    ("stage", "start"),
    [
        ("jaxpr", "{ lambda"), ("stablehlo", "module @jit_layer"), ("graph", "graph main(%0: f32[8,128]"),
        (" Fused", "graph main"), ("kernels", "kernel dot_general"), ("program", "program layer for xpu2"),
        ("llvm", "; dot_general"),
    ],
)  # fmt: skip
def test_each_stage_is_plain_in_a_pipe(run, stage, start):
    text = run("lower", *LAYER, "--stage", stage)
    assert text.startswith(start) and "\x1b" not in text


def test_a_terminal_gets_the_same_text_in_colour(run, monkeypatch):
    plain = run("lower", *LAYER, "--diff")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    coloured = run("lower", *LAYER, "--diff")
    assert "\x1b[36mf32[8,128]\x1b[0m" in coloured and re.sub(r"\x1b\[\d+m", "", coloured) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert run("lower", *LAYER, "--diff") == plain


def test_passes_and_their_diffs(run):
    assert run("lower", *LAYER, "--after", "expand").count(" = dot ") == 2
    assert run("lower", *LAYER, "--after", "CSE").count(" = dot ") == 1
    assert re.search(r"^- .* = dot ", run("lower", *LAYER, "--after", "cse", "--diff"), re.MULTILINE)
    assert run("lower", *LAYER, "--after", "count_trips", "--diff") == "count-trips changed nothing\n"
    assert "+++ after the fused stage" in run("lower", *LAYER, "--stage", "fused", "--diff")
    assert re.search(r"^fuse .* ends the fused stage", run("lower", *LAYER, "--passes"), re.MULTILINE)


def test_every_kernel_has_its_reasons(run):
    kernels = run("lower", *LAYER, "--why").split("\n\n")
    assert len(kernels) == 2
    for kernel in kernels:
        assert set(re.findall(r"^  (\w+): ", kernel, re.MULTILINE)) >= {"fusion", "tiling", "bound"}
    assert "matrix units do not reduce" in kernels[0] and "result of the program" in kernels[1]


@pytest.mark.parametrize(
    "shapes",
    [
        ("F32[8, 128]", " float32[128,64] "),
        ("f32[8,", "128]", "f32[128x64]"),
        ("f32[8,128],", "w = f32[128,64]"),
        ("f32[8,128],f32[128,64]",),
    ],
)
def test_shapes_as_people_type_them(run, shapes):
    assert run("lower", "model.py:layer", *shapes, "--stage", "graph") == run(
        "lower", *LAYER, "--stage", "graph"
    )


@pytest.mark.parametrize("arguments", ["(f32[8,128], f32[128,64])", " f32[8,128] f32[128,64]"])
def test_shapes_in_the_target_itself(run, arguments):
    assert run("lower", f"model.py:layer{arguments}") == run("lower", *LAYER)


def test_jax_jit_keeps_its_donation(run):
    assert run("lower", "model.py:update", "3", "f32[4]").endswith("return arg0\n")


def test_trees_literals_keys_and_wide_types(run):
    text = run(
        "lower",
        "model.py:tree",
        "{w: f64[4,2], 'rest': [f64[]]}",
        "f64[3,4]",
        "2.5",
        "axes=[1]",
        "--stage=graph",
    )
    assert text.startswith("graph main(%0: f64[], %1: f64[4,2], %2: f64[3,4])")
    assert "2.5" in text and "f64[3] = reduce" in text
    assert "u32[2]" in run("lower", "model.py:sample", "key[]")


def test_a_function_may_build_the_program(run):
    text = run("lower", "model.py:build", "32", "--chip", "XPU3", "--donate", "0")
    assert text.startswith("program layer for xpu3") and text.endswith("return arg0\n")
    assert "mma.tf32" in run("lower", "model.py:build", "32", "--matmul", "tf32", "--stage", "kernels")


def test_stablehlo_from_a_file_or_stdin(run, tmp_path, monkeypatch):
    text = run("lower", *LAYER, "--stage", "stablehlo").replace("\n", "\r\n").encode()
    (tmp_path / "layer.mlir").write_bytes(text)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    program = run("lower", "layer.mlir")
    assert "launch dot_general" in program and "<stablehlo>:3" in program
    assert run("lower", "-") == program


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.py"], "say which function"),
        (["model.py:lyer", "f32[2]"], "it defines layer, tree"),
        (["missing.py:f"], "missing.py"),
        (["missing.mlir"], "missing.mlir"),
        (["a.mlir", "f32[2]"], "states its own arguments"),
        (["model.py:layer", "f33[2]"], "f33 is no element type"),
        (["model.py:layer", "f32[-1]"], "whole numbers"),
        (["model.py:layer", "f32[2"], "cannot read the argument 'f32[2'"),
        (["model.py:layer", "f32[2]"], "missing 1 required positional argument"),
        (["model.py:layer", "f32[2,3]", "f32[4,5]"], "model.py:4: TypeError"),
        ([*LAYER, "--after", "fusion"], "there are inline,"),
        ([*LAYER, "--stage", "llvm", "--diff"], "--diff goes with"),
    ],
)
def test_bad_input_is_named(run, words, message):
    assert message in run("lower", *words, status=1)


def test_view_writes_the_page_and_the_trace(run, tmp_path):
    assert run("view", *LAYER, "--trace", "trace.json") == "Wrote layer.html\nWrote trace.json\n"
    page = (tmp_path / "layer.html").read_text("utf-8")
    assert "jnp.tanh(x @ w)" in page and not re.search(r"https?://|\bsrc=", page)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]["ph"] == "X"


RULES = """\
import jax, jax.numpy as jnp, xpujax
RULE = xpujax.rewrite(lambda x: jnp.tanh(x), jnp.sin, jax.ShapeDtypeStruct((4,), "float32"))
"""


@pytest.mark.parametrize("is_first", [True, False])
def test_passes_are_added_by_a_value_and_listed_by_none(run, tmp_path, is_first):
    (tmp_path / "rules.py").write_text(RULES)

    def lower(*option):
        return run("lower", *((*option, *LAYER) if is_first else (*LAYER, *option)))

    assert "tanh" in lower("--stage", "graph") and "ends the fused stage" in lower("--passes")
    assert "sin(" in lower("--stage", "graph", "--passes", "rules.py:RULE")
    assert "name a TARGET" in run("lower", "--passes", status=1)
    assert "modle.py" in run("lower", "--passes", "rules.py:RULE", "modle.py:layer", status=1)
