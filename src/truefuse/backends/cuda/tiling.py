"""Proposes tiles for a contraction, ranked by a rough model of the card. Timing picks among the first few."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

from truefuse.backends.cuda import tma
from truefuse.backends.cuda.gpu import Gpu
from truefuse.backends.cuda.matmul import Tiles
from truefuse.backends.cuda.source import power_of_two
from truefuse.ir import DType, sym
from truefuse.schedule.kernel import Contraction, extent

# For one multiprocessor of an H100, in nanoseconds.
_HALF_FLOPS = 6000
_FETCH_BYTES = 60
_STORE_BYTES = 30
_LATENCY = 600
_SPLIT_LATENCY = 1500


def suits_tensor_cores(kernel: Contraction) -> bool:
    m, n, k = (sym.hint(extent(group)) for group in (kernel.m, kernel.n, kernel.k))
    return kernel.dtype.is_float and kernel.dtype is not DType.F64 and min(m, n) >= 2 and max(m, n) >= 16 and k >= 8


def candidates(kernel: Contraction, gpu: Gpu, tf32: bool) -> list[Tiles]:
    """The best estimates first, but with each further tile of a kind already listed put further back."""
    pending = {tiles: _estimate(kernel, gpu, tiles) for tiles in _feasible(kernel, gpu, tf32)}
    ranked: list[Tiles] = []
    while pending and len(ranked) < 40:
        ranked.append(best := min(pending, key=pending.__getitem__))
        del pending[best]
        for other in pending:
            same_shape = (other.m, other.n) == (best.m, best.n)
            same_method = (other.tma, other.split > 1, other.resident) == (best.tma, best.split > 1, best.resident)
            pending[other] *= 1 + 0.04 * same_shape + 0.04 * same_method + 0.2 * (same_shape and same_method)
    return ranked


def _feasible(kernel: Contraction, gpu: Gpu, tf32: bool) -> Iterator[Tiles]:
    m, n, k = (max(sym.hint(extent(group)), 1) for group in (kernel.m, kernel.n, kernel.k))
    width, is_exact = kernel.dtype.itemsize, kernel.dtype is DType.F32 and not tf32
    sides = (16, 32, 64) if is_exact else (16, 32, 64, 128, 256)
    depths = (
        (16, 32) if is_exact else (32 // width if k <= 16 else 64 // width, 128 // width, 256 // width, 512 // width)
    )
    for rows, columns, depth in itertools.product(sides, sides, {max(depth, 16) for depth in depths}):
        area, steps = rows * columns, math.ceil(k / depth)
        if any(side > max(power_of_two(size), 16) for side, size in ((rows, m), (columns, n), (depth, k))):
            continue
        if area > (32768 if gpu.has_warpgroups else 16384):
            continue
        stage = (rows + columns) * depth * width
        warps = 8 if area > 16384 or (area == 16384 and not gpu.has_warpgroups) else 4 if area >= 512 else 2
        # Half of the shared memory leaves room for a second block, of this kernel or of the next.
        fitting = {
            min(room // stage, steps + 1, 2 if is_exact else 6)
            for room in (gpu.shared_bytes // 2 - 2048, gpu.shared_bytes - 8192)
        }
        for stages in (stages for stages in fitting if stages >= min(3, steps + 1, 2 if is_exact else 3)):
            plain = Tiles(rows, columns, depth, warps, stages, tf32)
            for tiles in (plain, *(_with_tma(kernel, plain) if gpu.has_tma and not is_exact else ())):
                yield tiles
                count = sym.hint(tiles.tile_count(kernel))
                if area == 16384 and warps == 4:
                    yield dataclasses.replace(tiles, warps=8)
                if tiles.tma and count > 1.5 * gpu.processors and area >= 16384 and stages >= 3 and steps > 2:
                    resident = 2 if 2 * (stages * stage + 2 * area) < gpu.shared_bytes else 1
                    yield dataclasses.replace(
                        tiles, resident=resident, warps=8, stages=min(stages, (gpu.shared_bytes - 2 * area) // stage)
                    )
                for split in (2, 3, 4, 6, 8, 9, 12, 16) if sym.is_static(extent(kernel.k)) else ():
                    if (
                        steps % split == 0
                        and steps >= 2 * split
                        and count * split <= 2 * gpu.processors
                        and area * split <= 65536
                    ):
                        yield dataclasses.replace(tiles, split=split, stages=min(stages, steps // split + 1))


def _with_tma(kernel: Contraction, plain: Tiles) -> Iterator[Tiles]:
    tiles = dataclasses.replace(plain, tma=True)
    a, b = tiles.described(kernel)
    if b is not None and a is None and kernel.windows:
        boxed = dataclasses.replace(tiles, box=tma.best_box(kernel.m, tiles.m))
        tiles = boxed if boxed.described(kernel)[0] is not None else plain
    if b is not None and tiles is not plain and (a is not None or tiles.box) and plain.m >= 64:
        yield tiles


def _estimate(kernel: Contraction, gpu: Gpu, t: Tiles) -> float:
    width, k = kernel.dtype.itemsize, max(sym.hint(extent(kernel.k)), 1)
    blocks, steps = max(sym.hint(t.tile_count(kernel)), 1) * t.split, math.ceil(k / t.k) / t.split
    stage = (t.m + t.n) * t.k * width
    together = max(1, min(gpu.shared_bytes // (stage * t.stages + 1024), 65536 // (t.m * t.n + 2048 * t.warps), 8))
    each = math.ceil(blocks / gpu.processors)
    together = t.resident or min(together, each)
    rate = (
        _HALF_FLOPS * (1 if width == 2 else 0.5 if t.tf32 else 0.05) * (1 if t.m >= 64 and gpu.has_warpgroups else 0.5)
    )
    # A narrow tile spends its time reading the other operand from shared memory.
    arithmetic = 2 * t.m * max(t.n, 48 if t.m >= 64 else 16) * t.k / rate
    fetch = (
        stage
        / _FETCH_BYTES
        * (0.85 if t.tma else 1.15 if len(kernel.k) > 1 else 1)
        * max(1, 128 / (t.k * width)) ** 0.3
    )
    if len(kernel.k) > 1 and sym.mod(kernel.k[-1].extent, t.k) != 0:
        fetch *= 1.5
    busy = steps * (max(arithmetic, fetch) + 0.2 * min(arithmetic, fetch) + 30)
    ending = t.m * t.n * (width / _STORE_BYTES + (len(kernel.nodes) - 6) / 800)
    waiting = _LATENCY * (1 + (steps - 1) / max(t.stages - 1, 1))
    alone = max(busy + _LATENCY * (not t.resident), waiting * (not t.resident)) + ending
    total = max(each * (busy + 0.5 * ending), math.ceil(each / together) * alone)
    return total + (t.split > 1) * (_SPLIT_LATENCY + 4 * t.m * t.n * (t.split + 1) / _FETCH_BYTES) + 1000
