"""What each of Pallas's primitives does, as JAX code over effects. Importing this registers the rules."""

from xpujax.pallas.rules import control, copies, random_bits, refs, values

__all__ = ["control", "copies", "random_bits", "refs", "values"]
