"""Encodes a program's steps as the records that the native driver runs."""

from __future__ import annotations

import collections

import numpy as np

from xpujax.runtime.errors import unknown
from xpujax.runtime.ir.program import (
    Action,
    Branch,
    HostStep,
    Launch,
    Loop,
    Program,
    Repeat,
    Role,
    Start,
    Step,
    Steps,
    Storage,
    Tensor,
    Wait,
    aligned,
)
from xpujax.runtime.native import abi
from xpujax.runtime.native.abi import Opcode
from xpujax.runtime.native.engine import load_kernels
from xpujax.runtime.native.host import Host
from xpujax.runtime.native.work import WORTH_SHARING


def _backing(program: Program) -> tuple[dict[Storage, int], int]:
    """Where each temporary lies in the one arena that stands for all of them, and that arena's size.

    The host gives a byte to each element of a sub-byte type, so those get a region of their own, with the
    chip's offsets scaled up.
    """
    regions = collections.defaultdict(list)
    for storage in program.storages:
        if storage.role is Role.TEMPORARY:
            regions[storage.in_l3, storage.on_host, storage.packing].append(storage)
    offsets: dict[Storage, int] = {}
    start = 0
    for members in regions.values():
        offsets |= {storage: start + storage.offset * storage.packing for storage in members}
        start = max(offsets[storage] + aligned(storage.backing_bytes) for storage in members)
    return offsets, start


class CommandList:
    """A program's records, and where its tensors lie. Allocation 0 is the arena of temporaries."""

    def __init__(self, program: Program, target: Host) -> None:
        self.kernels = load_kernels([launch.kernel for launch in program.launches], target)
        own = [storage for storage in program.storages if storage.role is not Role.TEMPORARY]
        self.allocations = {storage: position + 1 for position, storage in enumerate(own)}
        self._offsets, self.arena_bytes = _backing(program)
        self.scratch_bytes = aligned(
            max((native.scratch_bytes for native in self.kernels.values()), default=0)
        )
        self.is_parallel = False
        self.steps: list[Action | None] = []  # for each record
        self.arms: dict[Step, list[int]] = {}  # the record that counts a loop's trips, or each arm's runs
        self._records: list[list[int]] = []
        places = [n for launch in program.launches for tensor in launch.operands for n in self.locate(tensor)]
        self._operands = np.array(places, np.int64)
        self._next_operands = self._operands.ctypes.data
        self._encode(program.steps)
        self._add(None, Opcode.PAUSE)
        self._table = np.array(self._records, np.int64)
        self.address = self._table.ctypes.data

    def locate(self, tensor: Tensor) -> tuple[int, int]:
        """The allocation that holds `tensor`, and its offset there."""
        storage = tensor.storage
        if storage.role is Role.TEMPORARY:
            return 0, self._offsets[storage]
        return self.allocations[storage], 0

    def _add(self, step: Action | None, *words: int) -> int:
        self.steps.append(step)
        self._records.append([*words, *[0] * (abi.RECORD_WORDS - len(words))])
        return len(self._records) - 1

    def _land(self, record: int, word: int = 1) -> None:
        self._records[record][word] = len(self._records)

    def _encode(self, steps: Steps) -> None:
        for step in steps:
            match step:
                case Launch() if step.kernel.library:
                    self._add(step, Opcode.PAUSE)
                    self._next_operands += 16 * len(step.operands)
                case Launch() if step.kernel.peers:  # Python resumes each unit by the last of these
                    self._add(step, Opcode.PAUSE)
                    past = self._add(None, Opcode.JUMP)
                    self._add(None, Opcode.LAUNCH, self.kernels[step.kernel].entry, self._next_operands, 1)
                    self._land(past)
                    self._next_operands += 16 * len(step.operands)
                case Launch():
                    native, clusters = self.kernels[step.kernel], step.kernel.clusters
                    shared = clusters > 1 and not step.kernel.in_order and native.work.total >= WORTH_SHARING
                    self.is_parallel |= shared
                    self._add(step, Opcode.LAUNCH, native.entry, self._next_operands, clusters, shared)
                    self._next_operands += 16 * len(step.operands)
                case HostStep() | Start() | Wait():
                    self._add(step, Opcode.PAUSE)
                case Repeat():
                    head = self._add(None, Opcode.REPEAT, step.trips)
                    self._encode(step.body)
                    self.arms[step] = [self._add(None, Opcode.JUMP, head)]
                    self._land(head, 2)
                case Loop():
                    head = len(self._records)
                    self._encode(step.test)
                    self._add(None, Opcode.SWITCH, *self.locate(step.flag), 2, True)
                    leave = self._add(None, Opcode.JUMP)
                    self._encode(step.body)
                    self.arms[step] = [self._add(None, Opcode.JUMP, head)]
                    self._land(leave)
                case Branch():
                    self._add(None, Opcode.SWITCH, *self.locate(step.index), len(step.arms), False)
                    self.arms[step] = [self._add(None, Opcode.JUMP) for _ in step.arms]
                    exits = []
                    for entry, arm in zip(self.arms[step], step.arms, strict=True):
                        self._land(entry)
                        self._encode(arm)
                        exits.append(self._add(None, Opcode.JUMP))
                    for record in exits:
                        self._land(record)
                case _:
                    raise unknown(step)
