"""Which chips a module runs on, and which of them each collective joins."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from xpujax.lowering import limits
from xpujax.lowering.importer.mlir_ops import optional
from xpujax.runtime.ir.collective import Partitioning
from xpujax.runtime.ir.dtypes import Array

MAX_CHIPS = 1 << 14
COLLECTIVES = frozenset(
    (
        *("all_gather", "all_reduce", "reduce_scatter", "collective_reduce", "cross-replica-sum"),
        *("all_to_all", "collective_broadcast", "collective_permute"),
    )
)
_NEVER_GLOBAL = ("all_to_all", "collective_broadcast", "collective_permute")
_PARTITIONING = "xpujax.partitioning"  # on a module that the partitioner has made


class Mesh(NamedTuple):
    names: tuple[str, ...]
    ids: Array  # with a dimension for each name


def _mesh(attribute: Any) -> Mesh:
    is_shardy = sdy.MeshAttr.isinstance(attribute)
    mesh = (sdy if is_shardy else stablehlo).MeshAttr(attribute)
    axes = [(sdy if is_shardy else stablehlo).MeshAxisAttr(axis) for axis in mesh.axes]
    shape, listed = [axis.size for axis in axes], [] if mesh.device_ids is None else list(mesh.device_ids)
    limits.check("the size of a mesh", math.prod(shape), MAX_CHIPS)
    return Mesh(tuple(axis.name for axis in axes), np.reshape(listed or range(math.prod(shape)), shape))


def meshes_of(module: Any) -> dict[str, Mesh]:
    members = (operation.operation for operation in module.regions[0].blocks[0].operations)
    return {
        x.attributes["sym_name"].value: _mesh(x.attributes["mesh"]) for x in members if x.name == "sdy.mesh"
    }


def axes_of(meshes: dict[str, Mesh], count: int) -> tuple[tuple[str, int], ...]:
    """The names and sizes of the first mesh that has that many partitions, in their order."""
    for mesh in meshes.values():
        if mesh.ids.reshape(-1).tolist() == list(range(count)):
            return tuple(zip(mesh.names, mesh.ids.shape, strict=True))
    return ()


def process_grid(module: Any) -> tuple[int, int]:
    """The module's numbers of replicas and of partitions."""
    replicas, partitions = (
        max(getattr(optional(module, f"mhlo.num_{each}"), "value", 1), 1)
        for each in ("replicas", "partitions")
    )
    limits.check("the number of chips", replicas * partitions, MAX_CHIPS)
    return replicas, partitions


def is_partitioned(module: Any) -> bool:
    return _PARTITIONING in module.attributes


def mark_partitioned(module: Any, partitioning: Partitioning) -> None:
    """The partitioner forgets the names of the mesh's axes, so the module keeps them here."""
    module.attributes[_PARTITIONING] = ir.StringAttr.get(json.dumps(asdict(partitioning)))
    set_partitions(module, len(partitioning.chips))


def set_partitions(module: Any, count: int) -> None:
    module.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), count)


