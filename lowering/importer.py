"""Reads StableHLO into the graph IR, op for op. The only module that touches MLIR."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import itertools
import math
import re
import threading
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, stablehlo

from xpujax.lowering import limits
from xpujax.lowering.graph import Graph, Node, Type, Value
from xpujax.lowering.ops import Hlo
from xpujax.lowering.rewrite import rewrite
from xpujax.runtime import dtypes
from xpujax.runtime.dtypes import Array, DType, Shape
from xpujax.runtime.errors import CompileError
from xpujax.runtime.source import UNKNOWN, Frame, Source

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")
_SHIELD = "xpujax.shielded"
_QUANTIZED = "quantized types are not supported"
_MOST_PROBLEMS = 20
_MOST_FRAMES = 200
_mlir_lock = threading.RLock()


@dataclass(frozen=True)
class Module:
    name: str
    graph: Graph
    donated: frozenset[int]
    sources: tuple[Source, ...]  # of the parameters

    def without_tokens(self) -> Module:
        """The module without the parameters and results by which JAX orders effects between calls."""
        graph, made = self.graph, {}
        for param in graph.params:
            if param.dtype is dtypes.TOKEN:
                made[param] = Node(Hlo("create_token", {}), (), [param.type], UNKNOWN, "create_token")
        if not made:
            return self
        kept = [k for k, param in enumerate(graph.params) if param not in made]
        results = tuple(x for x in graph.results if x.dtype is not dtypes.TOKEN)
        graph = Graph(tuple(graph.params[k] for k in kept), (*made.values(), *graph.nodes), results)
        return dataclasses.replace(
            self,
            graph=rewrite(graph, lambda _: None, {param: node.output for param, node in made.items()}),
            donated=frozenset(new for new, old in enumerate(kept) if old in self.donated),
            sources=tuple(self.sources[k] for k in kept),
        )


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
        if quantized := re.search(
            r':(\d+):\d+: `!"quant"<"(.*?)">`', str(error)
        ):  # JAX loads no such dialect
            line, type_ = quantized.groups()
            raise CompileError(f"<stablehlo>:{line}: {_QUANTIZED}: !quant.{type_}") from None
        raise CompileError(f"malformed StableHLO: {error}") from None


def module_text(module: Any, complete: bool = False) -> str:
    """Only a `complete` text has the source lines and the large constants."""
    limit = None if complete else 64
    return str(module.operation.get_asm(large_elements_limit=limit, enable_debug_info=complete))


def import_module(module: Any, has_rule: Container[str]) -> Module:
    """CHLO ops and composites stay whole if their name `has_rule`, and are decomposed if not."""
    with _mlir_lock, module.context, ir.Location.unknown():
        try:
            return _Importer(module.operation, has_rule).run()
        except _NeedsDecomposition:
            return _Importer(_decomposed(module, has_rule), has_rule).run()


def signature(module: Any, side: str = "results") -> tuple[str, list[Type]]:
    """The module's name and the types of its "results" or "inputs", without the cost of importing it."""
    with _mlir_lock, module.context:
        operation = module.operation
        main = _functions(operation).get("main")
        if main is None:
            raise CompileError("malformed StableHLO: there is no function @main")
        try:
            listed = getattr(main.attributes["function_type"].value, side)
            types = [leaf for x in listed for leaf in _leaves(x)]
        except ValueError as error:
            raise CompileError(f"cannot compile this program: {error}") from None
        return operation.attributes["sym_name"].value if "sym_name" in operation.attributes else "main", types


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


def _functions(module: Any) -> dict[str, Any]:
    return {
        operation.attributes["sym_name"].value: operation.operation
        for operation in module.regions[0].blocks[0].operations
        if operation.operation.name == "func.func"
    }


def _optional(operation: Any, attribute: str) -> Any:
    try:
        return operation.attributes[attribute]
    except KeyError:
        return ()


def _callees(operation: Any) -> list[str]:
    attributes = operation.attributes
    named = [attributes[key] for key in ("callee", "decomposition") if key in attributes]
    listed = _optional(operation, "called_computations")
    return [symbol.value for symbol in (*named, *listed)]


