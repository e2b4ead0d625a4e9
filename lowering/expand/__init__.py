"""The rules that expand each StableHLO op into core ops. Importing a module registers its rules."""

from xpujax.lowering.expand import contraction, control, elementwise, indexing, movement, reductions, sorting

__all__ = ["contraction", "control", "elementwise", "indexing", "movement", "reductions", "sorting"]
