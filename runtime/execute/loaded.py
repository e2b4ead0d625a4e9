"""A program that is ready to run, with the native code that its runs have needed so far."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TextIO

from xpujax.runtime.collector import collector_paused
from xpujax.runtime.cost.probes import Probes
from xpujax.runtime.cost.trips import Choices, assumed_order
from xpujax.runtime.debug.log import Log, debug_stream
from xpujax.runtime.debug.nan import NanCheck
from xpujax.runtime.debug.watch import Watcher, operands_of
from xpujax.runtime.execute import profile
from xpujax.runtime.execute.exchange import Exchange
from xpujax.runtime.execute.executor import Executor, Observer, Run
from xpujax.runtime.execute.placeholder import Placeholder
from xpujax.runtime.execute.rehearsal import sanitized
from xpujax.runtime.execute.watch import Watch
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.program import (
    Branch,
    Loop,
    Program,
    Role,
    Step,
    aligned,
    walk,
)
from xpujax.runtime.ir.source import UNKNOWN, Source, caller_source
from xpujax.runtime.native.host import Host, host
from xpujax.runtime.native.kernel import translate
from xpujax.runtime.native.rewrites import HOST_REWRITES, rewrite_texts, rewritten_program
from xpujax.runtime.options import Options
from xpujax.runtime.report.totals import Report, Tally, build_report
from xpujax.runtime.sanitize import ledger


class LoadedProgram:
    """`lowered` is whatever made the program; reports pass it on to the viewer."""

    def __init__(
        self, program: Program, lowered: object = None, disabled_passes: Collection[str] = ()
    ) -> None:
        self.program, self.lowered = program, lowered
        self.eager = False  # an eager op is compiled once for all lines, so each run takes its caller's
        self._disabled_rewrites = tuple(name for name in HOST_REWRITES if name in disabled_passes)
        self._executors: dict[tuple[str, bool, Program, bool], Executor] = {}  # by what a run asks for
        self._exchanges: dict[Host, Exchange] = {}
        self.is_sharded = len(program.chips) > 1
        self.needs_exchange = self.is_sharded or any(launch.kernel.peers for launch in program.launches)
        self.donated = sorted(program.donated)
        given = (program.arguments[position].storage for position in self.donated)
        self.donated_bytes = sum(aligned(x.nbytes) for x in given if not x.on_host)
        self.own_bytes = program.global_bytes - program.role_bytes(Role.ARGUMENT)  # beside its arguments
        self._decided_by_data = _decided_by_data(program)

    @functools.cached_property
    def _probes(self) -> Probes:
        return Probes(self.program)

    def _target(self, options: Options) -> Host:
        return host(options.host_cpu, self._disabled_rewrites)

    def executor(self, options: Options, probes: Probes | None = None, is_watched: bool = False) -> Executor:
        """A run that `is_watched` has to make each launch of the program, so its loops are not merged."""
        program = probes.program if probes else self.program
        key = options.host_cpu, options.sanitize, program, is_watched or options.sanitize
        if key not in self._executors:
            target = self._target(options)
            if options.sanitize:
                program = sanitized(program, target)
            elif not is_watched:
                program = rewritten_program(program, target)
            same = (x for x in list(self._executors.values()) if x.program is program and x.target == target)
            self._executors[key] = next(same, None) or Executor(program, target)
        return self._executors[key]

    def run(
        self,
        arguments: Sequence[Sequence[Any]],
        options: Options,
        held_by_others: int = 0,
        observers: Sequence[Observer] = (),
        commit: Callable[[], None] | None = None,
    ) -> list[list[Any]]:
        """Takes and gives a list for each chip. Arguments are contiguous arrays of the program's types.

        A skip-run ignores them and gives placeholders. `held_by_others` is the global memory that other
        arrays take, for the profile's peak. Donated arguments are overwritten, but only after `commit` has
        been called: by then nothing can refuse the run.
        """
        if options.is_plain and not (
            self.needs_exchange or options.sanitize or profile.open_profiles or observers
        ):
            return [self.executor(options)(arguments[0], options.threads, (), commit)]
        caller = caller_source() if self.eager else UNKNOWN
        tally = Tally(self.program, self.lowered, 1, None, caller, held_by_others)
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(debug_stream(options)) if options.debug_level else None
            if options.skip_run:
                if commit:
                    commit()
                results = self._skip(options, Log(self.program, options, caller, stream) if stream else None)
            else:
                probes = self._probes if profile.open_profiles else None
                executor = self.executor(options, probes, bool(observers) or not options.is_plain)
                exchange = self._exchange(executor.target)
                extra = stack.enter_context(ledger(executor.program))
                runs = stack.enter_context(executor.runs(options.threads))
                if commit:
                    commit()
                counters = [probes.blank() if probes else [] for _ in runs]
                for run, own, blank in zip(runs, arguments, counters, strict=True):
                    run.bind([*own, *blank, *extra])
                watches = [[*self._watch(run, options, caller, stream), *observers] for run in runs]
                exchange.run(runs, watches, functools.partial(_reduce, options, caller), options.sanitize)
                results = [run.results() for run in runs]
                if probes:
                    tally = self._slowest(tally, runs, list(map(probes.read, counters)))
                elif profile.open_profiles:
                    return results  # another thread opened it after this run began
        profile.record(tally)
        return results

    def _exchange(self, target: Host) -> Exchange:
        if target not in self._exchanges:
            self._exchanges[target] = Exchange(self.program, target)
        return self._exchanges[target]

    def _watch(self, run: Run, options: Options, caller: Source, stream: TextIO | None) -> list[Observer]:
        watchers: list[Watcher] = [Log(self.program, options, caller, stream, run.chip)] if stream else []
        watchers += _nan_check(self.program, options, caller)
        return [Watch(self.program, run.program, watchers)] if watchers else []

    def _slowest(self, tally: Tally, runs: Sequence[Run], in_kernels: Sequence[Choices]) -> Tally:
        """`tally`, with the loop trips and the branches of the chip that took longest."""
        own = self._decided_by_data
        ran = _decided_by_data(runs[0].program) if own else []  # the same steps, with any checks added
        distinct = {}
        for run, counted in zip(runs, in_kernels, strict=True):
            counts = run.counts() if ran else {}
            choices = {**{step: counts[twin] for step, twin in zip(own, ran, strict=True)}, **counted}
            distinct[tuple(map(tuple, choices.values()))] = choices
        tallies = [dataclasses.replace(tally, choices=choices) for choices in distinct.values()]
        if len(tallies) == 1:
            return tallies[0]
        return max(tallies, key=lambda each: build_report([each], self.program.chip).seconds)

    def _skip(self, options: Options, log: Watcher | None) -> list[list[Any]]:
        if log:
            for step in assumed_order(self.program.steps, self.program.chip):
                operands = operands_of(step)
                log.before(step, operands)
                log.after(step, operands)
        results = [Placeholder(tensor.shape, tensor.dtype.numpy, options) for tensor in self.program.results]
        return [results.copy() for _ in self.program.chips]

    def report(self) -> Report:
        """One run, as a skip-run would count it."""
        with collector_paused():
            return build_report([Tally(self.program, self.lowered)], self.program.chip)

    def rewrite_texts(self, options: Options) -> dict[str, str]:
        return rewrite_texts(self.program, self._target(options))

    def llvm_text(self, options: Options) -> str:
        first_launches = {launch.kernel: launch for launch in reversed(self.program.launches)}
        return "\n\n".join(
            f"; {launch.name}  # {launch.source.short()}\n"
            + translate(kernel, self._target(options)).function.text()
            for kernel, launch in reversed(first_launches.items())
        )


def _run_once(options: Options, program: Program, arguments: Sequence[Array]) -> None:
    Executor(program, host(options.host_cpu))(arguments, options.threads)


def _nan_check(program: Program, options: Options, caller: Source) -> list[Watcher]:
    if not (options.check_nan or options.check_inf):
        return []
    return [NanCheck(program, options, caller, functools.partial(_run_once, options))]


def _reduce(options: Options, caller: Source, executor: Executor, arguments: Sequence[Array]) -> None:
    """A collective's sums can make a NaN as any kernel's can."""
    watchers = _nan_check(executor.program, options, caller)
    executor(
        arguments, options.threads, [Watch(executor.program, executor.program, watchers)] if watchers else ()
    )


def _decided_by_data(program: Program) -> list[Step]:
    return [step for step in walk(program.steps) if isinstance(step, Loop | Branch)]
