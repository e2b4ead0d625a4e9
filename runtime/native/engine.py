"""Gives each kernel its native code. Equal kernels compile once, and different ones side by side.

LLVM's quickest code takes a quarter of the time to make, and most kernels run once. So a kernel starts with
that, and `warmup.py` has it replaced by optimized code if it turns out to be hot.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextvars
import ctypes
import hashlib
import pickle
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from xpujax.runtime.collector import collector_paused
from xpujax.runtime.forks import forks_wait
from xpujax.runtime.ir.isa import Kernel
from xpujax.runtime.native import cache
from xpujax.runtime.native.codegen import compile_object, link
from xpujax.runtime.native.host import Host
from xpujax.runtime.native.kernel import ENTRY, translate
from xpujax.runtime.native.routines import is_routine, write_routine
from xpujax.runtime.native.work import Work
from xpujax.runtime.options import current_options

_KEPT_KERNELS = 128  # beyond those that live executables hold; each takes about 50 KB
_MOST_THREADS = 8  # translating holds the GIL, which leaves little for more
_WORK_TO_OPTIMIZE_A_LINE = 1_500_000  # scalar operations that quick code loses as much time on
_MOST_QUICK_LINES = 8_000  # quick code gives each value a place of its own on the stack
_lock = threading.RLock()

T = TypeVar("T")


class _Object(NamedTuple):
    """A kernel's object code, with what loading it has to know."""

    code: bytes
    scratch_bytes: int
    work: Work
    routines: list[str]
    text: str | None  # if the code is quick, the IR that it came from


class NativeKernel:
    """The driver reads the code's address from `entry` at each launch, so it can change during a run."""

    def __init__(self, fingerprint: str, made: _Object, target: Host) -> None:
        self.scratch_bytes, self.work = made.scratch_bytes, made.work
        self._fingerprint, self._target = fingerprint, target
        self._libraries: list[Any] = []  # code is unloaded with its library
        self._address = ctypes.c_int64()
        self.entry = ctypes.addressof(self._address)
        self._link(made)

    @property
    def is_quick(self) -> bool:
        return self._object.text is not None

    def optimize(self) -> None:
        if text := self._object.text:
            made = self._object._replace(code=compile_object(text, self._target), text=None)
            cache.save(cache.code_name(self._fingerprint, self._target), pickle.dumps(made))
            self._link(made)

    def _link(self, made: _Object) -> None:
        routines = {name: _routines[name, self._target][name] for name in made.routines}
        self._libraries.append(library := link(made.code, [ENTRY], routines))
        self._address.value, self._object = library[ENTRY], made._replace(code=b"")


_kernels: collections.OrderedDict[tuple[str, Host], NativeKernel] = collections.OrderedDict()
_routines: dict[tuple[str, Host], Any] = {}  # their libraries, which are never unloaded


def load_kernels(kernels: Sequence[Kernel], target: Host) -> dict[Kernel, NativeKernel]:
    keys = {kernel: (_fingerprint(kernel), target) for kernel in dict.fromkeys(kernels)}
    quick_start = current_options().quick_start
    with forks_wait(), _lock, collector_paused():
        missing = {key[0]: kernel for kernel, key in keys.items() if key not in _kernels}
        objects = _side_by_side(
            lambda fingerprint: _object(fingerprint, missing[fingerprint], target), missing
        )
        unlinked = {name for made in objects for name in made.routines if (name, target) not in _routines}
        _side_by_side(lambda name: _link_routine(name, target), unlinked)
        for fingerprint, made in zip(missing, objects, strict=True):
            _kernels[fingerprint, target] = NativeKernel(fingerprint, made, target)
        loaded = {kernel: _kernels[key] for kernel, key in keys.items()}
        for key in keys.values():
            _kernels.move_to_end(key)
            if not quick_start:
                _kernels[key].optimize()
        while len(_kernels) > _KEPT_KERNELS:
            _kernels.popitem(last=False)
    return loaded


def _side_by_side(make: Callable[[str], T], names: Collection[str]) -> list[T]:
    threads, context = min(current_options().threads, len(names), _MOST_THREADS), contextvars.copy_context()
    # Python starts no threads once its main one has ended.
    if threads < 2 or not threading.main_thread().is_alive():
        return list(map(make, names))
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda name: context.copy().run(make, name), names))


def _object(fingerprint: str, kernel: Kernel, target: Host) -> _Object:
    stored = cache.cached(fingerprint, target, lambda: pickle.dumps(_compile(kernel, target)))
    return cast(_Object, pickle.loads(stored))


def _fingerprint(kernel: Kernel) -> str:
    return hashlib.sha256(repr(kernel).encode()).hexdigest()


def _compile(kernel: Kernel, target: Host) -> _Object:
    function, scratch_bytes, work = translate(kernel, target)
    text = function.text()
    lines = text.count("\n")
    is_quick = (
        current_options().quick_start
        and lines <= _MOST_QUICK_LINES
        and work.own < lines * _WORK_TO_OPTIMIZE_A_LINE
    )
    code, routines = compile_object(text, target, is_quick), list(filter(is_routine, function.externals))
    return _Object(code, scratch_bytes, work, routines, text if is_quick else None)


def _link_routine(name: str, target: Host) -> None:
    """These are always optimized: quick code for a product is six times as slow."""
    code = cache.cached(name, target, lambda: compile_object(write_routine(name, target).text(), target))
    _routines[name, target] = link(code, [name], {})
