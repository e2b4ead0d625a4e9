"""Compiles translated kernels with LLVM and links them into the process. Equal kernels compile once."""

from __future__ import annotations

import collections
import ctypes
import functools
import hashlib
import itertools
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from xpujax.runtime.errors import VerifyError
from xpujax.runtime.isa import Kernel
from xpujax.runtime.native.cache import cached
from xpujax.runtime.native.host import Host, host
from xpujax.runtime.native.kernel import ENTRY, translate
from xpujax.runtime.native.routines import is_routine, write_routine

_KEPT_KERNELS = 128  # beyond those that live executables hold; each takes about 50 KB
_LIBRARIES_PER_LINKER = 64
_lock = threading.RLock()
_library_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class NativeKernel:
    address: int
    scratch_bytes: int
    work: int
    library: Any  # the code is unloaded with it


_kernels: collections.OrderedDict[tuple[str, Host], NativeKernel] = collections.OrderedDict()


def _target_machine(target: Host) -> Any:
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _backend(target: Host) -> tuple[Any, Any]:
    machine = _target_machine(target)
    return machine, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    """LLVM keeps a record of each unloaded library until its linker goes, with the last of its libraries."""
    return llvm.create_lljit_compiler(_target_machine(host()), suppress_errors=True)


def compile_object(text: str, target: Host) -> bytes:
    """Of LLVM's middle end only SROA runs: the translator has already vectorised."""
    with _lock:
        machine, builder = _backend(target)
        context = llvm.create_context()
        try:
            module = llvm.parse_assembly(text, context)
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
        except RuntimeError as error:
            raise VerifyError(f"the translator wrote invalid LLVM IR: {error}") from None
        with module:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, builder)
            return bytes(machine.emit_object(module))


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Any:
    """Loads object code. Any other symbol comes from the C library; one that is missing is an error."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        library.import_symbol(name, address)
    for name in exports:
        library.export_symbol(name)
    with _lock:
        try:
            number = next(_library_numbers)
            return library.link(_linker(number // _LIBRARIES_PER_LINKER), f"xpujax{number}")
        except RuntimeError as error:
            raise VerifyError(f"translated code does not link: {error}") from None


def python_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@functools.cache
def _routine(name: str, target: Host) -> Any:
    code = cached(name, target, lambda: compile_object(write_routine(name, target).text(), target))
    return link(code, [name], {})


def fingerprint(kernel: Kernel) -> str:
    return hashlib.sha256(repr(kernel).encode()).hexdigest()


def load_kernels(kernels: Sequence[Kernel], target: Host) -> dict[Kernel, NativeKernel]:
    with _lock:
        return {kernel: _load(kernel, target) for kernel in dict.fromkeys(kernels)}


def _compile(kernel: Kernel, target: Host) -> bytes:
    """A line of what loading has to know, then the object code."""
    translation = translate(kernel, target)
    routines = list(filter(is_routine, translation.function.externals))
    header = json.dumps([translation.scratch_bytes, translation.work, routines])
    return f"{header}\n".encode() + compile_object(translation.function.text(), target)


def _load(kernel: Kernel, target: Host) -> NativeKernel:
    key = fingerprint(kernel), target
    if key not in _kernels:
        header, _, code = cached(*key, lambda: _compile(kernel, target)).partition(b"\n")
        scratch_bytes, work, routines = json.loads(header)
        library = link(code, [ENTRY], {name: _routine(name, target)[name] for name in routines})
        _kernels[key] = NativeKernel(library[ENTRY], scratch_bytes, work, library)
        if len(_kernels) > _KEPT_KERNELS:
            _kernels.popitem(last=False)
    _kernels.move_to_end(key)
    return _kernels[key]
