"""All settings: one frozen dataclass, filled from the environment and overridden per context."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xpujax.runtime.debug_level import parse_level
from xpujax.runtime.errors import OptionError, XpuError
from xpujax.runtime.files import guard
from xpujax.runtime.internals import rely_on
from xpujax.runtime.machine.chip import Chip, load_chip, shipped_chips
from xpujax.runtime.units import parse_count

_MAX_THREADS = 1024
_MAX_DEVICES = 16_384
_MAX_TRIPS = 10**12
_TRUE = ("1", "true", "yes", "on")


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _flag(value: Any) -> bool:
    if _word(value) not in (*_TRUE, "0", "false", "no", "off"):
        raise ValueError("expected 1 or 0 (or true, false, yes, no, on, off)")
    return _word(value) in _TRUE


def _whole(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        with contextlib.suppress(ValueError):
            if least <= (number := parse_count(str(value))) <= most:
                return number
        raise ValueError(f"expected a whole number from {least} to {most}")

    return parse


class TripsByLine(NamedTuple):
    """The lengths of loops on data: at some lines, each as FILE:LINE, and at all others."""

    lines: tuple[tuple[str, int], ...]
    others: int | None

    def __str__(self) -> str:
        return ", ".join(
            [*(f"{line}={n}" for line, n in self.lines), *[str(self.others)] * (self.others is not None)]
        )


def _trips(value: Any) -> int | TripsByLine | None:
    if value is None or isinstance(value, TripsByLine):
        return value
    if isinstance(value, Mapping):
        value = ",".join(f"{line}={count}" for line, count in value.items())
    count = _whole(0, _MAX_TRIPS)
    if ":" not in str(value):
        return count(value)
    lines, others = {}, None
    # A comma before three digits that no name follows is part of a number.
    for entry in filter(str.strip, re.split(r",(?!\d{3}\s*(?:,|$))", str(value))):
        if found := re.fullmatch(r"\s*(.+?)\s*:\s*(\d+)\s*=(.*)", entry):
            lines[f"{os.path.normpath(found[1])}:{int(found[2])}"] = count(found[3])
        elif ":" in entry or "=" in entry or others is not None:
            raise ValueError(f"expected N, FILE:LINE=N or a list of these with one N, not {entry.strip()!r}")
        else:
            others = count(entry)
    return TripsByLine(tuple(lines.items()), others)


def _chip(value: Any) -> Chip:
    return value if isinstance(value, Chip) else load_chip(value)


@functools.lru_cache(1)
def _anchored(chip: str) -> str:
    """XPUJAX_CHIP keeps naming one file when a script changes its folder. PWD is where the script began."""
    if chip.strip().lower() in shipped_chips():
        return chip
    places = (Path(folder, chip.strip()).absolute() for folder in (".", os.environ.get("PWD", ".")))
    return str(next((place for place in places if place.is_file()), chip))


def _path(value: Any) -> str | None:
    return None if value is None else os.path.expanduser(os.fspath(value).strip())


def _folder(value: Any) -> str:
    if not (path := _path(value)):
        raise ValueError("expected the path of a folder")
    return path


def _names(value: Any) -> frozenset[str]:
    return frozenset(map(_word, value.split(",") if isinstance(value, str) else value)) - {""}


def pass_name(name: str) -> str:
    """The one spelling by which passes' names are compared."""
    return _word(name).replace("_", "-")


def _pass_names(value: Any) -> frozenset[str]:
    return frozenset(map(pass_name, _names(value)))


def _passes(value: Any) -> tuple[Hashable, ...]:
    """Files are only looked for here. They run at the first compile, when JAX has started."""
    passes: list[Hashable] = []
    for entry in value if isinstance(value, list | tuple) else [] if value is None else [value]:
        if isinstance(entry, str):
            passes += [_pass_in_file(spec) for spec in entry.split(",") if spec.strip()]
        elif isinstance(entry, Hashable) and (callable(entry) or hasattr(entry, "pattern")):
            passes.append(entry)
        else:
            raise ValueError("expected a list of rewrites, functions of a module, and FILE.py:NAME")
    return tuple(dict.fromkeys(passes))


