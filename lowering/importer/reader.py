"""Reads a module into the graph IR, op for op."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir

from xpujax.lowering import limits
from xpujax.lowering.importer.attributes import elements, leaf_types, plain
from xpujax.lowering.importer.locations import Locations
from xpujax.lowering.importer.meshes import COLLECTIVES, Grid
from xpujax.lowering.importer.mlir_ops import (
    DONATION_MARKS,
    SHIELD,
    Standalone,
    callees,
    chlo_equivalent,
    functions_of,
    main_of,
    optional,
)
from xpujax.lowering.ir.graph import Graph, Node, Type, Value
from xpujax.lowering.ir.ops import Hlo
from xpujax.lowering.ir.rewrite import rewrite
from xpujax.runtime.errors import CompileError
from xpujax.runtime.ir import dtypes
from xpujax.runtime.ir.collective import Partitioning
from xpujax.runtime.ir.source import UNKNOWN, Source

# Ops that are others in all but name. The scheduler decides for itself when a collective starts.
_SAME_AS = {
    "async_start": "func.call",
    "async_done": "tuple",
    "cross-replica-sum": "all_reduce",
    "collective_reduce": "all_reduce",
    "@ragged_all_to_all": "all_to_all",
}
_MOST_PROBLEMS = 20
_ALWAYS_READ = ("call_target_name", "has_side_effect")  # of a custom call


@dataclass(frozen=True)
class Module:
    name: str
    graph: Graph
    donated: frozenset[int]
    sources: tuple[Source, ...]  # of the parameters
    partitioning: Partitioning = field(default_factory=Partitioning)
    # By position, a way to read each argument that the function closes over. Only estimates use it.
    closures: Mapping[int, Callable[[], dtypes.Array]] = field(default_factory=dict)
    on_host: frozenset[int] = frozenset()  # the parameters that lie in the host's memory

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
        spread = self.partitioning  # tokens come first
        copies = (
            spread.argument_copies[len(made) :],
            spread.result_copies[len(graph.results) - len(results) :],
        )
        graph = Graph(tuple(graph.params[k] for k in kept), (*made.values(), *graph.nodes), results)
        return dataclasses.replace(
            self,
            graph=rewrite(graph, lambda _: None, {param: node.output for param, node in made.items()}),
            donated=frozenset(new for new, old in enumerate(kept) if old in self.donated),
            sources=tuple(self.sources[k] for k in kept),
            on_host=frozenset(new for new, old in enumerate(kept) if old in self.on_host),
            partitioning=Partitioning(spread.chips, spread.mesh, *copies),
        )


def _as_attributes(call: Any) -> dict[str, Any]:
    """The configuration of a custom call that is a collective, in the terms of StableHLO's own."""
    configurations = (optional(call, key) for key in ("backend_config", "mhlo.backend_config"))
    entries = {
        entry.name: entry.attr for each in configurations if isinstance(each, ir.DictAttr) for entry in each
    }
    return entries | ({"use_global_device_ids": True} if "channel_id" in entries else {})


class NeedsDecomposition(Exception):
    pass


