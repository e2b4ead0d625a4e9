"""Runs `xpujax.compare` on every workload, and fails if it reports anything.

python -m benchmarks.compare_workloads [NAME...]
"""

import sys
import time

import xpujax
from benchmarks.workloads import WORKLOADS, build, fill


def main(names: list[str]) -> int:
    failures = 0
    for name in names or WORKLOADS:
        function, shapes = build(name)
        start = time.process_time()
        found = xpujax.compare(function, *fill(shapes))
        seconds, error = time.process_time() - start, max(kernel.error for kernel in found.kernels)
        print(
            f"{name:15} {'ok' if found.ok else 'DIFFERS':7} {len(found.kernels):4} kernels checked directly, "
            f"{found.indirect:3} through their readers; largest error {error:.1e}; {seconds:5.1f} s of CPU"
        )
        if not found.ok:
            failures += 1
            print(found)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
