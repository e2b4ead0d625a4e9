"""Traces a jaxpr over refs again, as a JAX function whose only trace of them is its `effects`.

Arithmetic is bound as it stands, so JAX's lowering and the compiler's rules serve it as they do any other.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from xpujax import jax_private
from xpujax.lowering.expand.registry import Unsupported
from xpujax.lowering.ir.effects import MemoryKind, RefMemory
from xpujax.pallas.views import RefView
from xpujax.runtime.errors import CompileError, XpuError
from xpujax.runtime.ir.dtypes import I64
from xpujax.runtime.ir.source import Frame, Source

_Rule = TypeVar("_Rule", bound=Callable[..., Any])
# By primitive. A rule takes the `GridStep`, the operands and the parameters.
_RULES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Call:
    """What all the steps of a kernel have in common."""

    name: str
    caller: Source
    mesh: Mapping[Any, int]  # the axes of the `shard_map` around it
    is_on_tpu: bool  # as `present_as` says
    has_checks: bool  # as `pl.enable_debug_checks` says
    checks_bounds: bool  # as the compiler's parameters say
    generator: RefView  # the state of `pltpu.prng_random_bits`
    barrier: RefView
    core_axis_name: Any = None


@dataclass(frozen=True)
class GridStep:
    """One step of the grid, which leaves out the axes that `vmap` added."""

    call: Call
    ids: Sequence[Any]
    sizes: Sequence[Any]
    axis_names: Sequence[Any]
    chip: Any  # its partition
    core: Any
    line: Source  # of the primitive at hand

    def position(self) -> dict[Any, Any]:
        """The chip's index along each axis of the mesh."""
        return unravel(self.chip, self.call.mesh)

    def run(self, jaxpr: Any, *arguments: Any) -> list[Any]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        variables = [*inner.constvars, *inner.invars]
        consts = () if len(arguments) == len(variables) else jaxpr.consts
        known = dict(zip(variables, [*consts, *arguments], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for eqn in inner.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
                results = self._apply(eqn, [read(atom) for atom in eqn.invars])
            known.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
        return [read(atom) for atom in inner.outvars]

    def _apply(self, eqn: Any, operands: Sequence[Any]) -> Any:
        primitive = eqn.primitive
        if _is_arithmetic(eqn):
            return primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
        frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
        line = Source(tuple(Frame(x.file_name, x.line_num, x.function_name) for x in frames))
        line = line.called_from(self.call.caller)
        with refusing(line, self.call.name, primitive.name):
            if primitive.name not in _RULES:
                raise Unsupported("a matrix unit has no instruction for it")
            return _RULES[primitive.name](dataclasses.replace(self, line=line), *operands, **eqn.params)


def unravel(index: Any, sizes: Mapping[Any, int]) -> dict[Any, Any]:
    """The first axis takes all that is left, so that an index out of range stays so."""
    position = {}
    for name in reversed(list(sizes)[1:]):
        index, position[name] = lax.div(index, np.int32(sizes[name])), lax.rem(index, np.int32(sizes[name]))
    return position | dict.fromkeys(list(sizes)[:1], index)


@contextlib.contextmanager
def refusing(source: Source, kernel: str, what: str) -> Iterator[None]:
    """Pallas changes with every release, so a form that a rule does not expect is refused like any other."""
    try:
        yield
    except XpuError:
        raise
    except Unsupported as reason:
        raise refusal(source, kernel, what, reason) from None
    except (AssertionError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        raise refusal(source, kernel, what, f"not in this form ({error})") from error


def refusal(source: Source, kernel: str, what: str, reason: object) -> CompileError:
    return CompileError(f"{source}: Pallas kernel {kernel}: {what} is not supported: {reason}")


def _is_arithmetic(eqn: Any) -> bool:
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name.startswith("random_") and not any(map(jax_private.is_pallas_key, avals)):
        return True
    bodies = list(core.jaxprs_in_params(eqn.params))
    # Calls and control flow need their rules only for what is inside.
    is_ours = eqn.primitive.name in _RULES and (not bodies or eqn.primitive.name.startswith("run_"))
    if eqn.effects or is_ours or any(map(is_ref, avals)) or "branches_platforms" in eqn.params:
        return False
    return _has_lowering(eqn.primitive) and all(_is_arithmetic(x) for body in bodies for x in body.eqns)


@functools.cache
def _has_lowering(primitive: Any) -> bool:
    """Pallas's `bitcast` and SparseCore's have one name, so a name alone would not do."""
    return primitive in jax_private.primitives().values()


def is_ref(aval: Any) -> bool:
    return hasattr(aval, "inner_aval")


def is_semaphore(aval: Any) -> bool:
    return "sem" in str(aval.dtype)


def scratch_view(aval: Any, name: str, source: Source) -> RefView:
    if is_semaphore(aval):
        return RefView.whole(RefMemory(name, MemoryKind.SEMAPHORE, I64, tuple(aval.shape), source))
    return RefView.of(aval, name, MemoryKind.BUFFER, source)


def memory_space(aval: Any) -> str:
    space = getattr(aval, "memory_space", None)
    return str(getattr(space, "memory_space", space))  # it may name a mesh of cores as well


def is_global(aval: Any) -> bool:
    return memory_space(aval) in ("any", "hbm", "host")


def argument_names(jaxpr: Any, roles: Sequence[str]) -> list[str]:
    """Those of the last arguments. One that has no name of its own, as in `*refs`, goes by its role."""
    given = [*[""] * len(roles), *(jaxpr.debug_info.arg_names or ())][-len(roles) or None :]
    names = (re.sub(r"^(args|refs|_)(\[.*)?$|\W+$", "", name) for name in given)
    return [re.sub(r"\W+", "_", name) or role for role, name in zip(roles, names, strict=False)]


def definition(jaxpr: Any) -> Source:
    """The first line of the function that `jaxpr` was traced from."""
    info = jaxpr.debug_info
    return Source((Frame(info.func_filename, info.func_lineno, info.func_name),) * bool(info.func_lineno))


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register
