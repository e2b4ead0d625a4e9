"""Each feature gives what Pallas's own interpreter does, with the sanitizers and without."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import xpujax
from tests.xpujax.pallas.kernels import KERNELS


@pytest.mark.sweep
@pytest.mark.parametrize("name", KERNELS)
def test_agrees_with_the_interpreter(name):
    expected = jax.jit(lambda: KERNELS[name](functools.partial(pl.pallas_call, interpret=True)))()
    on_chip = xpujax.jit(lambda: KERNELS[name](pl.pallas_call))
    for sanitize in (False, True):
        with xpujax.options(sanitize=sanitize):
            found = on_chip()
        for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert ours.dtype == theirs.dtype
            np.testing.assert_allclose(np.float64(ours), np.float64(theirs), rtol=1e-6)
