"""Register tiles: their shapes, the instructions that they multiply with, and their speed."""

from __future__ import annotations

import math
from dataclasses import dataclass

from truefuse.backends.cpu.codegen.writer import Routine
from truefuse.backends.cpu.target import Cpu
from truefuse.ir import DType

_MOST_ROWS = 8
"""Each row takes a general register for its pointer."""

_LOAD_COST = 1 / 4
"""The cycles by which a load delays the FMAs on average, since many come from the second-level cache."""

_AMX_ROWS, _AMX_BYTES = 16, 64
"""The size of one of AMX's tile registers."""


@dataclass(frozen=True)
class Dot:
    """An instruction that adds, to each 32-bit lane, the products of 32 bits of `rows` with as many `weights`."""

    instruction: str
    rows: DType
    weights: DType
    extension: str = ""

    @property
    def steps(self) -> int:
        return 4 // self.rows.itemsize


_PAIRS = Dot("pmaddwd", DType.I16, DType.I8)
"""Needs no extension. Rows are widened to 16 bits for it, because pmaddubsw saturates."""
_DOTS = (
    Dot("vpdpbusd", DType.U8, DType.I8, "vnni"),
    Dot("tdpbusd", DType.U8, DType.I8, "amx"),
    Dot("sdot", DType.I8, DType.I8, "dot"),
    Dot("vdpbf16ps", DType.BF16, DType.BF16, "bf16"),
    Dot("tdpbf16ps", DType.BF16, DType.BF16, "amx"),
)


def dots(cpu: Cpu, weights: DType) -> list[Dot]:
    found = [dot for dot in _DOTS if dot.weights is weights and dot.extension in cpu.isa.extensions]
    return found or [dot for dot in [_PAIRS] if dot.weights is weights]


def dots_for_levels(cpu: Cpu, rows: DType) -> list[Dot]:
    """An instruction on bytes takes rows of one sign only. Those of the other are widened."""
    return [dot for dot in dots(cpu, DType.I8) if dot.rows is rows] or [_PAIRS]


@dataclass(frozen=True)
class Tile:
    """Sums for `rows` rows of `vectors` registers of `lanes` elements. Its panels hold the type `stored`.

    Without a `dot` it multiplies one step of k at a time, and widens narrow weights to floats in registers.
    """

    rows: int
    vectors: int
    lanes: int
    stored: DType
    dot: Dot | None = None

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_bytes(self) -> int:
        """What one step of k reads from a panel."""
        return self.columns * self.stored.itemsize

    @property
    def row_type(self) -> DType:
        if self.dot:
            return self.dot.rows
        return DType.F32 if self.stored is DType.I8 else self.stored.wide

    @property
    def steps(self) -> int:
        """The steps of k that lie side by side in each column of a panel."""
        return self.dot.steps if self.dot else 1

    @property
    def is_amx(self) -> bool:
        """Such a tile needs its rows evenly spaced, and touches whole multiples of 16 of them."""
        return self.dot is not None and self.dot.extension == "amx"

    @property
    def depth_multiple(self) -> int:
        return _AMX_BYTES // self.row_type.itemsize if self.is_amx else self.steps

    @property
    def name(self) -> str:
        return f"tf_multiply_{self.stored}_{self.vectors}" + (f"_{self.dot.instruction}" if self.dot else "")

    @property
    def routine(self) -> Routine:
        shape = (f"-DNAME={self.name}", f"-DROWS={self.rows}", f"-DVECTORS={self.vectors}")
        if self.dot is _PAIRS:
            return Routine("tile.c", (*shape, "-DELEMENT=i32", "-DSTORED=i16", "-DBYTES", "-DDOTTED=2"))
        if self.dot:
            sums = DType.F32 if self.stored.is_float else DType.I32
            dot = (f"-DELEMENT={sums}", f"-DSTORED={sums}", f"-DDOTTED={self.steps}", f'-DDOT="{self.dot.instruction}"')
            return Routine("amx.c" if self.is_amx else "tile.c", shape + dot, self.dot.extension)
        if self.stored is DType.I8:
            return Routine("tile.c", (*shape, "-DELEMENT=f32", "-DSTORED=i8", "-DBYTES"))
        types = (f"-DELEMENT={self.stored.wide}", f"-DSTORED={self.stored}")
        halves = ("-DHALVES",) if self.stored.is_half else ()
        return Routine("tile.c", shape + types + halves)

    def cycles(self, rows: int, depth: int) -> float:
        """For `rows` rows and one panel, on a core that starts two FMAs, two loads or four instructions a cycle."""
        depth = math.ceil(depth / self.depth_multiple)
        if self.is_amx:
            # A product of tile registers takes a cycle for each row, and half as long again to wait for its loads.
            return math.ceil(rows / _AMX_ROWS) * self.vectors * _AMX_ROWS * (1.5 * depth + 3)
        count = math.ceil(rows / self.rows)
        each, lines = rows / count, self.steps * self.step_bytes / 64
        fmas, loads = each * self.vectors, each + self.vectors + lines + 1
        return count * (depth * max(fmas / 2 + loads * _LOAD_COST, loads / 2, (fmas + loads + 3) / 4, 4) + fmas + 30)


def tiles(cpu: Cpu, stored: DType = DType.F32, dot: Dot | None = None) -> list[Tile]:
    """A tile leaves registers for one row of the panel and for one element of the other operand."""
    if dot and dot.extension == "amx":
        return [Tile(2 * _AMX_ROWS, 2, cpu.lanes, stored, dot)]
    # A product of pairs takes one more before it is added.
    spare, lanes = 2 if dot is _PAIRS else 1, cpu.lanes * 4 // max(stored.itemsize, 4)
    shapes = ((min((cpu.registers - spare) // vectors - 1, _MOST_ROWS), vectors) for vectors in range(1, 6))
    found = (Tile(rows, vectors, lanes, stored, dot) for rows, vectors in shapes)
    # The store hooks take `cpu.lanes` columns at a time, whatever their type.
    return [tile for tile in found if tile.rows >= 4 and tile.columns % cpu.lanes == 0]


def best_tile(cpu: Cpu, dtype: DType, rows: int, columns: int, depth: int) -> Tile:
    return min(tiles(cpu, dtype), key=lambda tile: math.ceil(columns / tile.columns) * tile.cycles(rows, depth))
