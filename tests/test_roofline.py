import pytest

from benchmarks.roofline import WORKLOADS, estimate_and_roofline


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_estimate_is_near_the_roofline(name):
    estimate, roofline = estimate_and_roofline(name, "xpu2")
    assert roofline <= estimate <= 1.3 * roofline
