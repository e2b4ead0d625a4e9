"""All settings: one frozen dataclass, filled from the environment and overridden per context."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from xpujax.runtime.chip import Chip, load_chip
from xpujax.runtime.errors import OptionError

_MAX_THREADS = 1024


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _flag(value: Any) -> bool:
    if _word(value) not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected 1 or 0 (or true, false, yes, no, on, off)")
    return _word(value) in ("1", "true", "yes", "on")


def _threads(value: Any) -> int:
    if not _word(value).isdecimal() or not 1 <= int(value) <= _MAX_THREADS:
        raise ValueError(f"expected a whole number from 1 to {_MAX_THREADS}")
    return int(value)


def _chip(value: Any) -> Chip:
    return value if isinstance(value, Chip) else load_chip(value)


def _path(value: Any) -> str | None:
    return None if value is None else os.path.expanduser(os.fspath(value).strip())


def _names(value: Any) -> frozenset[str]:
    return frozenset(map(_word, value.split(",") if isinstance(value, str) else value)) - {""}


def _matmul_mode(value: Any) -> str:
    if _word(value) not in ("exact", "tf32", "int16", "chip"):
        raise ValueError("expected exact, tf32, int16 or chip")
    return _word(value)


def _option(variable: str, parse: Callable[[Any], Any], default: Any) -> Any:
    return dataclasses.field(metadata={"variable": variable, "parse": parse, "default": default})


_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@dataclass(frozen=True)
class Options:
    chip: Chip = _option("XPUJAX_CHIP", _chip, "xpu2")
    matmul: str = _option("XPUJAX_MATMUL", _matmul_mode, "exact")
    black_list: frozenset[str] = _option("XPU_BLACK_LIST", _names, "")
    strict: bool = _option("XPUJAX_STRICT", _flag, False)
    verify: bool = _option("XPUJAX_VERIFY", _flag, False)
    dump_to: str | None = _option("XPUJAX_DUMP_TO", _path, None)
    skip_run: bool = _option("XPUSIM_SKIP_RUN", _flag, False)
    sanitize: bool = _option("XPUJAX_SANITIZE", _flag, False)
    threads: int = _option("XPUJAX_THREADS", _threads, _CORES or 1)
    host_cpu: str = _option("XPUJAX_HOST_CPU", _word, "native")
    cache_dir: str | None = _option("XPUJAX_CACHE_DIR", _path, None)

    @functools.cached_property
    def compile_key(self) -> tuple[Any, ...]:
        """The options that a compiled program depends on."""
        return self.chip, self.matmul, self.black_list, self.strict


_FIELDS = {field.name: field.metadata for field in dataclasses.fields(Options)}
_VARIABLES = [field["variable"] for field in _FIELDS.values()]
_overrides: ContextVar[tuple[tuple[str, Any], ...]] = ContextVar("xpujax_options", default=())


def _parse(name: str, value: Any, label: str) -> Any:
    try:
        return _FIELDS[name]["parse"](value)
    except (ValueError, TypeError) as error:
        raise OptionError(f"{label}={value!r}: {error}") from None


@functools.lru_cache(64)
def _resolve(environment: tuple[str | None, ...], overrides: tuple[tuple[str, Any], ...]) -> Options:
    values = dict(overrides)
    for (name, field), text in zip(_FIELDS.items(), environment, strict=True):
        if name not in values:
            values[name] = _parse(
                name, text if text and text.strip() else field["default"], field["variable"]
            )
    return Options(**values)


def current_options() -> Options:
    return _resolve(tuple(map(os.environ.get, _VARIABLES)), _overrides.get())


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
    token = _overrides.set(tuple((dict(_overrides.get()) | parsed).items()))
    try:
        yield current_options()
    finally:
        _overrides.reset(token)
