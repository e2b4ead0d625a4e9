"""Has LLVM turn IR into object code, and link that into the process."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from xpujax.runtime.errors import VerifyError
from xpujax.runtime.forks import held_over_forks
from xpujax.runtime.internals import rely_on
from xpujax.runtime.native.host import Host, host

rely_on(
    "calling llvmlite's code generator without its lock",
    lambda: ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn.argtypes and ffi.lib._lock,
)

held_over_forks(ffi.lib._lock)  # the collector takes it, to unload a kernel

_LIBRARIES_PER_LINKER = 64
_link_lock = threading.Lock()
_library_numbers = itertools.count()
_idle_backends: dict[tuple[Host, bool], list[tuple[Any, Any]]] = collections.defaultdict(list)


def _target_machine(target: Host, is_quick: bool = False) -> Any:
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=target.features, opt=0 if is_quick else 2, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def _backend(target: Host, is_quick: bool) -> Iterator[tuple[Any, Any]]:
    """A target machine and a pass builder that no other thread is using."""
    try:
        machine, builder = _idle_backends[target, is_quick].pop()
    except IndexError:
        machine = _target_machine(target, is_quick)
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
    yield machine, builder
    _idle_backends[target, is_quick].append((machine, builder))


def compile_object(text: str, target: Host, is_quick: bool = False) -> bytes:
    """Of LLVM's middle end only SROA runs: the translator has already vectorised."""
    with _backend(target, is_quick) as (machine, builder):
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
            return _emit(machine, module)


def _emit(machine: Any, module: Any) -> bytes:
    """`machine.emit_object`, outside llvmlite's one lock: LLVM needs none between separate contexts."""
    with ffi.OutputString() as problem:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)
        if not buffer:
            raise VerifyError(f"LLVM cannot compile the translated code: {problem}")
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    """LLVM keeps a record of each unloaded library until its linker goes, with the last of its libraries.

    JITLink gives a library one block. The other linker maps code and constants apart, where they can end
    up further from each other than an instruction reaches.
    """
    return llvm.create_lljit_compiler(_target_machine(host()), use_jit_link=True, suppress_errors=True)


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Any:
    """Loads object code. Any other symbol comes from the C library; one that is missing is an error."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        library.import_symbol(name, address)
    for name in exports:
        library.export_symbol(name)
    with _link_lock:
        try:
            number = next(_library_numbers)
            return library.link(_linker(number // _LIBRARIES_PER_LINKER), f"xpujax{number}")
        except RuntimeError as error:
            raise VerifyError(f"translated code does not link: {error}") from None


def python_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
