import math
import random
import re

import jax
import jax.numpy as jnp
import pytest

import xpujax
from xpujax.calibration.cases import OPS
from xpujax.calibration.models import model_of
from xpujax.calibration.timings import read_timings
from xpujax.cli import main
from xpujax.runtime.cost.collectives import collective_seconds
from xpujax.runtime.machine.chip import load_chip

HEADER = "op,dtype,shape,devices,seconds"
KERNELS = {"launch_seconds": 7e-6, "matrix.rates.f16": 90e12, "memory.global.bandwidth": 8e11}
LINKS = {
    "links.meeting_seconds": 2e-5,
    "links.reduce_efficiency": 0.7,
    "links.inside.bandwidth": 3e11,
    "links.inside.latency_seconds": 4e-6,
    "links.between.bandwidth": 1e10,
    "links.between.latency_seconds": 1.2e-5,
}
PRODUCTS = [(64, 64, 64), (8, 4096, 8192), (256, 4096, 4096), (1024, 1024, 1024), (3072, 4096, 4096)]
SUMS = [(1, 512), (128, 4096), (1024, 4096), (8192, 4096)]


def read_settings(chip):
    return {key: figure.value for key, figure in load_chip(chip).figures.items()}


def f16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float16)


def kernel_rows(chip, products=PRODUCTS, sums=SUMS):
    with xpujax.options(chip=chip):
        for m, k, n in products:
            yield (
                f"matmul,f16,{m}x{k}x{n},1",
                xpujax.jit(jnp.matmul).lower(f16(m, k), f16(k, n)).report().seconds,
            )
        for shape in sums:
            yield (
                f"add,f16,{shape[0]}x{shape[1]},1",
                xpujax.jit(jnp.add).lower(*[f16(*shape)] * 2).report().seconds,
            )


def link_rows(chip):
    for size in (1 << 10, 1 << 18, 1 << 22, 1 << 26):
        yield f"send_recv,f16,{size},2", collective_seconds("permute", 2 * size, [(0, 1)], chip)
        for count in (2, 8, 32):
            yield (
                f"all_reduce,f16,{size},{count}",
                collective_seconds("all_reduce", 2 * size, [range(count)], chip),
            )


def write(path, rows):
    path.write_text("\n".join([HEADER, *(f"{case},{seconds}" for case, seconds in rows)]))
    return str(path)


def known(chip_file, figures):
    return load_chip(chip_file(*(f"{key} = {value}" for key, value in figures.items())))


def marked(path, words):
    keys, table = set(), ""
    for line in path.read_text().splitlines():
        table = line.strip("[]") + "." if line.startswith("[") else table
        keys |= {table + line.split()[0]} if f"# {words}" in line else set()
    return keys


def test_timings_of_a_known_chip_give_its_figures_back(tmp_path, chip_file, capsys):
    chip, fitted = known(chip_file, KERNELS | LINKS), tmp_path / "fitted.toml"
    timings = write(tmp_path / "fit.csv", [*kernel_rows(chip), *link_rows(chip)])
    others = write(tmp_path / "check.csv", kernel_rows(chip, [(700, 3000, 5000)], [(333, 7777)]))
    assert main(["calibrate", timings, "--chip", "xpu2", "-o", str(fitted), "--check", others]) == 0
    expected = {key: x for key, x in read_settings("xpu2").items() if not isinstance(x, str)}
    expected |= KERNELS | LINKS | {"matrix.rates.bf16": KERNELS["matrix.rates.f16"]}
    assert {key: read_settings(fitted)[key] for key in expected} == pytest.approx(expected, rel=0.02)
    assert marked(fitted, "fitted") >= {*KERNELS, *LINKS}
    assert marked(fitted, "the timings could not") >= {"matrix.rates.i8", "memory.cache.capacity"}
    checked = capsys.readouterr().out.partition("Checked on")[2]
    before, after = map(float, re.search(r"add +1 +([\d.]+)% +([\d.]+)%", checked).groups())
    assert before > 10
    assert after < 1


