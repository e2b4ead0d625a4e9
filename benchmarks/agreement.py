"""How far the chip's results are from the CPU's, in the measure that tests and benchmarks share."""

from typing import Any

import jax
import numpy as np


def relative_error(actual: Any, expected: Any) -> float:
    """The largest relative L2 error among the leaves."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        errors.append(np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1e-300))
    return float(np.max(errors))


def weight_change(step_result: Any, old_weights: Any) -> Any:
    """New minus old weights: the weights alone would hide a wrong gradient."""
    return jax.tree.map(lambda new, old: np.asarray(new, np.float64) - old, step_result[1], old_weights)
