"""One module's way through the pipeline, kept so that every stage can be shown."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from xpujax.lowering import importer, program_cache
from xpujax.lowering.dump import dump
from xpujax.lowering.expand.registry import RULES
from xpujax.lowering.ir.graph import Graph
from xpujax.lowering.module_passes import Edited
from xpujax.lowering.pipeline import STAGES, run_passes
from xpujax.lowering.runner import Pass
from xpujax.runtime.collector import collector_paused
from xpujax.runtime.execute.loaded import LoadedProgram
from xpujax.runtime.forks import forks_wait
from xpujax.runtime.ir.program import Program
from xpujax.runtime.options import Options, current_options


class Compilation:
    """A StableHLO module, for the chip and options in force when it was made. Passes run on demand."""

    def __init__(
        self,
        module: Any,
        *,
        options: Options | None = None,
        jaxpr: object = None,
        text: str = "",
        amend: Callable[[importer.Module], importer.Module] = lambda imported: imported,
        edited: Edited | None = None,
    ) -> None:
        self.module, self.jaxpr, self._amend = module, jaxpr, amend
        self._edited = edited or Edited(module, [], [])  # by the user's passes, before it came here
        self.text = text  # what the module was parsed from; ops that name no source have its lines
        self.options = options or current_options()
        self._lock = threading.RLock()
        self._passes: list[Pass] | None = None
        self._program: Program | None = None

    @functools.cached_property
    def _imported(self) -> importer.Module:
        return self._amend(importer.import_module(self.module, RULES))

    @property
    def passes(self) -> list[Pass]:
        """Each pass as it ran, with its `name`, `seconds`, `as_text()` and `diff()`."""
        with forks_wait(), self._lock, collector_paused():
            if self._passes is None:
                imported = self._imported
                passes: Iterator[Pass] = itertools.chain(
                    self._edited.passes, run_passes(imported, self.options)
                )
                if self.options.dump_to:
                    passes = dump(self.options, imported.name, self.module, self.jaxpr, passes)
                self._passes = list(passes)
            return self._passes

    @property
    def imported(self) -> Graph:
        graph = self.passes[len(self._edited.passes)].before
        assert isinstance(graph, Graph)
        return graph

    @property
    def last_stage(self) -> Program:
        """What `passes` end in. If `program` came from disk, this is its twin."""
        program = self.passes[-1].after
        assert isinstance(program, Program)
        return program

    @property
    def program(self) -> Program:
        with forks_wait(), self._lock, collector_paused():
            if self._program is None:
                key = None if self._passes else program_cache.key_of(self._imported, self.options)
                self._program = program_cache.load(key, self.options.chip) if key else None
                if self._program is None:
                    self._program = self.last_stage
                    if key:
                        program_cache.save(key, self._program)
            return self._program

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
            loaded = LoadedProgram(self.program, disabled_passes=self.options.disable_passes)
            return loaded.llvm_text(current_options())
        raise ValueError(f"no stage {stage!r}; there are jaxpr, stablehlo, {', '.join(STAGES)} and llvm")
