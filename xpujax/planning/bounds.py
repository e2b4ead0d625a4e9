"""What a program needs at the least, read from its StableHLO without compiling it.

A search drops candidates by these bounds, so they hold whatever the compiler goes on to do.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from xpujax.frontend.stages import Lowered
from xpujax.lowering import importer
from xpujax.lowering.importer.meshes import process_grid
from xpujax.lowering.importer.mlir_ops import bytecode, functions_of, main_of, mlir_lock, operations
from xpujax.planning.outcome import TimeFloor
from xpujax.runtime.ir.dtypes import TOKEN, chip_bytes
from xpujax.runtime.machine.chip import Chip

_USES_THE_HOST = re.compile(rb"pinned_host|_xla_compute_type")
_NARROW_TYPE = re.compile(r"[x<](?:u?i[248]|f[468]E\w+)>")
_WIDE_TYPES = ("f32", "tf32", "bf16", "f16", "i16", "i32", "other")
_COUNTED_TYPES = ("f32", "bf16", "f16")

_PRODUCTS = ("dot", "dot_general")
# If all of the result is needed, so is all of each operand.
_NEEDS_ALL = frozenset((
    "abs", "add", "all_gather", "all_reduce", "all_to_all", "broadcast_in_dim", "concatenate", "convert",
    "cosine", "divide", "exponential", "log", "logistic", "maximum", "mhlo.copy", "minimum", "multiply",
    "negate", "reduce", "reduce_scatter", "reshape", "rsqrt", "sine", "sqrt", "subtract", "tanh", "transpose",
    *_PRODUCTS,
))  # fmt: skip
# The result is some of the first operand's elements.
_PICKS = frozenset(("slice", "dynamic_slice", "gather"))


def lower_bounds(lowered: Lowered) -> tuple[int, TimeFloor]:
    """The bytes of one chip's arguments, and the time of its matrix products at the chip's highest rate."""
    module, options = lowered.module.operation, lowered.options
    with mlir_lock, module.context:
        hardware = f"{math.prod(process_grid(module))} {options.chip.name}"
        uses_the_host = _USES_THE_HOST.search(bytecode(module))
    if uses_the_host:
        return 0, TimeFloor(0.0, hardware)
    arguments = importer.signature(lowered.module, "inputs")[1]
    nbytes = sum(chip_bytes(dtype, math.prod(shape)) for dtype, shape in arguments if dtype is not TOKEN)
    if options.black_list or options.passes:  # a host step or a library call may take any time
        return nbytes, TimeFloor(0.0, hardware)
    with mlir_lock, module.context:
        flops = _ProductChains(module).longest()
        types = {x.type for each in operations(module) for x in each.operands}
        rate = _highest_rate(options.chip, any(_NARROW_TYPE.search(str(each)) for each in types))
    return nbytes, TimeFloor(flops / rate, hardware)


def _highest_rate(chip: Chip, has_narrow_types: bool) -> float:
    rates = [rate for name, rate in chip.matrix_rates if has_narrow_types or name in _WIDE_TYPES]
    on_the_cores = 2 * chip.clusters * chip.cores * (chip.vector_bits // 16) * chip.clock_hz
    return max(*rates, on_the_cores)


# For a value, the most operations on any chain of products that leads to it, by where the chain starts: at
# a loop's carry, or at None for anywhere else. It is empty unless the value is dense data, since a product
# with a constant, a broadcast or a mask may never be computed.
_Chains: TypeAlias = dict[Any, int]


def _merged(chains: Iterable[_Chains], more: int = 0) -> _Chains:
    merged: _Chains = {}
    for start, flops in itertools.chain.from_iterable(each.items() for each in chains):
        merged[start] = max(merged.get(start, 0), flops + more)
    return merged


def _kind(operation: Any) -> str:
    return str(operation.name).removeprefix("stablehlo.")


def _size(value: Any) -> int:
    return math.prod(value.type.shape)


def _maker(value: Any, kind: str) -> Any:
    is_made_so = isinstance(value.owner, ir.Operation | ir.OpView) and _kind(value.owner.operation) == kind
    return value.owner.operation if is_made_so else None


class _ProductChains:
    """Finds the longest chain of products in which each needs all of the one before.

    The sum of all products is no bound: the compiler drops those that are unused, merges equal ones and may
    move one out of its loop. None of that can happen to a link in such a chain.
    """

    def __init__(self, module: Any) -> None:
        self._main, self._functions = main_of(module), functions_of(module)
        # Attention skips the tiles that its mask empties, so nothing of the size of its scores is counted.
        self._score_sizes = {
            _size(each.results[0])
            for each in operations(module)
            if _kind(each).startswith("exponential") and not _maker(each.operands[0], "negate")
        }

    def longest(self) -> int:
        body = self._main.regions[0].blocks[0]
        return _merged(self._block(body, [{None: 0}] * len(body.arguments))).get(None, 0)

    def _block(self, block: Any, arguments: Sequence[_Chains]) -> list[_Chains]:
        known = dict(zip(block.arguments, arguments, strict=True))
        *body, last = (each.operation for each in block.operations)
        for operation in body:
            operands = [known.get(x, {}) for x in operation.operands]
            known.update(zip(operation.results, self._results(operation, operands), strict=False))
        return [known.get(x, {}) for x in last.operands]

    def _results(self, operation: Any, operands: list[_Chains]) -> list[_Chains]:
        kind = _kind(operation)
        if kind == "func.call":
            callee = self._functions[operation.attributes["callee"].value]
            return self._block(callee.regions[0].blocks[0], operands)
        if kind == "while":
            return self._loop(operation, operands)
        if kind == "optimization_barrier":
            return operands
        if len(operation.results) != 1 or not any(operands):
            return []
        if kind in _PICKS:
            return [{None: 0}] if operands[0] else []
        if kind not in _NEEDS_ALL or not _size(operation.results[0]):
            return []
        if kind == "broadcast_in_dim" and _size(operation.results[0]) > _size(operation.operands[0]):
            return []
        return [_merged(operands, self._flops(operation) if kind in _PRODUCTS and all(operands) else 0)]

    def _flops(self, product: Any) -> int:
        (left, right), result = product.operands, product.results[0]
        if str(result.type.element_type) not in _COUNTED_TYPES:
            return 0
        if not self._score_sizes.isdisjoint(map(_size, (left, right, result))):
            return 0
        summed = [-1]
        if _kind(product) == "dot_general":
            numbers = stablehlo.DotDimensionNumbers(product.attributes["dot_dimension_numbers"])
            summed = numbers.lhs_contracting_dimensions
        return 2 * _size(result) * math.prod(left.type.shape[k] for k in summed)

    def _loop(self, loop: Any, operands: list[_Chains]) -> list[_Chains]:
        """A chain from a carry back to itself is made on every trip."""
        trips, body = _trips(loop), loop.regions[1].blocks[0]
        if trips < 1:
            return []
        carries = list(body.arguments)
        ends = self._block(
            body, [{x: 0} if before else {} for x, before in zip(carries, operands, strict=True)]
        )
        return [
            _merged([before], trips * end[carry]) if carry in end else {}
            for carry, before, end in zip(carries, operands, ends, strict=True)
        ]


def _integer(value: Any) -> int | None:
    constant = _maker(value, "constant")
    if constant is None or not isinstance(value.type.element_type, ir.IntegerType):
        return None
    return int(ir.DenseIntElementsAttr(constant.attributes["value"])[0])


def _trips(loop: Any) -> int:
    """Of a loop that counts up by one between constants, as a scan does. For any other, 0."""
    test, body = (region.blocks[0] for region in loop.regions)
    comparison = _maker(list(test.operations)[-1].operands[0], "compare")
    if comparison is None or "LT" not in str(comparison.attributes["comparison_direction"]):
        return 0
    counter, limit = comparison.operands
    if counter not in list(test.arguments):
        return 0
    position = list(test.arguments).index(counter)
    step = _maker(list(body.operations)[-1].operands[position], "add")
    if step is None or step.operands[0] != body.arguments[position] or _integer(step.operands[1]) != 1:
        return 0
    first, last = _integer(loop.operands[position]), _integer(limit)
    return 0 if first is None or last is None else last - first
