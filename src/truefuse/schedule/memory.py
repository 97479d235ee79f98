"""Orders a segment's launches by what they read and write, and packs its temporary buffers into slots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from truefuse.engine.plan import Space
from truefuse.ir import Op, Size, sym
from truefuse.schedule.task import Buffer


@dataclass(frozen=True)
class Access:
    """What one launch touches."""

    buffers: Sequence[Buffer]
    written: frozenset[Buffer]


@dataclass(frozen=True)
class MemoryPlan:
    """`after` has the launches that each launch directly follows, and `slots` the size in bytes of each slot."""

    after: tuple[tuple[int, ...], ...]
    slots: tuple[Size, ...]
    slot_of: dict[Buffer, int]


def plan_memory(launches: Sequence[Access], concurrent: bool) -> MemoryPlan:
    """A slot is used again only by launches that must wait for all its earlier users anyway.

    So sharing adds no ordering, and branches stay free to run side by side. Sets of launches are bit masks.
    """
    after, ancestors = _dependencies(launches, concurrent)
    users: dict[Buffer, int] = defaultdict(int)
    finished: dict[Buffer, int] = {}
    for position, launch in enumerate(launches):
        for buffer in launch.buffers:
            if buffer.space is Space.SLOT:
                users[buffer] |= 1 << position
                finished[buffer] = finished.get(buffer, -1) & ancestors[position]
    sizes: list[Size] = []
    typical: list[int] = []
    tenants: list[int] = []
    slot_of = {}
    for buffer, before in finished.items():
        size = buffer.size * buffer.dtype.itemsize
        wanted = sym.hint(size)
        free = [slot for slot, tenant in enumerate(tenants) if not tenant & ~before]
        if not free:
            free, sizes, typical, tenants = [len(sizes)], [*sizes, 0], [*typical, 0], [*tenants, 0]
        slot_of[buffer] = slot = min(free, key=lambda slot: (typical[slot] < wanted, abs(typical[slot] - wanted)))
        if not _covers(sizes[slot], size):
            sizes[slot] = sym.maximum(sizes[slot], size)
        typical[slot], tenants[slot] = max(typical[slot], wanted), users[buffer]
    return MemoryPlan(tuple(after), tuple(sizes), slot_of)


def _covers(slot: Size, size: Size) -> bool:
    return slot == size or (isinstance(slot, sym.Max) and any(_covers(side, size) for side in slot.operands))


def _dependencies(launches: Sequence[Access], concurrent: bool) -> tuple[list[tuple[int, ...]], list[int]]:
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    after: list[tuple[int, ...]] = []
    ancestors: list[int] = []
    for position, launch in enumerate(launches):
        needed = set() if concurrent or not position else {position - 1}
        for buffer in launch.buffers:
            # The parts of a concatenation do not overlap, so their writers need no order.
            in_parts = buffer.space is Space.STATUS or (buffer.value is not None and buffer.value.node.op is Op.CONCAT)
            if buffer not in launch.written or not in_parts:
                needed.update(writers[buffer])
            if buffer in launch.written:
                needed.update(readers[buffer])
        for buffer in launch.buffers:
            (writers if buffer in launch.written else readers)[buffer].append(position)
        implied = 0
        for earlier in needed:
            implied |= ancestors[earlier]
        after.append(tuple(sorted(earlier for earlier in needed if not implied >> earlier & 1)))
        ancestors.append(implied | sum(1 << earlier for earlier in needed))
    return after, ancestors
