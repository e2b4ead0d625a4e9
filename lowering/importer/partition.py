"""Turns a sharded module into the module of one chip, and restores the attributes that XLA drops."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from xpujax.jax_private.partitioner import bad_module, emit_sentinel, run_partitioner
from xpujax.lowering.importer import meshes
from xpujax.lowering.importer.mlir_ops import (
    DONATION_MARKS,
    bytecode,
    main_of,
    mlir_lock,
    operations,
    optional,
    replace,
)
from xpujax.runtime.errors import CompileError
from xpujax.runtime.ir.collective import Partitioning

_KEPT_ATTRIBUTES = ("mhlo.memory_kind", "jax.result_info")
# XLA honours a call's sharding only under the names of its own callbacks: the second is called on each shard.
_OWN_CALL, _CALLBACKS = (
    "xpujax.call",
    ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback"),
)
_PLACEMENT, _FRONTEND = "annotate_device_placement", "mhlo.frontend_attributes"
_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding")
# XLA has ops of its own for these, and gives them back under its own names.
_CHLO = {
    f"mhlo.{name}": f"chlo.{name}"
    for name in ["acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "mulhi", "sinh", "ragged_dot"]
}
_CHLO |= {"mhlo.topk": "chlo.top_k"}


@dataclass(frozen=True)
class Partitioned:
    """The module of one chip, and an `OpSharding` for each of its parameters and results."""

    module: Any
    parameter_shardings: list[Any]
    result_shardings: list[Any]


def _has_attribute(module: Any, name: str) -> bool:
    listed = [x for side in ("arg_attrs", "res_attrs") for x in optional(main_of(module), side)]
    return any(name in x for x in (*listed, *(operation.attributes for operation in operations(module))))


def spread_over_its_mesh(module: Any) -> dict[str, int]:
    """JAX counts one partition if an abstract mesh is named only inside the program. Gives its axes."""
    with mlir_lock, module.context:
        found = meshes.meshes_of(module.operation)
        count = max((mesh.ids.size for mesh in found.values()), default=1)
        if count == 1 or meshes.process_grid(module.operation) != (1, 1):
            return {}
        meshes.set_partitions(module.operation, count)
        return dict(meshes.axes_of(found, count))


def needs_partitioning(module: Any) -> bool:
    """Whether it describes whole arrays on several chips, as opposed to what one chip does."""
    with mlir_lock, module.context:
        operation = module.operation
        replicas, partitions = meshes.process_grid(operation)
        if partitions == 1 or meshes.is_partitioned(operation):
            return False
        inner = operations(operation)
        is_sharded = any(_has_attribute(operation, name) for name in _SHARDING_ATTRIBUTES)
        is_sharded |= any(x.name.startswith("sdy.") and x.name != "sdy.mesh" for x in inner)
        if is_sharded and replicas > 1:
            raise CompileError("a module with shardings must have one replica (mhlo.num_replicas)")
        knows_chips = {*meshes.COLLECTIVES, "partition_id"}
        return is_sharded or (
            replicas == 1 and not any(x.name.removeprefix("stablehlo.") in knows_chips for x in inner)
        )


def partition(
    module: Any,
    chips: Sequence[int] | None = None,
    open_parameters: Sequence[bool] | None = None,
    open_results: Sequence[bool] | None = None,
) -> Partitioned:
    """Partition k runs on `chips[k]`. The partitioner chooses the shardings that are open.

    As in XLA's options, one flag may stand for all, and none for all closed. By default, what the module
    leaves unsaid is open.
    """
    with mlir_lock, module.context, ir.Location.unknown():
        whole = module.operation.clone(False).operation
        main, grids = main_of(whole), meshes.meshes_of(whole)
        chips = tuple(range(meshes.process_grid(whole)[1]) if chips is None else chips)
        signature = main.attributes["function_type"].value
        attrs = _attributes(main, "arg_attrs", len(signature.inputs))
        result_attrs = _attributes(main, "res_attrs", len(signature.results))
        kept = [list(map(_kept, side)) for side in (attrs, result_attrs)]
        attrs = [{key: x for key, x in each.items() if key not in DONATION_MARKS} for each in attrs]
        _set_attributes(main, "arg_attrs", attrs)
        _add_sentinel(main, result_attrs)
        _rename_calls(whole)
        opened = _opened(open_parameters, attrs), [*_opened(open_results, result_attrs), False]
        uses_shardy = bool(grids) or not _has_attribute(whole, "mhlo.sharding")
        code, parameters, (*results, _) = run_partitioner(bytecode(whole), len(chips), uses_shardy, *opened)
        name = _text(whole, "sym_name") or "main"
    copies = (tuple(_copies(x, len(chips)) for x in side) for side in (parameters, results))
    axes = meshes.axes_of(grids, len(chips))
    with mlir_lock, make_ir_context(), ir.Location.unknown():
        try:
            local = ir.Module.parse(code)
        except ir.MLIRError as error:
            raise bad_module(error) from None
        _restore(local.operation, name, *kept)
        meshes.mark_partitioned(local.operation, Partitioning(chips, axes, *copies))
    return Partitioned(local, parameters, results)


def _attributes(function: Any, side: str, count: int) -> list[dict[str, Any]]:
    listed = [{entry.name: entry.attr for entry in attrs} for attrs in optional(function, side)]
    return listed or [{} for _ in range(count)]


def _kept(attrs: dict[str, Any]) -> dict[str, str]:
    """The attributes to restore afterwards, as text because they move to another MLIR context.

    An aliased parameter becomes a plain donor: its shards may differ from its result's.
    """
    kept = {key: str(x) for key, x in attrs.items() if key in _KEPT_ATTRIBUTES}
    return kept | ({DONATION_MARKS[0]: "true"} if attrs.keys() & DONATION_MARKS else {})


def _set_attributes(function: Any, side: str, attrs: Sequence[dict[str, Any]]) -> None:
    function.attributes[side] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in attrs])


def _opened(given: Sequence[bool] | None, attrs: Sequence[dict[str, Any]]) -> list[bool]:
    if given is None:
        said = [[str(each[name]) for name in _SHARDING_ATTRIBUTES if name in each] for each in attrs]
        return [not texts or "?}" in texts[0] for texts in said]
    return list(given) if len(given) == len(attrs) else [any(given)] * len(attrs)


def _return(function: Any, values: Sequence[Any]) -> None:
    """Makes `values` the function's results."""
    block, old = function.regions[0].blocks[0], _terminator(function)
    ir.Operation.create("func.return", [], list(values), ip=ir.InsertionPoint(old), loc=old.location)
    old.erase()
    signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in values])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def _terminator(function: Any) -> Any:
    members = function.regions[0].blocks[0].operations
    return members[len(members) - 1]


