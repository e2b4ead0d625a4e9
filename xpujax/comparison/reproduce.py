"""Runs kernel.mlir on the chip with the inputs in data.npz, and checks it against the CPU's result there.

`xpujax.compare` saves this script beside those two files. It exits with 1 while the difference remains.
"""

import sys
from pathlib import Path

import numpy as np

import xpujax


def main(folder: Path) -> int:
    data = np.load(folder / "data.npz")
    # A chip of your own comes from XPUJAX_CHIP.
    with xpujax.options(**{name: str(data[name]) for name in ("chip", "matmul") if str(data[name])}):
        lowered = xpujax.from_stablehlo((folder / "kernel.mlir").read_bytes())
        # NumPy saves bfloat16 and the like as raw bytes.
        types = [tensor.dtype.numpy for tensor in lowered.program.arguments]
        (got,) = lowered.compile()(*(data[f"arr_{k}"].view(dtype) for k, dtype in enumerate(types)))
    expected = data["expected"].view(got.dtype)
    with np.errstate(invalid="ignore"):
        gap = np.nan_to_num(np.abs(got.astype(complex) - expected.astype(complex)), nan=np.inf, posinf=np.inf)
    are_same = (got == expected) | ((got != got) & (expected != expected))
    is_wrong = ~are_same & (gap >= data["allowed"]) & np.isfinite(data["allowed"])
    print(f"{is_wrong.sum():,} of {got.size:,} elements differ by more than rounding explains.")
    if is_wrong.any():
        index = np.unravel_index(np.argmax(np.where(is_wrong, gap, -1)), got.shape)
        print(f"The furthest is at {list(map(int, index))}: chip {got[index]}, CPU {expected[index]}.")
    return int(is_wrong.any())


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent))
