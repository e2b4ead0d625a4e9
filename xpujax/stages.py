"""A program on its way to the chip: lowered, then compiled. Both front doors lead here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpujax.lowering import importer
from xpujax.lowering.expand.registry import RULES
from xpujax.lowering.pipeline import STAGES, Pass, run_passes
from xpujax.runtime.dtypes import Array
from xpujax.runtime.loaded import LoadedProgram
from xpujax.runtime.memory import aligned_copy
from xpujax.runtime.options import Options, current_options
from xpujax.runtime.program import Program, Tensor
from xpujax.runtime.program_verify import check_fits


class Lowered:
    """A StableHLO module, for the chip and options in force when it was made. Passes run on demand."""

    def __init__(
        self,
        module: Any,
        *,
        options: Options | None = None,
        jaxpr: object = None,
        amend: Callable[[importer.Module], importer.Module] = lambda imported: imported,
    ) -> None:
        self._module, self._jaxpr, self._amend = module, jaxpr, amend
        self._options = options or current_options()
        self._lock = threading.Lock()
        self._passes: list[Pass] | None = None

    @property
    def passes(self) -> list[Pass]:
        """Each pass as it ran, with its `name`, `seconds`, `as_text()` and `diff()`."""
        with self._lock:
            if self._passes is None:
                imported = self._amend(importer.import_module(self._module, RULES))
                self._passes = list(run_passes(imported, self._options))
            return self._passes

    @property
    def program(self) -> Program:
        program = self.passes[-1].after
        assert isinstance(program, Program)
        return program

    def as_text(self, stage: str = "program") -> str:
        """One of "jaxpr", "stablehlo", "graph", "fused", "kernels", "program" and "llvm"."""
        name = stage.strip().lower()
        if name in STAGES:
            return next(each for each in self.passes if each.name == STAGES[name]).as_text()
        if name == "jaxpr":
            if self._jaxpr is None:
                raise ValueError("this program came as StableHLO, so it has no jaxpr")
            return str(self._jaxpr)
        if name == "stablehlo":
            return importer.module_text(self._module)
        if name == "llvm":
            return LoadedProgram(self.program).llvm_text(current_options())
        raise ValueError(f"no stage {stage!r}; there are jaxpr, stablehlo, {', '.join(STAGES)} and llvm")

    def compile(self) -> Executable:
        """Raises `OutOfMemoryError` if the program does not fit. Native code waits for the first run."""
        check_fits(self.program)
        return Executable(LoadedProgram(self.program))


class Executable:
    """Takes flat arguments of the module's own types, and gives a list of NumPy arrays."""

    def __init__(self, loaded: LoadedProgram) -> None:
        self.loaded = loaded

    def __call__(self, *arguments: Any) -> Any:
        return self.run(arguments)

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        program = self.loaded.program
        if len(arguments) != len(program.arguments):
            raise TypeError(f"{program.name} takes {len(program.arguments)} arguments, not {len(arguments)}")
        arrays = [
            _checked(position, argument, tensor, position in program.donated)
            for position, (argument, tensor) in enumerate(zip(arguments, program.arguments, strict=True))
        ]
        return self.loaded.run(arrays, current_options())


def _checked(position: int, argument: Any, tensor: Tensor, is_donated: bool) -> Array:
    is_scalar = type(argument) in (bool, int, float, complex)
    array = np.asarray(argument, tensor.dtype.numpy if is_scalar else None, order="C")
    if array.dtype != tensor.dtype.numpy or array.shape != tensor.shape:
        raise TypeError(
            f"argument {position} is {array.dtype}{list(array.shape)}, but was compiled as {tensor}"
        )
    # The caller's memory may be shared with other arrays, so the chip is given a copy to overwrite.
    return aligned_copy(array) if is_donated else array


def from_stablehlo(text: str | bytes) -> Lowered:
    """Lowers a StableHLO module, given as text or as a portable artifact."""
    return Lowered(importer.parse(text))