def _add_sentinel(main: Any, result_attrs: Sequence[dict[str, Any]]) -> None:
    """Adds the op that stops XLA's compile. It is one more result, so that no pass drops it."""
    with ir.InsertionPoint(_terminator(main)):
        sentinel = emit_sentinel()
    _return(main, [*_terminator(main).operands, sentinel])
    _set_attributes(main, "res_attrs", [*result_attrs, {}])


def _text(operation: Any, attribute: str) -> str:
    return str(getattr(optional(operation, attribute), "value", ""))


def _target(operation: Any) -> str:
    return _text(operation, "call_target_name")


def _rename_calls(module: Any) -> None:
    for operation in operations(module):
        if _target(operation) == _PLACEMENT:  # XLA would drop it for a CPU, but keeps a barrier's attributes
            replace(operation, "stablehlo.optimization_barrier", {_FRONTEND: operation.attributes[_FRONTEND]})
        elif _target(operation) == _OWN_CALL and "sdy.sharding" in operation.attributes:
            name = _CALLBACKS["xpujax.on_each_shard" in operation.attributes]
            operation.attributes["call_target_name"] = ir.StringAttr.get(name)


def _copies(sharding: Any, count: int) -> int:
    """How many chips hold each shard."""
    if sharding.type.name == "REPLICATED":
        return count
    return int(sharding.tile_assignment_dimensions[-1]) if sharding.replicate_on_last_tile_dim else 1


def _restore(
    module: Any, name: str, attrs: Sequence[dict[str, Any]], result_attrs: Sequence[dict[str, Any]]
) -> None:
    """Removes the sentinel, and restores the names and attributes that XLA has dropped."""
    module.attributes["sym_name"] = ir.StringAttr.get(name)
    for key in [key for key in module.attributes if key.startswith("mhlo.spmd_")]:  # they count the sentinel
        del module.attributes[key]
    main = main_of(module)
    *results, sentinel = _terminator(main).operands
    _return(main, results)
    while isinstance(sentinel, ir.OpResult) and not any(list(x.uses) for x in sentinel.owner.results):
        maker = sentinel.owner
        sentinel = maker.operands[0] if len(maker.operands) else None
        maker.erase()
    for side, listed in (("arg_attrs", attrs), ("res_attrs", result_attrs)):
        _set_attributes(
            main, side, [{key: ir.Attribute.parse(x) for key, x in each.items()} for each in listed]
        )
    for operation in operations(module):
        if operation.name in _CHLO:
            _as_chlo(operation)
        elif operation.name == "stablehlo.optimization_barrier" and _is_placement(operation):
            target, placement = ir.StringAttr.get(_PLACEMENT), operation.attributes[_FRONTEND]
            replace(operation, "stablehlo.custom_call", {"call_target_name": target, _FRONTEND: placement})
        elif _target(operation) in _CALLBACKS and _text(operation, "backend_config"):
            operation.attributes["call_target_name"] = ir.StringAttr.get(_OWN_CALL)


def _is_placement(operation: Any) -> bool:
    return "_xla_buffer_placement" in optional(operation, _FRONTEND)


def _as_chlo(operation: Any) -> None:
    attributes = {
        key: ir.Attribute.parse(re.sub(r"#mhlo\b", "#chlo", str(operation.attributes[key])))
        for key in ("k", "ragged_dot_dimension_numbers", "precision_config")
        if key in operation.attributes
    }
    replace(operation, _CHLO[operation.name], attributes)
