"""Matmuls and convolutions in plain Triton, which pipelines the sum by itself. They run on every card."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen.emitter import Emitter, power_of_two
from truefuse.backends.cuda.codegen.source import Rendered
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.matmul import cost
from truefuse.backends.cuda.templates.matmul.tiles import (
    Tiles,
    is_exact_float32,
    promotes,
    shortest_step,
    suits_tensor_cores,
)
from truefuse.backends.cuda.templates.matmul.writer import MatmulWriter
from truefuse.ir import sym
from truefuse.schedule.kernel import Contraction, extent

_SHORT_SUM, _LINE_BYTES = 256, 128
_LARGEST_PROMOTED = 24576


@dataclass(frozen=True)
class PipelinedMatmul(Tiles):
    """All of a block's warps fetch, multiply and store."""

    @classmethod
    def candidates(cls, kernel: Contraction, gpu: Gpu, options: Options) -> Iterator[Self]:
        for plain in cls.shapes(kernel, gpu, options.tf32):
            if promotes(kernel, gpu) and plain.m * plain.n > _LARGEST_PROMOTED:
                continue
            yield from plain._with_splits(kernel, gpu)
            if plain.suits_tma(kernel, gpu) and (tiles := plain.with_tma(kernel)):
                yield from tiles._with_splits(kernel, gpu)
                # Hopper's persistent blocks are the warp-specialised ones.
                if not gpu.is_hopper:
                    yield from tiles._made_persistent(kernel, gpu)

    def estimate(self, kernel: Contraction, gpu: Gpu) -> float:
        return cost.nanoseconds(kernel, gpu, self)

    def render(self, kernel: Contraction, gpu: Gpu) -> Rendered:
        return MatmulWriter(self, kernel, gpu, Emitter(kernel)).render()

    def _with_splits(self, kernel: Contraction, gpu: Gpu) -> Iterator[Self]:
        yield self
        for split in self.splits(kernel, gpu):
            yield dataclasses.replace(self, split_k=split, stages=min(self.stages, self.steps(kernel) // split + 1))

    def _made_persistent(self, kernel: Contraction, gpu: Gpu) -> Iterator[Self]:
        """These blocks store one tile while they fetch the next, so the result needs shared memory of its own."""
        area = self.m * self.n
        if sym.hint(self.tile_count(kernel)) <= 1.5 * gpu.processors or area < 8192 or len(self.widths) > 1:
            return
        if kernel.holes is not None:
            # Triton cannot flatten the loop over the tiles once a second sum lies inside it.
            return
        tma_store = self.result(kernel, self.widths[-1]) is not None
        for blocks in (1, 2) if area <= 16384 else (1,):
            stages = min((gpu.shared_bytes // blocks - 2048 - 2 * area) // self.stage_bytes(kernel), 5)
            if stages >= 3:
                yield dataclasses.replace(
                    self, persistent=blocks, warps=8 // blocks, stages=stages, tma_store=tma_store
                )


@dataclass(frozen=True)
class UnpipelinedMatmul(Tiles):
    """For a short sum over rows that are no whole cache lines, many small blocks hide latency better than stages do."""

    @classmethod
    def candidates(cls, kernel: Contraction, gpu: Gpu, options: Options) -> list[Self]:
        if not suits_tensor_cores(kernel) or kernel.gates or is_exact_float32(kernel, options.tf32):
            return []
        n, k, itemsize = sym.hint(extent(kernel.n)), sym.hint(extent(kernel.k)), kernel.dtype.itemsize
        if k > _SHORT_SUM or sym.hint(kernel.k[-1].extent) * itemsize % _LINE_BYTES == 0:
            return []
        # Each tile of columns fetches the rows again, which costs about as much as 24 more columns.
        columns = min((32, 48, 64, 96, 128), key=lambda side: math.ceil(n / side) * (side + 24))
        depth = max(power_of_two(k), shortest_step(kernel))
        low = cls(64, columns, min(depth, _LINE_BYTES // itemsize), warps=4, stages=1, tf32=options.tf32)
        tall = dataclasses.replace(low, m=128, n=min(columns, 64), k=min(depth, _LINE_BYTES // 2 // itemsize))
        if sym.hint(low.tile_count(kernel)) < 2 * gpu.processors or sym.hint(extent(kernel.m)) < low.m:
            return []
        return [low, tall] if k <= low.k else [tall, low]

    @classmethod
    def rank(cls, kernel: Contraction, position: int) -> float:
        """The cost model does not cover these, so they are timed straight after its favourite."""
        return 0.5

    def render(self, kernel: Contraction, gpu: Gpu) -> Rendered:
        return MatmulWriter(self, kernel, gpu, Emitter(kernel)).render()
