"""Warp-specialised matmuls and convolutions for Hopper: a producer warp fetches, and consumer warp groups multiply."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen import tma
from truefuse.backends.cuda.codegen.dependent_launch import prefetch_weights
from truefuse.backends.cuda.codegen.gluon import SWIZZLED_BYTES, SWIZZLED_ROWS, GluonEmitter, WarpGroups
from truefuse.backends.cuda.codegen.source import Rendered
from truefuse.backends.cuda.codegen.tma import TmaAccess
from truefuse.backends.cuda.compile.compiler import triton_version
from truefuse.backends.cuda.target import VECTOR_BYTES, Gpu
from truefuse.backends.cuda.templates.matmul import cost
from truefuse.backends.cuda.templates.matmul.roles import MatmulConsumer, MatmulProducer
from truefuse.backends.cuda.templates.matmul.tiles import SMALL_TILE, Tiles, gates_held, promotes
from truefuse.backends.cuda.templates.matmul.writer import MatmulWriter
from truefuse.ir import sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Scalar
from truefuse.schedule.kernel import Contraction, extent

_WORKING_REGISTERS, _MOST_FOR_WEIGHTS = 72, 16
_MOST_TAPS = 7


@dataclass(frozen=True)
class WarpSpecialisedMatmul(Tiles):
    """Two `consumers` of `warps` each play ping-pong: one multiplies a tile while the other runs its epilogue.

    With a `vector`, TMA interleaves the weights' columns so that each thread's sums are runs of that length, which it
    stores as they lie. Otherwise the results pass between the threads through shared memory.
    """

    consumers: int = 1
    vector: int = 0

    @classmethod
    def candidates(cls, kernel: Contraction, gpu: Gpu, options: Options) -> Iterator[Self]:
        if not gpu.is_hopper:
            return
        for plain in cls.shapes(kernel, gpu, options.tf32):
            if plain.suits_tma(kernel, gpu) and (tiles := plain.with_tma(kernel)):
                for each in filter(None, (tiles, tiles.with_halo(kernel))):
                    yield from filter(None, each._schedules(kernel, gpu))

    def in_runs(self, kernel: Contraction) -> Self | None:
        vector = min(VECTOR_BYTES // max(x.arg.dtype.itemsize for x in kernel.stores), self.widths[-1] // 4)
        if kernel.gates:
            vector = self.n // (4 * gates_held(kernel))
        if vector not in (4, 8, 16) or not _stores_runs(kernel, vector):
            return None
        # A run must fill a whole sector of memory.
        if 4 * vector * min(x.arg.dtype.itemsize for x in kernel.stores) < 32:
            return None
        tiles = dataclasses.replace(self, vector=vector)
        return tiles if all(tiles.right(kernel, width) for width in self.widths) else None

    def with_halo(self, kernel: Contraction) -> Self | None:
        """With the box that fetches least. A row of it is a whole number of swizzling patterns."""
        if not (self.box and takes_halos() and (halo := tma.halo(kernel))):
            return None
        (tap, spacing), outer = halo, [1] * (len(kernel.m) - 2)
        if (taps := sym.hint(tap.extent)) > _MOST_TAPS or self.k * kernel.dtype.itemsize > SWIZZLED_BYTES:
            return None
        widths = (x for x in (SWIZZLED_ROWS, 16, 32, 64) if x < self.m)
        tiles = min(
            (dataclasses.replace(self, taps=taps, box=(*outer, self.m // x, x)) for x in widths),
            key=lambda x: sym.hint(x.tile_count(kernel)) * (2 * self.m + (taps - 1) * spacing * x.box[-1]),
        )
        return tiles if tiles.left(kernel) else None

    def right(self, kernel: Contraction, width: int) -> TmaAccess | None:
        found = super().right(kernel, width)
        return tma.interleaved(found, self.vector) if found and self.vector else found

    def _schedules(self, kernel: Contraction, gpu: Gpu) -> Iterator[Self | None]:
        """One block for each tile if they are few, and persistent blocks if there are tiles enough."""
        count, area = sym.hint(self.tile_count(kernel)), self.m * self.n
        # A stage is freed a step late, so with a single one a sum that turned out longer would never end.
        steps = max(self.steps(kernel), 1 if sym.is_static(extent(kernel.k)) else 2)
        in_runs = self.in_runs(kernel) or self
        # Where a sum of 16-bit products hides the epilogue, whole cache lines count for more than its length does.
        hidden = in_runs if kernel.dtype.itemsize == 1 else self
        if count <= 2 * gpu.processors and self.m >= 16 * self.warps:
            for split in (1, *self.splits(kernel, gpu)):
                for blocks in (1, 2):
                    yield dataclasses.replace(in_runs, split_k=split)._staged(kernel, gpu, blocks, steps // split)
        if count > gpu.processors:
            if area >= 16384 and self.m >= 128:
                yield dataclasses.replace(in_runs, persistent=1, warps=8)._staged(kernel, gpu, blocks=1, useful=8)
            for blocks, largest in ((1, 24576), (2, 8192)):
                if area <= largest:
                    ping_pong = dataclasses.replace(hidden, persistent=blocks, warps=4, consumers=2)
                    yield ping_pong._staged(kernel, gpu, blocks, useful=8)

    def _staged(self, kernel: Contraction, gpu: Gpu, blocks: int, useful: int) -> Self | None:
        """With as many of the `useful` stages as fit when `blocks` share a multiprocessor, unless that is too few."""
        room = gpu.shared_bytes // blocks - 2048 * (1 if self.vector else 1 + self.consumers * self.warps)
        stages = min(room // self.stage_bytes(kernel), useful, 12)
        # The assembler wants one instruction's accumulators to fit in the registers that a thread starts with.
        assembles = self.widths[0] // 2 + 32 <= self.groups(gpu).registers
        if promotes(kernel, gpu):
            assembles &= (self.m + self.band) * self.n // (32 * self.warps) + 32 <= self.groups(gpu).consumer_registers
        return dataclasses.replace(self, stages=stages) if stages >= min(3, useful) and assembles else None

    def estimate(self, kernel: Contraction, gpu: Gpu) -> float:
        return cost.nanoseconds(kernel, gpu, self, self.consumers)

    @property
    def method(self) -> tuple[object, ...]:
        return *super().method, self.consumers

    def groups(self, gpu: Gpu) -> WarpGroups:
        return WarpGroups(gpu, self.consumers, self.warps, self.persistent or 1)

    def preloaded(self, kernel: Contraction, gpu: Gpu) -> list[Scalar]:
        """Residuals go first, as they come from farthest away."""
        threads, columns = 32 * self.warps, self.n // gates_held(kernel)

        def registers(x: Load) -> float:
            if not x.vars.isdisjoint(kernel.m):
                count = self.m * columns / threads if not x.vars.isdisjoint(kernel.n) else self.m / (2 * self.warps)
            else:
                count = 1 if x.vars.isdisjoint(kernel.n) else columns / 4 if self.vector else VECTOR_BYTES
            return math.ceil(count * x.arg.dtype.itemsize / 4)

        sums = (self.m + self.band * promotes(kernel, gpu)) * self.n / threads
        working = _WORKING_REGISTERS if self.m * self.n > SMALL_TILE else _WORKING_REGISTERS // 2
        room, found = self.groups(gpu).consumer_registers - sums - working, list[Scalar]()
        loads = (x for x in body.walk(*(store.value for store in kernel.stores)) if isinstance(x, Load))
        for load in sorted(loads, key=lambda x: x.arg.constant):
            if registers(load) <= min(room, _MOST_FOR_WEIGHTS if load.arg.constant else room):
                room -= registers(load)
                found.append(load)
        return found

    def render(self, kernel: Contraction, gpu: Gpu) -> Rendered:
        e, groups = GluonEmitter(kernel), self.groups(gpu)
        main = MatmulWriter(self, kernel, gpu, e)
        producer = MatmulProducer(self, kernel, gpu, GluonEmitter(kernel))
        consumer = MatmulConsumer(self, kernel, gpu, GluonEmitter(kernel))
        producer.write()
        consumer.write(self.consumers, self.vector)
        rings = ["left", *(f"right{i}" for i in range(len(self.widths)))]
        for name, found in zip(rings, producer.operands):
            if name == "left" and self.taps > 1:
                e.ring_of_rows(name, self.stages, found.tensor_map)
            else:
                e.ring(name, self.stages * self.taps, producer.maps, found.tensor_map)
        barriers = {"ready": self.stages, "free": self.stages}
        if self.consumers == 2:
            barriers["turn"] = 2
        for name, count in barriers.items():
            e.barriers(name, count)
        prefetch_weights(e, kernel, gpu, main.blocks)
        e.is_reversible = consumer.e.is_reversible
        e.warp_specialise(
            groups,
            producer=producer.e,
            consumer=consumer.e,
            maps=len(producer.maps),
            pointers=len(kernel.args) + len(main.scratch),
            shared=["backwards", *rings, *barriers] if e.is_reversible else [*rings, *barriers],
        )
        return main.finish(producer.maps, maxnreg=groups.registers)


@functools.cache
def takes_halos() -> bool:
    """From 3.8 on, Triton refuses a view of shared memory that is larger than the piece at which it starts."""
    return triton_version().startswith(("3.6", "3.7"))


@functools.lru_cache(64)
def _stores_runs(kernel: Contraction, vector: int) -> bool:
    """Whether so many neighbouring columns lie side by side in each result."""
    if sym.mod((column := kernel.n[-1]).extent, vector) != 0:
        return False
    run, place = sym.indices("run", [column.extent // vector, vector])
    offsets = (sym.substitute(x.offset, {column: run * vector + place}) for x in kernel.stores)
    return isinstance(place, sym.Var) and all(sym.coefficient_of(x, place) == 1 for x in offsets)
