"""No problem is estimated at much more than one that contains it, or than one that is nearly as large."""

import inspect
import itertools
import math
import zlib

import numpy as np
import pytest

import xpujax
from tests.lowering.emit.families import FAMILIES, ragged_dimensions

pytestmark = pytest.mark.sweep

LIMIT, NEARLY = 1.5, 1.25
MOST_ELEMENTS = 1 << 28


def seconds(name, dimensions):
    function, *given = FAMILIES[name](*dimensions)
    return xpujax.jit(function).lower(*(each.abstract() for each in given)).report().seconds


def lengths(most, random):
    """From 1 up. At each of a few scales: a ragged length, the power of two above it, and one more."""
    yield 1
    for power in sorted({2, *random.integers(3, most.bit_length(), 2).tolist()}):
        yield from (int(random.integers(2 ** (power - 1), 2**power)), 2**power, 2**power + 1)
    yield most


def cliffs(name, chip, seed):
    """Varies each dimension in turn, while the others keep sizes drawn at random."""
    random = np.random.default_rng([zlib.crc32(name.encode()), seed])
    count, times = len(inspect.signature(FAMILIES[name]).parameters), {}
    for varied in range(count):
        dimensions = ragged_dimensions(count, 2 ** random.uniform(0, 24), random)
        dimensions[varied] = 1
        for length in lengths(MOST_ELEMENTS // math.prod(dimensions), random):
            dimensions[varied] = length
            with xpujax.options(chip=chip, verify=False):
                times[tuple(dimensions)] = seconds(name, dimensions)
    return [
        (small, large, round(times[large] / times[small], 2))
        for small, large in itertools.permutations(times, 2)
        if all(np.less_equal(small, large))
        and not 1 / LIMIT <= times[large] / times[small] <= most_growth(math.prod(large) / math.prod(small))
    ]


def most_growth(ratio):
    """A length may count twice, as the side of a square does. Far apart, the sizes say too little."""
    return LIMIT * ratio**2 if ratio <= NEARLY else math.inf


@pytest.mark.parametrize("name", FAMILIES)
def test_time_changes_smoothly_with_size(name):
    assert not cliffs(name, "xpu3", seed=0)
