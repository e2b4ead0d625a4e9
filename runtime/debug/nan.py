"""`check_nan`: stops at the first kernel that makes a NaN, and finds the op inside it that did.

The kernel is run again on the same inputs, once for each of its ops, with every other op made to give 1
where it would have made a NaN. The first op whose NaN still arrives is the culprit, so one that is
masked before it is stored is never blamed.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpujax.runtime.debug.watch import WatchedTensor
from xpujax.runtime.errors import SanitizerError, XpuError, unknown
from xpujax.runtime.ir import isa
from xpujax.runtime.ir.dtypes import I32, Array
from xpujax.runtime.ir.expr import FALSE, Expr, const, select, var
from xpujax.runtime.ir.program import Action, HostStep, Launch, Program, Role, Storage, Tensor, Transfer
from xpujax.runtime.ir.source import Source
from xpujax.runtime.ir.walk import transform, with_args
from xpujax.runtime.options import Options

_NOBODY = -1


class NumericsError(SanitizerError, FloatingPointError):
    """A kernel stored a NaN or an infinity that its inputs did not hold."""


@dataclass(frozen=True)
class _BadValue:
    name: str
    in_array: Callable[[Any], Any]
    in_kernel: Callable[[Expr], Expr]


_NAN = _BadValue("a NaN", np.isnan, lambda x: x.ne(x))
_INFINITY = _BadValue("an infinity", np.isinf, lambda x: (x - x).ne(x - x) & x.eq(x))


def _floats(operands: Sequence[WatchedTensor]) -> dict[int, Array]:
    kinds = ("float", "complex")
    return {k: x.data for k, x in enumerate(operands) if x.data is not None and x.tensor.dtype.kind in kinds}


def _bits(array: Array) -> Array:
    return array.reshape(-1).view(f"V{array.itemsize}")


class NanCheck:
    """`run` runs another program, unwatched, on these arguments."""

    def __init__(
        self,
        program: Program,
        options: Options,
        caller: Source,
        run: Callable[[Program, Sequence[Array]], object],
    ) -> None:
        self.program, self.run, self.caller = program, run, caller
        self.kinds = (_NAN, _INFINITY) if options.check_inf else (_NAN,)
        self.previous: list[WatchedTensor] = []

    def before(self, step: Action, operands: Sequence[WatchedTensor]) -> None:
        """Keeps what the step will overwrite."""
        written = {operand.tensor.storage for operand in operands if operand.is_written}
        self.previous = [
            dataclasses.replace(x, data=x.data.copy())
            if x.data is not None and x.tensor.storage in written
            else x
            for x in operands
        ]

    def after(self, step: Action, operands: Sequence[WatchedTensor]) -> None:
        # A collective only passes on what other chips held; the kernels of its sums are checked apart.
        if isinstance(step, Transfer) or (isinstance(step, HostStep) and not step.fallback):
            return
        previous = _floats(self.previous)
        with np.errstate(invalid="ignore"):
            for kind in self.kinds:
                for position, data in _floats(operands).items():
                    if not operands[position].is_written or not (found := kind.in_array(data)).any():
                        continue
                    stored = np.flatnonzero(found.reshape(-1) & (_bits(data) != _bits(previous[position])))
                    inputs = (x for k, x in previous.items() if operands[k].is_read)
                    if stored.size and not any(kind.in_array(x).any() for x in inputs):
                        raise self._error(step, kind, position, data, int(stored[0]))

    def _error(
        self, step: Action, kind: _BadValue, position: int, data: Array, element: int
    ) -> NumericsError:
        operand, source, op = self.previous[position], step.source, step.name
        if isinstance(step, Launch) and not (step.kernel.library or step.kernel.peers):
            origin, op = self._culprit(step, kind, position, element)
            source = step.sources[origin] if origin < len(step.sources) else source
        index = [int(k) for k in np.unravel_index(element, data.shape)]
        counts = (int(np.count_nonzero(x)) for x in (np.isnan(data), np.isinf(data), data == 0))
        return NumericsError(
            f"{self.caller.called_from(source)}: {op} made {kind.name}, which kernel {step.name} stored "
            f"at {index} of {operand.name}, {operand.tensor}. The kernel's inputs held none.\n"
            + "[PRECISION] [ERROR] in {}, numel={}, num_nan={}, num_inf={}, num_zero={}".format(
                step.name, data.size, *counts
            )
        )

    def _culprit(self, launch: Launch, kind: _BadValue, position: int, element: int) -> tuple[int, str]:
        """The origin and the name of the op that made that element of that operand."""
        muted = _Muted(launch.kernel, kind)
        tensors = tuple(
            Tensor(Storage(Role.ARGUMENT, t.nbytes, str(t), launch.source), t.dtype, t.shape)
            for t in (*launch.operands, Tensor(launch.operands[0].storage, I32, ()))
        )

        def arrives(suspect: int) -> bool:
            kernel = (_Muted(launch.kernel, kind, suspect) if suspect in muted.folds else muted).kernel
            again = dataclasses.replace(launch, kernel=kernel, operands=tensors)
            arrays = [x.data.copy() if x.is_written else x.data for x in self.previous if x.data is not None]
            try:
                self.run(
                    Program("again", self.program.chip, tensors, (), (again,)),
                    [*arrays, np.array(suspect, np.int32)],
                )
            except XpuError:  # a muted value led a hand-written kernel astray
                return False
            return bool(kind.in_array(arrays[position].reshape(-1)[element]))

        if not arrives(_NOBODY):
            for suspect, number in muted.suspects.items():
                if arrives(number):
                    return suspect
        # A matrix product cannot be muted, nor a constant that is stored as it is.
        products = [step.origin for step in isa.walk(launch.kernel.body) if isinstance(step, isa.Mma)]
        return (products[0], "a matrix product") if products else (0, "an op")


class _Muted:
    """A kernel with one more parameter: the number of the only suspect that may make a bad value.

    A reduction's combiner cannot read a register, so it is muted unless it is the suspect `chosen_fold`.
    """

    def __init__(self, kernel: isa.Kernel, kind: _BadValue, chosen_fold: int = _NOBODY) -> None:
        self.kind, self.chosen, self.chosen_fold = kind, var("suspect.", I32), chosen_fold
        self.folds: set[int] = set()
        self.suspects: dict[tuple[int, str], int] = {}  # by origin and op, in the order that they run
        far, near = (isa.Buffer(f"suspect.{s.value}", s, I32, 1) for s in (isa.Space.GLOBAL, isa.Space.LOCAL))
        read = isa.Dma((), isa.Tile(near), isa.Tile(far), wait=True), isa.Load(self.chosen, isa.Tile(near))
        self.kernel = dataclasses.replace(
            kernel,
            params=(*kernel.params, far),
            buffers=(*kernel.buffers, near),
            body=(*read, *self._block(kernel.body)),
        )

    def _block(self, block: isa.Block) -> list[isa.Instruction]:
        steps = []
        for step in block:
            step = self._instruction(step)
            if not isinstance(step, isa.Signal) or step.fatal:  # what it printed is not printed again
                steps.append(isa.map_blocks(step, self._block))
        return steps

    def _instruction(self, step: isa.Instruction) -> isa.Instruction:
        mute = functools.partial(self._mute, step.origin)
        match step:
            case isa.Map():
                return dataclasses.replace(step, values=transform(step.values, mute))
            case isa.Reduce():
                values = transform(step.values, mute)
                combine = transform(step.combine, functools.partial(mute, folds=True))
                return dataclasses.replace(step, values=values, combine=combine)
            case isa.Assign() | isa.Store():
                return dataclasses.replace(step, value=transform([step.value], mute)[0])
            case (
                isa.Dma()
                | isa.Load()
                | isa.Mma()
                | isa.Signal()
                | isa.Fence()
                | isa.Send()
                | isa.Notify()
                | isa.Await()
                | isa.Barrier()
                | isa.Discard()
            ):
                return step
            case isa.For() | isa.Spread() | isa.While() | isa.If():
                return step
        raise unknown(step)

    def _mute(self, origin: int, expr: Expr, args: tuple[Expr, ...], folds: bool = False) -> Expr:
        if not expr.args or not expr.dtype.is_float:
            return with_args(expr, args)
        suspect = (origin, f"a reduction's {expr.op}") if folds else (expr.origin or origin, expr.op)
        number = self.suspects.setdefault(suspect, len(self.suspects))
        is_muted = (const(self.chosen_fold, I32) if folds else self.chosen).ne(number)
        if folds:
            self.folds.add(number)
        # A bad constant is the doing of the op that takes it.
        args = tuple(
            select(is_muted, const(1, x.dtype), x) if x.is_const and self.kind.in_array(x.value) else x
            for x in args
        )
        value = with_args(expr, args)
        inherited = (self.kind.in_kernel(x) for x in args if x.dtype.is_float and not x.is_const)
        is_made = self.kind.in_kernel(value) & ~functools.reduce(operator.or_, inherited, FALSE)
        return select(is_made & is_muted, const(1, expr.dtype), value)
