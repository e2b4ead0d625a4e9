"""`xpujax.compare`: runs a function on the chip and checks each kernel against the CPU."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from xpujax.comparison.findings import Comparison, Difference, KernelCheck, Mismatch, mismatch, relative_error
from xpujax.comparison.isolate import Excerpt
from xpujax.comparison.naming import named_outputs, with_names
from xpujax.comparison.reference import Reference, Tracked, on_host
from xpujax.frontend.computation import Computation
from xpujax.lowering.ir.labels import Labels, following
from xpujax.presentation import answering
from xpujax.runtime.errors import OptionError
from xpujax.runtime.execute.executor import Run
from xpujax.runtime.ir.dtypes import Array
from xpujax.runtime.ir.program import Action, Program, Storage, outputs
from xpujax.runtime.ir.source import caller_source, is_library
from xpujax.runtime.options import current_options, options


def compare(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Calls `fun` on the chip, and checks each kernel against XLA's CPU backend on that kernel's own inputs.

    Arrays among the arguments are traced; anything else is passed as it is.
    """
    settings = current_options()
    if settings.skip_run:
        raise OptionError("compare needs values, and a skip-run computes none")
    closed, arrays = _trace(fun, args, kwargs)
    name = getattr(fun, "__name__", type(fun).__name__).strip("<>")
    computation = Computation(with_names(closed), name, caller_source())
    labels: Labels = {}
    with jax.default_device(jax.devices("cpu")[0]), np.errstate(all="ignore"):
        with following(labels):
            loaded = computation.loaded(settings)
        checker = _Checker(loaded.program, labels, computation.closed, arrays)
        computation.run([*computation.consts, *arrays], loaded, [checker])
        with options(debug_level=0):
            first = _diagnose(checker.first_fault) if checker.first_fault else None
    mode = "" if settings.matmul == "exact" else f" with matmul={settings.matmul}"
    kernels = [checker.checks[step] for step in checker.launches if step in checker.checks]
    title = f"{name} on {settings.chip.name}{mode}"
    return Comparison(first, kernels, title, len(checker.launches) - len(kernels))


def _trace(fun: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    leaves, tree = jax.tree.flatten((args, kwargs))
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise TypeError("compare needs arrays that hold values, not shapes or tracers")
    arrays = {
        k: leaf for k, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray | np.generic)
    }

    def call(traced: dict[int, Any]) -> Any:
        call_args, call_kwargs = jax.tree.unflatten(tree, [traced.get(k, x) for k, x in enumerate(leaves)])
        return fun(*call_args, **call_kwargs)

    with answering():
        closed = jax.make_jaxpr(call)(arrays)
    return closed, [
        np.asarray(x, aval.dtype) if isinstance(aval.dtype, np.dtype) else x
        for x, aval in zip(arrays.values(), closed.in_avals, strict=True)
    ]


@dataclass(frozen=True)
class _Stored:
    """A value as a launch wrote it."""

    step: Action
    time: int  # launches before it, of any kernel
    launch: int  # and of its own
    value: Any = None


@dataclass(frozen=True)
class _Fault:
    stored: _Stored
    expected: Tracked
    mismatch: Mismatch


class _Checker:
    """Observes the run, and after each launch lets the CPU go on as far as it can.

    The two take ops in different orders, so a stored value may have to wait for the CPU to reach it.
    """

    def __init__(self, program: Program, labels: Labels, closed: Any, arguments: Sequence[Any]) -> None:
        self.checks: dict[Action, KernelCheck] = {}
        self.launches: collections.Counter[Action] = collections.Counter()
        self.first_fault: _Fault | None = None
        self._time = 0
        self._outputs = named_outputs(program, labels)
        self._waiting: dict[int, collections.deque[_Stored]] = {
            name.number: collections.deque() for pairs in self._outputs.values() for name, _ in pairs
        }
        self._writers: dict[Storage, _Stored] = {}
        self._is_over = False
        self._expected: list[Tracked] = []
        self._cpu = self._run_cpu(closed, arguments)

    def before(self, run: Run, step: Action) -> None:
        pass

    def after(self, run: Run, step: Action) -> None:
        stored = _Stored(step, self._time, self.launches[step])
        self._time += 1
        self.launches[step] += 1
        self._writers.update((tensor.storage, stored) for tensor in outputs(step))
        for name, tensor in self._outputs.get(step, ()):
            self._waiting[name.number].append(dataclasses.replace(stored, value=name.read(run.view(tensor))))
        next(self._cpu, None)

    def finished(self, run: Run) -> None:
        self._is_over = True
        next(self._cpu, None)
        # What was stored under no name, such as the rows that a scan stacks up, is checked last.
        for tensor, expected in zip(run.program.results, self._expected, strict=True):
            got = run.view(tensor)
            is_plain = isinstance(expected.value, np.ndarray) and expected.value.shape == got.shape
            if is_plain and expected.value.dtype == got.dtype and tensor.storage in self._writers:
                self._check(dataclasses.replace(self._writers[tensor.storage], value=got), expected)

    def _run_cpu(self, closed: Any, arguments: Sequence[Any]) -> Generator[None]:
        given = [Tracked.given(on_host(x)) for x in arguments]
        self._expected = yield from Reference(self._meet).run(closed, given)

    def _meet(self, number: int, expected: Tracked) -> Generator[None, None, Tracked]:
        waiting = self._waiting.get(number)
        while waiting is not None and not waiting and not self._is_over:
            yield
        if not waiting:
            return expected
        stored = waiting.popleft()
        self._check(stored, expected)
        return Tracked.given(stored.value, expected.pure)

    def _check(self, stored: _Stored, expected: Tracked) -> None:
        got: Array = stored.value
        step, source = stored.step, stored.step.source
        check = self.checks.setdefault(step, KernelCheck(step.name, source.line, context=source.context))
        check.error = max(check.error, relative_error(got, expected.value, expected.slack))
        check.drift = max(check.drift, relative_error(got, expected.pure, expected.slack))
        check.unjudged += 0 if expected.slack is None else int(np.isinf(expected.slack).sum())
        if found := mismatch(got, expected.value, expected.slack):
            check.ok = False
            if self.first_fault is None or stored.time < self.first_fault.stored.time:
                self.first_fault = _Fault(stored, expected, found)


def _diagnose(fault: _Fault) -> Difference:
    step, excerpt = fault.stored.step, Excerpt(fault.expected)
    narrowed = excerpt.narrowed()
    source = narrowed.ops[-1].source if narrowed else step.source
    own_frames = dict.fromkeys(frame for frame in source.frames if not is_library(frame.file))
    return Difference(
        kernel=step.name,
        source=source.line,
        op=narrowed.ops[-1].eqn.primitive.name if narrowed else None,
        stack=tuple(f"{frame.file}:{frame.line} in {frame.function}" for frame in own_frames),
        launch=fault.stored.launch,
        count=fault.mismatch.count,
        size=fault.mismatch.size,
        worst=fault.mismatch.worst,
        reproducer=(narrowed or excerpt).save(),
        context=source.context,
    )