class Grid:
    """StableHLO's grid of processes. Each is a chip; they are counted by replica, then by partition."""

    def __init__(self, module: Any) -> None:
        self.replicas, self.partitions = process_grid(module)
        self.meshes, count = meshes_of(module), self.replicas * self.partitions
        self.partitioning = Partitioning(tuple(range(count)), axes_of(self.meshes, count))
        self._known_route = functools.cache(self._route)  # most collectives share theirs
        if is_partitioned(module):
            record = json.loads(module.attributes[_PARTITIONING].value)
            axes = tuple(dict(record.pop("mesh")).items())
            self.partitioning = Partitioning(mesh=axes, **{key: tuple(x) for key, x in record.items()})

    def own_numbers(self, name: str) -> tuple[int, ...]:
        """What "replica_id" or "partition_id" gives on each chip."""
        side = name == "partition_id"
        return tuple(divmod(k, self.partitions)[side] for k in range(self.replicas * self.partitions))

    def route(self, name: str, attributes: Any) -> dict[str, Any]:
        """A collective's `groups` by chip number, its mesh `axes`, and all the `chips`."""
        channel = "channel_handle" in attributes and stablehlo.ChannelHandle(attributes["channel_handle"])
        key = "source_target_pairs" if name == "collective_permute" else "replica_groups"
        if key not in attributes:
            raise ValueError(f"{name} lacks the attribute {key}")
        is_global, crosses_partitions = "use_global_device_ids" in attributes, channel and channel.handle > 0
        return self._known_route(name, attributes[key], is_global, bool(crosses_partitions))

    def _route(self, name: str, attribute: Any, is_global: bool, crosses_partitions: bool) -> dict[str, Any]:
        is_permute = name == "collective_permute"
        # By a number in the attribute, then by each copy of the groups: the processes that it stands for.
        ids = np.arange(self.replicas * self.partitions).reshape(self.replicas, self.partitions, 1)
        if is_global:
            ids = ids.reshape(-1, 1, 1)
        elif crosses_partitions:
            ids = ids.transpose((1, 0, 2) if name in _NEVER_GLOBAL else (0, 2, 1))
        listed = self._listed(attribute)
        numbers = [number for group in listed for number in group]
        if max(numbers, default=0) >= len(ids):
            raise ValueError(
                f"{name} joins several devices, up to number {max(numbers)}, but the module declares "
                f"{self.replicas} replicas and {self.partitions} partitions "
                "(mhlo.num_replicas, mhlo.num_partitions)"
            )
        if not is_permute and not numbers:
            listed = [list(range(len(ids)))]
        elif not is_permute and name != "collective_broadcast" and sorted(numbers) != list(range(len(ids))):
            raise ValueError(f"the groups of {name} must hold each of the {len(ids)} devices once")
        groups = [ids[group, copy].T.reshape(-1) for copy in range(ids.shape[1]) for group in listed if group]
        route = self.partitioning.route("permute", [group.tolist() for group in groups])
        return {"groups": route.groups, "axes": route.axes, "chips": self.partitioning.chips}

    def _listed(self, attribute: Any) -> list[list[int]]:
        if not stablehlo.ReplicaGroupMeshAxesAttr.isinstance(attribute):
            rows = np.asarray(attribute).tolist() if all(attribute.type.shape) else []
            return [[number for number in row if number >= 0] for row in rows]  # short groups end in -1s
        groups = stablehlo.ReplicaGroupMeshAxesAttr(attribute)
        if not isinstance(groups.mesh, ir.FlatSymbolRefAttr):
            return _along(_mesh(groups.mesh), groups.axes)
        if groups.mesh.value not in self.meshes:
            raise ValueError(f"there is no mesh @{groups.mesh.value}")
        return _along(self.meshes[groups.mesh.value], groups.axes)


def _along(mesh: Mesh, references: Any) -> list[list[int]]:
    """The groups whose members differ along these axes or parts of axes, the last one fastest."""
    places = np.indices(mesh.ids.shape).reshape(len(mesh.names), -1)
    others, rank, size = places.copy(), np.zeros(mesh.ids.size, int), 1
    for reference in references:
        axis = stablehlo.AxisRefAttr(reference) if stablehlo.AxisRefAttr.isinstance(reference) else None
        name = axis.name if axis else reference.value
        if name not in mesh.names:
            raise ValueError(f"the mesh has no axis {name!r}")
        position, part = mesh.names.index(name), axis and axis.sub_axis_info
        whole = mesh.ids.shape[position]
        part = part and stablehlo.SubAxisInfoAttr(part)
        before, extent = (part.pre_size, part.size) if part else (1, whole)
        if min(before, extent) < 1 or whole % (before * extent):
            raise ValueError(f"the axis {name!r} of size {whole} has no part ({before}){extent}")
        stride = whole // (before * extent)
        digit = places[position] // stride % extent
        others[position] -= digit * stride
        rank, size = rank * extent + digit, size * extent
    return mesh.ids.reshape(-1)[np.lexsort([rank, *others[::-1]])].reshape(-1, size).tolist()
