"""Reads StableHLO into the graph IR, op for op. The only module that touches MLIR."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from xpujax.lowering.graph import Graph, Node, Type, Value
from xpujax.lowering.ops import Hlo
from xpujax.runtime import dtypes
from xpujax.runtime.dtypes import Array, DType
from xpujax.runtime.errors import CompileError
from xpujax.runtime.source import UNKNOWN, Frame, Source

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")
_SHIELD = "xpujax.shielded"
_mlir_lock = threading.RLock()


@dataclass(frozen=True)
class Module:
    name: str
    graph: Graph
    donated: frozenset[int]
    sources: tuple[Source, ...]  # of the parameters


def parse(text: str | bytes) -> Any:
    """An MLIR module from StableHLO text, MLIR bytecode or a portable artifact."""
    context = make_ir_context()
    try:
        if isinstance(text, bytes) and text.startswith(b"ML\xefR"):
            return stablehlo.deserialize_portable_artifact(context, text)
        return ir.Module.parse(text, context)
    except (ir.MLIRError, ValueError) as error:
        raise CompileError(f"malformed StableHLO: {error}") from None


def module_text(module: Any) -> str:
    return str(module.operation.get_asm(large_elements_limit=64))


def import_module(module: Any, has_rule: Container[str]) -> Module:
    """CHLO ops and composites stay whole if their name `has_rule`, and are decomposed if not."""
    with _mlir_lock, module.context, ir.Location.unknown():
        try:
            return _Importer(module.operation, has_rule).run()
        except _NeedsDecomposition:
            return _Importer(_decomposed(module, has_rule), has_rule).run()


class _NeedsDecomposition(Exception):
    pass


def _operations(operation: Any) -> Iterator[Any]:
    for region in operation.regions:
        for block in region.blocks:
            for inner in list(block.operations):
                yield from _operations(inner.operation)
                yield inner.operation


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def _decomposed(module: Any, has_rule: Container[str]) -> Any:
    _register_passes()
    copy = module.operation.clone(False).operation
    for operation in _operations(copy):
        if operation.name.startswith("chlo.") and operation.name in has_rule:
            attributes = {name: operation.attributes[name] for name in operation.attributes}
            attributes |= {"call_target_name": ir.StringAttr.get(operation.name), _SHIELD: ir.UnitAttr.get()}
            types, place = [result.type for result in operation.results], ir.InsertionPoint(operation)
            shield = ir.Operation.create(
                "stablehlo.custom_call",
                types,
                list(operation.operands),
                attributes,
                loc=operation.location,
                ip=place,
            )
            for old, new in zip(operation.results, shield.results, strict=True):
                old.replace_all_uses_with(new)
            operation.erase()
    try:
        passmanager.PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(copy)
    except ir.MLIRError as error:
        raise CompileError(f"cannot decompose CHLO: {error}") from None
    copy.attributes[_SHIELD] = ir.UnitAttr.get()
    return copy


class _Importer:
    def __init__(self, module: Any, has_rule: Container[str]) -> None:
        self.module, self.has_rule = module, has_rule
        self.functions = {
            operation.attributes["sym_name"].value: operation.operation
            for operation in module.regions[0].blocks[0].operations
            if operation.operation.name == "func.func"
        }
        self.graphs: dict[str, Graph | None] = {}
        self.values: dict[Any, Value] = {}
        self.problems: dict[str, None] = {}
        self.source = functools.cache(self._source)
        self.attribute = functools.cache(self._attribute)
        self.types: dict[Any, Type] = {}

    def run(self) -> Module:
        name = "main" if "main" in self.functions or len(self.functions) != 1 else next(iter(self.functions))
        graph = self.function(name, UNKNOWN)
        if self.problems:
            raise CompileError(
                "cannot compile this program:\n" + "\n".join(f"  {line}" for line in self.problems)
            )
        main = self.functions[name]
        marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()
        donated = frozenset(
            k for k, attrs in enumerate(marks) if any(mark in attrs for mark in _DONATION_MARKS)
        )
        title = self.module.attributes["sym_name"].value if "sym_name" in self.module.attributes else name
        sources = tuple(self.source(argument.location) for argument in main.regions[0].blocks[0].arguments)
        return Module(title.removeprefix("jit_"), graph, donated, sources)

    def function(self, name: str, caller: Source) -> Graph:
        if name not in self.functions or not len(self.functions[name].regions[0].blocks):
            raise CompileError(f"malformed StableHLO: there is no function @{name}")
        if name not in self.graphs:
            self.graphs[name] = None
            self.graphs[name] = self.region(
                self.functions[name].regions[0], self.source(self.functions[name].location)
            )
        graph = self.graphs[name]
        if graph is None:
            raise CompileError(f"{caller}: @{name} calls itself, and the chip has no recursion")
        return graph

    def region(self, region: Any, source: Source) -> Graph:
        if len(region.blocks) != 1:
            raise CompileError(f"{source}: a region has {len(region.blocks)} blocks; StableHLO allows one")
        block = region.blocks[0]
        params = tuple(Value(*self.type(argument.type, source)) for argument in block.arguments)
        self.values.update(zip(block.arguments, params, strict=True))
        *body, terminator = block.operations
        nodes = tuple(self.node(operation.operation) for operation in body)
        return Graph(params, nodes, tuple(self.values[value] for value in terminator.operands))

    def node(self, operation: Any) -> Node:
        name, source = operation.name.removeprefix("stablehlo."), self.source(operation.location)
        attributes = operation.attributes
        attrs = {key: self.attribute(attributes[key]) for key in attributes}
        regions = tuple([self.region(region, source) for region in operation.regions])
        if _SHIELD in attrs:
            name = attrs["call_target_name"]
        elif name == "composite" and attrs["name"] in self.has_rule:
            name, attrs = attrs["name"], attrs.get("composite_attributes", {})
        elif name in ("composite", "func.call"):
            name, regions = "call", (self.function(attrs.get("callee") or attrs["decomposition"], source),)
        elif name.startswith("chlo.") and name not in self.has_rule and _SHIELD not in self.module.attributes:
            raise _NeedsDecomposition
        results = list(operation.results)
        inputs = [self.values[value] for value in operation.operands]
        types = [self.type(result.type, source) for result in results]
        node = Node(Hlo(name, attrs, regions=regions), inputs, types, source, name.rpartition(".")[2])
        self.values.update(zip(results, node.outputs, strict=True))
        return node

    def type(self, mlir_type: Any, source: Source) -> Type:
        if known := self.types.get(mlir_type):
            return known
        try:
            return self.types.setdefault(mlir_type, _type(mlir_type))
        except ValueError as error:
            self.problems[f"{source}: {error}"] = None
            return dtypes.F32, ()

    def _source(self, location: Any) -> Source:
        if isinstance(location, ir.CallSiteLoc):
            return self.source(location.callee).called_from(self.source(location.caller))
        if isinstance(location, ir.FileLineColLoc):
            return Source(
                (
                    Frame(
                        "<stablehlo>" if location.filename == "-" else location.filename, location.start_line
                    ),
                )
            )
        if isinstance(location, ir.NameLoc):
            inner = self.source(location.child_loc)
            is_frame = isinstance(location.child_loc, ir.FileLineColLoc)
            return Source((inner.frames[0]._replace(function=location.name_str),)) if is_frame else inner
        if isinstance(location, ir.FusedLoc):
            return next((source for source in map(self.source, location.locations) if source.frames), UNKNOWN)
        return UNKNOWN

    def _attribute(self, attribute: Any) -> Any:
        """Plain Python values; StableHLO's structures become dicts and its enumerations strings."""
        if isinstance(attribute, ir.DenseElementsAttr):
            return _elements(attribute)
        if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr | ir.DenseBoolArrayAttr):
            return tuple(attribute)
        if isinstance(attribute, ir.ArrayAttr):
            return tuple(map(self.attribute, attribute))
        if isinstance(attribute, ir.DictAttr):
            return {entry.name: self.attribute(entry.attr) for entry in attribute}
        if isinstance(attribute, ir.StringAttr):
            return attribute.value_bytes.decode(errors="surrogateescape")
        if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
            return attribute.value
        for kind, fields in _STRUCTURES.items():
            if kind.isinstance(attribute):
                values = {field: getattr(kind(attribute), field) for field in fields}
                return values.get("value", values)
        return str(attribute)


