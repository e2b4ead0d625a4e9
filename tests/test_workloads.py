import jax
import pytest

import xpujax
from benchmarks.agreement import relative_error, weight_change
from benchmarks.workloads import WORKLOADS, build, fill


@pytest.mark.parametrize("name", WORKLOADS)
def test_agrees_with_the_cpu(name):
    function, shapes = build(name)
    arguments = fill(shapes)
    ours, theirs = xpujax.jit(function)(*arguments), jax.jit(function)(*arguments)
    assert relative_error(ours, theirs) <= 1e-4
    if name.endswith("_train"):
        assert relative_error(*(weight_change(x, arguments[0]) for x in (ours, theirs))) <= 1e-2
