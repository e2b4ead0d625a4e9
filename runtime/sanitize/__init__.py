"""The sanitizers: checks that are written into kernels as more instructions, and translated with them.

Each first tries to prove from the instructions that nothing can go wrong, and keeps shadow state only
for the buffers where it cannot.
"""

from xpujax.runtime.sanitize.instrumentation import instrument, ledger

__all__ = ["instrument", "ledger"]
