"""The chip: its description, instruction set, programs and their execution. Knows neither JAX nor MLIR."""