def _pass_in_file(spec: str) -> str:
    file, _, name = (part.strip() for part in spec.rpartition(":"))
    if not file.lower().endswith(".py") or not name.isidentifier():
        raise ValueError(f"write a pass as FILE.py:NAME, unlike {spec.strip()!r}")
    for folder in (".", os.environ.get("PWD", ".")):  # the script may have left the folder where it began
        if (path := Path(folder, os.path.expanduser(file))).is_file():
            return f"{path.resolve()}:{name}"
    raise ValueError(f"there is no file {file}")


def _matmul_mode(value: Any) -> str:
    if _word(value) not in ("exact", "tf32", "int16", "chip"):
        raise ValueError("expected exact, tf32, int16 or chip")
    return _word(value)


def _presented(value: Any) -> str | None:
    if value is not None and _word(value) not in ("tpu", "xpu", ""):
        raise ValueError("expected tpu, or xpu for the chip as it is")
    return "tpu" if _word(value) == "tpu" else None


def _option(variable: str, parse: Callable[[Any], Any], default: Any, compiled: bool = False) -> Any:
    """A `compiled` option is one that a program depends on."""
    return dataclasses.field(
        metadata={"variable": variable, "parse": parse, "default": default, "compiled": compiled}
    )


_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@dataclass(frozen=True, eq=False)
class Options:
    chip: Chip = _option("XPUJAX_CHIP", _chip, "xpu2", compiled=True)
    matmul: str = _option("XPUJAX_MATMUL", _matmul_mode, "exact", compiled=True)
    present_as: str | None = _option("XPUJAX_PRESENT_AS", _presented, None, compiled=True)
    black_list: frozenset[str] = _option("XPU_BLACK_LIST", _names, "", compiled=True)
    strict: bool = _option("XPUJAX_STRICT", _flag, False, compiled=True)
    passes: tuple[Any, ...] = _option("XPUJAX_PASSES", _passes, "", compiled=True)
    disable_passes: frozenset[str] = _option("XPUJAX_DISABLE_PASSES", _pass_names, "", compiled=True)
    verify: bool = _option("XPUJAX_VERIFY", _flag, False)
    dump_to: str | None = _option("XPUJAX_DUMP_TO", _path, None)
    skip_run: bool = _option("XPUSIM_SKIP_RUN", _flag, False)
    allow_writes: bool = _option("XPUJAX_ALLOW_WRITES", _flag, False)
    assume_trips: int | TripsByLine | None = _option("XPUJAX_ASSUME_TRIPS", _trips, None)
    devices: int = _option("XPUJAX_DEVICES", _whole(1, _MAX_DEVICES), 1)
    sanitize: bool = _option("XPUJAX_SANITIZE", _flag, False)
    debug_level: int = _option("XPUAPI_DEBUG", parse_level, 0)
    debug_file: str | None = _option("XPUJAX_DEBUG_FILE", _path, None)
    npy_dir: str = _option("XPUJAX_NPY_DIR", _folder, "npydump")
    check_nan: bool = _option("XPUJAX_CHECK_NAN", _flag, False)
    check_inf: bool = _option("XPUJAX_CHECK_INF", _flag, False)
    threads: int = _option("XPUJAX_THREADS", _whole(1, _MAX_THREADS), _CORES or 1)
    host_cpu: str = _option("XPUJAX_HOST_CPU", _word, "native")
    quick_start: bool = _option("XPUJAX_QUICK_START", _flag, True)
    cache_dir: str | None = _option("XPUJAX_CACHE_DIR", _path, None)

    @property
    def compiled(self) -> tuple[tuple[str, Any], ...]:
        """The options that a compiled program depends on, by name."""
        return tuple((name, getattr(self, name)) for name, field in _FIELDS.items() if field["compiled"])

    @functools.cached_property
    def compile_key(self) -> Hashable:
        """Stands for those, and is quick to hash."""
        return _compile_keys.setdefault((_generation, self.compiled), object())

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether a run only has to compute."""
        return not (self.skip_run or self.debug_level or self.check_nan or self.check_inf)

    @functools.cached_property
    def warned(self) -> set[str]:
        """The warnings that are given once while these options are in force, and have been."""
        return set()


_compile_keys: dict[Hashable, object] = {}
_generation = 0  # of the compiler's rules
_FIELDS = {field.name: field.metadata for field in dataclasses.fields(Options)}


def _parse(name: str, value: Any, label: str) -> Any:
    try:
        return _FIELDS[name]["parse"](value)
    except (ValueError, TypeError) as error:
        raise OptionError(f"{label}={value!r}: {error}") from None


# Every call reads all the variables, and `os.environ.get` takes longer than a small kernel does.
_environ: Any = os.environ
rely_on(
    "`os.environ` keeping its variables in a dictionary",
    lambda: _environ._data.keys() == set(map(_environ.encodekey, _environ)),
)
_KEYS = [_environ.encodekey(field["variable"]) for field in _FIELDS.values()]
_LEVEL_KEY = _environ.encodekey(_FIELDS["debug_level"]["variable"])
_read = _environ._data.get

# What `set_debug_level` was given, and what the variable held then.
_set_level: tuple[int, object] | None = None


class _Scope:
    """One set of overrides, with the options that it last gave."""

    def __init__(self, overrides: dict[str, Any]) -> None:
        self.overrides = overrides
        self.cached: tuple[object, Options] | None = None

    def resolve(self) -> Options:
        global _set_level
        values = dict(self.overrides)
        if _set_level and _set_level[1] != _read(_LEVEL_KEY):
            _set_level = None
        if _set_level:
            values.setdefault("debug_level", _set_level[0])
        for name, field in _FIELDS.items():
            if name not in values:
                text = _environ.get(field["variable"], "")
                text = text if text.strip() else field["default"]
                values[name] = _parse(name, _anchored(text) if name == "chip" else text, field["variable"])
        return Options(**values)


_scope = ContextVar("xpujax_options", default=_Scope({}))  # noqa: B039

open_blocks: list[Options] = []  # in any thread


def current_options() -> Options:
    scope, settings = _scope.get(), [_generation, _set_level, *map(_read, _KEYS)]
    cached = scope.cached
    if cached is None or cached[0] != settings:
        cached = scope.cached = settings, scope.resolve()
    return cached[1]


def outdate_programs() -> None:
    """Has every function compiled again at its next call, because a rule has changed."""
    global _generation
    _generation += 1


def set_debug_level(level: int | str = 0) -> None:
    """Sets the level in every thread, until XPUAPI_DEBUG changes. `options(debug_level=)` overrides it."""
    global _set_level
    _set_level = _parse("debug_level", level, "debug_level"), _read(_LEVEL_KEY)


def get_debug_level() -> int:
    """The level that the next launch from here will use."""
    return current_options().debug_level


def guard_files() -> None:
    """If this is a skip-run, protects the user's files from now until it is over."""
    if (now := current_options()).skip_run and not now.allow_writes:
        guard.begin(_guard_mode)


