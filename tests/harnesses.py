"""Runs JAX's own test harnesses through `xpujax.jit` and compares with the CPU.

    python -m tests.harnesses [--every N] [--start K] [WORD ...]

It fails if a harness disagrees and harness_failures.txt gives no cause.
"""

import argparse
import fnmatch
import sys
import warnings
import zlib
from pathlib import Path

import jax
import numpy as np

import xpujax
from tests.agreement import assert_agree

_CLEAR_CACHES_EVERY = 200


def harnesses():
    """Those that JAX implements on the CPU. Which there are depends on 64-bit types being on at import."""
    with jax.enable_x64(True):
        from jax._src.internal_test_util import test_harnesses

    return [harness for harness in test_harnesses.all_harnesses if harness.filter("cpu")]


def known_failures():
    """Each name pattern's cause: the comment above it."""
    causes, cause = {}, ""
    for line in Path(__file__).with_name("harness_failures.txt").read_text().splitlines():
        if line.startswith("#"):
            cause = line.removeprefix("#").strip()
        elif line:
            causes[line] = cause
    return causes


def cause_of(harness, causes):
    return next(
        (why for pattern, why in causes.items() if fnmatch.fnmatchcase(harness.fullname, pattern)), None
    )


def outcome(harness):
    """ "agrees", "skipped" if the CPU cannot run it, or what went wrong."""
    with jax.enable_x64(True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            arguments = harness.dyn_args_maker(np.random.RandomState(zlib.crc32(harness.fullname.encode())))
            expected = jax.block_until_ready(jax.jit(harness.dyn_fun)(*arguments))
        except Exception:
            return "skipped"
        try:
            assert_agree(xpujax.jit(harness.dyn_fun)(*arguments), expected)
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "agrees"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the harnesses whose name has one of these")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only every Nth harness")
    parser.add_argument("--start", type=int, default=0, metavar="K", help="beginning with the Kth")
    arguments = parser.parse_args()
    chosen = [h for h in harnesses() if not arguments.words or any(w in h.fullname for w in arguments.words)]
    causes, ran, agreed, unexplained = known_failures(), 0, 0, 0
    for number, harness in enumerate(chosen[arguments.start :: arguments.every], 1):
        result, cause = outcome(harness), cause_of(harness, causes)
        ran += result != "skipped"
        agreed += result == "agrees"
        if result not in ("agrees", "skipped"):
            unexplained += cause is None
            print(f"{harness.fullname}: {f'known: {cause}' if cause else result}", flush=True)
        if number % _CLEAR_CACHES_EVERY == 0:
            jax.clear_caches()
    print(
        f"{agreed} of {ran} agree ({agreed / max(ran, 1):.2%}); {unexplained} failures have no listed cause"
    )
    return bool(unexplained) or not ran


if __name__ == "__main__":
    sys.exit(main())
