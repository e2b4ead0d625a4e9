"""Walking and editing MLIR operations."""

from __future__ import annotations

import functools
import io
import re
import threading
from collections.abc import Container
from typing import Any

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, stablehlo

from xpujax.runtime.errors import CompileError
from xpujax.runtime.forks import held_over_forks

DONATION_MARKS = ("jax.buffer_donor", "tf.aliasing_output")
SHIELD = "xpujax.shielded"  # marks a CHLO op that hides from decomposition as a custom call
mlir_lock = held_over_forks(threading.RLock())


def operations(operation: Any) -> list[Any]:
    """All that are inside it, each after those that it holds."""
    found = []
    for region in operation.regions:
        for block in region.blocks:
            for view in block.operations:
                inner = view.operation
                if len(inner.regions):
                    found += operations(inner)
                found.append(inner)
    return found


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def chlo_equivalent(operation: Any) -> str | None:
    """For the CPU and for GPUs, JAX lowers a few functions to calls of its own kernels."""
    if operation.name != "stablehlo.custom_call":
        return None
    match = re.fullmatch(
        r"(?:cpu|cu|hip)_(lgamma|digamma)_ffi", operation.attributes["call_target_name"].value
    )
    types = [x.type for x in operation.operands]
    return f"chlo.{match[1]}" if match and [x.type for x in operation.results] == types[:1] == types else None


def replace(operation: Any, name: str, attributes: dict[str, Any]) -> None:
    """Puts in its place an op of another name, with the same operands and types."""
    types, operands = [result.type for result in operation.results], list(operation.operands)
    place = ir.InsertionPoint(operation)
    other = ir.Operation.create(name, types, operands, attributes, loc=operation.location, ip=place)
    for old, new in zip(operation.results, other.results, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


def decomposed(module: Any, has_rule: Container[str]) -> Any:
    _register_passes()
    copy = module.operation.clone(False).operation
    for operation in operations(copy):
        if name := chlo_equivalent(operation):
            replace(operation, name, {})
        elif operation.name.startswith("chlo.") and operation.name in has_rule:
            attributes = {name: operation.attributes[name] for name in operation.attributes}
            attributes |= {"call_target_name": ir.StringAttr.get(operation.name), SHIELD: ir.UnitAttr.get()}
            replace(operation, "stablehlo.custom_call", attributes)
    try:
        passmanager.PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(copy)
    except ir.MLIRError as error:
        raise CompileError(f"cannot decompose CHLO: {error}") from None
    copy.attributes[SHIELD] = ir.UnitAttr.get()
    return copy


def bytecode(module: Any) -> bytes:
    module.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def functions_of(module: Any) -> dict[str, Any]:
    return {
        operation.attributes["sym_name"].value: operation.operation
        for operation in module.regions[0].blocks[0].operations
        if operation.operation.name == "func.func"
    }


def main_of(module: Any) -> Any:
    """The function @main, or the only one."""
    functions = functions_of(module)
    if "main" not in functions and len(functions) != 1:
        raise CompileError("malformed StableHLO: there is no function @main")
    return functions["main" if "main" in functions else next(iter(functions))]


def optional(operation: Any, attribute: str) -> Any:
    return operation.attributes.get(attribute, ())


def calls_to(module: Any, name: str) -> list[Any]:
    """The custom calls with that target, and the composites of that name."""
    keys = {"stablehlo.custom_call": "call_target_name", "stablehlo.composite": "name"}
    return [x for x in operations(module) if x.name in keys and x.attributes[keys[x.name]].value == name]


def callees(operation: Any) -> list[str]:
    attributes = operation.attributes
    named = [attributes[key] for key in ("callee", "decomposition") if key in attributes]
    listed = optional(operation, "called_computations")
    return [symbol.value for symbol in (*named, *listed)]


class Standalone:
    """Writes one op as a module of its own, with the constants and the functions that it uses."""

    def __init__(self, module: Any, operation: Any, functions: dict[str, Any]) -> None:
        self.module, self.operation, self.functions = module, operation, functions

    def __call__(self) -> str:
        original = self.operation
        with mlir_lock, original.context, ir.Location.unknown():
            module = ir.Module.create()
            types = [x.type for x in original.results]
            is_tuple = len(types) == 1 and isinstance(
                types[0], ir.TupleType
            )  # as the partitioner leaves a call
            types = [types[0].get_type(k) for k in range(types[0].num_types)] if is_tuple else types
            signature = [x.type for x in original.operands], types
            block = func.FuncOp("main", signature, ip=ir.InsertionPoint(module.body)).add_entry_block()
            with ir.InsertionPoint(block):
                copy = self._copy(list(block.arguments))
                members = (stablehlo.get_tuple_element(copy.result, k) for k in range(len(types)))
                func.ReturnOp(list(members if is_tuple else copy.results))
            pending = [copy]
            copied: set[str] = set()
            while pending:
                user = pending.pop()
                for name in {name for each in (user, *operations(user)) for name in callees(each)} - copied:
                    copied.add(name)
                    pending.append(self.functions[name].clone(ir.InsertionPoint(module.body)).operation)
            return str(module)

    def _copy(self, operands: list[Any]) -> Any:
        if SHIELD in self.operation.attributes:
            attributes = {key: self.operation.attributes[key] for key in self.operation.attributes}
            del attributes[SHIELD]
            name, types = attributes.pop("call_target_name").value, [x.type for x in self.operation.results]
            return ir.Operation.create(name, types, operands, attributes)
        copy = self.operation.clone().operation
        for position, operand in enumerate(operands):
            copy.operands[position] = operand
        for inner in operations(copy):
            for position, operand in enumerate(inner.operands):
                if getattr(operand.owner, "name", "") == "stablehlo.constant":  # it may lie outside
                    inner.operands[position] = operand.owner.operation.clone(ir.InsertionPoint(inner)).result
        return copy