class _Standalone:
    """Writes one op as a module of its own, with the constants and the functions that it uses."""

    def __init__(self, module: Any, operation: Any, functions: dict[str, Any]) -> None:
        self.module, self.operation, self.functions = module, operation, functions

    def __call__(self) -> str:
        original = self.operation
        with _mlir_lock, original.context, ir.Location.unknown():
            module = ir.Module.create()
            signature = [x.type for x in original.operands], [x.type for x in original.results]
            block = func.FuncOp("main", signature, ip=ir.InsertionPoint(module.body)).add_entry_block()
            with ir.InsertionPoint(block):
                copy = self._copy(list(block.arguments))
                func.ReturnOp(list(copy.results))
            pending, copied = [copy], set()
            while pending:
                user = pending.pop()
                for name in {name for each in (user, *_operations(user)) for name in _callees(each)} - copied:
                    copied.add(name)
                    pending.append(self.functions[name].clone(ir.InsertionPoint(module.body)).operation)
            return str(module)

    def _copy(self, operands: list[Any]) -> Any:
        attributes = {name: self.operation.attributes[name] for name in self.operation.attributes}
        if attributes.pop(_SHIELD, None) is not None:
            name, types = attributes.pop("call_target_name").value, [x.type for x in self.operation.results]
            return ir.Operation.create(name, types, operands, attributes)
        copy = self.operation.clone().operation
        for position, operand in enumerate(operands):
            copy.operands[position] = operand
        for inner in list(_operations(copy)):
            for position, operand in enumerate(inner.operands):
                if getattr(operand.owner, "name", "") == "stablehlo.constant":  # it may lie outside
                    inner.operands[position] = operand.owner.operation.clone(ir.InsertionPoint(inner)).result
        return copy


