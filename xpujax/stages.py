"""A program on its way to the chip: lowered, then compiled. Both front doors lead here."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xpujax.lowering import importer
from xpujax.lowering.dump import dump
from xpujax.lowering.expand.registry import RULES
from xpujax.lowering.pipeline import STAGES, Pass, run_passes
from xpujax.runtime.cost.report import Report
from xpujax.runtime.dtypes import Array
from xpujax.runtime.loaded import LoadedProgram
from xpujax.runtime.memory import aligned_copy
from xpujax.runtime.options import Options, current_options
from xpujax.runtime.program import Program, Tensor
from xpujax.runtime.program_verify import check_fits


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A compile keeps nearly all that it makes, so the cycle collector would double its time for nothing."""
    if was_on := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Lowered:
    """A StableHLO module, for the chip and options in force when it was made. Passes run on demand."""

    def __init__(
        self,
        module: Any,
        *,
        options: Options | None = None,
        jaxpr: object = None,
        text: str = "",
        amend: Callable[[importer.Module], importer.Module] = lambda imported: imported,
    ) -> None:
        self.module, self.jaxpr, self._amend = module, jaxpr, amend
        self.text = text  # what the module was parsed from; ops that name no source have its lines
        self.options = options or current_options()
        self._lock = threading.Lock()
        self._passes: list[Pass] | None = None

    @property
    def passes(self) -> list[Pass]:
        """Each pass as it ran, with its `name`, `seconds`, `as_text()` and `diff()`."""
        with self._lock, _collector_paused():
            if self._passes is None:
                imported = self._amend(importer.import_module(self.module, RULES))
                passes = run_passes(imported, self.options)
                if self.options.dump_to:
                    passes = dump(self.options, imported.name, self.module, self.jaxpr, passes)
                self._passes = list(passes)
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
            if self.jaxpr is None:
                raise ValueError("this program came as StableHLO, so it has no jaxpr")
            return str(self.jaxpr)
        if name == "stablehlo":
            return importer.module_text(self.module)
        if name == "llvm":
            return LoadedProgram(self.program).llvm_text(current_options())
        raise ValueError(f"no stage {stage!r}; there are jaxpr, stablehlo, {', '.join(STAGES)} and llvm")

    def compile(self) -> Executable:
        """Raises `OutOfMemoryError` if the program does not fit. Native code waits for the first run."""
        check_fits(self.program)
        return Executable(LoadedProgram(self.program, self))

    def report(self) -> Report:
        """The report that `compile().report()` gives, even if the program does not fit."""
        return LoadedProgram(self.program, self).report()


class Executable:
    """Takes flat arguments of the module's own types, and gives a list of NumPy arrays."""

    def __init__(self, loaded: LoadedProgram) -> None:
        self.loaded = loaded

    def __call__(self, *arguments: Any) -> Any:
        return self.run(arguments)

    def report(self) -> Report:
        """What one call would launch, its estimated time and its peak memory. Nothing runs."""
        return self.loaded.report()

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        program, options = self.loaded.program, current_options()
        if len(arguments) != len(program.arguments):
            raise TypeError(f"{program.name} takes {len(program.arguments)} arguments, not {len(arguments)}")
        arrays = [
            _checked(position, argument, tensor, options.skip_run)
            for position, (argument, tensor) in enumerate(zip(arguments, program.arguments, strict=True))
        ]
        # The caller's memory may be shared with other arrays, so the chip is given a copy to overwrite.
        for position in () if options.skip_run else program.donated:
            arrays[position] = aligned_copy(arrays[position])
        return self.run_in_place(arrays, options)

    def run_in_place(self, arrays: Sequence[Array], options: Options) -> list[Any]:
        """`arrays` are contiguous and of the program's types. Donated ones are overwritten."""
        return self.loaded.run(arrays, options)


def _checked(position: int, argument: Any, tensor: Tensor, skip_run: bool) -> Any:
    if not (skip_run and hasattr(argument, "shape")):
        is_scalar = type(argument) in (bool, int, float, complex)
        array = np.asarray(argument, tensor.dtype.numpy if is_scalar else None, order="C")
        if array.dtype == object and hasattr(argument, "shape"):
            raise no_data(position, argument)
        argument = array
    if argument.dtype != tensor.dtype.numpy or argument.shape != tensor.shape:
        raise TypeError(
            f"argument {position} is {argument.dtype}{list(argument.shape)}, but was compiled as {tensor}"
        )
    return argument


def no_data(position: int, argument: Any) -> TypeError:
    return TypeError(
        f"argument {position} is a {type(argument).__name__}, which holds no data; "
        "pass an array, or use lower() or options(skip_run=True)"
    )


def from_stablehlo(text: str | bytes) -> Lowered:
    """Lowers a StableHLO module, given as text or as a portable artifact."""
    readable = text.decode(errors="replace") if isinstance(text, bytes) else text
    return Lowered(importer.parse(text), text="" if "\0" in readable else readable)
