"""The RAM and time that opening a 2 GB combined file takes, beside reading the same file whole.

    python -m benchmarks.open_weights [FOLDER]

Needs Linux and 2 GB of disk in FOLDER. Fails if opening adds 100 MB or more.
"""

from __future__ import annotations

import mmap
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from xpujax import io

FILE_BYTES = 2 << 30
TARGET_MB = 100


def resident_mb() -> float:
    """Counts mapped pages of files too."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def measure(open_file: Callable[[Path], object], path: Path) -> tuple[float, float]:
    before, start = resident_mb(), time.perf_counter()
    kept = open_file(path)
    added, seconds = resident_mb() - before, time.perf_counter() - start
    del kept
    return added, seconds


def main() -> int:
    worst = 0.0
    print("tensors   open: MB added        ms   read whole: MB added        ms")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        path = Path(folder, "model.pdiparams")
        for count in 16, 512, 16384:
            io.save_combine(path, [np.ones(FILE_BYTES // 4 // count, np.float32)] * count)
            added, seconds = measure(io.load_combine, path)
            whole, whole_seconds = measure(Path.read_bytes, path)
            print(f"{count:7} {added:16.1f} {seconds * 1e3:9.1f} {whole:22.1f} {whole_seconds * 1e3:9.1f}")
            worst = max(worst, added)
            path.unlink()
    return int(worst >= TARGET_MB)


if __name__ == "__main__":
    sys.exit(main())