class _Importer:
    """A tuple is imported as its leaves, so each MLIR value stands for any number of values."""

    def __init__(self, module: Any, has_rule: Container[str]) -> None:
        self.module, self.has_rule = module, has_rule
        self.functions = _functions(module)
        self.graphs: dict[str, Graph | None] = {}
        self.extents: dict[Graph, tuple[int, int]] = {}  # each graph's ops and nesting, once inlined
        self.values: dict[Any, tuple[Value, ...]] = {}
        self.problems: dict[str, None] = {}
        self.locations: dict[int, tuple[Source, str]] = {}
        self.attribute = functools.cache(self._attribute)
        self.types: dict[Any, tuple[Type, ...]] = {}
        self.partitions = getattr(_optional(module, "mhlo.num_partitions"), "value", 1)
        self.scope, self.depth, self.count = "", 0, 0

    def run(self) -> Module:
        name = "main" if "main" in self.functions or len(self.functions) != 1 else next(iter(self.functions))
        graph = self.function(name, UNKNOWN)
        if self.problems:
            lines = [f"  {line}" for line in itertools.islice(self.problems, _MOST_PROBLEMS)]
            raise CompileError("\n".join(["cannot compile this program:", *lines]))
        main = self.functions[name]
        arguments = list(main.regions[0].blocks[0].arguments)
        marks = _optional(main, "arg_attrs")
        marked = {k for k, attrs in enumerate(marks) if any(mark in attrs for mark in _DONATION_MARKS)}
        owners = [k for k, argument in enumerate(arguments) for _ in self.values[argument]]
        title = self.module.attributes["sym_name"].value if "sym_name" in self.module.attributes else name
        return Module(
            title.removeprefix("jit_"),
            graph,
            frozenset(leaf for leaf, k in enumerate(owners) if k in marked),
            tuple(self.source(arguments[k].location) for k in owners),
        )

    def function(self, name: str, caller: Source) -> Graph:
        if name not in self.functions or not len(self.functions[name].regions[0].blocks):
            raise CompileError(f"malformed StableHLO: there is no function @{name}")
        if name not in self.graphs:
            function, outer = self.functions[name], self.scope
            self.graphs[name], self.scope = None, re.sub(r"_\d+$", "", name) if outer else " "
            self.graphs[name] = self.region(function.regions[0], self.source(function.location))
            self.scope = outer
        graph = self.graphs[name]
        if graph is None:
            raise CompileError(f"{caller}: @{name} calls itself, and the chip has no recursion")
        return graph

    def region(self, region: Any, source: Source) -> Graph:
        if len(region.blocks) != 1:
            raise CompileError(f"{source}: a region has {len(region.blocks)} blocks; StableHLO allows one")
        limits.check("the nesting of regions and calls", self.depth, limits.MAX_NESTING, source)
        block = region.blocks[0]
        self.count += len(block.operations)
        limits.check("the number of ops", self.count, limits.MAX_OPS)
        for argument in block.arguments:
            self.values[argument] = tuple(Value(*leaf) for leaf in self.leaves(argument.type, source))
        *body, terminator = block.operations
        self.depth += 1
        nodes = tuple([self.node(operation.operation) for operation in body])
        self.depth -= 1
        graph = Graph(self.read(block.arguments), nodes, self.read(terminator.operands))
        inner = [self.extents[each] for node in nodes for each in node.op.regions]
        size, nesting = len(nodes) + sum(n for n, _ in inner), max((d + 1 for _, d in inner), default=0)
        limits.check("the number of ops after inlining", size, limits.MAX_OPS, source)
        limits.check("the nesting of regions and calls", nesting, limits.MAX_NESTING, source)
        self.extents[graph] = size, nesting
        return graph

    def read(self, values: Any) -> tuple[Value, ...]:
        return tuple([leaf for value in values for leaf in self.values[value]])

    def node(self, operation: Any) -> Node:
        name = operation.name.removeprefix("stablehlo.")
        source, primitive = self._location(operation.location)
        attrs = self.attributes(operation, name, source)
        regions = tuple([self.region(region, source) for region in operation.regions])
        operands, results = list(operation.operands), list(operation.results)
        inputs = self.read(operands)
        label = name.rpartition(".")[2]
        if _SHIELD in attrs:
            name = attrs["call_target_name"]
            label = name.rpartition(".")[2]
        elif name == "custom_call":
            name = f"@{attrs['call_target_name']}"
            is_ours = name == "@xpujax.call" and isinstance(attrs.get("backend_config"), str)
            label = attrs["backend_config"].rpartition(" ")[0] if is_ours else name[1:].rpartition(".")[2]
            regions = tuple([self.function(callee, source) for callee in _callees(operation)])
        elif name == "composite" and attrs["name"].startswith("chlo.") and attrs["name"] in self.has_rule:
            name, attrs = attrs["name"], attrs.get("composite_attributes", {})
            label = name.rpartition(".")[2]
        elif name in ("composite", "func.call"):
            regions = (self.function(_callees(operation)[0], source),)
        elif name == "get_tuple_element":
            members = operands[0].type
            sizes = [len(self.leaves(members.get_type(k), source)) for k in range(attrs["index"] + 1)]
            inputs = inputs[sum(sizes[:-1]) : sum(sizes)]
        elif name == "sdy.manual_computation" and self.partitions > 1:
            self.problems[
                f"{source}: shard_map spans several devices, and this is a program for one chip"
            ] = None
        elif name.startswith("chlo.") and name not in self.has_rule and _SHIELD not in self.module.attributes:
            raise _NeedsDecomposition
        types = [self.leaves(result.type, source) for result in results]
        standalone = None if "tuple" in name else _Standalone(self.module, operation, self.functions)
        op = Hlo(name, attrs, (primitive, self.scope), standalone, regions=regions)
        node = Node(op, inputs, itertools.chain.from_iterable(types), source, label)
        outputs = iter(node.outputs)
        for result, leaves in zip(results, types, strict=True):
            self.values[result] = tuple(itertools.islice(outputs, len(leaves)))
        return node

    def attributes(self, operation: Any, name: str, source: Source) -> dict[str, Any]:
        """The bindings abort on a dense attribute of complex numbers, so only what is needed is read."""
        attributes = operation.attributes
        keys = list(attributes)
        if name == "constant":
            dtype, shape = self.leaves(operation.result.type, source)[0]
            if dtype.kind == "complex":
                return {"value": _elements(attributes[keys.index("value")], dtype, shape)}
            keys = ["value"]
        elif name == "composite" and attributes["name"].value not in self.has_rule:
            keys = ["name"]
        elif name == "custom_call" and _SHIELD not in keys:
            keys = (
                keys if f"@{attributes['call_target_name'].value}" in self.has_rule else ["call_target_name"]
            )
        elif name.startswith("chlo.") and name not in self.has_rule:
            keys = []
        return {key: self.attribute(attributes[key]) for key in keys}

    def leaves(self, mlir_type: Any, source: Source) -> tuple[Type, ...]:
        if known := self.types.get(mlir_type):
            return known
        try:
            return self.types.setdefault(mlir_type, tuple(_leaves(mlir_type)))
        except ValueError as error:
            self.problems[f"{source}: {error}"] = None
            return ((dtypes.F32, ()),)

    def source(self, location: Any) -> Source:
        return self._location(location)[0]

    def _location(self, location: Any, depth: int = 0) -> tuple[Source, str]:
        """The call stack, and the JAX primitive that the location's name ends in.

        Ops share most of their stacks, so each part is read once.
        """
        key = _identity(location)
        if (known := self.locations.get(key)) is not None:
            return known
        source, primitive = UNKNOWN, ""
        if depth > _MOST_FRAMES:
            return source, primitive
        if isinstance(location, ir.CallSiteLoc):
            callee, inner = self._location(location.callee, depth + 1)
            caller, outer = self._location(location.caller, depth + 1)
            source, primitive = Source((callee.frames + caller.frames)[:_MOST_FRAMES]), inner or outer
        elif isinstance(location, ir.FileLineColLoc):
            file = "<stablehlo>" if location.filename == "-" else location.filename
            source = Source((Frame(file, location.start_line),))
        elif isinstance(location, ir.FusedLoc):
            for part in [each for each in location.locations if not isinstance(each, ir.UnknownLoc)][:1]:
                source, primitive = self._location(part, depth + 1)
        elif isinstance(location, ir.NameLoc):
            child = location.child_loc
            source, primitive = self._location(child, depth + 1)
            if isinstance(child, ir.FileLineColLoc):
                source = Source((source.frames[0]._replace(function=location.name_str),))
            else:
                primitive = location.name_str.rpartition("/")[2].removesuffix(":") or primitive
        self.locations[key] = source, primitive
        return source, primitive

    def _attribute(self, attribute: Any) -> Any:
        """Plain Python values; StableHLO's structures become dicts and its enumerations strings."""
        if isinstance(attribute, ir.DenseElementsAttr):
            try:
                return _elements(attribute, *_type(attribute.type))
            except ValueError:
                return None  # the op's result has the same type, and is reported with its line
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
        if stablehlo.DotAlgorithm.isinstance(attribute):
            algorithm = stablehlo.DotAlgorithm(attribute)
            types = algorithm.lhs_precision_type, algorithm.rhs_precision_type, algorithm.accumulation_type
            return {
                "types": tuple(str(x).lower() for x in types),
                "passes": algorithm.num_primitive_operations,
            }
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


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _identity(location: Any) -> int:
    """MLIR keeps one copy of each location, but its bindings hash a new wrapper each time."""
    capsule = location._CAPIPtr
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def _dtype(element_type: Any) -> DType:
    text = str(element_type)
    name = _ELEMENT_NAMES.get(text, text.lower().replace("ui", "u"))
    if text.startswith("!quant"):
        raise ValueError(f"{_QUANTIZED}: {text}")
    if name not in dtypes.BY_NAME or name == "index":
        raise ValueError(f"the element type {text} is not supported")
    return dtypes.named(name)


