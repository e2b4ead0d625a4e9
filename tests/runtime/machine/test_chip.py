import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax
from xpujax.cli import main
from xpujax.runtime.ir.isa import Engine, Space
from xpujax.runtime.machine.chip import load_chip, shipped_chips


def test_shipped_chips():
    two, three = load_chip("xpu2"), load_chip(" XPU3 ")
    assert (two.clusters, two.cores, two.matrix_units, two.main.capacity) == (8, 64, 6, 32 << 30)
    assert (three.clusters, three.l3.capacity, three.main.capacity) == (12, 96 << 20, 96 << 30)


def test_a_file_changes_only_what_it_names(chip_file):
    chip = load_chip(chip_file("cores.clusters = 3"))
    assert chip == dataclasses.replace(load_chip("xpu2"), name="custom", clusters=3, figures=chip.figures)


@pytest.mark.parametrize("name", shipped_chips())
def test_every_shipped_figure_has_an_origin(name):
    assert {key for key, x in load_chip(name).figures.items() if x.origin == "given"} == {
        "name",
        "generation",
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('clock_hz = "2 GHz"', (2e9, "given", "")),
        ('clock_hz = { value = "2 GHz", origin = "fitted", note = "mine" }', (2e9, "fitted", "mine")),
        ('Clock_Hz = { Value = 2e9, Origin = " DataSheet " }', (2e9, "data sheet", "")),
        ("cores.clusters = 3", (1.3e9, "sourced", "vendor library headers")),
    ],
)
def test_a_figure_keeps_its_origin(chip_file, line, expected):
    chip = load_chip(chip_file(line))
    assert chip.figures["clock_hz"] == expected
    faster = chip.changed({"clock_hz": 4e9})
    assert (faster.clock_hz, faster.figures["clock_hz"].origin) == (4e9, expected[1])


@pytest.mark.sweep
@pytest.mark.parametrize("name", shipped_chips())
def test_a_model_runs_on_every_shipped_chip(name):
    def loss(w, x):
        heads = jnp.tanh(x @ w).reshape(2, 96, 2, 32)
        attended = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)
        ranked = jnp.sort(jnp.cumsum(attended, 1).reshape(-1))
        return (ranked * jnp.linspace(1, 2, ranked.size)).var()  # near ties may come in either order

    w, x = (np.random.default_rng(0).normal(size=shape).astype("f4") / 8 for shape in ((50, 64), (192, 50)))
    with xpujax.options(chip=name):
        found = xpujax.jit(jax.grad(loss))(w, x)
    expected = jax.jit(jax.grad(loss))(w, x)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_a_file_as_people_type_it(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes('\ufeff\r\nBase = " XPU3"\r\n\r\n[Memory.Global]\r\nCapacity = " 1.5 gib "\r\n'.encode())
    assert load_chip(path).main.capacity == 3 << 29


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cores.clustres = 3", "did you mean cores.clusters"),
        ("cores.clusters = 0", "cores.clusters: 0 is not a positive number"),
        ("cores.clusters = 1e9", "from 1 to 4096"),
        ('memory.l3.capacity = "lots"', "memory.l3.capacity: 'lots' is not a size"),
        ('memory.local.capacity = "1 TiB"', "over the limit"),
        ("clock_hz = fast", "line 2"),
        ('launch_seconds = "3 GB/s"', "launch_seconds: '3 GB/s' is not a time"),
        ('host_bandwidth = "32 GB"', "host_bandwidth: '32 GB' is not a bandwidth"),
        ('host_bandwidth = "0 GB/s"', "not a positive number"),
        ('clock_hz = "1,3 GHz"', "with a point for decimals"),
        ("launch_seconds = 1e308", "launch_seconds: 1e.308 is outside the range"),
        ("host_bandwidth = 1e-320", "outside the range"),
        ("host_bandwidth = nan", "not a positive number"),
        (f"memory.l3.capacity = {10**400}", "outside the range"),
        (f'memory.l3.capacity = "{10**400} GiB"', "not a size"),
        (f'clock_hz = "{10**98}e99 THz"', "outside the range"),
        ('clock_hz = { value = 1e9, origin = "guess" }', "clock_hz: 'guess' is not one of data sheet"),
        ('clock_hz = { origin = "fitted" }', "clock_hz: a figure has a value"),
        ('clock_hz = { value = 1e9, source = "x" }', "this has value, source"),
        ("links.reduce_efficiency = 80", "more than 1"),
    ],
)
def test_a_bad_file_says_why(chip_file, line, cause):
    with pytest.raises(xpujax.FormatError, match=f"custom.toml.*{cause}"):
        load_chip(chip_file(line))


