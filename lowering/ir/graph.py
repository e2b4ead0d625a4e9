"""The graph IR: an ordered list of nodes over tensors of static shape. `ops` has the operations."""

from __future__ import annotations

import builtins
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final, Generic

from xpujax.lowering.ir.ops import Op
from xpujax.runtime.ir.dtypes import DType, Shape, chip_bytes, type_text
from xpujax.runtime.ir.source import Source

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    OpT = TypeVar("OpT", bound=Op, default=Op, covariant=True)  # a bare `Node` is a `Node[Op]`
else:
    from typing import TypeVar

    OpT = TypeVar("OpT")

T = TypeVar("T")
Type = tuple[DType, Shape]


class Value:
    __slots__ = ("dtype", "node", "shape")

    def __init__(self, dtype: DType, shape: Shape, node: Node | None = None) -> None:
        self.dtype: Final = dtype
        self.shape: Final = shape
        self.node: Final = node  # None for a parameter

    @property
    def type(self) -> Type:
        return self.dtype, self.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return chip_bytes(self.dtype, self.size)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    def made_by(self, kind: builtins.type[OpT]) -> Node[OpT] | None:
        """The node that computes this value, if its op is of that kind."""
        node: Node[Any] | None = self.node
        return node if node and isinstance(node.op, kind) else None

    def __repr__(self) -> str:
        return type_text(self.dtype, self.shape)


class Node(Generic[OpT]):
    __slots__ = ("inputs", "label", "op", "outputs", "source")

    def __init__(
        self, op: OpT, inputs: Iterable[Value], types: Iterable[Type], source: Source, label: str
    ) -> None:
        self.op: Final = op
        self.inputs: Final = tuple(inputs)
        self.outputs: Final[tuple[Value, ...]] = tuple([Value(dtype, shape, self) for dtype, shape in types])
        self.source: Final = source
        self.label: Final = label  # the StableHLO op that it came from

    def reading(self, inputs: Iterable[Value]) -> Node[OpT]:
        """A copy with other inputs."""
        return Node(self.op, inputs, self.types, self.source, self.label)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def types(self) -> list[Type]:
        return [(value.dtype, value.shape) for value in self.outputs]

    @property
    def captures(self) -> tuple[Value, ...]:
        return tuple(value for region in self.op.regions for value in region.captures)

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.inputs + self.captures if self.op.regions else self.inputs


@dataclass(frozen=True, eq=False)
class Graph:
    """A function's or a region's body. A region may read the values of the graphs around it."""

    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        own = {*self.params, *(value for node in self.nodes for value in node.outputs)}
        read = [*(value for node in self.nodes for value in node.reads), *self.results]
        return tuple(dict.fromkeys(value for value in read if value not in own))

    @cached_property
    def has_effects(self) -> bool:
        return any(node.op.has_effects for node in self.nodes)

    @cached_property
    def _with_inner_nodes(self) -> tuple[Node, ...]:
        nodes: list[Node] = []
        for node in self.nodes:
            nodes.append(node)
            for region in node.op.regions:
                nodes += region.walk()
        return tuple(nodes)

    def walk(self) -> tuple[Node, ...]:
        """Each node, and after it those of its regions."""
        return self._with_inner_nodes

    def with_regions(self) -> list[Graph]:
        """This graph, and all that are inside it."""
        return [self, *[region for node in self.walk() for region in node.op.regions]]

    @cached_property
    def _kinds(self) -> set[type]:
        return {type(node.op) for node in self.walk()}

    def has(self, kind: type) -> bool:
        """Whether an op of that kind is here or in a region."""
        return any(issubclass(each, kind) for each in self._kinds)

    def find(self, kind: type[OpT]) -> list[Node[OpT]]:
        """The nodes with an op of that kind, those in regions included."""
        nodes: Iterable[Node[Any]] = self.walk() if self.has(kind) else ()
        return [node for node in nodes if isinstance(node.op, kind)]

    def count_uses(self) -> Counter[Value]:
        """How often each value is an input or a result, here or in a region."""
        inputs = [value for node in self.walk() for value in node.inputs]
        return Counter(inputs + [value for graph in self.with_regions() for value in graph.results])


def depth_first(root: T, inputs_of: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`root` and all that it depends on, each once and after its inputs. Depth is no limit."""
    seen, path = {root}, [(root, iter(inputs_of(root)))]
    while path:
        if (unseen := next((x for x in path[-1][1] if x not in seen), None)) is None:
            yield path.pop()[0]
        else:
            seen.add(unseen)
            path.append((unseen, iter(inputs_of(unseen))))
