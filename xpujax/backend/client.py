"""The PJRT client: the list of devices, and the answers to jaxlib's queries."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, cast

from jaxlib.mlir.dialects import stablehlo

from xpujax import __version__, jax_private
from xpujax.backend import PLATFORM, abi, arrays, failures, structs, summary
from xpujax.backend.abi import Query, Word
from xpujax.backend.device import BackendDevice
from xpujax.backend.executable import BY_FINGERPRINT, DeviceExecutable
from xpujax.backend.front import Front, keep_forever
from xpujax.backend.profiler import Profiler
from xpujax.backend.request import Request
from xpujax.frontend import callbacks
from xpujax.presentation import answer_for_kinds
from xpujax.runtime.errors import XpuError
from xpujax.runtime.execute.device import DEVICES
from xpujax.runtime.ir.program import Role, aligned
from xpujax.runtime.ir.source import caller_source
from xpujax.runtime.options import current_options


class Client:
    def __init__(self) -> None:
        options = current_options()
        self._front = Front(
            put=failures.refusing(self._put),
            copy=failures.refusing(self._copy),
            execute=DeviceExecutable.execute,
            answer=failures.refusing(self._answer),
            verdict=failures.Verdict,
            explain=failures.explain,
            read_unbacked=lambda: arrays.warn_of_zeros(DEVICES[0]),
        )
        self._devices = [BackendDevice(k, options, self._front.do_nothing) for k in range(options.devices)]
        DEVICES.extend(self._devices)
        self._by_memory = {memory.handle: memory for device in self._devices for memory in device.memories}
        self._by_handle = {device.handle: device for device in self._devices}
        self._answers = threading.local()  # each thread's latest, which jaxlib copies before it asks again
        self._profiler = Profiler()
        self._heap = heap = abi.Heap()
        self._handle = heap.record(abi.CLIENT)
        handles = heap.array(list(self._by_handle))
        abi.fill(
            self._handle,
            Client_PlatformName=heap.text(PLATFORM),
            Client_PlatformVersion=heap.text(f"xpujax {__version__}"),
            Client_Devices=handles,
            Client_AddressableDevices=handles,
            Client_AddressableMemories=heap.array(list(self._by_memory)),
        )
        # Without this, modules arrive in an older dialect.
        version = tuple(map(int, stablehlo.get_current_version().split(".")))
        self._attributes = heap.named_values({"stablehlo_current_version": version})
        jax_private.load_plugin(PLATFORM, self._front.capsule(), self._compile_through)
        callbacks.install()
        answer_for_kinds([options.chip.name])
        summary.print_at_exit_if_skipping()

    def _put(self, args_address: int) -> Any:
        args = structs.FromHost.at(args_address)
        return arrays.from_host(self._by_memory[args.memory], args)

    def _copy(self, contents: Any, memory: int) -> Any:
        return arrays.duplicate(self._by_memory[memory], contents)

    def _compile_through(self, compile_module: Callable[[], Any]) -> Any:
        """jaxlib may compile on a thread that cannot see the caller's options, so the passes run here."""
        with self._front.held_open():
            compiled = compile_module()
        try:
            BY_FINGERPRINT[compiled.fingerprint].note_caller(caller_source())
        except XpuError as error:
            raise failures.as_runtime_error(error) from error.__cause__
        return compiled

    def _answer(self, slot: int, address: int) -> None:
        struct, answer = _ANSWERS[slot]
        answer(self, struct.at(address))

    def _plugin_attributes(self, args: structs.PluginAttributes) -> None:
        args.attributes, args.num_attributes = self._attributes

    def _create(self, args: structs.ClientCreate) -> None:
        args.client = self._handle

    def _look_up(self, args: structs.LookupDevice) -> None:
        if not 0 <= args.id < len(self._devices):
            raise failures.ArgumentError(f"there is no device {PLATFORM}:{args.id}")
        args.device = self._devices[args.id].handle

    def _default_assignment(self, args: structs.DefaultDeviceAssignment) -> None:
        (ctypes.c_int32 * args.size).from_address(args.assignment)[:] = range(args.size)

    def _compile(self, args: structs.Compile) -> None:
        program = structs.Program.at(args.program)
        code = ctypes.string_at(program.code, program.code_size)
        args.executable = self._load(
            Request(code, ctypes.string_at(args.compile_options, args.compile_options_size))
        )

    def _optimized_program(self, args: structs.OnHandle) -> None:
        """jaxlib asks for the size, and then for the module, which it prints as HLO."""
        program, code = structs.Program.at(args.answer), _executable(args.handle).bytecode()
        if program.code:
            ctypes.memmove(program.code, code, min(len(code), program.code_size))
        program.code_size = len(code)
        program.format, program.format_size = self._answer_heap().text("mlir")

    def _serialize(self, args: structs.Serialize) -> None:
        args.bytes, args.size = self._answer_heap().text(_executable(args.executable).request.serialized())
        args.deleter = self._front.do_nothing

    def _deserialize(self, args: structs.Deserialize) -> None:
        request = Request.deserialized(ctypes.string_at(args.bytes, args.size))
        if args.compile_options_size:
            request = Request(request.code, ctypes.string_at(args.compile_options, args.compile_options_size))
        args.executable = self._load(request)

    def _load(self, request: Request) -> int:
        executable = DeviceExecutable(request, self._devices, self._front)
        keep_forever(executable)  # until jaxlib destroys its handles
        return executable.handle

    def _memory_stats(self, args: structs.MemoryStats) -> None:
        device = self._by_handle[args.device]
        args.clear_from("bytes_in_use")
        statistics = device.statistics(current_options())
        args.bytes_in_use, args.peak_bytes_in_use, args.num_allocs, args.bytes_limit = statistics
        args.peak_bytes_in_use_is_set = args.num_allocs_is_set = args.bytes_limit_is_set = True

    def _clear_memory_stats(self, args: structs.OnHandle) -> None:
        self._by_handle[args.handle].peak_bytes = 0

    def _compiled_memory_stats(self, args: structs.CompiledMemoryStats) -> None:
        program = _executable(args.executable).loaded(current_options()).program
        args.clear_from("generated_code_size_in_bytes")
        args.generated_code_size_in_bytes = program.role_bytes(Role.CONSTANT)
        for prefix, on_host in (("", False), ("host_", True)):
            results = [tensor.storage for tensor in program.results if tensor.storage.on_host == on_host]
            sizes = {
                "argument": program.role_bytes(Role.ARGUMENT, on_host),
                "output": sum(aligned(storage.nbytes) for storage in results),
                "alias": sum(aligned(storage.nbytes) for storage in results if storage.role is Role.ARGUMENT),
                "temp": program.arena_bytes(False, on_host),
            }
            for name, size in sizes.items():
                setattr(args, f"{prefix}{name}_size_in_bytes", size)
        args.peak_memory_in_bytes = program.global_bytes

    def _cost_analysis(self, args: structs.CostAnalysis) -> None:
        report = _executable(args.executable).loaded(current_options()).report()
        costs = {
            "flops": report.flops,
            "matrix flops": report.matrix_flops,
            "bytes accessed": report.bytes["global"] + report.bytes["l3"],
            **{f"{level} bytes accessed": amount for level, amount in report.bytes.items()},
            "launches": report.launches,
            "estimated_seconds": report.seconds,
        }
        args.properties, args.num_properties = self._answer_heap().named_values(costs)

    def _start_trace(self, _: structs.Struct) -> None:
        self._profiler.start()

    def _collect_trace(self, args: structs.CollectTrace) -> None:
        args.buffer, args.size = self._answer_heap().text(self._profiler.collect())

    def _answer_heap(self) -> abi.Heap:
        self._answers.heap = heap = abi.Heap()
        return heap


