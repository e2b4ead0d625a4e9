"""Estimated chip time against the best that the chip could do. Usage: python -m benchmarks.roofline"""

import math

import jax

import xpujax
from benchmarks.workloads import build

WORKLOADS = ("bias_gelu", "softmax", "layer_norm", "matmul")


def estimate_and_roofline(name: str, chip: str) -> tuple[float, float]:
    """The roofline moves each argument and result once, and multiplies at the matrix units' full rate."""
    function, shapes = build(name, "chip")
    moved = sum(x.size * x.dtype.itemsize for x in (*shapes, jax.eval_shape(function, *shapes)))
    flops = 2 * math.prod(shapes[0].shape) * shapes[1].shape[1] if name == "matmul" else 0
    with xpujax.options(chip=chip) as options:
        report = xpujax.jit(function).lower(*shapes).compile().report()
    return report.seconds, max(moved / options.chip.main.bandwidth, flops / options.chip.matrix_rate("bf16"))


def main() -> None:
    print(f"{'ms on the chip':18}{'estimate':>10}{'roofline':>10}{'ratio':>10}")
    for chip in ("xpu2", "xpu3"):
        for name in WORKLOADS:
            estimate, roofline = estimate_and_roofline(name, chip)
            print(f"{chip} {name:13}{estimate * 1e3:10.3f}{roofline * 1e3:10.3f}{estimate / roofline:10.2f}")


if __name__ == "__main__":
    main()
