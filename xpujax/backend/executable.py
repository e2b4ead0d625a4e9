"""A module that JAX has compiled. JAX's cache knows nothing of our options, so each run picks its program."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from xpujax import jax_private
from xpujax.backend import abi
from xpujax.backend.abi import Word
from xpujax.backend.device import MEMORY_KIND, Device
from xpujax.backend.failures import ArgumentError
from xpujax.lowering import importer
from xpujax.lowering.expand.registry import RULES
from xpujax.runtime import dtypes
from xpujax.runtime.loaded import LoadedProgram
from xpujax.runtime.memory import aligned_copy
from xpujax.runtime.options import Options, current_options
from xpujax.runtime.program import Program, Role, aligned
from xpujax.runtime.program_verify import check_fits
from xpujax.stages import Lowered

_numbers = itertools.count()
BY_FINGERPRINT: weakref.WeakValueDictionary[bytes, DeviceExecutable] = weakref.WeakValueDictionary()


class _Variant:
    """The program for one choice of options."""

    def __init__(self, loaded: LoadedProgram) -> None:
        program = loaded.program
        self.loaded, self.donated = loaded, sorted(program.donated)
        self.argument_bytes = program.role_bytes(Role.ARGUMENT)
        self.own_bytes = program.global_bytes - self.argument_bytes
        self.sizes = [aligned(tensor.nbytes) for tensor in program.arguments]


class DeviceExecutable:
    def __init__(self, code: bytes, device: Device, delete: Callable[[int], int], do_nothing: int) -> None:
        self._code, self._device, self._delete = code, device, delete
        self._parsed = [importer.parse(code)]  # until its first use: it is many times the size of the code
        self._variants: dict[Hashable, _Variant] = {}
        self._latest: tuple[Options | None, Any] = None, None
        self.heap = abi.Heap()
        self.handle = self._describe(importer.import_module(self._parsed[0], RULES), do_nothing)

    def _describe(self, module: importer.Module, do_nothing: int) -> int:
        heap, device, results = self.heap, self._device, module.graph.results
        # JAX passes a token as an empty array of booleans, and takes it back as one.
        types = [abi.TYPE_NUMBERS[dtypes.BOOL if x.dtype is dtypes.TOKEN else x.dtype] for x in results]
        outputs = [
            heap.words([number, *heap.array(x.shape), device.memory])
            for number, x in zip(types, results, strict=True)
        ]
        handle, fingerprint = heap.record(abi.EXECUTABLE), str(next(_numbers)).encode()
        words = abi.words_at(handle)
        words[Word.SELF], words[Word.HANDLES], words[Word.OUTPUTS] = id(self), 1, heap.words(outputs)
        count, (kind, kind_size) = len(results), heap.text(MEMORY_KIND)
        abi.fill(
            handle,
            Executable_NumOutputs=count,
            Executable_Name=heap.text(module.name),
            Executable_NumReplicas=1,
            Executable_NumPartitions=1,
            Executable_OutputMemoryKinds=(count, heap.words([kind] * count), heap.words([kind_size] * count)),
            Executable_OutputElementTypes=(heap.text(np.array(types, np.int32).tobytes())[0], count),
            Executable_OutputDimensions=(
                count,
                heap.words([size for x in results for size in x.shape]),
                heap.words([len(x.shape) for x in results]),
            ),
            Executable_Fingerprint=heap.text(fingerprint),
            LoadedExecutable_AddressableDevices=heap.array([device.handle]),
            LoadedExecutable_GetDeviceAssignment=(
                *heap.text(jax_private.device_assignment([device.number])),
                0,
                do_nothing,
            ),
            LoadedExecutable_AddressableDeviceLogicalIds=heap.array([0]),
        )
        BY_FINGERPRINT[fingerprint] = self
        return handle

    def lowered(self, options: Options) -> Lowered:
        try:
            module = self._parsed.pop()
        except IndexError:
            module = importer.parse(self._code)
        return Lowered(module, options=options)

    def program(self, options: Options) -> Program:
        return self._variant(options).loaded.program

    def _variant(self, options: Options) -> _Variant:
        key = options.compile_key
        if key not in self._variants:
            self._variants[key] = _Variant(self.lowered(options).compile().loaded)
        return self._variants[key]

    def execute(self, arguments: list[Any], args_address: int) -> list[Any]:
        """Called by front.ll with what each argument holds, or None if it holds nothing."""
        options, device = current_options(), self._device
        if options is not device.options:
            device.adopt(options)
        latest, variant = self._latest
        if options is not latest:
            variant = self._variant(options)
            self._latest = options, variant
        for argument in arguments:
            if argument is None:
                position = [x is None for x in arguments].index(True)
                raise ArgumentError(
                    f"argument {position} was deleted or donated, or the call that made it failed"
                )
        held = variant.own_bytes
        if variant.donated:
            held = self._donate(variant, arguments, abi.words_at(args_address))
        elif not device.has_room(held):
            self._refuse(variant, held)
        device.running_bytes += held
        try:
            return variant.loaded.run(arguments, options)
        finally:
            device.running_bytes -= held

    def _refuse(self, variant: _Variant, more: int) -> None:
        program = variant.loaded.program
        check_fits(program, self._device.bytes_in_use + more - program.global_bytes)

    def _donate(self, variant: _Variant, arguments: list[Any], args: abi.Words) -> int:
        """Deletes the donated arrays, once the run is sure to start. Gives the bytes that it will hold."""
        settings, buffers = abi.words_at(args[3]), abi.words_at(abi.words_at(args[4])[0])[: len(arguments)]
        kept = set(abi.words_at(settings[7])[: settings[8]]).intersection(variant.donated)
        given = [position for position in variant.donated if position not in kept]
        if len(set(buffers)) < len(buffers):
            _check_unshared(buffers, given)
        held = variant.own_bytes + sum(variant.sizes[position] for position in kept)
        if not self._device.has_room(held):
            self._refuse(variant, held)
        for position in kept:
            if isinstance(arguments[position], np.ndarray):
                arguments[position] = aligned_copy(arguments[position])
        for position in given:
            if not self._delete(buffers[position]):
                raise ArgumentError(f"argument {position} was deleted or donated by another thread")
            held += variant.sizes[position]
        return held


def _check_unshared(buffers: list[int], donated: list[int]) -> None:
    first_uses: dict[int, int] = {}
    given = set(donated)
    for position, buffer in enumerate(buffers):
        first = first_uses.setdefault(buffer, position)
        if first != position and (first in given or position in given):
            raise ArgumentError(
                f"arguments {first} and {position} (counting flattened arrays) are the same array, and it is "
                "donated. An array can be donated only if it is passed once; pass a copy (jnp.copy)."
            )
