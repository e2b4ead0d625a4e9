"""Reads StableHLO into the graph IR. Only this and `module_passes` touch MLIR."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

import jax
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from xpujax.jax_private import xla
from xpujax.lowering import limits
from xpujax.lowering.importer.attributes import QUANTIZED, leaf_types
from xpujax.lowering.importer.mlir_ops import bytecode, decomposed, functions_of, main_of, mlir_lock
from xpujax.lowering.importer.reader import Module, ModuleReader, NeedsDecomposition
from xpujax.lowering.importer.text import module_rows, module_text
from xpujax.lowering.ir.graph import Type
from xpujax.runtime.errors import CompileError

__all__ = [
    "Module",
    "import_module",
    "module_rows",
    "module_text",
    "parse",
    "signature",
    "with_static_shapes",
]

# JAX does not load the dialect of quantized types, so the parser is what refuses them.
_QUANT_TYPE = re.compile(r':(\d+):\d+: `!"quant"<"(.*?)">`')


def parse(text: str | bytes) -> Any:
    """An MLIR module from StableHLO text, MLIR bytecode or a portable artifact."""
    limits.check("the size in bytes", len(text), limits.MAX_MODULE_BYTES)
    data = text.encode(errors="replace") if isinstance(text, str) else text
    context = make_ir_context()
    try:
        if data.startswith(b"ML\xefR"):
            return stablehlo.deserialize_portable_artifact(context, data)
        limits.check_text(data)
        return ir.Module.parse(data.removeprefix(b"\xef\xbb\xbf"), context)
    except (ir.MLIRError, ValueError) as error:
        if quantized := _QUANT_TYPE.search(str(error)):
            line, type_ = quantized.groups()
            raise CompileError(f"<stablehlo>:{line}: {QUANTIZED}: !quant.{type_}") from None
        raise CompileError(f"malformed StableHLO: {error}") from None


def with_static_shapes(module: Any) -> Any:
    """A module that calls a polymorphic export, with the shapes of that call worked out."""
    with mlir_lock, module.context:
        functions = functions_of(module.operation)
        dynamic = {name for name, x in functions.items() if "?" in str(x.attributes["function_type"])}
        if not dynamic or "main" in dynamic or "main" not in functions:
            return module
        try:
            refined = xla.refine_shapes(bytecode(module.operation))
        except jax.errors.JaxRuntimeError as error:
            raise CompileError(f"cannot work out this program's dynamic shapes: {error}") from None
        return ir.Module.parse(refined, make_ir_context())


def import_module(module: Any, has_rule: Container[str]) -> Module:
    """CHLO ops and composites stay whole if their name `has_rule`, and are decomposed if not."""
    with mlir_lock, module.context, ir.Location.unknown():
        try:
            return ModuleReader(module.operation, has_rule).run()
        except NeedsDecomposition:
            return ModuleReader(decomposed(module, has_rule), has_rule).run()


def signature(module: Any, side: str = "results") -> tuple[str, list[Type]]:
    """The module's name and the types of its "results" or "inputs", without the cost of importing it."""
    with mlir_lock, module.context:
        operation = module.operation
        main = main_of(operation)
        try:
            listed = getattr(main.attributes["function_type"].value, side)
            types = [leaf for x in listed for leaf in leaf_types(x)]
        except ValueError as error:
            raise CompileError(f"cannot compile this program: {error}") from None
        return operation.attributes["sym_name"].value if "sym_name" in operation.attributes else "main", types