@pytest.mark.parametrize(
    ("key", "number", "texts"),
    [
        ("memory.global.bandwidth", 3.6e12, ["3600 GB/s", " 3.6tb/s", "3.6e3 GB / s", "3600 GBps"]),
        ("memory.l3.bandwidth", 1.8e12, ["1,800 GB/s", "1,800.0\u00a0GB/s", "1.8e+03 GB/s"]),
        ("memory.l3.capacity", 1000 << 20, ["1,000.00 MiB", "1,048,576,000 bytes", "1e3 MiB"]),
        ("cores.vector_bits", 256, ["256 bits"]),
        ("links.between.bandwidth", 5e10, ["400 Gb/s", "400 gbps", "400 GBIT/S"]),
        ("host_bandwidth", 3 << 29, ["1.5 GiB/s"]),
        ("launch_seconds", 7e-6, ["7 us", "7\u00b5s", "7 \u03bcs", "7000 NS", ".007 ms", "7e-6 s"]),
        ("clock_hz", 1.7e9, ["1.7 GHz", "1700mhz"]),
        ("matrix.rates.f16", 1e15, ["1000 TFLOP/s", "1000 tflops", "1000 TOPS", "1 Pop/s"]),
    ],
)
def test_figures_take_units(chip_file, key, number, texts):
    plain = load_chip(chip_file(f"{key} = {number}"))
    for text in texts:
        assert load_chip(chip_file(f'{key} = "{text}"')) == plain


@pytest.mark.parametrize("line", ["memory.l3.bandwidth = 1800", "clock_hz = 1.3", "launch_seconds = 3"])
def test_a_figure_that_lacks_its_unit_is_doubted(chip_file, line):
    with pytest.warns(UserWarning, match=f"{line.split()[0]} is read as .* is its unit missing"):
        load_chip(chip_file(line))


def test_unknown_chip_lists_the_known():
    with pytest.raises(xpujax.XpuError, match="xpu2, xpu3"), xpujax.options(chip="xpu9"):
        pass


def lowered():
    return xpujax.jit(lambda x: jnp.cumsum(jax.nn.softmax(x @ x.T), 0) @ x).lower(
        jax.ShapeDtypeStruct((300, 70), jnp.float32)
    )


def test_kernels_and_buffers_stay_within_each_capacity(chip_file):
    lines = "memory.local.capacity = 300", "memory.l3.capacity = 400000", "matrix.buffer = 2000"
    with xpujax.options(chip=chip_file(*lines)):
        program = lowered().program
    for launch in program.launches:
        capacity = 2000 if launch.kernel.engine is Engine.MATRIX else 300
        assert 0 < launch.kernel.footprint(Space.LOCAL) <= capacity
    assert 0 < program.arena_bytes(in_l3=True) <= 400000


def test_too_little_local_memory_is_refused_with_the_numbers(chip_file):
    with (
        xpujax.options(chip=chip_file("memory.local.capacity = 6")),
        pytest.raises(xpujax.CompileError, match=r"local memory.* 6"),
    ):
        lowered().compile()


def test_chips_command(capsys, chip_file):
    assert main(["chips"]) == 0
    listing = capsys.readouterr().out
    assert all(word in listing for word in ("xpu2", "xpu3", "96.00 GiB"))
    assert main(["chips", str(chip_file("cores.clusters = 37"))]) == 0
    assert "37" in capsys.readouterr().out
    assert main(["chips", "xpu9"]) == 1
    assert "no chip 'xpu9'" in capsys.readouterr().err


def test_the_cost_of_an_operation_and_the_width_of_an_index_are_the_chips(chip_file):
    def vector_seconds(*lines):
        with xpujax.options(chip=chip_file(*lines)):
            lowered = xpujax.jit(lambda x: jnp.exp(x) * jnp.arange(len(x))).lower(
                np.ones(1 << 20, np.float32)
            )
        return lowered.report().kernels[0].limits["vector"]

    assert (
        vector_seconds("cores.costly_cycles = 16")
        > vector_seconds()
        < vector_seconds("cores.index_bits = 64")
    )