def test_noise_is_not_taken_for_effects_that_the_chip_lacks(tmp_path, chip_file):
    rng, fitted = random.Random(0), tmp_path / "fitted.toml"
    rows = list(kernel_rows(known(chip_file, KERNELS))) * 5
    timings = write(tmp_path / "fit.csv", [(case, x * math.exp(rng.gauss(0, 0.04))) for case, x in rows])
    assert main(["calibrate", timings, "-o", str(fitted)]) == 0
    assert marked(fitted, "fitted").isdisjoint({"overlap", "memory.cache.capacity", "matrix.startup_seconds"})
    assert {key: read_settings(fitted)[key] for key in KERNELS} == pytest.approx(KERNELS, rel=0.05)


def test_large_sums_decide_only_the_bandwidth(tmp_path, chip_file):
    rows = kernel_rows(
        known(chip_file, KERNELS), [], [(rows, 1 << 16) for rows in (1 << 14, 1 << 15, 1 << 16)]
    )
    assert main(["calibrate", write(tmp_path / "fit.csv", rows), "-o", str(tmp_path / "fitted.toml")]) == 0
    assert marked(tmp_path / "fitted.toml", "fitted") == {"memory.global.bandwidth"}


def test_the_template_covers_every_op_and_can_be_filled_in(tmp_path, capsys):
    path, chip = tmp_path / "times.csv", load_chip("xpu2")
    assert main(["calibrate", "--template"]) == main(["calibrate", "--template", "-o", str(path)]) == 0
    assert capsys.readouterr().out == path.read_text()
    path.write_text(filled := path.read_text().replace(",\n", ",1e-4\n"))
    cases = {timing.case.op: timing.case for timing in read_timings(path).measured}
    assert cases.keys() >= {*OPS, "all_reduce", "send_recv"}
    assert all(model_of(case, chip).seconds(chip) > 2 * chip.launch_seconds for case in cases.values())
    assert main(["calibrate", "--template", str(path)]) == 1
    assert path.read_text() == filled


def test_nothing_is_lost_to_a_mistake(tmp_path, capsys):
    timings, fitted = write(tmp_path / "fit.csv", link_rows(load_chip("xpu3"))), tmp_path / "fitted.toml"
    text = (tmp_path / "fit.csv").read_text()
    fitted.write_text("old")
    assert main(["calibrate", timings, "-o", timings]) == 1
    assert (
        main(
            [
                "calibrate",
                timings,
                "-o",
                str(fitted),
                "--check",
                write(tmp_path / "bad.csv", [("mul,f16,8,1", 1)]),
            ]
        )
        == 1
    )
    assert "bad.csv, row 2: unknown op 'mul'" in capsys.readouterr().err
    assert ((tmp_path / "fit.csv").read_text(), fitted.read_text()) == (text, "old")


def test_no_chip_is_written_if_nothing_fits(tmp_path, capsys):
    milliseconds = [
        ("add,f16,1x4096,1", 0.0064),
        ("add,f16,1024x4096,1", 0.062),
        ("add,f16,16384x4096,1", 0.95),
    ]
    timings = write(tmp_path / "fit.csv", [*milliseconds, ("matmul,f16,4096x4096x4096,1", 1.42)])
    assert main(["calibrate", timings, "-o", str(tmp_path / "fitted.toml")]) == 1
    assert re.search("decide no figure.* 4 of 4 times.* not in seconds", capsys.readouterr().err)
    assert not (tmp_path / "fitted.toml").exists()


def test_names_stay_text(tmp_path):
    timings = write(tmp_path / 'a"\nclock_hz = 1 [bold].csv', link_rows(load_chip("xpu3")))
    fitted = tmp_path / 'my "card" \\ \u00e9.toml'
    assert main(["calibrate", timings, "-o", str(fitted)]) == 0
    assert (load_chip(fitted).name, load_chip(fitted).clock_hz) == (fitted.stem, 1.3e9)