def _leaves(mlir_type: Any, depth: int = 0) -> Iterator[Type]:
    limits.check("the nesting of tuples", depth, limits.MAX_NESTING)
    if isinstance(mlir_type, ir.TupleType):
        for position in range(mlir_type.num_types):
            yield from _leaves(mlir_type.get_type(position), depth + 1)
    else:
        yield _type(mlir_type)


def _type(mlir_type: Any) -> Type:
    if stablehlo.TokenType.isinstance(mlir_type):
        return dtypes.TOKEN, (0,)
    if not isinstance(mlir_type, ir.ShapedType):
        raise ValueError(f"the type {mlir_type} is not supported")
    if not mlir_type.has_static_shape:
        raise ValueError(f"dynamic shapes are not supported: {mlir_type}")
    shape = tuple(mlir_type.shape)
    if len(shape) > limits.MAX_RANK:
        raise ValueError(f"a tensor has {len(shape)} dimensions, past the limit of {limits.MAX_RANK}")
    if math.prod(filter(None, shape)) > limits.MAX_ELEMENTS:
        raise ValueError(f"{mlir_type} is past the limit of {limits.MAX_ELEMENTS:,} elements")
    return _dtype(mlir_type.element_type), shape


def _elements(attribute: Any, dtype: DType, shape: Shape) -> Array:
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
    body = str(attribute).partition("dense<")[2].partition("> :")[0]
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype.numpy)
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "complex" else dtype.numpy

    def element(word: str) -> Array:
        if word.startswith("0x"):
            return np.array(int(word, 16), f"u{part.itemsize}").view(part)
        return np.array(int(word) if dtype.is_integer else float(word)).astype(part)

    return np.stack([element(word) for word in re.findall(r"[^][(),\s]+", body)]).view(dtype.numpy)