class ModuleReader:
    """A tuple is imported as its leaves, so each MLIR value stands for any number of values."""

    def __init__(self, module: Any, has_rule: Container[str]) -> None:
        self.module, self.has_rule = module, has_rule
        self.functions = functions_of(module)
        self.graphs: dict[str, Graph | None] = {}
        self.extents: dict[Graph, tuple[int, int]] = {}  # each graph's ops and nesting, once inlined
        self.values: dict[Any, tuple[Value, ...]] = {}
        self.problems: dict[str, None] = {}
        self.locations = Locations()
        self.attribute = functools.cache(plain)
        self.types: dict[Any, tuple[Type, ...]] = {}
        self.grid = Grid(module)
        self.scope, self.depth, self.count = "", 0, 0

    def run(self) -> Module:
        name = main_of(self.module).attributes["sym_name"].value
        graph = self.function(name, UNKNOWN)
        if self.problems:
            lines = [f"  {line}" for line in itertools.islice(self.problems, _MOST_PROBLEMS)]
            raise CompileError("\n".join(["cannot compile this program:", *lines]))
        main = self.functions[name]
        arguments = list(main.regions[0].blocks[0].arguments)
        marks = optional(main, "arg_attrs")
        kinds = {
            k: attrs["mhlo.memory_kind"].value for k, attrs in enumerate(marks) if "mhlo.memory_kind" in attrs
        }
        marked = {k for k, attrs in enumerate(marks) if any(mark in attrs for mark in DONATION_MARKS)}
        owners = [k for k, argument in enumerate(arguments) for _ in self.values[argument]]
        title = self.module.attributes["sym_name"].value if "sym_name" in self.module.attributes else name
        title, ops = title.removeprefix("jit_"), [node.source for node in graph.nodes]
        return Module(
            title,
            graph,
            frozenset(leaf for leaf, k in enumerate(owners) if k in marked),
            tuple(self.locations.of_arguments([arguments[k].location for k in owners], title, ops)),
            on_host=frozenset(leaf for leaf, k in enumerate(owners) if kinds.get(k, "device") != "device"),
            partitioning=self.grid.partitioning,
        )

    def function(self, name: str, caller: Source) -> Graph:
        if name not in self.functions or not len(self.functions[name].regions[0].blocks):
            raise CompileError(f"malformed StableHLO: there is no function @{name}")
        if name not in self.graphs:
            function, outer = self.functions[name], self.scope
            self.graphs[name], self.scope = None, re.sub(r"_\d+$", "", name) if self.depth else ""
            self.graphs[name] = self.region(function.regions[0], self.locations.read(function.location))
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
        source = self.locations.read(operation.location)
        attrs = self.attributes(operation, name, source)
        regions = tuple([self.region(region, source) for region in operation.regions])
        inputs = self.read(operation.operands)
        label = name.rpartition(".")[2]
        if SHIELD in attrs:
            name = attrs["call_target_name"]
            label = name.rpartition(".")[2]
        elif chlo_equivalent(operation):
            raise NeedsDecomposition
        elif name == "custom_call":
            name = f"@{attrs['call_target_name']}"
            is_ours = name == "@xpujax.call" and isinstance(attrs.get("backend_config"), str)
            label = attrs["backend_config"].rpartition(" ")[0] if is_ours else name[1:].rpartition(".")[2]
            regions = tuple([self.function(callee, source) for callee in callees(operation)])
            attrs |= {"chips": self.grid.partitioning.chips} if is_ours else {}
        elif name == "composite" and attrs["name"].startswith("chlo.") and attrs["name"] in self.has_rule:
            name, attrs = attrs["name"], attrs.get("composite_attributes", {})
            label = name.rpartition(".")[2]
        elif name in ("composite", "func.call"):
            regions = (self.function(callees(operation)[0], source),)
        elif name == "get_tuple_element":
            members = operation.operands[0].type
            sizes = [len(self.leaves(members.get_type(k), source)) for k in range(attrs["index"] + 1)]
            inputs = inputs[sum(sizes[:-1]) : sum(sizes)]
        elif name in ("partition_id", "replica_id"):
            attrs["numbers"] = self.grid.own_numbers(name)
        elif name.startswith("chlo.") and name not in self.has_rule and SHIELD not in self.module.attributes:
            raise NeedsDecomposition
        standalone: Standalone | None = Standalone(self.module, operation, self.functions)
        if "tuple" in name or "async" in name or "groups" in attrs or "numbers" in attrs:
            standalone = None
        op = Hlo(_SAME_AS.get(name, name), attrs, (source.primitive, self.scope), standalone, regions=regions)
        results = list(operation.results)
        types = [self.leaves(result.type, source) for result in results]
        node = Node(op, inputs, itertools.chain.from_iterable(types), source, label)
        outputs = iter(node.outputs)
        for result, leaves in zip(results, types, strict=True):
            self.values[result] = tuple(itertools.islice(outputs, len(leaves)))
        return node

    def attributes(self, operation: Any, name: str, source: Source) -> dict[str, Any]:
        """The bindings abort on a dense attribute of complex numbers, so only what is needed is read."""
        attributes = operation.attributes
        if not len(attributes) and name not in COLLECTIVES:
            return {}
        keys = list(attributes)
        if name == "constant":
            dtype, shape = self.leaves(operation.result.type, source)[0]
            if dtype.kind == "complex":
                return {"value": elements(attributes[keys.index("value")], dtype, shape)}
            keys = ["value"]
        elif name == "composite" and attributes["name"].value not in self.has_rule:
            keys = ["name"]
        elif name == "custom_call" and SHIELD not in keys:
            target = attributes["call_target_name"].value
            if target == "ragged_all_to_all":
                return {"call_target_name": target, "ragged": True} | self.collective(
                    _as_attributes(operation), "all_to_all", source
                )
            keys = keys if f"@{target}" in self.has_rule else [key for key in keys if key in _ALWAYS_READ]
        elif name.startswith("chlo.") and name not in self.has_rule:
            keys = []
        elif name in COLLECTIVES:
            return self.collective(attributes, name, source)
        return {key: self.attribute(attributes[key]) for key in keys}

    def collective(self, attributes: Any, name: str, source: Source) -> dict[str, Any]:
        kept = [key for key in attributes if key.endswith(("_dim", "_dimension", "_root"))]
        attrs = {key: self.attribute(attributes[key]) for key in kept}
        try:
            attrs |= self.grid.route(name, attributes)
        except ValueError as error:
            self.problems[f"{source}: {error}"] = None
        return attrs | ({"to_root": True} if name == "collective_reduce" else {})

    def leaves(self, mlir_type: Any, source: Source) -> tuple[Type, ...]:
        if known := self.types.get(mlir_type):
            return known
        try:
            return self.types.setdefault(mlir_type, tuple(leaf_types(mlir_type)))
        except ValueError as error:
            self.problems[f"{source}: {error}"] = None
            return ((dtypes.F32, ()),)
