"""A module that JAX has compiled. JAX's cache knows nothing of our options, so each run picks its program."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from xpujax import jax_private
from xpujax.backend import abi
from xpujax.backend.abi import Word
from xpujax.backend.device import MEMORY_KIND, Device
from xpujax.backend.failures import GONE, ArgumentError, Verdict, verdict
from xpujax.backend.front import Front
from xpujax.lowering import importer
from xpujax.lowering.expand.custom_calls import handles_named_in
from xpujax.lowering.graph import Type
from xpujax.runtime import dtypes
from xpujax.runtime.loaded import LoadedProgram
from xpujax.runtime.memory import aligned_copy
from xpujax.runtime.options import Options, current_options
from xpujax.runtime.program import Role, aligned, walk
from xpujax.runtime.program_verify import check_fits
from xpujax.runtime.source import Source, is_library
from xpujax.stages import Lowered

_numbers = itertools.count()
BY_FINGERPRINT: weakref.WeakValueDictionary[bytes, DeviceExecutable] = weakref.WeakValueDictionary()


class _Variant:
    """The program for one choice of options."""

    def __init__(self, loaded: LoadedProgram) -> None:
        program = loaded.program
        self.loaded, self.donated = loaded, sorted(program.donated)
        self.global_bytes = program.global_bytes
        self.own_bytes = program.global_bytes - program.role_bytes(Role.ARGUMENT)
        self.sizes = [aligned(tensor.nbytes) for tensor in program.arguments]


class DeviceExecutable:
    def __init__(self, code: bytes, device: Device, front: Front) -> None:
        self._module, self._device, self._donate = importer.parse(code), device, front.donate
        self._handles = handles_named_in(code)  # JAX may drop them before another option needs a compile
        self._variants: dict[Hashable, _Variant] = {}
        self._is_eager = False
        self._heap, self.costs = abi.Heap(), abi.Heap()
        self.handle = self._describe(front)

    def _describe(self, front: Front) -> int:
        def layouts(types: list[Type]) -> tuple[int, int]:
            return len(types), heap.words([front.layouts[len(shape)] for _, shape in types])

        heap, device, (name, results) = self._heap, self._device, importer.signature(self._module)
        shapes = [shape for _, shape in results]
        # JAX passes a token as an empty array of booleans, and takes it back as one.
        types = [abi.TYPE_NUMBERS[dtypes.BOOL if x is dtypes.TOKEN else x] for x, _ in results]
        outputs = [
            heap.words([number, *heap.array(shape), device.memory])
            for number, shape in zip(types, shapes, strict=True)
        ]
        handle, fingerprint = heap.record(abi.EXECUTABLE), str(next(_numbers)).encode()
        words = abi.words_at(handle)
        words[Word.SELF], words[Word.HANDLES], words[Word.OUTPUTS] = id(self), 1, heap.words(outputs)
        count, (kind, kind_size) = len(results), heap.text(MEMORY_KIND)
        abi.fill(
            handle,
            Executable_NumOutputs=count,
            Executable_Name=heap.text(name),
            Executable_NumReplicas=1,
            Executable_NumPartitions=1,
            Executable_OutputMemoryKinds=(count, heap.words([kind] * count), heap.words([kind_size] * count)),
            Executable_OutputElementTypes=(heap.text(np.array(types, np.int32).tobytes())[0], count),
            Executable_OutputDimensions=(
                count,
                heap.words([size for shape in shapes for size in shape]),
                heap.words([len(shape) for shape in shapes]),
            ),
            Executable_GetOutputLayouts=layouts(results),
            Executable_GetParameterLayouts=layouts(importer.signature(self._module, "inputs")[1]),
            Executable_Fingerprint=heap.text(fingerprint),
            LoadedExecutable_AddressableDevices=heap.array([device.handle]),
            LoadedExecutable_GetDeviceAssignment=(
                *heap.text(jax_private.device_assignment([device.number])),
                0,
                front.do_nothing,
            ),
            LoadedExecutable_AddressableDeviceLogicalIds=heap.array([0]),
        )
        BY_FINGERPRINT[fingerprint] = self
        return handle

    def note_caller(self, caller: Source) -> None:
        """A program with no line but its caller's is an eager op, which other lines will share."""
        steps = walk(self.loaded(current_options()).program.steps)
        sources = (each for step in steps for each in getattr(step, "sources", (step.source,)))
        self._is_eager = all(_line(source) in (None, _line(caller)) for source in sources)
        for variant in self._variants.values():
            variant.loaded.eager = self._is_eager

    def lowered(self, options: Options) -> Lowered:
        return Lowered(self._module, options=options)

    def loaded(self, options: Options) -> LoadedProgram:
        return self._variant(options).loaded

    def _variant(self, options: Options) -> _Variant:
        key = options.compile_key
        if key not in self._variants:
            loaded = self.lowered(options).compile().loaded
            loaded.eager = self._is_eager
            self._variants[key] = _Variant(loaded)
        return self._variants[key]

    def execute(self, arguments: list[Any], args_address: int) -> list[Any] | Verdict:
        """Called by front.ll with what each argument holds, or None if it holds nothing."""
        device = self._device
        try:
            options = current_options()
            if options is not device.options:
                device.adopt(options)
            variant = self._variants.get(options.compile_key) or self._variant(options)
            if id(None) in map(id, arguments):
                raise ArgumentError(f"argument {[x is None for x in arguments].index(True)} {GONE}")
            held = variant.own_bytes
            if variant.donated:
                held = self._take_donations(variant, arguments, abi.words_at(args_address))
            elif not device.has_room(held):
                self._refuse(variant, held)
        except Exception as error:
            # jaxlib deletes donated arguments unless it is told of the failure, and nothing has run yet.
            if any(each.donated for each in list(self._variants.values())):
                return verdict(error)
            raise
        # Below zero if an array is passed twice, since the program counts it twice.
        others = device.array_bytes.value + device.running_bytes + held - variant.global_bytes
        device.running_bytes += held
        try:
            return variant.loaded.run(arguments, options, others)
        finally:
            device.running_bytes -= held

    def _refuse(self, variant: _Variant, more: int) -> None:
        check_fits(variant.loaded.program, self._device.bytes_in_use + more - variant.global_bytes)

    def _take_donations(self, variant: _Variant, arguments: list[Any], args: abi.Words) -> int:
        """Deletes the donated arrays, once the run is sure to start. Gives the bytes that it will hold."""
        settings, buffers = abi.words_at(args[3]), abi.words_at(abi.words_at(args[4])[0])[: len(arguments)]
        kept = set(abi.words_at(settings[7])[: settings[8]]).intersection(variant.donated)
        given = [position for position in variant.donated if position not in kept]
        if len(set(buffers)) < len(buffers):
            _check_unshared(buffers, given)
        held = variant.own_bytes + sum(variant.sizes[position] for position in kept)
        if not self._device.has_room(held):
            self._refuse(variant, held)
        for position in given:
            if not self._donate(buffers[position]):
                raise ArgumentError(f"argument {position} was deleted or donated by another thread")
            held += variant.sizes[position]
        for position in variant.donated:
            # Any reference beside the list's and the count's own is a buffer, or a run that still reads it.
            if sys.getrefcount(arguments[position]) > 2 and isinstance(arguments[position], np.ndarray):
                arguments[position] = aligned_copy(arguments[position])
        return held


def _line(source: Source) -> tuple[str, int, str] | None:
    frame = source.frame
    if frame is None or is_library(frame.file):
        return None
    return frame.file, frame.line, frame.function.rpartition(".")[2]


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
