"""A program, with each translation of it that a run has asked for."""

from __future__ import annotations

from collections.abc import Sequence

from xpujax.runtime.dtypes import Array
from xpujax.runtime.executor import Executor
from xpujax.runtime.native.host import host
from xpujax.runtime.native.kernel import translate
from xpujax.runtime.options import Options
from xpujax.runtime.program import Program


class LoadedProgram:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._executors: dict[str, Executor] = {}

    def executor(self, options: Options) -> Executor:
        if options.host_cpu not in self._executors:
            self._executors[options.host_cpu] = Executor(self.program, options.host_cpu)
        return self._executors[options.host_cpu]

    def run(self, arguments: Sequence[Array], options: Options) -> list[Array]:
        """`arguments` are contiguous and of the program's types. Donated ones are overwritten."""
        return self.executor(options)(arguments, options.threads)

    def llvm_text(self, options: Options) -> str:
        first_launches = {launch.kernel: launch for launch in reversed(self.program.launches)}
        return "\n\n".join(
            f"; {launch.name}  # {launch.source.short()}\n{translate(kernel, host(options.host_cpu)).function.text()}"
            for kernel, launch in reversed(first_launches.items())
        )
