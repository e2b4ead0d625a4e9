"""One virtual chip as JAX sees it: its description, and the account of its global memory."""

from __future__ import annotations

import ctypes
import gc
from typing import Any

from xpujax.backend import PLATFORM, abi
from xpujax.backend.abi import Word
from xpujax.runtime import dtypes
from xpujax.runtime.errors import OptionError, OutOfMemoryError
from xpujax.runtime.options import Options
from xpujax.runtime.program import aligned
from xpujax.runtime.units import format_bytes

MEMORY_KIND = "device"
DEVICES: list[Device] = []  # filled when JAX starts the backend


class Device:
    """It is the chip that the options name. That can change only while it holds no arrays."""

    def __init__(self, number: int, options: Options, do_nothing: int) -> None:
        self.number = number
        self.options = options  # those of the latest use
        self.running_bytes = 0  # what programs in progress hold, beside arrays
        self.peak_bytes = 0
        self.has_warned = False  # that skip-run's arrays read as zeros
        self._heap = heap = abi.Heap()
        self.handle, self.memory = heap.record(abi.DEVICE), heap.record(abi.MEMORY)
        abi.words_at(self.memory)[Word.HOME] = self.handle
        # front.ll keeps these two.
        self.array_bytes = ctypes.c_int64.from_address(self.memory + 8 * Word.BYTES_IN_USE)
        self._allocations = ctypes.c_int64.from_address(self.memory + 8 * Word.ALLOCATIONS)
        abi.fill(
            self.handle,
            DeviceDescription_Id=number,
            DeviceDescription_Kind=heap.text(options.chip.name),
            DeviceDescription_DebugString=heap.text(f"{PLATFORM}:{number}"),
            DeviceDescription_ToString=heap.text(f"XpuDevice(id={number})"),
            Device_GetDescription=self.handle,
            Device_IsAddressable=True,
            Device_LocalHardwareId=number,
            Device_AddressableMemories=heap.array([self.memory]),
            Device_DefaultMemory=self.memory,
            Device_GetAttributes=(0, 0, 0, do_nothing),
        )
        abi.fill(
            self.memory,
            Memory_Id=number,
            Memory_Kind=heap.text(MEMORY_KIND),
            Memory_DebugString=heap.text(f"{PLATFORM}:{number} global memory"),
            Memory_ToString=heap.text(f"XpuMemory(id={number})"),
            Memory_AddressableByDevices=heap.array([self.handle]),
        )

    @property
    def bytes_in_use(self) -> int:
        return self.array_bytes.value + self.running_bytes

    def _differs(self, options: Options) -> bool:
        return options.skip_run != self.options.skip_run or options.chip != self.options.chip

    def adopt(self, options: Options) -> None:
        """Takes on the chip and the mode that `options` name."""
        if self._differs(options):
            if self.bytes_in_use:
                gc.collect()
            if self.bytes_in_use:
                raise OptionError(self._refusal(options))
            self.peak_bytes, self.has_warned = 0, False
        self.options = options

    def _refusal(self, options: Options) -> str:
        old, new = self.options.chip.name, options.chip.name
        if options.chip != self.options.chip:
            change = f"change the chip from {old} to {new if new != old else 'another of that name'}"
        else:
            change = f"turn skip-run {'on' if options.skip_run else 'off'}"
        return (
            f"cannot {change} while arrays are alive on the device ({format_bytes(self.bytes_in_use)}). "
            "Delete them first (jax.live_arrays() lists them), or choose the chip and skip-run "
            "before the first array is made, with XPUJAX_CHIP and XPUSIM_SKIP_RUN."
        )

    def has_room(self, nbytes: int) -> bool:
        """Whether that much more fits. If so, it counts toward the peak."""
        total = self.array_bytes.value + self.running_bytes + nbytes
        if total > self.peak_bytes:
            capacity = self.options.chip.main.capacity
            if total > capacity:
                gc.collect()  # arrays that only a reference cycle holds
                total = self.bytes_in_use + nbytes
                if total > capacity:
                    return False
            self.peak_bytes = max(self.peak_bytes, total)
        return True

    def admit(self, array: Any) -> None:
        """Raises `OutOfMemoryError` unless a new array fits."""
        nbytes = array.nbytes
        if not self.has_room(aligned(nbytes)):
            label = f"an array {dtypes.type_text(dtypes.from_numpy(array.dtype), array.shape)}"
            chip, held = self.options.chip, self.bytes_in_use
            raise OutOfMemoryError(
                f"{label} needs {format_bytes(nbytes)} ({nbytes:,} bytes) of global memory, but other "
                f"arrays hold {format_bytes(held)} ({held:,} bytes) of {chip.name}'s "
                f"{format_bytes(chip.main.capacity)} ({chip.main.capacity:,} bytes).\n"
                "Deleting arrays (jax.live_arrays() lists them) or a narrower dtype can make it fit.",
                held + aligned(nbytes),
                chip.main.capacity,
            )

    def statistics(self, options: Options) -> tuple[int, int, int, int]:
        """The bytes in use, their peak, the arrays made so far and the capacity."""
        if self.bytes_in_use or not self._differs(options):
            options = self.options
        peak = 0 if self._differs(options) else max(self.peak_bytes, self.bytes_in_use)
        return self.bytes_in_use, peak, self._allocations.value, options.chip.main.capacity