_STRUCTURES = {
    kind: [name for name, member in vars(kind).items() if isinstance(member, property)]
    for kind in (
        *(stablehlo.ComparisonDirectionAttr, stablehlo.ComparisonTypeAttr, stablehlo.PrecisionAttr),
        *(stablehlo.DotDimensionNumbers, stablehlo.ConvDimensionNumbers),
        *(stablehlo.GatherDimensionNumbers, stablehlo.ScatterDimensionNumbers),
        *(
            stablehlo.FftTypeAttr,
            stablehlo.TransposeAttr,
            stablehlo.RngAlgorithmAttr,
            stablehlo.RngDistributionAttr,
        ),
    )
}
_ELEMENT_NAMES = {"i1": "bool", "complex<f32>": "c64", "complex<f64>": "c128"}


def _dtype(element_type: Any) -> DType:
    text = str(element_type)
    name = _ELEMENT_NAMES.get(text, text.lower().replace("ui", "u"))
    if text.startswith("!quant"):
        raise ValueError(f"quantized types are not supported: {text}")
    if name not in dtypes.BY_NAME or name == "index":
        raise ValueError(f"the element type {text} is not supported")
    return dtypes.named(name)


def _type(mlir_type: Any) -> Type:
    if stablehlo.TokenType.isinstance(mlir_type):
        return dtypes.TOKEN, (0,)
    if not isinstance(mlir_type, ir.ShapedType):
        raise ValueError(f"the type {mlir_type} is not supported")
    if not mlir_type.has_static_shape:
        raise ValueError(f"dynamic shapes are not supported: {mlir_type}")
    return _dtype(mlir_type.element_type), tuple(mlir_type.shape)


def _elements(attribute: Any) -> Array | None:
    try:
        dtype, shape = _type(attribute.type)
    except ValueError:
        return None  # the op's result has the same type, and is reported with its line
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if dtype.numpy.isbuiltin == 1 and dtype.kind != "complex":
        values = np.asarray(attribute)
        values = np.array(values[(0,) * len(shape)] if attribute.is_splat else values, dtype.numpy)
    else:
        values = _printed_elements(attribute, dtype)
    return np.broadcast_to(values.reshape(()), shape) if values.size == 1 else values.reshape(shape)


def _printed_elements(attribute: Any, dtype: DType) -> Array:
    """The bindings give no buffer for complex and non-NumPy types, so their printed form has to do."""
    body = str(attribute).removeprefix("dense<").partition("> :")[0]
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype.numpy)
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "complex" else dtype.numpy

    def element(word: str) -> Array:
        if word.startswith("0x"):
            return np.array(int(word, 16), f"u{part.itemsize}").view(part)
        return np.array(int(word) if dtype.is_integer else float(word)).astype(part)

    return np.stack([element(word) for word in re.findall(r"[^][(),\s]+", body)]).view(dtype.numpy)