def guard_files_if_options_are_valid() -> None:
    """For the package's import, which must not fail. The first call reports a bad variable."""
    with contextlib.suppress(XpuError):
        guard_files()


def _guard_mode() -> guard.Mode:
    """A library's thread saves for a block that it is not in, so the blocks of all threads count."""
    now = current_options()
    if any(each.skip_run for each in (now, *open_blocks)):
        return guard.Mode.PAUSED if now.allow_writes else guard.Mode.WATCHING
    is_overridden = _word(os.environ.get(_FIELDS["skip_run"]["variable"])) in _TRUE
    return guard.Mode.PAUSED if is_overridden else guard.Mode.OVER


@contextlib.contextmanager
def options(**changes: Any) -> Iterator[Options]:
    """Overrides options for the calls made inside, in this thread or task."""
    for name in changes.keys() - _FIELDS.keys():
        close = difflib.get_close_matches(name, _FIELDS, 1)
        raise OptionError(
            f"no option {name!r}; "
            + (f"did you mean {close[0]}?" if close else f"there are {', '.join(_FIELDS)}")
        )
    parsed = {name: _parse(name, value, name) for name, value in changes.items()}
    guard.end_if_over()
    token = _scope.set(_Scope(_scope.get().overrides | parsed))
    try:
        open_blocks.append(inside := current_options())
        try:
            guard_files()
            yield inside
        finally:
            open_blocks.remove(inside)
    finally:
        _scope.reset(token)
        guard.end_if_over()
