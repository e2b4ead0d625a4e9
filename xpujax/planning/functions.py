"""`xpujax.search`: the candidates are the programs that a function builds."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import enum
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xpujax.backend import PLATFORM
from xpujax.planning.choices import HARDWARE, Choice, Grid, candidates
from xpujax.planning.driver import PlanSearch
from xpujax.planning.outcome import Attempt, Cutoffs
from xpujax.planning.ranking import Ranking
from xpujax.runtime.errors import OptionError, OutOfMemoryError
from xpujax.runtime.options import current_options
from xpujax.runtime.units import format_bytes
from xpujax.settings import options

_NOT_FOR_WORKERS = ("threads", "cache_dir", "devices")


def search(
    build: Callable[..., Any],
    choices: Grid | Iterable[Grid],
    *,
    work: Callable[..., float] | None = None,
    max_seconds: float | None = None,
    prune: bool = True,
) -> Ranking:
    """Estimates `build(**choice)`, a lowered program, for each combination of the choices. The best is first.

    With `work(**choice)`, the best does the most work a second. A plan that takes longer than `max_seconds`
    comes last, with those that do not fit or compile. `chip` and `devices` also set those options.
    """
    listed = candidates(choices)
    _check_parameters(build, listed)
    return PlanSearch(BuildJob(build), listed, work, max_seconds, prune, home=build).run()


def _check_parameters(build: Callable[..., Any], choices: Sequence[Choice]) -> None:
    for choice in {tuple(choice): choice for choice in choices}.values():
        try:
            inspect.signature(build).bind(**_arguments(build, choice))
        except TypeError as error:
            name = getattr(build, "__name__", "the function")
            raise OptionError(
                f"{name} cannot be called with {', '.join(choice) or 'nothing'}: {error}"
            ) from None


def _arguments(build: Callable[..., Any], choice: Choice) -> Choice:
    parameters = inspect.signature(build).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: x for name, x in choice.items() if name not in HARDWARE or name in parameters or takes_all}


class _JaxSettings:
    """JAX's configuration as it is now. Unpickling it sets them in the worker."""

    def __reduce__(self) -> tuple[Any, ...]:
        jax, plain = sys.modules.get("jax"), bool | int | float | str | enum.Enum | None
        values = jax.config.values if jax else {}
        return _configure, ([(name, x) for name, x in sorted(values.items()) if isinstance(x, plain)],)


def _configure(settings: list[tuple[str, Any]]) -> None:
    import jax

    present = jax.config.values
    for name, value in settings:
        is_set_by_the_job = name == "jax_platforms" and os.environ.get("JAX_PLATFORMS") == PLATFORM
        if present.get(name, value) != value and not is_set_by_the_job:
            jax.config.update(name, value)


class BuildJob:
    """Builds under the options, the JAX configuration and the mesh that were in force when it was made."""

    needs_fresh_process = False

    def __init__(self, build: Callable[..., Any]) -> None:
        self._settings = _JaxSettings()  # first, since unpickling an array starts JAX's backend
        self._build = build
        jax = sys.modules.get("jax")
        self._mesh = jax.sharding.get_abstract_mesh() if jax else None
        now, from_variables = current_options(), contextvars.Context().run(current_options)
        names = (field.name for field in dataclasses.fields(now) if field.name not in _NOT_FOR_WORKERS)
        self._options = {x: getattr(now, x) for x in names if getattr(now, x) != getattr(from_variables, x)}
        self._devices = now.devices

    def environment(self, choice: Choice) -> dict[str, str]:
        if "devices" not in choice and self._devices == 1:
            return {}
        return {"JAX_PLATFORMS": PLATFORM, "XPUJAX_DEVICES": str(choice.get("devices", self._devices))}

    def prepare(self) -> None:
        pass

    def attempt(self, choice: Choice, cutoffs: Cutoffs) -> Attempt:
        import jax

        jax.clear_caches()  # a trace of an earlier candidate would hide a global that `build` sets
        chosen = self._options | {name: x for name, x in choice.items() if name == "chip"}
        mesh = self._mesh
        with options(**chosen):
            with (
                jax.sharding.use_abstract_mesh(mesh) if mesh and not mesh.empty else contextlib.nullcontext()
            ):
                built = self._build(**_arguments(self._build, choice))
            return _estimate(built, cutoffs)


class LoadedBuildJob(BuildJob):
    """For a function that the worker gets by calling `load`."""

    def __init__(self, load: Callable[[], Callable[..., Any]], choices: Sequence[Choice]) -> None:
        super().__init__(load)
        self._names = list(dict.fromkeys(map(tuple, choices)))

    def prepare(self) -> None:
        self._build = self._build()
        _check_parameters(self._build, [dict.fromkeys(names) for names in self._names])


def _estimate(lowered: Any, cutoffs: Cutoffs) -> Attempt:
    from xpujax.frontend.stages import Lowered
    from xpujax.planning.bounds import lower_bounds

    if not isinstance(lowered, Lowered):
        kind = f"{type(lowered).__module__}.{type(lowered).__qualname__}".removeprefix("builtins.")
        raise TypeError(f"the function must give xpujax.jit(f).lower(...), but gave a {kind}")
    (nbytes, floor), chip = lower_bounds(lowered), lowered.options.chip
    if nbytes > chip.main.capacity:
        sizes = f"{format_bytes(nbytes)}, but {chip.name} has {format_bytes(chip.main.capacity)}"
        error = OutOfMemoryError(f"pruned: its arguments alone need {sizes}", nbytes, chip.main.capacity)
        return Attempt(error=error)
    if cutoffs.rule_out(floor):
        return Attempt(floor=floor)
    report = None
    try:
        report = lowered.report()
        if not report.fits:
            lowered.compile()  # its error says what fills the memory
    except Exception as error:
        return Attempt(report, error, floor)
    return Attempt(report, None, floor)
