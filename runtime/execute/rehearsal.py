"""Sanitizes a compiled kernel only once, if its addresses and branches do not depend on data.

Such a kernel is rehearsed: run alone, on zeros, with all checks. If that finds nothing, real runs need none.
"""

from __future__ import annotations

import dataclasses
import weakref

import numpy as np

from xpujax.runtime.errors import SanitizerError
from xpujax.runtime.execute.executor import Executor
from xpujax.runtime.ir.dtypes import U8
from xpujax.runtime.ir.isa import Kernel
from xpujax.runtime.ir.program import Launch, Program, Role, Storage, Tensor
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.native.host import Host
from xpujax.runtime.sanitize import instrument, ledger
from xpujax.runtime.sanitize.instrumentation import aliases, keeps_shadows
from xpujax.runtime.sanitize.taint import decides_anything

# Elements. A rehearsal is one more translation, which a smaller launch's checks would not make up for.
_WORTH_REHEARSING = 1 << 16

# For each kernel, by its operands' aliases and fills.
_verdicts: weakref.WeakKeyDictionary[Kernel, dict[object, bool]] = weakref.WeakKeyDictionary()


def sanitized(program: Program, target: Host) -> Program:
    """The program with checks in each kernel that a rehearsal has not cleared."""

    def is_cleared(launch: Launch) -> bool:
        known, key = _verdicts.setdefault(launch.kernel, {}), (aliases(launch), launch.fills)
        if key not in known:
            known[key] = _is_worth_rehearsing(launch) and _passes(launch, program.chip, target)
        return known[key]

    return instrument(program, cleared=set(filter(is_cleared, program.launches)))


def _is_worth_rehearsing(launch: Launch) -> bool:
    kernel = launch.kernel
    is_large = any(param.size >= _WORTH_REHEARSING for param in kernel.params)
    return (
        is_large
        and kernel.stays_in_bounds
        and not (launch.sites or kernel.library)
        and keeps_shadows(launch)
        and not decides_anything(kernel, kernel.params)
    )


def _passes(launch: Launch, chip: Chip, target: Host) -> bool:
    """A finding is left for the real run to make, at its place in the program."""
    blanks = {
        x.storage: Storage(Role.ARGUMENT, x.storage.backing_bytes, str(x), launch.source)
        for x in launch.operands
    }
    operands = tuple(dataclasses.replace(x, storage=blanks[x.storage]) for x in launch.operands)
    arguments = tuple(Tensor(storage, U8, (storage.nbytes,)) for storage in blanks.values())
    alone = Program("rehearsal", chip, arguments, (), (dataclasses.replace(launch, operands=operands),))
    checked = instrument(alone, for_any_data=True)
    try:
        with ledger(checked) as extra:
            Executor(checked, target)([*(np.zeros(x.shape, np.uint8) for x in arguments), *extra], threads=1)
    except SanitizerError:
        return False
    return True
