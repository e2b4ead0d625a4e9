"""The PJRT client: the list of devices, and the answers to jaxlib's queries."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, cast

from jaxlib.mlir.dialects import stablehlo

from xpujax import __version__, callbacks, jax_private
from xpujax.backend import PLATFORM, abi, arrays, failures, summary
from xpujax.backend.abi import Query, Word, Words
from xpujax.backend.device import DEVICES, Device
from xpujax.backend.executable import BY_FINGERPRINT, DeviceExecutable
from xpujax.backend.front import Front, keep_forever
from xpujax.runtime.errors import CompileError, XpuError
from xpujax.runtime.options import current_options
from xpujax.runtime.program import Role, aligned
from xpujax.runtime.source import caller_source


class Client:
    def __init__(self) -> None:
        options = current_options()
        self._front = Front(
            put=failures.refusing(self._put),
            copy=failures.refusing(self._copy),
            execute=DeviceExecutable.execute,
            answer=failures.refusing(lambda slot, address: _ANSWERS[slot](self, abi.words_at(address))),
            verdict=failures.Verdict,
            explain=failures.explain,
            read_unbacked=lambda: arrays.warn_of_zeros(DEVICES[0]),
        )
        DEVICES.append(Device(0, options, self._front.do_nothing))
        self._by_memory = {device.memory: device for device in DEVICES}
        self._heap = heap = abi.Heap()
        self._handle = heap.record(abi.CLIENT)
        handles = heap.array([device.handle for device in DEVICES])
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
        summary.print_at_exit_if_skipping()

    def _put(self, args_address: int) -> Any:
        args = abi.words_at(args_address)
        return arrays.from_host(self._by_memory[args[11]], args)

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

    def _plugin_attributes(self, args: Words) -> None:
        args[2], args[3] = self._attributes

    def _create(self, args: Words) -> None:
        args[8] = self._handle

    def _device(self, number: int) -> Device:
        if number >= len(DEVICES):
            raise failures.ArgumentError(f"there is no device {PLATFORM}:{number}")
        return DEVICES[number]

    def _look_up(self, args: Words) -> None:
        args[4] = self._device(args[3] & 0xFFFFFFFF).handle

    def _compile(self, args: Words) -> None:
        settings = jax_private.read_compile_options(ctypes.string_at(args[4], args[5]))
        if (count := settings.num_replicas * settings.num_partitions) > 1:
            raise CompileError(
                f"this program is sharded over {count} devices, but xpujax simulates one chip. "
                "Give it a mesh of one device."
            )
        code, size = abi.words_at(args[3])[2:4]
        executable = DeviceExecutable(ctypes.string_at(code, size), DEVICES[0], self._front)
        keep_forever(executable)  # until jaxlib destroys its handles
        args[6] = executable.handle

    def _memory_stats(self, args: Words) -> None:
        device = next(device for device in DEVICES if device.handle == args[2])
        in_use, peak, allocations, capacity = device.statistics(current_options())
        _clear_results(args)
        args[3] = in_use
        for word, value in ((4, peak), (6, allocations), (10, capacity)):
            args[word], args[word + 1] = value, True  # each is followed by whether it is set

    def _compiled_memory_stats(self, args: Words) -> None:
        program = _executable(args).loaded(current_options()).program
        results = [(tensor.storage.role, aligned(tensor.storage.nbytes)) for tensor in program.results]
        _clear_results(args)
        args[3] = program.role_bytes(Role.CONSTANT)
        args[4] = program.role_bytes(Role.ARGUMENT)
        args[5] = sum(size for _, size in results)
        args[6] = sum(size for role, size in results if role is Role.ARGUMENT)
        args[7] = program.arena_bytes(False)
        args[13] = program.global_bytes

    def _cost_analysis(self, args: Words) -> None:
        executable = _executable(args)
        report = executable.loaded(current_options()).report()
        costs = {
            "flops": report.flops,
            "matrix flops": report.matrix_flops,
            "bytes accessed": report.bytes["global"] + report.bytes["l3"],
            **{f"{level} bytes accessed": amount for level, amount in report.bytes.items()},
            "launches": report.launches,
            "estimated_seconds": report.seconds,
        }
        executable.costs = abi.Heap()  # jaxlib has copied the previous answer
        args[4], args[3] = executable.costs.named_values(costs)


def _executable(args: Words) -> DeviceExecutable:
    return cast(DeviceExecutable, ctypes.py_object.from_address(args[2] + 8 * Word.SELF).value)


def _clear_results(args: Words) -> None:
    """The struct grows from one version to the next, and its first word is its size."""
    start = 8 * (abi.PAYLOAD + 1)
    ctypes.memset(ctypes.addressof(args.contents) + start, 0, args[0] - start)


_ANSWERS: dict[int, Callable[[Client, Words], None]] = {
    Query.PLUGIN_ATTRIBUTES: Client._plugin_attributes,
    Query.CLIENT_CREATE: Client._create,
    Query.LOOKUP_DEVICE: Client._look_up,
    Query.LOOKUP_ADDRESSABLE_DEVICE: Client._look_up,
    Query.COMPILE: Client._compile,
    Query.MEMORY_STATS: Client._memory_stats,
    Query.COST_ANALYSIS: Client._cost_analysis,
    Query.COMPILED_MEMORY_STATS: Client._compiled_memory_stats,
}


@functools.cache
def client() -> Client:
    """jaxlib loads a plugin once, so one client serves the process, across `clear_backends` too."""
    return Client()


def connect() -> Any:
    client()
    return jax_private.plugin_client(PLATFORM)
