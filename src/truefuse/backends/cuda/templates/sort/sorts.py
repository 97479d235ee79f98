"""Stable sorts and top-k of rows that are short enough for one block. `rewrites.sort` cuts up longer ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen import scalars
from truefuse.backends.cuda.codegen.dependent_launch import wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Emitter, Term, broadcast, power_of_two
from truefuse.backends.cuda.codegen.gluon import GluonEmitter
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.sort import network
from truefuse.backends.cuda.templates.sort.rows import by_row, padded_shape
from truefuse.backends.template import Template
from truefuse.ir import DType, Var, sym
from truefuse.schedule.kernel import Sort

LONGEST_SORTED = 4096
_FEW_COMPARISONS = 1 << 24
_MIDDLE_KEY = 1 << 61
"""Bits near these are those of positive float64 numbers, which order as the integers do."""


@dataclass(frozen=True)
class RankSort(Template[Sort, Gpu, Rendered]):
    """Sorts by counting, for each of `rows` elements, those that go before it. Blocks exchange nothing."""

    rows: int
    columns: int

    renders = Sort

    @classmethod
    def candidates(cls, kernel: Sort, gpu: Gpu, options: Options) -> list[Self]:
        """Ranking is quadratic, but spreads even one row over the whole card."""
        _, length = padded_shape(kernel)
        found = [cls(min(length, rows), min(length, columns)) for rows, columns in ((16, 256), (32, 128), (8, 1024))]
        is_outclassed = _suits_network(kernel) and _comparisons(kernel) > 8 * _FEW_COMPARISONS
        return found[:1] if is_outclassed else found

    def render(self, kernel: Sort, gpu: Gpu) -> Rendered:
        kernel, x = by_row(kernel)
        e, tiles = Emitter(kernel), sym.ceildiv(kernel.along.extent, self.rows)
        block, length = e.let(e.as_index("tl.program_id(0)"), name="block"), e.size(kernel.along.extent)
        e.bind(x, e.let(f"{block} // {e.size(tiles)}"))
        wait_for_inputs(e, kernel, gpu, tiles * x.extent)
        with e.block():
            own = e.bind_tile(kernel.along, f"{block} % {e.size(tiles)} * {self.rows}", self.rows, 0, 2)
            mine = _key(e, kernel)
        count = e.let(f"tl.zeros(({self.rows}, {self.columns}), tl.int32)", name="count")
        with e.loop(0, length, self.columns) as start:
            other = e.bind_tile(kernel.along, start.text, self.columns, 1, 2)
            theirs, beats = _key(e, kernel), ">" if kernel.descending else "<"
            ahead = f"({theirs} {beats} {mine}) | (({theirs} == {mine}) & ({other} < {own}))"
            e.line(f"{count} += (({ahead}) & ({other} < {length})).to(tl.int32)")
        place = e.let(e.as_index(e.reduction("sum", count, 1, "keep_dims=True")), own.shape, "place")
        with e.block():
            is_kept = e.let(f"({own} < {length}) & ({place} < {e.size(kernel.place.extent)})", own.shape)
            e.bind(kernel.place, place, is_kept)
            e.store_results(kernel, e.let(f"{own}.to(tl.int64)", own.shape))
        return finish("sort", e, kernel, tiles * x.extent, min(max(self.rows * self.columns // 512, 1), 8))


@dataclass(frozen=True)
class BitonicSort(Template[Sort, Gpu, Rendered]):
    """Sorts `rows` whole rows with a bitonic network. A key carries its position, which makes the sort stable.

    With `doubles`, the keys' bits are compared as float64, which is one instruction on a unit that is otherwise idle.
    """

    rows: int
    warps: int
    doubles: bool = False

    renders = Sort

    @classmethod
    def candidates(cls, kernel: Sort, gpu: Gpu, options: Options) -> list[Self]:
        if not _suits_network(kernel):
            return []
        (rows, _), columns = padded_shape(kernel), _longest(kernel.along)
        height = min(max(512 // columns, 1), rows)
        counts = dict.fromkeys(min(max(height * columns // (32 * each), 1), 16) for each in (16, 32))
        return [cls(height, warps, doubles) for doubles in (False, True) for warps in counts]

    def render(self, kernel: Sort, gpu: Gpu) -> Rendered:
        kernel, x = by_row(kernel)
        e, blocks, columns = GluonEmitter(kernel), sym.ceildiv(x.extent, self.rows), _longest(kernel.along)
        kept = min(_longest(kernel.place), columns)
        lanes, warps = min(columns, 32), min(max(columns // 32, 1), self.warps)
        e.blocked_layout(
            "coalesced",
            per_thread=[1, 1],
            threads=[32 // lanes, lanes],
            warps=[self.warps // warps, warps],
            order=[1, 0],
        )
        e.bind_tile(x, f"{e.as_index('tl.program_id(0)')} * {self.rows}", self.rows, 0, 2)
        wait_for_inputs(e, kernel, gpu, blocks)
        with e.block():
            along = e.lanes(columns, 1, 2)
            e.bind(kernel.along, along, live := e.let(f"{along} < {e.size(kernel.along.extent)}", along.shape, "live"))
            key, sign = _key(e, kernel), 1 if kernel.descending else -1
            packed = f"{key}.to(tl.int64) * {sign * columns} + ({columns - 1} - {along}) + {_MIDDLE_KEY}"
            keys = Term(f"tl.where({live}, {packed}, 0)", broadcast(key, along))
            keys = e.let(e.spread(keys, (self.rows, columns)), (self.rows, columns), "keys")
        given = e.let(f"{keys}.to(tl.float64, bitcast=True)", keys.shape) if self.doubles else keys
        best = f"{network.greatest(e, given, kept, self.warps)}.to(tl.int64, bitcast=True).to(tl.int32)"
        order = f"gl.convert_layout({columns - 1} - ({best} & {columns - 1}), coalesced).to(tl.int64)"
        with e.block():
            place = e.lanes(kept, 1, 2)
            e.bind(kernel.place, place, e.let(f"{place} < {e.size(kernel.place.extent)}", place.shape, "live"))
            e.store_results(kernel, e.let(order, (self.rows, kept)))
        return finish("sort", e, kernel, blocks, self.warps)


def _comparisons(kernel: Sort) -> int:
    """How many ranking would make."""
    rows, length = padded_shape(kernel)
    return rows * max(length, 64) ** 2


def _suits_network(kernel: Sort) -> bool:
    fits = kernel.value.dtype.itemsize <= 4 and _longest(kernel.along) <= LONGEST_SORTED
    return fits and _comparisons(kernel) > _FEW_COMPARISONS


def _longest(var: Var) -> int:
    return power_of_two(min(max(var.hi + 1, 2), 2 * LONGEST_SORTED))


def _key(e: Emitter, kernel: Sort) -> Term:
    """An integer that orders as the value does, with all NaNs equal and last, and both zeros equal."""
    value, dtype = e.value(kernel.value), kernel.value.dtype
    if not dtype.is_float:
        return e.let(scalars.converted(value.text, dtype, scalars.lane_type(dtype)), value.shape)
    word = DType.I32 if dtype is DType.F32 else DType.I64
    size = e.let(f"tl.abs({value}).to({scalars.type_name(word)}, bitcast=True)", value.shape)
    signed = f"tl.where({value} < 0, 0 - {size}, {size})"
    return e.let(f"tl.where({value} != {value}, {e.literal(word.highest, word)}, {signed})", value.shape)