def _executable(handle: int) -> DeviceExecutable:
    return cast(DeviceExecutable, ctypes.py_object.from_address(handle + 8 * Word.SELF).value)


_ANSWERS: dict[int, tuple[type[structs.Struct], Callable[[Client, Any], None]]] = {
    Query.PLUGIN_ATTRIBUTES: (structs.PluginAttributes, Client._plugin_attributes),
    Query.CLIENT_CREATE: (structs.ClientCreate, Client._create),
    Query.LOOKUP_DEVICE: (structs.LookupDevice, Client._look_up),
    Query.LOOKUP_ADDRESSABLE_DEVICE: (structs.LookupDevice, Client._look_up),
    Query.COMPILE: (structs.Compile, Client._compile),
    Query.DEFAULT_DEVICE_ASSIGNMENT: (structs.DefaultDeviceAssignment, Client._default_assignment),
    Query.OPTIMIZED_PROGRAM: (structs.OnHandle, Client._optimized_program),
    Query.SERIALIZE: (structs.Serialize, Client._serialize),
    Query.DESERIALIZE: (structs.Deserialize, Client._deserialize),
    Query.CLEAR_MEMORY_STATS: (structs.OnHandle, Client._clear_memory_stats),
    Query.MEMORY_STATS: (structs.MemoryStats, Client._memory_stats),
    Query.COST_ANALYSIS: (structs.CostAnalysis, Client._cost_analysis),
    Query.COMPILED_MEMORY_STATS: (structs.CompiledMemoryStats, Client._compiled_memory_stats),
    Query.START_TRACE: (structs.Struct, Client._start_trace),
    Query.COLLECT_TRACE: (structs.CollectTrace, Client._collect_trace),
}


@functools.cache
def client() -> Client:
    """jaxlib loads a plugin once, so one client serves the process, across `clear_backends` too."""
    return Client()


def connect() -> Any:
    if (processes := jax_private.process_count()) > 1:
        raise XpuError(
            f"jax.distributed.initialize() was given {processes} processes, but xpujax simulates all "
            "chips in one. Run one process, with XPUJAX_DEVICES set to the number of chips."
        )
    client()
    return jax_private.plugin_client(PLATFORM)
