"""Runs the passes that work on the StableHLO module, before it is partitioned and imported."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from xpujax.lowering.expand.custom_calls import Handle, handles_named_in
from xpujax.lowering.importer.mlir_ops import bytecode, calls_to, main_of, mlir_lock, operations
from xpujax.lowering.pipeline import enabled_user_passes
from xpujax.lowering.runner import Pass
from xpujax.lowering.user_passes import ModuleEditor, Rewrite
from xpujax.runtime.errors import CompileError
from xpujax.runtime.ir.source import error_text
from xpujax.runtime.options import Options, options


class Edited(NamedTuple):
    module: Any
    passes: list[Pass]
    handles: list[Handle]  # the kernels that the passes put in, which the module only names


def run_module_passes(module: Any, settings: Options) -> Edited:
    """Each pass edits a copy, so `module` stays as it is."""
    passes, handles = list[Pass](), list[Handle]()
    for name, action, _, target in enabled_user_passes(settings):
        if isinstance(action, Rewrite):
            continue
        with mlir_lock, module.context, ir.Location.unknown(), options(chip=settings.chip):
            if not target or calls_to(module.operation, target):
                start = time.perf_counter()
                edited, _keepalive = _edited(module, name, action)
                handles += handles_named_in(bytecode(edited.operation))
                passes.append(Pass(name, time.perf_counter() - start, module, edited))
                module = edited
    return Edited(module, passes, handles)


def _edited(module: Any, name: str, edit: ModuleEditor) -> tuple[Any, object]:
    """The new module, and what the pass returned."""
    copy = ir.Module.parse(bytecode(module.operation))
    try:
        returned = edit(copy)
    except Exception as error:
        raise CompileError(f"pass {name} failed: {error_text(error)}") from error
    if isinstance(returned, str | bytes):
        raise CompileError(f"pass {name} returned text; it has to edit the module, or return an ir.Module")
    if isinstance(returned, ir.Module):
        copy = returned if returned.context is copy.context else ir.Module.parse(bytecode(returned.operation))
    try:
        copy.operation.verify()
        old, new = (main_of(x.operation).attributes["function_type"] for x in (module, copy))
    except (ir.MLIRError, CompileError) as error:
        raise CompileError(f"pass {name} left an invalid module: {error}") from None
    if old != new:
        raise CompileError(f"pass {name} changed the type of @main from {old} to {new}")
    _lend_locations(copy)
    return copy, returned


def _lend_locations(module: Any) -> None:
    """A new op with no location takes that of the op after it, where a pass usually inserts."""
    following = None
    for operation in reversed(operations(module.operation)):
        if not isinstance(operation.location, ir.UnknownLoc):
            following = operation.location
        elif following is not None and operation.name.startswith(("stablehlo.", "chlo.")):
            operation.location = following
