"""The time of a collective, from the links that its groups cross. docs/cost-model.md states the model."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from xpujax.runtime.cost.torus import Span, permute_load, spans
from xpujax.runtime.errors import unknown
from xpujax.runtime.ir.collective import Kind
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.machine.links import Link, Links, Torus

_Groups = tuple[tuple[int, ...], ...]
_GroupKind = Literal["all_gather", "broadcast", "reduce_scatter", "all_reduce", "all_to_all"]


class _Placement(NamedTuple):
    """How a group lies over the nodes."""

    chips: int
    nodes: int
    fewest: int  # of its chips in one node
    most: int
    spans: tuple[Span, ...]  # on a torus, of its chips in the fullest slice


def collective_seconds(kind: Kind, nbytes: float, groups: Iterable[Sequence[int]], chip: Chip) -> float:
    """`nbytes` is the operands' size on one chip. A permute's groups are its pairs of source and target."""
    links, members = chip.links, tuple(map(tuple, groups))
    if kind == "permute":
        return _permute_seconds(nbytes, members, links)
    placements = _placements(members, links.chips_per_node, links.torus)
    return max((_seconds(kind, nbytes, each, links) for each in placements), default=0.0)


def collective_bytes(kind: Kind, nbytes: int, groups: Iterable[Sequence[int]]) -> int:
    """What the busiest chip sends, for operands of `nbytes` on each."""
    members = max(len(set(group)) for group in groups)
    match kind:
        case "permute" | "broadcast":
            return nbytes if members > 1 else 0
        case "all_gather":
            return nbytes * (members - 1)
        case "reduce_scatter" | "all_to_all":
            return nbytes * (members - 1) // members
        case "all_reduce":
            return 2 * nbytes * (members - 1) // members
    raise unknown(kind)


@functools.lru_cache(256)
def _placements(groups: _Groups, chips_per_node: int, torus: Torus | None) -> set[_Placement]:
    torus = torus and torus.part(_chips_of(groups))
    found, spans_by_pattern = set(), {}
    for group in (group for group in groups if len(set(group)) > 1):
        nodes = collections.defaultdict(list)
        for number in sorted(group):
            nodes[number // chips_per_node].append(number % chips_per_node)
        fullest = max(nodes.values(), key=len)
        # The groups along a mesh's axis are shifted copies of each other, and there may be thousands.
        if (pattern := tuple(number - fullest[0] for number in fullest)) not in spans_by_pattern:
            spans_by_pattern[pattern] = spans(fullest, torus) if torus else ()
        fewest = min(map(len, nodes.values()))
        found.add(_Placement(len(group), len(nodes), fewest, len(fullest), spans_by_pattern[pattern]))
    return found


def _chips_of(groups: _Groups) -> int:
    return max(map(max, groups), default=0) + 1


def _seconds(kind: _GroupKind, nbytes: float, group: _Placement, links: Links) -> float:
    match kind:
        case "all_gather":
            return links.meeting_seconds + _stages(nbytes * group.chips, group, links)
        case "broadcast":
            return links.meeting_seconds + _stages(nbytes, group, links, has_share=False)
        case "reduce_scatter":
            return links.meeting_seconds + _stages(nbytes / links.reduce_efficiency, group, links)
        case "all_reduce":
            return links.meeting_seconds + 2 * _stages(nbytes / links.reduce_efficiency, group, links)
        case "all_to_all":
            return links.meeting_seconds + _all_to_all_seconds(nbytes, group, links)
    raise unknown(kind)


def _sending(link: Link, nbytes: float, hops: int = 1) -> float:
    return hops * link.latency_seconds + nbytes / link.bandwidth


def _inside_hops(group: _Placement) -> int:
    return sum(span.hops for span in group.spans) or min(group.most - 1, 1)


def _stages(nbytes: float, group: _Placement, links: Links, has_share: bool = True) -> float:
    """Spreading an array: inside each node at once, and between nodes by doubling.

    A member's own share of it crosses no link. Only in a broadcast has it none.
    """

    def crossing(members: int) -> float:
        return (members - 1) / members if has_share else members > 1

    # On a torus, a group has only the links along the axes that it spans.
    usable = sum(span.links for span in group.spans) / links.torus.links if links.torus and group.spans else 1
    inside = _sending(links.inside, nbytes * crossing(group.most) / usable, _inside_hops(group))
    doublings = (group.nodes - 1).bit_length()
    return inside + _sending(links.between, nbytes / group.fewest * crossing(group.nodes), doublings)


def _all_to_all_seconds(nbytes: float, group: _Placement, links: Links) -> float:
    inside, between = (group.most - 1) / group.chips, (group.chips - group.fewest) / group.chips
    if links.torus and group.spans:
        inside = (
            group.most / group.chips * max(span.all_to_all_load for span in group.spans) * links.torus.links
        )
    return max(
        _sending(links.inside, nbytes * inside, _inside_hops(group)),
        _sending(links.between, nbytes * between, min(group.nodes - 1, 1)),
    )


@functools.lru_cache(256)
def copy_seconds(pairs: _Groups, batch: Sequence[_Groups], chip: Chip) -> tuple[float, float]:
    """The time of a kernel's copy between chips: to start it, and for each byte.

    It is one of a `batch`, whose copies are timed one after another. On a torus they go at once, as far as
    they take different links, so each gets its share of the time of them all.
    """
    links, together = chip.links, tuple(pair for each in batch for pair in each)
    if not (links.torus and _chips_of(together) <= links.chips_per_node):
        together, batch = pairs, [pairs]
    start, large = _permute_seconds(0, together, links), 1 << 30
    return start / len(batch), (_permute_seconds(large, together, links) - start) / large / len(batch)


def _permute_seconds(nbytes: float, pairs: _Groups, links: Links) -> float:
    load, hops, leaves_node = _permute_route(pairs, links.chips_per_node, links.torus)
    return max(_sending(links.inside, nbytes * load, hops), _sending(links.between, nbytes) * leaves_node)


@functools.lru_cache(256)
def _permute_route(pairs: _Groups, chips_per_node: int, torus: Torus | None) -> tuple[int, int, bool]:
    """Inside nodes, the time in messages at a chip's full bandwidth, and the hops; and whether any leaves."""
    inside, leaves_node = collections.defaultdict(list), False
    for source, target in pairs:
        if source // chips_per_node != target // chips_per_node:
            leaves_node = True
        elif source != target:
            inside[source // chips_per_node].append((source % chips_per_node, target % chips_per_node))
    if not (torus and inside):
        return bool(inside), bool(inside), leaves_node
    part = torus.part(_chips_of(pairs))
    messages, hops = max(permute_load(each, part) for each in set(map(tuple, inside.values())))
    return messages * torus.links, hops, leaves_node
