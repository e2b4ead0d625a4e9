import numpy as np
import pytest

from xpujax.runtime.cost.roofline import Totals, roofline_seconds
from xpujax.runtime.machine.chip import load_chip

ROUND_FIGURES = (
    *("launch_seconds = 1", "dma_latency_seconds = 0.5", "clock_hz = 1", "matrix.rates.bf16 = 10"),
    *("cores.clusters = 2", "cores.per_cluster = 4", "matrix.units = 2"),
    "memory.global.bandwidth = 10",
)
CACHE = "memory.cache = {capacity = 100, bandwidth = 20}"


@pytest.mark.parametrize(
    ("lines", "totals", "seconds"),
    [
        ((), Totals(), 2),
        ((), Totals(global_bytes=100, vector_cycles=8), 12),
        ((), Totals(global_bytes=50, serial_transfers=0), 6),
        ((), Totals(global_bytes=100, vector_cycles=160), 22),
        (("overlap = 0.75",), Totals(global_bytes=100, vector_cycles=160, serial_transfers=0), 23.5),
        (("matrix.startup_seconds = 3",), Totals(matrix_flops=100, vector_cycles=8, operand_type="bf16"), 16),
        (("matrix.startup_seconds = 3",), Totals(), 2),
        ((CACHE,), Totals(global_bytes=np.array([100, 200])), [7, 19.5]),
    ],
)
def test_totals_take_the_time_of_their_busiest_resource(chip_file, lines, totals, seconds):
    assert roofline_seconds(totals, load_chip(chip_file(*ROUND_FIGURES, *lines))) == pytest.approx(seconds)
