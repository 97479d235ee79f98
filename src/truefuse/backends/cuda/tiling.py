"""Proposes tiles for a contraction, ranked by a rough model of the card. Timing picks among the first few."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from truefuse.backends.cuda import tma
from truefuse.backends.cuda.gpu import Gpu
from truefuse.backends.cuda.matmul import Tiles
from truefuse.backends.cuda.source import power_of_two
from truefuse.backends.cuda.specialised import Specialised
from truefuse.ir import DType, sym
from truefuse.schedule.kernel import Contraction, extent, typical_step

# For one multiprocessor of an H100, in nanoseconds.
_HALF_FLOPS = 6500
_FETCH_BYTES = 95
_STORE_BYTES = 28
_NODES = 200
_LATENCY = 300
_SPLIT_LATENCY = 1200
_LAUNCH = 1500

_MOST_RANKED = 32


def suits_tensor_cores(kernel: Contraction) -> bool:
    m, n, k = (sym.hint(extent(group)) for group in (kernel.m, kernel.n, kernel.k))
    return kernel.dtype.is_float and kernel.dtype is not DType.F64 and min(m, n) >= 2 and max(m, n) >= 16 and k >= 8


def candidates(kernel: Contraction, gpu: Gpu, tf32: bool) -> list[Tiles]:
    """The best estimates first, but with each further tile of a kind already listed put further back."""
    pending = {tiles: _estimate(kernel, gpu, tiles) for tiles in _feasible(kernel, gpu, tf32)}
    pending = {tiles: pending[tiles] for tiles in sorted(pending, key=pending.__getitem__)[: 3 * _MOST_RANKED]}
    ranked: list[Tiles] = []
    while pending and len(ranked) < _MOST_RANKED:
        ranked.append(best := min(pending, key=pending.__getitem__))
        del pending[best]
        for other in pending:
            same_shape = (other.m, other.n) == (best.m, best.n)
            same_method = _method(other) == _method(best)
            pending[other] *= 1 + 0.04 * same_shape + 0.04 * same_method + 0.2 * (same_shape and same_method)
    return ranked


def _method(t: Tiles) -> tuple[object, ...]:
    return t.tma, t.split > 1, t.resident, getattr(t, "teams", 0)


def _feasible(kernel: Contraction, gpu: Gpu, tf32: bool) -> Iterator[Tiles]:
    is_exact = kernel.dtype is DType.F32 and not tf32
    for plain in _shapes(kernel, gpu, tf32):
        described = with_tma(kernel, plain) if gpu.has_tma and not is_exact and plain.m >= 64 else None
        steps, area = math.ceil(sym.hint(extent(kernel.k)) / plain.k), plain.m * plain.n
        for tiles in (plain, described) if described else (plain,):
            yield tiles
            count = sym.hint(tiles.tile_count(kernel))
            if tiles.tma and count > 1.5 * gpu.processors and area >= 8192:
                yield from _resident(kernel, gpu, tiles)
            splits = [
                split
                for split in ((2, 3, 4, 6, 8, 9, 12, 16) if sym.is_static(extent(kernel.k)) else ())
                if steps % split == 0 and split <= min(steps / 2, 2 * gpu.processors / max(count, 1), 65536 / area)
            ]
            for split in splits:
                yield dataclasses.replace(tiles, split=split, stages=min(tiles.stages, steps // split + 1))
            if tiles.tma and gpu.is_hopper and typical_step(kernel.stores[0].offset, kernel.n[-1]) == 1:
                yield from _specialised(kernel, gpu, tiles, [1, *splits])


def _shapes(kernel: Contraction, gpu: Gpu, tf32: bool) -> Iterator[Tiles]:
    m, n, k = (max(sym.hint(extent(group)), 1) for group in (kernel.m, kernel.n, kernel.k))
    width, is_exact = kernel.dtype.itemsize, kernel.dtype is DType.F32 and not tf32
    heights = (16, 32, 64) if is_exact else (16, 32, 64, 128, 256)
    widths = heights if is_exact else (*heights, 48, 96, 192)
    depths = (16, 32) if is_exact else {16 if k <= 16 else 64 // width, 128 // width, 256 // width, 512 // width}
    for rows, columns, depth in itertools.product(heights, widths, sorted(depths)):
        area, steps, stage = rows * columns, math.ceil(k / depth), (rows + columns) * depth * width
        if any(side > max(power_of_two(size), 16) for side, size in ((rows, m), (columns, n), (depth, k))):
            continue
        if area > (32768 if gpu.has_warpgroups else 16384) or (columns % 3 == 0 and rows < 64):
            continue
        warps = 8 if area > 16384 or (area > 8192 and not gpu.has_warpgroups) else 4 if area >= 512 else 2
        deepest = min(steps + 1, 2 if is_exact else 6)
        # Half of the shared memory leaves room for a second block, of this kernel or of the next.
        for stages in sorted(
            {min(room // stage, deepest) for room in (gpu.shared_bytes // 2 - 2048, gpu.shared_bytes - 8192)}
        ):
            if stages >= min(3, deepest):
                yield Tiles(rows, columns, depth, warps, stages, tf32)


def with_tma(kernel: Contraction, plain: Tiles) -> Tiles | None:
    tiles = dataclasses.replace(plain, tma=True)
    if tiles.right(kernel, tiles.widths[0]) is None:
        return None
    if tiles.left(kernel) is None:
        tiles = dataclasses.replace(tiles, box=tma.best_box(kernel, tiles.m) or ())
    return tiles if tiles.left(kernel) is not None else None


def _resident(kernel: Contraction, gpu: Gpu, tiles: Tiles) -> Iterator[Tiles]:
    """These blocks store one tile while they fetch the next, so the result needs shared memory of its own."""
    stage, result = (tiles.m + tiles.n) * tiles.k * kernel.dtype.itemsize, 2 * tiles.m * tiles.n
    for resident in (1, 2) if tiles.m * tiles.n <= 16384 else (1,):
        stages = min((gpu.shared_bytes // resident - 2048 - result) // stage, 5)
        if stages >= 3:
            warps, out = 8 if resident == 1 else 4, tiles.result(kernel, tiles.widths[-1]) is not None
            yield dataclasses.replace(tiles, resident=resident, warps=warps, stages=stages, tma_out=out)


def _specialised(kernel: Contraction, gpu: Gpu, tiles: Tiles, splits: Sequence[int]) -> Iterator[Tiles]:
    """Blocks that stay, if there are tiles enough, and else one block for each."""
    count, area = sym.hint(tiles.tile_count(kernel)), tiles.m * tiles.n
    stage, steps = (tiles.m + tiles.n) * tiles.k * kernel.dtype.itemsize, -(-sym.hint(extent(kernel.k)) // tiles.k)
    # Each is (blocks that share the memory, stages that are of use, and the fields that differ).
    ways = [(n, steps // split, {"split": split}) for split in splits for n in (1, 2) if count <= 2 * gpu.processors]
    if count > gpu.processors:
        ways += [(1, 8, {"resident": 1, "warps": 8})] * (area >= 16384 and tiles.m >= 128)
        ways += [(n, 8, {"resident": n, "warps": 4, "teams": 2}) for n, most in ((1, 24576), (2, 8192)) if area <= most]
    for sharers, wanted, changes in ways:
        found = Specialised(**dataclasses.asdict(tiles) | changes)
        room = gpu.shared_bytes // sharers - 2048 * (1 + found.teams * found.warps)
        if (stages := min(room // stage, wanted, 12)) >= min(3, wanted):
            yield dataclasses.replace(found, stages=stages)


def _estimate(kernel: Contraction, gpu: Gpu, t: Tiles) -> float:
    width, k = kernel.dtype.itemsize, max(sym.hint(extent(kernel.k)), 1)
    blocks, steps = max(sym.hint(t.tile_count(kernel)), 1) * t.split, math.ceil(k / t.k) / t.split
    stage, each = (t.m + t.n) * t.k * width, math.ceil(blocks / gpu.processors)
    room = min(gpu.shared_bytes // (stage * t.stages + 1024), 65536 // (t.m * t.n + 2048 * t.warps), 8)
    together = t.resident or max(min(room, each), 1)
    rate = (
        _HALF_FLOPS * (1 if width == 2 else 0.5 if t.tf32 else 0.05) * (1 if t.m >= 64 and gpu.has_warpgroups else 0.5)
    )
    # A narrow tile spends its time reading the other operand from shared memory.
    arithmetic = 2 * t.m * sum(max(n, 48 if t.m >= 64 else 16) for n in t.widths) * t.k / rate
    fetch = (
        stage / _FETCH_BYTES * (0.9 if t.tma else 1.1 if len(kernel.k) > 1 else 1) * (1.3 if t.k * width < 128 else 1)
    )
    if len(kernel.k) > 1 and sym.mod(kernel.k[-1].extent, t.k) != 0:
        fetch *= 1.2
    busy = steps * (max(arithmetic, fetch) + 0.25 * min(arithmetic, fetch))
    ending = t.m * t.n * (width / _STORE_BYTES * (0.5 if t.tma_out else 1) + len(kernel.nodes) / _NODES)
    alone = busy + 20 * steps + ending + _LATENCY * (not t.resident)
    total = max(each * (busy + 0.75 * ending), math.ceil(each / together) * alone)
    if isinstance(t, Specialised) and t.teams == 2:
        total = (
            max(each * busy, each * ending * 0.75, math.ceil(each / 2 / together) * (busy + ending) - ending) + ending
        )
    elif isinstance(t, Specialised):
        total *= 0.93
    return total + (t.split > 1) * (_SPLIT_LATENCY + 4 * t.m * t.n * (t.split + 1) / 64) + _LAUNCH
