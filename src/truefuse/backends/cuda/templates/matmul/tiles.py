"""The tile shapes that the matmul templates share, and which of them are feasible."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from truefuse.backends.cuda.codegen import tma
from truefuse.backends.cuda.codegen.emitter import power_of_two
from truefuse.backends.cuda.codegen.source import Rendered
from truefuse.backends.cuda.codegen.tma import TmaAccess
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.template import Template
from truefuse.ir import DType, Size, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Scalar
from truefuse.schedule.gates import NARROWEST_GATE
from truefuse.schedule.kernel import Contraction, Vars, extent

SMALL_TILE = 4096


@dataclass(frozen=True)
class Tiles(Template[Contraction, Gpu, Rendered]):
    """Blocks of `m` by `n` results, summed `k` at a time. `n` may be the sum of two powers of two, as 192 is.

    With `split_k`, that many blocks share a tile's sum. With `tma`, TMA fetches the operands, and a convolution's tile
    is a `box` of pixels. With `tma_store` it stores the result too. With `persistent`, that many blocks stay on each
    multiprocessor and take tile after tile. In a gated layer, `n` counts the columns of all the gates. A step does
    `taps` rows of a convolution's window from one box with a halo, so that the image is fetched that much less often.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    tf32: bool
    split_k: int = 1
    tma: bool = False
    box: tuple[int, ...] = ()
    persistent: int = 0
    tma_store: bool = False
    taps: int = 1

    renders = Contraction

    @classmethod
    def shapes(cls, kernel: Contraction, gpu: Gpu, tf32: bool) -> Iterator[Self]:
        """The plain tiles that are no larger than the problem and fit the card."""
        if not suits_tensor_cores(kernel):
            return
        m, n, k = (max(sym.hint(extent(group)), 1) for group in (kernel.m, kernel.n, kernel.k))
        n, narrowest = n * gates_held(kernel), NARROWEST_GATE * gates_held(kernel)
        itemsize, is_exact = kernel.dtype.itemsize, is_exact_float32(kernel, tf32)
        if is_exact:
            heights, widths, depths = [16, 32, 64], [16, 32, 64], {16, 32}
        else:
            heights, widths = [16, 32, 64, 128, 256], [16, 32, 64, 128, 256, 48, 96, 192]
            depths = {
                shortest_step(kernel) if k <= shortest_step(kernel) else 64 // itemsize,
                128 // itemsize,
                256 // itemsize,
                512 // itemsize,
            }
            # TMA needs a step to lie within one tap.
            if len(kernel.k) > 1 and math.gcd(sym.divisor(kernel.k[-1].extent) * itemsize, 64) == 32:
                depths.add(shortest_step(kernel))
        # Half of the shared memory leaves room for a second block, of this kernel or of the next.
        rooms = gpu.shared_bytes // 2 - 2048, gpu.shared_bytes - 8192
        for rows, columns, depth in itertools.product(heights, widths, sorted(depths)):
            area, steps, stage = rows * columns, math.ceil(k / depth), (rows + columns) * depth * itemsize
            if any(side > max(power_of_two(size), 16) for side, size in ((rows, m), (columns, n), (depth, k))):
                continue
            if promotes(kernel, gpu) and depth > 256:
                continue
            if area > (32768 if gpu.has_warpgroups else 16384) or (columns % 3 == 0 and rows < 64):
                continue
            if columns % narrowest:
                continue
            deepest = min(steps + 1, 2 if is_exact else 6)
            for stages in sorted({min(room // stage, deepest) for room in rooms}):
                if stages >= min(3, deepest):
                    yield cls(rows, columns, depth, _warps(area * (1 + promotes(kernel, gpu)), gpu), stages, tf32)

    def with_tma(self, kernel: Contraction) -> Self | None:
        tiles = dataclasses.replace(self, tma=True)
        if tiles.right(kernel, tiles.widths[0]) is None:
            return None
        if tiles.left(kernel) is None:
            tiles = dataclasses.replace(tiles, box=tma.best_box(kernel, tiles.m) or ())
        return tiles if tiles.left(kernel) is not None else None

    def suits_tma(self, kernel: Contraction, gpu: Gpu) -> bool:
        return gpu.has_tma and self.m >= 64 and not is_exact_float32(kernel, self.tf32)

    def splits(self, kernel: Contraction, gpu: Gpu) -> list[int]:
        """The values of `split_k` that divide the sum, where the tiles alone leave multiprocessors idle."""
        if not sym.is_static(extent(kernel.k)):
            return []
        steps, count = self.steps(kernel), max(sym.hint(self.tile_count(kernel)), 1)
        most = min(steps / 2, 2 * gpu.processors / count, 65536 / (self.m * self.n))
        return [split for split in (2, 3, 4, 6, 8, 9, 12, 16) if steps % split == 0 and split <= most]

    def penalty_after(self, other: Template[Contraction, Gpu, Rendered]) -> float:
        if not isinstance(other, Tiles):
            return 1
        same_shape, same_method = (self.m, self.n) == (other.m, other.n), self.method == other.method
        if same_shape and same_method:
            return 1.28
        return 1.04 if same_shape or same_method else 1

    @property
    def method(self) -> tuple[object, ...]:
        """What sets tiles apart, other than their sizes."""
        return type(self), self.tma, self.split_k > 1, self.persistent, self.taps

    def steps(self, kernel: Contraction) -> int:
        return math.ceil(sym.hint(extent(kernel.k)) / (self.k * self.taps))

    def stage_bytes(self, kernel: Contraction) -> int:
        image = self.left(kernel) if self.taps > 1 else None
        rows = math.prod(image.tensor_map.block[:-1]) if image else self.m
        return (rows + self.taps * self.n) * self.k * kernel.dtype.itemsize

    @property
    def widths(self) -> list[int]:
        return [1 << bit for bit in reversed(range(self.n.bit_length())) if self.n >> bit & 1]

    @property
    def band(self) -> int:
        """The rows whose sums are promoted together: as many as one instruction takes, unless the tile is narrow."""
        return min(self.m, 16 * self.warps * max(128 // power_of_two(self.n), 1))

    def tile_count(self, kernel: Contraction) -> Size:
        rows = zip((var.extent for var in kernel.m), self.box) if self.box else [(extent(kernel.m), self.m)]
        columns = extent(kernel.n), self.n // gates_held(kernel)
        return extent(kernel.batch) * sym.product(sym.ceildiv(*side) for side in (*rows, columns))

    def preloaded(self, kernel: Contraction, gpu: Gpu) -> list[Scalar]:
        """The parts of the epilogue whose loads can wait in registers while the sum runs."""
        return [store.value for store in kernel.stores if self.m * self.n <= SMALL_TILE]

    def left(self, kernel: Contraction) -> TmaAccess | None:
        if self.box:
            found = tma.image(kernel, self.box, self.k)
            return _typed(kernel, tma.with_halo(kernel, found) if found and self.taps > 1 else found)
        return _typed(kernel, tma.operand(kernel.a, *_axes(kernel, kernel.m, kernel.k, self.m, self.k)))

    def right(self, kernel: Contraction, width: int) -> TmaAccess | None:
        if kernel.gates and isinstance(b := kernel.b, Load) and b.mask is body.TRUE:
            gates = gates_held(kernel)
            block = [gates, width // gates, self.k]
            return _typed(kernel, tma.matrix(b.arg, b.offset, [kernel.gates, kernel.n, kernel.k], block))
        return _typed(kernel, tma.operand(kernel.b, *_axes(kernel, kernel.n, kernel.k, width, self.k)))

    def result(self, kernel: Contraction, width: int) -> TmaAccess | None:
        store = kernel.stores[0]
        if len(kernel.stores) > 1 or store.mask is not body.TRUE or not store.arg.dtype.is_half or self.box:
            return None
        width //= gates_held(kernel)
        return tma.matrix(store.arg, store.offset, *_axes(kernel, kernel.m, kernel.n, self.m, width))


def suits_tensor_cores(kernel: Contraction) -> bool:
    m, n, k = (sym.hint(extent(group)) for group in (kernel.m, kernel.gates + kernel.n, kernel.k))
    has_instruction = kernel.sums_levels or kernel.sum_dtype is DType.F32
    return has_instruction and min(m, n) >= 2 and m * n >= 32 and k >= 8


def shortest_step(kernel: Contraction) -> int:
    return max(16, 32 // kernel.dtype.itemsize)


def promotes(kernel: Contraction, gpu: Gpu) -> bool:
    """Hopper keeps about 14 bits of a sum of fp8 products, so each step's is added to a second, float32 accumulator."""
    return kernel.dtype.is_float8 and gpu.is_hopper


def is_exact_float32(kernel: Contraction, tf32: bool) -> bool:
    return kernel.dtype is DType.F32 and not tf32


def _warps(area: int, gpu: Gpu) -> int:
    if area > (16384 if gpu.has_warpgroups else 8192):
        return 8
    return 4 if area >= 512 else 2


def gates_held(kernel: Contraction) -> int:
    """How many gates an accumulator has room for."""
    return power_of_two(sym.hint(extent(kernel.gates)))


def _typed(kernel: Contraction, found: TmaAccess | None) -> TmaAccess | None:
    """Bodies hold fp8 as bytes. A tile that had to change its type would pass through registers."""
    if found is None or not kernel.dtype.is_float8:
        return found
    return dataclasses.replace(found, tensor_map=dataclasses.replace(found.tensor_map, dtype=kernel.dtype))


def _axes(kernel: Contraction, rows: Vars, columns: Vars, *block: int) -> tuple[list[Vars], list[int]]:
    return ([kernel.batch, rows, columns], [1, *block]) if kernel.batch else ([rows, columns], [*block])
