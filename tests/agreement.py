"""What it means for the chip's results to agree with XLA's."""

import jax
import jax.numpy as jnp
import numpy as np

import xpujax


def tolerance(dtype):
    """64 roundings for the wide floats, whose sums and functions differ from XLA's; 2 for the narrow."""
    info = jnp.finfo(dtype)
    return float(info.eps) * (64 if info.bits >= 32 else 2)


def assert_agree(actual, expected, scale=1):
    """Integers are equal. Floats are close, relative to each element or to the typical one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for mine, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        if jax.dtypes.issubdtype(theirs.dtype, jax.dtypes.prng_key):
            mine, theirs = jax.random.key_data(mine), jax.random.key_data(theirs)
        mine, theirs = np.asarray(mine), np.asarray(theirs)
        if not jnp.issubdtype(theirs.dtype, jnp.inexact):
            np.testing.assert_array_equal(mine, theirs)
            continue
        relative = scale * tolerance(theirs.dtype)
        flushed = float(jnp.finfo(theirs.dtype).tiny) if jnp.finfo(theirs.dtype).bits > 8 else 0
        wide = complex if theirs.dtype.kind == "c" else float
        mine, theirs = mine.astype(wide), theirs.astype(wide)
        sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
        typical = float(np.median(sizes)) if sizes.size else 0
        np.testing.assert_allclose(mine, theirs, rtol=relative, atol=max(relative * typical, flushed))


def xla_jit(function):
    """The reference has to be right, not fast, and compiling it is most of what a test costs."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def check(function, *arguments, scale=1):
    assert_agree(xpujax.jit(function)(*arguments), xla_jit(function)(*arguments), scale)
